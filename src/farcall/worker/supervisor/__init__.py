"""Runs in the engine's process, and so imports neither cloudpickle nor any of the user's code."""

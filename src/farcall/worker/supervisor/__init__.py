"""The supervisor runs batches in child processes, and survives whatever their tasks do.

It runs in the engine's own process, and so imports neither cloudpickle nor any of the user's code. `host.py` is the way
in.
"""

"""Runs the user's code, in a process that belongs to one executor."""

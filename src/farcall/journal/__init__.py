"""The record of a run: its format, writing it, resuming from it and reading it."""

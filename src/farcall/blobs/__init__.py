"""This package keeps the client's packed values: large ones as files, and the rest within a memory budget."""

"""The client's packed values: files for large ones, and a memory budget for the rest."""

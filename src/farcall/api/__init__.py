"""This package has what users hold: the executor, futures and arrays. Its code runs in their threads."""

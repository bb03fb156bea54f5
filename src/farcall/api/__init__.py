"""What users hold: the executor, futures and arrays. It runs in their threads."""

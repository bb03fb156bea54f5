"""What the client keeps of each task: its packed call, its results and its counts."""

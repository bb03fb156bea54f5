"""Objects to bytes and back. Knows nothing of tasks."""

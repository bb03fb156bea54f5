"""Ray: a batch is a task, and a blob is a list of objects."""

"""All that runs on a worker.

`supervisor/` runs in the engine's own process. It starts children and watches them, so that no task can crash or block
the engine. `child/` runs in those children, and is the only place where the user's code runs.
"""

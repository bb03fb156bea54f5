"""Observes what the tasks of a child use, for a run with a journal.

A view reports each access to a file: `linux/` through the kernel, and `python_view.py` through Python's own events.
The `Trail` notes what the task found and left. `account.py` turns that into facts, `log.py` holds the facts that the
process may have kept, and `watch.py` puts it all together for the runner.
"""

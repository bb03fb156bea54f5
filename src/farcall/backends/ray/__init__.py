"""The adapter for Ray: a batch is a Ray task, and a blob is a list of objects in Ray's store.

`task.py` runs on the workers, and the rest on the client. Ray's own retries are off, so that farcall decides what
follows a loss.
"""

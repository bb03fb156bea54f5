"""The adapter for Dask: a batch is a Dask task, and a blob is a row of parts in the workers' memory.

It has three sides. `backend.py` and `connection.py` run on the client. A plugin in the scheduler tracks batches and
workers, and a plugin in each worker runs batches. One executor's stay on a cluster is called a session.
"""

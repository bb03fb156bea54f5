"""Dask: a batch is a Dask task, and a blob is a row of parts in the workers' memory."""

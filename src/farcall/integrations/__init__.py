"""Brings farcall to programs that use another library's interface: joblib, Dask's graphs, or any pool's pickler."""

"""The same test on several back ends."""

import contextlib

import pytest

engine = pytest.mark.engine
LOCAL_DASK_RAY = ["local", pytest.param("dask", marks=engine), pytest.param("ray", marks=engine)]


@contextlib.contextmanager
def backend_url(name):
    """A value for FARCALL_BACKEND. Dask and Ray are started by the executor itself."""
    if name != "local":
        pytest.importorskip({"dask": "distributed"}.get(name, name))
    if name == "hyperqueue":
        from .hyperqueue import cluster

        with cluster() as started:
            yield started.url
    else:
        yield name

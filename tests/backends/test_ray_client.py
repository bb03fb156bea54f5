"""Through Ray Client, on a cluster whose environment has no farcall."""

import pytest

import farcall
from farcall.testing import Conformance

from support import ray
from support.dask import python_without_farcall

pytest.importorskip("ray")
pytestmark = [pytest.mark.engine, pytest.mark.slow]


@pytest.fixture(scope="module")
def backend(tmp_path_factory):
    python = python_without_farcall(tmp_path_factory.mktemp("env"))
    # The executors of the tests share this one's connection.
    with ray.cluster(python=python) as cluster:
        with farcall.Executor(cluster.url):
            yield cluster.url
        assert not cluster.leftovers()


class TestConformance(Conformance):
    pass


def test_a_second_cluster_is_refused(backend):
    with pytest.raises(farcall.BackendError, match="another connection"):
        farcall.Executor("ray://127.0.0.1:1")

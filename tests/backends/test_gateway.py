"""A real Dask Gateway, whose workers the client can reach only through the scheduler's proxy."""

import pytest

from support.dask import service
from support.processes import ROOT, run_script

pytest.importorskip("dask_gateway_server")
pytest.importorskip("numba")
pytestmark = [pytest.mark.engine, pytest.mark.slow]

SCRIPT = """
    import os, runpy, sys
    import dask_gateway, farcall

    with dask_gateway.GatewayCluster() as cluster:
        cluster.adapt(minimum=0, maximum=1)
        with farcall.Executor(cluster) as ex:
            data = os.urandom(20_000_000)
            assert ex.submit(lambda data: data[::-1], data).result() == data[::-1]
            cluster.scale(1)
        with cluster.get_client() as client:
            os.environ["FARCALL_BACKEND"] = "dask"
            sys.argv.pop(0)
            runpy.run_path(sys.argv[0], run_name="__main__")
            log = client.run_on_scheduler(lambda dask_scheduler: list(dask_scheduler.transition_log))
            print("executors:", len({key[1] for key, *_ in log if key[0] == "farcall-batch"}))
"""


def test_large_values_and_the_matern_example(tmp_path):
    with service("with_gateway.py") as variables:
        done = run_script(tmp_path, SCRIPT, ROOT / "examples" / "matern.py", env=variables)
    assert done.stdout.endswith("executors: 2\n")

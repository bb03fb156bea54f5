"""A journal is resumed on a Dask cluster of the user's own, which was started anew in between."""

import pytest

from support.processes import run_script

pytestmark = [pytest.mark.engine, pytest.mark.slow]


def test_a_task_that_searches_for_packages_is_not_run_again(tmp_path):
    """The search lists the worker's own folder, which Dask puts on `sys.path` under a new name each time."""
    source = """
    import time, farcall
    from distributed import LocalCluster

    def task():
        import importlib.metadata
        return importlib.metadata.version("cloudpickle"), time.time()

    if __name__ == "__main__":
        with LocalCluster(n_workers=1, threads_per_worker=1, dashboard_address=None) as cluster:
            with farcall.Executor(cluster, journal="job.farcall", progress=False) as ex:
                print(ex.submit(task).result())
    """
    first, second = (run_script(tmp_path, source).stdout for _ in range(2))
    assert first == second != ""

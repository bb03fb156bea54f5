import time

import pytest

from farcall.cli.doctor import differences

from support.processes import run_python, write_script


def doctor(*words, **options):
    return run_python("-m", "farcall", "doctor", *words, check=False, **options)


def test_the_local_back_end(tmp_path):
    done = doctor(env={"FARCALL_JOURNAL": str(tmp_path / "job.farcall")})
    assert done.returncode == 0, done.stdout + done.stderr
    for finding in ("1 worker", "CPU", "a task ran in", "packages match"):
        assert finding in done.stdout
    assert not list(tmp_path.iterdir())


def test_differences():
    here = {"python": "3.11.7", "platform": "Linux", "packages": {"a": "1", "b": "1", "c": "1"}}
    there = {"python": "3.11.9", "platform": "Linux", "packages": {"a": "1", "b": "2", "d": "1"}}
    assert differences(here, here) == []
    assert differences(here, there) == [
        "Python: 3.11.7 here, 3.11.9 there",
        "b: 1 here, 2 there",
        "not installed there: c",
    ]


ODD_BACK_ENDS = """
    import time
    from concurrent.futures import Future
    from farcall.backends.local import LocalBackend

    class Empty(LocalBackend):
        grows = True
        def __init__(self, settings):
            super().__init__(settings._replace(target="local"))
        def workers(self):
            return []
        def submit(self, batch):
            return Future()

    class Silent(LocalBackend):
        def __init__(self, settings):
            time.sleep(1000)
"""


@pytest.mark.parametrize(
    ("backend", "finding"),
    [("empty", "Start a worker"), ("silent", "no connection within 1 s"), ("unknown", "no back end called")],
)
def test_a_back_end_that_cannot_run_tasks(tmp_path, backend, finding):
    write_script(tmp_path, ODD_BACK_ENDS, "odd.py")
    write_script(tmp_path, "Name: odd\nVersion: 1\n", "odd-1.dist-info/METADATA")
    entries = "[farcall.backends]\nempty = odd:Empty\nsilent = odd:Silent\n"
    write_script(tmp_path, entries, "odd-1.dist-info/entry_points.txt")
    began = time.monotonic()
    done = doctor(backend, "--timeout", 1, cwd=tmp_path)
    assert (done.returncode, done.stderr) == (1, "") and finding in done.stdout
    assert time.monotonic() - began < 20


@pytest.mark.engine
@pytest.mark.slow
def test_a_dask_cluster_whose_workers_have_another_version(tmp_path):
    distributed = pytest.importorskip("distributed")
    write_script(tmp_path, "Name: pytest\nVersion: 0.1\n", "pytest-0.1.dist-info/METADATA")
    options = {"n_workers": 2, "threads_per_worker": 1, "dashboard_address": None, "host": "127.0.0.1"}
    with distributed.LocalCluster(**options) as cluster:
        address = cluster.scheduler_address.replace("tcp:", "dask:")
        done = doctor(address, env={"PYTHONPATH": str(tmp_path)})
    assert done.returncode == 0, done.stdout + done.stderr
    assert "2 workers, 2 slots" in done.stdout and f"pytest: 0.1 here, {pytest.__version__} there" in done.stdout

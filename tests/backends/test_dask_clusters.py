"""What can be passed as a Dask back end, what is left of it afterwards, resources, and scaling."""

import os
import socket
import sys
import time

import psutil
import pytest

import farcall

from support.dask import local_cluster, remains
from support.processes import run_script, wait_until

distributed = pytest.importorskip("distributed")
pytestmark = [pytest.mark.engine, pytest.mark.slow]


def timed(seconds=0.15):
    def task(_=None):
        started = time.monotonic()
        time.sleep(seconds)
        return started, time.monotonic(), os.environ.get("CUDA_VISIBLE_DEVICES")

    return task


def most_at_once(spans):
    return max(sum(start <= moment < end for start, end, *_ in spans) for moment, *_ in spans)


def test_a_script_without_a_main_guard_gets_a_cluster_of_its_own(tmp_path):
    script = """
        import os, psutil, farcall

        print("once")
        with farcall.Executor("dask", workers=3, resources={"licence": 1}) as ex:
            import distributed

            assert list(ex.options(resources={"licence": 1}).map(abs, [-1, -2])) == [1, 2]
            pool = psutil.Process(ex.submit(os.getppid).result())
            assert {c.laddr.ip for c in pool.net_connections()} == {"127.0.0.1"}
            assert distributed.client._get_global_client() is None
            try:
                ex.options(resources={"license": 1}).submit(int).result()
            except farcall.ResourceError as error:
                print("licence" in str(error))
        assert not psutil.Process().children()
    """
    done = run_script(tmp_path, script)
    assert (done.stdout.split(), done.stderr) == (["once", "True"], "")


@pytest.mark.parametrize("backend", ["dask", ["dask", "local"]])
def test_farcalls_own_cluster_serves_nobody_who_lacks_its_key(backend):
    with farcall.Executor(backend, workers=1) as ex:
        pool = psutil.Process(ex.submit(os.getppid).result())
        ports = [each.laddr.port for each in pool.net_connections() if each.status == "LISTEN"]
        assert len(ports) == 2  # Those of the scheduler and the worker, and no web server's.
        for port in ports:
            for scheme, security in ("tcp", None), ("tls", distributed.Security.temporary()):
                with pytest.raises((OSError, distributed.comm.core.FatalCommClosedError)):
                    distributed.Client(f"{scheme}://127.0.0.1:{port}", security=security, timeout=0.5)
        assert ex.submit(abs, -7).result() == 7


def test_no_cluster_is_started_without_the_package_that_makes_its_key(monkeypatch):
    monkeypatch.setitem(sys.modules, "cryptography", None)
    with pytest.raises(farcall.BackendError, match="pip install cryptography"):
        farcall.Executor("dask")


def test_the_users_client_and_cluster_are_used_and_left_as_they_were(monkeypatch):
    monkeypatch.setattr(distributed.comm.inproc.global_manager, "_ip", "127.0.0.1")
    options = {"dashboard_address": None, "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"}}
    with distributed.Client(processes=False, n_workers=1, **options) as client:
        theirs = client.submit(abs, -5)
        with farcall.Executor("dask") as first:
            for target in client, client.cluster:
                with farcall.Executor(target) as ex:
                    assert ex.submit(lambda data: (os.getppid(), data), b"x" * 3_000_000).result() == (
                        os.getpid(),
                        b"x" * 3_000_000,
                    )
            assert first.submit(os.getppid).result() == os.getpid()
            assert remains(client)
        assert remains(client) == []
        assert distributed.default_client() is client
        assert theirs.result() == 5
        with pytest.raises(farcall.BackendError, match="workers="):
            farcall.Executor(client, workers=2)
    for closed in client, client.cluster:
        with pytest.raises(farcall.BackendError, match="closed"):
            farcall.Executor(closed)


@pytest.mark.parametrize("url", ["dask://", "dask://host", "dask://host:port", "dask://:1", "dask://h:1/x"])
def test_a_malformed_url(url):
    with pytest.raises(farcall.BackendError, match="malformed"):
        farcall.Executor(url)


def test_an_unknown_option():
    with pytest.raises(TypeError, match="secret"):
        farcall.Executor("dask", secret="x")


@pytest.mark.parametrize("listens", [False, True])
def test_no_scheduler_at_the_address(listens):
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        if listens:
            silent.listen()
        started, port = time.monotonic(), silent.getsockname()[1]
        with pytest.raises(farcall.BackendError, match=f"cannot reach.*:{port}"):
            farcall.Executor(f"dask://127.0.0.1:{port}")
        assert time.monotonic() - started < 10


def test_a_scheduler_that_takes_no_plugins():
    with local_cluster(n_workers=1, blocked_handlers=["register_scheduler_plugin"]) as cluster:  # noqa: SIM117
        with pytest.raises(farcall.BackendError, match="plugin"):
            farcall.Executor(cluster)


def test_resources(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,7")
    offer = {"threads_per_worker": 4, "memory_limit": "8GB", "resources": {"GPU": 2, "licence": 1}}
    with local_cluster(n_workers=1, **offer) as cluster, farcall.Executor(cluster) as ex:

        def spans(request, count=4):
            return list(ex.options(resources=request).array(timed(), range(count)).results())

        assert most_at_once(spans({"CPU": 3}, 2)) == 1
        assert most_at_once(spans({"memory": "3 GB"})) <= 2
        assert most_at_once(spans({"licence": 0.3}, 8)) <= 3
        # Sums of such fractions are inexact, and must not leave less than the whole.
        assert [span[2] for span in spans({"licence": 1}, 1)] == [""]
        assert [span[2] for span in spans({"GPU": 2}, 1)] == ["5,7"]
        shared = spans({"GPU": 0.6})
        assert {span[2] for span in shared} == {"5", "7"}
        assert [most_at_once([span for span in shared if span[2] == gpu]) for gpu in "57"] == [1, 1]
        for request, message in [({"gpu": 1}, "Did you mean 'GPU'"), ({"CPU": 5}, "CPU: 4")]:
            with pytest.raises(farcall.ResourceError, match=message):
                ex.options(resources=request).submit(int).result()


def test_a_batch_does_not_wait_for_a_busy_gpu_while_another_is_free(tmp_path):
    def meet(folder):
        open(f"{folder}/{os.getpid()}", "w").close()
        while len(os.listdir(folder)) < 2:
            time.sleep(0.01)

    with local_cluster(n_workers=0, threads_per_worker=4, resources={"GPU": 1}) as cluster:
        cluster.scale(1)
        with farcall.Executor(cluster) as ex:
            both = [ex.options(resources={"GPU": 1}, timeout=30).submit(meet, str(tmp_path)) for _ in range(2)]
            wait_until(lambda: os.listdir(tmp_path))
            cluster.scale(2)
            assert [future.result() for future in both] == [None, None]


def test_an_adaptive_cluster_follows_the_backlog():
    with local_cluster(n_workers=0, threads_per_worker=1) as cluster:
        cluster.adapt(minimum=0, maximum=3, interval="100ms", target_duration="1s")
        with farcall.Executor(cluster) as ex:
            # Short tasks, so that the window alone would never ask for a second worker.
            work = ex.array(lambda i, data: time.sleep(0.02), range(100_000), data=b"x" * 3_000_000)
            wait_until(lambda: len(cluster.scheduler.workers) == 3)
            work.cancel()
            del work
            wait_until(lambda: len(cluster.scheduler.workers) <= 1)
            assert ex.submit(abs, -1).result() == 1
        wait_until(lambda: not cluster.scheduler.workers)


def test_a_retiring_worker_hands_its_results_on(tmp_path):
    def make(i, folder):
        time.sleep(0.1)
        open(f"{folder}/{i}", "x").close()
        return bytes([i]) * 3_000_000

    with local_cluster(n_workers=2, threads_per_worker=1) as cluster, farcall.Executor(cluster) as ex:
        made = ex.array(make, range(6), folder=str(tmp_path))
        farcall.wait([made])
        fullest = max(cluster.scheduler.workers.values(), key=lambda worker: worker.nbytes).address
        assert cluster.sync(cluster.scheduler.retire_workers, [fullest], close_workers=True)
        read = ex.array(lambda data: data[-1], made)
        assert list(read.results()) == [data[0] for data in made.results()] == list(range(6))


def test_a_cluster_that_is_closed_under_the_executor():
    with local_cluster(n_workers=1) as cluster, farcall.Executor(cluster) as ex:
        future = ex.submit(time.sleep, 100)
        wait_until(future.running)
        cluster.close()
        with pytest.raises(farcall.BackendError, match="closed"):
            future.result(30)


def test_a_worker_that_sees_fewer_gpus_than_it_declares_hands_out_no_others(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3")
    with local_cluster(n_workers=1, threads_per_worker=2, resources={"GPU": 2}) as cluster:  # noqa: SIM117
        with farcall.Executor(cluster) as ex:
            spans = list(ex.options(resources={"GPU": 1}).array(timed(), range(3)).results())
            assert ({span[2] for span in spans}, most_at_once(spans)) == ({"3"}, 1)
            with pytest.raises(farcall.ResourceError, match="GPU: 1"):
                ex.options(resources={"GPU": 2}).submit(int).result()


def test_an_idle_scheduler_waits_for_an_open_executor():
    with local_cluster(n_workers=1) as cluster:
        with farcall.Executor(cluster) as ex:
            cluster.scheduler.idle_timeout = 2
            large = ex.submit(bytes, 3_000_000)
            farcall.wait([large])
            time.sleep(4)
            # What Dask Gateway goes by.
            assert time.time() - cluster.scheduler.transition_log[-1][-1] < 2
            assert (cluster.scheduler.status.name, len(large.result(30))) == ("running", 3_000_000)
        wait_until(lambda: cluster.scheduler.status.name == "closed")


def test_a_dask_that_is_too_old_or_lacks_a_private_call_is_named(monkeypatch):
    tested = r"tested with Dask 2024\.12 to"
    with local_cluster(n_workers=1) as cluster:
        for owner, name, value, message in [
            (distributed, "__version__", "2024.8.2", r"client has Dask 2024\.8\.2, which is too old"),
            (distributed.Scheduler, "scatter", lambda self, values: None, "scheduler has Dask .* lacks scatter"),
            (distributed.Worker, "update_data", None, "worker has Dask .* lacks update_data"),
        ]:
            with monkeypatch.context() as patch:
                patch.setattr(owner, name, value)
                with pytest.raises(farcall.BackendError, match=f"{message}.*{tested}"):
                    farcall.Executor(cluster)


def test_a_late_worker_that_lacks_a_private_call_is_named(monkeypatch, caplog):
    monkeypatch.setattr(distributed.Worker, "update_data", None)
    with local_cluster(n_workers=0) as cluster, farcall.Executor(cluster):
        cluster.scale(1)
        wait_until(lambda: "cannot be used: the worker has Dask" in caplog.text)

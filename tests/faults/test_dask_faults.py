"""Real Dask processes are killed or cut off while a job runs."""

import logging
import os
import signal
import time

import psutil
import pytest

import farcall

from support import dask as engine
from support.network import hosts
from support.processes import wait_until

pytest.importorskip("distributed")
pytestmark = pytest.mark.engine

SIZE = 3_000_000


class Job:
    """Large intermediate results and a large argument on the cluster, and tasks that wait for `finish`."""

    def __init__(self, ex, folder, slots):
        def make(i):
            time.sleep(0.1)
            return bytes([i]) * SIZE

        def use(i, made, given, folder):
            open(f"{folder}/{i}-{os.getpid()}", "w").close()
            while not os.path.exists(f"{folder}/go"):
                time.sleep(0.01)
            with open(f"{folder}/go", "a") as log:
                log.write(f"{i}\n")
            return i, made == bytes([i]) * SIZE, given == b"g" * SIZE

        self._folder = folder
        made = ex.array(make, range(8))
        farcall.wait([made])
        self._used = ex.array(use, range(8), made, given=b"g" * SIZE, folder=str(folder))
        wait_until(lambda: len(self.pids()) == slots)

    def pids(self):
        return [int(name.split("-")[1]) for name in os.listdir(self._folder) if name != "go"]

    def kill_worker(self, cluster):
        """Kill the first worker, and wait for its tasks, which follow it within a moment."""
        own = {child.pid for child in psutil.Process(cluster.workers[0].pid).children(recursive=True)}
        cluster.kill(cluster.workers[0])
        wait_for_exit(own.intersection(self.pids()), timeout=3)

    def finish(self):
        (self._folder / "go").touch()
        assert list(self._used.results()) == [(i, True, True) for i in range(8)]
        # Each ran to its end once: nothing was left running, and Dask ran nothing again by itself.
        assert sorted((self._folder / "go").read_text().split()) == list("01234567")


def wait_for_exit(pids, timeout=30):
    def ended(pid):
        try:
            with open(f"/proc/{pid}/stat") as stat:
                return stat.read().rpartition(")")[2].split()[0] == "Z"
        except OSError:
            return True

    wait_until(lambda: all(map(ended, pids)), timeout)


@pytest.mark.slow
def test_a_killed_child_then_a_killed_node(tmp_path, caplog):
    with engine.cluster(2) as cluster, cluster.client() as client, caplog.at_level(logging.INFO, "farcall"):
        with farcall.Executor(cluster.url) as ex:
            job = Job(ex, tmp_path, 2)
            os.kill(job.pids()[0], signal.SIGKILL)
            wait_until(lambda: len(job.pids()) == 3)
            job.kill_worker(cluster)
            wait_until(lambda: "the Dask worker was lost" in caplog.text)
            job.finish()
        assert engine.remains(client) == list(cluster.workers[1].scratch.iterdir()) == []


@pytest.mark.slow
def test_dask_does_not_run_a_lost_batch_again(tmp_path):
    with engine.cluster(2) as cluster, cluster.client() as client, farcall.Executor(cluster.url) as ex:
        job = Job(ex, tmp_path, 2)
        job.kill_worker(cluster)
        job.finish()
        log = client.run_on_scheduler(lambda dask_scheduler: [t[:3] for t in dask_scheduler.transition_log])
        placed = [key for key, _, finish in log if finish == "processing"]
        assert len(placed) == len(set(placed)) >= 8


@pytest.mark.slow
def test_a_batch_that_only_waited_on_a_lost_worker_is_not_blamed(monkeypatch):
    from farcall.backends.dask.backend import DaskBackend

    replies, submit = [], DaskBackend.submit
    monkeypatch.setattr(DaskBackend, "submit", lambda *args: replies.append(submit(*args)) or replies[-1])
    with engine.cluster(1) as cluster, cluster.client() as client, farcall.Executor(cluster.url) as ex:
        arrays = []
        for count in 1, 2:
            arrays.append(ex.options(resources={"memory": f"{count} MB"} if count > 1 else {}).array(time.sleep, [100]))
            wait_until(lambda count=count: sum(map(len, client.processing().values())) == count)
        cluster.kill(cluster.workers[0])
        blameless = [reply.exception(30).blameless for reply in replies[:2]]
        for array in arrays:
            array.cancel()
    assert blameless == [False, True]


@pytest.mark.slow
def test_the_scheduler_is_killed_and_restarted_then_killed_for_good(tmp_path):
    with engine.cluster(2) as cluster, farcall.Executor(cluster.url, reconnect_timeout=12) as ex:
        job = Job(ex, tmp_path, 2)
        cluster.kill(cluster.scheduler)
        wait_for_exit(job.pids())
        cluster.start_scheduler()
        cluster.add_worker()
        job.finish()
        endless = ex.submit(time.sleep, 1000)
        cluster.kill(cluster.scheduler)
        with pytest.raises(farcall.BackendError, match="Dask scheduler"):
            endless.result(40)
        wait_until(lambda: not cluster.leftovers())


@pytest.mark.slow
def test_farcalls_own_cluster_is_killed(tmp_path):
    with farcall.Executor("dask", workers=2) as ex:
        pool = ex.submit(os.getppid).result()
        job = Job(ex, tmp_path, 2)
        os.kill(pool, signal.SIGKILL)
        wait_for_exit(job.pids()[:2])
        job.finish()


@pytest.mark.root
def test_a_node_is_cut_off(tmp_path):
    with hosts(1) as (here, far), engine.cluster(1, host=here, env=engine.QUICK_TIMEOUTS) as cluster:
        cut_off = cluster.add_worker(host=far)
        cluster.wait_for_workers()
        with farcall.Executor(cluster.url) as ex, cluster.client() as client:
            job = Job(ex, tmp_path, 2)
            far.partition()
            wait_until(lambda: len(client.nthreads()) == 1, 3 * engine.TCP_TIMEOUT)
            wait_until(lambda: not list(cut_off.scratch.iterdir()), 3 * engine.TCP_TIMEOUT)
            job.finish()
            far.heal()
            cluster.kill(cluster.workers[0])
            cluster.add_worker(host=far)
            assert ex.submit(os.getppid).result(60) == cluster.workers[-1].pid


@pytest.mark.root
def test_the_client_is_cut_off(tmp_path, caplog):
    import dask

    quick = dask.config.set({"distributed.comm.timeouts.tcp": f"{engine.TCP_TIMEOUT}s"})
    with quick, hosts(1) as (here, far), engine.cluster(2, host=far, env=engine.QUICK_TIMEOUTS) as cluster:
        with farcall.Executor(cluster.url) as ex:
            job = Job(ex, tmp_path, 2)
            here.partition()
            wait_for_exit(job.pids(), 3 * engine.TCP_TIMEOUT)
            wait_until(lambda: "lost the Dask scheduler" in caplog.text, 3 * engine.TCP_TIMEOUT)
            here.heal()
            job.finish()
        with cluster.client() as client:
            assert engine.remains(client) == cluster.leftovers() == []

import os
import signal
import time

import pytest

import farcall

from support import hyperqueue
from support.interruptions import Gate, is_running, kill_client
from support.processes import wait_until
from support.troubles import Counter, crashes_on_a_broken_node, frozen

pytest.importorskip("hyperqueue")
pytestmark = [pytest.mark.engine, pytest.mark.slow]


@pytest.fixture
def cluster():
    with hyperqueue.cluster() as started:
        yield started


@pytest.mark.parametrize("victim", ["child", "task", "worker"])
def test_work_survives_a_killed_process(cluster, tmp_path, victim):
    gate = Gate(tmp_path)
    with farcall.Executor(cluster.url) as ex:
        list(ex.map(abs, range(4)))  # The tasks of these batches go on to take the next.
        array = ex.array(gate.task, range(6))
        entries = gate.entries(2)
        if victim == "worker":
            cluster.kill(cluster.workers[0])
        else:
            os.kill(entries[0][1 if victim == "child" else 2], signal.SIGKILL)
        wait_until(lambda: not all(is_running(child) for _, child, _ in entries))
        gate.open()
        assert list(array.results()) == [i * i for i in range(6)]
    assert len(gate.entries(7)) == 7
    assert not cluster.leftovers()


def test_work_goes_on_with_a_restarted_server(cluster, tmp_path):
    gate = Gate(tmp_path)
    with farcall.Executor(cluster.url) as ex:
        large = ex.submit(bytes, 5 << 20)
        farcall.wait([large])
        array = ex.array(gate.task, range(4))
        entries = gate.entries(2)
        for process in cluster.server, *cluster.workers:
            cluster.kill(process)
        wait_until(lambda: not any(is_running(child) for _, child, _ in entries))
        gate.open()
        cluster.start_server()
        cluster.add_worker()
        assert list(array.results()) == [0, 1, 4, 9]
        assert ex.submit(len, large).result() == 5 << 20
    assert not cluster.leftovers()


def test_futures_fail_once_the_server_stays_away(cluster, tmp_path):
    gate = Gate(tmp_path)
    with farcall.Executor(cluster.url, reconnect_timeout=1) as ex:
        future = ex.submit(gate.task, 1)
        ((_, child, _),) = gate.entries(1)
        cluster.kill(cluster.server)
        with pytest.raises(farcall.BackendError, match="HyperQueue"):
            future.result(60)
    wait_until(lambda: not is_running(child))
    assert not cluster.leftovers()


def test_a_killed_client_without_a_journal_leaves_nothing(cluster, tmp_path):
    kill_client(cluster.url, tmp_path)
    wait_until(lambda: not cluster.leftovers())


def test_a_broken_worker_fails_no_task(tmp_path):
    with hyperqueue.cluster(1) as cluster, farcall.Executor(cluster.url) as ex:
        cluster.add_worker(prefix=["env", "NODE_HEALTH=bad"])
        assert list(ex.array(crashes_on_a_broken_node(tmp_path), range(30)).results()) == list(range(30))
    assert 0 < len(os.listdir(tmp_path)) < 15


def test_a_task_moves_from_a_frozen_worker_within_a_minute(cluster, tmp_path, caplog):
    import psutil

    counter = Counter(tmp_path)
    with farcall.Executor(cluster.url) as ex:
        future = ex.submit(counter.task)
        child = psutil.Process(counter.process(1))
        with frozen(child.pid, child.ppid(), child.parent().ppid()):
            counter.process(2)
        counter.finish(future)
    assert "has not answered" in caplog.text


def test_a_task_saves_and_moves_before_its_workers_time_limit(tmp_path, caplog):
    counter = Counter(tmp_path)
    with hyperqueue.cluster(0) as cluster, farcall.Executor(cluster.url) as ex:
        cluster.add_worker(time_limit=10)
        future = ex.submit(counter.task)
        counter.process(1)
        cluster.add_worker()
        counter.process(2)
        assert counter.finish(future) == 0
    assert "task#0" not in caplog.text


def test_the_server_is_shown_the_backlog(cluster):
    with farcall.Executor(cluster.url) as ex:
        ex.array(time.sleep, [3] * 1000)
        try:
            wait_until(lambda: cluster.queued() > 800)
        finally:
            farcall.cancel(ex)

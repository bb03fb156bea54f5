import os
import signal

import pytest

import farcall

from support import hyperqueue
from support.interruptions import Gate, is_running, kill_client_and_resume
from support.processes import wait_until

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


def test_a_killed_client_leaves_nothing_and_resumes(cluster, tmp_path):
    kill_client_and_resume(cluster.url, tmp_path, after_kill=lambda: wait_until(lambda: not cluster.leftovers()))

import os
import signal

import psutil
import pytest

import farcall

from support import network, ray
from support.dask import python_without_farcall
from support.interruptions import Gate, is_running, kill_client_and_resume
from support.processes import wait_until

engine = pytest.importorskip("ray")
pytestmark = pytest.mark.engine

SQUARES = [i * i for i in range(6)]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """Its nodes have no farcall."""
    python = python_without_farcall(tmp_path_factory.mktemp("env"))
    with ray.cluster(1, python=python, quick_timeouts=True) as started:
        yield started


@pytest.mark.slow
def test_work_and_results_survive_a_killed_child_worker_and_node(cluster, tmp_path_factory):
    node = cluster.add_node(1, resources={"far": 1})
    with farcall.Executor(cluster.url) as ex:
        assert "farcall-runtime" in ex.submit(lambda: __import__("farcall").__file__).result()
        for victim in "child", "worker", "node":
            gate = Gate(tmp_path_factory.mktemp(victim))
            far = ex.options(resources={"far": 1})
            large = far.submit(lambda: b"ab" * (5 << 20))
            assert far.submit(len, large).result() == 10 << 20
            array = far.array(gate.task, range(6))
            ((_, child, host),) = gate.entries(1)
            if victim == "node":
                node.kill()
                cluster.add_node(1, resources={"far": 1})
            else:
                os.kill(child if victim == "child" else host, signal.SIGKILL)
            wait_until(lambda child=child: not is_running(child))
            gate.open()
            assert list(array.results()) == SQUARES
            killed, *later = [task for task, _, _ in gate.entries(7)]
            # A node's death also sends the queued batches again, once, and one may have just begun.
            most = 2 if victim == "node" else 1
            assert all(1 <= later.count(task) <= most for task in range(6)), (killed, later)
            assert far.submit(bytes.count, large, b"ab").result() == 5 << 20
            assert large.result() == b"ab" * (5 << 20)
    assert all(path.is_relative_to(node.scratch) for path in cluster.leftovers())


@pytest.mark.slow
def test_a_killed_client_leaves_nothing_and_resumes(cluster, tmp_path):
    before = cluster.leftovers()
    kill_client_and_resume(
        "ray",
        tmp_path,
        env={"RAY_ADDRESS": cluster.address},
        after_kill=lambda: wait_until(lambda: cluster.leftovers() == before),
    )


@pytest.mark.slow
def test_work_survives_the_death_of_the_heads_process_for_this_client(cluster, tmp_path, monkeypatch):
    # A race in Ray can abort it when a cancel meets a task's end.
    monkeypatch.setenv("RAY_CLIENT_RECONNECT_GRACE_PERIOD", "5")
    with farcall.Executor(cluster.url, progress=False) as ex:
        gate = Gate(tmp_path)
        array = ex.array(gate.task, range(6))
        ((_, child, _), *_) = gate.entries(1)
        processes = map(psutil.Process, cluster.nodes[0].pids())
        servers = [process for process in processes if "--mode=specific-server" in process.cmdline()]
        max(servers, key=psutil.Process.create_time).kill()
        wait_until(lambda: not is_running(child))
        gate.open()
        assert list(array.results(90)) == SQUARES


@pytest.mark.root
def test_work_survives_a_partition_of_a_node_and_of_the_client(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("RAY_CLIENT_RECONNECT_GRACE_PERIOD", "5")
    with network.hosts(2) as (here, head, other), ray.cluster(1, host=head, quick_timeouts=True) as cluster:
        cluster.add_node(1, host=other)
        with farcall.Executor(cluster.url, progress=False) as ex:
            gate = Gate(tmp_path_factory.mktemp("node"))
            array = ex.array(gate.task, range(6))
            gate.entries(2)
            other.partition()
            gate.open()
            assert list(ex.map(abs, array.results(), timeout=60)) == SQUARES
            other.heal()

            large = ex.submit(bytes.upper, b"ab" * (5 << 20))
            farcall.wait([large])
            gate = Gate(tmp_path_factory.mktemp("client"))
            array = ex.array(gate.task, range(6))
            gate.entries(1)
            here.partition()
            wait_until(lambda: not engine.is_initialized(), 60)
            gate.open()
            here.heal()
            assert list(array.results()) == SQUARES
            assert ex.submit(bytes.count, large, b"AB").result() == 5 << 20
        assert not list(cluster.nodes[0].scratch.iterdir())

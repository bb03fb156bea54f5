"""Runs on real dispy nodes that finish although processes die and networks fail."""

import collections
import contextlib
import os
import signal
import socket
import subprocess
import sys
import time

import pytest

import farcall

pytest.importorskip("dispy")

from farcall.backends.dispy import wire
from farcall.backends.dispy.node import PATIENCE_SECONDS

from support.dispy import SECRET, Node, dispy_nodes
from support.network import hosts
from support.processes import wait_until, write_script

pytestmark = [pytest.mark.engine, pytest.mark.slow]


class Gate:
    """Tasks that note each start, and then wait to be let through."""

    def __init__(self, folder):
        self._log, self._opened = log, opened = folder / "starts", folder / "opened"
        log.touch()

        def task(number, data=b""):
            with open(log, "a") as file:
                file.write(f"{number} {os.getpid()}\n")
            while not opened.exists():
                time.sleep(0.02)
            return number + len(data)

        self.task = task

    def starts(self, count=0):
        """(number, process id) for each start so far, once there are `count`."""
        wait_until(lambda: self._log.read_text().count("\n") >= count, 60)
        return [tuple(map(int, line.split())) for line in self._log.read_text().splitlines()]

    def open(self):
        self._opened.touch()


@pytest.fixture
def gate(tmp_path):
    return Gate(tmp_path)


@pytest.fixture(scope="module")
def running_node():
    with dispy_nodes(1) as nodes:
        yield nodes[0]


@pytest.fixture
def node(running_node):
    if not running_node.process:
        running_node.start()
    yield running_node
    wait_until(running_node.is_clean)


@contextlib.contextmanager
def executor(url, **options):
    """Does not wait for tasks that a failed test left at the gate."""
    ex = farcall.Executor(url, secret=SECRET, **options)
    try:
        yield ex
    except BaseException:
        ex.__exit__(KeyboardInterrupt, KeyboardInterrupt(), None)
        raise
    ex.shutdown()


@pytest.mark.parametrize("victim", ["child", "job", "keeper"])
def test_a_killed_process_costs_one_rerun_and_no_cpu(node, gate, victim):
    with executor(node.url) as ex:
        future = ex.submit(gate.task, 1, bytes(2 << 20))
        ((_, first),) = gate.starts(1)
        (pid,) = node.pids(victim)
        os.kill(pid, signal.SIGKILL)
        # The node has one CPU, so a second start shows that the dead job's was given back.
        gate.starts(2)
        wait_until(lambda: first not in node.processes())
        gate.open()
        assert future.result(30) == 1 + (2 << 20)
        assert len(gate.starts()) == 2


@pytest.mark.parametrize("with_jobs", [True, False])
def test_a_killed_node_comes_back(node, gate, with_jobs):
    with executor(node.url) as ex:
        made = ex.submit(bytes, 2 << 20)
        future = ex.submit(gate.task, 1, made)
        gate.starts(1)
        node.kill(with_jobs)
        gate.open()
        node.start()
        assert future.result(60) == 1 + (2 << 20)
        assert len(gate.starts()) == 2


def test_nodes_join_and_leave(node, gate, tmp_path, caplog):
    late = Node(tmp_path, "127.0.0.3")
    with executor(f"{node.url},{late.host}") as ex:
        assert "127.0.0.3: it is unreachable" in caplog.text
        futures = [ex.submit(gate.task, number) for number in range(2)]
        gate.starts(1)
        with late:
            assert gate.starts(2)[1][1] in late.pids("child")
            late.process.terminate()
            late.process.wait(30)
        gate.open()
        assert [future.result(30) for future in futures] == [0, 1]
    assert sorted(number for number, _ in gate.starts()) == [0, 1, 1]


@pytest.mark.parametrize("idle", [True, False])
def test_a_node_that_forgot_the_client_is_set_up_again(node, gate, monkeypatch, idle):
    opened = []
    open_computation = wire.Computation.open
    monkeypatch.setattr(
        wire.Computation, "open", lambda self, port: opened.append(self) or open_computation(self, port)
    )
    data = bytes(2 << 20)
    with executor(node.url) as ex:
        assert ex.submit(len, data).result(30) == len(data)
        if not idle:
            future = ex.submit(gate.task, 0, data)
            gate.starts(1)
        # What the node does to a client that it takes for a zombie.
        opened[0].close()
        gate.open()
        if idle:
            future = ex.submit(gate.task, 0, data)
        assert future.result(30) == len(data)
    assert len(opened) == 2


def test_files_removed_from_a_node_are_sent_again(node):
    data = os.urandom(2 << 20)
    with executor(node.url) as ex:
        assert ex.submit(len, data).result(30) == len(data)
        (blob,) = [path for path, content in node.contents().items() if data in content]
        blob.unlink()
        assert ex.submit(bytes, data).result(30) == data


def test_a_long_silent_job_is_not_taken_for_lost(node, gate, monkeypatch):
    monkeypatch.setattr("farcall.backends.dispy.node.PATIENCE_SECONDS", 3)
    monkeypatch.setattr("farcall.backends.dispy.session._MOST_MISSED_PULSES", 2)
    with executor(node.url) as ex:
        future = ex.submit(gate.task, 1)
        gate.starts(1)
        with pytest.raises(TimeoutError):
            future.result(6)
        gate.open()
        assert future.result(30) == 1
    assert len(gate.starts()) == 1


def test_futures_fail_when_no_node_returns(node, gate):
    with executor(node.url, reconnect_timeout=1) as ex:
        future = ex.submit(gate.task, 1)
        gate.starts(1)
        node.kill()
        with pytest.raises(farcall.BackendError, match="unreachable"):
            future.result(30)


def test_a_stray_http_request_does_not_end_the_run(gate):
    request = b"GET / HTTP/1.1\r\nHost: localhost\r\nUser-Agent: curl/8.5.0\r\nAccept: */*\r\n\r\n"
    with dispy_nodes(1, port=9801) as (node,), executor(node.url) as ex:
        future = ex.submit(gate.task, 1)
        gate.starts(1)
        for address in (node.host, node.port), ("127.0.0.1", node.port - 1):
            with socket.create_connection(address, 10) as stray:
                stray.sendall(request)
        gate.open()
        assert future.result(60) == 1
        assert list(ex.map(abs, range(-100, 0))) == list(range(100, 0, -1))


CLIENT = """
    import os, sys, time, farcall

    def square(number, folder):
        with open(f"{folder}/starts", "a") as file:
            file.write(f"{number} {os.getpid()}\\n")
        while number == 5 and not os.path.exists(f"{folder}/opened"):
            time.sleep(0.02)
        return number * number

    with farcall.Executor(sys.argv[1], journal="run.farcall") as ex:
        print([ex.submit(square, number, os.getcwd()).result() for number in range(10)])
"""


@contextlib.contextmanager
def client(folder, node):
    with subprocess.Popen(
        [sys.executable, write_script(folder, CLIENT), node.url],
        cwd=folder,
        env={**os.environ, "FARCALL_DISPY_SECRET": SECRET},
        stdout=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            yield process
        finally:
            process.kill()


@pytest.mark.parametrize("at_once", [True, False])
def test_a_killed_client_is_followed_by_one_that_resumes(node, gate, tmp_path, at_once):
    with client(tmp_path, node):
        gate.starts(6)
    if not at_once:
        wait_until(node.is_clean, 15)
    with client(tmp_path, node) as second:
        gate.starts(7)
        gate.open()
        assert second.communicate(timeout=60)[0] == f"{[number * number for number in range(10)]}\n"
    assert collections.Counter(number for number, _ in gate.starts()) == {**dict.fromkeys(range(10), 1), 5: 2}


@pytest.mark.large
def test_a_client_that_is_stopped_for_long_loses_nothing(node, gate, tmp_path):
    with client(tmp_path, node) as process:
        gate.starts(6)
        process.send_signal(signal.SIGSTOP)
        gate.open()
        time.sleep(70)  # Longer than any limit on either side.
        process.send_signal(signal.SIGCONT)
        assert process.communicate(timeout=60)[0] == f"{[number * number for number in range(10)]}\n"
    assert len(gate.starts()) == 10


@pytest.mark.large
@pytest.mark.timeout(300)
def test_the_nodes_zombie_sweep_harms_neither_an_idle_run_nor_a_long_task(gate):
    with dispy_nodes(2, "--zombie_interval", 1, port=9801) as nodes:
        with executor(nodes[0].url) as idle, executor(nodes[1].url) as busy:
            pid = idle.submit(os.getpid).result(30)
            future = busy.submit(gate.task, 1)
            wait_until(lambda: "marked as zombie" in nodes[1].log.read_text(), 200)
            gate.open()
            assert (future.result(30), len(gate.starts())) == (1, 1)
            assert busy.submit(abs, -2).result(30) == 2
            assert idle.submit(os.getpid).result(30) == pid
        wait_until(lambda: all(node.is_clean() for node in nodes))


@contextlib.contextmanager
def remote_nodes(folder, count):
    with hosts(count) as (here, *others), contextlib.ExitStack() as stack:
        nodes = [stack.enter_context(Node(folder, host.address, prefix=host.prefix)) for host in others]
        yield here, others, nodes, "dispy://" + ",".join(node.host for node in nodes)
        wait_until(lambda: all(node.is_clean() for node in nodes))


@pytest.mark.root
def test_a_partitioned_node_loses_its_work_and_rejoins(gate, tmp_path):
    with remote_nodes(tmp_path, 2) as (_, others, nodes, url), executor(url) as ex:
        futures = [ex.submit(gate.task, number) for number in range(2)]
        gate.starts(2)
        (old_keeper,) = nodes[1].pids("keeper")
        others[1].partition()
        gate.open()
        assert [future.result(PATIENCE_SECONDS + 30) for future in futures] == [0, 1]
        assert len(gate.starts()) == 3
        others[1].heal()

        def workers():
            return set(ex.array(lambda _: time.sleep(0.3) or os.getpid(), range(4)).results())

        wait_until(lambda: workers() & set(nodes[1].pids("child")), 45)
        wait_until(lambda: old_keeper not in nodes[1].processes())


@pytest.mark.root
@pytest.mark.parametrize(("seconds", "starts"), [(11, 1), (PATIENCE_SECONDS + 15, 2)], ids=["brief", "long"])
def test_a_partitioned_client_goes_on(gate, tmp_path, seconds, starts):
    with remote_nodes(tmp_path, 1) as (here, _, _, url), executor(url) as ex:
        future = ex.submit(gate.task, 1, ex.submit(bytes, 2 << 20))
        gate.starts(1)
        here.partition()
        gate.open()
        with pytest.raises(TimeoutError):
            future.result(seconds)
        here.heal()
        assert future.result(60) == 1 + (2 << 20)
        assert len(gate.starts()) == starts


@pytest.mark.root
def test_a_host_that_never_answers_is_named():
    with hosts(1) as (_, silent):
        silent.partition()
        started = time.monotonic()
        with pytest.raises(farcall.BackendError, match=f"{silent.address}: it is unreachable"):
            farcall.Executor(f"dispy://{silent.address}")
        assert time.monotonic() - started < 15


@pytest.mark.root
def test_a_firewall_on_the_client_is_named(tmp_path):
    rules = "table inet wall { chain in { type filter hook input priority 0; tcp dport 9700 reject; }; }"
    with remote_nodes(tmp_path, 1) as (here, _, _, url):
        here.run("nft", rules)
        try:
            with pytest.raises(farcall.BackendError, match="port 9700: is a firewall"):
                farcall.Executor(url, secret=SECRET)
        finally:
            here.run("nft", "delete table inet wall")

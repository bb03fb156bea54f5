"""dispy nodes that are broken, frozen or shut down."""

import os
import signal
import time

import pytest

import farcall

pytest.importorskip("dispy")

from farcall.backends.dispy.backend import DispyBackend

from support.dispy import SECRET, Node, dispy_nodes
from support.processes import wait_until
from support.troubles import Counter, crashes_on_a_broken_node, frozen, losses

pytestmark = [pytest.mark.engine, pytest.mark.slow]

PORT = 9901


@pytest.fixture
def nodes():
    with dispy_nodes(2, port=PORT) as started:
        yield started


def node_of(nodes, pid):
    return next(node for node in nodes if pid in node.processes())


def test_a_broken_node_is_set_aside(tmp_path, caplog):
    (crashes := tmp_path / "crashes").mkdir()
    with (
        Node(tmp_path, "127.0.0.2", port=PORT, prefix=["env", "NODE_HEALTH=bad"]) as broken,
        Node(tmp_path, "127.0.0.3", port=PORT) as healthy,
        farcall.Executor(f"{broken.url},{healthy.host}:{PORT}", secret=SECRET) as ex,
    ):
        assert list(ex.array(crashes_on_a_broken_node(crashes), range(30)).results()) == list(range(30))
    assert 0 < len(os.listdir(crashes)) < 15
    assert f"{broken.host}:{PORT}" in caplog.text


def test_batches_go_round_the_nodes_that_they_must_avoid(nodes, monkeypatch):
    submit = DispyBackend.submit

    def avoiding(backend, batch):
        batch.avoid = [backend.workers()[0].name]
        return submit(backend, batch)

    monkeypatch.setattr(DispyBackend, "submit", avoiding)
    with farcall.Executor(nodes.url, secret=SECRET) as ex:
        folders = [ex.submit(lambda: time.sleep(0.2) or os.getcwd()) for _ in range(4)]
        assert all(folder.result(30).startswith(str(nodes[1].folder)) for folder in folders)


def test_a_frozen_node_loses_its_work_without_blame_and_rejoins(nodes, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("farcall.backends.dispy.node.PATIENCE_SECONDS", 3)
    lost, counter = losses(monkeypatch, DispyBackend), Counter(tmp_path)
    with farcall.Executor(nodes.url, secret=SECRET) as ex:
        future = ex.submit(counter.task)
        node = node_of(nodes, counter.process(1))
        with frozen(node.process.pid, *node.processes()):
            counter.process(2)
            counter.finish(future)
        assert [(error.worker, error.blameless) for error in lost] == [(f"{node.host}:{PORT}", True)]
        assert "has been silent" in caplog.text

        def folders():
            return ex.array(lambda _: time.sleep(0.3) or os.getcwd(), range(4)).results()

        wait_until(lambda: any(folder.startswith(str(node.folder)) for folder in folders()))


@pytest.mark.parametrize("every_process", [False, True])
def test_a_task_moves_without_blame_when_its_node_is_shut_down(nodes, tmp_path, monkeypatch, caplog, every_process):
    """Its state takes several reports of the largest size."""
    lost, counter = losses(monkeypatch, DispyBackend), Counter(tmp_path, ballast=10 << 20)
    with farcall.Executor(nodes.url, secret=SECRET) as ex:
        future = ex.submit(counter.task)
        node = node_of(nodes, counter.process(1))
        for pid in [node.process.pid, *(node.processes() if every_process else ())]:
            os.kill(pid, signal.SIGTERM)
        counter.process(2)
        repeated = counter.finish(future)
        node.process.wait(30)
    assert every_process or not repeated
    assert all(error.planned for error in lost)
    assert "SIGTERM" not in caplog.text
    wait_until(node.is_clean)


@pytest.mark.large
@pytest.mark.timeout(300)
def test_the_end_of_a_nodes_service_is_known_beforehand(tmp_path):
    # A node whose end is less than a minute away shuts down at once.
    end = time.strftime("%H:%M", time.localtime(time.time() + 130))
    with (
        Node(tmp_path, "127.0.0.2", "--service_end", end, port=PORT) as ending,
        Node(tmp_path, "127.0.0.3", port=PORT) as staying,
        farcall.Executor(f"{ending.url},{staying.host}:{PORT}", secret=SECRET) as ex,
    ):
        folders = [ex.options(duration="1h").submit(lambda: time.sleep(0.2) or os.getcwd()) for _ in range(4)]
        assert all(folder.result(30).startswith(str(staying.folder)) for folder in folders)
        counter = Counter(tmp_path)
        future = ex.submit(counter.task)
        assert counter.process(1) in ending.processes()
        ending.process.wait(150)
        counter.process(2)
        assert counter.finish(future) == 0

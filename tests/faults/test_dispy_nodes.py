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
        wait_for_a_task_on(node, ex)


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


def in_service(folder, seconds, until="--service_end"):
    """For up to a minute less. dispy takes a time of day, so this node's clock is kept far from midnight."""
    hours = time.gmtime().tm_hour - 12
    end = time.strftime("%H:%M", time.gmtime(time.time() - hours * 3600 + seconds))
    return Node(folder, "127.0.0.2", until, end, port=PORT, prefix=["env", f"TZ=NOON{hours:+}"])


def wait_for_a_task_on(node, ex):
    def folders():
        return ex.array(lambda _: time.sleep(0.3) or os.getcwd(), range(4)).results(30)

    wait_until(lambda: any(folder.startswith(str(node.folder)) for folder in folders()))


def test_a_node_whose_service_ends_takes_the_tasks_that_fit(tmp_path):
    with (
        in_service(tmp_path, 1800) as ending,
        Node(tmp_path, "127.0.0.3", port=PORT) as staying,
        farcall.Executor(f"{ending.url},{staying.host}:{PORT}", secret=SECRET) as ex,
    ):
        wait_for_a_task_on(ending, ex.options(duration="10m"))
        folders = [ex.options(duration="1h").submit(lambda: time.sleep(0.2) or os.getcwd()) for _ in range(4)]
        assert all(folder.result(30).startswith(str(staying.folder)) for folder in folders)


def test_a_task_that_outlasts_every_nodes_service_is_refused(tmp_path):
    with in_service(tmp_path, 1800) as ending, farcall.Executor(ending.url, secret=SECRET) as ex:
        assert ex.submit(pow, 2, 5).result(30) == 32
        with pytest.raises(farcall.ResourceError, match="duration= asks for 3600 s"):
            ex.options(duration="1h").submit(pow, 2, 5).result(30)


@pytest.mark.large
@pytest.mark.timeout(300)
def test_a_task_moves_before_its_nodes_service_ends(tmp_path):
    # A node whose end is less than a minute away shuts down at once.
    with in_service(tmp_path, 130) as ending, Node(tmp_path, "127.0.0.3", port=PORT) as staying:
        staying.kill()
        with farcall.Executor(f"{ending.url},{staying.host}:{PORT}", secret=SECRET) as ex:
            counter = Counter(tmp_path)
            future = ex.submit(counter.task)
            assert counter.process(1) in ending.processes()
            staying.start()
            ending.process.wait(150)
            assert counter.process(2) in staying.processes()
            assert counter.finish(future) == 0

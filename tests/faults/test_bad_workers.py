"""Workers on which tasks fail, on an engine that cannot steer round them."""

import os
import time

import pytest

import farcall
from farcall.backends import BatchLost
from farcall.planning import health
from farcall.worker.supervisor import host

from support import fleet
from support.processes import wait_until

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _quick_declines(monkeypatch):
    monkeypatch.setattr(host, "_DECLINING_SECONDS", 0.3)


def failing_on_bad(how):
    def work(n):
        if os.environ["WORKER"].startswith("bad"):
            how()
        time.sleep(0.3)
        return n

    return work


@pytest.mark.parametrize(
    ("how", "retries", "cause"),
    [(lambda: os._exit(70), 0, "status 70"), (lambda: open("/no/mount"), 1, "/no/mount")],  # noqa: SIM115
)
def test_retries_go_elsewhere_and_the_worker_is_named_once(monkeypatch, caplog, how, retries, cause):
    fleet.use(monkeypatch, ["bad", "good"])
    with farcall.Executor() as ex:
        assert list(ex.options(retries=retries).map(failing_on_bad(how), range(12))) == list(range(12))
    (warning,) = [message for message in caplog.messages if "set aside" in message]
    assert warning.startswith("worker bad ") and cause in warning


def test_many_bad_workers_do_not_use_up_a_tasks_chances(monkeypatch):
    fleet.use(monkeypatch, ["bad1", "bad2", "bad3", "bad4", "good"])
    monkeypatch.setattr(host, "_DECLINING_SECONDS", 2)
    with farcall.Executor() as ex:
        assert ex.submit(failing_on_bad(os.abort), 5).result(120) == 5


def test_a_task_that_cannot_be_loaded_on_one_worker_needs_no_retries(monkeypatch):
    class Picky:
        def __reduce__(self):
            return eval, ("1 / (__import__('os').environ['WORKER'] == 'good')",)

    fleet.use(monkeypatch, ["bad", "good"])
    with farcall.Executor() as ex:
        assert [future.result(60) for future in [ex.submit(abs, Picky()) for _ in range(5)]] == [1] * 5


def test_a_worker_that_raises_at_once_does_not_eat_the_array_and_is_tried_again(monkeypatch, tmp_path, caplog):
    monkeypatch.setattr(health, "_FIRST_PAUSE", 2)
    fleet.use(monkeypatch, ["bad", "good"])

    def work(_):
        if os.environ["WORKER"] == "bad" and not (tmp_path / "mended").exists():
            time.sleep(0.3)
            raise OSError("/data is not mounted")
        time.sleep(0.3)
        return os.environ["WORKER"]

    with farcall.Executor() as ex:
        results = ex.options(return_exceptions=True).map(work, range(10_000), buffersize=4, ordered=False)
        wait_until(lambda: next(results) and "set aside" in caplog.text)
        assert "/data is not mounted" in caplog.text
        (tmp_path / "mended").touch()
        wait_until(lambda: next(results) == "bad")
        results.close()
    assert caplog.text.count("set aside") == 1


@pytest.mark.parametrize("how", [os.abort, lambda: 1 / 0])
def test_a_bug_in_every_task_sets_nobody_aside(monkeypatch, caplog, how):
    fleet.use(monkeypatch, ["a", "b"])
    with farcall.Executor() as ex:
        assert len(ex.options(retries=1).array(lambda _: how(), range(4)).failures(120)) == 4
        assert ex.submit(abs, -1).result(60) == 1
    assert "set aside" not in caplog.text


def test_planned_departures_take_no_blame(monkeypatch, tmp_path):
    opened = fleet.use(monkeypatch, ["a"])

    def work():
        (tmp_path / str(os.getpid())).touch()
        while not (tmp_path / "go").exists():
            time.sleep(0.01)
        return "finished"

    with farcall.Executor() as ex:
        future = ex.submit(work)
        for retired in range(7):
            wait_until(lambda: len(list(tmp_path.iterdir())) > retired)  # noqa: B023
            opened[0].lose_all(BatchLost("it was retired", worker="a", planned=True))
        (tmp_path / "go").touch()
        assert future.result(60) == "finished"

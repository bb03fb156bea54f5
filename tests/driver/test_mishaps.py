"""Failures of the connection, of starting a process and of closing."""

import errno
import os
import subprocess
import threading
from concurrent.futures import Future

import pytest

import farcall
from farcall.backends import Disconnected
from farcall.blobs.spill import SpillStore
from farcall.driver import engine, loop
from farcall.journal.database import Database

from support import remote
from support.processes import wait_until
from support.remote import Remote, hold_up

pytestmark = pytest.mark.slow

LARGE = 2 << 20


@pytest.fixture
def quick_polls(monkeypatch):
    monkeypatch.setattr(engine, "_POLL_SECONDS", 0.005)
    monkeypatch.setattr(loop, "TICK_SECONDS", 0.005)


@pytest.mark.usefixtures("quick_polls")
@pytest.mark.parametrize("takes_a_lost_result", [False, True])
def test_a_task_that_breaks_the_connection_fails_alone(monkeypatch, takes_a_lost_result):
    class Fragile(Remote):
        def submit(self, batch):
            if b"poison" not in batch.payload:
                return super().submit(batch)
            future = Future()
            threading.Timer(0.02, future.set_exception, [Disconnected("the server choked")]).start()
            return future

    remote.use(monkeypatch, Fragile)
    with farcall.Executor(workers=2) as ex:
        data = ex.submit(bytes, LARGE if takes_a_lost_result else 1)
        futures = [ex.submit(lambda word, _: len(word), word, data) for word in ["a"] * 20 + ["poison"] + ["b"] * 20]
        error = futures.pop(20).exception(100)
        assert isinstance(error, farcall.WorkerLost) and "the server choked" in str(error)
        assert [future.result(60) for future in futures] == [1] * 40


@pytest.mark.usefixtures("quick_polls")
def test_closing_waits_for_reconnecting_and_only_the_driver_lists_workers(monkeypatch):
    calls = []

    class Flaky(Remote):
        grows = False

        def submit(self, batch):
            raise Disconnected("cut off")

        def reconnect(self):
            calls.append("reconnected")

        def close(self):
            calls.append("closed")
            super().close()

    remote.use(monkeypatch, Flaky)
    entered, go_on = hold_up(monkeypatch, Flaky, "reconnect")
    ex = farcall.Executor(reconnect_timeout=0.2)
    setters, set_attribute = set(), object.__setattr__

    def note(self, name, value):
        setters.add(threading.current_thread().name)
        set_attribute(self, name, value)

    monkeypatch.setattr(engine.Engine, "__setattr__", note)
    with pytest.raises(farcall.ResourceError):
        ex.options(resources={"CPU": 9}).submit(abs, 1)
    assert isinstance(ex.submit(abs, 1).exception(30), farcall.BackendError) and entered.wait(30)
    assert not ex._run.mailbox.closed.wait(2.5) and calls == []
    go_on.set()
    ex.shutdown()
    assert calls == ["reconnected", "closed"] and setters == {"farcall-driver"}


@pytest.mark.parametrize("from_the_start", [False, True])
def test_a_process_that_cannot_be_started_is_tried_again(monkeypatch, from_the_start):
    refusals, start = [], subprocess.Popen

    def short_of_processes(*args, **options):
        if refusals:
            raise OSError(errno.EAGAIN, refusals.pop())
        return start(*args, **options)

    monkeypatch.setattr(subprocess, "Popen", short_of_processes)
    refusals += ["try again"] * 4 * from_the_start
    with farcall.Executor(workers=1) as ex:
        refusals += ["try again"] * 3
        assert list(ex.options(fresh=True).map(abs, [-1, -2], timeout=60)) == [1, 2]
    assert not refusals


def no_space(*_):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def test_a_full_disk_at_the_end_loses_no_result(monkeypatch):
    with farcall.Executor(workers=1) as ex:
        futures = [ex.submit(bytes, LARGE + n) for n in range(3)]
        monkeypatch.setattr(SpillStore, "spill", no_space)
    assert [len(future.result()) for future in futures] == [LARGE, LARGE + 1, LARGE + 2]


def test_a_result_that_cannot_be_fetched_at_the_end_is_an_error_and_the_others_are_kept(monkeypatch):
    class Stingy(Remote):
        def fetch(self, reference, path):
            (no_space if (self.folder / reference).stat().st_size > LARGE else super().fetch)(reference, path)

    remote.use(monkeypatch, Stingy)
    with pytest.raises(farcall.BackendError, match=r"bytes#1 was lost.*No space"), farcall.Executor() as ex:
        futures = [ex.submit(bytes, size) for size in (LARGE, 2 * LARGE, LARGE)]
    assert futures[0].result() == futures[2].result() == bytes(LARGE)
    assert isinstance(futures[1].exception(), farcall.BackendError)


def fail_the_last_commit(monkeypatch, message):
    commit = Database.commit

    def all_but_the_last(database, state, waiting):
        if state != "running":
            raise farcall.JournalError(message)
        commit(database, state, waiting)

    monkeypatch.setattr(Database, "commit", all_but_the_last)


def test_a_last_commit_that_fails_is_an_error(monkeypatch, tmp_path):
    fail_the_last_commit(monkeypatch, "the disk is full")
    with pytest.raises(farcall.JournalError, match="full"), farcall.Executor(workers=1, journal=tmp_path / "run") as ex:
        future = ex.submit(abs, -1)
    assert future.result() == 1


def test_a_full_disk_that_stopped_the_run_is_not_raised_again_at_its_end(monkeypatch, tmp_path, caplog):
    def no_large_values(database, files):
        raise farcall.JournalError("no room for a value")

    monkeypatch.setattr(Database, "add_files", no_large_values)
    fail_the_last_commit(monkeypatch, "no room for a row")
    with farcall.Executor(workers=1, journal=tmp_path / "run") as ex:
        assert "no room for a value" in str(ex.submit(bytes, LARGE).exception(60))
    assert "no room for a row" in caplog.text


def test_a_request_that_no_worker_takes_does_not_hold_up_a_slightly_smaller_one(monkeypatch):
    class Unlisted(Remote):
        lists_workers = False

        def submit(self, batch):
            return Future() if batch.resources["memory"] > 10_000 else super().submit(batch)

    remote.use(monkeypatch, Unlisted)
    with farcall.Executor() as ex:
        stuck = [ex.options(resources={"memory": 10_001 + n}).submit(abs, n) for n in range(5)]
        assert ex.options(resources={"memory": 10_000}).submit(abs, -1).result(30) == 1
        wait_until(lambda: all([future.cancel() for future in stuck]))  # noqa: C419


@pytest.mark.parametrize("as_array", [False, True])
def test_an_error_that_stops_the_run_is_raised_at_its_end_if_nobody_has_seen_it(monkeypatch, tmp_path, as_array):
    def no_large_values(database, files):
        raise farcall.JournalError("no room for a value")

    monkeypatch.setattr(Database, "add_files", no_large_values)
    with (
        pytest.raises(farcall.JournalError, match="no room"),
        farcall.Executor(workers=1, journal=tmp_path / "a") as ex,
    ):
        farcall.wait(ex.array(bytes, [LARGE]) if as_array else ex.submit(bytes, LARGE))
    ex.shutdown()
    with pytest.raises(ZeroDivisionError), farcall.Executor(workers=1, journal=tmp_path / "b") as ex:
        ex.submit(bytes, LARGE), 1 / 0


def test_a_pause_before_a_retry_is_shown():
    with farcall.Executor(workers=1, progress=False) as ex:
        future = ex.options(retries=1, backoff=100).submit(int, "x")
        shown = []
        ex._run.driver.status._progress.update = lambda tallies, waiting: shown.append(waiting)
        wait_until(lambda: any("before a task that has raised is tried again" in text for text in shown))
        farcall.cancel(future)
    assert future.cancelled()

"""While one transfer, commit or checksum is held up, other tasks go on."""

import os
import threading

import pytest

import farcall
from farcall.blobs.spill import SpillRef, SpillStore
from farcall.journal import database, lookups

from support import remote
from support.processes import wait_until
from support.remote import Remote, hold_up

LARGE = 2 << 20


@pytest.fixture(autouse=True)
def _remote(monkeypatch):
    remote.use(monkeypatch)


def passes(ex, held, slow):
    """An unrelated task ends while the `slow` one waits."""
    entered, go_on = held
    try:
        assert entered.wait(30)
        assert ex.submit(abs, -1).result(30) == 1
        assert not slow.done()
    finally:
        go_on.set()
    return True


def test_an_upload(monkeypatch):
    held = hold_up(monkeypatch, Remote, "put", lambda backend, name, path: path.stat().st_size >= LARGE)
    with farcall.Executor(workers=1) as ex:
        slow = [ex.submit(len, os.urandom(LARGE)) for _ in range(3)]
        assert held[0].wait(30) and slow[0].cancel()
        assert passes(ex, held, slow[1])
    assert [future.result() for future in slow[1:]] == [LARGE] * 2


@pytest.mark.parametrize("step", [(Remote, "fetch"), (database, "file_checksum")])
def test_bringing_a_large_result_into_the_journal(monkeypatch, tmp_path, step):
    held = hold_up(monkeypatch, *step)
    with farcall.Executor(workers=2, journal=tmp_path / "run") as ex:
        assert passes(ex, held, slow := ex.submit(bytes, LARGE))
    assert slow.result() == bytes(LARGE)


def test_checking_a_recorded_result(monkeypatch, tmp_path):
    with farcall.Executor(journal=tmp_path / "run") as ex:
        first = ex.submit(os.urandom, LARGE)
    held = hold_up(monkeypatch, lookups, "file_checksum")
    with farcall.Executor(journal=tmp_path / "run") as ex:
        assert passes(ex, held, again := ex.submit(os.urandom, LARGE))
    assert again.result() == first.result()


def test_a_commit_holds_back_results_but_not_other_work(monkeypatch, tmp_path):
    with farcall.Executor(workers=2, journal=tmp_path / "run") as ex:
        entered, go_on = hold_up(monkeypatch, database.Database, "commit", lambda self, *_: "calls" in self._rows)
        first = ex.submit(abs, -1)
        try:
            assert entered.wait(30)
            dependent, other = ex.submit(str, first), ex.submit((tmp_path / "ran").touch)
            wait_until((tmp_path / "ran").exists)
            assert not (first.done() or dependent.running() or other.done())
        finally:
            go_on.set()
    assert dependent.result() == "1"


def test_the_driver_neither_writes_nor_reads_what_is_over_the_budget(monkeypatch):
    threads, write, read = set(), SpillStore.spill, SpillRef.read

    def reading(kept):
        if kept.on_disk:
            threads.add(("read", threading.current_thread().name))
        return read(kept)

    monkeypatch.setenv("FARCALL_MEMORY_BUDGET", "1")
    monkeypatch.setattr(
        SpillStore, "spill", lambda *args: threads.add(("write", threading.current_thread().name)) or write(*args)
    )
    monkeypatch.setattr(SpillRef, "read", reading)
    with farcall.Executor(workers=2) as ex:
        texts = ex.array(str.upper, [f"{n:05000}" for n in range(50)])
        assert ex.submit(lambda all, one: len(all) + len(one), texts, "x" * 5000).result(30) == 5050
    assert {("write", "farcall-helper"), ("read", "farcall-helper")} <= threads
    assert ("write", "farcall-driver") not in threads

"""A journal loses nothing, shows nothing to other users, and does not grow slower with use."""

import concurrent.futures
import contextlib
import os
import random
import shutil
import sqlite3
import stat
import sys
import threading
import time
from pathlib import Path

import pytest

import farcall
from farcall.journal import database, tidying

from support import commands
from support.processes import wait_until
from support.resuming import Job


@pytest.fixture
def journal(tmp_path):
    return tmp_path / "run.farcall"


def executor(journal, workers=1):
    return farcall.Executor("local", workers=workers, journal=journal, progress=False)


def query(journal, text):
    with contextlib.closing(sqlite3.connect(journal)) as connection:
        return connection.execute(text).fetchall()


def open_to_others(folder):
    return [path.name for path in folder.rglob("*") if stat.S_IMODE(path.stat().st_mode) & 0o077]


@pytest.mark.skipif(sys.platform == "win32", reason="modes say nothing about other users there")
@pytest.mark.parametrize("is_new", [True, False])
def test_all_files_of_a_journal_are_the_owners_alone(journal, is_new):
    folder, umask = journal.parent, os.umask(0o022)
    try:
        if not is_new:
            shutil.unpack_archive(Path(__file__).with_name("formats") / "format-2.zip", folder)
            for suffix in ".log", ".run":
                Path(f"{journal}{suffix}").touch()
            assert len(open_to_others(folder)) >= 6
        with executor(journal) as ex:
            assert len(ex.submit(bytes, 2 << 20).result()) == 2 << 20
            assert ex.submit(int, "a secret").exception()
            assert Path(f"{journal}-wal").exists()
            assert open_to_others(folder) == []
        assert open_to_others(folder) == []
    finally:
        os.umask(umask)


def test_a_new_executor_takes_over_the_journal_once_the_earlier_ones_tasks_are_done(journal):
    def draw(seconds):
        return time.sleep(seconds) or os.urandom(4)

    first = executor(journal)
    unfinished = first.submit(draw, 0.3)
    with executor(journal) as second:
        assert second.submit(draw, 0.3).result() == unfinished.result(timeout=0)
        with pytest.raises(farcall.JournalError, match="in use"):
            executor(journal)
    with pytest.raises(RuntimeError, match="after shutdown"):
        first.submit(draw, 0)


def test_forget_takes_all_stages_of_a_name_or_the_one_that_is_numbered(journal):
    def run():
        with executor(journal) as ex:
            return [*ex.map(os.urandom, [4]), *ex.map(os.urandom, [5]), ex.submit(os.urandom, 6).result()]

    first = run()
    assert tidying.forget(journal, "urandom #2") == 1
    second = run()
    assert [old == new for old, new in zip(first, second, strict=True)] == [True, False, True]
    assert tidying.forget(journal, "urandom") == 3
    assert not set(run()) & set(second)


@pytest.mark.slow
def test_prune_keeps_what_any_executor_of_the_scripts_latest_start_used(tmp_path):
    source = """
        for name in sys.argv[1]:
            assert name != "!"
            with farcall.Executor(workers=1, journal="run.farcall", progress=False) as ex:
                ex.options(name=name).submit(ran, name).result()
        print(0)
    """
    job = Job(tmp_path)
    job.run(source, "abc")
    with job.start(source, "a!b") as crashing:
        assert crashing.wait(timeout=100) == 1
    assert "did not finish" in commands.farcall("prune", job.journal, status=2).stderr
    job.run(source, "ab")
    assert "Dropped 1 result " in commands.farcall("prune", job.journal).stdout
    commands.farcall("forget", job.journal, "a")
    assert job.run(source, "abc").ran == ["a", "c"]


def test_resumes_in_ever_new_orders_leave_no_more_to_read_each_time(journal):
    numbers, drawn, moves = list(range(4, 104)), {}, []
    for seed in range(8):
        random.Random(seed).shuffle(numbers)
        with executor(journal) as ex:
            for number, value in zip(numbers, ex.map(os.urandom, numbers), strict=True):
                assert drawn.setdefault(number, value) == value
        moves += query(journal, "SELECT count(*) FROM moves")[0]
    assert 0 < max(moves) <= 2.2 * len(numbers)


@pytest.mark.slow
def test_checkpoints_that_are_replaced_while_the_disk_is_busy_are_never_written(journal, monkeypatch):
    def simulate(done):
        for step in range(45):
            time.sleep(0.1)
            farcall.checkpoint(step)
        Path(done).touch()
        time.sleep(0.5)
        raise RuntimeError("cut short")

    written, is_free, sync = [], threading.Event(), database.sync

    def slow_sync(path):
        if Path(path).parent.name.endswith(".values") and not Path(path).name.startswith("failed-"):
            written.append(path)
            assert is_free.wait(60)
        sync(path)

    monkeypatch.setattr(database, "sync", slow_sync)
    with executor(journal) as ex:
        future = ex.options(check_files=False).submit(simulate, str(journal.parent / "done"))
        wait_until((journal.parent / "done").exists)
        assert not concurrent.futures.wait([future], timeout=1).done
        is_free.set()
        assert future.exception()
    # The one that held up the disk, and the latest.
    assert len(written) == 2
    assert query(journal, "SELECT file FROM checkpoints") == [(written[1].name,)]


def test_two_copies_of_a_journal_never_give_out_the_same_id(journal):
    with executor(journal) as ex:
        ex.submit(abs, 0)
    copies = [journal, shutil.copy(journal, journal.with_name("copy.farcall"))]
    for copy in copies:
        with executor(copy) as ex:
            ex.submit(abs, 1)
    (first, own), (same, other) = (query(copy, "SELECT id FROM calls ORDER BY id") for copy in copies)
    assert first == same and own != other


@pytest.mark.slow
def test_a_notebooks_cell_can_be_run_again_and_kept_across_one_edit(tmp_path):
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")

    def cell(size):
        return (
            f"def draw(): return os.urandom({size})\n"
            "ex = farcall.Executor(workers=1, journal='run.farcall', progress=False)\n"
            "drawn.append(ex.submit(draw).result())"
        )

    keep = "ex.shutdown(); assert cli.main(['keep', 'run.farcall']) == 0"
    check = "assert list(map(len, drawn)) == [4, 4, 5, 5, 7] and len(set(drawn)) == 3, drawn; ex.shutdown()"
    sources = ["import os, farcall; from farcall import cli; drawn = []", cell(4), cell(4), cell(5), keep]
    cells = [nbformat.v4.new_code_cell(source) for source in (*sources, cell(6), cell(7), check)]
    resources = {"metadata": {"path": str(tmp_path)}}
    nbclient.NotebookClient(nbformat.v4.new_notebook(cells=cells), timeout=100, resources=resources).execute()

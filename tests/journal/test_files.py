"""Journals that cannot be used as they are. None may be destroyed."""

import contextlib
import os
import shutil
import sqlite3
import subprocess

import pytest

import farcall
from farcall.journal import database as journal_module
from farcall.journal import records

from support.journals import edit
from support.processes import wait_until
from support.resuming import Job

SIZES = [8, 8, 8, 2 << 20, 2 << 20]


def run(journal):
    """One record for each of `SIZES`."""
    with farcall.Executor("local", workers=1, journal=journal) as ex:
        return [ex.submit(os.urandom, size).result() for size in SIZES]


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("original")
    return folder, run(folder / "run.farcall")


@pytest.fixture
def journal(original, tmp_path):
    return shutil.copytree(original[0], tmp_path / "copy") / "run.farcall"


def overwrite(path, offset, data):
    with open(path, "r+b") as file:
        file.seek(offset)
        file.write(data)


def replace_with(make):
    return lambda path: (path.unlink(), shutil.rmtree(f"{path}.values"), make(path))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: edit(path, "PRAGMA user_version = 4"), "format 4, newer"),
        (replace_with(lambda path: path.write_text("my notes\n")), "not a farcall journal"),
        (replace_with(lambda path: edit(path, "CREATE TABLE stock (id)")), "not a farcall journal"),
        (replace_with(os.mkdir), "not a regular file"),
        (replace_with(lambda path: os.mkfifo(path)), "not a regular file"),
        (lambda path: os.truncate(path, 50), "damaged"),
        (lambda path: os.truncate(path, path.stat().st_size // 2), "malformed|damaged"),
        (lambda path: overwrite(path, 16384, b"\xff" * (5 * 16384)), "malformed|damaged"),
        (lambda path: edit(path, "DROP TABLE uses"), "no such table"),
    ],
)
def test_a_file_that_cannot_be_used_is_refused_and_left_alone(journal, spoil, message):
    spoil(journal)
    before = contents(journal.parent)
    for attempt in run, farcall.read_journal, run:
        with pytest.raises(farcall.JournalError, match=message):
            attempt(journal)
    assert contents(journal.parent) == before


def test_a_journal_in_use_is_refused_and_can_be_read(original, journal):
    other = Job(journal.parent)
    attempt = """
        try:
            farcall.Executor(journal="run.farcall")
        except farcall.JournalError as error:
            print(repr(str(error)))
    """
    alias = journal.with_name(journal.name.upper())
    if not alias.exists():  # It does where case does not count.
        alias.symlink_to(journal)
    with farcall.Executor("local", workers=1, journal=journal) as ex:
        assert ex.submit(abs, -3).result() == 3
        with pytest.raises(farcall.JournalError, match="in use"):
            run(alias)
        assert farcall.read_journal(journal)["abs"][0] == 3
        assert "in use" in other.run(attempt).value
    assert run(journal) == original[1]


def test_a_damaged_result_is_computed_again(original, journal, caplog):
    before = original[1]
    overwrite(journal, journal.read_bytes().index(before[1]), bytes([before[1][0] ^ 1]))
    (large,) = (path for path in journal.parent.glob("*.values/*") if before[3][99:199] in path.read_bytes())
    overwrite(large, 1000, b"damage")
    recorded = farcall.read_journal(journal)["urandom"]
    for row in 1, 3:
        with pytest.raises(farcall.JournalError, match="damaged"):
            recorded[row]
    after = run(journal)
    assert [new == old for new, old in zip(after, before, strict=True)] == [True, False, True, False, True]
    assert list(map(len, after)) == SIZES
    assert caplog.text.count("will be computed again") == 2
    assert run(journal) == after == list(farcall.read_journal(journal)["urandom"].values())


def test_without_its_large_values_a_journal_keeps_the_rest(original, journal):
    shutil.rmtree(f"{journal}.values")
    assert [new == old for new, old in zip(run(journal), original[1], strict=True)] == [True] * 3 + [False] * 2


def test_code_of_another_python_version_is_not_loaded(tmp_path, monkeypatch, caplog):
    def draw(kind):
        class Own:
            def method(self):
                pass

        extras = {"data": [], "function": lambda: 1, "instance": Own(), "large": [os.urandom(2 << 20), lambda: 1]}
        return os.urandom(8), extras[kind]

    def draws():
        with farcall.Executor("local", workers=1, journal=tmp_path / "run.farcall") as ex:
            return [value[0] for value in ex.map(draw, ["data", "function", "instance", "large"])]

    before = draws()
    monkeypatch.setattr(records, "PYTHON", "3.99")
    with pytest.raises(farcall.JournalError, match="function or class of Python 3"):
        farcall.read_journal(tmp_path / "run.farcall")["draw"][2]
    assert [new == old for new, old in zip(draws(), before, strict=True)] == [True, False, False, False]
    assert "draw runs again" in caplog.text


def test_on_a_network_filesystem_no_shared_memory_is_used(original, journal, tmp_path, monkeypatch):
    (tmp_path / "mounts").write_text(f"/dev/a / ext4 rw 0 0\nserver:/home {journal.parent} nfs4 rw 0 0\n")
    monkeypatch.setattr("farcall.system.posix.files._MOUNTS", tmp_path / "mounts")
    assert not journal_module.is_on_network(tmp_path / "elsewhere.farcall")
    with farcall.Executor("local", workers=1, journal=journal) as ex:
        assert ex.submit(abs, -3).result() == 3 == farcall.read_journal(journal)["abs"][0]
        assert not os.path.exists(f"{journal}-shm")
    assert run(journal) == original[1]
    assert sorted(os.listdir(journal.parent)) == ["run.farcall", "run.farcall.values"]


def test_read_journal_gives_the_latest_run_by_name(tmp_path):
    journal = tmp_path / "run.farcall"
    with pytest.raises(farcall.JournalError, match=r"No such file|not found|cannot find"):
        farcall.read_journal(journal)
    for texts in ["1", "x", "3"], ["3", "x", "4"]:
        with farcall.Executor("local", workers=1, journal=journal) as ex:
            ex.array(int, texts), ex.array(int, [2.5]), ex.options(name="size").submit(len, texts)
    recorded = {name: dict(values) for name, values in farcall.read_journal(journal).items()}
    assert recorded == {"int": {0: 3, 2: 4}, "int #2": {0: 2}, "size": {0: 3}}


def test_many_tasks_take_few_commits(tmp_path):
    with farcall.Executor("local", workers=1, journal=tmp_path / "run.farcall") as ex:
        ex.array(abs, range(100_000))
    with contextlib.closing(sqlite3.connect(tmp_path / "run.farcall")) as database:
        records, results = database.execute("SELECT count(*), sum(count) FROM calls").fetchone()
    assert results == 100_000
    assert records < 1000


FILLING = """
    import contextlib, resource

    def draw(x): return noise(), bytes(size)

    journal, size, way, limit = sys.argv[1], *map(eval, sys.argv[2:])
    seen, error = [], None
    with farcall.Executor(workers=1, journal=journal) as ex:
        ex.submit(abs, 1).result()  # The worker has then started, and has no limit.
        if limit:
            resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))
        count = (12 << 20) // size
        futures = list(ex.array(draw, range(count))) if way else []
        with contextlib.suppress(farcall.JournalError):  # The disk may be full before all are submitted.
            while len(futures) < count:
                futures.append(ex.submit(draw, len(futures)))
        for future in futures:
            try:
                seen.append(future.result(60)[0])
            except farcall.JournalError as failure:
                seen.append(None)
                error = str(failure)
    print((seen + [None] * (count - len(seen)), error))
"""


def check_a_full_disk(job, arguments, limit, make_room):
    seen, error = (full := job.run(FILLING, *arguments, limit)).value
    assert "cannot write" in error
    assert "cannot write" in full.stderr
    assert any(seen)
    make_room()
    resumed, error = job.run(FILLING, *arguments, 0).value
    assert error is None
    assert [new if old else None for old, new in zip(seen, resumed, strict=True)] == seen


@pytest.mark.parametrize("as_array", [False, True])
def test_a_file_size_limit_stops_the_run_and_loses_nothing(tmp_path, as_array):
    check_a_full_disk(Job(tmp_path), ["run.farcall", 100_000, as_array], 2 << 20, lambda: None)


@pytest.mark.root
@pytest.mark.parametrize("size", [100_000, 2 << 20])
def test_a_full_disk_stops_the_run_and_loses_nothing(tmp_path, size):
    disk = tmp_path / "disk"
    disk.mkdir()
    # In a mount namespace of its own, so that it goes with its process.
    script = 'mount -t tmpfs -o size=5m small "$0" && touch "$0/mounted" && exec cat'
    with subprocess.Popen(["unshare", "--mount", "sh", "-c", script, disk], stdin=subprocess.PIPE) as holder:
        enter = ["nsenter", f"--target={holder.pid}", "--mount", f"--wdns={tmp_path}"]
        wait_until(lambda: os.path.exists(f"/proc/{holder.pid}/root{disk}/mounted"))
        enlarge = [*enter, "mount", "-o", "remount,size=64m", disk]
        job = Job(tmp_path, prefix=enter)
        check_a_full_disk(job, [disk / "run.farcall", size, True], 0, lambda: subprocess.run(enlarge, check=True))

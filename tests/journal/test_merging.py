"""Two copies of a journal, each in a folder of its own, are merged in both directions."""

import contextlib
import io
import shutil
import signal
import socket
import sqlite3
from concurrent.futures import ThreadPoolExecutor

import pytest

import farcall
from farcall.journal import schema, tidying
from farcall.journal.merging import absorbing, parcels
from farcall.journal.merging.holdings import Holdings
from farcall.journal.merging.project import note_copies
from farcall.remote import copies
from farcall.remote.channel import SshChannel

from support.commands import farcall as command
from support.processes import ROOT, run_python, wait_until
from support.projects import GO, Project

pytestmark = pytest.mark.slow

FORMATS = ROOT / "tests" / "journal" / "formats"
# Each value is new, so a result that is computed again, or given to another call, shows.
CHAIN = """
def make(n):
    ran("make", n)
    return n, noise(), bytes(n << 20) if n == 2 else b""

def use(made):
    ran("use", made[0])
    return made[1], len(made[2])
"""


@pytest.fixture
def home(tmp_path):
    return Project(tmp_path / "home")


@pytest.fixture
def host(tmp_path):
    return Project(tmp_path / "host")


class Metered(io.RawIOBase):
    """The sender's end of a connection, which breaks after `limit` bytes."""

    def __init__(self, link, limit):
        self.link, self.limit, self.count = link, limit, 0

    def write(self, data):
        self.link.sendall(data[: None if self.limit is None else max(0, self.limit - self.count)])
        self.count += len(data)
        if self.limit is not None and self.count > self.limit:
            self.link.shutdown(socket.SHUT_RDWR)
            raise BrokenPipeError


def merge(source, target, limit=None):
    """Return what the merge has done, and the number of bytes that the source has sent."""
    ours, theirs = socket.socketpair()
    meter = Metered(theirs, limit)

    def give():
        with theirs, theirs.makefile("rb") as incoming, contextlib.suppress(EOFError, ConnectionError):
            copies.give(str(source.journal), SshChannel(incoming, meter))

    with ThreadPoolExecutor(1) as pool, ours, ours.makefile("rb") as incoming:
        given = pool.submit(give)
        done = copies.take(str(target.journal), str(target.folder), SshChannel(incoming, Metered(ours, None)))
        given.result()
    return done, meter.count


def chain(project, numbers, definitions=CHAIN):
    return project.go(definitions, f"list(ex.array(use, ex.array(make, {numbers})).results())")


def values(run):
    return list(run.value)


def test_every_table_is_merged_or_known_to_stay(tmp_path):
    (tmp_path / "j.values").mkdir()
    schema.create(tmp_path / "j")
    with contextlib.closing(sqlite3.connect(tmp_path / "j")) as database:
        tables = {name for (name,) in database.execute("SELECT name FROM sqlite_master WHERE type = 'table'")}
    by_name = {"runs", "pruned_runs", "provenance", "upgrade", "forgotten"}
    assert tables - {*parcels.OF_A_RUN, *parcels.LASTING, *absorbing.SETS, *by_name} == {"spools", "doubts"}


def test_both_sides_keep_all_results_with_their_arguments_and_origins(home, host):
    first = values(chain(home, [0, 1]))
    assert merge(home, host)[0].results == 4
    there, here = chain(host, [0, 2, 3]), chain(home, [4, 1])
    assert there.ran == ["make 2", "make 3", "use 2", "use 3"]
    (done, size), (again, size_again) = merge(host, home), merge(host, home)
    assert (done.results, again.results) == (4, 0) and size - size_again > 2 << 20 and size_again < 1 << 20
    # The host's second run is the third here, and has reused a result of the first.
    rows = list(farcall.records(home.journal, "make"))
    assert [(row["n"], row["run"]) for row in rows] == [(0, 1), (2, 3), (3, 3)] and all(row["seconds"] for row in rows)
    assert "def make" in command("runs", home.journal, 3, "script.py").stdout
    assert merge(home, host)[0].results == 2
    for project in home, host:
        run = chain(project, [0, 1, 2, 3, 4])
        assert (run.ran, values(run)) == ([], [*first, *values(there)[1:], values(here)[0]])


@pytest.mark.large
def test_equal_results_spare_their_dependents_on_the_other_side_too(home, host):
    steady = CHAIN.replace("noise()", "str(n)")
    chain(home, [0], steady)
    merge(home, host)
    edited = steady.replace("str(n)", "repr(n)")
    assert chain(host, [0], edited).ran == ["make 0"]
    merge(host, home)
    assert chain(home, [0], edited).ran == []


def test_a_merge_that_is_cut_short_changes_no_result_and_can_be_made_again(home, host):
    here, there = values(chain(home, [0])), values(chain(host, [1, 2]))
    before = home.select("SELECT * FROM calls")
    # The cuts come before the large value, within it, within the parcel after it, and within the parcel alone.
    for limit in 0, 100, 1 << 20, (2 << 20) + 10_000, 10_000:
        with pytest.raises(EOFError):
            merge(host, home, limit)
        assert home.select("SELECT * FROM calls") == before
    with schema.reading(home.journal) as database:
        parcels.pack_parcel(str(host.journal), Holdings.of(database), home.folder / "parcel")
    killed = """if 1:
        import os, pathlib, signal
        from farcall.journal.merging import absorbing
        absorbing.drop_uses = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
        with absorbing.receiving("run.farcall") as journal:
            journal.absorb(pathlib.Path("parcel"), "")
    """
    assert run_python("-c", killed, cwd=home.folder, check=False).returncode == -signal.SIGKILL
    assert home.select("SELECT * FROM calls") == before
    assert merge(host, home)[1] < 1 << 20, "the large value had arrived"
    run = chain(home, [0, 1, 2])
    assert (run.ran, values(run)) == ([], here + there)


@pytest.mark.parametrize("is_fetched_first", [False, pytest.param(True, marks=pytest.mark.large)])
def test_what_is_forgotten_goes_on_both_sides_and_what_only_the_other_had_stays(home, host, is_fetched_first):
    chain(host, [0])
    merge(host, home)
    old = values(chain(host, [0, 1]))
    ((last,),) = host.select("SELECT max(id + count) FROM calls")
    with pytest.MonkeyPatch.context() as patch:  # A run's ids start up to a few seconds ahead of the clock.
        patch.setattr("time.time_ns", lambda: last)
        tidying.forget(home.journal, "make")
    if is_fetched_first:
        assert merge(host, home)[0][:3] == (2, 0, ["make"])
    assert merge(home, host)[0][:3] == (0, 1, [] if is_fetched_first else ["make"])
    run = chain(host, [0, 1])
    assert run.ran == ["make 0", "use 0"] and values(run)[0] != old[0] and values(run)[1] == old[1]
    assert merge(host, home)[0].outdated == merge(home, host)[0].outdated == []
    assert dict(farcall.read_journal(home.journal)["use"]) == dict(enumerate(run.value))


@pytest.mark.large
def test_what_is_pruned_comes_back_only_when_a_new_run_uses_it(home, host):
    first = values(chain(host, [0, 1]))
    chain(host, [1, 3])
    merge(host, home)
    assert tidying.prune(host.journal).results == 2
    assert merge(home, host)[0].results == merge(host, home)[0].results == 0
    assert host.select("SELECT id FROM runs") == [(2,)]
    assert chain(home, [0]).ran == []
    assert merge(home, host)[0].results == 2
    assert [row["run"] for row in farcall.records(host.journal, "use")] == [1]
    run = chain(host, [0, 1])
    assert (run.ran, values(run)) == ([], first)


@pytest.mark.large
def test_keep_holds_for_the_next_run_on_either_side_and_then_ends_on_both(home, host):
    chain(home, [0])
    merge(home, host)
    tidying.keep(home.journal, [])
    merge(home, host)
    assert chain(host, [0], CHAIN.replace("noise()", "noise() + 'a'")).ran == []
    merge(host, home)
    merge(home, host)
    for project in home, host:
        assert chain(project, [0], CHAIN.replace("noise()", "noise() + 'b'")).ran == ["make 0", "use 0"]


LONG = """
def slow():
    ran("from", farcall.restore(default=0))
    while not os.path.exists(GO):
        farcall.checkpoint(1)
        time.sleep(0.05)
    return 2

def broken(text):
    raise ValueError(len(text))
"""


def test_a_live_run_is_merged_with_its_checkpoint_and_failed_call_and_later_again(home, host):
    chain(home, [0])  # The runs have other numbers here.
    body = "[ex.submit(broken, bytes(2 << 20)).exception() and 0, ex.submit(slow).result()]"
    with host.start(host.script(LONG, body)) as process:
        wait_until(lambda: host.select("SELECT 1 FROM checkpoints"))
        merge(host, home)
        with pytest.raises(ValueError, match=str(2 << 20)):
            farcall.replay(home.journal, "broken#0")
        other = Project(home.folder.with_name("other"))
        merge(home, other)
        other.write(GO, "")
        assert other.go(LONG, body).ran == ["from 1"]
        host.write(GO, "")
        assert process.wait(60) == 0
    merge(host, home)
    assert home.select("SELECT id, state FROM runs") == [(1, "finished"), (2, "finished")]
    assert dict(farcall.read_journal(home.journal)["slow"]) == {0: 2}
    assert not home.select("SELECT 1 FROM checkpoints")


@pytest.mark.large
def test_a_file_that_only_has_to_exist_must_be_the_one_that_the_other_side_wrote(home, host):
    appending = """
def trace(word):
    ran(word)
    with open("trace.txt", "a") as file:
        file.write(word)
    return Path("trace.txt")
"""

    def go(project, word):
        return project.go(appending, f"ex.submit(trace, {word!r}).result().name").ran

    assert go(home, "a") + go(host, "b") == ["a", "b"]
    copy = Project(home.folder.with_name("copy"))
    merge(host, copy)
    shutil.copy(host.folder / "trace.txt", copy.folder)
    note_copies(str(copy.journal), str(copy.folder), {}, [str(copy.folder / "trace.txt")])
    assert go(copy, "b") == []
    merge(host, home)
    assert go(home, "b") == ["b"]


def test_a_failure_on_one_side_does_not_hide_the_other_sides_result(home, host):
    reading = "def read(name):\n    ran(name)\n    return open(name).read()\n"
    body = "[repr(ex.submit(read, 'a').exception()), *map(str, ex.options(return_exceptions=True).map(read, 'ab'))]"
    for name in "ab":
        home.write(name, name)
    first = home.go(reading, body)
    merge(home, host)
    assert host.go(reading, body).ran == ["a", "a", "b"]
    merge(host, home)
    assert home.go(reading, body)[:2] == (first.value, [])


@pytest.mark.parametrize("version", [1, 2])
def test_a_journal_of_an_earlier_release_is_merged_with_its_copy_and_with_no_other(home, host, tmp_path, version):
    for project in home, host:
        shutil.unpack_archive(FORMATS / f"format-{version}.zip", project.folder)
    whole, before = farcall.read_journal(host.journal), host.journal.read_bytes()
    new = Project(tmp_path / "new")
    assert merge(host, new)[0].results > 20 and merge(host, home)[0].results == 0
    assert host.journal.read_bytes() == before
    assert farcall.read_journal(new.journal) == whole
    run_python(FORMATS / "job.py", new.journal)
    assert {name for (name,) in new.select("SELECT name FROM stages WHERE run = 3 AND done > reused")} <= {"shifted"}
    with contextlib.closing(sqlite3.connect(host.journal)) as database, database:
        database.execute("UPDATE runs SET started = started + 1")
    with pytest.raises(farcall.JournalError, match="cannot be merged"):
        merge(host, new)

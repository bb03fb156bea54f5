import json
import shlex
import socket
import sqlite3
import subprocess
import sys
import time

import pytest

from farcall import Executor
from farcall.cli import main
from farcall.cli.arguments import parse
from farcall.journal import schema
from farcall.work.tally import Tally

from support.journals import edit, trace, write_journal
from support.processes import wait_until, write_script
from support.terminals import Terminal


@pytest.fixture
def farcall(capsys):
    def call(*words):
        return main(list(map(str, words))), *capsys.readouterr()

    return call


@pytest.fixture
def journal(tmp_path):
    path = write_journal(tmp_path / "run.farcall", [Tally(0, "earlier", total=5, failed=5)])
    return write_journal(
        path,
        [Tally(0, "fit", total=20, done=10, failed=8), Tally(1, "fit", total=40, failed=30, cancelled=1)],
        failures=[
            (1, 0, 30, "DependencyFailed", "fit[0] failed", "", "", "fit[0]"),
            *[(0, n, 1, "KeyError", key, trace(3, f"KeyError: {key}"), "w", None) for n, key in enumerate("abcde")],
            (0, 5, 1, "KeyError", "x", trace(9, "KeyError: \x1b[2J\x9b2J\rx"), "w\x1b]0;t\x07", None),
            *[(0, n, 1, "WorkerLost", f"fit[{n}] got SIGSEGV", "", "w", None) for n in (6, 7)],
        ],
    )


def test_status_of_the_latest_run(journal, farcall):
    code, out, _ = farcall("status", journal, "--json")
    status = json.loads(out)
    assert (code, status["done"], status["failed"], status["pending"]) == (0, 10, 38, 11)
    assert [stage["name"] for stage in status["stages"]] == ["fit", "fit #2"]
    causes = [(cause["type"], cause["count"]) for cause in status["failures"]]
    assert causes == [("KeyError", 5), ("WorkerLost", 2), ("KeyError", 1), ("DependencyFailed", 30)]

    code, out, _ = farcall("status", journal, "--watch")
    assert code == 1 and out.replace("\n", "").isprintable()
    assert "5 tasks failed with KeyError\n  First: fit[0] on w\n    Traceback" in out
    assert "all 2 stages 60 10 38 1 11" in " ".join(out.split())


def test_status_names_a_task_as_its_error_does(tmp_path, farcall):
    with Executor("local", workers=1, journal=tmp_path / "run.farcall", progress=False) as ex:
        ex.options(name="one").submit(int, "x")
        ex.options(name="many").array(abs, [1, "x"])
    failures = json.loads(farcall("status", tmp_path / "run.farcall", "--json")[1])["failures"]
    assert {cause["task"] for cause in failures} == {"one#0", "many[1]"}


def test_no_pickle_is_read_and_nothing_is_changed(journal, farcall, monkeypatch):
    tables, connect, before = set(), schema.connect, journal.read_bytes()

    def note(action, table, *_):
        tables.add(table if action == sqlite3.SQLITE_READ else None)
        return sqlite3.SQLITE_OK

    def watched(*arguments):
        database = connect(*arguments)
        database.set_authorizer(note)
        return database

    monkeypatch.setattr(schema, "connect", watched)
    assert farcall("status", journal)[0] == farcall("report", journal)[0] == 0
    plain = {"runs", "stages", "failures", "batches", "output", "running", "set_aside", "spools", "sqlite_master"}
    assert tables - {None} == plain | {"arguments", "provenance", "timings", "uses"}
    assert journal.read_bytes() == before
    assert journal.with_name("run.farcall.html").read_text().startswith("<!doctype html>")


@pytest.mark.parametrize(
    ("elsewhere", "silence", "state"), [(False, 0, "killed"), (True, 0, "running"), (True, 600, "killed")]
)
def test_a_run_without_a_lock(tmp_path, farcall, elsewhere, silence, state):
    path = write_journal(tmp_path / "run.farcall", [Tally(0, "fit", total=2, running=2)], state="running")
    host = socket.gethostname() + "2" * elsewhere
    edit(path, f"UPDATE runs SET host = '{host}', updated = {time.time() - silence}")
    status = json.loads(farcall("status", path, "--json")[1])
    assert (status["state"], status["running"], status["pending"]) == (state, 2 * (state == "running"), 2)


@pytest.mark.parametrize("command", ["status", "report"])
def test_files_that_are_no_journal(tmp_path, journal, farcall, command):
    (tmp_path / "text").write_text("hello")
    (tmp_path / "cut").write_bytes(journal.read_bytes()[:20000])
    edit(journal, "UPDATE stages SET upstream = '['")
    for path in (tmp_path / "absent", tmp_path / "text", tmp_path / "cut", tmp_path, journal):
        code, out, err = farcall(command, path)
        assert (code, out) == (2, "") and str(path) in err
    assert not (tmp_path / "absent").exists() and not list(tmp_path.glob("*.html"))


def test_a_report_never_replaces_a_journal(journal, farcall):
    before = journal.read_bytes()
    assert farcall("report", journal, "-o", journal)[0] == 2
    assert farcall("report", journal, "-o", journal.parent / "absent" / "page.html")[0] == 2
    assert journal.read_bytes() == before
    assert farcall("report", journal, "-o", "-")[1].endswith("</html>\n")


@pytest.mark.parametrize("command", [[], ["run"], ["status"], ["report"], ["doctor"]])
def test_the_examples_in_the_help_are_valid(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([*command, "--help"])
    examples = [shlex.split(line) for line in capsys.readouterr().out.splitlines() if line.startswith("  farcall ")]
    assert examples and all(parse(words[1:]).command == words[1] for words in examples)


JOB = """
    import os, time
    import farcall

    def gated(n, gate):
        while n == 3 and not os.path.exists(gate):
            time.sleep(0.02)
        return n

    with farcall.Executor(workers=2, journal="job.farcall") as ex:
        for n in range(4):
            ex.submit(gated, n, os.path.abspath("go")).result()
"""


def test_watching_a_live_run_that_is_killed_and_resumed(tmp_path, farcall):
    path, script = tmp_path / "job.farcall", write_script(tmp_path, JOB)

    def is_at_the_gate(run):
        status = json.loads(farcall("status", path, "--json")[1] or "{}")
        return [status.get(key) for key in ("run", "state", "done", "pending")] == [run, "running", 3, 1]

    for run, ending, code in (1, "killed after", 1), (2, "finished in", 0):
        with subprocess.Popen([sys.executable, script], cwd=tmp_path) as job:
            try:
                wait_until(lambda run=run: is_at_the_gate(run))
                with Terminal("-m", "farcall", "status", path, "--watch") as watcher:
                    watcher.read_until("running for")
                    job.kill() if run == 1 else (tmp_path / "go").touch()
                    watcher.read_until(ending)
                    assert watcher.process.wait(30) == code
                assert job.wait(30) == (-9 if run == 1 else 0)
            finally:
                job.kill()

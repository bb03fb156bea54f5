"""Looking into a live run, and replaying what failed."""

import contextlib
import functools
import importlib
import json
import sqlite3
import subprocess
import sys
import textwrap
import traceback

import numpy
import pytest

import farcall as library
from farcall.cli import main
from farcall.display.report import render

from support.commands import farcall, status_of
from support.processes import wait_until, write_script

pytestmark = pytest.mark.slow

STUCK = """
    import os, re, sys, time, farcall

    def wait_for_the_licence():
        while not os.path.exists("go"):
            time.sleep(0.05)

    def solve(n):
        ballast = b"x" * 80_000_000
        if n == 1:
            re.match("(a*)*b", "a" * 60)  # It never lets go of the interpreter.
        wait_for_the_licence()
        return n

    with farcall.Executor(sys.argv[1], workers=2, journal="run.farcall", progress=False) as ex:
        tasks = ex.options(resources={"memory": "500 MB"}, duration="1h").array(solve, range(6))
        print({row: type(error).__name__ for row, error in tasks.failures().items()})
"""


def stacks_once_stuck(journal):
    """A stack is a moment old, so the first may show a task being loaded."""
    stacks = farcall("stack", journal).stdout.split("\n\n")[:2]
    places = ["in match" if stack.startswith("solve[1]") else "in wait_for_the_licence" for stack in stacks]
    return all(map(str.endswith, stacks, places)) and stacks


@pytest.mark.parametrize(
    "backend",
    ["local", *(pytest.param(name, marks=pytest.mark.engine) for name in ("dask", "ray"))],
)
def test_a_stuck_run_shows_where_it_is_and_lets_one_task_go(tmp_path, backend):
    journal, command = tmp_path / "run.farcall", [sys.executable, write_script(tmp_path, STUCK), backend]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as client:
        try:
            wait_until(lambda: journal.exists() and "running longest" in farcall("status", journal).stdout)
            wait_until(lambda: len(status_of(journal)["running_tasks"]) == 2)
            stacks = wait_until(lambda: stacks_once_stuck(journal))
            status = status_of(journal)
            (stage,) = status["stages"]
            assert (status["pid"], status["executing"], status["queued"]) == (client.pid, 2, status["running"] - 2)
            assert 80e6 < stage["peak_memory"] < 500e6 and stage["longest"] > 0.4
            assert "of 500 MB" in (text := farcall("status", journal).stdout) and "of 1 h" in text
            assert f"process {client.pid}" in text and '<section id="running">' in render(journal)
            running = [task["task"] for task in status["running_tasks"]]
            assert len(running) == 2 and sorted(stack.split()[0] for stack in stacks) == sorted(running)
            assert "no task 'solve[9]'" in farcall("cancel", journal, "solve[9]", status=2).stderr
            farcall("cancel", journal, "solve[1]")
            (tmp_path / "go").touch()
            assert client.communicate(timeout=60)[0] == "{1: 'CancelledError'}\n"
        finally:
            client.kill()
    assert "it is finished" in farcall("stack", journal, status=2).stderr


@pytest.mark.parametrize(("how", "task"), [("map", "solve[1]"), ("submit", "solve#1")])
def test_a_script_that_takes_failures_as_values_goes_on_without_a_cancelled_task(tmp_path, how, task):
    source = """
        import os, sys, time, farcall

        def solve(n):
            if n == 1:
                open("stuck", "w").close()
                time.sleep(600)
            return n

        with farcall.Executor(workers=1, journal="run.farcall", progress=False) as ex:
            patient = ex.options(return_exceptions=True)
            if sys.argv[1] == "map":
                results = patient.map(solve, range(4), buffersize=2)
            else:
                results = [future.result() for future in [patient.submit(solve, n) for n in range(4)]]
            print(*(type(result).__name__ for result in results))
    """
    command = [sys.executable, write_script(tmp_path, source), how]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as client:
        try:
            wait_until((tmp_path / "stuck").exists)
            wait_until(lambda: task in farcall("status", tmp_path / "run.farcall").stdout)
            farcall("cancel", tmp_path / "run.farcall", task)
            assert client.communicate(timeout=60)[0] == "int CancelledError int int\n"
        finally:
            client.kill()


def variables_at(error):
    return [*traceback.walk_tb(error.__traceback__)][-1][0].f_locals


def test_replay_has_the_code_and_the_inputs_that_the_task_had(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    source = "def divide(table, n, scale):\n    total = table.sum() * scale * {}\n    return int(total) // n\n"
    (tmp_path / "replayed.py").write_text(source.format(1))
    module, journal = importlib.import_module("replayed"), tmp_path / "run.farcall"
    with library.Executor(workers=1, journal=journal, progress=False) as ex:
        table, big = ex.submit(numpy.ones, 200_000), numpy.ones(300_000)
        array = ex.array(module.divide, table, [1, 0, 2], scale=2)
        future = ex.options(name="one").submit(functools.partial(module.divide, big), 0, ex.submit(abs, -3))
        after = ex.submit(abs, future)
        big[:] = 0
        del table
    (tmp_path / "replayed.py").write_text(source.format(1000))
    importlib.reload(module)
    for given, total in [([array[1]], 4e5), ([journal, "divide[1]"], 4e5), ([future], 9e5), ([journal, "one[0]"], 9e5)]:
        with pytest.raises(ZeroDivisionError) as caught:
            library.replay(*given)
        assert variables_at(caught.value)["total"] == total
    assert sys.modules.pop("replayed") is module
    for given, words in [
        ([array[0]], "did not fail"),
        ([journal, "divide[0]"], "did not fail"),
        ([after], "one#0 failed"),
        ([journal, "abs#1"], "one#0 failed"),
        ([journal, "divide"], "has no task"),
    ]:
        with pytest.raises(library.FarcallError, match=words):
            library.replay(*given)


def test_debug_opens_pdb_in_the_task_after_the_script_is_gone(tmp_path):
    script = """
        import dataclasses, os, farcall

        @dataclasses.dataclass
        class Case:
            width: int

        def prepare():
            global FACTOR
            FACTOR = 7

        async def solve(case):
            area = case.width * FACTOR
            raise ValueError("too wide")

        def crash(here):
            return "fine" if os.getppid() != here else os.abort()

        with farcall.Executor(workers=1, journal="run.farcall", initializer=prepare) as ex:
            ex.options(return_exceptions=True).array(solve, [Case(5), Case(6)])
            ex.submit(crash, os.getpid())
    """
    subprocess.run([sys.executable, path := write_script(tmp_path, script)], cwd=tmp_path, check=True)
    path.unlink()
    command = [sys.executable, "-m", "farcall", "debug", "run.farcall", "solve[1]"]
    done = subprocess.run(command, cwd=tmp_path, input="p area, case\nq\n", capture_output=True, text=True)
    assert done.returncode == 1 and "(42, Case(width=6))" in done.stdout and "too wide" in done.stderr
    assert "It returned 'fine'" in farcall("debug", tmp_path / "run.farcall", "crash#0").stderr


def test_a_journal_keeps_a_bounded_number_of_failed_calls_of_its_latest_run(tmp_path, capsys):
    journal = tmp_path / "run.farcall"
    for size in 1001, 1:
        with library.Executor(workers=1, journal=journal, progress=False) as ex:
            ex.array(lambda n, ballast: 1 / 0, range(size), ballast=numpy.ones(100_000))
        assert sum(path.stat().st_size > 100_000 for path in tmp_path.glob("run.farcall.values/failed-*")) == 1
        if size > 1:
            with contextlib.closing(sqlite3.connect(journal)) as database:  # Batches fail in any order.
                (left_out,) = set(range(size)) - {n for (n,) in database.execute("SELECT number FROM failed_calls")}
            assert main(["debug", str(journal), f"<lambda>[{left_out}]"]) == 2
            assert "first 1,000" in capsys.readouterr().err
    assert main(["status", "--json", str(journal)]) == 0 and json.loads(capsys.readouterr().out)["failed"] == 1


def test_a_script_that_is_cancelled_does_not_go_on_with_part_of_its_results(tmp_path):
    source = """
    import subprocess, sys, time, farcall
    with farcall.Executor(workers=1, journal="job.farcall") as ex:
        ex.submit(abs, -1).result()
        ex.submit(time.sleep, 100)
        subprocess.Popen([sys.executable, "-m", "farcall", "cancel", "job.farcall"], stdout=subprocess.DEVNULL)
    print("merging")
    """
    (tmp_path / "job.py").write_text(textwrap.dedent(source))
    ended = subprocess.run([sys.executable, "job.py"], cwd=tmp_path, capture_output=True, text=True, timeout=60)
    assert (ended.returncode, ended.stdout) == (1, "") and "CancelledError: the run was stopped" in ended.stderr

"""`farcall forget` and `farcall prune`."""

import shutil

import pytest

from farcall import read_journal

from support.commands import farcall
from support.processes import run_python, wait_until
from support.resuming import Job

pytestmark = pytest.mark.slow

SOURCE = """
    def make(n): return ran("make", n) or bytes([n]) * (2 << 20)
    def measure(data): return ran("measure", data[0]) or data[0]
    def apart(n): return ran("apart") or time.sleep(n) or n

    numbers, seconds = map(int, sys.argv[1]), int(sys.argv[2])
    with farcall.Executor(workers=1, journal="run.farcall", progress=False) as ex:
        measured = ex.array(measure, ex.array(make, list(numbers)))
        print([*measured.results(), ex.submit(apart, seconds).result()])
"""
# Runs a command, which is killed at its nth statement or deletion.
KILLED = """
import os, pathlib, sys
from farcall import cli
from farcall.journal import schema

left, connect, unlink = [int(sys.argv.pop(1))], schema.connect, pathlib.Path.unlink
def step(*_):
    left[0] -= 1
    if not left[0]: os._exit(9)
def watched(*args):
    database = connect(*args)
    database.set_trace_callback(step)
    return database
schema.connect, pathlib.Path.unlink = watched, lambda path, **options: step() or unlink(path, **options)
sys.exit(cli.main())
"""


@pytest.fixture
def job(tmp_path):
    job = Job(tmp_path)
    job.run(SOURCE, "123", 0)
    return job


def test_forget_has_a_stage_and_its_dependents_run_again_and_no_others(job):
    farcall("forget", job.journal, "measure")
    assert job.run(SOURCE, "123", 0)[:2] == ([1, 2, 3, 0], ["measure 1", "measure 2", "measure 3"])
    farcall("forget", job.journal, "make")
    assert job.run(SOURCE, "1", 0)[:2] == ([1, 0], ["make 1", "measure 1"])
    assert "make, measure, apart" in farcall("forget", job.journal, "nothing", status=2).stderr


def test_prune_drops_only_what_the_latest_run_did_not_use(job):
    assert job.run(SOURCE, "2", 0).ran == []
    said = farcall("prune", job.journal).stdout
    assert "4 results" in said and "MB" in said
    assert job.run(SOURCE, "12", 0)[:2] == ([1, 2, 0], ["make 1", "measure 1"])


def test_a_journal_in_use_is_refused_and_an_unfinished_one_is_not_pruned(job):
    with job.start(SOURCE, "1", 600):
        wait_until(job.ran)
        for words in ["prune", job.journal], ["forget", job.journal, "make"]:
            assert "in use" in farcall(*words, status=2).stderr
    assert "did not finish" in farcall("prune", job.journal, status=2).stderr
    assert job.run(SOURCE, "123", 0).ran == []


@pytest.mark.parametrize("words", [["prune"], ["forget", "measure"]])
def test_a_kill_at_any_point_loses_nothing_else(job, tmp_path_factory, words):
    job.run(SOURCE, "2", 0)
    for point in range(1, 500, 3):
        copy = Job(shutil.copytree(job.folder, tmp_path_factory.mktemp("copy"), dirs_exist_ok=True))
        status = run_python("-c", KILLED, point, words[0], copy.journal, *words[1:], check=False).returncode
        assert read_journal(copy.journal)["make"][0] == bytes([2]) * (2 << 20)
        again = copy.run(SOURCE, "2", 0)
        assert again.value == [2, 0] and set(again.ran) <= {f"{stage} 2" for stage in words[1:]}
        if status != 9:
            break
    assert status == 0 and point > 10

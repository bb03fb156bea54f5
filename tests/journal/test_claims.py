"""Which recorded result each call gets when a script's arguments change. Every result is unique."""

import collections
import os
import random
import shutil
import textwrap
import threading

import pytest

import farcall
from farcall.journal.result_index import ResultIndex
from farcall.worker.supervisor.process import Process

from support.processes import write_script
from support.resuming import Job

pytestmark = pytest.mark.slow

WAYS = {
    "submit": lambda ex, fn, xs: [future.result() for future in [ex.submit(fn, x) for x in xs]],
    "array": lambda ex, fn, xs: list(ex.array(fn, xs).results()),
    "stream": lambda ex, fn, xs: list(ex.map(fn, iter(xs), buffersize=3)),
    "two arrays": lambda ex, fn, xs: [v for a in [ex.array(fn, xs[:4]), ex.array(fn, xs[4:])] for v in a.results()],
}


def runner(journal, way):
    def draw(x):
        return x, os.urandom(8)

    def run(xs):
        with farcall.Executor("local", workers=1, journal=journal) as ex:
            return WAYS[way](ex, draw, xs)

    return run


@pytest.mark.parametrize("way", WAYS)
def test_reordered_inserted_and_removed_arguments_keep_their_results(tmp_path, way):
    run, rng = runner(tmp_path / "run.farcall", way), random.Random(way)
    known = collections.defaultdict(set)
    xs = [rng.randrange(6) for _ in range(12)]
    edits = [list, lambda xs: [7, *xs, 1], lambda xs: rng.sample(xs, len(xs)), lambda xs: xs[5:] + xs[-2:]]
    for edit in edits:
        xs = edit(xs)
        values = run(xs)
        assert [x for x, _ in values] == xs
        assert len(set(values)) == len(values)
        for x in set(xs):
            got = {value for value in values if value[0] == x}
            assert len(got & known[x]) == min(len(got), len(known[x]))
            known[x] |= got
    assert run(xs) == values


@pytest.mark.parametrize("way", ["submit", "array"])
def test_identical_calls_keep_their_order_after_an_insertion(tmp_path, way):
    run = runner(tmp_path / "run.farcall", way)
    before = run([1, 1, 1])
    assert run([0, 1, 1, 1, 1])[1:4] == before


def test_results_that_moved_are_found_again(tmp_path):
    before = runner(tmp_path / "run.farcall", "two arrays")(list(range(8)))
    run = runner(tmp_path / "run.farcall", "array")
    longer = run(range(12))
    assert longer[:8] == before
    assert run(range(12)) == longer


def test_a_second_use_of_a_function_is_not_called_an_edit(tmp_path, caplog):
    for bases in [10], [10, 16]:
        with farcall.Executor("local", workers=1, journal=tmp_path / "run.farcall") as ex:
            arrays = [ex.array(int, ["11"], base=base) for base in bases]
    assert [array[0].result() for array in arrays] == [11, 17]
    assert "has changed" not in caplog.text


def test_a_large_shuffled_array_is_reused_whole(tmp_path):
    xs = list(range(30_000))
    results = []
    for order in xs, random.Random(0).sample(xs, len(xs)):
        with farcall.Executor("local", workers=1, journal=tmp_path / "run.farcall") as ex:
            results.append(dict(zip(order, ex.map(lambda x: x + random.random(), order), strict=True)))
    assert results[0] == results[1]


def test_calls_that_are_looked_up_together_get_what_they_would_one_by_one(tmp_path, monkeypatch):
    def draw(x):
        if x == "read":
            return (tmp_path / "input").read_text()
        if x == "write":
            (tmp_path / "output").write_text("")
        return 1 / x if x == 0 else os.urandom(8).hex()

    def go(name, xs):
        """Return the results, with None for those that are new."""
        with farcall.Executor("local", workers=1, journal=tmp_path / name) as ex:
            ex.submit(draw, 1).result()  # It is known to be quick, so the others share batches.
            ex._run.mailbox.post((gate := threading.Event()).wait)
            futures = [ex.submit(draw, x) for x in xs]
            futures[2].cancel()
            gate.set()
        return [None if future.cancelled() or future.exception() else future.result() for future in futures]

    xs = [1, 1, 5, 2, 0, 1, 3, "write", 2, 2, "read", 1, 4]
    (tmp_path / "input").write_text("old")
    first = go("together", xs)
    shutil.copy(tmp_path / "together", tmp_path / "apart")
    (tmp_path / "input").write_text("new")
    later = [xs, [*xs[:6], 9, *xs[6:]]]
    taken, take = [], ResultIndex.own_results
    monkeypatch.setattr(ResultIndex, "own_results", lambda *args: taken.append(take(*args)) or taken[-1])
    together = [[value if value in first else None for value in go("together", each)] for each in later]
    monkeypatch.setattr(ResultIndex, "own_results", lambda *args: None)
    assert together == [[value if value in first else None for value in go("apart", each)] for each in later]
    assert any(taken) and together[0][:10] == first[:10] and together[0][10] is None


@pytest.mark.parametrize("way", ["submit", pytest.param("stream", marks=pytest.mark.large)])
def test_after_a_kill_results_are_found_by_calls_that_move_into_unfinished_places(tmp_path, way):
    source = """
        def square(x):
            if x % 2 and os.path.exists("__pycache__/hold"):
                time.sleep(600)
            ran(x)
            return x * x

        with farcall.Executor(workers=3, journal="run.farcall", progress=False) as ex:
            xs = list(map(int, sys.argv[2]))
            if sys.argv[1] == "stream":
                calls = ex.map(square, iter(xs), buffersize=1 if xs[0] else 5, ordered=False)
            else:
                calls = (done.result() for done in concurrent.futures.as_completed([ex.submit(square, x) for x in xs]))
            values = []
            for value in calls:
                values.append(value)
                if len(values) == 3 and not xs[0]:
                    os.kill(os.getpid(), 9)
            print(sorted(values))
    """
    job, source = Job(tmp_path), "import concurrent.futures\n" + textwrap.dedent(source)
    hold = write_script(tmp_path, "", "__pycache__/hold")
    with job.start(source, way, "01234") as process:
        assert process.wait(120) == -9
    hold.unlink()
    done = job.run(source, way, "24031")
    assert (done.value, set(done.ran)) == ([x * x for x in range(5)], {"1", "3"})


def test_a_resume_starts_a_worker_only_for_a_task_that_must_run(tmp_path, monkeypatch):
    run, started, start = runner(tmp_path / "run.farcall", "submit"), [], Process.__init__
    before = run([1, 2])
    monkeypatch.setattr(Process, "__init__", lambda *args, **named: started.append(start(*args, **named)))
    assert run([1, 2]) == before and not started
    assert run([1, 2, 3])[:2] == before and started

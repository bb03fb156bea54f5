import dataclasses
import operator
import os
import re
import threading
import time
import tracemalloc
from collections.abc import Sequence
from random import Random

import pytest

import farcall
from farcall.testing.base import gated

from support.graphs import random_expression
from support.processes import wait_until


def test_random_indices_deliver_the_right_values(ex):
    random = Random(3)
    for make in (operator.neg, lambda n: [n]):
        a, values = ex.array(make, range(50)), [make(n) for n in range(50)]
        checks = []
        for _ in range(60):
            (low, lows), (high, highs) = random_expression(random, 12), random_expression(random, 12)
            step = random.choice([1, 1, 2])
            got = ex.array(lambda *row: row, low, a[low % 50], a[low:high:step], a[:high], a[low:-3])
            expected = [
                (x, values[x % 50], values[max(0, x) : max(0, y) : step], values[: max(0, y)], values[max(0, x) : -3])
                for x, y in zip(lows, highs, strict=True)
            ]
            checks.append((got, expected))
        for got, expected in checks:
            assert list(got.results(60)) == expected


def test_selections_futures_and_arrays_as_shared_arguments(ex):
    a = ex.array(operator.neg, range(6))
    assert ex.submit(lambda *all_: all_, a, a[::-2], a[[0, -1]], a[-1], {"k": a[1:3]}).result() == (
        [0, -1, -2, -3, -4, -5],
        [-5, -3, -1],
        [0, -5],
        -5,
        {"k": [-1, -2]},
    )
    shares = ex.array(lambda x, everything, *, first: (x, sum(everything), first), a, a[:], first=a[1])
    assert shares[2].result() == (-2, -15, -1)


def test_a_column_of_futures_waits_row_by_row(ex, tmp_path):
    slow, bad = ex.submit(gated(tmp_path / "gate"), 1), ex.submit(int, "x")
    array = ex.array(str, [slow, ex.submit(abs, -2), [bad], 4])
    assert [array[1].result(30), array[3].result(30)] == ["2", "4"]
    assert isinstance(array[2].exception(30), farcall.DependencyFailed)
    (tmp_path / "gate").touch()
    assert array[0].result(30) == "1"


def test_after_orders_without_passing_a_value(ex):
    first = ex.array(lambda _: (time.sleep(0.02), time.time())[1], range(6))
    i = farcall.index(6)
    each = ex.options(after=first[5 - i]).array(lambda _: time.time(), i)
    last = ex.options(after=[first, each]).submit(time.time)
    assert all(map(operator.lt, reversed(list(first.results())), each.results()))
    assert last.result() > max(each.results())


def test_any_iterable_is_a_column(ex):
    numpy = pytest.importorskip("numpy")
    grid = numpy.arange(6.0).reshape(3, 2)
    columns = "abc", {"x": 1, "y": 2, "z": 3}, iter([4, 5, 6]), range(9, 0, -3), grid, grid[:, 0], [b"1", None, 10**80]
    rows = list(ex.array(lambda *row: row, *columns).results())
    assert repr(rows[2]) == repr(("c", "z", 6, 3, grid[2], grid[2, 0], 10**80))


def test_a_lazy_sequence_is_not_expanded(ex):
    class Squares(Sequence):
        def __len__(self):
            return 10**10

        def __getitem__(self, n):
            return [n * n]

    array = ex.array(sum, Squares())
    assert array[10**9].result(30) == 10**18
    array.cancel()


def test_rows_that_share_an_object_each_get_their_own(ex):
    @dataclasses.dataclass
    class Job:
        log: list

    def work(job, upstream, window):
        for some in job.log, upstream, *window:
            some.append(1)
        return len(job.log) + len(upstream) + sum(map(len, window))

    log, i = [], farcall.index(500)
    empty = ex.array(lambda _: [], range(2))
    assert set(ex.array(work, [Job(log) for _ in range(500)], empty[i % 2], empty[0 * i : 2]).results()) == {4}


def test_a_result_is_packed_before_the_next_task_changes_it():
    def task(n, seen=[]):  # noqa: B006
        seen[:] = [n]
        return seen

    with farcall.Executor(workers=1) as ex:
        assert list(ex.map(task, range(3000))) == [[n] for n in range(3000)]


def test_a_callers_change_to_a_result_does_not_reach_dependents(ex):
    future = ex.submit(list, "ab")
    future.result().clear()
    assert ex.submit(len, future).result() == 2


def test_a_row_that_cannot_be_rebuilt_fails_alone(ex):
    class Broken:
        def __reduce__(self):
            return int, ("not a number",)

    array = ex.array(lambda x, y: y, [1, Broken(), 3], "abc")
    assert list(array.failures()) == [1]
    assert isinstance(array.failures()[1], farcall.UnpackError)
    assert array[2].result() == "c"


def test_empty_arrays(ex):
    empty = ex.array(abs, [])
    following = ex.array(abs, empty[farcall.index(0) * 2])
    assert (len(empty), list(following.results()), list(following.as_completed()), following.failures()) == (
        0,
        [],
        [],
        {},
    )
    assert ex.submit(sum, empty[:]).result() == 0
    assert farcall.wait([empty, following], 30).not_done == set()


def test_bad_input_is_refused_at_the_call(ex):
    a, i = ex.array(abs, range(10)), farcall.index(6)
    with farcall.Executor(workers=1) as other:
        foreign, foreign_array = other.submit(abs, 1), other.array(abs, range(10))
    cases = [
        (lambda: ex.array(max, [1, 2], [1]), ValueError, "unequal length: column 1 has 2, column 2 has 1"),
        (lambda: ex.array(max, [1, 2], iter(int, 1)), ValueError, "more than 2"),
        (lambda: ex.array(max, iter([1, 2]), iter([1])), ValueError, "unequal length"),
        (lambda: a[2 * i], IndexError, "10 is out of range .* at i = 5"),
        (lambda: a[i - 1], IndexError, "-1 is out of range .* at i = 0"),
        (lambda: a[[1, 12]], IndexError, "at i = 1"),
        (lambda: a[10], IndexError, "10 tasks"),
        (lambda: a[[True, False]], TypeError, "mask"),
        (lambda: a[1.0], TypeError, "float"),
        (lambda: ex.array(max, a[i], farcall.index(5)), ValueError, "indices of different sizes"),
        (lambda: ex.array(max, a, 3), TypeError, "as a keyword"),
        (lambda: ex.array(abs, a[2:5]), TypeError, "symbolic index"),
        (lambda: ex.array(abs, range(6), k=a[i]), TypeError, "differs by task"),
        (lambda: ex.submit(abs, a[i]), TypeError, "differs by task"),
        (lambda: ex.submit(abs, [foreign]), ValueError, "another executor"),
        (lambda: ex.array(abs, foreign_array), ValueError, "another executor"),
        (lambda: ex.options(after=[foreign]), ValueError, "another executor"),
        (lambda: ex.options(after=[1]), TypeError, "futures and arrays"),
        (lambda: ex.submit(lambda: a), farcall.PackError, "among a task's arguments"),
        (lambda: ex.array(lambda x: x, [1, 2, (n for n in "a")]), farcall.PackError, "argument x of task 2"),
        (lambda: ex.array(lambda x: x, [threading.Event()]), farcall.PackError, "coordinates nothing"),
        (lambda: ex.submit(3), TypeError, "callable"),
        (lambda: ex.options(retries=-1), ValueError, "retries"),
        (lambda: ex.options(timeout=float("nan")), ValueError, "timeout"),
        (lambda: ex.map(abs, [1], buffersize=0), ValueError, "buffersize"),
        (lambda: farcall.wait([1]), TypeError, "futures and arrays"),
        (lambda: farcall.Executor(workers=0), ValueError, "workers"),
        (lambda: farcall.Executor(worker=2), TypeError, "worker"),
    ]
    for call, kind, message in cases:
        with pytest.raises(kind, match=message):
            call()
    assert ex.submit(sum, a[:]).result() == 45


def test_declaring_a_billion_tasks_costs_nothing_and_one_failure_ends_them_all(ex, tmp_path):
    gate = ex.submit(gated(tmp_path / "gate"), "x")
    held = ex.options(after=ex.submit(int, gate))
    wait_until((tmp_path / "gate.pid").exists)
    tracemalloc.start()
    a = held.array(abs, range(10**9))
    b = ex.array(max, a[farcall.index(10**9) // 2], a)
    ex.submit(abs, 1).result()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    (tmp_path / "gate").touch()
    assert peak < 1_000_000
    assert len(b.failures(30)) == 10**9
    assert isinstance(b.failures()[10**8].__cause__, ValueError)
    assert "1,000,000,000 failed" in repr(b)


def test_reading_in_order_pulls_a_reversed_dependency_forward(ex):
    n = 10**10
    a = ex.array(abs, range(n))
    b = ex.array(abs, a[n - 1 - farcall.index(n)])
    assert next(b.results(30)) == n - 1
    b.cancel()
    a.cancel()


def test_a_failure_runs_down_a_long_chain(ex, tmp_path):
    last = ex.submit(int, ex.submit(gated(tmp_path / "gate"), "x"))
    for _ in range(5000):
        last = ex.submit(abs, last)
    (tmp_path / "gate").touch()
    assert isinstance(last.exception(60).__cause__, ValueError)


def test_a_crash_among_the_quickest_tasks_is_traced_to_its_own(ex):
    array = ex.array(lambda n: n if n != 700_000 else os._exit(3), range(1_000_000))
    assert {row: "status 3" in str(error) for row, error in array.failures(60).items()} == {700_000: True}
    assert array[699_999].result() + array[700_001].result() == 1_400_000


def test_many_simple_instances_arrive_as_they_were(ex):
    @dataclasses.dataclass(frozen=True)
    class Frozen:
        key: int
        label: str = "default"

    class Guarded:
        def __init__(self, key):
            vars(self)["key"] = key

        key = property(lambda self: vars(self)["key"], lambda self, value: 1 / 0)

    class Loose:
        def __init__(self, key):
            self.key = key
            if key == 30:
                self.extra = self

    def look(row):
        return type(row).__name__, list(vars(row)), row.key, getattr(row, "extra", row) is row

    def bump(row):
        row.key += 1
        return row.key

    for kind in Frozen, Guarded, Loose:
        rows = [kind(n) for n in range(100)]
        assert list(ex.map(look, rows)) == list(map(look, rows))
    assert list(ex.map(bump, [Loose(1)] * 100)) == [2] * 100


@pytest.mark.parametrize("total", [0, [0]])
def test_each_of_many_calls_of_a_method_has_its_own_object(ex, total):
    class Counter:
        def __init__(self):
            self.total, self.label = total, "calls"

        def count(self, n):
            self.total += [n] if isinstance(self.total, list) else n
            return vars(self)

    expected = [{"total": [0, n] if total else n, "label": "calls"} for n in range(3000)]
    for _ in range(2):  # The second map starts with large batches.
        assert list(ex.map(Counter().count, range(3000))) == expected


@pytest.mark.parametrize("call", ["map", "array"])
def test_a_future_is_no_column_and_the_advice_works(ex, call):
    shards = ex.submit(lambda: [-1, -2])
    with pytest.raises(TypeError, match=r"A future goes whole to each task.*ex.map\(fn, future.result\(\)\)"):
        getattr(ex, call)(abs, shards)
    assert list(ex.map(abs, shards.result())) == [1, 2]


@pytest.mark.parametrize("failure", ["one task", "each row"])
def test_errors_that_are_the_values_of_many_rows_are_made_only_when_read(ex, failure):
    """Made at once, a billion of them would take hours."""
    size, returning = 10**9, ex.options(return_exceptions=True, name="rows")
    if failure == "one task":
        rows, culprit = returning.array(max, range(size), default=ex.submit(int, "x")), r"int#\d+"
    else:
        upstream = ex.array(int, ["x", "y"])
        farcall.wait(upstream)
        rows, culprit = returning.array(abs, upstream[farcall.index(size) // (size // 2)]), r"int\[1\]"
    assert ex.submit(abs, -1).result(30) == 1 and not farcall.wait(rows, 30).not_done
    last = rows[size - 1].result()
    assert isinstance(last, farcall.DependencyFailed)
    assert re.match(rf"rows\[{size - 1}\] did not run, because {culprit} failed: ValueError", str(last))
    assert "rows[0] did not run" in str(next(rows.results()))
    assert list(ex.array(lambda error: str(error)[:7], rows[[5, 6]]).results()) == ["rows[5]", "rows[6]"]

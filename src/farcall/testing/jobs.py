"""Tests that graphs, arrays, resources and cancellation work alike on every back end."""

import concurrent.futures
import itertools
import logging
import operator
import os
import time
from pathlib import Path

import pytest

from .. import DependencyFailed, ResourceError, index, wait
from ..api.executor import Executor
from .base import PATIENCE, Base, gated, has_ended, lacks, wait_until


class Workloads(Base):
    """The part of the conformance suite about how tasks depend on each other, and what they ask for."""

    def test_futures_are_dependencies_wherever_they_stand(self, ex: Executor) -> None:
        two = ex.submit(int, "2")
        five = ex.submit(operator.add, two, 3)
        nested = ex.submit(lambda items, by_name: [*items, by_name["five"]], [two, (five,)], by_name={"five": five})
        assert nested.result(PATIENCE) == [2, (5,), 5]
        assert ex.submit(operator.mul, two, five).result(PATIENCE) == 10

    def test_a_long_chain(self, ex: Executor) -> None:
        last = ex.submit(int)
        for _ in range(2000):
            last = ex.submit(operator.add, last, 1)
        assert last.result(PATIENCE) == 2000

    def test_a_failure_reaches_its_dependents_and_nothing_else(self, ex: Executor) -> None:
        inverse = ex.options(name="inverse").array(lambda n: 1 / (n - 3), range(8))
        doubled = ex.array(lambda x: 2 * x, inverse)
        error = ex.submit(sum, doubled[:]).exception(PATIENCE)
        assert isinstance(error, DependencyFailed)
        assert "inverse[3]" in str(error)
        assert isinstance(error.__cause__, ZeroDivisionError)
        assert list(doubled.failures(PATIENCE)) == [3]
        assert doubled[4].result() == 2

    def test_a_task_does_not_run_after_one_that_failed(self, ex: Executor, tmp_path: Path) -> None:
        for _ in range(3):  # Both become known as quick, and so would share a batch.
            ex.submit(int, "1").result(PATIENCE)
            ex.submit(os.makedirs, tmp_path, exist_ok=True).result(PATIENCE)
        later = [ex.options(after=ex.submit(int, "x")).submit(os.makedirs, tmp_path / str(n)) for n in range(10)]
        assert {type(future.exception(PATIENCE)) for future in later} == {DependencyFailed}
        assert not os.listdir(tmp_path)

    def test_symbolic_indices(self, ex: Executor) -> None:
        a = ex.array(lambda n, scale: n * scale, range(100), scale=3)
        values = list(range(0, 300, 3))
        i = index(10)
        row = ex.array(lambda *row: row, i, a[2 * i + 1], a[i // 3], a[i * i], a[(i + 8) % 10], a[i - 2 : 2 * i])
        picked = ex.array(operator.neg, a[[5, 99, 5]])
        assert wait([picked, a, row, a], PATIENCE).not_done == set()
        assert list(picked.results()) == [-15, -297, -15]
        assert list(row.results()) == [
            (
                k,
                values[2 * k + 1],
                values[k // 3],
                values[k * k],
                values[(k + 8) % 10],
                values[max(0, k - 2) : 2 * k],
            )
            for k in range(10)
        ]

    def test_the_eight_sets(self, ex: Executor) -> None:
        s1, s3 = ex.array(operator.neg, range(4000)), ex.array(operator.neg, range(2000))
        s2, s4 = ex.array(operator.mul, s1, range(4000)), ex.array(operator.sub, s3, range(2000))
        s6, s8 = ex.array(abs, ex.array(float, s4)), ex.array(len, ex.array(str, s4))
        assert list(s2.results(PATIENCE)) == [-n * n for n in range(4000)]
        assert list(s6.results(PATIENCE)) == [2.0 * n for n in range(2000)]
        assert sorted(s8.as_completed(PATIENCE)) == [(n, len(str(-2 * n))) for n in range(2000)]

    def test_a_slow_task_holds_up_only_its_own_dependents(self, ex: Executor, tmp_path: Path) -> None:
        slow = gated(tmp_path / "gate")
        a = ex.array(lambda n: slow(n) if n == 150 else n, range(200))
        b = ex.array(operator.neg, a)
        try:
            wait_until((tmp_path / "gate.pid").exists)
            for row in [0] if "reports" in lacks(ex) else [0, 149, 151, 199]:
                assert b[row].result(PATIENCE / 2) == -row
        finally:
            (tmp_path / "gate").touch()
        assert list(b.results(PATIENCE)) == [-n for n in range(200)]

    def test_one_row_of_a_huge_array_then_cancel(self, ex: Executor) -> None:
        a = ex.array(operator.neg, range(10**9))
        b = ex.array(operator.neg, a)
        try:
            assert b[987_654_321].result(PATIENCE) == 987_654_321
        finally:
            b.cancel()
            a.cancel()
        assert b[987_654_321].result() == 987_654_321
        assert b[900_000_000].cancelled()

    def test_an_endless_map(self, ex: Executor) -> None:
        source = itertools.count()
        results = ex.map(operator.neg, source, buffersize=500, timeout=PATIENCE)
        assert list(itertools.islice(results, 1200)) == [-n for n in range(1200)]
        assert next(source) <= 1700

    def test_identical_calls_are_not_merged(self, ex: Executor) -> None:
        futures = [ex.submit(os.urandom, 16) for _ in range(20)]
        assert len({future.result(PATIENCE) for future in futures}) == 20

    def test_a_cancelled_task_never_runs(self, ex: Executor, tmp_path: Path) -> None:
        blocker = ex.submit(gated(tmp_path / "gate"))
        waiting = ex.options(after=blocker).submit((tmp_path / "ran").touch)
        dependent = ex.submit(str, waiting)
        assert waiting.cancel()
        (tmp_path / "gate").touch()
        assert not concurrent.futures.wait([blocker, waiting, dependent], PATIENCE).not_done
        assert isinstance(dependent.exception(), DependencyFailed)
        assert not blocker.cancel()
        assert not (tmp_path / "ran").exists()

    def test_cancelling_an_array_stops_its_running_task(self, ex: Executor, tmp_path: Path) -> None:
        array = ex.array(gated(tmp_path / "gate"), range(1))
        wait_until((tmp_path / "gate.pid").exists)
        array.cancel()
        wait_until(lambda: has_ended(int((tmp_path / "gate.pid").read_text())))
        assert array[0].cancelled()
        assert ex.submit(abs, -1).result(PATIENCE) == 1

    def test_tasks_keep_to_their_cpus(self, ex: Executor) -> None:
        def busy(_: int) -> tuple[float, float, str]:
            start = time.time()
            time.sleep(0.3)
            return start, time.time(), os.environ["OMP_NUM_THREADS"]

        spans = list(ex.options(resources={"CPU": 1}).map(busy, range(5), timeout=PATIENCE))
        assert max(sum(start <= moment < end for start, end, _ in spans) for moment, _, _ in spans) <= 2
        assert {threads for _, _, threads in spans} == {"1"}

    def test_a_request_that_no_worker_meets_is_refused_or_explained(
        self, ex: Executor, caplog: pytest.LogCaptureFixture
    ) -> None:
        demanding = ex.options(resources={"unobtainium": 1})
        if "resources" in lacks(ex) or not ex._run.engine.backend.grows:
            with pytest.raises(ResourceError, match="unobtainium"):
                demanding.array(abs, [1])
            return
        with caplog.at_level(logging.WARNING, "farcall"):
            started = time.time()
            try:
                future, array = demanding.submit(abs, 1), demanding.array(abs, [1])
            except ResourceError as error:  # An engine that grows may know that it never will have such a worker.
                assert "unobtainium" in str(error)
                assert ex.submit(abs, -1).result(PATIENCE) == 1
                return
            assert ex.submit(abs, -1).result(PATIENCE) == 1
            wait_until(lambda: "unobtainium" in caplog.text)
            assert next(r.created for r in caplog.records if "unobtainium" in r.message) < started + 10
            assert not array[0].done()
            assert future.cancel()
            ex.shutdown(cancel_futures=True)
            assert array[0].cancelled()

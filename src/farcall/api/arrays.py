"""This module defines `Array`, which is any number of tasks behind one handle."""

import functools
import itertools
import operator
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future
from typing import Any, Generic, NoReturn, SupportsIndex, TypeVar, overload

from ..errors import PackError
from ..submitting.dependencies import Dependency
from ..system.futures import PACKED, mark_cancelled
from ..system.time_spans import seconds
from ..work.expressions import Affine, Index, Table
from ..work.failures import Cancellation, Unbuilt
from ..work.nodes import Input, Link, Rows, Stage, Watch
from .futures import TaskFuture
from .reader import error_at
from .run import Run

T = TypeVar("T")

_LOOK_AHEAD = 1024
_LARGEST_DICT = 1_000_000


def _refuse_to_pack(self: object) -> NoReturn:
    raise PackError(
        "an array's results are a dependency only when they are among a task's arguments",
        "Pass them as one, as in ex.submit(fn, a[:]), or use the values: list(a.results())",
    )


class Selection(Dependency, Generic[T]):
    """A selection is some of an array's results, as an argument for further tasks.

    It has the same `rows` for any task, or by a `link` gives each task its own.
    """

    def __init__(self, array: "Array[T]", rows: Rows | None, link: Link | None, text: str) -> None:
        self._array, self._rows, self._link, self._text = array, rows, link, text
        self._run_id = array._run_id

    def __repr__(self) -> str:
        return f"{self._array._stage.name}[{self._text}]"

    __reduce__ = _refuse_to_pack

    def _as_input(self) -> Input:
        if self._rows is None:
            raise TypeError(f"{self!r} differs by task, so it can only be a positional argument of `array`")
        return Input(self._rows, many=True)


class Array(Dependency, Generic[T]):
    """An array is the tasks that `Executor.array` has made. Their results are kept for as long as this object is."""

    def __init__(self, run: Run, stage: Stage) -> None:
        self._run, self._run_id, self._stage = run, run.id, stage
        self._results = stage.results
        self._on_drop = weakref.finalize(self, run.mailbox.poster(run.driver.retention.abandon), weakref.ref(stage))
        self._on_drop.atexit = False

    @functools.cached_property
    def _futures(self) -> weakref.WeakValueDictionary[int, TaskFuture[T]]:
        return weakref.WeakValueDictionary()

    def __len__(self) -> int:
        return self._stage.size

    def __repr__(self) -> str:
        tally = self._stage.tally
        counts = {"done": tally.done, "failed": tally.failed, "cancelled": tally.cancelled}
        states = "".join(f", {count:,} {state}" for state, count in counts.items() if count or state == "done")
        return f"<Array of {tally.name}: {len(self):,} tasks{states}>"

    __reduce__ = _refuse_to_pack

    def __iter__(self) -> Iterator[Future[T]]:
        return map(self._future, range(len(self)))

    @overload
    def __getitem__(self, key: int) -> Future[T]: ...
    @overload
    def __getitem__(self, key: "Index | slice[Any, Any, Any] | Iterable[SupportsIndex]") -> Selection[T]: ...
    def __getitem__(self, key: Any) -> Any:
        """Return a future for an integer. Anything else selects results as an argument for further tasks."""
        if isinstance(key, Index):
            bad = key.first_outside(0, len(self))
            if bad is not None:
                raise IndexError(f"{self._outside(key.at(bad))}: the index {key!r} gives it at i = {bad}")
            return Selection(self, None, Link(self._stage, key), repr(key))
        if isinstance(key, slice):
            return self._slice(key)
        if not isinstance(key, Iterable):
            return self._future(self._row(key))
        listed = list(key)
        if any(type(item).__name__ in ("bool", "bool_") for item in listed):
            raise TypeError("an array cannot be indexed by a mask; give the positions")
        rows = [self._row(item, f": the list gives it at i = {i}") for i, item in enumerate(listed)]
        return Selection(self, Rows(self._stage, rows), Link(self._stage, Table(rows)), f"{len(rows)} indices")

    def results(self, timeout: float | None = None) -> Iterator[T]:
        """Yield the values in order. A task's exception is raised at its place."""
        return itertools.chain.from_iterable(values for _, _, values in self._in_order(deadline_in(timeout)))

    def as_completed(self, timeout: float | None = None) -> Iterator[tuple[int, T]]:
        """Yield `(index, value)` as tasks end. A task's exception is raised when its turn comes."""
        for start, _, values in self._as_ended(deadline_in(timeout)):
            yield from enumerate(values, start)

    def failures(self, timeout: float | None = None) -> Mapping[int, BaseException]:
        """Wait for all tasks, and give the exception of each that failed or was cancelled."""
        self._wait(deadline_in(timeout))
        failures = _Failures(self)
        return dict(failures) if len(failures) <= _LARGEST_DICT else failures

    def cancel(self) -> None:
        """Cancel the tasks that have not ended, and stop those that run. Results so far are kept."""
        self._run.cancel([self._stage])
        self._wait(None)

    def _as_input(self) -> Input:
        return Input(Rows(self._stage, range(len(self))), many=True)

    def _wait(self, deadline: float | None) -> None:
        self._wait_until(lambda: self._results.ended.size >= len(self), deadline)

    def _wait_until(self, condition: Callable[[], object], deadline: float | None) -> None:
        """Wait until something holds of the results, or raise `TimeoutError`."""
        with self._results.changed:
            if not condition():
                self._run.mailbox.refuse_if_forked()
            if not self._results.changed.wait_for(condition, None if deadline is None else deadline - time.monotonic()):
                raise TimeoutError

    def _in_order(self, deadline: float | None) -> Iterator[tuple[int, int, Iterable[T]]]:
        row = 0
        while row < len(self):
            stop, values = self._next_in_order(row, deadline)
            yield row, stop, values
            row = stop

    def _next_in_order(self, row: int, deadline: float | None) -> tuple[int, Iterable[T]]:
        results = self._results
        with results.changed:
            if row not in results.ended and self._stage.links:
                self._run.mailbox.post(self._run.driver.graph.hurry, self._stage, row, row + _LOOK_AHEAD)
            self._wait_until(lambda: row in results.ended, deadline)
            stop = results.ended.next_gap(row)
        return self._run.reader.run(self._stage, row, stop)

    def _as_ended(self, deadline: float | None) -> Iterator[tuple[int, int, Iterable[T]]]:
        seen = position = 0
        while seen < len(self):
            self._wait_until(lambda: position < len(self._results.order), deadline)  # noqa: B023
            start, stop = self._results.order[position : position + 2]
            seen, position = seen + stop - start, position + 2
            yield from self._runs(start, stop)

    def _runs(self, start: int, stop: int) -> Iterator[tuple[int, int, Iterable[T]]]:
        while start < stop:
            end, values = self._run.reader.run(self._stage, start, stop)
            yield start, end, values
            start = end

    def _outside(self, row: int) -> str:
        return f"{row} is out of range for {self._stage.name}, an array of {len(self)} tasks"

    def _row(self, key: Any, where: str = "") -> int:
        if not hasattr(key, "__index__"):
            raise TypeError(f"array indices are integers, slices, lists or farcall.index, not {type(key).__name__}")
        row = operator.index(key)
        if not -len(self) <= row < len(self):
            raise IndexError(self._outside(row) + where)
        return row % len(self)

    def _future(self, row: int) -> Future[T]:
        future = self._futures.get(row)
        if future is None:
            rows = Rows(self._stage, range(row, row + 1))
            future = self._futures[row] = TaskFuture(self._run, rows)
            future._owner = self
            with self._results.changed:
                # Under the lock, so that the driver cannot finish the array and stop in between.
                ended = row in self._results.ended
                if not ended:
                    watch = Watch([rows], functools.partial(self._complete, future, row))
                    self._run.mailbox.post(self._run.driver.graph.add, watch)
            if ended:
                self._complete(future, row)
        return future

    def _complete(self, future: Future[T], row: int) -> None:
        if not (failed := self._results.failure_at(row)):
            future.set_result(PACKED)
        elif isinstance(cause := failed.causes.at(row), Cancellation) and failed.own:
            mark_cancelled(future)
        else:
            future.set_exception(Unbuilt(self._stage.label(row), cause, failed.own))

    def _slice(self, key: slice) -> Selection[T]:
        text = ":".join("" if part is None else repr(part) for part in (key.start, key.stop))
        sizes = {bound.size for bound in (key.start, key.stop) if isinstance(bound, Index)}
        if not sizes:
            return Selection(self, Rows(self._stage, range(len(self))[key]), None, text)
        if len(sizes) > 1:
            raise ValueError(f"the bounds of a slice use indices of different sizes, {sorted(sizes)}")
        step = 1 if key.step is None else operator.index(key.step)
        if step < 1:
            raise ValueError("a slice with symbolic bounds needs a positive step; reverse the list in the task")
        fixed = slice(*(None if isinstance(bound, Index) else bound for bound in (key.start, key.stop)))
        start, stop = (
            bound if isinstance(bound, Index) else Affine(max(sizes), 0, constant)
            for bound, constant in zip((key.start, key.stop), fixed.indices(len(self)), strict=False)
        )
        return Selection(self, None, Link(self._stage, start, stop, step), text)


class _Failures(Mapping[int, BaseException]):
    """This is a view of an array's exceptions. A cancelled array can have more than would fit in memory."""

    def __init__(self, array: Array[Any]) -> None:
        self._array, self._stage = array, array._stage
        self._sets = self._stage.results.failed, self._stage.results.returned_exceptions

    def __len__(self) -> int:
        return sum(rows.size for rows in self._sets)

    def __iter__(self) -> Iterator[int]:
        return (row for run in sorted(itertools.chain(*self._sets)) for row in range(*run))

    def __getitem__(self, row: int) -> BaseException:
        error = self._array[row].result() if row in self._sets[1] else error_at(self._stage, row)
        if error is None:
            raise KeyError(row)
        return error


def deadline_in(timeout: float | None) -> float | None:
    return None if timeout is None else time.monotonic() + seconds("timeout", timeout)

"""Runs the tasks of a batch one after another, within its time limit."""

import os
import queue
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from ...protocol.batches import Outcome
from ...protocol.cells import SCALARS, Decoder
from ...protocol.pipes import CALLED_AT, ROW, UNTRACKED
from ...protocol.requests import Request
from ...shipping.placement import activate
from ...system.files import map_file, read_file
from .collecting import Collected
from .loading import Loader


class Runner:
    """Serves one child. It shows where it is in `progress`, and gives `report` what has ended if a task is slow."""

    def __init__(self, folder: str, progress: Any, report: Callable[[Outcome], None]) -> None:
        self._folder, self._progress, self._report = folder, progress, report
        self._loader = Loader(Decoder(lambda name: map_file(os.path.join(folder, name))))
        self._active_bundles: set[str] = set()
        self._timer: queue.SimpleQueue[tuple[Collected, float, float] | None] = queue.SimpleQueue()
        self._reporting = threading.Lock()
        self._current: Collected | None = None
        self._stopped_at = 0.0

    def run(self, request: Request) -> Outcome:
        self._progress[ROW] = 0
        collected = self._current = Collected(self._folder, request.attempt, request.inline_limit)
        if request.dropped:
            self._loader.let_go(request.dropped)
        try:
            for name in request.bundles:
                if name not in self._active_bundles:
                    activate(bytes(read_file(os.path.join(self._folder, name))), self._folder)
                    self._active_bundles.add(name)
        except Exception as error:
            collected.add_failure(error, own=False)
            return collected.final(0)
        unloadable: list[BaseException] = []
        if request.columns:
            function, columns = self._loader.array(request, unloadable)
        started = time.perf_counter()
        if request.size > 1:
            self._timer.put((collected, request.time_limit, started))
        if not request.columns:
            self._run_calls(request, collected)
        else:
            rows = columns[0] if len(columns) == 1 else zip(*columns, strict=True)
            if request.tracked:
                rows = self._tracked(rows)
            else:
                self._progress[ROW] = UNTRACKED
            _run_rows(
                self._timed(function) if request.timed else function, rows, len(columns) == 1, collected, unloadable
            )
        ended = time.perf_counter()
        if request.size > 1:
            self._timer.put(None)
        if request.columns and self._stopped_at > started:
            collected.durations.append(ended - self._stopped_at)
        with self._reporting:
            self._current = None
        return collected.final(ended - started)

    def row(self) -> int:
        """The position of the task that is running."""
        current = self._current
        return len(current.cells) if current else 0

    def _tracked(self, rows: Iterable[Any]) -> Iterator[Any]:
        for ended, row in enumerate(rows, 1):
            yield row
            self._progress[ROW] = ended

    def _run_calls(self, request: Request, collected: Collected) -> None:
        for row, call in enumerate(request.calls):
            if collected.stop or (call.after and not collected.failures.keys().isdisjoint(call.after)):
                break
            self._progress[ROW] = row
            started = time.perf_counter()
            try:
                function, args, kwargs = self._loader.bind(call, collected.cells)
                value = (self._timed(function) if request.timed else function)(*args, **kwargs)
            except BaseException as error:
                collected.durations.append(time.perf_counter() - started)
                collected.add_failure(error, own=True)
            else:
                collected.durations.append(time.perf_counter() - started)
                if type(value) in SCALARS:
                    collected.cells.append(value)
                else:
                    collected.add(value)
            function = args = kwargs = value = None  # type: ignore[assignment]

    def _timed(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*args: Any, **kwargs: Any) -> Any:
            self._progress[CALLED_AT] = time.monotonic()
            try:
                return function(*args, **kwargs)
            finally:
                self._progress[CALLED_AT] = 0

        return timed

    def keep_time(self) -> None:
        """For a thread of its own. Ends a batch that overruns, and reports the rest if a slow task holds it up."""
        while True:
            armed = self._timer.get()
            assert armed
            collected, time_limit, started = armed
            del armed
            if not self._ends_within(time_limit):
                collected.stop, self._stopped_at = True, time.perf_counter()
                if not self._ends_within(time_limit / 4):
                    with self._reporting:
                        if self._current is collected:
                            self._report(collected.early(time.perf_counter() - started))
                    self._timer.get()
            del collected

    def _ends_within(self, seconds: float) -> bool:
        try:
            self._timer.get(timeout=seconds)
        except queue.Empty:
            return False
        return True


def _run_rows(
    function: Callable[..., Any],
    rows: Iterable[Any],
    single: bool,
    collected: Collected,
    unloadable: list[BaseException],
) -> None:
    # Runs once per task of the largest jobs, so all that it touches is local.
    cells, scalars = collected.cells, SCALARS
    for row in rows:
        if unloadable:
            collected.add_failure(unloadable[0], own=False)
            unloadable.clear()
        else:
            try:
                value = function(row) if single else function(*row)
            except BaseException as error:
                collected.add_failure(error, own=True)
            else:
                if type(value) in scalars:
                    cells.append(value)
                else:
                    collected.add(value)
                    del value
        if collected.stop:
            break

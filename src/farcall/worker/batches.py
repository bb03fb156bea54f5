"""Runs the tasks of a batch one after another, within its time box."""

import os
import queue
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from ..shipping.placement import activate
from .cells import SCALARS, Decoder, map_file, read_file
from .messages import CALLED_AT, ROW, UNTRACKED, Results
from .requests import EARLIER, Loader, Request
from .results import Collected


class Runner:
    def __init__(self, folder: str, progress: Any, report: Callable[[Results], None]) -> None:
        self._folder, self._progress, self._report = folder, progress, report
        self._loader = Loader(Decoder(lambda name: map_file(os.path.join(folder, name))))
        self._active_bundles: set[str] = set()
        self._timer: queue.SimpleQueue[tuple[Collected, float, float] | None] = queue.SimpleQueue()
        self._reporting = threading.Lock()
        self._current: Collected | None = None
        self._stopped_at = 0.0
        threading.Thread(target=self._keep_time, name="farcall-time-box", daemon=True).start()

    def run(self, request: Request) -> Results:
        self._progress[ROW] = 0
        collected = self._current = Collected(self._folder, request.attempt, request.inline_limit)
        try:
            for name in request.bundles:
                if name not in self._active_bundles:
                    activate(bytes(read_file(os.path.join(self._folder, name))), self._folder)
                    self._active_bundles.add(name)
        except Exception as error:
            collected.add_failure(error, own=False)
            return collected.final(0)
        unloadable: list[BaseException] = []
        if request.columns is not None:
            function, columns = self._loader.array(request, unloadable)
        started = time.perf_counter()
        if request.count > 1:
            self._timer.put((collected, request.box, started))
        if request.columns is None:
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
        if request.count > 1:
            self._timer.put(None)
        if request.columns is not None and self._stopped_at > started:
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
            if collected.stop or any(kind == EARLIER and at in collected.failures for kind, at in call[2]):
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

    def _keep_time(self) -> None:
        """Ends a batch that overruns. If a slow task holds it up, reports the others without waiting for it."""
        while True:
            armed = self._timer.get()
            assert armed
            collected, box, started = armed
            del armed
            if not self._ends_within(box):
                collected.stop, self._stopped_at = True, time.perf_counter()
                if not self._ends_within(box / 4):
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

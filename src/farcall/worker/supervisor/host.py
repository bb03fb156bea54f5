"""Runs batches in supervised children, so that no task can crash, block or change the engine's own worker."""

import collections
import contextlib
import functools
import glob
import math
import os
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterable, Mapping

from ...protocol.batches import Fault, Order, Outcome, Report, blob_prefix
from ...protocol.pipes import NOT_STARTED
from ...system.files import publish, remove
from .output import Output
from .process import Process

_THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "BLIS_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
    "NUMEXPR_NUM_THREADS",
    "NUMBA_NUM_THREADS",
)
_REPORT_SECONDS = 0.5


class Host:
    """The far side of one executor in one of the engine's processes. Safe to use from many threads.

    Blobs are the files in `folder`. The caller makes the folder, and removes it after `close`.
    """

    def __init__(self, folder: "str | os.PathLike[str]", name: str = "") -> None:
        self.folder = os.fspath(folder)
        self._name = name or socket.gethostname()
        self._lock = threading.Condition()
        self._idle: list[Process] = []
        self._busy: dict[str, Process] = {}
        self._most_busy = 1
        self._cancelled: collections.deque[str] = collections.deque(maxlen=256)
        self._closed = False
        self._ends_at = self._lifetime = math.inf

    def path(self, blob: str) -> str:
        return os.path.join(self.folder, blob)

    def store(self, blob: str, parts: Iterable[bytes | memoryview]) -> None:
        """Write a blob into the folder. `parts` is not read if the blob is there."""
        if not os.path.exists(self.path(blob)):
            publish(self.path(blob), parts)

    def warm_up(self, count: int) -> None:
        """Start children for tasks of one CPU before the first batch comes."""
        with self._lock:
            self._most_busy = max(self._most_busy, count)
            with contextlib.suppress(OSError):  # The batch that needs one tries again.
                for _ in range(count):
                    self._idle.append(Process(self.folder, _thread_limits(1)))

    def run(
        self,
        attempt: str,
        payload: bytes,
        *,
        env: Mapping[str, str] | None = None,
        report: Callable[[bytes], object] | None = None,
    ) -> tuple[bytes, list[str]]:
        """Run a batch to its end, and return the reply and the names of the blobs that it left in the folder.

        `env` is set in the child, for example CUDA_VISIBLE_DEVICES. `report` is for `Batch.report`.
        """
        order = Order.decode(payload)
        reply = Report(self._name, time.time())
        if order.python != sys.version_info[:2]:
            text = "it runs Python {}.{} and the client Python {}.{}. Use the same minor version on both."
            fault = Fault("broken", NOT_STARTED, text.format(*sys.version_info[:2], *order.python))
            return reply._replace(fault=fault).encode(), []
        if report and order.announce:
            report(reply.encode())
        reply = self._supervise(attempt, order, env or {}, reply, report)
        made = reply.outcome.blobs.values() if reply.outcome else ()
        return reply.encode(), [name for names in made for name in names]

    def limit_time(self, seconds_left: float, lifetime: float = math.inf) -> None:
        """Say that this worker will end: by a time limit of `lifetime` seconds in all, or else for another reason.

        Batches that do not fit are handed back. Near the end no task starts, and those that checkpoint save and move.
        """
        self._ends_at, self._lifetime = time.monotonic() + seconds_left, lifetime

    def cancel(self, attempt: str) -> None:
        with self._lock:
            self._cancelled.append(attempt)
            if process := self._busy.get(attempt):
                process.cancel()

    def close(self) -> None:
        """Stop running batches, and let idle children close their `per_worker` objects and exit."""
        with self._lock:
            self._closed = True
            for process in self._busy.values():
                process.cancel()
            self._lock.wait_for(lambda: not self._busy, timeout=10)
            idle, self._idle = self._idle, []
        _retire(idle)

    def _supervise(
        self,
        attempt: str,
        order: Order,
        env: Mapping[str, str],
        reply: Report,
        report: Callable[[bytes], object] | None,
    ) -> Report:
        request = order.request
        if isinstance(request, str):
            with open(self.path(request), "rb") as file:
                request = file.read()
        try:
            process = self._acquire(attempt, {**_thread_limits(order.threads), **order.env, **env}, order)
        except OSError as error:
            return reply._replace(fault=Fault("unstarted", NOT_STARTED, f"no process could be started: {error}"))
        if process is None:
            return reply._replace(fault=Fault("killed", NOT_STARTED, "cancelled"))
        reply = Report(f"{self._name} (pid {process.pid})", reply.started)
        output, reported_at = Output(), time.monotonic()

        def tick(early: Outcome | None) -> None:
            nonlocal reply, reported_at
            if early:
                reply = reply._replace(outcome=early)
            if report and (early or (time.monotonic() > reported_at + _REPORT_SECONDS and output.has_lines())):
                reported_at = time.monotonic()
                report(reply._replace(output=output.take(final=False)).encode())

        healthy = stays = False
        try:
            end = process.run(request, order.timeout, output, tick)
            if isinstance(end, Outcome):
                healthy, stays = True, not (order.fresh or end.is_last)
        finally:
            if not stays:
                process.close(output if healthy else None)
            self._give_back(attempt, process if stays else None)
        if isinstance(end, Outcome):
            return Report(reply.worker, reply.started, output.take(final=True), end)
        for orphan in glob.glob(glob.escape(self.path(blob_prefix(order.attempt, process.pid))) + "*"):
            remove(orphan)
        return reply._replace(output=output.take(final=True), fault=end)

    def _acquire(self, attempt: str, env: Mapping[str, str], order: Order) -> Process | None:
        with self._lock:
            if self._closed or attempt in self._cancelled:
                return None
            # The latest first: a light load then stays on the child that is already warm.
            for process in [] if order.fresh else self._idle[::-1]:
                if process.env == env and process.kind in (None, order.kind):
                    self._idle.remove(process)
                    if process.alive():
                        break
                    process.close()
            else:
                process = Process(self.folder, env)
            self._busy[attempt], process.kind = process, order.kind
            self._most_busy = max(self._most_busy, len(self._busy))
            return process

    def _give_back(self, attempt: str, process: Process | None) -> None:
        with self._lock:
            self._busy.pop(attempt, None)
            if process:
                self._idle.append(process)
            # Children differ by environment. Keep enough for stages that alternate, but not one of every kind.
            surplus = self._idle[: -3 * self._most_busy]
            del self._idle[: len(surplus)]
            if self._closed:
                self._lock.notify_all()
        if surplus:
            _retire(surplus)


def _retire(processes: list[Process]) -> None:
    for process in processes:
        process.ask_to_stop()
    for process in processes:
        output = Output()
        process.close(output)
        for printed in output.take(final=True):
            with contextlib.suppress(OSError, ValueError, AttributeError):
                getattr(sys, printed.stream).write(printed.text)


@functools.cache
def _thread_limits(threads: int) -> Mapping[str, str]:
    return dict.fromkeys(_THREAD_VARIABLES, str(threads))

"""The batches that are out on Ray, from submission to their one end."""

import contextlib
import dataclasses
import functools
import math
import pickle
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import ray

from ...errors import BackendError
from ...protocol.batches import encode
from ...system.threads import Threads
from ..base import Batch, BatchLost, Disconnected, Reply
from .internals import take_reports
from .task import ANNOUNCE_SECONDS, NODE
from .watch import require_ray

# No batch reports sooner than this.
_QUIET_SECONDS = 0.05
_SHOW_SECONDS = 6 * ANNOUNCE_SECONDS


@dataclasses.dataclass(slots=True)
class _RayTask:
    batch: Batch
    blobs: dict[str, list[Any]]
    future: "Future[Reply]"
    sent_at: float = dataclasses.field(default_factory=time.monotonic)
    task: Any = None
    node: str | None = None
    # Set when a node has died and this batch may have been on it.
    must_show_by: float = math.inf


class RayTasks:
    def __init__(
        self, run: str, task_for: Callable[[Any], Any], keep: Callable[[str, list[Any]], Any], *, is_client: bool
    ) -> None:
        """`task_for` gives the remote function for a request, and `keep` the reference for a new blob's parts."""
        self._run, self._task_for, self._keep = run, task_for, keep
        self._lock = threading.Lock()
        self._flights: dict[str, _RayTask] = {}
        self._alive: set[str] = set()
        # Through Ray Client even a submit waits for the network.
        self._sender = Threads("ray") if is_client else None
        # The nodes that hold files of the run; None once a batch has ended without saying where it ran.
        self.used_nodes: set[str] | None = set()

    def submit(self, batch: Batch, blobs: dict[str, list[Any]]) -> "Future[Reply]":
        flight = self._flights[batch.attempt] = _RayTask(batch, blobs, Future())
        self._send(functools.partial(self._start, flight))
        return flight.future

    def cancel(self, attempt: str) -> None:
        with self._lock:
            flight = self._flights.pop(attempt, None)
        if flight:
            self._abandon(flight)

    def cancel_all(self) -> None:
        for attempt in list(self._flights):
            self.cancel(attempt)

    def end(self) -> None:
        if self._sender:
            self._sender.end()

    def _send(self, call: Callable[[], None]) -> None:
        if self._sender:
            self._sender.run(call)
        else:
            call()

    def _take(self, flight: _RayTask, replacement: _RayTask | None = None) -> bool:
        """Whether the caller is the first to end this flight."""
        with self._lock:
            if self._flights.get(flight.batch.attempt) is not flight:
                return False
            if replacement:
                self._flights[flight.batch.attempt] = replacement
            else:
                del self._flights[flight.batch.attempt]
            return True

    def _abandon(self, flight: _RayTask) -> None:
        self.used_nodes = None
        self._send(functools.partial(_interrupt, flight))

    def _start(self, flight: _RayTask) -> None:
        batch, blobs = flight.batch, flight.blobs
        if self._flights.get(batch.attempt) is not flight:
            return
        try:
            require_ray()
            function = self._task_for(tuple(batch.resources.items()))
            packed = encode((self._run, batch.attempt, batch.payload))
            flight.task = function.remote(packed, blobs) if blobs else function.remote(packed)
            flight.task.future().add_done_callback(functools.partial(self._land, flight))
        except Exception as error:
            if self._take(flight):
                refused = BackendError(f"Ray refuses the request {dict(batch.resources)}: {error}")
                invalid = isinstance(error, ValueError | TypeError)
                flight.future.set_exception(refused if invalid else _disconnected(error))

    def _land(self, flight: _RayTask, done: "Future[Any]") -> None:
        if not self._take(flight):
            return
        if error := done.exception():
            self.used_nodes = None
            flight.future.set_exception(self._loss(error))
            return
        outcome = done.result()
        node, data, blobs = pickle.loads(outcome) if isinstance(outcome, bytes) else outcome
        if (used := self.used_nodes) is not None:
            used.add(node)
        if data is None:
            flight.future.set_exception(BatchLost("Ray lost objects that a task needs", blobs))
        else:
            flight.future.set_result(Reply(data, {name: self._keep(name, parts) for name, parts in blobs.items()}))

    def _loss(self, error: BaseException) -> BackendError:
        errors = ray.exceptions
        if isinstance(error, errors.RuntimeEnvSetupError):
            return BackendError(f"Ray cannot set up its workers: {error}")
        if isinstance(error, errors.RayTaskError):
            return BatchLost(f"a Ray worker could not run a batch: {error.cause!r}")
        if isinstance(error, errors.RayError) and not isinstance(error, ConnectionError):
            return BatchLost(f"Ray lost a batch. {type(error).__name__}: {error}")
        return _disconnected(error)

    def look(self, nodes: list[dict[str, Any]]) -> None:
        flights = list(self._flights.values())
        if flights and time.monotonic() > min(flight.sent_at for flight in flights) + _QUIET_SECONDS:
            require_ray()
            for attempt, label, data in take_reports(self._run):
                if (flight := self._flights.get(attempt)) and label == NODE:
                    flight.node = data.decode()
                elif flight:
                    flight.batch.report(data)
        self._rescue(flights, {node["NodeID"] for node in nodes})

    def _rescue(self, flights: list[_RayTask], alive: set[str]) -> None:
        """Ray declares a node dead that is cut off, but goes on waiting for the tasks that it sent there."""
        now, died = time.monotonic(), self._alive - alive
        self._alive = alive
        for flight in flights:
            if died:
                flight.must_show_by = min(flight.must_show_by, now + _SHOW_SECONDS)
            if flight.node in alive:
                flight.must_show_by = math.inf
            elif now > flight.must_show_by:
                # One that names no node may just be queued, so it is sent again without counting as lost.
                again = None if flight.node else _RayTask(flight.batch, flight.blobs, flight.future)
                if not self._take(flight, again):
                    continue
                self._abandon(flight)
                if again:
                    self._send(functools.partial(self._start, again))
                else:
                    flight.future.set_exception(BatchLost(f"the Ray node {flight.node} died or was cut off"))


def _interrupt(flight: _RayTask) -> None:
    """Ray raises KeyboardInterrupt in the task, and the host then kills the child."""
    with contextlib.suppress(Exception):
        if flight.task is not None:
            require_ray()
            ray.cancel(flight.task, recursive=False)


def _disconnected(error: BaseException) -> Disconnected:
    return Disconnected(f"the connection to Ray failed: {error}")

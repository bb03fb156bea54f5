"""The adapter."""

import contextlib
import dataclasses
import functools
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ...errors import BackendError
from ...shipping import runtime
from ...worker import resident
from ...worker.ray_task import PART_SECONDS
from ..base import Backend, Batch, BatchLost, Reply, Settings, Worker
from ..bootstrap import loader_source, read_parts
from .connection import Connection, Line, drop_reports, take_reports
from .resources import SLOT, instance_options, task_options, worker_of
from .watch import Watch, require_ray

# No batch reports sooner than this.
_QUIET_SECONDS = 0.05
_CLOSING_SECONDS = 30


@dataclasses.dataclass(eq=False)
class _Stored:
    name: str
    # Ray frees each object when its last reference is dropped.
    parts: list[Any]


@dataclasses.dataclass(slots=True)
class _Flight:
    future: "Future[Reply]"
    report: Callable[[bytes], None]
    sent_at: float
    task: Any = None


class RayBackend(Backend):
    overhead = 0.003

    def __init__(self, settings: Settings) -> None:
        if settings.options:
            raise TypeError(
                f"the Ray back end has no option {next(iter(settings.options))!r}. To set Ray's own options, "
                'call ray.init() first and use "ray".'
            )
        sized = settings.workers or settings.resources
        size = instance_options(settings.workers, settings.resources) if sized else None
        self._run = settings.run
        self._flights: dict[str, _Flight] = {}
        self._stored: set[_Stored] = set()
        # The nodes that hold files of the run; None once a batch has ended without saying where it ran.
        self._used_nodes: set[str] | None = set()
        self._connection = Connection.acquire(settings.target, size)
        self.grows = not self._connection.is_fixed
        self._slot = {SLOT: 1} if SLOT in self._connection.size.get("resources", ()) else {}
        if self._connection.is_client:
            self.overhead = 0.01
        try:
            self._attach()
        except BaseException:
            self._connection.release(lost=True)
            raise

    def _attach(self) -> None:
        self._generation = self._connection.generation
        self._watch = Watch(self._collect_reports)
        # Through Ray Client even a submit waits for the network.
        self._sender = Line() if self._connection.is_client else None
        function = _remote("ray_task", "run_batch")
        self._task_for = functools.lru_cache(256)(
            lambda request: function.options(**task_options(dict(request) | self._slot))
        )

    def workers(self) -> Sequence[Worker]:
        self._watch.check()
        return [worker_of(node) for node in self._watch.nodes]

    def put(self, name: str, path: Path) -> Any:
        def store() -> list[Any]:
            require_ray()
            return [ray.put(part) for part in read_parts(path)]

        try:
            return self._keep(name, self._watch.call(store))
        except (ray.exceptions.RayError, OSError) as error:
            raise BackendError(f"cannot put {path} in Ray's object store: {error}") from error

    def fetch(self, reference: Any, path: Path) -> None:
        parts = list(reference.parts)

        def copy() -> None:
            require_ray()
            with open(path, "wb") as file:
                for part in parts:
                    file.write(ray.get(part, timeout=PART_SECONDS))

        if not parts:
            raise BatchLost("a result was already released", [reference.name])
        try:
            self._watch.call(copy)
        except ray.exceptions.RayError as error:
            raise BatchLost(f"Ray lost a result ({type(error).__name__})", [reference.name]) from None
        except OSError as error:
            raise BackendError(f"cannot write a result to {path}: {error}") from error

    def release(self, reference: Any) -> None:
        self._stored.discard(reference)
        reference.parts.clear()

    def submit(self, batch: Batch) -> "Future[Reply]":
        self._watch.check()
        flight = self._flights[batch.attempt] = _Flight(Future(), batch.report, time.monotonic())
        blobs = {name: list(stored.parts) for name, stored in batch.blobs.items()}
        self._send(functools.partial(self._start, flight, batch, blobs))
        return flight.future

    def cancel(self, attempt: str) -> None:
        if flight := self._flights.pop(attempt, None):
            self._used_nodes = None
            self._send(functools.partial(_interrupt, flight))

    def reconnect(self) -> None:
        for attempt in list(self._flights):
            self.cancel(attempt)
        self._watch.lost = self._watch.lost or "the connection to Ray was lost"
        self._detach()
        self._connection.renew(self._generation)
        self._attach()

    def close(self) -> None:
        try:
            for attempt in list(self._flights):
                self.cancel(attempt)
            with contextlib.suppress(BackendError, ray.exceptions.RayError):
                if self._connection.is_fixed and len(self._watch.nodes) == 1:
                    resident.close(self._run)
                else:
                    self._watch.call(self._close_nodes)
                self._watch.call(lambda: drop_reports(self._run))
        finally:
            self._detach()
            self._connection.release(lost=bool(self._watch.lost))

    def _keep(self, name: str, parts: list[Any]) -> _Stored:
        stored = _Stored(name, parts)
        self._stored.add(stored)
        return stored

    def _detach(self) -> None:
        for stored in list(self._stored):
            self.release(stored)
        self._watch.stop()
        if self._sender:
            self._sender.end()

    def _send(self, call: Callable[[], None]) -> None:
        if self._sender:
            self._sender.post(call)
        else:
            call()

    def _start(self, flight: _Flight, batch: Batch, blobs: dict[str, list[Any]]) -> None:
        if batch.attempt not in self._flights:
            return
        try:
            require_ray()
            function = self._task_for(tuple(batch.resources.items()))
            flight.task = function.remote(self._run, batch.attempt, batch.payload, blobs)
            flight.task.future().add_done_callback(functools.partial(self._land, batch.attempt))
        except Exception as error:
            if self._flights.pop(batch.attempt, None):
                refused = BackendError(f"Ray refuses the request {dict(batch.resources)}: {error}")
                invalid = isinstance(error, ValueError | TypeError)
                flight.future.set_exception(refused if invalid else self._watch.disconnected(error))

    def _land(self, attempt: str, done: "Future[Any]") -> None:
        if not (flight := self._flights.pop(attempt, None)):
            return
        if error := done.exception():
            self._used_nodes = None
            flight.future.set_exception(self._loss(error))
            return
        node, data, blobs = done.result()
        if (used := self._used_nodes) is not None:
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
        return self._watch.disconnected(error)

    def _collect_reports(self) -> None:
        oldest = min((flight.sent_at for flight in list(self._flights.values())), default=None)
        if oldest is not None and time.monotonic() > oldest + _QUIET_SECONDS:
            require_ray()
            for attempt, data in take_reports(self._run):
                if flight := self._flights.get(attempt):
                    flight.report(data)

    def _close_nodes(self) -> None:
        require_ray()
        nodes = {node["NodeID"] for node in ray.nodes() if node["Alive"]}
        function = _remote("resident", "close")
        tasks = [
            function.options(num_cpus=0, scheduling_strategy=NodeAffinitySchedulingStrategy(node, False)).remote(
                self._run
            )
            for node in (nodes if self._used_nodes is None else nodes & self._used_nodes)
        ]
        if tasks:
            ray.wait(tasks, num_returns=len(tasks), timeout=_CLOSING_SECONDS)


def _remote(module: str, name: str) -> Any:
    source, archive = loader_source(), runtime.archive()
    loaded: dict[str, Any] = {}

    # Travels by value, once to each worker: Ray demands one version of Python. It holds only plain data,
    # because Ray Client's server unpickles it and pickles it again.
    def farcall(*args: Any) -> Any:
        if "load" not in loaded:
            exec(source, loaded)
        return getattr(loaded["load"](module, archive), name)(*args)

    # Without max_calls, Ray ends a worker after each task that had a GPU.
    return ray.remote(max_retries=0, max_calls=0, name=f"farcall.{name}")(farcall)


def _interrupt(flight: _Flight) -> None:
    """Ray raises KeyboardInterrupt in the task, and the host then kills the child."""
    with contextlib.suppress(Exception):
        if flight.task is not None:
            require_ray()
            ray.cancel(flight.task, recursive=False)

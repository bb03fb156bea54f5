"""The Ray back end as the driver sees it. It keeps the blobs, and leaves the batches to `flights.py`."""

import contextlib
import dataclasses
from collections.abc import Collection, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ...errors import BackendError
from ...shipping import runtime
from ...system.files import read_parts
from ..base import Batch, BatchLost, Disconnected, Reply, Settings, Worker
from ..common import hosts
from ..common.small_blobs import StoringBackend
from .connection import RayConnection
from .flights import RayTasks
from .internals import check_version, drop_reports
from .placing import Placing
from .resources import SLOT, instance_options, worker_of
from .task import PART_SECONDS
from .watch import ClusterWatch, require_ray

_CLOSING_SECONDS = 30


@dataclasses.dataclass(eq=False)
class _Stored:
    """The reference to a blob in Ray's object store."""

    name: str
    # Ray frees each object when its last reference is dropped. On one machine, an argument is just its file's path.
    parts: list[Any]


class RayBackend(StoringBackend):
    """Joins the process's connection, this run's tasks and a watch on the cluster."""

    overhead = 0.005
    puts_in_parallel = submits_at_once = shares_slots = True

    def __init__(self, settings: Settings) -> None:
        if settings.options:
            raise TypeError(
                f"the Ray back end has no option {next(iter(settings.options))!r}. To set Ray's own options, "
                'call ray.init() first and use "ray".'
            )
        check_version()
        sized = settings.workers or settings.resources
        size = instance_options(settings.workers, settings.resources) if sized else None
        self._run = settings.run
        self._stored: set[_Stored] = set()
        self._connection = RayConnection.acquire(settings.target, size)
        self.grows = self.grows_by_queue = not self._connection.is_fixed
        self._slot = {SLOT: 1} if SLOT in self._connection.size.get("resources", ()) else {}
        if self._connection.is_client:
            self.overhead = 0.01
        try:
            self._attach()
        except BaseException:
            self._connection.release(lost=True)
            raise

    @classmethod
    def options_for(cls, target: Any) -> Collection[str]:
        return ("workers", "resources") if RayConnection.would_start_an_instance(target) else ()

    def _attach(self) -> None:
        """Set up what lasts for one connection: the remote function, the table of batches and the watch."""
        self._generation = self._connection.generation
        if not ray.is_initialized():
            raise Disconnected("Ray was shut down")  # The calls below would start a new instance.
        is_client = self._connection.is_client
        placing = Placing(_remote("backends.ray.task", "run_batch"), self._slot, is_client=is_client)
        flights = RayTasks(self._run, placing, self._keep, is_client=is_client)
        try:
            self._flights, self._watch = flights, ClusterWatch(flights.look)
            placing.nodes = self._watch.nodes
        except BaseException:
            flights.end()
            raise

    def workers(self) -> Sequence[Worker]:
        self._watch.check()
        return [worker_of(node) for node in self._watch.nodes]

    @property
    def _is_on_this_machine(self) -> bool:
        return self._connection.is_fixed and len(self._watch.nodes) == 1

    def _store(self, name: str, path: Path) -> Any:
        if self._is_on_this_machine:
            return self._keep(name, [str(path)])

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

    def _free(self, reference: Any) -> None:
        self._stored.discard(reference)
        reference.parts.clear()

    def _send(self, batch: Batch) -> "Future[Reply]":
        self._watch.check()
        return self._flights.submit(batch, {name: list(stored.parts) for name, stored in batch.blobs.items()})

    def cancel(self, attempt: str) -> None:
        self._flights.cancel(attempt)

    def reconnect(self) -> None:
        self._flights.cancel_all()
        self._watch.lost = self._watch.lost or "the connection to Ray was lost"
        self._detach()
        self._connection.renew(self._generation)
        self._attach()
        self._flights.used_nodes = None

    def close(self) -> None:
        try:
            self._flights.cancel_all()
            with contextlib.suppress(BackendError, ray.exceptions.RayError):
                if self._is_on_this_machine:
                    hosts.close(self._run)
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
            self._free(stored)
        self._watch.stop()
        self._flights.end()

    def _close_nodes(self) -> None:
        """Run a task on each node that was used, which closes the run's hosts there."""
        require_ray()
        nodes = {node["NodeID"] for node in ray.nodes() if node["Alive"]}
        function = _remote("backends.common.hosts", "close")
        tasks = [
            function.options(num_cpus=0, scheduling_strategy=NodeAffinitySchedulingStrategy(node, False)).remote(
                self._run
            )
            for node in (nodes if self._flights.used_nodes is None else nodes & self._flights.used_nodes)
        ]
        if tasks:
            ray.wait(tasks, num_returns=len(tasks), timeout=_CLOSING_SECONDS)


def _remote(module: str, name: str) -> Any:
    """Return one of farcall's functions as a Ray function that also works on workers without farcall."""
    recipe, archive = runtime.FarFunction(module, name).recipe, runtime.archive()
    loaded: dict[str, Any] = {}

    # Travels by value, once to each worker: Ray demands one version of Python. It holds only plain data,
    # because Ray Client's server unpickles it and pickles it again.
    def farcall(*args: Any) -> Any:
        if "function" not in loaded:
            loaded["function"] = eval(*recipe)
        return loaded["function"](archive, *args)

    # Without max_calls, Ray ends a worker after each task that had a GPU.
    return ray.remote(max_retries=0, max_calls=0, name=f"farcall.{name}")(farcall)

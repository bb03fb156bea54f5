"""Follows the batches that are out on Ray, from submission to their one end.

Ray does not say where a task runs, and waits for ever for one on a node that is frozen or cut off. So each batch
announces its node, again and again, and one that falls silent is given up here.
"""

import collections
import dataclasses
import functools
import math
import pickle
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

import ray

from ...errors import BackendError
from ...protocol.batches import encode
from ...system.event_log import log
from ...system.threads import Threads
from ..base import Batch, BatchLost, Disconnected, Reply
from .internals import cancel_between_events, take_reports
from .placing import Placing
from .resources import name_of
from .task import ANNOUNCE_SECONDS, NODE, PULSE_SECONDS
from .watch import require_ray

if TYPE_CHECKING:
    from .actors import NodeActors

# No batch reports sooner than this.
_QUIET_SECONDS = 0.05
_SHOW_SECONDS = 6 * ANNOUNCE_SECONDS
SILENT_SECONDS = 8 * PULSE_SECONDS
_CANCEL_SECONDS = 5
# Ray's reasons for a node's death that are nobody's fault: stopped on purpose, pre-empted, and idle.
_PLANNED = 1, 3, 4


@dataclasses.dataclass(slots=True)
class _RayTask:
    """One sending of a batch.

    A batch that has not begun may be sent again, as a new one of these with the same future.
    """

    batch: Batch
    blobs: dict[str, list[Any]]
    future: "Future[Reply]"
    sent_at: float = dataclasses.field(default_factory=time.monotonic)
    # Ray's reference to its result.
    task: Any = None
    # Where it runs, once it has said so, and when it last did.
    node: str | None = None
    heard_at: float = math.inf
    # Whether it uses the CPUs of the Ray task in which this executor lives.
    on_own_cpus: bool = False
    # Set when a node has died and this batch may have been on it.
    must_show_by: float = math.inf


class RayTasks:
    """The table of one run's batches on Ray. Ray's threads, the watch and the driver's may each try to end one."""

    def __init__(self, run: str, placing: Placing, keep: Callable[[str, list[Any]], Any], *, is_client: bool) -> None:
        """`keep` gives the reference for a new blob's parts."""
        self._run, self._placing, self._keep = run, placing, keep
        self._lock = threading.Lock()
        self._actors: NodeActors | None = None
        self._flights: dict[str, _RayTask] = {}
        self._alive: set[str] = set()
        self._names: dict[str, str] = {}
        # Batches whose worker died, until it is known why.
        self._dead: collections.deque[tuple[_RayTask, BaseException, float]] = collections.deque()
        self._is_client = is_client
        # A cancel waits for Ray. Through Ray Client even a submit does.
        self._sender = Threads("ray")
        # The nodes that hold files of the run; None once a batch has ended without saying where it ran.
        self.used_nodes: set[str] | None = set()

    def submit(self, batch: Batch, blobs: dict[str, list[Any]]) -> "Future[Reply]":
        flight = _RayTask(batch, blobs, Future())
        if batch.takes_slot:
            flight.on_own_cpus = self._fits_own_cpus(flight)
        elif not self._actors:
            from .actors import NodeActors  # Most runs need none.

            self._actors = NodeActors()
        self._flights[batch.attempt] = flight
        self._send(flight)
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
        if not self._is_client:
            self._sender.wait_until_idle(_CANCEL_SECONDS)
        self._sender.end()
        self._actors = None  # Each ends when its handle is dropped.

    def _fits_own_cpus(self, flight: _RayTask) -> bool:
        if not self._placing.own_cpus:
            return False
        taken = [other.batch.resources["CPU"] for other in list(self._flights.values()) if other.on_own_cpus]
        return not taken or sum(taken) + flight.batch.resources["CPU"] <= self._placing.own_cpus

    def _send(self, flight: _RayTask) -> None:
        if self._is_client:
            self._sender.run(functools.partial(self._start, flight))
        else:
            self._start(flight)

    def _take(self, flight: _RayTask, replacement: _RayTask | None = None) -> bool:
        """Remove a flight from the table, or replace it there. Return whether the caller is the first to end it."""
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
        self._sender.run(functools.partial(self._interrupt, flight))

    def _interrupt(self, flight: _RayTask) -> None:
        """Cancel the Ray task. Ray raises KeyboardInterrupt in it, and the host then kills the child."""
        if flight.task is None:
            return
        require_ray()
        if self._is_client:
            ray.cancel(flight.task, recursive=False)
        else:
            cancel_between_events(flight.task, _CANCEL_SECONDS)

    def _start(self, flight: _RayTask) -> None:
        batch, blobs = flight.batch, flight.blobs
        if self._flights.get(batch.attempt) is not flight:
            return
        try:
            require_ray()
            packed = encode((self._run, batch.attempt, batch.payload, bool(self._placing.own_cpus)))
            if self._actors and not batch.takes_slot and (nodes := self._placing.nodes_for(batch)):
                flight.heard_at = time.monotonic()
                flight.node, flight.task = self._actors.submit(nodes, packed, blobs)
            else:
                function = self._placing.function_for(batch, on_own_cpus=flight.on_own_cpus)
                flight.task = function.remote(packed, blobs) if blobs else function.remote(packed)
            flight.task.future().add_done_callback(functools.partial(self._land, flight))
        except Exception as error:
            if self._take(flight):
                refused = BackendError(f"Ray refuses the request {dict(batch.resources)}: {error}")
                invalid = isinstance(error, ValueError | TypeError)
                flight.future.set_exception(refused if invalid else _disconnected(error))

    def _land(self, flight: _RayTask, done: "Future[Any]") -> None:
        """End a batch with what Ray returned. If its worker died, that waits until the list of nodes can say why."""
        if not self._take(flight):
            return
        if error := done.exception():
            self.used_nodes = None
            if self._actors and isinstance(error, ray.exceptions.RayActorError):
                self._actors.forget(flight.node or "")
            if isinstance(error, ray.exceptions.NodeDiedError | ray.exceptions.WorkerCrashedError):
                self._dead.append((flight, error, time.monotonic()))
            else:
                flight.future.set_exception(self._loss(error, self._names.get(flight.node or "", "")))
            return
        outcome = done.result()
        node, data, blobs = pickle.loads(outcome) if isinstance(outcome, bytes) else outcome
        if (used := self.used_nodes) is not None:
            used.add(node)
        if data is None:
            flight.future.set_exception(BatchLost("Ray lost objects that a task needs", blobs))
        else:
            flight.future.set_result(Reply(data, {name: self._keep(name, parts) for name, parts in blobs.items()}))

    def _loss(self, error: BaseException, worker: str) -> BackendError:
        """Return what one of Ray's errors means to farcall."""
        errors = ray.exceptions
        if isinstance(error, errors.RuntimeEnvSetupError):
            return BackendError(f"Ray cannot set up its workers: {error}")
        if isinstance(error, errors.RayTaskError):
            return BatchLost(f"a Ray worker could not run a batch: {error.cause!r}", worker=worker)
        if isinstance(error, errors.OutOfMemoryError):
            return BatchLost("Ray killed it because its node ran out of memory", worker=worker, out_of_memory=True)
        if isinstance(error, errors.RayError) and not isinstance(error, ConnectionError):
            return BatchLost(f"Ray lost a batch. {type(error).__name__}: {error}", worker=worker)
        return _disconnected(error)

    def look(self, all_nodes: list[dict[str, Any]]) -> None:
        """Pass on the reports that have come, and act on nodes that have died.

        The nodes were listed at most a second ago, and dead ones are among them.
        """
        nodes = self._placing.nodes = [node for node in all_nodes if node["Alive"]]
        alive = {node["NodeID"] for node in nodes}
        died = self._alive - alive
        if alive != self._alive:
            self._alive, self._names = alive, {node["NodeID"]: name_of(node) for node in all_nodes}
        flights = list(self._flights.values())
        if flights and time.monotonic() > min(flight.sent_at for flight in flights) + _QUIET_SECONDS:
            require_ray()
            for attempt, label, data in take_reports(self._run):
                if (flight := self._flights.get(attempt)) and label == NODE:
                    flight.node, flight.heard_at = data.decode(), time.monotonic()
                elif flight:
                    flight.heard_at = time.monotonic()  # One in an actor gives no other sign of life.
                    flight.batch.report(data)
        for flight in flights:
            self._look_after(flight, bool(died), all_nodes)
        while self._dead and time.monotonic() > self._dead[0][2] + _SHOW_SECONDS / 2:
            flight, error, _ = self._dead.popleft()
            flight.future.set_exception(
                self._death(flight, f"Ray lost a batch. {type(error).__name__}: {error}", all_nodes)
            )

    def _look_after(self, flight: _RayTask, some_died: bool, all_nodes: list[dict[str, Any]]) -> None:
        """Give up a batch whose node is silent or dead, and send again one that may never begin.

        Ray declares a node dead that is cut off, but goes on waiting for the tasks that it sent there.
        """
        now = time.monotonic()
        if flight.node in self._alive:
            flight.must_show_by = math.inf
        elif some_died:
            flight.must_show_by = min(flight.must_show_by, now + _SHOW_SECONDS)
        if flight.node and now > flight.heard_at + SILENT_SECONDS:
            text = f"its Ray worker on {self._names.get(flight.node)} has been silent for {SILENT_SECONDS:g} s"
            log.warning("%s, so its work moves", text.removeprefix("its "))
            self._placing.note_silence(flight.node)
            if self._actors:
                self._actors.forget(flight.node)
            self._give_up(flight, BatchLost(text, worker=self._names.get(flight.node, ""), blameless=True))
        elif flight.node and now > flight.must_show_by:
            self._give_up(flight, self._death(flight, f"the Ray node {flight.node} died or was cut off", all_nodes))
        elif not flight.node:
            # It may just be queued, so it is sent again without counting as lost.
            can_move = (
                not flight.on_own_cpus and now > flight.sent_at + ANNOUNCE_SECONDS and self._fits_own_cpus(flight)
            )
            is_stuck = now > flight.sent_at + SILENT_SECONDS and self._has_room(flight)
            if can_move or is_stuck or now > flight.must_show_by:
                again = _RayTask(flight.batch, flight.blobs, flight.future, on_own_cpus=flight.on_own_cpus or can_move)
                if self._take(flight, again):
                    self._abandon(flight)
                    self._send(again)

    def _has_room(self, flight: _RayTask) -> bool:
        """Return whether it is the oldest that waits, and this run leaves it CPUs.

        It may then be with a frozen worker.
        """
        flights = list(self._flights.values())
        if flight is not next((other for other in flights if not other.node), None):
            return False
        used = sum(
            other.batch.resources["CPU"]
            for other in flights
            if other.batch.takes_slot and (other.node or other is flight)
        )
        return bool(used <= sum(node["Resources"].get("CPU", 0) for node in self._placing.nodes))

    def _give_up(self, flight: _RayTask, loss: BatchLost) -> None:
        if self._take(flight):
            self._abandon(flight)
            flight.future.set_exception(loss)

    def _death(self, flight: _RayTask, text: str, all_nodes: list[dict[str, Any]]) -> BatchLost:
        node = next((node for node in all_nodes if node["NodeID"] == flight.node), {})
        is_planned = not node.get("Alive") and node.get("DeathReason") in _PLANNED
        text = f"its Ray node was taken away: {node.get('DeathReasonMessage')}" if is_planned else text
        return BatchLost(text, worker=self._names.get(flight.node or "", ""), planned=is_planned)


def _disconnected(error: BaseException) -> Disconnected:
    return Disconnected(f"the connection to Ray failed: {error}")

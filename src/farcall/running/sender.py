"""Turns the planner's assignments into batches, and hands them to the engine."""

import functools
import logging
import math
import sys
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

from ..backends.base import Batch, BatchLost, Disconnected, Worker
from ..planning.lanes import Assignment, Lane
from ..planning.nodes import State, Task
from ..planning.pacing import MOST_BYTES
from ..storage.blobs import NOWHERE, Blob
from ..worker import requests
from ..worker.messages import MAX_PAYLOAD, Order, encode
from .events import log
from .gathering import Gatherer

if TYPE_CHECKING:
    from .driver import Driver

# An engine that cannot list its workers gets this long to start a batch, before it counts as unplaced.
_TIME_TO_START = 3.0
_WORTH_TRACKING = 2e-6
# How far past its intended length a batch may run.
_OVERRUN = 1.5
_INLINE_RESULT = 1 << 20
_PYTHON = sys.version_info[:2]


class Flight:
    """What the client remembers of a batch that is out."""

    def __init__(self, blobs: Sequence[Blob], bytes_sent: int, sent_at: float) -> None:
        # Held so that they are not freed under it.
        self.blobs = blobs
        self.bytes_sent, self.sent_at = bytes_sent, sent_at
        self.printed = 0
        self.failed = self.retried = 0


class Sender:
    def __init__(self, driver: "Driver") -> None:
        self._driver, self._engine, self._dispatcher = driver, driver.engine, driver.dispatcher
        self._bundles: list[Blob] = []
        self._sized: set[Lane] = set()
        # Batches sent although no worker is known to fit, so that the cluster may grow. They can be taken back.
        self._unplaced: dict[int, Assignment] = {}

    def attempt_name(self, attempt: int) -> str:
        return f"{self._driver.run}-{attempt}"

    def fill(self, now: float) -> None:
        """Send batches until every lane's window is full."""
        if self._unplaced:
            self._review_unplaced(now)
        for lane in list(self._dispatcher.lanes.values()):
            if lane not in self._sized:
                self._sized.add(lane)
                lane.slots = self._engine.slots_for(lane.resources)
            while lane.has_work and self._engine.down_since is None and (assignment := self._dispatcher.take(lane)):
                try:
                    self._send(assignment, now)
                except (BatchLost, Disconnected) as error:
                    self._driver.receiver.failed(assignment.attempt, error)

    def set_workers(self, workers: Sequence[Worker]) -> None:
        before, after = {worker.name for worker in self._engine.workers}, {worker.name for worker in workers}
        for name in before - after:
            self._driver.events.emit(logging.INFO, "worker %s left", name)
        for name in after - before:
            self._driver.events.emit(logging.INFO, "worker %s joined", name)
        self._engine.workers = workers
        self._sized.clear()

    def disconnected(self, generation: int, error: Exception) -> None:
        engine = self._engine
        if generation != engine.generation or engine.down_since is not None:
            return
        log.warning("lost %s (%s); reconnecting for up to %g s", engine.name, error, self._driver.reconnect_timeout)
        engine.mark_down(str(error))
        for attempt in list(self._dispatcher.in_flight):
            self._dispatcher.recall(attempt)
        for blob in self._driver.store.all():
            blob.reference = NOWHERE

    def reconnected(self) -> None:
        log.warning("reconnected to %s", self._engine.name)
        self._engine.down_since = None

    def placed(self, assignment: Assignment) -> None:
        """A worker has the batch."""
        self._dispatcher.lane(assignment.policy).answered = True
        if self._unplaced.pop(assignment.attempt, None):
            self._claim(assignment.tasks[: assignment.kept])

    def withdraw(self, assignment: Assignment) -> None:
        self._dispatcher.recall(assignment.attempt)
        self._engine.cancel(self.attempt_name(assignment.attempt))

    def withdraw_stranded(self) -> None:
        """Take back the batches that no worker is known to be able to run."""
        for assignment in list(self._dispatcher.in_flight.values()):
            if not self._dispatcher.lane(assignment.policy).slots or assignment in self._overdue(time.monotonic()):
                self._driver.ledger.not_started(assignment.tasks)
                self.withdraw(assignment)

    def _overdue(self, now: float) -> list[Assignment]:
        return [
            assignment
            for assignment in self._unplaced.values()
            if now > assignment.work.sent_at + _TIME_TO_START or not self._dispatcher.lane(assignment.policy).slots
        ]

    def _review_unplaced(self, now: float) -> None:
        self._unplaced = {key: value for key, value in self._unplaced.items() if key in self._dispatcher.in_flight}
        for assignment in self._overdue(now):
            self._driver.ledger.not_started(assignment.tasks)
            cancelled = any(task.state is State.FAILED for task in assignment.tasks)
            if cancelled or assignment.stage in self._driver.ledger.discarded:
                self.withdraw(assignment)

    def _send(self, assignment: Assignment, now: float) -> None:
        driver, policy = self._driver, assignment.policy
        gatherer = Gatherer(driver.store)
        columns = None
        if stage := assignment.stage:
            calls = [gatherer.call(stage.work.call, {})]
            columns = [(position, column.parts(assignment.runs, gatherer)) for position, column in stage.work.columns]
        else:
            calls = self._calls(assignment, gatherer)
        if not gatherer.complete or not calls or not self._claim(assignment.tasks[: len(calls)]):
            driver.ledger.redo(gatherer)
            self._dispatcher.recall(assignment.attempt, recheck=True)
            return
        if assignment.tasks and len(calls) < assignment.count:
            self._dispatcher.accept(assignment.attempt, 0, len(calls), {}, final=False)
        attempt = self.attempt_name(assignment.attempt)
        bundles = self._all_bundles()
        gatherer.require(bundles)
        names = [bundle.name for bundle in bundles]
        timed = policy.timeout is not None
        # If an untracked batch crashes, its parts run again tracked, and so find the culprit.
        tracked = timed or assignment.losses > 0 or not stage or stage.pace.seconds > _WORTH_TRACKING
        box = _OVERRUN * self._dispatcher.box
        request = encode((attempt, names, box, timed, tracked, _INLINE_RESULT, calls, columns, assignment.kept))
        resources, lane = dict(policy.resources), self._dispatcher.lane(policy)
        unplaced = not lane.slots or not (lane.answered or self._engine.backend.lists_workers)
        order: Order = {
            "attempt": attempt,
            "python": _PYTHON,
            "timeout": policy.timeout,
            "fresh": policy.fresh,
            "threads": max(1, math.floor(resources["CPU"])),
            "announce": unplaced,
            "request": request,
        }
        if len(request) > MAX_PAYLOAD - 1024:
            blob = driver.store.add([request], linger=False)[0]
            gatherer.require([blob])
            order["request"] = blob.name
        blobs = list(gatherer.blobs.values())
        new_bytes = sum([blob.size for blob in blobs if blob.reference is NOWHERE])
        assignment.work = Flight(blobs, len(request) + new_bytes, now)
        if unplaced:
            self._unplaced[assignment.attempt] = assignment
            if not lane.slots:
                driver.ledger.not_started(assignment.tasks)
        references = {blob.name: self._engine.reference(blob) for blob in blobs}
        report = functools.partial(driver.post, driver.receiver.reported, assignment.attempt)
        future = self._engine.backend.submit(Batch(attempt, encode(order), references, resources, report))
        future.add_done_callback(functools.partial(driver.post, driver.receiver.landed, assignment.attempt))

    def _calls(self, assignment: Assignment, gatherer: Gatherer) -> list[requests.Call]:
        """As many of the tasks as their inputs leave room for."""
        calls: list[requests.Call] = []
        earlier: dict[Task, int] = {}
        for task in assignment.tasks:
            if task.state is not State.RUNNING:
                return []
            calls.append(gatherer.call(task.work.call, earlier))
            if task.dependents:
                earlier[task] = len(calls) - 1
            if gatherer.weight > MOST_BYTES:
                break
        return calls

    def _claim(self, tasks: Sequence[Task]) -> bool:
        """Mark the futures as running, unless one is being cancelled."""
        futures = [future for task in tasks if (future := task.work.future)]
        with self._driver.lock:
            cancelled = [future for future in futures if future._cancelling]
            if not cancelled:
                for future in futures:
                    future._sent = True
        for future in cancelled:
            self._driver.ledger.cancel_task(future._need)
        return not cancelled

    def _all_bundles(self) -> list[Blob]:
        for bundle in self._driver.collector.bundles[len(self._bundles) :]:
            self._bundles.append(self._driver.store.add([bundle.data], linger=False)[0])
        return self._bundles

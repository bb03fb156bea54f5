"""This module takes batches from the planner to the engine, and looks after those that wait there."""

import functools

from ..blobs.store import NOWHERE, Blob
from ..errors import BackendError
from ..planning.batches import BatchRecord, BatchState
from ..planning.dispatcher import Dispatcher
from ..planning.windows import Window
from ..protocol.resources import Amounts
from .building import PayloadBuilder
from .cancelling import Canceller
from .engine import Engine
from .fetching import Fetcher
from .handing_over import Handovers

# A batch keeps its place in its window for this long while it is prepared, or waits for a certain worker.
_TIME_TO_PREPARE, _TIME_TO_BE_TAKEN = 0.1, 2.0
_FEWEST_PASSED = 8
# Seconds of waiting work for each slot; and how many batches are then out, for each slot and besides.
_WORTH_GROWING, _GROWTH, _LEAST_QUEUED = 10, 4, 32


class Sender:
    """The sender has each batch built, uploads its blobs, and submits it.

    A batch that needs neither the disk nor an upload is submitted in the turn in which it is formed.
    """

    def __init__(
        self,
        dispatcher: Dispatcher,
        builder: PayloadBuilder,
        canceller: Canceller,
        engine: Engine,
        fetcher: Fetcher,
        handovers: Handovers,
    ) -> None:
        self._dispatcher, self._windows, self._builder = dispatcher, dispatcher.windows, builder
        self._canceller, self._engine, self._fetcher = canceller, engine, fetcher
        self._handovers = handovers

    def fill(self) -> None:
        """Send batches until every window is full."""
        while self._engine.down_since is None and (batch := self._dispatcher.take()):
            self._builder.build(batch, self._built)

    def workers_changed(self) -> None:
        """Tell the planner, and take back the batches that avoid all the workers that are left."""
        dispatcher, health, capacity = self._dispatcher, self._dispatcher.health, self._engine.capacity
        health.listed, health.lists_all = (
            {each.name: each.resources for each in self._engine.workers},
            capacity.is_known,
        )
        health.forget_silent(dispatcher.now)
        self._windows.resize(capacity)
        for batch in dispatcher.out():
            avoid = batch.placement.avoid
            if avoid and capacity.is_known and not batch.report and health.eligible(batch) <= set(avoid):
                self._canceller.withdraw(batch, "it avoids every worker", batch.history)

    def review_waiting(self) -> None:
        """Keep the batches that are slow to start from holding up others, and show a cluster that it should grow."""
        self._canceller.review_unschedulable()
        self._handovers.settle()
        self._let_others_pass()
        if self._engine.down_since is None:
            self._send_smaller_requests()
            if self._engine.backend.grows_by_queue and not self._canceller.cancels_unstarted:
                self._show_backlog()
            if self._engine.backend.spare_batches and not self._canceller.cancels_unstarted:
                self._send_spare_batches()

    def _built(self, name: str, built: tuple[bytes, Blob | None]) -> None:
        """Go on with a batch that has its payload, and a blob with its request if that did not fit."""
        if batch := self._dispatcher.find(name):
            batch.payload, blob = built
            batch.bytes_sent, batch.blobs = len(batch.payload), [*batch.blobs, blob] if blob else batch.blobs
            self._submit(batch)

    def _uploaded(self, name: str, error: BackendError | None) -> None:
        if error:
            self._fetcher.landed(name, error)
        elif batch := self._dispatcher.find(name):
            batch.uploads_left -= 1
            if not batch.uploads_left:
                self._submit(batch)

    def _submit(self, batch: BatchRecord) -> None:
        """Submit the batch, or else begin the uploads after which this is called again."""
        absent, tasks = [blob for blob in batch.blobs if blob.reference is NOWHERE], batch.tasks
        if absent and any(blob.lost for blob in absent):
            self._dispatcher.take_back(batch, "an input was lost")
        elif absent:
            batch.uploads_left = len(absent)
            then = functools.partial(self._uploaded, batch.name)
            batch.bytes_sent += sum([blob.size for blob in absent if self._engine.upload(blob, then)])
        elif tasks and not self._canceller.claim(tasks):
            self._dispatcher.take_back(batch, "a task of it was cancelled")
        else:
            self._dispatcher.move(batch, BatchState.SUBMITTED)
            if batch.placement.is_tentative and not self._windows.lane(batch.options.resources).slots:
                for task in tasks:
                    task.allow_cancelling()
            handover = self._handovers.of(batch) if self._engine.backend.outlives_client else None
            self._engine.submit(batch, handover, self._fetcher.reported, self._fetcher.landed)
            batch.payload, batch.since = b"", self._dispatcher.now

    def _let_others_pass(self) -> None:
        """Free the places of some batches that are slow to prepare, or that wait for a busy worker to avoid another."""
        out, now = self._dispatcher.out(), self._dispatcher.now
        for count, batch in enumerate(batch for batch in out if batch.state is BatchState.PREPARING):
            slots = self._windows.lane(batch.options.resources).slots
            if now > batch.since + _TIME_TO_PREPARE and count < max(_FEWEST_PASSED, 2 * slots):
                self._windows.vacate(batch)
        avoiding = (batch for batch in out if batch.placement.avoid and batch.history.failed_on and not batch.report)
        for count, batch in enumerate(avoiding):
            if now > batch.since + _TIME_TO_BE_TAKEN and count < self._windows.lane(batch.options.resources).slots:
                self._windows.vacate(batch)

    def _send_smaller_requests(self) -> None:
        """Where batches that no worker takes have filled a window, try the smallest request that waits in it."""
        stuck: dict[Window, list[BatchRecord]] = {}
        for batch in self._dispatcher.out():
            if batch.holds_place and self._dispatcher.is_unschedulable(batch):
                stuck.setdefault(self._windows.window_of[batch.options.resources], []).append(batch)
        for window, batches in stuck.items():
            least = min(window.lanes, default=None)
            if least and all(least < batch.options.resources for batch in batches):
                self._send_beyond_window(least, window.busy - len(batches))

    def _send_beyond_window(self, request: Amounts, busy: int, *, is_surplus: bool = False) -> BatchRecord | None:
        """Send and return the next batch of a lane, as if only `busy` were out."""
        if batch := self._windows.take_from(request, busy):
            self._builder.build(self._dispatcher.start(batch, is_surplus=is_surplus), self._built)
        return batch

    def _send_spare_batches(self) -> None:
        """Give the engine long tasks ahead of time, outside their windows. They can still be taken back."""
        for request, lane in self._windows.waiting().items():
            for _ in range(self._handovers.wanted(request, self._engine.backend.spare_batches)):
                if not (lane.has_work and (batch := self._send_beyond_window(request, 0, is_surplus=True))):
                    break
                self._windows.vacate(batch)

    def _show_backlog(self) -> None:
        """Queue enough batches with the engine for its cluster to grow severalfold. They can still be taken back."""
        dispatcher, health = self._dispatcher, self._dispatcher.health
        for batch in filter(dispatcher.is_unschedulable, dispatcher.out()):
            if health.aside and not set(health.to_avoid(batch, dispatcher.now)) <= set(batch.placement.avoid):
                self._canceller.withdraw(batch, "it could go to a worker that is now set aside", batch.history)
        for request, lane in self._windows.waiting().items():
            if lane.demand(request, self._windows.timing).seconds > _WORTH_GROWING * lane.slots:
                for _ in range(_GROWTH * lane.slots + _LEAST_QUEUED - lane.in_window):
                    if not (lane.has_work and self._send_beyond_window(request, 0, is_surplus=True)):
                        break

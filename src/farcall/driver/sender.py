"""Takes the planner's assignments to the engine: gathers, builds, uploads and submits."""

import functools
import itertools
from collections.abc import Sequence

from ..backends.base import Batch
from ..blobs.shelf import Shelf
from ..blobs.store import NOWHERE, Blob, BlobStore
from ..journal.base import Journal
from ..planning.dispatcher import Dispatcher
from ..planning.nodes import State
from ..planning.windows import Window, Windows
from ..protocol.requests import Call
from ..system.threads import Threads
from ..work.flights import Flight
from ..work.nodes import CallWork, StageWork, WorkAssignment
from .building import Contents, encode_order, encode_request, fits_in_order
from .engine import Engine
from .errands import Errand
from .events import BatchBuilt, BatchFailed, BatchReported, Post, Uploaded
from .flights import Flights
from .gathering import Gatherer, Read
from .ledger import Ledger
from .overwritten import OverwrittenFiles
from .packages import Packages
from .residents import HeldResidents
from .steering import MOST_DECLINES, Steering

# A batch keeps its turn for this long while it is built and uploaded. Then others may pass it.
_TIME_TO_PREPARE = 0.1
_FEWEST_PASSED = 8
_TIME_TO_BE_TAKEN = 2.0
_POSTPONEMENT, _TIME_TO_RESTORE = 0.5, 0.1
# Seconds of waiting work for each slot; and how many batches are then out, for each slot and besides.
_WORTH_GROWING, _GROWTH, _LEAST_QUEUED = 10, 4, 32
_SECONDS_BETWEEN_STACKS, _STACKS_PER_SECOND = 2.0, 100


class Sender:
    """A batch that needs neither the disk nor an upload is submitted in the turn in which it is formed."""

    def __init__(
        self,
        run: str,
        dispatcher: Dispatcher[CallWork, StageWork],
        windows: Windows[CallWork, StageWork],
        flights: Flights,
        ledger: Ledger,
        engine: Engine,
        store: BlobStore,
        shelf: Shelf,
        results_stay_remote: bool,
        journal: Journal,
        overwritten: OverwrittenFiles,
        residents: HeldResidents,
        packages: Packages,
        steering: Steering,
        helpers: Threads,
        post: Post,
    ) -> None:
        self._run, self._dispatcher, self._windows, self._flights = run, dispatcher, windows, flights
        self._ledger, self._engine, self._store, self._shelf = ledger, engine, store, shelf
        self._results_stay_remote, self._residents = results_stay_remote, residents
        self._journal, self._overwritten = journal, overwritten
        self._packages, self._steering, self._helpers, self._post = packages, steering, helpers, post
        # The blobs on their way to the engine, each with the batches that wait for it.
        self._uploading: dict[Blob, list[Flight]] = {}

    def fill(self, now: float) -> None:
        """Form batches until every window is full."""
        while self._engine.down_since is None and (assignment := self._dispatcher.take()):
            self._form(assignment, now)

    def let_others_pass(self, now: float) -> None:
        """Keep batches that are slow to prepare, or that no worker takes, from holding up the rest of their window."""
        preparing = [flight for flight in self._flights if not flight.submitted]
        for count, flight in enumerate(preparing):
            lane = self._windows.occupants.get(flight.assignment)
            if lane and now > flight.since + _TIME_TO_PREPARE and count < max(_FEWEST_PASSED, 2 * lane.slots):
                self._windows.vacate(flight.assignment)
        # One that waits for a busy worker, because it must avoid another, would leave that other idle.
        choosy = [flight for flight in self._flights if flight.avoid and flight.assignment.history.troubles]
        for count, flight in enumerate([flight for flight in choosy if not flight.report]):
            lane = self._windows.occupants.get(flight.assignment)
            if lane and now > flight.since + _TIME_TO_BE_TAKEN and count < lane.slots:
                self._windows.vacate(flight.assignment)
        stranded: dict[Window[CallWork, StageWork], list[Flight]] = {}
        for flight in self._flights.stranded(now) if self._engine.down_since is None else ():
            if lane := self._windows.occupants.get(flight.assignment):
                stranded.setdefault(self._windows.window_of[lane], []).append(flight)
        for window, flights in stranded.items():
            least = min(window.lanes, key=lambda lane: lane.resources, default=None)
            if least and all(least.resources < flight.assignment.policy.resources for flight in flights):
                assignment = self._dispatcher.take_beyond_window(least, window.busy - len(flights))
                if assignment:
                    self._form(assignment, now)

    def show_backlog(self, now: float) -> None:
        """Queue enough batches with the engine for its cluster to grow severalfold. They can still be taken back."""
        if not self._engine.backend.grows_by_queue or self._engine.down_since is not None:
            return
        for flight in self._flights.stranded(now) if self._steering.health.aside else ():
            if not {*self._steering.to_avoid(flight.assignment, now)} <= {*flight.avoid}:
                self._flights.withdraw(flight, until=now)
        for lane in [lane for window in self._windows for lane in window.lanes]:
            is_worth_it = lane.backlog(self._windows.timing).seconds > _WORTH_GROWING * lane.slots
            for _ in range(_GROWTH * lane.slots + _LEAST_QUEUED - lane.in_window if is_worth_it else 0):
                if not lane.has_work or not (assignment := self._dispatcher.take_beyond_window(lane, 0)):
                    break
                self._form(assignment, now, is_surplus=True)

    def review_avoided(self, now: float) -> None:
        """After a change of workers, take back the batches that avoid all that are left."""
        for flight in self._flights if self._windows.capacity.is_known else ():
            if flight.avoid and not flight.report and self._steering.eligible(flight.assignment) <= {*flight.avoid}:
                self._flights.withdraw(flight, until=now)

    def built(self, flight: Flight, payload: bytes, blob: Blob | None, now: float) -> None:
        if flight in self._flights:
            flight.payload, flight.bytes_sent = payload, len(payload)
            flight.blobs += [blob] if blob else []
            self._dispatch(flight, now)

    def uploaded(self, news: Uploaded, now: float) -> None:
        if news.generation != self._engine.generation:
            return
        news.blob.reference = news.reference
        for flight in self._uploading.pop(news.blob):
            if news.error:
                self._post(BatchFailed(flight.assignment.attempt, news.error))
                continue
            flight.awaited -= 1
            if not flight.awaited and flight in self._flights:
                self._dispatch(flight, now)

    def forget_uploads(self) -> None:
        self._uploading.clear()

    def _form(self, assignment: WorkAssignment, now: float, *, is_surplus: bool = False) -> None:
        if any(task.state is not State.RUNNING for task in assignment.tasks):
            self._dispatcher.recall(assignment)
            return
        if self._overwritten.are_being_restored(assignment.history.awaited_files):
            self._dispatcher.postpone(assignment, now + _TIME_TO_RESTORE)
            return
        gatherer, columns, stage = Gatherer(self._shelf), [], assignment.stage
        calls: Sequence[Call | Read[Call]]
        if isinstance(errand := assignment.policy.errand, Errand):
            calls, columns, gatherer.reads_disk = [errand.read], list(errand.columns), True
            gatherer.require(errand.blobs)
        elif stage:
            assert stage.work.call
            calls = [gatherer.call(stage.work.call)]
            columns = [(position, gatherer.column(column, assignment.runs)) for position, column in stage.work.columns]
        else:
            calls = gatherer.tasks(assignment.tasks)
            self._dispatcher.keep_only(assignment, len(calls))
        if not gatherer.complete:
            self._ledger.redo(gatherer.gone_tasks, gatherer.gone_rows)
            # Each broken connection loses results, and work that may be the cause must not shed its history so.
            if assignment.cuts and gatherer.can_be_completed:
                self._dispatcher.postpone(assignment, now + _POSTPONEMENT)
            else:
                self._dispatcher.recall(assignment, recheck=True)
            return
        call = (stage or assignment.tasks[0]).work.call
        assert call
        setting, dropped = call.function.setting, self._residents.dropped()
        bundles = [*setting.bundles, *self._packages.copies]
        contents = Contents(setting, bundles, self._results_stay_remote, dropped, calls, columns)
        gatherer.require((*contents.bundles, *setting.blobs))
        lane = self._windows.lane(assignment.policy.resources)
        unplaced = is_surplus or not lane.slots or not (lane.answered or self._windows.capacity.is_known)
        checkpoints = _checkpoints(assignment)
        gatherer.require(checkpoints.values())
        flight = Flight(assignment, f"{self._run}-{assignment.attempt}", list(gatherer.blobs), now, unplaced)
        flight.inputs_at_risk = gatherer.inputs_at_risk if self._results_stay_remote else ()
        flight.avoid, history = self._steering.to_avoid(assignment, now), assignment.history
        flight.doubted = self._steering.health.doubted(assignment)
        if checkpoints:  # A task that can go on makes good use of any time that a worker has left.
            flight.checkpoints = {position: blob.name for position, blob in checkpoints.items()}
        if history.cut_after or not checkpoints:
            longest = max((stage or assignment.tasks[0]).pace.longest, 2 * history.cut_after)
            flight.expected = longest if history.declines < MOST_DECLINES else 0
        if watching := self._journal.watching(stage or assignment.tasks[0]):
            flight.watching = watching if errand else watching._replace(overwritten=self._overwritten.paths())
            flight.watched = max(_SECONDS_BETWEEN_STACKS, lane.slots / _STACKS_PER_SECOND)
        self._flights.add(flight)
        request = None if gatherer.reads_disk else encode_request(flight, contents, self._windows.timing)
        if request and fits_in_order(request):
            self.built(flight, *encode_order(flight, contents.setting, request, self._store), now)
        else:
            self._helpers.run(functools.partial(self._build, flight, contents, request))

    def _build(self, flight: Flight, contents: Contents, request: bytes | None) -> None:
        """In a helper's thread."""
        request = request or encode_request(flight, contents, self._windows.timing)
        self._post(BatchBuilt(flight, *encode_order(flight, contents.setting, request, self._store)))

    def _dispatch(self, flight: Flight, now: float) -> None:
        """Submit the batch, or else begin the uploads after which this is called again."""
        assignment = flight.assignment
        if absent := [blob for blob in flight.blobs if blob.reference is NOWHERE]:
            if any(blob.lost for blob in absent):
                self._flights.withdraw(flight, recheck=True)
            else:
                self._upload(flight, absent)
            return
        tasks = assignment.tasks[: assignment.kept]
        if tasks and not self._ledger.claim(tasks):
            self._flights.withdraw(flight)
            return
        if flight.unplaced and not self._windows.lane(assignment.policy.resources).slots:
            self._ledger.unclaim(tasks)
        payload, flight.payload, flight.submitted, flight.since = flight.payload, b"", True, now
        references = {blob.name: blob.reference for blob in flight.blobs}
        report = functools.partial(_report, self._post, assignment.attempt)
        batch = Batch(flight.name, payload, references, dict(assignment.policy.resources), report)
        batch.avoid, batch.suspects = flight.avoid, flight.doubted
        batch.duration, batch.expected = assignment.policy.duration, flight.expected
        self._engine.submit(assignment.attempt, batch)

    def _upload(self, flight: Flight, blobs: Sequence[Blob]) -> None:
        flight.awaited = len(blobs)
        for blob in blobs:
            if blob not in self._uploading:
                flight.bytes_sent += blob.size
                self._engine.upload(blob)
            self._uploading.setdefault(blob, []).append(flight)


def _checkpoints(assignment: WorkAssignment) -> dict[int, Blob]:
    """By position."""
    if not (stage := assignment.stage):
        tasks = enumerate(assignment.tasks[: assignment.kept])
        return {position: task.work.checkpoints[0] for position, task in tasks if task.work.checkpoints}
    if not (saved := stage.work.checkpoints):
        return {}
    rows = (zip(span.positions, itertools.count(span.start)) for span in assignment.spans(0, assignment.kept))
    return {position: saved[row] for position, row in itertools.chain.from_iterable(rows) if row in saved}


def _report(post: Post, attempt: int, data: bytes) -> None:
    post(BatchReported(attempt, data))

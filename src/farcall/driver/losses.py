"""What does not come back: crashes, time-outs, lost workers and a lost connection."""

import logging
import time

from ..backends.base import BatchLost, Disconnected
from ..blobs.store import NOWHERE, Blob, BlobStore
from ..errors import BackendError, ResourceError, TaskTimeout, WorkerLost
from ..journal.base import Journal
from ..planning.causes import Cause
from ..planning.dispatcher import CRASH, LOSS, MISHAP, TIMEOUT, Dispatcher
from ..protocol.batches import Report
from ..system.event_log import EventLog
from ..work.flights import Flight
from ..work.nodes import CallWork, StageWork, WorkSpan
from .engine import Engine
from .flights import Flights
from .ledger import Ledger
from .sender import Sender

_BLAME = {"crash": CRASH, "timeout": TIMEOUT, "unstarted": MISHAP}
# One child that ends before its first task may have been short of something for a moment.
_MOST_BROKEN_STARTS = 3


class Losses:
    """Has lost work sent again, or given up. It raises `BackendError` if the run cannot go on."""

    def __init__(
        self,
        dispatcher: Dispatcher[CallWork, StageWork],
        flights: Flights,
        ledger: Ledger,
        sender: Sender,
        engine: Engine,
        journal: Journal,
        store: BlobStore,
        events: EventLog,
    ) -> None:
        self._dispatcher, self._flights, self._ledger, self._sender = dispatcher, flights, ledger, sender
        self._engine, self._journal, self._store, self._events = engine, journal, store, events
        # Whether any child has ever answered.
        self.workers_can_run = False
        self._broken_starts = 0

    def batch_failed(self, attempt: int, error: BaseException, now: float) -> None:
        if not (flight := self._flights.get(attempt)):
            return
        if isinstance(error, Disconnected):
            self.disconnected(self._engine.generation, error, now)
            return
        if isinstance(error, ResourceError):
            self._refuse(flight, error)
            return
        if isinstance(error, BackendError) and not isinstance(error, BatchLost):
            raise error
        lost = error if isinstance(error, BatchLost) else BatchLost(repr(error))
        for blob in filter(None, map(self._store.get, lost.missing)):
            self.forget_reference(blob)
        blame = MISHAP if lost.missing or lost.blameless else LOSS
        report = Report(lost.worker or "its worker", time.time())
        self._lose(flight, "lost", blame, None, report, str(error) or repr(error), now)

    def fault(self, flight: Flight, report: Report, now: float) -> None:
        assert report.fault
        kind, row, text = report.fault
        self._broken_starts += kind == "broken"
        if self._broken_starts >= _MOST_BROKEN_STARTS and not self.workers_can_run:
            raise BackendError(f"worker {report.worker} cannot run tasks: {text}")
        if kind == "timeout":
            text = f"it ran longer than its timeout of {flight.assignment.policy.timeout:g} s and was stopped"
        outcome = "lost" if kind == "unstarted" else kind
        self._lose(flight, outcome, _BLAME.get(kind, LOSS), row if row >= 0 else None, report, text, now)

    def disconnected(self, generation: int, error: Exception, now: float) -> None:
        engine = self._engine
        if generation != engine.generation or engine.down_since is not None:
            return
        engine.mark_down(error, now)
        self._sender.forget_uploads()
        for flight in self._flights.stranded(now):
            self._flights.withdraw(flight)
        flights = list(self._flights)
        for flight in flights:
            self._flights.remove(flight)
        if given_up := self._dispatcher.cut_off([flight.assignment for flight in flights], now):
            name, times = flights[0].label(0), flights[0].assignment.cuts
            text = f"the connection to {engine.name} broke each of the {times} times that it was sent: {error}"
            self._events.emit(logging.WARNING, "%s: %s; giving up", name, text)
            report = Report("its worker", time.time())
            self._give_up(flights[0], "lost", report, given_up, Cause(name, WorkerLost(f"{name} was given up: {text}")))
        for blob in self._store.all():
            blob.reference = NOWHERE

    def forget_reference(self, blob: Blob) -> None:
        reference, blob.reference = blob.reference, NOWHERE
        self._engine.release(reference)

    def _refuse(self, flight: Flight, error: ResourceError) -> None:
        self._flights.remove(flight)
        for span in self._dispatcher.give_up(flight.assignment):
            cause = Cause(span.node.work.label(span.start), error)
            self._journal.record_unrun(span, cause)
            self._ledger.fail(span, cause)

    def _lose(
        self, flight: Flight, kind: str, blame: float, culprit: int | None, report: Report, text: str, now: float
    ) -> None:
        assignment, name, worker = flight.assignment, flight.label(culprit), report.worker
        self._flights.remove(flight)
        given_up = self._dispatcher.lose(assignment, now, blame, culprit)
        if culprit is not None:
            self._ledger.unclaim(assignment.tasks[max(culprit + 1, assignment.settled) : assignment.kept])
        outlook = "giving up" if given_up else "it will run again"
        self._events.emit(logging.WARNING, "%s on %s: %s; %s", name, worker, text.partition(". Its last")[0], outlook)
        if not given_up:
            self._journal.record_loss(flight, kind, worker, report.started, None)
        elif kind == "timeout":
            self._give_up(flight, kind, report, given_up, Cause(name, TaskTimeout(f"{name} on {worker}: {text}")))
        else:
            error = WorkerLost(f"{name} was lost {assignment.losses} times, last on {worker}: {text}")
            self._give_up(flight, kind, report, given_up, Cause(name, error))

    def _give_up(self, flight: Flight, kind: str, report: Report, span: WorkSpan, cause: Cause) -> None:
        self._journal.record_loss(flight, kind, report.worker, report.started, (span, cause))
        self._ledger.fail(span, cause)

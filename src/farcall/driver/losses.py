"""What does not come back: crashes, time-outs, lost workers and a lost connection."""

import logging
import math
import re
import time

from ..backends.base import BatchLost, Disconnected
from ..blobs.shelf import Shelf
from ..blobs.store import NOWHERE, Blob, BlobStore
from ..errors import BackendError, JournalError, ResourceError, TaskTimeout, WorkerLost
from ..journal.base import Journal
from ..planning.causes import Cause
from ..planning.dispatcher import CRASH, LOSS, MISHAP, TIMEOUT, Dispatcher
from ..protocol.batches import Fault, Report
from ..protocol.pipes import NEEDS_PRIVILEGES
from ..system.event_log import EventLog
from ..work.flights import Flight
from ..work.nodes import CallWork, StageWork, WorkSpan
from .engine import Engine
from .failed_calls import keep_failed_calls
from .flights import Flights
from .ledger import Ledger
from .memory_kills import MemoryKills
from .overwritten import OverwrittenFiles
from .sender import Sender
from .steering import MOST_DECLINES, Steering

_BLAME = {"crash": CRASH, "timeout": TIMEOUT, "unstarted": MISHAP, "mishap": MISHAP, "frozen": MISHAP}
_RECORDED_AS_THEY_ARE = "crash", "killed", "timeout", "broken"
# Beyond its usual chances, a task may try workers that have never finished anything, up to this many in all.
_MOST_TRIES = 8
_SIGKILL = 9
_MOST_OF_A_LIFE = 0.6
_TOO_LONG = (
    "Give it workers with a longer time limit, and say what it needs with options(duration=...); "
    "or have it call farcall.checkpoint and farcall.restore, so that it can go on from one worker to the next."
)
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
        steering: Steering,
        engine: Engine,
        journal: Journal,
        overwritten: OverwrittenFiles,
        store: BlobStore,
        shelf: Shelf,
        events: EventLog,
    ) -> None:
        self._dispatcher, self._flights, self._ledger, self._sender = dispatcher, flights, ledger, sender
        self._engine, self._journal, self._store, self._events = engine, journal, store, events
        self._steering, self._shelf, self._overwritten = steering, shelf, overwritten
        self._memory = MemoryKills(dispatcher, flights, engine)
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
        if flight.doubted and lost.planned and not (lost.worker or flight.report):  # No other machine came for it.
            self._ledger.unclaim(flight.assignment.tasks)
            self._send_again(flight, now)
            return
        history = flight.assignment.history
        if flight.avoid and lost.blameless and not lost.worker:  # The engine has no other worker.
            flight.assignment.history = history._replace(declines=MOST_DECLINES)
        kind = "memory" if lost.out_of_memory else "moved" if lost.planned else "lost"
        report = flight.report or Report("its worker", time.time())
        ran = report.seconds + now - flight.reported_at if flight.report else 0
        report = report._replace(worker=lost.worker or report.worker, host=lost.worker or report.host, seconds=ran)
        report = report._replace(lifetime=lost.lifetime or report.lifetime)
        is_mishap = kind == "lost" and (lost.missing or lost.blameless)
        text = str(error) or repr(error)
        if kind == "memory" and (larger := self._memory.larger_neighbour(flight, report)) and larger.report:
            self._engine.cancel(larger.name)
            self._lose(
                larger, "memory", None, larger.report, "it was stopped, since it left its neighbours no memory", now
            )
        if kind == "memory" and self._memory.follows_a_larger_one(report, now):
            is_mishap, text = True, "it was killed because a neighbour took the memory"
        self._lose(flight, "mishap" if is_mishap else kind, None, report, text, now)

    def fault(self, flight: Flight, report: Report, now: float) -> None:
        assert report.fault
        fault = report.fault
        kind, row, text, stack = fault.kind, fault.row, fault.text, fault.stack
        if kind == "halted":
            self._halted(flight, row if row >= 0 else None, fault, report, now)
            return
        if kind == "killed" and fault.signal == _SIGKILL and report.peak > self._memory.share(flight, report.host):
            kind, text = "memory", "its process was killed while it held more than its share of memory"
        elif kind == "timeout":
            text += " and was stopped"
        elif fault.stderr:
            text += f". Its last stderr:\n{fault.stderr}"
        text += f"\nIt was here (most recent call last):\n{stack}" if stack else ""
        self._lose(flight, kind, row if row >= 0 else None, report, text, now)

    def declined(self, flight: Flight, report: Report, now: float) -> None:
        assignment, history = flight.assignment, flight.assignment.history
        declined_by, declines = history.declined_by | {report.host}, history.declines + 1
        duration = assignment.policy.duration
        if duration > report.lifetime and declines >= 3 and declined_by >= self._steering.eligible(assignment):
            text = f"duration= asks for {duration:g} s, but workers end after {report.lifetime:g} s. {_TOO_LONG}"
            self._refuse(flight, ResourceError(text))
            return
        assignment.history = history._replace(declined_by=declined_by, declines=declines)
        self._ledger.unclaim(assignment.tasks)
        # At once, it finds the declining slot still taken. A pause gives busy workers time.
        self._send_again(flight, now + min(0.1 * history.declines, 2) * (history.declines % 2))

    def try_elsewhere(self, flight: Flight, now: float) -> bool:
        """For a batch that could not be loaded. No task of it has begun, so that needs no `retries`."""
        assignment = flight.assignment
        tried = assignment.history.troubles
        is_first = len(tried) == 1 and bool(self._steering.eligible(assignment) - tried.keys())
        if assignment.settled or assignment.history.declines >= MOST_DECLINES:
            return False
        if assignment.losses >= _MOST_TRIES or not (is_first or self._steering.may_be_innocent(assignment)):
            return False
        assignment.losses += 1
        self._send_again(flight, now)
        return True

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

    def _halted(self, flight: Flight, culprit: int | None, fault: Fault, report: Report, now: float) -> None:
        """The watcher of its files has stopped a task. That is not to blame, and runs again once it can go on."""
        assert flight.watching
        assignment, name, refusal = flight.assignment, flight.label(culprit), ""
        node, reason, has_consumed = assignment.span_at(culprit or 0).node, fault.reason, fault.has_changed_inputs
        twice = "It has changed one of its inputs by now, so it cannot start again."
        if reason == NEEDS_PRIVILEGES:
            self._journal.stop_tracing(node.work.name)
            self._events.emit(logging.INFO, "%s starts a program that cannot be traced, so it runs again without", name)
            if has_consumed:
                refusal = f"{name} starts a program that cannot be traced. {twice} Set FARCALL_WATCH=python."
        else:
            path = flight.watching.overwritten[reason - 1]
            need = f"{name} needs {path}, which a later task has overwritten."
            if failure := self._overwritten.failures.get(path):
                refusal = f"{need} Its writer ran again: {failure.summary}"
            elif has_consumed:
                refusal = f"{need} {twice} Use `farcall forget` on the stage {self._overwritten.writer_of(path)}."
            else:
                paths = self._overwritten.needed_by(node, path)
                assignment.history = assignment.history._replace(awaited_files=tuple(paths))
                if writer := self._overwritten.restore(paths):
                    text = "%s runs again, because %s needs its file %s, which a later task has overwritten"
                    self._events.emit(logging.WARNING, text, writer, name, path)
        self._flights.remove(flight)
        given_up = self._dispatcher.lose(assignment, now, 1 if refusal else 0, culprit)
        self._ledger.unclaim(assignment.tasks[assignment.settled : assignment.kept])
        if given_up and refusal:
            self._give_up(flight, "lost", report, given_up, Cause(name, JournalError(refusal)))

    def _refuse(self, flight: Flight, error: ResourceError) -> None:
        self._flights.remove(flight)
        for span in self._dispatcher.give_up(flight.assignment):
            cause = Cause(span.node.work.label(span.start), error)
            self._journal.record_unrun(span, cause)
            self._ledger.fail(span, cause)

    def _send_again(self, flight: Flight, when: float) -> None:
        self._flights.remove(flight)
        self._dispatcher.postpone(flight.assignment, when)

    def _lose(self, flight: Flight, kind: str, culprit: int | None, report: Report, text: str, now: float) -> None:
        assignment, name, worker = flight.assignment, flight.label(culprit), report.worker
        assignment.history = assignment.history._replace(
            declined_by=frozenset(), declines=assignment.history.declines * (kind == "mishap")
        )
        if flight.saved:  # It has made progress.
            assignment.blame = assignment.losses = 0
            assignment.history = assignment.history._replace(lifetime=0, cut_after=0)
        blame, advice = _BLAME.get(kind, LOSS), ""
        if kind == "memory":
            blame, text, advice = self._memory.enlarge(flight, culprit, report, text, now)
        elif kind == "moved":
            blame, advice = _after_departure(flight, report)
        elif report.host and kind != "mishap":
            self._steering.health.failed(
                report.host, assignment, text.partition("\n")[0].removesuffix(". Its last stderr:"), now
            )
        spare = kind not in ("memory", "moved", "timeout") and self._steering.may_be_innocent(assignment)
        self._broken_starts += kind == "broken"
        if self._broken_starts >= _MOST_BROKEN_STARTS and kind == "broken" and not (self.workers_can_run or spare):
            raise BackendError(f"worker {worker} cannot run tasks: {text}")
        self._flights.remove(flight)
        given_up = self._dispatcher.lose(
            assignment, now, blame, culprit, spare=spare and assignment.losses < _MOST_TRIES
        )
        if culprit is not None:
            self._ledger.unclaim(assignment.tasks[max(culprit + 1, assignment.settled) : assignment.kept])
        outlook = (
            "giving up" if given_up else "it will go on from its checkpoint" if flight.saved else "it will run again"
        )
        level = logging.INFO if kind == "moved" and flight.saved else logging.WARNING
        self._events.emit(level, "%s on %s: %s; %s", name, worker, re.split(r"\. Its last|\n", text)[0], outlook)
        recorded = kind if kind in _RECORDED_AS_THEY_ARE else "killed" if kind == "memory" else "lost"
        if not given_up:
            self._journal.record_loss(flight, recorded, worker, report.started, None)
            return
        error: Exception = WorkerLost(f"{name} was lost {assignment.losses} times, last on {worker}: {text}{advice}")
        if kind == "timeout":
            error = TaskTimeout(f"{name} on {worker}: {text}")
        self._give_up(flight, recorded, report, given_up, Cause(name, error))

    def _give_up(self, flight: Flight, kind: str, report: Report, span: WorkSpan, cause: Cause) -> None:
        self._journal.record_loss(flight, kind, report.worker, report.started, (span, cause))
        keep_failed_calls(span, self._shelf, self._journal)
        self._ledger.fail(span, cause)


def _after_departure(flight: Flight, report: Report) -> tuple[float, str]:
    """Nobody is to blame, unless it is the second time that all of a worker's life was too short."""
    history, lifetime = flight.assignment.history, report.lifetime
    advice = f". No worker stays long enough for it, so it can never finish. {_TOO_LONG}"
    if flight.saved or not report.seconds:
        return 0, advice
    if lifetime == math.inf:
        return MISHAP, advice
    had_its_chance = report.seconds >= _MOST_OF_A_LIFE * lifetime
    longest = max(history.lifetime, lifetime * had_its_chance)
    flight.assignment.history = history._replace(lifetime=longest, cut_after=max(history.cut_after, report.seconds))
    return 1 if had_its_chance and lifetime <= history.lifetime else MISHAP, advice

"""What comes back from the engine: results and prints. They are accepted once, recorded, and only then shown."""

import functools
import logging
import pickle
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError, Future
from typing import Any

from ..backends.base import BatchLost, Disconnected, Reply
from ..blobs.shelf import Shelf
from ..blobs.store import Blob, BlobStore
from ..display.progress import Progress
from ..display.records import show_records
from ..journal.base import Journal
from ..planning.causes import CauseByRow
from ..planning.dispatcher import Dispatcher
from ..planning.nodes import Task
from ..planning.pacing import Pace
from ..planning.windows import Windows
from ..protocol.batches import Outcome, Report
from ..protocol.cells import Cell
from ..protocol.pipes import LOG
from ..system.event_log import EventLog, log
from ..system.threads import Threads
from ..work.failures import FailurePage, Raised
from ..work.flights import Ending, Flight
from ..work.nodes import CallWork, Node, StageNode, StageWork, WorkAssignment, WorkSpan
from ..work.results import Chunk, Failed, Page
from . import one_value
from .checkpoints import Checkpoints
from .engine import Engine
from .events import BatchFailed, Committed, Post, ResultsBrought
from .failed_calls import keep_failed_calls
from .flights import Flights
from .ledger import Ledger
from .losses import Losses
from .packages import Packages
from .repeated_draws import DrawChecker
from .residents import HeldResidents
from .steering import Steering


class Receiver:
    """`decode` rebuilds a cell. It is kept for the thread that asks for an exception."""

    def __init__(
        self,
        *,
        dispatcher: Dispatcher[CallWork, StageWork],
        windows: Windows[CallWork, StageWork],
        flights: Flights,
        ledger: Ledger,
        losses: Losses,
        steering: Steering,
        checkpoints: Checkpoints,
        engine: Engine,
        journal: Journal,
        store: BlobStore,
        shelf: Shelf,
        decode: Callable[[Cell], Any],
        residents: HeldResidents,
        packages: Packages,
        progress: Progress,
        events: EventLog,
        helpers: Threads,
        post: Post,
    ) -> None:
        self._dispatcher, self._windows, self._flights, self._ledger = dispatcher, windows, flights, ledger
        self._losses, self._engine, self._journal, self._store = losses, engine, journal, store
        self._shelf, self._decode, self._residents, self._progress = shelf, decode, residents, progress
        self._events, self._helpers, self._post = events, helpers, post
        self._steering, self._checkpoints, self._packages = steering, checkpoints, packages
        self._draws = DrawChecker(journal.draws)
        # What the journal has yet to commit, by id.
        self.uncommitted: dict[int, Ending] = {}

    def reported(self, attempt: int, data: bytes, now: float) -> None:
        """News from a batch that still runs."""
        flight, report = self._flights.get(attempt), Report.decode(data)
        if report.saved:
            self._checkpoints.reported(flight, report.saved)
        if flight:
            self._take(flight, report._replace(saved=None), {}, {}, now)

    def landed(self, attempt: int, future: Future[Reply], now: float) -> None:
        try:
            reply = future.result()
        except (Exception, CancelledError) as error:
            self._losses.batch_failed(attempt, error, now)
            return
        # Adopted even if the reply is late or repeated, because dropping them is what frees them.
        blobs = {}
        for name, reference in reply.blobs.items():
            blobs[name] = self._store.adopt(name)
            blobs[name].reference = reference
        if not (flight := self._flights.get(attempt)):
            return
        report = Report.decode(reply.data)
        if blobs or (report.outcome and report.outcome.wanted):
            self._helpers.run(functools.partial(self._bring, attempt, report, blobs))
        else:
            self._take(flight, report, {}, {}, now)

    def brought(self, news: ResultsBrought, now: float) -> None:
        if flight := self._flights.get(news.attempt):
            self._take(flight, news.report, news.blobs, news.checksums, now)

    def committed(self, ending: Ending) -> None:
        del self.uncommitted[id(ending)]
        accepted, outcome, assignment = ending.accepted, ending.outcome, ending.flight.assignment
        if ending.blobs:
            _note_origins(ending)
        succeeded, differing = one_value.compare(ending, self._flights)
        if ending.flight.inputs_at_risk:
            one_value.note_use(ending.flight)
        for span in differing:
            self._ledger.fail(span, one_value.two_values(span), is_final=True)
        if outcome.checksums:
            self._ledger.note_remote_results(span.node for span in succeeded)
        returned = accepted.failed if assignment.policy.return_exceptions else []
        if not assignment.stage and succeeded:  # First, since those that failed may have had their results.
            self._end_tasks(ending, succeeded, failed=False)
        for span in accepted.failed:
            keep_failed_calls(span, self._shelf, self._journal)
        if assignment.stage and (succeeded or returned):
            self._end_rows(ending, assignment.stage, succeeded, returned)
        elif returned:
            self._end_tasks(ending, returned, failed=True)
        if outcome.failed:
            self._end_failures(ending)
        if outcome.final:
            self._windows.vacate(assignment)

    def _bring(self, attempt: int, report: Report, blobs: Mapping[str, Blob]) -> None:
        """In a helper's thread. An exception always comes to the client, and with a journal every result does."""
        if report.outcome and report.outcome.wanted:
            self._packages.copy(report.outcome.wanted)
        if report.saved and not self._checkpoints.bring_last(blobs[report.saved.blob]):
            report = report._replace(saved=None)
        kept: list[Blob] = []
        try:
            for position, names in report.outcome.blobs.items() if report.outcome else ():
                failed = bool(report.outcome and position in report.outcome.failed)
                for blob in map(blobs.__getitem__, names):
                    blob.look_on_disk()
                    if failed or self._journal.keeps_results:
                        self._engine.bring(blob)
                    kept += [] if failed else [blob]
        except (BatchLost, Disconnected) as error:
            self._post(BatchFailed(attempt, error))
        else:
            self._post(ResultsBrought(attempt, report, blobs, self._journal.keep_files(kept)))

    def _take(
        self, flight: Flight, report: Report, blobs: Mapping[str, Blob], checksums: Mapping[str, str | None], now: float
    ) -> None:
        self._steering.heard(report, now)
        if report.fault and report.fault.kind == "declined":
            self._losses.declined(flight, report, now)
            return
        self._flights.placed(flight)
        if not flight.report or report.seconds >= flight.report.seconds:
            flight.report, flight.reported_at = report, now
        if report.output:
            self._show_output(flight, report)
        if report.saved:
            self._checkpoints.arrived(flight, report.saved, blobs[report.saved.blob])
        if report.peak:
            _note_usage(flight.assignment, report)
        if report.outcome:
            self._accept(flight, report, report.outcome, blobs, checksums, now)
        if report.fault:
            self._losses.fault(flight, report, now)

    def _accept(
        self,
        flight: Flight,
        report: Report,
        outcome: Outcome,
        blobs: Mapping[str, Blob],
        checksums: Mapping[str, str | None],
        now: float,
    ) -> None:
        assignment = flight.assignment
        self._losses.workers_can_run = True
        if outcome.ended > assignment.settled:
            self._steering.ended(assignment, report.host, outcome, now)
            if outcome.none_loaded and outcome.final and self._losses.try_elsewhere(flight, now):
                return
        if outcome.draws and not assignment.policy.errand:
            outcome = self._draws.checked(assignment, outcome)
        if outcome.kept < assignment.kept:
            self._ledger.unclaim(assignment.tasks[outcome.kept : assignment.kept])
        accepted = self._dispatcher.accept(assignment, outcome.ended, outcome.kept, outcome.failed, now)
        if outcome.final:
            self._flights.remove(flight)
            self._dispatcher.land(assignment)
        if outcome.ended or not outcome.final:
            _observe(assignment, outcome)
        if outcome.differences:
            self._packages.warn_of(outcome.differences, report.worker)
        if outcome.residents:
            self._residents.note(outcome.residents, self._windows.lane(assignment.policy.resources).slots)
        if outcome.failed:
            flight.failed += sum([span.stop - span.start for span in accepted.failed])
            flight.retried += len(accepted.retried)
        made = {position: [blobs[name] for name in names] for position, names in outcome.blobs.items()} if blobs else {}
        first_id = self._journal.reserve_ids(outcome.ended)
        ending = Ending(flight, accepted, outcome, report.worker, report.started, made, checksums, first_id)
        self.uncommitted[id(ending)] = ending
        if self._journal.keeps_results:
            self._journal.record(ending, functools.partial(self._post, Committed(ending)))
        else:
            self.committed(ending)

    def _end_tasks(self, ending: Ending, spans: Sequence[WorkSpan], *, failed: bool) -> None:
        cells, tasks = pickle.loads(ending.outcome.cells), ending.flight.assignment.tasks
        for at, _, _, _ in spans:
            self._ledger.succeed_task(tasks[at], cells[at], ending.blobs.get(at, ()), failed=failed)

    def _end_rows(
        self, ending: Ending, stage: StageNode, succeeded: Sequence[WorkSpan], returned: Sequence[WorkSpan]
    ) -> None:
        outcome = ending.outcome
        page = Page(self._shelf.keep(outcome.cells, wait=False), outcome.plain, ending.blobs)
        chunk = None
        for position, _, start, stop in sorted([*succeeded, *returned]) if returned else succeeded:
            if not chunk or chunk.shift != position - start:
                chunk = Chunk(page, position - start, ending.first_id + position - start)
            self._ledger.succeed_rows(
                stage, start, stop, chunk, outcome.size / outcome.ended, failed=position in outcome.failed
            )

    def _end_failures(self, ending: Ending) -> None:
        accepted, outcome = ending.accepted, ending.outcome
        blobs = {position: some for position, some in ending.blobs.items() if position in outcome.failed}
        kept = self._shelf.keep(outcome.failures, wait=False)
        page = FailurePage(kept, blobs, ending.worker, self._shelf, self._decode, {})
        if log.isEnabledFor(logging.INFO):
            for label, kind in _kinds(accepted.retried, page):
                self._events.emit(logging.INFO, "%s raised %s on %s; trying again", label, kind, ending.worker)
            for label, kind in _kinds(accepted.failed, page):
                self._events.emit(logging.INFO, "%s failed on %s with %s", label, ending.worker, kind)
        by_shift: dict[int, Failed] = {}
        for position, node, start, stop in () if ending.flight.assignment.policy.return_exceptions else accepted.failed:
            if isinstance(node, Task):
                self._ledger.fail_task(node, Raised(node.work.label(), page, position))
                continue
            if (shift := position - start) not in by_shift:
                by_shift[shift] = Failed(CauseByRow(functools.partial(_raised, node.work.name, page, shift)), own=True)
            self._ledger.fail_rows(node, start, stop, by_shift[shift])

    def _show_output(self, flight: Flight, report: Report) -> None:
        for printed in report.output:
            if printed.number > flight.printed:
                flight.printed, name = printed.number, flight.label(printed.row)
                if printed.stream == LOG:
                    printed = printed._replace(stream="stderr", text=show_records(name, printed.text))
                if printed.text:
                    self._progress.printed(name, printed.stream, printed.text)
                    self._journal.record_output(flight.assignment.span_at(printed.row or 0).node.work, name, printed)


def _kinds(spans: Sequence[WorkSpan], page: FailurePage) -> Iterator[tuple[str, str]]:
    """Each task's label, and the type of its exception."""
    for span in spans:
        for row, position in enumerate(span.positions, span.start):
            yield span.node.work.label(row), page.failure(position).type


def _raised(stage_name: str, page: FailurePage, shift: int, row: int) -> Raised:
    return Raised(f"{stage_name}[{row}]", page, row + shift)


def _note_origins(ending: Ending) -> None:
    for span in (*ending.accepted.succeeded, *ending.accepted.failed):
        for position in ending.blobs.keys() & span.positions:
            for blob in ending.blobs[position]:
                blob.origin = weakref.ref(span.node), span.start + position - span.position


def _note_usage(assignment: WorkAssignment, report: Report) -> None:
    """Short tasks are measured together, and a task that has not ended counts with what it has taken so far."""
    is_alone = assignment.kept - assignment.settled == 1 and not assignment.settled
    for node in [assignment.stage] if assignment.stage else assignment.tasks[assignment.settled : assignment.kept]:
        tally = node.work.tally
        tally.peak_memory = max(tally.peak_memory, report.peak)
        if is_alone and not report.outcome:
            tally.longest = max(tally.longest, report.seconds)


def _observe(assignment: WorkAssignment, outcome: Outcome) -> None:
    """Learn how long the tasks take, and how large their results are."""
    count, durations = outcome.ended, outcome.durations
    size = outcome.size / max(1, count)
    if not outcome.final:
        # A slow task holds the batch up, and those that were handed back may be as slow.
        slow: Sequence[Node] = (
            [assignment.stage] if assignment.stage else assignment.tasks[max(0, outcome.kept - 1) :][:1]
        )
        for node in slow:
            node.pace.observe(outcome.seconds, size)
    elif assignment.stage:
        pace, tally = assignment.stage.pace, assignment.stage.work.tally
        pace.observe(max([outcome.seconds / max(1, count), *durations]), size, max(1, count))
        tally.longest = max(tally.longest, pace.longest)
    elif durations:
        by_pace: dict[Pace, list[float]] = {}
        for task, seconds in zip(assignment.tasks, durations, strict=False):
            by_pace.setdefault(task.pace, []).append(seconds)
            if seconds > task.work.tally.longest:
                task.work.tally.longest = seconds
        for pace, all_seconds in by_pace.items():
            overran = count < assignment.count and pace is assignment.tasks[count - 1].pace
            pace.observe(max(sum(all_seconds) / len(all_seconds), overran * all_seconds[-1]), size, len(all_seconds))

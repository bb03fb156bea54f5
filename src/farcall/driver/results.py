"""This module takes the results in an outcome to their tasks: they are accepted once, recorded, and only then shown."""

import functools
import logging
import pickle
import weakref
from collections.abc import Mapping, Sequence

from ..blobs.store import Blob, BlobStore
from ..journal.base import Journal
from ..planning.batches import Accepted, BatchRecord, BatchState
from ..planning.dispatcher import Dispatcher
from ..planning.pacing import observe_outcome
from ..protocol.batches import Failure, Report
from ..system.event_log import EventLog, log
from ..work.failures import CauseByRow, FailurePage, Raised
from ..work.left_files import note_left
from ..work.nodes import Span, Task
from ..work.results import ResultChunk, ResultPage
from . import one_value
from .completion import Completion
from .errands import keep_failed_calls
from .mailbox import Mailbox
from .repeated_draws import DrawChecker
from .rewritten_modules import without_rewritten_modules
from .supplies import Supplies


class ResultHandling:
    """This handles the tasks that have run to their end, whether they returned or raised.

    With a journal, nobody sees a result before it is committed. So nothing that a script has seen runs again after a
    kill, and no task ever uses a value that the journal might not have.
    """

    def __init__(
        self,
        dispatcher: Dispatcher,
        completion: Completion,
        journal: Journal,
        supplies: Supplies,
        store: BlobStore,
        mailbox: Mailbox,
    ) -> None:
        self._dispatcher, self._completion, self._journal = dispatcher, completion, journal
        self._supplies, self._store, self._mailbox = supplies, store, mailbox
        self._draws, self._events = DrawChecker(journal.draws), EventLog()

    def accept(
        self, batch: BatchRecord, report: Report, blobs: Mapping[str, Blob], checksums: Mapping[str, str | None]
    ) -> None:
        """Take the tasks that a report is the first to show as ended. If it is the last report, close the batch."""
        outcome = report.outcome
        assert outcome
        if outcome.draws and not batch.options.errand:
            outcome = self._draws.checked(batch, outcome)
        if outcome.written_sources:
            outcome = without_rewritten_modules(batch, outcome)
        succeeded, failed, retried = self._dispatcher.accept(batch, outcome)
        observe_outcome(batch, outcome)
        if outcome.left_files:
            for node, start, stop, _ in *succeeded, *failed:
                note_left(node, start, stop, outcome.left_files)
        if outcome.differences or outcome.worker_objects:
            self._supplies.note(outcome, report.worker, self._dispatcher.windows.lane(batch.options.resources).slots)
        if outcome.failed and log.isEnabledFor(logging.INFO):
            self._log_failures(
                retried, "%(task)s raised %(type)s on %(worker)s; trying again", outcome.failures, report.worker
            )
            self._log_failures(failed, "%(task)s failed on %(worker)s with %(type)s", outcome.failures, report.worker)
        made = {position: [blobs[name] for name in names] for position, names in outcome.blobs.items()} if blobs else {}
        first_id = batch.first_id or self._journal.reserve_ids(outcome.ended)
        accepted = Accepted(succeeded, failed, outcome, report.worker, report.started, made, checksums, first_id)
        if self._journal.keeps_results:
            batch.uncommitted.append(accepted)
            self._journal.record(batch, accepted, self._mailbox.poster(self._committed, batch))
        if outcome.final:
            self._dispatcher.close(batch, "it has ended")
        if not self._journal.keeps_results:
            self._show(batch, accepted)

    def _committed(self, batch: BatchRecord) -> None:
        self._show(batch, batch.uncommitted.pop(0))
        if batch.state is BatchState.RECORDING:
            self._dispatcher.close(batch, "it is recorded")

    def _show(self, batch: BatchRecord, accepted: Accepted) -> None:
        outcome, succeeded = accepted.outcome, accepted.succeeded
        for position, blobs in accepted.blobs.items():
            node, row, _, _ = batch.span_at(position)
            for blob in blobs:
                blob.origin = weakref.ref(node), row
        if self._completion.retention.results_stay_remote:
            succeeded = one_value.check(batch, accepted, self._dispatcher, self._completion)
        page = None
        if batch.has_rows and (succeeded or batch.options.return_exceptions):
            cells = self._store.spill.keep(outcome.cells, wait=False)
            page = ResultPage(cells, outcome.plain, accepted.blobs, outcome.ended)
        # These come first, since a task that failed may have had their results as its inputs.
        self._give_values(succeeded, accepted, page, failed=False)
        for span in accepted.failed:
            keep_failed_calls(span, self._journal)
        if batch.options.return_exceptions:
            self._give_values(accepted.failed, accepted, page, failed=True)
        elif accepted.failed:
            self._give_exceptions(accepted)

    def _give_values(self, spans: Sequence[Span], accepted: Accepted, page: ResultPage | None, *, failed: bool) -> None:
        """End rows with their places on a page, or calls of `submit` with their cells."""
        outcome, completion = accepted.outcome, self._completion
        cells = pickle.loads(outcome.cells) if spans and not page else ()
        for span in spans:
            node, start, _, position = span
            if page:
                chunk = ResultChunk(page, position - start, accepted.first_id + position - start)
                completion.succeed_rows(span, chunk, outcome.size / outcome.ended, failed=failed)
            elif isinstance(node, Task):
                completion.succeed_task(node, cells[position], accepted.blobs.get(position, ()), failed=failed)

    def _give_exceptions(self, accepted: Accepted) -> None:
        blobs = {position: some for position, some in accepted.blobs.items() if position in accepted.outcome.failed}
        failures = self._store.spill.keep(accepted.outcome.failures, wait=False)
        page = FailurePage(failures, blobs, accepted.worker, self._store.decode, {})
        # Rows that lie on the page alike share their causes, and so one entry in their stage's maps.
        by_row = functools.cache(lambda name, shift: CauseByRow(functools.partial(_raised, name, page, shift)))
        for span in accepted.failed:
            if isinstance(span.node, Task):
                self._completion.fail(span, Raised(span.node.label(), page, span.position))
            else:
                self._completion.fail(span, by_row(span.node.name, span.position - span.start))

    def _log_failures(self, spans: Sequence[Span], template: str, failures: bytes, worker: str) -> None:
        by_position = pickle.loads(failures)
        for span in spans:
            for row, position in enumerate(span.positions, span.start):
                kind = Failure._make(by_position[position]).type
                self._events.emit(
                    logging.INFO, template, {"task": span.node.label(row), "type": kind, "worker": worker}
                )


def _raised(stage_name: str, page: FailurePage, shift: int, row: int) -> Raised:
    return Raised(f"{stage_name}[{row}]", page, row + shift)

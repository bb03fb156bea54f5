"""This module reads what a worker says of a batch, and passes each part of that to where it belongs."""

import logging
from collections.abc import Mapping

from ..blobs.store import Blob
from ..planning.batches import BatchRecord, BatchState
from ..planning.dispatcher import Dispatcher
from ..planning.pacing import observe_usage
from ..protocol.batches import Outcome, Report
from ..system.event_log import EventLog
from .cancelling import Canceller
from .engine import Engine
from .failure_handling import FailureHandling
from .results import ResultHandling
from .status import Status

_SET_ASIDE = "worker %s is set aside, because tasks fail there that succeed elsewhere: %s. It is tried again later"

# How long a batch waits before its checkpoints are judged again.
_TIME_TO_SETTLE = 0.2


class Receiver:
    """The receiver gets the reports on batches that are out, once their blobs are where they have to be.

    Reports may be repeated or out of order. Output comes first, so that what a task printed shows before its result.
    """

    def __init__(
        self,
        dispatcher: Dispatcher,
        engine: Engine,
        results: ResultHandling,
        failures: FailureHandling,
        canceller: Canceller,
        status: Status,
    ) -> None:
        self._dispatcher, self._health, self._engine, self._results = dispatcher, dispatcher.health, engine, results
        self._failures, self._canceller, self._status, self._events = failures, canceller, status, EventLog()
        self.take_error = failures.batch_failed

    def take(
        self, batch: BatchRecord, report: Report, blobs: Mapping[str, Blob], checksums: Mapping[str, str | None]
    ) -> None:
        now = self._dispatcher.now
        if self._health.heard(report.host, report.machine, now) and self._engine.backend.grows:
            self._engine.poll(at_once=True)
        if report.fault and report.fault.kind == "declined":
            self._failures.declined(batch, report)
            return
        if report.fault and report.fault.kind == "outdated":
            self._dispatcher.take_back(batch, "its checkpoints must be judged again", batch.history, _TIME_TO_SETTLE)
            return
        if (batch.saved or batch.checkpoints) and report.outcome and report.outcome.final:
            self._failures.record_stop(batch)
        if batch.state is not BatchState.RUNNING:
            self._dispatcher.move(batch, BatchState.RUNNING, report.worker)
            self._dispatcher.windows.lane(batch.options.resources).answered = True
            if batch.placement.is_tentative:
                self._canceller.claim(batch.tasks)
        if not batch.report or report.seconds >= batch.report.seconds:
            batch.report, batch.reported_at = report, now
        if self._dispatcher.throttle:
            self._dispatcher.throttle.heard(batch, report, now)
        if report.output:
            self._status.show_output(batch, report.output)
        if report.peak:
            observe_usage(batch, report)
        if report.outcome and not self._goes_elsewhere(batch, report, report.outcome):
            self._results.accept(batch, report, blobs, checksums)
        if report.fault:
            self._failures.fault(batch, report, report.fault)

    def _goes_elsewhere(self, batch: BatchRecord, report: Report, outcome: Outcome) -> bool:
        """Note what an outcome says of its worker. Say whether the batch tries another, as it could not be loaded."""
        self._failures.workers_can_run = True
        if outcome.ended <= batch.ended:
            return False
        for name, text in self._health.ended(report.host, batch, outcome, self._dispatcher.now).items():
            self._events.emit(logging.WARNING, _SET_ASIDE, name, text)
        return outcome.none_loaded and outcome.final and not batch.ended and self._failures.try_elsewhere(batch, report)

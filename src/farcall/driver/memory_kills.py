"""This module works out which batch ran out of memory, and has its tasks ask for more.

An engine that is short of memory may kill the latest batch and not the largest, and it goes on killing until the
culprit's memory is free. So a kill is compared with what the other batches on that worker held.
"""

import math

from ..backends.base import lacking_for
from ..planning.batches import BatchRecord
from ..planning.dispatcher import Dispatcher
from ..planning.losses import Loss, LossKind, larger_request
from ..protocol.batches import Fault, Report
from ..protocol.resources import describe, describe_bytes, meets
from .engine import Engine

_SIGKILL, _SECONDS_TO_FREE = 9, 10


class MemoryKills:
    """This remembers the latest batch that was found to have taken the memory."""

    def __init__(self, dispatcher: Dispatcher, engine: Engine) -> None:
        self._dispatcher, self._engine = dispatcher, engine
        self._culprit, self._found_at = Report("", 0), -math.inf

    def share(self, batch: BatchRecord, host: str) -> float:
        """Return the memory that a batch asked for, or else a slot's part of its worker's."""
        workers = [worker for worker in (*self._engine.workers, *self._engine.departed) if worker.name == host]
        of_a_slot = workers[0].resources.get("memory", 0) / max(1, workers[0].slots) if workers else 0
        return dict(batch.options.resources).get("memory") or of_a_slot or math.inf

    def was_killed_for_memory(self, batch: BatchRecord, report: Report, fault: Fault) -> bool:
        """Say whether a kill was for memory. The kernel does not say so, but it then uses SIGKILL."""
        return fault.signal == _SIGKILL and report.peak > self.share(batch, report.host)

    def larger_neighbour(self, killed: BatchRecord, report: Report) -> BatchRecord | None:
        """Return a batch on the same worker that holds far more than the one that was killed, and than its share."""
        reports = {batch: batch.report for batch in self._dispatcher.out() if batch.report and batch is not killed}
        near = [batch for batch, its in reports.items() if report.host in ("", its.host)]
        largest = max(near, key=lambda batch: reports[batch].peak, default=None)
        is_larger = largest and reports[largest].peak > max(2 * report.peak, self.share(largest, reports[largest].host))
        return largest if is_larger else None

    def follows_a_larger_one(self, report: Report) -> bool:
        is_recent = self._dispatcher.now < self._found_at + _SECONDS_TO_FREE
        return is_recent and report.host in ("", self._culprit.host) and self._culprit.peak > 2 * report.peak

    def enlarge(self, batch: BatchRecord, loss: Loss, report: Report) -> tuple[Loss, str]:
        """Have the task, and the rest of its stage, ask for more. Return the loss as it now stands, and any advice."""
        request, engine, share = batch.options.resources, self._engine, self.share(batch, report.host)
        self._culprit, self._found_at = Report("", 0, host=report.host, peak=report.peak), self._dispatcher.now
        # One that held little was killed for a neighbour, or grew between two measurements.
        is_measured = report.peak and "memory" in dict(request)
        peak = report.peak if is_measured else max(report.peak, share if share < math.inf else 0)
        offers = [each.resources for each in (*engine.workers, *engine.departed) if meets(each.resources, request)]
        larger = larger_request(request, peak, offers, engine.backend.most_memory(dict(request)))
        text = loss.incident.text + (f" (it had reached {describe_bytes(report.peak)})" if report.peak else "")
        if not larger or lacking_for(engine.backend, dict(larger)):
            advice = f". It ran out of memory with {{{describe(request)}}}, and no worker offers more."
            return loss._replace(kind=LossKind.ALL_MEMORY, incident=loss.incident._replace(text=text)), advice
        self._dispatcher.enlarge(batch.span_at(loss.culprit or 0).node.pace, request, larger)
        text += f"; it and its stage now ask for {{{describe(larger)}}}"
        return loss._replace(incident=loss.incident._replace(text=text)), ""

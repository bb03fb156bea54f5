"""This module handles the batches that come back without an outcome.

It turns what the engine or the worker says into a typed `Loss`, asks `planning.losses.decide` what follows, and
has that done. It then tells the log and the journal. It decides no blame itself.
"""

import logging
import time
from collections.abc import Callable

from ..backends.base import BatchLost, Disconnected
from ..blobs.store import Blob
from ..errors import BackendError, JournalError, ResourceError, TaskTimeout, WorkerLost
from ..journal.base import Journal
from ..planning.batches import BatchRecord
from ..planning.dispatcher import Dispatcher
from ..planning.losses import WORKERS_FAULTS, Decision, Incident, Loss, LossKind, decide
from ..protocol.batches import Fault, Report
from ..system.event_log import EventLog
from ..work.failures import Cause
from ..work.nodes import Need, Watch
from .admission import Admission
from .completion import Completion
from .engine import Engine
from .errands import keep_failed_calls
from .gathering import Inputs
from .memory_kills import MemoryKills

# One child that ends before its first task may have been short of something for a moment.
_MOST_BROKEN_STARTS = 3
# What the journal calls the end of a batch. Any other kind is "lost".
_RECORDED_AS = {
    **{kind: kind.value for kind in (LossKind.CRASH, LossKind.KILLED, LossKind.TIMEOUT, LossKind.BROKEN)},
    **dict.fromkeys([LossKind.MEMORY, LossKind.ALL_MEMORY], "killed"),
}
_TOO_LONG = (
    "Give it workers with a longer time limit, and say what it needs with options(duration=...); "
    "or have it call farcall.checkpoint and farcall.restore, so that it can go on from one worker to the next."
)
_CAN_NEVER_FINISH = f". No worker stays long enough for it, so it can never finish. {_TOO_LONG}"


class FailureHandling:
    """This has lost work sent again, or given up. It raises `BackendError` if the run cannot go on."""

    def __init__(
        self,
        dispatcher: Dispatcher,
        admission: Admission,
        completion: Completion,
        engine: Engine,
        journal: Journal,
    ) -> None:
        self._dispatcher, self._admission, self._completion = dispatcher, admission, completion
        self._engine, self._journal = engine, journal
        self.record_stop = journal.record_stop
        self._memory, self._events = MemoryKills(dispatcher, engine), EventLog()
        # Whether any child has ever answered, and how many have ended before their first task.
        self.workers_can_run, self._broken_starts = False, 0

    # What the engine says

    def batch_failed(self, batch: BatchRecord, error: Exception) -> None:
        if isinstance(error, Disconnected):
            self._engine.lose_connection(self._engine.generation, error)
        elif isinstance(error, ResourceError):
            self._refuse(batch, error)
        elif isinstance(error, BackendError) and not isinstance(error, BatchLost):
            raise error
        elif not isinstance(error, BatchLost):
            self._engine_lost(batch, BatchLost(repr(error)))
        elif error.planned and batch.placement.suspects and not (error.worker or batch.report):
            self._dispatcher.take_back(batch, "no other machine came for it", batch.history)
        else:
            self._engine_lost(batch, error)

    def disconnected(self, error: Exception) -> None:
        """Requeue every batch that is out, since the connection has broken."""
        dispatcher = self._dispatcher
        for batch in filter(dispatcher.is_unschedulable, dispatcher.out()):
            dispatcher.take_back(batch, "no worker had it when the connection broke")
        for batch in (out := dispatcher.out()):
            report = Report("its worker", time.time())
            loss = self._loss(batch, LossKind.DISCONNECTED, str(error), report)._replace(batches=len(out))
            decision, name = self._decide(batch, loss), batch.label(0)
            times = decision.history.disconnects
            text = f"the connection to {self._engine.name} broke each of the {times} times that it was sent: {error}"
            if self._follow(batch, loss, decision, report, WorkerLost(f"{name} was given up: {text}")):
                self._events.emit(logging.WARNING, "%s: %s; giving up", name, text)

    def result_lost(
        self, need: Need, blob: Blob, generation: int, error: Exception, then: Callable[[], object]
    ) -> None:
        """Make a result again that could not be fetched. `then` is called when that has ended, well or not."""
        if isinstance(error, Disconnected):
            self._engine.lose_connection(generation, error)
        elif generation == self._engine.generation:
            self._engine.forget(blob)
        self._admission.redo(Inputs(needs=[need]).gone)
        self._dispatcher.graph.add(Watch([need], then))

    def _engine_lost(self, batch: BatchRecord, lost: BatchLost) -> None:
        for blob in filter(None, map(self._engine.store.get, lost.missing)):
            self._engine.forget(blob)
        report = batch.report or Report("its worker", time.time())
        report = report._replace(
            worker=lost.worker or report.worker,
            host=lost.worker or report.host,
            seconds=report.seconds + self._dispatcher.now - batch.reported_at if batch.report else 0,
            lifetime=lost.lifetime or report.lifetime,
        )
        loss = self._loss(batch, _kind_of(lost, batch), str(lost) or repr(lost), report)
        if loss.kind is LossKind.MEMORY and (larger := self._memory.larger_neighbour(batch, report)) and larger.report:
            self._engine.cancel(larger.name, runs_again=True)
            text = "it was stopped, since it left its neighbours no memory"
            self._lose(larger, self._loss(larger, LossKind.MEMORY, text, larger.report), larger.report)
        if loss.kind is LossKind.MEMORY and self._memory.follows_a_larger_one(report):
            loss = self._loss(batch, LossKind.MISHAP, "it was killed because a neighbour took the memory", report)
        self._lose(batch, loss, report)

    # What a worker says

    def fault(self, batch: BatchRecord, report: Report, fault: Fault) -> None:
        kind, text, details = LossKind(fault.kind), fault.text, ""
        if kind is LossKind.HALTED:
            self._halted(batch, report, fault)
            return
        if kind is LossKind.KILLED and self._memory.was_killed_for_memory(batch, report, fault):
            kind, text = LossKind.MEMORY, "its process was killed while it held more than its share of memory"
        elif kind is LossKind.TIMEOUT:
            text += " and was stopped"
        elif fault.stderr:
            details = f". Its last stderr:\n{fault.stderr}"
        if fault.stack:
            details += f"\nIt was here (most recent call last):\n{fault.stack}"
        self._lose(batch, self._loss(batch, kind, text, report), report, details)

    def declined(self, batch: BatchRecord, report: Report) -> None:
        loss = self._loss(batch, LossKind.DECLINED, "", report)
        if (decision := self._decide(batch, loss)).gives_up:
            text = f"duration= asks for {loss.duration:g} s, but workers end after {loss.lifetime:g} s. {_TOO_LONG}"
            self._refuse(batch, ResourceError(text))
        else:
            self._dispatcher.follow(batch, decision, None, loss.kind.value)

    def try_elsewhere(self, batch: BatchRecord, report: Report) -> bool:
        """Say whether a batch that could not be loaded goes to another worker. If not, its failures stand."""
        decision = self._decide(batch, self._loss(batch, LossKind.UNLOADED, "", report))
        if not decision.gives_up:
            self._dispatcher.follow(batch, decision, None, LossKind.UNLOADED.value)
        return not decision.gives_up

    def _halted(self, batch: BatchRecord, report: Report, fault: Fault) -> None:
        """Handle a task that the watcher of its files has stopped. It runs again once it can go on."""
        refusal = self._journal.halted(batch, fault.row if fault.row >= 0 else None, fault)
        loss = self._loss(batch, LossKind.CANNOT_RESTART if refusal else LossKind.HALTED, fault.text, report)
        self._follow(batch, loss, self._decide(batch, loss), report, JournalError(refusal))

    # What follows

    def _loss(self, batch: BatchRecord, kind: LossKind, text: str, report: Report) -> Loss:
        row = report.fault.row if report.fault else -1
        return Loss(
            kind=kind,
            incident=Incident(self._dispatcher.now, batch.name, text),
            worker=report.host,
            seconds=report.seconds,
            lifetime=report.lifetime,
            culprit=row if batch.is_open(row) else None,
            is_alone=batch.count == 1,
            has_checkpoint=bool(batch.saved),
            duration=batch.options.duration,
        )

    def _decide(self, batch: BatchRecord, loss: Loss) -> Decision:
        return decide(batch.history, loss, self._dispatcher.health.prospects(batch))

    def _lose(self, batch: BatchRecord, loss: Loss, report: Report, details: str = "") -> None:
        """Handle a loss that the user should hear of."""
        name, worker, health = batch.label(loss.culprit), report.worker, self._dispatcher.health
        advice = _CAN_NEVER_FINISH if loss.kind is LossKind.MOVED else ""
        if loss.kind is LossKind.MEMORY:
            loss, advice = self._memory.enlarge(batch, loss, report)
        text, line = loss.incident.text + details, loss.incident.text.partition("\n")[0]
        if loss.worker and loss.kind in WORKERS_FAULTS:
            health.failed(loss.worker, batch, loss.incident._replace(text=line))
        decision = self._decide(batch, loss)
        if loss.kind is LossKind.BROKEN:
            self._broken_starts += 1
            has_hope = self.workers_can_run or health.prospects(batch).may_be_innocent(decision.history)
            if self._broken_starts >= _MOST_BROKEN_STARTS and not has_hope:
                raise BackendError(f"worker {worker} cannot run tasks: {text}")
        outlook = "it will go on from its checkpoint" if batch.saved or batch.checkpoints else "it will run again"
        level = logging.INFO if loss.kind is LossKind.MOVED and batch.saved else logging.WARNING
        self._events.emit(level, "%s on %s: %s; %s", name, worker, line, "giving up" if decision.gives_up else outlook)
        error: Exception = WorkerLost(
            f"{name} was lost {decision.history.losses} times, last on {worker}: {text}{advice}"
        )
        if loss.kind is LossKind.TIMEOUT:
            error = TaskTimeout(f"{name} on {worker}: {text}")
        if not self._follow(batch, loss, decision, report, error):
            self._journal.record_loss(batch, _RECORDED_AS.get(loss.kind, "lost"), worker, report.started, None)

    def _follow(self, batch: BatchRecord, loss: Loss, decision: Decision, report: Report, error: Exception) -> bool:
        """Carry out a decision, and say whether a task was given up. That ends with the error."""
        self.record_stop(batch)
        given_up = self._dispatcher.follow(batch, decision, loss.culprit, loss.kind.value)
        for span in given_up:
            cause, recorded = Cause(span.node.label(span.start), error), _RECORDED_AS.get(loss.kind, "lost")
            self._journal.record_loss(batch, recorded, report.worker, report.started, (span, cause))
            keep_failed_calls(span, self._journal)
            self._completion.give_up(span, cause)
        return bool(given_up)

    def _refuse(self, batch: BatchRecord, error: ResourceError) -> None:
        """End the tasks of a batch that no worker can ever run."""
        for span in self._dispatcher.follow(batch, Decision(batch.history, gives_up=True), None, "refused"):
            cause = Cause(span.node.label(span.start), error)
            self._journal.record_unrun(span, cause)
            self._completion.give_up(span, cause)


def _kind_of(lost: BatchLost, batch: BatchRecord) -> LossKind:
    if lost.out_of_memory:
        return LossKind.MEMORY
    if lost.planned:
        return LossKind.MOVED
    if lost.blameless and batch.placement.avoid and not lost.worker:
        return LossKind.NO_OTHER_WORKER
    return LossKind.MISHAP if lost.blameless or lost.missing else LossKind.LOST

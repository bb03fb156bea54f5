"""Begins and ends tasks: tells the graph, the user's futures and arrays, and the tallies."""

import itertools
import weakref
from collections.abc import Iterable, Sequence
from concurrent.futures import CancelledError
from typing import TYPE_CHECKING, Any

from ..planning.intervals import IndexSet
from ..planning.lanes import Span
from ..planning.nodes import Cause, Gate, Rows, Stage, State, Task, Waiter
from ..storage.blobs import Blob
from ..storage.tally import Tally
from ..worker.cells import Cell
from .columns import Piece
from .futures import PACKED, TaskFuture
from .gathering import Gatherer
from .reader import error_of
from .results import Chunk, Failed
from .retention import Retention
from .work import Failure, cancellation, dependency_failed

if TYPE_CHECKING:
    from .driver import Driver


class Ledger:
    def __init__(self, driver: "Driver", *, results_stay_remote: bool) -> None:
        self._driver, self._graph = driver, driver.graph
        self._retention = Retention(results_stay_remote)
        # What has not ended.
        self.tasks: dict[Task, None] = {}
        self.stages: dict[Stage, None] = {}
        # The tallies that are unfinished or have changed since they were last shown.
        self.tallies: dict[Tally, None] = {}
        self._by_name: dict[str, Tally] = {}
        self._ids = itertools.count()
        # Stages of which no further row may start.
        self.discarded: dict[Stage, None] = {}

    def add_task(self, task: Task) -> None:
        work = task.work
        if (tally := self._by_name.get(work.name)) is None:
            tally = self._by_name[work.name] = Tally(next(self._ids), work.name, submitted=True)
        work.tally, work.number = tally, tally.total
        tally.total += 1
        self.tallies[tally] = self.tasks[task] = None
        if task.needs:
            self._depend(tally, task.needs)
        if self._driver.recorder:
            self._driver.recorder.add_task(task)
        self._graph.add(task)

    def add_stage(self, stage: Stage, gates: Sequence[Gate]) -> None:
        tally = stage.work.tally
        tally.id = next(self._ids)
        tally.upstream.update(link.upstream.work.tally.id for link in stage.links)
        if stage.gate:
            self._depend(tally, stage.gate.needs)
        if self._driver.recorder:
            self._driver.recorder.add_stage(stage)
        self._graph.add_stage(stage)
        self.grow_stage(stage, stage.size, (), gates)

    def grow_stage(self, stage: Stage, size: int, pieces: Sequence[Sequence[Piece]], gates: Sequence[Gate]) -> None:
        work = stage.work
        for (_, column), new in zip(work.columns, pieces, strict=False):
            column.extend(new)
        for gate in gates:
            self._depend(work.tally, gate.needs)
        work.tally.total = size
        self.tallies[work.tally] = self.stages[stage] = None
        self._graph.grow(stage, size, gates)
        _weigh(stage)
        self._check_finished(stage)

    def succeed_task(self, task: Task, cell: Cell, blobs: Sequence[Blob]) -> None:
        if task.state is State.FAILED:
            return
        work = task.work
        packed = type(cell) is bytes or type(cell) is tuple
        if packed:
            held = self._driver.shelf.hold(cell)
            with self._driver.lock:
                work.value, work.value_blobs = held, blobs
            for blob in blobs:
                blob.origin = blob.origin or (weakref.ref(task), 0)
        else:
            work.value = cell
        work.gone = False
        self._graph.succeed(task)
        if future := self._end(task):
            work.tally.done += 1
            if blobs and self._retention.results_stay_remote:
                weakref.finalize(future, self._driver.post, self.abandon, weakref.ref(task)).atexit = False
            future.set_result(PACKED if packed else cell)

    def succeed_rows(self, stage: Stage, start: int, stop: int, chunk: Chunk, row_bytes: float) -> None:
        work = stage.work
        if row_bytes > work.heaviest:
            work.heaviest = row_bytes
            for consumer in stage.consumers:
                _weigh(consumer)
        self._graph.succeed_rows(stage, start, stop)
        with work.results.changed:
            work.tally.done += work.results.put(start, stop, chunk)
        self._rows_ended(stage, start, stop)

    def fail(self, span: Span, cause: Cause) -> None:
        if isinstance(span.node, Stage):
            self._graph.fail_rows(span.node, span.start, span.stop, cause)
            self._rows_failed(span.node, span.start, span.stop, Failed(cause, own=True))
        elif span.node.state is not State.FAILED:
            self._graph.fail(span.node, cause)
            self._task_failed(span.node, cause.error.error)

    def not_started(self, tasks: Iterable[Task]) -> None:
        """Tasks that a worker handed back can be cancelled again."""
        for task in tasks:
            if task.work.future and not task.retried:
                task.work.future._sent = False

    def cancel_task(self, task: Task) -> None:
        if task in self.tasks:
            self.fail(Span(0, task, 0, 1), cancellation(task.work.label()))

    def discard(self, stage: Stage) -> None:
        """Cancel the rows that have not started, now and whenever a worker hands some back."""
        stage.work.open = False
        if stage in self.stages:
            self.discarded[stage] = None
        self._check_finished(stage)

    def end_waiting_rows(self, stage: Stage, cause: Cause) -> None:
        for start, stop in [*stage.blocked, *stage.unscreened, *stage.ready]:
            self.fail(Span(0, stage, start, stop), cause)

    def cancel_unstarted(self) -> None:
        for task in [task for task in self.tasks if task.work.future and not task.work.future._sent]:
            self.cancel_task(task)
        for stage in list(self.stages):
            self.end_waiting_rows(stage, cancellation(stage.work.name))

    def absorb(self) -> None:
        """Pass on what the graph worked out."""
        graph = self._graph
        for stage in list(self.discarded) if self.discarded else ():
            self.end_waiting_rows(stage, cancellation(stage.work.name))
        while graph.doomed or graph.resolved:
            doomed, graph.doomed, resolved, graph.resolved = graph.doomed, [], graph.resolved, []
            for stage, start, stop, cause in doomed:
                self._rows_failed(stage, start, stop, Failed(cause, own=False))
                self._record_doom(stage.work.tally, start, stop - start, cause)
            for waiter in resolved:
                if isinstance(waiter, Task):
                    assert waiter.cause
                    self._task_failed(waiter, dependency_failed(waiter.work.label(), waiter.cause))
                    self._record_doom(waiter.work.tally, waiter.work.number, 1, waiter.cause)
                    if self._driver.recorder:
                        self._driver.recorder.record_unrun(waiter)
                else:
                    waiter.work()

    def watch_row(self, future: TaskFuture[Any]) -> None:
        self._graph.add(Waiter([future._need], lambda: self.resolve_row(future)))

    def resolve_row(self, future: TaskFuture[Any]) -> None:
        """Safe from any thread."""
        assert isinstance(future._need, Rows)
        work, row = future._need.stage.work, future._need.indices[0]
        with work.results.changed:
            entry = work.results.failures.at(row)
        if not entry:
            future.set_result(PACKED)
        elif entry[2].own and entry[2].cause.error.is_cancellation:
            future.mark_cancelled()
        else:
            future.set_exception(error_of(work, row, entry[2]))

    def abandon(self, reference: "weakref.ref[Task | Stage]") -> None:
        if node := reference():
            self._retention.abandon(node)

    def forget_rows(self, stage: Stage, start: int, stop: int) -> None:
        """A stream's reader is past these rows."""
        stage.work.results.drop(start, stop)
        for _, column in stage.work.columns:
            column.pieces.remove(start, stop)
        for row in range(start, stop) if stage.row_gates or stage.retried else ():
            stage.retried.pop(row, None)
            if gate := stage.row_gates.pop(row, None):
                self._retention.unpin(gate.needs)

    def redo(self, gatherer: Gatherer) -> None:
        """Run again the tasks whose results were found to be gone."""
        for task in gatherer.gone_tasks:
            if task.state is State.DONE:
                self.tasks[task] = None
                self._retention.pin(task.needs)
                self._graph.add(task)
        for stage, rows in gatherer.gone_rows.items():
            for start, stop in [run for gone in rows for run in stage.done.within(*gone)]:
                if stage not in self.stages:
                    self.stages[stage] = None
                    self._retention.pin(_gate_needs(stage))
                self._graph.recheck_rows(stage, start, stop)

    def end_all(self, error: BaseException | None) -> None:
        """Fail, or with no error cancel, everything. Nothing may be in flight."""
        stop = Cause("the run", Failure.of(error)) if error else None
        for task in list(self.tasks):
            self.fail(Span(0, task, 0, 1), stop or cancellation(task.work.label()))
        for stage in list(self.stages):
            self._driver.dispatcher.withdraw(stage)
            # Not only the waiting rows: the error may have struck between taking some and ending them.
            left = IndexSet(0, stage.size)
            for run in (*stage.done, *stage.failed):
                left.remove(*run)
            for run in left:
                self.fail(Span(0, stage, *run), stop or cancellation(stage.work.name))

    def _depend(self, tally: Tally, needs: Sequence[Task | Rows]) -> None:
        self._retention.pin(needs)
        for need in needs:
            tally.upstream.add((need if isinstance(need, Task) else need.stage).work.tally.id)

    def _end(self, task: Task) -> TaskFuture[Any] | None:
        """The task's future, if it is still to be completed."""
        work = task.work
        del self.tasks[task]
        self._retention.task_ended(task)
        future: TaskFuture[Any] | None = work.future
        work.future = None
        if future and not future._sent:
            with self._driver.lock:
                future._sent = not future._cancelling
            if not future._sent:
                work.tally.cancelled += 1
                return None
        return future

    def _task_failed(self, task: Task, error: BaseException) -> None:
        if future := self._end(task):
            assert task.cause
            if isinstance(error, CancelledError) and task.cause.error.is_cancellation:
                task.work.tally.cancelled += 1
                future._cancelling = True
                future.mark_cancelled()
            else:
                task.work.tally.failed += 1
                future.set_exception(error)

    def _rows_failed(self, stage: Stage, start: int, stop: int, failed: Failed) -> None:
        work = stage.work
        with work.results.changed:
            count = work.results.put(start, stop, failed)
            if failed.own and failed.cause.error.is_cancellation:
                work.tally.cancelled += count
            else:
                work.tally.failed += count
        self._rows_ended(stage, start, stop)

    def _rows_ended(self, stage: Stage, start: int, stop: int) -> None:
        self._retention.rows_ended(stage, start, stop)
        self._check_finished(stage)

    def _check_finished(self, stage: Stage) -> None:
        if stage.finished and stage in self.stages and not stage.work.open:
            del self.stages[stage]
            self.discarded.pop(stage, None)
            self._retention.stage_ended(stage, _gate_needs(stage))

    def _record_doom(self, tally: Tally, start: int, count: int, cause: Cause) -> None:
        if self._driver.recorder:
            self._driver.recorder.record_doom(tally, start, count, cause)


def _gate_needs(stage: Stage) -> list[Task | Rows]:
    return [need for gate in (stage.gate, *stage.row_gates.values()) if gate for need in gate.needs]


def _weigh(stage: Stage) -> None:
    stage.weight = sum(column.weight() for _, column in stage.work.columns)

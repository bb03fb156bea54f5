"""Begins and ends tasks: tells the graph, the user's futures and arrays, the tallies and the journal."""

import functools
import itertools
import pickle
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any

from ..blobs.shelf import Shelf
from ..blobs.store import Blob
from ..journal.base import Journal, Reuse, ReusedTask
from ..planning.assignments import Span
from ..planning.causes import Cause, Causes
from ..planning.intervals import IndexSet, Run
from ..planning.nodes import Link, Stage, State, Task, Watch
from ..protocol.batches import encode
from ..protocol.cells import Cell
from ..work.failures import Cancellation, Unbuilt, dependency_failed
from ..work.futures import PACKED, mark_cancelled
from ..work.nodes import CallNode, Column, DataColumn, Need, Node, Piece, StageNode, Work, WorkGate, WorkGraph, WorkSpan
from ..work.results import Chunk, Failed, Page
from ..work.tally import Tally
from .events import Abandoned, Post
from .retention import Retention, gate_needs


class Ledger:
    """Every task ends here, once. `lock` is the one under which futures are cancelled."""

    def __init__(
        self, graph: WorkGraph, retention: Retention, journal: Journal, shelf: Shelf, lock: threading.Lock, post: Post
    ) -> None:
        self._graph, self._retention, self._journal = graph, retention, journal
        self._shelf, self._lock, self._post = shelf, lock, post
        # What has not ended.
        self.tasks: dict[CallNode, None] = {}
        self.stages: dict[StageNode, None] = {}
        # Among those: the stages that may still grow, and those of which no further row may start.
        self.open_stages: dict[StageNode, None] = {}
        self.discarded: dict[StageNode, None] = {}
        # The tallies that are unfinished or have changed since they were last shown.
        self.tallies: dict[Tally, None] = {}
        self._by_name: dict[str, Tally] = {}
        self._ids = itertools.count()

    def add_task(self, task: CallNode) -> None:
        work = task.work
        if (tally := self._by_name.get(work.name)) is None:
            tally = self._by_name[work.name] = Tally(next(self._ids), work.name, submitted=True)
            tally.resources, tally.duration = task.policy.resources, task.policy.duration
        work.tally, work.serial = tally, tally.total
        tally.total += 1
        self.tallies[tally] = self.tasks[task] = None
        if task.needs:
            self._depend(tally, task.needs)
        self._journal.add_task(task)
        self._graph.add(task)

    def add_errand(self, task: CallNode) -> None:
        """Begin a task that neither the display nor the journal hears of."""
        self.tasks[task] = None
        self._retention.pin(task.needs)
        self._graph.add(task)

    def add_stage(self, stage: StageNode, gates: Sequence[WorkGate]) -> None:
        tally = stage.work.tally
        tally.id, tally.resources, tally.duration = next(self._ids), stage.policy.resources, stage.policy.duration
        tally.upstream.update(link.upstream.work.tally.id for link in stage.links)
        if stage.gate:
            self._depend(tally, stage.gate.needs)
        if stage.work.open:
            self.open_stages[stage] = None
        self._journal.add_stage(stage)
        self._graph.add_stage(stage)
        self.grow_stage(stage, stage.size, (), gates)

    def grow_stage(
        self, stage: StageNode, size: int, pieces: Sequence[Sequence[Piece]], gates: Sequence[WorkGate]
    ) -> None:
        work = stage.work
        for (_, column), new in zip(work.columns, pieces, strict=False):
            assert isinstance(column, DataColumn)
            column.extend(new)
        for gate in gates:
            self._depend(work.tally, gate.needs)
        work.tally.total = size
        self.tallies[work.tally] = self.stages[stage] = None
        self._graph.grow(stage, size, gates)
        _weigh(stage)
        self._check_finished(stage)

    def claim(self, tasks: Sequence[CallNode]) -> bool:
        """Mark the tasks as sent, so that they can no longer be cancelled; unless one already is."""
        with self._lock:
            unwanted = [task for task in tasks if task.work.cancelling or task.state is not State.RUNNING]
            if not unwanted:
                for task in tasks:
                    task.work.sent = True
        for task in unwanted:
            if task.work.cancelling:
                self.cancel_task(task)
        return not unwanted

    def unclaim(self, tasks: Iterable[CallNode]) -> None:
        """Tasks that no worker has started can be cancelled again."""
        for task in tasks:
            if task.work.future and not task.retried:
                task.work.sent = False

    def succeed_task(self, task: CallNode, cell: Cell, blobs: Sequence[Blob], *, failed: bool = False) -> None:
        """If it `failed`, its value is its exception."""
        if task.state is State.FAILED or task.state is State.DONE:
            return
        work = task.work
        packed = type(cell) is bytes or type(cell) is tuple
        if packed:
            held = self._shelf.hold(cell, wait=False)
            with self._lock:
                work.value, work.value_blobs = held, blobs
        else:
            work.value = cell
        work.freed = False
        self._graph.succeed(task)
        if future := self._end(task):
            work.tally.done += not failed
            work.tally.failed += failed
            if work.call:
                weakref.finalize(future, self._post, Abandoned(weakref.ref(task))).atexit = False
            future.set_result(PACKED if packed else cell)

    def succeed_rows(
        self, stage: StageNode, start: int, stop: int, chunk: Chunk, row_bytes: float, *, failed: bool = False
    ) -> None:
        work = stage.work
        if row_bytes > work.heaviest:
            work.heaviest = row_bytes
            for consumer in stage.consumers:
                _weigh(consumer)
        self._graph.succeed_rows(stage, start, stop)
        with work.results.changed:  # So that no reader gets ahead of the tally.
            count = work.results.put(start, stop, chunk)
            if failed:
                work.results.returned_exceptions.add(start, stop)
                work.tally.failed += count
            else:
                work.tally.done += count
        self._rows_ended(stage, start, stop)

    def reuse(self, found: Iterable[Reuse]) -> None:
        for reuse in found:
            if isinstance(reuse, ReusedTask):
                self.succeed_task(reuse.task, reuse.cell, reuse.blobs)
            else:
                self.succeed_rows(reuse.stage, reuse.start, reuse.stop, reuse.chunk, reuse.row_bytes)

    def note_remote_results(self, nodes: Iterable[Node]) -> None:
        for node in dict.fromkeys(nodes):
            self._retention.note_remote_results(node)

    def fail(self, span: WorkSpan, cause: Cause, *, is_final: bool = False) -> None:
        """Unless it `is_final`, the error may become the value."""
        if span.node.policy.return_exceptions and not is_final:
            self._return_error(span, lambda _: cause.error)
        elif isinstance(span.node, Stage):
            self.fail_rows(span.node, span.start, span.stop, Failed(cause, own=True))
        else:
            self.fail_task(span.node, cause)

    def fail_task(self, task: CallNode, cause: Cause) -> None:
        if task.state is not State.FAILED:
            self._graph.fail(task, cause)
            self._task_failed(task, cause, own=True)

    def fail_rows(self, stage: StageNode, start: int, stop: int, failed: Failed) -> None:
        self._graph.fail_rows(stage, start, stop, failed.causes)
        self._rows_failed(stage, start, stop, failed)

    def cancel_task(self, task: CallNode) -> None:
        if task in self.tasks:
            self.fail_task(task, Cancellation(task.work.label()))

    def cancel_waiting_rows(self, stage: StageNode, among: Iterable[Run] | None = None) -> None:
        waiting = stage.blocked, stage.unscreened, stage.ready
        if runs := [run for part in among or [(0, stage.size)] for rows in waiting for run in rows.within(*part)]:
            failed = Failed(Cancellation(stage.work.name), own=True)
            for start, stop in runs:
                self.fail_rows(stage, start, stop, failed)

    def cancel_unstarted(self) -> None:
        for task in [task for task in self.tasks if task.work.future and not task.work.sent]:
            self.cancel_task(task)
        for stage in list(self.stages):
            self.cancel_waiting_rows(stage)

    def discard(self, stage: StageNode) -> None:
        """Cancel the rows that have not started, now and whenever a worker hands some back."""
        stage.work.open = False
        self.open_stages.pop(stage, None)
        if stage in self.stages:
            self.discarded[stage] = None
        self._check_finished(stage)

    def absorb(self) -> None:
        """Pass on what the graph worked out."""
        graph = self._graph
        for stage in list(self.discarded) if self.discarded else ():
            self.cancel_waiting_rows(stage)
        while graph.excused:
            node, start, stop, causes = graph.excused.pop()
            self._journal.record_unrun(span := Span(0, node, start, stop), causes)
            self._return_error(span, functools.partial(_dependency_failed, node.work, causes))
        while graph.doomed or graph.resolved:
            doomed, graph.doomed, resolved, graph.resolved = graph.doomed, [], graph.resolved, []
            for stage, start, stop, causes in doomed:
                self._rows_failed(stage, start, stop, Failed(causes, own=False))
                self._journal.record_unrun(Span(0, stage, start, stop), causes)
            for waiter in resolved:
                if isinstance(waiter, Watch):
                    waiter.then()
                elif isinstance(waiter, Task) and waiter.cause:
                    self._task_failed(waiter, waiter.cause, own=False)
                    self._journal.record_unrun(Span(0, waiter, 0, 1), waiter.cause)

    def forget_rows(self, stage: StageNode, start: int, stop: int) -> None:
        """A stream's reader is past these rows."""
        stage.work.results.drop(start, stop)
        for _, column in stage.work.columns:
            assert isinstance(column, DataColumn)
            column.pieces.remove(start, stop)
        for row in range(start, stop) if stage.row_gates or stage.retried else ():
            stage.retried.pop(row, None)
            if gate := stage.row_gates.pop(row, None):
                self._retention.unpin(gate.needs)

    def redo(self, tasks: Iterable[CallNode], rows: Mapping[StageNode, IndexSet]) -> None:
        """Run again those whose results were found to be gone."""
        for task in tasks:
            if task.state is State.DONE:
                self.tasks[task], task.is_redone = None, True
                self._retention.pin(task.needs)
                self._graph.add(task)
        for stage, gone in rows.items():
            for start, stop in [run for part in gone for run in stage.done.within(*part)]:
                if stage not in self.stages:
                    self.stages[stage] = None
                    self._retention.pin(gate_needs(stage))
                self._graph.recheck_rows(stage, start, stop)

    def end_all(self, error: BaseException | None) -> None:
        """Fail, or with no error cancel, everything. Nothing may be in flight."""
        stop = Cause("the run", error) if error else None
        for task in list(self.tasks):
            self.fail_task(task, stop or Cancellation(task.work.label()))
        for stage in list(self.stages):
            # Not only the waiting rows: the error may have struck between taking some and ending them.
            left = IndexSet(0, stage.size)
            for run in (*stage.done, *stage.failed):
                left.remove(*run)
            for run in left:
                self.fail(Span(0, stage, *run), stop or Cancellation(stage.work.name), is_final=True)

    def _return_error(self, span: WorkSpan, error_at: Callable[[int], BaseException]) -> None:
        """It gets ids that no record has, so that a later run does not reuse what was made from it."""
        _, node, start, stop = span
        first_id = self._journal.reserve_ids(stop - start)
        cells = [pickle.dumps(error_at(row)) for row in range(start, stop)]
        if isinstance(node, Task):
            node.work.result_id = first_id
            self.succeed_task(node, cells[0], (), failed=True)
        else:
            page = Page(self._shelf.keep(encode(cells), wait=False), False, {})
            self.succeed_rows(node, start, stop, Chunk(page, -start, first_id - start), len(cells[0]), failed=True)

    def _depend(self, tally: Tally, needs: Sequence[Need]) -> None:
        self._retention.pin(needs)
        tally.upstream.update([need.work.tally.id for need in needs])

    def _end(self, task: CallNode) -> Future[Any] | None:
        """The task's future, if it is still to be completed."""
        work = task.work
        del self.tasks[task]
        if work.checkpoints:
            work.checkpoints = None
        self._retention.task_ended(task)
        future, work.future = work.future, None
        if future and not work.sent:
            with self._lock:
                work.sent = not work.cancelling
            if not work.sent:
                work.tally.cancelled += 1
                return None
        return future

    def _task_failed(self, task: CallNode, cause: Cause, *, own: bool) -> None:
        work = task.work
        if not (future := self._end(task)):
            return
        if own and cause.is_cancellation:
            work.tally.cancelled += 1
            work.cancelling = True
            mark_cancelled(future)
        else:
            work.tally.failed += 1
            future.set_exception(Unbuilt(work.label(), cause, own))

    def _rows_failed(self, stage: StageNode, start: int, stop: int, failed: Failed) -> None:
        work = stage.work
        with work.results.changed:
            count = work.results.put(start, stop, failed)
            if failed.own and isinstance(failed.causes, Cancellation):
                work.tally.cancelled += count
            else:
                work.tally.failed += count
        self._rows_ended(stage, start, stop)

    def _rows_ended(self, stage: StageNode, start: int, stop: int) -> None:
        if saved := stage.work.checkpoints:
            for row in [row for row in saved if start <= row < stop]:
                del saved[row]
        self._retention.rows_ended(stage, start, stop)
        self._check_finished(stage)

    def _check_finished(self, stage: StageNode) -> None:
        if stage.finished and stage in self.stages and not stage.work.open:
            del self.stages[stage]
            self.discarded.pop(stage, None)
            self._retention.stage_ended(stage)


def _dependency_failed(work: Work, causes: Causes, row: int) -> BaseException:
    return dependency_failed(work.label(row), causes.at(row))


def _weigh(stage: StageNode) -> None:
    stage.weight = sum(_bytes_per_row(column) for _, column in stage.work.columns)


def _bytes_per_row(column: Column) -> float:
    if not isinstance(column, Link):
        return column.heaviest if isinstance(column, DataColumn) else 0
    rows = 1.0
    if column.stop is not None and column.size:
        low, high = column.hull(0, column.size)
        sliding = column.step == 1 and column.start.direction in (0, 1)
        rows = max(1, (high - low) / column.size if sliding else (column.stop - column.start).bounds(0, column.size)[1])
    return rows * max(4.0, column.upstream.work.heaviest)

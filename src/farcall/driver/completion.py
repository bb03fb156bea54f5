"""This module ends tasks. It tells the graph, the user's futures and arrays, and the tallies."""

import functools
import pickle
import weakref
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from typing import Any

from ..blobs.spill import SpillStore
from ..blobs.store import Blob
from ..journal.base import Journal, Reuse, ReusedTasks
from ..planning.graph import Graph, error_is_value
from ..protocol.cells import Cell
from ..system.futures import PACKED, mark_cancelled
from ..work.failures import Cancellation, Cause, Causes, Unbuilt, error_of
from ..work.nodes import DONE, FAILED, Node, Span, Stage, Task
from ..work.results import ErrorCells, Failed, ResultChunk, ResultPage
from ..work.tally import Tally
from .mailbox import Mailbox
from .retention import Retention

# About what a pickled error of farcall's takes.
_ERROR_BYTES = 300


class Completion:
    """Every task ends here. Its user sees one end, even if its result is later lost and it runs again."""

    def __init__(
        self, graph: Graph, retention: Retention, journal: Journal, spill: SpillStore, mailbox: Mailbox
    ) -> None:
        self._graph, self.retention, self._journal, self._spill, self._mailbox = (
            graph,
            retention,
            journal,
            spill,
            mailbox,
        )
        # The nodes that have not ended, and among them the stages that may still grow.
        self.unfinished: dict[Node, None] = {}
        self.open_stages: dict[Stage, None] = {}
        # The tallies that are unfinished, or have changed since they were last shown.
        self.tallies: dict[Tally, None] = {}

    def succeed_task(self, task: Task, cell: Cell, blobs: Sequence[Blob], *, failed: bool = False) -> None:
        """Give a task its value. If it `failed`, that is its exception."""
        if task.state is DONE or task.state is FAILED:
            return
        if is_packed := type(cell) is bytes or type(cell) is tuple:
            kept = self._spill.keep_cell(cell, wait=False)
            with self._mailbox.lock:  # So that a reader gets a value together with its blobs.
                task.value, task.value_blobs, task.freed = kept, blobs, False
        else:
            task.value, task.freed = cell, False
        self._graph.succeed(task)
        if future := self._end_task(task):
            if failed:
                task.tally.failed += 1
            else:
                task.tally.done += 1
            if task.call:
                weakref.finalize(future, self._mailbox.poster(self.retention.abandon), weakref.ref(task)).atexit = False
            future.set_result(PACKED if is_packed else cell)

    def succeed_rows(self, span: Span, chunk: ResultChunk, row_bytes: float, *, failed: bool = False) -> None:
        """Give rows their values. If they `failed`, those are their exceptions."""
        stage, start, stop, _ = span
        assert isinstance(stage, Stage)
        if row_bytes > stage.heaviest:
            stage.heaviest = row_bytes
            for consumer in stage.consumers:
                consumer.weigh()
        self._graph.succeed_rows(stage, start, stop)
        with stage.results.changed:  # So that no reader gets ahead of the tally.
            count = stage.results.put(start, stop, chunk)
            if failed:
                stage.results.returned_exceptions.add(start, stop)
                stage.tally.failed += count
            else:
                stage.tally.done += count
        self._end_rows(stage, start, stop)

    def reuse(self, found: Iterable[Reuse]) -> None:
        """End tasks with the results that the journal has for them."""
        for reuse in found:
            if isinstance(reuse, ReusedTasks):
                for task, cell, blobs in zip(reuse.tasks, reuse.cells, reuse.blobs, strict=True):
                    self.succeed_task(task, cell, blobs)
            else:
                self.succeed_rows(Span(reuse.stage, reuse.start, reuse.stop), reuse.chunk, reuse.row_bytes)

    def fail(self, span: Span, causes: Causes) -> None:
        """Fail tasks for causes of their own."""
        if not isinstance(span.node, Task) or not span.node.finished:
            self._graph.fail(span, causes)
            self._show_failure(span, Failed(causes, own=True))

    def give_up(self, span: Span, cause: Cause) -> None:
        """End tasks with an error of farcall's. With `return_exceptions`, that becomes their value."""
        if error_is_value(span.node, cause):
            self._return_error(span, Failed(cause, own=True))
        else:
            self.fail(span, cause)

    def absorb(self) -> None:
        """Pass on what the graph has worked out. Watches come last, so that all that they waited for has ended."""
        graph = self._graph
        while graph.upstream_failed or graph.watches:
            not_run, graph.upstream_failed, watches, graph.watches = graph.upstream_failed, [], graph.watches, []
            for span, causes in not_run:
                self._journal.record_unrun(span, causes)
                end = self._return_error if error_is_value(span.node, causes) else self._show_failure
                end(span, Failed(causes, own=False))
            for watch in watches:
                watch.then()

    def check_finished(self, stage: Stage) -> None:
        if stage.finished and stage in self.unfinished and not stage.open:
            del self.unfinished[stage]
            self.retention.stage_ended(stage)

    def end_all(self, cause_of: Callable[[Node], Cause]) -> None:
        """Fail everything that has not ended. No batch may be out."""
        self.absorb()
        for node in list(self.unfinished):
            # Not only the rows that wait: the error may have struck between taking some and ending them.
            for start, stop in node.rows_left():
                self.fail(Span(node, start, stop), cause_of(node))
        while self._graph.busy:
            self._graph.settle()
            self._graph.ready_tasks, self._graph.ready_stages, self._graph.to_look_up = [], {}, {}
            self.absorb()

    def _return_error(self, span: Span, failed: Failed) -> None:
        """Make errors the tasks' values. No record has their ids, so a later run reuses nothing that used them."""
        node, first_id = span.node, self._journal.reserve_ids(span.stop - span.start)
        if isinstance(node, Task):
            node.result_id, error = first_id, error_of(node.label(), failed.causes.at(0), failed.own, chained=False)
            self.succeed_task(node, pickle.dumps(error), (), failed=True)
        else:
            page = ResultPage(ErrorCells(functools.partial(_error_at, node.name, failed)), plain=False, blobs={})
            self.succeed_rows(span, ResultChunk(page, 0, first_id - span.start), _ERROR_BYTES, failed=True)

    def _show_failure(self, span: Span, failed: Failed) -> None:
        node, tally = span.node, span.node.tally
        is_cancelled = failed.own and isinstance(failed.causes, Cancellation)
        if isinstance(node, Stage):
            with node.results.changed:
                count = node.results.put(span.start, span.stop, failed)
                tally.cancelled += count if is_cancelled else 0
                tally.failed += 0 if is_cancelled else count
            self._end_rows(node, span.start, span.stop)
        elif isinstance(node, Task) and (future := self._end_task(node)):
            if is_cancelled:
                tally.cancelled += 1
                node.cancelling = True
                mark_cancelled(future)
            else:
                tally.failed += 1
                future.set_exception(Unbuilt(node.label(), failed.causes.at(0), failed.own))

    def _end_task(self, task: Task) -> Future[Any] | None:
        """Return the task's future, unless that has ended before, or its user has just cancelled it."""
        del self.unfinished[task]
        self.retention.task_ended(task)
        future, task.future = task.future, None
        if future and not task.sent:
            with self._mailbox.lock:
                task.sent = not task.cancelling
            if not task.sent:
                task.tally.cancelled += 1
                return None
        return future

    def _end_rows(self, stage: Stage, start: int, stop: int) -> None:
        self.retention.rows_ended(stage, start, stop)
        self.check_finished(stage)


def _error_at(name: str, failed: Failed, row: int) -> BaseException:
    return error_of(f"{name}[{row}]", failed.causes.at(row), failed.own, chained=False)

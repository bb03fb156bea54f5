"""This module cancels tasks, whether they wait or run."""

import collections
from collections.abc import Callable, Iterable, Sequence

from ..journal.base import Journal
from ..planning.batches import BatchRecord, BatchState
from ..planning.dispatcher import Dispatcher
from ..planning.losses import History
from ..system.event_log import log
from ..work.failures import Cancellation, Cause
from ..work.intervals import IndexSet, Interval, intervals_of
from ..work.nodes import FAILED, RUNNING, Node, Rows, Span, Stage, Task, Watch
from .completion import Completion
from .engine import Engine
from .mailbox import Mailbox


class Canceller:
    """The canceller takes tasks out of the run. Others that shared a batch with one are sent again.

    `Future.cancel` must answer at once, in the user's thread. So the two threads race, under the mailbox's lock, to
    mark a task as `cancelling` or as `sent`, and the first wins.
    """

    def __init__(
        self, dispatcher: Dispatcher, completion: Completion, engine: Engine, journal: Journal, mailbox: Mailbox
    ) -> None:
        self._journal = journal
        self._dispatcher, self._completion, self._engine, self._mailbox = dispatcher, completion, engine, mailbox
        # Whether a shutdown cancels all that has not started; and whether anything was cancelled since the last look.
        self.cancels_unstarted = self._has_cancelled = False

    def claim(self, tasks: Sequence[Task]) -> bool:
        """Mark the tasks as sent, so that they can no longer be cancelled. Say False if one of them is unwanted."""
        with self._mailbox.lock:
            unwanted = [task for task in tasks if task.cancelling or task.state is not RUNNING]
            if not unwanted:
                for task in tasks:
                    task.sent = True
        for task in unwanted:
            if task.cancelling:
                self.cancel_task(task)
        return not unwanted

    def withdraw(
        self, batch: BatchRecord, why: str, history: History | None = None, *, runs_again: bool = True
    ) -> None:
        """Take back a batch, also from the engine."""
        if batch.state is BatchState.SUBMITTED or batch.state is BatchState.RUNNING:
            self._engine.cancel(batch.name, runs_again=runs_again)
        self._dispatcher.take_back(batch, why, history)

    def cancel_task(self, task: Task) -> None:
        self._has_cancelled = True
        self._completion.fail(Span(task, 0, 1), Cancellation(task.label()))

    def discard(self, stage: Stage) -> None:
        """Cancel the rows that have not started, now and whenever a worker hands some back."""
        self._has_cancelled, stage.open, stage.is_discarded = True, False, not stage.finished
        self._completion.open_stages.pop(stage, None)
        self._cancel_waiting_rows(stage, [(0, stage.size)])
        self._completion.check_finished(stage)

    def shut_down(self, cancel_unstarted: bool) -> None:
        self._mailbox.shut(seal=cancel_unstarted)
        self.cancels_unstarted |= cancel_unstarted

    def stop(
        self,
        targets: Sequence[Node | Rows] | None,
        then: Callable[[], object] = lambda: None,
        cause: Cause | None = None,
    ) -> None:
        """Cancel these, or with None everything, even if they run. `then` is called when their futures have ended.

        With a `cause`, they are given up for that instead.
        """
        rows: dict[Node, IndexSet] = collections.defaultdict(IndexSet)
        for target in self._completion.unfinished if targets is None else targets:
            node, indices = target if isinstance(target, Rows) else (target, range(target.size))
            for interval in intervals_of(indices):
                rows[node].add(*interval)
        for batch in list(self._dispatcher.batches.values()):
            if any(node in rows and rows[node].meets(start, stop) for node, start, stop, _ in batch.open):
                is_all = all(node in rows and rows[node].covers(start, stop) for node, start, stop, _ in batch.open)
                self.withdraw(batch, "a task of it was stopped", runs_again=not is_all)
        self._journal.stop_adopted(rows)
        for node in rows:
            if isinstance(node, Stage):
                self._cancel_waiting_rows(node, rows[node], cause)
            elif cause:
                self._completion.give_up(Span(node, 0, 1), cause)
            elif isinstance(node, Task):
                self.cancel_task(node)
        self._dispatcher.graph.add(Watch([], then))

    def stop_by_number(self, tally: int, number: int) -> None:
        """Stop a task that `farcall cancel` has named as the journal does, unless it has ended."""
        for node in [node for node in self._completion.unfinished if node.tally.id == tally]:
            is_row = isinstance(node, Stage) and number < node.size and number not in node.results.ended
            if is_row or (isinstance(node, Task) and node.serial == number):
                log.warning("%s was stopped by `farcall cancel`", node.label(number))
                # The script has not asked for this, so one that takes failures as values must be able to go on.
                label = node.label(number)
                cause = Cause(label, Cancellation(label).error) if node.options.return_exceptions else None
                self.stop([Rows(node, [number]) if isinstance(node, Stage) else node], cause=cause)

    def sweep(self) -> None:
        """Cancel what has come back to the queue since the last turn, and is no longer wanted."""
        if self._has_cancelled or self.cancels_unstarted:
            self.review_unschedulable()
        if self.cancels_unstarted:
            for node in list(self._completion.unfinished):
                if isinstance(node, Stage):
                    self._cancel_waiting_rows(node, [(0, node.size)])
                elif isinstance(node, Task) and node.future and not node.sent:
                    self.cancel_task(node)
        for stage in [node for node in self._dispatcher.graph.ready_stages if node.is_discarded]:
            self._cancel_waiting_rows(stage, [(0, stage.size)])

    def review_unschedulable(self) -> None:
        """Let the tasks that no worker can run be cancelled, and take back the batches of those that were."""
        self._has_cancelled = False
        for batch in self._dispatcher.out():
            has_no_slots = not self._dispatcher.windows.lane(batch.options.resources).slots
            if self._dispatcher.is_unschedulable(batch) or (self.cancels_unstarted and has_no_slots):
                for task in batch.tasks:
                    task.allow_cancelling()
                is_cancelled = any(task.state is FAILED for task in batch.tasks)
                if is_cancelled or self.cancels_unstarted or batch.node.is_discarded:
                    self.withdraw(batch, "it was cancelled while no worker could run it")

    def _cancel_waiting_rows(self, stage: Stage, among: Iterable[Interval], cause: Cause | None = None) -> None:
        waiting = stage.blocked, stage.awaiting_lookup, stage.ready
        if found := [rows for part in among for some in waiting for rows in some.within(*part)]:
            cause = cause or Cancellation(stage.name)
            for rows in found:
                self._dispatcher.graph.stop_waiting(stage, *rows)
                self._completion.give_up(Span(stage, *rows), cause)

"""This module works out which tasks are ready, and which can never run."""

import collections
from collections.abc import Sequence

from ..work.failures import Cancellation, Cause, Causes
from ..work.intervals import Interval, intervals_of
from ..work.nodes import (
    DONE,
    FAILED,
    READY,
    RUNNING,
    WAITING,
    Barrier,
    Node,
    Rows,
    Span,
    Stage,
    Task,
    Waiter,
    Watch,
)
from .readiness import Verdict, first_not_done, first_urgent, judge

# Irregular indices can scatter a stage into single rows. Past this many intervals it waits for its inputs to fill in.
_MOST_READY_INTERVALS, _MOST_BLOCKED_INTERVALS = 4096, 50_000
_STEPS_PER_SETTLE = 2000
_MOST_PRIORITISED = 4096


def error_is_value(node: Node, causes: Causes) -> bool:
    """Say whether the tasks succeed with their error as their value, by `return_exceptions`."""
    return node.options.return_exceptions and not isinstance(causes, Cancellation)


class Graph:
    """The graph follows the dependencies between nodes. It keeps no list of them: each knows who waits for it.

    The caller reports what has happened, calls `settle`, and then empties the outboxes, which are the public fields.
    A task counts its unmet needs. The rows of a stage are too many for that, so news marks intervals of them as dirty,
    and `settle` judges those again.
    """

    def __init__(self) -> None:
        # What is ready to run. For a stage, the rows are in its `ready`.
        self.ready_tasks: list[Task] = []
        self.ready_stages: dict[Stage, None] = {}
        # What is ready, but may have a result in the journal. It waits for `looked_up`.
        self.to_look_up: dict[Node, None] = {}
        # What can never run, because something upstream has failed. It has failed too, unless its error is its value.
        # The caller then makes it succeed.
        self.upstream_failed: list[tuple[Span, Causes]] = []
        # The watches whose wait is over.
        self.watches: list[Watch] = []
        self._dirty: collections.OrderedDict[Stage, None] = collections.OrderedDict()
        # Failed tasks whose dependents have not been told.
        self._failing: list[Task] = []

    @property
    def busy(self) -> bool:
        """This says whether there is something to settle, or in an outbox."""
        ready = self.ready_tasks or self.ready_stages or self.to_look_up
        return bool(ready or self.upstream_failed or self.watches or self._dirty or self._failing)

    def add(self, waiter: Waiter) -> None:
        """Have something wait for its needs, for the first time or again."""
        # The extra 1 keeps it from being released before all its needs are counted.
        waiter.state, waiter.unmet = WAITING, 1
        for need in waiter.needs:
            if isinstance(need, Rows):
                waiter.unmet += 1
                self._block_on_rows(waiter, need.node, need.indices, 0)
                self._prioritise_need(need)
            elif need.cause:
                self._need_failed(waiter, need.cause)
            elif need.state is not DONE:
                waiter.unmet += 1
                need.dependents = need.dependents or []
                need.dependents.append(waiter)
        self._need_done(waiter)

    def add_stage(self, stage: Stage) -> None:
        self._attach(stage)
        self._dirty[stage] = None
        if stage.barrier:
            self.add(stage.barrier)

    def grow(self, stage: Stage, size: int, barriers: Sequence[Barrier] = ()) -> None:
        """Lengthen a stage, and give some of its rows needs of their own."""
        stage.blocked.add(stage.size, size)
        self._mark_dirty(stage, stage.size, size)
        stage.size = size
        for barrier in barriers:
            assert barrier.row is not None
            stage.row_barriers[barrier.row] = barrier
            self._shut(barrier)

    def looked_up(self, node: Node, start: int, stop: int) -> None:
        """Make ready those of these rows that still wait for the journal, since it has no result for them."""
        if isinstance(node, Stage):
            for rows in node.awaiting_lookup.within(start, stop):
                node.awaiting_lookup.remove(*rows)
                self.give_back(Span(node, *rows))
            self.look_again(node)
        elif isinstance(node, Task) and node.state is READY:
            node.needs_lookup = False
            self.ready_tasks.append(node)

    def succeed(self, task: Task) -> None:
        task.state = DONE
        if task.dependents:
            dependents, task.dependents = task.dependents, ()
            for waiter in dependents:
                self._need_done(waiter)

    def succeed_rows(self, stage: Stage, start: int, stop: int) -> None:
        stage.awaiting_lookup.remove(start, stop)
        stage.done.add(start, stop)
        self._rows_ended(stage, start, stop)

    def fail(self, span: Span, causes: Causes) -> None:
        node, start, stop, _ = span
        if isinstance(node, Task):
            node.state, node.cause = FAILED, causes.at(0)
            self._failing.append(node)
        elif isinstance(node, Stage):
            self.stop_waiting(node, start, stop)
            node.failed.add(start, stop)
            node.causes.stretch(start, stop, causes)
            self._rows_ended(node, start, stop)

    def stop_waiting(self, stage: Stage, start: int, stop: int) -> None:
        for waiting in stage.blocked, stage.dirty, stage.awaiting_lookup, stage.ready:
            waiting.remove(start, stop)

    def give_back(self, span: Span) -> None:
        """Take back what was put in a batch, and has not ended."""
        node = span.node
        if isinstance(node, Stage):
            node.ready.add(span.start, span.stop)
            self.ready_stages[node] = None
        elif isinstance(node, Task) and node.state is RUNNING:
            node.state = WAITING
            if not node.unmet:  # Otherwise it went along with a task that it needs, and is still its dependent.
                self.add(node)

    def block_again(self, stage: Stage, start: int, stop: int) -> None:
        """Have rows that were ready or done wait for their inputs again, because one of those may be gone."""
        stage.ready.remove(start, stop)
        stage.done.remove(start, stop)
        stage.blocked.add(start, stop)
        self._attach(stage)
        self._mark_dirty(stage, start, stop)
        own = [stage.row_barriers.get(row) for row in range(start, stop)] if stage.row_barriers else []
        for barrier in stage.barrier, *own:
            if barrier and barrier.state is DONE:
                self._shut(barrier)

    def prioritise(self, stage: Stage, start: int, stop: int) -> None:
        """Put these rows, and all that they need, ahead of the rest of their stages."""
        stack = [(stage, start, stop)]
        while stack:
            stage, start, stop = stack.pop()
            start, stop = stage.done.next_gap(start), min(stop, stage.size)
            if stage.urgent.covers(start, stop):
                continue
            stage.urgent.add(start, stop)
            self.look_again(stage)
            if stage.ready:
                self.ready_stages[stage] = None
            if stage.blocked.meets(start, stop):
                stack += [(link.upstream, *link.hull(start, stop)) for link in stage.links]

    def hurry(self, stage: Stage, start: int, stop: int) -> None:
        """Prioritise rows that a reader waits for, unless the first of them has all that it needs by now."""
        if start in stage.blocked:
            self.prioritise(stage, start, stop)

    def look_again(self, stage: Stage) -> None:
        """Have `settle` go on with a stage's dirty rows, as when room was made among its ready ones."""
        if stage.dirty:
            self._dirty[stage] = None

    def settle(self) -> None:
        """Work out what follows from the news so far. One call does a bounded share of it."""
        steps = _STEPS_PER_SETTLE
        while self._failing or (self._dirty and steps > 0):
            if not self._failing:
                steps = self._judge_dirty_rows(self._dirty.popitem(last=False)[0], steps)
                continue
            task = self._failing.pop()
            assert task.cause
            dependents, task.dependents = task.dependents, ()
            for waiter in dependents:
                self._need_failed(waiter, task.cause)

    def _judge_dirty_rows(self, stage: Stage, steps: int) -> int:
        """Return how many steps are left."""
        stack: list[Interval] = []
        while rows := stack.pop() if stack else _next_dirty(stage):
            if steps <= 0:
                self.look_again(stage)
                break
            steps -= 1
            start, stop = rows
            verdict = judge(stage, start, stop)
            if verdict is Verdict.MIXED or verdict is Verdict.TAINTED:
                stack += [((start + stop) // 2, stop), (start, (start + stop) // 2)]
                continue
            stage.dirty.remove(start, stop)
            if verdict is not Verdict.BLOCKED:
                stage.blocked.remove(start, stop)
            if not isinstance(verdict, Verdict):
                self._cannot_run(Span(stage, start, stop), verdict)
            elif verdict is Verdict.READY and stage.needs_lookup:
                stage.awaiting_lookup.add(start, stop)
                self.to_look_up[stage] = None
            elif verdict is Verdict.READY:
                self.give_back(Span(stage, start, stop))
        return steps

    def _attach(self, stage: Stage) -> None:
        if not stage.finished:
            for link in stage.links:
                link.upstream.consumers[stage] = None

    def _mark_dirty(self, stage: Stage, start: int, stop: int) -> None:
        for rows in stage.blocked.within(start, stop):
            stage.dirty.add(*rows)
        self.look_again(stage)

    def _rows_ended(self, stage: Stage, start: int, stop: int) -> None:
        stage.urgent.remove(start, stop)
        for consumer in stage.consumers:
            for rows in consumer.rows_that_need(stage, start, stop):
                self._mark_dirty(consumer, *rows)
            self.look_again(consumer)
        if waiters := stage.waiters:
            ended = range(start, stop)
            for row in [row for row in waiters if row in ended] if len(waiters) < len(ended) else ended:
                for waiter, indices, position in waiters.pop(row, ()):
                    self._block_on_rows(waiter, stage, indices, position)
        if stage.finished:
            for link in stage.links:
                link.upstream.consumers.pop(stage, None)

    def _block_on_rows(self, waiter: Waiter, stage: Stage, indices: Sequence[int], position: int) -> None:
        """Leave the waiter at the first of these rows that is not done, so that it is in one list however many."""
        if waiter.state is FAILED:
            return
        position = first_not_done(stage, indices, position)
        if position == len(indices):
            self._need_done(waiter)
        elif indices[position] in stage.failed:
            self._need_failed(waiter, stage.cause_at(indices[position]))
        else:
            stage.waiters.setdefault(indices[position], []).append((waiter, indices, position))

    def _prioritise_need(self, need: Rows) -> None:
        """Put the rows first, unless they are all of their stage, or too many to list."""
        stage, indices = need
        is_interval = isinstance(indices, range) and indices.step == 1
        if len(indices) < stage.size if is_interval else len(indices) <= _MOST_PRIORITISED:
            for rows in intervals_of(indices):
                self.prioritise(stage, *rows)

    def _shut(self, barrier: Barrier) -> None:
        if barrier.row is not None:
            barrier.stage.held.add(*barrier.rows)
        self.add(barrier)

    def _need_done(self, waiter: Waiter) -> None:
        waiter.unmet -= 1
        if waiter.unmet or waiter.state is not WAITING:
            return
        if isinstance(waiter, Task):
            waiter.state = READY
            if waiter.needs_lookup:
                self.to_look_up[waiter] = None
            else:
                self.ready_tasks.append(waiter)
            return
        waiter.state = DONE
        if isinstance(waiter, Watch):
            self.watches.append(waiter)
        elif isinstance(waiter, Barrier):
            if waiter.row is not None:
                waiter.stage.held.remove(*waiter.rows)
            self._mark_dirty(waiter.stage, *waiter.rows)

    def _need_failed(self, waiter: Waiter, cause: Cause) -> None:
        if waiter.state is FAILED or waiter.state is DONE:
            return
        if isinstance(waiter, Task):
            waiter.state = RUNNING  # Until it has failed, or the caller has given it its error as its value.
            self._cannot_run(Span(waiter, 0, 1), cause)
            return
        waiter.state, waiter.cause = FAILED, cause
        if isinstance(waiter, Watch):
            self.watches.append(waiter)
        elif isinstance(waiter, Barrier) and waiter.row is None:
            self._mark_dirty(waiter.stage, *waiter.rows)
        elif isinstance(waiter, Barrier) and waiter.rows[0] in waiter.stage.blocked:
            waiter.stage.blocked.remove(*waiter.rows)
            waiter.stage.dirty.remove(*waiter.rows)
            self._cannot_run(Span(waiter.stage, *waiter.rows), cause)

    def _cannot_run(self, span: Span, causes: Causes) -> None:
        self.upstream_failed.append((span, causes))
        if not error_is_value(span.node, causes):
            self.fail(span, causes)


def _next_dirty(stage: Stage) -> Interval | None:
    """Return the dirty rows to judge next, unless the stage is so scattered that it had better wait."""
    if not stage.dirty:
        return None
    if urgent := first_urgent(stage, stage.dirty):
        return urgent
    is_full = stage.ready.interval_count + stage.awaiting_lookup.interval_count > _MOST_READY_INTERVALS
    is_scattered = stage.blocked.interval_count > _MOST_BLOCKED_INTERVALS
    if is_full or (is_scattered and not all(link.upstream.finished for link in stage.links)):
        return None
    return stage.dirty.within(0, stage.size, most=1)[0]

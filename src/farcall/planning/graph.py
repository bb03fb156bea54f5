"""Which tasks are ready, and which can never run."""

import collections
from collections.abc import Sequence
from typing import Generic, NamedTuple

from .causes import Cause, Causes
from .intervals import IndexSet, Run
from .nodes import Gate, Rows, S, Stage, State, T, Task, Verdict, Waiter

# Irregular indices can scatter a stage into single rows. Past this many runs it waits for its inputs to fill in.
_MOST_READY_RUNS, _MOST_BLOCKED_RUNS = 4096, 50_000
_STEPS_PER_SETTLE = 2000
_MOST_URGED = 4096


class Doomed(NamedTuple, Generic[T, S]):
    """Rows that can never run."""

    stage: Stage[T, S]
    start: int
    stop: int
    causes: Causes


class Graph(Generic[T, S]):
    """The caller reports what happened, calls `settle`, and drains the outboxes."""

    def __init__(self) -> None:
        self.ready_tasks: list[Task[T, S]] = []
        self.ready_stages: dict[Stage[T, S], None] = {}
        self.unscreened_stages: dict[Stage[T, S], None] = {}
        # Tasks that failed through a need, and watches whose wait is over.
        self.resolved: list[Waiter[T, S]] = []
        self.doomed: list[Doomed[T, S]] = []
        # Those that cannot run either, but whose failure is to be their value. The caller makes them succeed.
        self.excused: list[tuple[Task[T, S] | Stage[T, S], int, int, Causes]] = []
        self._dirty: collections.OrderedDict[Stage[T, S], None] = collections.OrderedDict()
        self._failing: collections.deque[Task[T, S]] = collections.deque()

    @property
    def busy(self) -> bool:
        """Whether there is something to settle or to drain."""
        outboxes = self.ready_tasks or self.ready_stages or self.resolved or self.doomed or self.excused
        return bool(outboxes or self._dirty or self._failing)

    def add(self, waiter: Waiter[T, S]) -> None:
        waiter.state, waiter.waiting = State.WAITING, 1
        for need in waiter.needs:
            if isinstance(need, Rows):
                waiter.waiting += 1
                self._park(waiter, need.stage, need.indices, 0)
                self._urge_rows(need)
            elif need.cause:
                self._doom(waiter, need.cause)
            elif need.state is not State.DONE:
                waiter.waiting += 1
                need.dependents.append(waiter)
        self._release(waiter)

    def add_stage(self, stage: Stage[T, S]) -> None:
        self._attach(stage)
        self._dirty[stage] = None
        if stage.gate:
            self.add(stage.gate)

    def grow(self, stage: Stage[T, S], size: int, gates: Sequence[Gate[T, S]] = ()) -> None:
        """Lengthen a stage, and give some of its rows needs of their own."""
        stage.blocked.add(stage.size, size)
        self._touch(stage, stage.size, size)
        stage.size = size
        for gate in gates:
            assert gate.row is not None
            stage.row_gates[gate.row] = gate
            self._shut(gate)

    def succeed(self, task: Task[T, S]) -> None:
        task.state = State.DONE
        if task.dependents:
            dependents, task.dependents = task.dependents, []
            for waiter in dependents:
                self._release(waiter)

    def fail(self, task: Task[T, S], cause: Cause) -> None:
        task.state, task.cause = State.FAILED, cause
        self._failing.append(task)

    def succeed_rows(self, stage: Stage[T, S], start: int, stop: int) -> None:
        stage.done.add(start, stop)
        self._rows_ended(stage, start, stop)

    def fail_rows(self, stage: Stage[T, S], start: int, stop: int, causes: Causes) -> None:
        for waiting in (stage.blocked, stage.dirty, stage.unscreened, stage.ready):
            waiting.remove(start, stop)
        stage.failed.add(start, stop)
        stage.causes.stretch(start, stop, causes)
        self._rows_ended(stage, start, stop)

    def give_back(self, task: Task[T, S]) -> None:
        """A task that was taken did not run, or must run again."""
        if task.state is State.RUNNING:
            if task.waiting:
                task.state = State.WAITING
            else:
                self.add(task)

    def give_back_rows(self, stage: Stage[T, S], start: int, stop: int) -> None:
        stage.ready.add(start, stop)
        self.ready_stages[stage] = None

    def recheck_rows(self, stage: Stage[T, S], start: int, stop: int) -> None:
        """Rows that were taken, or done, wait for their inputs again, because one of those may be gone."""
        stage.done.remove(start, stop)
        stage.blocked.add(start, stop)
        self._attach(stage)
        self._touch(stage, start, stop)
        own = [stage.row_gates.get(row) for row in range(start, stop)] if stage.row_gates else []
        for gate in (stage.gate, *own):
            if gate and gate.state is State.DONE:
                self._shut(gate)

    def urge(self, stage: Stage[T, S], start: int, stop: int) -> None:
        """Put these rows, and all that they need, ahead of the rest of their stages."""
        stack = [(stage, start, stop)]
        while stack:
            stage, start, stop = stack.pop()
            start = stage.done.next_gap(start)
            if stage.urgent.covers(start, stop):
                continue
            stage.urgent.add(start, stop)
            if stage.dirty:
                self._dirty[stage] = None
            if stage.ready:
                self.ready_stages[stage] = None
            if stage.blocked.meets(start, stop):
                stack += [(link.upstream, *link.hull(start, stop)) for link in stage.links]

    def settle(self) -> None:
        """Work out what follows from the news so far. One call does a bounded share of it."""
        steps = _STEPS_PER_SETTLE
        while self._failing or self._dirty:
            while self._failing:
                task = self._failing.popleft()
                assert task.cause
                dependents, task.dependents = task.dependents, []
                for waiter in dependents:
                    self._doom(waiter, task.cause)
            if steps <= 0:
                return
            if self._dirty:
                stage, _ = self._dirty.popitem(last=False)
                steps = self._scan(stage, steps)

    def taken_from(self, stage: Stage[T, S]) -> None:
        """Room was made among the ready rows."""
        if stage.dirty:
            self._dirty[stage] = None

    def _scan(self, stage: Stage[T, S], steps: int) -> int:
        while run := self._next_dirty(stage):
            stack = [run]
            while stack:
                if steps <= 0:
                    self._dirty[stage] = None
                    return 0
                steps -= 1
                start, stop = stack.pop()
                verdict = self._judge(stage, start, stop)
                if verdict is Verdict.MIXED or verdict is Verdict.TAINTED:
                    stack += [((start + stop) // 2, stop), (start, (start + stop) // 2)]
                    continue
                stage.dirty.remove(start, stop)
                if not isinstance(verdict, Verdict):
                    self._doom_rows(stage, start, stop, verdict)
                elif verdict is Verdict.READY:
                    stage.blocked.remove(start, stop)
                    (stage.unscreened if stage.screening else stage.ready).add(start, stop)
                    (self.unscreened_stages if stage.screening else self.ready_stages)[stage] = None
        return steps

    @staticmethod
    def _next_dirty(stage: Stage[T, S]) -> Run | None:
        if not stage.dirty:
            return None
        if run := first_urgent(stage, stage.dirty):
            return run
        if stage.ready.run_count + stage.unscreened.run_count > _MOST_READY_RUNS:
            return None
        if stage.blocked.run_count > _MOST_BLOCKED_RUNS and not all(link.upstream.finished for link in stage.links):
            return None
        return stage.dirty.first()

    @staticmethod
    def _judge(stage: Stage[T, S], start: int, stop: int) -> Verdict | Causes:
        worst = Verdict.READY
        if stage.gate and stage.gate.state is not State.DONE:
            if stage.gate.cause:
                return stage.gate.cause
            worst = Verdict.BLOCKED
        elif stage.held and stage.held.meets(start, stop):
            worst = Verdict.BLOCKED if stage.held.covers(start, stop) else Verdict.MIXED
        for link in stage.links:
            verdict = link.judge(start, stop)
            if not isinstance(verdict, Verdict):
                return verdict
            if verdict.value > worst.value:
                worst = verdict
        return worst

    def _attach(self, stage: Stage[T, S]) -> None:
        if not stage.finished:
            for link in stage.links:
                link.upstream.consumers[stage] = None

    def _touch(self, stage: Stage[T, S], start: int, stop: int) -> None:
        for run in stage.blocked.within(start, stop):
            stage.dirty.add(*run)
        if stage.dirty:
            self._dirty[stage] = None

    def _rows_ended(self, stage: Stage[T, S], start: int, stop: int) -> None:
        if stage.urgent:
            stage.urgent.remove(start, stop)
        for consumer in stage.consumers:
            for link in consumer.links:
                if link.upstream is stage:
                    for run in link.affected(start, stop):
                        self._touch(consumer, *run)
            if consumer.dirty:
                self._dirty[consumer] = None
        if parked := stage.parked:
            rows = range(start, stop)
            for row in [row for row in parked if row in rows] if len(parked) < len(rows) else rows:
                for waiter, indices, position in parked.pop(row, ()):
                    self._park(waiter, stage, indices, position)
        if stage.finished:
            for link in stage.links:
                link.upstream.consumers.pop(stage, None)

    def _park(self, waiter: Waiter[T, S], stage: Stage[T, S], indices: Sequence[int], position: int) -> None:
        """Leave the waiter at the first of these rows that is not done, however many there are."""
        if waiter.state is State.FAILED:
            return
        position = stage.first_not_done(indices, position)
        if position == len(indices):
            self._release(waiter)
        elif indices[position] in stage.failed:
            self._doom(waiter, stage.cause_at(indices[position]))
        else:
            stage.parked.setdefault(indices[position], []).append((waiter, indices, position))

    def _urge_rows(self, need: Rows[T, S]) -> None:
        stage, indices = need
        if isinstance(indices, range) and indices.step == 1:
            if len(indices) < stage.size:
                self.urge(stage, indices.start, indices.stop)
        elif len(indices) <= _MOST_URGED:
            for row in indices:
                self.urge(stage, row, row + 1)

    def _shut(self, gate: Gate[T, S]) -> None:
        if gate.row is not None:
            gate.stage.held.add(gate.row, gate.row + 1)
        self.add(gate)

    def _release(self, waiter: Waiter[T, S]) -> None:
        waiter.waiting -= 1
        if waiter.waiting or waiter.state is not State.WAITING:
            return
        if isinstance(waiter, Task):
            waiter.state = State.READY
            self.ready_tasks.append(waiter)
            return
        waiter.state = State.DONE
        if not isinstance(waiter, Gate):
            self.resolved.append(waiter)
        elif waiter.row is None:
            self._touch(waiter.stage, 0, waiter.stage.size)
        else:
            waiter.stage.held.remove(waiter.row, waiter.row + 1)
            self._touch(waiter.stage, waiter.row, waiter.row + 1)

    def _doom(self, waiter: Waiter[T, S], cause: Cause) -> None:
        if waiter.state is State.FAILED or waiter.state is State.DONE:
            return
        if isinstance(waiter, Task) and _is_excused(waiter, cause):
            self.excused.append((waiter, 0, 1, cause))
            waiter.state = State.RUNNING
            return
        waiter.state, waiter.cause = State.FAILED, cause
        if not isinstance(waiter, Gate):
            self.resolved.append(waiter)
            if isinstance(waiter, Task):
                self._failing.append(waiter)
        elif waiter.row is None:
            self._touch(waiter.stage, 0, waiter.stage.size)
        elif waiter.row in waiter.stage.blocked:
            self._doom_rows(waiter.stage, waiter.row, waiter.row + 1, cause)

    def _doom_rows(self, stage: Stage[T, S], start: int, stop: int, causes: Causes) -> None:
        if _is_excused(stage, causes):
            stage.blocked.remove(start, stop)
            stage.dirty.remove(start, stop)
            self.excused.append((stage, start, stop, causes))
            return
        self.doomed.append(Doomed(stage, start, stop, causes))
        self.fail_rows(stage, start, stop, causes)


def _is_excused(node: Task[T, S] | Stage[T, S], causes: Causes) -> bool:
    return node.policy.return_exceptions and not (isinstance(causes, Cause) and causes.is_cancellation)


def first_urgent(stage: Stage[T, S], among: IndexSet) -> Run | None:
    if stage.urgent and among:
        position = 0
        # Leapfrog, so that neither set is read whole.
        while found := stage.urgent.within(position, stage.size, most=1):
            start, stop = found[0]
            if not (other := among.within(start, stage.size, most=1)):
                break
            if other[0][0] < stop:
                return other[0][0], min(stop, other[0][1])
            position = other[0][0]
    return None

"""Keeps the books on batches in flight, so that each task ends once whatever the engine loses or repeats."""

import heapq
import itertools
from bisect import bisect_left
from collections.abc import Mapping
from typing import NamedTuple

from .graph import Graph
from .lanes import Assignment, Lane, Span
from .nodes import Policy, Stage, State

# A task is given up when its blame reaches 1. A crash is its own doing; a kill or a lost worker seldom is.
CRASH, LOSS, TIMEOUT = 1 / 3, 1 / 5, 1.0
_SPLIT = 4
_FIRST_DELAY, _LONGEST_DELAY = 0.05, 2.0


class Accepted(NamedTuple):
    succeeded: list[Span]
    # One row each.
    failed: list[Span]
    retried: list[Span]


class Dispatcher:
    """The caller ends the spans that it is given, by telling the graph."""

    def __init__(self, graph: Graph, box: float, overhead: float) -> None:
        self.graph, self.box, self.overhead = graph, box, overhead
        self.lanes: dict[tuple[tuple[str, float], ...], Lane] = {}
        self.in_flight: dict[int, Assignment] = {}
        self._attempts = itertools.count(1)
        self._delayed: list[tuple[float, int, Assignment]] = []

    def lane(self, policy: Policy) -> Lane:
        if policy.resources not in self.lanes:
            self.lanes[policy.resources] = Lane(policy.resources)
        return self.lanes[policy.resources]

    def collect(self, now: float) -> float | None:
        """Move what is ready into the lanes. Returns when delayed work is next due."""
        graph = self.graph
        for task in graph.ready_tasks:
            lane = self.lane(task.policy)
            (lane.unblocked if task.needs else lane.independent).append(task)
        graph.ready_tasks.clear()
        for stage in graph.ready_stages:
            self.lane(stage.policy).stages[stage] = None
        graph.ready_stages.clear()
        while self._delayed and self._delayed[0][0] <= now:
            assignment = heapq.heappop(self._delayed)[2]
            self.lane(assignment.policy).again.append(assignment)
        return self._delayed[0][0] if self._delayed else None

    def take(self, lane: Lane) -> Assignment | None:
        assignment = lane.take(self.box, self.overhead)
        if assignment:
            assignment.attempt = next(self._attempts)
            self.in_flight[assignment.attempt] = assignment
            lane.in_flight += 1
            if assignment.stage:
                self.graph.taken_from(assignment.stage)
        return assignment

    def accept(self, attempt: int, count: int, kept: int, failures: Mapping[int, bool], final: bool) -> Accepted:
        """The first `count` tasks ended, and those from `kept` on will not run. `failures` is true to retry."""
        accepted = Accepted([], [], [])
        assignment = self.in_flight.get(attempt)
        if not assignment:
            return accepted
        if kept < assignment.kept:
            self._hand_back(assignment, kept, assignment.kept)
            assignment.kept = kept
        failed = sorted(failures)
        for position, node, start, stop in assignment.spans(assignment.settled, count):
            for at in failed[bisect_left(failed, position) : bisect_left(failed, position + stop - start)]:
                row = start + at - position
                if row > start:
                    accepted.succeeded.append(Span(position, node, start, row))
                span = Span(at, node, row, row + 1)
                (accepted.retried if failures[at] and self._retry(span) else accepted.failed).append(span)
                position, start = at + 1, row + 1
            if start < stop:
                accepted.succeeded.append(Span(position, node, start, stop))
        assignment.settled = max(count, assignment.settled)
        if final:
            self._land(assignment)
        return accepted

    def lose(self, attempt: int, now: float, blame: float, culprit: int | None = None) -> Span | None:
        """Send a lost batch's work again, in parts. Returns a task that has used up its chances."""
        assignment = self.in_flight.get(attempt)
        if not assignment:
            return None
        self._land(assignment)
        first, last = assignment.settled, assignment.kept
        assignment.losses += 1
        if culprit is None or not first <= culprit < last:
            delay = min(_FIRST_DELAY * 2 ** min(assignment.losses, 20), _LONGEST_DELAY)
            if assignment.count > 1 or first == last:
                step = max(1, -((first - last) // _SPLIT))
                for start in range(first, last, step):
                    self._delay(assignment.part(start, min(start + step, last)), now + delay)
                return None
            culprit = 0
        else:
            delay = 0
            self._hand_back(assignment, culprit + 1, last)
            if first < culprit:
                # On their own, so that the next culprit cannot cost their results once more.
                self._delay(assignment.part(first, culprit), now)
        alone = assignment.part(culprit, culprit + 1)
        alone.blame += blame
        if alone.blame > 0.999:
            return next(assignment.spans(culprit, culprit + 1))
        self._delay(alone, now + delay)
        return None

    def recall(self, attempt: int, *, recheck: bool = False) -> None:
        """Take back a batch that never left, or went down with the connection. Nobody is to blame."""
        if assignment := self.in_flight.get(attempt):
            self._land(assignment)
            self._hand_back(assignment, assignment.settled, assignment.kept, recheck=recheck)

    def withdraw(self, stage: Stage) -> list[int]:
        """Return all of a stage's rows that were taken to the graph. Gives the attempts that should be stopped."""
        attempts = [attempt for attempt, assignment in self.in_flight.items() if assignment.stage is stage]
        for attempt in attempts:
            self.recall(attempt)
        again = self.lane(stage.policy).again
        for assignment in [*again, *(entry[2] for entry in self._delayed)]:
            if assignment.stage is stage:
                self._hand_back(assignment, 0, assignment.count)
                if assignment in again:
                    again.remove(assignment)
        self._delayed = sorted(entry for entry in self._delayed if entry[2].stage is not stage)
        return attempts

    def _land(self, assignment: Assignment) -> None:
        del self.in_flight[assignment.attempt]
        self.lane(assignment.policy).in_flight -= 1

    def _delay(self, assignment: Assignment, until: float) -> None:
        heapq.heappush(self._delayed, (until, next(self._attempts), assignment))

    def _hand_back(self, assignment: Assignment, first: int, last: int, *, recheck: bool = False) -> None:
        if assignment.stage:
            give = self.graph.recheck_rows if recheck else self.graph.give_back_rows
            for _, stage, start, stop in assignment.spans(first, last):
                give(stage, start, stop)
        lane = self.lane(assignment.policy)
        for task in reversed(assignment.tasks[first:last]):
            if task.needs or task.state is not State.RUNNING:
                self.graph.give_back(task)
            else:
                task.state = State.READY
                lane.independent.appendleft(task)

    def _retry(self, span: Span) -> bool:
        node = span.node
        if isinstance(node, Stage):
            if node.retried.get(span.start, 0) >= node.policy.retries:
                return False
            node.retried[span.start] = node.retried.get(span.start, 0) + 1
            self.graph.give_back_rows(node, span.start, span.stop)
        else:
            if node.retried >= node.policy.retries:
                return False
            node.retried += 1
            self.graph.give_back(node)
        return True

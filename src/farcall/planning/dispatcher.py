"""Keeps the books on batches in flight, so that each task ends once whatever the engine loses or repeats."""

import collections
import heapq
import itertools
import math
from bisect import bisect_left
from collections.abc import Collection, Iterator, Mapping
from typing import Generic, NamedTuple

from .assignments import Assignment, Span
from .graph import Graph
from .lanes import Lane
from .nodes import S, Stage, State, T, Task
from .pacing import Pace
from .resources import Amounts
from .windows import Windows

# A task is given up when its blame reaches 1. A crash is its own doing; a kill or a lost worker seldom is.
# A task that never started is not to blame at all, but that counts a little, so that it cannot recur for ever.
CRASH, LOSS, TIMEOUT, MISHAP = 1 / 3, 1 / 5, 1.0, 1 / 50
_SPLIT = 4
_FIRST_DELAY, _LONGEST_DELAY = 0.05, 2.0
# Work that was out this often when the connection broke may be what breaks it.
_CUTS_OF_A_SUSPECT = 3


class Accepted(NamedTuple, Generic[T, S]):
    succeeded: list[Span[T, S]]
    failed: list[Span[T, S]]
    # One row each.
    retried: list[Span[T, S]]


class Dispatcher(Generic[T, S]):
    """Hands out batches, and takes back what did not end.

    The caller ends the spans that it is given, by telling the graph. After a final `accept` it also vacates the
    batch's place in its window, once those ends are recorded.
    """

    def __init__(self, graph: Graph[T, S], windows: Windows[T, S]) -> None:
        self._graph, self._windows = graph, windows
        self.in_flight: dict[int, Assignment[T, S]] = {}
        self._attempts = itertools.count(1)
        self._delayed: list[tuple[float, int, Assignment[T, S]]] = []
        # Suspects go first, and with ever fewer others beside them, until one is alone and can be blamed.
        self._suspects: collections.deque[Assignment[T, S]] = collections.deque()
        self._on_trial: set[int] = set()
        self._company = math.inf

    @property
    def next_due(self) -> float | None:
        return self._delayed[0][0] if self._delayed else None

    def collect(self, now: float) -> None:
        """Move what is ready, or due again, into the lanes."""
        graph, lane_of = self._graph, self._lane_to_fill
        for task in graph.ready_tasks:
            lane = lane_of(task)
            (lane.unblocked if task.needs else lane.independent).append(task)
        graph.ready_tasks.clear()
        for stage in graph.ready_stages:
            lane_of(stage).add_stage(stage)
        graph.ready_stages.clear()
        while self._delayed and self._delayed[0][0] <= now:
            self._queue_again(heapq.heappop(self._delayed)[2])

    def take(self) -> Assignment[T, S] | None:
        if not self._on_trial:
            self._company = math.inf
        if len(self.in_flight) > self._company:
            return None
        if not self._suspects:
            return self._start(self._windows.take())
        if len(self.in_flight) > self._suspects[0].company:
            return None
        suspect = self._suspects.popleft()
        self._start(suspect)
        self._on_trial.add(suspect.attempt)
        self._company = min(self._company, suspect.company)
        return suspect

    def take_beyond_window(self, lane: Lane[T, S], busy: int) -> Assignment[T, S] | None:
        """As if only `busy` batches were out."""
        return self._start(self._windows.take_from(lane, busy))

    def accept(
        self, assignment: Assignment[T, S], ended: int, kept: int, failures: Mapping[int, bool], now: float
    ) -> Accepted[T, S]:
        """The first `ended` tasks ended, and those from `kept` on will not run. `failures` is true to retry."""
        accepted: Accepted[T, S] = Accepted([], [], [])
        self.keep_only(assignment, kept)
        if not failures:
            accepted.succeeded.extend(assignment.spans(assignment.settled, ended))
            assignment.settled = max(ended, assignment.settled)
            return accepted
        failed = sorted(failures)
        for position, node, start, stop in assignment.spans(assignment.settled, ended):
            for at in failed[bisect_left(failed, position) : bisect_left(failed, position + stop - start)]:
                row = start + at - position
                if row > start:
                    accepted.succeeded.append(Span(position, node, start, row))
                if failures[at] and self._retry(assignment, Span(at, node, row, row + 1), now):
                    accepted.retried.append(Span(at, node, row, row + 1))
                elif accepted.failed and (last := accepted.failed[-1]).node is node and last.stop == row:
                    accepted.failed[-1] = Span(last.position, node, last.start, row + 1)
                else:
                    accepted.failed.append(Span(at, node, row, row + 1))
                position, start = at + 1, row + 1
            if start < stop:
                accepted.succeeded.append(Span(position, node, start, stop))
        if accepted.retried and assignment.history.troubles and not assignment.policy.backoff:
            # Together and with their history, so that they go to another worker.
            self._queue_again(assignment.only(accepted.retried))
        assignment.settled = max(ended, assignment.settled)
        return accepted

    def keep_only(self, assignment: Assignment[T, S], kept: int) -> None:
        if kept >= (last := assignment.kept):
            return
        if assignment.history.troubles and not any(task.waiting for task in assignment.tasks[kept:last]):
            # With their history, or they would go back to the worker on which they failed.
            for part in assignment.part(kept, last).rest_in_parts(_SPLIT):
                self._queue_again(part)
        else:
            self._hand_back(assignment, kept, last)
        assignment.kept = kept

    def land(self, assignment: Assignment[T, S]) -> None:
        """No further news of this batch counts."""
        del self.in_flight[assignment.attempt]
        self._on_trial.discard(assignment.attempt)

    def lose(
        self, assignment: Assignment[T, S], now: float, blame: float, culprit: int | None = None, *, spare: bool = False
    ) -> Span[T, S] | None:
        """Send a lost batch's work again, in parts. Returns a task that has used up its chances, if not spared."""
        self._take_back(assignment)
        first, last = assignment.settled, assignment.kept
        assignment.losses += 1
        if culprit is None or not first <= culprit < last:
            delay = min(_FIRST_DELAY * 2 ** min(assignment.losses, 20), _LONGEST_DELAY)
            if assignment.count > 1 or first == last:
                for part in assignment.rest_in_parts(_SPLIT):
                    self._delay(part, now + delay)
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
        if alone.blame > 0.999 and not spare:
            return assignment.span_at(culprit)
        self._delay(alone, now + delay)
        return None

    def cut_off(self, sent: Collection[Assignment[T, S]], now: float) -> Span[T, S] | None:
        """The connection broke with these batches out. Returns a task that has broken it too often."""
        for assignment in sent:
            was_alone_on_trial = len(sent) == assignment.count == 1 and assignment.attempt in self._on_trial
            assignment.cuts += 1
            assignment.company = len(sent) // _SPLIT
            if was_alone_on_trial:
                return self.lose(assignment, now, LOSS)
            self._take_back(assignment)
            for part in assignment.rest_in_parts(_SPLIT if assignment.cuts > 1 else 1):
                self._queue_again(part)
        return None

    def recall(self, assignment: Assignment[T, S], *, recheck: bool = False) -> None:
        """Take back a batch that never left, or is no longer wanted. Nobody is to blame."""
        self._take_back(assignment)
        self._hand_back(assignment, assignment.settled, assignment.kept, recheck=recheck)

    def give_up(self, assignment: Assignment[T, S]) -> list[Span[T, S]]:
        """Take back a batch that can never run. The caller fails what is returned."""
        self._take_back(assignment)
        return list(assignment.spans(assignment.settled, assignment.kept))

    def postpone(self, assignment: Assignment[T, S], until: float) -> None:
        """As `recall`, but the work stays together and keeps its history."""
        self._take_back(assignment)
        if assignment.settled < assignment.kept:
            self._delay(assignment.part(assignment.settled, assignment.kept), until)

    def withdraw(self, stage: Stage[T, S]) -> None:
        """Return to the graph the stage's rows that wait to be sent again."""
        lane = self._windows.lanes.get(stage.policy.resources)
        for assignment in (*self._suspects, *(entry[2] for entry in self._delayed), *(lane.again if lane else ())):
            if assignment.stage is stage:
                self._hand_back(assignment, 0, assignment.count)
        if lane:
            lane.again = collections.deque(other for other in lane.again if other.stage is not stage)
        self._suspects = collections.deque(other for other in self._suspects if other.stage is not stage)
        self._delayed = sorted(entry for entry in self._delayed if entry[2].stage is not stage)

    def enlarge(self, pace: Pace, request: Amounts, larger: Amounts) -> None:
        """From now on, the tasks of this pace that have `request` get `larger`."""
        if request in pace.enlarged:
            return
        pace.enlarged = {old: larger if new == request else new for old, new in pace.enlarged.items()}
        pace.enlarged[request] = larger
        if lane := self._windows.lanes.get(request):
            self._graph.ready_tasks += (*lane.unblocked, *lane.independent)
            self._graph.ready_stages.update(lane.stages)
            again = list(lane.again)
            lane.clear()
            for assignment in again:
                self._queue_again(assignment)

    def waiting_again(self) -> Iterator[Assignment[T, S]]:
        yield from self._suspects
        yield from (entry[2] for entry in self._delayed)
        yield from (assignment for lane in self._windows.lanes.values() for assignment in lane.again)

    def _start(self, assignment: Assignment[T, S] | None) -> Assignment[T, S] | None:
        if assignment:
            assignment.attempt = next(self._attempts)
            self.in_flight[assignment.attempt] = assignment
            self._windows.occupy(assignment)
            if assignment.stage:
                self._graph.taken_from(assignment.stage)
        return assignment

    def _take_back(self, assignment: Assignment[T, S]) -> None:
        self.land(assignment)
        self._windows.vacate(assignment)

    def _queue_again(self, assignment: Assignment[T, S]) -> None:
        first = assignment.span_at(0).node
        lane, assignment.policy = self._lane_to_fill(first), first.policy
        (self._suspects if assignment.cuts >= _CUTS_OF_A_SUSPECT else lane.again).append(assignment)

    def _lane_to_fill(self, node: Task[T, S] | Stage[T, S]) -> Lane[T, S]:
        policy = node.policy
        if node.pace.enlarged and (larger := node.pace.enlarged.get(policy.resources)):
            policy = node.policy = policy._replace(resources=larger)
        return self._windows.lane_to_fill(policy.resources)

    def _delay(self, assignment: Assignment[T, S], until: float) -> None:
        heapq.heappush(self._delayed, (until, next(self._attempts), assignment))

    def _hand_back(self, assignment: Assignment[T, S], first: int, last: int, *, recheck: bool = False) -> None:
        if stage := assignment.stage:
            give = self._graph.recheck_rows if recheck else self._graph.give_back_rows
            for span in assignment.spans(first, last):
                give(stage, span.start, span.stop)
        for task in reversed(assignment.tasks[first:last]):
            if task.needs or task.state is not State.RUNNING:
                self._graph.give_back(task)
            else:
                task.state = State.READY
                self._lane_to_fill(task).independent.appendleft(task)

    def _retry(self, assignment: Assignment[T, S], span: Span[T, S], now: float) -> bool:
        position, node, row, _ = span
        retried = node.retried.get(row, 0) if isinstance(node, Stage) else node.retried
        if retried >= node.policy.retries:
            return False
        if isinstance(node, Stage):
            node.retried[row] = retried + 1
        else:
            node.retried += 1
        if node.policy.backoff:
            self._delay(assignment.part(position, position + 1), now + node.policy.backoff * 2 ** min(retried, 60))
        elif assignment.history.troubles:
            pass
        elif isinstance(node, Stage):
            self._graph.give_back_rows(node, row, row + 1)
        else:
            self._graph.give_back(node)
        return True

"""This module has the table of batches, and is the only place where a batch changes its state.

Engines lose, repeat and reorder messages. News counts only if its batch is out, and only for the tasks that are still
open in it. So each task ends once.
"""

import collections
import heapq
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from ..protocol.batches import Outcome
from ..protocol.resources import Amounts
from ..work.intervals import IndexSet
from ..work.nodes import Node, Span, Stage, State, Task
from ..work.pace import Pace
from .batches import OUT, BatchRecord, BatchState, Placement, in_parts, size_of_spans, split
from .graph import Graph
from .health import Health
from .lanes import Lane
from .losses import MOST_DECLINES, PARTS, Decision, History
from .windows import Windows

if TYPE_CHECKING:
    from .throttle import Throttle

_TRANSITIONS_KEPT = 200
# An engine that cannot list its workers gets this long to start a batch.
_TIME_TO_START = 3.0


class Dispatcher:
    """The dispatcher hands out batches, accepts what has ended in them, and puts the rest back in the queue.

    The caller ends the tasks that it is given, by telling the graph.
    """

    def __init__(self, run: str, windows: Windows, *, shares_slots: bool = False) -> None:
        self.graph, self.windows, self.health = Graph(), windows, Health()
        # This is made for the first task with a `concurrency` or a `rate`.
        self.throttle: Throttle | None = None
        self._shares_slots = shares_slots
        # For its rates. The driver sets this from the journal.
        self.earlier_starts: Mapping[str, float] = {}
        # The time of the news at hand. The driver sets it, so that nothing here reads a clock.
        self.now = 0.0
        # Every batch that has not ended, by name.
        self.batches: dict[str, BatchRecord] = {}
        # For debugging: the latest changes of state, each as its time, the batch's name, the new state and why.
        self.transitions: collections.deque[tuple[float, str, BatchState, str]] = collections.deque(
            maxlen=_TRANSITIONS_KEPT
        )
        self._names = map(f"{run}-{{}}".format, itertools.count(1))
        # A queued batch waits in its lane, in this heap until its time comes, or among those that may be what breaks
        # the connection. Those go first, and with few others beside them.
        self._delayed: list[tuple[float, str]] = []
        self._on_trial: list[BatchRecord] = []

    @property
    def next_due(self) -> float:
        """This is when a batch that waits in the queue for its time is next due."""
        return self._delayed[0][0] if self._delayed else math.inf

    @property
    def next_start(self) -> float:
        """This is when something may next start without news: such a batch, or one that a rate holds back."""
        if self.throttle and self.throttle.next_due > self.now:
            return min(self.next_due, self.throttle.next_due)
        return self.next_due

    def out(self) -> list[BatchRecord]:
        """Return the batches that are being prepared, or are with the engine."""
        return [batch for batch in self.batches.values() if batch.state in OUT]

    def find(self, name: str) -> BatchRecord | None:
        """Return the batch that some news is about, unless the news comes too late."""
        batch = self.batches.get(name)
        return batch if batch and batch.state in OUT else None

    def is_unschedulable(self, batch: BatchRecord) -> bool:
        """Say whether no worker is known to be able to run a batch that is out."""
        if not batch.placement.is_tentative or batch.state is BatchState.RUNNING:
            return False
        return self.now > batch.since + _TIME_TO_START or not self.windows.lane(batch.options.resources).slots

    def move(self, batch: BatchRecord, state: BatchState, why: str = "") -> None:
        assert state > batch.state, f"{batch.name} cannot go from {batch.state.name} to {state.name}"
        batch.state = state
        self.transitions.append((self.now, batch.name, state, why))

    # Out of the queue

    def collect(self) -> None:
        """Move what is ready, or due again, into the lanes."""
        options = None
        for task in self.graph.ready_tasks:
            if task.options is not options or task.pace.enlarged or self.throttle:  # Mostly it is the same lane.
                lane, options = self._lane_to_fill(task), task.options
            (lane.unblocked if task.needs else lane.independent).append(task)
        for stage in self.graph.ready_stages:
            self._lane_to_fill(stage).add_stage(stage)
        self.graph.ready_tasks, self.graph.ready_stages = [], {}
        while self._delayed and self._delayed[0][0] <= self.now:
            if batch := self.batches.get(heapq.heappop(self._delayed)[1]):
                self._enqueue(batch)

    def take(self) -> BatchRecord | None:
        """Start the next batch, if there is room for one."""
        batch = self._take_during_trial() if self._on_trial else self._take_from_lanes()
        return batch and self.start(batch)

    def start(self, batch: BatchRecord, *, is_surplus: bool = False) -> BatchRecord:
        """Give a batch a place in its window, and a placement. A surplus one is sent only to make a cluster grow."""
        batch.name = batch.name or next(self._names)
        self.batches[batch.name] = batch
        self.move(batch, BatchState.PREPARING)
        if self.throttle and batch.options.is_limited:
            self.throttle.charge(batch, self.now)
        if not batch.is_concurrent:
            self.windows.occupy(batch)
        if isinstance(batch.node, Stage):
            self.graph.look_again(batch.node)
        lane, history = self.windows.lane(batch.options.resources), batch.history
        batch.since = self.now
        batch.placement = Placement(
            avoid=self.health.to_avoid(batch, self.now),
            suspects=self.health.suspects(batch) if history.blame else (),
            expected=max(batch.node.pace.longest, 2 * history.cut_after) if history.declines < MOST_DECLINES else 0,
            is_tentative=is_surplus or not lane.slots or not (lane.answered or self.windows.capacity.is_known),
        )
        return batch

    # Back into the queue

    def requeue(self, spans: Sequence[Span], history: History | None = None, delay: float = 0, parts: int = 1) -> None:
        """Put tasks that were taken from a batch back in the queue. This is the only way back.

        With a history they stay together, in at most `parts` new batches that wait for `delay` seconds. Without one
        they are ready again like any others, and are batched afresh.
        """
        for span in reversed(spans):
            node = span.node
            if isinstance(node, Task) and not (history and history.may_have_run):
                node.allow_cancelling()
            if history:
                continue
            if isinstance(node, Task) and node.state is State.RUNNING and not node.needs:
                node.state = State.READY
                self._lane_to_fill(node).independent.appendleft(node)  # Ahead of those that were submitted later.
            else:
                self.graph.give_back(span)
        if history and spans:
            # A rate may never allow several starts at once.
            for part in in_parts(spans, size_of_spans(spans) if spans[0].node.options.rates else parts):
                batch = BatchRecord(part, history, next(self._names))
                self.batches[batch.name] = batch
                heapq.heappush(self._delayed, (self.now + delay, batch.name))

    def hand_back(self, batch: BatchRecord, first: int) -> None:
        """Requeue the tasks from a position on, which the batch will not start after all."""
        if spans := batch.take(first):
            # Without their history, they would go back to the worker on which they failed. But a task that went along
            # with one that it needs must wait for that in the graph.
            is_chained = any(isinstance(span.node, Task) and span.node.unmet for span in spans)
            self.requeue(spans, batch.history if batch.history.failed_on and not is_chained else None, parts=PARTS)

    def take_back(self, batch: BatchRecord, why: str, history: History | None = None, delay: float = 0) -> None:
        """Close a batch for which nobody is to blame, and requeue all that is open in it."""
        self.requeue(batch.take(), history, delay)
        self.close(batch, why)

    def follow(self, batch: BatchRecord, decision: Decision, culprit: int | None, why: str) -> Sequence[Span]:
        """Close a lost batch and carry out the decision. Return the tasks that are given up."""
        batch.retried += size_of_spans(batch.open)
        if culprit is not None:
            self.requeue(batch.take(culprit + 1))
            # Those before it did not fail. They go on their own, so that the next culprit cannot cost their results.
            self.requeue(batch.take(0, culprit), decision.history._replace(blame=0, failed_on=batch.history.failed_on))
        given_up = batch.take() if decision.gives_up else ()
        batch.failed += size_of_spans(given_up)
        batch.retried -= size_of_spans(given_up)
        self.requeue(batch.take(), decision.history, decision.delay, decision.parts)
        self.close(batch, why)
        return given_up

    def enlarge(self, pace: Pace, request: Amounts, larger: Amounts) -> None:
        """Give the tasks of this pace that have `request` the `larger` one, from now on."""
        if request in pace.enlarged:
            return
        pace.enlarged = {old: larger if new == request else new for old, new in pace.enlarged.items()}
        pace.enlarged[request] = larger
        lanes = self.throttle.take_lanes_of(request) if self.throttle else []
        for lane in filter(None, [self.windows.lanes.get(request), *lanes]):  # All that waits finds its lane anew.
            self.graph.ready_tasks += (*lane.unblocked, *lane.independent)
            self.graph.ready_stages.update(lane.stages)
            for batch in lane.again:
                heapq.heappush(self._delayed, (self.now, batch.name))
            lane.clear()

    # To an end

    def accept(self, batch: BatchRecord, outcome: Outcome) -> tuple[Sequence[Span], Sequence[Span], Sequence[Span]]:
        """Take the tasks that have ended out of a batch. Return those that succeeded, failed, and are tried again."""
        if outcome.kept < batch.count:
            self.hand_back(batch, outcome.kept)
        ended = batch.take(0, outcome.ended)
        batch.ended = max(batch.ended, outcome.ended)
        if not outcome.failed:
            return ended, (), ()
        failed, succeeded = split(ended, IndexSet.of((position, position + 1) for position in sorted(outcome.failed)))
        retried: list[Span] = []
        for pause, positions in _count_retries(failed, outcome).items():
            again, failed = split(failed, positions)
            self.requeue(again, batch.history, pause)
            retried += again
            for span in again:
                if pause and isinstance(span.node, Task) and span.node.future:
                    span.node.sent = False  # Its future can be cancelled while it waits.
        batch.failed += size_of_spans(failed)
        batch.retried += size_of_spans(retried)
        return succeeded, failed, retried

    def close(self, batch: BatchRecord, why: str) -> None:
        """Let no further news of a batch count. It ends now, or when this is called again after its last commit."""
        batch.blobs = ()
        if self.throttle:
            self.throttle.close(batch, self.now)
        if not batch.uncommitted:
            self.move(batch, BatchState.ENDED, why)
            self.windows.vacate(batch)
            del self.batches[batch.name]
        elif batch.state is not BatchState.RECORDING:
            self.move(batch, BatchState.RECORDING, why)

    def _enqueue(self, batch: BatchRecord) -> None:
        lane = self._lane_to_fill(batch.node, batch.history)
        batch.options = batch.node.options
        (self._on_trial if batch.history.may_break_connection else lane.again).append(batch)

    def _lane_to_fill(self, node: Node, history: History | None = None) -> Lane:
        if node.pace.enlarged and (larger := node.pace.enlarged.get(node.options.resources)):
            node.options = node.options._replace(resources=larger)
        if node.options.concurrencies or node.options.rates:  # Not `is_limited`: this runs for each call of `submit`.
            return (self.throttle or self._new_throttle()).lane_to_fill(node, history)
        return self.windows.lane_to_fill(node.options.resources)

    def _new_throttle(self) -> "Throttle":
        from .throttle import Throttle  # Most runs need none.

        self.throttle = Throttle(self.windows, self.earlier_starts, shares_slots=self._shares_slots)
        return self.throttle

    def _take_from_lanes(self) -> BatchRecord | None:
        return self.throttle.take(self.now) if self.throttle else self.windows.take()

    def _take_during_trial(self) -> BatchRecord | None:
        self._on_trial = [batch for batch in self._on_trial if batch.state is BatchState.QUEUED or batch.state in OUT]
        waiting = next((batch for batch in self._on_trial if batch.state is BatchState.QUEUED), None)
        limits = [batch.history.most_beside for batch in self._on_trial if batch.state in OUT or batch is waiting]
        if len(self.out()) > min(limits, default=math.inf):
            return None
        if waiting:
            return waiting if not self.throttle or self.throttle.allows(waiting, self.now) else None
        return self._take_from_lanes()


def _count_retries(failed: Sequence[Span], outcome: Outcome) -> dict[float, IndexSet]:
    """Use up a retry of each task that has one. Return their positions, by the pause that comes first."""
    by_pause: dict[float, IndexSet] = collections.defaultdict(IndexSet)
    for span in failed:
        node = span.node
        if not node.options.retries:
            break
        retried = node.retried = node.retried or {}
        for row, position in enumerate(span.positions, span.start):
            if outcome.failed[position] and (tries := retried.get(row, 0)) < node.options.retries:
                retried[row] = tries + 1
                pause = outcome.pauses.get(position, node.options.backoff * 2 ** min(tries, 60))
                by_pause[pause].add(position, position + 1)
    return by_pause

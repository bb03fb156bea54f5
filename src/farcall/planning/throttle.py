"""This module holds back the tasks that have a `concurrency` or a `rate`, until those allow them to start.

Only the client sees the whole run, so both limits are kept here, and a worker starts what it gets at once. Such tasks
wait in lanes of their own, so that they hold up no others.
"""

import collections
import heapq
import math
import weakref
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from ..backends.base import Demand
from ..protocol.batches import Report
from ..protocol.resources import Amounts
from ..work.limits import Concurrency, Rate
from ..work.nodes import Node
from .batches import BatchRecord, BatchState
from .lanes import Lane
from .losses import History
from .windows import Windows

# Starts are spread evenly, but those of so many seconds may be made up for together.
_CATCHING_UP = 0.05


class Tokens:
    """These are the tokens of one rate, of which each start needs one.

    A batch may wait for a long time, in a queue or for its imports, and its tasks then start together with later ones.
    So a token is not free again a period after it was taken, but a period after its task is known to have started.
    """

    def __init__(self, rate: Rate) -> None:
        self._free, self._period, self._spacing = rate.starts, rate.period, rate.period / rate.starts
        # A heap of the times at which some tokens are free again, each with how many.
        self._returning: list[tuple[float, int]] = []
        self._next_start = -math.inf

    @property
    def next_due(self) -> float:
        """This is when a token can next be taken. It is infinite if that depends on news from a worker."""
        if self._free:
            return self._next_start
        return max(self._next_start, self._returning[0][0]) if self._returning else math.inf

    def available(self, now: float) -> int:
        while self._returning and self._returning[0][0] <= now:
            self._free += heapq.heappop(self._returning)[1]
        if now < self._next_start:
            return 0
        return min(self._free, 1 + int(min(now - self._next_start, _CATCHING_UP) / self._spacing))

    def follow(self, earlier_start: float) -> None:
        """Keep the spacing after a start in an earlier run."""
        self._next_start = max(self._next_start, earlier_start + self._spacing)

    def take(self, count: int, now: float) -> None:
        self._free -= count
        self._next_start = max(self._next_start, now - _CATCHING_UP) + count * self._spacing

    def used(self, count: int, when: float) -> None:
        """Note that the tasks with these tokens have started, at this time or before."""
        heapq.heappush(self._returning, (when + self._period, count))

    def unused(self, count: int) -> None:
        self._free += count
        self._next_start -= count * self._spacing


class _Limits(NamedTuple):
    """This is what the tasks of one lane have in common."""

    resources: Amounts
    concurrencies: tuple[Concurrency, ...]
    rates: tuple[Rate, ...]
    is_concurrent: bool


class Throttle:
    """The throttle has the lanes of limited tasks, and counts what their batches have taken of each limit.

    If the engine `shares_slots`, a concurrent task is a batch of its own, and needs no place in a window.
    `earlier_starts` has, by name, the last time at which an earlier run may have started such a task.
    """

    def __init__(self, windows: Windows, earlier_starts: Mapping[str, float], *, shares_slots: bool) -> None:
        self._windows, self._earlier_starts, self._shares_slots = windows, earlier_starts, shares_slots
        # Those that have work, in the order of their turns.
        self.lanes: collections.OrderedDict[_Limits, Lane] = collections.OrderedDict()
        # By concurrency: how many batches are out, and how many tasks of an earlier run still run.
        self.running: collections.Counter[Concurrency] = collections.Counter()
        self._adopted: collections.Counter[Concurrency] = collections.Counter()
        self._tokens: weakref.WeakKeyDictionary[Rate, Tokens] = weakref.WeakKeyDictionary()
        self._is_its_turn = False
        # The batches that are out, and those among them that are not known to have started all their tasks.
        self._out: set[BatchRecord] = set()
        self._starting: set[BatchRecord] = set()
        # As of the last `take`: when a rate next allows a start, and the rate that alone holds work back, if any.
        self.next_due = math.inf
        self.binding_rate: Rate | None = None

    def lane_to_fill(self, node: Node, history: History | None) -> Lane:
        options = node.options
        for rate in options.rates:
            tokens = self._tokens.get(rate) or self._tokens.setdefault(rate, Tokens(rate))
            tokens.follow(self._earlier_starts.get(node.name, -math.inf))
        limits = _Limits(options.resources, options.concurrencies, options.rates, self._is_concurrent(node, history))
        if limits not in self.lanes:
            self.lanes[limits] = Lane()
        return self.lanes[limits]

    def take(self, now: float) -> BatchRecord | None:
        """Return the next batch, limited or not, that may start. The two kinds take turns."""
        if self._is_its_turn:
            batch = self._take_limited(now) or self._windows.take()
        else:
            batch = self._windows.take() or self._take_limited(now)
        if batch:
            self._is_its_turn = not batch.options.is_limited
        return batch

    def take_lanes_of(self, request: Amounts) -> list[Lane]:
        """Give up the lanes of a request, whose work is to have a larger one."""
        return [self.lanes.pop(limits) for limits in list(self.lanes) if limits.resources == request]

    def allows(self, batch: BatchRecord, now: float) -> bool:
        """Say whether a batch that waits in no lane may start."""
        has_tokens = all(self._tokens[rate].available(now) for rate in batch.options.rates)
        return has_tokens and self._room(batch.options.concurrencies) > 0

    def charge(self, batch: BatchRecord, now: float) -> None:
        """Count a batch that is being started. It runs one task at a time."""
        batch.is_concurrent = self._is_concurrent(batch.node, batch.history)
        self._out.add(batch)
        for concurrency in batch.options.concurrencies:
            self.running[concurrency] += 1
        for rate in batch.options.rates:
            self._tokens[rate].take(batch.count, now)
            self._starting.add(batch)

    def heard(self, batch: BatchRecord, report: Report, now: float) -> None:
        """Take in a worker's word, which may say when the last task of a batch has started."""
        is_the_last = report.row == batch.count - 1 or bool(report.outcome and report.outcome.final)
        if batch in self._starting and is_the_last and report.since_call is not None:
            self._starting.remove(batch)
            for rate in batch.options.rates:
                self._tokens[rate].used(batch.count, now - report.since_call)

    def close(self, batch: BatchRecord, now: float) -> None:
        """Settle the account of a batch of which no further news counts.

        It counts against its concurrency until it is committed, so that a kill cannot cost more results than that.
        """
        if batch in self._starting:
            self._starting.remove(batch)
            for rate in batch.options.rates:
                if batch.state is BatchState.PREPARING:
                    self._tokens[rate].unused(batch.count)
                else:
                    self._tokens[rate].used(batch.count, now)
        if batch in self._out and not batch.uncommitted:
            self._out.remove(batch)
            for concurrency in batch.options.concurrencies:
                self.running[concurrency] -= 1
                if not self.running[concurrency]:
                    del self.running[concurrency]

    def count_adopted(self, nodes: Iterable[Node]) -> None:
        """Take in the node of each task that an earlier run has started, and that this one waits for."""
        self._adopted = collections.Counter(limit for node in nodes for limit in node.options.concurrencies)

    def demands(self) -> list[Demand]:
        """Return the waiting work that needs slots, as far as its limits would let it use them."""
        demands = []
        for limits, lane in self.lanes.items():
            demand = lane.demand(limits.resources, self._windows.timing)
            most = min(demand.batches, self._room(limits.concurrencies))
            if demand.expected:
                most = min([most, *(demand.expected * rate.starts // rate.period for rate in limits.rates)])
            if most > 0 and not limits.is_concurrent:
                demands.append(demand._replace(batches=int(most), seconds=demand.seconds * most / demand.batches))
        return demands

    def _is_concurrent(self, node: Node, history: History | None) -> bool:
        """Say whether a task with this history runs beside others in one process."""
        return self._shares_slots and node.options.may_share_a_process and not (history and history.must_run_alone)

    def _room(self, concurrencies: Iterable[Concurrency]) -> float:
        """Return how many more batches these allow."""
        return min((each.most - self.running[each] - self._adopted[each] for each in concurrencies), default=math.inf)

    def _take_limited(self, now: float) -> BatchRecord | None:
        """Return the next batch that its limits allow, and for which its window has room."""
        self.next_due, self.binding_rate = math.inf, None
        batch, visited = None, []
        for limits, lane in self.lanes.items():
            visited.append(limits)
            if batch := self._take_from(lane, limits, now):
                break
        for limits in visited:
            if self.lanes[limits].has_work:
                self.lanes.move_to_end(limits)
            else:
                del self.lanes[limits]
        return batch

    def _take_from(self, lane: Lane, limits: _Limits, now: float) -> BatchRecord | None:
        lane.skip_what_has_ended()
        if not lane.has_work or self._room(limits.concurrencies) <= 0:
            return None
        lane.slots = self._windows.lane(limits.resources).slots
        busy = 0 if limits.is_concurrent else self._windows.window_of[limits.resources].busy
        most = 1 if limits.is_concurrent else math.inf
        for rate in limits.rates:
            tokens = self._tokens[rate]
            most = min(most, tokens.available(now))
            if not most:
                self.next_due = min(self.next_due, tokens.next_due)
                if busy < lane.slots:
                    self.binding_rate = rate
                return None
        return lane.take(busy, self._windows.timing, most)

"""Forms batches from the ready work of one resource request."""

import collections
import itertools
import math
from typing import Generic, NamedTuple

from .assignments import Assignment
from .graph import first_urgent
from .intervals import Run
from .nodes import S, Stage, State, T, Task
from .pacing import MOST_BYTES, Timing
from .resources import Amounts

_MOST_RUNS = 2048
_MOST_CALLS = 5000
_MOST_CANDIDATES = 16


class Backlog(NamedTuple):
    """Ready work: how much, and how long its longest task is said to take and has taken."""

    batches: int
    seconds: float
    duration: float
    expected: float


class Lane(Generic[T, S]):
    """The ready work of one request, of which the workers can run `slots` batches at once."""

    def __init__(self, resources: Amounts, slots: int) -> None:
        self.resources, self.slots = resources, slots
        # Its batches that count against its window, and whether a worker has ever taken one.
        self.in_window = 0
        self.answered = False
        self.again: collections.deque[Assignment[T, S]] = collections.deque()
        # Tasks that had to wait go first: finishing a chain frees its intermediate results.
        self.unblocked: collections.deque[Task[T, S]] = collections.deque()
        self.independent: collections.deque[Task[T, S]] = collections.deque()
        # Stages that may have ready rows, and those among them that somebody may be waiting for.
        self.stages: collections.OrderedDict[Stage[T, S], None] = collections.OrderedDict()
        self._urgent: collections.OrderedDict[Stage[T, S], None] = collections.OrderedDict()
        self._tasks_turn = False

    @property
    def has_work(self) -> bool:
        return bool(self.again or self.unblocked or self.independent or self.stages)

    def clear(self) -> None:
        for waiting in self.again, self.unblocked, self.independent, self.stages, self._urgent:
            waiting.clear()

    def add_stage(self, stage: Stage[T, S]) -> None:
        self.stages[stage] = None
        if stage.urgent:
            self._urgent[stage] = None

    def take(self, busy: int, timing: Timing) -> Assignment[T, S] | None:
        """The next batch, given that `busy` others compete for the same slots."""
        slots = max(1, self.slots)
        if busy >= 2 * slots:
            return None
        if self.again:
            return self.again.popleft()
        # A second batch per slot hides the engine's latency. Long tasks gain nothing by it, and could not be cancelled.
        longest = math.inf if busy < slots else timing.batch_seconds
        self._tasks_turn = not self._tasks_turn
        if self._tasks_turn:
            return self._take_tasks(busy, timing, longest) or self._take_rows(timing, longest)
        return self._take_rows(timing, longest) or self._take_tasks(busy, timing, longest)

    def backlog(self, timing: Timing) -> Backlog:
        """A task that was never measured counts as long."""
        waiting = len(self.unblocked) + len(self.independent)
        sample = list(itertools.islice(itertools.chain(self.unblocked, self.independent), 100))
        loads: list[tuple[float, Task[T, S] | Stage[T, S]]] = [(waiting / len(sample), task) for task in sample]
        loads += [(stage.ready.size, stage) for stage in self.stages if stage.ready]
        loads += [(again.count, again.span_at(0).node) for again in self.again]
        batches = sum(count * min(1, node.pace.seconds / timing.batch_seconds) for count, node in loads)
        seconds = sum(n * (node.pace.seconds if node.pace.sample else node.policy.duration or 10) for n, node in loads)
        duration = max((node.policy.duration for _, node in loads), default=0)
        return Backlog(math.ceil(batches), seconds, duration, max((node.pace.longest for _, node in loads), default=0))

    def _take_tasks(self, busy: int, timing: Timing, longest: float) -> Assignment[T, S] | None:
        queue = self.unblocked or self.independent
        if not queue:
            return None
        share = math.ceil(len(queue) / max(1, self.slots - busy))
        taken: list[Task[T, S]] = []
        seconds = size = 0.0
        while queue and share and len(taken) < _MOST_CALLS:
            task = queue[0]
            if task.state is not State.READY:
                queue.popleft()
                continue
            if task.pace.seconds > longest:
                break
            if taken and (task.policy.fresh or task.policy != taken[0].policy):
                break
            # A chain goes along with its head, and so costs one round trip, not one for each link.
            link: Task[T, S] | None = task
            while link and len(taken) < _MOST_CALLS:
                seconds += link.pace.seconds
                size += link.weight + link.pace.bytes
                if taken and (seconds > timing.batch_seconds or size > MOST_BYTES):
                    break
                link.state = State.RUNNING
                taken.append(link)
                link = _only_follower(link) if link.dependents else None
            if task.state is State.READY:
                break
            queue.popleft()
            share -= 1
        if not taken:
            return None if queue else self._take_tasks(busy, timing, longest)
        return Assignment(taken[0].policy, taken)

    def _next_stage(self, longest: float) -> tuple[Stage[T, S], Run | None] | None:
        """A stage, and its rows that somebody waits for. It looks at only a few, however many there are."""
        while self._urgent and not first_urgent(first := next(iter(self._urgent)), first.ready):
            del self._urgent[first]
        while self.stages and not (first := next(iter(self.stages))).ready:
            del self.stages[first]
        for stage in itertools.islice(self._urgent, _MOST_CANDIDATES):
            if stage.pace.seconds <= longest and (wanted := first_urgent(stage, stage.ready)):
                return stage, wanted
        for stage in itertools.islice(self.stages, _MOST_CANDIDATES):
            # Downstream first, so that results are used and freed as they come.
            while stage.consumers and (later := next(filter(self._has_ready, stage.consumers), None)):
                stage = later
            if stage.ready and stage.pace.seconds <= longest:
                return stage, None
        return None

    def _has_ready(self, stage: Stage[T, S]) -> bool:
        return stage in self.stages and bool(stage.ready)

    def _take_rows(self, timing: Timing, longest: float) -> Assignment[T, S] | None:
        if not (self.stages and (found := self._next_stage(longest))):
            return None
        chosen, wanted = found
        # Rows that are still blocked count: splitting what is ready at each stage would end in crumbs.
        available = wanted[1] - wanted[0] if wanted else chosen.ready.size + chosen.blocked.size
        count = chosen.pace.batch_size(
            min(available, chosen.ready.size), available, max(1, self.slots), chosen.weight, timing
        )
        runs = chosen.ready.take(1 if chosen.policy.fresh else count, *(wanted or (0, chosen.size)), _MOST_RUNS)
        self.stages.pop(chosen, None)
        if chosen.ready:
            self.stages[chosen] = None
        else:
            self._urgent.pop(chosen, None)
        return Assignment(chosen.policy, stage=chosen, runs=runs)


def _only_follower(task: Task[T, S]) -> Task[T, S] | None:
    follower = task.dependents[0]
    if len(task.dependents) > 1 or not isinstance(follower, Task) or task.policy.fresh or task.is_redone:
        return None
    ready_after = follower.state is State.WAITING and follower.waiting == 1
    return follower if ready_after and follower.policy == task.policy else None

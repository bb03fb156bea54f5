"""Forms batches from the ready work of one resource request."""

import collections
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from .graph import first_urgent
from .intervals import Run
from .nodes import Policy, Stage, State, Task
from .pacing import MOST_BYTES

_MOST_RUNS = 2048
_MOST_CALLS = 5000


class Span(NamedTuple):
    """Consecutive rows of a stage, or one task, and where they sit in their batch."""

    position: int
    node: Any
    start: int
    stop: int


class Assignment:
    """The work of one batch: some tasks, or some runs of one stage."""

    def __init__(
        self, policy: Policy, tasks: Sequence[Task] = (), stage: Stage | None = None, runs: Sequence[Run] = ()
    ):
        self.policy, self.tasks, self.stage, self.runs = policy, tasks, stage, runs
        self.count = len(tasks) + sum([stop - start for start, stop in runs])
        self.attempt = 0
        # Positions before `settled` are accounted for, and those from `kept` on were handed back.
        self.settled, self.kept = 0, self.count
        # How often this work was lost, and how much of that counts against a task that was alone.
        self.losses, self.blame = 0, 0.0
        self.work: Any = None

    def spans(self, first: int, last: int) -> Iterator[Span]:
        if self.stage is None:
            for position in range(first, last):
                yield Span(position, self.tasks[position], 0, 1)
        position = 0
        for start, stop in self.runs:
            low, high = max(first, position), min(last, position + stop - start)
            if low < high:
                yield Span(low, self.stage, start + low - position, start + high - position)
            position += stop - start

    def part(self, first: int, last: int) -> "Assignment":
        runs = [(span.start, span.stop) for span in self.spans(first, last)] if self.stage else ()
        part = Assignment(self.policy, self.tasks[first:last], self.stage, runs)
        part.losses, part.blame = self.losses, self.blame if self.count == 1 else 0
        return part


class Lane:
    def __init__(self, resources: tuple[tuple[str, float], ...]) -> None:
        self.resources = resources
        # How many of its batches the workers can run at once.
        self.slots = 1
        self.in_flight = 0
        # Whether a worker has ever taken one of its batches.
        self.answered = False
        self.again: collections.deque[Assignment] = collections.deque()
        # Tasks that had to wait go first: finishing a chain frees its intermediate results.
        self.unblocked: collections.deque[Task] = collections.deque()
        self.independent: collections.deque[Task] = collections.deque()
        self.stages: dict[Stage, None] = {}
        self._tasks_turn = False

    @property
    def has_work(self) -> bool:
        return bool(self.again or self.unblocked or self.independent or self.stages)

    def take(self, box: float, overhead: float) -> Assignment | None:
        slots = max(1, self.slots)
        if self.in_flight >= 2 * slots:
            return None
        if self.again:
            return self.again.popleft()
        # A second batch per slot hides the engine's latency. Long tasks gain nothing by it, and could not be cancelled.
        longest = math.inf if self.in_flight < slots else box
        self._tasks_turn = not self._tasks_turn
        if self._tasks_turn:
            return self._take_tasks(box, longest) or self._take_rows(box, overhead, longest)
        return self._take_rows(box, overhead, longest) or self._take_tasks(box, longest)

    def backlog(self, box: float) -> tuple[int, float]:
        """Batches and seconds of ready work. A task that was never measured counts as long."""
        waiting = len(self.unblocked) + len(self.independent)
        sample = list(itertools.islice(itertools.chain(self.unblocked, self.independent), 100))
        loads = [(waiting / len(sample), task.pace.seconds) for task in sample]
        loads += [(stage.ready.size, stage.pace.seconds) for stage in self.stages]
        batches = sum(count * min(1, seconds / box) for count, seconds in loads)
        return math.ceil(batches), sum(count * (seconds if seconds < math.inf else 10) for count, seconds in loads)

    def _take_tasks(self, box: float, longest: float) -> Assignment | None:
        queue = self.unblocked or self.independent
        if not queue:
            return None
        share = math.ceil(len(queue) / max(1, self.slots - self.in_flight))
        taken: list[Task] = []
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
            link: Task | None = task
            while link and len(taken) < _MOST_CALLS:
                seconds += link.pace.seconds
                size += link.weight + link.pace.bytes
                if taken and (seconds > box or size > MOST_BYTES):
                    break
                link.state = State.RUNNING
                taken.append(link)
                link = _only_follower(link) if link.dependents else None
            if task.state is State.READY:
                break
            queue.popleft()
            share -= 1
        if not taken:
            return None if queue else self._take_tasks(box, longest)
        return Assignment(taken[0].policy, taken)

    def _take_rows(self, box: float, overhead: float, longest: float) -> Assignment | None:
        chosen, window = None, None
        for stage in list(self.stages):
            if not stage.ready:
                del self.stages[stage]
            elif stage.pace.seconds <= longest:
                if window := first_urgent(stage, stage.ready):
                    chosen = stage
                    break
                # Downstream first, so that results are used and freed as they come.
                if not chosen and not any(consumer.ready and consumer in self.stages for consumer in stage.consumers):
                    chosen = stage
        if not chosen:
            return None
        # Rows that are still blocked count: splitting what is ready at each stage would end in crumbs.
        available = window[1] - window[0] if window else chosen.ready.size + chosen.blocked.size
        count = chosen.pace.batch_size(
            min(available, chosen.ready.size), available, max(1, self.slots), chosen.weight, box, overhead
        )
        runs = chosen.ready.take(1 if chosen.policy.fresh else count, *(window or (0, chosen.size)), _MOST_RUNS)
        del self.stages[chosen]
        if chosen.ready:
            self.stages[chosen] = None
        return Assignment(chosen.policy, stage=chosen, runs=runs)


def _only_follower(task: Task) -> Task | None:
    follower = task.dependents[0]
    if len(task.dependents) > 1 or not isinstance(follower, Task) or task.policy.fresh:
        return None
    ready_after = follower.state is State.WAITING and follower.waiting == 1
    return follower if ready_after and follower.policy == task.policy else None

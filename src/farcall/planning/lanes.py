"""This module forms batches from the ready work of one resource request."""

import collections
import itertools
import math

from ..backends.base import Demand
from ..protocol.batches import new_record
from ..protocol.resources import Amounts
from ..work.intervals import Interval
from ..work.nodes import READY, RUNNING, WAITING, Node, Span, Stage, Task
from ..work.options import TaskOptions
from .batches import BatchRecord, BatchState, renumbered
from .pacing import MOST_BYTES, Timing, batch_size
from .readiness import first_urgent

_MOST_INTERVALS = 2048
_MOST_CALLS = 5000
_MOST_CANDIDATES = 16


class Lane:
    """A lane is the queue of one resource request. Batches are formed only when one can be sent, so they stay apt.

    Nothing is ever searched for in a lane. A task that was cancelled, or a batch that has ended, is skipped when its
    turn comes.
    """

    def __init__(self) -> None:
        # How many of its batches the workers can run at once, and how many count against its window.
        self.slots = self.in_window = 0
        # Whether a worker has ever taken one.
        self.answered = False
        # Work that is sent again goes first, and stays together.
        self.again: collections.deque[BatchRecord] = collections.deque()
        # Tasks that had to wait go before others: finishing a chain frees its intermediate results.
        self.unblocked: collections.deque[Task] = collections.deque()
        self.independent: collections.deque[Task] = collections.deque()
        # Stages that may have ready rows, and those among them that somebody may be waiting for.
        self.stages: collections.OrderedDict[Stage, None] = collections.OrderedDict()
        self._urgent: collections.OrderedDict[Stage, None] = collections.OrderedDict()
        self._is_tasks_turn = False

    @property
    def has_work(self) -> bool:
        return bool(self.again or self.unblocked or self.independent or self.stages)

    def clear(self) -> None:
        for waiting in self.again, self.unblocked, self.independent, self.stages, self._urgent:
            waiting.clear()

    def skip_what_has_ended(self) -> None:
        """Drop what is first in turn and needs no batch any more, so that `has_work` tells whether anything does."""
        while self.again and self.again[0].state is not BatchState.QUEUED:
            self.again.popleft()
        for queue in self.unblocked, self.independent:
            while queue and queue[0].state is not READY:
                queue.popleft()
        while self.stages and not (first := next(iter(self.stages))).ready:
            del self.stages[first]

    def add_stage(self, stage: Stage) -> None:
        self.stages[stage] = None
        if stage.urgent:
            self._urgent[stage] = None

    def take(self, busy: int, timing: Timing, most: float = math.inf) -> BatchRecord | None:
        """Return the next batch, given that `busy` others compete for the same slots. A new one has at `most` tasks."""
        slots = max(1, self.slots)
        if busy >= 2 * slots:
            return None
        while self.again:
            if (batch := self.again.popleft()).state is BatchState.QUEUED:
                return batch
        # A second batch per slot hides the engine's latency. Long tasks gain nothing by it, and could not be cancelled.
        longest = math.inf if busy < slots else timing.batch_seconds
        self._is_tasks_turn = not (self._is_tasks_turn and self.stages)
        if self._is_tasks_turn:
            spans = self._take_tasks(busy, timing, longest, most) or self._take_rows(timing, longest, most)
        else:
            spans = self._take_rows(timing, longest, most) or self._take_tasks(busy, timing, longest, most)
        return BatchRecord(spans) if spans else None

    def demand(self, request: Amounts, timing: Timing) -> Demand:
        """Estimate the work that waits here. A task that was never measured counts as long."""
        waiting = len(self.unblocked) + len(self.independent)
        sample = list(itertools.islice(itertools.chain(self.unblocked, self.independent), 100))
        loads: list[tuple[float, Node]] = [(waiting / len(sample), task) for task in sample]
        loads += [(stage.ready.size, stage) for stage in self.stages if stage.ready]
        loads += [(batch.count, batch.node) for batch in self.again if batch.open]
        return Demand(
            dict(request),
            math.ceil(sum(count * min(1, node.pace.seconds / timing.batch_seconds) for count, node in loads)),
            sum(n * (node.pace.seconds if node.pace.sample else node.options.duration or 10) for n, node in loads),
            max((node.options.duration for _, node in loads), default=0),
            max((node.pace.longest for _, node in loads), default=0),
        )

    def _take_tasks(self, busy: int, timing: Timing, longest: float, most: float) -> list[Span]:
        """Take calls of `submit` until the batch is long or large enough, or has its share of them."""
        if not (queue := self.unblocked or self.independent):
            return []
        share, most = math.ceil(len(queue) / max(1, self.slots - busy)), min(most, _MOST_CALLS)
        taken: list[Span] = []
        seconds = size = 0.0
        options: TaskOptions | None = None
        while queue and share and len(taken) < most:
            task = queue[0]
            if task.state is not READY:
                queue.popleft()
                continue
            is_apart = options and (options.fresh or (task.options is not options and task.options != options))
            if is_apart or task.pace.seconds > longest:
                break
            options = task.options
            # A chain goes along with its head, and so costs one round trip, not one for each link.
            link: Task | None = task
            while link and len(taken) < most:
                seconds += link.pace.seconds
                size += link.weight + link.pace.bytes
                if taken and (seconds > timing.batch_seconds or size > MOST_BYTES):
                    break
                link.state = RUNNING
                taken.append(new_record(Span, (link, 0, 1, len(taken))))
                link = _only_follower(link) if link.dependents else None
            if task.state is READY:
                break
            queue.popleft()
            share -= 1
        return taken if taken or queue else self._take_tasks(busy, timing, longest, most)

    def _take_rows(self, timing: Timing, longest: float, most: float) -> list[Span]:
        if not (self.stages and (found := self._next_stage(longest))):
            return []
        stage, wanted = found
        # Rows that are still blocked count: splitting what is ready at each stage would end in crumbs.
        available = wanted[1] - wanted[0] if wanted else stage.ready.size + stage.blocked.size
        count = int(min(most, batch_size(stage, available, max(1, self.slots), timing)))
        taken = stage.ready.take(count, *(wanted or (0, stage.size)), _MOST_INTERVALS)
        self.stages.pop(stage, None)
        if stage.ready:
            self.stages[stage] = None
        else:
            self._urgent.pop(stage, None)
        return renumbered([Span(stage, *rows) for rows in taken])

    def _next_stage(self, longest: float) -> tuple[Stage, Interval | None] | None:
        """Return a stage, and its rows that somebody waits for. This looks at only a few, however many there are."""
        while self._urgent and not first_urgent(first := next(iter(self._urgent)), first.ready):
            del self._urgent[first]
        while self.stages and not (first := next(iter(self.stages))).ready:
            del self.stages[first]
        for stage in itertools.islice(self._urgent, _MOST_CANDIDATES):
            if stage.pace.seconds <= longest and (wanted := first_urgent(stage, stage.ready)):
                return stage, wanted
        for stage in itertools.islice(self.stages, _MOST_CANDIDATES):
            # Downstream first, so that results are used and freed as they come.
            while later := next((other for other in stage.consumers if other in self.stages and other.ready), None):
                stage = later
            if stage.ready and stage.pace.seconds <= longest:
                return stage, None
        return None


def _only_follower(task: Task) -> Task | None:
    """Return the task's one dependent, if that waits for nothing else and can share its batch."""
    follower = task.dependents[0] if len(task.dependents) == 1 else None
    if not isinstance(follower, Task) or task.options.fresh or task.is_redone:
        return None
    if follower.may_be_spared and follower.may_be_spared(follower.family):
        return None
    is_next = follower.state is WAITING and follower.unmet == 1
    return follower if is_next and follower.options == task.options else None

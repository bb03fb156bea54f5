"""The work of one batch."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import repeat
from typing import Generic, NamedTuple

from .intervals import Run
from .nodes import Policy, S, Stage, T, Task


class Span(NamedTuple, Generic[T, S]):
    """Consecutive rows of a stage, or one task, and where they sit in their batch."""

    position: int
    node: Task[T, S] | Stage[T, S]
    start: int
    stop: int

    @property
    def positions(self) -> range:
        return range(self.position, self.position + self.stop - self.start)


class Trouble(NamedTuple):
    """The first time that some work failed on a worker."""

    when: float
    attempt: int
    cause: str


class History(NamedTuple):
    """What workers have made of some work."""

    troubles: Mapping[str, Trouble] = {}
    # Those that would not start it since it last ran, and how often that happened.
    declined_by: frozenset[str] = frozenset()
    declines: int = 0
    # The longest time limit that has cut it short since it last made progress, and how long it had then run.
    lifetime: float = 0
    cut_after: float = 0
    # The files that must be restored before it is sent again.
    awaited_files: tuple[str, ...] = ()


class Assignment(Generic[T, S]):
    """Some tasks, or some runs of one stage."""

    history = History()

    def __init__(
        self,
        policy: Policy,
        tasks: Sequence[Task[T, S]] = (),
        stage: Stage[T, S] | None = None,
        runs: Sequence[Run] = (),
    ) -> None:
        self.policy, self.tasks, self.stage, self.runs = policy, tasks, stage, runs
        self.count = len(tasks) + sum([stop - start for start, stop in runs])
        self.attempt = 0
        # Positions before `settled` are accounted for, and those from `kept` on were handed back.
        self.settled, self.kept = 0, self.count
        # How often this work was lost, and how much of that counts against a task that was alone.
        self.losses, self.blame = 0, 0.0
        # How often the connection broke while this work was out, and how many batches may be out beside it.
        self.cuts, self.company = 0, 0

    def spans(self, first: int, last: int) -> Iterator[Span[T, S]]:
        if self.stage is None:
            fields = zip(range(first, last), self.tasks[first:last], repeat(0), repeat(1))
            yield from map(tuple.__new__, repeat(Span), fields)  # Much quicker than calling the class.
            return
        position = 0
        for start, stop in self.runs:
            low, high = max(first, position), min(last, position + stop - start)
            if low < high:
                yield Span(low, self.stage, start + low - position, start + high - position)
            position += stop - start

    def span_at(self, position: int) -> Span[T, S]:
        position = min(position, self.count - 1)
        return next(self.spans(position, position + 1))

    def part(self, first: int, last: int) -> "Assignment[T, S]":
        return self.only(list(self.spans(first, last)))

    def only(self, spans: Sequence[Span[T, S]]) -> "Assignment[T, S]":
        tasks = [span.node for span in spans if isinstance(span.node, Task)]
        part = Assignment(self.policy, tasks, self.stage, [span[2:] for span in spans] if self.stage else ())
        part.losses, part.blame = self.losses, self.blame if self.count == 1 else 0
        part.cuts, part.company, part.history = self.cuts, self.company, self.history
        return part

    def rest_in_parts(self, count: int) -> "list[Assignment[T, S]]":
        """What is neither settled nor handed back, in at most `count` parts."""
        step = max(1, -((self.settled - self.kept) // count))
        return [self.part(start, min(start + step, self.kept)) for start in range(self.settled, self.kept, step)]

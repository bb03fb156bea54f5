"""The parts of a task graph. Their `work` means nothing here: it is a `T` for a task, and an `S` for a stage."""

import enum
from collections.abc import Callable, Sequence
from typing import Generic, NamedTuple, TypeVar

from .causes import Cause, CauseByRow, Causes
from .expressions import Index
from .intervals import IndexSet, Run, RunMap
from .pacing import Pace
from .resources import Amounts

T = TypeVar("T")
S = TypeVar("S")

_FAR = 1 << 100


class Policy(NamedTuple):
    """How tasks are run. Only tasks of equal policy share a batch."""

    resources: Amounts = (("CPU", 1.0),)
    retries: int = 0
    timeout: float | None = None
    fresh: bool = False
    # The pickled classes of the exceptions that `retries` covers, if not all; and the pause before the first retry.
    retry_on: bytes = b""
    backoff: float = 0
    return_exceptions: bool = False
    # The seconds that a task needs on one worker, if the user has said.
    duration: float = 0
    # With a journal: whether an earlier result may be taken, and whether the files that it depends on count.
    reuse: bool = True
    check_files: bool = True
    # For libraries that start threads, if the task has stated its CPUs. Its request may come to hold more.
    threads: int = 0
    # Whatever else the caller needs to be the same throughout a batch.
    group: object = None
    # Set for a task that the caller runs for itself. That has a batch of its own.
    errand: object = None


class State(enum.Enum):
    WAITING, READY, RUNNING, DONE, FAILED = range(5)


class Rows(NamedTuple, Generic[T, S]):
    """Some rows of a stage, as the need of another task."""

    stage: "Stage[T, S]"
    indices: Sequence[int]

    @property
    def work(self) -> S:
        return self.stage.work


class Waiter(Generic[T, S]):
    """Waits until all its needs are done, or one has failed."""

    __slots__ = ("cause", "needs", "state", "waiting")

    def __init__(self, needs: "Sequence[Task[T, S] | Rows[T, S]]") -> None:
        self.needs = needs
        self.waiting = 0
        self.state = State.WAITING
        self.cause: Cause | None = None


class Watch(Waiter[T, S]):
    """Somebody outside the graph, who is called back when the wait is over, for better or worse."""

    __slots__ = ("then",)

    def __init__(self, needs: "Sequence[Task[T, S] | Rows[T, S]]", then: Callable[[], object]) -> None:
        super().__init__(needs)
        self.then = then


class Task(Waiter[T, S]):
    """One call. It is RUNNING from when it is put in a batch until its end is known and recorded."""

    __slots__ = ("__weakref__", "dependents", "is_redone", "pace", "policy", "retried", "weight", "work")

    def __init__(
        self, needs: "Sequence[Task[T, S] | Rows[T, S]]", policy: Policy, pace: Pace, work: T, weight: int = 0
    ) -> None:
        Waiter.__init__(self, needs)
        self.policy, self.pace, self.work = policy, pace, work
        # Bytes of its own arguments.
        self.weight = weight
        self.dependents: list[Waiter[T, S]] = []
        self.retried = 0
        # Its result was lost. The new one must be checked before any other task gets it.
        self.is_redone = False


class Gate(Waiter[T, S]):
    """What every row of a stage needs, or what one row does."""

    __slots__ = ("row", "stage")

    def __init__(self, needs: "Sequence[Task[T, S] | Rows[T, S]]", stage: "Stage[T, S]", row: int | None) -> None:
        super().__init__(needs)
        self.stage, self.row = stage, row


class Verdict(enum.Enum):
    """What holds for a run of rows, from best to worst. MIXED and TAINTED runs must be split to say more."""

    READY, MIXED, BLOCKED, TAINTED = range(4)


class Link(Generic[T, S]):
    """Row i needs `upstream[start(i)]` or, given `stop`, the slice between the two, clipped."""

    def __init__(self, upstream: "Stage[T, S]", start: Index, stop: Index | None = None, step: int = 1) -> None:
        self.upstream, self.start, self.stop, self.step = upstream, start, stop, step

    @property
    def size(self) -> int:
        return self.start.size

    def hull(self, start: int, stop: int) -> Run:
        """Upstream rows that hold all that these rows need."""
        low, high = self.start.bounds(start, stop)
        high = high + 1 if self.stop is None else self.stop.bounds(start, stop)[1]
        return max(0, low), max(0, min(high, self.upstream.size))

    def windows(self, start: int, stop: int) -> list[range]:
        assert self.stop is not None
        size = self.upstream.size
        pairs = zip(self.start.values(start, stop), self.stop.values(start, stop), strict=True)
        return [range(max(0, low), max(0, min(high, size)), self.step) for low, high in pairs]

    def affected(self, low: int, high: int) -> list[Run]:
        """Runs that hold every row that needs one of the upstream rows low..high."""
        if self.stop is None:
            return self.start.preimage(low, high)
        begun = IndexSet()
        for run in self.start.preimage(-_FAR, high):
            begun.add(*run)
        return [run for reaching in self.stop.preimage(low + 1, _FAR) for run in begun.within(*reaching)]

    def judge(self, start: int, stop: int) -> Verdict | Causes:
        upstream = self.upstream
        low, high = self.hull(start, stop)
        if upstream.done.covers(low, high):
            return Verdict.READY
        tainted = upstream.failed.meets(low, high)
        if self.stop is None:
            if tainted:
                entry = upstream.causes.at(low)
                if not (entry and high <= entry[1] and upstream.failed.covers(low, high)):
                    return Verdict.TAINTED
                return entry[2].through(self.start.at) if isinstance(entry[2], CauseByRow) else entry[2]
            return Verdict.MIXED if upstream.done.meets(low, high) else Verdict.BLOCKED
        if self.step > 1:
            if stop - start == 1:
                return upstream.judge(range(low, high, self.step))
        else:
            # What all of these rows need.
            core = (
                max(0, self.start.bounds(start, stop)[1]),
                min(self.stop.bounds(start, stop)[0], upstream.size),
            )
            if tainted and upstream.failed.meets(*core):
                return upstream.cause_at(upstream.failed.within(*core, most=1)[0][0])
            if not tainted and not upstream.done.covers(*core):
                return Verdict.BLOCKED
        if tainted:
            return Verdict.TAINTED
        none_empty = self._none_empty(start, stop)
        return Verdict.BLOCKED if none_empty and not upstream.done.meets(low, high) else Verdict.MIXED

    def _none_empty(self, start: int, stop: int) -> bool:
        assert self.stop is not None
        return (
            (self.stop - self.start).bounds(start, stop)[0] > 0
            and self.stop.bounds(start, stop)[0] > 0
            and self.start.bounds(start, stop)[1] < self.upstream.size
        )


class Stage(Generic[T, S]):
    """An array of tasks. Each row is blocked, unscreened, ready, done or failed; or else it is running."""

    def __init__(self, size: int, policy: Policy, links: Sequence[Link[T, S]], work: S) -> None:
        self.size, self.policy, self.links, self.work = size, policy, links, work
        self.pace = Pace()
        # Bytes of input that a row brings along, roughly.
        self.weight = 0.0
        self.gate: Gate[T, S] | None = None
        self.row_gates: dict[int, Gate[T, S]] = {}
        # Whether rows that become ready are first offered to the caller, who may know their results.
        self.screening = False
        self.blocked = IndexSet(0, size)
        self.unscreened, self.ready, self.done, self.failed = IndexSet(), IndexSet(), IndexSet(), IndexSet()
        # An entry may also span rows that have not failed.
        self.causes: RunMap[Causes] = RunMap()
        # Blocked rows that may no longer be; rows whose own gate is shut; rows that somebody waits for.
        self.dirty, self.held, self.urgent = IndexSet(0, size), IndexSet(), IndexSet()
        # Unfinished stages that link to this one.
        self.consumers: dict[Stage[T, S], None] = {}
        # By row: who waits for it, as the position in which of its needs.
        self.parked: dict[int, list[tuple[Waiter[T, S], Sequence[int], int]]] = {}
        self.retried: dict[int, int] = {}

    @property
    def finished(self) -> bool:
        return self.done.size + self.failed.size == self.size

    def cause_at(self, row: int) -> Cause:
        entry = self.causes.at(row)
        assert entry
        return entry[2].at(row)

    def first_not_done(self, indices: Sequence[int], position: int = 0) -> int:
        """The first position, from `position` on, of an index that is not done; else the length."""
        while position < len(indices):
            row = indices[position]
            gap = self.done.next_gap(row)
            if gap == row:
                return position
            position += -((row - gap) // indices.step) if isinstance(indices, range) and indices.step > 0 else 1
        return len(indices)

    def judge(self, indices: range) -> Verdict | Cause:
        for low, high in self.failed.within(indices.start, indices.stop):
            row = low + (indices.start - low) % indices.step
            if row < high:
                return self.cause_at(row)
        return Verdict.READY if self.first_not_done(indices) == len(indices) else Verdict.BLOCKED

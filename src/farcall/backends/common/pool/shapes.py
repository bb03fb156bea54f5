"""The kinds of job that a run has, and what is learned about each."""

import abc
import collections
import dataclasses
import math
import shlex
import time

from ....protocol.resources import describe
from ..spool.job import LEAST_CPU
from .dialect import Totals, Way, Words

# The time limit of a job for tasks of unknown length.
DEFAULT_TIME = 4 * 3600
# That of the longest job, where the site has no limit.
UNLIMITED_TIME = 7 * 86400
_REFUSAL_SECONDS = 60
_LONG_PAUSE = 900


@dataclasses.dataclass(eq=False)
class Shape:
    """A kind of job, with what has been learned about it. Its jobs may differ in length."""

    name: str
    # What each job is given at least.
    totals: Totals
    users: Words
    # The ways to ask for such a job. The first is in use.
    ways: collections.deque[Way]
    # The time limit of all its jobs, if the user has fixed one.
    stated_time: float | None = None
    # The site is known to take jobs of the first length, and to take none over the second.
    accepted_time: float = 0
    longest_time: float = math.inf
    limited_by: str = ""
    # The least of each resource that its tasks ask for, and what its latest job got.
    least: Totals = dataclasses.field(default_factory=dict)
    given: Totals = dataclasses.field(default_factory=dict)
    # What its last two jobs took to start, where that was much of their time.
    slow_starts: tuple[float, float] = (0, 0)
    # How long its last few jobs were queued.
    waits: collections.deque[float] = dataclasses.field(default_factory=lambda: collections.deque(maxlen=8))
    # How long a task had run when the end of its job cut it off.
    cut_after: float = math.inf
    # When its latest batch came, and the first since a long pause; and the `duration=` of its latest kinds of batch.
    ordered_at: float = -math.inf
    in_use_since: float = math.inf
    durations: collections.deque[float] = dataclasses.field(default_factory=lambda: collections.deque(maxlen=64))
    _refusal: tuple[float, str] = (-math.inf, "")

    def __str__(self) -> str:
        return f"{{{describe(sorted(self.totals.items()))}}}"

    @property
    def refusal(self) -> str:
        """Why the scheduler lately would not run such a job."""
        return self._refusal[1] if time.monotonic() < self._refusal[0] else ""

    @property
    def longest_task(self) -> float:
        return self.longest_time - min(self.slow_starts)

    @property
    def queue_wait(self) -> float:
        return max(self.waits, default=0)

    def note_batch(self, duration: float) -> None:
        now = time.monotonic()
        if now > self.ordered_at + _LONG_PAUSE:
            self.in_use_since = now
        self.ordered_at = now
        if duration not in self.durations:
            self.durations.append(duration)

    def refuse(self, scheduler: str, words: str) -> None:
        given = f", with your options {shlex.join(self.users)}" if self.users else ""
        self._refusal = time.monotonic() + _REFUSAL_SECONDS, f"{scheduler} refuses a job for {self}{given}: {words}"

    def limit_time(self, longest: float, words: str) -> None:
        self.longest_time, self.accepted_time, self.limited_by = longest, min(self.accepted_time, longest), words

    def slots(self, totals: Totals | None = None) -> int:
        """Return how many of its smallest batches fit these totals, or else fit its next job."""
        totals = totals or self.given or self.ways[0].totals
        least = {**self.least, "CPU": max(self.least.get("CPU", 1), LEAST_CPU)}
        return max(1, min(int(totals[name] / amount + 1e-9) for name, amount in least.items()))


class Shapes(abc.ABC):
    """The shapes of one run. It is safe from any thread."""

    def __init__(self) -> None:
        self.by_name: dict[str, Shape] = {}

    @abc.abstractmethod
    def of(self, request: Totals, duration: float = 0) -> Shape:
        """Return the shape for a request. Raise `ResourceError` if there is none that would start."""

    @abc.abstractmethod
    def allowed_time(self, shape: Shape, seconds: float) -> float:
        """Return the time limit for a job that would like so many seconds. It may have to ask the scheduler."""

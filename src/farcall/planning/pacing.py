"""How many tasks fit in a batch, from what earlier ones took."""

import math
from typing import NamedTuple

from .resources import Amounts

MOST_TASKS = 400_000
# Bytes of inputs, and of results, that a batch aims to stay under.
MOST_BYTES = 4 << 20
_FASTEST = 1e-8
_BATCHES_PER_SECOND = 1000


class Timing(NamedTuple):
    """Of an engine: how long a batch of short tasks should run, and what it costs beyond its tasks."""

    batch_seconds: float
    overhead: float

    def for_slots(self, slots: int) -> "Timing":
        """On a large cluster batches are longer, so that one client can keep every slot supplied."""
        return self._replace(batch_seconds=max(self.batch_seconds, slots / _BATCHES_PER_SECOND))


class Pace:
    """What the tasks of one function or stage have lately taken."""

    __slots__ = ("bytes", "enlarged", "longest", "sample", "seconds")

    def __init__(self) -> None:
        # Per task, and how many tasks were last measured.
        self.seconds = math.inf
        self.bytes = self.longest = 0.0
        self.sample = 0
        # For each request that proved too small, the one to use instead.
        self.enlarged: dict[Amounts, Amounts] = {}

    def observe(self, seconds: float, size: float, sample: int = 1) -> None:
        """A speed-up may be luck, so it counts by half, on a log scale, unless far more tasks showed it."""
        seconds = max(seconds, _FASTEST)
        doubtful = seconds < self.seconds and sample < 16 * self.sample
        self.seconds = math.sqrt(seconds * self.seconds) if doubtful else seconds
        self.bytes, self.sample, self.longest = size, sample, max(self.longest, seconds)

    def batch_size(self, ready: int, available: int, slots: int, weight: float, timing: Timing) -> int:
        # Unmeasured tasks go alone, unless they are so many that a slow one holds back no noticeable share of them.
        timely = timing.batch_seconds / self.seconds if self.sample else min(ready / slots / 1000, 256)
        fitting = min(timely, MOST_BYTES / max(1.0, weight, self.bytes), MOST_TASKS)
        # The last tasks are spread over all slots, but not so thinly that the batches cost more than the tasks.
        share = max(available / slots, 4 * timing.overhead / self.seconds)
        return max(1, min(int(fitting), math.ceil(share)))

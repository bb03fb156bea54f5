"""How many jobs each shape should have."""

import math
import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeVar

from ..common.spool.exchange import Ticket
from ..common.spool.messages import Terms
from .fleet import SlurmJob
from .shapes import Shape

K = TypeVar("K")

# What one more job is taken to cost, in seconds of the whole run's time.
_PRICE = 0.5
_FIRST_QUEUED, _MOST_QUEUED = 4, 100
_LONG_QUEUE_SECONDS = 30
_UNMEASURED_SECONDS = 10


class Load(NamedTuple):
    """Work that waits for jobs of one shape."""

    batches: float = 0
    seconds: float = 0
    # The time that a job must have left for the longest of it.
    needs: float = 0

    def plus(self, other: "Load") -> "Load":
        return Load(self.batches + other.batches, self.seconds + other.seconds, max(self.needs, other.needs))

    def less_one(self) -> "Load":
        return Load(self.batches - 1, self.seconds * (1 - 1 / self.batches), self.needs) if self.batches > 1 else Load()


class Need:
    """One shape's work and jobs, at one moment."""

    def __init__(self, shape: Shape, jobs: Sequence[SlurmJob], orders: Sequence[Ticket], backlog: Load | None) -> None:
        self._shape, self._now = shape, time.monotonic()
        self._jobs = [job for job in jobs if not job.is_leaving and not job.listing.is_over]
        self._waiting = [order for order in orders if not order.job]
        self.busy = {order.job for order in orders if order.job}
        self.load = backlog or Load()
        for order in self._waiting:
            self.load = self.load.plus(Load(1, order.terms.seconds or _UNMEASURED_SECONDS, order.terms.seconds))
        self._avoided = Terms({}, 0, {name for order in self._waiting for name in order.terms.avoid})
        self._doubted = {order.terms.doubted for order in self._waiting}
        self.useful = list(filter(self._can_take_more, self._jobs))
        self.starting = [job for job in self.useful if not job.offer]
        self.wanted = 0 if shape.refusal else self._jobs_wanted(orders)

    def spare(self, quota: int) -> list[SlurmJob]:
        """The jobs beyond a quota, those that are the least loss first."""
        ranked = sorted(self.useful, key=lambda job: (job.id not in self.busy, not job.offer, job.is_queued))
        useful = set(self.useful)
        return [*(job for job in self._jobs if job not in useful), *reversed(ranked[quota:])]

    def may_queue(self, cap: float) -> int:
        """Few at first, while a mistake would fail them all; more as jobs prove to start, or the queue to be long."""
        serving = sum(bool(job.offer) for job in self._jobs)
        is_slow = any(job.is_queued and self._now > job.submitted_at + _LONG_QUEUE_SECONDS for job in self.starting)
        most = max(_FIRST_QUEUED, 2 * serving)
        if (serving and cap < math.inf) or (is_slow and self.load.needs > _LONG_QUEUE_SECONDS):
            most = _MOST_QUEUED
        return min(most, _MOST_QUEUED) - len(self.starting)

    def explain(self, trouble: str) -> str:
        """Why none of the work runs, if that is so."""
        if not self.load.batches or self.busy or len(self.useful) > len(self.starting):
            return ""
        if not self.starting:
            return f"waiting for SLURM: {trouble}" if trouble else f"waiting to submit a SLURM job for {self._shape}"
        job = min(self.starting, key=lambda job: job.is_queued)
        if not job.is_queued:
            return f"SLURM job {job.id} is starting on {job.node}"
        reason = trouble or job.listing.reason
        return f"SLURM job {job.id} for {self._shape} is pending" + f": {reason}" * (reason not in ("", "None"))

    def _can_take_more(self, job: SlurmJob) -> bool:
        if job.offer and job.offer.is_avoided(self._avoided):
            return False
        if job.offer and job.node in self._doubted and job.id not in self.busy:
            return False
        return self.load.needs <= job.seconds_left

    def _jobs_wanted(self, orders: Sequence[Ticket]) -> int:
        """A slot for each batch if they are long. For short ones, as many as make `time + jobs * price` least."""
        useful = {job.id for job in self.useful}
        ages = sorted(self._now - order.since for order in orders if order.job in useful)
        slots = max((job.slots for job in self.useful), default=self._shape.slots(self._shape.totals))
        batches = self.load.batches + len(ages)
        # What runs now says how long batches take, before any has ended.
        seconds = max(self.load.seconds, batches * ages[len(ages) // 2] if ages else 0)
        return math.ceil(min(batches / slots, max(1, math.sqrt(seconds / slots / _PRICE))))


def share(wanted: Mapping[K, int], cap: float) -> dict[K, int]:
    """Equal parts of `cap`, but to none more than it wants. What does not divide goes to the first."""
    given = dict.fromkeys(wanted, 0)
    left = int(min(cap, sum(wanted.values())))
    while left:
        short = [key for key in wanted if given[key] < wanted[key]]
        part = max(1, left // len(short))
        for key in short:
            more = min(part, wanted[key] - given[key], left)
            given[key] += more
            left -= more
    return given

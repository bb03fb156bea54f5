"""How many jobs each shape should have, and how long they should be."""

import math
import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeVar

from ..spool.exchange import SHARING_SECONDS, Ticket
from ..spool.messages import Terms
from .dialect import JobState, Tempo
from .fleet import PoolJob
from .shapes import DEFAULT_TIME, UNLIMITED_TIME, Shape

K = TypeVar("K")

_UNMEASURED_SECONDS = 10
_SHORTEST_TIME = 600
# A job has room for a node that is slower by this factor, and for its own start and end.
_SLOWER, _START_AND_END = 1.5, 180


class Load(NamedTuple):
    """Work that waits for jobs of one shape."""

    batches: float = 0
    seconds: float = 0
    # The time that a job must have left for the longest of it.
    needs: float = 0
    # Whether some of it has neither a `duration=` nor a measured time.
    is_unmeasured: bool = False

    def plus(self, other: "Load") -> "Load":
        return Load(
            batches=self.batches + other.batches,
            seconds=self.seconds + other.seconds,
            needs=max(self.needs, other.needs),
            is_unmeasured=self.is_unmeasured or other.is_unmeasured,
        )

    def less_one(self) -> "Load":
        if self.batches <= 1:
            return Load()
        return self._replace(batches=self.batches - 1, seconds=self.seconds * (1 - 1 / self.batches))


class JobNeed:
    """The work and the jobs of one shape, at one moment."""

    def __init__(
        self, shape: Shape, jobs: Sequence[PoolJob], orders: Sequence[Ticket], backlog: Load, idle: float, tempo: Tempo
    ) -> None:
        self.shape, self.idle, self._tempo, self._now = shape, idle, tempo, time.monotonic()
        self._jobs = [job for job in jobs if not job.is_leaving and not job.listing.state.is_over]
        self.serving = [job for job in self._jobs if job.offer]
        orders = _worth_a_slot(orders, self._now)
        self.waiting = [order for order in orders if not order.job]
        self._running = [order for order in orders if order.job]
        self.busy = {order.job for order in self._running}
        self.load = backlog
        for order in self.waiting:
            seconds = order.terms.seconds
            self.load = self.load.plus(Load(1, seconds or _UNMEASURED_SECONDS, seconds, is_unmeasured=not seconds))
        self._avoided = Terms({}, 0, {name for order in self.waiting for name in order.terms.avoid})
        self._doubted = {order.terms.doubted for order in self.waiting}
        # The jobs that can take the waiting work, now or once they have started.
        self.useful = list(filter(self._can_take_more, self._jobs))
        self.starting = [job for job in self.useful if not job.offer]
        # How long the work has waited for a job that is still queued.
        self.queued_for = max((self._now - job.submitted_at for job in self.starting if job.is_queued), default=0)
        self._expiring = [job for job in self.serving if job.is_expiring and self._needs_a_successor(job)]
        # An expiring job is of use to the last, and its successor comes on top.
        lasting = max(self._jobs_for_the_work(), len(self._expiring))
        self.wanted = 0 if shape.refusal else lasting + sum(job in self.useful for job in self._expiring)

    def spare(self, quota: int) -> list[PoolJob]:
        """Return the jobs beyond a quota, those that are the least loss first."""
        ranked = sorted(self.useful, key=lambda job: (job.id not in self.busy, not job.offer, job.is_queued))
        useful = set(self.useful)
        return [*(job for job in self._jobs if job not in useful), *reversed(ranked[quota:])]

    def may_queue(self, cap: float) -> int:
        """Allow few jobs while a mistake would fail them all, and more once some start or the queue is slow."""
        most = min(max(self._tempo.first_queued, 2 * len(self.serving)), self._tempo.most_queued)
        if (self.serving and cap < math.inf) or self._is_worth_a_long_queue():
            most = self._tempo.most_queued
        return most - len(self.starting)

    def lifetime(self) -> float:
        """Return the seconds that a new job should ask for. Short jobs start sooner, and long ones queue less often.

        Infinity stands for the longest that the site allows.
        """
        load, shape = self.load, self.shape
        running = [order.terms.seconds for order in self._running]
        needs = max([load.needs, *running])
        is_unmeasured = load.is_unmeasured or 0 in running
        seconds = _SLOWER * needs + self.idle + max(shape.slow_starts) + _START_AND_END
        may_be_cut_off = is_unmeasured or (needs >= shape.cut_after and needs not in shape.durations)
        if shape.cut_after < math.inf and may_be_cut_off:
            return math.inf if seconds < UNLIMITED_TIME else seconds
        # A job has time for its part of the backlog, and is worth its wait. Work that has gone on is likely to go on.
        part = _SLOWER * load.seconds / max(1, self.wanted * shape.slots()) + self.idle
        likely = math.inf if is_unmeasured else max(part, 4 * shape.queue_wait, self._now - shape.in_use_since)
        return max(seconds, min(likely, DEFAULT_TIME), _SHORTEST_TIME)

    def explain(self, scheduler: str, trouble: str) -> str:
        """Say why none of the work runs, if that is so."""
        if self.serving and all(job.listing.state is JobState.SUSPENDED for job in self.serving):
            return f"{scheduler} job {self.serving[0].id} is suspended" if self.load.batches or self.busy else ""
        if not self.load.batches or self.busy or len(self.useful) > len(self.starting):
            return ""
        if trouble and not self.starting:
            return f"waiting for {scheduler}: {trouble}"
        if not self.starting:
            return f"waiting to submit a {scheduler} job for {self.shape}"
        job = min(self.starting, key=lambda job: job.is_queued)
        if not job.is_queued:
            return f"{scheduler} job {job.id} {job.listing.state.value} on {job.node}"
        reason = trouble or job.listing.reason
        return f"{scheduler} job {job.id} for {self.shape} is pending" + (f": {reason}" if reason else "")

    def _can_take_more(self, job: PoolJob) -> bool:
        if job.offer and job.offer.is_avoided(self._avoided):
            return False
        if job.offer and job.node in self._doubted and job.id not in self.busy:
            return False
        return self.load.needs <= job.seconds_left

    def _needs_a_successor(self, job: PoolJob) -> bool:
        is_work_coming = self.load.batches or self._now < self.shape.ordered_at + self.idle
        return bool(is_work_coming) or any(self._outlasts(order, job) for order in self._running)

    def _outlasts(self, order: Ticket, job: PoolJob) -> bool:
        """Return whether the job runs this order, and is not expected to finish it in time."""
        return order.job == job.id and not self._now < order.since + order.terms.seconds < job.ends_at - job.notice

    def _is_worth_a_long_queue(self) -> bool:
        """Return whether the queue is so slow, and the work maybe so long, that a few jobs at a time would not do."""
        load, long_wait = self.load, self._tempo.long_wait
        oldest = min((order.since for order in (*self.waiting, *self._running)), default=self._now)
        may_be_long = (load.is_unmeasured or load.needs > long_wait) and self._now > oldest + long_wait
        return self.queued_for > long_wait and (may_be_long or load.seconds > self._tempo.most_queued * long_wait)

    def _jobs_for_the_work(self) -> int:
        """Give each long batch a slot. Give short ones as many jobs as make `time + jobs * price` least."""
        holders = {job.id for job in self.useful}
        holders |= {job.id for job in self._expiring if any(self._outlasts(order, job) for order in self._running)}
        ages = sorted(self._now - order.since for order in self._running if order.job in holders)
        batches, slots = self.load.batches + len(ages), self.shape.slots()
        if self._is_worth_a_long_queue():
            return math.ceil(batches / slots)
        # What runs now says how long batches take, before any has ended.
        seconds = max(self.load.seconds, batches * ages[len(ages) // 2] if ages else 0)
        return math.ceil(min(batches / slots, max(1, math.sqrt(seconds / slots / self._tempo.price))))


def _worth_a_slot(orders: Sequence[Ticket], now: float) -> list[Ticket]:
    """Of the orders that take no slot, keep one for each job that runs some, and one that those jobs do not take."""
    by_job = {order.job: order for order in reversed(orders) if not order.terms.takes_slot}
    if len(by_job) > 1 and None in by_job and now < by_job[None].since + 2 * SHARING_SECONDS:
        del by_job[None]
    return [*(order for order in orders if order.terms.takes_slot), *by_job.values()]


def share(wanted: Mapping[K, int], cap: float) -> dict[K, int]:
    """Give each an equal part of `cap`, but none more than it wants. What does not divide goes to the first."""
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

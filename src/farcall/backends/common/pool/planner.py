"""Decides which jobs to let go and which to ask for. It runs no command."""

import collections
import time
from collections.abc import Mapping, Sequence

from ....errors import ResourceError
from ...base import BatchLost
from ..spool.exchange import Exchange, Ticket
from ..spool.messages import DOUBT_SECONDS
from .dialect import JobDialect
from .fleet import Fleet, PoolJob
from .options import PoolOptions
from .shapes import Shape, Shapes
from .sizing import JobNeed, Load, share
from .worker import idle_seconds

# How long queued jobs must have been unwanted. Their place in the queue is worth a short lull.
_SURPLUS_SECONDS = 3
# No idle job makes way for one that has been queued for less than this.
_LEAST_STARVATION = 5
# After a job could not start, this many try at once where its node cannot be excluded.
_PROBES = 32


class JobPlanner:
    """Compares the work with the jobs. Its caller holds the fleet's lock."""

    def __init__(
        self, dialect: JobDialect, fleet: Fleet, exchange: Exchange, shapes: Shapes, options: PoolOptions
    ) -> None:
        self._dialect = dialect
        self._fleet, self._exchange, self._shapes, self._options = fleet, exchange, shapes, options
        # The work that has not been submitted.
        self.backlog: dict[Shape, Load] = {}
        self.needs: list[JobNeed] = []
        # Until the run has work of its own, the jobs that it has inherited are left as they are.
        self.has_had_work = False
        # How many jobs the site lately had room for, and until when that is taken to hold.
        self._site_cap, self._site_cap_until = 0, 0.0
        self._unwanted_since: dict[Shape, float] = {}

    def plan(self) -> dict[JobNeed, int]:
        """Let go of the jobs that are not wanted, and return how many more each shape should have."""
        fleet, now = self._fleet, time.monotonic()
        self.has_had_work = self.has_had_work or bool(self.backlog or self._exchange.orders())
        if not self.has_had_work:
            return {}
        cap = self._site_cap if now < self._site_cap_until else self._options.workers
        self._review_doubts()
        self.needs = self._survey()
        quotas = share({need: need.wanted for need in self.needs}, cap)
        self._shed(quotas, cap)
        room, plans = cap - len(fleet.jobs) - sum(at > now - 1 for at in fleet.ended_at), {}
        for need in self.needs:
            count = int(min(quotas[need] - len(need.useful), need.may_queue(cap), room))
            if count > 0 and fleet.failed_arrays[need.shape]:
                probes = 1 if self._dialect.excludes_nodes else _PROBES
                count = 0 if need.starting else probes
            if count > 0 and now >= fleet.paused_until[need.shape]:
                plans[need] = count
                room -= count
        return plans

    def keep_to_present_jobs(self, seconds: float) -> None:
        """For a while, share the jobs that there are as if `workers=` were their number. The site takes no more."""
        if self._fleet.jobs:
            self._site_cap, self._site_cap_until = len(self._fleet.jobs), time.monotonic() + seconds

    def nodes_to_exclude(self, need: JobNeed) -> set[str]:
        shunned = {name for order in need.waiting for name in (*order.terms.avoid, order.terms.doubted)}
        suspects = {node for node, until in self._fleet.suspect_until.items() if until > time.monotonic()}
        return suspects | (self._fleet.nodes & shunned)

    def stop_excluding(self, need: JobNeed, nodes: set[str]) -> None:
        """Give these nodes another chance, because there is no other."""
        self._fleet.suspect_until.clear()
        waiting = [order for order in need.waiting if not order.job]
        self._drop_doubts(waiting)
        self._resend([order for order in waiting if not nodes.isdisjoint(order.terms.avoid)])

    def _survey(self) -> list[JobNeed]:
        """Group jobs and orders by shape, and hand back the orders that no job will take."""
        jobs, orders = collections.defaultdict(list), collections.defaultdict(list)
        for job in self._fleet.jobs.values():
            jobs[job.shape].append(job)
        for order in self._exchange.orders():
            shape = self._shapes.by_name[order.shape]
            if shape.refusal and not order.job:
                self._exchange.lose(order, ResourceError(shape.refusal))
            elif order.terms.seconds > max(0, shape.longest_task) and not order.job:
                self._resend([order])
            else:
                orders[shape].append(order)
        for order in self._exchange.inherited():
            orders[self._shapes.by_name[order.shape]].append(order)
        needs = []
        for shape in dict.fromkeys([*jobs, *orders, *self.backlog]):
            idle = idle_seconds(self._options.idle, shape.queue_wait)
            backlog = self.backlog.get(shape, Load())
            needs.append(JobNeed(shape, jobs[shape], orders[shape], backlog, idle, self._dialect.tempo))
        return needs

    def _shed(self, quotas: Mapping[JobNeed, int], cap: float) -> None:
        fleet = self._fleet
        # So many jobs must go for the cap to have room for those that are lacking.
        crowding = sum(max(0, quota - len(need.useful)) for need, quota in quotas.items()) - cap
        crowding += sum(not job.is_leaving for job in fleet.jobs.values())
        is_starving = any(quota and not need.useful for need, quota in quotas.items())
        queued_for = max((need.queued_for for need in quotas if need.load.batches), default=0)
        for need, quota in quotas.items():
            spare = need.spare(quota)
            queued = [job for job in spare if job.is_queued]
            unwanted = queued if crowding > 0 else self._surplus(need, queued)
            fleet.cancel(unwanted)
            crowding -= len(unwanted)
            for job in filter(lambda job: job.offer, spare):
                is_idle = job.id not in need.busy
                if (crowding > 0 and (is_starving or is_idle)) or (is_idle and _makes_way(job, need, queued_for)):
                    fleet.dismiss(job)
                    crowding -= 1

    def _surplus(self, need: JobNeed, queued: list[PoolJob]) -> list[PoolJob]:
        """Return those of the spare queued jobs that have waited long enough for work to come back."""
        now = time.monotonic()
        if not queued:
            self._unwanted_since.pop(need.shape, None)
            return []
        unwanted_for = now - self._unwanted_since.setdefault(need.shape, now)
        if unwanted_for < _SURPLUS_SECONDS:
            return []
        if unwanted_for > need.idle:
            return queued
        # Through a pause of the script's, as many keep their place in the queue as there are jobs that serve.
        kept = [job for job in reversed(queued) if job in need.useful][: len(need.serving)]
        return [job for job in queued if job not in kept]

    def _review_doubts(self) -> None:
        """A task that crashes everywhere must not wait in a long queue for its error."""
        for order in self._exchange.orders():
            if order.terms.doubted and not order.job and time.monotonic() > order.since + DOUBT_SECONDS:
                jobs = [job for job in self._fleet.jobs.values() if job.shape.name == order.shape]
                if all(job.is_queued or job.node == order.terms.doubted for job in jobs):
                    # These exclude the only node that is to be had.
                    self._fleet.cancel([job for job in jobs if job.is_queued and job.submitted_at > order.since])
                    self._drop_doubts([order])

    def _drop_doubts(self, orders: Sequence[Ticket]) -> None:
        if doubting := [order for order in orders if order.terms.doubted]:
            self._fleet.stop_doubting()
            self._resend(doubting)

    def _resend(self, orders: Sequence[Ticket]) -> None:
        for order in orders:
            self._exchange.lose(order, BatchLost("there is no job for it as it was sent", planned=True))


def _makes_way(job: PoolJob, need: JobNeed, queued_for: float) -> bool:
    """Return whether an idle job should leave, because it may hold the node or the quota that a queued one waits for.

    It does so once the other has waited longer than it would take to replace this one.
    """
    is_of_no_use = not need.load.batches or need.load.needs > job.seconds_left
    return is_of_no_use and queued_for > _LEAST_STARVATION + job.served_at - job.submitted_at

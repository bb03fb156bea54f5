"""The run's jobs: what is known of each, and what the end of one means."""

import collections
import dataclasses
import math
import os
import time
from collections.abc import Collection, Iterable, Mapping

from ....errors import BackendError
from ....system.event_log import log
from ....system.files import remove
from ...base import BatchLost, Worker
from ..spool.exchange import Exchange
from ..spool.messages import Offer
from . import endings
from .commands import end_of
from .dialect import JobDialect, JobState, Listing
from .shapes import Shape
from .worker import FRESH_SECONDS, FRESH_SHARE, node_of

_MOST_FAILED_ARRAYS = 3
_LONGEST_SETUP = 900
_SUSPECT_SECONDS = 600
# A worker that so many batches in a row must avoid has been set aside, and is not just one task's last place.
_AVOIDED_IN_A_ROW = 3
_DRIFT_SECONDS = 3
_LEAST_USEFUL = 10
# How often the log of a job that has left is read, until it or the scheduler says why.
_LOG_SECONDS = 3


@dataclasses.dataclass(eq=False)
class PoolJob:
    """One job that the pool has submitted, with what the scheduler last said of it and when each change was seen."""

    id: str
    shape: Shape
    # The number of the submission that made it.
    array: int
    lifetime: float
    log: str
    submitted_at: float = dataclasses.field(default_factory=time.monotonic)
    listing: Listing = dataclasses.field(default=Listing(JobState.QUEUED))
    # When it was first seen to run, to have left the spool and to be over; and when its log was last read.
    running_at: float = math.inf
    left_at: float = math.inf
    over_at: float = math.inf
    read_at: float = -math.inf
    # These are its own word, and come once it serves the spool.
    offer: Offer | None = None
    served_at: float = math.inf
    ends_at: float = math.inf
    has_worked: bool = False
    is_leaving: bool = False
    # Whether an earlier run has submitted it.
    is_inherited: bool = False

    @property
    def node(self) -> str:
        return self.offer.node if self.offer else self.listing.node

    @property
    def is_queued(self) -> bool:
        return not self.offer and self.listing.state is JobState.QUEUED

    def last_words(self) -> str | None:
        """Return the end of its log, or None if that was never made."""
        return end_of(self.log) if self.log else self.listing.output

    @property
    def seconds_left(self) -> float:
        """The time that it has left, as the job counts it when it picks an order."""
        now = time.monotonic()
        return self.ends_at - now if self.has_worked or now > self.served_at + FRESH_SECONDS else self.lifetime

    @property
    def notice(self) -> float:
        """How long before its end it stops taking tasks."""
        return min(0.15 * self.lifetime, 120)

    @property
    def is_expiring(self) -> bool:
        """Whether a job that is submitted now would start no sooner than this one stops taking tasks."""
        return self.seconds_left < min(self.notice + 1.25 * self.shape.queue_wait + 5, self.lifetime / 2)


class Fleet:
    """The record of the jobs. It runs no command, and its caller holds one lock around it and the exchange's polls."""

    def __init__(self, dialect: JobDialect, exchange: Exchange) -> None:
        self._dialect, self._exchange, self.spool = dialect, exchange, exchange.spool
        self._made_at = time.monotonic()
        self.jobs: dict[str, PoolJob] = {}
        self.to_cancel: set[str] = set()
        # Cancelled jobs that may still run, each with the error that its batches get once it is gone.
        self.departing: dict[str, BatchLost] = {}
        # When jobs ended. A scheduler lists each for a moment longer.
        self.ended_at: collections.deque[float] = collections.deque(maxlen=1000)
        self.any_served = False
        self.nodes: set[str] = set()
        # The arrays of each shape that have failed to start since one last did, and when it may try again.
        self.failed_arrays: dict[Shape, set[int]] = collections.defaultdict(set)
        self.paused_until: dict[Shape, float] = collections.defaultdict(float)
        self.suspect_until: dict[str, float] = {}
        # Until then no node is doubted, because no other was to be had.
        self._alone_until = 0.0
        self._avoided: collections.Counter[str] = collections.Counter()
        # The first array of each shape that was given a certain shorter time than it asked for.
        self._shortened: dict[tuple[Shape, float], int] = {}

    def serving(self) -> list[tuple[PoolJob, Offer]]:
        return [(job, job.offer) for job in self.jobs.values() if job.offer and not job.is_leaving]

    def workers(self) -> list[Worker]:
        return [Worker(offer.name, job.shape.slots(offer.totals), offer.totals) for job, offer in self.serving()]

    # Nodes that may be broken

    def nodes_to_avoid(self, shape: Shape, avoid: Collection[str]) -> set[str]:
        """Return the nodes of the workers that a batch avoids, if a job on another node can take it."""
        self._avoided = collections.Counter({name: self._avoided[name] + 1 for name in avoid})
        serving = self.serving() if avoid else []
        for _, offer in serving:
            if self._avoided[offer.name] >= _AVOIDED_IN_A_ROW:
                self._suspect(offer.node)
        nodes = {offer.node for _, offer in serving if offer.name in avoid}
        return nodes if any(job.shape is shape and offer.node not in nodes for job, offer in serving) else set()

    def node_to_doubt(self, workers: Collection[str]) -> str | None:
        """Return the one node of these workers. A task that has failed on two nodes is likely at fault itself."""
        nodes = {*map(node_of, workers)}
        return nodes.pop() if len(nodes) == 1 and nodes <= self.nodes and time.monotonic() > self._alone_until else None

    def stop_doubting(self) -> None:
        self._alone_until = time.monotonic() + _SUSPECT_SECONDS

    # News

    def hear_peers(self) -> bool:
        """Take in what jobs have said themselves. Return whether one came or went."""
        changed = False
        for job_id, peer in list(self._exchange.peers.items()):
            if not (job := self.jobs.get(job_id)):
                continue
            if peer.offer and not job.offer:
                self._welcome(job, peer.offer, peer.ends_at)
                changed = True
            job.offer, job.ends_at, job.has_worked = peer.offer, peer.ends_at, peer.has_worked
            if job.listing.state is JobState.SUSPENDED:
                peer.silence, job.ends_at = 0, time.monotonic() + (job.listing.seconds_left or job.lifetime)
            if peer.ended == "signalled":
                changed |= not job.is_leaving
                job.is_leaving, job.left_at = True, min(job.left_at, time.monotonic())
            elif peer.ended:
                self._end(job, JobState.FAILED if peer.ended == "failed" else JobState.COMPLETED)
                changed = True
            elif peer.is_frozen:
                log.warning("%s on %s has stopped answering, and is replaced", self._label(job), job.node)
                self._suspect(job.node)
                self.cancel([job], JobState.NODE_FAILED)
                changed = True
        return changed

    def hear_queue(self, listings: Mapping[str, Listing], asked_at: float) -> None:
        now = time.monotonic()
        # A submission that gave no answer may still have made jobs.
        for name, listing in listings.items():
            if name not in self.jobs and not listing.state.is_over and listing.state is not JobState.ENDING:
                self.to_cancel.add(name)
        for name in [name for name in self.departing if name not in listings or listings[name].state.is_over]:
            self._exchange.job_ended(name, self.departing.pop(name))
        for job in self.jobs.values():
            if job.submitted_at > asked_at:
                continue
            job.listing = listings.get(job.id) or self._unlisted(job)
            if job.listing.state.is_over:
                if job.over_at == math.inf:
                    job.over_at, job.read_at = now, -math.inf
                continue
            if job.listing.state is JobState.RUNNING:
                job.running_at = min(job.running_at, now)
            self._correct_time(job, now)

    def settle(self) -> None:
        """End the jobs of which no more news will come. Raise `BackendError` if jobs cannot start at all."""
        now = time.monotonic()
        for job in list(self.jobs.values()):
            listed, has_left = job.listing.state, job.left_at < math.inf
            if not listed.is_over and now > job.left_at + 3 * self._dialect.tempo.queue_seconds:
                self._end(job, JobState.CANCELLED)  # It was signalled, and nothing says why.
            elif (has_left or listed.is_over) and now > job.read_at + _LOG_SECONDS:
                job.read_at = now
                state = self._dialect.ending_in(job.last_words() or "") or listed
                # The last messages of a job that ended well may be late.
                is_late = state is JobState.COMPLETED and not has_left and now < job.over_at + self.spool.file_wait
                if state.is_over and not is_late:
                    self._end(job, state)
            elif not job.offer and listed is JobState.RUNNING and now > job.running_at + _LONGEST_SETUP:
                self.to_cancel.add(job.id)
                job.listing = job.listing._replace(reason=f"stuck for {_LONGEST_SETUP} s")
                self._end(job, JobState.FAILED)
        for order in self._exchange.orders():
            if (taker := self.jobs.get(order.job or "")) and taker.ends_at - now < taker.notice / 2:
                taker.shape.cut_after = min(taker.shape.cut_after, now - order.since)

    # Orders to jobs

    def dismiss(self, job: PoolJob) -> None:
        """Have a job end once it has finished what it runs."""
        job.is_leaving = True
        self.spool.tell(job.id, {"leave": True})

    def cancel(self, jobs: Iterable[PoolJob], state: JobState = JobState.CANCELLED) -> None:
        for job in jobs:
            self.to_cancel.add(job.id)
            self._forget(job, state, None, is_gone=not self._dialect.tells_each_end)

    def _welcome(self, job: PoolJob, offer: Offer, ends_at: float) -> None:
        shape, job.served_at = job.shape, time.monotonic()
        self.any_served = True
        self.nodes.add(offer.node)
        self.failed_arrays[shape].clear()
        self.paused_until[shape] = 0
        shape.given = offer.totals
        if job.is_inherited:
            return
        shape.waits.append(job.served_at - job.submitted_at)
        # A job whose time the site has cut seems to have started slowly, but cannot have before it was submitted.
        took = min(job.lifetime - (ends_at - job.served_at), shape.waits[-1] + 30) if job.lifetime < math.inf else 0
        shape.slow_starts = shape.slow_starts[1], took if took > (1 - FRESH_SHARE) * job.lifetime else 0
        if shape.longest_task < _LEAST_USEFUL:
            raise BackendError(
                f"{self._label(job)} took {took:.0f} of its {job.lifetime:g} s to start, and the one before it was as "
                "slow, so no time is left for tasks. Allow longer jobs, or make setup= quicker."
            )

    def _unlisted(self, job: PoolJob) -> Listing:
        """Infer what has become of a job that the scheduler no longer lists."""
        if job.listing.state.is_over:
            return job.listing
        if job.is_queued and self.any_served and not os.path.exists(job.log):
            return Listing(JobState.CANCELLED)
        return Listing(JobState.TIMEOUT if time.monotonic() > job.ends_at else JobState.FAILED, node=job.node)

    def _correct_time(self, job: PoolJob, now: float) -> None:
        """A site's rule or an administrator may have changed the limit, and a prolog may have used some of it."""
        if (lifetime := job.listing.lifetime) is None:
            return
        # It is the site's rule once two submissions have been cut to the same length.
        if lifetime < job.lifetime and self._shortened.setdefault((job.shape, lifetime), job.array) != job.array:
            job.shape.limit_time(lifetime, "it shortens longer jobs")
        left = job.listing.seconds_left if job.listing.state is JobState.RUNNING else None
        if lifetime != job.lifetime or (job.offer and left is not None and job.ends_at > now + left + _DRIFT_SECONDS):
            self.spool.tell(job.id, {"leave": job.is_leaving, "lifetime": lifetime, "left": left})
        job.lifetime = lifetime

    def _end(self, job: PoolJob, state: JobState) -> None:
        text, peer = job.last_words(), self._exchange.peers.get(job.id)
        if peer and not peer.ended:
            self.spool.dismiss(job.id)  # It may still run, on a node that is frozen or cut off.
        self._forget(job, state, text)
        if job.offer or job.is_inherited:
            return
        if state in (JobState.CANCELLED, JobState.PREEMPTED, JobState.WORKER_LOST):
            self.paused_until[job.shape] = time.monotonic() + 2 * self._dialect.tempo.command_seconds
        else:
            how = f"{state.value} ({job.listing.reason})" if job.listing.reason else state.value
            self._failed_to_start(
                job, endings.failed_start(self._label(job), how, text, str(self.spool.path.parent)), text
            )

    def _failed_to_start(self, job: PoolJob, cause: str, text: str | None) -> None:
        shape, failed = job.shape, self.failed_arrays[job.shape]
        self._suspect(job.node)
        is_news = job.array not in failed
        failed.add(job.array)
        others_work = any(other.shape is shape and other.offer for other in self.jobs.values())
        others_work |= self.any_served and not self._dialect.excludes_nodes
        if len(failed) >= _MOST_FAILED_ARRAYS and not others_work:
            raise BackendError(cause)
        if is_news:
            log.warning("%s", cause.partition("\n")[0])
        pause = min(4 ** min(len(failed), 9) / 4, 600) * self._dialect.tempo.command_seconds
        self.paused_until[shape] = time.monotonic() + pause
        if text is None and len(failed) > 1:
            # The last try waits until the folder must have shown.
            self.paused_until[shape] = max(self.paused_until[shape], self._made_at + self.spool.file_wait)

    def _forget(self, job: PoolJob, state: JobState, text: str | None, *, is_gone: bool = True) -> None:
        worker = job.offer.name if job.offer else f"job {job.id}"
        silence = peer.silence if (peer := self._exchange.peers.get(job.id)) else 0
        loss = endings.loss(self._label(job), worker, state, job.lifetime, silence, text)
        if is_gone:
            self._exchange.job_ended(job.id, loss)
        else:
            self.departing[job.id] = loss
            self.spool.dismiss(job.id)
        del self.jobs[job.id]
        self.ended_at.append(time.monotonic())
        if job.log and (text is not None or not job.is_queued):
            remove(job.log)

    def _label(self, job: PoolJob) -> str:
        return f"{self._dialect.name} job {job.id}"

    def _suspect(self, node: str) -> None:
        if node:
            self.suspect_until[node] = time.monotonic() + _SUSPECT_SECONDS

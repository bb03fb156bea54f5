"""The run's jobs: what is known of each, and what the end of one means."""

import collections
import dataclasses
import math
import time
from collections.abc import Collection, Iterable, Mapping

from ...errors import BackendError
from ...system.event_log import log
from ...system.files import remove
from ..base import Worker
from ..common.spool.exchange import Exchange
from ..common.spool.messages import Offer
from . import endings
from .commands import Listing, end_of, state_in
from .shapes import Shape
from .worker import FRESH_SECONDS, FRESH_SHARE, node_of

_MOST_FAILED_ARRAYS = 3
_LONGEST_SETUP = 900
_SUSPECT_SECONDS = 600
# A worker that so many batches in a row must avoid has been set aside, and is not just one task's last place.
_AVOIDED_IN_A_ROW = 3
_DRIFT_SECONDS = 3
_LEAST_USEFUL = 10


@dataclasses.dataclass(eq=False)
class SlurmJob:
    id: str
    shape: Shape
    lifetime: float
    log: str
    submitted_at: float = dataclasses.field(default_factory=time.monotonic)
    listing: Listing = dataclasses.field(default=Listing("PENDING", "", None, None, ""))
    # When it was first seen to run, and to be over.
    running_at: float = math.inf
    over_at: float = math.inf
    # These are its own word, and come once it serves the spool.
    offer: Offer | None = None
    served_at: float = math.inf
    ends_at: float = math.inf
    has_worked: bool = False
    is_leaving: bool = False
    # SLURM's word, where the job's own clock is wrong.
    true_end: float | None = None

    @property
    def node(self) -> str:
        return self.offer.node if self.offer else self.listing.node

    @property
    def is_queued(self) -> bool:
        return not self.offer and self.listing.state == "PENDING"

    @property
    def seconds_left(self) -> float:
        """As the job counts them when it picks an order."""
        now = time.monotonic()
        return self.ends_at - now if self.has_worked or now > self.served_at + FRESH_SECONDS else self.lifetime

    @property
    def slots(self) -> int:
        return self.shape.slots(self.offer.totals if self.offer else self.shape.totals)


class Fleet:
    """Its caller holds one lock around it and the exchange's polls. It runs no command."""

    def __init__(self, exchange: Exchange, shared_folder: str, file_wait: float) -> None:
        self._exchange, self._shared_folder, self._file_wait = exchange, shared_folder, file_wait
        self._made_at = time.monotonic()
        self.jobs: dict[str, SlurmJob] = {}
        self.to_cancel: set[str] = set()
        # When jobs ended. SLURM lists each for a moment longer.
        self.ended_at: collections.deque[float] = collections.deque(maxlen=1000)
        self.any_served = False
        self.nodes: set[str] = set()
        # The arrays of each shape that have failed to start since one last did, and when it may try again.
        self.failed_arrays: dict[Shape, set[str]] = collections.defaultdict(set)
        self.paused_until: dict[Shape, float] = collections.defaultdict(float)
        self.suspect_until: dict[str, float] = {}
        # Until then no node is doubted, because no other was to be had.
        self._alone_until = 0.0
        self._avoided: collections.Counter[str] = collections.Counter()

    def serving(self) -> list[tuple[SlurmJob, Offer]]:
        return [(job, job.offer) for job in self.jobs.values() if job.offer and not job.is_leaving]

    def workers(self) -> list[Worker]:
        return [Worker(offer.name, job.slots, offer.totals) for job, offer in self.serving()]

    def nodes_to_avoid(self, shape: Shape, avoid: Collection[str]) -> set[str]:
        """Those of the workers that a batch avoids, if a job on another node can take it."""
        self._avoided = collections.Counter({name: self._avoided[name] + 1 for name in avoid})
        serving = self.serving() if avoid else []
        for _, offer in serving:
            if self._avoided[offer.name] >= _AVOIDED_IN_A_ROW:
                self._suspect(offer.node)
        nodes = {offer.node for _, offer in serving if offer.name in avoid}
        return nodes if any(job.shape is shape and offer.node not in nodes for job, offer in serving) else set()

    def node_to_doubt(self, workers: Collection[str]) -> str | None:
        """A task that has failed on two nodes is likely at fault itself."""
        nodes = {*map(node_of, workers)}
        return nodes.pop() if len(nodes) == 1 and nodes <= self.nodes and time.monotonic() > self._alone_until else None

    def stop_doubting(self) -> None:
        self._alone_until = time.monotonic() + _SUSPECT_SECONDS

    def hear_peers(self) -> bool:
        """Take in what jobs have said themselves. Return whether one came or went."""
        changed = False
        for job_id, peer in list(self._exchange.peers.items()):
            if not (job := self.jobs.get(job_id)):
                continue
            if peer.offer and not job.offer:
                self._welcome(job, peer.offer.node, peer.ends_at)
                changed = True
            job.offer, job.ends_at, job.has_worked = peer.offer, peer.ends_at, peer.has_worked
            if peer.ended == "signalled":
                changed |= not job.is_leaving
                job.is_leaving = True
            elif peer.ended:
                self.end(job, "FAILED" if peer.ended == "failed" else "COMPLETED")
                changed = True
            elif peer.is_frozen:
                log.warning("SLURM job %s on %s has stopped answering, and is replaced", job.id, job.node)
                self._suspect(job.node)
                self.cancel([job], "NODE_FAIL")
                changed = True
        return changed

    def hear_queue(self, listings: Mapping[str, Listing], asked_at: float) -> None:
        now = time.monotonic()
        # An `sbatch` that gave no answer may still have made jobs.
        strays = {name for name, listing in listings.items() if name not in self.jobs and not listing.is_over}
        self.to_cancel |= {name for name in strays if listings[name].state != "COMPLETING"}
        for job in self.jobs.values():
            if job.submitted_at > asked_at:
                continue
            # A queued job of an array leaves no record when it is cancelled.
            never_ran = job.id not in listings and job.is_queued and self.any_served and end_of(job.log) is None
            unlisted = job.listing._replace(state="CANCELLED" if never_ran else "FAILED")
            job.listing = listing = listings.get(job.id, job.listing if job.listing.is_over else unlisted)
            if listing.is_over:
                job.over_at = min(job.over_at, now)
            elif listing.state == "RUNNING":
                job.running_at = min(job.running_at, now)
                self._correct_time(job, now)

    def settle(self) -> None:
        """End the jobs of which no more news will come. Raises `BackendError` if jobs cannot start at all."""
        now = time.monotonic()
        for job in list(self.jobs.values()):
            peer = self._exchange.peers.get(job.id)
            has_left = bool(peer and peer.ended)
            if has_left or job.listing.is_over:
                state = state_in(end_of(job.log)) or (job.listing.state if job.listing.is_over else "")
                # The last messages of a job that ended well may be late.
                if state and (has_left or state != "COMPLETED" or now > job.over_at + self._file_wait):
                    self.end(job, state)
            elif not job.offer and now > job.running_at + _LONGEST_SETUP:
                self.to_cancel.add(job.id)
                self.end(job, f"stuck for {_LONGEST_SETUP} s")

    def cancel(self, jobs: Iterable[SlurmJob], state: str = "CANCELLED") -> None:
        for job in jobs:
            self.to_cancel.add(job.id)
            self._forget(job, state, None)

    def end(self, job: SlurmJob, state: str) -> None:
        text = end_of(job.log)
        self._forget(job, state, text)
        if job.offer:
            return
        shape, now = job.shape, time.monotonic()
        if endings.is_planned(state):
            self.paused_until[shape] = now + 2
            return
        self._suspect(job.node)
        failed, cause = self.failed_arrays[shape], endings.failed_start(job.id, state, text, self._shared_folder)
        is_news = (array := job.id.partition("_")[0]) not in failed
        failed.add(array)
        others_work = any(other.shape is shape and other.offer for other in self.jobs.values())
        if len(failed) >= _MOST_FAILED_ARRAYS and not others_work:
            raise BackendError(cause)
        if is_news:
            log.warning("%s", cause.partition(". Its last")[0])
        self.paused_until[shape] = now + min(4 ** min(len(failed), 9) / 4, 600)
        if text is None and len(failed) > 1:
            # The last try waits until the folder must have shown.
            self.paused_until[shape] = max(self.paused_until[shape], self._made_at + self._file_wait)

    def _welcome(self, job: SlurmJob, node: str, ends_at: float) -> None:
        shape, job.served_at = job.shape, time.monotonic()
        self.any_served = True
        self.nodes.add(node)
        self.failed_arrays[shape].clear()
        self.paused_until[shape] = 0
        took = job.lifetime - (ends_at - job.served_at) if job.lifetime < math.inf else 0
        shape.slow_starts = shape.slow_starts[1], took * (took > (1 - FRESH_SHARE) * shape.default_time)
        if shape.longest_task < _LEAST_USEFUL:
            raise BackendError(
                f"SLURM job {job.id} took {took:.0f} of its {job.lifetime:g} s to start, and the one before it was as "
                "slow, so no time is left for tasks. Allow longer jobs, or make setup= quicker."
            )

    def _forget(self, job: SlurmJob, state: str, text: str | None) -> None:
        worker = job.offer.name if job.offer else f"job {job.id}"
        self._exchange.job_ended(job.id, endings.loss(job.id, worker, state, job.lifetime, text))
        del self.jobs[job.id]
        self.ended_at.append(time.monotonic())
        remove(job.log)

    def _correct_time(self, job: SlurmJob, now: float) -> None:
        """A QOS or an administrator may have changed the limit, and a prolog may have used some of it."""
        lifetime, left = job.listing.lifetime, job.listing.seconds_left
        if lifetime is None or left is None:
            return
        if job.lifetime == job.shape.default_time > lifetime:
            job.shape.default_time = lifetime
        if lifetime != job.lifetime or job.true_end or (job.offer and job.ends_at > now + left + _DRIFT_SECONDS):
            job.lifetime, job.true_end = lifetime, now + left

    def _suspect(self, node: str) -> None:
        if node:
            self.suspect_until[node] = time.monotonic() + _SUSPECT_SECONDS

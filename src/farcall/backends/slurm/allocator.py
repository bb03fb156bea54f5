"""Keeps the jobs in step with the work: submits them, cancels them and asks after them."""

import collections
import contextlib
import json
import math
import re
import threading
import time
from collections.abc import Sequence

from ...errors import BackendError, ResourceError
from ..base import BatchLost
from ..common.spool.exchange import Exchange, Ticket
from ..common.spool.messages import DOUBT_SECONDS
from . import commands
from .commands import Refused
from .fleet import Fleet, SlurmJob
from .folder import JobFiles
from .shapes import Shape, Shapes, is_for_all_jobs
from .sizing import Load, Need, share

_QUEUE_SECONDS = 10
# Between arrays of one shape, so that jobs which end one after another are replaced together.
_SUBMIT_SECONDS = 1
# How long queued jobs must have been unwanted. Their place in the queue is worth a short lull.
_SURPLUS_SECONDS = 3
_LONGEST_PAUSE = 30
_TOO_LONG = re.compile(r"PartitionTimeLimit|WallDuration|MinutesPerJob|time limit is invalid")
# Not "InvalidAccount": a cluster without accounting gives that reason to jobs that do start.
_NEVER_STARTS = re.compile(
    r"Partition(TimeLimit|Config)|BadConstraints|NeverSatisfied|InvalidQOS|NotAllowed|not.permitted|MaxMemPerLimit"
    r"|(QOS|Assoc)Max\w+Per(Job|Node)|QOSMin"
)


class Allocator:
    """`step` is for one thread. It holds `lock`, as the fleet needs, except while a command runs."""

    def __init__(
        self, fleet: Fleet, exchange: Exchange, shapes: Shapes, files: JobFiles, cap: float, lock: threading.RLock
    ) -> None:
        self._fleet, self._exchange, self._shapes, self._files = fleet, exchange, shapes, files
        self._cap, self._lock = cap, lock
        # The work that has not been submitted. Change it under the lock.
        self.backlog: dict[Shape, Load] = {}
        self.waiting_for = ""
        self.arrays = 0
        self._largest_array = math.inf if files.allows_arrays else 1
        self._unwanted_since: dict[Shape, float] = {}
        self._submitted_at: dict[Shape, float] = collections.defaultdict(lambda: -math.inf)
        self._ask_at, self._asking_since = math.inf, 0.0
        # What SLURM said when it last could not be served, and for how long it is then left alone.
        self._trouble, self._pause, self._retry_at = "", 0.0, 0.0
        self._notes: object = {}

    def step(self) -> None:
        if time.monotonic() >= self._ask_at:
            self._ask()
        with self._lock:
            self._fleet.settle()
            self._review_doubts()
            plans = self._plan()
            self._write_notes()
            unwanted, self._fleet.to_cancel = self._fleet.to_cancel, set()
        with contextlib.suppress(Refused):  # They then show in the queue as strays.
            commands.cancel(unwanted)
        for shape, count, load in plans:
            if time.monotonic() >= self._retry_at:
                self._submit(shape, count, load)

    def _ask(self) -> None:
        fleet, asked_at = self._fleet, time.monotonic()
        try:
            listings = commands.jobs_of(str(self._files.path))
        except Refused as refusal:
            self._trouble, self._ask_at = str(refusal), time.monotonic() + _QUEUE_SECONDS
            return
        with self._lock:
            fleet.hear_queue(listings, asked_at)
            if asked_at >= self._retry_at:
                self._trouble = ""
            for job in list(fleet.jobs.values()):
                if job.is_queued and job.id in fleet.jobs:
                    self._judge_reason(job)
            # More often at the very start, when a mistake is likeliest and the user is watching.
            pause = _QUEUE_SECONDS if fleet.any_served else min(max(1, asked_at - self._asking_since), _QUEUE_SECONDS)
            self._ask_at = time.monotonic() + pause if fleet.jobs or fleet.to_cancel or self._trouble else math.inf

    def _judge_reason(self, job: SlurmJob) -> None:
        reason, text = job.listing.reason, f"job {job.id} can never start: {job.listing.reason}"
        if _NEVER_STARTS.search(reason):
            if re.search("account", reason, re.IGNORECASE):
                raise BackendError(f"SLURM {text}")
            jobs = self._fleet.jobs.values()
            self._fleet.cancel(
                [
                    other
                    for other in jobs
                    if other.is_queued and other.listing.reason == reason and other.shape is job.shape
                ]
            )
            self._refused(job.shape, job.lifetime, text)

    def _refused(self, shape: Shape, lifetime: float, words: str) -> None:
        if _TOO_LONG.search(words) and lifetime > shape.default_time:
            # The length was farcall's own choice, and tasks may fit a shorter job, or checkpoint.
            needs = max((order.terms.seconds for order in self._waiting(shape)), default=0)
            shorter, just_enough = 60 * (lifetime * 3 // 4 // 60), 60 * (needs // 60 + 1)
            shape.longest_time = max(shape.default_time, shorter, just_enough * (just_enough < lifetime))
            shape.limited_by = words
        elif any(job.shape is shape for job, _ in self._fleet.serving()):
            self._fleet.paused_until[shape] = time.monotonic() + 2 * _LONGEST_PAUSE
        else:
            shape.refuse(words)

    def _waiting(self, shape: Shape) -> list[Ticket]:
        return [order for order in self._exchange.orders() if order.shape == shape.name and not order.job]

    def _resend(self, orders: Sequence[Ticket]) -> None:
        for order in orders:
            self._exchange.lose(order, BatchLost("SLURM has no job for it as it was sent", planned=True))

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

    def _plan(self) -> list[tuple[Shape, int, Load]]:
        """Shed the jobs that are not wanted, and return how many of each shape to submit."""
        fleet, now = self._fleet, time.monotonic()
        jobs, orders = collections.defaultdict(list), collections.defaultdict(list)
        for job in fleet.jobs.values():
            jobs[job.shape].append(job)
        for order in self._exchange.orders():
            shape = self._shapes.by_name[order.shape]
            if shape.refusal and not order.job:
                self._exchange.lose(order, ResourceError(shape.refusal))
            elif order.terms.seconds > max(0, shape.longest_task) and not order.job:
                self._resend([order])
            else:
                orders[shape].append(order)
        shapes = dict.fromkeys([*jobs, *orders, *self.backlog])
        needs = {shape: Need(shape, jobs[shape], orders[shape], self.backlog.get(shape)) for shape in shapes}
        quotas = share({shape: need.wanted for shape, need in needs.items()}, self._cap)
        room = self._cap - len(fleet.jobs) - sum(at > now - 1 for at in fleet.ended_at)
        lacking = {shape: quotas[shape] - len(need.useful) for shape, need in needs.items()}
        crowding = sum(max(0, count) for count in lacking.values()) - (self._cap - len(fleet.jobs))
        crowding -= sum(job.is_leaving for job in fleet.jobs.values())
        starving = any(quotas[shape] and not need.useful for shape, need in needs.items())
        plans = []
        for shape, need in needs.items():
            spare = need.spare(quotas[shape])
            queued = [job for job in spare if job.is_queued]
            if not queued:
                self._unwanted_since.pop(shape, None)
            elif crowding > 0 or now > self._unwanted_since.setdefault(shape, now) + _SURPLUS_SECONDS:
                fleet.cancel(queued)
                crowding -= len(queued)
            for job in spare:
                if crowding > 0 and job.offer and (starving or job.id not in need.busy):
                    job.is_leaving, crowding = True, crowding - 1
            allowed = need.may_queue(self._cap) if not fleet.failed_arrays[shape] else 1 - len(need.starting)
            count = int(min(lacking[shape], allowed, room, self._largest_array))
            if count > 0 and now >= max(fleet.paused_until[shape], self._submitted_at[shape] + _SUBMIT_SECONDS):
                plans.append((shape, count, need.load))
                room -= count
        self.waiting_for = "; ".join(filter(None, (need.explain(self._trouble) for need in needs.values())))
        return plans

    def _submit(self, shape: Shape, count: int, load: Load) -> None:
        fleet, lifetime = self._fleet, shape.time_for(load.needs)
        with self._lock:
            shunned = {name for order in self._waiting(shape) for name in (*order.terms.avoid, order.terms.doubted)}
            nodes = {node for node, until in fleet.suspect_until.items() if until > time.monotonic()}
            nodes |= fleet.nodes & shunned
        exclude = [f"--exclude={','.join(filter(None, [shape.further.get('exclude'), *sorted(nodes)]))}"] * bool(nodes)
        self.arrays += 1
        given = shape.name, str(lifetime), json.dumps(shape.totals)
        try:
            array = commands.submit(
                [*shape.arguments(lifetime), *exclude, *self._files.arguments(self.arrays, count), *given]
            )
        except Refused as refusal:
            with self._lock:
                self._not_submitted(shape, count, lifetime, nodes, refusal)
            return
        with self._lock:
            for index in range(count):
                job = SlurmJob(f"{array}_{index}", shape, lifetime, self._files.log(self.arrays, index))
                fleet.jobs[job.id] = job
        self._trouble, self._pause = "", 0
        if self._files.allows_arrays:
            self._largest_array += 1  # A limit on queued jobs may have passed.
        self._asking_since = self._submitted_at[shape] = now = time.monotonic()
        self._ask_at = min(self._ask_at, now + (_QUEUE_SECONDS if fleet.any_served else 1))

    def _not_submitted(self, shape: Shape, count: int, lifetime: float, excluded: set[str], refusal: Refused) -> None:
        now, words = time.monotonic(), str(refusal)
        if is_for_all_jobs(words) and not refusal.will_pass:
            raise BackendError(f"SLURM refuses this executor's jobs: {words}")
        if count > 1 and re.search("array|submit", words, re.IGNORECASE):
            self._largest_array = count // 2
        elif refusal.will_pass:
            self._trouble, self._pause = words, min(max(1, 2 * self._pause), _LONGEST_PAUSE)
            self._retry_at = now + self._pause
            # It may have made the jobs all the same.
            self._ask_at = min(self._ask_at, now + _QUEUE_SECONDS if self._fleet.any_served else self._retry_at)
        elif excluded:
            # There is no other node.
            self._fleet.suspect_until.clear()
            self._drop_doubts(self._waiting(shape))
            self._resend([order for order in self._waiting(shape) if not excluded.isdisjoint(order.terms.avoid)])
        else:
            self._refused(shape, lifetime, words)

    def _write_notes(self) -> None:
        jobs = [job for job in self._fleet.jobs.values() if job.is_leaving or job.true_end]
        if (state := [(job.id, job.is_leaving, job.true_end) for job in jobs]) != self._notes and jobs:
            now = time.monotonic()
            for job in jobs:
                time_left = job.true_end and (job.true_end - now, job.lifetime)
                self._exchange.spool.tell(job.id, {"leave": job.is_leaving, "time": time_left})
            self._notes = state

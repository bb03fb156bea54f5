"""Carries out the planner's decisions with the scheduler's commands, at a bounded rate, and deals with refusals."""

import collections
import contextlib
import math
import threading
import time

from ....errors import BackendError
from .dialect import JobBrief, JobDialect, Obstacle, Refused, Submission
from .fleet import Fleet, PoolJob
from .options import PoolOptions
from .planner import JobPlanner
from .roster import save_roster
from .shapes import Shape, Shapes
from .sizing import JobNeed

_LONGEST_PAUSE = 30
# For how long smaller arrays are used after a refusal.
_SMALL_ARRAY_SECONDS = 300
# For how long there must have been too many jobs, and yet none, to conclude that the account may submit nothing.
_LOCKOUT_SECONDS = 20
_RATE_LIMIT_SECONDS = 3600


class Allocator:
    """The allocator runs all the commands of a run that is under way.

    `step` is for one thread. It holds `lock`, as the fleet needs, except while a command runs.
    """

    def __init__(
        self,
        dialect: JobDialect,
        fleet: Fleet,
        planner: JobPlanner,
        shapes: Shapes,
        options: PoolOptions,
        lock: threading.RLock,
    ) -> None:
        self._dialect, self._fleet, self._planner, self._shapes = dialect, fleet, planner, shapes
        self._options, self._lock, self._tempo = options, lock, dialect.tempo
        self.submissions = 0
        self._largest_array, self._small_arrays_until = math.inf, 0.0
        self._submitted_at: dict[Shape, float] = collections.defaultdict(lambda: -math.inf)
        # The refusals of each shape since its last accepted submission. Each has been answered with another way.
        self._refusals: dict[Shape, list[Refused]] = collections.defaultdict(list)
        # For each shape that the site has once accepted: until when its refusals are taken to pass.
        self._patient_until: dict[Shape, float] = {}
        self._ask_at, self._submit_at, self._cancel_at = 0.0 if fleet.jobs else math.inf, 0.0, 0.0
        # What the scheduler said when it last could not be served, and for how long it was then left alone.
        self.trouble, self._pause = "", 0.0
        self._locked_out_since = math.inf

    def step(self) -> None:
        if time.monotonic() >= self._ask_at:
            self._ask()
        with self._lock:
            self._fleet.settle()
            plans = self._planner.plan()
        if self._fleet.to_cancel and time.monotonic() >= self._cancel_at:
            self._cancel()
        if plans and time.monotonic() >= self._submit_at:
            need = min(plans, key=lambda need: self._submitted_at[need.shape])
            self._submit(need, plans[need])

    def _ask(self) -> None:
        fleet, asked_at = self._fleet, time.monotonic()
        try:
            listings = self._dialect.jobs()
        except Refused as refusal:
            self.trouble, self._ask_at = str(refusal), time.monotonic() + self._tempo.queue_seconds
            return
        with self._lock:
            fleet.hear_queue(listings, asked_at)
            if not self._pause:
                self.trouble = ""
            for job in [job for job in fleet.jobs.values() if job.is_queued]:
                if job.listing.refusal:
                    fleet.cancel([job])
                    text = f"job {job.id} can never start: {job.listing.refusal}"
                    self._give_in(job.shape, job.lifetime, job.listing.refusal, text)
            is_expecting_news = fleet.jobs or fleet.to_cancel or fleet.departing or self.trouble
            self._ask_at = self._next_look() if is_expecting_news else math.inf

    def _next_look(self) -> float:
        """Return when to list the jobs again. It is sooner at the very start, when a mistake is likeliest."""
        now = time.monotonic()
        age = math.inf if self._fleet.any_served else now - max(self._submitted_at.values(), default=-math.inf)
        return now + min(max(1, age, self._pause), self._tempo.queue_seconds)

    def _cancel(self) -> None:
        with self._lock:
            unwanted, self._fleet.to_cancel = self._fleet.to_cancel, set()
        with contextlib.suppress(Refused):  # They then show in the queue as strays.
            self._dialect.cancel(unwanted)
        self._cancel_at = time.monotonic() + self._tempo.command_seconds

    def _submit(self, need: JobNeed, count: int) -> None:
        shape, way, lifetime = need.shape, need.shape.ways[0], self._shapes.allowed_time(need.shape, need.lifetime())
        if time.monotonic() > self._small_arrays_until:
            self._largest_array = math.inf
        with self._lock:
            excluded = self._planner.nodes_to_exclude(need)
        brief = JobBrief(
            shape.name, shape.totals, way.totals, lifetime, self._options.idle, shape.queue_wait, time.time()
        )
        self.submissions += 1
        jobs = Submission(
            way,
            size=int(min(count, self._largest_array)),
            lifetime=lifetime,
            excluded_nodes=sorted(excluded),
            log=f"{self._fleet.spool.path}/logs/{self._fleet.spool.generation}-{self.submissions}",
            brief=brief,
        )
        try:
            logs = self._dialect.submit(jobs)
        except Refused as refusal:
            self._not_submitted(need, jobs, refusal)
        else:
            with self._lock:
                for job_id, log in logs.items():
                    self._fleet.jobs[job_id] = PoolJob(job_id, shape, self.submissions, lifetime, log)
                submitted = list(self._fleet.jobs.values())
            if self._fleet.spool.generation and self._dialect.tells_each_end:
                save_roster(self._fleet.spool, list(self._shapes.by_name.values()), submitted)
            self.trouble, self._pause, self._locked_out_since = "", 0, math.inf
            self._refusals.pop(shape, None)
            self._patient_until[shape] = math.inf
        self._submitted_at[shape] = now = time.monotonic()
        self._submit_at = now + max(self._tempo.command_seconds, self._pause)
        # A submission that seemed to fail may have made its jobs all the same.
        self._ask_at = min(self._ask_at, self._next_look())

    def _not_submitted(self, need: JobNeed, jobs: Submission, refusal: Refused) -> None:
        shape = need.shape
        if jobs.size > 1 and refusal.obstacle in (Obstacle.TOO_MANY, Obstacle.THIS_REQUEST):
            # The site may allow only small arrays, or none. A single job is no array, and tells.
            self._largest_array, self._small_arrays_until = jobs.size // 2, time.monotonic() + _SMALL_ARRAY_SECONDS
            return
        if refusal.may_pass or self._was_lately_accepted(shape, jobs, refusal):
            self.trouble, self._pause = str(refusal), min(max(1, 2 * self._pause), _LONGEST_PAUSE)
            if refusal.obstacle is Obstacle.TOO_MANY:
                self._planner.keep_to_present_jobs(_LONGEST_PAUSE)
                self._check_for_lockout(jobs, refusal)
            return
        self._small_arrays_until = 0
        with self._lock:
            if refusal.obstacle is not Obstacle.THIS_REQUEST:
                self._give_in(shape, jobs.lifetime, refusal, str(refusal))
            elif jobs.excluded_nodes:
                self._planner.stop_excluding(need, set(jobs.excluded_nodes))
            else:
                self._refusals[shape].append(refusal)
                shape.ways.rotate(-1)
                if len(self._refusals[shape]) == len(shape.ways):
                    first = self._refusals.pop(shape)[0]
                    self._give_in(shape, jobs.lifetime, first, str(first))

    def _was_lately_accepted(self, shape: Shape, jobs: Submission, refusal: Refused) -> bool:
        """Return whether the site took the same request before. It may then be limiting the rate, in any words."""
        if refusal.obstacle is not Obstacle.THIS_REQUEST or jobs.excluded_nodes or shape not in self._patient_until:
            return False
        self._patient_until[shape] = min(self._patient_until[shape], time.monotonic() + _RATE_LIMIT_SECONDS)
        return time.monotonic() < self._patient_until[shape]

    def _check_for_lockout(self, jobs: Submission, refusal: Refused) -> None:
        now = time.monotonic()
        with contextlib.suppress(Refused):
            if self._fleet.jobs or self._dialect.may_submit_later(jobs.way, refusal):
                self._locked_out_since = math.inf
            elif now > self._locked_out_since + _LOCKOUT_SECONDS:
                raise BackendError(
                    f"{self._dialect.name} says that you have too many jobs, though you have none, so this account may "
                    f"submit nothing. Pass account= with one that may. It said: {refusal}"
                )
            else:
                self._locked_out_since = min(self._locked_out_since, now)

    def _give_in(self, shape: Shape, lifetime: float, refusal: Refused, words: str) -> None:
        """Act on a refusal that will not pass."""
        if refusal.obstacle is Obstacle.EVERY_JOB:
            raise BackendError(f"{self._dialect.name} refuses this executor's jobs: {words}")
        if refusal.obstacle is Obstacle.TOO_LONG and not shape.stated_time and lifetime > 60:
            # The length was farcall's own choice, and tasks may fit a shorter job, or checkpoint.
            shorter = refusal.longest or max(60, lifetime * 3 // 4 // 60 * 60)
            shape.limit_time(min(shorter, shape.longest_time), str(refusal))
        elif any(job.shape is shape for job, _ in self._fleet.serving()):
            self._fleet.paused_until[shape] = time.monotonic() + 2 * _LONGEST_PAUSE
        elif refusal.obstacle is Obstacle.TOO_LONG and shape.stated_time:
            most = f"{refusal.longest:g} s" if refusal.longest else "less"
            advice = f"time= asks for {lifetime:g} s, but the site allows {most}. Shorten it, or leave it out."
            shape.refuse(self._dialect.name, f"{words}. {advice}")
        else:
            shape.refuse(self._dialect.name, words)

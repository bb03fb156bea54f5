"""What runs in a job: it serves the spool until it is idle or its time is up.

Without a journal, it also ends when its client is gone.
"""

import contextlib
import math
import os
import signal
import sys
import time
from collections.abc import Mapping
from typing import Any

from ....protocol.resources import describe
from ....system.machine import memory_bytes
from ..spool.job import SpoolJob
from ..spool.launch import UNFIT, UNFIT_MARK
from ..spool.messages import Offer, Terms
from .commands import end_of
from .dialect import JobBrief, JobState, Refused, SiteDialect, Totals, load_dialect

# By default a job waits for work as long as it would cost to replace it, within these bounds.
_SHORTEST_IDLE, _LONGEST_IDLE = 60, 600
# For its first seconds, a job that started with this share of its time left counts as having all of it.
FRESH_SECONDS, FRESH_SHARE = 5, 0.85
# How long a job does without the pulse; and if it has never seen it move. One may follow the other, within two minutes.
_ORPHAN_SECONDS, _FIRST_PULSE_SECONDS = 70, 30
_MISSED_SECONDS = 12
# A scheduler follows its warning with SIGKILL after a time that each site sets, often 30 s.
_GRACE_SECONDS = 20
_LAST_SECONDS = 5
_LONG_TASK = 60
# Even with `idle=0`, a job must have the time to find the work that it came for.
_LEAST_IDLE = 1


def idle_seconds(stated: float | None, queue_wait: float) -> float:
    """Return how long a job waits for more work."""
    return min(max(queue_wait, _SHORTEST_IDLE), _LONGEST_IDLE) if stated is None else max(stated, _LEAST_IDLE)


def node_of(worker: str) -> str:
    """Return the node in the name that `main` gives a worker. The name outlives its job."""
    return worker.rpartition(" on ")[2]


def main(folder: str, file_wait: float, dialect_address: str, began: str, argument: str) -> None:
    dialect, brief = load_dialect(dialect_address, folder), JobBrief.decode(argument)
    here = dialect.allocation(brief.expected)
    _exit_if_short(brief.needed, here.totals)
    offer = Offer(f"job {here.id} on {here.node}", brief.shape, _offered(brief, here.totals), here.node)
    job = _ClockedJob(dialect, file_wait, here.id, offer, int(began))
    # After a slow start, or where the site has cut its time, it goes by the time that it really has.
    left = min(int(began) + brief.lifetime - time.time(), here.seconds_left)
    job.set_end(left, min(brief.lifetime, left / FRESH_SHARE))
    job.serve(idle_seconds(brief.idle, max(brief.queue_wait, time.time() - brief.submitted_at)), tick=job.tick)
    if job.client_silence > _MISSED_SECONDS and not job.outlives_client:
        # Or each queued job would start in turn, and wait for a client that is gone. One that lives replaces them.
        with contextlib.suppress(Refused):
            if queued := [other for other, listing in dialect.jobs().items() if listing.state is JobState.QUEUED]:
                dialect.cancel(queued)


class _ClockedJob(SpoolJob):
    """A job that keeps a clock of its own, and follows the client's notes and the scheduler's signals."""

    def __init__(self, dialect: SiteDialect, file_wait: float, job_id: str, offer: Offer, began: float) -> None:
        super().__init__(dialect.folder, file_wait, job_id, offer)
        self._dialect, self._made_at, self._has_asked = dialect, time.monotonic(), False
        self._began = began
        self._patience = max(_FIRST_PULSE_SECONDS, 1.5 * file_wait)
        self._left_when_suspended: tuple[float, float] | None = None
        for name in dialect.warnings:
            signal.signal(signal.Signals[name], self._on_warning)
        signal.signal(signal.SIGTSTP, self._on_suspension)
        signal.signal(signal.SIGCONT, self._on_resumption)

    def set_end(self, seconds_left: float, lifetime: float) -> None:
        # A scheduler's own signal can be half a minute early or late. This clock ends a little before the limit.
        self.limit_time(seconds_left - min(2 + lifetime / 200, 30), lifetime)

    def has_time_for(self, terms: Terms) -> bool:
        if terms.seconds > _LONG_TASK and not self._has_asked:
            # The client corrects a job's time too, but a long task must not start before it has.
            self._has_asked = True
            if (left := self._dialect.ask_time_left()) < self.seconds_left():
                self.set_end(left, min(self._lifetime, left / FRESH_SHARE))
        is_fresh = time.monotonic() < self._made_at + FRESH_SECONDS
        return super().has_time_for(terms) and (is_fresh or terms.seconds <= self.seconds_left())

    def hear(self, note: Mapping[str, Any]) -> None:
        if note["leave"]:
            self.drain()
        if "lifetime" in note and not self._left_when_suspended:
            self.set_end(note["left"] or self._began + note["lifetime"] - time.time(), note["lifetime"])

    def tick(self) -> None:
        if self.seconds_left() < _LAST_SECONDS:
            self.drain()
        patience = max(_ORPHAN_SECONDS if self.has_heard_pulse else 0, self._patience)
        if self.client_silence > patience and not self.outlives_client:
            print(f"the client has given no sign of life for {self.client_silence:.0f} s", flush=True)
            self.terminate(0)

    def _on_warning(self, number: int, _: object) -> None:
        print(f"the job got {signal.Signals(number).name}", flush=True)
        # A kill for memory is no planned departure, and only the log tells them apart.
        if self._dialect.ending_in(end_of("/proc/self/fd/1") or "") is JobState.OUT_OF_MEMORY:
            os._exit(1)
        self.terminate(_GRACE_SECONDS)

    def _on_suspension(self, *_: object) -> None:
        """Stop the clock. SLURM sends SIGTSTP two seconds before it suspends a job, and does not count that time."""
        self._left_when_suspended = self._left_when_suspended or (self.seconds_left(), self._lifetime)
        self.limit_time(math.inf)

    def _on_resumption(self, *_: object) -> None:
        if self._left_when_suspended:
            self.limit_time(*self._left_when_suspended)
            self._left_when_suspended = None


def _exit_if_short(needed: Totals, given: Totals) -> None:
    """A site's plugin, `setup=` or an option that farcall does not know may have left the job less than it needs."""
    if short := [name for name in needed if given.get(name, math.inf) < needed[name]]:
        has, needs = (describe([(name, amounts[name]) for name in short]) for amounts in (given, needed))
        print(f"{UNFIT_MARK}it has {has}, but its tasks need {needs}. Check the executor's options.", flush=True)
        sys.exit(UNFIT)


def _offered(brief: JobBrief, given: Totals) -> dict[str, float]:
    memory = brief.expected.get("memory") or memory_bytes()
    offered = {"CPU": 1, **brief.expected, "memory": memory, **given}
    if "GPU" not in brief.needed:
        offered.pop("GPU", None)
    return offered

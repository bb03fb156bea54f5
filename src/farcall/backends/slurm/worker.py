"""What runs in a job: it serves the spool until it is idle, its time is up or its client is gone."""

import contextlib
import json
import math
import os
import signal
import sys
import time
from collections.abc import Mapping
from typing import Any

from ...system.machine import memory_bytes, visible_gpus
from ...work.resources import describe
from ..common.spool.job import SpoolJob
from ..common.spool.launch import UNFIT, UNFIT_MARK
from ..common.spool.messages import Offer, Terms
from . import commands
from .commands import end_of, state_in

IDLE_SECONDS = 20
# For its first seconds, a job that started with this share of its time left counts as having all of it.
FRESH_SECONDS, FRESH_SHARE = 5, 0.85
# How long a job does without the pulse; and if it has never seen it move. One may follow the other, within two minutes.
_ORPHAN_SECONDS, _FIRST_PULSE_SECONDS = 70, 30
_MISSED_SECONDS = 12
# SLURM follows its SIGTERM with SIGKILL after a time that each site sets, often 30 s.
_GRACE_SECONDS = 20
_LAST_SECONDS = 5


def main(folder: str, file_wait: float, began: str, shape: str, lifetime: str, totals: str) -> None:
    job_id = f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    node = os.environ["SLURMD_NODENAME"]
    asked, given = json.loads(totals), _given()
    _exit_if_short(asked, given)
    job = _ClockedJob(folder, file_wait, job_id, Offer(f"job {job_id} on {node}", shape, _offered(asked, given), node))

    def on_sigterm(*_: object) -> None:
        # A kill for memory is no planned departure, and only the log tells them apart.
        if state_in(end_of("/proc/self/fd/1")) == "OUT_OF_MEMORY":
            os._exit(1)
        job.terminate(_GRACE_SECONDS)

    signal.signal(signal.SIGTERM, on_sigterm)
    left = int(began) + float(lifetime) - time.time()
    # After a slow start it goes by the time that it really has, or it would hold out for a fresher job.
    job.set_end(left, min(float(lifetime), left / FRESH_SHARE))
    job.serve(IDLE_SECONDS, tick=job.tick)
    if job.client_silence > _MISSED_SECONDS:
        # Or each would start in turn, and wait for a client that is gone. One that lives replaces them.
        with contextlib.suppress(commands.Refused):
            queued = [other for other, listing in commands.jobs_of(folder).items() if listing.state == "PENDING"]
            commands.cancel(queued, only_queued=True)


def node_of(worker: str) -> str:
    """From the name that `main` gives it, which outlives its job."""
    return worker.rpartition(" on ")[2]


class _ClockedJob(SpoolJob):
    """Keeps a clock of its own, and follows what the client says."""

    def __init__(self, folder: str, file_wait: float, job_id: str, offer: Offer) -> None:
        super().__init__(folder, file_wait, job_id, offer)
        self._made_at = time.monotonic()
        self._patience = max(_FIRST_PULSE_SECONDS, 1.5 * file_wait)

    def set_end(self, seconds_left: float, lifetime: float) -> None:
        # SLURM's own signal can be half a minute early or late. This clock ends a little before the limit.
        self.limit_time(seconds_left - min(2 + lifetime / 200, 30), lifetime)

    def has_time_for(self, terms: Terms) -> bool:
        is_fresh = time.monotonic() < self._made_at + FRESH_SECONDS
        return super().has_time_for(terms) and (is_fresh or terms.seconds <= self.seconds_left())

    def hear(self, note: Mapping[str, Any]) -> None:
        if note["leave"]:
            self.drain()
        if note["time"]:
            self.set_end(*note["time"])

    def tick(self) -> None:
        if self.seconds_left() < _LAST_SECONDS:
            self.drain()
        if self.client_silence > max(_ORPHAN_SECONDS if self.has_heard_pulse else 0, self._patience):
            print(f"the client has given no sign of life for {self.client_silence:.0f} s", flush=True)
            self.terminate(0)


def _given() -> dict[str, float]:
    """What this job has, which may be a whole node. What SLURM's variables do not say is left out."""
    cpus = int(os.environ.get("SLURM_CPUS_ON_NODE", 0))
    mebibytes = int(os.environ.get("SLURM_MEM_PER_NODE", 0)) or int(os.environ.get("SLURM_MEM_PER_CPU", 0)) * cpus
    given: dict[str, float] = {name: amount for name, amount in [("CPU", cpus), ("memory", mebibytes << 20)] if amount}
    if (devices := visible_gpus()) is not None:
        given["GPU"] = len(devices)
    elif "SLURM_GPUS_ON_NODE" in os.environ:
        given["GPU"] = int(os.environ["SLURM_GPUS_ON_NODE"])
    return given


def _exit_if_short(asked: dict[str, float], given: dict[str, float]) -> None:
    """A site's plugin, `setup=` or an option that farcall does not know may have left the job less than it needs."""
    if short := [name for name in asked if given.get(name, math.inf) < asked[name]]:
        has, needs = (describe([(name, amounts[name]) for name in short]) for amounts in (given, asked))
        print(f"{UNFIT_MARK}it has {has}, but its tasks need {needs}. Check sbatch= and setup=.", flush=True)
        sys.exit(UNFIT)


def _offered(asked: dict[str, float], given: dict[str, float]) -> dict[str, float]:
    offered = {"CPU": 1, **asked, "memory": max(memory_bytes(), asked.get("memory", 0)), **given}
    if "GPU" not in asked:
        offered.pop("GPU", None)
    return offered

"""What runs in a job: it serves the spool until it is idle, its time is up or its client is gone."""

import contextlib
import json
import math
import os
import signal
import time
from typing import Any

from ...system.machine import memory_bytes, visible_gpus
from ..common.spool.job import SpoolJob
from ..common.spool.messages import Offer
from . import commands
from .commands import end_of, state_in

# Files in the run's folder. The watchdog rewrites the first while the client lives; the client writes the second.
PULSE, NOTES = "pulse", "notes"
IDLE_SECONDS = 20
FRESH_SHARE = 0.85
ORPHAN_SECONDS = 75
# SLURM follows its SIGTERM with SIGKILL after a time that each site sets, often 30 s.
_GRACE_SECONDS = 20
_LAST_SECONDS = 5


def worker_name(job: str, node: str) -> str:
    return f"job {job} on {node}"


def main(folder: str, file_wait: float, began: str, shape: str, lifetime: str, totals: str) -> None:
    job_id = f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    node = os.environ["SLURMD_NODENAME"]
    job = SpoolJob(folder, file_wait, job_id, Offer(worker_name(job_id, node), shape, _given(json.loads(totals)), node))

    def on_sigterm(*_: object) -> None:
        # A kill for memory is no planned departure, and only the log tells them apart.
        if state_in(end_of("/proc/self/fd/1")) == "OUT_OF_MEMORY":
            os._exit(1)
        job.terminate(_GRACE_SECONDS)

    signal.signal(signal.SIGTERM, on_sigterm)
    minder = _Minder(job, job_id, folder)
    left = int(began) + float(lifetime) - time.time()
    # After a slow start it goes by the time that it really has, or it would hold out for a fresher job.
    minder.set_end(left, min(float(lifetime), left / FRESH_SHARE))
    job.serve(IDLE_SECONDS, tick=minder.tick)
    if minder.is_orphaned:
        with contextlib.suppress(commands.Refused):
            queued = [other for other, listing in commands.jobs_of(folder).items() if listing.state == "PENDING"]
            commands.cancel(queued, only_queued=True)


class _Minder:
    """Keeps a job's clock, and follows what the client says."""

    def __init__(self, job: SpoolJob, job_id: str, folder: str) -> None:
        self._job, self._id, self._folder = job, job_id, folder
        self._ends_at, self._heard_at = math.inf, time.monotonic()
        self._last: dict[str, Any] = {}
        self.is_orphaned = False

    def set_end(self, seconds_left: float, lifetime: float) -> None:
        # SLURM's own signal can be half a minute early or late. This clock ends a little before the limit.
        left = seconds_left - min(2 + lifetime / 200, 30)
        self._ends_at = time.monotonic() + left
        self._job.limit_time(left, lifetime)

    def tick(self) -> None:
        now = time.monotonic()
        if self._news(PULSE) is not None:
            self._heard_at = now
        if note := (self._news(NOTES) or {}).get(self._id):
            if note["leave"]:
                self._job.drain()
            if note["time"]:
                self.set_end(*note["time"])
        if now > self._ends_at - _LAST_SECONDS:
            self._job.drain()
        if now > self._heard_at + ORPHAN_SECONDS and not self.is_orphaned:
            print(f"the client has given no sign of life for {ORPHAN_SECONDS} s", flush=True)
            self.is_orphaned = True
            self._job.terminate(0)

    def _news(self, name: str) -> Any:
        try:
            with open(f"{self._folder}/{name}", "rb") as file:
                content = json.load(file)
        except (OSError, ValueError):
            return None
        before, self._last[name] = self._last.get(name), content
        return None if content == before else content


def _given(asked: dict[str, float]) -> dict[str, float]:
    """What the job has, which may be a whole node."""
    cpus = int(os.environ.get("SLURM_CPUS_ON_NODE", 1))
    mebibytes = int(os.environ.get("SLURM_MEM_PER_NODE", 0)) or int(os.environ.get("SLURM_MEM_PER_CPU", 0)) * cpus
    found = {"CPU": cpus, "memory": mebibytes << 20 or memory_bytes()}
    if "GPU" in asked:
        found["GPU"] = len(visible_gpus() or ())
    return asked | {name: max(amount, asked.get(name, 0)) for name, amount in found.items()}

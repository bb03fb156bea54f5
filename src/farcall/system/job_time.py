"""How long the SLURM job that this process belongs to may still run."""

import os
import subprocess

from .time_spans import seconds


def job_time() -> tuple[float, float] | None:
    """Return the seconds left and the whole limit; or None outside a job, without a limit, or if SLURM is silent."""
    if not (job := os.environ.get("SLURM_JOB_ID")):
        return None
    # The user's SQUEUE_* variables could hide the job.
    env = {name: value for name, value in os.environ.items() if not name.startswith("SQUEUE_")}
    command = ["squeue", "--noheader", f"--jobs={job}", "--format=%A %L %l"]
    try:
        lines = subprocess.run(command, env=env, capture_output=True, text=True, timeout=10).stdout.splitlines()
        # The id of an array's last job also names the whole array.
        (spans,) = [spans for found, *spans in map(str.split, lines) if found == job]
        left, limit = (seconds("time", f"0:{span:0>5}" if span.count(":") == 1 else span) for span in spans)
    except (OSError, ValueError, subprocess.TimeoutExpired):
        return None
    return left, limit

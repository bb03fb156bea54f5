"""What the end of a job means for its work, and how to say it."""

from ..base import BatchLost
from ..common.spool.launch import why_unfit

_PLANNED = {"CANCELLED": "was cancelled", "PREEMPTED": "was pre-empted", "COMPLETED": "was told to end"}


def is_planned(state: str) -> bool:
    return state in ("CANCELLED", "PREEMPTED")


def loss(job: str, worker: str, state: str, lifetime: float, log: str | None) -> BatchLost:
    """For the batches that a job had when it ended."""
    if state == "TIMEOUT":
        return BatchLost(f"SLURM job {job} reached its time limit of {lifetime:g} s", worker=worker, lifetime=lifetime)
    if state in _PLANNED:
        return BatchLost(f"SLURM job {job} {_PLANNED[state]}", worker=worker, planned=True)
    if state == "OUT_OF_MEMORY":
        return BatchLost(f"SLURM job {job} ran out of memory{_quoted(log)}", worker=worker, out_of_memory=True)
    text = f"SLURM job {job} ended as {state}{_quoted(log)}"
    return BatchLost(text, worker=worker, blameless=state in ("NODE_FAIL", "BOOT_FAIL"))


def failed_start(job: str, state: str, log: str | None, shared_folder: str) -> str:
    if log is None:
        return (
            f"SLURM job {job} ended as {state} and left no log, so its node probably cannot see the shared folder "
            f"{shared_folder}. Pass shared_folder= with one that the client and all nodes have under the same path."
        )
    cause = why_unfit(log) or f"it ended as {state}"
    return f"SLURM job {job} could not start work: {cause.rstrip('.')}{_quoted(log)}"


def _quoted(log: str | None) -> str:
    return f". Its last lines of log:\n{log}" if log else ""

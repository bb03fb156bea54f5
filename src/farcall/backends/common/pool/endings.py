"""What the end of a job means for its work, and how to say it."""

from ...base import BatchLost
from ..spool.launch import why_unfit
from .dialect import JobState

# A job that lives is heard from more often than this.
_LONG_SILENCE = 10
_PLANNED = JobState.CANCELLED, JobState.PREEMPTED, JobState.COMPLETED


def loss(job: str, worker: str, state: JobState, lifetime: float, silence: float, log: str | None) -> BatchLost:
    """Return the error for the batches that a job had when it ended. `job` is as in "SLURM job 7"."""
    if state is JobState.TIMEOUT:
        return BatchLost(f"{job} {state.value} of {lifetime:g} s", worker=worker, lifetime=lifetime)
    if state in _PLANNED:
        return BatchLost(f"{job} {state.value}", worker=worker, planned=True)
    if state is JobState.WORKER_LOST and silence > _LONG_SILENCE:  # A task can kill its worker, but hardly freeze it.
        return BatchLost(f"the worker of {job} has not answered for {silence:.0f} s", worker=worker, blameless=True)
    if state is JobState.OUT_OF_MEMORY:
        return BatchLost(f"{job} {state.value}", worker=worker, out_of_memory=True)
    return BatchLost(f"{job} {state.value}{_quoted(log)}", worker=worker, blameless=state is JobState.NODE_FAILED)


def failed_start(job: str, how: str, log: str | None, shared_folder: str) -> str:
    """Explain why a job ended before it served the spool. `how` completes "The job ..."."""
    if log is None:
        return (
            f"{job} {how} and left no log, so its node probably cannot see the shared folder {shared_folder}. "
            "Pass shared_folder= with one that the client and all nodes have under the same path."
        )
    cause = why_unfit(log) or f"it {how}"
    return f"{job} could not start work: {cause.rstrip('.')}{_quoted(log)}"


def _quoted(log: str | None) -> str:
    return f"\nIts last lines of log:\n{log}" if log else ""

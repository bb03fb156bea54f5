"""The jobs of one launch, and the folder that holds their script, their logs and their plan."""

import functools
import json
import math
import shutil
import time
from pathlib import Path
from typing import NamedTuple

from ...backends.common.pool.commands import end_of
from ...backends.common.pool.dialect import JobBrief, JobState, Refused, Submission, Way, load_dialect
from ...backends.common.pool.watchdog import end_jobs

_ENDING_SECONDS = 30
_FIRST_PAUSE, _LONGEST_PAUSE = 1.0, 15.0


class ScriptPlan(NamedTuple):
    """What each job of a launch runs, and how it asks for its successor."""

    journal: str
    # The words after `farcall run`, and the variables that this command had.
    words: list[str]
    variables: dict[str, str]
    # The scheduler's arguments, and the time limit in seconds.
    request: list[str]
    lifetime: float


class JobChain:
    """The jobs that run one script in turn. Any method that asks the scheduler may raise `Refused`."""

    def __init__(self, dialect_address: str, folder: str) -> None:
        self.folder, self.dialect = Path(folder), load_dialect(dialect_address, folder)
        self._wait, self._ask_at, self._pause = "", -math.inf, _FIRST_PAUSE

    def write_plan(self, plan: ScriptPlan) -> None:
        (self.folder / "plan").write_text(json.dumps(plan._asdict()))

    def read_plan(self) -> ScriptPlan:
        return ScriptPlan(**json.loads((self.folder / "plan").read_text()))

    def submit(self, plan: ScriptPlan) -> str:
        """Queue a job that starts when all earlier ones are gone, and return its id."""
        brief = JobBrief("script", {}, {}, plan.lifetime, idle=None, queue_wait=0, submitted_at=time.time())
        log = str(self.folder / "logs" / str(time.time_ns()))
        way = Way(tuple(plan.request), {})
        (job,) = self.dialect.submit(Submission(way, 1, plan.lifetime, (), log, brief, runs_the_script=True))
        return job

    def what_is_awaited(self) -> str:
        """Say which job is to run the script next, or return "" if none is left. It asks ever less often."""
        if time.monotonic() >= self._ask_at:
            self._wait = self._describe_next_job()
            self._ask_at, self._pause = time.monotonic() + self._pause, min(2 * self._pause, _LONGEST_PAUSE)
        return self._wait

    def last_words(self) -> str:
        """Return the end of the latest job's own log, which says why it could not start the script."""
        logs = sorted(self.folder.glob("logs/*"))
        return (logs and end_of(str(logs[-1]))) or ""

    def end(self) -> bool:
        """Cancel all jobs and remove the folder. Return whether they are known to be gone."""
        if are_gone := end_jobs(self.dialect, _ENDING_SECONDS):
            self.remove_folder()
        return are_gone

    def remove_folder(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

    def _describe_next_job(self) -> str:
        try:
            jobs = self.dialect.live_jobs()
        except Refused as refusal:
            return f"{self.dialect.name} cannot be asked about the script's job: {refusal}"
        if not jobs:
            return ""
        # One that runs comes before its successor, and that before one which is ending.
        order = [JobState.RUNNING, JobState.SUSPENDED, JobState.QUEUED, JobState.ENDING]
        job = min(jobs, key=lambda job: (order.index(jobs[job].state), int(job)))
        reason = f" ({jobs[job].reason})" if jobs[job].reason else ""
        return f"The script's job {job} {jobs[job].state.value}{reason}."


@functools.cache
def chain_in(dialect_address: str, folder: str) -> JobChain:
    """Return this process's one view of these jobs, so that a command which polls spares the scheduler."""
    return JobChain(dialect_address, folder)

"""This module is what the commands do about tasks that go on while no script is alive."""

import sys
import time

from ..display import text
from ..display.summary import Outliving, RunningTask, Summary
from ..errors import FarcallError
from ..journal.adoption.survey import Surveyor, survey

_MOST_RUNNING = 20
# A job notices within this time that its script is gone, and then says where its tasks are.
_SECONDS_TO_NOTICE, _SECONDS_BETWEEN_READINGS = 20, 1


def add_to_summary(summary: Summary, journal: str) -> None:
    """Add to the summary of a run that is not live the tasks that are still with jobs."""
    if summary.state == "running" or not (found := survey(journal)).has_jobs:
        return
    summary.outliving = Outliving(found.running, found.queued, found.ended, found.failed)
    now = time.time()
    summary.running_tasks = [
        RunningTask(task.label, task.worker, task.started, max(0, now - task.started))
        for task in found.tasks[:_MOST_RUNNING]
    ]


def print_stacks(journal: str, label: str | None) -> bool:
    """Print where the tasks are, or the one with this label. Return False if no task runs."""
    surveyor, deadline = Surveyor(journal), time.monotonic() + _SECONDS_TO_NOTICE
    while tasks := surveyor.look().tasks:
        if not (wanted := [task for task in tasks if label in (None, task.label)]):
            raise FarcallError(f"{label} is not running")
        if all(task.stack for task in wanted) or time.monotonic() > deadline:
            for task in wanted:
                took, age = (text.duration(max(0, round(time.time() - at))) for at in (task.started, task.seen))
                heading = f"{task.label} on {task.worker}, for {took}" + (f", as of {age} ago:" if task.seen else ":")
                print(text.harmless(f"{heading}\n{task.stack or '  (its worker has not said where it is)'}\n"))
            return True
        time.sleep(_SECONDS_BETWEEN_READINGS)
    return False


def print_output(journal: str, label: str | None, *, follow: bool) -> None:
    """Print what tasks, or the one with this label, have printed since their script died.

    To `follow` is to go on until none runs or waits for a job.
    """
    surveyor, deadline = Surveyor(journal), time.monotonic() + _SECONDS_TO_NOTICE
    while True:
        found = surveyor.look()
        for piece in surveyor.new_output():
            if label in (None, piece.task):
                for line in text.printed_lines(piece.text):
                    print(line if label else f"[{text.harmless(piece.task)}] {line}")
        is_unheard_of = not all(task.seen for task in found.tasks) and time.monotonic() < deadline
        if not (is_unheard_of or (follow and (found.running or found.queued))):
            return
        time.sleep(_SECONDS_BETWEEN_READINGS)


def end_jobs(journal: str) -> bool:
    """Record the finished results, and end all jobs. Return whether there were any."""
    if not Surveyor(journal).has_jobs:
        return False
    from ..journal.adoption.ending import wind_up  # Slow to import

    results = wind_up(journal)
    print(f"Ended the jobs, and recorded {text.counted(results, 'result')} that they had finished.", file=sys.stderr)
    return True

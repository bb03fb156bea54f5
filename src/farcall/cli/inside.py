"""`farcall stack` and `farcall debug`, which look inside a task: one that is running, and one that has failed."""

import pdb
import sys
import time
import traceback

from ..display import text
from ..display.summary import latest_run, running_tasks
from ..errors import FarcallError, JournalError
from ..journal import schema
from ..journal.reading import find_task
from . import outliving
from .journals import require_running

_SECONDS_TO_ANSWER, _SECONDS_BETWEEN_READINGS = 10, 0.25
_MOST_TASKS = 1000


def stack(journal: str, task: str | None) -> int:
    """Print where tasks are.

    Workers report that every few seconds, so this waits for reports newer than the question.
    """
    with latest_run(journal) as (summary, database):
        wanted = find_task(database, task).label if task and summary.state != "running" else None
    if summary.state != "running" and outliving.print_stacks(journal, wanted):
        return 0
    deadline, asked_at = time.monotonic() + _SECONDS_TO_ANSWER, 0.0
    while True:
        with latest_run(journal) as (summary, database):
            require_running(summary, f"no task of {journal} runs")
            if schema.format_of(database) == 1:
                raise FarcallError(f"{journal} is run by an earlier farcall, which records no stacks")
            found = running_tasks(database, summary, _MOST_TASKS)
            if task:
                _, stage, number, label = find_task(database, task)
                name = next(other.name for other in summary.stages if other.id == stage)
                found = [entry for entry in found if entry[0].task in (f"{name}#{number}", f"{name}[{number}]")]
        asked_at = asked_at or summary.updated
        is_complete = len(found) >= (1 if task else min(summary.counts().get("executing", 0), _MOST_TASKS))
        is_fresh = summary.updated > asked_at and all(where and seen > asked_at for _, where, seen in found)
        if (is_complete and is_fresh) or time.monotonic() > deadline:
            break
        time.sleep(_SECONDS_BETWEEN_READINGS)
    if task and not found:
        raise FarcallError(f"{label} is not running")
    for running, where, seen in found:
        age = f", as of {text.duration(summary.updated - seen)} ago" if seen <= asked_at else ""
        print(text.harmless(f"{running.task} on {running.worker}, for {text.duration(round(running.seconds))}{age}:"))
        print(text.harmless(where or "  (its worker has not said where it is)"), end="\n\n")
    if not found:
        print(text.harmless(f"No task has been running for long. {summary.waiting}".rstrip()))
    return 0


def debug(journal: str, task: str) -> int:
    """Run a failed task again in this process, and open the debugger where it raises."""
    from ..api.replaying import replay  # Slow to import

    try:
        value = replay(journal, task)
    except JournalError:
        raise
    except BaseException as error:
        frames = error.__traceback__
        while frames and frames.tb_next and frames.tb_frame.f_globals.get("__name__", "").startswith("farcall."):
            frames = frames.tb_next
        traceback.print_exception(error.with_traceback(frames))
        pdb.post_mortem(frames)
        return 1
    print(f"{text.harmless(task)} does not fail here. It returned {text.one_line(repr(value), 1000)}", file=sys.stderr)
    return 0

"""`farcall logs`, which prints what a run or one of its tasks has printed.

There are two sources. A detached run has a log file, with the script's own output too. The journal has only the tasks'
output, but knows which task printed what.
"""

import os
import sqlite3
import sys
import time
from collections.abc import Callable

from ..display import text
from ..display.summary import RunningTask, Summary, latest_run, running_tasks
from ..journal import schema
from ..journal.notebook.table import arguments_as_text
from ..journal.reading import find_task
from ..remote import launches
from . import outliving

_SECONDS_BETWEEN_READINGS = 0.5


def logs(journal: str, task: str | None, *, follow: bool) -> int:
    show_more = _of_log(journal) if task is None and _log_is_current(journal) else _of_journal(journal, task, follow)
    while follow and launches.is_live(journal):
        show_more()
        time.sleep(_SECONDS_BETWEEN_READINGS)
    show_more()
    if os.path.isfile(journal) and not launches.is_live(journal):
        outliving.print_output(journal, task and _label_of(journal, task), follow=follow)
    if follow and (trouble := _trouble(journal)):
        print(f"farcall: {trouble}", file=sys.stderr)
        return 1
    return 0


def _log_is_current(journal: str) -> bool:
    """Return whether the log file is of the latest run. It is not if the script has since run in the foreground."""
    if not os.path.isfile(log := launches.log_of(journal)):
        return False
    launch, run = launches.latest_launch(journal), launches.latest_run(journal)
    return bool(launch and launch.is_live) or not run or os.path.getmtime(log) + 0.05 >= run.started


def _of_log(journal: str) -> Callable[[], None]:
    """Return a function that prints what has been added to the log file since its last call."""
    launch = launches.latest_launch(journal)
    position = launch.offset if launch else 0

    def show_more() -> None:
        nonlocal position
        with open(launches.log_of(journal), "rb") as log:
            log.seek(position)
            while data := log.read(1 << 20):
                position += sys.stdout.buffer.write(data)
        sys.stdout.flush()

    return show_more


def _of_journal(journal: str, task: str | None, follow: bool) -> Callable[[], None]:
    """Return a function that prints the output that the journal has recorded since its last call."""
    launches.await_journal(journal, patiently=follow)
    with latest_run(journal) as (summary, database):
        run, stage, last, heading = summary.run, None, 0, ""
        if task:
            heading = _failure_heading(task, database)
            task, run, stage = _find(task, summary, database)
    if heading:
        print(text.harmless(heading), file=sys.stderr)

    def show_more() -> None:
        nonlocal last
        query = (
            "SELECT rowid, task, text FROM output WHERE rowid > ?1 AND run = ?2"
            " AND (?3 IS NULL OR task = ?3) AND (?4 IS NULL OR stage = ?4) ORDER BY rowid LIMIT 1000"
        )
        while True:  # In pages, since a reader can hold up the run's commits, and a pager can hold up this.
            with schema.reading(journal) as database:
                rows = database.execute(query, (last, run, task, stage)).fetchall()
            if not rows:
                return
            last = rows[-1][0]
            for _, name, printed in rows:
                for line in text.printed_lines(printed):
                    print(line if task else f"[{text.harmless(name)}] {line}")

    return show_more


def _label_of(journal: str, task: str) -> str:
    with schema.reading(journal) as database:
        return find_task(database, task).label


def _failure_heading(task: str, database: sqlite3.Connection) -> str:
    """Return a line with the arguments of a task, if it has failed and the journal has them."""
    run, stage, number, label = find_task(database, task)
    query = "SELECT type FROM failures WHERE run = ? AND stage = ? AND ? BETWEEN start AND start + count - 1"
    failure = database.execute(query, (run, stage, number)).fetchone()
    arguments = failure and arguments_as_text(database, run, stage, number)
    return f"{label} ({arguments}) failed with {failure[0]}" if arguments else ""


def _find(task: str, summary: Summary, database: sqlite3.Connection) -> tuple[str, int, int | None]:
    """Return a task's label, the run in which it printed, and its stage there if that is known.

    The run is an earlier one if it was reused or adopted.
    """
    _, stage, number, label = find_task(database, task)
    (run,) = database.execute("SELECT max(run) FROM output WHERE task = ?", (label,)).fetchone()
    query = (
        "SELECT 1 FROM uses JOIN stages ON (stages.run, stages.id) = (uses.run, uses.stage)"
        " WHERE uses.run = ?1 AND stage = ?2 AND reused AND ?3 BETWEEN start AND start + count - 1"
    )
    may_be_reused = database.execute(query, (summary.run, stage, number)).fetchone()
    is_adopted = any(each.task == label and each.started < summary.started for each in _running(database, summary))
    is_earlier = run not in (None, summary.run) and (may_be_reused or is_adopted)
    return (label, run, None) if is_earlier else (label, summary.run, stage)


def _running(database: sqlite3.Connection, summary: Summary) -> list[RunningTask]:
    return [task for task, _, _ in running_tasks(database, summary, -1)] if schema.format_of(database) > 1 else []


def _trouble(journal: str) -> str:
    """Return what went wrong with a run that has ended, if anything did."""
    launch, run = launches.latest_launch(journal), launches.latest_run(journal)
    if launch and launch.reason and _log_is_current(journal):
        return launch.reason
    if launch and launch.status is not None and _log_is_current(journal):
        return f"the script ended with status {launch.status}" if launch.status else ""
    if (run.state == "killed") if run else launch:
        return "the run's client is dead. The command that started the run resumes it."
    return f"the run is {run.state}" if run and run.state != "finished" else ""

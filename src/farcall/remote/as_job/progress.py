"""This tells whether a script's last job achieved anything, so that one which hangs is not renewed for ever."""

import os

from ...journal import schema
from ...journal.adoption.survey import survey
from .. import launches
from ..launches import Launch


def next_run(journal: str) -> int:
    """Return the least number that the journal's next run can have."""
    return run.id + 1 if (run := launches.latest_run(journal)) else 0


def has_stalled(journal: str, launch: Launch) -> bool:
    """Return whether no task has finished, run or been queued since the launch's last job started the script."""
    if not os.path.exists(journal):
        return True
    with schema.reading(journal) as database:
        query = "SELECT 1 FROM stages WHERE run >= ? AND (done > reused OR running)"
        if database.execute(query, (launch.first_run,)).fetchone():
            return False
    tasks = survey(journal)
    # Results that already waited at an earlier renewal are no news.
    launches.note(journal, uncollected=tasks.ended)
    return not (tasks.running or tasks.queued or tasks.ended > launch.uncollected)

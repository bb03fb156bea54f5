"""`farcall cancel`, which stops a run or one of its tasks.

The client may be on another machine that shares the disk, so it is asked through a file beside the journal, and not by
a signal.
"""

import sys
import time

from ..display.summary import latest_run
from ..display.text import harmless
from ..errors import FarcallError
from ..journal.adoption.ending import stop_one
from ..journal.adoption.survey import Surveyor
from ..journal.reading import find_task
from ..journal.stopping import ask_to_stop, request_for
from ..remote import launches
from ..system.files import is_the_users, remove
from . import outliving
from .journals import require_running

_STOPPING_SECONDS = 45


def cancel(journal: str) -> int:
    """Ask a run to stop, and wait until it has."""
    launch = launches.latest_launch(journal)
    if launch and launch.is_live:
        require_owner(launches.record_of(journal))
        launches.stop(journal)
    else:
        if launch and launch.jobs_folder:  # It is left if someone has cancelled the jobs in the scheduler.
            launch.chain().remove_folder()
        launches.await_journal(journal, patiently=False)
        with latest_run(journal) as (summary, _):
            pass
        if summary.state != "running" and outliving.end_jobs(journal):
            return 0
        require_running(summary, f"the run of {journal} cannot be stopped")
        require_owner(journal)
        ask_to_stop(journal, summary.run)
    deadline = time.monotonic() + _STOPPING_SECONDS
    while launches.is_live(journal):
        if time.monotonic() > deadline:
            raise FarcallError(f"the run was asked to stop, but its client has not done so in {_STOPPING_SECONDS} s")
        time.sleep(launches.POLL_SECONDS)
    outliving.end_jobs(journal)
    print("Stopped. The command that started the run resumes it.", file=sys.stderr)
    return 0


def cancel_task(journal: str, task: str) -> int:
    """Have the client cancel one task, and wait until it has taken the request."""
    with latest_run(journal) as (summary, database):
        is_without_script = summary.state != "running" and Surveyor(journal).has_jobs
        if not is_without_script:
            require_running(summary, f"no task of {journal} can be stopped")
        require_owner(journal)
        run, stage, number, label = find_task(database, task)
        for table in "uses", "failures":
            query = f"SELECT 1 FROM {table} WHERE run = ? AND stage = ? AND ? BETWEEN start AND start + count - 1"
            if database.execute(query, (run, stage, number)).fetchone():
                raise FarcallError(f"{label} has already ended")
    if not is_without_script:
        _await_taken(journal)
        ask_to_stop(journal, run, (stage, number))
        _await_taken(journal)
    elif not stop_one(journal, label):
        raise FarcallError(f"{label} is not with any job")
    print(f"Cancelled {harmless(label)}. The rest of the run goes on.", file=sys.stderr)
    return 0


def _await_taken(journal: str) -> None:
    """Wait until the client has removed the file with a request. There is room for only one at a time."""
    deadline = time.monotonic() + _STOPPING_SECONDS
    while request_for(journal).exists():
        if time.monotonic() > deadline or not launches.is_live(journal):
            remove(request_for(journal))
            raise FarcallError("the run's client did not answer")
        time.sleep(launches.POLL_SECONDS)


def require_owner(path: str) -> None:
    if not is_the_users(path):
        raise FarcallError(f"{path} belongs to another user. Only its owner can stop the run.")

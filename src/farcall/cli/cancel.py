"""`farcall cancel`."""

import os
import sys
import time

from ..display.summary import latest_run
from ..errors import FarcallError
from ..journal.stopping import ask_to_stop
from ..remote import launches

_STOPPING_SECONDS = 45


def cancel(journal: str) -> int:
    launch = launches.latest_launch(journal)
    if launch and launch.is_live:
        require_owner(launches.record_of(journal))
        launches.note(journal, stop=True)
    else:
        launches.await_journal(journal, patiently=False)
        with latest_run(journal) as (summary, _):
            if summary.state != "running":
                how = "its client is dead" if summary.state == "killed" else f"it is {summary.state}"
                raise FarcallError(f"the run of {journal} cannot be stopped: {how}")
        require_owner(journal)
        ask_to_stop(journal, summary.run)
    deadline = time.monotonic() + _STOPPING_SECONDS
    while launches.is_live(journal):
        if time.monotonic() > deadline:
            raise FarcallError(f"the run was asked to stop, but its client has not done so in {_STOPPING_SECONDS} s")
        time.sleep(launches.POLL_SECONDS)
    print("Stopped. The command that started the run resumes it.", file=sys.stderr)
    return 0


def require_owner(path: str) -> None:
    if os.stat(path).st_uid != os.geteuid():
        raise FarcallError(f"{path} belongs to another user. Only its owner can stop the run.")

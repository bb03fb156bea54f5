"""This adds to a run's summary what only its launch knows: whether the script waits, goes on or has ended, and how.

A journal tells of executors. A script lives before its first one, and after its last.
"""

import dataclasses
import os
import time

from ..display.summary import Summary, latest_run
from ..errors import JournalError
from . import launches
from .launches import Launch

# The exit statuses that stand for SIGINT, SIGKILL and SIGTERM.
_STATES = {130: "interrupted", 137: "killed", 143: "killed"}


def summary_of(journal: str) -> Summary:
    """Return the summary of the latest run, with its script's state. A launched script may have no run yet."""
    launch = launches.latest_launch(journal)  # First, so that a script which has ended has also closed its run.
    try:
        with latest_run(journal) as (summary, _):
            if not (launch and launch.is_live and not launch.awaited and _is_of_an_earlier_start(summary, launch)):
                return _with_launch(summary, launch)
    except JournalError:
        if not (launch and launch.as_job and (launch.is_live or not os.path.exists(journal))):
            raise
    assert launch
    empty = Summary(
        run=0,
        state="killed",
        started=launch.started,
        updated=launch.ended or launch.started,
        backend="",
        python="",
        script=launch.script,
        waiting="",
        stages=[],
        failures=[],
        other_failures=0,
    )
    return _with_launch(empty, launch)


def with_script(journal: str, summary: Summary) -> Summary:
    return _with_launch(summary, launches.latest_launch(journal))


def _with_launch(summary: Summary, launch: Launch | None) -> Summary:
    if not launch or summary.state == "running" or not _is_the_latest_start(launch, summary):
        return summary
    changed = dataclasses.replace
    if _is_of_an_earlier_start(summary, launch):
        summary = changed(summary, started=launch.started, updated=launch.ended or launch.started)
    if launch.awaited or (launch.is_live and launch.as_job and not launch.jobs):
        return changed(summary, state="queued", waiting=launch.awaited or "The script's job is being submitted.")
    if launch.is_live:
        waiting = "The script has no executor open."
        return changed(summary, state="running", waiting=waiting, host=launch.host, pid=launch.pid, updated=time.time())
    if launch.status is None:
        state = "killed" if summary.state == "finished" else summary.state
        return changed(summary, state=state, script_end=launch.reason or "the script vanished before its end")
    if not launch.status:
        return changed(summary, exit_status=0, state=summary.state if summary.run else "finished")
    state = "interrupted" if launch.stop else _STATES.get(launch.status, "failed")
    end = launch.reason or f"the script ended with status {launch.status}"
    return changed(summary, state=state, exit_status=launch.status, script_end=end)


def _is_of_an_earlier_start(summary: Summary, launch: Launch) -> bool:
    """Say whether a run had ended before the launch. A job's clock may be behind, so its process counts too."""
    is_its_run = (summary.host, summary.pid) == (launch.host, launch.pid) or 0 < launch.first_run <= summary.run
    return summary.state != "running" and summary.started < launch.started and not is_its_run


def _is_the_latest_start(launch: Launch, summary: Summary) -> bool:
    """Return False if the script has since run in the foreground."""
    is_its_run = (summary.host, summary.pid) == (launch.host, launch.pid)
    return launch.is_live or is_its_run or summary.started <= (launch.ended or launch.started)

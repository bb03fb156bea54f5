"""This module ends the work that has outlived a script, when no run has the journal open."""

import atexit
import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from ...errors import FarcallError, JournalError
from ...system.event_log import log
from ...system.threads import Threads
from ..database import Database
from ..files.judge import Judge
from ..files.vantage import Kinship
from .following import Adoption

# The journals in which this script has left work of earlier runs, each with the id of the process that did.
_left: dict[Path, int] = {}


def wind_up(journal: "str | os.PathLike[str]") -> int:
    """Record the finished results, stop all tasks and jobs, and remove their folders. Return the number of results."""
    with _adopting(journal) as adoption:
        results, _ = adoption.begin()
        if adoption.close(stops_all=True):
            raise FarcallError(f"the jobs of {journal} were told to end, but are not gone yet. Try again later.")
        return results


def stop_one(journal: "str | os.PathLike[str]", label: str) -> bool:
    """Stop a task, and say whether a job had it."""
    with _adopting(journal) as adoption:
        adoption.begin()
        return adoption.stop_task(label)


def wind_up_at_exit(journal: Path, *, is_wanted: bool) -> None:
    """Say whether the script's normal end is to stop what it has not asked for. A later executor may still ask."""
    if is_wanted:
        _left[journal] = os.getpid()
    else:
        _left.pop(journal, None)


@contextlib.contextmanager
def _adopting(journal: "str | os.PathLike[str]") -> Iterator[Adoption]:
    def ask_a_worker(*_: object) -> list[object]:
        raise JournalError("no worker can be asked without a run")

    background = Threads("contents")
    with contextlib.closing(Database(journal, None)) as database:
        judge = Judge(database, Kinship(False, False, False), background, ask_a_worker)
        yield Adoption(database, judge)
    background.end()


@atexit.register
def _wind_up_at_exit() -> None:
    # An interactive session goes on after an exception.
    error = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
    if error is not None and not isinstance(error, KeyboardInterrupt):
        return
    for journal, process in _left.items():
        if process == os.getpid() and journal.exists():
            try:
                wind_up(journal)
            except FarcallError as failure:
                log.warning("the jobs of an earlier run could not be ended: %s", failure)

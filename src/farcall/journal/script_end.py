"""This module notes that the script has ended early: by a signal, or in an exception.

After an exception, the run shows as failed, and `prune` keeps what the rest would have used.
"""

import atexit
import contextlib
import os
import socket
import sqlite3
import sys
from pathlib import Path

from ..errors import JournalError
from . import schema
from .database import SCRIPT_START, Database

# Each journal that this script has opened, with the id of the process that did.
_journals: dict[Path, int] = {}
# Those in which an exception has cut a `with` block short. The script may yet catch that, and end well.
_cut_short: set[Path] = set()


def note_failure_at_exit(journal: Path) -> None:
    _journals[journal] = os.getpid()


def note_exception(database: Database) -> None:
    """Have the commits of an open run say that it was cut short."""
    database.is_cut_short = True
    _cut_short.add(database.path)


def note_death(journal: str, pid: int) -> None:
    """Record that a process of this machine was killed. Other machines would else learn it only from its silence."""
    query = "UPDATE runs SET state = 'killed' WHERE state = 'running' AND host = ? AND pid = ?"
    with (
        contextlib.suppress(JournalError, sqlite3.Error),
        contextlib.closing(schema.connect(Path(journal).resolve(), "rw")) as database,
    ):
        database.execute(query, (socket.gethostname(), pid))
        database.commit()


@atexit.register
def _note_failure() -> None:
    # An interactive session goes on after an exception.
    if hasattr(sys, "ps1"):
        return
    has_failed = hasattr(sys, "last_value")
    for journal, process in _journals.items():
        if process == os.getpid() and (has_failed or journal in _cut_short):
            # The journal may be gone by now, and the script has an error of its own to report.
            with (
                contextlib.suppress(JournalError, sqlite3.Error),
                contextlib.closing(schema.connect(journal, "rw")) as database,
            ):
                database.execute("UPDATE runs SET cut_short = ? WHERE script_start = ?", (has_failed, SCRIPT_START))
                database.commit()

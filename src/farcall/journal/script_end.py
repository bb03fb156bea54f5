"""This module notes when the script has ended, and whether early: by a signal, or in an exception.

After an exception, the run shows as failed, and `prune` keeps what the rest would have used. By the time of the end,
`fetch` knows the script's own files.
"""

import atexit
import contextlib
import os
import socket
import sqlite3
import sys
import time
from pathlib import Path

from ..errors import JournalError
from . import schema
from .database import SCRIPT_START

# Each journal that this script has opened, with the id of the process that did, and whether that runs a file.
_journals: dict[Path, tuple[int, bool]] = {}


def note_end_at_exit(journal: Path) -> None:
    _journals[journal] = os.getpid(), hasattr(sys.modules["__main__"], "__file__")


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
def _note_end() -> None:
    # An interactive session goes on after an exception, and while the user edits files.
    if hasattr(sys, "ps1"):
        return
    query = "UPDATE runs SET cut_short = ?, script_ended = ? WHERE script_start = ?"
    for journal, (process, is_a_script) in _journals.items():
        if process == os.getpid():
            # The journal may be gone by now, and the script may have an error of its own to report.
            with (
                contextlib.suppress(JournalError, sqlite3.Error),
                contextlib.closing(schema.connect(journal, "rw")) as database,
            ):
                ended = time.time() if is_a_script else None
                database.execute(query, (hasattr(sys, "last_value"), ended, SCRIPT_START))
                database.commit()

"""This module keeps a journal's files from other users. They hold results, output and failed tasks' arguments."""

import contextlib
import os
import stat
import sys
from pathlib import Path

from ..system.event_log import log
from . import schema

# SQLite's logs, which it makes with the database's own mode, and the output and state of a detached run.
_BESIDE = ("-wal", "-shm", "-journal", ".log", ".run")


def make_private(journal: Path) -> None:
    """Close to others all the files of a journal that exist, as earlier releases left them open."""
    values = schema.values_folder(journal)
    try:
        for path in journal, *(Path(f"{journal}{suffix}") for suffix in _BESIDE):
            close_to_others(path)
        if close_to_others(values.resolve()):
            for path in values.iterdir():
                close_to_others(path)
    except OSError as error:
        log.warning("other users may be able to read the journal %s: %s", journal, error)


def close_to_others(path: Path) -> bool:
    """Take away the rights of the group and of others, and say whether there were any. Links are not followed."""
    if sys.platform != "win32":  # There a file has the rights of its folder, and a mode says nothing about others.
        with contextlib.suppress(FileNotFoundError):
            mode = path.lstat().st_mode
            if mode & 0o077 and not stat.S_ISLNK(mode):
                os.chmod(path, stat.S_IMODE(mode) & ~0o077)
                return True
    return False

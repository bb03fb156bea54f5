"""Locks between processes, which end when their holder dies."""

import contextlib
import sys
from collections.abc import Iterator
from typing import IO, Any

if sys.platform == "win32":
    from .windows import files as _files
else:
    from .posix import files as _files

LOCKS_ARE_INHERITED = sys.platform != "win32"


@contextlib.contextmanager
def turn_at(path: str) -> Iterator[bool]:
    """Wait for all others who name this file. Gives False, at once, on a file system without locks."""
    with open(path, "ab") as file:
        try:
            is_alone = _files.lock(file.fileno(), wait=True)
        except OSError:
            is_alone = False
        yield is_alone


def try_lock(file: IO[Any], *, shared: bool = False) -> bool:
    """Lock a file without waiting, and return whether that worked.

    The lock goes with the open file, also to a child that inherits it, except on Windows.
    """
    return _files.lock(file.fileno(), shared=shared)


def try_lock_for_this_process(file: IO[Any]) -> bool:
    """As `try_lock`, but no fork inherits this kind. It ends when the process closes any descriptor of the file."""
    return _files.lock_for_this_process(file.fileno())


def is_locked_by_a_process(file: IO[Any]) -> bool:
    """Return whether another process holds the lock of `try_lock_for_this_process`. Asking takes no lock."""
    return _files.is_locked(file.fileno())

"""Locks between processes, which end when their holder dies."""

import contextlib
import fcntl
from collections.abc import Iterator
from typing import IO, Any


@contextlib.contextmanager
def turn_at(path: str) -> Iterator[bool]:
    """Wait for all others who name this file. Gives False, at once, on a file system without locks."""
    with open(path, "ab") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX)
            is_alone = True
        except OSError:
            is_alone = False
        yield is_alone


def try_lock(file: IO[Any], *, shared: bool = False) -> bool:
    """The lock goes with the open file, also to a child that inherits it."""
    try:
        fcntl.flock(file, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True

"""File operations for a network file system, where calls are dear, some fail for no reason, and files show late."""

import errno
import os
import time
from collections.abc import Callable
from typing import TypeVar

from ....system.files import remove

T = TypeVar("T")

DRAFT = ".part"
# The system calls that `write_whole` and `os.listdir` make.
CALLS_TO_WRITE, CALLS_TO_LIST = 4, 5

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT)
_LASTING = (*_NO_ROOM, errno.ENOENT, errno.ENOTDIR, errno.EACCES, errno.EPERM, errno.EROFS)
_FIRST_PAUSE, _LONGEST_PAUSE = 0.005, 1.0


def is_full(error: OSError) -> bool:
    return error.errno in _NO_ROOM


def patiently(step: Callable[[], T], within: float) -> T:
    """Repeat a step for so many seconds, while it fails in a way that may pass."""
    deadline, pause = time.monotonic() + within, _FIRST_PAUSE
    while True:
        try:
            return step()
        except OSError as error:
            if error.errno in _LASTING or time.monotonic() > deadline:
                raise
        time.sleep(pause)
        pause = min(4 * pause, _LONGEST_PAUSE)


def write_whole(path: str, data: bytes) -> None:
    """Write a file so that nobody sees part of it. The built-in `open` would nearly double the system calls."""
    draft = path + DRAFT
    try:
        descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
        try:
            rest = memoryview(data)
            while rest:
                rest = rest[os.write(descriptor, rest) :]
        finally:
            os.close(descriptor)
        os.rename(draft, path)
    except BaseException:
        remove(draft)
        raise


def is_gone(path: str) -> bool:
    """Return whether a file is known not to exist: an open and a listing must both say so."""
    folder, name = os.path.split(path)
    try:
        open(path, "rb", buffering=0).close()  # Unlike a stat, this is never answered from a cache.
    except FileNotFoundError:
        try:
            return name not in os.listdir(folder)
        except OSError as error:
            return isinstance(error, FileNotFoundError)
    except OSError:
        pass
    return False


def shows(path: str, within: float) -> bool:
    """Wait for a file that another machine has written."""
    deadline, pause = time.monotonic() + within, _FIRST_PAUSE
    while not os.path.exists(path):
        if time.monotonic() > deadline:
            return False
        try:
            # Opening its folder makes a network file system drop what it has cached of it.
            os.scandir(os.path.dirname(path)).close()
        except FileNotFoundError:
            return False
        except OSError:
            pass
        time.sleep(pause)
        pause = min(2 * pause, _LONGEST_PAUSE)
    return True

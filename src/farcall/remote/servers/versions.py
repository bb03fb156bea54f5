"""Says what is at a path in the terms that both ends use, and reads files a part at a time."""

import contextlib
import functools
import os
import stat
import threading
import time
import weakref
from collections.abc import Callable, Iterable
from typing import IO, Any, NamedTuple

import xxhash

from ...system.file_states import PathState, is_file, state_of, time_to_settle
from ...system.threads import Threads
from .peer import Write

PART_BYTES = 256 << 10
MOST_TRANSFERS = 32

# A size and a digest of the first bytes. Only files that have these in common are worth a whole digest to compare.
Likeness = tuple[int, str]


class FileVersion(NamedTuple):
    """A file, a folder or a link as one end has found it. Only a file has a digest and permissions."""

    state: PathState
    digest: str = ""
    mode: int = 0


class DigestTurns:
    """Has files with equal content arrive one after another, so that the later ones can be copied from the first."""

    def __init__(self) -> None:
        self._lock, self._turns = threading.Lock(), weakref.WeakValueDictionary[object, Any]()

    def of(self, version: FileVersion) -> contextlib.AbstractContextManager[object]:
        with self._lock:
            turn: threading.Lock = self._turns.setdefault(version.digest or object(), threading.Lock())
        return turn


def wait_until_settled(states: Iterable[PathState]) -> None:
    """Wait until any further write to files with these states will give them other stamps."""
    time.sleep(max((time_to_settle(state) for state in states if is_file(state)), default=0) / 1e9)


def read_version(path: str, write: Write = len, start: int = 0) -> FileVersion:
    """Give a file's bytes from `start` on to `write`, and return the version that it was given.

    If the file changed meanwhile, the state has no times, and so equals that of no file.
    """
    wait_until_settled([state := state_of(path)])
    hasher = xxhash.xxh3_128()
    with open(path, "rb", buffering=0) as file:
        file.seek(start)
        # Not to its end: it may go on growing.
        size = os.fstat(file.fileno()).st_size
        while part := file.read(max(0, min(PART_BYTES, size - file.tell()))):
            hasher.update(part)
            write(part)
        status = os.fstat(file.fileno())
    if not is_file(state) or state[:2] != (status.st_size, status.st_mtime_ns):
        state = size, 0, 0, None
    return FileVersion(state, hasher.hexdigest(), stat.S_IMODE(status.st_mode) & 0o777)


def digest_of_start(path: str, size: int) -> str:
    """Return a digest of the first bytes of a file, of which there may be fewer or none."""
    hasher = xxhash.xxh3_128()
    with contextlib.suppress(OSError), open(path, "rb", buffering=0) as file:
        while part := file.read(min(PART_BYTES, size - file.tell())):
            hasher.update(part)
    return hasher.hexdigest()


def likeness_of(path: str, size: int) -> Likeness:
    return size, digest_of_start(path, 4096)


def side_by_side(threads: Threads, transfer: Callable[[str], object], paths: Iterable[str]) -> None:
    """Make several transfers at once, since each waits for a round trip. Raise the first error once all have ended."""
    ends = [threads.call(functools.partial(transfer, path)) for path in paths]
    if errors := [error for end in ends if (error := end.exception())]:
        raise errors[0]


def copy_if_equal(source: str, target: IO[bytes], digest: str) -> bool:
    """Copy a file that is thought to have this digest, to save a transfer. If it had not, rewind and return false."""
    with contextlib.suppress(OSError):
        if read_version(source, target.write).digest == digest:
            return True
    target.seek(0)
    return False

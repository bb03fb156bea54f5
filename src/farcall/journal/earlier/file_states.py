"""Describes a file or folder as it is now, in the forms that format 2 recorded.

It resembles `system/file_states.py`, and must not follow that: a digest made in any other way would match no record.
"""

import fnmatch
import hashlib
import os
import stat
import time
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

from ...system.disk import status_of

T = TypeVar("T")

# Size, and the times of the last change to the content and to the inode. The size is negative for a folder.
Stamp = tuple[int, int, int]

# Of a larger file only both ends are read, and its time stands for the rest. A larger folder is not read at all.
MOST_READ = 256 << 20
_END = 1 << 20
MOST_IN_A_TREE = 200_000
# What a journal, or a detached run, keeps beside the journal.
_BESIDE_A_JOURNAL = ".values", "-wal", "-shm", "-journal", ".log", ".run", ".html"


def stamp_from(status: os.stat_result) -> Stamp | None:
    """Return the stamp of a file or folder, or None for a pipe, a socket or a device."""
    if stat.S_ISREG(status.st_mode):
        return status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return (-1, status.st_mtime_ns, status.st_ctime_ns) if stat.S_ISDIR(status.st_mode) else None


def stamp_of(path: str) -> Stamp | None:
    try:
        return stamp_from(status_of(path))
    except (OSError, ValueError):
        return None


def is_folder(stamp: Stamp | None) -> bool:
    return stamp is not None and stamp[0] < 0


def is_settled(stamp: Stamp) -> bool:
    """Whether a change from now on must change the stamp. Clocks of filesystems tick, some only every 2 s."""
    return time.time_ns() - stamp[2] > (20_000_000 if stamp[2] % 1_000_000_000 else 2_000_000_000)


def digest_of(path: str, stamp: Stamp) -> bytes | None:
    """Return the digest of a file, or None unless it has this stamp to the end."""
    try:
        with open(path, "rb", buffering=0) as file:
            hasher = hashlib.sha256()
            if stamp[0] > MOST_READ:
                hasher.update(repr(stamp[:2]).encode() + file.read(_END))
                file.seek(stamp[0] - _END)
            for _ in range(1 if stamp[0] > MOST_READ else -(stamp[0] // -_END)):
                hasher.update(file.read(min(_END, stamp[0])))
            return hasher.digest()[:16] if stamp_from(status_of(file.fileno())) == stamp else None
    except OSError:
        return None


def names_in(folder: str, pattern: str = "") -> list[str] | None:
    """Return a folder's sorted names, without journals and bytecode. A glob `pattern` picks those that matter to it."""
    try:
        names = set(os.listdir(folder))
    except (OSError, ValueError):
        return None
    for name in [name.removesuffix(".values") for name in names if name.endswith(".values")]:
        if os.path.exists(os.path.join(folder, f"{name}.values", "lock")):
            names -= {name, *(name + ending for ending in _BESIDE_A_JOURNAL)}
    names.discard("__pycache__")
    *above, last = pattern.split(os.sep)
    if not last:
        return sorted(names)
    wanted = set(fnmatch.filter(names, last))
    if any(character in step for step in above for character in "*?["):
        wanted.update(name for name in names if os.path.isdir(os.path.join(folder, name)))
    return sorted(wanted)


def tree_of(folder: str) -> dict[str, Stamp] | None:
    """The files at any depth, by their paths within the folder; or None if there are too many."""
    files: dict[str, Stamp] = {}
    waiting, entered = [""], {os.path.realpath(folder)}
    for below in waiting:
        for name in names_in(os.path.join(folder, below)) or ():
            path = os.path.join(folder, below, name)
            if (stamp := stamp_of(path)) and not is_folder(stamp):
                files[below + name] = stamp
            elif stamp and name != ".git" and (real := os.path.realpath(path)) not in entered:
                entered.add(real)
                waiting.append(below + name + os.sep)
            if len(files) + len(waiting) > MOST_IN_A_TREE:
                return None
    return files


def tree_stamp(files: dict[str, Stamp]) -> Stamp:
    """Return one stamp for all the files of a folder, which changes with any of theirs."""
    latest = max([stamp[2] for stamp in files.values()], default=1)
    return -1, int.from_bytes(_hashed(list(files.items()))[:7]), latest


def tree_digest(folder: str, files: dict[str, Stamp], digest: Callable[[str, Stamp], bytes | None]) -> bytes | None:
    if sum(stamp[0] for stamp in files.values()) > MOST_READ:
        return _hashed([(name, stamp[:2]) for name, stamp in files.items()])
    digests = {name: digest(os.path.join(folder, name), stamp) for name, stamp in files.items()}
    unreadable = [name for name, found in digests.items() if found is None]
    if any(stamp_of(os.path.join(folder, name)) != files[name] for name in unreadable):
        return None
    return _hashed([(name, found or files[name]) for name, found in digests.items()])


def _hashed(value: object) -> bytes:
    return hashlib.sha256(ascii(value).encode()).digest()[:16]


class Rationed(Generic[T]):
    """Answers that are worked out anew each time, unless that is slow: then it takes at most a tenth of the time."""

    def __init__(self) -> None:
        self._known: dict[Hashable, tuple[float, T]] = {}

    def get(self, key: Hashable, work_out: Callable[[], T]) -> T:
        began = time.monotonic()
        if (known := self._known.get(key)) and began < known[0]:
            return known[1]
        used = time.thread_time()
        answer = work_out()
        if time.thread_time() - used > 0.005:
            self._known[key] = began + 10 * (time.monotonic() - began), answer
        return answer

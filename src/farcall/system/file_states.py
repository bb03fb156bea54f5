"""Describes what is at a path now, in a form that can be compared later and on another machine.

Workers record these *states*, and the journal compares them. A file's size and times are its *stamp*, which proves it
unchanged without reading it. That holds only once the file system's clock has ticked since the last write; until then a
digest must serve.
"""

import fnmatch
import functools
import hashlib
import os
import socket
import stat
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from .disk import is_on_network, status_of

# None stands for nothing, text for a link with that target, and `FOLDER` and `SPECIAL` for what they say.
# A file is a tuple of its size, the times of the last change to its content and to its inode, and a digest or None.
# The size and the times are its stamp. The times are 0 if they cannot vouch for the content.
PathState = Any
FOLDER, SPECIAL = 1, 2
USUAL_RIGHTS = stat.S_IRUSR | stat.S_IWUSR

# The machine, the device and the inode of a folder. The machine is empty for a folder on a network.
FolderIdentity = tuple[str, int, int]

_BLOCK = 1 << 20
# File systems take their times from a clock that ticks. Those that keep whole seconds may tick only every other one.
_FINE_TICK, _COARSE_TICK = 20_000_000, 2_000_000_000
# What a journal, or a detached run, keeps beside the journal.
_BESIDE_A_JOURNAL = "", ".values", "-wal", "-shm", "-journal", ".log", ".run", ".html"

# On Windows a link counts as what it leads to.
_status = status_of if sys.platform == "win32" else os.lstat


def state_of(path: str) -> PathState:
    """Return what is at the path, without following a link there and without reading a file."""
    try:
        status = _status(path)
        mode = status.st_mode
        if stat.S_ISREG(mode):
            if not status.st_size and path.endswith("-wal"):
                return None  # SQLite makes an empty log for whoever reads a database.
            return status.st_size, status.st_mtime_ns, status.st_ctime_ns, None
        if stat.S_ISLNK(mode):
            return os.readlink(path)
    except (OSError, ValueError):
        return None
    return FOLDER if stat.S_ISDIR(mode) else SPECIAL


def changed_at(path: str) -> int:
    """Return when the inode at the path last changed, in nanoseconds; or 0 if there is none."""
    try:
        return _status(path).st_ctime_ns
    except (OSError, ValueError):
        return 0


def rights_of(path: str) -> int | None:
    """Return the owner's rights to a file, or None if there is no file at the path."""
    try:
        mode = _status(path).st_mode
    except (OSError, ValueError):
        return None
    return mode & stat.S_IRWXU if stat.S_ISREG(mode) else None


def is_file(state: PathState) -> bool:
    return type(state) is tuple


def has_same_stamp(then: PathState, now: PathState) -> bool:
    """Return whether the path is certain to be unchanged, as far as that can be told without reading it."""
    if type(then) is tuple and type(now) is tuple:
        return bool(then[2]) and then[:3] == now[:3]
    return bool(then == now)


def time_to_settle(state: PathState) -> int:
    """Return the nanoseconds for which a file could still change without getting another stamp."""
    tick = _FINE_TICK if state[2] % 1_000_000_000 else _COARSE_TICK
    return min(tick, max(0, int(state[2]) + tick - time.time_ns()))


def dependable(path: str, state: PathState) -> PathState:
    """Return a state that no later change can go unnoticed by. For a file that was just written, that takes work."""
    if not is_file(state) or not (wait := time_to_settle(state)):
        return state
    # A digest takes about a nanosecond for each byte.
    if state[0] < wait:
        return state[0], 0, 0, digest_of(path, state)
    time.sleep(wait / 1e9)
    return state_of(path)


def with_digest(path: str, state: PathState) -> PathState:
    """Return the state of a file with its digest, for a reader who cannot reach the file."""
    if is_file(state) and state[2]:
        return (*state[:3], digest_of(path, state))
    return state


def digest_of(path: str, state: PathState, goes_on: Callable[[], bool] = lambda: True) -> bytes | None:
    """Return a digest of the file's content, or None unless it has this size and time from start to end."""
    hasher, left = hashlib.sha256(), state[0]
    try:
        # It may have become a pipe meanwhile, which nobody writes to.
        file = os.open(path, os.O_RDONLY | getattr(os, "O_NONBLOCK", 0) | getattr(os, "O_BINARY", 0))
        try:
            while left > 0 and goes_on() and (block := os.read(file, min(left, _BLOCK))):
                hasher.update(block)
                left -= len(block)
            status = os.fstat(file)
        finally:
            os.close(file)
    except OSError:
        return None
    return hasher.digest()[:16] if not left and (status.st_size, status.st_mtime_ns) == state[:2] else None


def digest_of_bytes(content: bytes) -> bytes:
    """Return what `digest_of` gives for a file with this content."""
    return hashlib.sha256(content).digest()[:16]


def names_in(folder: str, pattern: str = "") -> tuple[str, ...]:
    """Return the sorted names in a folder, without journals and bytecode. A glob pattern picks those that it needs."""
    try:
        names = set(os.listdir(folder))
    except (OSError, ValueError):
        return ()
    for journal in [name.removesuffix(".values") for name in names if name.endswith(".values")]:
        if os.path.exists(os.path.join(folder, f"{journal}.values", "lock")):
            names.difference_update(journal + ending for ending in _BESIDE_A_JOURNAL)
    names.discard("__pycache__")
    if pattern:
        *ways, last = pattern.lower().replace(os.sep, "/").split("/")
        names = {
            name for name in names if fnmatch.fnmatchcase(name.lower(), last) or _is_on_the_way(folder, name, ways)
        }
    return tuple(sorted(names))


def _is_on_the_way(folder: str, name: str, steps: list[str]) -> bool:
    """Return whether this is a folder that one of a pattern's earlier steps matches."""
    return any(fnmatch.fnmatchcase(name.lower(), step) for step in steps) and os.path.isdir(os.path.join(folder, name))


def paths_below(folder: str, is_wanted: Callable[[str], bool] = lambda path: True) -> Iterator[tuple[str, PathState]]:
    """Yield the files, links and folders at any depth, and do not look into links or into unwanted folders."""
    waiting = [folder]
    while waiting:
        parent = waiting.pop()
        for name in names_in(parent):
            if is_wanted(path := os.path.join(parent, name)):
                yield path, (state := state_of(path))
                if state == FOLDER:
                    waiting.append(path)


def folders_above(path: str) -> Iterator[str]:
    """Yield the folders that hold the path, nearest first, leaving out the root."""
    while path := path.rpartition(os.sep)[0]:
        yield path


@functools.cache
def this_machine() -> str:
    """Return a name that differs between machines, also between clones that have one host name."""
    boot = Path("/proc/sys/kernel/random/boot_id")
    return boot.read_text().strip() if boot.exists() else socket.gethostname()


def file_system_in_view() -> str:
    """Return a name that two processes have in common only if each path means the same to both."""
    return f"{this_machine()} {state_of('/proc/self/ns/mnt')}"


def identity_of(folder: str) -> FolderIdentity | None:
    """Return what tells whether another process has the same folder at this path, or None if there is no folder."""
    try:
        status = os.stat(folder)
    except (OSError, ValueError):
        return None
    if status.st_dev not in _on_network:
        _on_network[status.st_dev] = is_on_network(Path(folder, "file"))
    # Each machine has its own number for a network's device.
    return ("", 0, status.st_ino) if _on_network[status.st_dev] else (this_machine(), status.st_dev, status.st_ino)


_on_network: dict[int, bool] = {}

"""Keeps on a host the files that have crossed its connection, in either direction, so that none crosses again.

The copies of the project get hard links, so a large input takes its room once. Two paths never share an inode, since a
task may change one of them in place. A kept file that has been changed so is known by its stamp, and is not used again.
"""

import collections
import contextlib
import itertools
import os
import shutil
import threading
import time
import weakref
from collections.abc import Callable
from typing import IO, NamedTuple

from ...system.files import link_or_copy, read_parts, remove
from ...system.threads import Threads
from .peer import Write
from .versions import MOST_TRANSFERS, PART_BYTES, DigestTurns, FileVersion, Likeness, copy_if_equal, likeness_of

# A file is given a time at least so long ago, so that a write changes it also where the clock ticks slowly.
_LEAST_AGE = 2_000_000_000


class HostStamp(NamedTuple):
    """What shows that a file has changed. The time of its inode will not do, since each new link changes that."""

    size: int
    mtime: int
    inode: int
    mode: int

    @classmethod
    def of(cls, status: os.stat_result) -> "HostStamp":
        return cls(status.st_size, status.st_mtime_ns, status.st_ino, status.st_mode)


class Placeholder:
    """A file with the size, time and permissions of a `version`, and a hole for content.

    It gets its content in place, since programs such as `cp` check that they open the inode that they asked about. If
    the content is on this host already, `source` is a link to it.
    """

    def __init__(self, file: str, version: FileVersion, mtime: int | None = None, source: str = "") -> None:
        with open(file, "wb") as hollow:
            hollow.truncate(version.state[0])
        self.file, self.version, self.source, self.stamp = file, version, source, _finish(file, version, mtime)
        # Whether other copies may link to it; and if it is one copy's own, whether a task is adding to it.
        self.is_shared = self.is_growing = False
        self.lock = threading.Lock()
        # The version and the stamp that it has with its content.
        self.completed: tuple[FileVersion, HostStamp] | None = None

    def is_still(self, here: object) -> bool:
        """Return whether what is now at its path is still this placeholder, and not a task's work."""
        if self.is_shared or self.is_growing:
            return type(here) is HostStamp and here.inode == self.stamp.inode
        return here == self.stamp


class _KeptFile(NamedTuple):
    """A file in the store, with the stamp under which it has this digest."""

    file: str
    stamp: HostStamp
    digest: str
    likeness: Likeness


class ContentStore:
    """The latest content of each path. It takes no more room than is left free on its disk. Any thread may use it."""

    def __init__(self, folder: str, read_at_home: Callable[[str, Write], FileVersion]) -> None:
        os.mkdir(folder)
        self._folder, self._read_at_home, self._numbers = folder, read_at_home, itertools.count()
        self._lock = threading.Lock()
        # By the client's path, with the one that was used longest ago first; and by digest, a path that has had it.
        self._kept: dict[str, _KeptFile] = {}
        self._holders: dict[str, str] = {}
        self._bytes, self._likenesses = 0, collections.Counter[Likeness]()
        self._turns = DigestTurns()
        self._placeholders: weakref.WeakValueDictionary[object, Placeholder] = weakref.WeakValueDictionary()
        self.transfers = Threads("transfer", MOST_TRANSFERS)

    def is_there(self) -> bool:
        return os.path.isdir(self._folder)

    def may_have(self, likeness: Likeness) -> bool:
        return self._likenesses[likeness] > 0

    def place(self, path: str, version: FileVersion, target: str) -> tuple[FileVersion, HostStamp]:
        """Put a file of the client's at `target`. Return the version that it has, which may be newer, and its stamp."""
        with self._turns.of(version):
            if stamp := self.link(path, version, target):
                return version, stamp
            with open(target, "wb") as file:
                version = self._receive(path, version, file)
            self.keep(path, version.digest, target, stamp := _finish(target, version))
            return version, stamp

    def shared_placeholder(self, path: str, version: FileVersion) -> Placeholder:
        """Return the placeholder that all copies have for this version, so that its content too takes its room once."""
        with self._lock:
            if not (placeholder := self._placeholders.get((path, version.state))):
                placeholder = self._placeholders[path, version.state] = Placeholder(self._new_name(), version)
                placeholder.is_shared = True
                weakref.finalize(placeholder, remove, placeholder.file)
        with placeholder.lock:  # While its content arrives, it has another time.
            return placeholder

    def own_placeholder(self, target: str, version: FileVersion, mtime: int, *, has_content: bool) -> Placeholder:
        """Put a placeholder with no other name in place of the file at `target`, which copies may share."""
        placeholder = Placeholder(self._new_name(), version, mtime, self._new_name() if has_content else "")
        if has_content:
            os.link(target, placeholder.source)
            weakref.finalize(placeholder, remove, placeholder.source)
        os.replace(placeholder.file, target)
        placeholder.file = target
        return placeholder

    def complete(self, path: str, placeholder: Placeholder, version: FileVersion) -> tuple[FileVersion, HostStamp]:
        """Give a placeholder its content. Return the version that it has, which may be newer, and its stamp."""
        with placeholder.lock, self._turns.of(version) if placeholder.is_shared else contextlib.nullcontext():
            if not placeholder.completed:
                with _opened(placeholder.file) as file:
                    if placeholder.is_shared:
                        version = self._receive(path, version, file)
                    else:
                        version = self._copy_for(path, placeholder, version, file.write)
                        file.truncate()
                # Its time stays, so that a task which has asked about it does not see it change.
                is_same = version.state == placeholder.version.state
                stamp = _finish(placeholder.file, version, placeholder.stamp.mtime if is_same else None)
                placeholder.completed = version, stamp
                if placeholder.is_shared:
                    self.keep(path, version.digest, placeholder.file, stamp)
                    self._placeholders.pop((path, placeholder.version.state), None)
            return placeholder.completed

    def fill_the_start(self, path: str, placeholder: Placeholder, version: FileVersion) -> FileVersion:
        """Fill the hole of a placeholder that a task is adding to. At home, others may have added to the file."""
        size = placeholder.stamp.size
        with _opened(placeholder.file) as file:
            version = self._copy_for(path, placeholder, version, lambda part: file.write(part[: size - file.tell()]))
            if file.tell() < size:
                raise OSError("it has been replaced since the task began to add to it")
        return version if version.state == placeholder.version.state else placeholder.version

    def forget(self, path: str) -> None:
        with self._lock:
            self._drop(path)

    def keep(self, path: str, digest: str, source: str, stamp: HostStamp) -> None:
        """Keep the file at `source`, which had this digest when it had this stamp."""
        link_or_copy(source, file := self._new_name())
        likeness = likeness_of(file, stamp.size)
        with self._lock:
            self._drop(path)
            self._kept[path], self._holders[digest] = _KeptFile(file, stamp, digest, likeness), path
            self._bytes += stamp.size
            self._likenesses[likeness] += 1
            while len(self._kept) > 1 and self._bytes > shutil.disk_usage(self._folder).free:
                self._drop(next(iter(self._kept)))

    def link(self, path: str, version: FileVersion, target: str) -> HostStamp | None:
        """Put a file at `target` if this version of it is kept, and return its stamp."""
        with self._lock:
            kept = self._kept.get(path)
            if not kept or (kept.digest, kept.stamp.mode & 0o777) != (version.digest, version.mode):
                return None
            if HostStamp.of(os.stat(kept.file)) != kept.stamp:
                return None
            self._kept[path] = self._kept.pop(path)
            os.link(kept.file, target)
            return kept.stamp

    def _new_name(self) -> str:
        return os.path.join(self._folder, str(next(self._numbers)))

    def _copy_for(self, path: str, placeholder: Placeholder, version: FileVersion, write: Write) -> FileVersion:
        """Give `write` the content for a copy's own placeholder. That is kept too, so that it crosses only once."""
        source = placeholder.source or self._new_name()
        try:
            version = placeholder.version if placeholder.source else self.place(path, version, source)[0]
            for part in read_parts(source, PART_BYTES):
                write(part)
        finally:
            remove(source)
        return version

    def _receive(self, path: str, version: FileVersion, file: IO[bytes]) -> FileVersion:
        twin = self._kept.get(self._holders.get(version.digest, ""))
        if not (twin and copy_if_equal(twin.file, file, version.digest)):
            version = self._read_at_home(path, file.write)
        file.truncate()
        return version

    def _drop(self, path: str) -> None:
        if kept := self._kept.pop(path, None):
            remove(kept.file)
            self._bytes -= kept.stamp.size
            self._likenesses[kept.likeness] -= 1
            if not self._likenesses[kept.likeness]:
                del self._likenesses[kept.likeness]
            if self._holders.get(kept.digest) == path:
                del self._holders[kept.digest]


def _finish(file: str, version: FileVersion, mtime: int | None = None) -> HostStamp:
    """Give a file the permissions and the time of a version, and return its stamp."""
    os.chmod(file, version.mode)
    os.utime(file, ns=(time.time_ns(), mtime or min(version.state[1], time.time_ns() - _LEAST_AGE)))
    return HostStamp.of(os.stat(file))


def _opened(file: str) -> IO[bytes]:
    """Open a file for update, also one that is read-only."""
    mode = os.stat(file).st_mode
    os.chmod(file, mode | 0o600)
    try:
        return open(file, "r+b")
    finally:
        os.chmod(file, mode)

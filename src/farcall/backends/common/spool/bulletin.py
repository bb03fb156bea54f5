"""The bulletin is the one file through which the client speaks to all its jobs.

It is rewritten in place, so a job keeps it open and learns everything with one system call. It begins with the pulse,
which another process may write. A checksum covers the rest, since a reader may meet a write that is half done.
"""

import binascii
import contextlib
import os
import pickle
import struct
import threading
import time
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from ....protocol.batches import encode
from .file_calls import is_gone

_NAME = "bulletin"
_PULSE_SIZE = 8
_ABANDONED, _AWAY = b"the end.", b"is away."
# The checksum and the length of what follows.
_HEADER = struct.Struct("<II")
# NFS may answer reads of an open file from its cache for a minute, but it asks the server at each open.
_REOPENING_SECONDS = 30
# A job that misses its name for this long is frozen. It is named again when it is next heard from.
_STOPPING_SECONDS = 120


class Bulletin(NamedTuple):
    """A bulletin is all that the client has to say at one moment."""

    # By shape: how many orders no job has been quick to take, and the key of the newest.
    waiting: Mapping[str, tuple[int, str]] = {}
    # The keys of the batches and the ids of the jobs that must stop.
    stopped: Collection[str] = ()
    # By job: whatever the engine's adapter tells it.
    notes: Mapping[str, Any] = {}
    is_closed: bool = False
    generation: int = 0
    # By shape, while it has orders that take no slot: how many of them a job should run for each of its slots.
    seats: Mapping[str, float] = {}


def pulse(folder: str) -> None:
    """Show the jobs that the client lives."""
    with contextlib.suppress(OSError):
        _write_at(folder, 0, os.urandom(_PULSE_SIZE))


def go_away(folder: str) -> None:
    """Show the jobs that the client has gone, and that they are to go on without it."""
    with contextlib.suppress(OSError):
        _write_at(folder, 0, _AWAY)


def last_pulse(folder: str) -> float:
    """Return when a client last wrote the bulletin, by the file server's clock."""
    return os.stat(f"{folder}/{_NAME}").st_mtime


def abandon(folder: str) -> None:
    """Have all jobs stop, before the folder is removed. They would go on reading a file that they hold open."""
    with contextlib.suppress(OSError):
        _write_at(folder, 0, _ABANDONED)


def _write_at(folder: str, offset: int, data: bytes, flags: int = 0) -> None:
    descriptor = os.open(f"{folder}/{_NAME}", os.O_WRONLY | flags, 0o600)
    try:
        while data:
            written = os.pwrite(descriptor, data, offset)
            data, offset = data[written:], offset + written
    finally:
        os.close(descriptor)  # NFS sends the data now.


class BulletinWriter:
    """The writer gathers what any thread of the client has to say, until `write` puts it in the file."""

    def __init__(self, folder: str, generation: int = 0) -> None:
        self._folder, self._lock, self.generation = folder, threading.Lock(), generation
        self.waiting: Mapping[str, tuple[int, str]] = {}
        self.seats: Mapping[str, float] = {}
        self.is_closed = False
        self._stopped_at: dict[str, float] = {}
        self._notes: dict[str, Any] = {}
        self._written: Bulletin | None = None
        self._writing = threading.Lock()

    def stop(self, key_or_job: str) -> None:
        with self._lock:
            self._stopped_at[key_or_job] = time.monotonic()

    def tell(self, job: str, note: Mapping[str, Any]) -> None:
        with self._lock:
            self._notes[job] = dict(note)

    def forget(self, job: str) -> None:
        with self._lock:
            self._notes.pop(job, None)

    def write(self) -> None:
        """Bring the file up to date. That takes no system call if nothing has changed."""
        with self._writing:
            with self._lock:
                long_ago = time.monotonic() - _STOPPING_SECONDS
                self._stopped_at = {name: at for name, at in self._stopped_at.items() if at > long_ago}
                stopped, notes = set(self._stopped_at), dict(self._notes)
            bulletin = Bulletin(self.waiting, stopped, notes, self.is_closed, self.generation, self.seats)
            if bulletin != self._written:
                self._written, data = None, encode(tuple(bulletin))
                header = _HEADER.pack(binascii.crc32(data), len(data))
                _write_at(self._folder, _PULSE_SIZE, header + data, os.O_CREAT)
                self._written = bulletin


class BulletinReader:
    """The reader holds the last whole bulletin that a job has seen. `spend` is told of each system call."""

    def __init__(self, folder: str, spend: Callable[[int], None]) -> None:
        self._path, self._spend = f"{folder}/{_NAME}", spend
        self.latest, self.pulse = Bulletin(), b""
        self._descriptor: int | None = None
        self._opened_at, self._size, self._checksum = 0.0, 1 << 16, 0
        self._was_missing = False

    @property
    def is_abandoned(self) -> bool:
        return self.pulse == _ABANDONED

    @property
    def says_away(self) -> bool:
        return self.pulse == _AWAY

    def read(self) -> None:
        """Look for news. After a failure, all stays as it was."""
        if time.monotonic() > self._opened_at + _REOPENING_SECONDS:
            self.close()
        try:
            if self._descriptor is None:
                self._spend(1)
                self._descriptor, self._opened_at = os.open(self._path, os.O_RDONLY), time.monotonic()
            self._spend(1)
            self._take(os.pread(self._descriptor, self._size, 0))
        except OSError as error:
            self.close()
            is_missing = isinstance(error, FileNotFoundError)
            if is_missing and self._was_missing and is_gone(os.path.dirname(self._path)):
                self.pulse = _ABANDONED
            self._was_missing = is_missing

    def close(self) -> None:
        if self._descriptor is not None:
            self._spend(1)
            with contextlib.suppress(OSError):
                os.close(self._descriptor)
            self._descriptor = None

    def _take(self, content: bytes) -> None:
        start = _PULSE_SIZE + _HEADER.size
        if len(content) < start:
            return
        self.pulse, self._was_missing = content[:_PULSE_SIZE], False
        if len(content) == self._size:
            self._size *= 16  # If the bulletin was cut short, the next reading has it all.
        checksum, length = _HEADER.unpack_from(content, _PULSE_SIZE)
        data = content[start : start + length]
        if data and checksum != self._checksum and checksum == binascii.crc32(data):
            self.latest, self._checksum = Bulletin._make(pickle.loads(data)), checksum

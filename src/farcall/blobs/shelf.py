"""Keeps bytes in memory up to a budget, and on disk beyond it, for as long as somebody refers to them."""

import collections
import functools
import os
import pickle
import threading
from pathlib import Path
from typing import Any

from ..protocol.batches import encode
from ..protocol.cells import Cell, inline_size
from ..system import disk

DEFAULT_BUDGET = 64 << 20
_SEGMENT_SIZE = 256 << 20
_WORTH_KEEPING = 1024
_SMALL_LIST = 256 << 10


class Segment:
    """An open file that has no name, so that the system frees it when the last `Kept` in it goes."""

    def __init__(self, fd: int) -> None:
        self.fd, self.size = fd, 0

    def __del__(self, close: Any = os.close) -> None:
        close(self.fd)


class Kept:
    """Some bytes on a `Shelf`."""

    __slots__ = ("_data", "_freed", "_offset", "_segment", "size")

    def __init__(
        self,
        size: int,
        data: bytes = b"",
        freed: "collections.deque[int] | None" = None,
        segment: Segment | None = None,
        offset: int = 0,
    ) -> None:
        self.size, self._data, self._freed, self._segment, self._offset = size, data, freed, segment, offset

    @property
    def on_disk(self) -> bool:
        return self._segment is not None

    def move_to(self, segment: Segment, offset: int) -> None:
        self._offset, self._segment, self._data = offset, segment, b""

    def read(self) -> bytes | bytearray:
        in_memory = self._data  # Before the segment, which `move_to` sets first.
        if self._segment is None:
            return in_memory
        data = bytearray(self.size)
        rest = memoryview(data)
        while rest:
            count = disk.read_into(self._segment.fd, rest, self._offset + self.size - len(rest))
            if not count:
                raise OSError("a scratch file was cut short")
            rest = rest[count:]
        return data

    def __del__(self) -> None:
        # A queue, because a finalizer may run in a thread that holds the shelf's lock.
        if self._freed is not None:
            self._freed.append(self.size)


class HeldCell:
    __slots__ = ("is_parcel", "kept")

    def __init__(self, kept: Kept, is_parcel: bool) -> None:
        self.kept, self.is_parcel = kept, is_parcel


# A small cell as it is, or else a `HeldCell`.
Held = Cell


class Shelf:
    """The memory budget. Safe from any thread."""

    def __init__(self, budget: float, folder: Path) -> None:
        self._room, self._folder = budget, folder
        self._freed: collections.deque[int] = collections.deque()
        self._lock, self._writing = threading.Lock(), threading.Lock()
        self._segment: Segment | None = None
        # Over the budget, but not yet written.
        self._overdue: collections.deque[Kept] = collections.deque()
        self._put_off = self._caught_up = 0
        self._small = functools.lru_cache(16)(_load)
        self._large = functools.lru_cache(4)(_load)

    def keep(self, data: bytes, *, wait: bool = True) -> Kept:
        """One thread may decline to `wait` for the disk. It must have another call `write_overdue`."""
        with self._lock:
            while self._freed:
                self._room += self._freed.pop()
            if len(data) <= self._room:
                self._room -= len(data)
                return Kept(len(data), data, self._freed)
        if wait:
            return self.spill(data)
        self._overdue.append(kept := Kept(len(data), data))
        self._put_off += kept.size
        return kept

    @property
    def overdue_bytes(self) -> int:
        return self._put_off - self._caught_up

    def write_overdue(self) -> None:
        for _ in range(len(self._overdue)):
            kept = self._overdue.popleft()
            kept.move_to(*self._write(kept.read()))
            self._caught_up += kept.size

    def spill(self, data: bytes | bytearray) -> Kept:
        segment, offset = self._write(data)
        return Kept(len(data), segment=segment, offset=offset)

    def _write(self, data: bytes | bytearray) -> tuple[Segment, int]:
        with self._writing:
            if self._segment is None or self._segment.size > _SEGMENT_SIZE:
                with disk.nameless_file(self._folder) as file:
                    self._segment = Segment(os.dup(file.fileno()))
            segment, offset = self._segment, self._segment.size
            segment.size += len(data)
        rest = memoryview(data)
        while rest:
            rest = rest[disk.write_at(segment.fd, rest, offset + len(data) - len(rest)) :]
        return segment, offset

    def load(self, kept: Kept) -> Any:
        """The pickled list or dict in `kept`, which the caller must not change."""
        return (self._small if kept.size < _SMALL_LIST else self._large)(kept)

    def hold(self, cell: Cell, *, wait: bool = True) -> Held:
        """A cell in a form that counts against the budget. `unhold` undoes it."""
        if inline_size(cell) < _WORTH_KEEPING:
            return cell
        return HeldCell(self.keep(encode(cell) if type(cell) is tuple else cell, wait=wait), type(cell) is tuple)

    def close(self) -> None:
        self._segment = None
        self._small.cache_clear()
        self._large.cache_clear()


def unhold(held: Held) -> Cell:
    if type(held) is not HeldCell:
        return held
    return pickle.loads(held.kept.read()) if held.is_parcel else bytes(held.kept.read())


def _load(kept: Kept) -> Any:
    return pickle.loads(kept.read())

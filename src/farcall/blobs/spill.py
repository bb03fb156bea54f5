"""This module keeps the client's packed arguments and results within a memory budget, and spills the rest to disk."""

import collections
import functools
import os
import pickle
import threading
from collections.abc import Callable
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
    """A segment is an open file that has no name, so that the system frees it when the last reference into it goes."""

    def __init__(self, fd: int) -> None:
        self.fd, self.size = fd, 0

    def __del__(self, close: Any = os.close) -> None:
        close(self.fd)


def _unpickle(ref: "SpillRef") -> Any:
    return pickle.loads(ref.read())


class SpillRef:
    """A spill reference owns some bytes, in memory or in a segment. They last for as long as it does."""

    __slots__ = ("_data", "_offset", "_segment", "_unpickle", "freed", "size")

    def __init__(self, size: int, data: bytes = b"", unpickle: Callable[["SpillRef"], Any] = _unpickle) -> None:
        self.size, self._data, self._unpickle, self._offset = size, data, unpickle, 0
        self._segment: Segment | None = None
        # Where to give back its size, if that counts against a budget. It is a queue, because a finalizer may run in a
        # thread that holds the store's lock.
        self.freed: collections.deque[int] | None = None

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

    def load(self) -> Any:
        """Return the list or dict that is pickled here. The latest few are cached, so the caller must not change it."""
        return self._unpickle(self)

    def __del__(self) -> None:
        if self.freed is not None:
            self.freed.append(self.size)


class CellRef:
    """A cell reference stands for a cell that is large enough to count against the budget."""

    __slots__ = ("is_pickled", "ref")

    def __init__(self, ref: SpillRef, is_pickled: bool) -> None:
        self.ref, self.is_pickled = ref, is_pickled


# A small cell as it is, or else a `CellRef`.
CellOrRef = Cell


class SpillStore:
    """The spill store hands out references to bytes, and owns the budget. Any thread may use it.

    The driver must never wait for the disk. What it keeps beyond the budget stays in memory as overdue, until another
    thread calls `write_overdue`.
    """

    def __init__(self, budget: float, folder: Path) -> None:
        self._room, self._folder = budget, folder
        self._freed: collections.deque[int] = collections.deque()
        self._lock, self._writing = threading.Lock(), threading.Lock()
        self._segment: Segment | None = None
        self.overdue: collections.deque[SpillRef] = collections.deque()
        self._put_off = self._caught_up = 0
        self._small = functools.lru_cache(16)(_unpickle)
        self._large = functools.lru_cache(4)(_unpickle)

    def keep(self, data: bytes, *, wait: bool = True) -> SpillRef:
        ref = SpillRef(len(data), data, self._small if len(data) < _SMALL_LIST else self._large)
        with self._lock:
            while self._freed:
                self._room += self._freed.pop()
            if ref.size <= self._room:
                self._room -= ref.size
                ref.freed = self._freed
                return ref
        if wait:
            self.spill(ref)
        else:
            self.overdue.append(ref)
            self._put_off += ref.size
        return ref

    def keep_cell(self, cell: Cell, *, wait: bool = True) -> CellOrRef:
        """Return a cell in a form that counts against the budget. `load_cell` undoes it."""
        if inline_size(cell) < _WORTH_KEEPING:
            return cell
        return CellRef(self.keep(encode(cell) if type(cell) is tuple else cell, wait=wait), type(cell) is tuple)

    @property
    def overdue_bytes(self) -> int:
        return self._put_off - self._caught_up

    def write_overdue(self) -> None:
        for _ in range(len(self.overdue)):
            self.spill(self.overdue[0])
            self._caught_up += self.overdue.popleft().size

    def spill(self, ref: SpillRef) -> None:
        """Move some bytes from memory to the disk."""
        with self._writing:
            if self._segment is None or self._segment.size > _SEGMENT_SIZE:
                with disk.nameless_file(self._folder) as file:
                    self._segment = Segment(os.dup(file.fileno()))
            segment, offset = self._segment, self._segment.size
            segment.size += ref.size
        rest = memoryview(ref.read())
        while rest:
            rest = rest[disk.write_at(segment.fd, rest, offset + ref.size - len(rest)) :]
        ref.move_to(segment, offset)

    def close(self) -> None:
        self._segment = None
        self._small.cache_clear()
        self._large.cache_clear()


def load_cell(kept: CellOrRef) -> Cell:
    if type(kept) is not CellRef:
        return kept
    return pickle.loads(kept.ref.read()) if kept.is_pickled else bytes(kept.ref.read())

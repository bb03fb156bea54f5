"""Cells: values in the form in which they travel and are stored. The journal keeps them, so this is a format.

A cell is one of
- an atom: None, a bool, a float, or a short int or str, standing for itself;
- bytes: a pickle that needs nothing else;
- a parcel `(pieces, buffers, externals)`. The pieces join to a pickle, and each is bytes or a blob's name.
  The buffers are names of blobs, passed out of band. An external is the position of one of the task's
  inputs, or a class that travels by value, as `(module, qualified name, cell)`.
"""

import pickle
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from ..packing.parts import Packed, unpack
from ..system.files import size_of

Cell = Any
ClassDefinition = tuple[str, str, Cell]

SCALARS = frozenset({type(None), bool, int, float})
SHORT_TEXT = 200
LARGEST_INT = 1 << 256
_LARGE_PIECE = 64 << 10


def is_atom(value: object) -> bool:
    """Return whether a value is its own cell."""
    if type(value) is int:
        return -LARGEST_INT < value < LARGEST_INT
    return len(value) <= SHORT_TEXT if type(value) is str else type(value) in SCALARS


def make_cell(
    packed: Packed, externals: tuple[Any, ...], inline_limit: int, store: Callable[[Sequence[Any]], str]
) -> Cell:
    """Return the cell of a packed value.

    Parts from `inline_limit` bytes on go to `store`, which returns a blob's name.
    """
    pieces = packed.pieces
    if len(pieces) == 1 and len(pieces[0]) < inline_limit:
        data = bytes(pieces[0])
        if not externals and not packed.buffers:
            return data
        stream: list[bytes | str] = [data]
    elif size_of(pieces) < inline_limit:
        stream = [b"".join(pieces)]
    else:
        smallest = max(1, min(inline_limit, _LARGE_PIECE))
        groups = _grouped(pieces, inline_limit)
        stream = [store(group) if size_of(group) >= smallest else b"".join(group) for group in groups]
    return tuple(stream), tuple([store([buffer.raw()]) for buffer in packed.buffers]), externals


def _grouped(pieces: Sequence[Any], alone_from: int) -> Iterator[list[Any]]:
    """Group the pieces of a pickle.

    A large `bytes` gets a blob of its own, so it is sent once whatever surrounds it.
    """
    group: list[Any] = []
    for piece in pieces:
        if memoryview(piece).nbytes >= max(alone_from, 4 * _LARGE_PIECE):
            yield from (group, [piece])
            group = []
        else:
            group.append(piece)
    yield group


def blob_names(cell: Cell) -> Iterator[str]:
    """Yield the names of the blobs that a cell needs."""
    if type(cell) is tuple:
        pieces, buffers, externals = cell
        yield from (piece for piece in pieces if type(piece) is str)
        yield from buffers
        for external in externals:
            if type(external) is tuple:
                yield from blob_names(external[2])


def checksum_of(cell: Cell) -> int:
    """Return a checksum of a cell that has no blobs."""
    return zlib.crc32(b"".join(cell[0]) if type(cell) is tuple else pickle.dumps(cell, 5))


def inline_size(cell: Cell) -> int:
    """Return roughly how many bytes a cell adds to a message."""
    if type(cell) is tuple:
        return sum([len(piece) for piece in cell[0]])
    return len(cell) if type(cell) is bytes else 8


class Decoder:
    """Makes a new, separate value from a cell each time. `read` gives a blob as a private, writable buffer."""

    def __init__(self, read: Callable[[str], Any]) -> None:
        self._read = read
        self._classes: dict[tuple[str, str], tuple[Cell, type, int]] = {}

    def decode(self, cell: Cell, inputs: Sequence[Any] = ()) -> Any:
        if type(cell) is bytes:
            return unpack(cell)
        if type(cell) is not tuple:
            return cell
        pieces, buffers, externals = cell
        parts = [self._read(piece) if type(piece) is str else piece for piece in pieces]
        return unpack(
            parts[0] if len(parts) == 1 else b"".join(parts),
            [self._read(name) for name in buffers],
            [inputs[external] if type(external) is int else self.define(external) for external in externals],
        )

    def define(self, definition: ClassDefinition) -> type:
        return self._load(definition)[1]

    def class_named(self, module: str, qualname: str) -> type | None:
        known = self._classes.get((module, qualname))
        return known[1] if known else None

    def version(self, definition: ClassDefinition) -> int:
        """Return a number that changes each time that the class had to be loaded again."""
        return self._load(definition)[2]

    def _load(self, definition: ClassDefinition) -> tuple[Cell, type, int]:
        # Only the latest is remembered: loading another version of a class changes the class in place.
        name, cell = definition[:2], definition[2]
        known = self._classes.get(name)
        if known is None or known[0] != cell:
            known = self._classes[name] = cell, self.decode(cell), known[2] + 1 if known else 0
        return known

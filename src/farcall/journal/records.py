"""This module defines one row of the journal's `calls` table, and its checksums."""

import json
import mmap
import sqlite3
import sys
from pathlib import Path
from typing import NamedTuple

import xxhash

from ..protocol.cells import Cell

PYTHON = "{}.{}".format(*sys.version_info)
# How a pickle names the type of a function's code.
_BYTECODE = b"CodeType"


class Record(NamedTuple):
    """A record holds the results of consecutive calls of one family. `schema.py` explains its columns.

    Its checksum covers all of them, so a damaged record is computed again and never used.
    """

    id: int
    count: int  # type: ignore[assignment]
    family: bytes
    series: int
    start: int
    extent: int
    plain: int | None
    python: str
    blobs: str
    tags: bytes
    cells: bytes | None
    files: bytes | None = None
    origin: int | None = None

    def checksum(self) -> bytes:
        hasher = xxhash.xxh3_128(repr(self[:9]).encode())
        hasher.update(self.tags)
        hasher.update(self.cells or b"")
        hasher.update(self.files or b"")
        if self.origin is not None:
            hasher.update(repr(self.origin).encode())
        return hasher.digest()

    def identity_of(self, result: int) -> int:
        """Return the id by which the keys of its dependents know one of its results."""
        return result if self.origin is None else self.origin + result - self.id

    def as_row(self, name: str) -> tuple[object, ...]:
        return (*self[:6], name, *self[6:9], self.checksum(), *self[9:])

    def blob_checksums(self) -> dict[str, str]:
        checksums: dict[str, str] = json.loads(self.blobs)
        return checksums

    def is_foreign_code(self, cell: Cell, values: Path) -> bool:
        """Say whether a cell of it holds bytecode of another Python version, which could crash this one."""
        if self.python == PYTHON or type(cell) not in (bytes, tuple):
            return False
        if type(cell) is bytes:
            return _BYTECODE in cell
        pieces, _, externals = cell
        if any(_BYTECODE in piece if type(piece) is bytes else _has_bytecode(values / piece) for piece in pieces):
            return True
        return any(self.is_foreign_code(definition[2], values) for definition in externals)


def _has_bytecode(path: Path) -> bool:
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return content.find(_BYTECODE) >= 0


def load_record(database: sqlite3.Connection, result: int) -> Record | None:
    """Return the record that holds this result, or None if it is damaged."""
    row = database.execute("SELECT * FROM calls WHERE id <= ? ORDER BY id DESC LIMIT 1", (result,)).fetchone()
    if not row:
        return None
    record = Record(*row[:6], *row[7:10], *row[11:])
    try:
        return record if record.checksum() == row[10] and result < record.id + record.count else None
    except TypeError:
        return None


def file_checksum(path: Path) -> str | None:
    """Return the checksum of a file, or None if it cannot be read."""
    hasher = xxhash.xxh3_128()
    try:
        with open(path, "rb") as file:
            while block := file.read(4 << 20):
                hasher.update(block)
    except OSError:
        return None
    return hasher.hexdigest()

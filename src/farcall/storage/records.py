"""One row of the journal's `calls` table, and its checksums."""

import json
import sqlite3
from pathlib import Path
from typing import NamedTuple

import xxhash


class Record(NamedTuple):
    id: int
    count: int  # type: ignore[assignment]
    family: bytes
    series: int
    start: int
    extent: int
    plain: int | None
    blobs: str
    tags: bytes
    cells: bytes | None

    def checksum(self) -> bytes:
        hasher = xxhash.xxh3_128(repr(self[:-2]).encode())
        hasher.update(self.tags)
        hasher.update(self.cells or b"")
        return hasher.digest()

    def blob_checksums(self) -> dict[str, str]:
        checksums: dict[str, str] = json.loads(self.blobs)
        return checksums


def load_record(database: sqlite3.Connection, result: int) -> Record | None:
    """The record that holds this result, or None if it is damaged."""
    query = f"SELECT checksum, {', '.join(Record._fields)} FROM calls WHERE id <= ? ORDER BY id DESC LIMIT 1"
    row = database.execute(query, (result,)).fetchone()
    if not row:
        return None
    record = Record(*row[1:])
    try:
        return record if record.checksum() == row[0] and result < record.id + record.count else None
    except TypeError:
        return None


def file_checksum(path: Path) -> str | None:
    """None if the file cannot be read."""
    hasher = xxhash.xxh3_128()
    try:
        with open(path, "rb") as file:
            while block := file.read(4 << 20):
                hasher.update(block)
    except OSError:
        return None
    return hasher.hexdigest()

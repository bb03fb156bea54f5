"""Stores the logs of facts that workers' processes keep, and reads them back.

A log grows with each batch, so it is stored in parts. Each part has a checksum, and a log counts only as far as it has
no gap. A result that needs more of it than that is computed again.
"""

import pickle
import sqlite3
from collections.abc import Iterable, Iterator, Sequence

import xxhash

from ...protocol.batches import encode
from ...protocol.facts import Fact
from ..database import Database


def add_part(database: Database, log: bytes, start: int, facts: Sequence[Fact], family: bytes) -> None:
    """Store the facts from the position `start` on, which tasks of this family have found."""
    data = encode(facts)
    database.put("facts", log, start, len(facts), family, _checksum(log, start, data), data)


def load_log(database: Database, log: bytes) -> list[Fact]:
    """Return a log as far as it is whole."""
    facts: list[Fact] = []
    for start, _, part in _whole(database.select(f"{_PARTS} WHERE log = ? ORDER BY start", log)):
        if start <= len(facts):
            facts += part[len(facts) - start :]
    return facts


def all_parts(database: Database) -> Iterator[tuple[bytes, Sequence[Fact]]]:
    """Yield each part of each log, with the family that found it."""
    for (log,) in database.select("SELECT DISTINCT log FROM facts"):
        for _, family, part in _whole(database.select(f"{_PARTS} WHERE log = ?", log)):
            yield family, part


def names_in_logs(connection: sqlite3.Connection) -> set[str]:
    return {fact[1] for _, _, part in _whole(connection.execute(_PARTS)) for fact in part}


_PARTS = "SELECT log, start, family, checksum, facts FROM facts"


def _whole(rows: Iterable[tuple[bytes, int, bytes, bytes, bytes]]) -> Iterator[tuple[int, bytes, list[Fact]]]:
    for log, start, family, checksum, data in rows:
        if type(data) is bytes and checksum == _checksum(log, start, data):
            yield start, family, pickle.loads(data)


def _checksum(log: bytes, start: int, data: bytes) -> bytes:
    return xxhash.xxh3_128_digest(repr((log, start)).encode() + data)

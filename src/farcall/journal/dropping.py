"""This module deletes results by their ids, from a journal that is tidied or from a copy that is to be merged."""

import json
import pickle
import sqlite3
from collections.abc import Iterable

from ..protocol.batches import encode
from ..protocol.cells import blob_names
from ..work.intervals import IndexSet, Interval
from .files.evidence import read_evidence
from .records import Record, load_record


def drop_records(database: sqlite3.Connection, doomed: IndexSet) -> int:
    """Delete the calls with these ids, also from the middle of a record. Return how many of them had a result."""
    dropped = 0
    for first, count, name, succeeded in database.execute(
        "SELECT id, count, name, plain NOTNULL FROM calls"
    ).fetchall():
        if doomed.meets(first, first + count):
            left = _rest(first, count, doomed)
            record = load_record(database, first) if left else None
            database.execute("DELETE FROM calls WHERE id = ?", (first,))
            for row in [_part(record, *run).as_row(name) for run in left if record]:
                database.execute(f"INSERT INTO calls VALUES ({', '.join('?' * len(row))})", row)
            dropped += succeeded * (count - sum(stop - start for start, stop in left))
    return dropped


def drop_uses(database: sqlite3.Connection, doomed: IndexSet) -> None:
    """Delete what says that a run has used or moved the results with these ids."""
    for table, others in ("uses", "run, stage"), ("moves", "run, family, before, series, extent"):
        rows = database.execute(f"SELECT start, count, result, {others} FROM {table} ORDER BY rowid").fetchall()
        # All of them, because their order counts.
        database.execute(f"DELETE FROM {table}")
        database.executemany(
            f"INSERT INTO {table} (start, count, result, {others}) VALUES (?, ?, ?, ?{', ?' * others.count(',')})",
            [
                (start + low - first, high - low, low, *rest)
                for start, count, first, *rest in rows
                for low, high in _rest(first, count, doomed)
            ],
        )


def values_in_use(database: sqlite3.Connection) -> set[str]:
    """Return the names of the files in the values folder that any row needs."""
    query = "SELECT blobs FROM calls UNION ALL SELECT blobs FROM failed_calls"
    names = {name for (blobs,) in database.execute(query) for name in json.loads(blobs)}
    return names | {name for (name,) in database.execute("SELECT file FROM checkpoints")}


def ids_of(ranges: Iterable[tuple[int, int]]) -> IndexSet:
    """Return the ids that rows of a first id and a count stand for."""
    return IndexSet.of((first, first + count) for first, count in ranges)


def _part(record: Record, first: int, stop: int) -> Record:
    """Return a record of just the results with these ids."""
    rows = slice(first - record.id, stop - record.id)
    tags = [column[rows] for column in pickle.loads(record.tags)]
    part = record._replace(id=first, count=stop - first, start=record.start + rows.start, tags=encode(tags))
    if record.origin is not None:
        part = part._replace(origin=record.identity_of(first))
    if record.cells is None:
        return part
    cells, checksums = pickle.loads(record.cells)[rows], record.blob_checksums()
    blobs = {name: checksums[name] for cell in cells for name in blob_names(cell)}
    files = record.files and read_evidence(record.files).part(rows.start, rows.stop).encode()
    return part._replace(cells=encode(cells), blobs=json.dumps(blobs), files=files)


def _rest(first: int, count: int, doomed: IndexSet) -> list[Interval]:
    left = IndexSet(first, first + count)
    for run in doomed.within(first, first + count):
        left.remove(*run)
    return list(left)

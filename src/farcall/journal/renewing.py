"""This module copies the results that the user has vouched for into new records.

Later runs then find those by the normal rule, and need no further `farcall keep`.
"""

import functools
import json
import pickle
from typing import Any

from ..errors import JournalError
from ..protocol.batches import encode
from ..protocol.cells import blob_names
from .database import Database
from .files.evidence import Evidence
from .records import Record


class Renewals:
    """This reads old records in the writer's thread, and keeps the last few since neighbours share one."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._load = functools.lru_cache(4)(self._load_record)

    def content(
        self, first: int, result: int, count: int, evidence: Evidence | None
    ) -> tuple[int, str, bytes, bytes | None]:
        """Return the `plain`, `blobs`, `cells` and `files` for some results of the record whose id is `first`."""
        record, all_cells = self._load(first)
        start = result - record.id
        cells, checksums = all_cells[start : start + count], record.blob_checksums()
        blobs = {name: checksums[name] for cell in cells for name in blob_names(cell)}
        files = evidence.part(start, start + count).encode() if evidence else None
        return record.plain or 0, json.dumps(blobs), encode(cells), files

    def _load_record(self, first: int) -> tuple[Record, list[Any]]:
        record = self._database.load(first)
        if not record or record.cells is None:
            raise JournalError(f"{self._database.path} was damaged while this run had it open")
        return record, pickle.loads(record.cells)

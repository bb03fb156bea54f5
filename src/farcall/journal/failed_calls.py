"""This module stores the failed calls of the latest run, so that `farcall.replay` can make them again."""

import collections
import json
from collections.abc import Callable
from pathlib import Path

import xxhash

from ..errors import JournalError
from ..protocol.requests import FailedCall
from ..system.files import read_file, remove
from ..work.calls import MOST_FAILED_CALLS, KeptCall
from . import schema
from .database import Database
from .reading import find_task
from .records import PYTHON, file_checksum

_MOST_BYTES = 256 << 20


class FailedCallWriter:
    """This writes failed calls and their blobs to the journal, in the writer's thread."""

    def __init__(self, database: Database) -> None:
        self._database, self._room = database, _MOST_BYTES
        self._counts: collections.Counter[int] = collections.Counter()
        self._checksums: dict[str, str | None] = {}

    def drop_earlier(self) -> None:
        """Drop the failed calls of earlier runs. Call it before this run adds any."""
        if self._database.select("SELECT 1 FROM failed_calls LIMIT 1"):
            for path in self._database.values.glob("failed-*"):
                remove(path)
        self._database.change("DELETE FROM failed_calls WHERE run != ?", self._database.run)

    def add(self, stage: int, number: int, call: KeptCall) -> None:
        database = self._database
        blobs = {_file_of(database.run, blob.name): blob for blob in call.blobs}
        new = {file: blob for file, blob in blobs.items() if file not in self._checksums}
        size = sum(blob.size for blob in new.values())
        if self._counts[stage] >= MOST_FAILED_CALLS or size > self._room or not all(b.on_disk for b in call.blobs):
            return
        if (size := size + len(data := call.read().encode())) <= self._room:
            self._room -= size
            self._counts[stage] += 1
            self._checksums |= database.add_files({file: blob.path for file, blob in new.items()}) if new else {}
            files = json.dumps({file: self._checksums[file] for file in blobs})
            database.put("failed_calls", database.run, stage, number, PYTHON, files, _checksum(files, data), data)


def load_failed_call(journal: str, task: str) -> tuple[FailedCall, Callable[[str], bytearray]]:
    """Return a task's failed call, and a function that reads its blobs."""
    with schema.reading(journal) as database, schema.as_damage(journal):
        run, stage, number, label = find_task(database, task)
        query = "SELECT root FROM failures WHERE run = ?1 AND stage = ?2 AND ?3 BETWEEN start AND start + count - 1"
        if not (failure := database.execute(query, (run, stage, number)).fetchone()):
            raise JournalError(f"{label} did not fail in the latest run, so there is nothing to replay")
        if failure[0] and failure[0] != label:
            raise JournalError(f"{label} did not run, because {failure[0]} failed. Replay that one.")
        query = "SELECT python, blobs, checksum, request FROM failed_calls WHERE run = ? AND stage = ? AND number = ?"
        row = schema.format_of(database) > 1 and database.execute(query, (run, stage, number)).fetchone()
    if not row:
        raise JournalError(
            f"{journal} does not hold the call {label}. It keeps the first {MOST_FAILED_CALLS:,} failed calls of each "
            f"stage, and {_MOST_BYTES >> 20} MiB of them in all."
        )
    python, files, checksum, data = row
    if python != PYTHON:
        raise JournalError(f"{label} is a call of Python {python}; replay it there")
    values = schema.values_folder(Path(journal).resolve())
    is_whole = type(files) is str and type(data) is bytes and checksum == _checksum(files, data)
    if not is_whole or any(file_checksum(values / f) != c for f, c in json.loads(files).items()):
        raise JournalError(f"the call {label} in {journal} is damaged; run the job again")
    # The run may have had another number where the files got their names.
    by_blob = {file.split("-", 2)[2]: file for file in json.loads(files)}
    return FailedCall.decode(data), lambda blob: read_file(values / by_blob[blob])


def _file_of(run: int, blob: str) -> str:
    return f"failed-{run}-{blob}"


def _checksum(files: str, data: bytes) -> bytes:
    return xxhash.xxh3_128_digest(files.encode() + data)

"""This module reads results from a journal, without running anything."""

import functools
import os
import pickle
import re
import sqlite3
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import JournalError
from ..protocol.cells import Cell, Decoder, blob_names
from ..system.files import read_file
from ..system.validation import path_text
from ..work.intervals import IntervalMap
from . import schema
from .database import storable
from .records import Record, file_checksum, load_record

_TASK = re.compile(r"(.+?) ?(?:\[ ?(\d{1,18}) ?\]|#(\d{1,18}))", re.DOTALL)


class StageResults(Mapping[int, Any]):
    """These are the recorded results of one stage, by index. Each is loaded when it is asked for."""

    def __init__(self, path: Path, name: str) -> None:
        self._path, self._name = path, name
        # Row -> what to add to it to get its result's id.
        self.shifts: IntervalMap[int] = IntervalMap()
        self._latest: tuple[Record, list[Cell]] | None = None
        self._decoder = Decoder(lambda blob: read_file(schema.values_folder(path) / blob))

    def __iter__(self) -> Iterator[int]:
        return (row for start, stop, _ in self.shifts for row in range(start, stop))

    def __len__(self) -> int:
        return sum(stop - start for start, stop, _ in self.shifts)

    def __contains__(self, row: object) -> bool:
        return isinstance(row, int) and self.shifts.at(row) is not None

    def __repr__(self) -> str:
        return f"<{len(self)} results of {self._name}>"

    def __getitem__(self, row: int) -> Any:
        entry = self.shifts.at(row) if isinstance(row, int) else None
        if not entry:
            raise KeyError(row)
        result = row + entry[2]
        damaged = functools.partial(JournalError, f"{self._name}[{row}] in {self._path} is damaged; run the job again")
        if not self._latest or not 0 <= result - self._latest[0].id < self._latest[0].count:
            with schema.reading(self._path) as database:
                loaded = load_record(database, result)
            if not loaded or loaded.cells is None:
                raise damaged()
            self._latest = loaded, pickle.loads(loaded.cells)
        record, cells = self._latest
        cell = cells[result - record.id]
        for name in blob_names(cell):
            if file_checksum(schema.values_folder(self._path) / name) != record.blob_checksums()[name]:
                raise damaged()
        if record.is_foreign_code(cell, schema.values_folder(self._path)):
            raise JournalError(
                f"{self._name}[{row}] holds a function or class of Python {record.python}; read it there"
            )
        return self._decoder.decode(cell)


def stage_names(database: sqlite3.Connection, run: int) -> dict[int, str]:
    """Return the names of a run's stages, by id. A name that recurs is numbered."""
    ids: dict[str, int] = {}
    repeats: dict[str, int] = {}
    for stage, name in database.execute("SELECT id, name FROM stages WHERE run = ? ORDER BY id", (run,)):
        unique = name
        while unique in ids:
            repeats[name] = repeats.get(name, 1) + 1
            unique = f"{name} #{repeats[name]}"
        ids[unique] = stage
    return {stage: unique for unique, stage in ids.items()}


class FoundTask(NamedTuple):
    """This is a task that a user has named, as the journal knows it."""

    run: int
    stage: int
    number: int
    # As its run spells it.
    label: str


def find_task(database: sqlite3.Connection, task: str) -> FoundTask:
    """Find a task of the latest run. It may be spelled "solve[3]" or "solve#3", with a name of `stage_names`."""
    (run,) = database.execute("SELECT max(id) FROM runs").fetchone()
    names = stage_names(database, run)
    if match := _TASK.fullmatch(task.strip()):
        query = "SELECT id, name, submitted FROM stages WHERE run = ? AND total > ? ORDER BY id"
        stages = database.execute(query, (run, number := int(match[2] or match[3]))).fetchall()
        exact = [stage for stage in stages if names[stage[0]] == storable(match[1])]
        for stage, name, is_submitted in exact or [stage for stage in stages if stage[1] == storable(match[1])]:
            return FoundTask(run, stage, number, f"{name}#{number}" if is_submitted else f"{name}[{number}]")
    known = ", ".join(list(names.values())[:20]) or "none"
    raise JournalError(f"the run has no task {task!r}. A task is named like solve[3] or solve#3. The stages: {known}")


def read_journal(journal: "str | os.PathLike[str]") -> dict[str, Mapping[int, Any]]:
    """Return the results of a journal's latest run as `{stage name: {index: value}}`, each loaded on demand."""
    path = Path(os.path.expanduser(path_text("journal", journal))).resolve()
    stages: dict[str, Mapping[int, Any]] = {}
    by_id = {}
    with schema.reading(path) as database, schema.as_damage(path):
        (run,) = database.execute("SELECT max(run) FROM stages").fetchone()
        for stage, unique in stage_names(database, run).items():
            stages[unique] = by_id[stage] = StageResults(path, unique)
        (largest,) = database.execute("SELECT max(count) FROM calls").fetchone()
        query = "SELECT stage, start, count, result FROM uses WHERE run = ? ORDER BY stage, start"
        for stage, start, count, result in database.execute(query, (run,)):
            if not 0 < count <= largest or type(start + count + result) is not int:
                raise ValueError(f"{count} results from {result} on")
            by_id[stage].shifts.put(start, start + count, result - start)
    return stages

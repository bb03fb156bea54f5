"""This module gives a dry run its copy of the journal, and a look at the work that earlier runs have left with jobs."""

import contextlib
import os
import sqlite3
from collections.abc import Callable, Mapping
from pathlib import Path

from ...backends.common.pool.earlier import EarlierOrder, EarlierSpool
from ...errors import JournalError
from ...system.turns import is_locked_by_a_process
from ...work.intervals import IndexSet
from ...work.nodes import Node
from .. import schema
from ..adoption.claims import Match
from ..adoption.following import Adoption
from ..database import Database
from ..files.judge import Judge
from ..records import file_checksum
from ..result_index import Tags
from ..roots import project_root


class DatabaseCopy(Database):
    """This is a copy in a scratch folder, under the journal's own path. Large values are read where they lie."""

    is_copy = True

    def __init__(self, journal: "str | os.PathLike[str]", backend: str, scratch: Path) -> None:
        path, copy = Path(journal).resolve(), scratch / "journal"
        _copy(path, copy)
        try:
            super().__init__(copy, backend)
        except JournalError as error:
            raise JournalError(str(error).replace(str(copy), str(path))) from error
        self.path, self.root, values = path, project_root(path), schema.values_folder(path)
        if not self.select("SELECT 1 FROM spools"):
            self.values = values
            return
        # To collect what jobs have kept adds files and removes some. In the copy's own folder those are only links.
        for file in values.glob("*"):
            if file.name != "lock":
                (self.values / file.name).symlink_to(file)

    def add_files(self, files: Mapping[str, Path]) -> dict[str, str | None]:
        for name, source in files.items():
            (self.values / name).symlink_to(source)
        return {name: file_checksum(source) for name, source in files.items()}


def _copy(journal: Path, copy: Path) -> None:
    with schema.as_journal_error(journal, "read"):
        if not journal.exists() or (journal.is_file() and not journal.stat().st_size):
            return
        with contextlib.suppress(FileNotFoundError), open(schema.values_folder(journal) / "lock", "rb") as lock:
            if is_locked_by_a_process(lock):
                raise JournalError(f"{journal} is in use by another run. `farcall status` shows what that has left.")
    with schema.reading(journal) as source, contextlib.closing(sqlite3.connect(copy)) as target:
        source.backup(target)


class AdoptionPreview(Adoption):
    """This collects finished results into the copy, and takes, stops and removes nothing.

    No call waits for a task that still runs. `on_running` hears of the row that would.
    """

    def __init__(self, database: Database, judge: Judge, on_running: Callable[[Node, int], object]) -> None:
        super().__init__(database, judge)
        self._on_running = on_running
        for earlier in self.inheritance.spools:
            earlier.may_cancel = False

    def begin(self) -> tuple[int, int]:
        counts = super().begin()
        for order, (_, orphan) in self._orphans.items():
            if not order.is_taken:  # A run would take it back.
                orphan.open = range(0)
        return counts

    def step(self) -> None:
        pass

    def match(self, node: Node, start: int, tags: Tags, missed: IndexSet) -> Match:
        for rows in self._claims.match(node, start, tags, missed, 0).waiting:
            for row in range(*rows):
                if (node, row) in self._claims.claimed:
                    self._on_running(node, row)
        return Match({}, IndexSet())

    def _remove(self, earlier: EarlierSpool, order: EarlierOrder) -> None:
        pass

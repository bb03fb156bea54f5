"""This module adds a parcel to a journal. Rows come in one transaction, after the large values that they name."""

import contextlib
import sqlite3
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ...system.disk import sync
from ...system.files import remove
from ...work.intervals import IndexSet
from .. import schema
from ..database import spend_ids, storable, writing
from ..dropping import drop_records, drop_uses, ids_of, values_in_use
from .holdings import Holdings
from .parcels import LASTING, OF_A_RUN

# These have no key, so equal rows are one.
SETS = "vouched", "surprises", "earlier_seeds"
_NEW_RUNS = "(SELECT id FROM parcel.runs)"


class Absorbed(NamedTuple):
    """This says how many results a parcel has added, and how many it has dropped because of `farcall forget`."""

    results: int
    forgotten: int


@contextlib.contextmanager
def receiving(journal: str) -> Iterator["ReceivingJournal"]:
    """Lock a journal until a parcel has come. It is made if there is none."""
    path = Path(journal).resolve()
    with writing(path) as (database, _):
        with schema.as_journal_error(path, "read"), schema.as_damage(path):
            receiver = ReceivingJournal(path, database)
        yield receiver


class ReceivingJournal:
    """This is a journal that is locked, so that its `holdings` stay true while the sender packs."""

    def __init__(self, path: Path, database: sqlite3.Connection) -> None:
        self._path, self._database = path, database
        self.values, self.holdings = schema.values_folder(path), Holdings.of(database)

    def absorb(self, parcel: Path, next_id: int, doubt: str) -> Absorbed:
        """Add a parcel, whose large values are in place. Its sender has given out no id from `next_id` on.

        `doubt` tells of a change in the project's folder that the sender's journal does not know of, if there is one.
        """
        database = self._database
        with schema.as_journal_error(self._path, "merge into"), schema.as_damage(self._path):
            sync(self.values)
            database.execute("ATTACH ? AS parcel", (str(parcel),))
            needed = values_in_use(database)
            with database:
                absorbed = Absorbed(forgotten=self._forget(), results=self._add_rows())
                self._drop_obsolete_checkpoints()
                held = ids_of(database.execute("SELECT id, count FROM calls ORDER BY id"))
                drop_uses(database, IndexSet.of(held.gaps(0, sys.maxsize)))
                if doubt and absorbed.results:
                    database.execute("INSERT INTO surprises VALUES (?, ?, ?)", (next_id, storable(doubt), b""))
            database.execute("DETACH parcel")
            for name in needed - values_in_use(database):
                remove(self.values / Path(name).name)
        return absorbed

    def _forget(self) -> int:
        """Drop the results that `forget` would have dropped in the other copy, had that held them."""
        database, doomed = self._database, IndexSet()
        for name, until in database.execute("SELECT name, until FROM parcel.forgotten").fetchall():
            if until > self.holdings.forgotten.get(name, 0):
                database.execute("REPLACE INTO forgotten VALUES (?, ?)", (name, until))
                for ids in database.execute(
                    "SELECT id, id + count FROM calls WHERE name = ? AND id < ?", (name, until)
                ):
                    doomed.add(*ids)
        for start, stop in database.execute("SELECT start, stop FROM parcel.held"):
            doomed.remove(start, stop)
        return drop_records(database, doomed)

    def _add_rows(self) -> int:
        """Add the parcel's rows, and return the number of its results."""
        execute = self._database.execute
        (spent,) = execute("SELECT coalesce(max(spent_ids), 0) FROM runs").fetchone()
        for table in OF_A_RUN:
            execute(f"DELETE FROM {table} WHERE run IN {_NEW_RUNS}")
        execute(f"DELETE FROM pruned_runs WHERE id IN {_NEW_RUNS}")
        for table in "runs", "pruned_runs", "provenance", *OF_A_RUN:
            execute(f"REPLACE INTO {table} SELECT * FROM parcel.{table}")
        for table in LASTING:
            execute(f"INSERT OR IGNORE INTO {table} SELECT * FROM parcel.{table}")
        for table in SETS:
            execute(f"INSERT INTO {table} SELECT * FROM parcel.{table} EXCEPT SELECT * FROM {table}")
        theirs = "SELECT first_id FROM parcel.upgrade AS theirs WHERE theirs.format = upgrade.format"
        execute(f"UPDATE upgrade SET first_id = max(first_id, ({theirs}))")
        # The next run must come after all that either copy has done, whatever the clocks say.
        marks = (
            "SELECT spent_ids FROM runs UNION SELECT until FROM forgotten UNION SELECT until FROM vouched"
            " UNION SELECT first_id FROM surprises"
        )
        spend_ids(self._database, max([spent, *(mark for (mark,) in execute(marks) if mark)]))
        return int(execute("SELECT total(count) FROM parcel.calls WHERE plain NOTNULL").fetchone()[0])

    def _drop_obsolete_checkpoints(self) -> None:
        """Drop those of forgotten names, those that the sender has replaced, and those whose files have not come."""
        execute = self._database.execute
        for (file,) in execute("SELECT file FROM parcel.checkpoints").fetchall():
            if not (self.values / file).exists():
                execute("DELETE FROM checkpoints WHERE file = ?", (file,))
        execute("""
            DELETE FROM checkpoints AS old WHERE EXISTS (
                SELECT 1 FROM forgotten, runs
                WHERE forgotten.name = old.name AND runs.id = old.run AND coalesce(first_id, 0) < until
            ) OR (
                run IN parcel.known_runs AND file NOT IN (SELECT file FROM parcel.checkpoints)
                AND (family, tags, series, position) IN (SELECT family, tags, series, position FROM parcel.checkpoints)
            )
        """)

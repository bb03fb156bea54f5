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
SETS = "vouched", "surprises", "earlier_seeds", "forgotten_ids"
_NEW_RUNS = "(SELECT id FROM parcel.runs)"
# The ids by which a parcel's results and checkpoints are judged.
_NEW_WORK = """
SELECT id, id + count FROM parcel.calls
UNION SELECT first_id, first_id + 1 FROM parcel.runs WHERE id IN (SELECT run FROM parcel.checkpoints)
"""


class Absorbed(NamedTuple):
    """This says how many results a parcel has added, and how many it has dropped because of `farcall forget`."""

    results: int
    forgotten: int
    # The names that one copy was told to forget, and of which the other has older work that the first never had.
    outdated: list[str]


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
        self._needed = values_in_use(database)

    def absorb(self, parcel: Path, doubt: str) -> Absorbed:
        """Add a parcel, whose large values are in place.

        `doubt` says how the project's folder here may differ from the one that the parcel's tasks had, if it does.
        """
        database = self._database
        with schema.as_journal_error(self._path, "merge into"), schema.as_damage(self._path):
            sync(self.values)
            database.execute("ATTACH ? AS parcel", (str(parcel),))
            with database:
                forgotten = drop_records(database, IndexSet.of(database.execute("SELECT * FROM parcel.forgotten_ids")))
                outdated = self._outdated("main", "parcel") | self._outdated("parcel", "main")
                results = self._add_rows()
                self._drop_obsolete_checkpoints()
                held = ids_of(database.execute("SELECT id, count FROM calls ORDER BY id"))
                drop_uses(database, IndexSet.of(held.gaps(0, sys.maxsize)))
                if doubt:
                    database.execute(f"INSERT INTO doubts SELECT *, ? FROM ({_NEW_WORK})", (storable(doubt),))
            database.execute("DETACH parcel")
            for name in self._needed - values_in_use(database):
                remove(self.values / Path(name).name)
        return Absorbed(results, forgotten, sorted(outdated))

    def _outdated(self, told: str, other: str) -> set[str]:
        """Return the names that only one database was told to forget, if the other has older work that is its own."""
        execute, names = self._database.execute, set()
        shared = IndexSet.of(execute("SELECT start, stop FROM parcel.held") if other == "main" else ())
        news = f"""
            SELECT name, until FROM {told}.forgotten AS request
            WHERE until > coalesce((SELECT until FROM {other}.forgotten WHERE name = request.name), 0)
        """
        results = f"SELECT id, id + count FROM {other}.calls WHERE name = ? AND id < ? AND plain NOTNULL"
        checkpoints = f"""
            SELECT 1 FROM {other}.checkpoints, {other}.runs WHERE name = ? AND run = id AND coalesce(first_id, 0) < ?
        """
        for request in execute(news).fetchall():
            has_results = not all(shared.covers(*ids) for ids in execute(results, request).fetchall())
            if has_results or execute(checkpoints, request).fetchall():
                names.add(request[0])
        return names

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
        execute(
            "REPLACE INTO forgotten SELECT name, max(until)"
            " FROM (SELECT * FROM forgotten UNION SELECT * FROM parcel.forgotten) GROUP BY name"
        )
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
        """Drop those that the sender has replaced, and those whose files have not come."""
        execute = self._database.execute
        for (file,) in execute("SELECT file FROM parcel.checkpoints").fetchall():
            if not (self.values / file).exists():
                execute("DELETE FROM checkpoints WHERE file = ?", (file,))
        execute("""
            DELETE FROM checkpoints WHERE run IN parcel.known_runs AND file NOT IN (SELECT file FROM parcel.checkpoints)
            AND (family, tags, series, position) IN (SELECT family, tags, series, position FROM parcel.checkpoints)
        """)

"""Drops what the journal knows of files, once no result needs it. `farcall forget` and `farcall prune` call this."""

import os
import sqlite3
from collections.abc import Iterable, Sequence

from ...protocol.facts import Use
from ..earlier.evidence import EarlierEvidence
from .evidence import Evidence
from .logs import names_in_logs


def hand_down_leavings(database: sqlite3.Connection, kept: Sequence[int]) -> None:
    """Have the `kept` runs, which have used all results that stay, excuse what the tasks of other runs last left."""
    others = f"run NOT IN ({', '.join(map(str, kept))})"
    columns = "seen, is_shared, state, is_elsewhere"
    for run in kept:
        # SQLite takes the other columns from the row that has the maximum.
        latest = f"SELECT path, max(run), {columns} FROM leavings WHERE {others} GROUP BY path"
        database.execute(f"INSERT OR IGNORE INTO leavings SELECT path, ?, {columns} FROM ({latest})", (run,))
    database.execute(f"DELETE FROM leavings WHERE {others}")


def drop_unused_facts(
    database: sqlite3.Connection, evidence: Iterable[Evidence | EarlierEvidence], of_checkpoints: Sequence[Use]
) -> None:
    logs, uses = {use.log for use in of_checkpoints}, list(of_checkpoints)
    for each in evidence:
        logs |= each.logs()
        if isinstance(each, Evidence):
            uses += (use for _, some in each.uses for use in some)
    for table in "facts", "kept_files":
        unused = {log for (log,) in database.execute(f"SELECT DISTINCT log FROM {table}")} - logs
        database.executemany(f"DELETE FROM {table} WHERE log = ?", [(log,) for log in unused])
    names = set(map(os.fsencode, names_in_logs(database) | {fact[1] for use in uses for fact in use.own}))
    names.update(path for (path,) in database.execute("SELECT path FROM leavings"))
    unused = {path for (path,) in database.execute("SELECT DISTINCT path FROM contents")} - names
    database.executemany("DELETE FROM contents WHERE path = ?", [(path,) for path in unused])
    database.execute("DELETE FROM digests")

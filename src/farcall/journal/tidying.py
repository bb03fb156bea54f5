"""This module takes results out of a journal, for `farcall forget`, `keep` and `prune`.

Rows go in one transaction, and files only after it, so a kill loses nothing else.
"""

import contextlib
import os
import re
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from ..backends.common.pool.earlier import about_spool
from ..errors import JournalError
from ..work.intervals import IndexSet
from . import schema
from .checkpoints import uses_in
from .database import spend_ids, storable, writing
from .dropping import drop_records, drop_uses, ids_of, values_in_use
from .files.evidence import read_evidence
from .files.project_folder import SNAPSHOT
from .files.pruning import drop_unused_facts, hand_down_leavings
from .notebook.provenance import drop_unused_provenance
from .reading import stage_names
from .records import load_record

_TABLES_BY_RUN = "stages", "uses", "failures", "batches", "output", "failed_calls", "running", "set_aside"


class Pruned(NamedTuple):
    """This says how much `prune` has dropped."""

    results: int
    bytes: int


class KeepRequest(NamedTuple):
    """This says which stages `keep` has vouched for."""

    # Empty for all.
    names: list[str]
    has_earlier_formats: bool


def forget(journal: "str | os.PathLike[str]", stage: str) -> int:
    """Drop the results of all stages of a name, or of one as "score #2", old ones too, and return how many.

    The keys of their dependents then match no result.
    """
    path, wanted = Path(journal).resolve(), storable(stage)
    with _changing(path) as database:
        (latest,) = database.execute("SELECT max(run) FROM stages").fetchone()
        runs = _latest_start(database, latest)
        names = {
            (run, key): name
            for run in runs
            for key, name in database.execute("SELECT id, name FROM stages WHERE run = ?", (run,))
        }
        numbered = stage_names(database, latest)
        chosen = [key for key, name in names.items() if name == wanted]
        chosen = chosen or [(latest, key) for key, unique in numbered.items() if unique == wanted]
        name = names[chosen[0]] if chosen else wanted
        doomed = ids_of(database.execute("SELECT id, count FROM calls WHERE name = ?", (name,)))
        if not chosen and not doomed:
            raise JournalError(
                f"{path} has no stage {stage!r}. Those of its latest run are: {_listed(numbered.values())}"
            )
        query = "SELECT run, stage, result, count FROM uses WHERE run = ?"
        uses = [use for run in runs for use in database.execute(query, (run,))]
        for _, _, first, count in uses:
            doomed.remove(first, first + count)
        chosen_stages = set(chosen)
        for run, key, first, count in uses:
            if (run, key) in chosen_stages:
                doomed.add(first, first + count)
        database.execute("DELETE FROM checkpoints WHERE name = ?", (name,))
        database.execute("REPLACE INTO forgotten SELECT ?, max(spent_ids) FROM runs", (name,))
        database.executemany("INSERT INTO forgotten_ids VALUES (?, ?)", doomed)
        drop_uses(database, doomed)
        return drop_records(database, doomed)


def keep(journal: "str | os.PathLike[str]", stages: Sequence[str]) -> KeepRequest:
    """Have the next start of the script take the recorded results of these stages, or of all, by their arguments."""
    path = Path(journal).resolve()
    with _writing(path) as (database, next_id), database:
        known = {name for (name,) in database.execute("SELECT name FROM calls UNION SELECT name FROM stages")}
        names = set()
        for stage in map(storable, stages):
            name = stage if stage in known else re.sub(r" #\d+$", "", stage)
            if name not in known:
                raise JournalError(f"{path} has no stage {stage!r}. Its stages are: {_listed(sorted(known))}")
            names.add(name)
        rows = [(next_id, name) for name in list[str | None](names) or [None]]
        database.executemany("INSERT INTO vouched VALUES (?, ?)", rows)
        spend_ids(database, next_id)
        query = "SELECT name FROM calls WHERE id < (SELECT max(first_id) FROM upgrade) AND plain NOTNULL"
        earlier = {name for (name,) in database.execute(query)}
        return KeepRequest(sorted(names), has_earlier_formats=bool(earlier & (names or known)))


def prune(journal: "str | os.PathLike[str]") -> Pruned:
    """Drop all that no run of the script's latest start has used."""
    path = Path(journal).resolve()
    size = _size(path)
    with _changing(path) as database:
        runs, doomed = _plan_pruning(database, path)
        kept = f"({', '.join(map(str, runs))})"
        for table in (*_TABLES_BY_RUN, "checkpoints", "arguments"):
            database.execute(f"DELETE FROM {table} WHERE run NOT IN {kept}")
        hand_down_leavings(database, runs)
        remains = f"SELECT id, started, first_id, {schema.PROGRESS} FROM runs WHERE id NOT IN {kept}"
        database.execute(f"INSERT INTO pruned_runs {remains}")
        database.execute(f"DELETE FROM runs WHERE id NOT IN {kept}")
        drop_uses(database, doomed)
        dropped = drop_records(database, doomed)
        _drop_unused_evidence(database)
        _drop_unused_comparisons(database)
        drop_unused_provenance(database)
    return Pruned(dropped, max(0, size - _size(path)))


def count_prunable(journal: "str | os.PathLike[str]") -> tuple[int, int]:
    """Return how many results `prune` would drop, and how many earlier runs."""
    path = Path(journal).resolve()
    with _writing(path) as (database, _):
        runs, doomed = _plan_pruning(database, path)
        records = database.execute("SELECT id, count FROM calls WHERE plain NOTNULL")
        results = sum(stop - start for first, count in records for start, stop in doomed.within(first, first + count))
        return results, database.execute("SELECT count(*) FROM runs").fetchone()[0] - len(runs)


def _plan_pruning(database: sqlite3.Connection, path: Path) -> tuple[list[int], IndexSet]:
    """Return the runs that stay, and the ids of the results that go."""
    query = "SELECT id, state, cut_short FROM runs ORDER BY id DESC LIMIT 1"
    latest, state, cut_short = database.execute(query).fetchone() or (0, None, None)
    if state != "finished" or cut_short:
        raise JournalError(f"the latest run of {path} did not finish, so it may still need more. Run its script again.")
    runs = _latest_start(database, latest)
    kept = f"({', '.join(map(str, runs))})"
    if not database.execute(f"SELECT 1 FROM stages WHERE run IN {kept}").fetchone():
        raise JournalError(f"the latest run of {path} had no tasks. To drop everything, delete the journal.")
    # Their failed calls stay, since they keep identical calls in their places.
    (first_id,) = database.execute("SELECT first_id FROM runs WHERE id = ?", (runs[-1],)).fetchone()
    query = "SELECT id, count FROM calls WHERE cells IS NOT NULL OR id < coalesce(?, id + 1)"
    doomed = ids_of(database.execute(query, (first_id,)))
    for first, count in database.execute(f"SELECT result, count FROM uses WHERE run IN {kept}"):
        doomed.remove(first, first + count)
    return runs, doomed


def _latest_start(database: sqlite3.Connection, run: int) -> list[int]:
    """Return the runs of the start of the script that had this one, latest first."""
    # Earlier formats did not note the start. There the host and the id of the process stand for it.
    rows = database.execute(
        "SELECT id, coalesce(script_start, host || ' ' || pid) FROM runs WHERE id <= ? ORDER BY id DESC", (run,)
    ).fetchall()
    return [number for number, start in rows if start == rows[0][1]]


def _listed(names: Iterable[str]) -> str:
    return ", ".join(list(names)[:30]) or "none"


@contextlib.contextmanager
def _writing(path: Path) -> Iterator[tuple[sqlite3.Connection, int]]:
    """Open a journal for writing that must exist already."""
    with schema.as_journal_error(path, "change"), schema.as_damage(path):
        if path not in schema.open_here:
            schema.check_header(path)
        with writing(path) as opened:
            yield opened


@contextlib.contextmanager
def _changing(path: Path) -> Iterator[sqlite3.Connection]:
    with _writing(path) as (database, next_id):
        if any(about_spool(Path(os.fsdecode(spool)), path) for (spool,) in database.execute("SELECT path FROM spools")):
            raise JournalError(
                f"{path} has jobs whose results are not collected. Resume the run, or `farcall cancel` it."
            )
        with database:
            # Keys hold the ids of upstream results, so the id of a dropped one must never be given out again.
            spend_ids(database, next_id)
            yield database
            needed = values_in_use(database)
        for file in schema.values_folder(path).iterdir():
            if file.name not in needed and file.name not in ("lock", SNAPSHOT) and file.is_file():
                file.unlink()
        # It only makes room, and may not have the room for that.
        with contextlib.suppress(sqlite3.OperationalError):
            database.execute("VACUUM")
            database.execute("PRAGMA journal_mode = DELETE")


def _drop_unused_evidence(database: sqlite3.Connection) -> None:
    firsts = database.execute("SELECT id FROM calls WHERE files NOTNULL").fetchall()
    records = (load_record(database, first) for (first,) in firsts)
    checkpoints = [uses_in(files) for (files,) in database.execute("SELECT files FROM checkpoints WHERE files NOTNULL")]
    evidence = [read_evidence(record.files) for record in records if record and record.files]
    drop_unused_facts(database, evidence, [use for uses in checkpoints for use in uses or ()])
    for table in "written", "outlines":
        database.execute(
            f"DELETE FROM {table} WHERE name NOT IN (SELECT name FROM stages UNION SELECT name FROM calls)"
        )


def _drop_unused_comparisons(database: sqlite3.Connection) -> None:
    known = ids_of(database.execute("SELECT coalesce(origin, id), count FROM calls"))
    rows = database.execute("SELECT result, count FROM comparisons").fetchall()
    unused = [(first,) for first, count in rows if not known.meets(first, first + count)]
    database.executemany("DELETE FROM comparisons WHERE result = ?", unused)


def _size(path: Path) -> int:
    files = [path, Path(f"{path}-wal"), *schema.values_folder(path).glob("*")]
    return sum(file.stat().st_size for file in files if file.is_file())

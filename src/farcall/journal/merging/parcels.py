"""This module packs what one copy of a journal has and another lacks. It copies the journal, and deletes the rest."""

import contextlib
import itertools
import os
import sqlite3
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path

from ...errors import JournalError
from ...protocol.facts import Use
from ...work.intervals import IndexSet
from .. import schema
from ..checkpoints import files_column, uses_in
from ..dropping import drop_records, ids_of, values_in_use
from ..files.evidence import Evidence, read_evidence
from ..files.logs import names_in_logs
from ..notebook.provenance import provenance_by_run
from ..records import load_record
from .holdings import Holdings

# The rows of these tables belong to a run, and travel with it.
OF_A_RUN = (
    *("stages", "moves", "uses", "failures", "batches", "output", "arguments"),
    *("checkpoints", "failed_calls", "running", "set_aside", "leavings"),
)
# The rows of these never change. Those of the first group are chosen one by one, and the others go with any new run.
_CHOSEN = "calls", "facts", "contents", "timings", "comparisons", "texts"
_WHOLE = "outlines", "unwatched", "own_modules", "packages", "kept_files", "digests", "written"
LASTING = *_CHOSEN, *_WHOLE


class UnrelatedJournals(JournalError):
    """Raised for two journals in which an earlier release has given the same ids to different results."""


def pack_parcel(journal: str, theirs: Holdings, path: Path) -> set[str]:
    """Make the parcel for a copy that holds `theirs`, and return the names of its large values.

    The journal is only read, and may be live. In the parcel, runs have the numbers that they are to get.
    """
    with contextlib.closing(sqlite3.connect(path)) as parcel:
        with schema.reading(journal) as source:
            source.backup(parcel)
        with schema.as_journal_error(Path(journal), "copy"), schema.as_damage(journal):
            parcel.executescript("PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF")
            schema.check_tables(parcel)
            schema.upgrade(parcel)
            ours = Holdings.of(parcel)
            if not ours.agrees_with(theirs):
                raise UnrelatedJournals(
                    "an earlier release of farcall has recorded different runs in each of the two journals, "
                    "so they cannot be merged"
                )
            with parcel:
                _Packer(parcel, ours, theirs).pack()
            parcel.executescript("PRAGMA page_size = 1024; VACUUM")  # Each table takes a page, and most are empty.
            return values_in_use(parcel)


class _Packer:
    """The packer turns a whole copy of a journal into a parcel."""

    def __init__(self, parcel: sqlite3.Connection, ours: Holdings, theirs: Holdings) -> None:
        self._parcel, self._ours, self._theirs = parcel, ours, theirs
        by_start = {run.started: run for run in theirs.runs}
        # These are by our number of a run: what the other copy has of it, and the ids that it may have given out.
        self._known = {run.id: by_start[run.started] for run in ours.runs if run.started in by_start}
        firsts = sorted((run.first_id, run.id) for run in ours.runs)
        self._spans = {
            run: (first, stop) for (first, run), (stop, _) in itertools.pairwise([*firsts, (sys.maxsize, 0)])
        }
        self._numbers = {number: run.id for number, run in self._known.items()}
        last = max((run.id for run in theirs.runs), default=0)
        for run in ours.runs:
            if run.id not in self._known:
                self._numbers[run.id] = last = max(last + 1, run.id)

    def pack(self) -> None:
        results = self._new_results()
        runs = self._new_runs(results)
        # These two tell the receiver what the sender has, and so what it has dropped or replaced.
        self._parcel.execute("CREATE TABLE known_runs (id INTEGER PRIMARY KEY)")
        self._parcel.executemany("INSERT INTO known_runs VALUES (?)", [(run,) for run in self._numbers.values()])
        self._parcel.execute("CREATE TABLE held (start INTEGER, stop INTEGER)")
        self._parcel.executemany("INSERT INTO held VALUES (?, ?)", self._ours.ids)
        drop_records(self._parcel, IndexSet.of(results.gaps(0, sys.maxsize)))
        for table in OF_A_RUN:
            self._keep_runs(table, "run", runs)
        for table in "runs", "pruned_runs":
            self._keep_runs(table, "id", runs)
        for table in "runs", "leavings":
            self._parcel.execute(f"UPDATE {table} SET is_elsewhere = true")
        self._parcel.execute("DELETE FROM doubts")
        self._keep_notes_on(runs)
        self._keep_facts_for(list(self._renumber_evidence()))
        if not runs:
            for table in _WHOLE:
                self._parcel.execute(f"DELETE FROM {table}")

    def _new_results(self) -> IndexSet:
        """Return the ids that the other copy lacks, and has not dropped on purpose."""
        new, pruned = IndexSet.of(self._ours.ids), IndexSet()
        changed = self._new_runs(IndexSet())
        for run, known in self._known.items():
            if known.is_pruned and run not in changed:
                pruned.add(*self._spans[run])
        for first, count in self._parcel.execute(f"SELECT result, count FROM uses WHERE run IN {_listed(changed)}"):
            pruned.remove(first, first + count)
        for start, stop in itertools.chain(self._theirs.ids, pruned, self._theirs.forgotten_ids):
            new.remove(start, stop)
        return new

    def _new_runs(self, results: IndexSet) -> set[int]:
        """Return the runs that the other copy lacks, has in an earlier state, or has without some of these results."""
        new = set()
        for run in self._ours.runs:
            if not (known := self._known.get(run.id)):
                new.add(run.id)
            elif not run.is_pruned:
                # A result may have been collected from a job after the last word of its run.
                has_more = (
                    run.progress == known.progress and not known.is_pruned and results.meets(*self._spans[run.id])
                )
                if run.progress > known.progress or has_more:
                    new.add(run.id)
        return new

    def _keep_runs(self, table: str, column: str, runs: Collection[int]) -> None:
        """Keep the rows of these runs, under their new numbers. By way of negative ones, no two are ever equal."""
        self._parcel.create_function("new_number", 1, self._numbers.get)
        self._parcel.execute(f"DELETE FROM {table} WHERE {column} NOT IN {_listed(runs)}")
        self._parcel.execute(f"UPDATE {table} SET {column} = -new_number({column})")
        self._parcel.execute(f"UPDATE {table} SET {column} = -{column}")

    def _keep_notes_on(self, runs: Collection[int]) -> None:
        """Keep the timings, comparisons and provenance of these runs, and of the results that are left."""
        ids = ids_of(self._parcel.execute("SELECT coalesce(origin, id), count FROM calls"))
        for run in runs:
            ids.add(*self._spans[run])
        for table in "timings", "comparisons":
            rows = self._parcel.execute(f"SELECT result, count FROM {table}").fetchall()
            self._delete(table, "result", (first for first, count in rows if not ids.meets(first, first + count)))
        sources = {run for (run,) in self._parcel.execute("SELECT run FROM timings")} & self._numbers.keys() | {*runs}
        for table in "timings", "provenance":
            self._keep_runs(table, "run", sources)
        named = (digest for each in provenance_by_run(self._parcel).values() for digest in each.texts())
        self._delete("texts", "digest", set(self._ours.texts) - (set(named) - set(self._theirs.texts)))

    def _renumber_evidence(self) -> Iterator[Use]:
        """Give the runs that the results and checkpoints name their new numbers, and yield all that those have used."""
        parcel = self._parcel
        for first, name in parcel.execute("SELECT id, name FROM calls WHERE files NOTNULL").fetchall():
            record = load_record(parcel, first)
            if record and record.files and isinstance(evidence := read_evidence(record.files), Evidence):
                uses = [use for _, some in evidence.uses for use in some]
                if any(use.runs for use in uses):
                    entries = [(position, _renumbered(some, self._numbers)) for position, some in evidence.uses]
                    row = record._replace(files=evidence._replace(uses=entries).encode()).as_row(name)
                    parcel.execute(f"REPLACE INTO calls VALUES ({', '.join('?' * len(row))})", row)
                yield from uses
        for file, files in parcel.execute("SELECT file, files FROM checkpoints WHERE files NOTNULL").fetchall():
            if used := uses_in(files):
                renumbered = files_column("", _renumbered(used, self._numbers))
                parcel.execute("UPDATE checkpoints SET files = ? WHERE file = ?", (renumbered, file))
                yield from used

    def _keep_facts_for(self, uses: Collection[Use]) -> None:
        """Keep the parts of logs that the other copy lacks and needs, and the digests of the files that are named."""
        parcel, needed = self._parcel, {use.log.hex() for use in uses} | self._theirs.logs.keys()
        held = {log: IndexSet.of(self._theirs.logs.get(log, ())) for log in needed}
        parts = parcel.execute("SELECT rowid, lower(hex(log)), start, start + count FROM facts").fetchall()
        self._delete("facts", "rowid", (row for row, log, *part in parts if log not in held or held[log].covers(*part)))
        names = set(map(os.fsencode, names_in_logs(parcel) | {fact[1] for use in uses for fact in use.own}))
        names.update(path for (path,) in parcel.execute("SELECT path FROM leavings"))
        self._delete("contents", "path", {path for (path,) in parcel.execute("SELECT path FROM contents")} - names)

    def _delete(self, table: str, column: str, values: Iterable[object]) -> None:
        self._parcel.executemany(f"DELETE FROM {table} WHERE {column} = ?", ((value,) for value in values))


def _renumbered(uses: Iterable[Use], numbers: Mapping[int, int]) -> list[Use]:
    return [use._replace(runs=sorted(numbers[run] for run in use.runs if run in numbers)) for use in uses]


def _listed(numbers: Iterable[int]) -> str:
    return f"({', '.join(map(str, numbers))})"

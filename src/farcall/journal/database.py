"""This module opens a journal's files for writing. One process at a time may have them."""

import collections
import contextlib
import itertools
import json
import os
import secrets
import shutil
import socket
import sqlite3
import sys
import threading
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import JournalError
from ..system.disk import is_on_network, sync
from ..system.turns import try_lock_for_this_process
from ..work.tally import Tally
from . import schema
from .activity import Activity
from .privacy import close_to_others, make_private
from .records import PYTHON, Record, file_checksum, load_record
from .roots import project_root

# Stands for this start of the script. Processes that it forks share it.
SCRIPT_START = os.urandom(8).hex()
_opening = threading.Lock()
# A run's ids start up to this far on, at random, in case two machines start one at the same moment.
_ID_SPREAD = 1 << 32
# A higher id comes of damage, and would leave no room below SQLite's largest number.
_LAST_SOUND_ID = (1 << 63) - (1 << 48)
# SQLite before 3.32 takes 999 values in a statement.
_ROWS_AT_ONCE = 32


class RecordedPlace(NamedTuple):
    """This says where a record or a move puts some results, as the tables `calls` and `moves` do."""

    first: int
    size: int
    series: int
    start: int
    extent: int
    # The move's rowid, or None for a record.
    move: int | None
    succeeded: int


@contextlib.contextmanager
def writing(path: Path) -> Iterator[tuple[sqlite3.Connection, int]]:
    """Yield the journal, locked and in the present format, and the first id that no result has ever had."""
    undo = contextlib.ExitStack()
    try:
        with _opening, schema.as_journal_error(path, "open"):
            _take_lock(path, undo)
            if not _exists(path):
                schema.create(path)
                sync(path.parent)
            connection = undo.enter_context(contextlib.closing(schema.connect(path, "rw")))
            verdict = connection.execute("PRAGMA quick_check(1)").fetchone()[0]
            if verdict != "ok":
                raise JournalError(f"{path} is damaged ({' '.join(verdict.split())}). It was left as it is.")
            connection.execute("PRAGMA synchronous = FULL")
            schema.check_tables(connection)
            schema.upgrade(connection)
            first_id = _first_free_id(connection)
        yield connection, first_id
    finally:
        with _opening:
            undo.close()


def _first_free_id(connection: sqlite3.Connection) -> int:
    """Return an id past all that were ever given out, even if the last record is damaged or was deleted."""
    last_record = "SELECT max(id + count) FROM (SELECT * FROM calls ORDER BY id DESC LIMIT 1)"
    (recorded,) = connection.execute(last_record).fetchone()
    (spent,) = connection.execute("SELECT max(spent_ids) FROM runs").fetchone()
    known = [number for number in (recorded, spent) if type(number) is int and number < _LAST_SOUND_ID]
    return max([time.time_ns(), *known]) + secrets.randbelow(_ID_SPREAD)


def spend_ids(connection: sqlite3.Connection, until: int) -> None:
    """Have no later run give out an id below this one."""
    connection.execute("UPDATE runs SET spent_ids = ? WHERE id = (SELECT max(id) FROM runs)", (until,))


def _adding(table: str, rows: Sequence[tuple[Any, ...]]) -> Iterator[tuple[str, tuple[Any, ...]]]:
    """Yield statements that add rows, many at once. `executemany` would wait for the interpreter's lock after each."""
    for start in range(0, len(rows), _ROWS_AT_ONCE):
        some, marks = rows[start : start + _ROWS_AT_ONCE], f"({', '.join('?' * len(rows[0]))})"
        yield f"REPLACE INTO {table} VALUES {', '.join([marks] * len(some))}", tuple(itertools.chain(*some))


def _exists(path: Path) -> bool:
    return path.exists() and (not path.is_file() or path.stat().st_size > 0)


def _open_private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


def _take_lock(path: Path, undo: contextlib.ExitStack) -> None:
    in_use = f"{path} is in use by another run. Wait for it to end, or give this run another journal."
    if path in schema.open_here:
        raise JournalError(in_use)
    if _exists(path):
        schema.check_header(path)
    values = schema.values_folder(path)
    values.mkdir(0o700, parents=True, exist_ok=True)
    make_private(path)
    lock = undo.enter_context(open(values / "lock", "ab", opener=_open_private))  # noqa: SIM115
    if not try_lock_for_this_process(lock):
        raise JournalError(in_use)
    schema.open_here.add(path)
    undo.callback(schema.open_here.discard, path)


class Database:
    """This is the SQLite file of a journal that a run has open, with the folder of its large values.

    One thread adds rows and commits, and nothing is durable or visible before that. Any thread may read, or add files.
    """

    # A dry run has a copy. Nothing beside the journal may then be touched.
    is_copy = False
    # Whether an exception has ended the run's `with` block. Any thread may set it.
    is_cut_short = False

    def __init__(self, journal: "str | os.PathLike[str]", backend: str | None, root: str | None = None) -> None:
        """Open the journal for a new run on this back end, or with None only to add to its earlier runs.

        `root` is the project's folder, for a process that is not the script.
        """
        self.path = Path(journal).resolve()
        self.values = schema.values_folder(self.path)
        self.root = root or project_root(self.path)
        self._rows: dict[str, list[tuple[Any, ...]]] = {}
        self._statements: list[tuple[str, tuple[Any, ...]]] = []
        self._in_use = threading.Lock()
        self._aside: set[str] = set()
        self._outdated_moves: collections.deque[int] = collections.deque()
        with schema.as_journal_error(self.path, "open"), contextlib.ExitStack() as undo:
            self._connection, self.first_new_id = undo.enter_context(writing(self.path))
            # By format from 2 on: results with lower ids were recorded in an earlier one.
            self.first_ids: dict[int, int] = dict(self.select("SELECT format, first_id FROM upgrade"))
            if any(type(self.first_ids.get(number)) is not int for number in range(2, schema.FORMAT + 1)):
                raise JournalError(f"{self.path} is damaged: it does not say which format its results have.")
            # A write-ahead log needs shared memory, which a reader on another host would not share.
            self._connection.execute(f"PRAGMA journal_mode = {'TRUNCATE' if is_on_network(self.path) else 'WAL'}")
            self._connection.execute("PRAGMA synchronous = FULL")
            self.run = 0 if backend is None else self._add_run(backend)
            self._closing = undo.pop_all()

    def _add_run(self, backend: str) -> int:
        now, script, root = time.time(), storable("".join(sys.argv[:1])), os.fsencode(self.root)
        added = self._connection.execute(
            "INSERT INTO runs (id, started, updated, state, backend, host, pid, python, script, waiting, first_id,"
            " spent_ids, cut_short, script_start, root)"
            " SELECT max(id) + 1, ?1, ?1, 'running', ?2, ?3, ?4, ?5, ?6, '', ?7, ?7, 0, ?8, ?9"
            f" FROM {schema.EVERY_RUN}",
            (now, backend, socket.gethostname(), os.getpid(), PYTHON, script, self.first_new_id, SCRIPT_START, root),
        )
        self._connection.commit()
        return added.lastrowid or 0

    def first_id_of(self, run: int) -> int:
        """Return the id of a run's first result. Unlike its number, that orders it in time, also after a merge."""
        return int(self.select(f"SELECT coalesce(max(first_id), 0) FROM {schema.EVERY_RUN} WHERE id = ?", run)[0][0])

    def add_record(self, record: Record, name: str) -> None:
        self.put("calls", *record.as_row(storable(name)))

    def put(self, table: str, *row: Any) -> None:
        """Add a whole row, in place of any with its key."""
        self._rows.setdefault(table, []).append(row)

    def change(self, statement: str, *values: Any) -> None:
        """Run this in the next commit, after its rows are added."""
        self._statements.append((statement, values))

    def select(self, query: str, *values: Any) -> list[Any]:
        with schema.as_journal_error(self.path, "read"), self._in_use:
            return self._connection.execute(query, values).fetchall()

    def add(self, table: str, *row: Any) -> None:
        """Add a row of this run to `uses`, `moves`, `failures`, `batches` or `output`."""
        self._rows.setdefault(table, []).append((self.run, *[storable(v) if type(v) is str else v for v in row]))

    def add_files(self, files: Mapping[str, Path]) -> dict[str, str | None]:
        """Copy large values beside the journal, and give their checksums."""
        checksums = {}
        with schema.as_journal_error(self.path, "write a large value beside"):
            for name, source in files.items():
                target = self.values / name
                try:
                    os.link(source, target)
                except OSError:
                    try:
                        shutil.copyfile(source, target)
                    except OSError:
                        target.unlink(missing_ok=True)
                        raise
                with contextlib.suppress(OSError):  # Its folder is closed too, or a warning has said why not.
                    close_to_others(target)
                sync(target)
                checksums[name] = file_checksum(target)
            sync(self.values)
        return checksums

    def set_tallies(self, tallies: Iterable[Tally]) -> None:
        for t in tallies:
            counts = t.total, t.done, t.reused, t.failed, t.cancelled, t.running
            usage = json.dumps(dict(t.resources)), t.duration, t.longest, t.peak_memory, t.executing
            self.add("stages", t.id, t.name, json.dumps(sorted(t.upstream)), *counts, t.submitted, *usage)

    def set_activity(self, activity: Activity) -> None:
        self.change("DELETE FROM running")
        rows = [
            (self.run, stage, number, storable(worker), started, storable(stack), seen)
            for stage, number, worker, started, stack, seen in activity.oldest_tasks
        ]
        self._statements += _adding("running", rows)
        for worker in self._aside - activity.set_aside.keys():
            ending = "UPDATE set_aside SET ended = ? WHERE run = ? AND worker = ? AND ended IS NULL"
            self.change(ending, time.time(), self.run, storable(worker))
        for worker in activity.set_aside.keys() - self._aside:
            self.add("set_aside", worker, time.time(), None, activity.set_aside[worker])
        self._aside = set(activity.set_aside)

    def commit(self, state: str = "running", waiting: str = "") -> None:
        update = "UPDATE runs SET updated = ?, state = ?, waiting = ?, cut_short = ? WHERE id = ?"
        self.change(update, time.time(), state, storable(waiting), self.is_cut_short, self.run)
        self.commit_rows()

    def commit_rows(self) -> None:
        """Commit, and leave the run's own state as it is."""
        rows, self._rows = self._rows, {}
        statements, self._statements = self._statements, []
        with schema.as_journal_error(self.path, "write to"), self._in_use, self._connection as database:
            for table, added in rows.items():
                for statement in _adding(table, added):
                    database.execute(*statement)
            for statement in statements:
                database.execute(*statement)
            outdated = [(self._outdated_moves.popleft(),) for _ in range(len(self._outdated_moves))]
            database.executemany("DELETE FROM moves WHERE rowid = ?", outdated)

    def earlier_places(self, family: bytes, *, with_this_run: bool = False) -> list[RecordedPlace]:
        """Return the family's records and moves, oldest first."""
        query = (
            "SELECT id, 1, id, count, series, start, extent, NULL AS move, plain IS NOT NULL FROM calls"
            " WHERE family = :family AND (id < :id OR :all) UNION ALL"
            " SELECT before, 0, result, count, series, start, extent, rowid, 1 FROM moves"
            " WHERE family = :family AND (run < :run OR :all) ORDER BY 1, 2, move"
        )
        values = {"family": family, "id": self.first_new_id, "run": self.run, "all": with_this_run}
        with schema.as_journal_error(self.path, "read"), self._in_use:
            rows = self._connection.execute(query, values)
            return [
                RecordedPlace(*row[2:]) for row in rows if all(type(value) is int for value in row[:7]) and row[3] > 0
            ]

    def drop_moves(self, moves: Iterable[int]) -> None:
        """Have the next commit delete these. Any thread may call it."""
        self._outdated_moves.extend(moves)

    def earlier_families(self) -> dict[str, set[bytes]]:
        """Return the families of earlier runs, by the name of their calls as `storable` gives it."""
        families: dict[str, set[bytes]] = {}
        with schema.as_journal_error(self.path, "read"), self._in_use:
            for name, family in self._connection.execute("SELECT DISTINCT name, family FROM calls"):
                families.setdefault(name, set()).add(family)
        return families

    def seconds_since_starts(self) -> dict[str, float]:
        """Return by name how long ago, at least, earlier runs last started a task.

        A run that was killed may have gone on for a second after its last commit.
        """
        query = (
            "SELECT name, max(max(updated + (state = 'running'), coalesce(outlived, 0))) FROM stages"
            " JOIN runs ON runs.id = run WHERE done + failed + cancelled + running > reused GROUP BY name"
        )
        return {name: max(0, time.time() - last) for name, last in self.select(query) if type(last) is float}

    def load(self, result: int) -> Record | None:
        with schema.as_journal_error(self.path, "read"), self._in_use:
            return load_record(self._connection, result)

    def close(self) -> None:
        with contextlib.suppress(sqlite3.Error):
            # A finished journal is then one file, which readers can open without leaving a log beside it.
            self._connection.execute("PRAGMA busy_timeout = 0")
            self._connection.execute("PRAGMA journal_mode = DELETE")
        self._closing.close()


def storable(text: str) -> str:
    """Return text that SQLite accepts. It refuses the lone surrogates that file names and messages can hold."""
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()

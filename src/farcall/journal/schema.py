"""This module defines the journal's format, and opens a file only if it is of that format."""

import contextlib
import os
import re
import sqlite3
import stat
import struct
from collections.abc import Iterator
from pathlib import Path

from ..errors import JournalError
from ..system.files import atomic_write

FORMAT = 3
APPLICATION_ID = 0x46435231
_LOGS = ("-wal", "-journal")

_FORMAT_1 = """
-- One per executor. `state` is running, finished, interrupted or failed; a killed run stays `running`.
CREATE TABLE runs (
    id INTEGER PRIMARY KEY, started REAL, updated REAL, state TEXT, backend TEXT, host TEXT, pid INTEGER,
    python TEXT, script TEXT, waiting TEXT
);
-- `upstream` is a JSON list of stage ids. `done` includes `reused`. `submitted` is true for the calls of `submit`.
CREATE TABLE stages (
    run INTEGER, id INTEGER, name TEXT, upstream TEXT, total INTEGER, done INTEGER, reused INTEGER,
    failed INTEGER, cancelled INTEGER, running INTEGER, submitted INTEGER, PRIMARY KEY (run, id)
);
-- `count` neighbouring calls that ended; their results have the ids from `id` on. A call's key is its `family`
-- (code and shared arguments; random if they have no stable fingerprint) and its row of `tags` (a pickled list of
-- columns: own arguments and the ids of upstream results). `series`, `start` and `extent` place it among
-- identical calls. `cells` is a pickled list, or NULL if the calls failed. `blobs` is a JSON object from the
-- names of files in the values folder to their checksums.
CREATE TABLE calls (
    id INTEGER PRIMARY KEY, count INTEGER, family BLOB, series INTEGER, start INTEGER, extent INTEGER,
    name TEXT, plain INTEGER, python TEXT, blobs TEXT, checksum BLOB, tags BLOB, cells BLOB
);
CREATE INDEX calls_by_family ON calls (family, id, count, series, start, extent, plain);
CREATE INDEX calls_by_name ON calls (name, family);
-- Results that a later run claimed at other places. `before` is the id that the next record was to get.
CREATE TABLE moves (
    run INTEGER, family BLOB, before INTEGER, series INTEGER, start INTEGER, count INTEGER, extent INTEGER,
    result INTEGER
);
CREATE INDEX moves_by_family ON moves (family);
-- Which results a run's tasks got, whether computed or reused.
CREATE TABLE uses (run INTEGER, stage INTEGER, start INTEGER, count INTEGER, result INTEGER);
CREATE INDEX uses_by_run ON uses (run);
-- `root` names the task whose failure caused these, if they did not fail themselves.
CREATE TABLE failures (
    run INTEGER, stage INTEGER, start INTEGER, count INTEGER, type TEXT, message TEXT, traceback TEXT,
    worker TEXT, root TEXT
);
-- `outcome` is done, lost, crash, killed or timeout. `count` tasks ended in it, and `retried` will run again.
CREATE TABLE batches (
    run INTEGER, stage INTEGER, worker TEXT, started REAL, seconds REAL, count INTEGER, failed INTEGER,
    retried INTEGER, outcome TEXT, bytes_sent INTEGER, bytes_returned INTEGER
);
CREATE TABLE output (run INTEGER, stage INTEGER, task TEXT, stream TEXT, text TEXT);
"""

# It only adds, so whatever reads just the tables above reads both formats.
_TO_FORMAT_2 = """
-- `first_id` is the id of its first result, and NULL in format 1. No later run gives out an id below `spent_ids`,
-- which outlasts the records. `cut_short` is true if the script ended in an exception.
ALTER TABLE runs ADD COLUMN first_id INTEGER;
ALTER TABLE runs ADD COLUMN spent_ids INTEGER;
ALTER TABLE runs ADD COLUMN cut_short INTEGER;
-- What its tasks asked for, as a JSON object and in seconds; and the most seconds and bytes that one has taken.
ALTER TABLE stages ADD COLUMN resources TEXT;
ALTER TABLE stages ADD COLUMN duration REAL;
ALTER TABLE stages ADD COLUMN longest REAL;
ALTER TABLE stages ADD COLUMN peak_memory INTEGER;
-- Of those `running`, which are with the engine, the ones that a worker is at.
ALTER TABLE stages ADD COLUMN executing INTEGER;
-- The files that the calls depend on, as in evidence.py. NULL if there are none.
ALTER TABLE calls ADD COLUMN files BLOB;
-- One row. Results with lower ids were recorded in format 1, under its keys.
CREATE TABLE upgrade (first_id INTEGER);
INSERT INTO upgrade SELECT coalesce(max(id + count), 0) FROM calls;
-- Files that a worker's process has read and may have kept. Calls depend on a log up to some position.
CREATE TABLE kept_files (log BLOB, position INTEGER, file BLOB, PRIMARY KEY (log, position)) WITHOUT ROWID;
-- The digest of a file when it last had this stamp, so that it is not read again.
CREATE TABLE digests (path BLOB PRIMARY KEY, stamp TEXT, digest BLOB) WITHOUT ROWID;
-- Paths that the tasks of a name write to. `how` is a `Write`.
CREATE TABLE written (name TEXT, path BLOB, how INTEGER, run INTEGER, PRIMARY KEY (name, path)) WITHOUT ROWID;
-- The client's versions of the distributions that tasks import.
CREATE TABLE packages (distribution TEXT PRIMARY KEY, version TEXT);
-- Digests of the named parts of some calls, to say what differs when a key does.
CREATE TABLE outlines (name TEXT, series INTEGER, position INTEGER, parts TEXT, PRIMARY KEY (name, series, position));
-- The latest checkpoint of a call that has not succeeded: a file in the values folder. `tags` is a digest of its own.
CREATE TABLE checkpoints (
    family BLOB, tags BLOB, series INTEGER, position INTEGER, name TEXT, run INTEGER, python TEXT,
    file TEXT PRIMARY KEY, checksum TEXT
);
-- What it takes to make a failed call again. `request` is a `FailedCall`, and `blobs` is as in `calls`.
CREATE TABLE failed_calls (
    run INTEGER, stage INTEGER, number INTEGER, python TEXT, blobs TEXT, checksum BLOB, request BLOB,
    PRIMARY KEY (run, stage, number)
);
-- The tasks that workers were running at the run's last update, each with where it was at the time `seen`.
CREATE TABLE running (
    run INTEGER, stage INTEGER, number INTEGER, worker TEXT, started REAL, stack TEXT, seen REAL,
    PRIMARY KEY (run, stage, number)
);
-- Workers that got no tasks for a while. `ended` is NULL while that lasts.
CREATE TABLE set_aside (
    run INTEGER, worker TEXT, started REAL, ended REAL, cause TEXT, PRIMARY KEY (run, worker, started)
);
"""

# It only adds, too. A run's ids start at about the time in nanoseconds, so that two copies of a journal do not give out
# the same ones: a result's id, and a run's `first_id`, can stay what they are when copies are merged. A family or a tag
# that depends on the user's code ends in a part that does not, as in keys/without_code.py.
_TO_FORMAT_3 = """
-- `upgrade` now has a row for each format after the first. Results with lower ids were recorded before that format.
ALTER TABLE upgrade ADD COLUMN format INTEGER DEFAULT 2;
INSERT INTO upgrade SELECT max(coalesce(max(id + count), 0), (SELECT max(first_id) FROM upgrade)), 3 FROM calls;
-- A random text that is the same for all the runs of one process, and so of one start of the script.
ALTER TABLE runs ADD COLUMN script_start TEXT;
-- If the results were copied from an earlier record: the id by which the keys of dependents know the first of them.
ALTER TABLE calls ADD COLUMN origin INTEGER;
CREATE INDEX calls_with_origin ON calls (origin) WHERE origin IS NOT NULL;
-- The stages that `farcall keep` named, or NULL for all, with an id that is above all those given out until then.
CREATE TABLE vouched (until INTEGER, name TEXT);
-- `calls.files` is now as in files/evidence.py, and so is this. The tables `kept_files`, `digests` and `written` serve
-- only the results of format 2.
ALTER TABLE checkpoints ADD COLUMN files BLOB;
-- The time in nanoseconds after which the call's tasks have changed no file, as in stops.py.
ALTER TABLE checkpoints ADD COLUMN stopped INTEGER;
-- The log of a worker's process, in parts: a pickled list of `count` facts, which tasks of this family found.
CREATE TABLE facts (
    log BLOB, start INTEGER, count INTEGER, family BLOB, checksum BLOB, facts BLOB, PRIMARY KEY (log, start, count)
);
-- The `repr` of the last state in which a run's tasks left a path, when that was seen, and whether several changed it.
-- `is_elsewhere` is true if the row came from another copy of the journal, and the file has not come with it.
CREATE TABLE leavings (
    path BLOB, run INTEGER, seen INTEGER, is_shared INTEGER, state TEXT, is_elsewhere INTEGER, PRIMARY KEY (path, run)
) WITHOUT ROWID;
-- The digest of a file when it had this stamp.
CREATE TABLE contents (
    path BLOB, size INTEGER, mtime INTEGER, ctime INTEGER, digest BLOB, PRIMARY KEY (path, size, mtime, ctime)
) WITHOUT ROWID;
-- A change in the project's folder that a run found and no record explains. Results with lower ids than `first_id`
-- run again if their files were not all seen, unless their family is in `spared`, a list of hexadecimal numbers.
CREATE TABLE surprises (first_id INTEGER, finding TEXT, spared BLOB);
-- The shared folders in which runs have had jobs. They stay until the jobs are gone, and their results are recorded.
CREATE TABLE spools (path BLOB PRIMARY KEY);
-- Until when the run's tasks are known to have gone on after its script had died.
ALTER TABLE runs ADD COLUMN outlived REAL;
-- The digests of the seeds under which results of an earlier format were first reused.
CREATE TABLE earlier_seeds (result INTEGER, count INTEGER, seeds BLOB);
-- These four serve sparing/. `found` is a JSON list of each `Comparison` within the `count` ids from `result` on.
CREATE TABLE comparisons (result INTEGER PRIMARY KEY, count INTEGER, checksum BLOB, found TEXT);
-- The names of the tasks that have used files unseen.
CREATE TABLE unwatched (name TEXT PRIMARY KEY);
-- The names that `farcall forget` was given, each with an id that is above all those given out until then.
CREATE TABLE forgotten (name TEXT PRIMARY KEY, until INTEGER);
-- The top-level modules that were the user's in some run, or libraries whose settings or code a script has changed.
CREATE TABLE own_modules (name TEXT PRIMARY KEY);
-- These six serve merging/. The first three give the project's folder, when the script ended, and whether the run was
-- recorded in another copy of the journal.
ALTER TABLE runs ADD COLUMN root BLOB;
ALTER TABLE runs ADD COLUMN script_ended REAL;
ALTER TABLE runs ADD COLUMN is_elsewhere INTEGER DEFAULT 0;
-- The runs that `prune` has dropped. `progress` is as `PROGRESS` gave it.
CREATE TABLE pruned_runs (id INTEGER PRIMARY KEY, started REAL, first_id INTEGER, progress REAL);
-- The ids of the results that `forget` has dropped.
CREATE TABLE forgotten_ids (start INTEGER, stop INTEGER);
-- As `surprises`, for results that came from a project's folder which differs from this one. It stays in this copy.
CREATE TABLE doubts (start INTEGER, stop INTEGER, finding TEXT);
-- The rest serves notebook/. A `block` holds `count` rows of some columns, as in notebook/blocks.py.
-- The arguments of the tasks from the number `start` on. An array has a `position` for each argument that varies.
CREATE TABLE arguments (
    run INTEGER, stage INTEGER, position INTEGER, start INTEGER, count INTEGER, block TEXT,
    PRIMARY KEY (run, stage, position, start)
);
-- Where the results with the ids from `result` on were computed. The block has their seconds.
CREATE TABLE timings (
    result INTEGER PRIMARY KEY, run INTEGER, stage INTEGER, start INTEGER, count INTEGER, failed INTEGER, worker TEXT,
    block TEXT
);
CREATE INDEX timings_of_failures ON timings (run, stage, start) WHERE failed;
CREATE INDEX uses_by_task ON uses (run, stage, start);
CREATE INDEX failures_by_task ON failures (run, stage, start);
-- `facts` is a `Provenance`. It outlasts its run for as long as any result that the run has computed.
CREATE TABLE provenance (run INTEGER PRIMARY KEY, facts TEXT);
-- What those name by its digest, compressed with zlib.
CREATE TABLE texts (digest TEXT PRIMARY KEY, content BLOB);
"""
# By format, what makes it of the one before.
_UPGRADES = {2: _TO_FORMAT_2, 3: _TO_FORMAT_3}

# For a row of `runs`, a number that rises whenever anything is recorded of that run.
PROGRESS = "updated + coalesce(outlived, 0) + coalesce(cut_short, 0)"
# A table of all the runs that a journal has ever had.
EVERY_RUN = f"""(
    SELECT id, started, coalesce(first_id, 0) AS first_id, {PROGRESS} AS progress, false AS is_pruned FROM runs
    UNION ALL SELECT id, started, coalesce(first_id, 0), progress, true FROM pruned_runs
)"""


def values_folder(path: Path) -> Path:
    return path.with_name(path.name + ".values")


@contextlib.contextmanager
def as_journal_error(path: Path, doing: str) -> Iterator[None]:
    try:
        yield
    except (sqlite3.Error, OSError) as error:
        raise JournalError(f"cannot {doing} the journal {path}: {error}. What it held is untouched.") from error


@contextlib.contextmanager
def as_damage(path: "str | os.PathLike[str]") -> Iterator[None]:
    """Report errors as damage, in code that uses rows which no checksum covers. A cell there may hold anything."""
    try:
        yield
    except (TypeError, ValueError, LookupError, AttributeError, OverflowError) as error:
        raise JournalError(f"{path} is damaged: it holds a value that makes no sense ({error!r})") from error


def check_header(path: Path) -> None:
    """Refuse another kind of file before SQLite gets a chance to change it."""
    if not stat.S_ISREG(path.stat().st_mode):
        raise JournalError(f"{path} is not a farcall journal: it is not a regular file. It was left as it is.")
    with open(path, "rb") as file:
        header = file.read(100)
    version, application = struct.unpack_from(">i4xi", header.ljust(100), 60)
    if not header.startswith(b"SQLite format 3\0") or application != APPLICATION_ID:
        raise JournalError(f"{path} is not a farcall journal, or its start is damaged. It was left as it is.")
    _check_version(path, version)


def _check_version(path: Path, version: int) -> None:
    if version > FORMAT:
        raise JournalError(f"{path} has format {version}, newer than this farcall's {FORMAT}. Upgrade farcall.")
    if version < 1:
        raise JournalError(f"{path} is damaged: it names no format. It was left as it is.")


def _uri(path: Path) -> str:
    """Return the URI of a file. SQLite takes no host, so that of a Windows share stays in the path."""
    return re.sub("^file://(?!/)", "file:////", path.as_uri())


def connect(path: Path, mode: str) -> sqlite3.Connection:
    database = sqlite3.connect(f"{_uri(path)}?mode={mode}", uri=True, timeout=30, check_same_thread=False)
    # Damaged text then fails its record's checksum, and not the whole query.
    database.text_factory = lambda data: data.decode(errors="replace")
    try:
        _check_version(path, format_of(database))
    except BaseException:
        database.close()
        raise
    return database


# Closing any descriptor of a file drops the process's locks on it, so an open journal's header is not read again.
open_here: set[Path] = set()


@contextlib.contextmanager
def reading(journal: "str | os.PathLike[str]") -> Iterator[sqlite3.Connection]:
    """Yield a consistent, read-only view of a journal, live or not. Errors within become `JournalError`."""
    path = Path(journal).resolve()
    with as_journal_error(path, "read"):
        if path not in open_here:
            check_header(path)
        # With no log beside it the file is whole. Saying so lets SQLite read it in a folder that it cannot write to.
        settled = not os.access(path.parent, os.W_OK) and not any(os.path.exists(f"{path}{log}") for log in _LOGS)
        with contextlib.closing(connect(path, "ro&immutable=1" if settled else "ro")) as database:
            database.execute("BEGIN")
            yield database


def check_tables(database: sqlite3.Connection) -> None:
    """Raise SQLite's own error if a table or a column of the journal's format is missing."""
    steps = [step for version, step in _UPGRADES.items() if version <= format_of(database)]
    with contextlib.closing(sqlite3.connect(":memory:")) as model:
        model.executescript(_FORMAT_1 + "".join(steps))
        for (table,) in model.execute("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall():
            columns = [name for (name,) in model.execute("SELECT name FROM pragma_table_info(?)", (table,))]
            database.execute(f"SELECT {', '.join(f'[{name}]' for name in columns)} FROM {table} LIMIT 0")


def upgrade(database: sqlite3.Connection) -> None:
    """Bring a journal to the present format, in one transaction, so that a kill leaves one format or the other."""
    if steps := [step for version, step in _UPGRADES.items() if version > format_of(database)]:
        database.executescript(f"BEGIN IMMEDIATE; {''.join(steps)} PRAGMA user_version = {FORMAT}; COMMIT;")


def format_of(database: sqlite3.Connection) -> int:
    return int(database.execute("PRAGMA user_version").fetchone()[0])


def create(path: Path) -> None:
    with atomic_write(path, stem=values_folder(path) / "draft") as draft:
        draft.touch(0o600)
        with contextlib.closing(sqlite3.connect(draft)) as database:
            database.executescript(
                "PRAGMA page_size = 16384; PRAGMA journal_mode = OFF; BEGIN;"
                f"PRAGMA application_id = {APPLICATION_ID}; PRAGMA user_version = {FORMAT};"
                f"{_FORMAT_1} {''.join(_UPGRADES.values())} COMMIT;"
            )
        for leftover in (*_LOGS, "-shm"):
            Path(f"{path}{leftover}").unlink(missing_ok=True)

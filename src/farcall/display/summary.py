"""Reads what a journal says of its latest run, for `farcall status` and the report.

The journal may be another user's, so nothing here reads a column that holds a pickle.
"""

import contextlib
import dataclasses
import json
import os
import re
import socket
import sqlite3
import time
from collections.abc import Iterator
from pathlib import Path

from ..errors import JournalError
from ..journal import schema
from ..journal.notebook.table import arguments_as_text
from ..system.turns import is_locked_by_a_process

COUNTS = "total", "done", "reused", "failed", "cancelled", "running", "pending", "executing", "queued"

_MOST_CAUSES = _MOST_RUNNING = 20
_MOST_SET_ASIDE = 50
_MOST_MESSAGE, _MOST_TRACEBACK = 1000, 6000
# A live run writes about once a second. The rest is for slow disks and clocks that differ.
_SILENCE = 60.0
_NUMBER = re.compile(r"\d+")
# A result is counted one commit after it is stored, so the count of a run that was killed may be too low.
DONE_IN_THE_END = """CASE WHEN done + failed + cancelled >= total THEN done ELSE max(done, min(
    total - failed - cancelled, (SELECT coalesce(sum(count), 0) FROM uses WHERE (run, stage) = (stages.run, stages.id))
)) END"""


@dataclasses.dataclass
class StageSummary:
    """The counts and measurements of one stage."""

    id: int
    name: str
    upstream: list[int]
    total: int
    done: int
    reused: int
    failed: int
    cancelled: int
    # With the engine: `executing` on a worker, or `queued` for one. Format 1 does not tell those apart.
    running: int
    pending: int
    executing: int | None = None
    queued: int | None = None
    # What its tasks asked for, and the most seconds and bytes that one has taken. 0 if that was not measured.
    resources: dict[str, float] = dataclasses.field(default_factory=dict)
    duration: float = 0
    longest: float = 0
    peak_memory: int = 0


@dataclasses.dataclass
class RunningTask:
    """A task that has been running for long enough to have reported."""

    task: str
    worker: str
    started: float
    seconds: float


@dataclasses.dataclass
class WorkerSetAside:
    """A time in which a worker got no work, because tasks failed there that succeeded elsewhere."""

    worker: str
    started: float
    ended: float | None
    cause: str


@dataclasses.dataclass
class FailureGroup:
    """Failures of one type that were raised at one place. The other fields are those of the first."""

    count: int
    stages: int
    type: str
    message: str
    task: str
    worker: str
    traceback: str
    root: str | None
    # As in "lr=0.1, depth=3". Empty if the journal does not have them.
    arguments: str = ""


@dataclasses.dataclass
class Outliving:
    """These count the tasks that are with jobs although their script has ended."""

    running: int
    queued: int
    # Those that have ended and wait to be collected, and how many of them have raised.
    ended: int
    failed: int


@dataclasses.dataclass
class Summary:
    """One run, with a bounded sample of its failures and running tasks. `farcall status --json` prints its fields."""

    run: int
    # running, finished, interrupted, failed or killed; or queued, for a script that waits for its own job
    state: str
    started: float
    updated: float
    backend: str
    python: str
    script: str
    waiting: str
    stages: list[StageSummary]
    failures: list[FailureGroup]
    # Failed tasks whose cause is too rare to be among `failures`.
    other_failures: int
    # The client's.
    host: str = ""
    pid: int = 0
    running_tasks: list[RunningTask] = dataclasses.field(default_factory=list)
    set_aside: list[WorkerSetAside] = dataclasses.field(default_factory=list)
    outliving: Outliving | None = None
    # For a detached script that has ended: its status, and what went wrong, if anything did.
    exit_status: int | None = None
    script_end: str = ""

    def counts(self) -> dict[str, int]:
        """Return the sums over all stages, of those counts that the journal's format has."""
        known = [name for name in COUNTS if all(getattr(stage, name) is not None for stage in self.stages)]
        return {name: sum(getattr(stage, name) for stage in self.stages) for name in known}


@contextlib.contextmanager
def latest_run(journal: "str | os.PathLike[str]") -> Iterator[tuple[Summary, sqlite3.Connection]]:
    """Open a journal for reading, and give the summary of its latest run with the database."""
    path = Path(journal).resolve()
    # Asked before the read as well as after, since a run may start or finish in between.
    was_locked = _is_locked(path)
    with schema.reading(path) as database:
        database.text_factory = lambda data: data.decode(errors="replace")
        try:
            yield _summarise(database, path, was_locked), database
        except (TypeError, ValueError, LookupError, AttributeError, OverflowError) as error:
            raise JournalError(f"{path} is damaged: it holds a value of the wrong kind ({error})") from error


def state_column(database: sqlite3.Connection) -> str:
    """Return the SQL for a run's state. One whose tasks have all ended has still failed if its script has."""
    cut_short = "cut_short" if schema.format_of(database) > 1 else "0"
    return f"CASE WHEN state = 'finished' AND {cut_short} THEN 'failed' ELSE state END"


def _summarise(database: sqlite3.Connection, path: Path, was_locked: bool) -> Summary:
    row = database.execute(
        f"SELECT id, {state_column(database)}, started, updated, backend, python, script, waiting, host, pid"
        " FROM runs ORDER BY id DESC LIMIT 1"
    ).fetchone()
    if not row:
        raise JournalError(f"{path} holds no run yet")
    run, state, started, updated, backend, python, script, waiting, host, pid = row
    # Another machine's lock may not show here.
    is_live_elsewhere = host != socket.gethostname() and time.time() - updated < _SILENCE
    if state == "running" and not (was_locked or is_live_elsewhere or _is_locked(path)):
        state = "killed"
    live = state == "running"
    stages = _stages(database, run, live)
    causes, others = _causes(database, run, {stage.id: stage.name for stage in stages})
    summary = Summary(
        run=run,
        state=state,
        started=started,
        updated=updated,
        backend=backend,
        python=python,
        script=script,
        waiting=waiting if live or state == "failed" else "",
        stages=stages,
        failures=causes,
        other_failures=others,
        host=host,
        pid=pid,
    )
    if schema.format_of(database) > 1:
        _add_usage(database, summary)
        query = "SELECT worker, started, ended, cause FROM set_aside WHERE run = ? ORDER BY started LIMIT ?"
        summary.set_aside = [WorkerSetAside(*row) for row in database.execute(query, (run, _MOST_SET_ASIDE))]
        summary.running_tasks = [task for task, _, _ in running_tasks(database, summary, _MOST_RUNNING)]
    return summary


def running_tasks(database: sqlite3.Connection, summary: Summary, most: int) -> list[tuple[RunningTask, str, float]]:
    """Return the running tasks, oldest first, each with its stack and the time of that."""
    names = {stage.id: stage.name for stage in summary.stages}
    rows = database.execute(
        "SELECT stage, submitted, number, worker, running.started, stack, seen FROM running JOIN stages"
        " ON (stages.run, stages.id) = (running.run, stage) WHERE running.run = ? ORDER BY 5 LIMIT ?",
        (summary.run, most if summary.state == "running" else 0),
    )
    found = []
    for stage, submitted, number, worker, began, stack, seen_at in rows:
        task = RunningTask(_label(names[stage], submitted, number), worker, began, max(0, summary.updated - began))
        found.append((task, stack, seen_at))
    return found


def _label(stage: str, is_submitted: object, number: int) -> str:
    return f"{stage}#{number}" if is_submitted else f"{stage}[{number}]"


def _add_usage(database: sqlite3.Connection, summary: Summary) -> None:
    query = "SELECT executing, resources, duration, longest, peak_memory FROM stages WHERE run = ? ORDER BY id"
    for stage, (executing, resources, *usage) in zip(
        summary.stages, database.execute(query, (summary.run,)), strict=True
    ):
        if resources is not None:
            stage.executing = min(executing, stage.running)
            stage.queued, stage.resources = stage.running - stage.executing, dict(json.loads(resources))
            stage.duration, stage.longest, stage.peak_memory = usage


def _is_locked(path: Path) -> bool:
    """Return whether a client holds the journal. The lock is tested without being taken."""
    if path in schema.open_here:
        return True
    try:
        with open(schema.values_folder(path) / "lock", "rb") as file:
            return is_locked_by_a_process(file)
    except OSError:
        return False


def _stages(database: sqlite3.Connection, run: int, live: bool) -> list[StageSummary]:
    stages, done = [], "done" if live else DONE_IN_THE_END
    repeats: dict[str, int] = {}
    for key, name, upstream, *counts in database.execute(
        f"SELECT id, name, upstream, total, {done}, reused, failed, cancelled, running * ?,"
        f" total - {done} - failed - cancelled FROM stages WHERE run = ? ORDER BY id",
        (live, run),
    ):
        repeats[name] = repeats.get(name, 0) + 1
        unique = name if repeats[name] == 1 else f"{name} #{repeats[name]}"
        stages.append(StageSummary(key, unique, json.loads(upstream), *counts))
    return stages


def _place_of_failure(traceback: str, message: str) -> str:
    """Return what groups failures: the line that raised, or without a traceback, the message less its numbers."""
    start = traceback.rfind('  File "')
    if start < 0:
        return _NUMBER.sub("", message.partition("\n")[0])
    return traceback[start : traceback.find("\n", start)][-80:]


def _causes(database: sqlite3.Connection, run: int, names: dict[int, str]) -> tuple[list[FailureGroup], int]:
    """Return the commonest groups of failures, and how many failures they leave out."""
    database.create_function("place", 2, _place_of_failure, deterministic=True)
    groups = database.execute(
        "SELECT sum(count), count(DISTINCT stage), min(rowid), sum(sum(count)) OVER () FROM failures"
        " WHERE run = ? GROUP BY type, CASE WHEN root != '' THEN NULL"
        " ELSE place(coalesce(traceback, ''), coalesce(substr(message, 1, 200), '')) END"
        " ORDER BY coalesce(root, '') != '', 1 DESC, 3 LIMIT ?",
        (run, _MOST_CAUSES),
    ).fetchall()
    causes = []
    for count, stages, first, _ in groups:
        stage, start, kind, message, traceback, worker, root = database.execute(
            "SELECT stage, start, type, message, traceback, worker, root FROM failures WHERE rowid = ?",
            (first,),
        ).fetchone()
        message, traceback = (
            _abridged(message or "", _MOST_MESSAGE),
            _abridged(traceback or "", _MOST_TRACEBACK),
        )
        submitted = database.execute("SELECT 1 FROM stages WHERE run = ? AND id = ? AND submitted", (run, stage))
        task = _label(names.get(stage, "task"), submitted.fetchone(), start)
        arguments = arguments_as_text(database, run, stage, start) or ""
        causes.append(
            FailureGroup(count, stages, kind, message, task, worker or "", traceback, root or None, arguments)
        )
    return causes, groups[0][3] - sum(cause.count for cause in causes) if groups else 0


def _abridged(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[: most // 2]}\n[...]\n{text[-most // 2 :]}"

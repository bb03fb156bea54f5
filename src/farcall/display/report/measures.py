"""Sums over a run's batches and its output. SQLite does the work, so a million rows never enter Python."""

import dataclasses
import math
import sqlite3
from collections import defaultdict
from typing import NamedTuple

from .. import text

_BINS_PER_DOUBLING = 2
_MOST_SETBACKS = 20
_OUTPUT_ROWS, _OUTPUT_CHARACTERS, _OUTPUT_LINES = 100, 1000, 12


@dataclasses.dataclass
class StageTimes:
    """What one stage's batches add up to."""

    seconds: float = 0
    retried: int = 0
    sent: int = 0
    returned: int = 0
    # By bin of duration, on a logarithmic scale: the number of tasks and the time they took.
    bins: dict[int, tuple[int, float]] = dataclasses.field(default_factory=dict)

    def quantile(self, share: float) -> float:
        """Return the mean duration in the bin that holds this quantile."""
        left = share * sum(count for count, _ in self.bins.values())
        for _, (count, seconds) in sorted(self.bins.items()):
            left -= count
            if left <= 0:
                return seconds / count
        return 0


class Setback(NamedTuple):
    """The batches of one stage that were lost or retried in one way. `worker` is one of their `workers`."""

    stage: int
    outcome: str
    batches: int
    retried: int
    workers: int
    worker: str


def work_by_stage(database: sqlite3.Connection, run: int, firsts: dict[int, int]) -> dict[int, StageTimes]:
    """Return the sums by stage. Each counts under the first of its name, which `firsts` gives."""
    # Not every build of SQLite has its own.
    database.create_function("log2", 1, math.log2, deterministic=True)
    work: dict[int, StageTimes] = defaultdict(StageTimes)
    for stage, position, tasks, seconds, retried, sent, returned in database.execute(
        "SELECT stage, CASE WHEN outcome = 'done' AND count + retried > 0 AND seconds >= 0"
        " THEN CAST(? * log2(max(1e7 * seconds / (count + retried), 1)) AS INTEGER) END,"
        " total(count + retried), total(seconds), total(retried), total(bytes_sent), total(bytes_returned)"
        " FROM batches WHERE run = ? GROUP BY 1, 2",
        (_BINS_PER_DOUBLING, run),
    ):
        sums = work[firsts.get(stage, stage)]
        sums.seconds += seconds
        sums.retried += int(retried)
        sums.sent += int(sent)
        sums.returned += int(returned)
        if position is not None:
            count, total = sums.bins.get(position, (0, 0.0))
            sums.bins[position] = count + int(tasks), total + seconds
    return work


def setbacks(database: sqlite3.Connection, run: int, firsts: dict[int, int]) -> list[Setback]:
    database.create_function("first_of", 1, firsts.get)
    rows = database.execute(
        "SELECT first_of(stage), outcome, count(*), coalesce(sum(retried), 0), count(DISTINCT worker),"
        " coalesce(max(worker), '') FROM batches WHERE run = ? AND (retried > 0 OR outcome != 'done')"
        " GROUP BY 1, 2 ORDER BY 3 DESC, 1 LIMIT ?",
        (run, _MOST_SETBACKS),
    )
    return [Setback(*row) for row in rows]


def output(database: sqlite3.Connection, run: int) -> list[tuple[str, str, str]]:
    """Return the first and last lines that tasks printed, as task, stream and line. A gap has no task."""
    query = "SELECT rowid, task, stream, substr(text, 1, ?), length(text) FROM output WHERE run = ?"
    arguments = _OUTPUT_CHARACTERS, run, _OUTPUT_ROWS
    head = database.execute(f"{query} ORDER BY rowid LIMIT ?", arguments).fetchall()
    tail = database.execute(f"{query} ORDER BY rowid DESC LIMIT ?", arguments).fetchall()
    rows = sorted({*head, *tail})
    (total,) = database.execute("SELECT count(*) FROM output WHERE run = ?", (run,)).fetchone()
    lines = []
    for position, (_, task, stream, start, length) in enumerate(rows):
        if position == _OUTPUT_ROWS and total > len(rows):
            lines.append(("", "", f"[{total - len(rows):,} more pieces of output are in the journal]"))
        printed = text.printed_lines(start)
        if length > len(start) or len(printed) > _OUTPUT_LINES:
            printed = [*printed[:_OUTPUT_LINES], "[...]"]
        lines += [(task, stream, line) for line in printed]
    return lines

"""This module says what one copy of a journal holds, briefly enough to tell another machine."""

import collections
import sqlite3
from typing import Any, NamedTuple

from ...work.intervals import IndexSet, Interval
from .. import schema
from ..dropping import ids_of

# Formats 1 and 2 counted ids from 0. Since then they start at the time in nanoseconds, which is far above this.
_FIRST_TIMED_ID = 1 << 60


class KnownRun(NamedTuple):
    """This is a run that a journal has, or had until `prune`."""

    id: int
    started: float
    first_id: int
    progress: float
    is_pruned: bool


class Holdings(NamedTuple):
    """This is what a copy holds. It is fit for JSON."""

    runs: list[KnownRun]
    # The ids of its calls; the positions that it has of each log of facts, by the log's id in hex; its texts' digests.
    ids: list[Interval]
    logs: dict[str, list[Interval]]
    texts: list[str]
    forgotten_ids: list[Interval]

    @classmethod
    def of(cls, database: sqlite3.Connection) -> "Holdings":
        logs: dict[str, IndexSet] = collections.defaultdict(IndexSet)
        for log, start, count in database.execute("SELECT log, start, count FROM facts"):
            logs[log.hex()].add(start, start + count)
        return cls(
            runs=list(map(KnownRun._make, database.execute(f"SELECT * FROM {schema.EVERY_RUN} ORDER BY id"))),
            ids=list(ids_of(database.execute("SELECT id, count FROM calls ORDER BY id"))),
            logs={log: list(positions) for log, positions in logs.items()},
            texts=[digest for (digest,) in database.execute("SELECT digest FROM texts")],
            forgotten_ids=list(IndexSet.of(database.execute("SELECT start, stop FROM forgotten_ids"))),
        )

    @classmethod
    def from_json(cls, fields: Any) -> "Holdings":
        holdings = cls._make(fields)
        return holdings._replace(runs=list(map(KnownRun._make, holdings.runs)))

    @property
    def next_id(self) -> int:
        """This is the least id that comes after all its runs and results."""
        return max([0, *(stop for _, stop in self.ids), *(run.first_id + 1 for run in self.runs)])

    def agrees_with(self, other: "Holdings") -> bool:
        """Say whether an id means the same in both. In the earlier formats it does only if one has led to the other."""
        ours, theirs = ([run.started for run in each.runs if run.first_id < _FIRST_TIMED_ID] for each in (self, other))
        return not ours or not theirs or ours[-1] in theirs or theirs[-1] in ours

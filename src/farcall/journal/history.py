"""This module says which tasks of earlier runs stood where a run's tasks stand, whatever their keys were."""

import collections
import json
from collections.abc import Iterable

from ..work.intervals import Interval, IntervalMap
from ..work.tally import Tally
from .database import Database, storable


class EarlierStages:
    """This knows the stages of earlier runs by name. The second stage of a name follows the second of earlier runs."""

    def __init__(self, database: Database) -> None:
        self._database = database
        # By name and repeat: the stages that had those, each as its run and id, oldest first.
        self._stages: dict[tuple[str, int], list[tuple[int, int]]] = collections.defaultdict(list)
        # By name: the names that its stages have depended on. None if those are not all known.
        self.upstream: dict[str, set[str]] | None = None
        # For this run's stages, by id: the name and the repeat.
        self._own: dict[int, tuple[str, int]] = {}
        self._repeats: collections.Counter[str] = collections.Counter()
        self._read(
            database.select("SELECT run, id, name, upstream FROM stages WHERE run != ? ORDER BY 1, 2", database.run)
        )

    def add(self, tally: Tally) -> None:
        """Take note of a stage of this run. The driver calls this in their order."""
        if tally.id not in self._own:
            name = storable(tally.name)
            self._own[tally.id] = name, self._repeats[name]
            self._repeats[name] += 1

    def results_before(self, tally: Tally) -> IntervalMap[int]:
        """Return what to add to a task's number to get the id of the result that the latest run had there."""
        shifts: IntervalMap[int] = IntervalMap()
        query = "SELECT start, count, result FROM uses WHERE run = ? AND stage = ? ORDER BY start"
        for stage in self._stages.get(self._own[tally.id], ()):
            for start, count, result in self._database.select(query, *stage):
                if type(start) is type(count) is type(result) is int and count > 0:  # No checksum covers these.
                    shifts.put(start, start + count, result - start)
        return shifts

    def failures_before(self, tally: Tally) -> list[Interval]:
        """Return the numbers of the tasks that failed in the latest run that had the stage."""
        query = "SELECT start, start + count FROM failures WHERE run = ? AND stage = ? ORDER BY start"
        stages = self._stages.get(self._own[tally.id])
        return self._database.select(query, *stages[-1]) if stages else []

    def with_ancestors(self, names: Iterable[str]) -> set[str]:
        """Return these names, and all that they have depended on."""
        waiting, found = list(names), set()
        while waiting:
            if (name := waiting.pop()) not in found:
                found.add(name)
                waiting += (self.upstream or {}).get(name, ())
        return found

    def _read(self, rows: list[tuple[int, int, str, str]]) -> None:
        names, repeats = {(run, stage): name for run, stage, name, _ in rows}, collections.Counter[object]()
        for run, stage, name, _ in rows:
            self._stages[name, repeats[run, name]].append((run, stage))
            repeats[run, name] += 1
        upstream: dict[str, set[str]] = collections.defaultdict(set)
        try:
            for run, _, name, ids in rows:
                upstream[name].update(names[run, stage] for stage in json.loads(ids))
        except (ValueError, TypeError, LookupError):
            return
        self.upstream = upstream

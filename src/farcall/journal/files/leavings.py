"""Keeps the last state in which the tasks of each run left each path: that run's *leavings*.

A file that differs from what a task found was either edited from outside, or rewritten by a later task of the same
pipeline. Only the first makes the result stale, and the leavings tell the two apart.
"""

import ast
import collections
import functools
import os
import time
from collections.abc import Callable, Collection
from typing import Any

from ...system.file_states import USUAL_RIGHTS, PathState, is_file
from ...work.intervals import IndexSet, IntervalMap
from ..database import Database

_KEEP_THE_LAST = """
INSERT INTO leavings VALUES (?1, ?2, ?3, coalesce(?4, 0), ?5, false) ON CONFLICT (path, run) DO UPDATE SET
    is_shared = is_shared OR coalesce(?4 + (seen != ?3), 0),
    state = CASE WHEN ?3 >= seen THEN ?5 ELSE state END, seen = max(seen, ?3)
"""
# The tasks of a run that is killed may go on for this long after its last commit.
_SECONDS_TO_END = 5


class Leavings:
    """The journal's table of leavings. The writer's thread adds to it, and that of lookups asks.

    With `as_the_next_run`, it takes the present run for an earlier one.
    """

    def __init__(self, database: Database, *, as_the_next_run: bool = False) -> None:
        self._database, self._opened = database, time.time_ns()
        self._run = database.run + 1 if as_the_next_run else database.run
        # What this run's tasks have changed: all of it, and what `checks.py` has yet to hear of.
        self._changed: set[str] = set()
        self.news: collections.deque[str] = collections.deque()
        # In a dry run: what the tasks that would run wrote last time.
        self.foreseen: set[str] = set()
        # False while the journal has no earlier results, so that a first run need not remember its paths.
        self.is_asked = False
        self.results_of = functools.lru_cache(64)(self._results_of)
        self._places_in = functools.lru_cache(8)(self._load_places)

    def add(self, name: str, state: PathState, rights: int | None, seen: int, is_shared: bool | None, run: int) -> None:
        """Store how a task left a path. A file's unusual rights are kept after its state."""
        if is_file(state) and rights not in (None, USUAL_RIGHTS):
            state = *state, rights
        self._database.change(_KEEP_THE_LAST, os.fsencode(name), run, seen, is_shared, repr(state))
        if self.is_asked:
            self.news.append(name)
            if run == self._database.run:
                self._changed.add(name)

    def foresee(self, names: Collection[str]) -> None:
        """Have these paths count as changed from now on, since tasks of a dry run would write them."""
        self.foreseen.update(names)
        self.news.extend(names)

    def runs_that_left(
        self, name: str, now: PathState, is_same: Callable[[PathState], bool], *, with_cut_off_tasks: bool = True
    ) -> frozenset[int]:
        """Return the earlier runs whose tasks left the path as it is now, or may have."""
        query = "SELECT run, is_shared, state FROM leavings WHERE path = ? AND run != ?"
        rows = self._database.select(query, os.fsencode(name), self._run)
        runs = {run for run, _, state in rows if is_same(parsed_state(state))}
        was_left_so = bool(runs)
        # A task that is cut off reports nothing. What several others have overwritten, it may have overwritten too.
        if with_cut_off_tasks and any(is_shared for _, is_shared, _ in rows):
            for run, started, ended in self._unfinished_runs:
                if is_file(now):
                    is_its_work = started <= now[2] / 1e9 <= ended + _SECONDS_TO_END
                else:
                    # A missing file has no time. But a later run may have left it in place. Or one has finished the
                    # work, and so the task that removes it would be known by now.
                    is_its_work = run >= max(rows)[0] and (was_left_so or run >= self._last_finished_run)
                if is_its_work:
                    runs.add(run)
        return frozenset(runs)

    def runs_that_left_rights(self, name: str, is_same: Callable[[int], bool]) -> frozenset[int]:
        """Return the earlier runs whose tasks left a file at the path with the rights that it has now."""
        query = "SELECT run, state FROM leavings WHERE path = ? AND run != ?"
        rows = [(run, _parsed(text)) for run, text in self._database.select(query, os.fsencode(name), self._run)]
        return frozenset(run for run, left in rows if is_file(left) and is_same((*left, USUAL_RIGHTS)[4]))

    def last_state(self, name: str) -> PathState:
        """Return the state in which the tasks of earlier runs last left the path, or None if they did not."""
        query = "SELECT state FROM leavings WHERE path = ? AND run != ? AND NOT is_elsewhere ORDER BY run DESC LIMIT 1"
        rows = self._database.select(query, os.fsencode(name), self._run)
        return parsed_state(rows[0][0]) if rows else None

    def last_run_that_changed(self, name: str) -> frozenset[int] | None:
        """Return the latest earlier run whose tasks changed the path as it is here, or None if no run has changed it.

        The set is empty if all that runs have made of it is on another machine.
        """
        query = """
            SELECT run, is_elsewhere FROM leavings WHERE path = ? AND run != ? ORDER BY is_elsewhere, run DESC LIMIT 1
        """
        rows = self._database.select(query, os.fsencode(name), self._run)
        return frozenset(run for run, is_elsewhere in rows if not is_elsewhere) if rows else None

    def runs_that_changed_since(self, name: str, moment: int) -> frozenset[int]:
        """Return the runs, also the present one, whose tasks were seen to have changed the path after this moment."""
        query = "SELECT run FROM leavings WHERE path = ? AND seen > ?"
        return frozenset(run for (run,) in self._database.select(query, os.fsencode(name), moment))

    def place_in_last_change(self, name: str, result: int) -> tuple[int, int] | None:
        """Return the stage and the number that a result had in the run that last changed the path, if it had any."""
        for run in self.last_run_that_changed(name) or ():
            if entry := self._places_in(run).at(result):
                stage, shift = entry[2]
                return stage, result + shift
        return None

    def has_changed_in_this_run(self, name: str, now: PathState) -> bool:
        """Return whether the present run has written the path. That was before the task that is being judged, so no
        later task excuses it.
        """
        return name in self._changed or (is_file(now) and now[2] >= self._opened)

    def shared_paths(self) -> frozenset[str]:
        """Return the paths that several tasks of one earlier run have changed."""
        query = "SELECT DISTINCT path FROM leavings WHERE is_shared AND run != ?"
        return frozenset(os.fsdecode(path) for (path,) in self._database.select(query, self._run))

    @functools.cached_property
    def _unfinished_runs(self) -> list[tuple[int, float, float]]:
        query = """
            SELECT id, started, max(updated, coalesce(outlived, 0)) FROM runs
            WHERE id != ? AND NOT is_elsewhere AND typeof(started + updated) = 'real'
            AND (state != 'finished' OR id IN (SELECT run FROM batches WHERE outcome != 'done'))
        """
        return self._database.select(query, self._database.run)

    @functools.cached_property
    def _last_finished_run(self) -> int:
        """This is the last that has had a task of each name that the latest unfinished run had."""
        query = """
            SELECT coalesce(max(id), 0) FROM runs WHERE state = 'finished' AND NOT EXISTS (
                SELECT name FROM stages WHERE run = ? EXCEPT SELECT name FROM stages WHERE run = runs.id
            )
        """
        return int(self._database.select(query, max(self._unfinished_runs)[0])[0][0])

    def _load_places(self, run: int) -> IntervalMap[tuple[int, int]]:
        """Return by the id of each result that a run had: its stage, and what to add to the id to get its number."""
        places: IntervalMap[tuple[int, int]] = IntervalMap()
        for row in self._database.select("SELECT stage, start, count, result FROM uses WHERE run = ? ORDER BY 4", run):
            if all(type(field) is int for field in row):
                stage, start, count, first = row
                places.put(first, first + count, (stage, start - first))
        return places

    def _results_of(self, run: int) -> IndexSet:
        """Return the ids of the results that a run has computed or reused."""
        results = IndexSet()
        for first, count in self._database.select("SELECT result, count FROM uses WHERE run = ? ORDER BY 1", run):
            if type(first) is type(count) is int:
                results.add(first, first + count)
        return results


def parsed_state(text: str) -> PathState:
    left = _parsed(text)
    return left[:4] if is_file(left) else left


def _parsed(text: str) -> Any:
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):  # No checksum covers it. No path has this state.
        return ""

"""This module keeps what was found of the results that were compared. It is part of the journal's format."""

import bisect
import json
import threading
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ...keys.calls import digest
from ...work.intervals import IntervalMap
from ..database import Database
from ..schema import EVERY_RUN

_STARTS_OF_RUNS = f"SELECT first_id FROM {EVERY_RUN} WHERE typeof(first_id) = 'integer' ORDER BY 1"


class Comparison(NamedTuple):
    """A comparison holds for the results whose ids are from `start` up to `stop`."""

    start: int
    stop: int
    # The horizon of what they come from, and their own. Each is the first id of a run.
    inherited: int
    horizon: int
    # What to add to an id to get that of the earliest result that it equals. 0 if it equals none.
    shift: int


class Findings:
    """These are the comparisons of all runs, for any thread. That of a result is fixed before the result is shown."""

    def __init__(self, database: Database) -> None:
        self._database, self._lock = database, threading.Lock()
        self._starts: list[int] = [first for (first,) in database.select(_STARTS_OF_RUNS)]
        self._inherited: IntervalMap[int] = IntervalMap()
        self._horizons: IntervalMap[int] = IntervalMap()
        self._shifts: IntervalMap[int] = IntervalMap()
        self._has_shifts = False
        for checksum, found in database.select("SELECT checksum, found FROM comparisons ORDER BY result"):
            if checksum == digest(found):
                self.add(map(Comparison._make, json.loads(found)))

    def add(self, comparisons: Iterable[Comparison]) -> None:
        with self._lock:
            for start, stop, inherited, horizon, shift in comparisons:
                self._inherited.put(start, stop, inherited)
                self._horizons.put(start, stop, horizon)
                if shift:
                    self._shifts.put(start, stop, shift)
                    self._has_shifts = True

    def save(self, comparisons: Sequence[Comparison]) -> None:
        """Add those of one record to the next commit. Only the writer's thread may call this."""
        if comparisons:
            first, found = comparisons[0].start, json.dumps(comparisons)
            self._database.put("comparisons", first, comparisons[-1].stop - first, digest(found), found)

    def id_in_keys(self, result: int) -> int:
        """Return the id under which a result stands in the key of a call that has it as an argument."""
        if not self._has_shifts:
            return result
        with self._lock:
            entry = self._shifts.at(result)
        return result + entry[2] if entry else result

    def ids_in_keys(self, results: list[range]) -> list[range]:
        """Do the same for many. Like `RowResults.ids`, this gives as few ranges as the ids allow."""
        if not self._has_shifts:
            return results
        found: list[range] = []
        for ids in results:
            for start, stop, shift in self._pieces(self._shifts, ids):
                start, stop = start + (shift or 0), stop + (shift or 0)
                if found and found[-1].stop == start:
                    start = found.pop().start
                found.append(range(start, stop))
        return found

    def run_of(self, result: int) -> int:
        """Return the first id of the run that gave out an id."""
        position = bisect.bisect_right(self._starts, result)
        return self._starts[position - 1] if position else 0

    def run_after(self, result: int) -> int:
        """Return the first id of the run that came next."""
        return self._starts[min(bisect.bisect_right(self._starts, result), len(self._starts) - 1)]

    def horizon_of(self, results: Iterable[range]) -> int:
        """Return the latest horizon of these results."""
        pieces = (piece for ids in results for piece in self._pieces(self._horizons, ids))
        return self.run_of(max((stop - 1 if horizon is None else horizon for _, stop, horizon in pieces), default=0))

    def lies_under(self, result: int, horizon: int) -> bool:
        """Say whether a result was computed no earlier than this horizon, and is not known to come from a later one."""
        with self._lock:
            entry = self._inherited.at(result)
        return self.run_of(entry[2] if entry else 0) <= horizon <= self.run_of(result)

    def _pieces(self, values: IntervalMap[int], ids: range) -> list[tuple[int, int, int | None]]:
        """Split a range into parts that each have one value, or none."""
        with self._lock:
            entries = values.overlapping(ids.start, ids.stop)
        pieces: list[tuple[int, int, int | None]] = []
        reached = ids.start
        for start, stop, value in entries:
            if reached < start:
                pieces.append((reached, start, None))
            pieces.append((max(start, reached), reached := min(stop, ids.stop), value))
        if reached < ids.stop:
            pieces.append((reached, ids.stop, None))
        return pieces

"""This module finds the results that earlier runs recorded for a call.

A result is claimed only by a call with the same key, and by at most one in a run, so identical calls stay separate.
While a script makes the calls that it made before, each takes the result at its own place in its series. That costs
nothing per task, and keeps each of several identical calls with its own value. Once a place is found to hold another
call, results are searched by key, and identical calls take theirs in order.
"""

import collections
import functools
import itertools
import logging
import math
import operator
import pickle
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from ..work.intervals import IndexSet, Interval, IntervalMap
from .database import Database, RecordedPlace
from .records import Record

log = logging.getLogger("farcall")

# Columns of equal length. A row of them, with the family, is a call's key.
Tags = Sequence[Sequence[Any]]
Key = tuple[Any, ...]
# A series, and a position in it.
SeriesPlace = tuple[int, int]


class Hit(NamedTuple):
    """A hit pairs some consecutive rows with the consecutive recorded results that they may take."""

    # Rows, counted from the first that was asked for; the result's id for the first; and the id of its record.
    start: int
    stop: int
    result: int
    record: int
    # Whether the journal has these results at other places.
    moved: bool


class ResultIndex:
    """A result index has the recorded results of one family of calls, and knows which are still unclaimed."""

    def __init__(self, database: Database, family: bytes, without: IndexSet, free: IndexSet | None = None) -> None:
        """Read the family's records of earlier runs, `without` those that have these ids.

        If it is given which results are `free`, the present run's records are read too.
        """
        self._database, self._family = database, family
        self._records: IntervalMap[None] = IntervalMap()
        # Per series: position -> what to add to it to get the id of the latest call that ended there.
        self._places: dict[int, IntervalMap[int]] = {}
        # The same for only the calls that succeeded.
        self._successes: dict[int, IntervalMap[int]] = {}
        # The reverse: id -> its latest series, and what to subtract to get its position.
        self._homes: IntervalMap[tuple[int, int]] = IntervalMap()
        self._extents: dict[int, int] = {}
        self._unclaimed = IndexSet()
        self._changed = False
        # The results of identical calls are a list, with the one to take next at its end.
        self._by_key: dict[Key, int | list[int]] | None = None
        self._load = functools.lru_cache(4)(self._load_record)
        places = database.earlier_places(family, with_this_run=free is not None)
        database.drop_moves(outdated := _outdated_moves(places))
        has_failures = not all(place.succeeded for place in places)
        for first, count, series, start, extent, move, succeeded in places:
            if move in outdated or first in without:
                continue
            self._places.setdefault(series, IntervalMap()).put(start, start + count, first - start)
            if succeeded and has_failures:
                self._successes.setdefault(series, IntervalMap()).put(start, start + count, first - start)
            self._homes.put(first, first + count, (series, first - start))
            self._extents[series] = extent
            if move is None:
                self._records.put(first, first + count, None)
                if succeeded:
                    self._unclaimed.add(first, first + count)
        if free is not None:
            self._unclaimed = IndexSet.of(some for ids in free for some in self._unclaimed.within(*ids))
        self._last_series = max(self._extents, default=0)

    @property
    def exhausted(self) -> bool:
        return not self._unclaimed

    @property
    def unclaimed(self) -> IndexSet:
        return self._unclaimed

    def record(self, first: int) -> Record | None:
        loaded = self._load(first)
        return loaded[0] if loaded else None

    def is_unclaimed(self, result: int) -> bool:
        return result in self._unclaimed

    def unclaimed_at(self, series: int, row: int) -> tuple[int, Key] | None:
        """Return the result that was recorded at this place, with its key, if nobody has claimed it."""
        result = self._result_at((series, row))
        entry = self._records.at(result) if result is not None and result in self._unclaimed else None
        if result is None or not entry or not (loaded := self._load(entry[0])):
            return None
        return result, tuple(column[result - entry[0]] for column in loaded[1])

    def claim(
        self,
        series: int,
        start: int,
        tags: Tags,
        length: float = math.inf,
        is_due: Callable[[SeriesPlace], bool] = lambda _: False,
    ) -> list[Hit]:
        """Take results for the calls with these tags, which are at `start` in their series.

        `length` is that of the series, if known. `is_due` says whether the call at a place is about to make its claim,
        so that an identical call does not take its result first.
        """
        self._changed |= length < self._extents.get(series, 0)
        size = len(tags[0])
        hits, unfinished = self._compare(series, start, tags)
        missed = IndexSet(0, size)
        if self._changed:
            hits = []
        else:
            for hit in hits:
                self.take_own(hit)
            for low, high, *_ in (*hits, *unfinished):
                missed.remove(low, high)

        def belongs_to_twin(result: int, row: int, key: Key) -> bool:
            if not self._changed:
                return is_due(self._home(result))
            if row not in unfinished or (home := self._home(result)) <= (series, start + row):
                return False
            other = home[1] - start
            if home[0] == series and other < size:
                return tuple(column[other] for column in tags) == key
            # That place has yet to be asked about. Without a sign of identical calls, it is this call that has moved.
            return self._has_twins(key) and (home[0] != series or home[1] < length)

        if not self._unclaimed:
            return hits
        for row, high in missed:
            keys, low = list(zip(*(column[row:high] for column in tags), strict=True)), row
            while row < high:
                found, count = self._next_with(keys[row - low]), 1
                if found is not None and not belongs_to_twin(found, row, keys[row - low]):
                    if self._changed:
                        open_place = unfinished.within(row + 1, high, most=1)
                        count = self._run_length(
                            found, keys, row - low, (open_place[0][0] if open_place else high) - row
                        )
                    append_hit(hits, self._take(found, count, (series, start + row), row))
                row += count
        return hits

    def own_results(self, start: int, keys: Sequence[Key], row: int) -> Hit | None:
        """Return what `claim` would give, one by one, to the calls of `submit` from `row` on, and claim nothing.

        That goes as far as their own places hold their results in one record. Row 0 is at the place `start`.
        """
        place = None if self._changed or 0 not in self._places else self._places[0].at(start + row)
        if not place or (result := start + row + place[2]) not in self._unclaimed:
            return None
        entry = self._records.at(result)
        if not entry or not (loaded := self._load(entry[0])):
            return None
        most = min(len(keys) - row, place[1] - start - row, min(entry[1], self._unclaimed.next_gap(result)) - result)
        recorded = loaded[1][0][result - entry[0] : result - entry[0] + most]
        count = next(itertools.compress(range(most), map(operator.ne, recorded, keys[row : row + most])), most)
        return Hit(row, row + count, result, entry[0], False) if count else None

    def take_own(self, hit: Hit) -> None:
        """Claim results that were found at their calls' own places."""
        self._unclaimed.remove(hit.result, hit.result + hit.stop - hit.start)

    def _compare(self, series: int, start: int, tags: Tags) -> tuple[list[Hit], IndexSet]:
        """Return the rows whose own places hold their results, and those that a run may have left unfinished."""
        size = len(tags[0])
        extent = self._extents.get(series, start + size if series < self._last_series else 0)
        hits: list[Hit] = []
        unfinished = IndexSet(0, min(size, extent - start))
        for rows, record, own in self._recorded_at(self._places.get(series), start, tags, (0, size)):
            hits += own or ()
            self._changed |= own is None
            if own is None or record.cells is not None:
                unfinished.remove(*rows)
        # A call that has failed may have an earlier result that holds again, as when an edit has been undone.
        for open_rows in list(unfinished):
            for _, _, own in self._recorded_at(self._successes.get(series), start, tags, open_rows):
                hits += (
                    hit._replace(moved=True)
                    for hit in own or ()
                    if self._home(hit.result) == (series, start + hit.start)
                )
        return sorted(hits), unfinished

    def _recorded_at(
        self, places: IntervalMap[int] | None, start: int, tags: Tags, rows: Interval
    ) -> Iterator[tuple[Interval, Record, list[Hit] | None]]:
        """Yield each run of these rows that has a record, with its free results, or None if it is of other calls."""
        if places is None:
            return
        for low, high, shift in places.overlapping(start + rows[0], start + rows[1]):
            low, high, shift = max(low - start, rows[0]), min(high - start, rows[1]), shift + start
            entry = self._records.at(low + shift)
            if not entry or not (loaded := self._load(entry[0])):
                continue
            record, recorded = loaded
            offset = shift - record.id
            pairs = zip(recorded, tags, strict=True)
            if all(_equal(old[low + offset : high + offset], new[low:high]) for old, new in pairs):
                free = self._unclaimed.within(low + shift, high + shift)
                yield (
                    (low, high),
                    record,
                    [Hit(first - shift, last - shift, first, record.id, False) for first, last in free],
                )
            else:
                yield (low, high), record, None

    def _run_length(self, result: int, keys: Sequence[Key], first: int, most: int) -> int:
        """Count the keys from `first` on that have the next results of one record. An insertion leaves many."""
        entry, index = self._records.at(result), self._by_key
        assert entry
        assert index
        most = min(most, entry[1] - result, self._unclaimed.next_gap(result) - result)
        return next((step for step in range(1, most) if index.get(keys[first + step]) != result + step), most)

    def _take(self, result: int, count: int, place: SeriesPlace, row: int) -> Hit:
        self._unclaimed.remove(result, result + count)
        entry = self._records.at(result)
        assert entry
        own = self._places[place[0]].at(place[1]) if place[0] in self._places else None
        moved = not own or place[1] + own[2] != result or own[1] < place[1] + count
        return Hit(row, row + count, result, entry[0], moved)

    def _next_with(self, key: Key) -> int | None:
        if self._by_key is None:
            self._by_key = self._index()
        found = self._by_key.get(key)
        if not isinstance(found, list):
            return found if found is not None and found in self._unclaimed else None
        while found and found[-1] not in self._unclaimed:
            found.pop()
        return found[-1] if found else None

    def _has_twins(self, key: Key) -> bool:
        return self._by_key is not None and isinstance(self._by_key[key], list)

    def _index(self) -> dict[Key, int | list[int]]:
        index: dict[Key, int | list[int]] = {}
        all_twins = []
        for first, last, _ in self._records:
            if self._unclaimed.meets(first, last) and (loaded := self._load(first)):
                for result, key in enumerate(zip(*loaded[1], strict=True), first):
                    known = index.setdefault(key, result)
                    if isinstance(known, list):
                        known.append(result)
                    elif known != result:
                        index[key] = twins = [known, result]
                        all_twins.append(twins)
        for twins in all_twins:
            twins.sort(key=self._precedence, reverse=True)
        return index

    def _precedence(self, result: int) -> tuple[bool, SeriesPlace]:
        """Sort identical calls by place, but put last a result whose place a later one took, as after damage."""
        home = self._home(result)
        return self._result_at(home) != result, home

    def _home(self, result: int) -> SeriesPlace:
        entry = self._homes.at(result)
        assert entry
        return entry[2][0], result - entry[2][1]

    def _result_at(self, place: SeriesPlace) -> int | None:
        entry = self._places[place[0]].at(place[1]) if place[0] in self._places else None
        return place[1] + entry[2] if entry else None

    def _load_record(self, first: int) -> tuple[Record, Tags] | None:
        entry = self._records.at(first)
        assert entry
        last, record = entry[1], self._database.load(first)
        # What led here came from an index, which no checksum covers.
        if record and record[:3] == (first, last - first, self._family):
            if record.cells is None:
                self._unclaimed.remove(first, last)
            return record, pickle.loads(record.tags)
        if self._unclaimed.meets(first, last):
            log.warning("%d results in %s are damaged and will be computed again", last - first, self._database.path)
            self._unclaimed.remove(first, last)
        return None


def _outdated_moves(places: Sequence[RecordedPlace]) -> set[int]:
    """Return the moves that say nothing any more, as later ones have taken all their results and places."""
    outdated: set[int] = set()
    results, rows = IndexSet(), collections.defaultdict[int, IndexSet](IndexSet)
    for place in reversed(places):
        if place.move is not None:
            ids, own = (place.first, place.first + place.size), (place.start, place.start + place.size)
            if results.covers(*ids) and rows[place.series].covers(*own):
                outdated.add(place.move)
            else:
                results.add(*ids)
                rows[place.series].add(*own)
    return outdated


def append_hit(hits: list[Hit], hit: Hit) -> None:
    """Add the hit, as part of the last one if it follows that."""
    last = hits[-1] if hits else hit
    if last[1:] == (hit.start, hit.result - hit.start + last.start, hit.record, hit.moved):
        hits[-1] = last._replace(stop=hit.stop)
    else:
        hits.append(hit)


def _equal(old: Sequence[Any], new: Sequence[Any]) -> bool:
    return old == new if type(old) is type(new) else list(old) == list(new)

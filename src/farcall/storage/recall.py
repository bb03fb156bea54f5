"""Finds the results that earlier runs recorded for a call.

A recorded result is claimed by at most one task of a run, so identical calls stay separate tasks. A task looks
first at its own place in its series, which costs nothing per task and keeps each of several identical calls with
its own value. Only when that fails are the unclaimed results searched by content.
"""

import functools
import logging
import pickle
from collections.abc import Sequence
from typing import Any, NamedTuple

from ..planning.intervals import IndexSet, RunMap
from .journal import Journal
from .records import Record

log = logging.getLogger("farcall")

# Columns of equal length. A row of them, with the family, is a call's key.
Tags = Sequence[Sequence[Any]]
Place = tuple[int, int]


class Hit(NamedTuple):
    # Rows, counted from the first that was asked for; the result's id for the first; and where it is kept.
    start: int
    stop: int
    result: int
    record: Record


class Recall:
    def __init__(self, journal: Journal, family: bytes) -> None:
        self._journal = journal
        # Per series: place -> what to add to it to get the id of the latest call that ended there.
        self._places: dict[int, RunMap[int]] = {}
        self._extents: dict[int, int] = {}
        self._unclaimed = IndexSet()
        self._by_content: dict[tuple[Any, ...], dict[int, Place]] | None = None
        self._by_place: dict[tuple[Place, tuple[Any, ...]], int] = {}
        self._load = functools.lru_cache(8)(self._load_record)
        self._records: RunMap[None] = RunMap()
        for first, count, series, start, extent, plain in journal.earlier_records(family):
            self._records.put(first, first + count, None)
            self._places.setdefault(series, RunMap()).put(start, start + count, first - start)
            self._extents[series] = extent
            if plain is not None:
                self._unclaimed.add(first, first + count)
        self.known = bool(self._records)

    @property
    def exhausted(self) -> bool:
        return not self._unclaimed

    def claim(self, series: int, start: int, tags: Tags) -> list[Hit]:
        hits: list[Hit] = []
        missed, vacant = IndexSet(0, len(tags[0])), IndexSet(0, self._extents.get(series, 0) - start)
        for low, high, shift in self._places.get(series, RunMap()).overlapping(start, start + missed.size):
            low, high = max(low, start) - start, min(high - start, len(tags[0]))
            result = start + low + shift
            if loaded := self._find(result):
                record, recorded = loaded
                offset = result - record.id
                pairs = zip(recorded, tags, strict=False)
                same = all(_equal(old[offset : offset + high - low], new[low:high]) for old, new in pairs)
                if same and self._unclaimed.covers(result, result + high - low):
                    self._unclaimed.remove(result, result + high - low)
                    hits.append(Hit(low, high, result, record))
                    missed.remove(low, high)
                elif not same or record.cells is not None:
                    vacant.remove(low, high)
        for low, high in missed:
            rows = zip(*(column[low:high] for column in tags), strict=True) if self._unclaimed else ()
            for row, key in enumerate(rows, low):
                found = self._search(key, (series, start + row), row in vacant)
                if found is not None and (loaded := self._find(found)):
                    self._unclaimed.remove(found, found + 1)
                    if hits and hits[-1].stop == row and hits[-1].record is loaded[0]:
                        last = hits[-1]
                        if last.result + row - last.start == found:
                            hits[-1] = last._replace(stop=row + 1)
                            continue
                    hits.append(Hit(row, row + 1, found, loaded[0]))
        return hits

    def _search(self, key: tuple[Any, ...], place: Place, vacant: bool) -> int | None:
        candidates = self._index().get(key)
        if not candidates:
            return None
        own = self._by_place.get((place, key))
        if own is not None and own in self._unclaimed:
            return own
        while candidates:
            result, where = next(iter(candidates.items()))
            if result in self._unclaimed:
                # An earlier run left this place unfinished, so a later result may be an identical call's.
                return None if vacant and where > place else result
            del candidates[result]
        return None

    def _index(self) -> dict[tuple[Any, ...], dict[int, Place]]:
        if self._by_content is None:
            self._by_content = {}
            for first, last, _ in self._records:
                if self._unclaimed.meets(first, last) and (loaded := self._find(first)):
                    record, tags = loaded
                    for offset, key in enumerate(zip(*tags, strict=True)):
                        place = record.series, record.start + offset
                        twins = self._by_content.setdefault(key, {})
                        twins[first + offset] = place
                        if len(twins) > 1:
                            self._by_place[place, key] = first + offset
        return self._by_content

    def _find(self, result: int) -> tuple[Record, Tags] | None:
        entry = self._records.at(result)
        return self._load(*entry[:2]) if entry else None

    def _load_record(self, first: int, last: int) -> tuple[Record, Tags] | None:
        record = self._journal.load(first)
        if record and record.id == first:
            return record, pickle.loads(record.tags)
        if self._unclaimed.meets(first, last):
            log.warning("%d results in %s are damaged and will be computed again", last - first, self._journal.path)
            self._unclaimed.remove(first, last)
        return None


def _equal(old: Sequence[Any], new: Sequence[Any]) -> bool:
    return old == new if type(old) is type(new) else list(old) == list(new)

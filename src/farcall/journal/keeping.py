"""This module finds the results that the user has vouched for with `farcall keep`, by their arguments alone."""

import collections
import functools
import pickle
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from ..keys.without_code import without_code
from ..work.intervals import IndexSet, IntervalMap
from ..work.nodes import Node
from .database import SCRIPT_START, Database, storable
from .records import Record
from .result_index import Hit, Key, Tags, append_hit

# A request holds until another start of the script than this one has had tasks.
_REQUESTS = """
SELECT name, until FROM vouched WHERE typeof(until) = 'integer' AND NOT EXISTS (
    SELECT 1 FROM runs WHERE first_id >= until AND script_start IS NOT ? AND id IN (SELECT run FROM stages)
    UNION ALL SELECT 1 FROM pruned_runs WHERE first_id >= until
) ORDER BY until
"""


class _LatestUse(NamedTuple):
    """This says where a run last used a result. These sort in the order of the script's calls."""

    run: int
    stage: int
    row: int


class _Candidate(NamedTuple):
    """A candidate is a recorded result whose arguments fit a call, whatever its code was."""

    use: _LatestUse
    result: int
    record: int
    # Its whole key, code included.
    key: tuple[bytes, Key]


class Keeping:
    """This has the requests of `farcall keep` that hold for this run, and hands out the results that they cover.

    The driver's thread may call `covers` and `may_have`. All else is for the thread that looks up results.
    """

    def __init__(self, database: Database, families: Mapping[str, Iterable[bytes]], *, is_interactive: bool) -> None:
        """Read the requests. `families` are the journal's, by name. In a notebook, each executor is a new start."""
        self._database, self._is_interactive = database, is_interactive
        # By the name of a stage, or None for all: an id that is above those of all the runs before the request.
        self._requests: dict[str | None, int] = dict(database.select(_REQUESTS, SCRIPT_START))
        # By the part of a family that leaves out the code.
        self._families: dict[bytes, set[bytes]] = collections.defaultdict(set)
        if self._requests:
            for family in set().union(*families.values()):
                self._families[without_code(family)].add(family)
        self._candidates: dict[bytes, dict[Key, collections.deque[_Candidate] | None]] = {}
        self.record = functools.lru_cache(4)(database.load)
        self._first_id_of = functools.cache(database.first_id_of)

    def __bool__(self) -> bool:
        return bool(self._requests)

    def covers(self, node: Node) -> bool:
        return bool(self._requests) and (None in self._requests or storable(node.name) in self._requests)

    def may_have(self, node: Node) -> bool:
        return self.covers(node) and without_code(node.family) in self._families

    def claim(
        self, node: Node, tags: Tags, rows: Iterable[int], given: IndexSet, on_doubt: Callable[[], None]
    ) -> list[Hit]:
        """Take a result for each of these rows of `tags`, other than those that this run was `given` already.

        `on_doubt` is called if a row's arguments fit several results that came from different calls.
        """
        family = without_code(node.family)
        if family not in self._candidates:
            self._candidates[family] = self._index(family)
        by_key = self._candidates[family]
        requested = max(self._requests.get(name, 0) for name in (None, storable(node.name)))
        hits: list[Hit] = []
        for row in rows:
            twins = by_key.get(without_code(tuple(column[row] for column in tags)), collections.deque())
            if twins is None:
                on_doubt()
            while twins:
                found = twins.popleft()
                record = self.record(found.record)
                # What a run has used since the request may have been edited since, and nobody vouched for that.
                is_vouched = self._first_id_of(found.use.run) < requested
                if record and is_vouched and record.identity_of(found.result) not in given:
                    append_hit(hits, Hit(row, row + 1, found.result, found.record, False))
                    break
        return hits

    def _index(self, family: bytes) -> dict[Key, collections.deque[_Candidate] | None]:
        """Return by arguments the results that the latest start used, or None where they are of different calls."""
        found: dict[Key, list[_Candidate]] = collections.defaultdict(list)
        for record in self._records_of(family):
            keys: Iterable[Any] = zip(*pickle.loads(record.tags), strict=True)
            for result, key in enumerate(keys, record.id):
                if entry := self._latest_uses.at(result):
                    run, stage, shift = entry[2]
                    use = _LatestUse(run, stage, result - shift)
                    found[without_code(key)].append(_Candidate(use, result, record.id, (record.family, key)))
        index: dict[Key, collections.deque[_Candidate] | None] = {}
        for key, candidates in found.items():
            start = self._start_of(max(each.use.run for each in candidates))
            latest = sorted(each for each in candidates if self._start_of(each.use.run) == start)
            is_one_call = len({(each.use.run, each.key) for each in latest}) == 1
            index[key] = collections.deque(latest) if is_one_call else None
        return index

    def _records_of(self, family: bytes) -> Iterable[Record]:
        query = "SELECT id FROM calls WHERE family = ? AND id < ? AND plain IS NOT NULL"
        for whole in self._families[family]:
            for (first,) in self._database.select(query, whole, self._database.first_new_id):
                if (record := self._database.load(first)) and record.family == whole:
                    yield record

    def _start_of(self, run: int) -> object:
        return run if self._is_interactive else self._starts.get(run) or run

    @functools.cached_property
    def _starts(self) -> dict[int, str | None]:
        return dict(self._database.select("SELECT id, script_start FROM runs"))

    @functools.cached_property
    def _latest_uses(self) -> IntervalMap[tuple[int, int, int]]:
        """This has for each result the latest run that used it, the stage, and what to subtract to get the row."""
        uses: IntervalMap[tuple[int, int, int]] = IntervalMap()
        query = "SELECT run, stage, start, count, result FROM uses WHERE run < ? ORDER BY run"
        for row in self._database.select(query, self._database.run):
            run, stage, start, count, result = row
            if all(type(value) is int for value in row) and count > 0:  # No checksum covers these rows.
                uses.put(result, result + count, (run, stage, result - start))
        return uses

"""This module finds the results that the user has vouched for with `farcall keep`, by their arguments alone."""

import collections
import functools
import pickle
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from ..keys.without_code import without_code
from ..work.intervals import IndexSet, IntervalMap
from ..work.nodes import Node
from .database import SCRIPT_START, Database, storable
from .explaining import Explainer
from .files.judge import Judge
from .records import Record
from .result_index import Hit, Key, Tags, append_hit
from .vouching import Vouching

_REQUESTS = "SELECT name, until FROM vouched WHERE typeof(until) = 'integer'"
# A request is new until another start of the script than this one has had tasks.
_NEW_REQUESTS = f"""
{_REQUESTS} AND NOT EXISTS (
    SELECT 1 FROM runs WHERE first_id >= until AND script_start IS NOT ? AND id IN (SELECT run FROM stages)
    UNION ALL SELECT 1 FROM pruned_runs WHERE first_id >= until
) ORDER BY until
"""
_IN_DOUBT = (
    "runs again in spite of `farcall keep`: it was called with equal arguments under different code, "
    "globals or files, and nothing tells which of those results is meant."
)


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
    """This has the requests of `farcall keep`, and hands out the results that they cover.

    A request is *new* in the start that follows it, and then covers what has changed since its baseline. Later it still
    covers the results that this start did not reach, as long as nothing else has changed.
    The driver's thread may call `covers` and `may_have`. All else is for the thread that looks up results.
    """

    def __init__(
        self,
        database: Database,
        families: Mapping[str, Iterable[bytes]],
        judge: Judge,
        explainer: Explainer,
        *,
        is_interactive: bool,
    ) -> None:
        """Read the requests. `families` are the journal's, by name. In a notebook, each executor is a new start."""
        self._database, self._judge, self._explainer, self._is_interactive = database, judge, explainer, is_interactive
        # By the name of a stage, or None for all: an id that is above those of all the runs before the request.
        self._requests: dict[str | None, int] = dict(database.select(f"{_REQUESTS} ORDER BY until"))
        self._new: dict[str | None, int] = dict(database.select(_NEW_REQUESTS, SCRIPT_START))
        self._has_one_name = len(families) == 1
        # The families that have results which were recorded anew.
        self._renewed = {family for (family,) in database.select("SELECT family FROM calls WHERE origin NOTNULL")}
        # By the part of a family that leaves out the code.
        self._families: dict[bytes, set[bytes]] = collections.defaultdict(set)
        if self:
            for family in set().union(*families.values()):
                self._families[without_code(family)].add(family)
        self._candidates: dict[bytes, dict[Key, collections.deque[_Candidate] | None]] = {}
        self._vouchings: dict[tuple[str, bytes], Vouching] = {}
        # The identities of the results that this run has reused only because of a request.
        self._taken = IndexSet()
        self.record = functools.lru_cache(4)(database.load)
        self._first_id_of = functools.cache(database.first_id_of)

    def __bool__(self) -> bool:
        return bool(self._new or self._renewed)

    def covers(self, node: Node) -> bool:
        """Say whether a new request names the node's stage, or an earlier one has been used for its family."""
        return bool(self) and (bool(_latest(self._new, node)) or node.family in self._renewed)

    def may_have(self, node: Node) -> bool:
        return self.covers(node) and without_code(node.family) in self._families

    def covers_whole_keys(self, node: Node, hit: Hit, given: IndexSet) -> bool:
        """Say whether a new request covers results of an earlier format, which were found by their whole keys."""
        stop = hit.result + hit.stop - hit.start
        return bool(_latest(self._new, node)) and self._vouching(node, given).were_used(hit.result, stop)

    def claim(self, node: Node, start: int, tags: Tags, rows: Iterable[int], given: IndexSet) -> list[Hit]:
        """Take a result for each of these rows of `tags`, other than those that this run was `given` already.

        The tags are those from the node's row `start` on.
        """
        family = without_code(node.family)
        if family not in self._candidates:
            self._candidates[family] = self._index(family)
        by_key, requested = self._candidates[family], _latest(self._requests, node)
        hits: list[Hit] = []
        for row in rows:
            key = tuple(column[row] for column in tags)
            twins = by_key.get(without_code(key), collections.deque())
            if twins is None and _latest(self._new, node):
                self._explainer.explain(node.name, _IN_DOUBT)
            while twins:
                found = twins.popleft()
                record = self.record(found.record)
                # What a run has used since the request may have been edited since, and nobody vouched for that.
                is_older = self._first_id_of(found.use.run) < requested
                if not (record and is_older) or (identity := record.identity_of(found.result)) in given:
                    continue
                vouching = self._vouching(node, given)
                if vouching.were_used(found.result, found.result + 1) or (
                    found.key[1] == key and vouching.covers(record, found.result, node, start + row)
                ):
                    append_hit(hits, Hit(row, row + 1, found.result, found.record, False))
                    self._taken.add(identity, identity + 1)
                    break
                self._explain_refusal(node, start + row, found.use.run, vouching)
        return hits

    def _vouching(self, node: Node, given: IndexSet) -> Vouching:
        if (key := (node.name, node.family)) not in self._vouchings:
            reused = IndexSet.of(some for run in given for some in self._taken.gaps(*run))
            vouching = Vouching(self._database, self._judge, node, reused, is_interactive=self._is_interactive)
            self._vouchings[key] = vouching
            # The earlier executors of this start come first. In a notebook, they have spent the request.
            requested = _latest(self._new, node)
            first = sum(min(runs.values()) >= requested for runs in vouching.starts)
            if requested and not (first and self._is_interactive):
                # Of a stage that is not named, the latest change may be an older one than that which the user means.
                is_named = self._has_one_name or storable(node.name) in self._new
                vouching.vouch_for(first, vouching.last_change(first) if is_named else first)
        return self._vouchings[key]

    def _explain_refusal(self, node: Node, row: int, run: int, vouching: Vouching) -> None:
        news = (
            f"runs again in spite of `farcall keep`: {node.label(row)} was last used in run {run}, and more has "
            "changed since then than was vouched for. Such calls run."
        )
        would_be_kept = any(run in runs for runs in vouching.starts[: vouching.last_change(0) + 1])
        self._explainer.explain_change(node.name, news, can_be_kept=would_be_kept)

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


def _latest(requests: Mapping[str | None, int], node: Node) -> int:
    """Return the id of the latest of these requests that names the node's stage, or 0 if none does."""
    return max(requests.get(name, 0) for name in (None, storable(node.name)))

"""This module works out which changes the user has vouched for with `farcall keep`.

A request is about one change: from the *baseline*, a start of the script, to the start that follows the request. No
journal holds the whole world of a start. But the results that the baseline has used held then, so whatever differs
between one of those and the present is part of the change. So is what differs between a result and a copy of it that
`keep` has made, while the copy holds. Any other result is covered if it differs from the present in nothing else.
"""

import functools
import itertools
import pickle
from collections.abc import Hashable, Iterator

from ..keys.without_code import without_code
from ..work.intervals import IndexSet
from ..work.nodes import Node
from .database import Database, storable
from .dropping import ids_of
from .files.checks import Claim
from .files.evidence import read_evidence
from .files.judge import Judge
from .records import Record

# Earlier formats did not note the start. There the host and the id of the process stand for it.
_RUNS = """
SELECT id, coalesce(first_id, 0), coalesce(script_start, host || ' ' || pid) FROM runs
WHERE id IN (SELECT run FROM stages WHERE name = ?1 AND EXISTS (
    SELECT 1 FROM uses WHERE (uses.run, stage) = (stages.run, stages.id)
)) AND id != ?2 ORDER BY id DESC
"""
_USES = """
SELECT result, count FROM uses JOIN stages ON (stages.run, stages.id) = (uses.run, stage)
WHERE uses.run = ? AND name = ? AND typeof(result + count) = 'integer' AND count > 0
"""
_RECORDS = """
SELECT id, count, coalesce(origin, id) FROM calls
WHERE name = ? AND id < ? AND plain NOTNULL AND typeof(count + coalesce(origin, id)) = 'integer'
"""


class Vouching:
    """This says which recorded results `keep` covers for the calls of one node's name and family.

    `reused` has the identities of the results that this run has found to hold. It belongs to the thread of lookups.
    """

    def __init__(self, database: Database, judge: Judge, node: Node, reused: IndexSet, *, is_interactive: bool) -> None:
        self._database, self._judge, self._node, self._name = database, judge, node, storable(node.name)
        runs = database.select(_RUNS, self._name, database.run)
        # The starts that have had results of the name, the latest first, each as its runs with their first ids.
        self.starts = [
            {run: first_id for run, first_id, _ in alike}
            for _, alike in itertools.groupby(runs, lambda row: row[0] if is_interactive else row[2])
        ]
        self._records: list[tuple[int, int, int]] = database.select(_RECORDS, self._name, database.first_new_id)
        self._reused = reused
        self._held = IndexSet()
        self._holds = functools.cache(self._start_holds)

    def vouch_for(self, first: int, baseline: int) -> None:
        """Cover the change since the `baseline`. The `starts` from the position `first` up to it have all held."""
        for at in range(first, min(baseline + 1, len(self.starts))):
            for run in self._results_of(at):
                self._held.add(*run)

    def last_change(self, first: int) -> int:
        """Return the position of the latest start, from `first` on, that has had a result which may not hold now."""
        return next((at for at in range(first, len(self.starts)) if not self._holds(at)), len(self.starts) - 1)

    def were_used(self, start: int, stop: int) -> bool:
        """Say whether the baseline has used all the results with these ids."""
        return self._held.covers(start, stop)

    def covers(self, record: Record, result: int, node: Node, row: int) -> bool:
        """Say whether a result that the baseline has not used differs from a call only in what was vouched for."""
        position = result - record.id
        claim = Claim(node, range(position, position + 1), row - position, record.id)
        return self._changes(record, claim, with_seeds=True) <= self._harmless

    @functools.cached_property
    def _harmless(self) -> set[Hashable]:
        """These are the states of code, files, variables and packages that are as good as the present ones."""
        identities = IndexSet()
        for record, ids in self._parts(self._held):
            identities.add(record.identity_of(ids.start), record.identity_of(ids.start) + len(ids))
        copies = ids_of((first, count) for first, count, identity in self._records if identity != first)
        for record, ids in self._parts(copies):
            if record.family == self._node.family:
                for some in self._holding(record, ids):
                    identities.add(record.identity_of(some.start), record.identity_of(some.start) + len(some))
        versions = IndexSet.of(
            (low + first - identity, high + first - identity)
            for first, count, identity in self._records
            for low, high in identities.within(identity, identity + count)
        )
        return {change for part in self._parts(versions) for change in self._changes(part[0], self._claim(*part))}

    def _holding(self, record: Record, ids: range) -> Iterator[range]:
        """Yield the runs of these ids whose results hold."""
        if not self._changes(record, self._claim(record, ids)):
            yield ids
        elif len(ids) > 1:
            for half in ids[: len(ids) // 2], ids[len(ids) // 2 :]:
                yield from self._holding(record, half)

    def _start_holds(self, at: int) -> bool:
        """Say whether all that a start has used is known to hold. Code shows only in the key of a call that is made."""
        known, unknown, is_earlier = set[bytes](), set[bytes](), True
        for record, ids in self._parts(self._results_of(at)):
            if record.id < max(self._database.first_ids.values()):
                continue
            is_earlier = False
            if self._changes(record, self._claim(record, ids)) - {record.family}:
                return False
            if self._reused.meets(record.identity_of(ids.start), record.identity_of(ids.start) + len(ids)):
                known.add(record.family)
            elif record.family != self._node.family or _has_code_in_arguments(record):
                unknown.add(record.family)
        return not is_earlier and unknown <= known

    def _changes(self, record: Record, claim: Claim, *, with_seeds: bool = False) -> set[Hashable]:
        evidence = read_evidence(record.files) if record.files else None
        changes = self._judge.changes(evidence, claim, with_seeds=with_seeds)
        return changes if record.family == self._node.family else changes | {record.family}

    def _claim(self, record: Record, ids: range) -> Claim:
        return Claim(self._node, range(ids.start - record.id, ids.stop - record.id), 0, record.id)

    def _results_of(self, at: int) -> IndexSet:
        return ids_of(use for run in self.starts[at] for use in self._database.select(_USES, run, self._name))

    def _parts(self, results: IndexSet) -> Iterator[tuple[Record, range]]:
        """Yield each run of these ids that lies in one record."""
        for first, count, _ in self._records:
            if (runs := results.within(first, first + count)) and (record := self._database.load(first)):
                yield from ((record, range(*run)) for run in runs)


def _has_code_in_arguments(record: Record) -> bool:
    return any(without_code(tag) != tag for column in pickle.loads(record.tags) for tag in column)

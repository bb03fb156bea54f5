"""This module matches a run's calls with the batches of earlier runs that still run. It uses no file and no clock.

A call that has no result *claims* a running call with the same key, and waits for it. It is the *rival* of one that it
may replace, and must not start while that runs. These are the running calls that nobody has claimed, and that:

- have its name, unless their own run has made this very call too. Nobody knows yet which files the two will write.
- depend directly on the task that had its number, which now runs again.

A call whose arguments do not fit its function will write nothing, and so is nobody's rival.
"""

import collections
import dataclasses
import math
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

from ...work.intervals import IndexSet
from ...work.nodes import Node, Stage
from ..result_index import Key, SeriesPlace, Tags
from .manifests import Manifest


@dataclasses.dataclass(eq=False)
class Orphan:
    """An orphan is a batch that has outlived its script. It has no manifest if no run of this journal can use it."""

    manifest: Manifest | None
    calls: list["OrphanCall"] = dataclasses.field(default_factory=list)
    # The positions whose tasks may still run.
    open: range = range(1 << 62)
    # Since when a rival waits for it.
    challenged_at: float = math.inf
    challenged: set["OrphanCall"] = dataclasses.field(default_factory=set)

    @property
    def is_replaced(self) -> bool:
        return bool(self.open) and (not self.manifest or any(call.is_contested for call in self.challenged))


@dataclasses.dataclass(eq=False, slots=True)
class OrphanCall:
    """This is one call of an orphan."""

    orphan: Orphan
    position: int
    place: SeriesPlace
    # The node and row that wait for it; and the first id of its record, once it has a result.
    claimant: tuple[Node, int] | None = None
    record: int | None = None

    @property
    def may_run(self) -> bool:
        return self.position in self.orphan.open

    @property
    def is_contested(self) -> bool:
        return self.may_run and not self.claimant

    def is_at(self, node: Node, row: int) -> bool:
        """Say whether this row now has the place that the call had in its series."""
        return self.place == ((node.place, row) if isinstance(node, Stage) else (0, node.place))


class Match(NamedTuple):
    """This says what some calls have found."""

    # By row: a call that has got its result since the journal was opened.
    finished: dict[int, OrphanCall]
    # The rows that must wait.
    waiting: IndexSet


class Claims:
    """This has the orphans' calls, by their keys and by all else that may relate them to a call of this run.

    `recorded_keys` gives the keys of a family's results and failures, from a result id on.
    """

    def __init__(self, recorded_keys: Callable[[bytes, int], Collection[Key]]) -> None:
        self._recorded_keys = recorded_keys
        self._by_key: dict[bytes, dict[Key, list[OrphanCall]]] = {}
        self._by_name: dict[str, list[OrphanCall]] = collections.defaultdict(list)
        # By a stage's name and id: runs of its numbers, each with the calls that needed those.
        self._by_need: dict[tuple[str, int], list[tuple[int, int, list[OrphanCall]]]] = collections.defaultdict(list)
        self._unknown: list[Orphan] = []
        self.claimed: dict[tuple[Node, int], OrphanCall] = {}
        # When a call was last claimed for the first time.
        self.claimed_at = -math.inf

    def add(self, orphan: Orphan) -> None:
        if not orphan.manifest:
            self._unknown.append(orphan)
            return
        for calls in orphan.manifest.calls:
            by_key = self._by_key.setdefault(calls.family, {})
            own = [OrphanCall(orphan, at, (calls.series, calls.start + at - calls.position)) for at in calls.positions]
            for call in own:
                by_key.setdefault(calls.key(call.position), []).append(call)
            self._by_name[calls.numbers.name] += own
            for need in calls.needs:
                self._by_need[need.name, need.stage].append((need.start, need.stop, own))
            orphan.calls += own

    def match(self, node: Node, start: int, tags: Tags, missed: IndexSet, now: float) -> Match:
        """Match the rows that have no result. `tags` are those of the rows from `start` on."""
        match, free = Match({}, IndexSet()), IndexSet.of(missed)
        if node.options.reuse and node.family in self._by_key:
            for row, call in self._claim(node, start, tags, missed, now):
                free.remove(row, row + 1)
                if call.record is None:
                    match.waiting.add(row, row + 1)
                else:
                    match.finished[row] = call
        if node.is_misspelt:
            return match
        for rivals, calls in self._related(node, start, tags, free):
            if rivals and (contested := [call for call in calls if call.is_contested]):
                for rows in rivals:
                    match.waiting.add(*rows)
                for call in contested:
                    call.orphan.challenged.add(call)
                    call.orphan.challenged_at = min(call.orphan.challenged_at, now)
        for orphan in self._unknown:
            if orphan.open and free:
                orphan.challenged_at = -math.inf
                for rows in free:
                    match.waiting.add(*rows)
        return match

    def _claim(
        self, node: Node, start: int, tags: Tags, missed: IndexSet, now: float
    ) -> Iterator[tuple[int, OrphanCall]]:
        """Yield the call that each row has or gets. Identical calls prefer the one that was in their place."""
        by_key, wanting = self._by_key[node.family], {}
        for row, key in _keys(start, tags, missed):
            earlier = self.claimed.pop((node, row), None)
            if earlier and _is_of_use(earlier):
                yield self._give(earlier, node, row)
            elif key in by_key:
                wanting[row] = by_key[key]
        for is_exact in True, False:
            for row, twins in list(wanting.items()):
                fitting = (call for call in twins if not call.claimant and (call.is_at(node, row) or not is_exact))
                # A task that was handed back is in two batches, and runs in the later one.
                if call := max(filter(_is_of_use, fitting), key=_precedence, default=None):
                    del wanting[row]
                    self.claimed_at = now
                    yield self._give(call, node, row)

    def _give(self, call: OrphanCall, node: Node, row: int) -> tuple[int, OrphanCall]:
        call.claimant = node, row
        if call.record is None:
            self.claimed[node, row] = call
        return row, call

    def _related(
        self, node: Node, start: int, tags: Tags, rows: IndexSet
    ) -> Iterator[tuple[IndexSet, list[OrphanCall]]]:
        """Yield some of these rows, with calls that they may replace."""
        for first, last, calls in self._by_need.get((node.name, node.tally.id), ()):
            if needed := list(rows.within(first - node.serial, last - node.serial)):
                yield IndexSet.of(needed), calls
        namesakes = self._by_name[node.name] = [call for call in self._by_name[node.name] if call.is_contested]
        if namesakes and not node.options.reuse:
            yield rows, namesakes
        elif namesakes and rows:
            since = min(call.orphan.manifest.of_run.first_id for call in namesakes if call.orphan.manifest)
            recorded, handed_over = self._recorded_keys(node.family, since), self._by_key.get(node.family, {})
            new = (row for row, key in _keys(start, tags, rows) if key not in recorded and key not in handed_over)
            yield IndexSet.of((row, row + 1) for row in new), namesakes


def _keys(start: int, tags: Tags, rows: IndexSet) -> Iterator[tuple[int, Key]]:
    for first, last in rows:
        yield from enumerate(zip(*(column[first - start : last - start] for column in tags), strict=True), first)


def _is_of_use(call: OrphanCall) -> bool:
    return call.record is not None or call.may_run


def _precedence(call: OrphanCall) -> tuple[bool, int]:
    assert call.orphan.manifest
    return call.record is not None, call.orphan.manifest.first_id

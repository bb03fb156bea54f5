"""Finds what has changed among the facts that one worker's process had found.

A process keeps one log of facts, and each result depends on the log up to some length, since a task may use what an
earlier one left in memory. Thousands of results share a log, so it is checked once for all of them.
"""

import os
from collections.abc import Iterator, Sequence

from ...protocol.facts import KINDS_OF_PATH, KINDS_OF_SOFTWARE, Fact, Kind, Use
from ...system.file_states import folders_above
from ...work.nodes import Node
from .changes import ChangedFact, Changes

_Excuses = frozenset[frozenset[int]]


class CheckedLog:
    """One process's log, with the positions of the facts that no longer hold.

    The log is checked in order, each fact when the first task that may have kept it is looked up. That is the point of
    the script at which the process found it. A fact that held then is looked at again only for a task that found it for
    itself, or when a task of this run writes to its path.
    """

    def __init__(self, facts: Sequence[Fact], changes: Changes, *, with_files: bool) -> None:
        self.facts, self._changes, self._with_files = facts, changes, with_files
        self.checked = 0
        # The facts from this position on were checked in the present round of lookups.
        self.fresh_from = 0
        self.changed: dict[int, ChangedFact] = {}
        # The position of the first fact which says that files were used unseen.
        self.blind_from = len(facts)
        # The first changed position for each set of excuses: by the function that named it, and below each name.
        self._by_function: dict[tuple[int, _Excuses], int] = {}
        self._below: dict[tuple[int, str], dict[_Excuses, int]] = {}
        self._positions: dict[str, list[int]] = {}
        self._indexed = 0

    def check_up_to(self, length: int, node: Node) -> None:
        if length <= self.checked:
            return
        # What only a worker can see is asked for in one go, and not again for each task.
        self._changes.prefetch(filter(self._counts, self.facts[self.checked : length]), node)
        for position in range(self.checked, min(length, len(self.facts))):
            self._check(position, node)
        self.checked = length

    def look_again_at(self, name: str, node: Node) -> None:
        """Check again the facts about a path that a task of this run has changed, and about its folder's listing."""
        for position in range(self._indexed, min(self.checked, len(self.facts))):
            self._positions.setdefault(self.facts[position][1], []).append(position)
        self._indexed = self.checked
        for position in (*self._positions.get(name, ()), *self._positions.get(os.path.dirname(name), ())):
            if position not in self.changed or self.changed[position].can_be_excused:
                self._check(position, node)

    def found_by(self, use: Use, node: Node) -> Iterator[ChangedFact]:
        """Yield the changes among what a task found for itself."""
        earlier = [position for position in use.found if position < min(self.fresh_from, len(self.facts))]
        self._changes.prefetch([self.facts[position] for position in earlier], node)
        for position in earlier:
            if change := self._check(position, node):
                yield change
        if self.changed:
            yield from (self.changed[at] for at in use.found if at >= self.fresh_from and at in self.changed)

    def kept_for(self, use: Use) -> Iterator[ChangedFact]:
        """Yield the changes among what a task's process may have kept for it."""
        positions = [
            position
            for (function, _), position in self._by_function.items()
            if not function or function != use.function
        ]
        for name in use.named:
            positions += self._below.get((use.function, name), {}).values()
        return (self.changed[position] for position in sorted(positions) if position < use.length)

    def doubtful_for(self, use: Use) -> Iterator[Fact]:
        """Yield what a task found for itself, and every changed fact that its process may have kept for it."""
        yield from filter(self._counts, (self.facts[at] for at in use.found if at < len(self.facts)))
        for position in self.changed:
            _, name, _, function = fact = self.facts[position]
            is_anothers = function and function == use.function and {name, *folders_above(name)}.isdisjoint(use.named)
            if position < use.length and not is_anothers:
                yield fact

    def _counts(self, fact: Fact) -> bool:
        return self._with_files or fact[0] == Kind.VARIABLE or fact[0] in KINDS_OF_SOFTWARE

    def _check(self, position: int, node: Node) -> ChangedFact | None:
        kind, name, _, function = fact = self.facts[position]
        if not self._counts(fact):
            return None
        if kind == Kind.BLIND:
            self.blind_from = min(self.blind_from, position)
        if not (change := self._changes.of(fact, node)):
            return None
        if position not in self.changed or not change.can_be_excused:
            self.changed[position] = change
            _keep_first(self._by_function, (function, change.excuses), position)
            if function and kind in KINDS_OF_PATH:
                for place in (name, *folders_above(name)):
                    _keep_first(self._below.setdefault((function, place), {}), change.excuses, position)
        return change


def _keep_first(positions: dict, key: object, position: int) -> None:  # type: ignore[type-arg]
    positions[key] = min(position, positions.get(key, position))

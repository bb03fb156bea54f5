"""Keeps the names of the tasks that have used files unseen, in this run or an earlier one.

Such a task's result is judged by less than it used, and relies on running again after the tasks that it depends on.
"""

import dataclasses
import math
from collections.abc import Collection, Sequence

from ...protocol.facts import BatchUsage, Fact, Kind, Use
from ...work.intervals import IndexSet
from ..database import Database, storable
from .logs import load_log


@dataclasses.dataclass(slots=True)
class _Sight:
    """This is what is known of one process's log. Its parts can come in any order."""

    known: IndexSet = dataclasses.field(default_factory=IndexSet)
    blind_from: float = math.inf
    # By name: the most facts that a task of it depends on.
    lengths: dict[str, int] = dataclasses.field(default_factory=dict)

    def add(self, start: int, facts: Sequence[Fact]) -> None:
        for position, fact in enumerate(facts, start):
            if fact[0] == Kind.BLIND:
                self.blind_from = min(self.blind_from, position)
        self.known.add(start, start + len(facts))


class UnwatchedTasks:
    """The journal's table of such names. The writer's thread adds to it, and any may ask."""

    def __init__(self, database: Database) -> None:
        self._database, self._logs = database, dict[bytes, _Sight]()
        self.names: set[str] = {name for (name,) in database.select("SELECT name FROM unwatched")}

    def note(self, names: Collection[str], usage: BatchUsage, *, check_files: bool) -> None:
        """Take note of what some tasks of these names have used."""
        if not (sight := self._logs.get(usage.log)):
            sight = self._logs[usage.log] = _Sight()
            if usage.start:
                sight.add(0, load_log(self._database, usage.log))
        sight.add(usage.start, usage.facts)
        length = max((use.length for _, use in usage.uses), default=0)
        for name in names:
            sight.lengths[name] = max(length, sight.lengths.get(name, 0))
        blind = [name for name, most in sight.lengths.items() if most > sight.blind_from]
        for name in set(map(storable, blind if check_files else [*blind, *names])) - self.names:
            self.names.add(name)
            self._database.put("unwatched", name)

    def has_seen_all(self, use: Use) -> bool:
        """Say whether a task of this run is known to have used no file unseen."""
        if not (sight := self._logs.get(use.log)):
            return not use.length
        return use.length <= min(sight.blind_from, sight.known.next_gap(0))

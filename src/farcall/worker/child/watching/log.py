"""The log of a process: all that its tasks have found, and that it may have kept for later ones."""

import os
from collections.abc import Collection, Iterable

from ....protocol.facts import Fact, Kind
from ....system.file_states import folders_above
from .account import Finding

# A reply can be lost, so the log is sent whole again as often as comes to this many facts for each batch.
_RESENT_PER_BATCH = 100
# The process ends when its log holds this many paths, which bounds its memory.
MOST_PATHS = 200_000


class ProcessLog:
    """The facts of one process, in the order in which they were first found. The client gets each only a few times."""

    def __init__(self) -> None:
        self.id = os.urandom(8)
        self.facts: list[Fact] = []
        self._positions: dict[Fact, int] = {}
        self._paths = self._sent = self._batches = 0
        # By function: the paths that its calls have named and read, and the folders that hold them.
        self._named: dict[int, set[str]] = {}

    @property
    def is_full(self) -> bool:
        return self._paths > MOST_PATHS

    def add(self, finding: Finding, function: int = 0) -> int:
        """Return the fact's position. `function` is given if its call has named the path."""
        fact = (*finding, function)
        position = self._positions.setdefault(fact, len(self.facts))
        if position == len(self.facts):
            kind, name, state = finding
            self.facts.append(fact)
            self._paths += 1 + len(state[1]) if kind == Kind.LISTED else 1
            if function:
                named = self._named.setdefault(function, set())
                for path in (name, *folders_above(name)):
                    if path in named:
                        break
                    named.add(path)
        return position

    def read_under(self, function: int, paths: Iterable[str]) -> Collection[str]:
        """Return those of the paths at or below which a call of this function has read what it named."""
        return self._named.get(function, set()).intersection(paths)

    def news(self, *, is_final: bool) -> tuple[int, list[Fact]]:
        """Return the part to send, and where it starts. Only the final reply of a batch counts as sent."""
        is_whole = (self._batches + 1) * _RESENT_PER_BATCH >= self._paths
        start = 0 if is_whole else self._sent
        if is_final:
            self._sent, self._batches = len(self.facts), 0 if is_whole else self._batches + 1
        return start, self.facts[start:]

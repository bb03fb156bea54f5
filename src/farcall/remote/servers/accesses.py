"""Records what the tasks of a batch have set out to do in a copy. That says how each change is to go home."""

import itertools
from collections.abc import Container, Iterable

from ...protocol.pipes import UNTRACKED
from ...system.file_states import folders_above
from ...worker.child.watching.trail import Access

_REPLACING = Access.REPLACES | Access.MOVE
NEEDS_CONTENT = Access.READ | Access.UPDATE | Access.MENTION


class BatchAccesses:
    """The accesses of one batch, by path.

    `held` are the files that earlier batches have left open for writing, each with whether it is mapped into memory.
    """

    def __init__(self, held: Iterable[tuple[str, bool]] = ()) -> None:
        # The ways in which each path may have been changed, as bits of `Access`; and by the tasks at which positions.
        self.changes = {path: Access.UPDATE if is_mapped else Access.APPEND for path, is_mapped in held}
        self._rows: dict[str, set[int]] = {}
        # These count up with each such access, since the clock of files ticks too slowly to give their order.
        self.turns: dict[str, int] = {}
        self._numbers = itertools.count()
        # The files that tasks have read, and those that they have looked for in vain, before they replaced them.
        self.read: set[str] = set()
        self._missed: set[str] = set()
        # The files that they have looked at and found empty.
        self._found_empty: set[str] = set()

    def note(self, path: str, access: int, row: int, *, is_there: bool, is_empty: bool) -> None:
        if is_empty and access & Access.LOOKS:
            self._found_empty.add(path)
        if not self.changes.get(path, 0) & Access.REPLACES:
            if is_there and access & NEEDS_CONTENT:
                self.read.add(path)
            elif not is_there and access & Access.LOOKS:
                self._missed.add(path)
        if access & Access.CHANGES and access != Access.MENTION:
            self._rows.setdefault(path, set()).add(row)
            self.turns[path] = next(self._numbers)
            if not access & Access.MAKE:
                self.changes[path] = self.changes.get(path, 0) | access & (Access.CHANGES | Access.MOVE)

    def note_sent(self, but: Container[str]) -> None:
        self.changes = {path: access if path in but else access & ~_REPLACING for path, access in self.changes.items()}

    def is_rewritten(self, path: str) -> bool:
        """Return whether tasks may have done more to a file than add to it."""
        return bool(self._of_folders_above(path) & Access.REPLACES or self.changes.get(path, 0) & ~Access.APPEND)

    def is_anew(self, path: str) -> bool:
        """Return whether a file was written with no regard to what was there.

        One that is renamed into a place that was found empty is a cache's, which expects others to do the same.
        """
        access = self.changes.get(path, 0) | self._of_folders_above(path)
        is_heedless = path not in self.read and (path not in self._missed or access & Access.MOVE)
        return bool(access & Access.REPLACES and is_heedless)

    def has_found_nothing_in(self, path: str) -> bool:
        """Return whether a task has found a file missing or empty, and so may have begun it with a header."""
        return path in self._missed or path in self._found_empty

    def rows_of(self, path: str) -> set[int]:
        """Return the positions of the tasks that have changed a path. `UNTRACKED` stands for any."""
        moved = (folder for folder in folders_above(path) if self.changes.get(folder, 0) & Access.REPLACES)
        return set().union(*(self._rows.get(place, ()) for place in (path, *moved))) or {UNTRACKED}

    def _of_folders_above(self, path: str) -> int:
        access = 0
        for folder in folders_above(path):
            access |= self.changes.get(folder, 0)
        return access


def is_in(paths: Container[str], path: str) -> bool:
    """Return whether the path is one of these, or lies below one."""
    return any(place in paths for place in (path, *folders_above(path)))

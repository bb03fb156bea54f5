"""Defines what the watch asks of a view, which is the source of a task's accesses to files."""

import mmap
from collections.abc import Sequence

from .labels import Labels
from .trail import Accesses

# The news that the running task has started something that cannot be watched.
BLIND = 2


class FileView:
    """The base of all views. It sees nothing, and so also serves for tasks whose files do not count."""

    # Why every task that is watched in this way may use files unseen.
    blindness = ""

    def __init__(self) -> None:
        self.labels = Labels()
        # Its one byte is set while there is something to take. It is shared with the kernel's watcher.
        self.has_news = memoryview(mmap.mmap(-1, 1))

    def begin(self, folders: Sequence[str], overwritten: Sequence[str], may_outlive: bool) -> None:
        """Start a batch, as `Trail.begin` does."""

    def mention(self, paths: Sequence[str], since: int | None) -> None:
        """Note paths that go to code which is not watched, as `Trail.mention` does."""

    def take(self, *, is_final: bool) -> Accesses:
        """Return the accesses so far, as `Trail.take` does."""
        if is_final:
            self.has_news[0] = 0
        return Accesses()

    def announce(self, is_blind: bool = False) -> None:
        """Say that there is something to take."""
        self.has_news[0] = BLIND if is_blind else self.has_news[0] or 1

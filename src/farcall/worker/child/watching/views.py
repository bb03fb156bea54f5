"""What the watch asks of a view of the task's files."""

import mmap
from collections.abc import Sequence

from .labels import Labels
from .trail import Accesses

# The news that the running task has started something that cannot be watched.
BLIND = 2


class FileView:
    """The view of a task whose files do not count: it sees nothing."""

    # Why every task that is watched in this way may use files unseen.
    blindness = ""

    def __init__(self) -> None:
        self.labels = Labels()
        # Its one byte is set while there is something to take. It is shared with the kernel's watcher.
        self.has_news = memoryview(mmap.mmap(-1, 1))

    def begin(self, folders: Sequence[str], overwritten: Sequence[str]) -> None:
        """As `Trail.begin`."""

    def mention(self, paths: Sequence[str], since: int | None) -> None:
        """As `Trail.mention`, for each."""

    def take(self, *, is_final: bool) -> Accesses:
        """As `Trail.take`."""
        if is_final:
            self.has_news[0] = 0
        return Accesses()

    def announce(self, is_blind: bool = False) -> None:
        """Say that there is something to take."""
        self.has_news[0] = BLIND if is_blind else self.has_news[0] or 1

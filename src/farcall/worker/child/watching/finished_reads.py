"""This module learns which files a long task has finished reading, so that a later change to them cannot reach it.

A restarted script often writes its input files again while adopted tasks run. Without this, nobody would know what such
a task has read, and it would run again.
"""

import time
from collections.abc import Callable, Collection

from ....system.file_states import PathState, has_same_stamp, state_of

# An access is noted before it happens. After this time the file is open, or is closed again.
_SECONDS_TO_OPEN = 1.0


class FinishedReads:
    """This has the running task's inputs that were seen to be closed while they were still as the task had found them.

    `look` may interrupt `note`, from a signal handler.
    """

    def __init__(self) -> None:
        # By path: the state in which it was found, and when it was last opened.
        self._opened: dict[str, tuple[PathState, float]] = {}
        self._finished: set[str] = set()

    def __contains__(self, path: str) -> bool:
        return path in self._finished

    @property
    def is_waiting(self) -> bool:
        return bool(self._opened)

    def note(self, path: str, found: PathState) -> None:
        """Note that the task is about to use a file, which it has first found in this state."""
        self._opened[path] = found, time.monotonic()
        self._finished.discard(path)

    def look(self, in_use: Callable[[], Collection[str]]) -> None:
        """See which files are no longer among those `in_use`."""
        due = {path: found for path, (found, at) in self._opened.items() if time.monotonic() > at + _SECONDS_TO_OPEN}
        for path in due.keys() - in_use():
            del self._opened[path]
            if has_same_stamp(due[path], state_of(path)):
                self._finished.add(path)

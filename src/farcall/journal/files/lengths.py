"""Measures how long the tasks of each name take, and which files they all read.

A result depends on all that its process had read before. A long task is therefore worth a fresh process, unless that
would have to load the same inputs again. The child makes that choice, from these figures.
"""

from collections.abc import Collection, Iterable

from ...worker.child.watching.fresh_starts import LONG_SECONDS

_MOST_COMMON, _MOST_REMEMBERED = 1000, 100_000


class _Mean:
    """The running mean of some tasks' durations."""

    def __init__(self) -> None:
        self._seconds, self.count = 0.0, 0

    def add(self, seconds: float, count: int) -> None:
        self._seconds, self.count = self._seconds + seconds, self.count + count

    @property
    def seconds(self) -> float:
        return self._seconds / self.count


class TaskLengths:
    """Keeps the figures of one name. The writer's thread adds to them, and the driver reads them."""

    def __init__(self) -> None:
        # A process's first task of this name is cold: its time includes imports, compiling and loading.
        self._cold, self._warm = _Mean(), _Mean()
        self._processes: set[bytes] = set()
        self._first_reader: dict[str, bytes] = {}
        self.common: Collection[str] = frozenset()

    def add(self, process: bytes, seconds: float, count: int, paths: Iterable[str]) -> None:
        """Take note of a batch in which this many tasks have ended, and of the paths that were new to its process."""
        (self._warm if process in self._processes or count > 1 else self._cold).add(seconds, count)
        self._processes.add(process)
        if seconds < LONG_SECONDS * count or len(self._first_reader) > _MOST_REMEMBERED:
            return
        again = {path for path in paths if self._first_reader.setdefault(path, process) != process}
        if again and len(self.common) < _MOST_COMMON:
            self.common = frozenset(sorted({*self.common, *again})[:_MOST_COMMON])

    def expected(self, duration: float) -> float | None:
        """Return the seconds that a task will take in a warm process, or None if that is not known."""
        if self._warm.count:
            return self._warm.seconds
        if self._cold.count and self._cold.seconds < LONG_SECONDS:
            return self._cold.seconds
        return duration or None

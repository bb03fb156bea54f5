"""The `files` column of a record: which files its calls depend on, and what those were like."""

import bisect
import pickle
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from ..protocol.batches import encode
from ..protocol.files import Kept, Kind, Seen
from .places import is_in_project


class Evidence(NamedTuple):
    """Positions count from the record's first call. `own` and `kept` are as in `Touched`."""

    # The project's folder at the time.
    root: str
    # False if the calls ran with `check_files=False`.
    watched: bool
    own: Mapping[int, Sequence[Seen]]
    kept: Sequence[tuple[int, Sequence[Kept]]]

    def kept_within(self, start: int, stop: int) -> Iterator[tuple[range, Sequence[Kept]]]:
        for at in range(max(0, bisect.bisect_right(self.kept, start, key=lambda entry: entry[0]) - 1), len(self.kept)):
            if (first := self.kept[at][0]) >= stop:
                return
            last = self.kept[at + 1][0] if at + 1 < len(self.kept) else stop
            yield range(max(first, start), min(last, stop)), self.kept[at][1]

    def returns_path(self, position: int) -> bool:
        """Within the project."""
        returned = (path for kind, path, _, _ in self.own.get(position, ()) if kind in (Kind.RETURNED, Kind.LOG))
        return any(map(is_in_project, returned))

    def logs(self) -> set[bytes]:
        return {log for _, logs in self.kept for log, _ in logs}

    def part(self, start: int, stop: int) -> "Evidence":
        own = {at - start: self.own[at] for at in range(start, stop) if at in self.own} if self.own else {}
        kept = [(positions.start - start, logs) for positions, logs in self.kept_within(start, stop)]
        return self._replace(own=own, kept=kept)

    def encode(self) -> bytes | None:
        return encode(tuple(self)) if self.own or not self.watched or self.logs() else None

    @classmethod
    def decode(cls, data: bytes) -> "Evidence":
        return cls._make(pickle.loads(data))

"""The `files` column of a record: which files its calls depend on, and what those were like."""

import bisect
import pickle
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ..protocol.batches import encode
from ..protocol.files import Kept, Seen


class Evidence(NamedTuple):
    """Positions count from the record's first call. `own` and `kept` are as in `Touched`."""

    # The project's folder at the time.
    root: str
    # False if the calls ran with `check_files=False`.
    watched: bool
    own: Mapping[int, Sequence[Seen]]
    kept: Sequence[tuple[int, Sequence[Kept]]]

    def kept_at(self, position: int) -> Sequence[Kept]:
        at = bisect.bisect_right(self.kept, position, key=lambda entry: entry[0])
        return self.kept[at - 1][1] if at else ()

    def logs(self) -> set[bytes]:
        return {log for _, logs in self.kept for log, _ in logs}

    def part(self, start: int, stop: int) -> "Evidence":
        own = {at - start: self.own[at] for at in range(start, stop) if at in self.own} if self.own else {}
        low, high = (bisect.bisect_right(self.kept, at, key=lambda entry: entry[0]) for at in (start, stop - 1))
        kept = [(max(0, at - start), logs) for at, logs in self.kept[max(0, low - 1) : high]]
        return self._replace(own=own, kept=kept)

    def encode(self) -> bytes:
        return encode(tuple(self))

    @classmethod
    def decode(cls, data: bytes) -> "Evidence":
        return cls._make(pickle.loads(data))

"""The evidence that is stored with results and checkpoints, in their `files` column: what each of their calls used.

This is a stored format. A record of format 2 has another layout in that column, and `read_evidence` tells the two
apart.
"""

import bisect
import pickle
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from ...protocol.batches import encode
from ...protocol.facts import Use
from ..earlier.evidence import EarlierEvidence

_FORMAT = 3


class Evidence(NamedTuple):
    """What the calls of one record used. Neighbouring calls that used the same share one entry.

    Positions count from the record's first call. Paths are spelled as `places.py` has it.
    """

    # The project's folder at the time.
    root: str
    # False if the calls ran with `check_files=False`.
    watched: bool
    # Each entry holds from its position up to that of the next. A call that went on from a checkpoint has several uses.
    uses: Sequence[tuple[int, Sequence[Use]]]
    # The positions of the results that hold a `Path`.
    with_paths: Collection[int]

    def within(self, start: int, stop: int) -> Iterator[tuple[range, Sequence[Use]]]:
        """Yield the runs of positions that used the same."""
        entries = self.uses
        for at in range(max(0, bisect.bisect_right(entries, start, key=lambda entry: entry[0]) - 1), len(entries)):
            if (first := entries[at][0]) >= stop:
                return
            last = entries[at + 1][0] if at + 1 < len(entries) else stop
            yield range(max(first, start), min(last, stop)), entries[at][1]

    def part(self, start: int, stop: int) -> "Evidence":
        uses = [(positions.start - start, uses) for positions, uses in self.within(start, stop)]
        with_paths = {at - start for at in range(start, stop) if at in self.with_paths} if self.with_paths else ()
        return self._replace(uses=uses, with_paths=with_paths)

    def returns_path(self, position: int) -> bool:
        return position in self.with_paths

    def logs(self) -> set[bytes]:
        return {use.log for _, uses in self.uses for use in uses}

    def encode(self) -> bytes | None:
        """Calls that used nothing need no evidence."""
        has_used = any(use.length or use.own for _, uses in self.uses for use in uses)
        if self.watched and not has_used and not self.with_paths:
            return None
        uses = [(position, list(map(tuple, uses))) for position, uses in self.uses]
        return encode((_FORMAT, self.root, self.watched, uses, self.with_paths))


def read_evidence(data: bytes) -> Evidence | EarlierEvidence:
    fields = pickle.loads(data)
    if fields[0] != _FORMAT:
        return EarlierEvidence._make(fields)
    _, root, watched, uses, with_paths = fields
    return Evidence(root, watched, [(position, list(map(Use._make, some))) for position, some in uses], with_paths)

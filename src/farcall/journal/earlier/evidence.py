"""The `files` column of a record of format 2: which files its calls depend on, and what those were like."""

import bisect
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from ...protocol.batches import encode
from .file_states import Stamp

# A stored path starts with the first if it lies in the project's folder, and with the second if it was relative.
IN_PROJECT, IN_WORKING_FOLDER = "@", os.curdir + os.sep

# The kinds of file. A task read or wrote the first, and was only given the second. The next three are in its result:
# as a `Path`, as text, and as a log, which may grow.
FILE, GIVEN, RETURNED, SPELLED_OUT, LOG = range(5)
# The names in a folder, and a folder with all that is in it.
LISTING, TREE = 5, 6
# A file that changed while the task had it, a folder too large to look through, and a file that the client lacked.
UNCLEAR, TOO_LARGE, ELSEWHERE = 7, 8, 9

# A file as a task found or left it: the kind, the path, the stamp or None, and the digest. For a listing, the last is
# the pattern and then the names.
Seen = tuple[int, str, Stamp | None, bytes | tuple[str, ...] | None]
# The id of a log in the table `kept_files`, and how many of its first files count.
LogPrefix = tuple[bytes, int]


class EarlierEvidence(NamedTuple):
    """What the calls of one record of format 2 used.

    Positions count from the record's first call.
    """

    # The project's folder at the time.
    root: str
    # False if the calls ran with `check_files=False`.
    watched: bool
    # By position: the files that concern this call alone.
    own: Mapping[int, Sequence[Seen]]
    # From each position to the next: what its process had read.
    kept: Sequence[tuple[int, Sequence[LogPrefix]]]

    def kept_within(self, start: int, stop: int) -> Iterator[tuple[range, Sequence[LogPrefix]]]:
        for at in range(max(0, bisect.bisect_right(self.kept, start, key=lambda entry: entry[0]) - 1), len(self.kept)):
            if (first := self.kept[at][0]) >= stop:
                return
            last = self.kept[at + 1][0] if at + 1 < len(self.kept) else stop
            yield range(max(first, start), min(last, stop)), self.kept[at][1]

    def returns_path(self, position: int) -> bool:
        """Return whether the result holds a `Path` within the project."""
        returned = (path for kind, path, _, _ in self.own.get(position, ()) if kind in (RETURNED, LOG))
        return any(path.startswith(IN_PROJECT) for path in returned)

    def logs(self) -> set[bytes]:
        return {log for _, logs in self.kept for log, _ in logs}

    def part(self, start: int, stop: int) -> "EarlierEvidence":
        own = {at - start: self.own[at] for at in range(start, stop) if at in self.own} if self.own else {}
        kept = [(positions.start - start, logs) for positions, logs in self.kept_within(start, stop)]
        return self._replace(own=own, kept=kept)

    def encode(self) -> bytes | None:
        return encode(tuple(self)) if self.own or not self.watched or self.logs() else None

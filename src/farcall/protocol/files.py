"""What a child says of the files that its tasks touched. The journal keeps `Seen`, so this is a format."""

import enum
import pickle
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ..system.file_states import Stamp
from .batches import encode


class Kind(enum.IntEnum):
    # A file that the task was seen to read or write.
    FILE = 0
    # One that it was only given, or passed on to compiled code or a program.
    GIVEN = 1
    # One in its result: as a `Path`, as text, and as a log, which may grow.
    RETURNED, SPELLED_OUT, LOG = 2, 3, 4
    # The names in a folder; and a folder with all that is in it.
    LISTING, TREE = 5, 6
    # It changed while the task had it, so nobody knows what the task found; and a folder too large to look through.
    UNCLEAR, TOO_LARGE = 7, 8
    # The client could not reach it.
    ELSEWHERE = 9


class Seen(NamedTuple):
    """A file as a task found or left it."""

    kind: int
    # Relative only if it was spelled so.
    path: str
    # None if there was nothing.
    stamp: Stamp | None
    # A child leaves the digest of a small file to the client. For a listing: the pattern, and then the names.
    content: bytes | tuple[str, ...] | None


class Write(enum.IntEnum):
    """What is known of a path that changed while a task had it."""

    # It was there before, and the task was not seen to write to it. The user may have edited it.
    SUSPECTED = 0
    MADE = 1
    # A log, or a folder that several tasks fill.
    SHARED = 2


# A log's id, and how many of its first files count.
Kept = tuple[bytes, int]


class Touched(NamedTuple):
    """The files of one batch. Each `Seen` is a plain tuple, and each position that of a task."""

    # By position: the files that concern this task alone.
    own: Mapping[int, Sequence[Seen]]
    # From each position to the next: the logs of what the process has read and may have kept.
    kept: Sequence[tuple[int, Sequence[Kept]]]
    # Parts of those logs: the id, the position in it, and the files from there on.
    logs: Sequence[tuple[bytes, int, Sequence[Seen]]]
    # Position, `Write`, path, and what tells one change from another.
    writes: Sequence[tuple[int, int, str, object]]
    # What relative paths start from, and the worker's machine.
    folder: str
    machine: str

    def encode(self) -> bytes:
        return encode(tuple(self)) if self.own or self.kept or self.writes else b""

    @classmethod
    def decode(cls, data: bytes) -> "Touched":
        return cls._make(pickle.loads(data))

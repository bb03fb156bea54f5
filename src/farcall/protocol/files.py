"""What a child says of the files that its tasks touched. The journal keeps `Seen`, so this is a format."""

import enum
import pickle
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ..system.file_states import Stamp
from .batches import encode


class Kind(enum.IntEnum):
    # A file that the task was seen to read or write, or that it returned.
    FILE = 0
    # One that it was only given, or passed on to compiled code or a program; and one that then changed.
    GIVEN = 1
    OVERWRITTEN = 2
    # The names in a folder; and a folder with all that is in it.
    LISTING = 3
    TREE = 4
    # It changed while the task had it, so nobody knows what the task found.
    UNCLEAR = 5


class Seen(NamedTuple):
    """A file as a task found or left it."""

    kind: int
    # Relative only if it was spelled so, in the client's working folder.
    path: str
    # None if there was nothing.
    stamp: Stamp | None
    # A child leaves the digest of a small file to the client. For a listing: the pattern, and then the names.
    content: bytes | tuple[str, ...] | None


class Write(enum.IntEnum):
    """How a task changed a path."""

    # A log, or a folder that other tasks wrote to as well.
    SHARED = 0
    # A file that was not there before, or that lies in a folder which was listed.
    MADE = 1
    # A folder that it was given, or a file that it was given and that grew.
    ADDED_TO = 2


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
    # Position, and the installed top-level modules that its function uses.
    modules: Sequence[tuple[int, Sequence[str]]]

    def encode(self) -> bytes:
        return encode(tuple(self)) if any(self) else b""

    @classmethod
    def decode(cls, data: bytes) -> "Touched":
        return cls._make(pickle.loads(data))

"""What a child is told about watching its tasks, and what it says that they used.

The journal stores `Fact` and `Use` as plain tuples, so these two and the numbers of `Kind` are a format.
"""

import pickle
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from ..system.file_states import FolderIdentity, PathState
from .batches import encode


class Kind:
    """The kinds of fact. They are plain numbers, because a journal may hold millions."""

    # A path whose content the task read, whose size and times it asked for, or of which it learned only the type.
    READ, ASKED, EXISTS = 0, 1, 2
    # A path as the task left it: one that it replaced, and one that it changed after using what was there.
    WROTE, UPDATED = 3, 4
    # A folder. The state is a glob pattern, which may be empty, and the names that matter to it.
    LISTED = 5
    # The task's process used files that nobody saw. The name says why.
    BLIND = 6
    # The name of a program, and the path at which a search along PATH found it.
    PROGRAM = 7
    # The folder from which relative paths started.
    WORKING_FOLDER = 8
    # The result holds paths as text, which go on naming the project's folder after that has moved.
    PROJECT_FOLDER = 9
    # An environment variable with a digest of its value, and an installed top-level module with its version.
    VARIABLE, PACKAGE = 10, 11
    # Anything else that came with the call and counts only if it is used, such as a seed.
    VALUE = 12
    # A client's path of which the task used a copy. The state is the kind and the state of that use. It is not stored.
    OF_A_COPY = 13
    # It holds for ever.
    NOTHING = 14
    # A top-level module that was looked for in vain, or a group of entry points in brackets; and what provides it.
    SOUGHT = 15
    # An output that goes on changing after the task: one that it left open, or appended to and named.
    GROWING = 16
    # A folder that the task made. If another run has made it anew, it may hold more than this task's files.
    MADE = 17
    # The owner's rights to a file that the task asked about or ran; and to an output, if they are unusual or new.
    RIGHTS = 18
    # The task ran beside others in its process, so any of them may have written its outputs. It holds for ever.
    CONCURRENT = 19
    # The task removed files, and looked at nothing that it changed but at folders that were there. It holds for ever.
    HEEDLESS = 20
    # A file as it was at a checkpoint: one that the task had replaced, and one that it changes in place. They are
    # judged only for that checkpoint, by when they last changed.
    BEGUN, AMENDED = 21, 22


# The right to write counts only in a state of `Kind.RIGHTS` that has this bit. People take it away to protect their
# files, and it does not travel.
WITH_WRITING = 0o1000

KINDS_OF_OUTPUT = frozenset({Kind.WROTE, Kind.UPDATED})
KINDS_OF_UNFINISHED = frozenset({Kind.BEGUN, Kind.AMENDED})
KINDS_OF_SOFTWARE = frozenset({Kind.PACKAGE, Kind.SOUGHT})
KINDS_OF_ENVIRONMENT = KINDS_OF_SOFTWARE | {Kind.VARIABLE, Kind.PROGRAM}
KINDS_OF_PATH = KINDS_OF_OUTPUT | {
    Kind.READ,
    Kind.ASKED,
    Kind.EXISTS,
    Kind.LISTED,
    Kind.GROWING,
    Kind.MADE,
    Kind.RIGHTS,
    *KINDS_OF_UNFINISHED,
}

# A kind, a name, a state, and the number of the function whose call named this path in its arguments, or else 0.
Fact = tuple[int, str, Any, int]


class Use(NamedTuple):
    """What one task used. A process keeps a log of all the facts that it has found, and this points into it."""

    log: bytes
    # The process may have kept this many facts of the log.
    length: int
    # The positions in the log of what the task found for itself.
    found: Sequence[int] = ()
    # The number of its function, and the paths in its arguments under which calls of that function have read.
    function: int = 0
    named: Sequence[str] = ()
    # The facts that concern no other task, such as what it wrote.
    own: Sequence[Fact] = ()
    # Runs that count as having used the result: that of a checkpoint, or those before `farcall keep` renewed it.
    runs: Sequence[int] = ()


class Watching(NamedTuple):
    """How the tasks of a batch are to be watched."""

    view: Literal["kernel", "python", "no files"]
    project: str
    # Tells whether a worker sees the same files as the client.
    file_system: str
    # How long such a task takes, or None if no task of its name has ended yet.
    seconds: float | None
    # The paths that such tasks have read in several processes, so that a fresh one would read them again.
    common: Collection[str]
    # The paths that hold what a later task of an earlier run left there. A task that needs one is stopped.
    overwritten: Sequence[str]
    # Whether they are long and may outlive their client, which then cannot read their inputs for digests in time.
    may_outlive: bool = False
    # Whether they may depend on others. Their keys then hold equal results alike, but their random streams do not.
    may_have_needs: bool = False

    def encode(self) -> bytes:
        return encode(tuple(self))

    @classmethod
    def decode(cls, data: bytes) -> "Watching":
        return cls._make(pickle.loads(data))


class BatchUsage(NamedTuple):
    """What the tasks of one batch used. Paths are absolute and free of links."""

    # Each `Use` holds from its position in the batch up to that of the next.
    uses: Sequence[tuple[int, Use]]
    # The process's log from the position `start` on.
    log: bytes
    start: int
    facts: Sequence[Fact]
    # The positions of the tasks whose results hold a `Path`.
    with_paths: Sequence[int]
    # All that the tasks changed, also in passing: the state in which each path was last seen, when that was, and
    # whether several of them changed it. Concurrent tasks give None for that, since they all see each other's changes.
    left: Mapping[str, tuple[PathState, int, bool | None]]
    # From a worker that does not share the client's view of files: for each folder that holds a path, what it is.
    folders: Mapping[str, FolderIdentity] | None
    # The worker's `sys.prefix`.
    prefix: str
    # From a worker with a copy of the project: the folder below which its paths stand for the client's.
    copy_root: str = ""

    def at_home(self, path: str) -> str:
        """Return the client's path for one in the worker's copy, and any other as it is."""
        is_in_copy = self.copy_root and path.startswith(f"{self.copy_root}/")
        return path.removeprefix(self.copy_root) if is_in_copy else path

    def encode(self) -> bytes:
        return encode(([(position, tuple(use)) for position, use in self.uses], *self[1:]))

    @classmethod
    def decode(cls, data: bytes) -> "BatchUsage":
        uses, *rest = pickle.loads(data)
        return cls([(position, Use._make(use)) for position, use in uses], *rest)

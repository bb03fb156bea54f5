"""What the client keeps beside each node of the planner's graph, and the graph's types with that filled in."""

import abc
import enum
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple, TypeAlias

from ..blobs.shelf import Held, Kept
from ..blobs.store import Blob
from ..packing.leases import Lease
from ..planning.assignments import Assignment, Span
from ..planning.expressions import Index
from ..planning.graph import Graph
from ..planning.intervals import IndexSet, RunMap
from ..planning.nodes import Gate, Link, Rows, Stage, Task
from ..planning.pacing import Pace
from ..protocol.cells import Cell
from ..protocol.requests import FailedCall, Function, Slot
from .results import RowResults
from .setting import Setting
from .streams import RandomStreams
from .tally import Tally


class Input(NamedTuple):
    """A dependency whose value is an argument: a list of values if `many`."""

    need: "Need"
    many: bool = False


class FormerKey(NamedTuple):
    """A key under which an earlier format of the journal may have a call."""

    format: int
    function: bytes
    call: str | bytes
    # What to add to the position of a column, as the function may have counted as the first argument.
    shift: int = 0


class PackedFunction(NamedTuple):
    function: Function
    blobs: Sequence[Blob]
    leases: Sequence[Lease]
    name: str
    pace: Pace
    setting: Setting
    # Empty without a journal, as is a call's.
    key: bytes
    # By earlier format that may have its results.
    former_keys: Mapping[int, bytes]


class PackedCall(NamedTuple):
    """A call as it was when it was submitted. The fields are those of `Call`, and what keeps its parts alive."""

    function: PackedFunction
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    key: str | bytes
    former_keys: Sequence[FormerKey]
    # Bytes of its own arguments.
    weight: int
    groups: Sequence[tuple[Sequence[Slot], Held]] = ()
    direct: Sequence[tuple[Slot, int]] = ()
    inputs: Sequence[Input] = ()
    blobs: Sequence[Blob] = ()
    leases: Sequence[Lease] = ()


class Form(enum.Enum):
    """What a `Piece` holds: one cell of a list, a kept list of cells, or the cell of one row.

    That row has inputs, or brings its own copy of the function.
    """

    TOGETHER, APART, BOUND, WITH_FUNCTION = range(4)


class Piece(NamedTuple):
    """Neighbouring rows of a `DataColumn`."""

    first: int
    stop: int
    form: Form
    content: Held | Kept
    inputs: Sequence[Input]
    # For each row if they are APART, and else one entry for all. Empty if there are none.
    blobs: Sequence[Sequence[Blob]]
    leases: Sequence[Lease]
    # Bytes per row.
    weight: float
    # With a journal: a kept list of what stands for each row in its key.
    tags: Kept | None
    # The same for earlier formats: a kept dict of such lists, by format.
    former_tags: Kept | None = None


class DataColumn:
    """Values that were packed when they were given."""

    def __init__(self, pieces: Sequence[Piece] = ()) -> None:
        self.pieces: RunMap[Piece] = RunMap()
        self.size = 0
        self.heaviest = self.total_bytes = 0.0
        self.extend(pieces)

    def extend(self, pieces: Sequence[Piece]) -> None:
        for piece in pieces:
            self.pieces.put(piece.first, piece.stop, piece)
            self.size, self.heaviest = piece.stop, max(self.heaviest, piece.weight)
            self.total_bytes += piece.weight * (piece.stop - piece.first)

    def within(self, start: int, stop: int) -> list[tuple[Piece, int, int]]:
        """The pieces of these rows, each with the part of it that they are."""
        found = self.pieces.overlapping(start, stop)
        return [(piece, max(low, start) - piece.first, min(high, stop) - piece.first) for low, high, piece in found]


class LazyColumn(NamedTuple):
    """A sequence that is far smaller than its items, such as a parameter grid. Workers get it whole and index it."""

    size: int
    cell: Cell
    blobs: Sequence[Blob]
    leases: Sequence[Lease]
    key: bytes
    former_keys: Mapping[int, bytes]


class KeptCall(NamedTuple):
    """A call that failed. `read` may take the disk."""

    read: Callable[[], FailedCall]
    blobs: Sequence[Blob]


class FormerPlace(NamedTuple):
    family: bytes
    place: int
    key: FormerKey
    # If its rows counted as whole calls.
    calls: DataColumn | None = None


class Work(abc.ABC):
    """What a task and a stage have in common. A task is like a stage with the one row 0."""

    tally: Tally
    # Defaults on the class keep the many instances small and quick to make.
    # Unfinished nodes that need all of it, and whether the user has dropped its future or array.
    pins = 0
    abandoned = False
    # Whether results were freed that only its recipe can bring back, and the bytes that the recipe keeps alive.
    freed = False
    lineage = 0.0
    # Whether a result that the engine could lose was made from it.
    feeds_remote = False
    # By row, for results that may have to be made again: what they were like; and those that a task has used.
    checksums: dict[int, int] | None = None
    used: IndexSet | None = None
    # By row, for tasks that have not succeeded: the latest checkpoint, on the client's disk.
    checkpoints: dict[int, Blob] | None = None
    # By row, for `replay`.
    failed_calls: dict[int, KeptCall] | None = None
    # For the journal: the part of its key that its rows share, and its place among the nodes that share it.
    family = b""
    place = 0
    # The same for each key under which an earlier format may have it.
    former: "Sequence[FormerPlace]" = ()
    # The random streams of its rows, if the script had set a seed.
    streams: RandomStreams | None = None

    def __init__(self, call: PackedCall, name: str) -> None:
        # Its recipe, until no result can need to be made again.
        self.call: PackedCall | None = call
        self.name = name

    @property
    def places(self) -> "Sequence[FormerPlace | Work]":
        """Where the journal may have its results, in the order in which to look."""
        return *self.former, self

    def keep_checkpoint(self, row: int, checkpoint: Blob) -> None:
        self.checkpoints = self.checkpoints or {}
        self.checkpoints[row] = checkpoint

    @abc.abstractmethod
    def number(self, row: int) -> int:
        """Where the row stands in its tally."""

    @abc.abstractmethod
    def label(self, row: int) -> str: ...

    @abc.abstractmethod
    def result_blobs(self) -> Sequence[Blob]: ...


class CallWork(Work):
    """A call of `submit`."""

    serial = 0
    # Until the task first ends.
    future: Future[Any] | None = None
    # Set under the mailbox's lock. Unlike a future's own state, `sent` is taken back when a worker returns a task
    # that it did not start, so that it can be cancelled again.
    sent = False
    cancelling = False
    value: Held = None
    value_blobs: Sequence[Blob] = ()
    # For the journal: its result's id, and whether an earlier result was looked for.
    result_id = 0
    screened = False

    def number(self, row: int) -> int:
        return self.serial

    def label(self, row: int = 0) -> str:
        return f"{self.name}#{self.serial}"

    def result_blobs(self) -> Sequence[Blob]:
        return self.value_blobs


class StageWork(Work):
    """An array or a `map`. Each column has its position among the arguments."""

    def __init__(
        self, call: PackedCall, columns: "Sequence[tuple[int, Column]]", name: str, results: RowResults
    ) -> None:
        super().__init__(call, name)
        self.columns, self.results = columns, results
        self.tally = Tally(0, name)
        # Bytes per row of its largest results so far.
        self.heaviest = 0.0
        # Whether rows may still be added.
        self.open = False
        # For the journal: what stands for the needs of all rows in their keys.
        self.gate_tag = b""
        # With a journal of format 1, which may have each row as a whole call: their key, and those calls.
        self.former_calls: tuple[FormerKey, DataColumn] | None = None

    def number(self, row: int) -> int:
        return row

    def label(self, row: int) -> str:
        return f"{self.name}[{row}]"

    def result_blobs(self) -> Sequence[Blob]:
        pages = {id(chunk.page): chunk.page for _, _, chunk in self.results.chunks}
        return [blob for page in pages.values() for blobs in page.blobs.values() for blob in blobs]


CallNode: TypeAlias = Task[CallWork, StageWork]
StageNode: TypeAlias = Stage[CallWork, StageWork]
Node: TypeAlias = CallNode | StageNode
WorkRows: TypeAlias = Rows[CallWork, StageWork]
Need: TypeAlias = CallNode | WorkRows
WorkGate: TypeAlias = Gate[CallWork, StageWork]
WorkLink: TypeAlias = Link[CallWork, StageWork]
WorkGraph: TypeAlias = Graph[CallWork, StageWork]
WorkSpan: TypeAlias = Span[CallWork, StageWork]
WorkAssignment: TypeAlias = Assignment[CallWork, StageWork]
# An argument that varies along an array: given values, an index, or the results of another array.
Column: TypeAlias = DataColumn | LazyColumn | Index | WorkLink

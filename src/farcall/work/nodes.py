"""This module defines the nodes of a run's graph, and all that refers to them.

There are two kinds of node. A `Task` is one call of `submit`. A `Stage` is an array or a `map`: any number of tasks,
called rows, which are kept as intervals and never as an object each. Where the difference does not matter, a task
counts as a node with the one row 0, and code speaks of a `Span` of rows.

Only the driver's thread changes a node once it has been posted, except where a field says otherwise.
"""

import abc
import dataclasses
import enum
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

from ..blobs.spill import CellOrRef, SpillRef
from ..blobs.store import Blob
from ..packing.leases import Lease
from ..protocol.requests import Slot
from .calls import FormerKey, KeptCall, LazyColumn, PackedFunction
from .cell_runs import CellRun
from .expressions import Index
from .failures import Cause, Causes
from .intervals import IndexSet, Interval, IntervalMap
from .options import TaskOptions
from .pace import Pace
from .results import RowResults
from .streams import RandomStreams
from .tally import Tally


class Rows(NamedTuple):
    """These are some rows of a stage that another task needs."""

    node: "Stage"
    indices: Sequence[int]


class Input(NamedTuple):
    """An input is a need whose value is an argument. With `many`, the argument is the list of the rows' values."""

    need: "Need"
    many: bool = False


class PackedCall(NamedTuple):
    """A packed call holds a function and its arguments as they were at submission. A `Call` is made from it."""

    function: PackedFunction
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    key: str | bytes
    former_keys: Sequence[FormerKey]
    # Bytes of its own arguments.
    weight: int
    groups: Sequence[tuple[Sequence[Slot], CellOrRef]] = ()
    direct: Sequence[tuple[Slot, int]] = ()
    inputs: Sequence[Input] = ()
    blobs: Sequence[Blob] = ()
    leases: Sequence[Lease] = ()


class ChunkKind(enum.Enum):
    """This says what the content of an `ArgumentChunk` is.

    TOGETHER is one cell that holds the list of all rows, and APART is a list with a cell for each. The other two are
    the cell of a single row: BOUND has inputs, and WITH_FUNCTION brings its own copy of the function.
    """

    TOGETHER, APART, BOUND, WITH_FUNCTION = range(4)


class ArgumentChunk(NamedTuple):
    """An argument chunk holds neighbouring rows of a `DataColumn`, packed."""

    first: int
    stop: int
    kind: ChunkKind
    content: CellOrRef | SpillRef
    inputs: Sequence[Input]
    # For each row if they are APART, and else one entry for all. Empty if there are none.
    blobs: Sequence[Sequence[Blob]]
    leases: Sequence[Lease]
    # Bytes per row.
    weight: float
    # With a journal: a list of what stands for each row in its key; and a dict of such lists, by earlier format.
    tags: SpillRef | None
    former_tags: SpillRef | None = None


class DataColumn:
    """A data column is an argument that varies along a stage, and whose values were packed when they were given."""

    def __init__(self, chunks: Sequence[ArgumentChunk] = ()) -> None:
        self.chunks: IntervalMap[ArgumentChunk] = IntervalMap()
        self.size = 0
        self.heaviest = self.total_bytes = 0.0
        self.extend(chunks)

    def extend(self, chunks: Sequence[ArgumentChunk]) -> None:
        for chunk in chunks:
            self.chunks.put(chunk.first, chunk.stop, chunk)
            self.size, self.heaviest = chunk.stop, max(self.heaviest, chunk.weight)
            self.total_bytes += chunk.weight * (chunk.stop - chunk.first)

    def within(self, start: int, stop: int) -> list[tuple[ArgumentChunk, int, int]]:
        """Return the chunks of these rows, each with the part of it that they are."""
        found = self.chunks.overlapping(start, stop)
        return [(chunk, max(low, start) - chunk.first, min(high, stop) - chunk.first) for low, high, chunk in found]


@dataclasses.dataclass(eq=False)
class Link:
    """A link makes each row of a stage need rows of another.

    Row i needs `upstream[start(i)]`. Given a `stop`, it needs the slice between the two instead, clipped.
    """

    upstream: "Stage"
    start: Index
    stop: Index | None = None
    step: int = 1

    @property
    def size(self) -> int:
        return self.start.size

    @property
    def heaviest(self) -> float:
        """This is about how many bytes of upstream results it adds to a batch for each row."""
        rows = 1.0
        if self.stop is not None and self.size:
            low, high = self.hull(0, self.size)
            overlap = self.step == 1 and self.start.direction in (0, 1)
            rows = (high - low) / self.size if overlap else (self.stop - self.start).bounds(0, self.size)[1]
        return max(1, rows) * max(4.0, self.upstream.heaviest)

    def hull(self, start: int, stop: int) -> Interval:
        """Return upstream rows that hold all that these rows need."""
        low, high = self.start.bounds(start, stop)
        high = high + 1 if self.stop is None else self.stop.bounds(start, stop)[1]
        return max(0, low), max(0, min(high, self.upstream.size))

    def windows(self, start: int, stop: int) -> list[range]:
        """Return the slice that each of these rows needs."""
        assert self.stop is not None
        pairs = zip(self.start.values(start, stop), self.stop.values(start, stop), strict=True)
        return [range(max(0, low), max(0, min(high, self.upstream.size)), self.step) for low, high in pairs]

    def affected(self, low: int, high: int) -> list[Interval]:
        """Return intervals that hold every row that needs one of the upstream rows from `low` up to `high`."""
        if self.stop is None:
            return self.start.preimage(low, high)
        far = 1 << 100
        begun = IndexSet.of(self.start.preimage(-far, high))
        return [rows for reaching in self.stop.preimage(low + 1, far) for rows in begun.within(*reaching)]


class FormerPlace(NamedTuple):
    """A former place says where an earlier format of the journal may have a node's results."""

    family: bytes
    place: int
    key: FormerKey
    # Its rows as whole calls, if that format counted them so.
    calls: DataColumn | None = None


class State(enum.Enum):
    """This is the state of a waiter. A task is RUNNING from when it is put in a batch until its end is recorded."""

    WAITING, READY, RUNNING, DONE, FAILED = range(5)


# For hot loops: in Python 3.11, to read a member from an enum takes as long as two calls.
WAITING, READY, RUNNING, DONE, FAILED = State.WAITING, State.READY, State.RUNNING, State.DONE, State.FAILED


class Waiter:
    """A waiter waits until all its needs are done, or one has failed. It is a task, a barrier or a watch."""

    needs: "Sequence[Need]"
    state = State.WAITING
    # How many of its needs are not done yet.
    unmet = 0
    cause: Cause | None = None


class Barrier(Waiter):
    """A barrier holds back one row of a stage, or with None all its rows, until its needs are done."""

    def __init__(self, needs: "Sequence[Need]", stage: "Stage", row: int | None) -> None:
        self.needs, self.stage, self.row = needs, stage, row

    @property
    def rows(self) -> Interval:
        return (0, self.stage.size) if self.row is None else (self.row, self.row + 1)


class Watch(Waiter):
    """A watch stands for somebody outside the graph, who is called back when the wait is over, well or not."""

    def __init__(self, needs: "Sequence[Need]", then: Callable[[], object]) -> None:
        self.needs, self.then = needs, then


class Node:
    """A node is what a task and a stage have in common. Defaults on the class keep the many instances small.

    It is no `abc.ABC`, which would make `isinstance` slow.
    """

    name: str
    size: int
    options: TaskOptions
    pace: Pace
    tally: Tally
    # For a task: how many calls of its name came before it.
    serial = 0
    # Its recipe. That is dropped once no result can need to be made again.
    call: PackedCall | None
    # The bytes of input that a row brings along, roughly.
    weight: float = 0
    # The random streams of its rows, if the script had set a seed.
    streams: RandomStreams | None = None
    # Whether no further row may start, because the reader of its `map` is gone.
    is_discarded = False

    # These are by row, and are made when first needed: how often it was tried again after it raised; its latest
    # checkpoint, until it succeeds; and its call, if it has failed.
    retried: dict[int, int] | None = None
    checkpoints: dict[int, Blob] | None = None
    failed_calls: dict[int, KeptCall] | None = None

    # `Retention` keeps these: how many unfinished nodes need all of it; whether the user has dropped its future or
    # array; whether results were freed that only its recipe can bring back; the bytes that the recipe keeps alive; and
    # whether a result that the engine could lose was made from it.
    pins = 0
    abandoned = freed = feeds_remote = False
    lineage = 0.0
    # For results that may have to be made again: what each was like, and those that a task has used.
    checksums: dict[int, int] | None = None
    used: IndexSet | None = None

    # For the journal: the part of its key that its rows share, its place among the nodes that share that, the same for
    # earlier formats, and whether its rows wait for a lookup of earlier results when they become ready.
    family = b""
    place = 0
    former: Sequence[FormerPlace] = ()
    needs_lookup = False
    # With a journal, in a notebook: the run of the cell that has submitted it.
    cell_run: CellRun | None = None
    # Whether its arguments do not fit its function, which thus cannot start. Asked only while earlier runs' tasks live.
    is_misspelt = False
    # Its arguments as a table shows them, on their way from the caller's thread to the journal's notebook.
    arguments: Any = None

    @property
    def places(self) -> "Sequence[FormerPlace | Node]":
        """These are the places where the journal may have its results, in the order in which to look."""
        return *self.former, self

    def keep_checkpoint(self, row: int, checkpoint: Blob) -> None:
        self.checkpoints = self.checkpoints or {}
        self.checkpoints[row] = checkpoint

    def number(self, row: int) -> int:
        """Return the number that a row has in its tally."""
        return self.serial + row

    def rows_left(self) -> list[Interval]:
        """Return the rows that are neither done nor failed, of a node that has not finished."""
        return [(0, self.size)]

    @abc.abstractmethod
    def label(self, row: int) -> str:
        """Return the name by which users know a row."""

    @property
    @abc.abstractmethod
    def finished(self) -> bool:
        """This says whether all its rows have ended, well or not."""

    @abc.abstractmethod
    def result_blobs(self) -> Sequence[Blob]:
        """Return the large values among the results that it still holds."""

    @abc.abstractmethod
    def drop_recipe(self) -> None:
        """Let go of its call and of all that it needs."""


class Task(Node, Waiter):
    """A task is one call of `submit`."""

    size = 1
    indices = range(1)
    # Those that wait for it, if any do.
    dependents: list[Waiter] | tuple[()] = ()
    # It has its future until it first ends.
    future: Future[Any] | None = None
    # Users' threads share these two with the driver, under the mailbox's lock. Unlike a future's own state, `sent` is
    # taken back when a worker returns a task that it did not start, so that it can be cancelled again.
    sent = cancelling = False
    value: CellOrRef = None
    value_blobs: Sequence[Blob] = ()
    result_id = 0
    # Its result was lost. The new one must be checked before any other task gets it.
    is_redone = False
    # If the task that it needs may come out equal: says of its family whether the journal may still have a result.
    may_be_spared: Callable[[bytes], bool] | None = None

    def __init__(self, call: PackedCall, name: str, options: TaskOptions, needs: "Sequence[Need]" = ()) -> None:
        self.call, self.name, self.options, self.needs = call, name, options, needs
        self.pace, self.weight = call.function.pace, call.weight

    @property
    def node(self) -> "Task":
        """With this and `indices`, a task reads like `Rows` when it is the need of another."""
        return self

    def label(self, row: int = 0) -> str:
        return f"{self.name}#{self.serial}"

    @property
    def finished(self) -> bool:
        return self.state is DONE or self.state is FAILED

    def result_blobs(self) -> Sequence[Blob]:
        return self.value_blobs

    def drop_recipe(self) -> None:
        self.call, self.needs = None, ()

    def allow_cancelling(self) -> None:
        """Let its future be cancelled again, since no worker has started it."""
        if self.future and not self.retried:
            self.sent = False


class Stage(Node):
    """A stage is an array of tasks.

    Each row is in one of the sets `blocked`, `awaiting_lookup`, `ready`, `done` and `failed`, or else in a batch.
    """

    # Whether rows may still be added, as to a `map` with a `buffersize`.
    open = False
    # The bytes per row of its largest results so far.
    heaviest = 0.0
    # For the journal: what stands for its barrier in the keys of its rows; and, if a journal of format 1 may have each
    # row as a whole call, their key and those calls.
    barrier_tag = b""
    former_calls: tuple[FormerKey, DataColumn] | None = None

    def __init__(self, call: PackedCall, name: str, options: TaskOptions, size: int, results: RowResults) -> None:
        self.call, self.name, self.options, self.size, self.results = call, name, options, size, results
        self.pace, self.tally = Pace(), Tally(0, name)
        # Each column has its position among the arguments. `links` has those that are links, and those of `after=`.
        self.columns: Sequence[tuple[int, Column]] = ()
        self.links: Sequence[Link] = ()
        self.barrier: Barrier | None = None
        self.row_barriers: dict[int, Barrier] = {}
        self.blocked = IndexSet(0, size)
        self.awaiting_lookup, self.ready, self.done, self.failed = IndexSet(), IndexSet(), IndexSet(), IndexSet()
        # Why rows have failed. An entry may also span rows that have not.
        self.causes: IntervalMap[Causes] = IntervalMap()
        # Blocked rows that may no longer be; rows whose own barrier is shut; and rows that somebody waits for.
        self.dirty, self.held, self.urgent = IndexSet(0, size), IndexSet(), IndexSet()
        # The unfinished stages that link to this one.
        self.consumers: dict[Stage, None] = {}
        # By row: the waiters that are blocked on it, each with the indices that it needs and how far it has got.
        self.waiters: dict[int, list[tuple[Waiter, Sequence[int], int]]] = {}

    @property
    def finished(self) -> bool:
        return self.done.size + self.failed.size == self.size

    def rows_left(self) -> list[Interval]:
        return IndexSet.of([*self.done, *self.failed]).gaps(0, self.size)

    def label(self, row: int) -> str:
        return f"{self.name}[{row}]"

    def result_blobs(self) -> Sequence[Blob]:
        pages = {id(chunk.page): chunk.page for _, _, chunk in self.results.chunks}
        return [blob for page in pages.values() for blobs in page.blobs.values() for blob in blobs]

    def drop_recipe(self) -> None:
        self.call, self.columns, self.links, self.barrier, self.row_barriers = None, (), (), None, {}

    def weigh(self) -> None:
        """Estimate `weight` anew, from its own data and from the upstream results so far."""
        self.weight = sum(column.heaviest for _, column in self.columns if isinstance(column, DataColumn | Link))

    def cause_at(self, row: int) -> Cause:
        return self.causes[row].at(row)

    def rows_that_need(self, upstream: "Stage", start: int, stop: int) -> list[Interval]:
        """Return intervals that hold every row that is linked to one of these rows of `upstream`."""
        return [rows for link in self.links if link.upstream is upstream for rows in link.affected(start, stop)]

    def barrier_needs(self) -> "list[Need]":
        return [need for barrier in (self.barrier, *self.row_barriers.values()) if barrier for need in barrier.needs]


class Span(NamedTuple):
    """A span is some consecutive rows of a node. In a batch, `position` says where the first of them is."""

    node: Node
    start: int
    stop: int
    position: int = 0

    @property
    def positions(self) -> range:
        return range(self.position, self.position + self.stop - self.start)

    def part(self, first: int, last: int) -> "Span":
        """Return the rows at the positions from `first` up to `last`."""
        shift = self.start - self.position
        return Span(self.node, first + shift, last + shift, first)


# What a task can depend on.
Need = Task | Rows
# An argument that varies along a stage: given values, an index, or the results of another stage.
Column = DataColumn | LazyColumn | Index | Link

"""What the client asks of a child: the calls of a batch, with their functions and arguments.

The supervisor passes a request on unread. A batch is either some separate calls, or some rows of an array. An array has
one call, whose varying arguments come as columns.
"""

import pickle
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ..packing.leases import ResidentKey
from .batches import encode, new_record
from .cells import Cell, ClassDefinition
from .streams import TaskStream

# A position among the positional arguments, or a keyword.
Slot = int | str


class OneCell(NamedTuple):
    """The result of one task, which another depends on."""

    cell: Cell


class Cells(NamedTuple):
    """Several values: the rows of a column, or the results of an array that a task depends on."""

    cells: Sequence[Cell]
    # Whether every cell is its own value.
    plain: bool


class Earlier(NamedTuple):
    """The result of a call in the same batch."""

    position: int


# The value of a dependency. That of `Cells` is a list.
DependencyValue = OneCell | Cells | Earlier


class BoundRow(NamedTuple):
    """One row, with dependencies of its own. If it `brings_function`, the cell holds that and then the value."""

    cell: Cell
    sources: Sequence[DependencyValue]
    brings_function: bool


class Slices(NamedTuple):
    """Rows that are each a slice of `cells`."""

    cells: Sequence[Cell]
    plain: bool
    starts: Sequence[int]
    stops: Sequence[int]


class PackedRows(NamedTuple):
    """Some runs of the list in `cell`."""

    cell: Cell
    runs: Sequence[tuple[int, int]]


class LazyRows(NamedTuple):
    """Some items of the sequence in `cell`, which makes them when asked."""

    cell: Cell
    indices: range


# Neighbouring rows of a column. `Cells` has one for each row.
ColumnPart = Cells | BoundRow | Slices | PackedRows | LazyRows
# Each with its position among the arguments.
Columns = Sequence[tuple[int, Sequence[ColumnPart]]]


class Function(NamedTuple):
    """A packed function. A child keeps it loaded for later batches, under this record as its key."""

    cell: Cell
    # Whether it must be rebuilt for each task.
    single_use: bool
    # The by-value classes within it, and whether their methods share variables with it.
    classes: tuple[ClassDefinition, ...]
    shares_with_classes: bool
    worker_objects: frozenset[ResidentKey]
    # A method's object and a partial's values: the first arguments and the keywords, as a list of the two.
    bound: Cell


class Call(NamedTuple):
    """One call.

    Arguments that are atoms stand in it as they are, and the others are put in their slots on the worker.
    """

    function: Function
    # With None wherever a cell or a dependency goes.
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    # Cells of lists, each with the slots that its items fill.
    groups: Sequence[tuple[Sequence[Slot], Cell]]
    # Slots, each with the position of the source that fills it.
    direct: Sequence[tuple[Slot, int]]
    # The calls of the same batch that must have succeeded first, whether it takes their results or not.
    after: Sequence[int]
    sources: Sequence[DependencyValue]


class Backoff(NamedTuple):
    """The pickled function that gives the pause before a retry, with what it takes to number the attempts."""

    function: bytes
    retries: int
    # By position: how many retries a task has used.
    retried: Mapping[int, int]


class Request(NamedTuple):
    """All that a child needs to run one batch."""

    attempt: str
    bundles: Sequence[str]
    # The pickled `Surroundings`, and the fields of a `ChildSetup`.
    surroundings: bytes
    child_setup: tuple[Any, ...]
    # The pickled classes of the exceptions to retry, if not all; and whether a failed task's exception is its value.
    retry_on: bytes
    return_exceptions: bool
    # The fields of a `Backoff`, if the user has given a function.
    backoff: tuple[Any, ...]
    # Whether to say what each result of a batch with blobs is like, so that a second run can be compared with it.
    checksummed: bool
    # Seconds after which no further task starts.
    time_limit: float
    # Whether the supervisor is shown when each task starts, for its timeout or its rate.
    timed: bool
    # Whether the supervisor is shown each row of an array. For the quickest tasks, that would be a third of the work.
    tracked: bool
    # Results below this size travel in the reply, and others as blobs.
    inline_limit: int
    # `share` and `per_worker` objects that no task will use again.
    dropped: Sequence[ResidentKey]
    # By position: the blob with the checkpoint that a task goes on from.
    checkpoints: Mapping[int, str]
    # With a journal: the encoded `Watching`.
    watching: bytes
    # The random stream of each task. Empty if the script had no seed at any of their calls.
    streams: Sequence[TaskStream | None]
    # For a child with a copy of the project: the client's paths that the tasks' dependencies have left.
    left_files: Sequence[str]
    # For such a child: whether the kernel may report what it looks for there.
    may_trace: bool
    size: int
    # For an array: its one call is made `size` times, with the columns in the given positions.
    columns: Columns
    calls: Sequence[Call]

    def encode(self) -> bytes:
        return encode((*self[:-2], *flatten(self.columns, self.calls)))

    @classmethod
    def decode(cls, data: bytes | bytearray) -> "Request":
        *head, columns, calls = pickle.loads(data)
        return new_record(cls, (*head, *unflatten(columns, calls)))


class FailedCall(NamedTuple):
    """What it takes to make one call again. The journal keeps it, so this and the records within are a format."""

    bundles: Sequence[str]
    initializer: Cell
    # The working folder, if the workers had the client's.
    folder: str | None
    # The task's random stream, if it had one. Before format 3 there was no such field.
    stream: TaskStream | None
    columns: Columns
    call: Call

    def encode(self) -> bytes:
        return encode((*self[:-2], *flatten(self.columns, [self.call])))

    @classmethod
    def decode(cls, data: bytes) -> "FailedCall":
        bundles, initializer, folder, *stream, flat_columns, flat_calls = pickle.loads(data)
        columns, calls = unflatten(flat_columns, flat_calls)
        return cls(bundles, initializer, folder, stream[0] if stream else None, columns, calls[0])


# The numbers of these are a part of `FailedCall`'s format.
_KINDS = OneCell, Cells, Earlier, BoundRow, Slices, PackedRows, LazyRows, Function
_NUMBERS: dict[type, int] = {kind: number for number, kind in enumerate(_KINDS)}


def flatten(columns: Columns, calls: Sequence[Call]) -> tuple[Any, Any]:
    """Return the records as plain tuples, which pickle several times faster. Each starts with its class's number."""
    known: dict[int, tuple[Any, ...]] = {}

    def flat(record: tuple[Any, ...]) -> tuple[Any, ...]:
        """Give the same tuple for the same record, so that the pickle holds it once."""
        return known.get(id(record)) or known.setdefault(id(record), (_NUMBERS[type(record)], *record))

    flat_calls: list[tuple[Any, ...]] = []
    last = flat_function = None
    for function, args, kwargs, groups, direct, after, sources in calls:
        if function is not last:
            last, flat_function = function, flat(function)
        flat_sources = list(map(flat, sources)) if sources else ()
        flat_calls.append((flat_function, args, kwargs, groups, direct, after, flat_sources))
    flat_columns = []
    for position, parts in columns:
        flat_columns.append((position, list(map(flat, parts))))
    return flat_columns, flat_calls


def unflatten(flat_columns: Any, flat_calls: Any) -> tuple[Columns, list[Call]]:
    """Return the records that `flatten` was given."""
    calls = []
    for function, args, kwargs, groups, direct, after, flat_sources in flat_calls:
        sources = flat_sources and list(map(_named, flat_sources))
        calls.append(new_record(Call, (_named(function), args, kwargs, groups, direct, after, sources)))
    columns = []
    for position, parts in flat_columns:
        columns.append((position, list(map(_named, parts))))
    return columns, calls


def _named(flat: tuple[Any, ...]) -> Any:
    return new_record(_KINDS[flat[0]], flat[1:])

"""What the client asks of a child. The supervisor passes it on unread."""

import pickle
from collections.abc import Sequence
from typing import Any, NamedTuple

from ..packing.leases import ResidentKey
from .batches import encode
from .cells import Cell, Definition

# A position among the positional arguments, or a keyword.
Slot = int | str


class OneCell(NamedTuple):
    cell: Cell


class Cells(NamedTuple):
    cells: Sequence[Cell]
    # Whether every cell is its own value.
    plain: bool


class Earlier(NamedTuple):
    """The result of a call in the same batch."""

    position: int


# The value of a dependency. That of `Cells` is a list.
Source = OneCell | Cells | Earlier


class BoundRow(NamedTuple):
    """One row, with dependencies of its own."""

    cell: Cell
    sources: Sequence[Source]


class Slices(NamedTuple):
    """Rows that are each a slice of `cells`."""

    cells: Cells
    slices: Sequence[slice]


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


class Function(NamedTuple):
    cell: Cell
    # Whether it must be rebuilt for each task.
    single_use: bool
    # The by-value classes within it, and whether their methods share variables with it.
    classes: tuple[Definition, ...]
    shares_with_classes: bool
    residents: frozenset[ResidentKey]


class Call(NamedTuple):
    function: Function
    # With None wherever a cell or a dependency goes.
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    # Cells of lists, each with the slots that its items fill.
    groups: Sequence[tuple[Sequence[Slot], Cell]]
    # Slots, each with the position of the source that fills it.
    direct: Sequence[tuple[Slot, int]]
    sources: Sequence[Source]
    # The calls of the same batch that must have succeeded first, whether it takes their results or not.
    after: Sequence[int]


class Request(NamedTuple):
    attempt: str
    bundles: Sequence[str]
    # Seconds after which no further task starts.
    time_limit: float
    # Whether the supervisor is shown when each task starts, so that it can time it out.
    timed: bool
    # Whether the supervisor is shown each row of an array. For the quickest tasks, that would be a third of the work.
    tracked: bool
    # Results below this size travel in the reply, and others as blobs.
    inline_limit: int
    # `share` and `per_worker` objects that no task will use again.
    dropped: Sequence[ResidentKey]
    size: int
    calls: Sequence[Call]
    # For an array: its one call is made `size` times, with the columns in the given positions.
    columns: Sequence[tuple[int, Sequence[ColumnPart]]]

    def encode(self) -> bytes:
        # Plain tuples pickle several times faster, and there is a call for each task.
        return encode(tuple(self._replace(calls=list(map(tuple, self.calls)))))  # type: ignore[arg-type]

    @classmethod
    def decode(cls, data: bytes | bytearray) -> "Request":
        flat = cls._make(pickle.loads(data))
        return flat._replace(calls=list(map(Call._make, flat.calls)))

"""This module holds the results of a stage, which the driver writes and any thread reads.

Results stay packed, in the pages in which their batches returned them. Each row is mapped to its place on a page.
"""

import array
import pickle
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from ..blobs.spill import SpillRef
from ..blobs.store import Blob
from ..protocol.cells import Cell
from .failures import Causes
from .intervals import IndexSet, IntervalMap, intervals_of

# The most cells of a page that is cached although it is read whole.
_WORTH_CACHING = 10_000


class ErrorCells:
    """This stands in for the stored cells of rows that never ran, and whose errors are their values.

    One failure can be behind millions of such rows, so a cell is made only when it is read. That is as slow as the
    disk, and so it is kept out of the driver's thread in the same way.
    """

    on_disk = True

    def __init__(self, error_at: Callable[[int], BaseException]) -> None:
        self._error_at = error_at

    def load(self) -> "ErrorCells":
        return self

    def __getitem__(self, rows: slice) -> list[Cell]:
        return [pickle.dumps(self._error_at(row)) for row in range(rows.start, rows.stop, rows.step)]


class ResultPage(NamedTuple):
    """A result page is the list of cells that one batch returned. It is `plain` if each cell is its own value."""

    cells: SpillRef | ErrorCells
    plain: bool
    # By position, for the cells that have any.
    blobs: Mapping[int, Sequence[Blob]]
    # The number of cells, if that is known.
    size: int = 0


class ResultChunk(NamedTuple):
    """A result chunk says where some consecutive rows lie on a page."""

    page: ResultPage
    # What to add to a row to get its position on the page, and its result's id in the journal.
    shift: int
    id_shift: int

    def cells(self, rows: range) -> list[Cell]:
        """Return the cells of some of its rows. This may wait for the disk."""
        if len(rows) == self.page.size > _WORTH_CACHING and isinstance(self.page.cells, SpillRef):
            whole: list[Cell] = pickle.loads(self.page.cells.read())  # The cache would only keep these alive.
            return whole
        return self.page.cells.load()[rows.start + self.shift : rows.stop + self.shift : rows.step]


class Failed(NamedTuple):
    """This is what failed rows have in place of a result chunk. Unless the causes are their `own`, they never ran."""

    causes: Causes
    own: bool


class RowResults:
    """This says which rows of a stage have ended, and how. Hold `changed` to `put`, or to read from another thread."""

    def __init__(self, *, keep_order: bool) -> None:
        self.changed = threading.Condition()
        # The last has the rows that failed, and whose value is their exception.
        self.ended, self.failed, self.returned_exceptions = IndexSet(), IndexSet(), IndexSet()
        # An entry of either map may also span other rows of its batch, so the sets are asked first.
        self.chunks: IntervalMap[ResultChunk] = IntervalMap()
        self._failures: IntervalMap[Failed] = IntervalMap()
        # With `keep_order`: the starts and stops of intervals, in the order in which they ended.
        self.order = array.array("q")
        self._keep_order = keep_order

    def put(self, start: int, stop: int, outcome: ResultChunk | Failed) -> int:
        """End these rows, and return how many ended for the first time. The others were made again after a loss."""
        if isinstance(outcome, ResultChunk):
            self.chunks.stretch(start, stop, outcome)
        else:
            self._failures.stretch(start, stop, outcome)
            self.failed.add(start, stop)
        before = self.ended.size
        if self._keep_order:
            for rows in self.ended.gaps(start, stop):
                self.order.extend(rows)
        self.ended.add(start, stop)
        self.changed.notify_all()
        return self.ended.size - before

    def failure_at(self, row: int) -> Failed | None:
        with self.changed:
            return self._failures[row] if row in self.failed else None

    def drop(self, start: int, stop: int) -> None:
        with self.changed:
            self.chunks.remove(start, stop)

    def locate(self, indices: Sequence[int]) -> Iterator[tuple[range, ResultChunk | None]]:
        """Split `indices`, in order, into ascending ranges that each lie in one chunk, or in none."""
        ascending = (
            [indices] if isinstance(indices, range) and indices.step > 0 else [range(row, row + 1) for row in indices]
        )
        for rows in ascending:
            while rows:
                entry = self.chunks.at(rows[0])
                inside = range(rows[0], min(entry[1], rows.stop) if entry else rows[0] + 1, rows.step)
                yield inside, entry[2] if entry else None
                rows = rows[len(inside) :]

    def ids(self, indices: Sequence[int]) -> list[range]:
        """Return the journal's ids for these rows' results, as few ranges as a given sequence of ids allows."""
        found: list[range] = []
        for rows, chunk in self.locate(indices):
            assert chunk
            for first, last in intervals_of(rows):
                start = first + chunk.id_shift
                if found and found[-1].stop == start:
                    start = found.pop().start
                found.append(range(start, last + chunk.id_shift))
        return found

"""The results of an array: written by the driver, read from any thread."""

import array
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from ..blobs.shelf import Kept, Shelf
from ..blobs.store import Blob
from ..planning.causes import Causes
from ..planning.intervals import IndexSet, Run, RunMap
from ..protocol.cells import Cell


class Page(NamedTuple):
    """The pickled cells that one batch returned."""

    kept: Kept
    plain: bool
    # By position, for the cells that have any.
    blobs: Mapping[int, Sequence[Blob]]


class Chunk(NamedTuple):
    """Where some rows lie on a page."""

    page: Page
    # What to add to a row to get its position on the page, and its result's id in the journal.
    shift: int
    id_shift: int


class Failed(NamedTuple):
    causes: Causes
    # False if the rows never ran, because of these.
    own: bool


class RowResults:
    """Hold `changed` to `put`, and to read the attributes from another thread than the driver's."""

    def __init__(self, shelf: Shelf, *, keep_order: bool) -> None:
        self.changed = threading.Condition()
        self.ended, self.failed = IndexSet(), IndexSet()
        # Rows that failed, and whose value is their exception.
        self.returned_exceptions = IndexSet()
        # An entry of either map may also span other rows of its batch, so the sets are asked first.
        self.chunks: RunMap[Chunk] = RunMap()
        self._failures: RunMap[Failed] = RunMap()
        # The starts and stops of runs, in the order in which they ended.
        self.order = array.array("q")
        self._shelf, self._keep_order = shelf, keep_order

    def put(self, start: int, stop: int, outcome: Chunk | Failed) -> int:
        """Returns how many of the rows ended for the first time; the others were made again after a loss."""
        if isinstance(outcome, Chunk):
            self.chunks.stretch(start, stop, outcome)
        else:
            self._failures.stretch(start, stop, outcome)
            self.failed.add(start, stop)
        before = self.ended.size
        if self._keep_order:
            for run in self._gaps(start, stop) if self.ended.meets(start, stop) else [(start, stop)]:
                self.order.extend(run)
        self.ended.add(start, stop)
        self.changed.notify_all()
        return self.ended.size - before

    def _gaps(self, start: int, stop: int) -> Iterator[Run]:
        for low, high in [*self.ended.within(start, stop), (stop, stop)]:
            if start < low:
                yield start, low
            start = high

    def failure_at(self, row: int) -> Failed | None:
        with self.changed:
            entry = self._failures.at(row) if row in self.failed else None
        return entry[2] if entry else None

    def drop(self, start: int, stop: int) -> None:
        with self.changed:
            self.chunks.remove(start, stop)

    def wait(self, condition: Callable[[], object], deadline: float | None) -> None:
        with self.changed:
            if not self.changed.wait_for(condition, None if deadline is None else deadline - time.monotonic()):
                raise TimeoutError

    def cells(self, rows: range, chunk: Chunk) -> list[Cell]:
        """It may read the disk."""
        cells: list[Cell] = self._shelf.load(chunk.page.kept)
        return cells[rows.start + chunk.shift : rows.stop + chunk.shift : rows.step]

    def pieces(self, indices: Sequence[int]) -> Iterator[tuple[range, Chunk | None]]:
        """Split `indices`, in order, into ascending ranges that each lie in one chunk, or in none."""
        if not (isinstance(indices, range) and indices.step > 0):
            for row in indices:
                entry = self.chunks.at(row)
                yield range(row, row + 1), entry[2] if entry else None
            return
        while indices:
            entry = self.chunks.at(indices[0])
            inside = range(indices[0], min(entry[1], indices.stop) if entry else indices[0] + 1, indices.step)
            yield inside, entry[2] if entry else None
            indices = indices[len(inside) :]

    def ids(self, indices: Sequence[int]) -> list[range]:
        """The journal's ids for these rows' results, as few ranges as a given sequence of ids allows."""
        found: list[range] = []
        for rows, chunk in self.pieces(indices):
            assert chunk
            first = rows.start + chunk.id_shift
            runs = [(first, first + len(rows))]
            if rows.step > 1:
                runs = [(row + chunk.id_shift, row + chunk.id_shift + 1) for row in rows]
            for start, stop in runs:
                if found and found[-1].stop == start:
                    start = found.pop().start
                found.append(range(start, stop))
        return found

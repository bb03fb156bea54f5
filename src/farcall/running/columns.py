"""The arguments that vary along an array. Each kind knows its part of a batch, and its part of a journal key."""

import abc
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from ..planning.expressions import Index
from ..planning.intervals import Run, RunMap
from ..planning.nodes import Link
from ..storage.blobs import Blob
from ..storage.shelf import Kept, Shelf, unhold
from ..worker import requests
from ..worker.cells import Cell
from .gathering import Gatherer, result_ids
from .work import Input


class Column(abc.ABC):
    # Tells apart, in a key, a value from the id of a result.
    kind: object = "values"
    size: int

    @abc.abstractmethod
    def parts(self, runs: Sequence[Run], gatherer: Gatherer) -> requests.Column: ...

    @abc.abstractmethod
    def tags(self, start: int, stop: int) -> Sequence[Any]: ...

    def weight(self) -> float:
        """Bytes per row, roughly."""
        return 0


class IndexColumn(Column):
    def __init__(self, index: Index) -> None:
        self.size, self._index = index.size, index

    def parts(self, runs: Sequence[Run], gatherer: Gatherer) -> requests.Column:
        return [(requests.PLAIN, self._index.values(*run)) for run in runs]

    def tags(self, start: int, stop: int) -> Sequence[Any]:
        return self._index.values(start, stop)


class LazyColumn(Column):
    """A sequence that is far smaller than its items, such as a parameter grid. Workers get it whole and index it."""

    def __init__(self, size: int, cell: Cell, blobs: Sequence[Blob], fingerprint: bytes) -> None:
        self.size, self._cell, self._blobs, self.kind = size, cell, blobs, fingerprint

    def parts(self, runs: Sequence[Run], gatherer: Gatherer) -> requests.Column:
        gatherer.require(self._blobs)
        return [(requests.ITEMS, (self._cell, range(*run))) for run in runs]

    def tags(self, start: int, stop: int) -> Sequence[Any]:
        return range(start, stop)


class LinkColumn(Column):
    def __init__(self, link: Link) -> None:
        self.size, self.link = link.start.size, link
        self.kind = "result" if link.stop is None else "results"

    def parts(self, runs: Sequence[Run], gatherer: Gatherer) -> requests.Column:
        link = self.link
        if link.stop is not None:
            return [(requests.SLICES, self._slices(link.windows(*run), gatherer)) for run in runs]
        gathered = (gatherer.rows(link.upstream, link.start.values(*run)) for run in runs)
        return [(requests.PLAIN if plain else requests.CELLS, cells) for cells, plain in gathered]

    def _slices(self, windows: list[range], gatherer: Gatherer) -> tuple[list[Cell], bool, list[slice]]:
        """Windows that overlap, as running sums do, share their cells."""
        cells: list[Cell] = []
        slices = []
        all_plain = True
        # The rows at the end of `cells`.
        tail = range(0)
        for window in windows:
            if not (window.step == 1 and tail and tail.start <= window.start <= tail.stop):
                tail = range(window.start, window.start)
            first = len(cells) - len(tail) + window.start - tail.start
            new, plain = gatherer.rows(self.link.upstream, range(tail.stop, window.stop, window.step))
            cells += new
            all_plain &= plain
            tail = range(tail.start, max(tail.stop, window.stop)) if window.step == 1 else range(0)
            slices.append(slice(first, first + len(window)))
        return cells, all_plain, slices

    def tags(self, start: int, stop: int) -> Sequence[Any]:
        link, results = self.link, self.link.upstream.work.results
        if link.stop is not None:
            return [result_ids(results.ids(window)) for window in link.windows(start, stop)]
        ids: list[range] = results.ids(link.start.values(start, stop))
        return ids[0] if len(ids) == 1 else list(itertools.chain.from_iterable(ids))

    def weight(self) -> float:
        link = self.link
        rows = 1.0
        if link.stop is not None and self.size:
            low, high = link.hull(0, self.size)
            sliding = link.step == 1 and link.start.direction in (0, 1)
            rows = max(1, (high - low) / self.size if sliding else (link.stop - link.start).bounds(0, self.size)[1])
        return rows * max(4.0, float(link.upstream.work.heaviest))


class Piece(NamedTuple):
    """Neighbouring rows of a `DataColumn`."""

    first: int
    stop: int
    # ROWS: one cell, on the shelf, of a list. CELLS: a kept list of cells. BOUND: one row's cell and inputs.
    kind: int
    content: Any
    blobs: Sequence[Blob]
    weight: float
    # A kept list, with a journal.
    tags: Kept | None

    @property
    def inputs(self) -> Sequence[Input]:
        inputs: Sequence[Input] = self.content[1] if self.kind == requests.BOUND else ()
        return inputs


class DataColumn(Column):
    """Values that were packed when they were given."""

    def __init__(self, shelf: Shelf, pieces: Sequence[Piece] = ()) -> None:
        self._shelf = shelf
        self.pieces: RunMap[Piece] = RunMap()
        self.size, self._heaviest = 0, 0.0
        self.extend(pieces)

    def extend(self, pieces: Sequence[Piece]) -> None:
        for piece in pieces:
            self.pieces.put(piece.first, piece.stop, piece)
            self.size, self._heaviest = piece.stop, max(self._heaviest, piece.weight)

    def parts(self, runs: Sequence[Run], gatherer: Gatherer) -> requests.Column:
        parts: list[requests.Part] = []
        previous = None
        for start, stop in runs:
            for piece, low, high in self._within(start, stop):
                if piece.kind == requests.CELLS:
                    cells = self._shelf.load_list(piece.content)[low:high]
                    gatherer.require_cells(cells if piece.blobs else ())
                    parts.append((requests.CELLS, cells))
                elif piece.kind == requests.BOUND:
                    gatherer.require(piece.blobs)
                    parts.append((requests.BOUND, [(unhold(piece.content[0]), gatherer.inputs(piece.inputs))]))
                elif piece is previous:
                    parts[-1][1][1].append((low, high))
                else:
                    gatherer.require(piece.blobs)
                    parts.append((requests.ROWS, (unhold(piece.content), [(low, high)])))
                previous = piece
        return parts

    def tags(self, start: int, stop: int) -> Sequence[Any]:
        tags: list[Any] = []
        for piece, low, high in self._within(start, stop):
            assert piece.tags
            own = self._shelf.load_list(piece.tags)[low:high]
            tags += [(own[0], *[(result_ids(need), many) for need, many in piece.inputs])] if piece.inputs else own
        return tags

    def weight(self) -> float:
        return self._heaviest

    def _within(self, start: int, stop: int) -> list[tuple[Piece, int, int]]:
        found = self.pieces.overlapping(start, stop)
        return [(piece, max(low, start) - piece.first, min(high, stop) - piece.first) for low, high, piece in found]

"""Collects the results and blobs that one batch needs.

The driver only looks things up. What it gets are readers, which may take the disk, and are safe in any thread.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Generic, TypeVar

from ..blobs.shelf import Held, HeldCell, Kept, Shelf, unhold
from ..blobs.store import Blob
from ..planning.expressions import Index
from ..planning.intervals import IndexSet, Run
from ..planning.nodes import State, Task
from ..planning.pacing import MOST_BYTES
from ..protocol.cells import Cell, inline_size
from ..protocol.requests import (
    BoundRow,
    Call,
    Cells,
    ColumnPart,
    Earlier,
    LazyRows,
    OneCell,
    PackedRows,
    Slices,
    Source,
)
from ..work.nodes import (
    CallNode,
    Column,
    DataColumn,
    Form,
    Input,
    LazyColumn,
    PackedCall,
    Piece,
    StageNode,
    Work,
    WorkLink,
)
from ..work.results import Chunk, RowResults

T = TypeVar("T")
Read = Callable[[], T]

# What a result on the engine is taken to add to a batch.
_BLOB_WEIGHT = 1 << 20
# Much quicker than calling a named tuple's class.
_new = tuple.__new__


class Gatherer:
    """Notes results that are gone, freed or lost. Unless it is `complete`, its readers must not be called."""

    def __init__(self, shelf: Shelf) -> None:
        self._shelf = shelf
        self.blobs: dict[Blob, None] = {}
        self.gone_tasks: dict[CallNode, None] = {}
        self.gone_rows: dict[StageNode, IndexSet] = {}
        self.reads_disk = False
        # Among the inputs, those that may one day be made again.
        self.inputs_at_risk: list[tuple[Work, range]] = []
        # Bytes of upstream results so far, roughly.
        self._weight = 0.0
        self._tasks: dict[CallNode, Read[OneCell]] = {}
        self._rows: dict[tuple[StageNode, range], Read[Cells]] = {}

    @property
    def complete(self) -> bool:
        return not (self.gone_tasks or self.gone_rows)

    @property
    def can_be_completed(self) -> bool:
        """Whether none of what is gone has failed since."""
        rows_failed = any(stage.failed.meets(*run) for stage, rows in self.gone_rows.items() for run in rows)
        return not rows_failed and not any(task.cause for task in self.gone_tasks)

    def require(self, blobs: Iterable[Blob]) -> bool:
        """Returns whether none is lost."""
        present = True
        for blob in blobs:
            self.blobs[blob] = None
            present &= not blob.lost
        return present

    def tasks(self, tasks: Sequence[CallNode]) -> list[Call | Read[Call]]:
        """As many of the tasks as their inputs leave room for. Those with nothing to read need no reader."""
        calls: list[Call | Read[Call]] = []
        earlier: dict[CallNode, int] = {}
        for task in tasks:
            call = task.work.call
            after: tuple[int, ...] = ()
            assert call
            for need in task.needs:
                if not isinstance(need, Task):
                    continue
                if need in earlier:
                    after = (*after, earlier[need])
                    self.inputs_at_risk.append((need.work, range(1)))
                elif need.state is not State.DONE:
                    self.gone_tasks[need] = None
            if task.dependents:
                earlier[task] = len(calls)
            if not (call.groups or call.blobs or call.function.blobs) and len(after) == len(task.needs):
                sources = [_new(Earlier, (position,)) for position in after[: len(call.inputs)]] if after else ()
                fields = call.function.function, call.args, call.kwargs, (), call.direct, after, sources
                calls.append(_new(Call, fields))
                continue
            calls.append(self.call(call, earlier, after))
            if self._weight > MOST_BYTES:
                break
        return calls

    def call(self, call: PackedCall, earlier: Mapping[CallNode, int] = {}, after: Sequence[int] = ()) -> Read[Call]:
        if call.blobs or call.function.blobs:
            self.require((*call.blobs, *call.function.blobs))
        for _, held in call.groups:
            self._note(held)
        return functools.partial(_read_call, call, self.sources(call.inputs, earlier) if call.inputs else (), after)

    def column(self, column: Column, runs: Sequence[Run]) -> list[Read[ColumnPart]]:
        if isinstance(column, Index):
            return [functools.partial(Cells, column.values(*run), True) for run in runs]
        if isinstance(column, LazyColumn):
            self.require(column.blobs)
            return [functools.partial(LazyRows, column.cell, range(*run)) for run in runs]
        if isinstance(column, DataColumn):
            return self._pieces(column, runs)
        if column.stop is None:
            return [self.rows(column.upstream, column.start.values(*run)) for run in runs]
        return [self._slices(column, run) for run in runs]

    def rows(self, stage: StageNode, indices: Sequence[int]) -> Read[Cells]:
        if isinstance(indices, range) and (stage, indices) in self._rows:
            return self._rows[stage, indices]
        read = self._read_rows(stage, [indices])
        if isinstance(indices, range):
            read = self._rows[stage, indices] = _Once(read)
        return read

    def _read_rows(self, stage: StageNode, groups: Iterable[Sequence[int]]) -> Read[Cells]:
        results = stage.work.results
        found: list[tuple[range, Chunk]] = []
        for rows, chunk in itertools.chain.from_iterable(map(results.pieces, groups)):
            gone: Iterable[int] = rows
            if chunk:
                found.append((rows, chunk))
                if stage.work.checksums:
                    self.inputs_at_risk.append((stage.work, rows))
                self._note(chunk.page.kept)
                blobs = chunk.page.blobs
                gone = [row for row in rows if not self.require(blobs.get(row + chunk.shift, ()))] if blobs else ()
            for row in gone:
                self.gone_rows.setdefault(stage, IndexSet()).add(row, row + 1)
            self._weight += len(rows) * stage.work.heaviest
        return functools.partial(_read_chunks, results, found)

    def _slices(self, link: WorkLink, run: Run) -> Read[Slices]:
        """Windows that overlap, as running sums do, share their cells."""
        assert link.stop is not None
        starts, stops = link.start.values(*run), link.stop.values(*run)
        if link.step == 1 and isinstance(starts, range) and isinstance(stops, range) and _slide(starts, stops):
            groups = [range(*link.hull(*run))]
            starts, stops = (_less(bounds, groups[0].start) for bounds in (starts, stops))
        else:
            groups, starts, stops = _merged(link.windows(*run))
        read = self._read_rows(link.upstream, groups)
        return lambda: Slices(*read(), starts, stops)

    def _pieces(self, column: DataColumn, runs: Sequence[Run]) -> list[Read[ColumnPart]]:
        parts: list[Read[ColumnPart]] = []
        previous = None
        wanted: list[Run] = []
        for piece, low, high in (found for run in runs for found in column.within(*run)):
            self._note(piece.content)
            for blobs in piece.blobs[low:high] if piece.form is Form.APART else piece.blobs:
                self.require(blobs)
            if piece.form is Form.APART:
                parts.append(functools.partial(_read_cells, self._shelf, piece.content, slice(low, high)))
            elif piece.form is not Form.TOGETHER:
                parts.append(functools.partial(_read_bound_row, piece, self.sources(piece.inputs)))
            elif piece is previous:
                wanted.append((low, high))
            else:
                wanted = [(low, high)]
                parts.append(functools.partial(_read_packed_rows, piece.content, wanted))
            previous = piece
        return parts

    def sources(self, inputs: Sequence[Input], earlier: Mapping[CallNode, int] = {}) -> list[Read[Source]]:
        sources: list[Read[Source]] = []
        for need, many in inputs:
            if isinstance(need, Task):
                sources.append(functools.partial(Earlier, earlier[need]) if need in earlier else self._task(need))
            else:
                sources.append(self.rows(*need) if many else functools.partial(_read_one, self.rows(*need)))
        return sources

    def _task(self, task: CallNode) -> Read[OneCell]:
        if task not in self._tasks:
            work = task.work
            if task.state is not State.DONE or work.freed or not self.require(work.value_blobs):
                self.gone_tasks[task] = None
            if work.checksums:
                self.inputs_at_risk.append((work, range(1)))
            held = work.value
            self._note(held)
            self._tasks[task] = _Once(lambda: OneCell(unhold(held)))
            self._weight += held.kept.size if type(held) is HeldCell else inline_size(held)
            self._weight += len(work.value_blobs) * _BLOB_WEIGHT
        return self._tasks[task]

    def _note(self, held: Held | Kept) -> None:
        kept = held.kept if type(held) is HeldCell else held
        self.reads_disk |= type(kept) is Kept and kept.on_disk


class _Once(Generic[T]):
    """Gives the same object to all who ask, so that the batch's pickle holds it once."""

    __slots__ = ("_read", "_values")

    def __init__(self, read: Read[T]) -> None:
        self._read = read
        self._values: list[T] = []

    def __call__(self) -> T:
        if not self._values:
            self._values.append(self._read())
        return self._values[0]


def _slide(starts: range, stops: range) -> bool:
    """Whether the windows move up and leave no gap."""
    return 0 < starts.step <= stops.step and starts.start + starts.step <= stops.start


def _less(bounds: range, shift: int) -> Sequence[int]:
    """Not below 0."""
    shifted = range(bounds.start - shift, bounds.stop - shift, bounds.step)
    return shifted if shifted.start >= 0 else [bound if bound > 0 else 0 for bound in shifted]


def _merged(windows: Iterable[range]) -> tuple[list[range], list[int], list[int]]:
    """The upstream rows to send, and where each window starts and stops among them."""
    groups: list[range] = []
    before, starts, stops = 0, [], []
    for window in windows:
        last = groups[-1] if groups else range(0)
        if window.step == 1 and last and last.start <= window.start <= last.stop:
            groups[-1] = range(last.start, max(last.stop, window.stop))
        else:
            before += len(last)
            groups.append(window)
        starts.append(before + window.start - groups[-1].start)
        stops.append(starts[-1] + len(window))
    return groups, starts, stops


def _read_call(call: PackedCall, sources: Sequence[Read[Source]], after: Sequence[int]) -> Call:
    groups = call.groups and [(slots, unhold(held)) for slots, held in call.groups]
    found = [read() for read in sources] if sources else ()
    return Call(call.function.function, call.args, call.kwargs, groups, call.direct, after, found)


def _read_chunks(results: RowResults, found: Sequence[tuple[range, Chunk]]) -> Cells:
    cells: list[Cell] = []
    for rows, chunk in found:
        cells += results.cells(rows, chunk)
    return Cells(cells, all(chunk.page.plain for _, chunk in found))


def _read_one(rows: Read[Cells]) -> OneCell:
    return OneCell(rows().cells[0])


def _read_cells(shelf: Shelf, kept: Kept, rows: slice) -> Cells:
    return Cells(shelf.load(kept)[rows], False)


def _read_bound_row(piece: Piece, sources: Sequence[Read[Source]]) -> BoundRow:
    return BoundRow(unhold(piece.content), [read() for read in sources], piece.form is Form.WITH_FUNCTION)


def _read_packed_rows(held: Held, runs: Sequence[Run]) -> PackedRows:
    return PackedRows(unhold(held), runs)

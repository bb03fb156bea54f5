"""This module collects the arguments, upstream results and blobs that one batch needs.

The driver only looks them up, since they may be on the disk. What it gets are *readers*: functions that return a part
of the request, and that are safe in any thread.
"""

import collections
import functools
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

from ..blobs.spill import CellOrRef, CellRef, SpillRef, load_cell
from ..blobs.store import Blob
from ..planning.pacing import MOST_BYTES
from ..protocol.batches import new_record
from ..protocol.cells import Cell, inline_size
from ..protocol.requests import (
    BoundRow,
    Call,
    Cells,
    ColumnPart,
    DependencyValue,
    Earlier,
    LazyRows,
    OneCell,
    PackedRows,
    Slices,
)
from ..protocol.streams import TaskStream
from ..work.calls import LazyColumn
from ..work.expressions import Index
from ..work.intervals import IndexSet, Interval
from ..work.nodes import (
    ArgumentChunk,
    ChunkKind,
    Column,
    DataColumn,
    Input,
    Link,
    Need,
    Node,
    PackedCall,
    Rows,
    Span,
    Stage,
    State,
    Task,
)
from ..work.results import ResultChunk

T = TypeVar("T")
Read = Callable[[], T]

# What a result on the engine is taken to add to a batch.
_BLOB_WEIGHT = 1 << 20


class Inputs:
    """These are all that some tasks are given. They stay readable after the tasks' nodes have let go of them.

    They are those of some rows of a stage, or of as many calls of `submit` as their sizes leave room for. If some
    upstream results turn out to be `gone`, they must not be read. Given `needs`, it only looks for those.
    """

    # A call for each task; or one for all rows, with the columns that vary by row, each with its position.
    calls: Sequence[Call | Read[Call]] = ()
    columns: Sequence[tuple[int, Sequence[Read[ColumnPart]]]] = ()
    # The tasks' random streams, if any has one.
    streams: Sequence[TaskStream | None] = ()

    def __init__(self, spans: Sequence[Span] = (), needs: Sequence[Need] = ()) -> None:
        # The upstream rows whose results were freed or lost; and those that are there, but may one day be made again.
        self.gone: dict[Node, IndexSet] = collections.defaultdict(IndexSet)
        self.at_risk: list[tuple[Node, range]] = []
        self.blobs: dict[Blob, None] = {}
        # The number of tasks; whether any reader takes the disk; and the bytes of upstream results so far, roughly.
        self.size, self.reads_disk, self._weight = 0, False, 0.0
        # Each upstream result has one reader, which gives one object, so that the batch's pickle holds it once.
        self._readers: dict[Need, Read[Any]] = {}
        if needs:
            self._sources([Input(need) for need in needs])
        elif isinstance(stage := spans[0].node, Stage):
            self._gather_rows(stage, [(start, stop) for _, start, stop, _ in spans])
        else:
            self._gather_calls(spans)
        self._readers.clear()

    def read(self) -> tuple[list[Call], list[tuple[int, list[ColumnPart]]]]:
        calls = [call if isinstance(call, Call) else call() for call in self.calls]
        return calls, [(position, [read() for read in parts]) for position, parts in self.columns]

    def _gather_rows(self, stage: Stage, intervals: Sequence[Interval]) -> None:
        assert stage.call
        self.calls, self.size = [self._call(stage.call)], sum([stop - start for start, stop in intervals])
        self.columns = [(position, self._column(column, intervals)) for position, column in stage.columns]
        if stage.streams:
            self.streams = [stream for rows in intervals for stream in stage.streams.of_rows(range(*rows))]

    def _gather_calls(self, spans: Sequence[Span]) -> None:
        """Gather calls of `submit`. This is a hot loop, so those that have nothing to read get no reader."""
        calls: list[Call | Read[Call]] = []
        earlier: dict[Node, int] = {}
        for task, _, _, _ in spans:
            assert isinstance(task, Task) and task.call
            call = task.call
            # The positions of the tasks in this batch that it must come after.
            after: tuple[int, ...] = ()
            for need in task.needs:
                if need.node in earlier:
                    after = (*after, earlier[need.node])
                    self.at_risk.append((need.node, range(1)))
                elif isinstance(need, Task) and need.state is not State.DONE:
                    self.gone[need].add(0, 1)
            if task.dependents:
                earlier[task] = len(calls)
            if not (call.groups or call.blobs or call.function.blobs) and len(after) == len(task.needs):
                sources = [new_record(Earlier, (position,)) for position in after[: len(call.inputs)]] if after else ()
                calls.append(
                    new_record(Call, (call.function.function, call.args, call.kwargs, (), call.direct, after, sources))
                )
                continue
            calls.append(self._call(call, earlier, after))
            if self._weight > MOST_BYTES:
                break
        self.calls, self.size = calls, len(calls)
        if any(each := [span.node.streams for span in spans[: len(calls)]]):
            self.streams = [streams.of_rows((0,))[0] if streams else None for streams in each]

    def _call(self, call: PackedCall, earlier: Mapping[Node, int] = {}, after: Sequence[int] = ()) -> Read[Call]:
        self._require((*call.blobs, *call.function.blobs))
        for _, kept in call.groups:
            self._note_where(kept)
        return functools.partial(_read_call, call, self._sources(call.inputs, earlier), after)

    def _sources(self, inputs: Sequence[Input], earlier: Mapping[Node, int] = {}) -> list[Read[DependencyValue]]:
        """Return readers of upstream results. `earlier` has the positions of the tasks that run in the same batch."""
        sources: list[Read[DependencyValue]] = []
        for need, many in inputs:
            if isinstance(need, Task):
                sources.append(functools.partial(Earlier, earlier[need]) if need in earlier else self._value_of(need))
            else:
                sources.append(self._cells_of(*need) if many else functools.partial(_read_one, self._cells_of(*need)))
        return sources

    def _column(self, column: Column, intervals: Sequence[Interval]) -> list[Read[ColumnPart]]:
        if isinstance(column, Index):
            return [functools.partial(Cells, column.values(*rows), True) for rows in intervals]
        if isinstance(column, LazyColumn):
            self._require(column.blobs)
            return [functools.partial(LazyRows, column.cell, range(*rows)) for rows in intervals]
        if isinstance(column, DataColumn):
            return self._chunks(column, intervals)
        if column.stop is None:
            return [self._cells_of(column.upstream, column.start.values(*rows)) for rows in intervals]
        return [self._slices(column, rows) for rows in intervals]

    def _chunks(self, column: DataColumn, intervals: Sequence[Interval]) -> list[Read[ColumnPart]]:
        parts: list[Read[ColumnPart]] = []
        previous = None
        # The rows that are wanted of the latest chunk that is packed whole. It is sent once for all of them.
        wanted: list[Interval] = []
        for chunk, low, high in (found for rows in intervals for found in column.within(*rows)):
            self._note_where(chunk.content)
            self._require(itertools.chain(*(chunk.blobs[low:high] if chunk.kind is ChunkKind.APART else chunk.blobs)))
            if chunk.kind is ChunkKind.APART:
                parts.append(functools.partial(_read_cells, chunk.content, slice(low, high)))
            elif chunk.kind is not ChunkKind.TOGETHER:
                parts.append(functools.partial(_read_bound_row, chunk, self._sources(chunk.inputs)))
            elif chunk is previous:
                wanted.append((low, high))
            else:
                wanted = [(low, high)]
                parts.append(functools.partial(_read_packed_rows, chunk.content, wanted))
            previous = chunk
        return parts

    def _slices(self, link: Link, rows: Interval) -> Read[Slices]:
        """Return a reader of each row's slice. Slices that overlap, as running sums do, share their cells."""
        assert link.stop is not None
        starts, stops = link.start.values(*rows), link.stop.values(*rows)
        if link.step == 1 and isinstance(starts, range) and isinstance(stops, range) and _slide(starts, stops):
            groups = [range(*link.hull(*rows))]
            starts, stops = (_counted_from(groups[0].start, bounds) for bounds in (starts, stops))
        else:
            groups, starts, stops = _merged(link.windows(*rows))
        read = self._read_groups(link.upstream, groups)
        return lambda: Slices(*read(), starts, stops)

    def _cells_of(self, stage: Stage, indices: Sequence[int]) -> Read[Cells]:
        if not isinstance(indices, range):
            return self._read_groups(stage, [indices])
        if (need := Rows(stage, indices)) not in self._readers:
            self._readers[need] = _once(self._read_groups(stage, [indices]))
        return self._readers[need]

    def _read_groups(self, stage: Stage, groups: Iterable[Sequence[int]]) -> Read[Cells]:
        found: list[tuple[range, ResultChunk]] = []
        for rows, chunk in itertools.chain.from_iterable(map(stage.results.locate, groups)):
            gone: Iterable[int] = rows
            if chunk:
                found.append((rows, chunk))
                if stage.checksums:
                    self.at_risk.append((stage, rows))
                self.reads_disk |= chunk.page.cells.on_disk
                blobs = chunk.page.blobs
                gone = [row for row in rows if not self._require(blobs.get(row + chunk.shift, ()))] if blobs else ()
            for row in gone:
                self.gone[stage].add(row, row + 1)
            self._weight += len(rows) * stage.heaviest
        return functools.partial(_read_chunks, found)

    def _value_of(self, task: Task) -> Read[OneCell]:
        if task not in self._readers:
            if task.state is not State.DONE or task.freed or not self._require(task.value_blobs):
                self.gone[task].add(0, 1)
            if task.checksums:
                self.at_risk.append((task, range(1)))
            self._note_where(kept := task.value)
            self._readers[task] = _once(lambda: OneCell(load_cell(kept)))
            self._weight += kept.ref.size if type(kept) is CellRef else inline_size(kept)
            self._weight += len(task.value_blobs) * _BLOB_WEIGHT
        return self._readers[task]

    def _require(self, blobs: Iterable[Blob]) -> bool:
        """Have blobs go with the batch, and say whether none of them is lost."""
        self.blobs |= (required := dict.fromkeys(blobs))
        return not any(blob.lost for blob in required)

    def _note_where(self, kept: CellOrRef | SpillRef) -> None:
        ref = kept.ref if type(kept) is CellRef else kept
        self.reads_disk |= type(ref) is SpillRef and ref.on_disk


def _once(read: Read[T]) -> Read[T]:
    """Return a reader that reads only the first time. `functools.cache` takes many times as long to set up."""
    values: list[T] = []

    def read_once() -> T:
        if not values:
            values.append(read())
        return values[0]

    return read_once


def _slide(starts: range, stops: range) -> bool:
    """Say whether slices move up and leave no gap."""
    return 0 < starts.step <= stops.step and starts.start + starts.step <= stops.start


def _counted_from(first: int, bounds: range) -> Sequence[int]:
    """Return the bounds of slices as positions among the rows from `first` on. One before that counts as 0."""
    shifted = range(bounds.start - first, bounds.stop - first, bounds.step)
    return shifted if shifted.start >= 0 else [bound if bound > 0 else 0 for bound in shifted]


def _merged(windows: Iterable[range]) -> tuple[list[range], list[int], list[int]]:
    """Return the upstream rows to send, and where each slice starts and stops among them."""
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


def _read_call(call: PackedCall, sources: Sequence[Read[DependencyValue]], after: Sequence[int]) -> Call:
    groups = call.groups and [(slots, load_cell(kept)) for slots, kept in call.groups]
    found = [read() for read in sources] if sources else ()
    return Call(call.function.function, call.args, call.kwargs, groups, call.direct, after, found)


def _read_chunks(found: Sequence[tuple[range, ResultChunk]]) -> Cells:
    cells: list[Cell] = []
    for rows, chunk in found:
        cells += chunk.cells(rows)
    return Cells(cells, all(chunk.page.plain for _, chunk in found))


def _read_one(rows: Read[Cells]) -> OneCell:
    return OneCell(rows().cells[0])


def _read_cells(ref: SpillRef, rows: slice) -> Cells:
    return Cells(ref.load()[rows], False)


def _read_bound_row(chunk: ArgumentChunk, sources: Sequence[Read[DependencyValue]]) -> BoundRow:
    return BoundRow(load_cell(chunk.content), [read() for read in sources], chunk.kind is ChunkKind.WITH_FUNCTION)


def _read_packed_rows(kept: CellOrRef, intervals: Sequence[Interval]) -> PackedRows:
    return PackedRows(load_cell(kept), intervals)

"""A call's key is its family and its tags: its own arguments, and the ids of the results that it needs.

Tags are looked up in the driver's thread, and read, which may take the disk, in another.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import xxhash

from ..blobs.shelf import Kept, Shelf
from ..keys.calls import digest
from ..planning.expressions import Index
from ..planning.nodes import Link, Task
from ..work.nodes import CallNode, Column, DataColumn, LazyColumn, Need, StageNode
from .recall import Tags


def stage_family(stage: StageNode) -> bytes:
    """What all rows have in common."""
    call = stage.work.call
    assert call
    columns = stage.work.columns
    shape = (
        [(position - call.shift_in_key, _kind(column)) for position, column in columns],
        len(stage.links),
        bool(stage.gate),
    )
    return digest(call.function.key, call.key, shape)


def task_tags(tasks: Sequence[CallNode]) -> Tags:
    return [[(task.work.call and task.work.call.key, *map(_ids_of, task.needs)) for task in tasks]]


def stage_tags(stage: StageNode, start: int, stop: int, shelf: Shelf) -> Callable[[], Tags]:
    columns = [column for _, column in stage.work.columns]
    columns += stage.links[sum(isinstance(column, Link) for column in columns) :]  # Those of `after=`.
    readers = [_column_tags(column, start, stop, shelf) for column in columns]
    if stage.gate:
        tag = stage.work.gate_tag = stage.work.gate_tag or digest(*map(_ids_of, stage.gate.needs))
        readers.append(lambda: [tag] * (stop - start))
    return lambda: [read() for read in readers]


def _kind(column: Column) -> object:
    """Tells a value from the id of a result."""
    if isinstance(column, Link):
        return "result" if column.stop is None else "results"
    return column.key if isinstance(column, LazyColumn) else "values"


def _column_tags(column: Column, start: int, stop: int, shelf: Shelf) -> Callable[[], Sequence[Any]]:
    if isinstance(column, Index):
        return functools.partial(column.values, start, stop)
    if isinstance(column, LazyColumn):
        return functools.partial(range, start, stop)
    if isinstance(column, DataColumn):
        pieces = [
            (piece.tags, slice(low, high), [(_ids_of(need), many) for need, many in piece.inputs])
            for piece, low, high in column.within(start, stop)
        ]
        return functools.partial(_read_pieces, pieces, shelf)
    results = column.upstream.work.results
    if column.stop is not None:
        windows = list(map(results.ids, column.windows(start, stop)))
        return lambda: list(map(_digest_of_ids, windows))
    ids = results.ids(column.start.values(start, stop))
    return lambda: ids[0] if len(ids) == 1 else list(itertools.chain.from_iterable(ids))


def _read_pieces(pieces: Sequence[tuple[Kept | None, slice, Sequence[object]]], shelf: Shelf) -> list[Any]:
    tags: list[Any] = []
    for kept, rows, inputs in pieces:
        assert kept
        own = shelf.load(kept)[rows]
        tags += [(own[0], *inputs)] if inputs else own
    return tags


def _ids_of(need: Need) -> int | bytes:
    return need.work.result_id if isinstance(need, Task) else _digest_of_ids(need.work.results.ids(need.indices))


def _digest_of_ids(ids: list[range]) -> bytes:
    return xxhash.xxh3_128_digest(repr(ids).encode())

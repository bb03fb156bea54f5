"""This module gives nodes their keys: a family, and for each row tags, which are its arguments and the ids of its
needs.

Tags are looked up in the driver's thread, and read, which may take the disk, in another.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import xxhash

from ..blobs.spill import SpillRef
from ..keys.calls import digest
from ..keys.without_code import joined, without_code
from ..work.calls import FormerKey, LazyColumn
from ..work.expressions import Index
from ..work.nodes import Column, DataColumn, FormerPlace, Link, Need, Span, Stage, Task
from .result_index import Tags


def stage_family(stage: Stage, former: FormerKey | None = None, calls: DataColumn | None = None) -> bytes:
    """Return what all rows have in common: now, or under a `former` key, as whole `calls` if those are given."""
    call = stage.call
    assert call
    columns = [(0, calls)] if calls else stage.columns
    kinds = [(position + (former.shift if former else 0), _kind(column, former)) for position, column in columns]
    needs = len(stage.links), bool(_common_needs(stage, calls))
    if former:
        return digest(former.function, former.call, (kinds, *needs))
    parts = call.function.key, call.key, tuple(kinds), needs
    return joined(digest(*parts), digest(*without_code(parts)))


def task_tags(tasks: Sequence[Task]) -> Tags:
    return [[(task.call and task.call.key, *map(_ids_of, task.needs)) for task in tasks]]


def former_task_tags(task: Task, former: FormerPlace) -> Tags:
    return [[(former.key.call, *map(_ids_of, task.needs))]]


def stage_tags(stage: Stage, start: int, stop: int, former: FormerPlace | None = None) -> Callable[[], Tags]:
    calls = former and former.calls
    columns: list[Column] = [calls] if calls else [column for _, column in stage.columns]
    columns += stage.links[sum(isinstance(column, Link) for column in columns) :]  # Those of `after=`.
    readers = [_column_tags(column, start, stop, former.key if former else None) for column in columns]
    if calls and (needs := _common_needs(stage, calls)):
        tag = digest(*map(_ids_of, needs))
        readers.append(lambda: [tag] * (stop - start))
    elif stage.barrier and not calls:
        tag = stage.barrier_tag = stage.barrier_tag or digest(*map(_ids_of, stage.barrier.needs))
        readers.append(lambda: [tag] * (stop - start))
    return lambda: [read() for read in readers]


def tags_of(spans: Sequence[Span]) -> Callable[[], Tags]:
    """Return a reader of the tags of some rows of a stage, or of calls of `submit`."""
    node, start, stop, _ = spans[0]
    if isinstance(node, Stage):
        return stage_tags(node, start, stop)
    tags = task_tags([span.node for span in spans if isinstance(span.node, Task)])
    return lambda: tags


def neighbours(spans: Sequence[Span]) -> list[list[Span]]:
    """Return the groups that can share a record: consecutive rows, or calls of a function that followed each other."""
    if spans and isinstance(spans[0].node, Stage):
        return [[span] for span in spans]

    def key(numbered: tuple[int, Span]) -> tuple[object, ...]:
        count, (task, _, _, position) = numbered
        return task.family, task.tally, position - count, task.place - count, task.number(0) - count

    live = [span for span in spans if span.node.call]
    return [[span for _, span in group] for _, group in itertools.groupby(enumerate(live), key)]


def _common_needs(stage: Stage, calls: DataColumn | None) -> Sequence[Need]:
    """Return what all rows need. Whole calls hold their own inputs, which leaves what they only wait for."""
    assert stage.call
    return stage.barrier.needs[len(stage.call.inputs) if calls else 0 :] if stage.barrier else ()


def _kind(column: Column, former: FormerKey | None) -> object:
    """Return a word for what a column's tags are, so that a value is never taken for the id of a result."""
    if isinstance(column, Link):
        return "result" if column.stop is None else "results"
    if isinstance(column, LazyColumn):
        return column.former_keys[former.format] if former else column.key
    return "values"


def _column_tags(column: Column, start: int, stop: int, former: FormerKey | None) -> Callable[[], Sequence[Any]]:
    if isinstance(column, Index):
        return functools.partial(column.values, start, stop)
    if isinstance(column, LazyColumn):
        return functools.partial(range, start, stop)
    if isinstance(column, DataColumn):
        chunks = [
            (
                chunk.former_tags if former else chunk.tags,
                slice(low, high),
                [(_ids_of(need), many) for need, many in chunk.inputs],
            )
            for chunk, low, high in column.within(start, stop)
        ]
        return functools.partial(_read_chunks, chunks, former)
    results = column.upstream.results
    if column.stop is not None:
        windows = list(map(results.ids, column.windows(start, stop)))
        return lambda: list(map(_digest_of_ids, windows))
    ids = results.ids(column.start.values(start, stop))
    return lambda: ids[0] if len(ids) == 1 else list(itertools.chain.from_iterable(ids))


def _read_chunks(
    chunks: Sequence[tuple[SpillRef | None, slice, Sequence[object]]], former: FormerKey | None
) -> list[Any]:
    tags: list[Any] = []
    for kept, rows, inputs in chunks:
        assert kept
        own = kept.load()[former.format][rows] if former else kept.load()[rows]
        tags += [(own[0], *inputs)] if inputs else own
    return tags


def _ids_of(need: Need) -> int | bytes:
    return need.result_id if isinstance(need, Task) else _digest_of_ids(need.node.results.ids(need.indices))


def _digest_of_ids(ids: list[range]) -> bytes:
    return xxhash.xxh3_128_digest(repr(ids).encode())

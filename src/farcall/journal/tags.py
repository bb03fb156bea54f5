"""This module gives nodes their keys: a family, and for each row tags, which are its arguments and the ids of its
needs.

Tags are looked up in the driver's thread, and read, which may take the disk, in another.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import xxhash

from ..blobs.spill import SpillRef
from ..keys.calls import digest
from ..keys.without_code import joined, without_code
from ..work.calls import FormerKey, LazyColumn
from ..work.expressions import Index
from ..work.nodes import Column, DataColumn, FormerPlace, Link, Need, Node, Span, Stage, Task, Waiter
from .result_index import Tags
from .sparing.findings import Findings


class Origins(NamedTuple):
    """These are the true ids of the results that some calls need: as arguments, and only by `after=`."""

    arguments: list[range]
    awaited: list[range]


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


def task_tags(tasks: Sequence[Task], findings: Findings) -> Tags:
    keys = [task.call and task.call.key for task in tasks]
    if not any(task.needs for task in tasks):
        return [list(zip(keys))]
    return [[(key, *_needs_of(task, findings)) for key, task in zip(keys, tasks, strict=True)]]


def former_task_tags(task: Task, former: FormerPlace) -> Tags:
    return [[(former.key.call, *map(_ids_of, task.needs))]]


def stage_tags(
    stage: Stage, start: int, stop: int, findings: Findings, former: FormerPlace | None = None
) -> Callable[[], Tags]:
    calls, key = former and former.calls, former and former.key
    columns: list[Column] = [calls] if calls else [column for _, column in stage.columns]
    readers = [_column_tags(column, start, stop, key, findings) for column in columns]
    awaited = stage.links[sum(isinstance(column, Link) for column in columns) :]
    readers += [_link_tags(link, start, stop, lambda ids: ids) for link in awaited]
    if calls and (needs := _common_needs(stage, calls)):
        tag = digest(*map(_ids_of, needs))
        readers.append(lambda: [tag] * (stop - start))
    elif stage.barrier and not calls:
        tag = stage.barrier_tag = stage.barrier_tag or digest(*_needs_of(stage, findings))
        readers.append(lambda: [tag] * (stop - start))
    return lambda: [read() for read in readers]


def tags_of(spans: Sequence[Span], findings: Findings) -> Callable[[], Tags]:
    """Return a reader of the tags of some rows of a stage, or of calls of `submit`."""
    node, start, stop, _ = spans[0]
    if isinstance(node, Stage):
        return stage_tags(node, start, stop, findings)
    tags = task_tags([span.node for span in spans if isinstance(span.node, Task)], findings)
    return lambda: tags


def common_origins(node: Node) -> Origins:
    """Return what a call of `submit` needs, or what all rows of a stage need."""
    return Origins(*([ids for need in needs for ids in _ranges_of(need)] for needs in _split_needs(node)))


def own_origins(span: Span) -> Callable[[], list[Origins]]:
    """Return a reader of what each of some rows needs, beside the `common_origins` of a stage."""
    stage, start, stop, _ = span
    if not isinstance(stage, Stage):
        origins = common_origins(stage)
        return lambda: [origins]
    columns = [column for _, column in stage.columns]
    links = [(any(link is column for column in columns), _ids_by_row(link, start, stop)) for link in stage.links]
    barriers = [stage.row_barriers.get(row) for row in range(start, stop)] if stage.row_barriers else []
    held = [[ids for need in barrier.needs for ids in _ranges_of(need)] if barrier else [] for barrier in barriers]

    def read() -> list[Origins]:
        rows = [Origins(own, []) for own in held] or [Origins([], []) for _ in range(start, stop)]
        for is_argument, by_row in links:
            for row, ids in zip(rows, by_row, strict=True):
                (row.arguments if is_argument else row.awaited).extend(ids)
        return rows

    return read


def neighbours(spans: Sequence[Span]) -> list[list[Span]]:
    """Return the groups that can share a record: consecutive rows, or calls of a function that followed each other."""
    if spans and isinstance(spans[0].node, Stage):
        return [[span] for span in spans]

    groups: list[list[Span]] = []
    last, position = None, 0
    for span in spans:
        if not (task := span.node).call:
            continue
        if last and span.position == position + 1 and follows(task, last):
            groups[-1].append(span)
        else:
            groups.append([span])
        last, position = task, span.position
    return groups


def follows(task: Node, last: Node) -> bool:
    """Say whether a call of `submit` comes right after another, both in its family and in its tally."""
    return (
        task.place == last.place + 1
        and task.serial == last.serial + 1
        and task.tally is last.tally
        and task.family == last.family
    )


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


def _column_tags(
    column: Column, start: int, stop: int, former: FormerKey | None, findings: Findings
) -> Callable[[], Sequence[Any]]:
    if isinstance(column, Index):
        return functools.partial(column.values, start, stop)
    if isinstance(column, LazyColumn):
        return functools.partial(range, start, stop)
    if isinstance(column, DataColumn):
        chunks = [
            (
                chunk.former_tags if former else chunk.tags,
                slice(low, high),
                [(_ids_of(need, findings), many) for need, many in chunk.inputs],
            )
            for chunk, low, high in column.within(start, stop)
        ]
        return functools.partial(_read_chunks, chunks, former)
    return _link_tags(column, start, stop, findings.ids_in_keys)


def _link_tags(
    link: Link, start: int, stop: int, in_keys: Callable[[list[range]], list[range]]
) -> Callable[[], Sequence[Any]]:
    results = link.upstream.results
    if link.stop is not None:
        windows = list(map(results.ids, link.windows(start, stop)))
        return lambda: list(map(_digest_of_ids, map(in_keys, windows)))
    ids = in_keys(results.ids(link.start.values(start, stop)))
    return lambda: ids[0] if len(ids) == 1 else list(itertools.chain.from_iterable(ids))


def _ids_by_row(link: Link, start: int, stop: int) -> Iterable[list[range]]:
    results = link.upstream.results
    if link.stop is not None:
        return list(map(results.ids, link.windows(start, stop)))
    ids = results.ids(link.start.values(start, stop))
    return ([range(result, result + 1)] for result in itertools.chain.from_iterable(ids))


def _read_chunks(
    chunks: Sequence[tuple[SpillRef | None, slice, Sequence[object]]], former: FormerKey | None
) -> list[Any]:
    tags: list[Any] = []
    for kept, rows, inputs in chunks:
        assert kept
        own = kept.load()[former.format][rows] if former else kept.load()[rows]
        tags += [(own[0], *inputs)] if inputs else own
    return tags


def _split_needs(node: Node) -> tuple[Sequence[Need], Sequence[Need]]:
    """Return the needs of a call of `submit`, or of all rows of a stage: its arguments, and those of `after=`."""
    waiter = node.barrier if isinstance(node, Stage) else node
    if not isinstance(waiter, Waiter) or not node.call:
        return (), ()
    return waiter.needs[: len(node.call.inputs)], waiter.needs[len(node.call.inputs) :]


def _needs_of(node: Node, findings: Findings) -> list[int | bytes]:
    if isinstance(node, Task) and not node.needs:
        return []
    arguments, awaited = _split_needs(node)
    return [*(_ids_of(need, findings) for need in arguments), *map(_ids_of, awaited)]


def _ids_of(need: Need, findings: Findings | None = None) -> int | bytes:
    """Return what stands for a need in a key. With `findings`, a result stands as the earlier one that it equals."""
    if isinstance(need, Task):
        return findings.id_in_keys(need.result_id) if findings else need.result_id
    ids = _ranges_of(need)
    return _digest_of_ids(findings.ids_in_keys(ids) if findings else ids)


def _ranges_of(need: Need) -> list[range]:
    if isinstance(need, Task):
        return [range(need.result_id, need.result_id + 1)]
    return need.node.results.ids(need.indices)


def _digest_of_ids(ids: list[range]) -> bytes:
    return xxhash.xxh3_128_digest(repr(ids).encode())

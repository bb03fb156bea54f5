"""This module remembers the files that tasks have left, so that a host can be sent those that its tasks depend on.

Paths are the client's. They are known batch by batch, so a row also counts as leaving those of its neighbours. Nothing
is kept in a run whose workers have no copy of the project. Any thread may call these functions.
"""

import threading
import weakref
from collections.abc import Collection, Iterator, Sequence

from .intervals import IndexSet, IntervalMap, intervals_of
from .nodes import Node, Span, Stage, Task

_lock = threading.Lock()
_left: "weakref.WeakKeyDictionary[Node, IntervalMap[Collection[str]]]" = weakref.WeakKeyDictionary()


def note_left(node: Node, start: int, stop: int, paths: Collection[str]) -> None:
    with _lock:
        _left.setdefault(node, IntervalMap()).put(start, stop, paths)


def left_for(spans: Sequence[Span]) -> list[str]:
    """Return the paths that were left by the tasks on which these depend directly."""
    if not _left:
        return []
    found: dict[int, Collection[str]] = {}
    with _lock:
        for node, rows in (need for span in spans for need in _needs_of(span)):
            if node in _left:
                for run in IndexSet.of(intervals_of(rows)):
                    found |= {id(paths): paths for _, _, paths in _left[node].overlapping(*run)}
    return sorted(set().union(*found.values()))


def _needs_of(span: Span) -> Iterator[tuple[Node, Sequence[int]]]:
    node, start, stop, _ = span
    if isinstance(node, Task):
        yield from ((need.node, need.indices) for need in node.needs)
        return
    assert isinstance(node, Stage)
    barriers = [node.barrier]
    if node.row_barriers:
        barriers += map(node.row_barriers.get, range(start, stop))
    for barrier in filter(None, barriers):
        yield from ((need.node, need.indices) for need in barrier.needs)
    for link in node.links:
        if link.upstream not in _left:
            continue
        if link.stop is None:
            yield link.upstream, link.start.values(start, stop)
        else:
            yield from ((link.upstream, window) for window in link.windows(start, stop))

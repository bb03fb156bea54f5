"""Finds the rows of a `map` in which one column holds an array and another a view of the same memory.

Columns are packed apart, which would make separate copies of the two. Such rows must travel as whole calls.
"""

import collections
import gc
import itertools
import sys
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

from ..packing.inspection import nature
from ..packing.inspection.traversal import traverse
from ..packing.views.kinds import kind_of
from ..packing.views.overlaps import find_overlaps
from .columns import NeedsWholeCalls
from .dependencies import DEPENDENCIES

_CONTAINERS = (list, tuple, dict, set, frozenset, collections.deque)


def refuse_shared_views(columns: Sequence[Collection[Any]], name: str) -> None:
    """Raise NeedsWholeCalls if any row of these collections has such views."""
    columns = [column for column in columns if type(column) is not range]
    if len(columns) < 2:
        return
    columns = list(filter(_may_hold_views, columns))
    if len(columns) < 2 or not _share_memory(columns):
        return
    rows = zip(*columns, strict=False)
    steps = {column.strides[0] if _is_array(column) else id(column) for column in columns}  # type: ignore[attr-defined]
    if len(steps) == 1 and _is_array(columns[0]):
        rows = itertools.islice(rows, 1)  # type: ignore[assignment]  # All their rows lie alike.
    for _ in without_shared_views(rows, [], name):
        pass


def without_shared_views(
    rows: Iterable[tuple[Any, ...]], others: Sequence[Collection[Any]], name: str
) -> Iterator[tuple[Any, ...]]:
    """Pass on the rows of some iterators, and raise NeedsWholeCalls at one that has such views, with the `others`."""
    beside = zip(*filter(_may_hold_views, others), strict=False)
    for number, row in enumerate(rows):
        values = [value for value in row + next(beside, ()) if type(value) not in nature.ATOMS]
        if len(values) > 1 and _share_memory(values):
            raise NeedsWholeCalls(
                "they hold views of the same memory, which would arrive as separate copies",
                "Pass lists and no buffersize, or put them in one tuple. If the task only reads, pass view.copy().",
                f"the arguments of {name} in task {number}",
            )
        yield row


def _may_hold_views(column: Any) -> bool:
    if _is_array(column):
        return bool(column.ndim > 1 or column.dtype.hasobject)
    return bool(kind_of(type(column))) or (
        isinstance(column, _CONTAINERS) and not nature.ATOMS.issuperset(map(type, column))
    )


def _is_array(value: object) -> bool:
    return type(value) is getattr(sys.modules.get("numpy"), "ndarray", None)


def _share_memory(values: Sequence[Any]) -> bool:
    """Return whether any two of these values hold the same array, or views that overlap."""
    groups = [views for value in values if (views := _views_within(value))]
    if len(groups) < 2:
        return False
    overlaps = find_overlaps([view for views in groups for view in views], dict)
    taken: set[int] = set()
    for views in groups:
        places = [overlaps.place_of(view) for view in views] if overlaps else []
        own = {*map(id, views), *(id(place.block) for place in places if place)}
        if not taken.isdisjoint(own):
            return True
        taken |= own
    return False


def _views_within(value: object) -> list[Any]:
    views: list[Any] = []

    def expand(level: Collection[Any]) -> list[Any]:
        classes = set(map(type, level))
        viewing, holding = set(filter(kind_of, classes)), set(filter(_is_looked_into, classes))
        views.extend(obj for obj in level if type(obj) in viewing)
        return gc.get_referents(*[obj for obj in level if type(obj) in holding])

    traverse([value], expand)
    return views


def _is_looked_into(cls: type) -> bool:
    if issubclass(cls, (type, *DEPENDENCIES)) or nature.is_worker_object(cls):
        return False
    return issubclass(cls, _CONTAINERS) or nature.is_plain(cls)

"""Tells whether objects have nothing mutable in common.

Each task is promised its own copy of its arguments. Many rows can go in one pickle, which is far quicker, only if that
cannot show: if no row could see what a task does to another. This runs over every row of a `map`, so it has a loop of
its own, which sorts each level by type in C and stops at the first object that it meets twice.
"""

import collections
import enum
import gc
import sys
import types
from collections.abc import Sequence
from itertools import chain, compress
from operator import attrgetter
from typing import Any

from ..views.overlaps import find_overlaps
from . import nature


class _Holds(enum.IntEnum):
    """What the instances of a type can hold, which decides how the walk treats them."""

    LEAF = enum.auto()
    FROZEN = enum.auto()  # Cannot change, but may hold something that can.
    MUTABLE = enum.auto()
    ARRAY = enum.auto()
    CALLABLE = enum.auto()
    UNKNOWN = enum.auto()


_LEAVES = nature.ATOMS | {type}
_BUILTIN_KINDS: dict[type, _Holds] = {
    **dict.fromkeys((tuple, frozenset, slice), _Holds.FROZEN),
    **dict.fromkeys((list, dict, set, bytearray, types.SimpleNamespace), _Holds.MUTABLE),
    **dict.fromkeys((collections.deque, collections.OrderedDict), _Holds.MUTABLE),
    **dict.fromkeys((collections.defaultdict, collections.Counter), _Holds.MUTABLE),
    **dict.fromkeys((types.FunctionType, types.BuiltinFunctionType), _Holds.CALLABLE),
}
_holds_objects = attrgetter("dtype.hasobject")


def are_disjoint(objects: Sequence[Any]) -> bool:
    """Return True only if no mutable object is reachable from two of `objects`, and False when that is not known."""
    kinds, arrays = dict(_BUILTIN_KINDS), list[Any]()
    reached = _reach(list(objects), kinds, arrays, stop_at_repeat=True)
    if reached is not _REPEAT:
        return reached is not None and not (arrays and find_overlaps(arrays, reached.copy))
    # Something was met twice, perhaps within a single object: tell by walking them one at a time.
    taken: set[int] = set()
    for obj in objects:
        reached = _reach([obj], kinds, arrays, stop_at_repeat=False)
        if reached is None or not taken.isdisjoint(reached):
            return False
        taken |= reached
    return not find_overlaps(arrays, taken.copy)


_REPEAT: set[int] = set()


def _reach(level: list[Any], kinds: dict[type, _Holds], arrays: list[Any], *, stop_at_repeat: bool) -> set[int] | None:
    """The ids of the mutable objects under `level`; None if one is of an unknown kind. Arrays are added to `arrays`."""
    mutable: set[int] = set()
    frozen: set[int] = set()
    while not _LEAVES.issuperset(map(type, level)):
        classes = list(map(type, level))
        present = set(classes)
        groups: dict[_Holds, set[type]] = {}
        for cls in present - _LEAVES:
            groups.setdefault(kinds.get(cls) or kinds.setdefault(cls, _kind_of(cls)), set()).add(cls)
        groups.pop(_Holds.LEAF, None)
        if _Holds.UNKNOWN in groups:
            return None
        parents: list[Any] = []
        for kind, members in groups.items():
            found = level if members == present else list(compress(level, map(members.__contains__, classes)))
            if kind is _Holds.CALLABLE:
                if not all(map(_is_only_a_name, set(found))):
                    return None
                continue
            seen = frozen if kind is _Holds.FROZEN else mutable
            if stop_at_repeat and seen is mutable:
                expected = len(seen) + len(found)
                seen.update(map(id, found))
                if len(seen) < expected:
                    return _REPEAT
            else:
                ids = set(map(id, found))
                if len(ids) < len(found) or not seen.isdisjoint(ids):
                    if stop_at_repeat and not _are_constants(found, seen, kinds):
                        return _REPEAT
                    found = list({id(obj): obj for obj in found if id(obj) not in seen}.values())
                seen |= ids
            if kind is not _Holds.ARRAY:
                parents += found
            elif any(map(_holds_objects, found)):
                return None
            else:
                arrays += found
        level = _children(parents) if dict in present else gc.get_referents(*parents)
    return mutable


def _are_constants(found: list[Any], seen: set[int], kinds: dict[type, _Holds]) -> bool:
    """Whether those of `found` that are held in several places have nothing mutable inside."""
    counts = collections.Counter(map(id, found))
    repeated = {id(obj): obj for obj in found if counts[id(obj)] > 1 or id(obj) in seen}
    return _reach(list(repeated.values()), kinds, [], stop_at_repeat=False) == set()


def _children(parents: list[Any]) -> list[Any]:
    if sys.version_info >= (3, 13):  # The collector may not see the values of an instance's `__dict__`.
        dicts = [parent for parent in parents if type(parent) is dict]
        others = [parent for parent in parents if type(parent) is not dict]
        return [*gc.get_referents(*others), *chain(*dicts), *chain.from_iterable(map(dict.values, dicts))]
    return gc.get_referents(*parents)


def _is_only_a_name(function: Any) -> bool:
    if isinstance(function, types.FunctionType):
        return not nature.travels_by_value(function)
    return isinstance(function.__self__, types.ModuleType | type | None)


def _kind_of(cls: type) -> _Holds:
    if issubclass(cls, type | enum.Enum) or nature.is_immutable(cls) or nature.is_worker_object(cls):
        return _Holds.LEAF
    if (cls.__module__, cls.__name__) == ("numpy", "ndarray"):
        return _Holds.ARRAY
    if nature.is_named_tuple(cls):
        return _Holds.FROZEN
    return _Holds.MUTABLE if nature.is_plain(cls) else _Holds.UNKNOWN

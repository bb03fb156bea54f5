"""Gives each task its own copy of a value, as cheaply as that can be done."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

from .binding import unbind
from .inspection import nature
from .inspection.disjoint import are_disjoint
from .parts import pack, unpack
from .tables import instances, simple_attributes

_MOST_PARTS = 16
# Fewer than make the garbage collector run.
_COPIES_AT_ONCE = 256


class _NotSimple(Exception):
    """Raised at an object that only a pickle can copy faithfully."""


def quick_copier(original: Any) -> Callable[[], Any] | None:
    """Return a function that copies a small tree of plain data several times quicker than unpickling it, or None."""
    try:
        return _copier(original, set()) or (lambda: original)
    except _NotSimple:
        return None


def many_copies(copy: Callable[[], Any], count: int) -> Iterator[Any]:
    """Return `count` copies from a `quick_copier`. Those of a simple instance are made many at a time."""
    if count < _COPIES_AT_ONCE or not (names := simple_attributes(original := copy())):
        return itertools.starmap(copy, itertools.repeat((), count))
    table = type(original), names, [[value] * _COPIES_AT_ONCE for value in vars(original).values()]
    return itertools.islice(itertools.chain.from_iterable(itertools.starmap(instances, itertools.repeat(table))), count)


def _copier(obj: Any, seen: set[int]) -> Callable[[], Any] | None:
    """Return a function that copies `obj`, or None if it cannot change and so needs no copy."""
    cls: Any = type(obj)
    if cls in nature.ATOMS:
        return None
    if id(obj) in seen or len(seen) > _MOST_PARTS:
        raise _NotSimple
    seen.add(id(obj))
    if cls is tuple:
        if any(_copier(item, seen) for item in obj):
            raise _NotSimple
        return None
    if cls is list or (cls is dict and nature.ATOMS.issuperset(map(type, obj))):
        items = enumerate(obj) if cls is list else obj.items()
        changeable = [(key, copy) for key, item in items if (copy := _copier(item, seen))]

        def copy_container() -> Any:
            duplicate = obj.copy()
            for key, copy in changeable:
                duplicate[key] = copy()
            return duplicate

        return copy_container if changeable else obj.copy
    if not nature.is_plain(cls) or nature.slots_of(cls) or not cls.__dictoffset__ or cls.__new__ is not object.__new__:
        raise _NotSimple
    copy_attributes, new, set_attribute = _copier(vars(obj), seen), object.__new__, object.__setattr__
    assert copy_attributes

    def copy_instance() -> Any:
        duplicate = new(cls)
        set_attribute(duplicate, "__dict__", copy_attributes())
        return duplicate

    def copy_ordinary_instance() -> Any:
        duplicate = new(cls)
        duplicate.__dict__ = copy_attributes()
        return duplicate

    return copy_ordinary_instance if cls.__setattr__ is set_attribute else copy_instance


def call_apart(batch: Any) -> Any:
    """Run a batch of joblib's, whose calls came in one pickle, so that none sees another's changes to its arguments."""
    batch.items = _copies(batch.items)
    return batch()


def _copies(calls: list[tuple[Any, Any, Any]]) -> Iterator[tuple[Any, Any, Any]]:
    for function, args, keywords in calls[:-1]:
        code, bound, bound_keywords, _ = unbind(function)
        packed = pack(((*bound, *args), {**bound_keywords, **keywords}), leave_out_classes=True, for_task=True)
        buffers = [bytearray(buffer.raw()) for buffer in packed.buffers]
        own_args, own_keywords = unpack(b"".join(packed.pieces), buffers, packed.externals)
        yield code, own_args, own_keywords
    yield calls[-1]


def calls_are_apart(calls: list[tuple[Any, Any, Any]]) -> bool:
    """Return whether the calls of a batch of joblib's share nothing mutable, so that they need no copies."""
    return are_disjoint([(*unbind(function)[1:3], args, keywords) for function, args, keywords in calls])

"""Many simple instances of one class, sent as a column for each attribute: several times quicker than pickling each."""

import collections
import itertools
import operator
import sys
from collections.abc import Sequence
from typing import Any

from .inspection import nature

_VALUES = frozenset({type(None), bool, int, float, str, bytes})
_WORTH_IT = 16
_attributes_of = operator.attrgetter("__dict__")


class InstanceTable:
    """The attributes of many instances, column by column. It unpickles as a list of separate instances."""

    def __init__(self, cls: type, names: tuple[str, ...], columns: list[list[Any]]) -> None:
        self._recipe = cls, names, columns

    def __reduce__(self) -> tuple[Any, ...]:
        return instances, self._recipe


def as_table(rows: Sequence[Any], cls: type) -> InstanceTable | None:
    """Return a table of the rows, or None unless they have the same attributes, all simple values."""
    if len(rows) < _WORTH_IT or not (names := simple_attributes(rows[0])):
        return None
    attributes = list(map(_attributes_of, rows))
    if list(itertools.chain.from_iterable(attributes)) != list(names) * len(rows):
        return None
    columns = [list(map(operator.itemgetter(name), attributes)) for name in names]
    return InstanceTable(cls, names, columns) if all(_VALUES.issuperset(map(type, c)) for c in columns) else None


def simple_attributes(obj: object) -> tuple[str, ...]:
    """Return the names of an object's attributes, if all are simple values and `instances` can rebuild it from them."""
    cls: Any = type(obj)
    if not cls.__dictoffset__ or not nature.is_plain(cls) or nature.slots_of(cls) or cls.__new__ is not object.__new__:
        return ()
    if any(type(name) is not str or _is_intercepted(cls, name) for name in vars(obj)):
        return ()
    return tuple(vars(obj)) if _VALUES.issuperset(map(type, vars(obj).values())) else ()


def _is_intercepted(cls: type, name: str) -> bool:
    found = [type(vars(base)[name]) for base in cls.__mro__ if name in vars(base)]
    return any(hasattr(kind, "__set__") or hasattr(kind, "__delete__") for kind in found)


def instances(cls: Any, names: Sequence[str], columns: Sequence[Sequence[Any]]) -> list[Any]:
    made: list[Any] = list(itertools.starmap(object.__new__, itertools.repeat((cls,), len(columns[0]))))
    assign: Any = setattr if cls.__setattr__ is object.__setattr__ else object.__setattr__  # The first is much quicker.
    for name, column in zip(names, columns, strict=True):
        collections.deque(map(assign, made, itertools.repeat(sys.intern(name)), column), maxlen=0)
    return made

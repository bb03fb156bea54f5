"""Many simple instances of one class, sent as a column for each attribute: several times quicker than pickling each."""

import collections
import itertools
from collections.abc import Sequence
from typing import Any

from .inspection import nature

_VALUES = {type(None), bool, int, float, str, bytes}
_WORTH_IT = 16
_flatten = itertools.chain.from_iterable


class InstanceTable:
    """The attributes of many instances, column by column. It unpickles as a list of the instances."""

    def __init__(self, cls: type, names: tuple[str, ...], columns: list[list[Any]]) -> None:
        self._recipe = cls, names, columns

    def __reduce__(self) -> tuple[Any, ...]:
        return instances, self._recipe


def as_table(rows: Sequence[Any], cls: type) -> InstanceTable | None:
    """Return a table of the rows, or None unless they are distinct and have the same attributes, all simple values."""
    if len(rows) < _WORTH_IT or not cls.__dictoffset__ or not nature.is_plain(cls) or nature.slots_of(cls):
        return None
    if cls.__new__ is not object.__new__ or len(set(map(id, rows))) < len(rows):  # type: ignore[comparison-overlap]
        return None
    attributes: list[Any] = list(map(vars, rows))
    names = tuple(attributes[0])
    if not names or not all(type(name) is str and not _is_intercepted(cls, name) for name in names):
        return None
    if list(_flatten(attributes)) != list(names) * len(rows):
        return None
    values = list(_flatten(map(dict.values, attributes)))
    columns = [values[position :: len(names)] for position in range(len(names))]
    return InstanceTable(cls, names, columns) if set(map(type, values)) <= _VALUES else None


def _is_intercepted(cls: type, name: str) -> bool:
    found = [type(vars(base)[name]) for base in cls.__mro__ if name in vars(base)]
    return any(hasattr(kind, "__set__") or hasattr(kind, "__delete__") for kind in found)


def instances(cls: type, names: Sequence[str], columns: Sequence[Sequence[Any]]) -> list[Any]:
    made: list[Any] = list(map(object.__new__, itertools.repeat(cls, len(columns[0]))))
    for name, column in zip(names, columns, strict=True):
        collections.deque(map(object.__setattr__, made, itertools.repeat(name), column), maxlen=0)
    return made

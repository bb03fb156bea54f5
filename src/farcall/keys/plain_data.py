"""The short way to a canonical form, for the small trees of plain data that most arguments are.

It builds nested lists for one call of `marshal`, where the long way, in `canonical.py`, writes a token for each object.
The two give different bytes, so the limits here, which choose between them, are part of the journal's format.
"""

import itertools
import marshal
import pathlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ..packing import singletons
from ..packing.inspection import nature
from .canonical import FLAT
from .dialect import Dialect

_MOST_LEVELS = 4
_MOST_BRANCHES = 16
_MOST_BYTES = 4096
_UNSET = object()
# `marshal` starts a sequence with its type and its length.
_HEADER = 5
_flatten = itertools.chain.from_iterable


class NotPlain(Exception):
    """Raised for an object that must take the long way."""


class _PlainClass(NamedTuple):
    """What is known of a class whose instances are nothing but their attributes."""

    digest: bytes
    held: frozenset[int]  # The mutable objects that the class itself holds
    slots: list[str]


def flat_forms(rows: Sequence[Any]) -> tuple[bytes, list[bytes]] | None:
    """Marshal what `PlainForms.form` gives for rows of one shape: tuples, or dicts with equal keys, of flat values.

    Return the start that all have in common, and the rest of each. Other rows give None.
    """
    kinds, tag, values = set(map(type, rows)), None, rows
    if kinds == {dict}:
        keys = list(_flatten(rows))
        if set(map(type, keys)) != {str} or keys != list(rows[0]) * len(rows):
            return None
        tag, values = ("dict", *rows[0]), list(map(tuple, map(dict.values, rows)))
    elif kinds != {tuple} or len(set(map(len, rows))) > 1:
        return None
    if not FLAT.issuperset(map(type, _flatten(values))):
        return None
    rests = [marshal.dumps(each, 2)[_HEADER:] for each in values]
    return marshal.dumps([tag, *values[0]], 2).removesuffix(rests[0]), rests


class PlainForms:
    """Turns plain data into something that `marshal` writes in the same way in every process.

    `describe` gives a class's digest and the ids of what it holds, or None if it needs the long way.
    """

    def __init__(self, describe: Callable[[type], tuple[bytes, frozenset[int]] | None], dialect: Dialect) -> None:
        self._describe, self._dialect = describe, dialect
        self._records: dict[type, _PlainClass | None] = {}

    def form(self, obj: Any) -> Any:
        """Something to marshal. Raises NotPlain if `obj` is large, or has shared or unusual parts."""
        ids: list[int] = []
        held: list[frozenset[int]] = []
        form = self._form(obj, ids, held, 0)
        if len(ids) > 1 and len(set(ids)) < len(ids):
            raise NotPlain
        for others in held:
            if not others.isdisjoint(ids):
                raise NotPlain
        return form

    def _form(self, obj: Any, ids: list[int], held: list[frozenset[int]], level: int) -> Any:
        cls = type(obj)
        if cls in FLAT or (cls is bytes and len(obj) < _MOST_BYTES):
            return obj
        if cls is pathlib.PosixPath:
            below = self._dialect.project.below(str(obj))
            return ["path", str(obj)] if below is None else ["path in the project", below]
        tag: Any
        if cls is tuple:
            tag, values = None, obj
        elif cls is list:
            tag, values = "list", obj
            ids.append(id(obj))
        elif cls is dict:
            if not FLAT.issuperset(map(type, obj)):
                raise NotPlain
            tag, values = ("dict", *obj), obj.values()
            ids.append(id(obj))
        else:
            tag, values = self._fields(obj, ids, held)
        if FLAT.issuperset(map(type, values)):
            return [tag, *values]
        if level == _MOST_LEVELS or len(values) > _MOST_BRANCHES:
            raise NotPlain
        return [
            tag,
            *[part if type(part) in FLAT else self._form(part, ids, held, level + 1) for part in values],
        ]

    def _fields(self, obj: Any, ids: list[int], held: list[frozenset[int]]) -> tuple[Any, Any]:
        cls = type(obj)
        if cls not in self._records:
            self._records[cls] = self._record(cls)
        if (record := self._records[cls]) is None:
            raise NotPlain
        held.append(record.held)
        if issubclass(cls, tuple):
            return record.digest, tuple.__getitem__(obj, slice(None))
        ids.append(id(obj))
        if not cls.__dictoffset__:  # An empty slot is not flat, and is no record either.
            return record.digest, [getattr(obj, name, _UNSET) for name in record.slots]
        if type(state := obj.__dict__) is not dict:
            raise NotPlain
        return (record.digest, *state), state.values()

    def _record(self, cls: type) -> _PlainClass | None:
        if not (nature.is_named_tuple(cls) or nature.is_plain(cls)) or singletons.sentinel_rule(cls):
            return None
        if self._dialect.form_for(cls):
            return None
        slots = nature.slots_of(cls)
        described = None if slots and cls.__dictoffset__ else self._describe(cls)
        return described and _PlainClass(*described, slots)

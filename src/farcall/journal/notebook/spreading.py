"""This module spreads any value into fields: flat, named values that cannot change, such as `cfg.lr`.

It calls none of the user's methods, not even `repr`, so looking at an argument has no effect on the script.
"""

import dataclasses
import datetime
import decimal
import enum
import fractions
import functools
import itertools
import operator
import os
import pathlib
import re
import sys
import types
import uuid
from collections.abc import Sequence
from typing import Any, NamedTuple

from ...packing.inspection import nature
from ...packing.state import attributes_of
from ...protocol.cells import LARGEST_INT
from ...work.nodes import Input
from .credentials import hide_in_command, names_a_credential

# None, a number, text, a path, a date, a time or a `TaskName`.
Field = Any
Fields = dict[str, Field]

LONGEST_TEXT, MOST_ITEMS = 1000, 16
_MOST_FIELDS, _MOST_LEVELS = 256, 8
_REFERENCE = re.compile(r"\$\{(\.*)([\w.]+)\}")
# The attributes of these libraries' objects are their machinery, and not settings.
_OPAQUE = sys.stdlib_module_names - {"argparse", "types", "__main__"}
_OPAQUE |= {"matplotlib", "numba", "numpy", "pandas", "polars", "pyarrow", "scipy", "torch", "xarray"}


class TaskName(NamedTuple):
    """This stands for an argument that is the result of other tasks, until the driver has numbered those."""

    input: Input


_THEMSELVES = {type(None), bool, float, complex, decimal.Decimal, fractions.Fraction, type(pathlib.Path()), TaskName}
_THEMSELVES |= {datetime.date, datetime.datetime, datetime.time, datetime.timedelta}
_SIMPLE = _THEMSELVES | {int, str, dict, list, tuple}


@dataclasses.dataclass
class ObjectView:
    """This is all that a table needs of an object, whether that is at hand or only its pickle is."""

    module: str
    name: str
    attributes: dict[Any, Any]


class _TooLarge(Exception):
    """A value has too many parts or levels to be spread."""


def spread(name: str, value: object) -> Fields:
    """Return the fields of a value. One that is large, or has no parts to show, is described instead."""
    fields: Fields = {}
    try:
        _spread(name, value, fields, 0)
    except (_TooLarge, RuntimeError):  # Another thread may be changing it.
        return {name: _described(value)}
    return fields


def _spread(name: str, value: Any, fields: Fields, level: int) -> None:
    value = _simplified(value)
    cls = type(value)
    while name in fields:
        name += "_"
    if cls in _THEMSELVES:
        fields[name] = value
    elif cls is int:
        fields[name] = value if -LARGEST_INT < value < LARGEST_INT else f"<int of {value.bit_length():,} bits>"
    elif cls is str:
        fields[name] = value if len(value) <= LONGEST_TEXT else f"<text of {len(value):,} characters>"
    elif parts := _parts(value):
        if level == _MOST_LEVELS:
            raise _TooLarge
        for key, part in parts.items():
            _spread(f"{name}.{key}", part, fields, level + 1)
        if len(fields) > _MOST_FIELDS:
            raise _TooLarge
    else:
        fields[name] = _described(value)


def spread_alike(name: str, values: Sequence[Any]) -> dict[str, Sequence[Field]] | None:
    """Return what `spread` gives for each value, as columns, if all have one shape. That is many times quicker."""
    names = tuple(spread(name, values[0]))
    columns = _columns(name, values, names)
    return columns if columns and tuple(columns) == names else None


def _columns(name: str, values: Sequence[Any], names: tuple[str, ...]) -> dict[str, Sequence[Field]] | None:
    """Return the columns of one part of all values. The first value's fields have these `names`."""
    kinds = set(map(type, values))
    if not kinds <= _SIMPLE:
        kinds = set(map(type, values := list(map(_simplified, values))))
    if name in names:
        return {name: list(values)} if _are_fields(values, kinds) else None
    if kinds == {ObjectView}:
        values = list(map(_parts, values))
    if kinds in ({dict}, {ObjectView}):
        keys = list(values[0])
        is_alike = set(map(type, keys)) == {str} and list(itertools.chain.from_iterable(values)) == keys * len(values)
    elif kinds <= {list, tuple}:
        keys = list(range(len(values[0])))
        is_alike = len(set(map(len, values))) == 1
    else:
        return None
    if not is_alike or not any(other.startswith(f"{name}.") for other in names):
        return None
    columns: dict[str, Sequence[Field]] = {}
    for key in keys:
        if not (own := _columns(f"{name}.{key}", list(map(operator.itemgetter(key), values)), names)):
            return None
        if type(key) is int and any(map(names_a_credential, _texts(own.get(f"{name}.{key}", ())))):
            return None  # What follows it in the sequence may have to be hidden.
        columns |= own
    return columns


def _are_fields(values: Sequence[Any], kinds: set[type]) -> bool:
    if int in kinds:
        numbers = values if len(kinds) == 1 else [value for value in values if type(value) is int]
        if max(max(numbers), -min(numbers)) >= LARGEST_INT:
            return False
    is_short = str not in kinds or max(map(len, values if len(kinds) == 1 else _texts(values))) <= LONGEST_TEXT
    return is_short and kinds - {int, str} <= _THEMSELVES


def _texts(values: Sequence[Any]) -> set[str]:
    return {value for value in values if type(value) is str}


def _simplified(value: Any) -> Any:
    """Return a field, a container or an `ObjectView` that stands for a value."""
    cls = type(value)
    if cls in _SIMPLE:
        return value
    if cls is ObjectView:
        return _unwrapped(value)
    if nature.is_worker_object(cls):
        is_shared = cls.__name__ == "Shared"
        return _simplified(value._farcall_object) if is_shared else "<per_worker>"
    if hasattr(cls, "_as_input"):
        return TaskName(value._as_input())
    if issubclass(cls, enum.Enum):
        return value._name_
    if nature.library_of(cls) == "numpy" and hasattr(cls, "tolist"):
        return _of_numpy(value)
    if issubclass(cls, type | types.FunctionType | types.BuiltinFunctionType | types.ModuleType):
        return value.__name__
    if issubclass(cls, pathlib.PurePath):
        return pathlib.Path(os.fspath(value))
    if cls is range:
        return repr(value)
    if cls is functools.partial:
        return {"function": value.func, **dict(enumerate(value.args)), **value.keywords}
    if cls.__name__ in ("NaTType", "NAType") and nature.library_of(cls) == "pandas":
        return None
    if issubclass(cls, datetime.datetime):
        return datetime.datetime.combine(datetime.datetime.date(value), datetime.datetime.timetz(value))
    if issubclass(cls, datetime.timedelta):
        return datetime.timedelta.__pos__(value)
    for base in int, float, str:
        if issubclass(cls, base):
            return base.__getnewargs__(value)[0]
    if issubclass(cls, tuple) and hasattr(cls, "_fields"):
        return dict(zip(cls._fields, tuple.__iter__(value), strict=False))
    if issubclass(cls, dict | list | tuple | set | frozenset | bytes | bytearray):
        return value
    return _unwrapped(ObjectView(str(cls.__module__), cls.__name__, attributes_of(value)))


def _of_numpy(value: Any) -> Any:
    if value.ndim > 1 or value.size > MOST_ITEMS:
        return described_array(value.shape, value.dtype.name)
    if value.dtype.kind in "mM" and value.dtype.str.endswith("[ns]"):  # Python's times have no nanoseconds.
        value = value.astype(f"{value.dtype.kind}8[us]")
    plain = value.tolist()
    return float(plain) if type(plain) is type(value) else plain  # A long double stays one.


def described_array(shape: tuple[int, ...], dtype: str) -> str:
    return f"<array of {' x '.join(f'{length:,}' for length in shape)} {dtype}>"


def _unwrapped(view: ObjectView) -> Any:
    """Return the text of a UUID, or the content of an OmegaConf node. No resolver is called: it could show a secret."""
    attributes = view.attributes
    if view.module.startswith("omegaconf."):
        content = attributes.get("_content", attributes.get("_val"))
        target = _referred_to(content, attributes.get("_parent")) if type(content) is str else None
        return _simplified(content if target is None else target)
    if (view.module, view.name) == ("uuid", "UUID") and type(attributes.get("int")) is int:
        return str(uuid.UUID(int=attributes["int"] % (1 << 128)))
    return view


def _referred_to(text: str, node: object) -> object:
    """Return the OmegaConf node that a text such as "${model.lr}" or "${..lr}" names, from its container."""
    if node is None or not (found := _REFERENCE.fullmatch(text)) or names_a_credential(text):
        return None
    levels = len(found[1]) - 1  # Without a dot, it starts at the root.
    while levels and (parent := attributes_of(node).get("_parent")) is not None:
        node, levels = parent, levels - 1
    for key in found[2].split("."):
        content = attributes_of(node).get("_content")
        node = content.get(key) if type(content) is dict else None
    return node


def _parts(value: Any) -> dict[Any, Any]:
    """Return the parts into which a simplified value is spread, by their names. There may be none."""
    if type(value) is ObjectView:
        if value.module.partition(".")[0] in _OPAQUE:
            return {}
        return {key: part for key, part in value.attributes.items() if type(key) is str and not key.startswith("_")}
    if isinstance(value, dict):
        if dict.__len__(value) <= _MOST_FIELDS and set(map(type, dict.keys(value))) <= {str, int, float, bool}:
            return dict(dict.items(value))
    elif isinstance(value, list | tuple) and len(value) <= MOST_ITEMS:
        return dict(enumerate(hide_in_command(list(map(_simplified, value)))))
    return {}


def _described(value: Any) -> str:
    if type(value) is ObjectView:
        return f"<{value.name}>"
    if issubclass(type(value), bytes | bytearray):
        return f"<{len(value):,} bytes>"
    if issubclass(type(value), dict | list | tuple | set | frozenset):
        return f"<{type(value).__name__} of {len(value):,}>"
    return f"<{type(value).__name__}>"

"""This module spreads any value into fields: flat, named values that cannot change, such as `cfg.lr`.

It calls none of the user's methods, not even `repr`, so looking at an argument has no effect on the script.
"""

import dataclasses
import datetime
import decimal
import enum
import fractions
import os
import pathlib
import sys
import types
from typing import Any, NamedTuple

from ...packing.inspection import nature
from ...packing.state import attributes_of
from ...protocol.cells import LARGEST_INT
from ...work.nodes import Input
from .credentials import hide_in_command

# None, a number, text, a path, a date, a time or a `TaskName`.
Field = Any
Fields = dict[str, Field]

LONGEST_TEXT, MOST_ITEMS = 1000, 16
_MOST_FIELDS, _MOST_LEVELS = 256, 8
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
    if issubclass(cls, datetime.datetime) and cls.__name__ == "NaTType":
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
    """Return the content of an OmegaConf node, as it was written. Resolving it could run code or show a secret."""
    if view.module.startswith("omegaconf."):
        return _simplified(view.attributes.get("_content", view.attributes.get("_val")))
    return view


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

"""Decides, by an object's type, how a change to it can be noticed.

Containers and the user's own objects are opened, and their parts are watched one by one, which is quick. An array or a
library's object is read whole and compared by a digest. Locks, loggers and the like have no state that affects an
answer.
"""

import collections
import contextvars
import enum
import functools
import io
import sys
import threading
import types
from typing import Any

from ...packing import registry
from ...packing.inspection import nature
from ...packing.parts import pack
from ...packing.state import native_base
from .caches import CACHED_FUNCTION
from .owners import is_library, is_users_class, namespace_of

# Objects that never change, with the attributes that lead on from them.
WRAPPERS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    classmethod: ("__func__",),
    staticmethod: ("__func__",),
    property: ("fget", "fset", "fdel"),
    functools.partial: ("func", "args", "keywords"),
    functools.cached_property: ("func",),
    CACHED_FUNCTION: ("__wrapped__",),
}
CONTAINERS = (dict, list, set, collections.deque)
_RECORDS = {("types", "SimpleNamespace"), ("argparse", "Namespace")}
_REPORTING_LIBRARIES = frozenset({"logging", "loguru", "rich", "structlog", "tqdm"})
# Their objects belong to the process, describe types, or change only by caching.
_STATELESS_LIBRARIES = frozenset(
    {"_abc", "_thread", "threading", "multiprocessing", "concurrent", "asyncio", "os", "farcall"}
    | _REPORTING_LIBRARIES
    | {
        "typing",
        "typing_extensions",
        "inspect",
        "dataclasses",
        "__future__",
        "pathlib",
        "weakref",
        "_weakrefset",
        "sqlite3",
    }
)


class Makeup(enum.Enum):
    """Names the ways in which the state of an object is found."""

    NONE = enum.auto()
    FUNCTION = enum.auto()
    CLASS = enum.auto()
    WRAPPER = enum.auto()
    # A container, a closure cell, a context variable, or an instance whose attributes are all its state.
    OPEN = enum.auto()
    ARRAY = enum.auto()
    # A library's object, whose state is what its pickle holds.
    OPAQUE = enum.auto()


_makeups: dict[type, Makeup] = registry.new_cache()


def only_reports(cls: type) -> bool:
    """Return whether its objects only show progress or keep a log."""
    return nature.library_of(cls) in _REPORTING_LIBRARIES


def may_change_within(value: object) -> bool:
    return makeup_of(type(value)) in (Makeup.OPEN, Makeup.ARRAY, Makeup.OPAQUE)


def is_a_librarys(name: str, value: object) -> bool:
    """Whether a global is only a library's object of that name, as after `from scipy.stats import norm`."""
    if makeup_of(type(value)) is not Makeup.OPAQUE:
        return False
    parts = str(type(value).__module__).split(".")
    homes = [namespace_of(sys.modules.get(".".join(parts[:end]))) for end in range(1, len(parts) + 1)]
    return any(home.get(name) is value and is_library(home) for home in homes)


def makeup_of(cls: type) -> Makeup:
    return _makeups.get(cls) or _makeups.setdefault(cls, _find_makeup(cls))


def _find_makeup(cls: type) -> Makeup:
    if cls is types.FunctionType:
        return Makeup.FUNCTION
    if issubclass(cls, type):
        return Makeup.CLASS
    if cls in WRAPPERS or cls is types.MappingProxyType or issubclass(cls, tuple):
        return Makeup.WRAPPER
    if cls in (types.CellType, contextvars.ContextVar, threading.local) or (cls.__module__, cls.__name__) in _RECORDS:
        return Makeup.OPEN
    if issubclass(cls, CONTAINERS) and (cls.__module__ in ("builtins", "collections") or is_users_class(cls)):
        return Makeup.OPEN
    if cls is bytearray or (cls.__module__, cls.__name__) in (("numpy", "ndarray"), ("numpy", "memmap")):
        return Makeup.ARRAY
    if (
        nature.is_immutable(cls)
        or issubclass(cls, types.ModuleType | enum.Enum | io.IOBase)
        or cls.__module__ in ("builtins", "types", "collections.abc")
        or nature.library_of(cls) in _STATELESS_LIBRARIES
        or nature.is_native_code(cls)
    ):
        return Makeup.NONE
    if cls.__module__ == "itertools":  # Python warns when one is pickled, and from 3.14 on cannot do it.
        return Makeup.NONE
    if is_users_class(cls):
        return Makeup.OPEN if native_base(cls) in (object, types.SimpleNamespace, threading.local) else Makeup.OPAQUE
    # A descriptor, such as a function that a library has compiled, is code and not data.
    return Makeup.NONE if any("__get__" in vars(base) for base in cls.__mro__) else Makeup.OPAQUE


def is_constant(array: Any) -> bool:
    """Whether nothing can write to an array, or what does so writes to a file that workers read for themselves."""
    while hasattr(array, "flags") and type(array).__name__ != "memmap":
        if array.flags.writeable:
            return False
        array = array.base
    return type(array) is not bytearray


def digest_of_array(array: Any) -> bytes | None:
    import xxhash  # Only the client has it.

    if type(array) is bytearray or (array.flags.c_contiguous and array.dtype.kind in "biufc"):
        return xxhash.xxh3_128_digest(array)
    return digest_of_pickle(array)


def digest_of_pickle(obj: object) -> bytes | None:
    import xxhash

    try:
        packed = pack(obj)
    except Exception:
        return None
    digest = xxhash.xxh3_128()
    for part in (*packed.pieces, *(buffer.raw() for buffer in packed.buffers)):
        digest.update(part)
    return digest.digest()

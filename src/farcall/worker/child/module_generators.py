"""Finds the random generators within a value that a worker keeps, such as a global of one of the user's modules."""

import gc
import itertools
import types
from collections.abc import Iterator
from typing import Any

from ...packing.inspection import nature
from ...packing.randomness.libraries import library_of
from ...shipping.world.owners import MACHINERY, is_users_class, is_users_namespace

# These lead to the whole process.
_DEAD_ENDS = (types.ModuleType, types.FrameType, types.TracebackType, types.CodeType)
_DEAD_END_LIBRARIES = frozenset({"logging", "threading", "concurrent", "asyncio", "multiprocessing", *MACHINERY})


def generators_in(value: object, seen: dict[int, object]) -> Iterator[Any]:
    """Yield the generators at any depth. The objects in `seen` are passed over, and those met are added."""
    level = [value]
    while level:
        # A value may hold millions of numbers in plain containers, so those are gone through by loops that run in C.
        kinds = set(map(type, level)) - nature.ATOMS
        objects = itertools.compress(level, map(kinds.__contains__, map(type, level)))
        new = {id(obj): obj for obj in objects if id(obj) not in seen}
        seen |= new
        level = []
        for cls, alike in itertools.groupby(new.values(), type):
            if cls in (list, tuple, set):
                level += gc.get_referents(*alike)
                continue
            for obj in alike:
                if library_of(obj):
                    yield obj
                else:
                    level += _parts_of(obj)


def _parts_of(obj: Any) -> list[Any]:
    cls = type(obj)
    if cls is types.FunctionType:
        is_followed = is_users_namespace(obj.__globals__) or "<locals>" in obj.__code__.co_qualname
        return [obj.__defaults__, obj.__kwdefaults__, obj.__closure__, vars(obj)] if is_followed else []
    if issubclass(cls, type):
        return list(vars(obj).values()) if is_users_class(obj) else []
    if issubclass(cls, _DEAD_ENDS) or nature.library_of(cls) in _DEAD_END_LIBRARIES:
        return []
    return [] if cls is dict and "__builtins__" in obj else gc.get_referents(obj)

"""Finds the random generators that one of the user's modules holds, at any depth."""

import gc
import types
from collections.abc import Iterator
from typing import Any

from ...packing.inspection import nature
from ...packing.randomness.libraries import library_of
from ...shipping.world.owners import MACHINERY, is_users_class, is_users_namespace

# These lead to the whole process.
_DEAD_ENDS = (types.ModuleType, types.FrameType, types.TracebackType, types.CodeType)
_DEAD_END_LIBRARIES = frozenset({"logging", "threading", "concurrent", "asyncio", "multiprocessing", *MACHINERY})


def generators_in(module: str, namespace: dict[str, Any], seen: dict[int, object]) -> Iterator[tuple[Any, str]]:
    """Each comes with what an error calls it. The objects in `seen` are passed over, and those met are added."""
    values = [(name, value) for name, value in list(namespace.items()) if not str(name).startswith("__")]
    seen[id(namespace)] = namespace
    for name, value in sorted(values, key=lambda pair: not library_of(pair[1])):
        pending = [value]
        for obj in pending:
            if type(obj) in nature.ATOMS or id(obj) in seen:
                continue
            seen[id(obj)] = obj
            if library_of(obj):
                yield obj, f"{module}.{name}" if obj is value else f"within {module}.{name}"
            else:
                pending += [part for part in _parts_of(obj) if type(part) not in nature.ATOMS]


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

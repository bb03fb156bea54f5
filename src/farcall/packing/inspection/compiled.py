"""Where a compiled function or type can be imported from, which its own attributes often do not say."""

import importlib.machinery
import sys
import types
from collections.abc import Iterator
from typing import Any

_SUFFIXES = tuple(importlib.machinery.EXTENSION_SUFFIXES)


def home_of(obj: Any) -> tuple[str, str] | None:
    """A module, and the dotted name in it that leads to `obj` itself."""
    name, declared = getattr(obj, "__name__", None), getattr(obj, "__module__", None)
    if not isinstance(name, str):
        return None
    # `duckdb` finishes what `_duckdb` defines, so a public twin that has the object too comes first.
    homes = [declared.lstrip("_"), declared] if isinstance(declared, str) and declared != "__main__" else []
    for module_name, module in _modules(homes):
        if vars(module).get(name) is obj:
            return module_name, name
        if module_name not in homes:
            continue
        for path in _paths(module, obj, name):
            found: object = module
            for part in path.split("."):
                found = getattr(found, part, None)
            if found is obj:
                return module_name, path
    return None


def _modules(first: list[str]) -> Iterator[tuple[str, types.ModuleType]]:
    yield from ((name, sys.modules[name]) for name in first if isinstance(sys.modules.get(name), types.ModuleType))
    for name, module in sorted(sys.modules.copy().items()):
        if type(module) is types.ModuleType and str(vars(module).get("__file__")).endswith(_SUFFIXES):
            yield name, module


def _paths(module: types.ModuleType, obj: object, name: str) -> Iterator[str]:
    yield str(getattr(obj, "__qualname__", name))
    # A pybind11 method does not know its class.
    for key, value in list(vars(module).items()):
        if issubclass(type(value), type) and name in vars(value):
            yield from (f"{key}.{name}", f"{key}.{name}.__func__")

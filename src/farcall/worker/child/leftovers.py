"""Notices whether tasks have left anything in the user's modules, such as a cached result or a global set on first use.

It may have been worked out from a world that the script has changed since, and then the process must not go on.
"""

import collections
import contextlib
import functools
import gc
import itertools
import operator
import sys
import threading
import types
from collections.abc import Container, Iterator, Mapping
from typing import Any

from ...packing.inspection.nature import ATOMS, is_native_code
from ...packing.state import attributes_of
from ...shipping.world.caches import CACHED_FUNCTION, table_of

_CONTAINERS = (dict, list, set, collections.deque, types.CellType, threading.local)
# They never change, and lead to objects that may.
_WRAPPERS = (tuple, types.MethodType, types.MappingProxyType, functools.partial, classmethod, staticmethod, property)


class Leftovers:
    """Keeps, for one process, a record of the user's modules as imports, edits and other setting up have left them."""

    def __init__(self) -> None:
        self._records: dict[str, _ModuleRecord | None] = {}
        self._depth = 0
        self._lock = threading.RLock()
        # As of the start of the latest `setting_up`.
        self.are_there = False

    @contextlib.contextmanager
    def setting_up(self, module: str | None = None) -> Iterator[None]:
        """What changes within is not the doing of a task. `module` is one that is being imported."""
        with self._lock:
            if not self._depth and not self.are_there:
                self.are_there = not all(record.holds() for record in self._records.values() if record)
            self._depth += 1
            if module:
                self._records[module] = None
        try:
            yield
        finally:
            with self._lock:
                self._depth -= 1
                if self.are_there:
                    self._records.clear()
                elif not self._depth:
                    self._renew()

    def _renew(self) -> None:
        for module, record in list(self._records.items()):
            if module in sys.modules and not (record and record.holds()):
                self._records[module] = _ModuleRecord(module, self._records)


class _ModuleRecord:
    """Records all that one module holds in its globals, containers, caches, closures and own objects."""

    def __init__(self, module: str, users_modules: Container[str]) -> None:
        self._module, self._users_modules = module, users_modules
        self._namespaces: list[Mapping[str, Any]] = [getattr(sys.modules[module], "__dict__", {})]
        self._holders: list[Any] = []
        seen: dict[int, Any] = {}
        level = _members(self._namespaces[0])
        while level:
            # These loops run in C, as a module may hold a great many objects.
            kinds = set(map(type, level)) - ATOMS
            objects = list(itertools.compress(level, map(kinds.__contains__, map(type, level))))
            by_id = dict(zip(map(id, objects), objects, strict=True))
            new = map(by_id.__getitem__, list(itertools.filterfalse(seen.__contains__, by_id)))
            seen |= by_id
            level = []
            for cls, alike in itertools.groupby(new, type):
                level += self._parts(cls, alike)
        self._before = self._read()

    def holds(self) -> bool:
        now = self._read()
        return len(now) == len(self._before) and all(map(operator.is_, now, self._before))

    def _read(self) -> list[Any]:
        found = gc.get_referents(*self._holders)
        for namespace in self._namespaces:
            found += _members(namespace)
        return found

    def _parts(self, cls: type, alike: Iterator[Any]) -> list[Any]:
        """Watch some objects of one type. Returns what they hold."""
        if cls is types.FunctionType or cls is CACHED_FUNCTION or issubclass(cls, type):
            return [part for obj in alike for part in self._definition(obj)]
        if issubclass(cls, _WRAPPERS):
            return gc.get_referents(*alike)
        objects = list(alike)
        if not (issubclass(cls, _CONTAINERS) or self._is_users(cls) or _is_record_or_table(cls)):
            is_callable = any("__call__" in vars(base) for base in cls.__mro__) and not is_native_code(cls)
            # What a library's decorator has made may have a cache.
            objects = [obj for obj in objects if is_callable and "__wrapped__" in attributes_of(obj)]
        if cls.__dictoffset__:
            for obj in objects:
                with contextlib.suppress(AttributeError):
                    object.__getattribute__(obj, "__dict__")  # Python may make it only now, which changes the object.
        self._holders += objects
        return gc.get_referents(*objects)

    def _definition(self, obj: Any) -> list[Any]:
        home = getattr(obj, "__module__", None)
        is_named = "<" not in str(getattr(obj, "__qualname__", "<"))
        if is_named and home != self._module and home in self._users_modules:
            return []  # It is in the record of its own module.
        if isinstance(obj, type):
            if not self._is_users(obj) or hasattr(obj, "_member_map_"):
                return []
            self._namespaces.append(vars(obj))
            return _members(vars(obj))
        if not (self._is_users(obj) or "__wrapped__" in vars(obj)):
            return []
        if type(obj) is CACHED_FUNCTION:
            return [table_of(obj), vars(obj)]
        # The closure of a `singledispatch` function only remembers what its registry says.
        closure = None if "_clear_cache" in vars(obj) else obj.__closure__
        return [vars(obj), closure, obj.__defaults__, obj.__kwdefaults__]

    def _is_users(self, definition: Any) -> bool:
        home = getattr(definition, "__module__", None)
        return type(home) is str and (home == "__main__" or home in self._users_modules)


def _is_record_or_table(cls: type) -> bool:
    """Whether a library's object only holds what it is given, as a namespace or a cache of cachetools does."""
    is_record = (cls.__module__, cls.__name__) in (("types", "SimpleNamespace"), ("argparse", "Namespace"))
    return is_record or (Mapping in cls.__mro__ and cls.__module__ != "os")


def _members(namespace: Mapping[str, Any]) -> list[Any]:
    """The values in a module or a class, without what Python adds as they are used, such as `__slotnames__`."""
    members = [(str(name), value) for name, value in list(namespace.items()) if not str(name).startswith("__annotat")]
    return [value for name, value in members if not name.startswith("__") or callable(value)]

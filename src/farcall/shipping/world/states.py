"""The state of one global of a module at some moment, and the edits that lead from there to its present state."""

import collections
import enum
import functools
import gc
import io
import itertools
import operator
import sys
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from ...packing import registry
from ...packing.inspection import nature
from ...packing.inspection.places import LARGE, WatchedPlaces
from ...packing.parts import pack
from ...packing.state import native_base, slot_descriptors
from .edits import ATTRIBUTE, CONTENT, ITEM, PROXIED, Edit, Path, Step, fields_of
from .owners import home_of, is_library, is_users_class, is_users_namespace, namespace_of

ABSENT = object()

CACHED_FUNCTION = type(functools.cache(repr))
# Objects that never change, with the attributes that lead on from them.
_WRAPPERS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    classmethod: ("__func__",),
    staticmethod: ("__func__",),
    property: ("fget", "fset", "fdel"),
    functools.partial: ("func", "args", "keywords"),
    functools.cached_property: ("func",),
    CACHED_FUNCTION: ("__wrapped__",),
}
_CONTAINERS = (dict, list, set, collections.deque)
_RECORDS = {("types", "SimpleNamespace"), ("argparse", "Namespace")}
# Their objects belong to the process, describe types, or change only by caching.
_STATELESS_LIBRARIES = frozenset(
    {"_abc", "_thread", "threading", "multiprocessing", "concurrent", "asyncio", "logging", "loguru", "os", "farcall"}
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


class _Makeup(enum.Enum):
    """How the state of an object is found."""

    NONE = enum.auto()
    FUNCTION = enum.auto()
    CLASS = enum.auto()
    WRAPPER = enum.auto()
    # A container, a closure cell, or an instance whose attributes are all its state.
    OPEN = enum.auto()
    ARRAY = enum.auto()
    # A library's object, whose state is what its pickle holds.
    OPAQUE = enum.auto()


_makeups: dict[type, _Makeup] = registry.new_cache()


class _Noted(NamedTuple):
    """One object that can change, with what it held."""

    path: Path
    obj: Any
    # Attributes or items as a dict; other content as a list; or a check that nothing within has changed.
    held: dict[Any, Any] | list[Any] | Callable[[], bool]
    # The kind of edit that changes it. With None it can only be replaced.
    kind: str | None


class GlobalState:
    """All that can change within the value of one global, as it is now."""

    def __init__(self, module: str, name: str, value: object, older: Mapping[object, object] = {}) -> None:
        """An object that is in `older`, the `contents` of other states, is taken as it was then."""
        self._older = older
        self._home, self.value = (module, name), value
        self._path: Path = ((ATTRIBUTE, name),)
        self._nodes: list[_Noted] = []
        # What is quick to check; and the checks that read the bytes of arrays and of libraries' objects.
        self.places = WatchedPlaces()
        self.slow_checks: list[Callable[[], bool]] = []
        seen: dict[int, object] = {}
        pending: list[tuple[Path, object]] = [] if is_a_librarys(name, value) else [(self._path, value)]
        for path, obj in pending:
            if type(obj) not in nature.ATOMS and id(obj) not in seen and obj is not ABSENT:
                seen[id(obj)] = obj
                pending += [((*path, step), part) for step, part in self._visit(path, obj)]
        self._older = {}

    def contents(self) -> dict[object, object]:
        """What each object held, by its id and the kind of edit that changes it."""
        return {(id(node.obj), node.kind): node.held for node in self._nodes}

    def edits(self, value: object, *, slowly: bool = True) -> list[Edit]:
        """What turns this state into that of `value`, which the global now has. `slowly` includes the slow checks."""
        if not is_same(value, self.value):
            return [rebinding(self._path, value)]
        edits: list[Edit] = []
        replaced: set[Path] = set()
        for node in self._nodes:
            if replaced and any(node.path[:end] in replaced for end in range(1, len(node.path) + 1)):
                continue
            if not slowly and node.held in self.slow_checks:
                continue
            if edit := self._edit(node):
                edits.append(edit)
                replaced.update(_replaced_by(edit, node))
        return edits

    def former(self, path: Path) -> object:
        """What the attribute or item at `path` was."""
        if path == self._path:
            return self.value
        for node in self._nodes:
            if node.path == path[:-1] and node.kind == path[-1][0] and isinstance(node.held, dict):
                return node.held.get(path[-1][1], ABSENT)
        return ABSENT

    def _visit(self, path: Path, obj: Any) -> list[tuple[Step, Any]]:
        """Note the object's own state. Returns the objects that it holds."""
        kind = _kind_of(type(obj))
        if kind in (_Makeup.FUNCTION, _Makeup.CLASS):
            return self._definition(path, obj, kind)
        if kind is _Makeup.WRAPPER:
            if isinstance(obj, tuple):
                return self._sequence(path, obj, list(obj))
            if type(obj) is types.MappingProxyType:
                return [((PROXIED, None), gc.get_referents(obj)[0])]
            return [((ATTRIBUTE, name), getattr(obj, name, None)) for name in _WRAPPERS[type(obj)]]
        if kind is _Makeup.OPEN:
            return [*self._container(path, obj), *self._instance(path, obj)]
        if kind is _Makeup.ARRAY and not _is_constant(obj):
            self._by_digest(path, obj, _digest_of_array, CONTENT)
        elif kind is _Makeup.OPAQUE:
            self._by_digest(path, obj, _digest_of_pickle, None)
        return []

    def _definition(self, path: Path, obj: Any, kind: _Makeup) -> list[tuple[Step, Any]]:
        if path != self._path and home_of(obj) not in (None, self._home):
            return []  # It is part of another global.
        if kind is _Makeup.CLASS:
            if not is_users_class(obj):
                return []
            members = gc.get_referents(vars(obj))[0]
            self.places.dicts.append(members)
            return self._attributes(path, obj)
        if not is_users_namespace(obj.__globals__):  # A library's decorator may have made it.
            return [((ATTRIBUTE, name), vars(obj)[name]) for name in ("__wrapped__", "registry") if name in vars(obj)]
        self.places.add_container(vars(obj))
        self.places.holders.append(obj)
        return [*self._attributes(path, obj), ((ATTRIBUTE, "__closure__"), obj.__closure__)]

    def _instance(self, path: Path, obj: Any) -> list[tuple[Step, Any]]:
        cls = type(obj)
        if cls is types.CellType:
            self.places.add_cell(obj)
        elif cls.__dictoffset__ or nature.slots_of(cls):
            if cls.__dictoffset__:
                self.places.add_container(object.__getattribute__(obj, "__dict__"))
                self.places.attributes.append((obj, "__dict__"))
            self.places.attributes += [(obj, name) for name, _ in slot_descriptors(cls)]
        else:
            return []
        return self._attributes(path, obj)

    def _attributes(self, path: Path, obj: Any) -> list[tuple[Step, Any]]:
        fields = self._older.get((id(obj), ATTRIBUTE))
        if not isinstance(fields, dict):
            fields = state_fields(obj)
        self._nodes.append(_Noted(path, obj, fields, ATTRIBUTE))
        return [((ATTRIBUTE, name), value) for name, value in fields.items()]

    def _container(self, path: Path, obj: Any) -> list[tuple[Step, Any]]:
        if not isinstance(obj, _CONTAINERS):
            return []
        self.places.add_container(obj)
        kind = ITEM if isinstance(obj, dict) else CONTENT
        held = self._older.get((id(obj), kind))
        if not isinstance(held, dict | list):
            held = _items_of(obj)
        self._nodes.append(_Noted(path, obj, held, kind))
        if isinstance(obj, set):
            return []
        if isinstance(held, list):
            return self._sequence(path, obj, held)
        if self._is_plain_data(path, obj, list(held.values())):
            return []
        return [((ITEM, key), value) for key, value in held.items()]

    def _sequence(self, path: Path, obj: Any, items: list[Any]) -> list[tuple[Step, Any]]:
        return [] if self._is_plain_data(path, obj, items) else [((ITEM, at), item) for at, item in enumerate(items)]

    def _is_plain_data(self, path: Path, obj: Any, items: list[Any]) -> bool:
        """Many small lists and dicts in one container count as one object, which is far quicker to note."""
        if nature.ATOMS.issuperset(map(type, items)):
            return True
        within = WatchedPlaces()
        if len(items) < LARGE or isinstance(obj, tuple) or within.add_nested(items):
            return False
        inner = WatchedPlaces()
        inner.readers = within.readers
        self.places.add(inner)
        # Ahead of the container's own node, whose edit this one's includes.
        self._nodes.insert(len(self._nodes) - 1, _Noted(path, obj, inner.check(), CONTENT))
        return True

    def _by_digest(self, path: Path, obj: Any, digest: Callable[[Any], bytes | None], kind: str | None) -> None:
        # An object that cannot be copied, such as a connection, has no state that could be sent.
        if (before := digest(obj)) is not None:
            self.slow_checks.append(lambda: digest(obj) == before)
            self._nodes.append(_Noted(path, obj, self.slow_checks[-1], kind))

    def _edit(self, node: _Noted) -> Edit | None:
        path, obj, held, kind = node
        if callable(held):
            if held():
                return None
            return whole_content(path, obj) if kind else self._replacement(path, obj)
        now = state_fields(obj) if kind == ATTRIBUTE else _items_of(obj)
        if isinstance(held, list):
            return _edit_of_content(path, obj, held, list(now))
        assert isinstance(now, dict) and kind
        if _are_same(list(now), list(held)) and _are_same(list(now.values()), list(held.values())):
            return None
        removed = tuple(key for key in held if key not in now)
        if kind == ITEM and not _are_equal_keys(now, held):
            return whole_content(path, obj)
        values = {key: value for key, value in now.items() if not is_same(value, held.get(key, ABSENT))}
        return Edit(path, kind, values, removed) if values or removed else None

    def _replacement(self, path: Path, obj: Any) -> Edit:
        """An edit of the nearest object above `path` that can be given a new part."""
        for end in range(len(path) - 1, 0, -1):
            kind, key = path[end]
            for node in self._nodes:
                if node.path == path[:end] and node.kind == CONTENT and kind == ITEM:
                    return whole_content(node.path, node.obj)
                if node.path == path[:end] and node.kind == kind and isinstance(node.held, dict) and key in node.held:
                    return Edit(node.path, kind, {key: node.held[key]})
        return rebinding(self._path, self.value)


def rebinding(path: Path, value: object) -> Edit:
    """The edit that gives the attribute or item at `path` this value, or deletes it."""
    kind, key = path[-1]
    return Edit(path[:-1], kind, {}, (key,)) if value is ABSENT else Edit(path[:-1], kind, {key: value})


def whole_content(path: Path, container: Any) -> Edit:
    if isinstance(container, set):
        return Edit(path, CONTENT, set(container))
    return Edit(path, CONTENT, _items_of(container) if isinstance(container, _CONTAINERS) else container)


def whole_value(path: Path, value: object) -> list[Edit]:
    """The edits that give the object at `path` the whole state of `value`: in place, where that can be done."""
    if _kind_of(type(value)) is _Makeup.OPAQUE:
        return [rebinding(path, value)]
    edits = [Edit(path, ATTRIBUTE, fields)] if (fields := state_fields(value)) else []
    if isinstance(value, _CONTAINERS) or (_kind_of(type(value)) is _Makeup.ARRAY and not _is_constant(value)):
        edits.append(whole_content(path, value))
    return edits


def is_same(first: object, second: object) -> bool:
    """Whether they are one object, or numbers or texts that nothing could tell apart."""
    if first is second:
        return True
    cls = type(first)
    return (
        cls is type(second) and cls in nature.ATOMS and first == second and (bool(first) or str(first) == str(second))
    )


def state_fields(obj: Any) -> dict[str, Any]:
    """The attributes of `obj`, without those that Python adds to a class as it is used, such as `__slotnames__`."""
    fields = fields_of(obj)
    if not issubclass(type(obj), type):
        return fields
    return {name: value for name, value in fields.items() if not _is_bookkeeping(name, value)}


def may_change_within(value: object) -> bool:
    return _kind_of(type(value)) in (_Makeup.OPEN, _Makeup.ARRAY, _Makeup.OPAQUE)


def is_a_librarys(name: str, value: object) -> bool:
    """Whether a global is only a library's object of that name, as after `from scipy.stats import norm`."""
    if _kind_of(type(value)) is not _Makeup.OPAQUE:
        return False
    parts = str(type(value).__module__).split(".")
    homes = [namespace_of(sys.modules.get(".".join(parts[:end]))) for end in range(1, len(parts) + 1)]
    return any(home.get(name) is value and is_library(home) for home in homes)


def _is_bookkeeping(name: str, value: object) -> bool:
    is_reserved = name.startswith("_") and name.endswith("_")
    is_method = type(value) is types.FunctionType or type(value) in _WRAPPERS
    return name.startswith(("_abc_", "__annotat")) or (is_reserved and not is_method)


def _items_of(container: Any) -> dict[Any, Any] | list[Any]:
    if isinstance(container, collections.OrderedDict):
        return dict(collections.OrderedDict.items(container))
    return dict(dict.items(container)) if isinstance(container, dict) else list(container)


def _are_same(first: list[Any], second: list[Any]) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second))


def _are_equal_keys(now: dict[Any, Any], held: dict[Any, Any]) -> bool:
    """Whether the keys that both have come first, in their old order, so that setting the others gives `now`."""
    common = [key for key in held if key in now]
    return common == list(itertools.islice(now, len(common)))


def _edit_of_content(path: Path, container: Any, held: list[Any], now: list[Any]) -> Edit | None:
    if _are_same(now, held):
        return None
    if isinstance(container, set):
        return None if set(map(id, now)) == set(map(id, held)) else whole_content(path, container)
    # Only what was appended is sent, so that what the module itself put there stays the worker's own.
    kept = len(held) if _are_same(now[: len(held)], held) else 0
    return Edit(path, CONTENT, now[kept:], kept=kept)


def _replaced_by(edit: Edit, node: _Noted) -> Iterator[Path]:
    if edit.kind != CONTENT:
        yield from ((*edit.path, (edit.kind, key)) for key in (*edit.values, *edit.removed))
    elif callable(node.held) and edit.path == node.path:
        yield edit.path
    elif not edit.kept:
        keys = (
            node.held
            if isinstance(node.held, dict)
            else range(len(edit.values) if callable(node.held) else len(node.held))
        )
        yield from ((*edit.path, (ITEM, key)) for key in keys)


def _kind_of(cls: type) -> _Makeup:
    return _makeups.get(cls) or _makeups.setdefault(cls, _makeup_of(cls))


def _makeup_of(cls: type) -> _Makeup:
    if cls is types.FunctionType:
        return _Makeup.FUNCTION
    if issubclass(cls, type):
        return _Makeup.CLASS
    if cls in _WRAPPERS or cls is types.MappingProxyType or issubclass(cls, tuple):
        return _Makeup.WRAPPER
    if cls is types.CellType or (cls.__module__, cls.__name__) in _RECORDS:
        return _Makeup.OPEN
    if issubclass(cls, _CONTAINERS) and (cls.__module__ in ("builtins", "collections") or is_users_class(cls)):
        return _Makeup.OPEN
    if cls is bytearray or (cls.__module__, cls.__name__) in (("numpy", "ndarray"), ("numpy", "memmap")):
        return _Makeup.ARRAY
    if (
        nature.is_immutable(cls)
        or issubclass(cls, types.ModuleType | enum.Enum | io.IOBase)
        or cls.__module__ in ("builtins", "types", "collections.abc")
        or nature.library_of(cls) in _STATELESS_LIBRARIES
        or nature.is_native_code(cls)
    ):
        return _Makeup.NONE
    if cls.__module__ == "itertools":  # Python warns when one is pickled, and from 3.14 on cannot do it.
        return _Makeup.NONE
    if is_users_class(cls):
        return _Makeup.OPEN if native_base(cls) in (object, types.SimpleNamespace) else _Makeup.OPAQUE
    # A descriptor, such as a function that a library has compiled, is code and not data.
    return _Makeup.NONE if any("__get__" in vars(base) for base in cls.__mro__) else _Makeup.OPAQUE


def _is_constant(array: Any) -> bool:
    """Whether nothing can write to an array, or what does so writes to a file that workers read for themselves."""
    while hasattr(array, "flags") and type(array).__name__ != "memmap":
        if array.flags.writeable:
            return False
        array = array.base
    return type(array) is not bytearray


def _digest_of_array(array: Any) -> bytes | None:
    import xxhash  # Only the client has it.

    if type(array) is bytearray or (array.flags.c_contiguous and array.dtype.kind in "biufc"):
        return xxhash.xxh3_128_digest(array)
    return _digest_of_pickle(array)


def _digest_of_pickle(obj: object) -> bytes | None:
    import xxhash

    try:
        packed = pack(obj)
    except Exception:
        return None
    digest = xxhash.xxh3_128()
    for part in (*packed.pieces, *(buffer.raw() for buffer in packed.buffers)):
        digest.update(part)
    return digest.digest()

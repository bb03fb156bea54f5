"""Records the state of one global of a module at some moment, and finds the edits that lead from there to the present.

The record does not copy the value. It lists each object within that can change, with the parts that it held, so a
comparison is mostly by identity and an edit has only what is new.
"""

import collections
import contextvars
import functools
import gc
import itertools
import operator
import threading
import types
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from ...packing.inspection import nature
from ...packing.inspection.places import LARGE, WatchedPlaces
from ...packing.inspection.sharing import is_changeable
from ...packing.state import slot_descriptors
from . import caches
from .caches import CACHED_FUNCTION
from .edits import ASSIGNMENT, ATTRIBUTE, CONTENT, ENTRY, ITEM, PROXIED, Edit, Path, Step, closure_field, fields_of
from .makeup import (
    CONTAINERS,
    WRAPPERS,
    Makeup,
    digest_of_array,
    digest_of_pickle,
    is_a_librarys,
    is_constant,
    makeup_of,
    may_change_within,
)
from .owners import home_of, is_own_module, is_users_class, is_users_namespace

ABSENT = object()

# By id, each `threading.local` that has been found in a global.
thread_locals: weakref.WeakValueDictionary[int, threading.local] = weakref.WeakValueDictionary()


class _Noted(NamedTuple):
    """Records one object that can change, with what it held."""

    path: Path
    obj: Any
    # Attributes or items as a dict; other content as a list; or a check that nothing within has changed.
    held: dict[Any, Any] | list[Any] | Callable[[], bool]
    # The kind of edit that changes it. With None it can only be replaced.
    kind: str | None


class GlobalState:
    """Records all that can change within the value of one global, as it is when this is made.

    It serves both as a module's baseline, from which `edits` measures, and to notice the next change, by `places` and
    `slow_checks`.
    """

    def __init__(self, module: str, name: str, value: object, older: Mapping[object, object] = {}) -> None:
        """An object that is in `older`, the `contents` of other states, is taken as it was then."""
        self._older = older
        self._home, self.value = (module, name), value
        self._path: Path = ((ATTRIBUTE, name),)
        self._nodes: list[_Noted] = []
        # The large containers that count as one object, each with the containers within.
        self._plain_data: list[tuple[_Noted, list[Any]]] = []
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

    def find(self, wanted: set[int]) -> Iterator[tuple[Path, Any]]:
        """The objects within that have one of these ids, each after its path."""
        for key in self._by_id.keys() & wanted:
            yield self._by_id[key].path, self._by_id[key].obj
        for node, inner in self._plain_data:
            if not wanted.isdisjoint(map(id, inner)) and callable(node.held) and node.held():
                yield from ((path, obj) for path, obj in _plain_parts(node.path, node.obj) if id(obj) in wanted)

    def arrays(self) -> list[tuple[Path, Any]]:
        return [(node.path, node.obj) for node in self._nodes if makeup_of(type(node.obj)) is Makeup.ARRAY]

    @functools.cached_property
    def _by_id(self) -> dict[int, _Noted]:
        return {id(node.obj): node for node in self._nodes}

    def _visit(self, path: Path, obj: Any) -> list[tuple[Step, Any]]:
        """Note the object's own state. Returns the objects that it holds."""
        kind = makeup_of(type(obj))
        if kind in (Makeup.FUNCTION, Makeup.CLASS):
            return self._definition(path, obj, kind)
        if kind is Makeup.WRAPPER:
            if isinstance(obj, tuple):
                return self._sequence(path, obj, list(obj))
            if type(obj) is types.MappingProxyType:
                return [((PROXIED, None), gc.get_referents(obj)[0])]
            parts = [((ATTRIBUTE, name), getattr(obj, name, None)) for name in WRAPPERS[type(obj)]]
            if type(obj) is property:  # IPython's autoreload can take its setter away.
                self.places.holders.append(obj)
                self._nodes.append(_Noted(path, obj, _reader_of_accessors(obj), None))
            return [*parts, *self._entries(path, obj)] if type(obj) is CACHED_FUNCTION else parts
        if kind is Makeup.OPEN:
            return [*self._container(path, obj), *self._instance(path, obj)]
        if kind is Makeup.ARRAY and not is_constant(obj):
            self._by_digest(path, obj, digest_of_array, CONTENT)
        elif kind is Makeup.OPAQUE:
            self._by_digest(path, obj, digest_of_pickle, None)
            self._options(path, obj)
            for name, part in fields_of(obj).items():
                if not name.startswith("_") and nature.library_of(type(part)) == nature.library_of(type(obj)):
                    self._options((*path, (ATTRIBUTE, name)), part)
        return []

    def _entries(self, path: Path, cached: Any) -> list[tuple[Step, Any]]:
        if home_of(cached) not in (None, self._home) or not caches.is_users_cache(cached):
            return []
        self.places.dicts.append(caches.table_of(cached))
        entries = self._older.get((id(cached), ENTRY))
        if not isinstance(entries, dict):
            entries = caches.entries_of(cached)
        self._nodes.append(_Noted(path, cached, entries, ENTRY))
        return [((ENTRY, arguments), result) for arguments, result in entries.items()]

    def _options(self, path: Path, obj: Any) -> None:
        """A library's object may have no pickle, or one that is only its name. Its numbers and texts still show."""
        if type(obj).__dictoffset__ and (options := _options_of(obj)):
            self.places.entries += [(object.__getattribute__(obj, "__dict__"), name) for name in options]
            self._nodes.append(_Noted(path, obj, options, ASSIGNMENT))

    def _definition(self, path: Path, obj: Any, kind: Makeup) -> list[tuple[Step, Any]]:
        if path != self._path and home_of(obj) not in (None, self._home):
            return []  # It is part of another global.
        if kind is Makeup.CLASS:
            if not is_users_class(obj):
                return []
            members = gc.get_referents(vars(obj))[0]
            self.places.dicts.append(members)
            return self._attributes(path, obj)
        if not is_users_namespace(obj.__globals__):  # A library's decorator may have made it.
            if "<locals>" in obj.__qualname__ or is_own_module(str(obj.__module__)):
                self.places.holders.append(obj)
                self._attributes(path, obj)
            return [((ATTRIBUTE, name), vars(obj)[name]) for name in ("__wrapped__", "registry") if name in vars(obj)]
        self.places.add_container(vars(obj))
        self.places.holders.append(obj)
        return self._attributes(path, obj)

    def _instance(self, path: Path, obj: Any) -> list[tuple[Step, Any]]:
        cls = type(obj)
        if cls is types.CellType:
            self.places.add_cell(obj)
        elif cls is contextvars.ContextVar or issubclass(cls, threading.local):
            self.places.readers.append(_reader_of_fields(obj))
            if cls is not contextvars.ContextVar:
                thread_locals[id(obj)] = obj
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
            fields = state_fields(obj) | closure_field(obj)
        self._nodes.append(_Noted(path, obj, fields, ATTRIBUTE))
        return [((ATTRIBUTE, name), value) for name, value in fields.items()]

    def _container(self, path: Path, obj: Any) -> list[tuple[Step, Any]]:
        if not isinstance(obj, CONTAINERS):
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
        node = _Noted(path, obj, inner.check(), CONTENT)
        self._nodes.insert(len(self._nodes) - 1, node)
        self._plain_data.append((node, within.nested))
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
        if kind == ENTRY and isinstance(held, dict):
            return _edit_of_entries(path, obj, held)
        if kind == ASSIGNMENT and isinstance(held, dict):
            return _edit_of_options(path, obj, held)
        if type(obj) is types.FunctionType and isinstance(held, dict):
            return _edit_of_function(path, obj, held)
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
    return Edit(path, CONTENT, _items_of(container) if isinstance(container, CONTAINERS) else container)


def whole_value(path: Path, value: object) -> list[Edit]:
    """The edits that give the object at `path` the whole state of `value`: in place, where that can be done."""
    if makeup_of(type(value)) is Makeup.OPAQUE:
        return [rebinding(path, value)]
    edits = [Edit(path, ATTRIBUTE, fields)] if (fields := state_fields(value)) else []
    if isinstance(value, CONTAINERS) or (makeup_of(type(value)) is Makeup.ARRAY and not is_constant(value)):
        edits.append(whole_content(path, value))
    return edits


def is_replaced(path: Path, edits: list[Edit]) -> bool:
    """Whether these edits put another object at `path`, or at a place on the way there."""
    for edit in edits:
        if len(edit.path) < len(path) and path[: len(edit.path)] == edit.path:
            kind, key = path[len(edit.path)]
            if edit.kind == CONTENT and kind == ITEM and not (edit.kept and key < edit.kept):
                return True
            if edit.kind == kind and (key in edit.values or key in edit.removed):
                return True
    return False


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


def _is_bookkeeping(name: str, value: object) -> bool:
    is_reserved = name.startswith("_") and name.endswith("_")
    is_method = type(value) is types.FunctionType or type(value) in WRAPPERS
    return name.startswith(("_abc_", "__annotat")) or (is_reserved and not is_method)


def _items_of(container: Any) -> dict[Any, Any] | list[Any]:
    if isinstance(container, collections.OrderedDict):
        return dict(collections.OrderedDict.items(container))
    return dict(dict.items(container)) if isinstance(container, dict) else list(container)


def _plain_parts(path: Path, container: Any) -> list[tuple[Path, Any]]:
    """A container of plain data and all the containers within it, each after its path."""
    found, seen = [(path, container)], {id(container)}
    for start, outer in found:
        if isinstance(outer, set | frozenset):
            continue
        items = dict.items(outer) if isinstance(outer, dict) else enumerate(outer)
        for key, item in items:
            if type(item) not in nature.ATOMS and id(item) not in seen:
                seen.add(id(item))
                found.append(((*start, (ITEM, key)), item))
    return found


def _reader_of_fields(obj: Any) -> Callable[[], bool]:
    """For an object whose fields depend on the thread or the context that reads them."""
    before = fields_of(obj)

    def is_unchanged() -> bool:
        now = fields_of(obj)
        return now.keys() == before.keys() and all(map(operator.is_, now.values(), before.values()))

    return is_unchanged


def _reader_of_accessors(obj: property) -> Callable[[], bool]:
    before = [obj.fget, obj.fset, obj.fdel]
    return lambda: _are_same([obj.fget, obj.fset, obj.fdel], before)


def _edit_of_function(path: Path, function: types.FunctionType, held: dict[str, Any]) -> Edit | None:
    """Return the change to a function. Its closure comes first, since its code must fit that."""
    has_same_cells = _are_same(list(function.__closure__ or ()), list(held["__closure__"] or ()))
    wraps_the_same = vars(function).get("__wrapped__") is held.get("__wrapped__")
    # The wrapper that a library's decorator has made may count its calls or compile itself, on a worker too.
    if has_same_cells and wraps_the_same and not is_users_namespace(function.__globals__):
        return None
    now = state_fields(function)
    values = {} if has_same_cells else closure_field(function) | {"__code__": function.__code__}
    values |= {name: value for name, value in now.items() if not is_same(value, held.get(name, ABSENT))}
    removed = tuple(name for name in held if name not in now and name != "__closure__")
    return Edit(path, ATTRIBUTE, values, removed) if values or removed else None


def _options_of(obj: Any) -> dict[str, Any]:
    defaults = {name: value for base in type(obj).__mro__[::-1] for name, value in vars(base).items() if name[0] != "_"}
    return {name: value for name, value in (defaults | fields_of(obj)).items() if type(value) in nature.ATOMS}


def _edit_of_options(path: Path, obj: Any, held: dict[str, Any]) -> Edit | None:
    """It only names the attributes and properties that may have been assigned, since to read a property runs code."""
    now = fields_of(obj)
    names = [name for name, value in held.items() if name in now and not is_same(now[name], value)]
    if not names:
        return None
    members = (member for base in type(obj).__mro__ for member in vars(base).items())
    names += [name for name, member in members if isinstance(member, property) and member.fset]
    return Edit(path, ASSIGNMENT, dict.fromkeys(names))


def _edit_of_entries(path: Path, cached: Any, held: dict[caches.CachedArguments, Any]) -> Edit | None:
    """A new result is sent if the script can have changed it. A worker works out any other for itself."""
    now = caches.entries_of(cached)
    values = {
        arguments: result
        for arguments, result in now.items()
        if type(result) not in nature.ATOMS and arguments not in held and is_changeable(result)
        if _can_be_found(arguments)
    }
    removed = tuple(key for key, result in held.items() if not is_same(now.get(key, ABSENT), result))
    values |= {key: now[key] for key in removed if key in now}
    return Edit(path, ENTRY, values, removed) if values or removed else None


def unchangeable_results(cached: Any) -> dict[caches.CachedArguments, Any]:
    """Return the entries of a cached function that its edits leave for a worker to work out."""
    entries = caches.entries_of(cached) if caches.is_users_cache(cached) else {}
    return {
        arguments: result
        for arguments, result in entries.items()
        if (type(result) in nature.ATOMS or not is_changeable(result)) and _can_be_found(arguments)
    }


def _can_be_found(arguments: caches.CachedArguments) -> bool:
    positional, keywords = arguments
    return not any(map(_is_individual, (*positional, *dict(keywords).values())))


def _is_individual(obj: object) -> bool:
    """Whether no copy of it would find its entry, as for the `self` of most methods."""
    return type(obj).__eq__ is object.__eq__ and may_change_within(obj)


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

"""Whether things that were packed apart have state in common, so that only one pickle keeps them faithful."""

import collections
import enum
import functools
import gc
import itertools
import types
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

from .. import registry, singletons
from ..parts import Packed
from ..state import attributes_of
from . import nature
from .ownership import is_installed
from .writes import Use, uses_of

# Above this many bytes, a copy for each task needs a write that the code plainly shows.
_CHEAP_TO_REPEAT = 256 << 10
_MOST_OBJECTS = 20_000
_MOST_LEVELS = 6

_CONTAINERS = (list, dict, set, collections.deque)
_WEAK_CONTAINERS = (weakref.WeakKeyDictionary, weakref.WeakSet)
_BINDERS = (types.MethodType, types.BuiltinMethodType, functools.partial)
# Their objects are one for each process, or have no state that code would pass values through.
_STATELESS_LIBRARIES = frozenset({"_abc", "_thread", "ctypes", "cffi", "dataclasses", "logging", "os", "typing"})


class _Kind(enum.Enum):
    STATELESS = enum.auto()
    FUNCTION = enum.auto()
    FROZEN = enum.auto()
    BINDER = enum.auto()  # Calling it hands over what it holds.
    DATA = enum.auto()
    INDIVIDUAL = enum.auto()  # Equal only to itself, so a copy is never found in a list or a dict.
    ARRAY = enum.auto()  # Passed to functions all the time, and hardly ever changed by them.
    OPAQUE = enum.auto()


_MUTABLE = (_Kind.DATA, _Kind.INDIVIDUAL, _Kind.ARRAY, _Kind.OPAQUE)
_kinds: dict[type, _Kind] = registry.new_cache()


class Reach:
    """The state that a packed function, class or list of arguments leads to. It is worked out on demand."""

    def __init__(self, packed: Packed, roots: Iterable[Any]) -> None:
        self._callables, self._roots = packed.callables, list(roots)
        self.size = sum([memoryview(part).nbytes for part in (*packed.pieces, *packed.buffers)])

    @classmethod
    def of_class(cls, packed: Packed, defined: type) -> "Reach":
        bases = filter(nature.travels_by_value, defined.__mro__)
        members = (vars(base).items() for base in bases if not issubclass(base, enum.Enum))
        return cls(packed, (value for name, value in itertools.chain(*members) if not name.startswith("__")))

    @functools.cached_property
    def state(self) -> "_State":
        state = _State([obj for obj in self._callables if type(obj) is types.FunctionType])
        state.hold(self._roots)
        return state

    @functools.cached_property
    def is_quiet(self) -> bool:
        """Whether its code changes nothing, and it holds nothing that is known by identity."""
        return not (self.state.written or self.state.lent or self.state.has_individuals)

    def has_any(self, packed: Packed) -> bool:
        """False if nothing here that is known by identity can be in `packed`."""
        return self.state.has_individuals or not self.state.functions.isdisjoint(map(id, packed.callables))

    def shares_variables_with(self, other: "Reach") -> bool:
        """Whether the code of one may change something that the other sees."""
        mine, theirs = self.state, other.state
        if not (mine.written.isdisjoint(theirs.seen) and theirs.written.isdisjoint(mine.seen)):
            return True
        is_lent = not (mine.lent.isdisjoint(theirs.seen) and theirs.lent.isdisjoint(mine.seen))
        return is_lent and max(self.size, other.size) < _CHEAP_TO_REPEAT


class _State:
    """Objects are known by their ids, and variables by their cell's id or their namespace's id and their name."""

    def __init__(self, functions: Sequence[types.FunctionType]) -> None:
        self.functions = set(map(id, functions))
        self.objects: dict[int, object] = {}
        self.has_individuals = False
        self.seen: set[object] = set()
        self.lent: set[object] = set()
        self.written: set[object] = set()
        for function in functions:
            # A library's wrapper, such as that of a dataclass's `__repr__`, keeps its state to itself.
            if not is_installed(function.__code__.co_filename):
                self._add_function(function)

    def hold(self, values: Sequence[Any]) -> list[Any]:
        found = [obj for obj in _under(values) if _kind(obj) in _MUTABLE]
        self.objects.update(zip(map(id, found), found, strict=True))
        self.seen.update(map(id, found))
        self.has_individuals |= _Kind.INDIVIDUAL in map(_kind, found)
        return found

    def _add_function(self, function: types.FunctionType) -> None:
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        for (name, is_global), use in uses_of(function.__code__).items():
            variable = (id(function.__globals__), name) if is_global else id(cells[name])
            self.seen.add(variable)
            if use is Use.REBINDS:
                self.written.add(variable)
            for value in [function.__globals__.get(name)] if is_global else gc.get_referents(cells[name]):
                self._add_value(value, use)
        for default in (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()):
            self._add_value(default, Use.LENDS)

    def _add_value(self, value: Any, use: Use) -> None:
        kind = _kind(value)
        if kind is _Kind.FUNCTION:
            self.seen.add(id(value))
            if use is Use.WRITES:
                self.written.add(id(value))
        elif kind is not _Kind.STATELESS:
            found = self.hold([value])
            if use >= Use.WRITES:
                self.written.update(map(id, found))
            elif use is not Use.READS:
                spared = value if use is Use.LENDS_PARTS and kind is not _Kind.OPAQUE else None
                self.lent.update(id(obj) for obj in found if obj is not spared and _kind(obj) is not _Kind.ARRAY)


def belong_together(function: Reach, classes: dict[Reach, bool], packed: Packed, values: Sequence[Any]) -> bool:
    """Whether a function must share a pickle with `values`, which `packed` holds without their classes.

    `classes` has each of those, with whether the function's own pickle holds it too.
    """
    owners = [function, *classes]
    if not packed.callables and all(owner.is_quiet for owner in owners):
        return False
    apart = [reach for reach, is_in_function in classes.items() if not is_in_function]
    if any(map(function.shares_variables_with, apart)):
        return True
    for first, second in itertools.combinations(apart, 2):
        # The pickle of a class holds its bases, and the classes that its methods use.
        if first.state.functions.isdisjoint(second.state.functions) and first.shares_variables_with(second):
            return True
    given: set[int] = set()
    if packed.callables:
        if any(map(Reach(packed, ()).shares_variables_with, owners)):
            return True
        bound = _under([obj for obj in packed.callables if _kind(obj) is _Kind.BINDER])
        given.update(id(obj) for obj in bound if _kind(obj) in (_Kind.DATA, _Kind.INDIVIDUAL, _Kind.OPAQUE))
    owners = [owner for owner in owners if owner.size < _CHEAP_TO_REPEAT and (given or owner.has_any(packed))]
    if owners:
        # Plain data is left out: a task is promised its own copy of that.
        given.update(id(obj) for obj in _under(values) if _kind(obj) in (_Kind.INDIVIDUAL, _Kind.FUNCTION))
    return any(not (given.isdisjoint(o.state.objects) and given.isdisjoint(o.state.functions)) for o in owners)


def _under(values: Sequence[Any]) -> list[Any]:
    """`values` and what they hold, nearest first, without what is stateless."""
    found: dict[int, Any] = {}
    level = list(values[:_MOST_OBJECTS])
    for _ in range(_MOST_LEVELS):
        if len(found) > _MOST_OBJECTS or nature.ATOMS.issuperset(map(type, level)):
            break
        parents, level = level, []
        for obj in parents:
            if (kind := _kind(obj)) is not _Kind.STATELESS and id(obj) not in found:
                found[id(obj)] = obj
                if len(level) < _MOST_OBJECTS:
                    level += itertools.islice(_parts(obj, kind), _MOST_OBJECTS)
    return list(found.values())


def _parts(obj: Any, kind: _Kind) -> Iterable[Any]:
    cls = type(obj)
    if issubclass(cls, _WEAK_CONTAINERS):
        return list(obj)
    if issubclass(cls, (*_CONTAINERS, *_BINDERS, tuple, frozenset)):
        return gc.get_referents(obj)
    return attributes_of(obj).values() if kind in (_Kind.FROZEN, _Kind.DATA, _Kind.INDIVIDUAL) else ()


def _kind(obj: object) -> _Kind:
    cls = type(obj)
    return _kinds.get(cls) or _kinds.setdefault(cls, _kind_of(cls))


def _kind_of(cls: type) -> _Kind:
    if cls is types.FunctionType:
        return _Kind.FUNCTION
    if issubclass(cls, _BINDERS):
        return _Kind.BINDER
    if issubclass(cls, tuple | frozenset):
        return _Kind.FROZEN
    if issubclass(cls, (*_CONTAINERS, types.SimpleNamespace)):
        return _Kind.DATA
    if (
        issubclass(cls, type | types.ModuleType | enum.Enum | property | classmethod | staticmethod)
        or cls in (object, types.MemberDescriptorType, types.MappingProxyType)
        or nature.is_immutable(cls)
        or nature.is_resident(cls)
        or nature.library_of(cls) in _STATELESS_LIBRARIES
        or cls.__name__ == "_tuplegetter"
        or singletons.sentinel_rule(cls)
    ):
        return _Kind.STATELESS
    if any("__array__" in vars(base) for base in cls.__mro__):
        return _Kind.ARRAY
    if not nature.is_plain(cls):
        return _Kind.STATELESS if any("__call__" in vars(base) for base in cls.__mro__) else _Kind.OPAQUE
    if getattr(getattr(cls, "__dataclass_params__", None), "frozen", False):
        return _Kind.FROZEN
    return _Kind.INDIVIDUAL if cls.__eq__ is object.__eq__ else _Kind.DATA

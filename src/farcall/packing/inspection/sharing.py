"""Tells whether things that were packed apart have state in common, so that only one pickle keeps them faithful.

A function is sent once and its arguments with each call, which would split an object that both use into two. They have
state in common if code of both uses one changeable object, or one variable that either assigns; or if both hold one
object that is equal only to itself. Sizes, and what the code does with an object, play no part.
"""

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
from .traversal import traverse

_CONTAINERS = (list, dict, set, collections.deque)
_WEAK_CONTAINERS = (weakref.WeakKeyDictionary, weakref.WeakSet)
_BINDERS = (types.MethodType, types.BuiltinMethodType, functools.partial)
# Their objects are one for each process, or have no state that code would pass values through.
_STATELESS_LIBRARIES = frozenset({"_abc", "_thread", "cffi", "dataclasses", "logging", "os", "typing"})


class SharedState(enum.IntEnum):
    """How much some arguments share with code, and so what must be in one pickle with them. Each includes the last."""

    NONE = enum.auto()
    # Their own classes, which have state in common with each other or with the arguments.
    CLASSES = enum.auto()
    # The function too, because its code and theirs use one changeable object.
    STATE = enum.auto()
    # The function too, because it matters which object or variable they have, which its content does not show.
    IDENTITY = enum.auto()


class _Kind(enum.Enum):
    """What sort of state the instances of a type have."""

    STATELESS = enum.auto()
    FUNCTION = enum.auto()
    FROZEN = enum.auto()
    BINDER = enum.auto()  # Calling it hands over what it holds.
    DATA = enum.auto()
    INDIVIDUAL = enum.auto()  # Equal only to itself, so a copy is never found in a list or a dict.
    OPAQUE = enum.auto()


_CHANGEABLE = (_Kind.DATA, _Kind.INDIVIDUAL, _Kind.OPAQUE)
_kinds: dict[type, _Kind] = registry.new_cache()


class Reach:
    """The state that the code in a pickle uses, and that `roots` hold. It is worked out on demand."""

    def __init__(self, callables: Sequence[Any], roots: Iterable[Any] = ()) -> None:
        self._callables, self._roots = callables, list(roots)

    @classmethod
    def of_class(cls, packed: Packed, defined: type) -> "Reach":
        bases = filter(nature.travels_by_value, defined.__mro__)
        members = (vars(base).items() for base in bases if not issubclass(base, enum.Enum))
        return cls(packed.callables, (value for name, value in itertools.chain(*members) if not name.startswith("__")))

    @functools.cached_property
    def state(self) -> "_State":
        return _State(self._callables, self._roots)

    def shares_objects_with(self, other: "Reach") -> bool:
        return not self.state.objects.keys().isdisjoint(other.state.objects.keys())

    def shares_variables_with(self, other: "Reach") -> bool:
        mine, theirs = self.state, other.state
        return not (mine.assigned.isdisjoint(theirs.variables) and theirs.assigned.isdisjoint(mine.variables))

    def has_state_in_common_with(self, other: "Reach") -> bool:
        return self.shares_objects_with(other) or self.shares_variables_with(other)


class _State:
    """The changeable objects and the variables that some code uses.

    Objects are known by their ids, and variables by their cell's id or their namespace's id and their name.
    """

    def __init__(self, callables: Sequence[Any], roots: Sequence[Any]) -> None:
        self.variables: set[object] = set()
        self.assigned: set[object] = set()
        self.functions = {id(obj) for obj in callables if type(obj) is types.FunctionType}
        values = [*roots, *(obj for obj in callables if type(obj) is not types.FunctionType)]
        for function in callables:
            # A library's wrapper, such as that of a dataclass's `__repr__`, keeps its state to itself.
            if id(function) in self.functions and not is_installed(function.__code__.co_filename):
                values += self._add_function(function)
        self.objects = {id(obj): obj for obj in _under(values) if _kind(obj) in _CHANGEABLE}
        self.has_individuals = _Kind.INDIVIDUAL in map(_kind, self.objects.values())

    def _add_function(self, function: types.FunctionType) -> list[Any]:
        """Note a function's variables, and return the values that it uses."""
        code, space = function.__code__, function.__globals__
        assigned_globals, assigned_cells = nature.assigned_names(code)
        values = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        if vars(function):
            values.append(vars(function))
        for name in nature.global_names(code):
            self.variables.add((id(space), name))
            values.append(space.get(name))
        self.assigned.update((id(space), name) for name in assigned_globals)
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            self.variables.add(id(cell))
            values += gc.get_referents(cell)
            if name in assigned_cells:
                self.assigned.add(id(cell))
        return values


def shared_state_between(
    function: Reach, classes: dict[Reach, bool], packed: Packed, values: Sequence[Any]
) -> SharedState:
    """Return what must be packed together with `values` when they are given to a function.

    `packed` holds the values without their classes. `classes` has each of those, with whether the function's own pickle
    holds it too.
    """
    if not (classes or packed.callables or function.state.has_individuals):
        return SharedState.NONE
    with_function = [function, *(reach for reach, is_in_function in classes.items() if is_in_function)]
    apart = [reach for reach, is_in_function in classes.items() if not is_in_function]
    given = [Reach(packed.callables)] if packed.callables else []
    if _hold_the_same(with_function, packed, values):
        return SharedState.IDENTITY
    pairs = list(itertools.product(with_function, given)) + [(function, reach) for reach in apart]
    if any(first.shares_variables_with(second) for first, second in pairs):
        return SharedState.IDENTITY
    if any(first.shares_objects_with(second) for first, second in pairs):
        return SharedState.STATE
    # The pickle of a class holds its bases, and the classes that its methods use.
    pairs = [(a, b) for a, b in itertools.combinations(apart, 2) if a.state.functions.isdisjoint(b.state.functions)]
    pairs += itertools.product(apart, given)
    tied = any(first.has_state_in_common_with(second) for first, second in pairs)
    return SharedState.CLASSES if tied or _hold_the_same(apart, packed, values) else SharedState.NONE


def _hold_the_same(owners: Sequence[Reach], packed: Packed, values: Sequence[Any]) -> bool:
    """Return whether the values hold a function or an individual object that one of the owners uses too.

    Plain data is left out: a task is promised its own copy of that.
    """
    callables = set(map(id, packed.callables))
    states = [o.state for o in owners if o.state.has_individuals or not o.state.functions.isdisjoint(callables)]
    given = {id(obj) for obj in _under(values) if _kind(obj) in (_Kind.INDIVIDUAL, _Kind.FUNCTION)} if states else set()
    return any(not (given.isdisjoint(state.objects) and given.isdisjoint(state.functions)) for state in states)


def is_changeable(obj: object) -> bool:
    return any(_kind(part) in _CHANGEABLE for part in _under([obj]))


def _under(values: Sequence[Any]) -> list[Any]:
    """Return `values` and what they hold, without what is stateless."""
    found = []

    def expand(level: Iterable[Any]) -> list[Any]:
        held: list[Any] = []
        for obj in level:
            if (kind := _kind(obj)) is not _Kind.STATELESS:
                found.append(obj)
                held += _parts(obj, kind)
        return held

    traverse(values, expand)
    return found


def _parts(obj: Any, kind: _Kind) -> Iterable[Any]:
    cls = type(obj)
    if issubclass(cls, _WEAK_CONTAINERS):
        return list(obj)
    if issubclass(cls, (*_CONTAINERS, *_BINDERS, tuple, frozenset)):
        return gc.get_referents(obj)
    # A library's objects hold caches and registries that are no state of the user's.
    is_users = kind is _Kind.OPAQUE and nature.travels_by_value(cls)
    return attributes_of(obj).values() if is_users or kind in (_Kind.FROZEN, _Kind.DATA, _Kind.INDIVIDUAL) else ()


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
        or nature.is_worker_object(cls)
        or nature.library_of(cls) in _STATELESS_LIBRARIES
        or nature.is_native_code(cls)
        or cls.__name__ == "_tuplegetter"
        or singletons.sentinel_rule(cls)
    ):
        return _Kind.STATELESS
    if not nature.is_plain(cls):
        is_descriptor = any("__get__" in vars(base) for base in cls.__mro__)  # As a decorated function is.
        return _Kind.STATELESS if is_descriptor else _Kind.OPAQUE
    if getattr(getattr(cls, "__dataclass_params__", None), "frozen", False):
        return _Kind.FROZEN
    return _Kind.INDIVIDUAL if cls.__eq__ is object.__eq__ else _Kind.DATA

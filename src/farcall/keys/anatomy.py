"""Lists the parts of an object that bear on its behaviour, as a fingerprint counts them.

There is a function for each kind of object. Each leaves out caches, line numbers and random tokens, which a pickle
would hold. The order of the parts is part of the journal's format.
"""

import abc
import enum
import sys
import types
import typing
import weakref
from collections.abc import Callable
from typing import Any

import cloudpickle

from ..packing import annotations, singletons
from ..packing.inspection import nature
from ..packing.registry import rule_for
from ..packing.residents import PerWorker

# Caches and positions, which come and go with no effect on behaviour.
_NOT_BEHAVIOUR = frozenset(
    {"__dict__", "__weakref__", "__slotnames__", "__firstlineno__", "_abc_impl", "_value2member_map_"}
)
_SET_RECIPES: tuple[object, ...] = (set.__reduce__, frozenset.__reduce__)
_ABSENT = ("absent",)


def of_function(
    function: types.FunctionType,
    used_part: Callable[[types.FunctionType, str, Any], Any] = lambda function, name, value: value,
) -> list[Any]:
    """Return the parts of a function that travels by value. `used_part` gives what counts of one of its globals."""
    if function.__code__ is nature.DISPATCHER_CODE:  # Its closure holds a cache.
        return [dict(vars(function)["registry"]), function.__qualname__]
    if annotations.is_annotator(function):
        return [_items(annotations.results_of(function))]
    space, names = function.__globals__, nature.global_names(function.__code__)
    cells = function.__closure__ or ()
    parts = [
        (function.__name__, function.__qualname__, function.__module__, function.__doc__),
        function.__code__,
        function.__defaults__,
        _items(function.__kwdefaults__ or {}),
        _items(annotations.annotations_of(function)),
        _items(vars(function)),
        cells,
        _items({name: used_part(function, name, space[name]) for name in names if name in space}),
    ]
    return parts + _namespace_members(function, [*map(space.get, names), *(of_cell(cell)[0] for cell in cells)])


def _namespace_members(function: types.FunctionType, values: list[Any]) -> list[types.ModuleType]:
    """The modules that the function reaches through a namespace package, which has no digest of its own."""
    found = [value for value in values if type(value) is types.ModuleType]
    start = len(found)
    for module in found:
        if "__path__" in vars(module) and not vars(module).get("__file__"):
            names = {name for code in nature.nested_code(function.__code__) for name in code.co_names}
            found += filter(None, (sys.modules.get(f"{module.__name__}.{name}") for name in sorted(names)))
    return found[start:]


def of_cell(cell: types.CellType) -> list[Any]:
    try:
        return [cell.cell_contents]
    except ValueError:
        return [_ABSENT, _ABSENT]


def of_class(cls: type, settle: Callable[[dict[str, Any]], dict[str, Any]]) -> list[Any]:
    """Return the parts of a class that travels by value. `settle` takes libraries' caches out of its members."""
    members = {name: value for name, value in sorted(vars(cls).items()) if name not in _NOT_BEHAVIOUR}
    members = annotations.settled(cls, members)
    if not members.get("__annotations__"):  # Merely reading it creates it.
        members.pop("__annotations__", None)
    if "__dataclass_fields__" in members and str(members.get("__doc__")).startswith(f"{cls.__name__}("):
        del members["__doc__"]  # Generated from the fields, with the addresses of their defaults.
    registered = nature.virtual_subclasses(cls) if isinstance(cls, abc.ABCMeta) else ()
    return [
        (cls.__name__, cls.__qualname__),
        type(cls),
        cls.__bases__,
        _items(settle(members)),
        frozenset(registered),
    ]


def of_module(module: types.ModuleType) -> list[Any]:
    positions = ("__builtins__", "__cached__", "__file__", "__loader__", "__spec__", "__path__")
    return [_items({name: value for name, value in vars(module).items() if name not in positions})]


def of_enum_member(member: enum.Enum) -> list[Any]:
    own = {name: value for name, value in vars(member).items() if not name[0] == name[-1] == "_"}
    return [type(member), member._name_, member._value_, _items(own)]


def of_type_variable(variable: typing.TypeVar) -> list[Any]:
    names = "__name__", "__bound__", "__constraints__", "__covariant__", "__contravariant__"
    return [getattr(variable, name) for name in names]


def _items(mapping: dict[str, Any]) -> tuple[Any, ...]:
    return tuple(mapping), *mapping.values()


def by_rule(obj: Any) -> Any:
    rule = rule_for(type(obj))
    return NotImplemented if rule is None else rule(obj)


def reduced(obj: Any, *, use_rule: bool = True) -> Any:
    """What the pickler makes of an object that is neither a function nor a class."""
    cls = type(obj)
    recipe = by_rule(obj) if use_rule else NotImplemented
    if recipe is NotImplemented:
        reducer = cloudpickle.Pickler.dispatch_table.get(cls) or singletons.sentinel_rule(cls)
        recipe = reducer(obj) if reducer else NotImplemented
    if recipe is NotImplemented:
        recipe = obj.__reduce_ex__(5)
    if type(recipe) is str and not singletons.is_imported_there(nature.module_of(obj, recipe)):
        return singletons.reduce_unimportable(obj, recipe)
    return recipe


def of_recipe(obj: Any, recipe: tuple[Any, ...]) -> list[Any]:
    """Return the parts of a reduce tuple, with sets out of hash order and without farcall's own random tokens."""
    padded: tuple[Any, ...] = (*recipe, None, None, None, None)
    rebuild, arguments, state, items, pairs, set_state = padded[:6]
    # These list their members in hash order. A subclass with its own recipe may mean the order.
    if issubclass(type(obj), weakref.WeakSet) or type(obj).__reduce__ in _SET_RECIPES:
        members = set(map(id, obj))
        arguments, state = (_unordered(part, members) for part in (arguments, state))
    # The first argument of these two is a random token.
    if rebuild is singletons.singleton:
        names = [name for name, value in vars(sys.modules["__main__"]).items() if value is obj]
        arguments = (tuple(names[:1]), *arguments[1:])
    elif rebuild is PerWorker:
        arguments = arguments[1:]
    return [rebuild, arguments, items and list(items), pairs and list(pairs), state, set_state]


def _unordered(part: Any, members: set[int]) -> Any:
    if type(part) is dict:
        return {key: _unordered(value, members) for key, value in part.items()}
    if type(part) is tuple:
        return tuple(_unordered(piece, members) for piece in part)
    return set(part) if type(part) is list and len(part) == len(members) and set(map(id, part)) == members else part

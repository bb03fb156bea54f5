"""What outlives a task and is within its reach, and so could hold a file's data for another function's tasks."""

import gc
import itertools
import pathlib
import sys
import types
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

from ....packing import residents
from ....packing.inspection import nature
from ....packing.inspection.imports import imported_by
from ....packing.inspection.ownership import is_installed
from .mentions import is_opaque

# Walks go nearest first, and a cache lies near the code that uses it.
_MOST_IN_CODE, _MOST_IN_ARGUMENTS = 3000, 100


class Holdings:
    """Of one function, class, or object of the worker's. It keeps none of what it finds alive."""

    def __init__(self, root: object) -> None:
        # By variable or object: a number that changes with what it refers to.
        self.holders: dict[Hashable, object] = {}
        # The texts and paths that it spells out.
        self.constants: set[str] = set()
        seen, waiting = {id(root)}, [root]
        for item in itertools.islice(waiting, _MOST_IN_CODE):
            for part in self._parts(item)[:_MOST_IN_CODE]:
                if type(part) is str or issubclass(type(part), pathlib.PurePath):
                    self.constants.add(str(part))
                elif type(part) not in nature.ATOMS and id(part) not in seen:
                    seen.add(id(part))
                    waiting.append(part)

    def changed_since(self, earlier: "Holdings") -> set[Hashable]:
        return {holder for holder, state in self.holders.items() if earlier.holders.get(holder) != state}

    def _parts(self, item: Any) -> Sequence[Any]:
        cls = type(item)
        if cls is types.FunctionType:
            cells = list(item.__closure__ or ())  # A library's decorator may hold the user's function, and a cache.
            return [*self._used_by(item), *cells] if _is_own(item.__module__) else cells
        if cls is residents.PerWorker:
            self.holders[item._farcall_token] = object()  # What it has built is out of sight.
            return [item._farcall_recipe]
        if issubclass(cls, type) and _is_own(item.__module__):
            members = [value for name, value in vars(item).items() if callable(value) or not name.startswith("__")]
            parts = [*item.__bases__, *members]
        else:
            parts = [] if is_opaque(cls) else gc.get_referents(item)
        if parts or not is_opaque(cls):
            self.holders[id(item)] = len(parts), hash(tuple(map(id, parts[-_MOST_IN_CODE:])))
        return parts

    def _used_by(self, function: types.FunctionType) -> list[Any]:
        codes, space = nature.nested_code(function.__code__), function.__globals__
        names = dict.fromkeys(name for code in codes for name in code.co_names)
        used: list[Any] = [function.__defaults__, function.__kwdefaults__, vars(function)]
        used += [code.co_consts for code in codes]
        used += map(sys.modules.get, imported_by(function.__code__, space.get("__package__")))
        spaces = [space, *_spaces_of(used)]
        for space in spaces:
            values = {name: space[name] for name in names if name in space}
            self.holders.update({(id(space), name): id(value) for name, value in values.items()})
            used += values.values()
            spaces += [other for other in _spaces_of(values.values()) if not any(other is known for known in spaces)]
        return used


def lasting_in(values: Iterable[Any]) -> list[Any]:
    """The user's functions and classes among a task's arguments, and its `share` and `per_worker` objects."""
    shared, waiting, found = residents.shared_by_id(), list(values), {}
    for item in itertools.islice(waiting, _MOST_IN_ARGUMENTS):
        if (cls := type(item)) in nature.ATOMS:
            continue
        is_definition = cls is types.FunctionType or issubclass(cls, type)
        if id(item) in shared or cls is residents.PerWorker or (is_definition and _is_own(item.__module__)):
            found[id(item)] = item
        elif not is_definition and not is_opaque(cls):
            waiting += gc.get_referents(item)[:_MOST_IN_ARGUMENTS]
    return list(found.values())


def identity_of(item: Any) -> Hashable:
    """What is the same for each copy of it that tasks get."""
    if type(item) is residents.PerWorker:
        return str(item._farcall_token)
    if type(item) is types.MethodType:
        item = item.__func__
    return item.__code__ if type(item) is types.FunctionType else id(item)


def _spaces_of(values: Iterable[Any]) -> list[dict[str, Any]]:
    return [vars(value) for value in values if type(value) is types.ModuleType and _is_own(value.__name__)]


def _is_own(module: object) -> bool:
    top = str(module).partition(".")[0]
    file = getattr(sys.modules.get(str(module)), "__file__", None) or ""
    return top == "__main__" or (top not in sys.stdlib_module_names and top != "farcall" and not is_installed(file))

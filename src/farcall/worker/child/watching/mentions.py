"""Finds the texts, paths and functions within a task's arguments, its result or its code."""

import gc
import pathlib
import sys
import types
from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple

from ....packing import residents
from ....packing.inspection.ownership import is_installed
from ....packing.inspection.traversal import traverse

_LONGEST_PATH = 4096
_CONTAINERS = frozenset({list, tuple, dict, set, frozenset})
# Through these, all of the process could be reached.
_OPAQUE = type, types.ModuleType, types.FrameType, types.CodeType, types.BuiltinFunctionType, types.GeneratorType


class Mentions(NamedTuple):
    """What was found in some values. Any text may be a path."""

    paths: set[str]
    texts: set[str]
    functions: set[types.FunctionType]


_of_shared: dict[object, Mentions] = {}


def mentions_in(*values: Any) -> Mentions:
    """Return the paths, texts and functions within the values. Large containers are opened by the garbage collector."""
    found, shared = Mentions(set(), set(), set()), residents.shared_by_id()

    def with_texts_noted(level: Collection[Any]) -> Collection[Any]:
        if str in set(map(type, level)):
            found.texts.update([item for item in level if type(item) is str and len(item) < _LONGEST_PATH])
        return level

    def expand(level: Collection[Any]) -> Collection[Any]:
        if shared and (known := (shared.keys() & map(id, level)).difference(map(id, values))):
            for item in level:
                if id(item) in known:
                    inner = _in_shared(shared[id(item)], item)
                    found.paths.update(inner.paths)
                    found.texts.update(inner.texts)
            level = [item for item in level if id(item) not in known]
        containers = [item for item in level if type(item) in _CONTAINERS]
        held = [part for item in level if type(item) not in _CONTAINERS for part in _parts(item, found)]
        held += gc.get_referents(*containers)
        held += [key for mapping in containers if type(mapping) is dict for key in mapping]
        return with_texts_noted(held)

    traverse(with_texts_noted(values), expand)
    found.texts.difference_update([text for text in found.texts if "\0" in text or not text])
    return found


def spelled_by(functions: Iterable[types.FunctionType]) -> set[str]:
    """Return the texts and paths that the user's code holds itself: in these functions, and in all that they name."""
    spelled: set[str] = set()
    seen: set[types.FunctionType] = set()
    waiting = list(functions)
    while waiting:
        function = waiting.pop()
        if function not in seen and _is_the_users(function):
            seen.add(function)
            found = mentions_in(function, *_named_by(function))
            spelled |= found.paths | found.texts
            waiting += found.functions
    return spelled


def _named_by(function: types.FunctionType) -> Iterator[object]:
    codes, names = [function.__code__], set[str]()
    for code in codes:
        codes += [constant for constant in code.co_consts if type(constant) is types.CodeType]
        names.update(code.co_names)
        yield code.co_consts
    values = [function.__globals__.get(name, sys.modules.get(name)) for name in names]
    for value in values:
        if not issubclass(type(value), type | types.ModuleType):
            yield value
        elif not _is_a_librarys(value):
            yield [member for name, member in vars(value).items() if name in names]


def _is_the_users(function: types.FunctionType) -> bool:
    file, module = function.__code__.co_filename, str(function.__globals__.get("__name__"))
    return not file.startswith("<frozen") and not is_installed(file) and not module.startswith("farcall.")


def _is_a_librarys(holder: Any) -> bool:
    """What a library's module or class holds, such as `sys.path` and `os.environ`, names no input of the task's."""
    name = str(holder.__module__ if issubclass(type(holder), type) else vars(holder).get("__name__"))
    if name in sys.builtin_module_names or name.partition(".")[0] == "farcall":
        return True
    return is_installed(str(getattr(sys.modules.get(name), "__file__", "")))


def _in_shared(digest: object, obj: object) -> Mentions:
    if digest not in _of_shared:
        _of_shared[digest] = Mentions(set(), set(), set())  # It may hold itself.
        _of_shared[digest] = mentions_in(obj)
    return _of_shared[digest]


def _parts(item: Any, found: Mentions) -> Iterable[Any]:
    cls = type(item)
    if issubclass(cls, pathlib.PurePath):
        (found.paths if issubclass(cls, pathlib.Path) else found.texts).add(str(item))
    elif issubclass(cls, str):
        found.texts.add(str.__str__(item))
    elif cls is types.FunctionType:
        found.functions.add(item)
        return [item.__closure__, item.__defaults__, item.__kwdefaults__]
    elif cls is residents.PerWorker:
        return [item._farcall_recipe]
    elif cls.__module__ == "numpy" and cls.__name__ == "ndarray":
        return item.ravel().tolist() if item.dtype.kind in "OU" else ()
    elif not issubclass(cls, _OPAQUE) and cls.__module__ not in ("logging", "threading", "os"):
        return gc.get_referents(item)
    return ()

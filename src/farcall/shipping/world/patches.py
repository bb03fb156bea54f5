"""Finds where the script has put its own code in installed modules: in their globals, classes and tables.

Libraries have no baselines, but the user's function or class in one cannot have come from the library's own import. So
a sweep through their namespaces finds it, however it got there. `writes` finds the patches that hold other values.
"""

import copyreg
import functools
import gc
import operator
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from ...packing.inspection.nature import ATOMS
from ...packing.inspection.places import version_reader
from .caches import CACHED_FUNCTION
from .edits import ATTRIBUTE, ITEM, Path
from .owners import MACHINERY, SCRIPT_NAMES, is_library, is_users_class, is_users_namespace, library_of, namespace_of

# Their attributes are the process's hooks and streams, and no part of an answer.
NOT_PATCHED = frozenset({"sys", "threading", "signal", "atexit", *SCRIPT_NAMES, *MACHINERY})
_HELD_CODE: dict[type, str] = {
    classmethod: "__func__",
    staticmethod: "__func__",
    types.MethodType: "__func__",
    property: "fget",
    functools.partial: "func",
    functools.partialmethod: "func",
    functools.cached_property: "func",
    CACHED_FUNCTION: "__wrapped__",
}
_HEAP_TYPE = 1 << 9


class Patch(NamedTuple):
    """A patch is one place in an installed module that holds the user's code."""

    module: str
    # From the module to the attribute, or to the entry.
    path: Path
    value: object
    # The dict that holds it.
    namespace: dict[str, Any]


class _Swept(NamedTuple):
    """Holds the outcome of a sweep through one module, with the versions of its dicts that show a change."""

    module: object
    read_versions: Callable[[], object]
    versions: object
    patches: list[Patch]


_swept: dict[str, _Swept] = {}


def is_standard(library: str) -> bool:
    return library in sys.stdlib_module_names


class Sweeper:
    """Looks through the libraries again and again, and is quick while nothing in them has changed."""

    def __init__(self) -> None:
        self._scope: object = None
        self._readers: list[Callable[[], object]] = []
        self._versions: list[object] = []
        self._found: list[Patch] = []

    def patches(self, libraries: set[str]) -> list[Patch]:
        """Those of the standard modules among `libraries`. If there is any other, also those of all packages."""
        scope = libraries, len(sys.modules)
        if scope != self._scope or list(map(operator.call, self._readers)) != self._versions:
            swept = list(_sweep_all(libraries))
            self._scope, self._found = scope, [patch for each in swept for patch in each.patches]
            self._readers, self._versions = [each.read_versions for each in swept], [each.versions for each in swept]
        return self._found


def _sweep_all(libraries: set[str]) -> Iterator[_Swept]:
    with_packages = not all(is_standard(library) or library in NOT_PATCHED for library in libraries)
    for name, module in list(sys.modules.items()):
        library = library_of(name)
        if library not in NOT_PATCHED and (library in libraries or (with_packages and not is_standard(library))):
            known = _swept.get(name)
            if not known or known.module is not module or known.read_versions() != known.versions:
                known = _swept[name] = _sweep(name, module)
            yield known


def _sweep(name: str, module: object) -> _Swept:
    namespace = namespace_of(module)
    spaces: dict[Path, dict[str, Any]] = {}
    tables: dict[Path, dict[Any, Any]] = {}
    if namespace.get("__name__") == name and is_library(namespace):
        spaces[()] = namespace
        for key, value in list(namespace.items()):
            if issubclass(type(value), type) and value.__flags__ & _HEAP_TYPE and vars(value).get("__module__") == name:
                spaces[(ATTRIBUTE, key),] = gc.get_referents(vars(value))[0]
            elif type(value) is dict and "__name__" not in value and not is_standard(library_of(name)):
                tables[(ATTRIBUTE, key),] = value
    read_versions = version_reader([*spaces.values(), *tables.values()])
    patches = [
        Patch(name, (*path, (ATTRIBUTE, key)), value, space)
        for path, space in spaces.items()
        for key, value in list(space.items())
        if is_users_code(value) or (not path and _was_made_to_order(value, key, namespace))
        if key.strip("_")  # The interactive prompt keeps its last results in `_`.
    ]
    # A table that is not keyed by names is a cache.
    patches += [
        Patch(name, (*path, (ITEM, key)), value, table)
        for path, table in tables.items()
        if not ATOMS.issuperset(map(type, list(table.values())))
        for key, value in list(table.items())
        if type(key) is str and is_users_code(value)
    ]
    return _Swept(module, read_versions, read_versions(), patches)


def _was_made_to_order(value: object, name: str, namespace: dict[str, Any]) -> bool:
    """Whether it is a class that its module does not define, and that is pickled as the order for it, as DEAP's are."""
    if not issubclass(type(value), type) or type(value) not in copyreg.dispatch_table:
        return False
    if vars(value).get("__module__") != namespace["__name__"]:
        return False
    names = _names_in_module(namespace["__name__"])
    return bool(names) and name not in names


@functools.cache
def _names_in_module(module: str) -> tuple[str, ...]:
    try:
        names: tuple[str, ...] = namespace_of(sys.modules[module])["__loader__"].get_code(module).co_names
    except (AttributeError, ImportError, KeyError, OSError):
        return ()
    return names


def is_users_code(value: Any) -> bool:
    cls = type(value)
    if cls is types.FunctionType:
        return is_users_namespace(value.__globals__)
    if cls in _HELD_CODE:
        return is_users_code(getattr(value, _HELD_CODE[cls]))
    if issubclass(cls, type):
        return is_users_class(value)
    if not cls.__flags__ & _HEAP_TYPE:
        return False
    if callable(value) and is_users_class(cls):
        return True
    # A library's descriptor may hold it, as that of a pandas accessor does.
    if "__get__" not in vars(cls) or not cls.__dictoffset__:
        return False
    held = object.__getattribute__(value, "__dict__").values()
    return any(issubclass(type(each), type | types.FunctionType) and is_users_code(each) for each in held)

"""Finds the attributes of installed modules, and of their classes, in which the script has put its own code."""

import functools
import gc
import sys
import types
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from ...packing.inspection.places import version_reader
from .edits import ATTRIBUTE, Path
from .owners import MACHINERY, SCRIPT_NAMES, is_users_class, is_users_namespace, library_of, namespace_of
from .states import CACHED_FUNCTION

# Their attributes are the process's hooks and streams, and no part of an answer.
_NOT_PATCHES = frozenset({"sys", "threading", "signal", "atexit", *SCRIPT_NAMES, *MACHINERY})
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
    module: str
    # From the module to the attribute, which is its own or one of a class's.
    path: Path
    value: object
    # The dict that holds the attribute.
    namespace: dict[str, Any]


class _Swept(NamedTuple):
    module: object
    read_versions: Callable[[], object]
    versions: object
    patches: list[Patch]


_swept: dict[str, _Swept] = {}


def is_standard(library: str) -> bool:
    return library in sys.stdlib_module_names


def find_patches(libraries: Collection[str]) -> list[Patch]:
    """Those of the standard modules among `libraries`; and, if there is any other among them, those of all packages."""
    with_packages = not all(is_standard(library) or library in _NOT_PATCHES for library in libraries)
    found = []
    for name, module in list(sys.modules.items()):
        library = library_of(name)
        if library not in _NOT_PATCHES and (library in libraries or (with_packages and not is_standard(library))):
            known = _swept.get(name)
            if not known or known.module is not module or known.read_versions() != known.versions:
                known = _swept[name] = _sweep(name, module)
            found += known.patches
    return found


def _sweep(name: str, module: object) -> _Swept:
    namespace = namespace_of(module)
    spaces: dict[Path, dict[str, Any]] = {}
    if namespace.get("__name__") == name and not is_users_namespace(namespace):
        spaces[()] = namespace
        for key, value in list(namespace.items()):
            if issubclass(type(value), type) and value.__flags__ & _HEAP_TYPE and vars(value).get("__module__") == name:
                spaces[(ATTRIBUTE, key),] = gc.get_referents(vars(value))[0]
    read_versions = version_reader(list(spaces.values()))
    patches = [
        Patch(name, (*path, (ATTRIBUTE, key)), value, space)
        for path, space in spaces.items()
        for key, value in list(space.items())
        if _is_users_code(value) and key.strip("_")  # The interactive prompt keeps its last results in `_`.
    ]
    return _Swept(module, read_versions, read_versions(), patches)


def _is_users_code(value: Any) -> bool:
    cls = type(value)
    if cls is types.FunctionType:
        return is_users_namespace(value.__globals__)
    if cls in _HELD_CODE:
        return _is_users_code(getattr(value, _HELD_CODE[cls]))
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
    return any(issubclass(type(each), type | types.FunctionType) and _is_users_code(each) for each in held)

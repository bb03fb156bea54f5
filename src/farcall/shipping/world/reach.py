"""Finds what code can reach: the globals of the user's modules, and the libraries.

Code reaches the names that it spells, such as `config.SCALE` or the variable in a query, and all that their values hold
or reach in turn. Code that holds a module itself, or looks names up by reflection, reaches every global of that module.
"""

import contextlib
import gc
import importlib.util
import sys
import types
from collections.abc import Iterable
from itertools import compress
from typing import Any

from ...packing.inspection import nature
from ...packing.inspection.imports import IMPORTERS, imported_by, imports_by_computed_name
from ...packing.inspection.texts import names_in_texts
from ...packing.inspection.usage import Chain, Usage, usage_of
from ...packing.own_rules import Accompanied
from ...packing.residents import PerWorker
from ..origins import private_origins
from .caches import CACHED_FUNCTION
from .owners import (
    MACHINERY,
    SCRIPT_NAMES,
    home_of,
    is_own_module,
    is_users_class,
    is_users_namespace,
    library_of,
    name_of,
    namespace_of,
)

# A module and one of its globals, or one of the words below.
GlobalName = tuple[str, str]
WHOLE = "<all globals>"
# Those that hold numbers, texts, dates, lists or arrays, as the operands of a query do.
VALUES = "<plain values>"
# What importing one of the user's modules uses; and one of the user's that the client has not imported.
IMPORT, NOT_IMPORTED = "<import>", "<not imported>"
# With the top-level name of an installed package or of a standard module.
LIBRARY = "<library>"
# The functions that the import of one of the user's modules has handed to a library.
CALLBACKS = "<callbacks>"
# Before the name in another link: the factory of a `per_worker` object leads there.
IN_SET_UP = "<set-up>"
ARGUMENTS: GlobalName = ("sys", "<argv>")
ANY_MODULE: GlobalName = ("sys", "<modules>")
# This stands for a library, whose one patch brings the classes that only `__subclasses__()` leads to.
SUBCLASSES = "__subclasses__"

_REFLECTING_FUNCTIONS, _REFLECTING_ATTRIBUTES = ("globals", "eval", "exec"), frozenset({"f_globals", "__globals__"})
_PARSING = frozenset({"parse_args", "parse_known_args", "parse_intermixed_args"})
# These libraries have these functions, which load what a text names.
_LOADING_LIBRARIES = ("importlib", "pkgutil", "pydoc", "runpy", "pkg_resources", "hydra")
_LOADERS = frozenset(
    {"resolve_name", "locate", "run_module", "entry_points", "EntryPoint", "iter_entry_points", "load_entry_point"}
    | {"instantiate", "get_class", "get_method", "get_object"}
)
# Their objects lead to the whole process, and to nothing of it that a task would have.
_DEAD_ENDS = frozenset({"logging", "threading", "concurrent", "asyncio", "multiprocessing", "weakref", *MACHINERY})
_FRAMES = (types.FrameType, types.TracebackType, types.GeneratorType, types.CoroutineType, types.CodeType)


class Links:
    """Gathers the links that lead directly from some code and objects."""

    def __init__(self, home: GlobalName | None = None) -> None:
        """A function or class is a link to its global, unless that is `home`."""
        self.found: set[GlobalName] = set()
        # The attributes of libraries that the code names, each as its namespace and its name.
        self.library_attributes: dict[tuple[int, str], tuple[dict[str, Any], str]] = {}
        self.assigned: set[str] = set()
        self.names: set[str] = set()
        self.compiled: list[types.FunctionType] = []
        self._home = home
        self._pending: list[Any] = []
        self._seen: dict[int, object] = {}

    def add_object(self, obj: object) -> "Links":
        self._pending.append(obj)
        return self._finish()

    def add_code(self, usage: Usage, namespace: dict[str, Any]) -> "Links":
        self._code(usage, namespace, {})
        return self._finish()

    def _finish(self) -> "Links":
        while level := self._pending:
            self._pending = []
            if kinds := set(map(type, level)) - nature.ATOMS:
                for obj in compress(level, map(kinds.__contains__, map(type, level))):
                    if id(obj) not in self._seen:
                        self._seen[id(obj)] = obj
                        self._visit(obj)
        return self

    def _visit(self, obj: Any) -> None:
        cls = type(obj)
        if cls in (list, dict, tuple):
            self._pending += gc.get_referents(obj)
            if obj is sys.argv:
                self.found.add(ARGUMENTS)
        elif issubclass(cls, types.ModuleType):
            self._module(obj)
        elif cls in (types.FunctionType, CACHED_FUNCTION) or issubclass(cls, type):
            self._definition(obj)
        elif cls is PerWorker:
            self._pending += (cls, *gc.get_referents(obj))
            self._note_set_up(obj)
        elif cls is Accompanied:
            self._pending.append(obj.obj)
        elif nature.is_worker_object(cls) or not (cls in _FRAMES or nature.library_of(cls) in _DEAD_ENDS):
            self._pending += (cls, *gc.get_referents(obj))
            if cls.__name__ == "ndarray" and obj.dtype.hasobject:
                self._pending.append(obj.tolist())

    def _note_set_up(self, handle: PerWorker) -> None:
        inner = Links()
        inner._seen = {key: obj for key, obj in self._seen.items() if type(obj) is PerWorker}  # A recipe may hold them.
        found = inner.add_object(handle._farcall_recipe[:3]).found
        self.found.update((module, IN_SET_UP + name.removeprefix(IN_SET_UP)) for module, name in found)

    def _module(self, module: types.ModuleType) -> None:
        name = name_of(module)
        if is_own_module(name):
            self.found.add((name, WHOLE))
        elif name not in SCRIPT_NAMES and name in sys.modules:
            self.found.add((library_of(name), LIBRARY))

    def _definition(self, obj: Any) -> None:
        if (home := home_of(obj)) and home != self._home:
            self.found.add(home)
        elif type(obj) is CACHED_FUNCTION:
            self._pending.append(vars(obj))
        elif issubclass(type(obj), type):
            if is_users_class(obj) or nature.travels_by_value(obj):
                self._pending += (type(obj), *obj.__bases__, *vars(obj).values())
            else:
                self.found.add((library_of(str(obj.__module__)), LIBRARY))
        elif is_users_namespace(obj.__globals__) or "__file__" not in obj.__globals__:
            cells = dict(zip(obj.__code__.co_freevars, map(gc.get_referents, obj.__closure__ or ()), strict=True))
            usage = usage_of(obj.__code__)
            if obj.__name__ == "__init__" and not any(chain.is_assigned for chain in usage.chains):
                usage = usage._replace(assigned=frozenset())  # It assigns only to a new object.
            self._code(usage, obj.__globals__, cells)
            self._texts(obj.__code__, obj.__globals__)
            self._pending += (obj.__defaults__, obj.__kwdefaults__, vars(obj))
            if is_own_module(module := str(obj.__globals__.get("__name__"))):
                self.found.add((module, IMPORT))
            if not usage_of(obj.__code__).names.isdisjoint(IMPORTERS):
                self._imports_by_name(obj)
            if not _LOADERS.isdisjoint(usage.names) and _uses_a_loading_library(usage, obj.__globals__):
                self.found.add(ANY_MODULE)
        else:
            self.found.add((library_of(str(obj.__globals__.get("__name__"))), LIBRARY))
            if obj.__module__ != obj.__globals__.get("__name__") or "<locals>" in obj.__qualname__:
                self._pending += (obj.__closure__, vars(obj))  # It may wrap the user's code.

    def _texts(self, code: types.CodeType, namespace: dict[str, Any]) -> None:
        """The globals that a query or a formula names. One that is computed may name any that holds plain values."""
        names, has_others = names_in_texts(code)
        module = str(namespace.get("__name__"))
        if not is_own_module(module):
            self._pending += map(namespace.get, names)
            return
        self.found.update((module, name) for name in names)
        self._pending += filter(namespace_of, map(namespace.get, names))
        if has_others:
            self.found.add((module, VALUES))

    def _imports_by_name(self, function: types.FunctionType) -> None:
        """It may import what it names, and by a computed name any of the user's modules."""
        for name in imported_by(function.__code__, function.__globals__.get("__package__")):
            self._import(Chain(name, ()), None)
        if imports_by_computed_name(function.__code__):
            self.found.add(ANY_MODULE)

    def _code(self, usage: Usage, namespace: dict[str, Any], cells: dict[str, list[Any]]) -> None:
        self.assigned |= usage.assigned
        self.names |= usage.names
        module = str(namespace.get("__name__"))
        is_module = is_own_module(module) and namespace_of(sys.modules[module]) is namespace
        reflects = any(chain.start in _REFLECTING_FUNCTIONS for chain in usage.chains)
        if is_module and (reflects or not _REFLECTING_ATTRIBUTES.isdisjoint(usage.names)):
            self.found.add((module, WHOLE))
        if SUBCLASSES in usage.names:
            self.found.add((SUBCLASSES, LIBRARY))
        if not _PARSING.isdisjoint(usage.names):
            self.found.add(ARGUMENTS)
        for chain in usage.chains:
            if chain.is_import:
                self._import(chain, namespace.get("__package__"))
            elif chain.start in cells:
                for value in cells[chain.start]:
                    self._follow(value, chain.attributes, chain)
            elif is_module:
                self._follow(sys.modules[module], (chain.start, *chain.attributes), chain)
            elif chain.start in namespace:
                self._follow(namespace[chain.start], chain.attributes, chain)
            if not chain.is_import and chain.start not in namespace and chain.start not in cells:
                self._name_in_library(sys.modules["builtins"], (chain.start,))

    def _import(self, chain: Chain, package: str | None) -> None:
        with contextlib.suppress(ImportError):
            name = importlib.util.resolve_name(chain.start, package)
            if module := sys.modules.get(name):
                if is_own_module(name):
                    self.found.add((name, IMPORT))
                self._follow(module, chain.attributes, chain)
            elif private_origins(name):
                self.found.add((name, NOT_IMPORTED))
            else:
                self.found.add((library_of(name), LIBRARY))

    def _follow(self, value: object, attributes: tuple[str, ...], chain: Chain) -> None:
        """Take `attributes` from `value` for as long as they lead through modules."""
        for at, attribute in enumerate(attributes):
            if not (namespace := namespace_of(value)):
                break
            name = name_of(value)
            if is_own_module(name):
                self.found.add((name, attribute))
                if attribute == "__dict__":
                    self.found.add((name, WHOLE))
                elif attribute not in namespace:
                    self.found.add((name, "__getattr__"))
                value = namespace.get(attribute)
                if not namespace_of(value):
                    self._missing_submodule(namespace, attribute)
                    return
            elif is_own_module(name_of(namespace.get(attribute))) or ("__path__" in namespace and _is_bare(namespace)):
                self._missing_submodule(namespace, attribute)
                value = namespace.get(attribute)
            elif name in SCRIPT_NAMES or name not in sys.modules:
                value = namespace.get(attribute)
            else:
                self._name_in_library(value, attributes[at:])
                return
        if not (chain.is_only_bound and is_own_module(name_of(value))):
            self._pending.append(value)

    def _missing_submodule(self, package: dict[str, Any], attribute: str) -> None:
        if "__path__" in package and attribute not in package:
            self._import(Chain(f"{package['__name__']}.{attribute}", ()), None)

    def _name_in_library(self, owner: Any, attributes: Iterable[str]) -> None:
        self.found.add((library_of(name_of(owner)), LIBRARY))
        for attribute in attributes:
            namespace = gc.get_referents(vars(owner))[0] if issubclass(type(owner), type) else namespace_of(owner)
            if not namespace:
                break
            self.library_attributes[id(namespace), attribute] = namespace, attribute
            owner = namespace.get(attribute)
            if owner is sys.argv:
                self.found.add(ARGUMENTS)
            elif owner is sys.modules:
                self.found.add(ANY_MODULE)
            elif namespace_of(owner):
                self.found.add((library_of(name_of(owner)), LIBRARY))


class _CompiledCalls(Links):
    """Takes from a compiled object only its Python functions. Its other parts lead to all that Numba has ever seen."""

    def _visit(self, obj: Any) -> None:
        if nature.library_of(type(obj)) != "numba":
            super()._visit(obj)
            return
        from ...packing.rules.numba.captures import python_functions

        self.compiled += python_functions(obj)
        self._pending += python_functions(obj)


def compiled_functions(obj: object) -> list[types.FunctionType]:
    """Return the functions that Numba compiles, of all that `obj` can reach."""
    gathered, seen = [_CompiledCalls().add_object(obj)], set[GlobalName]()
    for links in gathered:
        new = {(module, name) for module, name in links.found - seen if is_own_module(module)}
        seen |= new
        gathered += [links_of_global(module, name, _CompiledCalls) for module, name in new]
    return [function for links in gathered for function in links.compiled]


def _uses_a_loading_library(usage: Usage, namespace: dict[str, Any]) -> bool:
    for chain in usage.chains:
        value = namespace.get(chain.start)
        module = value.__module__ if type(value) in (types.FunctionType, type) else name_of(value)
        if library_of(chain.start if chain.is_import else str(module)) in _LOADING_LIBRARIES:
            return True
    return False


def _is_bare(package: dict[str, Any]) -> bool:
    """Whether it is a namespace package, which only leads to its modules."""
    return not package.get("__file__")


def _is_operand(value: Any) -> bool:
    cls = type(value)
    if cls in (list, tuple, set, frozenset):
        return all(map(nature.is_immutable, set(map(type, value))))
    return nature.is_immutable(cls) or nature.library_of(cls) in ("numpy", "pandas")


def links_of_global(module: str, name: str, kind: type[Links] = Links) -> Links:
    """What the value of a global leads to. A module that it names is reached only by the code that uses the global."""
    links, namespace = kind((module, name)), namespace_of(sys.modules.get(module))
    links.found.add((module, IMPORT))
    if name == WHOLE:
        for each, value in list(namespace.items()):
            if each != "__builtins__":
                links.found.add((module, each))
            if namespace_of(value):
                links.add_object(value)
    elif name == VALUES:
        links.found.update((module, each) for each, value in list(namespace.items()) if _is_operand(value))
    elif name != "__builtins__" and not namespace_of(namespace.get(name)):
        links.add_object(namespace.get(name))
    return links

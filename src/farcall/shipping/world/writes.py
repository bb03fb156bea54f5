"""Finds the places in installed libraries to which the script's code writes, whatever it puts there.

That code is the script's statements, the user's functions that they call, and the libraries' functions for registering
something that they call.
"""

import collections
import contextlib
import dis
import gc
import sys
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

from ...packing.inspection.nature import nested_code
from ...packing.inspection.usage import usage_of
from . import libraries
from .edits import ASSIGNMENT, ATTRIBUTE, ITEM, Path, Step
from .owners import (
    MACHINERY,
    is_library,
    is_users_class,
    is_users_namespace,
    library_of,
    name_of,
    namespace_of,
)
from .patches import NOT_PATCHED, is_standard
from .script import ScriptCode
from .statements import Action, Statement, statements_of
from .states import ABSENT

# The temporary folder belongs to the job.
_NOT_WRITTEN = NOT_PATCHED | {"tempfile"}
TABLES = (dict, collections.OrderedDict, collections.defaultdict)


class WrittenPlace(NamedTuple):
    """Names an attribute or an entry of an object in a library; or, without a `step`, all that a container holds."""

    module: str
    # From the module to the object.
    path: Path
    owner: Any
    step: Step | None
    # Whether the script deletes it.
    may_be_absent: bool = False
    # The module, and the global in it, whose code writes there.
    writer: tuple[str, str] = ("", "")

    def namespace(self) -> dict[Any, Any]:
        """The dict that holds it."""
        return self.owner if self.step and self.step[0] == ITEM else _attributes_of(self.owner)

    def value(self) -> object:
        """Return what is there now. Behind a setter, that runs the library's getter."""
        assert self.step
        kind, key = self.step
        if kind != ASSIGNMENT:
            return self.namespace().get(key, ABSENT)
        try:
            return getattr(self.owner, key)
        except Exception:  # The script has not set it yet, or it can only be written.
            return ABSENT


class _Located(NamedTuple):
    """Holds an object, with the way to it from a module if that is known."""

    obj: Any
    module: str = ""
    path: Path = ()


class _Scope(NamedTuple):
    """Holds the code of a function or of the script, with what is known of its variables when it is called."""

    code: types.CodeType
    namespace: dict[str, Any]
    # The variables that are known without running it: those that it imports, and the class of a class method.
    variables: dict[str, _Located]
    # The functions that it, or the code around it, defines.
    inner: dict[str, types.CodeType]


class ScriptWrites:
    """Finds the places in libraries to which the script writes, by following its calls without running anything.

    `so_far` has those of the code that may have run, which are sent. `all` adds those still to come, which are watched.
    """

    def __init__(self, script: list[ScriptCode]) -> None:
        self._found: dict[object, WrittenPlace] = {}
        self._mocked: list[WrittenPlace] = []
        self._seen: set[object] = set()
        self._classes: dict[int, type] = {}
        self._called: dict[str, None] = {"__init__": None}
        self._pending: list[_Scope] = []
        scopes = [_scope(part.code, part.namespace) for part in script]
        for part, scope in zip(script, scopes, strict=True):
            self._read(scope, None if part.is_function else part.stop)
        self._finish()
        # Those of the code that may have run; and all, which includes those that it is yet to write.
        self.so_far = list(self._found.values())
        self._pending += scopes
        self._finish()
        self.all = [*self._found.values(), *self._mocked]

    def _finish(self) -> None:
        while True:
            while self._pending:
                scope = self._pending.pop()
                bound = scope.variables.get("cls")
                if (mark := (scope.code, id(scope.namespace), bound and id(bound.obj))) not in self._seen:
                    self._seen.add(mark)
                    self._read(scope, None)
            # Which object's method is called is not known, so it may be that of any class that the code names.
            for cls in self._classes.values():
                for name in [name for base in cls.__mro__ for name in vars(base) if name in self._called]:
                    if (id(cls), name) not in self._seen:
                        self._seen.add((id(cls), name))
                        self._call(_attribute(_Located(cls), name).obj, name, cls)
            if not self._pending:
                return

    def _read(self, scope: _Scope, stop: int | None) -> None:
        for statement in statements_of(scope.code):
            if stop is not None and statement.offset > stop:
                continue
            names = statement.names
            if statement.action is Action.CALL:
                self._called[names[-1]] = None
                if names[0] in scope.inner and names[0] not in scope.namespace:
                    self._pending.append(scope._replace(code=scope.inner[names[0]]))
            found = _by_dotted_name(names) if statement.is_text else _variable(scope, names[0])
            self._note_class(found.obj)
            attributes = () if statement.is_text else names[1:]
            for name in attributes:
                found = _attribute(found, name, runs_getters=statement.action is Action.SET_ATTRIBUTE)
                self._note_class(found.obj)
            if statement.action is Action.CALL or (statement.action is Action.READ and "register" in names[-1]):
                self._call(found.obj, names[-1], None)  # A decorator is called without brackets.
            elif place := _place(found, statement):
                if statement.action is Action.MOCK:
                    self._mocked.append(place)
                elif place.may_be_absent or (id(place.owner), place.step) not in self._found:
                    writer = str(scope.namespace.get("__name__")), scope.code.co_qualname.partition(".")[0]
                    self._found[id(place.owner), place.step] = place._replace(writer=writer)

    def _note_class(self, obj: Any) -> None:
        if issubclass(type(obj), type):
            self._classes[id(obj)] = obj
        elif is_users_class(type(obj)):
            self._classes[id(type(obj))] = type(obj)

    def _call(self, callee: Any, name: str, cls: type | None) -> None:
        is_class_method = type(callee) is classmethod
        if type(callee) in (classmethod, staticmethod, types.MethodType):
            callee = callee.__func__
        for function in _layers(callee):
            namespace = function.__globals__
            if is_users_namespace(namespace):
                self._pending.append(_scope(function.__code__, namespace))
            elif _registers(name, library_of(str(namespace.get("__name__")))) and (is_class_method or not cls):
                scope = _scope(function.__code__, namespace)
                if cls:
                    scope.variables["cls"] = _located(cls, "", ())
                self._pending += [scope._replace(code=code) for code in nested_code(function.__code__)]


def mocked_places(script: list[ScriptCode]) -> Iterator[WrittenPlace]:
    """Those that `unittest.mock` has patched just now, if the script uses that. This looks through the whole heap."""
    mock = sys.modules.get("unittest.mock")
    if not (patcher_class := namespace_of(mock).get("_patch")) or not any(_uses(part, mock) for part in script):
        return
    for patcher in gc.get_referrers(patcher_class):
        if type(patcher) is patcher_class and hasattr(patcher, "temp_original"):
            statement = Statement(0, Action.MOCK, (), patcher.attribute)
            if place := _place(_located(patcher.target, "", ()), statement):
                yield place


def _uses(part: ScriptCode, mock: Any) -> bool:
    values = list(part.namespace.values())
    return "patch" in usage_of(part.code).names or any(value is mock or value is mock.patch for value in values)


def _registers(function: str, library: str) -> bool:
    is_named_so = "register" in function or function.startswith("add_")
    return is_named_so and not is_standard(library) and library not in MACHINERY


def _layers(function: Any) -> list[types.FunctionType]:
    """A function, and those that it decorates."""
    layers: list[types.FunctionType] = []
    while type(function) is types.FunctionType and function not in layers:
        layers.append(function)
        function = vars(function).get("__wrapped__")
    return layers


def _scope(code: types.CodeType, namespace: dict[str, Any]) -> _Scope:
    variables, within = {}, nested_code(code)
    has_imports = any(dis.opmap["IMPORT_NAME"] in each.co_code[::2] for each in within)  # Far quicker than reading it.
    imported = usage_of(code).imported if has_imports else ()
    for name, origin in imported:
        found = _by_dotted_name((*origin.start.split("."), *origin.attributes))
        is_global = code.co_name == "<module>" and name in namespace
        if found.module and not (is_global and namespace[name] is not found.obj):
            variables[name] = found
    return _Scope(code, namespace, variables, {each.co_name: each for each in within[1:]})


def _variable(scope: _Scope, name: str) -> _Located:
    if name in scope.variables:
        return scope.variables[name]
    if name in scope.code.co_varnames or name not in scope.namespace:
        return _Located(None)
    value = scope.namespace[name]
    # As after `from library import settings`, or `options = library.settings`.
    parts = str(type(value).__module__).split(".")
    for home in [".".join(parts[:end]) for end in range(1, len(parts) + 1)]:
        names = [key for key, held in list(namespace_of(sys.modules.get(home)).items()) if held is value]
        if names:
            return _located(value, home, ((ATTRIBUTE, name if name in names else names[0]),))
    return _located(value, str(scope.namespace.get("__name__")), ((ATTRIBUTE, name),))


def _by_dotted_name(names: tuple[str, ...]) -> _Located:
    for end in range(len(names), 0, -1):
        if module := sys.modules.get(".".join(names[:end])):
            found = _located(module, "", ())
            for name in names[end:]:
                found = _attribute(found, name)
            return found
    return _Located(None)


def _attribute(owner: _Located, name: str, *, runs_getters: bool = False) -> _Located:
    """No property and no `__getattr__` runs for this, except on the way to a library's attribute that is assigned."""
    if issubclass(type(owner.obj), type):
        base = next((base for base in owner.obj.__mro__ if name in vars(base)), owner.obj)
        owner = _located(base, owner.module if base is owner.obj else "", owner.path)
    value = _attributes_of(owner.obj).get(name)
    if value is None and runs_getters and not namespace_of(owner.obj) and _is_in_a_library(owner):
        with contextlib.suppress(Exception):
            return _located(getattr(owner.obj, name), owner.module, (*owner.path, (ASSIGNMENT, name)))
    if value is None and "__path__" in namespace_of(owner.obj):
        value = sys.modules.get(f"{name_of(owner.obj)}.{name}")
    return _located(value, owner.module, (*owner.path, (ATTRIBUTE, name)))


def _is_in_a_library(found: _Located) -> bool:
    library = library_of(found.module)
    if is_standard(library) or library in _NOT_WRITTEN or library in libraries.TABLE:
        return False
    return is_library(namespace_of(sys.modules.get(found.module)))


def _located(obj: Any, module: str, path: Path) -> _Located:
    """A module or a class has a name of its own, whichever way has led to it."""
    if namespace_of(obj) and sys.modules.get(name_of(obj)) is obj:
        return _Located(obj, name_of(obj))
    if issubclass(type(obj), type):
        home, name = str(vars(obj).get("__module__")), obj.__qualname__
        if namespace_of(sys.modules.get(home)).get(name) is obj:
            return _Located(obj, home, ((ATTRIBUTE, name),))
    return _Located(obj, module, path)


def _attributes_of(obj: Any) -> dict[str, Any]:
    try:
        attributes: dict[str, Any] = (
            gc.get_referents(vars(obj))[0] if issubclass(type(obj), type) else object.__getattribute__(obj, "__dict__")
        )
    except Exception:  # It has none, or it is a proxy that has nothing to stand for.
        return {}
    return attributes if type(attributes) is dict else {}


def _has_a_setter(obj: Any, name: str) -> bool:
    """Return whether an assignment goes through a property, a slot or a `__setattr__`, and not to the object's dict."""
    members = {key: member for base in reversed(type(obj).__mro__) for key, member in vars(base).items()}
    if issubclass(type(obj), type | types.ModuleType):
        return isinstance(members.get(name), property)
    is_forwarded = members["__setattr__"] is not vars(object)["__setattr__"] and name not in _attributes_of(obj)
    return is_forwarded or hasattr(type(members.get(name)), "__set__")


def _place(found: _Located, statement: Statement) -> WrittenPlace | None:
    obj, module, path = found
    library = library_of(module)
    if statement.action is Action.READ or library in _NOT_WRITTEN:
        return None
    if not is_library(namespace_of(sys.modules.get(module))):
        return None
    if statement.action is Action.SET_ITEM and type(obj) in TABLES:
        return WrittenPlace(module, path, obj, (ITEM, statement.key))
    if statement.action in (Action.SET_ITEM, Action.CHANGE):
        # Those of the standard modules are caches, or hold settings that travel as such.
        return (
            WrittenPlace(module, path, obj, None)
            if type(obj) in (*TABLES, list, set) and not is_standard(library)
            else None
        )
    is_instance = not issubclass(type(obj), type | types.ModuleType)
    if is_instance and (is_standard(library) or library in libraries.TABLE):
        return None
    if statement.action is not Action.DELETE_ATTRIBUTE and _has_a_setter(obj, statement.key):
        return WrittenPlace(module, path, obj, (ASSIGNMENT, statement.key))
    if is_instance and not type(obj).__dictoffset__:
        return None
    return WrittenPlace(module, path, obj, (ATTRIBUTE, statement.key), statement.action is Action.DELETE_ATTRIBUTE)

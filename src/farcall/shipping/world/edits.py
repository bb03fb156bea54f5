"""Defines the edit, which is one change to an object inside a module, and makes such a change in this process.

An edit names its object by the path from the module, so another process can make it in its own copy. It changes the
object in place, because other globals may refer to that. To make an edit returns the edit that undoes it.
"""

import collections
import contextvars
import ctypes
import gc
import sys
import threading
import types
from typing import Any, NamedTuple

from ...packing.state import attributes_of, slot_descriptors
from . import caches

# The kinds of step from an object to one that it holds, which are also kinds of edit. An entry is a cached result.
ATTRIBUTE, ITEM, ENTRY = "attribute", "item", "entry"
# Steps to the dict behind a read-only proxy, and to another module.
PROXIED, MODULE = "proxied", "module"
# These set attributes of a library's object as an assignment does, through its properties.
ASSIGNMENT = "assignment"
# These replace all that a container holds from some position on.
CONTENT = "content"
# These run statements on a database connection. They cannot be undone, and later ones take their place.
STATEMENTS = "statements"

Step = tuple[str, Any]
Path = tuple[Step, ...]

_FUNCTION_FIELDS = ("__code__", "__defaults__", "__kwdefaults__")
_ABSENT = object()
# For each context variable that an edit has set: what takes its value away again.
_tokens: dict[contextvars.ContextVar[Any], contextvars.Token[Any]] = {}


class Edit(NamedTuple):
    """An edit sets or deletes some attributes, items or cached results of one object, or replaces its content.

    The calls that a journal keeps for `replay` hold these as plain tuples, so the fields are a stored format.
    """

    # From the module to the object that has changed.
    path: Path
    kind: str
    # For all but content: a dict of those to set, and the names or keys of those to delete.
    # For content: what comes after the first `kept` items.
    values: Any
    removed: tuple[Any, ...] = ()
    kept: int = 0


def describe(module: str, path: Path) -> str:
    """The expression for the object at `path`, such as `config.TABLE['size']`."""
    text = module
    for kind, key in path:
        if kind == MODULE:
            text = key
        elif kind == ITEM:
            text += f"[{key!r}]"
        elif kind == ENTRY:
            text += f"({', '.join([*map(repr, key[0]), *(f'{name}={value!r}' for name, value in key[1])])})"
        elif kind != PROXIED:
            text += f".{key}"
    return text


def fields_of(obj: Any) -> dict[str, Any]:
    """The attributes of a module, class, function, closure cell or instance that an edit can set, as a new dict.

    Those of a `threading.local` are this thread's, and a context variable has its value as the attribute "get()".
    """
    if type(obj) is contextvars.ContextVar:
        context = contextvars.copy_context()
        return {"get()": context[obj]} if obj in context else {}
    if issubclass(type(obj), threading.local):
        return attributes_of(obj) | _own_dict(obj)
    if issubclass(type(obj), type):
        return dict(vars(obj))
    if type(obj) is types.FunctionType:
        return {name: getattr(obj, name) for name in _FUNCTION_FIELDS} | vars(obj)
    if type(obj) is types.CellType:
        return dict(zip(["cell_contents"], gc.get_referents(obj), strict=False))
    return attributes_of(obj)


def closure_field(obj: Any) -> dict[str, Any]:
    """Return a function's closure as a field. Python code cannot set it, but IPython's autoreload does."""
    return {"__closure__": obj.__closure__} if type(obj) is types.FunctionType else {}


def follow(obj: Any, step: Step) -> Any:
    kind, key = step
    if kind == ITEM:
        return dict.__getitem__(obj, key) if isinstance(obj, dict) else obj[key]
    if kind == PROXIED:
        return gc.get_referents(obj)[0]
    if kind == ENTRY:
        return caches.entries_of(obj)[key]
    if kind == MODULE:
        return sys.modules[key]
    if kind == ASSIGNMENT:
        return getattr(obj, key)
    if issubclass(type(obj), type | threading.local | contextvars.ContextVar):
        return fields_of(obj)[key]
    return object.__getattribute__(obj, key)


def make(module: str, edit: Edit, *, is_undoing: bool = False) -> Edit:
    """Make the edit in this process's module. Returns the edit that puts back what was there."""
    target: Any = sys.modules[module]
    for step in edit.path:
        if type(target) is types.FunctionType and "_clear_cache" in vars(target):
            vars(target)["_clear_cache"]()  # A `singledispatch` function remembers what its registry said.
        target = follow(target, step)
    if edit.kind == CONTENT:
        return edit._replace(values=_replace_content(target, edit.values, edit.kept))
    if edit.kind == ENTRY:
        return _change_entries(target, edit)
    if edit.kind == STATEMENTS:
        for statement in edit.values.values():
            target.execute(statement).fetchall()
        return edit
    if edit.kind == ASSIGNMENT:
        return _assign(target, edit)
    if edit.kind == ITEM and edit.removed and not is_undoing:
        # As a whole, so that undoing it puts the keys back in their order.
        removed = set(edit.removed)
        items = {key: value for key, value in _dict_base(target).items(target) if key not in removed}
        return make(module, Edit(edit.path, CONTENT, items | edit.values))
    had = fields_of(target) | closure_field(target) if edit.kind == ATTRIBUTE else target
    touched = [*edit.values, *edit.removed]
    former = {key: dict.__getitem__(had, key) for key in touched if dict.__contains__(had, key)}
    put = _put_attribute if edit.kind == ATTRIBUTE else _put_item
    for key in edit.removed:
        if key in former:
            put(target, key, _ABSENT)
    for key, value in edit.values.items():
        put(target, key, value)
    return edit._replace(values=former, removed=tuple(key for key in touched if key not in former))


def _change_entries(cached: Any, edit: Edit) -> Edit:
    had, touched = caches.entries_of(cached), dict.fromkeys([*edit.values, *edit.removed])
    caches.set_entries(cached, {key: value for key, value in had.items() if key not in touched} | edit.values)
    former = {key: had[key] for key in touched if key in had}
    return edit._replace(values=former, removed=tuple(key for key in touched if key not in had))


def _assign(obj: Any, edit: Edit) -> Edit:
    former = {name: value for name in edit.values if (value := getattr(obj, name, _ABSENT)) is not _ABSENT}
    for name, value in edit.values.items():
        setattr(obj, name, value)
    return edit._replace(values=former)


def _own_dict(obj: Any) -> dict[str, Any]:
    base: Any = threading.local if issubclass(type(obj), threading.local) else object
    found: dict[str, Any] = base.__getattribute__(obj, "__dict__")
    return found


def _set_variable(variable: contextvars.ContextVar[Any], value: object) -> None:
    if value is not _ABSENT:
        if (token := variable.set(value)).old_value is token.MISSING:
            _tokens[variable] = token
    elif variable in _tokens:
        variable.reset(_tokens.pop(variable))


def _dict_base(mapping: Any) -> Any:
    """The class whose methods change this dict without running any hook of the user's."""
    return collections.OrderedDict if isinstance(mapping, collections.OrderedDict) else dict


def _put_item(mapping: Any, key: Any, value: object) -> None:
    if value is _ABSENT:
        _dict_base(mapping).__delitem__(mapping, key)
    else:
        _dict_base(mapping).__setitem__(mapping, key, value)


def _put_attribute(obj: Any, name: str, value: object) -> None:
    cls = type(obj)
    is_field = cls in (types.FunctionType, types.CellType) or name in dict(slot_descriptors(cls))
    base: Any = type if issubclass(cls, type) else object
    if cls is contextvars.ContextVar:
        _set_variable(obj, value)
    elif cls is types.FunctionType and name == "__closure__":
        ctypes.pythonapi.PyFunction_SetClosure(ctypes.py_object(obj), ctypes.py_object(value))
    elif base is object and not is_field:
        _put_item(_own_dict(obj), name, value)
    elif value is _ABSENT:
        base.__delattr__(obj, name)
    else:
        base.__setattr__(obj, name, value)


def _replace_content(container: Any, values: Any, kept: int) -> Any:
    """Returns what was replaced."""
    former: Any
    if isinstance(container, dict):
        base = _dict_base(container)
        former = dict(base.items(container))
        base.clear(container)
        for key, value in values.items():
            base.__setitem__(container, key, value)
    elif isinstance(container, list):
        former = list.__getitem__(container, slice(kept, None))
        list.__setitem__(container, slice(kept, None), values)
    elif isinstance(container, set):
        former = set(container)
        set.clear(container)
        set.update(container, values)
    elif isinstance(container, collections.deque):
        former = list(container)[kept:]
        for _ in former:
            container.pop()
        container.extend(values)
    else:  # A bytearray or one of NumPy's arrays.
        former = container.copy()
        container[slice(None) if isinstance(container, bytearray) else ...] = values
    return former

"""Classifies types and definitions: whether they are unchangeable, plain data, or sent by value.

Packing, keys and the script's world must agree on these answers, so all ask here. A definition travels *by value* when
a worker could not import it, as with everything in the script itself.
"""

import copyreg
import dis
import functools
import pickle
import types
from typing import Any

from .. import cloudpickle_internals as internals
from ..registry import rule_for
from ..state import slot_descriptors
from .texts import names_in_texts

ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, range, type(...), type(NotImplemented)})

DISPATCHER_CODE = functools.singledispatch(repr).__code__  # type: ignore[attr-defined]

_IMMUTABLE = {
    "_struct": {"Struct"},
    "builtins": {"method_descriptor", "wrapper_descriptor", "classmethod_descriptor"},
    "datetime": {"date", "time", "datetime", "timedelta", "timezone"},
    "decimal": {"Decimal"},
    "fractions": {"Fraction"},
    "pathlib": {"PosixPath", "PurePosixPath", "PureWindowsPath"},
    "re": {"Pattern"},
    "uuid": {"UUID"},
    "zoneinfo": {"ZoneInfo"},
}
_PICKLING_HOOKS = frozenset(
    {"__reduce__", "__reduce_ex__", "__getstate__", "__setstate__", "__getnewargs__", "__getnewargs_ex__"}
)
_STATE_HOOKS = _PICKLING_HOOKS - {"__getnewargs__"}
_ATTRIBUTE_HOOKS = frozenset({"__getattr__", "__getattribute__"})
_GLOBAL_OPERATIONS = frozenset({"LOAD_GLOBAL", "STORE_GLOBAL", "DELETE_GLOBAL"})
_IMMUTABLE_TYPE, _HEAP_TYPE = 1 << 8, 1 << 9


def travels_by_value(definition: Any) -> bool:
    """Whether a function, class or module is sent whole, and not as its name."""
    if isinstance(definition, type) and is_compiled(definition):
        return False
    return getattr(definition, "__module__", None) == "__main__" or not internals.is_importable(definition)


def is_compiled(cls: type) -> bool:
    if cls.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) != _HEAP_TYPE:
        return True
    members = vars(cls)
    return getattr(members.get("__new__"), "__self__", None) is cls or any(
        type(slot) is types.WrapperDescriptorType and slot.__objclass__ is cls
        for slot in map(members.get, ("__init__", "__call__"))
    )


def module_of(obj: Any, name: str) -> str:
    """The module in which pickle would look up `name` to find `obj`."""
    return str(getattr(obj, "__module__", None) or pickle.whichmodule(obj, name))  # type: ignore[attr-defined]


def library_of(cls: type) -> str:
    return str(cls.__module__).partition(".")[0]


def is_immutable(cls: type) -> bool:
    """Whether instances never change, and hold nothing that does."""
    if cls in ATOMS:
        return True
    library = library_of(cls)
    if library == "numpy":
        bases = {base.__name__ for base in cls.__mro__}
        return "void" not in bases and not bases.isdisjoint({"generic", "dtype", "ufunc"})
    return cls.__name__ in _IMMUTABLE.get(library, ())


def is_worker_object(cls: type) -> bool:
    """Whether instances are `share` or `per_worker` handles, which stand for one object for good."""
    return cls.__module__ == "farcall.packing.residents"


def has_own_rule(cls: type) -> bool:
    return cls in copyreg.dispatch_table or cls in internals.REDUCERS or rule_for(cls) is not None


def is_plain(cls: type) -> bool:
    """Whether an instance is pickled as its class and its attributes, and nothing else."""
    for base in cls.__mro__[:-1]:
        members = vars(base)
        if not base.__flags__ & _HEAP_TYPE or isinstance(members.get("__new__"), types.BuiltinFunctionType):
            return False
        if not _ATTRIBUTE_HOOKS.isdisjoint(members):
            return False
        for hook in _PICKLING_HOOKS.intersection(members):
            if getattr(members[hook], "__module__", None) != "dataclasses":
                return False
    room = object.__basicsize__ + tuple.__itemsize__ * (
        len(slots_of(cls)) + (cls.__weakrefoffset__ > 0) + (cls.__dictoffset__ > 0)
    )
    return cls is not object and cls.__basicsize__ <= room and not has_own_rule(cls)


def is_named_tuple(cls: type) -> bool:
    return (
        issubclass(cls, tuple)
        and not cls.__dictoffset__
        and getattr(cls.__getnewargs__, "__module__", None) == "collections"  # type: ignore[attr-defined]
        and all(getattr(cls, hook, None) is getattr(tuple, hook, None) for hook in _STATE_HOOKS)
        and not has_own_rule(cls)
    )


def slots_of(cls: type) -> list[str]:
    return [name for name, _ in slot_descriptors(cls)]


def nested_code(code: types.CodeType) -> list[types.CodeType]:
    """`code`, and the code of each function, class and comprehension inside it."""
    found = [code]
    for outer in found:
        found.extend(constant for constant in outer.co_consts if isinstance(constant, types.CodeType))
    return found


@functools.lru_cache(maxsize=4096)
def global_names(code: types.CodeType) -> tuple[str, ...]:
    """The globals that `code` may use, also in a query. The body of a nested class reads them with LOAD_NAME."""
    names = (
        step.argval
        for part in nested_code(code)
        for step in dis.get_instructions(part)
        if step.opname in _GLOBAL_OPERATIONS or (step.opname == "LOAD_NAME" and step.argval != "__name__")
    )
    found = dict.fromkeys([*names, *names_in_texts(code).names])
    return tuple(found | dict.fromkeys(_quoted_names(code)) if "globals" in found else found)


def _quoted_names(code: types.CodeType) -> list[str]:
    """The names that `code` could look up in `globals()` as they stand, as in `globals().get("SCALE", 1)`."""
    constants = [constant for part in nested_code(code) for constant in part.co_consts]
    constants += [item for constant in constants if type(constant) is tuple for item in constant]
    return [text for text in constants if type(text) is str and text.isidentifier() and not text.startswith("__")]


@functools.lru_cache(maxsize=4096)
def assigned_names(code: types.CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """The globals, and the closure variables, that `code` assigns or deletes."""
    steps = [(step.opname, step.argval) for part in nested_code(code) for step in dis.get_instructions(part)]
    return (
        frozenset(name for action, name in steps if action in ("STORE_GLOBAL", "DELETE_GLOBAL")),
        frozenset(name for action, name in steps if action in ("STORE_DEREF", "DELETE_DEREF")),
    )


def is_native_code(cls: type) -> bool:
    """Whether instances are compiled functions, or the libraries that they come from."""
    if library_of(cls) in ("numba", "_cffi_backend") and any("__call__" in vars(base) for base in cls.__mro__):
        return True
    return any(base.__name__ in ("CFuncPtr", "CDLL") and "ctypes" in base.__module__ for base in cls.__mro__)


def virtual_subclasses(cls: type) -> list[type]:
    """The classes given to `cls.register`."""
    registered: list[type] = internals.class_attributes(cls).get("_abc_impl", [])
    return registered

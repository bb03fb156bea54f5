"""Rules for subclasses of standard types that inherit a recipe which does not fit them.

Such a recipe calls the subclass's constructor with the base's arguments, fills it through overridden methods before it
has attributes, or leaves the attributes out.
"""

import collections
import contextlib
import types
from typing import Any

from ..registry import Rule
from ..state import attributes_of, native_base, set_attributes, with_attributes

_CONTAINERS = (
    collections.defaultdict,
    collections.OrderedDict,
    collections.deque,
    dict,
    list,
    set,
    bytearray,
)
_HOOKS = ("__getstate__", "__setstate__", "__getnewargs__", "__getnewargs_ex__")
_FILLERS = ("__setitem__", "append", "extend")
_IMMUTABLE = (int, float, complex, str, bytes, tuple)
_BY_CONSTRUCTOR = {
    "builtins.frozenset",
    "datetime.date",
    "datetime.datetime",
    "datetime.time",
    "datetime.timedelta",
    "decimal.Decimal",
    "fractions.Fraction",
}
_ATOMS = frozenset({*_IMMUTABLE, bool, type(None)} - {tuple})
_HASHING = frozenset({set, frozenset, dict, collections.defaultdict, collections.OrderedDict})


def _in_python(cls: type, *names: str) -> bool:
    """Return whether any of these methods of the class is written in Python.

    It runs no descriptor. Those of a `MagicMock` make a further mock when they are read, and so on for ever.
    """
    members = [next((vars(base)[name] for base in cls.__mro__ if name in vars(base)), None) for name in names]
    functions = [member.__func__ if type(member) is staticmethod else member for member in members]
    return types.FunctionType in map(type, functions)


def _owner(cls: type, name: str) -> type:
    return next(base for base in cls.__mro__ if name in vars(base))


def rule_for(cls: type) -> Rule | None:
    if cls is not bytearray and _owner(cls, "__reduce_ex__") is _owner(cls, "__reduce__") is bytearray:
        return _reduce_container if _in_python(cls, "__init__", "__new__") else None
    if _owner(cls, "__reduce_ex__").__module__ not in ("builtins", "datetime"):
        return None
    owner, native = _owner(cls, "__reduce__"), native_base(cls)
    if owner is cls or any(_in_python(cls, hook) and _owner(cls, hook) is not owner for hook in _HOOKS):
        return None
    if f"{owner.__module__}.{owner.__name__}" in _BY_CONSTRUCTOR:
        return _reduce_value
    if owner.__module__.startswith(("pathlib", "random")) and not cls.__module__.startswith("pathlib"):
        return _keep_attributes
    if owner is types.SimpleNamespace:
        return _reduce_namespace
    if owner in (collections.Counter, collections.defaultdict):
        return _reduce_container
    if owner in _CONTAINERS:
        return _reduce_container if _in_python(cls, "__init__", "__new__", *_FILLERS) else None
    if owner is not object:
        return None
    if native in (dict, list) and _in_python(cls, "__new__", *_FILLERS):
        return _reduce_container
    if native in _IMMUTABLE and _in_python(cls, "__new__"):
        return _reduce_immutable
    if native is object and _new_needs_arguments(cls):
        return _reduce_without_new
    if native is object and _in_python(cls, "__hash__") and not hasattr(cls, "__dataclass_fields__"):
        return _reduce_hashable
    return None


def _new_needs_arguments(cls: Any) -> bool:
    if not _in_python(cls, "__new__"):
        return False
    new = cls.__new__
    required = new.__code__.co_argcount - len(new.__defaults__ or ())
    return bool(required > 1 or new.__code__.co_kwonlyargcount > len(new.__kwdefaults__ or ()))


def _reduce_without_new(obj: object) -> Any:
    return object.__new__, (type(obj),), *object.__reduce_ex__(obj, 5)[2:]


def _reduce_hashable(obj: object) -> Any:
    """Reduce an object so that it has its simple attributes from the start.

    In a graph whose nodes keep each other in sets, a node is hashed before it has its state.
    """
    attributes = getattr(obj, "__dict__", None) or attributes_of(obj)
    if _HASHING.isdisjoint(map(type, attributes.values())):
        return NotImplemented
    early = {name: value for name, value in attributes.items() if _is_plain(value)}
    return make_hashable, (type(obj), early), *object.__reduce_ex__(obj, 5)[2:]


def _is_plain(value: Any) -> bool:
    return type(value) in _ATOMS or (type(value) is tuple and _ATOMS.issuperset(map(type, value)))


def make_hashable(cls: Any, early: dict[str, Any]) -> Any:
    obj = cls.__new__(cls)
    set_attributes(obj, early)
    return obj


def _reduce_immutable(obj: object) -> Any:
    args = native_base(type(obj)).__getnewargs__(obj)
    return make_immutable, (type(obj), args), attributes_of(obj) or None, None, None, set_attributes


def make_immutable(cls: Any, args: tuple[Any, ...]) -> Any:
    native = native_base(cls)
    # The class's own `__new__` comes first, in case it interns its instances.
    with contextlib.suppress(Exception):
        obj = cls.__new__(cls, *args)
        if type(obj) is cls and native.__getnewargs__(obj) == args:
            return obj
    return native.__new__(cls, *args)


def _reduce_value(obj: Any) -> Any:
    cls = type(obj)
    args = obj.__reduce_ex__(5)[1]
    return with_attributes((make_value, (cls, _owner(cls, "__reduce__"), args)), attributes_of(obj))


def make_value(cls: type, base: Any, args: tuple[Any, ...]) -> Any:
    return base.__new__(cls, *args)


def _keep_attributes(obj: Any) -> Any:
    return with_attributes(obj.__reduce__(), dict(getattr(obj, "__dict__", {})))


def _reduce_namespace(obj: object) -> Any:
    return make_value, (type(obj), types.SimpleNamespace, ()), attributes_of(obj), None, None, set_attributes


def _reduce_container(obj: Any) -> Any:
    base: Any = next(base for base in _CONTAINERS if isinstance(obj, base))
    items = list(base.items(obj) if issubclass(base, dict) else base.__iter__(obj))
    setting = {collections.defaultdict: "default_factory", collections.deque: "maxlen"}.get(base)
    state = (base, items, getattr(obj, setting) if setting else None, attributes_of(obj))
    return make_value, (type(obj), base, ()), state, None, None, fill_container


def fill_container(obj: Any, state: tuple[Any, list[Any], Any, dict[str, Any]]) -> None:
    base, items, setting, attributes = state
    set_attributes(obj, attributes)
    if base is collections.OrderedDict:
        for key, value in items:
            base.__setitem__(obj, key, value)
    elif base is collections.defaultdict:
        base.__init__(obj, setting, items)
    elif base is collections.deque:
        base.__init__(obj, items, setting)
    else:
        base.__init__(obj, items)

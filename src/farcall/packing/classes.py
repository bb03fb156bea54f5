"""Classes that travel by value: first an empty class, so that cycles can refer to it, then its attributes."""

import contextlib
import enum
import threading
import types
import weakref
from collections.abc import Iterator
from typing import Any

from . import cloudpickle_internals as internals
from .state import attributes_of, native_base, set_attributes

# The classes that were rebuilt here, with the attributes last given to each. Any other class is an original.
_copies: weakref.WeakKeyDictionary[type, frozenset[str]] = weakref.WeakKeyDictionary()
_making = threading.RLock()

_MADE_WITH_THE_CLASS = ("__dict__", "__weakref__", "__slotnames__", "__annotate_func__")
_MADE_WITH_THE_ENUM = (
    "__new__",
    "_generate_next_value_",
    "_hashable_values_",
    "_member_map_",
    "_member_names_",
    "_member_type_",
    "_new_member_",
    "_unhashable_values_",
    "_unhashable_values_map_",
    "_value2member_map_",
)
_MADE_WITH_THE_MEMBER = ("_name_", "_value_", "_sort_order_", "_inverted_", "__objclass__")


def reduce_class(cls: type) -> tuple[Any, ...]:
    attributes = internals.class_attributes(cls)
    slots = [name for name, value in vars(cls).items() if _is_slot_of(cls, value)]
    for name in (*_MADE_WITH_THE_CLASS, *slots):
        attributes.pop(name, None)
    if attributes.get("__annotations__") == {}:
        # Merely reading `__annotations__` creates it, which must not change the payload.
        del attributes["__annotations__"]
    namespace: dict[str, Any] = {"__module__": cls.__module__, "__qualname__": cls.__qualname__}
    if isinstance(vars(cls).get("__dict__"), property):
        namespace["__dict__"] = vars(cls)["__dict__"]
    if "__slots__" in vars(cls) and (slots or "__dict__" not in vars(cls)):
        extras = [name for name in ("__dict__", "__weakref__") if name in vars(cls) and name not in namespace]
        namespace["__slots__"] = (*slots, *extras)
    if "__orig_bases__" in vars(cls):
        namespace["__orig_bases__"] = vars(cls)["__orig_bases__"]
    args = (internals.token_of_class(cls), type(cls), cls.__name__, cls.__bases__, namespace)
    if issubclass(cls, enum.Enum):
        return _reduce_enum(cls, args, attributes)
    return make_class, args, (attributes, {}), None, None, fill_class


def _is_slot_of(cls: type, value: object) -> bool:
    return type(value) is types.MemberDescriptorType and value.__objclass__ is cls


def _reduce_enum(cls: type[enum.Enum], args: tuple[Any, ...], attributes: dict[str, Any]) -> tuple[Any, ...]:
    native = native_base(cls)
    members, extras = {}, {}
    for name, member in cls.__members__.items():
        if native is object:
            data = ()
        elif hasattr(native, "__getnewargs__"):
            data = native.__getnewargs__(member)
        else:
            data = native.__reduce__(member)[1]
        members[name] = (member._value_, data)
        if own := {k: v for k, v in attributes_of(member).items() if k not in _MADE_WITH_THE_MEMBER}:
            extras[name] = own
    for name in (*_MADE_WITH_THE_ENUM, *members):
        attributes.pop(name, None)
    boundary = getattr(cls, "_boundary_", None)
    return make_enum, (*args, members, boundary), (attributes, extras), None, None, fill_class


def make_class(token: str, metaclass: type, name: str, bases: tuple[Any, ...], namespace: dict[str, Any]) -> type:
    return _make(token, name, bases, {"metaclass": metaclass}, namespace)


def make_enum(
    token: str,
    metaclass: type,
    name: str,
    bases: tuple[Any, ...],
    namespace: dict[str, Any],
    members: dict[str, tuple[Any, tuple[Any, ...]]],
    boundary: object,
) -> type:
    if (known := internals.class_of_token(token)) is not None:
        return known
    waiting = iter(members.values())

    # The arguments that the members were written with are gone, so the class's own constructor cannot run.
    def new_member(cls: type, *_: object) -> Any:
        value, data = next(waiting)
        member = native_base(cls).__new__(cls, *data)
        object.__setattr__(member, "_value_", value)
        return member

    body = {**namespace, "__new__": new_member, "__init__": lambda *_: None}
    body.update({key: enum.member(value if type(value) is int else 0) for key, (value, _) in members.items()})
    options = {"metaclass": metaclass, **({"boundary": boundary} if boundary else {})}
    cls = _make(token, name, bases, options, body)
    for scaffold in ("__init__", "__new_member__"):
        if scaffold in vars(cls):
            type.__delattr__(cls, scaffold)
    return cls


def _make(token: str, name: str, bases: tuple[Any, ...], options: dict[str, Any], body: dict[str, Any]) -> type:
    def fill(namespace: dict[str, Any]) -> None:
        for key, value in body.items():
            namespace[key] = value

    # A known class is not made again: making one can enter it in its bases' registries.
    if (known := internals.class_of_token(token)) is not None:
        return known
    with _making, _without_subclass_hooks(bases):
        if options["metaclass"].__name__ == "_TypedDictMeta":
            # It rejects the very bases that it gives its classes.
            cls: type = type.__new__(options["metaclass"], name, bases, body)
        else:
            cls = types.new_class(name, bases, options, fill)
        _copies[cls] = frozenset()
        return internals.track_class(token, cls)


@contextlib.contextmanager
def _without_subclass_hooks(bases: tuple[Any, ...]) -> Iterator[None]:
    """A copied base arrives with what its `__init_subclass__` did, and the hook's keywords are gone."""
    hooks = {
        ancestor: vars(ancestor)["__init_subclass__"]
        for base in bases
        for ancestor in base.__mro__
        if "__init_subclass__" in vars(ancestor) and ancestor in _copies
    }
    for ancestor in hooks:
        type.__delattr__(ancestor, "__init_subclass__")
    try:
        yield
    finally:
        for ancestor, hook in hooks.items():
            type.__setattr__(ancestor, "__init_subclass__", hook)


def fill_class(cls: Any, state: tuple[dict[str, Any], dict[str, dict[str, Any]]]) -> None:
    earlier = _copies.get(cls)
    if earlier is None:
        return
    attributes, members = state
    for name, value in attributes.items():
        if name == "_abc_impl":
            for subclass in value:
                cls.register(subclass)
        else:
            _setter(cls)(cls, name, value)
    for name in earlier - attributes.keys():
        with contextlib.suppress(AttributeError, TypeError):
            delattr(cls, name)
    _copies[cls] = frozenset(attributes)
    for name, own in members.items():
        set_attributes(cls[name], own)


def last_filling(cls: type) -> object:
    """An object that is replaced whenever a payload gives `cls` its attributes anew."""
    return _copies.get(cls)


def _setter(cls: type) -> Any:
    """A metaclass written in Python may forbid assignment; one written in C may depend on seeing it."""
    setters = (vars(base).get("__setattr__") for base in type.mro(type(cls)))
    return next(setter for setter in setters if isinstance(setter, types.WrapperDescriptorType))

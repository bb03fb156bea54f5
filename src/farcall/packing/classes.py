"""Sends classes by value: first an empty class, so that cycles can refer to it, and then its attributes.

Each class has a token, so that it is one class however many payloads bring it, and is the original again when a result
brings it home. A later payload refreshes the attributes of a copy, and never those of an original.
"""

import contextlib
import contextvars
import enum
import threading
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from . import annotations
from . import cloudpickle_internals as internals
from .state import attributes_of, native_base, set_attributes

# The classes that were rebuilt here, with the attributes last given to each. Any other class is an original.
_copies: weakref.WeakKeyDictionary[type, frozenset[str]] = weakref.WeakKeyDictionary()
_making = threading.RLock()
_keeping = contextvars.ContextVar("keeping", default=False)

_MADE_WITH_THE_CLASS = ("__dict__", "__weakref__", "__slotnames__")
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
    attributes = annotations.settled(cls, internals.class_attributes(cls))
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
    with _making:
        try:
            with _without_hooks(bases, options["metaclass"], _is_skipped_at_once):
                cls = types.new_class(name, bases, options, fill)
        except Exception:
            # An imported hook needs the class's keywords or body. What it did to the class arrives as attributes.
            with _without_hooks(bases, options["metaclass"], _may_be_skipped):
                cls = types.new_class(name, bases, options, fill)
        _copies[cls] = frozenset()
        return internals.track_class(token, cls)


def _is_skipped_at_once(owner: type) -> bool:
    # That of TypedDict rejects the very bases that it gives its classes.
    return owner in _copies or owner.__name__ == "_TypedDictMeta"


def _may_be_skipped(owner: type) -> bool:
    return owner.__module__ not in ("builtins", "abc", "enum")


@contextlib.contextmanager
def _without_hooks(bases: tuple[Any, ...], metaclass: type, skips: Callable[[type], bool]) -> Iterator[None]:
    """Switch off, for a while, the hooks of bases and metaclasses that run when a class is made.

    A copied base or metaclass arrives with what its hooks did, and the keywords that they took are gone.
    """
    places = [(ancestor, "__init_subclass__") for base in bases for ancestor in base.__mro__]
    places += [(owner, name) for owner in metaclass.__mro__ for name in ("__prepare__", "__new__", "__init__")]
    hooks = {
        (owner, name): hook
        for owner, name in places
        if isinstance(hook := vars(owner).get(name), types.FunctionType | classmethod | staticmethod) and skips(owner)
    }
    for owner, name in hooks:
        type.__setattr__(owner, name, _passing_on(owner, name))
    try:
        yield
    finally:
        for (owner, name), hook in hooks.items():
            type.__setattr__(owner, name, hook)


def _passing_on(owner: type, name: str) -> Any:
    def hook(first: Any, /, *args: Any, **keywords: Any) -> Any:
        inherited = getattr(super(owner, first), name)
        return inherited(first, *args, **keywords) if name == "__new__" else inherited(*args, **keywords)

    return hook if name in ("__new__", "__init__") else classmethod(hook)


def fill_class(cls: Any, state: tuple[dict[str, Any], dict[str, dict[str, Any]]]) -> None:
    earlier = _copies.get(cls)
    if earlier is None or (earlier and _keeping.get()):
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


@contextlib.contextmanager
def keeping_known_classes() -> Iterator[None]:
    """Leave the attributes of known classes alone, while loading a payload that may be older than they are."""
    token = _keeping.set(True)
    try:
        yield
    finally:
        _keeping.reset(token)


def last_filling(cls: type) -> object:
    """An object that is replaced whenever a payload gives `cls` its attributes anew."""
    return _copies.get(cls)


def _setter(cls: type) -> Any:
    """Return the `__setattr__` of the nearest compiled metaclass.

    A metaclass written in Python may forbid assignment; one written in C may depend on seeing it.
    """
    setters = (vars(base).get("__setattr__") for base in type.mro(type(cls)))
    return next(setter for setter in setters if isinstance(setter, types.WrapperDescriptorType))

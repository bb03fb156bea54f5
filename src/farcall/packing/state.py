"""Reads and writes an instance's attributes without running any of its class's hooks."""

import contextlib
import types
from collections.abc import Iterator
from typing import Any


def slot_descriptors(cls: type) -> Iterator[tuple[str, Any]]:
    for base in cls.__mro__:
        if "__slots__" in vars(base):
            for name, slot in vars(base).items():
                if type(slot) is types.MemberDescriptorType:
                    yield name, slot


def attributes_of(obj: object) -> dict[str, Any]:
    """A new dict of what is in the `__dict__` and the slots of `obj`."""
    try:
        found = dict(object.__getattribute__(obj, "__dict__"))
    except (AttributeError, TypeError):
        found = {}
    for name, slot in slot_descriptors(type(obj)):
        with contextlib.suppress(AttributeError):
            found.setdefault(name, slot.__get__(obj))
    return found


def set_attributes(obj: object, attributes: dict[str, Any]) -> None:
    slots = dict(reversed(list(slot_descriptors(type(obj)))))
    for name, value in attributes.items():
        if name in slots:
            slots[name].__set__(obj, value)
        else:
            object.__getattribute__(obj, "__dict__")[name] = value


def set_state(obj: Any, state: Any) -> None:
    """What pickle does with the third item of a reduce tuple, without asking `__getattr__`."""
    if state is None:
        return
    if hasattr(type(obj), "__setstate__"):
        obj.__setstate__(state)
        return
    for attributes in state if isinstance(state, tuple) else (state,):
        set_attributes(obj, attributes or {})


def padded(reduced: tuple[Any, ...]) -> tuple[Any, ...]:
    """A reduce tuple with all six items."""
    return reduced + (None,) * (6 - len(reduced))


def with_attributes(reduced: tuple[Any, ...], attributes: dict[str, Any]) -> tuple[Any, ...]:
    """Extend a reduce tuple so that it also restores `attributes`."""
    make, args, state, items, pairs, setter = padded(reduced)
    return make, args, (setter, state, attributes), items, pairs, set_state_and_attributes


def set_state_and_attributes(obj: object, parts: tuple[Any, Any, dict[str, Any]]) -> None:
    setter, state, attributes = parts
    (setter or set_state)(obj, state)
    set_attributes(obj, attributes)


def has_default(cls: type, *hooks: str) -> bool:
    """Whether `cls` inherits each of these methods from `object`."""
    return all(getattr(cls, hook) is getattr(object, hook) for hook in hooks)


def native_base(cls: type) -> Any:
    """The nearest base of `cls` whose `__new__` is not written in Python."""
    return next(b for b in cls.__mro__ if isinstance(vars(b).get("__new__"), types.BuiltinFunctionType))

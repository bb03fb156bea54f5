"""Rules for the types of the interpreter itself, and for plain classes that pickle's defaults get wrong."""

import contextlib
import gc
import operator
import struct
import types
import typing
from collections.abc import Container
from typing import Any

from ...errors import PackError
from ..cloudpickle_internals import REDUCERS
from ..registry import Rule, foreign_reducer
from ..state import attributes_of, has_default, native_base, padded, set_attributes, set_state, with_attributes
from . import subclasses

_VIEWS = {type(getattr({}, name)()): name for name in ("keys", "values", "items")}
_RUNNING = {
    types.GeneratorType: "generator",
    types.CoroutineType: "coroutine",
    types.AsyncGeneratorType: "asynchronous generator",
}


def rule_for(cls: type) -> Rule | None:
    if cls is memoryview:
        return _reduce_memoryview
    if cls is types.TracebackType:
        from .exceptions import reduce_traceback

        return reduce_traceback
    if cls in _RUNNING:
        return _refuse_running_code
    if cls is types.MappingProxyType:
        return _reduce_mapping_proxy
    if cls is super:
        return lambda proxy: (super, (proxy.__thisclass__, proxy.__self__))
    if cls is typing.TypeVar:
        return _reduce_type_variable
    if cls in _VIEWS:
        return _reduce_view
    if foreign_reducer(cls) or cls in REDUCERS or issubclass(cls, type | types.ModuleType):
        return None
    rule = subclasses.rule_for(cls)
    if not has_default(cls, "__reduce_ex__", "__reduce__"):
        return rule
    if issubclass(cls, property):
        return _reduce_property
    if isinstance(cls.__getattribute__, types.FunctionType) and native_base(cls) is object:
        return _reduce_total_forwarder
    forwards = any("__getattr__" in vars(base) for base in cls.__mro__) and not hasattr(cls, "__setstate__")
    if forwards and not (rule and issubclass(cls, dict | list)):
        return _reduce_forwarder
    if issubclass(cls, dict):
        return lambda obj: _reduce_attribute_dict(obj, rule)
    return rule


def installed_rule_for(cls: type) -> Rule | None:
    if cls is memoryview:
        return lambda view: NotImplemented if view.format == "B" and view.ndim == 1 else _reduce_memoryview(view)
    return _reduce_forwarder_if_needed if rule_for(cls) is _reduce_forwarder else None


def _reduce_type_variable(variable: Any) -> Any:
    """Reduce a `TypeVar` with its default, which `typing_extensions` keeps as an attribute and cloudpickle drops."""
    recipe = REDUCERS[typing.TypeVar](variable)
    default = getattr(variable, "__dict__", {}).get("__default__", NotImplemented)
    if default is NotImplemented or recipe[0] is getattr:
        return NotImplemented
    return with_attributes(recipe, {"__default__": default})


def _reduce_mapping_proxy(proxy: Any) -> Any:
    """Reduce a read-only view so that it stays a view of its dict. cloudpickle would make it a view of a copy."""
    [mapping] = gc.get_referents(proxy)
    return (types.MappingProxyType, (mapping,)) if type(mapping) is dict else NotImplemented


def _reduce_view(view: Any, held: Container[int] = ()) -> Any:
    """Reduce a dict's keys, values or items. The view follows its dict if that travels too, and else is copied."""
    [mapping] = gc.get_referents(view)
    if id(mapping) in held and type(mapping) is dict:
        return operator.methodcaller(_VIEWS[type(view)]), (mapping,)
    return REDUCERS[type(view)](view)


vars(_reduce_view)["is_weak"] = True


def _refuse_running_code(obj: Any) -> Any:
    raise PackError(
        f"the {_RUNNING[type(obj)]} {obj.__qualname__} is code that is under way in this process",
        "Send its items, as list(items), or send the function and call it in the task.",
    )


def _reduce_memoryview(view: memoryview) -> Any:
    try:
        make_memoryview(bytes(view.itemsize), view.format, (1,), True)
        if view.ndim > 1 and not view.nbytes:
            raise ValueError
    except (ValueError, TypeError, struct.error):
        raise PackError(
            f"Python cannot rebuild a memoryview of format {view.format!r} and shape {view.shape}",
            "Send the object that it views, view.obj, or its bytes, view.tobytes().",
        ) from None
    return make_memoryview, (view.tobytes(), view.format, view.shape, view.readonly)


def make_memoryview(content: bytes, format: Any, shape: tuple[int, ...], readonly: bool) -> Any:
    if not content:
        return make_memoryview(bytes(struct.calcsize(format)), format, (1,), readonly)[:0]
    return memoryview(content if readonly else bytearray(content)).cast(format, shape)


def _reduce_property(obj: property) -> Any:
    return (
        make_property,
        (type(obj), obj.fget, obj.fset, obj.fdel),
        attributes_of(obj),
        None,
        None,
        set_attributes,
    )


def make_property(cls: type[property], *accessors: Any) -> property:
    made = property.__new__(cls)
    property.__init__(made, *accessors)
    return made


def _reduce_forwarder(obj: Any) -> Any:
    """Reduce an object whose `__getattr__` passes questions on to another.

    Loading asks the empty instance for `__setstate__`, which its `__getattr__` cannot answer yet.
    """
    cls = type(obj)
    if issubclass(cls, dict) and (aliased := _reduce_attribute_dict(obj, None)) is not NotImplemented:
        return aliased
    recipe: Any = object.__reduce_ex__(obj, 5)
    make, args, state, items, pairs, _ = padded(recipe)
    if has_default(cls, "__getstate__"):
        # An empty slot would have been filled from the object inside.
        state = attributes_of(obj)
    if make.__name__ == "__newobj__":
        # pickle would object to a `__class__` that also forwards.
        make = make_forwarder
    return make, args, state, items, pairs, set_state


def _reduce_total_forwarder(obj: Any) -> Any:
    """Reduce an object that forwards every attribute.

    A `__getattribute__` that forwards pickle's own questions would have the object inside sent instead.
    """
    with contextlib.suppress(AttributeError):
        if obj.__reduce_ex__.__self__ is obj and obj.__getstate__.__self__ is obj:
            return NotImplemented
    if not has_default(type(obj), "__getstate__"):
        return NotImplemented
    return make_forwarder, (type(obj),), attributes_of(obj), None, None, set_attributes


def make_forwarder(cls: Any, *args: object) -> Any:
    return cls.__new__(cls, *args)


def _reduce_forwarder_if_needed(obj: Any) -> Any:
    try:
        make_forwarder(type(obj)).__setstate__  # noqa: B018
    except AttributeError:
        return NotImplemented
    except Exception:
        pass
    return _reduce_forwarder(obj)


def _reduce_attribute_dict(obj: Any, otherwise: Rule | None) -> Any:
    """Reduce a dict that is its own `__dict__`.

    After `self.__dict__ = self`, keys and attributes are one thing, and pickle would make them two.
    """
    if not type(obj).__dictoffset__ or object.__getattribute__(obj, "__dict__") is not obj:
        return otherwise(obj) if otherwise else NotImplemented
    return make_attribute_dict, (type(obj),), None, None, iter(dict.items(obj))


def make_attribute_dict(cls: Any) -> Any:
    made = dict.__new__(cls)
    object.__setattr__(made, "__dict__", made)
    return made

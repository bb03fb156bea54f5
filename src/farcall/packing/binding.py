"""Splits a callable into its code, which stays with a worker, and the values bound to it, which are arguments."""

import functools
import inspect
import operator
import types
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from .inspection import nature


class Unbound(NamedTuple):
    """A callable taken apart, such that `function(*args, ..., **keywords)` does what it does."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    keywords: dict[str, Any]
    # The class of `self`. It travels with `function`, so that all its methods have the same globals.
    owner: type | None = None


def unbind(fn: Any) -> Unbound:
    """Take apart a partial, a method or a callable object, so that each task can get its own copy of the values."""
    cls = type(fn)
    if cls is functools.partial:
        inner = unbind(fn.func)
        return inner._replace(args=(*inner.args, *fn.args), keywords={**inner.keywords, **fn.keywords})
    if cls is types.MethodType:
        if not isinstance(fn.__self__, type):
            return Unbound(fn.__func__, (fn.__self__,), {}, type(fn.__self__))
    elif cls in (types.BuiltinMethodType, types.MethodWrapperType):
        # That of a compiled function is its module, or a record of the tool that made it.
        if hasattr(type(fn.__self__), fn.__name__) and not isinstance(fn.__self__, types.ModuleType | type):
            return Unbound(operator.call, (fn,), {}, type(fn.__self__))
    elif not _is_only_code(fn):
        return Unbound(operator.call, (fn,), {}, cls)
    return Unbound(fn, (), {})


def cannot_take(fn: Any, count: int, keywords: Collection[str]) -> bool:
    """Say whether a call with so many arguments and these keywords is certain to fail before any of its code runs."""
    function, args, bound, owner = unbind(fn)
    if function is operator.call and owner:
        function = inspect.getattr_static(type(args[0]), "__call__", None)
    # A decorator's wrapper may take other arguments than the signature that it shows.
    if type(function) is not types.FunctionType or "__signature__" in vars(function):
        return False
    try:
        signature = inspect.signature(function, follow_wrapped=False)
        signature.bind(*range(len(args) + count), **dict.fromkeys([*bound, *keywords]))
    except TypeError:
        return True
    return False


def _is_only_code(fn: Any) -> bool:
    """A function, also a decorated or a compiled one; a class; or a handle for an object of the worker's."""
    cls = type(fn)
    if nature.is_worker_object(cls) or nature.is_native_code(cls) or nature.is_immutable(cls) or isinstance(fn, type):
        return True
    return inspect.isroutine(fn) or "__wrapped__" in getattr(fn, "__dict__", ())

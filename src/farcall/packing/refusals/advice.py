"""Fits an error's advice to the place of the failure.

The usual way out is `per_worker`. That is no help for a result, inside a factory or behind a decorator.
"""

import contextlib
import inspect
import types
from collections.abc import Sequence
from typing import Any

from ..inspection.nature import is_worker_object

_SENT_BACK = ("the result", "the exception")
_FOR_A_RESULT = "Return plain data instead: what you need from it, or a path or settings to make it again."
_FOR_AN_EXCEPTION = "Raise an exception that holds plain data, such as a message or a path."
_FOR_A_FACTORY = "A factory and its arguments are sent to the worker. Have the factory make this itself."
_FOR_A_DECORATOR = (
    "The function's decorator holds this. Define the decorated function in a module that the script imports, "
    "or apply the decorator inside the task."
)


def fitted(advice: str, chain: Sequence[Any], roots: Sequence[tuple[str, object]] = ()) -> str:
    """`advice`, unless it suggests `per_worker` where that cannot help the last object of `chain`."""
    if "per_worker" not in advice:
        return advice
    if any(is_worker_object(type(obj)) for obj in chain[:-1]):
        return _FOR_A_FACTORY
    for name, _ in roots:
        if name.startswith(_SENT_BACK):
            return _FOR_A_RESULT if name.startswith("the result") else _FOR_AN_EXCEPTION
    return _FOR_A_DECORATOR if _ends_in_a_decorator(chain) else advice


def _ends_in_a_decorator(chain: Sequence[Any]) -> bool:
    """Return whether the last object is held by a decorator's wrapper.

    What the function under the decorators uses is the user's own again.
    """
    inner = None
    for obj in chain:
        if callable(obj) and (wrapped := _wrapped_by(obj)) is not None:
            inner = wrapped
        elif obj is inner:
            inner = None
    return inner is not None


def _wrapped_by(obj: Any) -> object:
    # Looked up statically first, so that no proxy is woken.
    if type(obj) is not types.MethodType and not issubclass(type(obj), type):
        with contextlib.suppress(Exception):
            inspect.getattr_static(obj, "__wrapped__")
            return inspect.unwrap(obj)
    return None

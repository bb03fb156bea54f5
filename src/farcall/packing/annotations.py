"""Lets the annotations of functions and classes travel as values.

From Python 3.14, annotations are computed when first read, by a function that cannot travel. So they are read here, and
the receiver gets a stand-in for that function.
"""

import functools
import sys
import types
from typing import Any

ARE_LAZY = sys.version_info >= (3, 14)
# Where a class keeps that function, its result and its scope.
_OF_A_CLASS = "__annotate_func__", "__annotations_cache__", "__classdictcell__"
_TEXTS = 4


def annotations_of(owner: Any) -> dict[str, Any]:
    """Return the annotations of a function or class. If one names what only a type checker imports, all are text."""
    if sys.version_info < (3, 14):
        return owner.__annotations__  # type: ignore[no-any-return]
    import annotationlib

    try:
        return annotationlib.get_annotations(owner) if isinstance(owner, type) else owner.__annotations__
    except Exception:
        return annotationlib.get_annotations(owner, format=annotationlib.Format.STRING)


def settled(cls: type, members: dict[str, Any]) -> dict[str, Any]:
    """A class's members, with its annotations as earlier versions keep them."""
    if not ARE_LAZY:
        return members
    members = {name: value for name, value in members.items() if name not in _OF_A_CLASS}
    return dict(sorted({"__annotations__": annotations_of(cls), **members}.items()))


def readable(function: types.FunctionType) -> types.FunctionType:
    """The function itself, or a twin whose annotations can be read."""
    try:
        function.__annotations__  # noqa: B018
    except Exception:
        parts = function.__globals__, None, function.__defaults__, function.__closure__
        twin = types.FunctionType(function.__code__, *parts)
        functools.update_wrapper(twin, function)
        twin.__dict__, twin.__kwdefaults__ = vars(function), function.__kwdefaults__
        twin.__annotations__ = annotations_of(function)
        return twin
    return function


def is_annotator(function: types.FunctionType) -> bool:
    """Return whether this function computes annotations. `functools.wraps` leaves these on objects of any kind."""
    return ARE_LAZY and function.__name__ == "__annotate__"


def results_of(annotator: types.FunctionType) -> dict[str, Any]:
    def holder() -> None: ...

    holder.__annotate__ = annotator  # type: ignore[attr-defined]
    return annotations_of(holder)


def annotate(values: dict[str, Any], form: int) -> dict[str, Any]:
    """Give stored annotations in the format that is asked for. With `functools.partial`, it stands for an annotator."""
    if sys.version_info >= (3, 14) and form == _TEXTS:
        import annotationlib

        return annotationlib.annotations_to_string(values)
    return dict(values)

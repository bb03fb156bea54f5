"""Sends a `CDLL` as its library, which the receiver opens again, with the functions that were looked up and set up."""

import ctypes
from typing import Any

from ...native import libraries
from ...native.libraries import Library
from ...state import has_default


def reduce_library(library: ctypes.CDLL) -> Any:
    if not has_default(type(library), "__reduce__", "__getstate__"):
        return NotImplemented
    state = dict(vars(library))
    described = libraries.describe_handle(state.pop("_handle", None), state.get("_name"))
    return reopen_library, (type(library), described), state, None, None, set_attributes


def reopen_library(cls: type, described: Library | None) -> Any:
    library: Any = object.__new__(cls)
    handle, image = libraries.reopen(described)
    vars(library)["_handle"] = handle
    if described and image.path != described.path:
        vars(library)["_name"] = image.path
    return library


def set_attributes(library: object, state: dict[str, Any]) -> None:
    vars(library).update({**state, **vars(library)})

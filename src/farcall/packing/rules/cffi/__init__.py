"""Rules for cffi's declarations, libraries and data, in ABI mode and in API mode.

As for ctypes, no address travels: `packing/native/` gives each a name that means the same on the receiver.
"""

import functools
import sys
from typing import Any

import _cffi_backend as backend

from ...hooks.on_import import when_imported
from ...hooks.plain_pickle import hook_class
from ...registry import Rule
from . import data, declarations, libraries


def rule_for(cls: type) -> Rule | None:
    if issubclass(cls, backend.FFI.CData):
        return data.reduce_data
    if cls is backend.FFI.CType:
        return declarations.reduce_type
    if issubclass(cls, backend.FFI):
        return declarations.reduce_compiled_ffi
    if cls is backend.Lib:
        return libraries.reduce_compiled_library
    if _is_library(cls):
        return libraries.reduce_library
    api = sys.modules.get("cffi.api")
    return declarations.reduce_ffi if api and issubclass(cls, api.FFI) else None


def _is_library(cls: type) -> bool:
    return cls.__module__ == "cffi.api" and hasattr(cls, "__cffi_close__")


def classes() -> list[type]:
    found = [backend.FFI.CData]
    for cls in found:
        found += cls.__subclasses__()
    return [*found, backend.FFI.CType, backend.FFI, backend.Lib]


@functools.cache
def watch() -> None:
    when_imported("cffi", _watch_libraries)


def _watch_libraries() -> None:
    """Hook the class of each library that cffi opens, now or later. Each `dlopen` makes a class of its own."""
    ffi_class = sys.modules["cffi.api"].FFI
    unhooked = ffi_class.dlopen

    @functools.wraps(unhooked)
    def dlopen(*args: Any, **kwargs: Any) -> Any:
        library = unhooked(*args, **kwargs)
        hook_class(type(library))
        return library

    ffi_class.dlopen = dlopen
    for cls in (ffi_class, *(cls for cls in object.__subclasses__() if _is_library(cls))):
        hook_class(cls)

"""Sends what `ffi.dlopen` returns, which the receiver opens again, and the `lib` of a compiled module, which it
imports.
"""

import gc
import inspect
import sys
from typing import Any

import _cffi_backend as backend

from ....errors import PackError, UnpackError
from ...native import libraries, loader, naming, tokens
from ...native.libraries import Library
from ...native.standins import BUILD_IT_THERE, this_worker
from .declarations import library_name


def _closure(function: Any) -> Any:
    return inspect.getclosurevars(function).nonlocals


def reduce_library(library: Any) -> Any:
    ffi = _closure(_closure(type(library).__getattr__)["make_accessor"])["ffi"]
    opened = _closure(type(library).__cffi_close__)["backendlib"]
    try:
        opened.load_function(ffi.BVoidP, "")
    except ValueError:
        raise PackError(f"the shared library {library_name(opened)} has been closed", BUILD_IT_THERE) from None
    except AttributeError:
        pass
    used = [name for name, value in vars(library).items() if isinstance(value, backend.FFI.CData)]
    return reopen_library, (tokens.token_of(library), ffi, _describe(library_name(opened)), sorted(used))


def reduce_compiled_library(library: Any) -> Any:
    name = library_name(library)
    if getattr(sys.modules.get(name), "lib", None) is library:
        return naming.by_name(name, "lib")
    ffi = next(part for part in gc.get_referents(library) if isinstance(part, backend.FFI))
    return open_library, (ffi, _describe(name))


def _describe(name: str) -> Library | None:
    if name == "<None>":
        return None
    handle = int(name, 16) if name.startswith("0x") else loader.already_open(name)
    return libraries.describe_handle(handle, name)


def open_library(ffi: Any, described: Library | None) -> Any:
    return ffi.dlopen(libraries.reopen(described)[1].path or None)


def reopen_library(token: str, ffi: Any, described: Library | None, used: list[str]) -> Any:
    library = tokens.once(token, lambda: open_library(ffi, described))
    for symbol in used:
        if not hasattr(library, symbol):
            where = described.path if described else "the running program"
            raise UnpackError(f"the symbol {symbol} is missing from {where} on {this_worker()}")
    return library

"""Sends a ctypes function pointer as the name of its code, with the types that it has been set up to be called with."""

import ctypes
import gc
from typing import Any

from ....errors import PackError
from ...native import code, libraries, loader
from ...native.code import Place
from ...native.standins import CallOnArrival
from . import targets
from .types import FunctionPointer as FunctionPointer


def reduce_function(function: Any) -> Any:
    address = targets.word_at(ctypes.addressof(function))
    place = (
        _name_in_library(function, address) or targets.Targets(function).name(address, type(function))
        if address
        else None
    )
    if address and place is None:
        raise PackError(
            "this ctypes function pointer was made from an address that belongs to no library symbol, "
            "Cython export, Numba cfunc or callback that it holds",
            "Keep the cfunc, callback or library in a variable and send that, or make the pointer where it is used: "
            "pointer = farcall.per_worker(make_pointer)",
        )
    settings = {name: getattr(function, name) for name in ("argtypes", "restype", "errcheck")}
    # A prototype's own values need no setting, and `argtypes` cannot be set beside parameter flags.
    settings = {
        name: value for name, value in settings.items() if value is not getattr(type(function), f"_{name}_", None)
    }
    state = place, settings, getattr(function, "__dict__", {})
    return new_function, (type(function), _parameter_flags(function)), state, None, None, point_function


def _name_in_library(function: Any, address: int) -> CallOnArrival | None:
    """Name a function by the library and the symbol that it was looked up with, if it was.

    The name that the user looked up is the one most likely to exist in another build of the library.
    """
    kept, symbol = function._objects, getattr(function, "__name__", None)
    library = kept.get("0") if isinstance(kept, dict) else None
    if not isinstance(library, ctypes.CDLL) or not isinstance(symbol, str):
        return None
    described = libraries.describe_handle(library._handle, library._name)
    if loader.symbol_address(library._handle, symbol) != address:
        return None
    if described is None and (named := code.name_code(address, is_function=True, symbol=symbol)):
        return named  # The program may have the symbol only because a library was opened globally.
    return CallOnArrival(code.at_symbol, described, symbol)


def _parameter_flags(function: Any) -> Any:
    for part in gc.get_referents(function):
        if type(part) is tuple and part and all(type(flag) is tuple for flag in part):
            return part
    return None


def new_function(cls: type, parameter_flags: Any) -> Any:
    if parameter_flags is None:
        return FunctionPointer.__new__(cls)
    # Only a lookup by name takes flags. The address is replaced afterwards.
    return FunctionPointer.__new__(cls, ("Py_IsInitialized", ctypes.pythonapi), parameter_flags)


def point_function(function: Any, state: tuple[Place | None, dict[str, Any], dict[str, Any]]) -> None:
    place, settings, attributes = state
    if place:
        ctypes.c_size_t.from_address(ctypes.addressof(function)).value = place.address
        targets.keep(function, "target", place.keeper)
    for name, value in settings.items():
        setattr(function, name, value)
    if attributes:
        vars(function).update(attributes)

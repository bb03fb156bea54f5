"""Names the address of a C function, and finds the function again by that name."""

import ctypes
import gc
import os
import sys
import weakref
from typing import Any, NamedTuple

from ...errors import UnpackError
from .. import context
from . import libraries, loader, naming
from .libraries import Library
from .standins import CallOnArrival, this_worker

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)

# Address -> module, key and C signature. Extension modules are never unloaded.
_exports: dict[int, tuple[str, str, str]] = {}
# The symbols that have arrived here. Some, such as those that the kernel provides, have no other name.
_arrived: dict[int, tuple[Library | None, str]] = {}
_cfuncs: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


class Place(NamedTuple):
    """What the name of an address arrives as. The address is good for as long as `keeper` lives."""

    address: int
    keeper: object


def open_capsule(capsule: object) -> tuple[int, str]:
    name = _capsule_name(capsule)
    return _capsule_pointer(capsule, name), (name or b"").decode(errors="replace")


def name_code(address: int, *, is_function: bool, symbol: str | None = None) -> CallOnArrival | None:
    """A stand-in that arrives as the `Place` of the same code or constant, or None if it has no name."""
    found = loader.image_at(address)
    if found is not None:
        # A library's variables start afresh on a worker, so a pointer to one would change its meaning.
        mapping = loader.mapping_at(address)
        if mapping.writable if mapping else not is_function:
            return None
        image, nearest = found
        if named := _name_symbol(address, image, [symbol, nearest]):
            return named
    if export := cython_export(address):
        return CallOnArrival(at_cython_export, *export)
    if found is None:
        return _name_cfunc(address)
    if named := _name_symbol(address, image, list(loader.exported_functions(image.path)[0])):
        return named
    if address in _arrived:
        if library := _arrived[address][0]:
            context.needs_library(library.path)
        return CallOnArrival(at_symbol, *_arrived[address])
    if _is_interpreter(image) or not os.path.isfile(image.path):
        return None
    return CallOnArrival(at_offset, libraries.describe(image, exact=True), address - image.base)


def _is_interpreter(image: loader.Image) -> bool:
    python = loader.image_at(loader.symbol_address(ctypes.pythonapi._handle, "Py_IsInitialized") or 0)
    return python is not None and python[0].base == image.base


def _name_symbol(address: int, image: loader.Image, symbols: list[str | None]) -> CallOnArrival | None:
    in_program = _is_interpreter(image) or not os.path.isabs(image.path)
    handle = loader.already_open(None if in_program else image.path)
    for symbol in symbols:
        if handle and symbol and loader.symbol_address(handle, symbol) == address:
            return CallOnArrival(at_symbol, None if in_program else libraries.describe(image), symbol)
    return None


def cython_export(address: int) -> tuple[str, str, str] | None:
    """Return the module, the key and the C signature under which Cython exports the function at this address."""
    if address not in _exports:
        for module, namespace in naming.namespaces():
            table = namespace.get("__pyx_capi__")
            if not isinstance(table, dict):
                continue
            for key, capsule in table.items():
                if type(capsule).__name__ == "PyCapsule":
                    pointer, signature = open_capsule(capsule)
                    if "(" in signature:
                        _exports.setdefault(pointer, (namespace.get("__name__", module), key, signature))
    if export := _exports.get(address):
        context.needs_module(export[0])
    return export


def _name_cfunc(address: int) -> CallOnArrival | None:
    module = sys.modules.get("numba.core.ccallback")
    if module and address not in _cfuncs:
        for obj in gc.get_objects():
            if issubclass(type(obj), module.CFunc) and vars(obj).get("_wrapper_address"):
                _cfuncs[obj.address] = obj
    cfunc = _cfuncs.get(address)
    return None if cfunc is None else CallOnArrival(at_cfunc, cfunc)


def at_symbol(library: Library | None, symbol: str) -> Place:
    address = loader.symbol_address(libraries.reopen(library)[0], symbol)
    if not address:
        where = library.path if library else "the running program"
        raise UnpackError(f"the symbol {symbol} is missing from {where} on {this_worker()}")
    _arrived[address] = library, symbol
    return Place(address, None)


def at_offset(library: Library, offset: int) -> Place:
    found = loader.image_at(libraries.reopen(library)[1].inside)
    if found is None:
        raise UnpackError(f"an unnamed function of {library.path} cannot be found on {this_worker()}")
    return Place(found[0].base + offset, None)


def cython_capsule(module: str, key: str, signature: str) -> object:
    capsule = naming.find(module, "__pyx_capi__").get(key)
    if capsule is None:
        raise UnpackError(f"the Cython function {key} is missing from {module} on {this_worker()}")
    if (found := open_capsule(capsule)[1]) != signature:
        raise UnpackError(
            f"the Cython function {module}.{key} is different on {this_worker()}: "
            f"it is `{found}` there, and `{signature}` at the sender"
        )
    return capsule


def at_cython_export(module: str, key: str, signature: str) -> Place:
    return Place(open_capsule(cython_capsule(module, key, signature))[0], None)


def at_cfunc(cfunc: Any) -> Place:
    return Place(cfunc.address, cfunc)

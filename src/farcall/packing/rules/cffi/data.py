"""Sends cffi's data: what `ffi.new` owns travels as bytes, and a pointer as the name of its target."""

import ctypes
import gc
import weakref
from collections.abc import Iterator
from typing import Any

import _cffi_backend as backend

from ....errors import PackError
from ... import context
from ...native import code, loader, memory
from ...native.code import Place
from ...native.naming import sendable
from ...native.standins import BUILD_IT_THERE, CallOnArrival, Refusal

_ffi = backend.FFI()
_WORD = _ffi.sizeof("void *")
_RECORDS = ("struct", "union")


def _address(cdata: Any) -> int:
    return int(_ffi.cast("uintptr_t", _ffi.addressof(cdata) if _ffi.typeof(cdata).kind in _RECORDS else cdata))


def reduce_data(cdata: Any) -> Any:
    ctype, variety = _ffi.typeof(cdata), type(cdata).__name__
    if ctype.kind in ("primitive", "enum"):
        return number, (ctype, bytes(_ffi.buffer(_ffi.new(backend.new_pointer_type(ctype), cdata))))
    if variety == "__CDataOwnGC":
        return _reduce_wrapper(cdata, ctype)
    if variety == "__CDataFromBuf":
        return from_buffer, (ctype, gc.get_referents(cdata)[-1])
    if variety == "__CDataGCP":
        raise PackError(f"this `{ctype.cname}` has a destructor, which a copy would run again", BUILD_IT_THERE)
    address, heap = _address(cdata), memory.Heap()
    if ctype.kind in _RECORDS:
        size = _ffi.sizeof(cdata)
        if (block := heap.block_at(address, size)) and block.owner is not cdata:
            return record_at, (ctype, memory.name_data(block, address))
        return new_record, (ctype, size), _content(ctype, address, size, heap), None, None, fill
    if variety == "__CDataOwn":
        size = len(_ffi.buffer(cdata))
        whole = ctype if ctype.kind == "array" else ctype.item
        return new_data, (ctype, size), _content(whole, address, size, heap), None, None, fill
    if not address:
        return pointer_to, (ctype, Place(0, None))
    place = _name(address, ctype, heap)
    if place is None:
        raise PackError(_reason(f"this `{ctype.cname}`"), BUILD_IT_THERE)
    if ctype.kind == "array":
        return array_at, (ctype, place, len(cdata))
    return pointer_to, (ctype, place)


def _reason(what: str) -> str:
    return f"{what} points to memory that Python does not own, so its extent and meaning are unknown"


def _reduce_wrapper(cdata: Any, ctype: Any) -> Any:
    if ctype.kind != "function":
        return handle_of, (_ffi.from_handle(cdata),)
    _, function, error, on_error = gc.get_referents(cdata)[-1]
    if ctype.result.kind in ("pointer", "function") and any(error):
        raise PackError("this callback returns an address on error", "Use error=ffi.NULL.")
    return callback, (ctype, sendable(function), error, sendable(on_error))


def _name(address: int, ctype: Any, heap: memory.Heap) -> CallOnArrival | None:
    is_function = ctype.kind == "function"
    if named := code.name_code(address, is_function=is_function):
        return named
    if not is_function and (block := heap.block_at(address)):
        return memory.name_data(block, address)
    for wrapper in gc.get_objects():
        if type(wrapper).__name__ == "__CDataOwnGC" and _address(wrapper) == address:
            return CallOnArrival(at_wrapper, wrapper)
    return None


def _slots(ctype: Any, offset: int, end: int, label: str, overlaid: bool) -> Iterator[tuple[int, str, Any, bool]]:
    if ctype.kind in ("pointer", "function"):
        yield offset, label, ctype, overlaid
    elif ctype.kind == "array":
        size = _ffi.sizeof(ctype.item)
        item = list(_slots(ctype.item, 0, size, "", overlaid))
        count = (end - offset) // max(size, 1) if ctype.length is None else ctype.length
        for k in range(count if item else 0):
            for start, name, kind, shared in item:
                yield offset + k * size + start, f"{label}[{k}]{name}", kind, shared
    elif ctype.kind in _RECORDS:
        starts = [field.offset for _, field in ctype.fields]
        for name, field in ctype.fields:
            # The members of an anonymous union are listed among those of the structure.
            shared = overlaid or ctype.kind == "union" or starts.count(field.offset) > 1
            yield from _slots(field.type, offset + field.offset, end, f"{label}.{name}", shared)


def _content(ctype: Any, start: int, size: int, heap: memory.Heap) -> tuple[bytes, list[tuple[int, Any]]]:
    content, places = bytearray(_ffi.buffer(_ffi.cast("char *", start), size)), []
    for offset, label, kind, overlaid in _slots(ctype, 0, size, "", False):
        address = ctypes.c_size_t.from_buffer(content, offset).value
        if address and (not overlaid or loader.may_be_address(address)):
            place = _name(address, kind, heap) or Refusal(_reason(f"`{ctype.cname}`{label}"))
            places.append((offset, context.Labelled(label or "[0]", place)))
            content[offset : offset + _WORD] = bytes(_WORD)
    return bytes(content), places


def _keep(cdata: Any, keeper: object) -> Any:
    if keeper is not None:
        weakref.finalize(cdata, id, keeper).atexit = False
    return cdata


def number(ctype: Any, content: bytes) -> Any:
    cell = _ffi.new(backend.new_pointer_type(ctype))
    _ffi.memmove(cell, content, len(content))
    return _ffi.cast(ctype, cell[0])


def new_data(ctype: Any, size: int) -> Any:
    item = ctype.item
    if ctype.kind == "array":
        return _ffi.new(ctype, size // max(_ffi.sizeof(item), 1) if ctype.length is None else None)
    if item.kind == "struct" and item.fields:
        name, last = item.fields[-1]
        if last.type.kind == "array" and last.type.length is None:
            return _ffi.new(ctype, {name: (size - last.offset) // _ffi.sizeof(last.type.item)})
    return _ffi.new(ctype)


def new_record(ctype: Any, size: int) -> Any:
    return new_data(backend.new_pointer_type(ctype), size)[0]


def fill(cdata: Any, state: tuple[bytes, list[tuple[int, Place]]]) -> None:
    content, places = state
    start = _address(cdata)
    ctypes.memmove(start, content, len(content))
    for offset, place in places:
        ctypes.c_size_t.from_address(start + offset).value = place.address
        _keep(cdata, place.keeper)


def pointer_to(ctype: Any, place: Place) -> Any:
    return _keep(_ffi.cast(ctype, place.address), place.keeper)


def record_at(ctype: Any, place: Place) -> Any:
    return _keep(_ffi.cast(backend.new_pointer_type(ctype), place.address)[0], place.keeper)


def array_at(ctype: Any, place: Place, length: int) -> Any:
    if ctype.length is not None:
        return record_at(ctype, place)
    return _keep(_ffi.cast(backend.new_pointer_type(ctype.item), place.address)[0:length], place.keeper)


def from_buffer(ctype: Any, owner: Any) -> Any:
    block = memory.block_of(owner)
    return _ffi.from_buffer(ctype, memory.inside(owner, 0, True).keeper if block else owner)


def handle_of(obj: object) -> Any:
    return _ffi.new_handle(obj)


def callback(ctype: Any, function: Any, error: bytes, on_error: Any) -> Any:
    value = None
    if any(error):
        value = _ffi.from_buffer(backend.new_pointer_type(ctype.result), error)[0]
    return _ffi.callback(ctype, function, value, on_error)


def at_wrapper(wrapper: Any) -> Place:
    return Place(_address(wrapper), wrapper)

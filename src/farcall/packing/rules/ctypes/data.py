"""Sends ctypes' numbers, arrays, structures and pointers as their bytes, with each address replaced by its name."""

import ctypes
import mmap
from typing import Any

from ....errors import PackError, UnpackError
from ... import context
from ...hooks import foreign
from ...native import loader, memory
from ...native.code import Place
from ...native.memory import Block, CData
from ...native.standins import BUILD_IT_THERE, CallOnArrival, Refusal, this_worker
from ...state import attributes_of, set_attributes
from . import layout
from .targets import WORD, Targets, keep, kept_alive, word_at

# A small part of a larger block travels alone, as a slice of a NumPy array does.
_LARGEST_BLOCK_SENT_FOR_A_PART = 64 * 1024


def reduce_data(obj: Any) -> Any:
    cls = type(obj)
    if cls.__reduce__ is not CData.__reduce__:
        return NotImplemented
    if foreign.current.kind != "farcall" and not layout.holds_pointers(cls):
        return NotImplemented
    targets, attributes = Targets(obj), attributes_of(obj)
    if type(attributes.get("_wrapper")).__module__ == "multiprocessing.heap":
        from ..multiprocessing import reduce_raw_value

        if lent := reduce_raw_value(obj):
            return lent
    if not obj._b_needsfree_ and (block := _block_to_share(obj, targets)):
        place = memory.name_data(block, ctypes.addressof(obj))
        return view_of, (cls, place), attributes, None, None, set_attributes
    content, links = _content(obj, targets)
    if layout.is_pointer(cls) and links and isinstance(links[0][2], Refusal):
        raise PackError(links[0][2].reason, links[0][2].advice)
    if links and layout.simple_code(cls):
        return simple_pointer, (cls, links[0][2]), attributes, None, None, set_attributes
    places = [(offset, context.Labelled(label, place) if label else place) for offset, label, place in links]
    return (
        new_data,
        (cls, ctypes.sizeof(cls), len(content)),
        (content, places, attributes),
        None,
        None,
        fill_data,
    )


def _block_to_share(obj: Any, targets: Targets) -> Block | None:
    """The block that `obj` is a view of, unless `obj` should travel as a copy."""
    size = ctypes.sizeof(obj)
    kept = list(kept_alive(obj)) if obj._b_base_ is None else [obj._b_base_]
    if "_wrapper" in getattr(obj, "__dict__", ()) and any(isinstance(each, mmap.mmap) for each in kept):
        raise PackError(
            f"this {type(obj).__name__} is shared memory, and a copy of it would not be shared",
            "Send its values instead: list(array), or value.value",
        )
    block = targets.block_around(ctypes.addressof(obj), size, thorough=layout.holds_pointers(type(obj)))
    if block is None and size == 0:
        raise PackError(f"this {type(obj).__name__} is an opaque structure of a C library", BUILD_IT_THERE)
    if block is None or block.size > max(_LARGEST_BLOCK_SENT_FOR_A_PART, 2 * size):
        return None
    if not isinstance(block.owner, CData):
        # Other owners would send the addresses in their bytes.
        return None if layout.holds_pointers(type(obj)) or type(block.owner) is bytes else block
    if layout.holds_pointers(type(obj)) and not layout.holds_pointers(type(block.owner)):
        return None
    _, links = _content(block.owner, Targets(block.owner))
    return None if any(isinstance(place, Refusal) for _, _, place in links) else block


def _content(obj: Any, targets: Targets) -> tuple[bytes, list[tuple[int, str, CallOnArrival | Refusal]]]:
    """Return the object's bytes with its addresses blanked, and for each address its offset, label and stand-in."""
    start, size = ctypes.addressof(obj), ctypes.sizeof(obj)
    if not layout.holds_pointers(type(obj)):
        return bytes((ctypes.c_char * size).from_address(start)), []
    content = bytearray((ctypes.c_char * size).from_address(start))
    links: dict[int, tuple[int, str, CallOnArrival | Refusal]] = {}
    for slot in layout.slots(type(obj)):
        address = word_at(start + slot.offset)
        if not address or (slot.offset in links and isinstance(links[slot.offset][2], CallOnArrival)):
            continue
        if slot.overlaid and not loader.may_be_address(address):
            continue
        links[slot.offset] = slot.offset, slot.label, targets.name(address, slot.cls) or _refusal(obj, slot)
        content[slot.offset : slot.offset + WORD] = bytes(WORD)
    return bytes(content), list(links.values())


def _refusal(obj: Any, slot: layout.PointerSlot) -> Refusal:
    what = f"{type(obj).__name__}{slot.label}" if slot.label else f"this {slot.cls.__name__}"
    reason = f"{what} points to memory that Python does not own, so its extent and meaning are unknown"
    if layout.simple_code(slot.cls) in ("z", "Z"):
        return Refusal(reason, "If it is text, point to a copy: text = ctypes.c_char_p(text.value)")
    return Refusal(reason)


def new_data(cls: Any, class_size: int, size: int) -> Any:
    if class_size != ctypes.sizeof(cls):
        raise UnpackError(f"{cls.__name__} has {ctypes.sizeof(cls)} bytes on {this_worker()}, not {class_size}")
    obj = _blank(cls)
    if size > class_size:
        ctypes.resize(obj, size)
    return obj


def _blank(cls: type) -> Any:
    """An instance made without the `__new__` and `__init__` of the user's subclass."""
    base: Any = next(base for base in cls.__mro__ if base.__base__ is CData)
    return base.__new__(cls)


def fill_data(obj: Any, state: tuple[bytes, list[tuple[int, Place]], dict[str, Any]]) -> None:
    content, places, attributes = state
    start = ctypes.addressof(obj)
    ctypes.memmove(start, content, len(content))
    for offset, place in places:
        ctypes.c_size_t.from_address(start + offset).value = place.address
        keep(obj, f"target at {offset}", place.keeper)
    set_attributes(obj, attributes)


def _pointer_to(place: Place) -> Any:
    pointer = ctypes.POINTER(ctypes.c_char)()
    ctypes.c_size_t.from_address(ctypes.addressof(pointer)).value = place.address
    keep(pointer, "target", place.keeper)
    return pointer


def simple_pointer(cls: Any, place: Place) -> Any:
    """Rebuild a `c_void_p` or the like. It can keep its target alive only by being cast from a pointer that does."""
    if layout.simple_code(cls) == "O":
        obj = _blank(cls)
        obj.value = place.keeper
        return obj
    return ctypes.cast(_pointer_to(place), cls)


def view_of(cls: Any, place: Place) -> Any:
    return ctypes.cast(_pointer_to(place), ctypes.POINTER(cls)).contents


def reduce_reference(reference: Any) -> Any:
    target = reference._obj
    if not isinstance(target, CData) or "'P'" not in repr(reference):
        raise PackError(
            "this is an argument that ctypes has converted for one call",
            "Send the value that it was made from.",
        )
    offset = (ctypes.cast(reference, ctypes.c_void_p).value or 0) - ctypes.addressof(target)
    return reference_to, (target, offset)


def reference_to(target: Any, offset: int) -> Any:
    return ctypes.byref(target, offset)

"""Finds where the pointers are in the instances of a ctypes class."""

import ctypes
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

from .types import FunctionPointer


class PointerSlot(NamedTuple):
    """One pointer within an instance: its offset in bytes, the path by which an error names it, and its class."""

    offset: int
    label: str
    cls: type
    # In a union the same bytes may hold a number instead.
    overlaid: bool


_holds_pointers: weakref.WeakKeyDictionary[type, bool] = weakref.WeakKeyDictionary()


def is_pointer(cls: Any) -> bool:
    return issubclass(cls, ctypes._Pointer | FunctionPointer) or simple_code(cls) in ("P", "z", "Z", "O", "X")


def simple_code(cls: Any) -> str | None:
    return cls._type_ if issubclass(cls, ctypes._SimpleCData) else None


def _fields(cls: type) -> Iterator[tuple[str, type, int]]:
    for base in reversed(cls.__mro__):
        declared = vars(base).get("_fields_", ()) if issubclass(base, ctypes.Structure | ctypes.Union) else ()
        names = [field[0] for field in declared]
        descriptors = {name: vars(base).get(name) for name in names}
        if len(descriptors) < len(names) or any(type(d).__name__ != "CField" for d in descriptors.values()):
            # A repeated name, or an attribute set later, has hidden a field: measure a twin instead.
            settings = {key: getattr(base, key) for key in ("_pack_", "_align_") if hasattr(base, key)}
            renamed = [(f"f{k}", *field[1:]) for k, field in enumerate(declared)]
            base = type(base)("Twin", base.__bases__, {**settings, "_fields_": renamed})
            declared = renamed
        for name, (key, kind, *_) in zip(names, declared, strict=True):
            yield name, kind, vars(base)[key].offset


def holds_pointers(cls: Any) -> bool:
    if cls not in _holds_pointers:
        if issubclass(cls, ctypes.Array):
            _holds_pointers[cls] = holds_pointers(cls._type_)
        else:
            _holds_pointers[cls] = is_pointer(cls) or any(holds_pointers(kind) for _, kind, _ in _fields(cls))
    return _holds_pointers[cls]


def slots(cls: Any, offset: int = 0, label: str = "", overlaid: bool = False) -> Iterator[PointerSlot]:
    if not holds_pointers(cls):
        return
    if is_pointer(cls):
        yield PointerSlot(offset, label, cls, overlaid)
    elif hasattr(cls, "_length_") and not hasattr(cls, "_fields_"):
        item, size = list(slots(cls._type_, overlaid=overlaid)), ctypes.sizeof(cls._type_)
        for k in range(cls._length_):
            for slot in item:
                yield PointerSlot(offset + k * size + slot.offset, f"{label}[{k}]{slot.label}", slot.cls, slot.overlaid)
    else:
        for name, kind, start in _fields(cls):
            yield from slots(kind, offset + start, f"{label}.{name}", overlaid or issubclass(cls, ctypes.Union))

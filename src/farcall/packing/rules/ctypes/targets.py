"""Finds what a ctypes pointer points to, starting from the objects that ctypes keeps alive for it."""

import collections
import ctypes
import gc
from collections.abc import Iterator
from typing import Any

from ...native import code, memory, naming
from ...native.code import Place
from ...native.memory import Block, CData
from ...native.standins import CallOnArrival
from . import layout
from .types import FunctionPointer, prototype

WORD = ctypes.sizeof(ctypes.c_void_p)


def word_at(address: int) -> int:
    return ctypes.c_size_t.from_address(address).value


def kept_alive(obj: Any) -> Iterator[Any]:
    """`obj` and all that it holds on to, nearest first."""
    queue, seen = collections.deque([obj]), {}
    while queue:
        item = queue.popleft()
        if item is None or id(item) in seen:
            continue
        seen[id(item)] = item
        yield item
        if isinstance(item, CData):
            # NumPy's `data_as` and `as_ctypes` keep their array in an attribute.
            attributes = getattr(item, "__dict__", {})
            queue += item._b_base_, item._objects, attributes.get("_arr"), attributes.get("__keep")
        elif type(item) is dict:
            queue += item.values()
        elif type(item) is tuple:
            queue += item
        elif type(item) is memoryview:
            queue.append(item.obj)
        elif hasattr(type(item), "__array_interface__"):
            queue.append(getattr(item, "base", None))


def keep(holder: Any, key: str, keeper: object) -> None:
    """Keep `keeper` alive as ctypes would, so that it also outlives copies of the pointer."""
    if holder._objects is None:
        ctypes.pointer(holder)  # Makes ctypes create the dictionary.
    holder._objects[key] = keeper


def _is_owner(item: Any) -> bool:
    if isinstance(item, CData):
        return bool(item._b_needsfree_)
    # An array may be a view of memory that a C library owns, and then it is no better than the pointer.
    while isinstance(base := getattr(item, "base", None) if hasattr(item, "flags") else None, type(item)):
        item = base
    return not hasattr(item, "flags") or not any(
        isinstance(each, CData) and not each._b_needsfree_ for each in kept_alive(item)
    )


class Targets:
    """Names the addresses within one ctypes object.

    It reads what the object keeps alive only as far as it needs to, and searches the whole heap as a last resort.
    """

    def __init__(self, obj: Any) -> None:
        self._unread = kept_alive(obj)
        self._blocks: dict[int, Block] = {}
        self._thunks: dict[int, Any] = {}
        self._capsules: set[int] = set()
        self._objects: dict[int, Any] = {id(None): None}
        self._heap = memory.Heap()

    def _read_next(self) -> Block | None:
        """Index one more object, or raise StopIteration."""
        item = next(self._unread)
        self._objects[id(item)] = item
        if type(item).__name__ == "CThunkObject":
            # The entry point follows the object's header, its size and the writable copy of the closure.
            self._thunks[word_at(id(item) + object.__basicsize__ + 2 * WORD)] = item
        elif type(item).__name__ == "PyCapsule":
            self._capsules.add(code.open_capsule(item)[0])
        elif (block := memory.block_of(item)) and _is_owner(item):
            self._blocks.setdefault(block.start, block)
            return block
        return None

    def _search(self, address: int, size: int) -> Block | None:
        def holds(block: Block | None) -> bool:
            return block is not None and block.start <= address <= block.start + block.size - size

        if holds(block := self._blocks.get(address)):
            return block
        try:
            while address not in self._thunks and address not in self._capsules:
                if holds(block := self._read_next()):
                    return block
        except StopIteration:
            return next(filter(holds, self._blocks.values()), None)
        return None

    def block_around(self, address: int, size: int, *, thorough: bool) -> Block | None:
        return self._search(address, size) or (self._heap.block_at(address, size) if thorough else None)

    def name(self, address: int, cls: type, symbol: str | None = None) -> CallOnArrival | None:
        """A stand-in that arrives as the `Place` that a pointer of this class and value should have."""
        kind, is_function = layout.simple_code(cls), issubclass(cls, FunctionPointer)
        if kind == "O":
            self._search(0, 1)
            return CallOnArrival(at_object, self._objects[address]) if address in self._objects else None
        block = self._search(address, 1)
        if address in self._thunks:
            return self._name_callback(self._thunks[address], cls)
        if address in self._capsules and kind == "Z":
            return CallOnArrival(at_text, ctypes.wstring_at(address))
        if block is None and (named := code.name_code(address, is_function=is_function, symbol=symbol)):
            return named
        if is_function:
            return None
        # A pointer may rest just past the end of the block that it keeps alive.
        block = block or self._search(address, 0) or self._heap.block_at(address)
        return block and memory.name_data(block, address)

    def _name_callback(self, thunk: object, cls: type) -> CallOnArrival:
        arguments, function, result = gc.get_referents(thunk)[-3:]
        return CallOnArrival(at_callback, naming.sendable(function), result, arguments, getattr(cls, "_flags_", 0))


def at_object(obj: object) -> Place:
    return Place(id(obj), obj)


def at_text(text: str) -> Place:
    buffer = ctypes.create_unicode_buffer(text)
    return Place(ctypes.addressof(buffer), buffer)


def at_callback(function: Any, result: Any, arguments: Any, flags: int) -> Place:
    callback = prototype(flags, result, arguments)(function)
    return Place(word_at(ctypes.addressof(callback)), callback)

"""Names the address of data as an offset into the Python object that owns it."""

import array
import bisect
import ctypes
import functools
import gc
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import Any, NamedTuple

from ...errors import UnpackError
from .code import Place
from .standins import CallOnArrival, this_worker

CData: Any = ctypes.Array.__base__


class Block(NamedTuple):
    """A stretch of memory, and the Python object that owns it."""

    start: int
    size: int
    owner: Any
    # Another object may own the same block, and then stands for both.
    is_borrowed: bool = False


def block_of(obj: Any) -> Block | None:
    """The memory of `obj`, if a copy of `obj` has the same bytes in the same order."""
    cls = type(obj)
    if issubclass(cls, CData):
        return Block(ctypes.addressof(obj), ctypes.sizeof(obj), obj)
    if cls is bytes:
        return Block(ctypes.c_size_t.from_buffer(ctypes.c_char_p(obj)).value, len(obj) + 1, obj)
    if cls is bytearray:
        return Block(ctypes.addressof((ctypes.c_char * 0).from_buffer(obj)), len(obj), obj)
    if cls is array.array:
        return Block(obj.buffer_info()[0], len(obj) * obj.itemsize, obj)
    if _is_array(obj):
        if obj.flags.forc and obj.dtype.isnative and not obj.dtype.hasobject:
            return Block(obj.__array_interface__["data"][0], obj.nbytes, obj)
    elif cls.__module__ == "_cffi_backend" and cls.__name__ == "__CDataOwn":
        return _cffi_block(obj)
    return None


def _cffi_block(cdata: Any) -> Block:
    """Return the memory that cffi allocated. `ffi.new("struct s *")[0]` shares it with the pointer, which stands for
    both.
    """
    ffi = _cffi()
    if ffi.typeof(cdata).kind in ("struct", "union"):
        return Block(int(ffi.cast("uintptr_t", ffi.addressof(cdata))), ffi.sizeof(cdata), cdata, is_borrowed=True)
    return Block(int(ffi.cast("uintptr_t", cdata)), len(ffi.buffer(cdata)), cdata)


@functools.cache
def _cffi() -> Any:
    return sys.modules["_cffi_backend"].FFI()


def _is_array(obj: object) -> bool:
    numpy = sys.modules.get("numpy")
    return numpy is not None and issubclass(type(obj), numpy.ndarray)


def _whole_block(obj: Any) -> Block | None:
    """Return all the memory that `obj` owns or views, or None if a C library allocated it, and its size is unknown."""
    if isinstance(obj, CData) and not obj._b_needsfree_:
        return None
    if not _is_array(obj) or obj.flags.owndata or type(obj.base) is bytes:  # As unpickling leaves it.
        return block_of(obj)
    if not _is_array(obj.base) or not (whole := _whole_block(obj.base)):
        return None
    # After `reshape` the view is all that the user holds. Its base shows up itself if they hold that too.
    view = block_of(obj)
    return (view if view and view.size == whole.size else whole)._replace(is_borrowed=True)


def _everything() -> Iterator[Any]:
    """Every object in reach. The collector does not track buffers, so their holders lead to them."""
    holders = gc.get_objects()
    frame: FrameType | None = sys._getframe()
    while frame := frame and frame.f_back:
        if not frame.f_globals.get("__name__", "").startswith("farcall.packing.native"):
            holders.append(list(frame.f_locals.values()))
    yield from holders
    while holders:
        untracked = [obj for obj in gc.get_referents(*holders) if not gc.is_tracked(obj)]
        yield from untracked
        holders = list({id(obj): obj for obj in untracked if type(obj) in (dict, tuple)}.values())


def _owners() -> Iterable[Block]:
    numpy = sys.modules.get("numpy")
    kinds = (CData, bytearray, array.array, *([numpy.ndarray] if numpy else []))
    wanted: dict[int, bool] = {}
    found = {}
    for obj in _everything():
        if (is_buffer := wanted.get(id(cls := type(obj)))) is None:
            is_buffer = wanted[id(cls)] = issubclass(cls, kinds) or cls.__name__ == "__CDataOwn"
        if is_buffer and id(obj) not in found:
            found[id(obj)] = _whole_block(obj)
    # Many slices of one array all lead to the same block.
    return {(id(each.owner), each.is_borrowed): each for each in found.values() if each}.values()


# Start, and a way to the owner, for each block that the last search found. Sorted.
_index: list[tuple[int, Callable[[], Any]]] = []


class Heap:
    """Searches the process for the owner of an address. Use one for each object that is packed.

    A search takes tenths of a second, so it is repeated only for an address that the last one missed.
    """

    def __init__(self) -> None:
        self._searched = False
        self._unindexed: list[Any] = []  # Owners that take no weak references.

    def block_at(self, address: int, size: int = 1) -> Block | None:
        global _index
        if (block := self._look_up(address, size)) or self._searched:
            return block
        blocks = sorted(_owners(), key=lambda each: (each.start, each.size, not each.is_borrowed))
        self._searched = True
        self._unindexed = [each.owner for each in blocks if not type(each.owner).__weakrefoffset__]
        _index = [(each.start, weakref.ref(each.owner)) for each in blocks if type(each.owner).__weakrefoffset__]
        return self._look_up(address, size)

    def _look_up(self, address: int, size: int) -> Block | None:
        index = _index
        after = bisect.bisect_right(index, address, key=lambda entry: entry[0])
        for owner in *(find() for _, find in reversed(index[max(after - 4, 0) : after])), *self._unindexed:
            block = block_of(owner)
            if block and block.start <= address <= block.start + block.size - size:
                return block
        return None


def name_data(block: Block, address: int) -> CallOnArrival:
    writable = _is_array(block.owner) and block.owner.flags.writeable
    return CallOnArrival(inside, block.owner, address - block.start, writable)


def inside(owner: Any, offset: int, writable: bool) -> Place:
    """Rebuild a pointer, as an offset into the copy of the object that it pointed into."""
    # Engines hand out read-only views of memory that other tasks share.
    if writable and _is_array(owner) and not owner.flags.writeable:
        owner = owner.copy(order="K")
    block = block_of(owner)
    if block is None:
        raise UnpackError(f"a pointer's {type(owner).__name__} arrived on {this_worker()} in another layout")
    return Place(block.start + offset, owner)

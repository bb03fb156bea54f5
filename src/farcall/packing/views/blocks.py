"""Sends the memory that a group of views has in common as one part of a payload, called a block."""

import ctypes
import pickle
import types
from typing import Any, NamedTuple

from ...errors import PackError
from .extents import Extent, laid_out

# The request of the buffer protocol that any exporter can meet.
_WITH_STRIDES_AND_FORMAT = 0x1C
_POINTER_SIZE = ctypes.sizeof(ctypes.py_object)


class SharedBlock:
    """The members of one group. It loads as a writable memoryview, which they are rebuilt as views of.

    `owner` is the `bytearray` or the like that they all view, if the payload holds that too.
    """

    def __init__(self, members: dict[Extent, list[Any]], owner: object | None) -> None:
        # Holding the objects keeps their memory alive.
        self.members, self._owner = members, owner
        if owner is None:
            self.places = dict(zip(members, laid_out(list(members)), strict=True))
        else:
            start = address_of(owner)
            self.places = {extent: extent._replace(address=extent.address - start) for extent in members}
        self.size = max(place.bounds()[1] for place in self.places.values())

    def __reduce__(self) -> Any:
        if any(map(_holds_objects, self.members.values())):
            return self._reduce_objects()
        return memoryview, (pickle.PickleBuffer(self._content()) if self._owner is None else self._owner,)

    def _content(self) -> Any:
        for extent, place in self.places.items():
            if place.bounds() == (0, self.size) and extent.is_dense():
                memory: Any = (ctypes.c_ubyte * self.size).from_address(extent.bounds()[0])
                memory.members = self.members
                return memoryview(memory).cast("B")
        content = bytearray(self.size)  # What lies between the members stays behind.
        start = address_of(content)
        for extent, place in self.places.items():
            _items_at(place._replace(address=start + place.address, is_writable=True))[...] = _items_at(extent)
        return content

    def _reduce_objects(self) -> Any:
        """Reduce a block of Python objects, whose addresses cannot travel, to an array of them.

        That is filled last, as its items may hold its views.
        """
        import numpy as np

        items = np.empty(self.size // _POINTER_SIZE, object)
        for extent, place in self.places.items():
            if any(getattr(member, "dtype", None) != items.dtype for member in self.members[extent]):
                raise PackError(
                    "arrays of strings, or of records that hold objects, share their memory, and copies could not",
                    "Send one of them and take the view in the task, or send a copy: view.copy()",
                )
            view_of_objects(items, place.address, place.shape, place.strides)[...] = self.members[extent][0]
        return np.empty, (len(items), items.dtype), items.tolist(), None, None, fill_objects


class PlaceInBlock(NamedTuple):
    """Where a view is in its block."""

    block: SharedBlock
    extent: Extent


def _holds_objects(members: list[Any]) -> bool:
    return any(getattr(getattr(member, "dtype", None), "hasobject", False) for member in members)


def view_of_objects(items: Any, offset: int, shape: Any, strides: Any) -> Any:
    from numpy.lib.stride_tricks import as_strided

    return as_strided(items[offset // _POINTER_SIZE :], shape, strides)


def fill_objects(block: Any, items: list[object]) -> None:
    for position, item in enumerate(items):
        block[position] = item


def address_of(buffer: Any) -> int:
    """Return the address of the first item of any object that offers its memory, even read-only or strided."""
    described = (ctypes.c_void_p * 16)()  # A `Py_buffer`, which starts with the address.
    ctypes.pythonapi.PyObject_GetBuffer(ctypes.py_object(buffer), described, _WITH_STRIDES_AND_FORMAT)
    address = described[0]
    ctypes.pythonapi.PyBuffer_Release(described)
    return address or 0


def _items_at(extent: Extent) -> Any:
    import numpy as np

    interface = {
        "version": 3,
        "data": (extent.address, not extent.is_writable),
        "shape": extent.shape,
        "strides": extent.strides,
        "typestr": f"|V{extent.itemsize}",
    }
    return np.asarray(types.SimpleNamespace(__array_interface__=interface))

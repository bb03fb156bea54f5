"""The `ViewKind` of memoryviews: where one's items are, and how to rebuild it on a shared block."""

from collections.abc import Sequence
from typing import Any

from ...errors import PackError
from ..registry import has_users_rule
from .blocks import address_of
from .extents import Extent
from .kinds import Sharing


def covers(cls: type) -> bool:
    return not has_users_rule(cls)


def views_in(view: memoryview) -> Sequence[Any]:
    return (view,)


def private_parts(view: memoryview) -> Sequence[Any]:
    return ()


def extent_of(view: Any) -> Extent | None:
    return Extent(address_of(view), view.shape, view.strides, view.itemsize, not view.readonly) if view.nbytes else None


def reduce(view: memoryview, sharing: Sharing | None) -> Any:
    place = sharing and sharing.place_of(view)
    if not place:
        return NotImplemented
    extent = place.extent
    if not view.c_contiguous and (view.ndim > 1 or extent.strides[0] % view.itemsize or not extent.strides[0]):
        raise PackError(
            "this memoryview shares its memory with another part, and Python cannot rebuild one with its strides",
            "Send an array, numpy.asarray(view), or its bytes, view.tobytes().",
        )
    step = 1 if view.c_contiguous else extent.strides[0] // view.itemsize
    return make_view, (place.block, *extent.bounds(), view.format, view.shape, step, view.readonly)


def make_view(block: memoryview, start: int, stop: int, format: Any, shape: Any, step: int, readonly: bool) -> Any:
    memory = block.cast("B")[start:stop]
    view = memory.cast(format, shape) if step == 1 else memory.cast(format)[::step]
    return view.toreadonly() if readonly else view

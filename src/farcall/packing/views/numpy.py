"""The `ViewKind` of NumPy's arrays: where an array's items are, and how to rebuild it on a shared block."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..registry import rule_for
from ..rules import numpy as rules
from ..state import attributes_of, set_attributes
from .blocks import view_of_objects
from .extents import Extent
from .kinds import Sharing


def covers(cls: Any) -> bool:
    masked = getattr(sys.modules.get("numpy.ma"), "MaskedArray", np.ndarray)
    is_ours = getattr(rule_for(cls), "__module__", None) == rules.__name__
    return is_ours and cls.__setstate__ in (np.ndarray.__setstate__, masked.__setstate__)


def views_in(array: Any) -> Sequence[Any]:
    if type(array) is not np.ndarray and type(mask := attributes_of(array).get("_mask")) is np.ndarray:
        return array, mask
    return (array,)


def private_parts(array: Any) -> Sequence[Any]:
    return ()


def extent_of(array: Any) -> Extent | None:
    if not array.nbytes:
        return None
    return Extent(array.ctypes.data, array.shape, array.strides, array.itemsize, array.flags.writeable)


def reduce(array: Any, sharing: Sharing | None) -> Any:
    if sharing is None:
        return NotImplemented
    if type(array) is not np.ndarray:
        return _reduce_subclass(array) if any(map(sharing.place_of, views_in(array))) else NotImplemented
    if (place := sharing.place_of(array)) is None:
        return NotImplemented
    block, extent = place
    return make_view, (block, array.dtype, extent.address, extent.shape, extent.strides, extent.is_writable)


def _reduce_subclass(array: Any) -> Any:
    left_out = rules.OF_THE_MAPPING if isinstance(array, np.memmap) else ()
    attributes = {name: value for name, value in attributes_of(array).items() if name not in left_out}
    return np.ndarray.view, (np.ndarray.view(array, np.ndarray), type(array)), attributes, None, None, set_attributes


def make_view(block: Any, dtype: Any, offset: int, shape: Any, strides: Any, is_writable: bool) -> Any:
    if dtype.hasobject:
        view = view_of_objects(block, offset, shape, strides)
    else:
        view = np.ndarray(shape, dtype, block, offset, strides)
    if not is_writable:
        view.flags.writeable = False
    return view

"""Keys NumPy's arrays without the padding between and inside items, which holds whatever the memory held before."""

from collections.abc import Callable
from typing import Any

import numpy as np

from . import KeyForm, is_a, without

# x86's long double uses this many of its 12 or 16 bytes.
_EXTENDED_BYTES, _EXTENDED_MANTISSA = 10, 63


def form_for(cls: type) -> KeyForm | None:
    if cls in (np.ndarray, np.recarray, np.void, np.longdouble, np.clongdouble):
        return _without_padding
    if is_a(cls, "MaskedArray") and not is_a(cls, "MaskedConstant"):
        return _with_fill_value
    return without("_ufunc") if cls is np.vectorize else None


def _without_padding(array: Any, reduce: Callable[[Any], Any]) -> Any:
    dtype = array.dtype
    if dtype.char not in "VgG" or dtype.hasobject or not array.nbytes or (used := _used_bytes(dtype)).all():
        return reduce(array)
    content = np.frombuffer(array.tobytes(), np.uint8).reshape(-1, dtype.itemsize)[:, used]
    return type(array), (dtype, array.shape, array.flags.fnc, array.flags.writeable, content.tobytes())


def _used_bytes(dtype: Any) -> Any:
    used = np.full(dtype.itemsize, not dtype.names)
    if dtype.subdtype:
        return np.resize(_used_bytes(dtype.base), dtype.itemsize)
    for name in dtype.names or ():
        field, offset = dtype.fields[name][:2]
        used[offset : offset + field.itemsize] |= _used_bytes(field)
    if dtype.char in "gG" and dtype.isnative and np.finfo(np.longdouble).nmant == _EXTENDED_MANTISSA:
        used.reshape(-1, np.dtype(np.longdouble).itemsize)[:, _EXTENDED_BYTES:] = False
    return used


def _with_fill_value(array: Any, reduce: Callable[[Any], Any]) -> Any:
    """Key a masked array as if its fill value had been read. Reading it, as printing does, stores the default."""
    if array._fill_value is None:
        array = array.view()
        array.fill_value  # noqa: B018
    return reduce(array)

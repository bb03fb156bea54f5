"""Subclasses of ndarray, whose attributes NumPy leaves out, and memory maps."""

import functools
import gc
import sys
from typing import Any

import numpy as np

from ...errors import PackError
from ..registry import Rule, rule_in_file
from ..state import attributes_of, with_attributes

_IN_A_MASKED_ARRAYS_STATE = ("_mask", "_fill_value", "_sharedmask")
_OF_THE_MAPPING = ("_mmap", "filename", "offset", "mode")


def rule_for(cls: type) -> Rule | None:
    if cls is np.ufunc:
        return _reduce_ufunc
    if cls is np.ndarray or not issubclass(cls, np.ndarray) or cls.__reduce_ex__ is not np.ndarray.__reduce_ex__:
        return None
    masked = sys.modules.get("numpy.ma")
    if cls.__reduce__ is np.ndarray.__reduce__ or (masked and cls.__reduce__ is masked.MaskedArray.__reduce__):
        return _reduce_subclass
    return None


def installed_rule_for(cls: type) -> Rule | None:
    """NumPy's own subclasses are left alone: joblib, for one, has its own way with memory maps."""
    if cls is np.ufunc:
        return _reduce_ufunc
    return None if cls.__module__.partition(".")[0] == "numpy" else rule_for(cls)


def _reduce_ufunc(ufunc: Any) -> Any:
    """Numba and `frompyfunc` make ufuncs too, and they cannot be found by name."""
    if ufunc.__name__.endswith(" (vectorized)"):
        function = next(part for part in gc.get_referents(ufunc) if callable(part))
        make = functools.partial(np.frompyfunc, **({} if ufunc.identity is None else {"identity": ufunc.identity}))
        return make, (function, ufunc.nin, ufunc.nout)
    rule = rule_in_file("numba", np.ufunc) if "numba" in sys.modules else None
    return rule(ufunc) if rule else NotImplemented


def _reduce_subclass(array: Any) -> Any:
    left_out: tuple[str, ...] = ()
    if isinstance(array, np.memmap):
        if array._mmap is not None and array.mode != "c" and array.flags.writeable:
            raise PackError(
                f"the array is a writable map of {array.filename}, which writes to a copy would not reach",
                'To read it, map it with mode="r" or send np.array(cells). To write, map it on the worker: '
                'cells = farcall.per_worker(np.memmap, path, dtype, "r+")',
            )
        left_out = _OF_THE_MAPPING
    elif type(array).__reduce__ is not np.ndarray.__reduce__:
        left_out = _IN_A_MASKED_ARRAYS_STATE
    attributes = {name: value for name, value in attributes_of(array).items() if name not in left_out}
    return with_attributes(array.__reduce__(), attributes) if attributes else NotImplemented

"""Rules that keep what NumPy's own pickles change: byte order, being read-only, and the attributes of subclasses.

They also refuse writable memory maps, and mark the copies of random generators.
"""

import functools
import gc
import pickle
import sys
from typing import Any

import numpy as np

from ...errors import PackError
from .. import context
from ..hooks import foreign
from ..native.naming import by_name
from ..randomness.copies import reduce_copy
from ..registry import Rule, rule_in_file
from ..state import attributes_of, with_attributes

_IN_A_MASKED_ARRAYS_STATE = ("_mask", "_fill_value", "_sharedmask")
OF_THE_MAPPING = ("_mmap", "filename", "offset", "mode")


def rule_for(cls: type) -> Rule | None:
    if cls is np.ufunc:
        return _reduce_ufunc
    if cls is np.ndarray:
        return _reduce_array
    random = sys.modules.get("numpy.random")
    if random and issubclass(cls, (random.Generator, random.RandomState, random.BitGenerator)):
        return _reduce_generator
    if random and cls is random.SeedSequence:
        return _reduce_seed_sequence
    if not issubclass(cls, np.ndarray) or cls.__reduce_ex__ is not np.ndarray.__reduce_ex__:
        return None
    masked = sys.modules.get("numpy.ma")
    if cls.__reduce__ is np.ndarray.__reduce__ or (masked and cls.__reduce__ is masked.MaskedArray.__reduce__):
        return _reduce_subclass
    return None


def installed_rule_for(cls: type) -> Rule | None:
    """Leave NumPy's own subclasses alone: joblib, for one, has its own way with memory maps."""
    if cls is np.ufunc:
        return _reduce_ufunc
    return None if cls.__module__.partition(".")[0] == "numpy" or not issubclass(cls, np.ndarray) else rule_for(cls)


def _reduce_generator(generator: Any) -> Any:
    """Send the process's own generator by name, and any other as a copy.

    The one behind the functions of `numpy.random` belongs to the process, and SciPy's distributions hold it.
    """
    hidden = np.random.mtrand._rand
    if generator is hidden:
        return by_name("numpy.random.mtrand", "_rand")
    if generator is hidden._bit_generator:
        return by_name("numpy.random.mtrand", "_rand._bit_generator")
    bits = getattr(generator, "_bit_generator", generator)
    return NotImplemented if bits is hidden._bit_generator else reduce_copy(generator)


def _reduce_seed_sequence(sequence: Any) -> Any:
    """Send a seed sequence as a copy that is watched like a generator's.

    Copies of one spawn the same children. One within a generator is watched as a part of that.
    """
    latest = context.current.notes.generators[-1:] if context.current.notes else []
    return (
        NotImplemented
        if any(getattr(each, "_seed_seq", None) is sequence for each in latest)
        else reduce_copy(sequence)
    )


def _reduce_ufunc(ufunc: Any) -> Any:
    """Reduce a ufunc that Numba or `frompyfunc` has made, which cannot be found by name."""
    if ufunc.__name__.endswith(" (vectorized)"):
        function = next(part for part in gc.get_referents(ufunc) if callable(part))
        make = functools.partial(np.frompyfunc, **({} if ufunc.identity is None else {"identity": ufunc.identity}))
        return make, (function, ufunc.nin, ufunc.nout)
    rule = rule_in_file("numba", np.ufunc) if "numba" in sys.modules else None
    return rule(ufunc) if rule else NotImplemented


def _reduce_array(array: Any) -> Any:
    if array.base is not None and (shared := _as_a_view_of_lent_memory(array)):
        return shared
    sent_as_a_buffer = array.flags.forc and array.dtype.kind in "biufc"
    return NotImplemented if sent_as_a_buffer else _as_it_is(array) or NotImplemented


def _as_a_view_of_lent_memory(array: Any) -> Any:
    """A recipe, if the array views a `multiprocessing.RawArray` that workers may share."""
    owner = array
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.obj if isinstance(owner, memoryview) else owner.base
    if not hasattr(owner, "_wrapper") or "multiprocessing.sharedctypes" not in sys.modules:
        return None
    from ..lending import lender

    if not lender.lend(owner):
        return None
    offset = array.ctypes.data - np.frombuffer(owner, "B").ctypes.data
    return np.ndarray, (array.shape, array.dtype, owner, offset, array.strides)


def _as_it_is(array: Any) -> Any:
    """A recipe, if `ndarray.__setstate__` would swap this array's bytes or make it writable."""
    dtype, flags = array.dtype, array.flags
    if (dtype.isnative and flags.writeable) or dtype.hasobject or not array.nbytes:
        return None
    if type(array).__setstate__ is not np.ndarray.__setstate__:
        return None
    order: Any = "F" if flags.fnc else "C"
    content = np.ndarray.tobytes(array, order)
    buffer = pickle.PickleBuffer(bytearray(content) if flags.writeable else content)
    return np.ndarray.__new__, (type(array), array.shape, dtype, buffer, 0, None, order)


def _reduce_subclass(array: Any) -> Any:
    left_out: tuple[str, ...] = ()
    if isinstance(array, np.memmap):
        if array._mmap is not None and array.mode != "c" and array.flags.writeable:
            raise PackError(
                f"the array is a writable map of {array.filename}, which writes to a copy would not reach",
                'To read it, map it with mode="r" or send np.array(cells). To write, map it on the worker: '
                'cells = farcall.per_worker(np.memmap, path, dtype, "r+")',
            )
        left_out = OF_THE_MAPPING
    elif type(array).__reduce__ is not np.ndarray.__reduce__:
        left_out = _IN_A_MASKED_ARRAYS_STATE
    attributes = {name: value for name, value in attributes_of(array).items() if name not in left_out}
    # Another library's pickler may use a protocol that has no buffers.
    recipe = _as_it_is(array) if foreign.current.kind == "farcall" else None
    if not attributes:
        return recipe or NotImplemented
    return with_attributes(recipe or array.__reduce__(), attributes)

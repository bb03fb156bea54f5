"""Wrote the payloads beside it, which must never change. `python - < make.py` keeps this file's path out of them."""

import collections
import ctypes as c
import dataclasses
import enum
import functools
import queue
import re
import struct
import sys
import threading
import weakref
import zipfile

import cffi
import numba
import numpy as np
from numba.experimental import jitclass
from numba.extending import get_cython_function_address

import farcall

UNARY = c.CFUNCTYPE(c.c_double, c.c_double)


def classes():
    class Colour(enum.Enum):
        RED = 1

    @dataclasses.dataclass(slots=True, repr=False)
    class Point:
        x: int
        colour: Colour

    point, unset, counts = Point(1, Colour.RED), object(), collections.defaultdict(list, a=[1])
    return lambda: (dataclasses.astuple(point), unset is not None, counts["a"], counts["b"])


def tools():
    lock, waiting, local, layout = threading.Lock(), queue.SimpleQueue(), threading.local(), struct.Struct("<h")
    waiting.put(1)
    local.x = 2
    match, cached, target = re.search("b+", "abb"), functools.lru_cache(4)(lambda x: -x), {3}
    weak, view = weakref.ref(target), memoryview(bytes([4, 0])).cast("h")
    return lambda: (lock.locked(), waiting.get(), local.x, layout.size, match.span(), cached(1), weak() & target, *view)


def exceptions():
    class Odd(Exception):
        def __init__(self, *, n):
            super().__init__(f"{n} is odd")

    try:
        raise Odd(n=3) from KeyError("k")
    except Odd as caught:
        error = caught
    return lambda: (str(error), error.__cause__, error.__traceback__.tb_frame.f_code.co_name)


def residents():
    built, shared = farcall.per_worker(list, "ab"), farcall.share({"k": 1})
    return lambda: (len(built), shared["k"])


def arrays():
    class Tagged(np.ndarray):
        pass

    array = np.arange(4, dtype=">i2")[::2].view(Tagged)
    array.unit = "m"
    return lambda: (array.tobytes(), array.unit)


def ctypes_handles():
    class Pair(c.Structure):
        _fields_ = (("first", c.POINTER(c.c_int)), ("name", c.c_char_p))

    cos = c.CDLL("libm.so.6").cos
    cos.argtypes, cos.restype = [c.c_double], c.c_double
    pair, half = Pair((c.c_int * 2)(5, 6), b"n"), UNARY(lambda x: x / 2)
    return lambda: (cos(0), pair.first[1], pair.name, half(3))


def cffi_handles():
    ffi = cffi.FFI()
    ffi.cdef("double cos(double); typedef struct { int n; } box;")
    library, box, twice = ffi.dlopen("libm.so.6"), ffi.new("box *", [4]), ffi.callback("int(int)", lambda n: 2 * n)
    return lambda: (library.cos(0), twice(box.n))


def numba_functions():
    @jitclass([("n", numba.int64)])
    class Counter:
        def __init__(self, n):
            self.n = n

    cbrt = UNARY(get_cython_function_address("scipy.special.cython_special", "cbrt"))
    root, pointer = numba.njit(lambda x: cbrt(x)), numba.cfunc("float64(float64)")(lambda x: x + 1).ctypes
    each, counter, items = numba.vectorize(["int64(int64)"])(lambda n: -n), Counter(7), numba.typed.List([1, 2])
    return lambda: (root(8.0), pointer(1), int(each(1)), counter.n, list(items))


with zipfile.ZipFile("python{}.{}.zip".format(*sys.version_info), "x", zipfile.ZIP_DEFLATED) as stored:
    for case in classes, tools, exceptions, residents, arrays, ctypes_handles, cffi_handles, numba_functions:
        stored.writestr(case.__name__, farcall.dumps(case()))

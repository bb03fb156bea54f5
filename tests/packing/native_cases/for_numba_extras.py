import collections
import ctypes as c
import enum
import pickle
import threading

import cffi
import numba as nb
import numpy as np
from llvmlite import binding
from numba.experimental import jitclass, structref

import farcall

from support.crossing import refused, send, travels

libm = c.CDLL("libm.so.6")
Pair = collections.namedtuple("Pair", "a b")


class Mode(enum.IntEnum):
    ON = 4


@travels(7.0)
def captures_cffi_functions_tuples_and_enums():
    ffi = cffi.FFI()
    ffi.cdef("double fabs(double);")
    fabs, pair = ffi.dlopen("libm.so.6").fabs, Pair(1, np.ones(2))
    total = nb.njit(lambda x: fabs(x) + pair.a + pair.b[0] + Mode.ON.value)
    total(-1.0)
    return lambda: total(-1.0)


@travels(6.0)
def parallel_loop_with_a_rebound_value():
    weight = 2.0

    @nb.njit(parallel=True)
    def total(values):
        found = 0.0
        for k in nb.prange(len(values)):
            found += weight * values[k]
        return found

    total(np.ones(1))
    weight = 5.0
    return lambda: total(np.ones(3))


@travels((1, 2))
def callee_redefined_after_compiling():
    helper = nb.njit(lambda: 1)
    caller = nb.njit(lambda: helper())
    caller()
    helper = nb.njit(lambda: 2)
    return lambda: (caller(), helper())


@refused("offset was changed after helper was compiled into")
def inlined_callee_with_a_rebound_value():
    offset = 1

    @nb.njit(inline="always")
    def helper():
        return offset

    caller = nb.njit(lambda: helper())
    caller()
    offset = 2
    return caller


@refused("offset was changed after helper was compiled into")
def jitable_callee_with_a_rebound_value():
    offset = 1

    @nb.extending.register_jitable
    def helper():
        return offset

    caller = nb.njit(lambda: helper())
    caller()
    offset = 2
    return caller


@travels(3.0)
def symbol_given_to_llvm():
    binding.add_symbol("my_absolute", c.cast(libm.fabs, c.c_void_p).value)
    external = nb.types.ExternalFunction("my_absolute", nb.float64(nb.float64))
    call = nb.njit(lambda x: external(x))
    return lambda: call(-3.0)


@travels(("1/2", 2.5, 3))
def object_mode_records_and_first_class_functions():
    import fractions

    text = nb.jit(forceobj=True)(lambda: str(fractions.Fraction(1, 2)))
    record = np.dtype([("x", "f8")])
    field = nb.njit((nb.from_dtype(record)[:],))(lambda rows: rows[0].x)
    functions = (nb.cfunc("int64(int64)")(lambda x: x + 1),)
    first = nb.njit(lambda functions: functions[0](2))
    text()
    return lambda: (text(), field(np.array([(2.5,)], record)), first(functions))


@refused("first-class functions")
def typed_list_of_functions():
    functions = nb.typed.List.empty_list(nb.int64(nb.int64).as_type())
    functions.append(nb.cfunc("int64(int64)")(lambda x: x + 1))
    return functions


@jitclass
class Model:
    on: bool
    weights: nb.float32[:]
    small: nb.int8
    names: nb.types.ListType(nb.types.unicode_type)

    def __init__(self, n=2):
        self.on, self.weights, self.small = True, np.ones(n, np.float32), -3
        self.names = nb.typed.List(["a"])

    @staticmethod
    def version():
        return 9

    def __len__(self):
        return len(self.weights)


@nb.njit(nb.int64(Model.class_type.instance_type))
def size(model):
    return len(model)


@travels((True, [1.0] * 3, -3, ["a"], 9, 3, 2))
def jitclass_fields_of_many_kinds():
    m = Model(3)
    return lambda: (m.on, m.weights.tolist(), m.small, list(m.names), Model.version(), size(m), len(Model()))


@travels((1, 8))
def threads_that_load_at_once_share_one_compilation():
    payload = farcall.dumps(nb.njit("int64(int64)")(lambda x: 2 * x))

    def use():
        loaded = []
        threads = [threading.Thread(target=lambda: loaded.append(pickle.loads(payload))) for _ in range(4)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        return len(set(loaded)), sum(each(1) for each in loaded)

    return use


@travels(([0.0, 2.0, 0.0], [1, 2]))
def stencil_and_typed_set():
    around = nb.stencil(lambda a: a[-1] + a[1])
    smooth = nb.njit(lambda a: around(a))
    numbers = nb.typed.Set()
    numbers.add(1)
    numbers.add(2)
    return lambda: (smooth(np.ones(3)).tolist(), sorted(numbers))


@structref.register
class BoxType(nb.types.StructRef):
    pass


class Box(structref.StructRefProxy):
    pass


structref.define_proxy(Box, BoxType, ["n"])


@refused("._meminfo")
def struct_reference():
    return Box(1)


send()

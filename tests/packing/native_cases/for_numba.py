import ctypes as c
import gc

import numba as nb
import numpy as np
import scipy
from numba.experimental import jitclass
from numba.extending import get_cython_function_address, intrinsic, overload, register_jitable

import farcall

from support.crossing import refused, send, travels

UNARY = c.CFUNCTYPE(c.c_double, c.c_double)
cbrt = UNARY(get_cython_function_address("scipy.special.cython_special", "cbrt"))


@nb.njit
def is_even(n):
    return True if n == 0 else is_odd(n - 1)


@nb.njit
def is_odd(n):
    return False if n == 0 else is_even(n - 1)


@nb.njit("int64(int64)")
def factorial(n):
    return 1 if n < 2 else n * factorial(n - 1)


@travels((True, 120, 24, 6))
def recursion():
    python = factorial.py_func
    return lambda: (is_even(10), python(5), factorial(4), factorial(3.9))


@travels((True, 1))
def compiles_once_however_often_it_is_loaded():
    @nb.njit
    def root(x, scale=2):
        return scale * cbrt(x)

    payload = farcall.dumps(root)

    def use():
        first, second = farcall.loads(payload), farcall.loads(payload)
        return first(8.0) == 4 and first is second, len(second.signatures)

    return use


SCALE = 2


@travels((20, 30.0, 30))
def global_rebound_after_compiling():
    global SCALE

    @nb.njit
    def scaled(x):
        return x * SCALE

    scaled(1)
    SCALE = 3
    return lambda: (scaled(10), scaled(10.0), scaled.py_func(10))


@travels((1, 2))
def value_changed_before_compiling_is_not_served_stale():
    offset = 1

    @nb.njit
    def read():
        return offset

    before = farcall.dumps(read)
    offset = 2
    after = farcall.dumps(read)
    return lambda: (farcall.loads(before)(), farcall.loads(after)())


def lookup(table):
    @nb.njit
    def look(k):
        return table[k]

    look(0)
    return look


@travels(2.0)
def frozen_array():
    look = lookup(np.arange(4.0))
    return lambda: look(2)


@refused("the array table was changed")
def frozen_array_changed_in_place():
    table = np.arange(4.0)
    look = lookup(table)
    table[2] = 9
    return look


@travels((12.0, 12.0, 9.0))
def cfunc_and_its_pointer():
    from scipy.integrate import quad

    factor = 6.0

    @nb.cfunc("float64(float64)")
    def edge(x):
        return factor * cbrt(x)

    pointer, integrand = edge.ctypes, scipy.LowLevelCallable(edge.ctypes)
    return lambda: (edge.ctypes(8), pointer(8), round(quad(integrand, 0, 1)[0] * 2, 6))


@refused("factor was changed")
def cfunc_whose_constant_was_rebound():
    factor = 6.0

    @nb.cfunc("float64(float64)")
    def scaled(x):
        return factor * x

    factor = 7.0
    return scaled


@travels(([2.0, 3.0], 6, "int64", [1.0, 3.0]))
def ufuncs():
    root = nb.vectorize(["float64(float64)"])(lambda x: cbrt(x))
    add = nb.vectorize(identity="reorderable")(lambda a, b: a + b)
    add(1, 2)

    @nb.guvectorize(["void(float64[:], float64[:])"], "(n)->(n)")
    def running(x, out):
        total = 0.0
        for k in range(len(x)):
            total += x[k]
            out[k] = total

    return lambda: (
        root(np.array([8.0, 27.0])).round(9).tolist(),
        add.reduce(np.arange(4).reshape(2, 2), axis=(0, 1)),
        str(add(np.int8(1), np.int8(2)).dtype),
        running(np.array([1.0, 2.0])).tolist(),
    )


@travels(([2.0, 4.0], 3.0))
def parallel_targets():
    double = nb.vectorize(["float64(float64)"], target="parallel")(lambda x: 2 * x)

    @nb.guvectorize(["void(float64[:], float64[:])"], "(n)->()", target="parallel")
    def last(x, out):
        out[0] = x[-1]

    return lambda: (double(np.array([1.0, 2.0])).tolist(), last(np.array([1.0, 3.0])))


unwatched = nb.vectorize(["float64(float64)"], target="parallel")(lambda x: x)


@refused("Call farcall.install() before defining")
def parallel_target_older_than_the_rules():
    from farcall.packing.rules.numba import ufuncs

    ufuncs._built.pop(id(unwatched), None)  # As if it had been defined before farcall was imported.
    return unwatched


@travels(7)
def extensions_defined_in_the_script():
    @register_jitable
    def twice(x):
        return 2 * x

    def one():
        raise NotImplementedError

    overload(one)(lambda: lambda: 1)

    @intrinsic
    def identity(context, x):
        return x(x), lambda context, builder, signature, args: args[0]

    total = nb.njit(lambda x: identity(twice(x)) + one())
    return lambda: total(3)


link = nb.deferred_type()


@jitclass([("value", nb.int64), ("name", nb.types.unicode_type), ("next", nb.optional(link))])
class Cell:
    def __init__(self, value):
        self.value = value
        self.next = None

    @property
    def doubled(self):
        return Cell(2 * self.value).value


link.define(Cell.class_type.instance_type)


@travels((2, 8, True, "b", 4))
def jitclass_ring_in_typed_containers():
    a, b = Cell(1), Cell(2)
    a.next, b.next, b.name = b, a, "b"
    cells = nb.typed.List([a, b])

    def use():
        cells[0].value = 4
        return a.next.value, b.next.doubled, isinstance(a, Cell), b.name, a.value

    return use


@travels(({1: [5.0]}, 0, False))
def typed_dictionary_shares_its_values():
    table, row, untyped = nb.typed.Dict(), nb.typed.List([1.0]), nb.typed.List()
    table[1] = row

    def use():
        row[0] = 5
        return {key: list(value) for key, value in table.items()}, len(untyped), untyped._typed

    return use


class Address(nb.types.WrapperAddressProtocol):
    def __init__(self, address):
        self.address = address

    def __wrapper_address__(self):
        return self.address

    def signature(self):
        return nb.float64(nb.float64)


@travels(2.0)
def wrapper_address_protocol():
    root = Address(c.cast(cbrt, c.c_void_p).value)
    return lambda: UNARY(root.__wrapper_address__())(8)


@refused("Address.address is a bare address")
def wrapper_of_an_unknown_address():
    return Address(0xDEAD0000)


wild = UNARY(0xDEAD0000)


@refused("outer → global inner → inner → global wild")
def path_leads_through_dispatchers():
    return outer


@nb.njit
def inner(x):
    return wild(x)


@nb.njit
def outer(x):
    return inner(x)


@travels((1.5, 6.0))
def pointer_whose_cfunc_was_dropped():
    def integrand(function):
        compiled = nb.njit(function)
        return nb.cfunc("float64(float64)")(lambda x: compiled(x)).ctypes

    pointer = integrand(lambda x: 3 * x)
    callback = scipy.LowLevelCallable(pointer)
    gc.collect()

    def use():
        from scipy.integrate import quad

        return round(quad(callback, 0, 1)[0], 9), nb.njit(lambda x: pointer(x))(2.0)

    return use


send()

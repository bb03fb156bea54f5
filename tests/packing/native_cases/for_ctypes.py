import array
import ctypes as c
import gc
import multiprocessing

import numpy as np
import scipy
from scipy.special import cython_special

from support.c_library import LIBC, LIBM
from support.crossing import refused, send, travels

libc, libm = c.CDLL(LIBC, use_errno=True), c.CDLL(LIBM)
libc.malloc.restype = c.c_void_p
UNARY = c.CFUNCTYPE(c.c_double, c.c_double)
INTS = c.POINTER(c.c_int)


def address(pointer):
    return c.cast(pointer, c.c_void_p).value


def ints(*values):
    return (c.c_int * len(values))(*values)


class Point(c.Structure):
    _fields_ = (("x", c.c_int), ("y", c.c_int))

    def __init__(self, both):
        super().__init__(both, both)

    def total(self):
        return self.x + self.y


class Node(c.Structure):
    pass


Node._fields_ = (("value", c.c_int), ("next", c.POINTER(Node)))


class Either(c.Union):
    _fields_ = (("number", c.c_double), ("pointer", INTS))


class Holder(c.Structure):
    _fields_ = (
        ("name", c.c_char_p),
        ("wide", c.c_wchar_p),
        ("data", c.c_void_p),
        ("function", UNARY),
        ("object", c.py_object),
    )


@travels((5, 6, 2.0, True))
def library_keeps_how_its_functions_are_called():
    lib = c.CDLL(LIBM)
    lib.hypot.argtypes, lib.hypot.restype = [c.c_double] * 2, c.c_double
    lib.hypot.errcheck = lambda result, function, args: int(result)
    lib.fabs.argtypes, lib.fabs.restype, lib.version = [c.c_double], c.c_double, 6
    fabs = lib.fabs
    return lambda: (lib.hypot(3, 4), lib.version, fabs(-2), fabs is lib.fabs)


@travels((-1, 9))
def errno_is_still_captured():
    close = libc.close
    return lambda: (close(-5), c.get_errno())


@travels((7, 1, True))
def running_program_and_python_api():
    program, api, time = c.CDLL(None), c.pythonapi, libc.time
    absolute = program.abs
    return lambda: (absolute(-7), api.Py_IsInitialized(), time(None) != 0)


@travels(1.0)
def indirect_function_from_an_address():
    cos = UNARY(address(libm.cos))
    return lambda: cos(0)


@travels(4)
def parameter_flags():
    prototype = c.CFUNCTYPE(c.c_double, c.c_double, INTS)
    frexp = prototype(("frexp", libm), ((1, "x", 8.0), (2, "exponent")))
    return lambda: frexp()


@travels(False)
def null_function_pointer():
    null = UNARY()
    return lambda: bool(null)


@UNARY
def countdown(x):
    return 1 + countdown(x - 1) if x else 0


@travels(3.0)
def callback_that_calls_itself():
    return lambda: countdown(3)


@travels((True, True, True, True))
def derived_classes_arrive_as_the_same_classes():
    sent = UNARY, INTS, c.c_int * 3, c.c_int.__ctype_be__
    return lambda: (
        sent[0] is c.CFUNCTYPE(c.c_double, c.c_double),
        sent[1] is c.POINTER(c.c_int),
        sent[2] is c.c_int * 3,
        sent[3] is c.c_int.__ctype_be__,
    )


@travels((8, "tag", 2))
def structure_with_constructor_methods_and_attributes():
    point = Point(4)
    point.label = "tag"
    return lambda: (point.total(), point.label, Point(1).total())


@travels((5, -3, b"\x00\x00\x01\x02", 5, 9))
def bit_fields_byte_order_packing_and_anonymous_members():
    class Bits(c.Structure):
        _fields_ = (("a", c.c_uint, 3), ("b", c.c_int, 5))

    class Big(c.BigEndianStructure):
        _fields_ = (("n", c.c_int),)

    class Packed(c.Structure):
        _pack_ = 1
        _fields_ = (("a", c.c_char), ("b", c.c_int))

    class Outer(c.Structure):
        _anonymous_ = ("inner",)
        _fields_ = (("inner", Point),)

    bits, big, outer = Bits(5, -3), Big(258), Outer(Point(9))
    return lambda: (bits.a, bits.b, bytes(Big(big.n)), c.sizeof(Packed), outer.y)


@travels((16, 48, 7))
def structures_that_contain_and_point_to_each_other():
    class Child(c.Structure):
        pass

    class Parent(c.Structure):
        pass

    Child._fields_ = (("parent", c.POINTER(Parent)), ("n", c.c_int))
    Parent._fields_ = (("children", Child * 3),)
    parent = Parent()
    parent.children[2].n, parent.children[0].parent = 7, c.pointer(parent)
    child = parent.children[0]
    return lambda: (c.sizeof(Child), c.sizeof(Parent), child.parent[0].children[2].n)


@travels((1, 2))
def inherited_pointer_field():
    class Tagged(Node):
        _fields_ = (("tag", c.c_int),)

    node = Tagged(0, c.pointer(Node(1)), 2)
    return lambda: (node.next[0].value, node.tag)


@travels(([1, 2, 1, 2], True))
def ring():
    a, b = Node(1), Node(2)
    a.next, b.next = c.pointer(b), c.pointer(a)
    return lambda: (
        [a.value, a.next[0].value, b.next[0].value, b.next[0].next[0].value],
        address(b.next) == c.addressof(a),
    )


@travels([1, 20, 30, 40])
def pointers_into_one_array_still_alias_it():
    block = ints(1, 2, 3, 4)
    by_reference = c.cast(c.byref(block, 4), INTS)
    by_number = c.cast(c.addressof(block) + 8, INTS)
    reference = c.byref(block, 12)

    def write():
        by_reference[0], by_number[0], c.cast(reference, INTS)[0] = 20, 30, 40
        return list(block)

    return write


@travels((b"abc", "wïde", [5, 6], 2.5, {"k": 1}))
def every_kind_of_pointer_field():
    function = UNARY(lambda x: x / 2)
    holder = Holder(b"abc", "wïde", c.cast(ints(5, 6), c.c_void_p), function, {"k": 1})
    return lambda: (
        holder.name,
        holder.wide,
        c.cast(holder.data, INTS)[:2],
        holder.function(5),
        holder.object,
    )


@travels((b"text", "wide", [1], None, [b"a", None, b"c"], 3.0))
def simple_pointers():
    sent = c.c_char_p(b"text"), c.c_wchar_p("wide"), c.py_object([1]), c.c_void_p()
    argv, code = (c.c_char_p * 3)(b"a", None, b"c"), c.cast(libm.fabs, c.c_void_p)
    return lambda: (*(each.value for each in sent), list(argv), UNARY(code.value)(-3))


@travels(list(range(50)))
def copy_of_a_pointer_keeps_its_target_alive():
    import farcall

    payload = farcall.dumps(c.cast(ints(*range(50)), INTS))

    def use():
        either = Either(pointer=farcall.loads(payload))
        gc.collect()
        litter = [ints(*[-1] * 50) for _ in range(50)]
        return litter and either.pointer[:50]

    return use


@travels((1.5, 7))
def union_holds_a_number_or_a_pointer():
    number, pointer = Either(number=1.5), Either(pointer=ints(7))
    return lambda: (number.number, pointer.pointer[0])


@travels((7, 2, 9, 3))
def pointers_into_numpy_and_array_buffers():
    values, stdlib = np.arange(4, dtype=np.intc), array.array("i", [8, 9])
    kept, strided = values.ctypes.data_as(INTS), values[2::2].ctypes.data_as(INTS)
    loose = Either(pointer=c.cast(stdlib.buffer_info()[0], INTS))
    field = Either(pointer=values[3:].ctypes.data_as(INTS))

    def use():
        kept[0] = 7
        return values[0], strided[0], stdlib and loose.pointer[1], field.pointer[0]

    return use


@travels(7)
def pointer_field_into_a_reshaped_array():
    grid = np.zeros(4, np.intc).reshape(2, 2)
    field = Either(pointer=grid.ctypes.data_as(INTS))

    def use():
        field.pointer[3] = 7
        return grid[1, 1]

    return use


@travels(([0, 0], "ArgumentError"))
def ndpointer_argument_types():
    memset = libc["memset"]
    memset.argtypes = np.ctypeslib.ndpointer(np.uint8, ndim=1), c.c_int, c.c_size_t

    def use():
        block = np.ones(2, np.uint8)
        memset(block, 0, 2)
        try:
            memset(np.ones(2), 0, 2)
        except c.ArgumentError as error:
            return block.tolist(), type(error).__name__

    return use


@travels((2.0, 6.0))
def low_level_callables():
    from scipy.integrate import quad

    @c.CFUNCTYPE(c.c_double, c.c_double, c.c_void_p)
    def constant(x, data):
        return c.cast(data, c.POINTER(c.c_double))[0]

    with_data = scipy.LowLevelCallable(constant, c.cast(c.pointer(c.c_double(3)), c.c_void_p))
    exported = scipy.LowLevelCallable.from_cython(cython_special, "cbrt", signature="double (double)")
    return lambda: (round(quad(exported, 0, 8)[0] / 6, 6), round(quad(with_data, 0, 2)[0], 6))


@refused(".user_data")
def low_level_callable_with_opaque_data():
    return scipy.LowLevelCallable(UNARY(abs), c.c_void_p(libc.malloc(8)))


@refused(".data: Holder.data points to memory")
def opaque_field():
    return Holder(data=libc.malloc(8))


@refused("[1].pointer")
def opaque_pointer_in_a_union_in_an_array():
    block = (Either * 2)()
    block[1].pointer = c.cast(libc.malloc(8), INTS)
    return block


@refused("does not own")
def pointer_through_a_numpy_view_of_foreign_memory():
    return np.ctypeslib.as_array(c.cast(libc.malloc(8), INTS), (2,)).ctypes.data_as(INTS)


@refused("does not own")
def pointer_to_a_variable_of_a_library():
    return c.c_void_p.in_dll(libc, "stdout")


@refused("made from an address")
def callback_from_a_bare_address():
    return UNARY(address(countdown))


@refused("has been closed")
def closed_library():
    import _ctypes

    library = c.CDLL("libanl.so.1")
    _ctypes.dlclose(library._handle)
    return library


@refused("does not own")
def wild_pointer():
    return c.cast(0xDEAD0000, c.c_char_p)


@refused("shared memory")
def shared_array():
    return multiprocessing.RawArray("d", 3)


@travels((8, 9, 5, 6))
def views_still_alias_their_owner():
    grid, raw, number = ((c.c_int * 2) * 2)(), bytearray(8), c.c_int()
    row, window, contents = grid[1], c.c_int.from_buffer(raw, 4), c.pointer(number).contents
    matrix = np.zeros(3)
    wrapped = np.ctypeslib.as_ctypes(matrix)

    def write():
        row[0], window.value, contents.value, wrapped[2] = 8, 9, 5, 6
        return grid[1][0], raw[4], number.value, matrix[2]

    return write


@travels(sum(range(2000)))
def long_chain():
    head = Node()
    for k in range(2000):
        head = Node(k, c.pointer(head))

    def total():
        node, found = head, 0
        while node.next:
            node, found = node.next[0], found + node.value
        return found

    return total


@travels((11.0, [[2.0]]))
def fortran_routines():
    from scipy.linalg import blas, get_lapack_funcs

    dot, (cholesky,) = blas.ddot, get_lapack_funcs(["potrf"], [np.eye(1)])
    return lambda: (dot([1, 2], [3, 4]), cholesky([[4.0]])[0].tolist())


send()

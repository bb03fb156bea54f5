import gc
import sys

import cffi
import numpy as np
import scipy

from support.c_library import LIBC, LIBM
from support.crossing import refused, send, travels

ffi = cffi.FFI()
ffi.cdef("""
    #define LIMIT 12
    typedef enum { LOW, HIGH = 5 } level;
    typedef struct { int x, y; } point;
    struct node { int value; struct node *next; };
    struct text { int length; char data[]; };
    typedef union { double number; int *pointer; } either;
    typedef struct { int quot, rem; } div_t;
    double fabs(double); double cos(double);
    void *malloc(size_t); void free(void *); div_t div(int, int);
    void qsort(void *, size_t, size_t, int (*)(int *, int *));
""")
ffi.cdef("struct tight { char a; int b; };", packed=True)
libc, libm = ffi.dlopen(LIBC if sys.platform == "win32" else None), ffi.dlopen(LIBM)


@travels((12, 5, 5, 2.0, 1.0))
def constants_packing_and_functions():
    fabs, cos = libm.fabs, libm.cos
    return lambda: (libc.LIMIT, libc.HIGH, ffi.sizeof("struct tight"), fabs(-2), cos(0))


@travels(8)
def included_declarations():
    outer = cffi.FFI()
    outer.include(ffi)
    outer.cdef("typedef struct { point *at; } place;")
    point = ffi.new("point *", [3, 5])
    place = outer.new("place *", [point])
    return lambda: place.at.x + point.y


@travels(([1, 2, 3], [0.5, 1.5], (3, 4), b"hello", 7, 2.5, True, (3, 1)))
def owned_data():
    numbers, fixed, point = (
        ffi.new("int[]", [1, 2, 3]),
        ffi.new("double[2]", [0.5, 1.5]),
        ffi.new("point *", [3, 4]),
    )
    text, number, real, null = (
        ffi.new("struct text *", [5, b"hello"]),
        ffi.cast("int", 7),
        ffi.cast("float", 2.5),
        ffi.NULL,
    )
    returned = libc.div(7, 2)
    return lambda: (
        *(list(numbers), list(fixed), (point.x, point.y), ffi.string(text.data)),
        *(int(number), float(real), null == ffi.NULL, (returned.quot, returned.rem)),
    )


@travels(([1, 20, 30], 9, 4.0))
def pointers_slices_and_views_still_alias():
    numbers, points, values = ffi.new("int[]", [1, 2, 3]), ffi.new("point[2]"), np.zeros(2)
    second, tail, point, view = numbers + 1, numbers[2:3], points[1], ffi.from_buffer("double[]", values)

    def write():
        second[0], tail[0], point.y, view[1] = 20, 30, 9, 4
        return list(numbers), points[1].y, values[1]

    return write


@travels((2, True))
def ring():
    a, b = ffi.new("struct node *", [1]), ffi.new("struct node *", [2])
    a.next, b.next = b, a
    return lambda: (a.next.value, b.next == a)


@travels((3, "B", 3))
def type_that_has_outlived_its_ffi():
    brief = cffi.FFI()
    brief.cdef("struct orphan { char c; struct orphan *next; enum { A, B } e; int n; };")
    orphan = brief.new("struct orphan *", {"n": 3, "e": 1})
    orphan.next = orphan
    del brief
    gc.collect()
    return lambda: (orphan.n, ffi.typeof(orphan).item.fields[2][1].type.elements[orphan.e], orphan.next.n)


@travels(1.5)
def number_in_a_union():
    either = ffi.new("either *", {"number": 1.5})
    return lambda: either.number


@ffi.callback("int(int *, int *)")
def descending(a, b):
    return b[0] - a[0]


@travels(([3, 2, 1], -4, {"k": 1}))
def callbacks_and_handles():
    failing = ffi.callback("int(int)", lambda x: 1 // x, error=-4, onerror=lambda *_: None)
    handle = ffi.new_handle({"k": 1})

    def use():
        numbers = ffi.new("int[]", [2, 1, 3])
        libc.qsort(numbers, 3, 4, descending)
        return list(numbers), failing(0), ffi.from_handle(handle)

    return use


@travels((6, 3.0))
def out_of_line_module():
    import os
    import sys

    builder = cffi.FFI()
    builder.cdef("double fabs(double); struct pair { int a, b; };")
    builder.set_source("declared", None)
    builder.emit_python_code("declared.py")
    sys.path.append(os.getcwd())
    from declared import ffi

    lib, pair = ffi.dlopen(LIBM), ffi.new("struct pair *", [2, 3])
    return lambda: (pair.a * pair.b, lib.fabs(-3))


@travels(2.0)
def low_level_callable():
    from scipy.integrate import quad

    integrand = scipy.LowLevelCallable(libm.fabs)
    return lambda: round(quad(integrand, 0, 2)[0], 6)


@refused("does not own")
def opaque_pointer():
    return libc.malloc(8)


@refused(".next")
def opaque_field():
    return ffi.new("struct node *", [1, libc.malloc(16)])


@refused("destructor")
def pointer_with_a_destructor():
    return ffi.gc(libc.malloc(8), libc.free)


@refused("has been closed")
def closed_library():
    library = ffi.dlopen(LIBM)
    ffi.dlclose(library)
    return library


send()

"""Makes the `.ctypes` pointer of a Numba `cfunc` hold that `cfunc`, so that it can travel as one.

A `cfunc`'s machine code outlives it, so programs often keep only the pointer.
"""

import functools
import sys
from typing import Any


def watch() -> None:
    cached = getattr(getattr(sys.modules["numba.core.ccallback"], "CFunc", None), "ctypes", None)
    if not isinstance(cached, functools.cached_property):
        return
    make = cached.func

    @functools.wraps(make)
    def pointer_that_holds_its_cfunc(cfunc: Any) -> Any:
        pointer = make(cfunc)
        pointer._farcall_cfunc = cfunc
        return pointer

    cached.func = pointer_that_holds_its_cfunc

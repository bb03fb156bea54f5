"""Calls into Windows itself."""

import contextlib
import ctypes
import functools
import sys
from collections.abc import Iterator
from typing import Any

assert sys.platform == "win32"

# Not `ctypes.windll`, whose functions a task may have given other types.
_kernel32 = ctypes.WinDLL("kernel32", use_last_error=True)


@functools.cache
def _function(name: str, result: Any) -> Any:
    function = _kernel32[name]
    function.restype = result
    return function


def call(name: str, *args: Any, result: Any = ctypes.c_int) -> Any:
    """A function of kernel32 that gives 0 when it fails. Whole numbers are passed at the width of a pointer."""
    if answer := _function(name, result)(*[ctypes.c_void_p(a) if isinstance(a, int) else a for a in args]):
        return answer
    raise ctypes.WinError(ctypes.get_last_error())


def handle_from(name: str, *args: Any) -> int:
    return int(call(name, *args, result=ctypes.c_void_p))


def filled(name: str, first: Any, record: Any) -> Any:
    """For the functions that take a record and its size."""
    call(name, first, ctypes.byref(record), ctypes.sizeof(record))
    return record


@contextlib.contextmanager
def closing(handle: int) -> Iterator[int]:
    try:
        yield handle
    finally:
        call("CloseHandle", handle)

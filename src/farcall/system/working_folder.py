"""This module tells the process's working folder, and whether that has changed."""

import ctypes
import functools
import os
import sys
from collections.abc import Callable

# `os.getcwd` lets go of the interpreter. In a loop of `submit`, two threads would then take turns at every call.
_getcwd = ctypes.PyDLL("ucrtbase")._wgetcwd if sys.platform == "win32" else ctypes.PyDLL(None).getcwd
_make_buffer = ctypes.create_unicode_buffer if sys.platform == "win32" else ctypes.create_string_buffer
_getcwd.restype = ctypes.c_wchar_p if sys.platform == "win32" else ctypes.c_char_p


def working_folder() -> str | None:
    """Return the working folder, or None if it has been removed."""
    try:
        return os.getcwd()
    except FileNotFoundError:
        return None


def working_folder_reader() -> Callable[[], object]:
    """Return a function for a hot loop, whose answer changes when the working folder does."""
    # A longer path does not fit and gives None, which is a change too.
    buffer = _make_buffer(4 * len(working_folder() or "") + 4096)
    return functools.partial(_getcwd, buffer, ctypes.c_size_t(len(buffer)))

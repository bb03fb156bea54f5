"""The DLLs of this process. A DLL's handle is the address at which it starts."""

import contextlib
import ctypes
import functools
import struct
import sys

assert sys.platform == "win32"

from .calls import call, filled  # noqa: E402

_BY_ADDRESS_WITHOUT_A_REFERENCE = 0x4 | 0x2
_COMMITTED, _WRITABLE = 0x1000, 0x4 | 0x8 | 0x40 | 0x80
_LONGEST_PATH = 32768


def handle_at(address: int) -> int | None:
    handle = ctypes.c_void_p()
    with contextlib.suppress(OSError):
        call("GetModuleHandleExW", _BY_ADDRESS_WITHOUT_A_REFERENCE, address, ctypes.byref(handle))
    return handle.value if address else None


def path_of(handle: int) -> str:
    path = ctypes.create_unicode_buffer(_LONGEST_PATH)
    call("GetModuleFileNameW", handle, path, len(path))
    return path.value


def is_writable(address: int) -> bool | None:
    """None if nothing is at that address."""
    with contextlib.suppress(OSError):
        state, access = filled("VirtualQuery", address, (ctypes.c_uint32 * 12)())[8:10]
        if state == _COMMITTED:
            return bool(access & _WRITABLE)
    return None


@functools.lru_cache(64)
def exported(handle: int, path: str) -> dict[int, str]:
    """Names by address, from the export table of a 64-bit image. With `path`, a handle that is used again is new."""

    def numbers(layout: str, offset: int) -> tuple[int, ...]:
        return struct.unpack(layout, ctypes.string_at(handle + offset, struct.calcsize(layout)))

    (table,) = numbers("<136xI", *numbers("<I", 0x3C))
    if not table:
        return {}
    functions, named, addresses_at, names_at, positions_at = numbers("<20x5I", table)
    addresses = numbers(f"<{functions}I", addresses_at)
    pairs = zip(numbers(f"<{named}H", positions_at), numbers(f"<{named}I", names_at), strict=True)
    return {handle + addresses[position]: ctypes.string_at(handle + name).decode() for position, name in pairs}

"""Asks the dynamic loader and the kernel about this process's memory. Where they do not say, the answer is None."""

import ctypes
import functools
import mmap
import os
import struct
import sys
from typing import Any, NamedTuple

if sys.platform == "win32":
    from ...system.windows import libraries as dlls

_RTLD_DI_LINKMAP = 2
_SHT_DYNSYM, _STT_FUNC, _STT_GNU_IFUNC, _STB_GLOBAL = 11, 2, 10, 1


class Mapping(NamedTuple):
    """The region of the process's memory that holds an address, and the file that is mapped there, if any."""

    writable: bool
    path: str
    deleted: bool


class Image(NamedTuple):
    """A loaded library. The path of the running program is empty."""

    path: str
    base: int
    inside: int  # Any address in it.


class _AddressInfo(ctypes.Structure):
    """The `Dl_info` that `dladdr` fills in."""

    _fields_ = (
        ("file", ctypes.c_char_p),
        ("base", ctypes.c_size_t),
        ("symbol", ctypes.c_char_p),
        ("address", ctypes.c_size_t),
    )


class _LinkMap(ctypes.Structure):
    """The start of the loader's `link_map`, an entry in its list of open libraries."""

    _fields_ = (
        ("base", ctypes.c_size_t),
        ("name", ctypes.c_char_p),
        ("dynamic", ctypes.c_size_t),
        ("next", ctypes.c_size_t),
    )


@functools.cache
def program() -> Any:
    return ctypes.CDLL(None) if os.name == "posix" else ctypes.pythonapi


@functools.cache
def _dl(name: str) -> Any:
    if os.name != "posix":
        return None
    if sys.platform == "linux" and not hasattr(program(), name):
        return ctypes.CDLL("libdl.so.2")[name]
    return getattr(program(), name, None)


def mapping_at(address: int) -> Mapping | None:
    if sys.platform == "win32":
        return None if (writable := dlls.is_writable(address)) is None else Mapping(writable, "", False)
    try:
        with open("/proc/self/maps", errors="surrogateescape") as lines:
            for line in lines:
                span, access, *rest = line.rstrip("\n").split(maxsplit=5)
                start, end = span.split("-")
                if int(start, 16) <= address < int(end, 16):
                    path = rest[3] if len(rest) > 3 else ""
                    return Mapping("w" in access, path.removesuffix(" (deleted)"), path.endswith(" (deleted)"))
    except OSError:
        pass
    return None


def may_be_address(value: int) -> bool:
    return sys.platform not in ("linux", "win32") or mapping_at(value) is not None


def _absolute(path: str, inside: int) -> str:
    # A relative path was relative to the working folder of the time.
    if path and not os.path.isabs(path) and (mapping := mapping_at(inside)):
        return mapping.path
    return path


def images() -> dict[int, Image] | None:
    """Every open library, by its handle."""
    link = ctypes.c_size_t()
    if not _dl("dlinfo") or _dl("dlinfo")(ctypes.c_void_p(program()._handle), _RTLD_DI_LINKMAP, ctypes.byref(link)):
        return None
    found: dict[int, Image] = {}
    handle = link.value
    while handle:
        entry = _LinkMap.from_address(handle)
        path = os.fsdecode(entry.name or b"") if found else ""
        found[handle] = Image(path, entry.base, entry.dynamic)
        handle = entry.next
    return found


def image_of(handle: int, name: str | None) -> Image | None:
    """The library behind a handle, or None if the handle has been closed."""
    if sys.platform == "win32":
        found = image_at(handle)
        return found and found[0]._replace(path="" if handle == program()._handle else found[0].path)
    if (known := images()) is None:
        return Image(name or "", 0, 0)
    image = known.get(handle)
    return image and image._replace(path=_absolute(image.path, image.inside))


def image_at(address: int) -> tuple[Image, str | None] | None:
    """The library that holds an address, and the symbol that starts exactly there."""
    if sys.platform == "win32":
        if not (handle := dlls.handle_at(address)):
            return None
        return Image(path := dlls.path_of(handle), handle, address), dlls.exported(handle, path).get(address)
    info = _AddressInfo()
    if not _dl("dladdr") or not _dl("dladdr")(ctypes.c_void_p(address), ctypes.byref(info)):
        return None
    symbol = os.fsdecode(info.symbol) if info.symbol and info.address == address else None
    return Image(_absolute(os.fsdecode(info.file or b""), address), info.base, address), symbol


def already_open(path: str | None) -> int | None:
    try:
        return int((ctypes.CDLL(path, getattr(os, "RTLD_NOLOAD", 0)) if path else program())._handle)
    except OSError:
        return None


def symbol_address(handle: int, symbol: str) -> int | None:
    if _dl("dlsym") is None:
        function = getattr(ctypes.CDLL("", handle=handle), symbol, None)
        return function and ctypes.c_void_p.from_buffer(function).value
    address: int | None = _dlsym()(handle, os.fsencode(symbol))
    return address


@functools.cache
def _dlsym() -> Any:
    prototype = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p, ctypes.c_char_p)
    return prototype.from_buffer_copy(_dl("dlsym"))


@functools.lru_cache(maxsize=64)
def exported_functions(path: str) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """A 64-bit ELF file's indirect functions, which `dladdr` cannot name, and a few of its ordinary ones."""
    indirect: list[str] = []
    ordinary: list[str] = []
    try:
        with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            if data[:5] != b"\x7fELF\x02":
                return (), ()
            table, entry_size, count = struct.unpack_from("=40xQ10xHH", data)
            sections = [struct.unpack_from("=4xI16xQQI", data, table + k * entry_size) for k in range(count)]
            for kind, start, size, strings in sections:
                if kind != _SHT_DYNSYM:
                    continue
                for name, info, section in struct.iter_unpack("=IBxH16x", data[start : start + size]):
                    is_indirect = info & 15 == _STT_GNU_IFUNC
                    if section and (is_indirect or (info == _STB_GLOBAL << 4 | _STT_FUNC and len(ordinary) < 8)):
                        name += sections[strings][1]
                        text = os.fsdecode(data[name : data.find(b"\0", name)])
                        (indirect if is_indirect else ordinary).append(text)
    except (OSError, ValueError, IndexError, struct.error):
        return (), ()
    # Public names first: they are the ones that another version of the library also has.
    return tuple(sorted(indirect, key=lambda name: (name.startswith("_"), len(name), name))), tuple(ordinary)

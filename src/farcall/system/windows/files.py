"""Files on Windows, where one that is open keeps its name, and a lock keeps others from reading."""

import contextlib
import ctypes
import os
import shutil
import sys
import tempfile
import time
from pathlib import Path
from typing import IO, Any

assert sys.platform == "win32"

import _winapi  # noqa: E402
import msvcrt  # noqa: E402

from .calls import call, closing  # noqa: E402

_SHARE_ALL, _READ_ATTRIBUTES, _MAY_BE_A_FOLDER = 7, 0x80, 0x02000000
_FAIL_IMMEDIATELY, _EXCLUSIVE = 1, 2
_LOCK_VIOLATION, _END_OF_FILE = 33, 38
_DRIVE_REMOTE = 4
# Far beyond any content.
_LOCKED_BYTE = 1 << 62
_TICKS_BEFORE_1970 = 116_444_736_000_000_000
_BUSY_SECONDS = 2


def _at(offset: int) -> Any:
    """An OVERLAPPED record."""
    return (ctypes.c_uint64 * 4)(0, 0, offset, 0)


def _open(path: str | os.PathLike[str], access: int, flags: int = 0) -> int:
    try:
        return _winapi.CreateFile(os.fspath(path), access, _SHARE_ALL, 0, _winapi.OPEN_EXISTING, flags, 0)
    except OSError as error:
        error.filename = os.fspath(path)
        raise


def open_to_read(path: str | os.PathLike[str]) -> int:
    return msvcrt.open_osfhandle(_open(path, _winapi.GENERIC_READ), os.O_RDONLY | os.O_NOINHERIT)


def _transfer(name: str, fd: int, address: Any, size: int, offset: int) -> int:
    count = ctypes.c_uint32()
    try:
        call(name, msvcrt.get_osfhandle(fd), address, min(size, 1 << 30), ctypes.byref(count), _at(offset))
    except OSError as error:
        if error.winerror != _END_OF_FILE:
            raise
    return count.value


def read_into(fd: int, view: memoryview, offset: int) -> int:
    return _transfer("ReadFile", fd, (ctypes.c_char * len(view)).from_buffer(view), len(view), offset)


def write_at(fd: int, view: memoryview, offset: int) -> int:
    part = bytes(view[: 1 << 20])
    return _transfer("WriteFile", fd, part, len(part), offset)


def unlink(path: str | os.PathLike[str]) -> None:
    try:
        os.unlink(path)
    except PermissionError:  # One that is mapped can only be marked, to go with its last user.
        os.close(os.open(path, os.O_RDONLY | os.O_TEMPORARY))


def replace(source: str | os.PathLike[str], target: str | os.PathLike[str]) -> None:
    deadline = time.monotonic() + _BUSY_SECONDS
    while time.monotonic() < deadline:
        with contextlib.suppress(PermissionError):  # A reader or a virus scanner has one of them open.
            return os.replace(source, target)
        time.sleep(0.01)
    os.replace(source, target)


def link(source: str | os.PathLike[str], target: str | os.PathLike[str]) -> None:
    """Give a file a second path, by a hard link or a copy. A symbolic link would need a privilege."""
    try:
        os.link(source, target)
    except FileExistsError:
        raise
    except OSError:
        shutil.copyfile(source, draft := f"{os.fspath(target)}.{os.urandom(6).hex()}.part")
        replace(draft, target)


def nameless_file(folder: str | os.PathLike[str]) -> IO[bytes]:
    # Beside the folder, which could not be removed with the file in it.
    return tempfile.TemporaryFile(prefix="farcall.", dir=os.path.dirname(folder), buffering=0)


memory_file = nameless_file


def take_away(path: Path) -> int:
    with open(path, "rb") as original, nameless_file(path.parent) as copy:
        shutil.copyfileobj(original, copy)
        return os.dup(copy.fileno())


def sync(path: str | os.PathLike[str]) -> None:
    if not os.path.isdir(path):  # NTFS logs changes of names itself.
        with closing(_open(path, _winapi.GENERIC_WRITE)) as handle:
            call("FlushFileBuffers", handle)


def status_of(file: str | os.PathLike[str] | int) -> os.stat_result:
    """Return `os.stat`, with the time of the last change as `st_ctime`. Python's own is the time of creation here."""
    status, times = os.stat(file), (ctypes.c_int64 * 5)()
    with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
        if isinstance(file, int):
            handle = msvcrt.get_osfhandle(file)
        else:
            handle = stack.enter_context(closing(_open(file, _READ_ATTRIBUTES, _MAY_BE_A_FOLDER)))
        call("GetFileInformationByHandleEx", handle, 0, times, ctypes.sizeof(times))
    changed = (times[3] - _TICKS_BEFORE_1970) * 100 if times[3] else status.st_mtime_ns  # FAT has none.
    reduced: Any = status.__reduce__()
    return os.stat_result(reduced[1][0], {**reduced[1][1], "st_ctime": changed / 1e9, "st_ctime_ns": changed})


def path_of_open_file(fd: int) -> str:
    path = ctypes.create_unicode_buffer(1 << 15)
    with contextlib.suppress(OSError):
        call("GetFinalPathNameByHandleW", msvcrt.get_osfhandle(fd), path, len(path), 0)
    return path.value.replace("\\\\?\\UNC\\", "\\\\").removeprefix("\\\\?\\")


def is_on_network(path: Path) -> bool:
    drive = path.drive.removeprefix("\\\\?\\")
    return not drive.endswith(":") or call("GetDriveTypeW", f"{drive}\\") == _DRIVE_REMOTE


def is_own(status: os.stat_result) -> bool:
    return True  # Access lists decide who may write.


def lock(fd: int, *, shared: bool = False, wait: bool = False) -> bool:
    flags = (0 if shared else _EXCLUSIVE) | (0 if wait else _FAIL_IMMEDIATELY)
    try:
        call("LockFileEx", msvcrt.get_osfhandle(fd), flags, 0, 1, 0, _at(_LOCKED_BYTE))
    except OSError as error:
        if error.winerror != _LOCK_VIOLATION:
            raise
        return False
    return True


def lock_for_this_process(fd: int) -> bool:
    for _ in range(20):  # `is_locked` holds it for a moment.
        if lock(fd):
            return True
        time.sleep(0.01)
    return False


def is_locked(fd: int) -> bool:
    if not lock(fd, shared=True):
        return True
    call("UnlockFileEx", msvcrt.get_osfhandle(fd), 0, 1, 0, _at(_LOCKED_BYTE))
    return False

"""Reading and writing files, and large buffers a slice at a time."""

import contextlib
import errno
import mmap
import os
import pickle
import shutil
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO, Literal

from . import disk

# One huge write makes Linux cache the file in huge pages, which a virtual machine supplies several times more slowly.
_WRITE = 256 << 10
_WORTH_MAPPING, _WORTH_HUGE_PAGES = 2 << 20, 4 << 20
_MADV_HUGEPAGE = 14  # A Python that was built for old systems lacks the name.
PART_SIZE = 8 << 20
# What a file server answers when it hiccups, and the pauses after which to ask it again.
_PASSING_ERRORS = (errno.EIO, errno.ESTALE, errno.ETIMEDOUT)
_RETRY_PAUSES = (0.05, 0.5, 2, 8)


def open_patiently(path: "str | os.PathLike[str]", mode: Literal["rb", "wb"]) -> Any:
    """Open a file that may be on a file server, which now and then fails a call that it would not fail again."""
    for pause in _RETRY_PAUSES:
        try:
            return open(path, mode)
        except OSError as error:
            if error.errno not in _PASSING_ERRORS:
                raise
        time.sleep(pause)
    return open(path, mode)


def size_of(buffers: Sequence[Any]) -> int:
    return sum([memoryview(buffer).nbytes for buffer in buffers])


def slices(parts: Iterable[Any], size: int) -> Iterator[memoryview]:
    for part in parts:
        view = pickle.PickleBuffer(part).raw()
        for start in range(0, len(view), size):
            yield view[start : start + size]


def write_parts(file: BinaryIO, parts: Iterable[Any]) -> None:
    file.writelines(slices(parts, _WRITE))


def read_parts(path: "str | os.PathLike[str]", size: int = PART_SIZE) -> Iterator[bytes]:
    """A file in parts of at most `size` bytes. An empty file has one, empty part."""
    with open(path, "rb") as file:
        yield file.read(size)
        while part := file.read(size):
            yield part


def map_file(path: str) -> Any:
    """A private, writable view of a file: pages are shared until they are changed."""
    with contextlib.suppress(OSError):  # Each map holds a descriptor, and they can run out.
        if os.path.getsize(path) >= _WORTH_MAPPING:
            with open(path, "rb") as file:
                return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    return read_file(path)


def read_file(path: "str | os.PathLike[str]") -> bytearray:
    with open_patiently(path, "rb") as file:
        data = _room_for(os.fstat(file.fileno()).st_size)
        del data[file.readinto(data) :]
    return data


def _room_for(size: int) -> bytearray:
    """Return a buffer to read into. A large one is not cleared and has huge pages, so it fills three times as fast."""
    if size < _WORTH_HUGE_PAGES or sys.platform != "linux":
        return bytearray(size)
    import ctypes  # Slow to import

    signature = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_char_p, ctypes.c_ssize_t)
    data: bytearray = signature(("PyByteArray_FromStringAndSize", ctypes.pythonapi))(None, size)
    start = ctypes.addressof(ctypes.c_char.from_buffer(data))
    skipped = -start % mmap.PAGESIZE
    ctypes.CDLL(None).madvise(ctypes.c_void_p(start + skipped), ctypes.c_size_t(size - skipped), _MADV_HUGEPAGE)
    return data


@contextlib.contextmanager
def atomic_write(path: disk.AnyPath, *, stem: disk.AnyPath | None = None) -> Iterator[Path]:
    """Give the block a fresh path at which to make a file, and then rename that draft to `path`.

    A reader finds the old file or the whole new one, and a block that raises leaves nothing behind. The draft is
    called `STEM.RANDOM.part`. The stem is `path` unless another is given, which must be on the same file system.
    """
    draft = f"{os.fspath(stem or path)}.{os.urandom(6).hex()}.part"
    try:
        yield Path(draft)
        disk.replace(draft, path)
    finally:
        remove(draft)  # Renaming a hard link onto another link to the same file succeeds, and leaves both.


def publish(path: disk.AnyPath, parts: Iterable[Any]) -> None:
    """Write buffers to a file, so that nobody sees part of it."""
    with atomic_write(path) as draft, open_patiently(draft, "wb") as file:
        write_parts(file, parts)


def link_or_copy(source: disk.AnyPath, target: disk.AnyPath) -> None:
    """Make a new file with the content of `source`: a hard link where the file system allows one, or else a copy."""
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)


def remove(path: "str | os.PathLike[str]") -> None:
    with contextlib.suppress(OSError):
        disk.unlink(path)


def is_the_users(path: "str | os.PathLike[str]") -> bool:
    return disk.is_own(os.stat(path))

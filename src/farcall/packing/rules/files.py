"""Rules for files that are open for reading, which are opened again on the receiver at the same position.

Each layer (text, decompression, buffer, descriptor) is rebuilt on the next. A file that is open for writing is refused.
"""

import gc
import io
import os
import stat
import sys
import tempfile
from _io import FileIO as _FileIO  # While files are watched, `io.FileIO` is a stand-in.
from typing import Any

from ...errors import PackError
from ...system.disk import read_at
from ..registry import Rule
from ..same_file import ContentStamp, path_of, require_same, stamp

_STREAMS = ("stdout", "stderr", "__stdout__", "__stderr__")
# The attribute under which each keeps its compressed file.
_DECOMPRESSORS = {"gzip.GzipFile": "fileobj", "bz2.BZ2File": "_fp", "lzma.LZMAFile": "_fp"}
_CHUNK = 1 << 20
_LARGEST_DELETED = 256 << 20


def rule_for(cls: type) -> Rule | None:
    return None if issubclass(cls, io.BytesIO | io.StringIO) or not issubclass(cls, io.IOBase) else _reduce_file


def installed_rule_for(cls: type) -> Rule | None:
    """Leave text files to cloudpickle, which sends their content and so needs no shared disk."""
    return _reduce_file if cls in _LAYERS and cls is not io.TextIOWrapper else None


def _reduce_file(file: Any) -> Any:
    for name in _STREAMS:
        stream = getattr(sys, name)
        if file is stream:
            return getattr, (sys, name)
        if file is getattr(stream, "buffer", None):
            return getattr, (stream, "buffer")
    cls = type(file)
    reduce = _reduce_decompressor if f"{cls.__module__}.{cls.__name__}" in _DECOMPRESSORS else _LAYERS.get(cls)
    if reduce is None:
        return NotImplemented
    if file.closed:
        if cls not in _LAYERS:
            raise PackError("the file is closed", "Send its path, or drop it first: del obj.file")
        return open_closed, (getattr(file, "name", None), getattr(file, "mode", "rb"), *_layering(file))
    if getattr(file, "name", None) == os.devnull and cls in _LAYERS:
        return open_nothing, (getattr(file, "mode", "r"), *_layering(file))
    name = f"the file {file.name!r}" if hasattr(file, "name") else "the file"
    if file.writable() and not isinstance(getattr(file, "buffer", None), io.BytesIO):
        raise PackError(
            f"{name} is open for writing, and two writers would overwrite each other",
            ('To read it, open it in mode "r". ' if file.readable() else "")
            + 'Return the data from the task, or open a file there: out = farcall.per_worker(open, path, "a")',
        )
    if not file.seekable() or file is sys.stdin:
        raise PackError(
            f"{name} is a pipe, socket or terminal that is open in this process only",
            "Read it here and send the data: data = source.read()",
        )
    return reduce(file)


def _layering(file: Any) -> tuple[int, str | None]:
    return 0 if type(file) is _FileIO else -1, getattr(file, "encoding", None)


def open_nothing(mode: str, buffering: int, encoding: str | None) -> Any:
    return open(os.devnull, mode.replace("x", "w"), buffering, encoding)


def open_closed(name: Any, mode: str, buffering: int, encoding: str | None) -> Any:
    with open_nothing(mode.replace("b", "") if encoding else mode, buffering, encoding) as file:
        buffer = getattr(file, "buffer", file)
        getattr(buffer, "raw", buffer).name = name
    return file


def _reduce_raw(file: io.FileIO) -> Any:
    status = os.fstat(file.fileno())
    if not status.st_nlink and stat.S_ISREG(status.st_mode) and status.st_size <= _LARGEST_DELETED:
        return open_content, (read_at(file.fileno(), status.st_size, 0), file.tell(), file.name)
    path = path_of(file.fileno(), file.name)
    return open_raw, (path, stamp(path), file.tell(), path if isinstance(file.name, int) else file.name)


def open_raw(path: str, expected: ContentStamp, offset: int, name: Any) -> io.FileIO:
    require_same(path, expected)
    file = io.FileIO(path)
    file.name = name
    file.seek(offset)
    return file


def open_content(content: bytes, offset: int, name: Any) -> io.FileIO:
    """Rebuild a file that had been deleted, as another that no path leads to."""
    with tempfile.NamedTemporaryFile() as copy:
        copy.write(content)
        copy.flush()
        file = io.FileIO(copy.name)
    file.name = name
    file.seek(offset)
    return file


def _reduce_buffered(file: Any) -> Any:
    return open_buffered, (file.raw, file.tell())


def open_buffered(raw: Any, offset: int) -> Any:
    file = io.BufferedReader(raw)
    file.seek(offset)
    return file


def _reduce_decompressor(file: Any) -> Any:
    cls = type(file)
    return open_decompressor, (
        cls,
        getattr(file, _DECOMPRESSORS[f"{cls.__module__}.{cls.__name__}"]),
        file.tell(),
    )


def open_decompressor(cls: Any, compressed: Any, offset: int) -> Any:
    compressed.seek(0)
    # Each is told to close the compressed file with itself, as when it is opened by name.
    if cls.__module__ == "gzip":
        file = cls(fileobj=compressed, mode="rb")
        file.myfileobj = compressed
    else:
        file = cls(compressed)
        file._closefp = True
    file.seek(offset)
    return file


def _reduce_text(file: Any) -> Any:
    position = _text_position(file)
    # `newline=` has no attribute. With no text pending, it is the only line ending that the file refers to.
    file.seek(0)
    endings = [part for part in gc.get_referents(file) if type(part) is str and part in ("", "\n", "\r", "\r\n")]
    file.seek(position)
    args = (file.buffer, file.encoding, file.errors, endings[0] if endings else None, position)
    return open_text, (*args, getattr(file, "mode", None))


def _text_position(file: Any) -> int:
    try:
        return int(file.tell())
    except OSError:
        pass
    # A loop over the lines has switched `tell` off, so count back from the end.
    left = _characters_left(file)
    file.seek(0)
    behind = _characters_left(file) - left
    file.seek(0)
    while behind > 0 and (text := file.read(min(behind, _CHUNK))):
        behind -= len(text)
    return int(file.tell())


def _characters_left(file: Any) -> int:
    return sum(map(len, iter(lambda: file.read(_CHUNK), "")))


def open_text(buffer: Any, encoding: str, errors: str, newline: str | None, position: int, mode: str | None) -> Any:
    file: Any = io.TextIOWrapper(buffer, encoding, errors, newline)
    if mode:
        file.mode = mode
    file.seek(position)
    return file


_LAYERS: dict[type, Rule] = {
    _FileIO: _reduce_raw,
    io.BufferedRandom: _reduce_buffered,
    io.BufferedReader: _reduce_buffered,
    io.BufferedWriter: _reduce_buffered,
    io.TextIOWrapper: _reduce_text,
}

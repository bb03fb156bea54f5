"""Checks that a path on the worker leads to the content that the sender had open.

An open file travels as its path. Another machine may have a different file there, which must be an error and not a
wrong result.
"""

import functools
import hashlib
import os
import stat

from ..errors import PackError, UnpackError
from ..system.disk import path_of_open_file
from .pickler import this_process

# Size, digest, and the time of the last change for a file too large to read whole.
ContentStamp = tuple[int, bytes, int | None]

_ALWAYS_READ = 1 << 20
_READ_WHOLE = 256 << 20
_SAMPLES, _SAMPLE_SIZE = 64, 1 << 16


def path_of(descriptor: int, name: object) -> str:
    """The absolute path of an open file, which may have been opened from another working folder."""
    opened = os.fstat(descriptor)
    if not stat.S_ISREG(opened.st_mode):
        raise PackError(
            "it is a pipe, socket or device that is open in this process only",
            "Read it here and send the data: data = source.read()",
        )
    candidates = [path_of_open_file(descriptor)]
    if isinstance(name, str | bytes | os.PathLike):
        candidates.insert(0, os.path.abspath(os.fsdecode(name)))
    for path in candidates:
        if os.path.exists(path) and os.path.samestat(opened, os.stat(path)):
            return path
    raise PackError(
        f"the file {name!r} has been deleted or replaced since it was opened",
        "Send its content instead: io.BytesIO(source.read())",
    )


def stamp(path: str) -> ContentStamp:
    status = os.stat(path)
    # Two quick writes can have one time, so only files that are costly to read are remembered.
    digest = _digest if status.st_size > _ALWAYS_READ else _digest.__wrapped__
    content = digest(path, status.st_size, (status.st_ino, status.st_mtime_ns, status.st_ctime_ns))
    return status.st_size, content, int(status.st_mtime) if status.st_size > _READ_WHOLE else None


@functools.lru_cache(maxsize=256)
def _digest(path: str, size: int, version: object) -> bytes:
    with open(path, "rb") as file:
        if size <= _READ_WHOLE:
            return hashlib.file_digest(file, "sha256").digest()
        digest = hashlib.sha256()
        for sample in range(_SAMPLES):
            file.seek((size - _SAMPLE_SIZE) * sample // (_SAMPLES - 1))
            digest.update(file.read(_SAMPLE_SIZE))
        return digest.digest()


def require_same(path: str, expected: ContentStamp) -> None:
    advice = "Keep it on a disk that the workers share, or send its content."
    try:
        found = stamp(path)
    except OSError as error:
        raise UnpackError(f"the file {path} cannot be read on {this_process()}: {error.strerror}. {advice}") from error
    if found != expected:
        raise UnpackError(f"the file {path} on {this_process()} differs from the one that was sent. {advice}")

"""Large buffers, a slice at a time."""

import pickle
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO

# One huge write makes Linux cache the file in huge pages, which a virtual machine supplies several times more slowly.
_WRITE = 256 << 10


def slices(parts: Iterable[Any], size: int) -> Iterator[memoryview]:
    for part in parts:
        view = pickle.PickleBuffer(part).raw()
        for start in range(0, len(view), size):
            yield view[start : start + size]


def write_parts(file: BinaryIO, parts: Iterable[Any]) -> None:
    file.writelines(slices(parts, _WRITE))

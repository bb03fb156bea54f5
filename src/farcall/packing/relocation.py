"""Records where the copies of the sender's files are in this process.

A payload names a file by the sender's path. `shipping/` says here where it has put each copy, and rebuild functions
ask.
"""

import contextlib
import os
from collections.abc import Iterator

# A file or folder of the sender -> its copy here.
_copies: dict[str, str] = {}


def relocate(original_path: str, copy_path: str) -> None:
    """Record that the sender's file or folder at `original_path` has a copy at `copy_path`."""
    _copies[os.path.normpath(original_path)] = copy_path


@contextlib.contextmanager
def for_a_while() -> Iterator[None]:
    """Forget afterwards what is relocated within."""
    before = dict(_copies)
    try:
        yield
    finally:
        _copies.clear()
        _copies.update(before)


def candidates(original_path: str) -> list[str]:
    """The places to look for a file of the sender: shipped copies first, then the path itself."""
    found = []
    head, below = os.path.normpath(original_path), list[str]()
    while _copies:
        if head in _copies and os.path.exists(copy := os.path.join(_copies[head], *below)):
            found.append(copy)
        head, name = os.path.split(head)
        if not name:
            break
        below.insert(0, name)
    return list(dict.fromkeys([*found, original_path]))

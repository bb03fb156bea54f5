"""Translates `Path`s in a process that works in a copy of the client's project.

The copy keeps the client's whole paths below one folder, its root. So `/home/me/study/a.txt` arrives as
`ROOT/home/me/study/a.txt`, and goes home under its own name again. A relative path means the same on both sides.
"""

import contextlib
import contextvars
import itertools
import os
import pickle
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

# Both are empty in any other process.
root = project = ""
# Until a `Path` has arrived, no task's arguments can hold one.
has_seen_paths = False
# Returns a path of the client's without its links.
resolve_at_home: Callable[[str], str] = str

_is_sending_home = contextvars.ContextVar("is_sending_home", default=False)


def is_in_project(path: str) -> bool:
    return bool(project) and f"{path}/".startswith(f"{project}/")


def is_in_copy(path: str) -> bool:
    return bool(root) and path.startswith(f"{root}/")


def in_copy(path: str) -> str:
    """Return where a path of the client's is here. One outside the project is this machine's own."""
    return root + path if is_in_project(path) and not is_in_copy(path) else path


def at_home(path: str) -> str:
    return path.removeprefix(root) if is_in_copy(path) else path


def needs_translating(data: Any) -> bool:
    """Return whether a pickle may hold an absolute `Path` in the project, and note whether it may hold any."""
    global has_seen_paths
    if not re.search(b"pathlib", data):
        return False
    has_seen_paths = True
    return bool(re.search(re.escape(os.path.basename(project).encode(errors="surrogatepass")), data))


def _arriving(path: str) -> str:
    """Return where a path of the client's is here, also if a link at home leads it into the project."""
    folder, name = os.path.split(path)
    if os.path.isabs(path) and not is_in_project(path) and not os.path.lexists(path):
        real = (
            resolve_at_home(path) if name == os.path.basename(project) else os.path.join(resolve_at_home(folder), name)
        )
        return in_copy(real) if is_in_project(real) else path
    return in_copy(path)


def load_in_copy(data: Any, buffers: Sequence[Any]) -> Any:
    from pathlib import Path, PosixPath  # Slow to import

    from .paths import load_with

    return load_with(PosixPath, lambda *parts: Path(_arriving(str(Path(*parts)))), data, buffers)


@contextlib.contextmanager
def sending_home() -> Iterator[None]:
    """Within, what is packed is for the client. Otherwise it may be for a process that a task starts here."""
    token = _is_sending_home.set(True)
    try:
        yield
    finally:
        _is_sending_home.reset(token)


def to_send(path: Any) -> Any:
    """Return the `Path` to pack in place of this one."""
    return type(path)(at_home(str(path))) if _is_sending_home.get() and is_in_copy(str(path)) else path


def text_at_home(text: str) -> str:
    """Return a text without the copy's root, which means nothing once its task has ended."""
    return text.replace(f"{root}/", "/") if root else text


def with_texts_at_home(pieces: list[Any]) -> list[Any]:
    """Return the pieces of a pickle in which every text is `text_at_home`. No pickler has a hook for texts."""
    pattern = re.compile(re.escape(root.encode(errors="surrogatepass")))
    if not any(map(pattern.search, pieces)):
        return pieces
    import pickletools

    data, parts = b"".join(pieces), list[bytes]()
    for (code, value, start), (_, _, stop) in itertools.pairwise(pickletools.genops(data)):
        if "UNICODE" in code.name and isinstance(value, str) and root in value:
            encoded = text_at_home(value).encode(errors="surrogatepass")
            parts += pickle.BINUNICODE8, len(encoded).to_bytes(8, "little"), encoded
        elif code.name != "FRAME":  # Frames are optional, and their lengths no longer hold.
            parts.append(data[start:stop])
    return [b"".join([*parts, pickle.STOP])]

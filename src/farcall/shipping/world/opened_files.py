"""Notes the files that a module reads on import, and gives a worker's import what the client's found in them.

The script may rewrite such a file, as in a sweep over a configuration, before a worker has imported the module. A small
file is then served from a copy, and any other change is an error.
"""

import contextlib
import functools
import os
import stat
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from ...errors import UnpackError
from ...packing.inspection.ownership import is_installed

# The modules whose `open` is replaced. An audit hook would see more, but would slow every later call of `id`.
_OPENERS = ("builtins", "io", "numpy.lib._datasource")
_OF_THE_SYSTEM = ("/proc/", "/sys/", "/dev/", "/etc/", "/run/")
# In bytes. The content of a larger file is neither kept nor compared.
_SMALL = 64 << 10
# In nanoseconds: how far the times of a file may lag behind the clock.
_TICK = 2_000_000_000

# Takes the path and the mode that `open` was given, and returns the path to open instead, if any.
_Redirect = Callable[[str, str], str | None]


class OpenedFile(NamedTuple):
    """Describes a file as an import found it. It travels as a plain tuple."""

    # Its full path, and the way to it from the module's folder, which is another on a worker that was sent the module.
    path: str
    from_module: str
    read_at: int
    # The inode of its folder, and its size and time of change.
    folder: int
    stamp: tuple[int, int]
    # Only for a small file. The content of a hidden one is not kept, since such files hold credentials.
    digest: bytes | None
    content: bytes | None


class OpenedFiles:
    """Gathers on the client the files that the import of one module reads. `namespace` has its globals."""

    def __init__(self, namespace: dict[str, Any]) -> None:
        self._namespace = namespace
        # By path, with None for a file that it has written.
        self._found: dict[str, OpenedFile | None] = {}

    def noticed(self) -> contextlib.AbstractContextManager[None]:
        return _intercepting(self._namespace, self._note)

    def only_read(self) -> list[OpenedFile]:
        """After the import. A file that it has changed is its own business."""
        return [file for file in self._found.values() if file and _stamp(file.path) == file.stamp]

    def _note(self, path: str, mode: str) -> None:
        if not _only_reads(mode):
            self._found[path] = None
        elif path not in self._found and not path.startswith(_OF_THE_SYSTEM) and not is_installed(path):
            with contextlib.suppress(OSError, ValueError):
                self._found[path] = self._as_it_is(path)

    def _as_it_is(self, path: str) -> OpenedFile | None:
        if not (stamp := _stamp(path)) or path.endswith(".py"):
            return None
        from_module = _from_module(path, self._namespace)
        content = _content(path) if stamp[0] <= _SMALL else None
        is_hidden = any(part.startswith(".") and part != ".." for part in from_module.split(os.sep))
        return OpenedFile(
            path=path,
            from_module=from_module,
            read_at=time.time_ns(),
            folder=os.stat(os.path.dirname(path)).st_ino,
            stamp=stamp,
            digest=None if content is None else _digest(content),
            content=None if is_hidden else content,
        )


@contextlib.contextmanager
def as_they_were(files: Sequence[OpenedFile], namespace: dict[str, Any]) -> Iterator[None]:
    """Around a worker's import of the module with these globals, which on the client has read `files`."""
    with contextlib.ExitStack() as copies:

        def redirect(path: str, mode: str) -> str | None:
            from_module = _from_module(path, namespace)
            file = next((each for each in files if path == each.path or from_module == each.from_module), None)
            if not file or not _only_reads(mode) or not _has_changed(file, path):
                return None
            if file.content is None:
                raise UnpackError(
                    f"the module {namespace['__name__']} reads {path} on import, and that file has changed since the "
                    "script imported it, so a task would not find the script's values.\nWrite the new content to "
                    "another file, reload the module after the change, or read the file in a function."
                )
            return _copy(file, copies)

        with _intercepting(namespace, redirect):
            yield


def _has_changed(file: OpenedFile, path: str) -> bool:
    """Another machine may have a file of its own at the path, and that is no change."""
    try:
        status = os.stat(path)
    except FileNotFoundError:
        return file.content is not None
    if file.digest and status.st_size == file.stamp[0] and _digest(_content(path)) == file.digest:
        return False
    if file.content is not None:
        return max(status.st_ctime_ns, status.st_mtime_ns) > file.read_at - _TICK
    is_the_clients = path == file.path and os.stat(os.path.dirname(path)).st_ino == file.folder
    return is_the_clients and (bool(file.digest) or _stamp(path) != file.stamp)


def _copy(file: OpenedFile, removal: contextlib.ExitStack) -> str:
    import tempfile  # Slow to import, and hardly ever needed.

    folder = removal.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
    path = os.path.join(folder, os.path.basename(file.path))
    with _OPEN(path, "wb") as copy:
        copy.write(file.content or b"")
    return path


_OPEN = open
# By thread: the globals of each module that is being imported, each with what to do when it opens a file.
_importing: dict[int, list[tuple[dict[str, Any], _Redirect]]] = {}
# By module in `_OPENERS`: its own `open`, and what is in its place.
_replaced: dict[str, tuple[Any, Any]] = {}
_lock = threading.RLock()


@contextlib.contextmanager
def _intercepting(namespace: dict[str, Any], redirect: _Redirect) -> Iterator[None]:
    thread = threading.get_ident()
    with _lock:
        _importing.setdefault(thread, []).append((namespace, redirect))
        for name in _OPENERS:
            if name not in _replaced and (original := getattr(sys.modules.get(name), "open", None)):
                _replaced[name] = original, _Open(original)
                vars(sys.modules[name])["open"] = _replaced[name][1]
    try:
        yield
    finally:
        with _lock:
            _importing[thread].pop()
            if not _importing[thread]:
                del _importing[thread]
            while _replaced and not _importing:
                name, (original, replacement) = _replaced.popitem()
                if sys.modules[name].open is replacement:
                    vars(sys.modules[name])["open"] = original


class _Open:
    """Stands in for `open`. A module may keep it, so like a built-in function it is no method, and pickles by name."""

    def __init__(self, original: Callable[..., Any]) -> None:
        self._original = original
        functools.update_wrapper(self, original)

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        imports = _importing.get(threading.get_ident())
        if imports and args and isinstance(args[0], str | os.PathLike) and innermost_module() is imports[-1][0]:
            mode = args[1] if len(args) > 1 else keywords.get("mode", "r")
            if other := imports[-1][1](os.path.abspath(os.fsdecode(args[0])), str(mode)):
                args = other, *args[1:]
        return self._original(*args, **keywords)

    def __reduce__(self) -> tuple[Any, ...]:
        return next, (iter([self._original]),)


def innermost_module() -> dict[str, Any] | None:
    """The globals of the innermost module that this thread is importing, which may be a library's.

    It is None while Python is looking for a module, since what the finders do is no module's doing.
    """
    frame: Any = sys._getframe(1)
    while frame and not (frame.f_code.co_name == "<module>" and frame.f_globals.get("__spec__")):
        if frame.f_code.co_filename == "<frozen importlib._bootstrap>":
            return None
        frame = frame.f_back
    return frame.f_globals if frame else None


def _only_reads(mode: str) -> bool:
    return set(mode) <= set("rbt")


def _from_module(path: str, namespace: dict[str, Any]) -> str:
    try:
        return os.path.relpath(path, os.path.dirname(str(namespace.get("__file__"))))
    except ValueError:  # It is on another drive.
        return path


def _stamp(path: str) -> tuple[int, int] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return (status.st_size, status.st_mtime_ns) if stat.S_ISREG(status.st_mode) else None


def _content(path: str) -> bytes:
    with _OPEN(path, "rb") as file:
        return file.read()


def _digest(content: bytes) -> bytes:
    import hashlib  # Slow to import, and most modules read no file.

    return hashlib.sha256(content).digest()

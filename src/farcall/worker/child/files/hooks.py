"""Stands in for the functions that reach files. An audit hook would see the same, but would slow every call of `id`."""

import functools
import glob
import io
import os
import pathlib
import shlex
import shutil
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from ....packing.hooks.on_import import when_imported
from ....packing.same_file import path_of
from .trail import Access, Trail

_MOST_WORDS = 1000


class _StandIn(staticmethod):  # type: ignore[type-arg]
    """Like the built-in function that it replaces, it is pickled by name, and does not become a method in a class."""

    def __get__(self, *_: object) -> Any:
        return self

    def __reduce__(self) -> str:
        return self.__name__


def install(trail: Trail) -> None:
    """Have `trail` told of each access just before it happens."""
    function: Any
    replaced: dict[Any, Callable[..., Any]] = {
        io.open: _watched_open(trail),
        os.open: _before(os.open, functools.partial(_os_open, trail)),
        os.mkdir: _before(os.mkdir, functools.partial(_mkdir, trail)),
        os.chdir: _before(os.chdir, lambda *_, **__: setattr(trail, "has_left", True)),
        os.system: _before(os.system, lambda command="": _run(trail, command, shell=True)),
    }
    for function in os.listdir, os.scandir:
        replaced[function] = _before(function, functools.partial(_list, trail))
    for function in os.remove, os.unlink:
        replaced[function] = _before(function, functools.partial(_remove, trail))
    for function in os.rename, os.replace:
        replaced[function] = _before(function, functools.partial(_rename, trail))
    for function in filter(None, [getattr(os, name, None) for name in ("posix_spawn", "posix_spawnp")]):
        replaced[function] = _before(function, lambda path, argv, *_, **__: _run(trail, argv, path))
    _replace_everywhere(replaced)
    io.FileIO = _watched_file_io(trail)  # type: ignore[misc,assignment]
    _watch_paths(trail)
    glob.iglob = _with_pattern(trail, glob.iglob, lambda pathname, **_: os.fsdecode(pathname))
    path: Any = pathlib.Path
    path.glob = _with_pattern(trail, path.glob, lambda _, pattern, **__: str(pattern))
    path.rglob = _with_pattern(trail, path.rglob, lambda _, pattern, **__: f"**{os.sep}{pattern}")

    def hook(module: str, owner: str, name: str, notice: Callable[..., object]) -> None:
        def now() -> None:
            holder = getattr(sys.modules[module], owner) if owner else sys.modules[module]
            setattr(holder, name, _before(getattr(holder, name), notice))

        when_imported(module, now)

    hook("subprocess", "Popen", "__init__", functools.partial(_popen, trail))
    hook("ctypes", "CDLL", "__init__", functools.partial(_load_library, trail))
    hook("importlib.machinery", "ExtensionFileLoader", "create_module", lambda _, spec: _read(trail, spec.origin))
    hook("sqlite3", "", "connect", functools.partial(_connect, trail))
    # It reads sources for tracebacks and warnings, on which no result depends.
    when_imported("tokenize", lambda: setattr(sys.modules["tokenize"], "_builtin_open", _OPEN))


_OPEN = io.open


def _replace_everywhere(replaced: dict[Any, Callable[..., Any]]) -> None:
    stand_ins = {id(original): _StandIn(function) for original, function in replaced.items()}
    for name, module in list(sys.modules.items()):
        space = vars(module) if type(module) is types.ModuleType and name != __name__ else {}
        space.update({key: stand_ins[id(value)] for key, value in list(space.items()) if id(value) in stand_ins})
    for able in os.supports_fd, os.supports_dir_fd:
        able.update([stand_ins[id(function)] for function in able if id(function) in stand_ins])


def _before(original: Callable[..., Any], notice: Callable[..., object]) -> Callable[..., Any]:
    @functools.wraps(original)
    def noticed(*args: Any, **keywords: Any) -> Any:
        try:  # noqa: SIM105
            notice(*args, **keywords)
        except Exception:  # The call itself will say what is wrong with it.
            pass
        return original(*args, **keywords)

    return noticed


def _watched_open(trail: Trail) -> Callable[..., Any]:
    """The one hook whose cost shows, so a file that is opened again takes a single lookup."""
    read, note, native_path = trail.read, trail.note, type(pathlib.Path())

    @functools.wraps(_OPEN)
    def watched(
        file: Any,
        mode: str = "r",
        buffering: int = -1,
        encoding: str | None = None,
        errors: str | None = None,
        newline: str | None = None,
        closefd: bool = True,
        opener: Any = None,
    ) -> Any:
        if type(file) is native_path:
            file = str(file)
        if type(file) is not str or mode not in _READING or trail.has_left:
            note(_access(str(mode)), file)
        elif file not in read:
            if file in trail.usual:
                read.add(file)
            else:
                note(Access.READ, file)
        return _OPEN(file, mode, buffering, encoding, errors, newline, closefd, opener)

    return watched


def _access(mode: str) -> Access:
    if "w" in mode or "x" in mode:
        return Access.WRITE
    return Access.UPDATE if "+" in mode else Access.APPEND if "a" in mode else Access.READ


_READING = frozenset({"r", "rb", "rt"})


def _watched_file_io(trail: Trail) -> type:
    real = io.FileIO

    class Alias(type):
        def __call__(cls, *args: Any, **keywords: Any) -> Any:
            make = real if cls is alias else super().__call__
            return _before(make, lambda file, mode="r", *_, **__: trail.note(_access(mode), file))(*args, **keywords)

        def __instancecheck__(cls, obj: object) -> bool:
            return isinstance(obj, real) if cls is alias else super().__instancecheck__(obj)

        def __subclasscheck__(cls, other: type) -> bool:
            return issubclass(other, real) if cls is alias else super().__subclasscheck__(other)

    # Subclasses may also have the abstract classes of `io` among their bases.
    kind = type("Alias", (Alias, type(io.IOBase)), {})
    alias: type = kind("FileIO", (real,), {"__module__": "io", "__doc__": real.__doc__})
    return alias


def _watch_paths(trail: Trail) -> None:
    """A library that asks a `Path` for its text is about to open it, perhaps in compiled code."""

    def __fspath__(path: pathlib.Path) -> str:
        text = str(path)
        caller = str(sys._getframe(1).f_globals.get("__name__")).partition(".")[0]
        if caller not in sys.stdlib_module_names and caller != "farcall":
            trail.note(Access.PASS_ON, text)
        return text

    pathlib.Path.__fspath__ = __fspath__  # type: ignore[method-assign,assignment]


def _with_pattern(trail: Trail, original: Callable[..., Any], pattern_of: Callable[..., str]) -> Any:
    """A glob depends only on the names that it could match."""

    def matches(found: Iterator[Any], pattern: str) -> Iterator[Any]:
        while True:
            outer, trail.thread.pattern = trail.thread.pattern, trail.thread.pattern or pattern
            try:
                match = next(found, None)
            finally:
                trail.thread.pattern = outer
            if match is None:
                return
            yield match

    @functools.wraps(original)
    def watched(*args: Any, **keywords: Any) -> Iterator[Any]:
        return matches(iter(original(*args, **keywords)), pattern_of(*args, **keywords))

    return watched


def _read(trail: Trail, path: Any) -> None:
    trail.note(Access.READ, path)


def _load_library(trail: Trail, _: object, name: Any = None, *__: object, **___: object) -> None:
    if os.sep in str(name):
        _read(trail, name)


def _os_open(trail: Trail, path: Any, flags: int, mode: int = 0, *, dir_fd: int | None = None) -> None:
    if dir_fd is not None:
        path = os.path.join(path_of(dir_fd, None), os.fsdecode(path))
    if flags & (os.O_TRUNC | os.O_EXCL):
        trail.note(Access.WRITE, path)
    elif flags & os.O_WRONLY:
        trail.note(Access.APPEND if flags & os.O_APPEND else Access.WRITE, path)
    elif not os.path.isdir(path):
        trail.note(Access.UPDATE if flags & os.O_RDWR else Access.READ, path)


def _list(trail: Trail, path: Any = None) -> None:
    # The import system lists each folder of `sys.path`.
    if not str(sys._getframe(2).f_globals.get("__name__")).startswith(("importlib", "_frozen_importlib")):
        trail.note(Access.LIST, os.curdir if path is None else path)


def _mkdir(trail: Trail, path: Any, mode: int = 0, *, dir_fd: int | None = None) -> None:
    if dir_fd is None:
        trail.note(Access.MAKE, path)


def _remove(trail: Trail, path: Any, *, dir_fd: int | None = None) -> None:
    if dir_fd is None:
        trail.note(Access.WRITE, path)


def _rename(trail: Trail, src: Any, dst: Any) -> None:
    trail.note(Access.WRITE, src)
    trail.note(Access.WRITE, dst)


def _connect(trail: Trail, database: Any, *_: object, **__: object) -> None:
    name = os.fsdecode(database)
    if name.startswith("file:"):
        from urllib.parse import unquote, urlsplit

        name = unquote(urlsplit(name).path)
    if name not in ("", ":memory:"):
        trail.note(Access.PASS_ON, name)


def _popen(
    trail: Trail, _: object, args: Any, bufsize: int = -1, executable: Any = None, *__: Any, **more: Any
) -> None:
    if not isinstance(args, Iterator):
        _run(trail, args, executable, more.get("cwd"), (more.get("env") or {}).get("PATH"), more.get("shell", False))


def _run(
    trail: Trail, command: Any, program: Any = None, cwd: Any = None, search: str | None = None, shell: bool = False
) -> None:
    """The program counts as read. Any other word may name a file that it reads or writes."""
    given = list(map(os.fsdecode, [command] if isinstance(command, str | bytes | os.PathLike) else command))
    words = [*_split(given[0]), *given[1:]] if shell and given else given
    if "-c" in words[:-1] and os.path.basename(words[0]).endswith("sh"):
        words, shell = [*words, *_split(words[words.index("-c") + 1])], True
    folder = "" if cwd is None else os.fsdecode(cwd)
    for word in [os.fsdecode(program)] if program else words[:_MOST_WORDS] if shell else words[:1]:
        if found := shutil.which(os.path.join(folder, word) if os.sep in word else word, path=search):
            trail.note(Access.READ, found)
    if folder:
        trail.note(Access.MENTION, folder)
    for before, word in zip(["", *words], words[:_MOST_WORDS], strict=False):
        if name := word.partition("=")[2] if "=" in word else word * (not word.startswith("-")):
            trail.note(Access.APPEND if before == ">>" else Access.MENTION, os.path.join(folder, name))


def _split(line: str) -> Iterable[str]:
    lexer = shlex.shlex(line, posix=True, punctuation_chars=True)
    lexer.whitespace_split = True
    try:
        return list(lexer)
    except ValueError:
        return line.split()

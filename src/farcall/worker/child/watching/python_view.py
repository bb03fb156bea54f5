"""The view of a task's files where the kernel gives none: Python's own audit events.

It misses compiled code and other programs, and so says of every task that it is blind.
"""

import contextlib
import os
import pathlib
import shutil
import sys
import threading
import urllib.parse
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from ....protocol.pipes import HALTED, HAS_CHANGED_INPUTS, SharedStatus
from ....system.call_hooks import call_before
from .commands import note_command
from .labels import PAUSED
from .opening import access_by_flags, access_by_mode
from .scope import Scope
from .trail import Access, Accesses, Trail
from .views import FileView

if TYPE_CHECKING:
    from .lookout import Lookout


class PythonView(FileView):
    """Notes the accesses that Python's audit events show. `reason` says why there is no better view."""

    def __init__(self, scope: Scope, reason: str, status: SharedStatus) -> None:
        super().__init__()
        self.blindness, self._status = reason, status
        self._trail, self._lock, self._pid = Trail(scope, self.announce, self._halt), threading.RLock(), os.getpid()
        handlers: dict[str, Callable[..., object]] = {
            "open": lambda path, mode, flags: self._note(
                access_by_flags(flags, 0o600 if mode is None else 0o666), path
            ),
            "os.listdir": self._list,
            "os.scandir": self._list,
            "os.mkdir": lambda path, mode, folder: self._note(access_by_mode(mode), path, folder, follows=False),
            "os.chmod": self._set_rights,
            "os.remove": self._remove,
            "os.rmdir": self._remove,
            "os.rename": self._rename,
            "os.symlink": lambda target, path, folder: self._note(Access.WRITE, path, folder, follows=False),
            "os.truncate": lambda path, size: self._note(Access.UPDATE, path),
            "os.system": lambda line: self._run(None, line),
            "os.posix_spawn": lambda program, words, _: self._run(program, words),
            "subprocess.Popen": lambda program, words, folder, _: self._run(program, words, folder),
            "ctypes.dlopen": lambda name: self._note(Access.READ, name) if os.sep in str(name) else None,
            "import": lambda module, path, *_: self._note(Access.READ, path),
            "sqlite3.connect": self._connect,
        }

        if lookout := scope.lookout:
            handlers["shutil.rmtree"] = lambda path, *_: self._look(lookout, Access.READ | Access.REMOVE, path)
            self._hear_of_lookups(lookout)

        def hear(event: str, arguments: tuple[Any, ...]) -> None:
            if event in handlers:
                self._handle(handlers[event], *arguments)

        sys.addaudithook(hear)
        self._watch_paths()

    def begin(self, folders: Sequence[str], overwritten: Sequence[str], may_outlive: bool) -> None:
        with self._lock:
            self._trail.begin(folders, overwritten, may_outlive)

    def mention(self, paths: Sequence[str], since: int | None) -> None:
        with self._lock:
            for path in paths:
                self._trail.mention(path, since)

    def take(self, *, is_final: bool) -> Accesses:
        with self._lock:
            if is_final:
                self.has_news[0] = 0
            return self._trail.take(is_final)

    def _halt(self, position: int) -> None:
        self._status[HAS_CHANGED_INPUTS] += self._trail.has_changed_inputs()
        self._status[HALTED] = position + 1
        os._exit(1)

    def _handle(self, handler: Callable[..., object], *arguments: Any) -> None:
        label = self.labels.of(threading.get_native_id())
        if label == PAUSED or os.getpid() != self._pid:
            return
        # If an argument is of no use here, the call itself will say what is wrong with it.
        with self._lock, self.labels.instead(PAUSED), contextlib.suppress(TypeError, ValueError, OSError):
            self._pattern = label
            handler(*arguments)

    def _absolute(self, path: Any) -> str:
        text = os.fsdecode(path)
        if not os.path.isabs(text):
            self._trail.note_working_folder()
        # Only Windows resolves .. by the spelling.
        return os.path.abspath(text) if sys.platform == "win32" else os.path.join(os.getcwd(), text)

    def _note(self, access: int, path: Any, folder: int | None = None, *, follows: bool = True) -> None:
        if folder in (None, -1):
            self._trail.note(access, self._absolute(path), follows=follows)

    def _hear_of_lookups(self, lookout: "Lookout") -> None:
        """Have the lookout told of the calls that only ask about a path, which are no audit events."""

        def hear(path: Any = None, *_: object, dir_fd: int | None = None, **__: object) -> None:
            if dir_fd is None:
                self._handle(self._look, lookout, Access.ASK, path)

        for name in "stat", "lstat", "access", "readlink", "chdir", "chmod", "utime", "link":
            call_before(os, name, hear)

    def _look(self, lookout: "Lookout", access: int, path: Any) -> None:
        lookout.before(access, os.path.join(os.getcwd(), os.fsdecode(path)), changes=access != Access.ASK)

    def _list(self, path: Any) -> None:
        if lookout := self._trail.scope.lookout:
            lookout.before_listing(self._absolute(path or os.curdir))
        self._trail.note_listing(self._absolute(path or os.curdir), self._pattern)

    def _set_rights(self, path: Any, mode: int, folder: int | None) -> None:
        if os.path.isfile(path):
            self._note(Access.PROBE | Access.RIGHTS | Access.UPDATE, path, folder)

    def _remove(self, path: Any, folder: int | None) -> None:
        self._note(Access.REMOVE, path, folder, follows=False)

    def _rename(self, source: Any, target: Any, source_folder: int | None, target_folder: int | None) -> None:
        self._note(Access.READ | Access.REMOVE, source, source_folder, follows=False)
        self._note(Access.WRITE | Access.MOVE, target, target_folder, follows=False)

    def _connect(self, database: Any) -> None:
        name = os.fsdecode(database)
        if name.startswith("file:"):
            name = urllib.parse.unquote(urllib.parse.urlsplit(name).path)
        if name not in ("", ":memory:"):
            self._note(Access.UPDATE, name)
            self._note(Access.UPDATE, f"{name}-wal")

    def _run(self, program: Any, command: Any, folder: Any = None) -> None:
        words = list(map(os.fsdecode, [command] if isinstance(command, str | bytes | os.PathLike) else command))
        place = self._absolute(folder or os.curdir)
        name = os.fsdecode(program or words[0])
        if found := shutil.which(os.path.join(place, name) if os.sep in name else name):
            self._note(Access.READ | Access.PROBE, found)
            self._trail.note_program(self._absolute(found))
        note_command(self._trail, [os.curdir, *words], place)

    def _watch_paths(self) -> None:
        def __fspath__(path: pathlib.Path) -> str:
            """A library that asks a `Path` for its text is about to open it, perhaps in compiled code."""
            caller = str(sys._getframe(1).f_globals.get("__name__")).partition(".")[0]
            if caller not in sys.stdlib_module_names and caller != "farcall":
                self._handle(lambda: self._trail.mention(self._absolute(str(path))))
            return str(path)

        pathlib.Path.__fspath__ = __fspath__  # type: ignore[method-assign,assignment]

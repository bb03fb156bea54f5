"""Translates each system call that the filter stops into a note on the trail."""

import fcntl
import os
import stat
import struct
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NoReturn

from ..commands import STARTS_ELSEWHERE, note_command
from ..labels import PAUSED, Labels
from ..opening import access_by_flags, access_by_mode
from ..trail import Access, Trail
from .import_listings import follows_an_import, may_be_for_an_import
from .kernel import AT_FDCWD, AT_SYMLINK_NOFOLLOW, LOCKING_COMMANDS, architecture
from .threads import TracedThread

if TYPE_CHECKING:
    from ..lookout import Lookout

# The child asks about this path to get the watcher's attention.
BELL = "/proc/farcall-bell"

# It is given the thread and the first five arguments of its call.
Handler = Callable[..., object]


class Calls:
    """Has a handler for each call, by name.

    `child` is the id of the process that runs tasks. `on_bell` answers it. `give_up` must stop the task, because what
    it is about to do cannot work under a tracer.
    """

    def __init__(
        self, trail: Trail, labels: Labels, child: int, on_bell: Callable[[], object], give_up: Callable[[], NoReturn]
    ) -> None:
        self._trail, self._labels, self._child, self._on_bell, self._give_up = trail, labels, child, on_bell, give_up
        here = AT_FDCWD
        self.handlers: dict[str, Handler] = {
            "openat": self._open,
            "open": lambda thread, path, flags, mode, *_: self._open(thread, here, path, flags, mode),
            "creat": lambda thread, path, *_: self._note(thread, Access.WRITE, here, path),
            "openat2": self._open_as_described,
            "newfstatat": lambda thread, folder, path, _, flags, *__: self._ask(thread, folder, path, flags),
            "statx": lambda thread, folder, path, flags, *_: self._ask(thread, folder, path, flags),
            "stat": lambda thread, path, *_: self._ask(thread, here, path, 0),
            "lstat": lambda thread, path, *_: self._ask(thread, here, path, AT_SYMLINK_NOFOLLOW),
            "truncate": lambda thread, path, *_: self._note(thread, Access.UPDATE, here, path),
            **dict.fromkeys(("faccessat", "faccessat2"), self._test),
            "access": lambda thread, path, mode, *_: self._test(thread, here, path, mode),
            "fchmodat": self._set_rights,
            "chmod": lambda thread, path, *_: self._set_rights(thread, here, path),
            "getdents": self._list,
            "getdents64": self._list,
            "getcwd": self._ask_for_working_folder,
            "execve": lambda thread, path, words, *_: self._run(thread, here, path, words),
            "execveat": self._run,
            "renameat2": self._rename,
            "renameat": self._rename,
            "rename": lambda thread, source, target, *_: self._rename(thread, here, source, here, target),
            "linkat": self._link,
            "link": lambda thread, source, target, *_: self._link(thread, here, source, here, target),
            "symlinkat": lambda thread, _, folder, path, *__: self._note(thread, Access.WRITE, folder, path, False),
            "symlink": lambda thread, _, path, *__: self._note(thread, Access.WRITE, here, path, False),
            "mkdirat": self._make_folder,
            "mkdir": lambda thread, path, mode, *_: self._make_folder(thread, here, path, mode),
            # The filter stops a clone only if it is to go untraced, as a sanitizer's is.
            **dict.fromkeys(("ptrace", "clone"), lambda *_: give_up()),
            "io_uring_setup": lambda *_: trail.note_blindness("it uses io_uring"),
            **dict.fromkeys(
                ("chroot", "pivot_root", "mount", "setns"), lambda *_: trail.note_blindness("it runs a container")
            ),
        }
        for access, follows, plain, with_folder in (
            (Access.PROBE, True, ("chdir",), ()),
            (Access.PROBE, False, ("readlink",), ("readlinkat",)),
            (Access.REMOVE, False, ("unlink", "rmdir"), ("unlinkat",)),
        ):
            self._add_simple_calls(access, follows, plain, with_folder)
        if lookout := trail.scope.lookout:
            self._add_calls_for(lookout)

    def _add_calls_for(self, lookout: "Lookout") -> None:
        """Add the calls that are nothing to a journal, but whose file must be in a copy of the project."""

        def tell(thread: TracedThread, folder: int, address: int, *_: int, access: int = Access.UPDATE) -> None:
            # Without a path, the call is about the descriptor itself.
            whole = os.path.join(thread.path_of(folder) or "/", thread.text_at(address)).rstrip("/")
            lookout.before(access, _as_seen_from(thread, whole or "/"), changes=access == Access.UPDATE)

        def link(thread: TracedThread, folder: int, source: int, *others: int) -> None:
            tell(thread, folder, source)  # It may be changed under its new name.
            self._link(thread, folder, source, *others)

        def lock(thread: TracedThread, file: int, operation: int, *_: int) -> None:
            if operation & fcntl.LOCK_EX and (path := thread.path_of(file)):
                lookout.before_locking(path.removesuffix(" (deleted)"))

        def control(thread: TracedThread, file: int, command: int, address: int, *_: int) -> None:
            # A lock on a later part is a database's. Its file is refused at home if another task has changed it.
            if command & 0xFFFFFFFF in LOCKING_COMMANDS:
                kind, _whence, start = struct.unpack("hhq", thread.bytes_at(address, 16).ljust(16, b"\0"))
                lock(thread, file, fcntl.LOCK_EX if kind == fcntl.F_WRLCK and not start else 0)

        def set_rights(thread: TracedThread, folder: int, address: int, *_: int) -> None:
            tell(thread, folder, address)
            self._set_rights(thread, folder, address)

        self.handlers["utimensat"], self.handlers["fchmodat"] = tell, set_rights
        self.handlers["ftruncate"] = self.handlers["fallocate"] = lambda thread, file, *_: tell(thread, file, 0)
        self.handlers["linkat"], self.handlers["flock"], self.handlers["fcntl"] = link, lock, control
        self.handlers["link"] = lambda thread, source, target, *_: link(thread, AT_FDCWD, source, AT_FDCWD, target)
        self.handlers["chmod"] = lambda thread, path, *_: set_rights(thread, AT_FDCWD, path)
        self.handlers["statfs"] = lambda thread, path, *_: tell(thread, AT_FDCWD, path, access=Access.PROBE)

    def _add_simple_calls(self, access: int, follows: bool, plain: Sequence[str], with_folder: Sequence[str]) -> None:
        for name in plain:
            self.handlers[name] = lambda thread, path, *_: self._note(thread, access, AT_FDCWD, path, follows)
        for name in with_folder:
            self.handlers[name] = lambda thread, folder, path, *_: self._note(thread, access, folder, path, follows)

    def _note(
        self, thread: TracedThread, access: int, folder: int, address: int, follows: bool = True, *, opens: bool = False
    ) -> str:
        """Note an access to the path at `address`, which may be relative to a descriptor. Return it in full."""
        path = spelled = thread.text_at(address)
        if path == BELL:
            if thread.process == self._child:
                self._on_bell()
            return ""
        if not path or self._labels.of(thread.id) == PAUSED:
            return ""
        if path[0] != "/":
            if not (start := thread.path_of(folder)):
                return ""
            path = f"{start}/{path}"
        elif self._trail.scope.lookout:
            path = spelled = _as_seen_from(thread, path)
        is_inspection = not follows and (opens or access == Access.ASK)
        if is_inspection and self._trail.scope.lookout and not thread.runs_python:
            self._trail.scope.lookout.before_inspection(path, opens=opens)
        if thread.held_listing:
            self._settle_listing(thread, path if access == Access.ASK else "")
        if self._trail.note(access, path, follows=follows) and path is not spelled:
            self._trail.note_working_folder()
        return path

    def _open(self, thread: TracedThread, folder: int, address: int, flags: int, mode: int, *_: int) -> None:
        path = self._note(
            thread, access_by_flags(flags, mode & 0o777), folder, address, not flags & os.O_NOFOLLOW, opens=True
        )
        if path != thread.asked_about:
            thread.asked_about = ""
        # The child itself knows which modules it has imported.
        if "-packages/" in path and thread.process != self._child:
            site, separator, rest = path.rpartition("-packages/")
            module = rest.removeprefix("__pycache__/").partition("/")[0]
            if not module.endswith(("-info", ".pth")):
                self._trail.note_package(site + separator + module.partition(".")[0])

    def _open_as_described(self, thread: TracedThread, folder: int, address: int, description: int, *_: int) -> None:
        flags, mode = struct.unpack("qq", thread.bytes_at(description, 16).ljust(16, b"\0"))
        self._open(thread, folder, address, flags, mode)

    def _ask(self, thread: TracedThread, folder: int, address: int, flags: int) -> None:
        thread.asked_about = self._note(thread, Access.ASK, folder, address, not flags & AT_SYMLINK_NOFOLLOW)

    def _ask_for_working_folder(self, thread: TracedThread, *_: int) -> None:
        if self._labels.of(thread.id) != PAUSED:
            self._trail.note_working_folder()

    def _make_folder(self, thread: TracedThread, folder: int, address: int, mode: int, *_: int) -> None:
        self._note(thread, access_by_mode(mode & 0o777), folder, address, False)

    def _test(self, thread: TracedThread, folder: int, address: int, mode: int, *_: int) -> None:
        self._note(thread, Access.PROBE | Access.RIGHTS if mode & os.W_OK else Access.PROBE, folder, address)

    def _set_rights(self, thread: TracedThread, folder: int, address: int, *_: int) -> None:
        if os.path.isfile(self._note(thread, Access.PROBE | Access.RIGHTS, folder, address)):
            self._note(thread, Access.UPDATE, folder, address)

    def _rename(self, thread: TracedThread, folder: int, source: int, new_folder: int, target: int, *_: int) -> None:
        self._note(thread, Access.READ | Access.REMOVE, folder, source, False)
        self._note(thread, Access.WRITE | Access.MOVE, new_folder, target, False)

    def _link(self, thread: TracedThread, folder: int, source: int, new_folder: int, target: int, *_: int) -> None:
        self._note(thread, Access.READ, folder, source)
        self._note(thread, Access.WRITE, new_folder, target, False)

    def _list(self, thread: TracedThread, descriptor: int, *_: int) -> None:
        if lookout := self._trail.scope.lookout:  # Also for an import.
            lookout.before_listing(thread.path_of(descriptor) or "/")
        label = self._labels.of(thread.id)
        if label == PAUSED or not (folder := thread.path_of(descriptor)) or folder == thread.held_listing:
            return
        if not self._trail.scope.counts(folder):
            return
        # The child labels its own imports.
        if thread.process != self._child and not label and may_be_for_an_import(thread, folder):
            thread.held_listing = folder
        else:
            self._trail.note_listing(folder, label)

    def end(self, thread: TracedThread) -> None:
        """Take note of what a thread that has ended, or that runs another program now, has left open."""
        if thread.held_listing:
            self._settle_listing(thread, "")

    def _settle_listing(self, thread: TracedThread, asked_about: str) -> None:
        folder, thread.held_listing = thread.held_listing, ""
        if not follows_an_import(folder, asked_about):
            self._trail.note_listing(folder, "")

    def _run(self, thread: TracedThread, folder: int, address: int, words: int, *_: int) -> None:
        path = self._note(thread, Access.READ | Access.PROBE, folder, address) or thread.path_of(folder)
        self._check_program(thread, path, words)

    def _check_program(self, thread: TracedThread, path: str, words: int) -> None:
        try:
            mode = os.stat(path).st_mode
        except OSError:  # A search along PATH tries each folder in turn.
            return
        if not stat.S_ISREG(mode):
            return
        if mode & (stat.S_ISUID | stat.S_ISGID) or _has_capabilities(path):
            self._give_up()
        if self._labels.of(thread.id) == PAUSED:
            return
        self._trail.note_program(path)
        name, start = os.path.basename(path), _start_of(path)
        if start.startswith(b"#!") and (line := start[2:].partition(b"\n")[0].split()):
            # The kernel opens a script's interpreter by itself.
            self._trail.note(Access.READ, os.path.join(thread.path_of(AT_FDCWD), os.fsdecode(line[0])))
        is_foreign = start.startswith(b"\x7fELF") and start[18:20] != architecture().elf.to_bytes(2, "little")
        if name in STARTS_ELSEWHERE or is_foreign:
            self._trail.note_blindness(f"it runs {name}")
            self._trail.note_working_folder()
            note_command(self._trail, [os.curdir, *thread.texts_at(words)[1:]], thread.path_of(AT_FDCWD))


def _as_seen_from(thread: TracedThread, path: str) -> str:
    """Return an absolute path in a spelling that means to this process what it does to the thread."""
    if path.startswith(("/proc/self/", "/dev/fd/")):
        return f"/proc/{thread.id}/{path.removeprefix('/proc/self/').removeprefix('/dev/')}"
    return path


def _has_capabilities(program: str) -> bool:
    try:
        return "security.capability" in os.listxattr(program)
    except OSError:
        return False


def _start_of(program: str) -> bytes:
    try:
        with open(program, "rb", buffering=0) as file:
            return file.read(256)
    except OSError:
        return b""

"""The accesses of the running task, noted as cheaply as can be."""

import contextlib
import enum
import importlib.util
import os
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple

from ....packing.inspection.ownership import is_installed
from ....system.file_states import is_folder, names_in, stamp_of

_IGNORED = (
    *("/proc/", "/sys/", "/etc/", "/bin/", "/sbin/", "/var/cache/"),
    *([os.path.join(os.environ["SYSTEMROOT"], "")] if "SYSTEMROOT" in os.environ else []),
    *(f"/usr/{name}/" for name in ("bin", "sbin", "share", "local/share", "include", "libexec")),
    *(
        os.path.join(prefix, name, "")
        for prefix in {sys.prefix, sys.base_prefix} - {"/usr/local"}
        for name in ("bin", "share", "etc", "include", "ssl", "Scripts")
    ),
    # Libraries keep their own files there.
    os.path.join(os.path.expanduser("~"), ".cache", ""),
    os.path.abspath(os.path.join(__file__, *[os.pardir] * 4)) + os.sep,
)


class Access(enum.IntEnum):
    READ, WRITE, APPEND, UPDATE, LIST, MAKE = range(1, 7)
    # To code that is not watched: as a path, or as a word of a command that may be one.
    PASS_ON, MENTION = 7, 8


class Step(NamedTuple):
    access: Access
    # As it was spelled, unless the task had left its folder.
    path: str
    # The stamp. For a listing: the pattern and the names.
    found: Any
    is_import: bool


class _Thread(threading.local):
    pattern = ""
    pauses = 0


class Trail:
    """Any thread may `note`. Within `with trail:`, what a thread does is not the task's."""

    def __init__(self) -> None:
        self.thread = _Thread()
        self.steps: list[Step] = []
        # What the task has read, as it was spelled. Those that are `usual` need no step.
        self.read: set[str] = set()
        self.usual: dict[str, int] = {}
        self.has_left = False
        # Called with a folder that goes to code which is not watched.
        self.on_folder: Callable[[str], object] = len
        self._others: set[tuple[Access, str, str]] = set()
        self._modules = 0

    def note(self, access: Access, path: Any) -> None:
        if self.thread.pauses or not isinstance(path, str | bytes | os.PathLike):
            return
        path = str(os.fsdecode(path))
        if self.has_left:
            path = os.path.abspath(path)
        if access is Access.READ:
            is_known = path in self.read or path in self.usual
            self.read.add(path)
        else:
            is_known = (key := (access, path, self.thread.pattern)) in self._others
            self._others.add(key)
        if is_known or _is_ignored(path := _source_of(path) if access is Access.READ else path):
            return
        with self:
            pattern = self.thread.pattern
            found: Any = (pattern, names_in(path, pattern)) if access is Access.LIST else stamp_of(path)
            if access >= Access.PASS_ON and is_folder(found):
                self.on_folder(path)
        self.steps.append(Step(access, path, found, self._is_importing()))

    def take(self) -> list[Step]:
        """The steps so far. The next task starts in the batch's folder again."""
        steps, self.steps, self._others, self.has_left = self.steps, [], set(), False
        self.read.clear()
        return steps

    def __enter__(self) -> None:
        self.thread.pauses += 1

    def __exit__(self, *_: object) -> None:
        self.thread.pauses -= 1

    def _is_importing(self) -> bool:
        """A module is listed before its code is read, so the stack matters only once there are more."""
        frame: FrameType | None = sys._getframe() if len(sys.modules) != self._modules else None
        while frame and frame.f_code.co_name != "_find_and_load":
            frame = frame.f_back
        if not frame:
            self._modules = len(sys.modules)
        return bool(frame)


def _source_of(path: str) -> str:
    if path.endswith(".pyc"):
        with contextlib.suppress(ValueError):
            return importlib.util.source_from_cache(path)
    return path


def _is_ignored(path: str) -> bool:
    """Whether it belongs to the system or to an installed package."""
    is_device = path.startswith("/dev/") and not path.startswith("/dev/shm/")
    return (
        is_device or path.startswith(_IGNORED) or is_installed(path + os.sep) or "__pycache__" in path or "\0" in path
    )

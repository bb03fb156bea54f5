"""Tells a view what a thread is doing, where the accesses alone would mislead.

Python lists folders to find modules, and reads source to show tracebacks: no result depends on either. A glob lists
whole folders, but depends only on the names that its pattern could match.
"""

import contextlib
import functools
import glob
import importlib.machinery
import linecache
import mmap
import os
import pathlib
import struct
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from ....packing.hooks.on_import import when_imported
from ....shipping import origins

# The label of a thread whose accesses are not the task's. Any other label is a glob pattern.
PAUSED = "\0"
# A slot holds a thread's id and its label. Threads whose ids collide lose their labels, so that more counts.
# Concurrent tasks have hundreds of threads. The main one, which does farcall's own work, has the last slot to itself.
_SLOTS, _LONGEST = 4093, 252
_SLOT = struct.Struct(f"i{_LONGEST}p")


class Labels:
    """The label of each thread, in memory that is shared with every process that is forked from this one."""

    def __init__(self) -> None:
        self._memory = mmap.mmap(-1, _SLOT.size * (_SLOTS + 1))
        self._main = threading.main_thread().native_id

    def of(self, thread: int) -> str:
        owner, label = _SLOT.unpack_from(self._memory, self._offset(thread))
        return os.fsdecode(label) if label and owner == thread else ""

    @contextlib.contextmanager
    def instead(self, label: str) -> Iterator[None]:
        """Give the calling thread this label for a while. One that is too long for its slot counts as none."""
        thread, encoded = threading.get_native_id(), os.fsencode(label)
        offset, before = self._offset(thread), os.fsencode(self.of(thread))
        _SLOT.pack_into(self._memory, offset, thread, encoded if len(encoded) < _LONGEST else b"")
        try:
            yield
        finally:
            _SLOT.pack_into(self._memory, offset, thread, before)

    def _offset(self, thread: int) -> int:
        return _SLOT.size * (_SLOTS if thread == self._main else thread % _SLOTS)

    def _globbing(self, pattern: str) -> contextlib.AbstractContextManager[None]:
        """One glob may call another, and a paused thread stays paused."""
        return self.instead(self.of(threading.get_native_id()) or pattern)

    def install(self) -> None:
        """Have the standard library label its threads."""
        self._pause_in(importlib.machinery.FileFinder, "_fill_cache")
        self._pause_in(linecache, "updatecache")
        self._pause_in(linecache, "checkcache")
        self._pause_in(origins, "_recorded_files")  # farcall asks within a task whether a module is the user's.
        when_imported(
            "importlib.metadata", lambda: self._pause_in(sys.modules["importlib.metadata"].FastPath, "children")
        )
        self._label_with_pattern(glob, "iglob", lambda pathname, **_: os.fsdecode(pathname))
        self._label_with_pattern(pathlib.Path, "glob", lambda _, pattern, **__: str(pattern))
        self._label_with_pattern(pathlib.Path, "rglob", lambda _, pattern, **__: f"**/{pattern}")

    def _pause_in(self, owner: object, name: str) -> None:
        original = getattr(owner, name)

        @functools.wraps(original)
        def paused(*args: Any, **keywords: Any) -> Any:
            with self.instead(PAUSED):
                return original(*args, **keywords)

        setattr(owner, name, paused)

    def _label_with_pattern(self, owner: object, name: str, pattern_of: Callable[..., str]) -> None:
        original = getattr(owner, name)

        def matches(found: Iterator[Any], pattern: str) -> Iterator[Any]:
            while True:
                with self._globbing(pattern):
                    match = next(found, None)
                if match is None:
                    return
                yield match

        @functools.wraps(original)
        def labelled(*args: Any, **keywords: Any) -> Iterator[Any]:
            # Some versions of Python list the first folder at once.
            with self._globbing(pattern := pattern_of(*args, **keywords)):
                return matches(iter(original(*args, **keywords)), pattern)

        setattr(owner, name, labelled)

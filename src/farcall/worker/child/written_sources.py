"""Notices the Python source that tasks write. The client may have read such a file already, to send it to workers.

Only who has written a file tells generated code from an edit of the user's, which must not reach a run.
"""

import builtins
import functools
import io
import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from ...packing import copied_paths
from ...protocol.batches import WrittenSource
from ...shipping.importing import finder
from ...system.call_hooks import call_before


def listen_for_writes(on_write: Callable[[object], None]) -> None:
    """Tell of each file that Python writes in this process. Only a journal's view also sees other programs."""
    builtins.open = io.open = _NoticingOpen(io.open, on_write)
    for name in "rename", "replace":
        call_before(os, name, lambda src=None, dst=None, **_: on_write(dst))


class WrittenSources:
    """The source files that the tasks of the running batch have written.

    `row` gives the running task's position. Within `unwatched()`, a look at a file counts for no task.
    """

    def __init__(self, row: Callable[[], int], unwatched: Callable[[], AbstractContextManager[None]]) -> None:
        self._row, self._unwatched = row, unwatched
        # By path: the task that has last set out to write it. And the files as tasks that have ended left them.
        self._writers: dict[str, int] = {}
        self._left: list[WrittenSource] = []

    def note(self, file: object) -> None:
        """Note that the running task writes this file, which may be of any kind."""
        if isinstance(file, str | bytes | os.PathLike) and (name := os.fsdecode(file)).endswith(".py"):
            self.before(row := self._row())
            with self._unwatched():
                self._writers[os.path.realpath(name)] = row

    def before(self, position: int) -> list[WrittenSource]:
        """Return what the tasks before this position have left. Any thread may ask."""
        for path, row in list(self._writers.items()):
            if row < position and self._writers.pop(path, None) is not None:
                with self._unwatched():
                    digest = _digest_of(path)
                if digest:
                    self._left.append((row, finder.originals.get(path) or copied_paths.at_home(path), digest))
        return [written for written in self._left if written[0] < position]

    def clear(self) -> None:
        self._writers, self._left = {}, []


def _digest_of(path: str) -> bytes | None:
    from ...system.file_states import digest_of, is_file, state_of  # Slow to import, and few tasks write source.

    return digest_of(path, state) if is_file(state := state_of(path)) else None


class _NoticingOpen:
    """Stands in for `open`. Like a built-in function it is no method, pickles by name and shows in no traceback."""

    def __init__(self, original: Callable[..., Any], on_write: Callable[[object], None]) -> None:
        functools.update_wrapper(self, original)
        self._open, self._on_write, self.__module__ = original, on_write, "io"

    def __call__(self, /, file: Any, mode: Any = "r", *args: Any, **keywords: Any) -> Any:
        try:
            opened = self._open(file, mode, *args, **keywords)
        except BaseException as error:
            error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
            raise
        if "r" not in mode or "+" in mode:
            self._on_write(file)
        return opened

    def __reduce__(self) -> str:
        return "open"

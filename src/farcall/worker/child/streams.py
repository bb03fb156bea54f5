"""The child's standard streams: they say which task is printing, and no task can spoil them for the next.

The tasks of a batch share one pipe for each stream. So a mark with a task's position goes into the pipe before its
first output, and the supervisor splits the text there.
"""

import contextlib
import functools
import gc
import io
import os
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from ...protocol.pipes import ROW_MARK
from ...shipping.world.applying import world
from ...system.processes import at_fork

# The concrete base of all files. Asking the abstract one about every object would be slow.
_FILE = io.IOBase.__mro__[1]


class _Unclosable(io.BufferedWriter):
    """A buffer that survives a task's `sys.stdout.close()`."""

    def close(self) -> None:
        self.flush()


class MarkedStream(io.TextIOWrapper):
    """A text stream that writes a mark whenever another task begins to use it."""

    def __init__(self, fd: int, row: Callable[[], int]) -> None:
        buffer = _Unclosable(io.FileIO(fd, "wb", closefd=False))
        super().__init__(buffer, encoding="utf-8", errors="backslashreplace", newline="\n", line_buffering=True)
        self._row = row
        self.marked: int | None = None
        self.diverted_to: MarkedStream | None = None

    def write(self, text: str) -> int:
        if self.diverted_to:
            return self.diverted_to.write(text)
        row = self._row()
        if row != self.marked:
            self.marked = row
            super().write(ROW_MARK.format(row))
        return super().write(text)

    def share(self, row: Callable[[], int]) -> None:
        """Serve tasks that print at the same time. No other text may come between a mark and its own."""
        self._row, write = row, self.write

        def renew_lock() -> None:
            self._lock = threading.RLock()

        def write_in_turn(text: str) -> int:
            with self._lock:
                return write(text)

        renew_lock()
        at_fork(after_in_child=renew_lock)
        self.write = write_in_turn  # type: ignore[method-assign]

    def detach(self) -> Any:
        self.flush()
        return self.buffer


class Streams:
    """Standard output, standard error and the stream for log records. `row` gives the position of the running task."""

    def __init__(self, row: Callable[[], int], log_fd: int) -> None:
        self.out, self.err, self.log = MarkedStream(1, row), MarkedStream(2, row), MarkedStream(log_fd, row)
        self._originals = {fd: os.dup(fd) for fd in (1, 2)}
        sys.stdout, sys.stderr = self.out, self.err
        world.repeating = functools.partial(_diverting, self.out, self.err)

    def share(self, row: Callable[[], int]) -> None:
        for stream in self.out, self.err, self.log:
            stream.share(row)

    def restore(self, *, descriptors: bool) -> None:
        """Put back `sys.stdout` and `sys.stderr`, and with `descriptors` also what lies under them."""
        if sys.stdout is not self.out or sys.stderr is not self.err:
            for stream in sys.stdout, sys.stderr:
                with contextlib.suppress(Exception):
                    stream.flush()
            sys.stdout, sys.stderr = self.out, self.err
        if descriptors:
            for fd, original in self._originals.items():
                os.dup2(original, fd)

    def adopt(self) -> None:
        """Take the streams that the initializer has put in place as those to restore."""
        self.out, self.err = sys.stdout, sys.stderr  # type: ignore[assignment]
        self._originals = {fd: os.dup(fd) for fd in (1, 2)}

    def mark(self) -> None:
        """Write the running task's mark now, so that what another program prints belongs to it."""
        for stream in self.out, self.err:
            with contextlib.suppress(OSError, ValueError):
                stream.write("")
                stream.flush()

    def end_batch(self) -> None:
        """Flush what was printed. Positions start again with the next batch, so its first output needs a mark."""
        for stream in self.out, self.err, self.log:
            if getattr(stream, "marked", 0) is not None:
                with contextlib.suppress(OSError, ValueError, AttributeError):
                    stream.flush()
                    stream.marked = None


@contextlib.contextmanager
def _diverting(out: MarkedStream, err: MarkedStream) -> Iterator[None]:
    """Send standard output to standard error. What a module prints on import is in the script's output already."""
    before, out.diverted_to = out.diverted_to, err
    try:
        yield
    finally:
        out.diverted_to = before


def flush_files() -> None:
    """Flush every file that is open for writing.

    That is needed before the process is killed, and before a collection, which may close a file ahead of its wrapper.
    """
    for file in _open_for_writing():
        with contextlib.suppress(Exception):
            if type(file).__module__ == "_io":
                file.flush()
            else:  # Such as a `gzip` file, which is whole only once it is closed.
                file.close()


def _open_for_writing() -> list[io.IOBase]:
    """Return the open files, the outermost first, as a `gzip` file must end before the file under it."""
    files = []
    for obj in [obj for obj in gc.get_objects() if issubclass(type(obj), _FILE)]:
        with contextlib.suppress(Exception):
            if obj.writable() and obj.fileno() > 2:
                files.append(obj)
    return sorted(files, key=lambda file: (not isinstance(file, io.TextIOBase), type(file).__module__ == "_io"))

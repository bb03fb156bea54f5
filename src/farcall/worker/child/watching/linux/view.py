"""The child's side of the kernel's view: it starts the watcher, and asks it what the task has used."""

import contextlib
import gc
import os
import resource
import signal
import socket
import warnings
from collections.abc import Sequence
from typing import Any, NoReturn

from .....protocol.pipes import SharedStatus
from ..scope import Scope
from ..trail import Accesses
from ..views import FileView
from . import kernel
from .calls import BELL
from .watcher import Watcher, read_message, write_message


class KernelView(FileView):
    """The view that a watcher process gives. Make it before any of the user's code has run.

    It raises `OSError` if the system does not allow tracing.
    """

    def __init__(self, scope: Scope, status: SharedStatus) -> None:
        super().__init__()
        # To try would also stop a task of another run that has started this one.
        with open("/proc/self/status", "rb") as file:
            if b"\nTracerPid:\t0\n" not in file.read():
                raise OSError("its worker is traced already")
        self._mailbox = kernel.memory_file()
        watcher = Watcher(self, scope, status, self._mailbox)
        ours, theirs = socket.socketpair()
        with ours:
            with theirs:
                _fork_twice(watcher, theirs, self._mailbox)
            kernel.allow_tracer(int(ours.recv(20) or 0))
            ours.sendall(b"go")
            if (answer := ours.recv(1000)) != b"ok":
                raise OSError(answer.decode() or "the watcher did not start")
        kernel.install_filter(watcher.calls.handlers)

    def begin(self, folders: Sequence[str], overwritten: Sequence[str], may_outlive: bool) -> None:
        self._ask("begin", folders, overwritten, may_outlive)

    def mention(self, paths: Sequence[str], since: int | None) -> None:
        self._ask("mention", paths, since)

    def take(self, *, is_final: bool) -> Accesses:
        return Accesses(*self._ask("take", is_final))

    def _ask(self, *question: object) -> Any:
        """Leave a question in the mailbox and ring the bell.

        The call that rings is stopped until the answer is there.
        """
        write_message(self._mailbox, question)
        _access(BELL, os.F_OK)
        return read_message(self._mailbox)


# A task may replace the one in `os`.
_access = os.access


def _fork_twice(watcher: Watcher, line: socket.socket, mailbox: int) -> None:
    """Start the watcher as nobody's child, so that a task which waits for all its children does not wait for it."""
    with warnings.catch_warnings():
        # The child's other threads only wait, and hold no lock that the watcher needs.
        warnings.simplefilter("ignore", DeprecationWarning)
        if pid := os.fork():
            os.waitpid(pid, 0)
            return
        try:
            if not os.fork():
                _become(watcher, line, mailbox)
        finally:
            os._exit(0)


def _become(watcher: Watcher, line: socket.socket, mailbox: int) -> NoReturn:
    """Turn this fork into the watcher, which traces the child until nothing is left to trace."""
    # A job that ends signals all its processes, and a task that then saves its state must still be able to.
    os.setsid()
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    os.chdir("/")
    # The child's objects must never be finalised here, where their descriptors come to mean something else.
    gc.freeze()
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        if descriptor not in (line.fileno(), mailbox):
            with contextlib.suppress(OSError):
                os.close(descriptor)
    # It holds a descriptor for each thread.
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    with line:
        line.sendall(str(os.getpid()).encode())
        line.recv(2)
        try:
            watcher.seize()
        except OSError as error:
            line.sendall(str(error).encode())
        else:
            line.sendall(b"ok")
    # Also after a refusal, for the threads that it had seized by then.
    watcher.serve()
    os._exit(0)

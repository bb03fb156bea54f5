"""The main loop of the process in which tasks run."""

import contextlib
import ctypes
import faulthandler
import fcntl
import io
import mmap
import os
import resource
import signal
import sys
import threading
from collections.abc import Callable
from typing import Any

from ...packing.residents import close_all
from ...protocol.pipes import ROW_MARK, send, take_frame
from ...protocol.requests import Request
from .runner import Runner


class MarkedStream(io.TextIOWrapper):
    """A standard stream that tells the supervisor which task is printing."""

    def __init__(self, fd: int, row: Callable[[], int]) -> None:
        buffer = open(fd, "wb", closefd=False)  # noqa: SIM115
        super().__init__(buffer, encoding="utf-8", errors="backslashreplace", line_buffering=True)
        self._row = row
        self.marked: int | None = None

    def write(self, text: str) -> int:
        row = self._row()
        if row != self.marked:
            self.marked = row
            super().write(ROW_MARK.format(row))
        return super().write(text)


def serve(config: dict[str, Any]) -> None:
    requests, replies = config["requests"], config["replies"]
    for name in ("requests", "replies", "lifeline"):
        os.set_inheritable(config[name], False)
    _die_with_supervisor(config["lifeline"])
    progress = memoryview(mmap.mmap(config["progress"], 16)).cast("d")
    os.close(config["progress"])
    runner = Runner(config["folder"], progress, lambda outcome: send(replies, outcome.encode()))
    threading.Thread(target=runner.keep_time, name="farcall-time-limit", daemon=True).start()
    streams = sys.stdout, sys.stderr = MarkedStream(1, runner.row), MarkedStream(2, runner.row)
    faulthandler.enable(2, all_threads=False)
    with contextlib.suppress(ValueError, OSError):
        # Each mapped argument holds a descriptor.
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 65536)), hard))
    flush_native_output = ctypes.CDLL(None).fflush
    received = bytearray()
    pid = os.getpid()
    while request := _receive(requests, received):
        outcome = runner.run(Request.decode(request))
        if os.getpid() != pid:
            os._exit(0)  # A task forked, and the fork returned.
        for stream in streams:
            stream.marked = None
            if not stream.closed:
                stream.flush()
        flush_native_output(None)
        send(replies, outcome.encode())
        del request, outcome
    close_all()


def _receive(fd: int, received: bytearray) -> bytearray | None:
    while (frame := take_frame(received)) is None:
        data = os.read(fd, 1 << 16)
        if not data:
            return None
        received += data
    return frame


def _die_with_supervisor(lifeline: int) -> None:
    """End this process group when the supervisor's end of the pipe closes."""
    if hasattr(fcntl, "F_SETSIG"):
        # The kernel sends the signal, so it works while native code holds the interpreter.
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)

    def watch() -> None:
        os.read(lifeline, 1)
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=watch, name="farcall-lifeline", daemon=True).start()

"""The main loop of the process in which tasks run."""

import atexit
import contextlib
import ctypes
import faulthandler
import fcntl
import gc
import mmap
import os
import resource
import signal
import threading
from typing import Any

from ...packing.hooks.on_import import when_imported
from ...packing.residents import close_all
from ...protocol.pipes import send, take_frame
from ...protocol.requests import Request
from .runner import Runner
from .streams import Streams, flush_files
from .upkeep import Upkeep


def serve(config: dict[str, Any]) -> None:
    requests, replies = config["requests"], config["replies"]
    for name in ("requests", "replies", "lifeline", "log"):
        os.set_inheritable(config[name], False)
    _die_with_supervisor(config["lifeline"])
    progress = memoryview(mmap.mmap(config["progress"], 16)).cast("d")
    os.close(config["progress"])
    atexit.register(lambda: _finalize(runner))  # Before any task registers anything, so that it runs last.
    runner = Runner(config["folder"], progress, lambda outcome: send(replies, outcome.encode()))
    streams = Streams(runner.row, config["log"])
    upkeep = runner.upkeep = Upkeep(streams, config["own"], runner.interrupt)
    when_imported("multiprocessing", lambda: _allow_nesting(config["folder"], runner.bundles))
    threading.Thread(target=runner.keep_time, name="farcall-time-limit", daemon=True).start()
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
        streams.end_batch()
        flush_native_output(None)
        send(replies, outcome.encode())
        del request, outcome
        upkeep.collect_garbage()
    close_all()


def _finalize(runner: Runner) -> None:
    """What tasks left in their globals ends as a module's would."""
    flush_files()
    runner.forget()
    gc.collect()


def _allow_nesting(folder: str, bundles: list[str]) -> None:
    from . import nesting

    nesting.hook(folder, bundles)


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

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
from ...protocol.batches import encode_news
from ...protocol.pipes import BOARD_SIZE, STACK_SIGNAL, send, take_frame
from ...protocol.requests import Request
from .lookout import post_lookout
from .runner import Runner
from .streams import Streams, flush_files
from .upkeep import Upkeep, call_before


def serve(config: dict[str, Any]) -> None:
    requests, replies = config["requests"], config["replies"]
    for name in ("requests", "replies", "lifeline", "log", "board"):
        os.set_inheritable(config[name], False)
    _die_with_supervisor(config["lifeline"])
    board = memoryview(mmap.mmap(config["board"], BOARD_SIZE)).cast("d")
    atexit.register(lambda: _finalize(runner))  # Before any task registers anything, so that it runs last.
    runner = Runner(config["folder"], board, lambda news: send(replies, encode_news(news)))
    streams = Streams(runner.row, config["log"])
    upkeep = runner.upkeep = Upkeep(streams, config["own"], runner.interrupt)
    when_imported("multiprocessing", lambda: _allow_nesting(config["folder"], runner.bundles))
    threading.Thread(target=runner.keep_time, name="farcall-time-limit", daemon=True).start()
    _show_stacks(config["board"])
    post_lookout(board, config["board"])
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
        send(replies, encode_news(outcome))
        del request, outcome
        upkeep.collect_garbage()
    close_all()


def _show_stacks(fd: int) -> None:
    """These work while native code holds the interpreter."""
    faulthandler.enable(fd, all_threads=False)
    faulthandler.register(STACK_SIGNAL, fd, all_threads=False)
    pid = os.getpid()
    call_before(os, "_exit", lambda *_, **__: signal.raise_signal(STACK_SIGNAL) if os.getpid() == pid else None)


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

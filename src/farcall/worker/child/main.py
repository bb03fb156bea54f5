"""The main loop of the process in which tasks run."""

import atexit
import faulthandler
import gc
import mmap
import os
import threading
from typing import Any

from ...packing.hooks.on_import import when_imported
from ...packing.residents import close_all
from ...protocol.batches import encode_news
from ...protocol.pipes import STATUS_SIZE, send, take_frame
from ...protocol.requests import Request
from ...shipping.world import recording
from ...system.call_hooks import call_before
from ...system.children import STACK_SIGNAL, c_library, settle_in
from .process_state import ProcessState
from .runner import Runner
from .stack_sampler import start_stack_sampler
from .streams import Streams, flush_files


def serve(config: dict[str, Any]) -> None:
    recording.stop()
    fds = settle_in(config["pipes"])
    requests, replies = fds["requests"], fds["replies"]
    status = memoryview(mmap.mmap(fds["status"], STATUS_SIZE)).cast("d")
    os.lseek(
        fds["status"], STATUS_SIZE, os.SEEK_SET
    )  # On Windows, to map a file rewinds it. Stacks go after the status.
    atexit.register(lambda: _finalize(runner))  # Before any task registers anything, so that it runs last.
    runner = Runner(config["folder"], status, lambda news: send(replies, encode_news(news)))
    streams = Streams(runner.row, fds["log"])
    process_state = runner.process_state = ProcessState(streams, config["own"], runner.interrupt)
    when_imported("multiprocessing", lambda: _allow_nesting(config["folder"], runner.bundles))
    threading.Thread(target=runner.keep_time, name="farcall-time-limit", daemon=True).start()
    _show_stacks(fds["status"])
    start_stack_sampler(status, fds["status"])
    flush_native_output = c_library().fflush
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
        process_state.collect_garbage()
    close_all()


def _show_stacks(fd: int) -> None:
    """These work while native code holds the interpreter."""
    faulthandler.enable(fd, all_threads=False)
    if STACK_SIGNAL:
        faulthandler.register(STACK_SIGNAL, fd, all_threads=False)
    pid = os.getpid()
    call_before(os, "_exit", lambda *_, **__: faulthandler.dump_traceback(fd, False) if os.getpid() == pid else None)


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

"""The main loop of the process in which tasks run: read a request, run it, and write the outcome."""

import atexit
import faulthandler
import gc
import mmap
import os
import threading
from typing import Any

from ...packing.hooks.on_import import when_imported
from ...protocol.batches import News, encode_news
from ...protocol.pipes import BE_CONCURRENT, COPIES_VARIABLE, STATUS_SIZE, send, take_frame
from ...protocol.requests import Request
from ...shipping.world import recording
from ...system.call_hooks import call_before
from ...system.children import STACK_SIGNAL, c_library, settle_in
from .process_state import ProcessState
from .runner import Runner
from .stack_sampler import start_stack_sampler
from .streams import Streams, flush_files
from .written_sources import listen_for_writes


def serve(config: dict[str, Any]) -> None:
    """Set the process up, and run batches until the supervisor sends an empty request or goes away."""
    recording.stop()
    fds = settle_in(config["pipes"])
    requests, replies = fds["requests"], fds["replies"]
    status = memoryview(mmap.mmap(fds["status"], STATUS_SIZE)).cast("d")
    # Stacks go after the status. On Windows, to map a file rewinds it.
    os.lseek(fds["status"], STATUS_SIZE, os.SEEK_SET)
    atexit.register(lambda: _finalize(runner))  # Before any task registers anything, so that it runs last.

    def tell(news: News) -> None:
        send(replies, encode_news(news))

    runner = _runner_class(config)(config["folder"], status, tell)
    if address := os.environ.pop(COPIES_VARIABLE, ""):
        from .project_copy import ProjectCopy  # Most workers have none.

        runner.work_in(ProjectCopy(address, status, config["gang"]))
    streams = Streams(runner.row, fds["log"])
    process_state = runner.process_state = ProcessState(streams, config["own"], runner.interrupt)
    listen_for_writes(lambda file: runner.note_write(file))  # A concurrent runner may take this one's place.
    when_imported("multiprocessing", lambda: _allow_nesting(config["folder"], runner.bundles))
    threading.Thread(target=runner.time_limit.keep, name="farcall-time-limit", daemon=True).start()
    _show_stacks(fds["status"])
    start_stack_sampler(status, fds["status"])
    flush_native_output = c_library().fflush
    received = bytearray()
    pid = os.getpid()
    while request := _receive(requests, received):
        if request == BE_CONCURRENT:
            from .concurrent_runner import ConcurrentRunner  # It needs asyncio, which is slow to import.

            if not isinstance(runner, ConcurrentRunner):  # Such a child has had no other batch, and will get none.
                runner = ConcurrentRunner(config["folder"], status, tell, process_state, runner.copy)
            outcome = runner.serve(lambda: _receive(requests, received))
        else:
            outcome = runner.run(Request.decode(request))
        if os.getpid() != pid:
            os._exit(0)  # A task forked, and the fork returned.
        streams.end_batch()
        flush_native_output(None)
        send(replies, encode_news(outcome))
        del request, outcome
        process_state.collect_garbage()
    runner.close()


def _runner_class(config: dict[str, Any]) -> type[Runner]:
    if not config["gang"]:
        return Runner
    from .rank_runner import RankRunner

    return RankRunner


def _show_stacks(fd: int) -> None:
    """Have the stack written to `fd` on a crash, on a signal and on `os._exit`.

    The first two need no interpreter lock.
    """
    faulthandler.enable(fd, all_threads=False)
    if STACK_SIGNAL:
        faulthandler.register(STACK_SIGNAL, fd, all_threads=False)
    pid = os.getpid()
    call_before(os, "_exit", lambda *_, **__: faulthandler.dump_traceback(fd, False) if os.getpid() == pid else None)


def _finalize(runner: Runner) -> None:
    """Let what tasks have left in their globals end as a module's objects would, with open files flushed first."""
    flush_files()
    runner.forget()
    gc.collect()
    if runner.copy:
        runner.copy.send_the_rest_home()


def _allow_nesting(folder: str, bundles: list[str]) -> None:
    from . import nesting

    nesting.hook(folder, bundles)


def _receive(fd: int, received: bytearray) -> bytearray | None:
    """Wait for the next request. Return None if the pipe is closed."""
    while not received or (frame := take_frame(received)) is None:
        data = os.read(fd, 1 << 16)
        if not data:
            return None
        received += data
    return frame

"""Writes where the task is when the supervisor asks, without disturbing it.

A signal to the main thread could cut short one of the task's system calls. So a thread of its own polls the shared
status. If native code keeps the interpreter from that thread, the supervisor aims a signal at it instead.
"""

import faulthandler
import threading
import time

from ...protocol.pipes import SAMPLER_THREAD, STACK_WANTED, SharedStatus
from ...system.children import SAMPLER_SIGNAL

_POLL_SECONDS = 0.2


def start_stack_sampler(status: SharedStatus, fd: int) -> None:
    def watch() -> None:
        if SAMPLER_SIGNAL:
            faulthandler.register(SAMPLER_SIGNAL, fd)
            status[SAMPLER_THREAD] = threading.get_native_id()
        while True:
            time.sleep(_POLL_SECONDS)
            if status[STACK_WANTED]:
                faulthandler.dump_traceback(fd)
                status[STACK_WANTED] = 0

    threading.Thread(target=watch, name="farcall-lookout", daemon=True).start()

"""One task of HyperQueue's. It takes batches from the spool for a while, because its child is then warm."""

import contextlib
import math
import re
import signal
import socket
import time

from ...system import time_spans
from ...system.other_process import command_and_age
from ..common.spool.job import SpoolJob
from ..common.spool.messages import Offer, Terms

# A task stays long enough to repay its first batch, but it must let other jobs have their turn.
_SHORTEST_STAY, _LONGEST_STAY, _STAY_PER_FIRST = 10, 600, 20
# A worker that ends sends SIGINT, and SIGKILL a second later. One that dies has the kernel send SIGTERM.
_GRACE_SECONDS = 0.5


class _Task(SpoolJob):
    """It may be new on a worker that is old, so it leaves to others what its host would hand back."""

    stays_while_avoided = True
    lifetime = math.inf

    def has_time_for(self, terms: Terms) -> bool:
        needed = min(terms.seconds, 0.75 * self.lifetime) + min(0.04 * self.lifetime, 10)
        return self.seconds_left() > needed and not self.is_near_end()


def main(folder: str, file_wait: float, task_id: str, shape: str, idle: str, worker_pid: str) -> None:
    began = time.monotonic()
    task = _Task(folder, file_wait, task_id, Offer(f"{socket.gethostname()}/{worker_pid}", shape))
    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, lambda *_: task.terminate(_GRACE_SECONDS))
    with contextlib.suppress(OSError, ValueError):
        words, age = command_and_age(int(worker_pid))
        task.lifetime = time_limit(words)
        task.limit_time(task.lifetime - age, task.lifetime)

    def tick() -> None:
        stay = max(_SHORTEST_STAY, _STAY_PER_FIRST * (task.first_ended_at - began))
        if time.monotonic() > began + stay:
            task.drain()

    task.serve(float(idle), _LONGEST_STAY, tick)


def time_limit(words: list[str]) -> float:
    """From the worker's command, since HyperQueue tells its tasks nothing of it. `hq alloc` always puts it there."""
    if not (found := re.search("\0--time-limit[=\0]([^\0]+)", "\0".join(words))):
        raise ValueError("the worker was given no time limit")
    clock = re.fullmatch(r"(\d+):(\d+)", found[1])
    return time_spans.seconds("--time-limit", f"{clock[1]}m {clock[2]}s" if clock else found[1])

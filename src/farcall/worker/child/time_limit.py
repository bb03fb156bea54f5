"""This module halts a batch that passes its time limit.

The client sizes batches by how long earlier tasks took, and may be wrong. The tasks that have not begun are then handed
back.
"""

import contextlib
import queue
import time
from collections.abc import Callable

from .collecting import Collected


class TimeLimit:
    """This keeps the time of one batch after another, in the thread that calls `keep`.

    If one slow task still holds a halted batch up, `on_hold_up` gets the batch and its seconds so far. Most batches end
    long before their limit, so a batch's end does not wake the thread, and its start does only if that has nothing due.
    """

    def __init__(self, on_hold_up: Callable[[Collected, float], object]) -> None:
        self._on_hold_up = on_hold_up
        # The running batch, with its limit in seconds and its start.
        self._timed: tuple[Collected, float, float] | None = None
        self._alarm: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._has_nothing_due, self._latest_limit = True, 0.0
        # When a batch was last halted, and when one was last found held up.
        self.halted_at = self._held_up_at = 0.0

    def start(self, collected: Collected, seconds: float, began: float) -> None:
        self._timed, self._latest_limit = (collected, seconds, began), began + seconds
        if self._has_nothing_due:
            self._alarm.put(None)

    def end(self) -> None:
        self._timed = None

    def keep(self) -> None:
        """Keep the time for ever."""
        while True:
            self._has_nothing_due = True  # Before looking, so that a batch which starts meanwhile is not missed.
            pause = self._look()
            self._has_nothing_due = pause is None
            with contextlib.suppress(queue.Empty):
                self._alarm.get(timeout=pause)

    def _look(self) -> float | None:
        """Do what is due, and return the seconds until more is. No batch is held while the thread waits."""
        now = time.perf_counter()  # First, so that no later batch can seem to have been halted.
        if not (timed := self._timed):  # The next batch may follow at once.
            return self._latest_limit - now if now < self._latest_limit else None
        collected, limit, began = timed
        if self._held_up_at > began:
            return None
        due = self.halted_at + limit / 4 if self.halted_at > began else began + limit
        if now < due:
            return due - now
        if self.halted_at > began:
            self._held_up_at = now
            self._on_hold_up(collected, now - began)
            return None
        self.halted_at = now
        collected.halt()
        return limit / 4

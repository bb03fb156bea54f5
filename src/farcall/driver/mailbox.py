"""The only way into the driver."""

import os
import threading
from collections.abc import Callable, Iterator
from queue import Empty, SimpleQueue

from .events import Event, NewWork

_EVENTS_PER_TURN = 4096


class Mailbox:
    """The driver's queue, and whether it still takes new work. `in_callback` tells if the caller is a done-callback."""

    def __init__(self, in_callback: Callable[[], bool]) -> None:
        # Also guards what the driver and the user's threads both set on a task.
        self.lock = threading.Lock()
        # Closing, only callbacks may add work, to extend the graph that a shutdown waits for. Sealed, nobody may.
        self.closing = self.sealed = False
        self.closed = threading.Event()
        self.error: BaseException | None = None
        self._in_callback, self._pid = in_callback, os.getpid()
        self._events: SimpleQueue[Event] = SimpleQueue()

    @property
    def is_forked(self) -> bool:
        return os.getpid() != self._pid

    @property
    def is_empty(self) -> bool:
        return self._events.empty()

    def post(self, event: Event) -> None:
        """Safe in finalizers."""
        if not self.closed.is_set():
            self._events.put(event)

    def offer(self, work: NewWork) -> None:
        with self.lock:
            self.refuse_if_shut()
            self._events.put(work)

    def refuse_if_shut(self) -> None:
        if self.error:
            raise type(self.error)(f"the executor has stopped: {self.error}") from self.error
        if self.closing and (self.sealed or not self._in_callback()):
            raise RuntimeError("cannot schedule new futures after shutdown")
        if self.is_forked:
            raise RuntimeError("an executor cannot be used in a forked process; make a new one there")

    def shut(self, *, seal: bool, error: BaseException | None = None) -> None:
        with self.lock:
            self.closing = True
            self.sealed |= seal
            self.error = self.error or error

    def take(self, pause: float) -> Iterator[Event]:
        """What has come, or comes within `pause` seconds; but not so much that nothing is sent meanwhile."""
        events = self._events
        try:
            yield events.get(timeout=pause)
        except Empty:
            return
        for _ in range(_EVENTS_PER_TURN):
            if events.empty():
                return
            yield events.get()

    def close(self) -> None:
        self.shut(seal=True)
        self.closed.set()
        while not self._events.empty():
            self._events.get()

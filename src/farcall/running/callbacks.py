"""Runs done-callbacks away from the driver, so that one may block, or wait for another task."""

import logging
import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any


class Callbacks:
    def __init__(self, driver_thread: threading.Thread, on_idle: Callable[[], None]) -> None:
        self._driver_thread, self._on_idle = driver_thread, on_idle
        self._queue: SimpleQueue[tuple[Callable[[Any], object], Any] | None] = SimpleQueue()
        self._queued = self._finished = 0
        self.thread = threading.Thread(target=self._serve, name="farcall-callbacks", daemon=True)
        self.thread.start()

    @property
    def idle(self) -> bool:
        return self._queued == self._finished

    def run(self, callback: Callable[[Any], object], future: Any) -> None:
        if threading.current_thread() is self._driver_thread:
            self._queued += 1
            self._queue.put((callback, future))
        else:
            callback(future)

    def close(self) -> None:
        self._queue.put(None)

    def _serve(self) -> None:
        while item := self._queue.get():
            try:
                item[0](item[1])
            except BaseException:
                logging.getLogger("concurrent.futures").exception("exception calling callback for %r", item[1])
            del item
            self._finished += 1
            if self.idle:
                self._on_idle()

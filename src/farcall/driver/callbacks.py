"""Runs done-callbacks away from the driver, so that one may block, or wait for another task."""

import functools
import logging
import threading
from collections.abc import Callable
from typing import TypeVar

from ..system.threads import Threads

F = TypeVar("F")


class Callbacks:
    """A callback that is due in `driver_thread` goes to `thread`. Any other runs where it is, as with any future."""

    def __init__(self, thread: Threads, driver_thread: threading.Thread) -> None:
        self.thread, self._driver_thread = thread, driver_thread

    def run(self, callback: Callable[[F], object], future: F) -> None:
        if threading.current_thread() is self._driver_thread:
            self.thread.run(functools.partial(_call, callback, future))
        else:
            callback(future)


def _call(callback: Callable[[F], object], future: F) -> None:
    try:
        callback(future)
    except BaseException:
        logging.getLogger("concurrent.futures").exception("exception calling callback for %r", future)

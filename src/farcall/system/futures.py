"""This module holds every use of the private fields of `concurrent.futures.Future`."""

import _thread
import threading
from concurrent.futures import Future
from typing import Any

# The driver unpacks nothing. It leaves this as the result of a future whose value is still packed.
PACKED: Any = object()


def mark_cancelled(future: Future[Any]) -> None:
    Future.cancel(future)
    future.set_running_or_notify_cancel()


class _LeanCondition(_thread.RLock):  # type: ignore[misc]
    """This is a lock that becomes a condition when somebody waits on it.

    Most futures are never waited for, and a real condition is nine objects for the garbage collector to visit.
    """

    __slots__ = ("_real",)

    def wait(self, timeout: float | None = None) -> bool:
        real = self._real = getattr(self, "_real", None) or threading.Condition(self)
        return real.wait(timeout)

    def notify_all(self) -> None:
        if real := getattr(self, "_real", None):
            del self._real
            real.notify_all()


def set_up(future: Any) -> None:
    """Do what `Future.__init__` does, with a lean condition."""
    future._condition, future._state, future._result, future._exception = _LeanCondition(), "PENDING", None, None
    future._waiters, future._done_callbacks = [], []


def is_locked_by_this_thread(future: Any) -> bool:
    return bool(future._condition._is_owned())

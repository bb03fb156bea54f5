"""What the driver leaves in a future, without unpacking anything, and every use of `Future`'s private fields."""

import _thread
import threading
from concurrent.futures import Future
from typing import Any

# The stored result of a future whose value is still packed.
PACKED: Any = object()


def mark_cancelled(future: Future[Any]) -> None:
    Future.cancel(future)
    future.set_running_or_notify_cancel()


class _LeanCondition(_thread.RLock):  # type: ignore[misc]
    """Most futures are never waited for, and a real condition is nine objects for the garbage collector to visit."""

    __slots__ = ("_real",)

    def wait(self, timeout: float | None = None) -> bool:
        real = self._real = getattr(self, "_real", None) or threading.Condition(self)
        return real.wait(timeout)

    def notify_all(self) -> None:
        if real := getattr(self, "_real", None):
            del self._real
            real.notify_all()


def set_up(future: Any) -> None:
    """In place of `Future.__init__`."""
    future._condition, future._state, future._result, future._exception = _LeanCondition(), "PENDING", None, None
    future._waiters, future._done_callbacks = [], []


def is_locked_by_this_thread(future: Any) -> bool:
    return bool(future._condition._is_owned())

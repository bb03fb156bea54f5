"""This module holds every use of the private fields of `concurrent.futures.Future`."""

import _thread
from concurrent.futures import Future
from typing import Any, TypeVar

from .processes import at_fork

T = TypeVar("T")

# The driver unpacks nothing. It leaves this as the result of a future whose value is still packed.
PACKED: Any = object()
# This guards the state of each future that has no condition yet. It is held only for a few assignments.
_first_use = _thread.RLock()
at_fork(after_in_child=lambda: _first_use._at_fork_reinit())  # type: ignore[attr-defined]


def mark_cancelled(future: Future[Any]) -> None:
    Future.cancel(future)
    future.set_running_or_notify_cancel()


class _LeanCondition(_thread.RLock):  # type: ignore[misc]
    """This is as much of `threading.Condition` as a future uses, in one object where that takes nine."""

    __slots__ = ("gates",)
    # A held lock for each thread that waits.
    gates: tuple[_thread.LockType, ...]

    def wait(self, timeout: float | None = None) -> bool:
        gate = _thread.allocate_lock()
        gate.acquire()
        self.gates += (gate,)
        saved = self._release_save()  # type: ignore[attr-defined]
        try:
            return gate.acquire(True, -1 if timeout is None else max(0, timeout))
        finally:
            self._acquire_restore(saved)  # type: ignore[attr-defined]
            if self.gates:
                self.gates = tuple(other for other in self.gates if other is not gate)

    def notify_all(self) -> None:
        gates, self.gates = self.gates, ()
        for gate in gates:
            gate.release()


class LeanFuture(Future[T]):
    """This future gets its condition, waiters and callbacks only when one is needed.

    Most futures of a loop end before anybody asks for them, and those parts would only burden the garbage collector.
    """

    _state, _result, _exception = "PENDING", None, None
    _made: _LeanCondition | None = None

    def __init__(self) -> None:
        """Make none of the parts yet."""

    @property
    def _condition(self) -> _LeanCondition:  # type: ignore[override]
        """`Future` takes this before it touches any other field."""
        if self._made is None:
            condition = _LeanCondition()
            condition.gates = ()
            lists: tuple[list[Any], list[Any]] = [], []
            with _first_use:
                if self._made is None:
                    self._waiters, self._done_callbacks = lists
                    self._made = condition
        return self._made

    def set_result(self, result: T) -> None:
        with _first_use:
            if self._made is None and self._state == "PENDING":
                self._result = result
                self._state = "FINISHED"
                return
        Future.set_result(self, result)

    def _result_or(self, default: object) -> Any:
        """Return the result if there is one by now. This takes no lock, since the state is set last."""
        return self._result if self._state == "FINISHED" and self._exception is None else default

    def _is_locked_by_this_thread(self) -> bool:
        return bool(self._condition._is_owned())  # type: ignore[attr-defined]

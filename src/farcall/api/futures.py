"""This module defines farcall's futures. They are real ones, whose values are fetched and unpacked when first asked
for.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NoReturn, TypeVar

from ..errors import PackError
from ..submitting.dependencies import Dependency
from ..system.futures import PACKED, LeanFuture, mark_cancelled
from ..work.failures import Unbuilt
from ..work.nodes import Input, Need, Task
from .reader import with_arguments
from .run import Run

T = TypeVar("T")

_LARGE = 1 << 20
_NOT_YET = object()


class TaskFuture(LeanFuture[T], Dependency):
    """This is the future of a call of `submit`, or of one row of an array."""

    # Gives the value that was unpacked last, if it is still there; and whether it has ever been unpacked.
    _cached: Callable[[], Any] | None = None
    _was_unpacked = False
    # For a row of an array: the array, which keeps the results.
    _owner: object = None

    def __init__(self, run: Run, need: Need) -> None:
        self._run, self._run_id, self._need = run, run.id, need

    def __repr__(self) -> str:
        need = self._need
        name = need.name if isinstance(need, Task) else need.node.label(need.indices[0])
        if not self.done():
            state = "running" if self.running() else "pending"
        elif self.cancelled():
            state = "cancelled"
        else:
            error = self._failure(0)
            state = "done" if error is None else f"raised {type(error).__name__}"
        return f"<Future of {name}: {state}>"

    def __reduce__(self) -> NoReturn:
        raise PackError(
            "a future is a dependency only when it is among a task's arguments",
            "Pass it as one, as in ex.submit(fn, future), or use its value: future.result()",
        )

    def running(self) -> bool:
        return isinstance(self._need, Task) and self._need.sent and not self.done()

    def cancel(self) -> bool:
        task, mailbox = self._need, self._run.mailbox
        if not isinstance(task, Task):
            return self.cancelled()  # Rows are cancelled together, through their array.
        with mailbox.lock:
            if task.sent or task.cancelling:
                return task.cancelling
            task.cancelling = True
        mailbox.post(self._run.driver.canceller.cancel_task, task)
        mark_cancelled(self)
        return True

    def add_done_callback(self, fn: Callable[[Future[T]], object]) -> None:
        super().add_done_callback(functools.partial(self._run.call_back, self._need.node.cell_run, fn))

    def result(self, timeout: float | None = None) -> T:
        value: T = self._result_or(_NOT_YET)
        try:
            try:
                if value is _NOT_YET:
                    self._refuse_endless_wait()
                    value = Future.result(self, timeout)
            except Unbuilt as unbuilt:
                unbuilt.__traceback__ = unbuilt.__context__ = None
            else:
                return self._unpacked() if value is PACKED else value
            raise self._failure(0)  # type: ignore[misc]
        finally:
            del self  # The traceback would otherwise tie this future and its exception in a cycle.

    def exception(self, timeout: float | None = None) -> BaseException | None:
        """Return what `result` would raise, as asyncio expects. So this unpacks the value, if that was never done."""
        error = self._failure(timeout)
        if error is None and super().result() is PACKED and not self._was_unpacked:
            try:
                # `concurrent.futures.wait` asks with every future locked, and so the driver could not restore a loss.
                if not (self._is_locked_by_this_thread() and self._run.reader.blob_bytes(self._need)):
                    self._unpacked()
            except Exception as unpacking:
                return unpacking
        return error

    def _as_input(self) -> Input:
        return Input(self._need)

    def _refuse_endless_wait(self) -> None:
        if self._run.mailbox.is_forked and not self.done():
            self._run.mailbox.refuse_if_forked()

    def _failure(self, timeout: float | None) -> BaseException | None:
        self._refuse_endless_wait()
        error = super().exception(timeout)
        if isinstance(error, Unbuilt):
            return with_arguments(error.error, self._need.node, self._need.indices[0])
        return error

    def _unpacked(self) -> Any:
        if self._cached and (value := self._cached()) is not None:
            return value
        value = self._run.reader.read(self._need)
        cached: Callable[[], Any] | None = lambda: value  # noqa: E731
        if self._run.reader.blob_bytes(self._need) >= _LARGE or (type(value) is bytes and len(value) > 4096):
            # Keeping every large value that was looked at would undo the memory budget.
            if type(value) in (bytes, str):
                cached = None
            with contextlib.suppress(TypeError):
                cached = weakref.ref(value)
        self._cached, self._was_unpacked = cached, True
        return value

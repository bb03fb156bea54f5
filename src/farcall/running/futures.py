"""Real `concurrent.futures.Future`s whose values are unpacked, and fetched, when first asked for."""

import contextlib
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

from ..errors import PackError
from ..planning.nodes import Rows, Task

if TYPE_CHECKING:
    from .driver import Driver

T = TypeVar("T")

# The stored result of a future whose value is still packed.
PACKED: Any = object()
_LARGE = 1 << 20


class TaskFuture(Future[T]):
    # Set under the driver's lock. Unlike the base class's state, `_sent` is taken back when a worker returns a
    # task that it did not start, so that it can be cancelled again.
    _sent = False
    _cancelling = False
    _recall: Callable[[], Any] | None = None
    # For a row of an array: the array, which keeps the results.
    _owner: object = None

    def __init__(self, driver: "Driver", need: Task | Rows) -> None:
        super().__init__()
        self._driver, self._need = driver, need

    def __repr__(self) -> str:
        need = self._need
        name = need.work.name if isinstance(need, Task) else need.stage.work.label(need.indices[0])
        if not self.done():
            state = "running" if self.running() else "pending"
        elif self.cancelled():
            state = "cancelled"
        else:
            error = super().exception()
            state = "done" if error is None else f"raised {type(error).__name__}"
        return f"<Future of {name}: {state}>"

    def __reduce__(self) -> NoReturn:
        raise PackError(
            "a future is a dependency only when it is among a task's arguments",
            "Pass it as one, as in ex.submit(fn, future), or use its value: future.result()",
        )

    def running(self) -> bool:
        return self._sent and not self.done()

    def cancel(self) -> bool:
        if not isinstance(self._need, Task):
            return self.cancelled()  # Rows are cancelled together, through their array.
        with self._driver.lock:
            if self._sent or self._cancelling:
                return self._cancelling
            self._cancelling = True
        self._driver.post(self._driver.ledger.cancel_task, self._need)
        self.mark_cancelled()
        return True

    def mark_cancelled(self) -> None:
        super().cancel()
        self.set_running_or_notify_cancel()

    def add_done_callback(self, fn: Callable[[Future[T]], object]) -> None:
        super().add_done_callback(lambda future: self._driver.callbacks.run(fn, future))

    def result(self, timeout: float | None = None) -> T:
        try:
            value: T = super().result(timeout)
            return self._unpacked() if value is PACKED else value
        finally:
            del self  # The traceback would otherwise tie this future and its exception in a cycle.

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        if error is None and super().result() is PACKED and not self._driver.reader.blob_bytes(self._need):
            try:
                self._unpacked()
            except Exception as unpacking:
                return unpacking
        return error

    def _unpacked(self) -> Any:
        if self._recall and (value := self._recall()) is not None:
            return value
        value = self._driver.reader.read(self._need)
        recall: Callable[[], Any] | None = lambda: value  # noqa: E731
        if self._driver.reader.blob_bytes(self._need) >= _LARGE or (type(value) is bytes and len(value) > 4096):
            # Keeping every large value that was looked at would undo the memory budget.
            if type(value) in (bytes, str):
                recall = None
            with contextlib.suppress(TypeError):
                recall = weakref.ref(value)
        self._recall = recall
        return value

"""A small pool of daemon threads, to which an owner that must not wait hands its slow work.

`ThreadPoolExecutor` will not do: it refuses work once the interpreter begins to exit, when a run may still be
finishing.
"""

import contextlib
import threading
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import TypeVar

T = TypeVar("T")
Runnable = Callable[[], object]


class Threads:
    """Runs actions in the order given, at most `most` at once. What one raises goes to `on_error`."""

    def __init__(
        self,
        name: str,
        most: int = 1,
        on_error: Callable[[BaseException], object] = lambda error: None,
        on_idle: Runnable | None = None,
    ) -> None:
        self._name, self._most, self._on_error, self._on_idle = name, most, on_error, on_idle
        self._actions: SimpleQueue[Runnable | None] = SimpleQueue()
        self._lock = threading.Lock()
        self._waiters: list[threading.Event] = []
        self._unfinished = 0
        self._threads: list[threading.Thread] = []
        self._add_thread()

    @property
    def idle(self) -> bool:
        return not self._unfinished

    def is_current(self) -> bool:
        """Whether the caller is one of these threads."""
        return threading.current_thread() in self._threads

    def run(self, action: Runnable) -> None:
        with self._lock:
            self._unfinished += 1
            if self._unfinished > len(self._threads) < self._most:
                with contextlib.suppress(RuntimeError):  # No more threads are allowed, so the action waits its turn.
                    self._add_thread()
        self._actions.put(action)

    def call(self, function: Callable[[], T]) -> "Future[T]":
        future: Future[T] = Future()

        def answer() -> None:
            try:
                future.set_result(function())
            except BaseException as error:
                future.set_exception(error)

        self.run(answer)
        return future

    def wait_until_idle(self, seconds: float | None = None) -> None:
        with self._lock:
            if self.idle:
                return
            self._waiters.append(became_idle := threading.Event())
        became_idle.wait(seconds)

    def end(self) -> None:
        """Let the threads end after the actions so far."""
        for _ in self._threads:
            self._actions.put(None)

    def join(self) -> None:
        """Wait for the threads, which have been told to `end`."""
        for thread in self._threads:
            thread.join()

    def _add_thread(self) -> None:
        thread = threading.Thread(target=self._serve, name=f"farcall-{self._name}", daemon=True)
        thread.start()
        self._threads.append(thread)

    def _serve(self) -> None:
        while action := self._actions.get():
            try:
                action()
            except BaseException as error:
                self._on_error(error)
            del action
            with self._lock:
                self._unfinished -= 1
                while self._waiters and self.idle:
                    self._waiters.pop().set()
            if self._on_idle and self.idle:
                self._on_idle()


# Makes threads from a name and their greatest number.
MakeThreads = Callable[[str, int], Threads]

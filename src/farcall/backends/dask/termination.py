"""Delays a Dask worker's end on SIGTERM, which is otherwise immediate, while the tasks there save their state."""

import asyncio
import contextlib
import os
import signal
import threading
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

# Gives what to wait for, or None if this signal is not a planned one.
Farewell = Callable[[], Awaitable[None] | None]


class _Handler:
    """A signal handler that waits for the farewells, and then passes the signal to the handler that it replaced."""

    def __init__(self, previous: Any) -> None:
        self.previous, self._pid, self._loop = previous, os.getpid(), asyncio.get_running_loop()
        self.farewells: list[Farewell] = []

    def __call__(self, *_: object) -> None:
        signal.signal(signal.SIGTERM, self.previous)
        # A fork inherits the handler, but not the worker.
        waits = [wait for farewell in self.farewells if os.getpid() == self._pid and (wait := farewell())]
        if waits:
            self._waiting = asyncio.run_coroutine_threadsafe(_pass_on_after(waits), self._loop)
        else:
            signal.raise_signal(signal.SIGTERM)


async def _pass_on_after(waits: list[Awaitable[None]]) -> None:
    try:
        await asyncio.gather(*waits, return_exceptions=True)
    finally:
        signal.raise_signal(signal.SIGTERM)


@contextlib.contextmanager
def before_sigterm(farewell: Farewell) -> Iterator[None]:
    """Within the block, have SIGTERM wait for `farewell`. This does nothing in a worker that is a thread of another
    program.
    """
    handler: Any = signal.getsignal(signal.SIGTERM)
    if threading.current_thread() is not threading.main_thread() or handler in (None, signal.SIG_IGN):
        yield
        return
    if not isinstance(handler, _Handler):
        signal.signal(signal.SIGTERM, handler := _Handler(handler))
    handler.farewells.append(farewell)
    try:
        yield
    finally:
        handler.farewells.remove(farewell)
        if not handler.farewells and signal.getsignal(signal.SIGTERM) == handler:
            signal.signal(signal.SIGTERM, handler.previous)

"""`farcall.wait`."""

import concurrent.futures
import contextlib
import time
from collections.abc import Iterable
from concurrent.futures import Future
from typing import Any, NamedTuple

from .arrays import Array, deadline_in

Waitable = Future[Any] | Array[Any]


class Waited(NamedTuple):
    done: set[Waitable]
    not_done: set[Waitable]


def wait(items: Waitable | Iterable[Waitable], timeout: float | None = None) -> Waited:
    """Wait until the futures and arrays have all ended, well or not, or `timeout` seconds have passed."""
    deadline = deadline_in(timeout)
    if not isinstance(items, Future | Iterable):
        raise TypeError(f"items must be futures and arrays, not {type(items).__name__}")
    listed: list[Waitable] = [items] if isinstance(items, Future | Array) else list(items)
    for item in listed:
        if not isinstance(item, Future | Array):
            raise TypeError(f"wait takes futures and arrays, not {type(item).__name__}")
    arrays = {item for item in listed if isinstance(item, Array)}
    futures = {item for item in listed if isinstance(item, Future)}
    done: set[Waitable] = {*concurrent.futures.wait(futures, deadline and deadline - time.monotonic()).done}
    for array in arrays:
        with contextlib.suppress(TimeoutError):
            array._wait(deadline)
            done.add(array)
    return Waited(done, {*listed} - done)

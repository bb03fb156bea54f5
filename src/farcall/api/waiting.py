"""This module implements `farcall.wait` and `farcall.cancel`, which take futures and arrays alike."""

import concurrent.futures
import contextlib
import time
from collections.abc import Iterable
from concurrent.futures import Future
from typing import Any, NamedTuple

from ..system.validation import type_name, wrong_type
from ..work.nodes import Node, Rows
from .arrays import Array, deadline_in
from .executor import Submitter
from .futures import TaskFuture
from .run import Run

Waitable = Future[Any] | Array[Any]


class Waited(NamedTuple):
    """This is what `wait` returns: the items that have ended, and the others."""

    done: set[Waitable]
    not_done: set[Waitable]


def wait(items: Waitable | Iterable[Waitable], timeout: float | None = None) -> Waited:
    """Wait until the futures and arrays have all ended, well or not, or `timeout` seconds have passed."""
    deadline = deadline_in(timeout)
    listed = _listed(items, "wait")
    arrays = {item for item in listed if isinstance(item, Array)}
    futures = {item for item in listed if isinstance(item, Future)}
    for future in futures:
        if isinstance(future, TaskFuture):
            future._refuse_endless_wait()
    done: set[Waitable] = {*concurrent.futures.wait(futures, deadline and deadline - time.monotonic()).done}
    for array in arrays:
        with contextlib.suppress(TimeoutError):
            array._wait(deadline)
            done.add(array)
    return Waited(done, {*listed} - done)


def cancel(items: Submitter | Waitable | Iterable[Submitter | Waitable]) -> None:
    """Cancel the futures, the arrays, or all of an executor's work, and stop what runs. The executor stays usable."""
    by_run: dict[Run, list[Node | Rows]] = {}
    for item in _listed(items, "cancel", Submitter):
        if isinstance(item, Submitter):
            item._run.cancel(None)
        elif isinstance(item, Array):
            by_run.setdefault(item._run, []).append(item._stage)
        elif isinstance(item, TaskFuture):
            by_run.setdefault(item._run, []).append(item._need)
        else:
            item.cancel()
    for run, targets in by_run.items():
        run.cancel(targets)


def _listed(items: Any, function: str, *others: type) -> list[Any]:
    kinds: Any = Future, Array, *others
    if not isinstance(items, (Iterable, kinds)):
        raise wrong_type("items", "futures and arrays", items)
    listed = [items] if isinstance(items, kinds) else list(items)
    for item in listed:
        if not isinstance(item, kinds):
            raise TypeError(f"{function} takes futures and arrays, not {type_name(item)}")
    return listed

"""The worker's side of lending: it rebuilds what the script has lent. Payloads name these functions."""

import functools
import multiprocessing
import os
import threading
from multiprocessing import connection, heap, reduction
from typing import Any

from ...errors import UnpackError

# The lender's address, and its key for the object.
Loan = tuple[Any, str]


class _Links(threading.local):
    """This thread's connections to lenders. Each thread has its own, because it may have to wait on one."""

    def __init__(self) -> None:
        # By process too, since a fork must not use its parent's.
        self.open: dict[tuple[int, Any], Any] = {}


_links = _Links()


def _link_to(address: Any) -> Any:
    place = os.getpid(), address
    if place not in _links.open:
        try:
            _links.open[place] = connection.Client(address, authkey=multiprocessing.current_process().authkey)
        except (OSError, multiprocessing.AuthenticationError) as error:
            raise UnpackError(
                "a multiprocessing lock, queue or value works only on the local workers of the script that made it"
            ) from error
    return _links.open[place]


def _ask(loan: Loan, operation: str, *args: object) -> Any:
    address, key = loan
    link = _link_to(address)
    try:
        link.send((key, operation, args))
        error, value = link.recv()
    except BaseException:  # The answer would be taken for that of the next question.
        _links.open.pop((os.getpid(), address)).close()
        raise
    if error:
        raise error
    return value


def _descriptor(loan: Loan) -> int:
    _ask(loan, "descriptor", os.getpid())
    return reduction.recv_handle(_link_to(loan[0]))


class _BorrowedSemaphore:
    """Takes the place of the system's semaphore inside a lock, and has the script's process do each operation."""

    def __init__(self, loan: Loan) -> None:
        self._loan = loan

    def acquire(self, block: bool = True, timeout: float | None = None) -> Any:
        return _ask(self._loan, "acquire", block, timeout)

    def __enter__(self) -> Any:
        return _ask(self._loan, "__enter__")

    def __exit__(self, *_: object) -> None:
        _ask(self._loan, "__exit__")

    def __getattr__(self, name: str) -> Any:
        if name not in ("release", "_count", "_get_value", "_is_mine", "_is_zero"):
            raise AttributeError(name)
        return functools.partial(_ask, self._loan, name)


def borrow_lock(cls: type, loan: Loan) -> Any:
    _link_to(loan[0])
    lock: Any = object.__new__(cls)
    # As one that was made for forking: a task's forks can use it, and it refuses to go to other processes.
    lock._semlock, lock._is_fork_ctx = _BorrowedSemaphore(loan), True
    lock._make_methods()
    return lock


@functools.lru_cache(64)
def borrow_arena(size: int, loan: Loan) -> Any:
    arena: Any = heap.Arena
    return arena(size, _descriptor(loan))


def borrow_pipe(cls: type, readable: bool, writable: bool, loan: Loan) -> Any:
    return cls(_descriptor(loan), readable, writable)

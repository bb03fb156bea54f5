"""The script's side of lending: it keeps what was lent, and answers the workers that have this process's key."""

import collections
import contextlib
import functools
import multiprocessing
import os
import sys
import threading
import time
import weakref
from multiprocessing import connection, reduction
from typing import Any

from ...system.processes import at_fork
from .. import context
from ..leases import KeepAlive
from . import is_allowed

# How often a thread that waits for a lock looks whether its worker is still there.
_LOOK_SECONDS = 0.2

# What is lent now, by the id of the object and by the key that workers know it by.
_by_id: weakref.WeakValueDictionary[int, KeepAlive] = weakref.WeakValueDictionary()
_by_key: weakref.WeakValueDictionary[object, KeepAlive] = weakref.WeakValueDictionary()


def lend(obj: object) -> str | None:
    """Lend `obj` to the payload that is being packed, and return its key. Return None if it may not be lent.

    What an initializer has brought, a task may hold too: the script's global for a lock is often the workers' as well.
    """
    notes, loan = context.current.notes, _by_id.get(id(obj))
    if notes is None or not (loan or is_allowed.get()):
        return None
    if loan is None:
        loan = KeepAlive(os.urandom(16).hex(), obj)
        _by_id[id(obj)] = _by_key[loan.key] = loan
    notes.leases.add(loan)
    return str(loan.key)


@functools.cache
def address() -> Any:
    """Where workers can ask: a socket in a private folder, or a named pipe."""
    listener = connection.Listener(backlog=128)
    threading.Thread(target=_accept, args=(listener,), name="farcall-lender", daemon=True).start()
    return listener.address


def _accept(listener: connection.Listener) -> None:
    # If it fails, as it does at exit on Windows, it is closed so that no worker waits for an answer.
    with contextlib.suppress(OSError), listener:
        while True:
            threading.Thread(target=_Borrower(listener.accept()).serve, name="farcall-lender", daemon=True).start()


class _Borrower:
    """One thread of one worker. It is served by a thread of its own, which owns the reentrant locks in its place."""

    def __init__(self, link: Any) -> None:
        self._link = link
        # How many times it has entered each lock, or acquired a reentrant one, and has yet to release it.
        self._owed: collections.Counter[Any] = collections.Counter()

    def serve(self) -> None:
        key = bytes(multiprocessing.current_process().authkey)
        with self._link, contextlib.suppress(EOFError, OSError, multiprocessing.AuthenticationError):
            connection.deliver_challenge(self._link, key)
            connection.answer_challenge(self._link, key)
            while True:
                self._answer(*self._link.recv())
        # A task that was killed inside `with lock:` would otherwise hold up all others for ever.
        for lock in self._owed.elements():
            with contextlib.suppress(ValueError):
                lock.release()

    def _answer(self, key: str, operation: str, args: tuple[Any, ...]) -> None:
        lent = _by_key.get(key)
        if lent is None:
            self._link.send((LookupError("the executor that lent this multiprocessing object has closed"), None))
        elif operation == "descriptor":
            self._link.send((None, None))
            descriptor = lent.kept.fd if hasattr(lent.kept, "fd") else lent.kept.fileno()
            reduction.send_handle(self._link, descriptor, *args)
        else:
            try:
                value = self._operate(lent.kept, operation, args)
            except (AssertionError, NotImplementedError, TypeError, ValueError) as error:
                self._link.send((error, None))
            else:
                self._link.send((None, value))

    def _operate(self, wrapper: Any, operation: str, args: tuple[Any, ...]) -> Any:
        from multiprocessing.synchronize import RLock

        lock = wrapper._semlock
        if operation in ("acquire", "__enter__"):
            acquired = self._acquire(lock, *args)
            # A plain `acquire` may be a signal that somebody else answers. Within a block it ends a condition's wait.
            if acquired and (operation == "__enter__" or isinstance(wrapper, RLock) or lock in self._owed):
                self._owed[lock] += 1
            return acquired
        if operation in ("release", "__exit__"):
            lock.release()
            if self._owed[lock]:
                self._owed[lock] -= 1
            if operation == "__exit__" and not self._owed[lock]:
                del self._owed[lock]
            return None
        return getattr(lock, operation)()

    def _acquire(self, lock: Any, block: bool = True, timeout: float | None = None) -> bool:
        if not block:
            return bool(lock.acquire(False))
        deadline = time.monotonic() + (sys.maxsize if timeout is None else timeout)
        while not lock.acquire(True, max(0, min(_LOOK_SECONDS, deadline - time.monotonic()))):
            if time.monotonic() >= deadline:
                return False
            if self._link.poll():  # It sends nothing while it waits, so it has gone.
                raise EOFError
        return True


def _forget_after_fork() -> None:
    address.cache_clear()
    _by_id.clear()


at_fork(after_in_child=_forget_after_fork)

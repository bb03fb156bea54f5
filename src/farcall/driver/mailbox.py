"""This module is the only way into the driver's thread, and the way in which that has others wait for it."""

import functools
import threading
import weakref
from collections.abc import Callable, Iterator
from queue import Empty, SimpleQueue
from typing import Any, NoReturn, TypeVar, TypeVarTuple

from ..system.processes import at_fork
from ..system.threads import Threads

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")
# An event is a call for the driver's thread to make: a handler and its arguments.
Event = tuple[Callable[..., object], tuple[Any, ...]]

_EVENTS_PER_TURN = 4096
_MOST_HELPERS = 16
_mailboxes: "weakref.WeakSet[Mailbox]" = weakref.WeakSet()


class Mailbox:
    """The mailbox is the driver's queue of events. It also knows whether the run still takes new work.

    No other thread changes a run's state. One that has news posts a method of one of the driver's parts, and the
    driver calls it in its turn. The driver, for its part, never waits for a disk or a network: it defers that to a
    helper thread, which posts the answer. A simulation gives its own `threads` and `clock`.
    """

    def __init__(self, threads: type[Threads], clock: Callable[[], float]) -> None:
        self.clock, self._make_threads = clock, threads
        self.is_forked = False
        _mailboxes.add(self)
        self._events: SimpleQueue[Event] = SimpleQueue()
        # The handler and items of the latest event, while `offer_in_series` may still add to it.
        self._series: tuple[Callable[[Any], object], list[Any]] | None = None
        # This also guards what the driver and the user's threads both set on a task.
        self.lock = threading.Lock()
        # Closing, only callbacks may add work, to extend the graph that a shutdown waits for. Sealed, nobody may.
        self.closing = self.sealed = False
        # What to add to the refusal of new work, if the user has not shut the run down.
        self.why_shut = ""
        self.closed = threading.Event()
        self.error: BaseException | None = None
        # Done-callbacks run in a thread of their own, so that one may block, or wait for another task.
        self.callbacks = threads("callbacks", on_idle=self._wake_if_closing)
        self._threads = [self.callbacks]
        self._helpers = self.threads("helper", _MOST_HELPERS)

    @property
    def is_empty(self) -> bool:
        return self._events.empty()

    def post(self, handler: Callable[[*Arguments], object], *arguments: *Arguments) -> None:
        """Have the driver make a call. This is safe in any thread, and in finalizers."""
        if not self.closed.is_set():
            self._events.put((handler, arguments))
            self._series = None

    def poster(self, handler: Callable[..., object], *first: object) -> Callable[..., None]:
        """Return a callback for other threads, which posts the handler with these arguments and then its own."""
        return functools.partial(self.post, handler, *first)

    def offer(self, handler: Callable[[*Arguments], object], *arguments: *Arguments) -> None:
        """Post new work, or raise if the run takes no more."""
        with self.lock:
            if self.closing or self.is_forked:
                self.refuse_if_shut()
            self._events.put((handler, arguments))
            self._series = None

    def offer_in_series(self, handler: Callable[[T], object], item: T) -> None:
        """Do what `offer` does, for a hot loop. Items with nothing in between share an event."""
        with self.lock:
            if self.closing or self.is_forked:
                self.refuse_if_shut()
            if (series := self._series) and series[0] == handler:
                series[1].append(item)
            else:
                series = self._series = handler, [item]
                self._events.put((self._handle_series, series))

    def defer(self, work: Callable[[], T], then: Callable[[T], object], threads: Threads | None = None) -> None:
        """Have a helper, or one of `threads`, do something that may wait. The driver then gets what it returns."""
        (threads or self._helpers).run(lambda: self.post(then, work()))

    def threads(self, name: str, most: int) -> Threads:
        """Return threads that last as long as the run, and that end it if they raise."""
        self._threads.append(self._make_threads(name, most, lambda error: self.post(_raise, error)))
        return self._threads[-1]

    def take(self, pause: float) -> Iterator[Event]:
        """Yield what has come, or comes within `pause` seconds; but not so much that nothing is sent meanwhile."""
        try:
            yield self._events.get(timeout=pause)
        except Empty:
            return
        for _ in range(_EVENTS_PER_TURN):
            if self._events.empty():
                return
            yield self._events.get()

    def refuse_if_shut(self) -> None:
        if self.error:
            raise type(self.error)(f"the executor has stopped: {self.error}") from self.error
        if self.closing and (self.sealed or not self.callbacks.is_current()):
            raise RuntimeError(f"cannot schedule new futures after shutdown{self.why_shut}")
        self.refuse_if_forked()

    def refuse_if_forked(self) -> None:
        """Raise in a forked process. That has a copy of the run but no driver, so it would wait for ever."""
        if self.is_forked:
            raise RuntimeError(
                "an executor cannot be used in a forked process, and neither can its results that are unfinished or "
                "still on the cluster. Call result() before the fork, or make a new executor there."
            )

    def shut(self, seal: bool = False, error: BaseException | None = None) -> None:
        with self.lock:
            self.closing, self.sealed, self.error = True, self.sealed or seal, self.error or error

    def end_threads(self) -> None:
        for threads in self._threads:
            threads.end()

    def close(self) -> None:
        self.shut(seal=True)
        self.closed.set()
        self._series = None
        while not self._events.empty():
            self._events.get()

    def _handle_series(self, handler: Callable[[T], object], items: list[T]) -> None:
        with self.lock:
            self._series = None
        rest = iter(items)
        try:
            for item in rest:
                handler(item)
        except BaseException:
            self.post(self._handle_series, handler, list(rest))  # The run stops, and must end these too.
            raise

    def _wake_if_closing(self) -> None:
        if self.closing:
            self.post(self.shut)


def _note_fork() -> None:
    for mailbox in _mailboxes:
        mailbox.is_forked = True


at_fork(after_in_child=_note_fork)


def _raise(error: BaseException) -> NoReturn:
    raise error

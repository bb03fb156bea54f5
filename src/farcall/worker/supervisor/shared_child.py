"""Lets the batches of concurrent tasks share one child.

To its `Process`, all that such a child does is one long batch. A thread follows that, and passes what the child says
and prints on to the `Seat` of each task. To the host, a seat is like a child that the task has to itself.
"""

import itertools
import math
import queue
import re
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from ...protocol.batches import (
    Called,
    Disturbing,
    Fault,
    Located,
    News,
    Note,
    Order,
    Outcome,
    SeatNews,
    decode_news,
    encode,
)
from ...protocol.pipes import BE_CONCURRENT, CANCEL, FINISH, LOCATE, NO_SEAT
from .output import MARK, Output
from .process import GRACE_SECONDS, IMPORTING_SECONDS, AwakeClock, Process

# A child with no task waits this long for another, before it goes back among the idle ones.
_LINGERING_SECONDS = 0.5
# There may be a thousand seats, and each has a thread that looks up this often, and may then report. That costs
# the client as much as a whole task. But a rate must hear of a start before its period, often a second, is over.
_POLL_SECONDS = 0.8
_SECONDS_BETWEEN_STACKS = 1.5
_UNFINISHED_MARK = re.compile(rb"\x00(\x01\d{0,20})?\Z")
# Any task in a child may have caused these.
_FAILURES = "crash", "killed", "memory", "frozen"

# No number is used twice, since a task may leave a thread that goes on printing.
_seat_numbers = itertools.count(NO_SEAT + 1)


class SharedChild:
    """A child with the seats of the tasks that run in it. Any thread may use it.

    When it has no more tasks or has died, `on_end` is called with it and with whether its process can serve again.
    """

    def __init__(self, process: Process, order: Order, on_end: Callable[["SharedChild", bool], object]) -> None:
        self.process, self._world, self._on_end = process, order.world, on_end
        # All results would wait for that. If memory runs out, each task runs again alone, and is measured there.
        process.meter.counts_descendants = False
        self._lock = threading.Lock()
        self._seats: dict[int, Seat] = {}
        # How many more tasks may be given a seat, if there is a limit; and whether none may.
        self._tasks_left, self._is_closed = order.most_tasks, False
        # The messages that wait while the child does not listen: not yet, or no longer.
        self._unsent: list[bytes] | None = []
        self._finishes_at = time.monotonic() + _LINGERING_SECONDS
        self._is_evicting = False
        self._output = _SortedOutput(self._print)
        self._thread = threading.Thread(target=self._follow, name="farcall-shared-child", daemon=True)

    @property
    def size(self) -> int:
        return len(self._seats)

    def takes(self, order: Order) -> bool:
        return not self._is_closed and self._tasks_left != 0 and order.world == self._world

    def seat(self, order: Order) -> "Seat | None":
        """Return a seat for an order's task, if the child takes it."""
        with self._lock:
            if not self.takes(order):
                return None
            if self._tasks_left:
                self._tasks_left -= 1
            seat = Seat(self, next(_seat_numbers))
            self._seats[seat.number] = seat
            if not self._thread.ident:
                self._thread.start()
            return seat

    def leave(self, seat: "Seat") -> None:
        with self._lock:
            del self._seats[seat.number]
            self._finishes_at = time.monotonic() + _LINGERING_SECONDS

    def send(self, seat: int, message: bytes | str) -> None:
        with self._lock:
            if self._unsent is not None:
                self._unsent.append(encode((seat, message)))
            else:
                self.process.send(encode((seat, message)))

    def evict(self) -> None:
        """End the child for the sake of one task. The others are not to blame."""
        self._is_closed = self._is_evicting = True
        self.process.cancel()

    def finish(self) -> None:
        """Have the child take no more tasks, as soon as it has none."""
        self._finishes_at = 0
        self._finish_if_due()

    def join(self) -> None:
        """Wait until the child, which has been told to `finish`, has been given back."""
        self._thread.join(GRACE_SECONDS)
        if self._thread.is_alive():
            self.evict()
            self._thread.join()

    def _follow(self) -> None:
        end: Outcome | Fault = Fault("killed", 0, "its supervisor failed")
        try:
            end = self.process.run(BE_CONCURRENT, None, self._output, self._tick)
        finally:
            with self._lock:
                self._is_closed, self._unsent, seats = True, [], list(self._seats.values())
            can_serve = isinstance(end, Outcome) and not end.is_last and self._tasks_left is None
            if not can_serve:
                self.process.close(Output() if isinstance(end, Outcome) else None)
            if isinstance(end, Fault):
                for seat in seats:
                    seat.events.put(self._for_each(end, len(seats)))
            self._on_end(self, can_serve)

    def _for_each(self, fault: Fault, tasks: int) -> Fault:
        """Return what the child's fault means for each of so many tasks that were in it."""
        if self._is_evicting:
            return Fault("evicted", 0, "its process was ended, to stop another task in it")
        if tasks > 1 and fault.kind in _FAILURES and not self.process.was_terminated:
            return Fault("suspected", 0, f"{fault.text}, with {tasks} tasks in it")
        return fault

    def _tick(self, news: News | None) -> None:
        if isinstance(news, SeatNews):
            self._pass_on(news.seat, decode_news(news.news))
        elif isinstance(news, Note) and self._unsent is not None:  # Its first word.
            self._begin_to_send()
        elif isinstance(news, Note):
            for seat in list(self._seats.values()):
                seat.events.put(news)
        elif not self._seats:
            self._finish_if_due()

    def _finish_if_due(self) -> None:
        with self._lock:
            if not self._seats and self._unsent is None and time.monotonic() > self._finishes_at:
                self.process.send(encode((NO_SEAT, FINISH)))
                self._is_closed, self._unsent = True, []

    def _begin_to_send(self) -> None:
        with self._lock:
            for message in self._unsent or []:
                self.process.send(message)
            self._unsent = None

    def _pass_on(self, number: int, news: News) -> None:
        if isinstance(news, Outcome):
            self.process.drain(self._output)
            self._is_closed |= news.is_last
        if seat := self._seats.get(number):
            seat.hear(news)

    def _print(self, number: int, stream: str, data: bytes) -> None:
        """Give output to its task. What no running task is known to have printed goes to the oldest."""
        if seat := self._seats.get(number) or next(iter(list(self._seats.values())), None):
            seat.events.put(_Written(stream, data))


class _Written(NamedTuple):
    """Some bytes that a task has written to one of its streams."""

    stream: str
    data: bytes


class _SortedOutput(Output):
    """The output of a shared child. It is split at the marks, and `give` gets each part with its seat and stream."""

    def __init__(self, give: Callable[[int, str, bytes], object]) -> None:
        super().__init__()
        self._give = give
        # By stream: the seat of the last mark, and the start of a mark whose rest has yet to come.
        self._seats: dict[str, int] = {}
        self._unfinished: dict[str, bytes] = {}

    def add(self, stream: str, data: bytes) -> None:
        self._keep_tail(stream, data)
        data = self._unfinished.pop(stream, b"") + data
        if unfinished := _UNFINISHED_MARK.search(data):
            data, self._unfinished[stream] = data[: unfinished.start()], unfinished[0]
        for index, part in enumerate(MARK.split(data)):
            if index % 2:
                self._seats[stream] = int(part)
            elif part:
                self._give(self._seats.get(stream, NO_SEAT), stream, part)


class Seat:
    """The place of one task in a shared child. It is `Supervised` as a `Process` is."""

    # The task's position in its batch. A seat serves once, so it was never idle.
    row, idle_since = 0, 0.0

    def __init__(self, child: SharedChild, number: int) -> None:
        self._child, self.number = child, number
        self.pid, self.kind = child.process.pid, child.process.kind
        self.events: queue.SimpleQueue[News | Fault | _Written | None] = queue.SimpleQueue()
        self._called_at, self._located = 0.0, Located("", is_in_a_thread=False)
        self._next_stack_at = time.monotonic() + _SECONDS_BETWEEN_STACKS
        self._cancelled, self._grace = False, GRACE_SECONDS
        self._clock, self._timeout = AwakeClock(), math.inf

    @property
    def was_terminated(self) -> bool:
        return self._child.process.was_terminated

    @property
    def peak(self) -> int:
        return self._child.process.peak

    def space_checkpoints(self, seconds: float) -> None:
        self._child.process.space_checkpoints(seconds)

    def ask_to_move(self) -> None:
        self._child.process.ask_to_move()

    def called_at(self, *, has_ended: bool) -> float:
        return self._called_at

    def sample_stack(self, now: float) -> str:
        """Return where the task was a moment ago, and now and then ask again."""
        if now >= self._next_stack_at:
            self._next_stack_at = now + _SECONDS_BETWEEN_STACKS
            self._child.send(self.number, LOCATE)
        return self._located.stack

    def cancel(self, grace: float = GRACE_SECONDS) -> None:
        self._grace, self._cancelled = grace, True
        self.events.put(None)

    def hear(self, news: News) -> None:
        """Take in what the child says of the task. Its thread is woken only if it has something to do."""
        if isinstance(news, Called):
            self._called_at = news.at
            if self._timeout == math.inf:
                return
        self.events.put(news)

    def close(self, output: Output | None = None) -> None:
        """Do nothing: `run` has left the seat, and the child is not this task's to end."""

    def run(
        self, request: bytes, timeout: float | None, output: Output, tick: Callable[[News | None], None]
    ) -> Outcome | Fault:
        """Run the task as `Process.run` runs a batch. After a fault it runs no longer, though the child may live."""
        self._timeout = timeout or math.inf
        try:
            self._child.send(self.number, request)
            return self._follow(output, tick)
        finally:
            self._child.leave(self)

    def _follow(self, output: Output, tick: Callable[[News | None], None]) -> Outcome | Fault:
        # Its time counts from when it was sent, and then from when it was called.
        deadline, in_its_place = self._clock() + IMPORTING_SECONDS + self._timeout, None
        while not isinstance(event := self._next_event(output, deadline - self._clock()), Outcome | Fault):
            if isinstance(event, Called):
                deadline = self._clock() + self._timeout
            elif isinstance(event, Disturbing):
                in_its_place = Fault("suspected", 0, f"it {event.deed}, so it needs a process of its own")
            tick(event)
            if self._cancelled:
                return self._stop(Fault("killed", 0, "it was stopped"), output, self._grace)
            if self._clock() > deadline:
                fault = Fault("timeout", 0, f"it ran longer than its timeout of {self._timeout:g} s")
                return self._stop(fault, output, GRACE_SECONDS)
        return in_its_place or event

    def _next_event(self, output: Output, seconds: float = _POLL_SECONDS) -> News | Fault | None:
        """Wait a moment, and at most so long, for what comes next. Output is put away, and counts as nothing."""
        try:
            event = self.events.get(timeout=max(0, min(seconds, _POLL_SECONDS)))
        except queue.Empty:
            return None
        if isinstance(event, _Written):
            output.add(event.stream, event.data)
            return None
        if isinstance(event, Located):
            self._located = event
        return event

    def _stop(self, fault: Fault, output: Output, grace: float) -> Fault:
        """Stop the task because of `fault`. A coroutine is cancelled. If that is not possible, the child is ended."""
        self._child.send(self.number, CANCEL)
        deadline, has_neighbours = self._clock() + grace, self._child.size > 1
        while not isinstance(event := self._next_event(output), Outcome | Fault):
            if self._located.is_in_a_thread or self._clock() > deadline:
                self._child.evict()
        # A coroutine that does not end when it is cancelled may only have been kept from its turn by a neighbour.
        is_certain = isinstance(event, Outcome) or self._located.is_in_a_thread or not has_neighbours
        if fault.kind == "timeout" and not is_certain:
            return Fault("suspected", 0, "it passed its timeout while some task held up its process")
        return fault._replace(stack=self._located.stack) if fault.kind == "timeout" else fault

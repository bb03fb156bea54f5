"""This module limits how many batches are with the engine, however many distinct requests there are.

An engine that is handed a million tasks slows down or refuses them, and they could no longer be cancelled or batched
better. So it gets at most two batches for each slot, and the rest waits on the client.
"""

import collections
import math

from ..protocol.resources import Amounts, Capacity
from .batches import BatchRecord
from .lanes import Lane
from .pacing import Timing

_MOST_IDLE_LANES = 64
_BATCHES_PER_SECOND = 1000


class Window:
    """A window is a group of lanes that compete for the same slots. They take turns, and share one limit."""

    def __init__(self) -> None:
        # Those that have work, by request.
        self.lanes: collections.OrderedDict[Amounts, Lane] = collections.OrderedDict()
        # The batches that hold a place in it.
        self.busy = 0


class Windows:
    """This has a lane for each request, and sorts the lanes into a few windows.

    Requests share a window if they name the same resources, and about as many of each can run at once. Where that is
    not known, or is none, their amounts must be within a factor of two.
    """

    def __init__(self, capacity: Capacity, timing: Timing) -> None:
        self.lanes: dict[Amounts, Lane] = {}
        self.window_of: dict[Amounts, Window] = {}
        self._windows: dict[object, Window] = {}
        self._engines_timing = timing
        self.resize(capacity)

    def resize(self, capacity: Capacity) -> None:
        """Sort the lanes anew, after a change of workers."""
        waiting = self.waiting()
        self.capacity, self._windows = capacity, {}
        # On a large cluster batches are longer, so that one client can keep every slot supplied.
        seconds = max(self._engines_timing.batch_seconds, capacity.slots_for(()) / _BATCHES_PER_SECOND)
        self.timing = Timing(seconds, self._engines_timing.overhead)
        for request, lane in self.lanes.items():
            self._place(request, lane)
        for request in waiting:
            self.lane_to_fill(request)

    def lane(self, request: Amounts) -> Lane:
        if (lane := self.lanes.get(request)) is None:
            lane = self.lanes[request] = Lane()
            self._place(request, lane)
        return lane

    def lane_to_fill(self, request: Amounts) -> Lane:
        """Return a lane to which the caller adds work, and give it turns."""
        lane = self.lane(request)
        self.window_of[request].lanes[request] = lane
        return lane

    def waiting(self) -> dict[Amounts, Lane]:
        """Return the lanes that have work."""
        return {request: lane for window in self._windows.values() for request, lane in window.lanes.items()}

    def take(self) -> BatchRecord | None:
        """Return the next batch for which a window has room."""
        for window in self._windows.values():
            while window.lanes:
                request = next(iter(window.lanes))
                if batch := self.take_from(request, window.busy):
                    return batch
                if request in window.lanes:
                    break
        return None

    def take_from(self, request: Amounts, busy: int) -> BatchRecord | None:
        """Return the next batch of a lane that has work, as if `busy` batches were in its window."""
        lane, lanes = self.lanes[request], self.window_of[request].lanes
        batch = lane.take(busy, self.timing)
        if not lane.has_work:
            del lanes[request]
        elif batch:
            lanes.move_to_end(request)
        if not batch:
            self._forget_if_unused(request)
        return batch

    def occupy(self, batch: BatchRecord) -> None:
        batch.holds_place = True
        self.lane(batch.options.resources).in_window += 1
        self.window_of[batch.options.resources].busy += 1

    def vacate(self, batch: BatchRecord) -> None:
        """Let another batch take this one's place, if it still has one."""
        if batch.holds_place:
            batch.holds_place, request = False, batch.options.resources
            self.lanes[request].in_window -= 1
            self.window_of[request].busy -= 1
            self._forget_if_unused(request)

    def _forget_if_unused(self, request: Amounts) -> None:
        if len(self.lanes) > _MOST_IDLE_LANES and not (
            self.lanes[request].in_window or request in self.window_of[request].lanes
        ):
            del self.lanes[request], self.window_of[request]

    def _place(self, request: Amounts, lane: Lane) -> None:
        lane.slots = self.capacity.slots_for(request)
        if lane.slots and self.capacity.is_known:
            kind: object = lane.slots.bit_length(), *(name for name, _ in request)
        else:
            kind = tuple((name, math.frexp(amount)[1]) for name, amount in request)
        window = self.window_of[request] = self._windows.setdefault(kind, Window())
        window.busy += lane.in_window

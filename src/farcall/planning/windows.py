"""Limits how much is with the engine, however many distinct requests there are."""

import collections
import math
from collections.abc import Iterator
from typing import Generic

from .assignments import Assignment
from .lanes import Backlog, Lane
from .nodes import S, T
from .pacing import Timing
from .resources import Amounts, Capacity

_MOST_IDLE_LANES = 64


class Window(Generic[T, S]):
    """Lanes that compete for the same slots. They take turns, and together have at most two batches out per slot."""

    def __init__(self) -> None:
        # Those that have work.
        self.lanes: collections.OrderedDict[Lane[T, S], None] = collections.OrderedDict()
        self.busy = 0


class Windows(Generic[T, S]):
    """A lane for each request, sorted into a few windows.

    Requests share a window if they name the same resources, and about as many of each can run at once. Where that is
    not known, or is none, their amounts must be within a factor of two.
    """

    def __init__(self, capacity: Capacity, timing: Timing) -> None:
        self.capacity, self._engines_timing = capacity, timing
        self.timing = timing.for_slots(capacity.slots_for(()))
        self.lanes: dict[Amounts, Lane[T, S]] = {}
        self.window_of: dict[Lane[T, S], Window[T, S]] = {}
        # The batches that count against a window, each with its lane.
        self.occupants: dict[Assignment[T, S], Lane[T, S]] = {}
        self._windows: dict[object, Window[T, S]] = {}

    def lane(self, resources: Amounts) -> Lane[T, S]:
        if (lane := self.lanes.get(resources)) is None:
            lane = self.lanes[resources] = Lane(resources, 0)
            self._place(lane)
        return lane

    def lane_to_fill(self, resources: Amounts) -> Lane[T, S]:
        lane = self.lane(resources)
        self.window_of[lane].lanes[lane] = None
        return lane

    def resize(self, capacity: Capacity) -> None:
        waiting = [lane for window in self._windows.values() for lane in window.lanes]
        self.capacity, self._windows = capacity, {}
        self.timing = self._engines_timing.for_slots(capacity.slots_for(()))
        for lane in self.lanes.values():
            self._place(lane)
        for lane in waiting:
            self.window_of[lane].lanes[lane] = None
        for lane in self.occupants.values():
            self.window_of[lane].busy += 1

    def take(self) -> Assignment[T, S] | None:
        for window in self._windows.values():
            while window.lanes:
                lane = next(iter(window.lanes))
                if assignment := self.take_from(lane, window.busy):
                    return assignment
                if lane in window.lanes:
                    break
        return None

    def take_from(self, lane: Lane[T, S], busy: int) -> Assignment[T, S] | None:
        window = self.window_of[lane]
        if assignment := lane.take(busy, self.timing):
            window.lanes.move_to_end(lane)
        if not lane.has_work:
            del window.lanes[lane]
            if not assignment:
                self._forget_if_unused(lane)
        return assignment

    def occupy(self, assignment: Assignment[T, S]) -> None:
        lane = self.occupants[assignment] = self.lane(assignment.policy.resources)
        self.window_of[lane].busy += 1
        lane.in_window += 1

    def vacate(self, assignment: Assignment[T, S]) -> None:
        """Let another batch take this one's place. It may be called again."""
        if lane := self.occupants.pop(assignment, None):
            self.window_of[lane].busy -= 1
            lane.in_window -= 1
            self._forget_if_unused(lane)

    def _forget_if_unused(self, lane: Lane[T, S]) -> None:
        if len(self.lanes) > _MOST_IDLE_LANES and not (lane.in_window or lane in self.window_of[lane].lanes):
            del self.lanes[lane.resources], self.window_of[lane]

    def backlog(self) -> dict[Amounts, Backlog]:
        return {lane.resources: lane.backlog(self.timing) for window in self for lane in window.lanes}

    def __iter__(self) -> Iterator[Window[T, S]]:
        return iter(self._windows.values())

    def _place(self, lane: Lane[T, S]) -> None:
        lane.slots = self.capacity.slots_for(lane.resources)
        kind: object
        if lane.slots and self.capacity.is_known:
            kind = lane.slots.bit_length(), *(name for name, _ in lane.resources)
        else:
            kind = tuple((name, math.frexp(amount)[1]) for name, amount in lane.resources)
        self.window_of[lane] = self._windows.setdefault(kind, Window())

"""Who ran out of memory, and what it asks for next."""

import math

from ..planning.dispatcher import Dispatcher
from ..planning.memory import larger_request
from ..planning.resources import describe, describe_bytes, meets
from ..protocol.batches import Report
from ..work.flights import Flight
from ..work.nodes import CallWork, StageWork
from .engine import Engine
from .flights import Flights

# Another program may have held memory the first time.
_WITH_ALL_MEMORY = 1 / 2
# An engine goes on killing until the culprit's memory is free.
_SECONDS_TO_FREE = 10


class MemoryKills:
    def __init__(self, dispatcher: Dispatcher[CallWork, StageWork], flights: Flights, engine: Engine) -> None:
        self._dispatcher, self._flights, self._engine = dispatcher, flights, engine
        # The latest culprit's worker, its peak, and when it was found.
        self._last = "", 0, -math.inf

    def share(self, flight: Flight, host: str) -> float:
        """What it asked for, or else a slot's part of its worker's."""
        asked = dict(flight.assignment.policy.resources).get("memory")
        workers = [worker for worker in (*self._engine.workers, *self._engine.departed) if worker.name == host]
        return asked or (workers and workers[0].resources.get("memory", 0) / max(1, workers[0].slots)) or math.inf

    def larger_neighbour(self, killed: Flight, report: Report) -> Flight | None:
        """An engine that is short of memory may kill the latest batch, and not the largest."""
        reports = {flight: flight.report for flight in self._flights if flight.report and flight is not killed}
        near = [flight for flight, its in reports.items() if report.host in ("", its.host)]
        largest = max(near, key=lambda flight: reports[flight].peak, default=None)
        if largest and reports[largest].peak > max(2 * report.peak, self.share(largest, reports[largest].host)):
            return largest
        return None

    def follows_a_larger_one(self, report: Report, now: float) -> bool:
        host, peak, found_at = self._last
        return now < found_at + _SECONDS_TO_FREE and report.host in ("", host) and peak > 2 * report.peak

    def enlarge(
        self, flight: Flight, culprit: int | None, report: Report, text: str, now: float
    ) -> tuple[float, str, str]:
        """Has the task, and the rest of its stage, ask for more. Returns the blame, the text and the advice."""
        request, engine = flight.assignment.policy.resources, self._engine
        share, self._last = self.share(flight, report.host), (report.host, report.peak, now)
        # One that held little was killed for a neighbour, or grew between two measurements.
        is_measured = report.peak and "memory" in dict(request)
        peak = report.peak if is_measured else max(report.peak, share if share < math.inf else 0)
        workers = [*engine.workers, *engine.departed]
        offers = [worker.resources for worker in workers if meets(worker.resources, request)]
        larger = larger_request(request, peak, offers, engine.backend.most_memory(dict(request)))
        text += f" (it had reached {describe_bytes(report.peak)})" if report.peak else ""
        if larger and engine.can_give(larger):
            self._dispatcher.enlarge(flight.assignment.span_at(culprit or 0).node.pace, request, larger)
            return 0, f"{text}; it and its stage now ask for {{{describe(larger)}}}", ""
        return (
            _WITH_ALL_MEMORY,
            text,
            f". It ran out of memory with {{{describe(request)}}}, and no worker offers more.",
        )

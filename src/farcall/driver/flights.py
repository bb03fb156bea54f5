"""The batches in flight, and taking them back."""

from collections.abc import Iterator

from ..planning.dispatcher import Dispatcher
from ..planning.nodes import State
from ..planning.windows import Windows
from ..work.flights import Flight
from ..work.nodes import CallWork, StageWork
from .engine import Engine
from .ledger import Ledger

# An engine that cannot list its workers gets this long to start a batch, before it counts as stranded.
_TIME_TO_START = 3.0


class Flights:
    """A `Flight` for each of the dispatcher's batches in flight, oldest first."""

    def __init__(
        self,
        dispatcher: Dispatcher[CallWork, StageWork],
        windows: Windows[CallWork, StageWork],
        engine: Engine,
        ledger: Ledger,
    ) -> None:
        self._dispatcher, self._windows, self._engine, self._ledger = dispatcher, windows, engine, ledger
        self._by_attempt: dict[int, Flight] = {}
        self._unplaced: dict[Flight, None] = {}

    def __iter__(self) -> Iterator[Flight]:
        return iter(list(self._by_attempt.values()))

    def __contains__(self, flight: Flight) -> bool:
        return flight.assignment.attempt in self._by_attempt

    def get(self, attempt: int) -> Flight | None:
        return self._by_attempt.get(attempt)

    def add(self, flight: Flight) -> None:
        self._by_attempt[flight.assignment.attempt] = flight
        if flight.unplaced:
            self._unplaced[flight] = None

    def remove(self, flight: Flight) -> None:
        """The caller tells the dispatcher what became of it."""
        del self._by_attempt[flight.assignment.attempt]
        self._unplaced.pop(flight, None)
        flight.blobs = []

    def placed(self, flight: Flight) -> None:
        """A worker has the batch."""
        assignment = flight.assignment
        self._windows.lane(assignment.policy.resources).answered = True
        if flight.unplaced:
            flight.unplaced = False
            del self._unplaced[flight]
            self._ledger.claim(assignment.tasks[: assignment.kept])

    def withdraw(self, flight: Flight, *, recheck: bool = False, until: float | None = None) -> None:
        """With `until`, its work keeps its history, and is sent again then."""
        self.remove(flight)
        if until is None:
            self._dispatcher.recall(flight.assignment, recheck=recheck)
        else:
            self._dispatcher.postpone(flight.assignment, until)
        if flight.submitted:
            self._engine.cancel(flight.name)

    def stranded(self, now: float) -> list[Flight]:
        """Those that no worker is known to be able to run."""
        return [
            flight
            for flight in self._unplaced
            if now > flight.since + _TIME_TO_START or not self._windows.lane(flight.assignment.policy.resources).slots
        ]

    def review_stranded(self, now: float) -> None:
        """Let their tasks be cancelled, and take back those that were."""
        for flight in self.stranded(now) if self._unplaced else ():
            assignment = flight.assignment
            self._ledger.unclaim(assignment.tasks)
            cancelled = any(task.state is State.FAILED for task in assignment.tasks)
            if cancelled or assignment.stage in self._ledger.discarded:
                self.withdraw(flight)

    def withdraw_stranded(self, now: float) -> None:
        stranded = self.stranded(now)
        for flight in self:
            if flight in stranded or not self._windows.lane(flight.assignment.policy.resources).slots:
                self._ledger.unclaim(flight.assignment.tasks)
                self.withdraw(flight)

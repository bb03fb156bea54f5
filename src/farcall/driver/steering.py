"""Keeps work away from the workers on which it has failed, and from those on which all work does."""

import logging
import pickle
from collections.abc import Collection, Set

from ..planning.health import Health, note_trouble
from ..planning.resources import meets
from ..protocol.batches import Failure, Outcome, Report
from ..system.event_log import EventLog
from ..work.nodes import WorkAssignment
from .engine import Engine

# After this many refusals, any worker is better than none.
MOST_DECLINES = 20


class Steering:
    """Gives `Health` what the engine knows, and says what it finds."""

    def __init__(self, engine: Engine, events: EventLog) -> None:
        self._engine, self._events = engine, events
        self.health = Health()
        self._causes: dict[str, str] = {}

    def set_aside(self) -> dict[str, str]:
        """The workers, each with the cause."""
        self._causes = {name: cause for name, cause in self._causes.items() if name in self.health.aside}
        return dict(self._causes)

    def heard(self, report: Report, now: float) -> None:
        if self.health.heard(report.host, report.machine, now):
            self._engine.poll_soon(now)

    def eligible(self, assignment: WorkAssignment) -> Set[str]:
        if not self._engine.capacity.is_known:
            return {*self.health.names(), *(worker.name for worker in self._engine.workers)}
        return {worker.name for worker in self._engine.workers if meets(worker.resources, assignment.policy.resources)}

    def to_avoid(self, assignment: WorkAssignment, now: float) -> Collection[str]:
        history = assignment.history
        if not (self.health.aside or history.troubles or history.declined_by) or history.declines >= MOST_DECLINES:
            return ()
        # An engine that cannot list its workers may always have another.
        eligible, unlisted = self.eligible(assignment), () if self._engine.capacity.is_known else ["another"]
        return sorted(self.health.to_avoid(assignment, {*eligible, *unlisted}, now) & eligible)

    def ended(self, assignment: WorkAssignment, worker: str, outcome: Outcome, now: float) -> None:
        """Before the outcome is accepted, so that what runs again knows where it failed."""
        if len(outcome.failed) < outcome.ended:
            for name, cause in self.health.succeeded(worker, assignment, now):
                self._set_aside(name, cause, assignment, now)
        if not outcome.failed or (self._engine.capacity.is_known and len(self._engine.workers) < 2):
            return
        if len(outcome.failed) < outcome.ended or not outcome.final:
            note_trouble(assignment, worker, "", now)
        else:
            failure = Failure._make(pickle.loads(outcome.failures)[0])
            self.health.failed(worker, assignment, f"{failure.type}: {failure.message[:200]}", now)

    def may_be_innocent(self, assignment: WorkAssignment) -> bool:
        return self.health.may_be_innocent(assignment, self.eligible(assignment))

    def _set_aside(self, name: str, cause: str, assignment: WorkAssignment, now: float) -> None:
        if name in self.eligible(assignment):
            self.health.set_aside(name, now)
            self._causes[name] = cause
            text = (
                "worker %s is set aside, because tasks fail there that succeed elsewhere: %s. It is tried again later"
            )
            self._events.emit(logging.WARNING, text, name, cause)

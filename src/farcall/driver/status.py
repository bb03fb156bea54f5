"""Says, a few times a second, how the run is going and what it waits for."""

import logging
from collections.abc import Iterator, Sequence

from ..backends.base import Worker
from ..display.progress import Progress
from ..journal.base import Journal
from ..planning import resources
from ..planning.lanes import Lane
from ..planning.windows import Windows
from ..system.event_log import EventLog, log
from ..work.nodes import CallWork, StageWork
from ..work.tally import Activity, Tally
from .activity import running_tasks
from .engine import Engine
from .flights import Flights
from .packages import Packages
from .steering import Steering

_SLOW_TICK_SECONDS = 1.0
_WARN_AFTER, _WARN_AGAIN = 3.0, 300.0
# Where workers cannot be listed, silence is the only sign that none fits.
_SILENT_TOO_LONG = 6.0
_LONG_WAIT = 30.0


class Status:
    """Tells the display, the log, the journal and the engine. It drops finished ones from `tallies` once told."""

    def __init__(
        self,
        tallies: dict[Tally, None],
        flights: Flights,
        windows: Windows[CallWork, StageWork],
        engine: Engine,
        steering: Steering,
        packages: Packages,
        journal: Journal,
        progress: Progress,
        events: EventLog,
    ) -> None:
        self._tallies, self._flights, self._windows, self._engine = tallies, flights, windows, engine
        self._packages, self._journal, self._progress, self._events = packages, journal, progress, events
        self._steering = steering
        self._warn_at: dict[resources.Amounts, float] = {}
        self._next_slow_tick = self._next_long_wait_line = 0.0
        self._has_backlog = False

    def tick(self, now: float) -> None:
        tallies, waiting = self._tallies, self._explain(now)
        self._count_running()
        self._progress.update(list(tallies), waiting)
        if now >= self._next_slow_tick:
            self._next_slow_tick = now + _SLOW_TICK_SECONDS
            self._record_activity(now)
            self._journal.record_status(tallies, waiting)
            for tally in [tally for tally in tallies if not tally.pending]:
                del tallies[tally]
            self._tell_backlog()
        elif not self._has_backlog:
            self._tell_backlog(if_any=True)

    def workers_changed(self, before: Sequence[Worker], after: Sequence[Worker]) -> None:
        old, new = {worker.name for worker in before}, {worker.name for worker in after}
        for name in old - new:
            self._events.emit(logging.INFO, "worker %s left", name)
        for name in new - old:
            self._events.emit(logging.INFO, "worker %s joined", name)

    def end(self, state: str) -> None:
        self._count_running()
        self._progress.update(list(self._tallies), "")
        self._progress.close()
        for tally in self._tallies:
            tally.executing = 0
        self._journal.record_activity(Activity([], self._steering.set_aside()))
        self._journal.record_status(self._tallies, "", state)

    def _record_activity(self, now: float) -> None:
        if self._journal.keeps_results:
            for tally in self._tallies:
                tally.executing = 0
            tasks = running_tasks(
                self._flights, self._windows, now, has_reports="reports" not in self._engine.backend.lacks
            )
            self._journal.record_activity(Activity(tasks, self._steering.set_aside()))

    def _tell_backlog(self, *, if_any: bool = False) -> None:
        backlog = self._windows.backlog()
        self._has_backlog = bool(backlog)
        if backlog or not if_any:
            self._engine.tell_backlog(backlog)

    def _count_running(self) -> None:
        for tally in self._tallies:
            tally.running = 0
        if not self._engine.workers and self._engine.backend.waiting_for():
            return
        for flight in self._flights:
            assignment = flight.assignment
            if assignment.stage:
                assignment.stage.work.tally.running += assignment.kept - assignment.settled
            for task in assignment.tasks[assignment.settled : assignment.kept]:
                task.work.tally.running += 1

    def _explain(self, now: float) -> str:
        engine = self._engine
        if engine.down_since is not None:
            return f"reconnecting to {engine.name} for {now - engine.down_since:.0f} s: {engine.down_because}"
        if reason := self._packages.waiting_for() or next(self._notes(), ""):
            return reason
        if reason := engine.backend.waiting_for():
            self._warn_now_and_then((), reason, _WARN_AFTER, now)
            return reason
        lanes = dict.fromkeys(self._windows.occupants.values())
        reasons = {lane.resources: reason for lane in lanes if (reason := self._shortfall(lane, now))}
        self._warn_at = {request: when for request, when in self._warn_at.items() if request in reasons}
        oldest = next(iter(self._flights), None)
        if reasons or not oldest or (waited := now - oldest.since) < _LONG_WAIT:
            return "; ".join(reasons.values())
        where = "on" if oldest.submitted else "on its way to"
        reason = f"{oldest.label(oldest.assignment.settled)} has been {where} {engine.name} for {waited:.0f} s"
        if now >= self._next_long_wait_line:
            self._next_long_wait_line = now + _WARN_AGAIN
            self._events.emit(logging.INFO, "%s", reason)
        return reason

    def _shortfall(self, lane: Lane[CallWork, StageWork], now: float) -> str:
        capacity, name = self._windows.capacity, self._engine.name
        if not lane.slots:
            reason, patience = capacity.explain_shortfall(lane.resources), _WARN_AFTER
        elif not capacity.is_known and not lane.answered:
            request = resources.describe(lane.resources)
            reason = f"no task that needs {{{request}}} has started yet, and {name} cannot tell if a worker fits"
            patience = _SILENT_TOO_LONG
        else:
            return ""
        self._warn_now_and_then(lane.resources, reason := f"waiting for a worker: {reason}", patience, now)
        return reason

    def _notes(self) -> Iterator[str]:
        return (flight.report.note for flight in self._flights if flight.report and flight.report.note)

    def _warn_now_and_then(self, request: resources.Amounts, text: str, patience: float, now: float) -> None:
        if now >= self._warn_at.setdefault(request, now + patience):
            self._warn_at[request] = now + _WARN_AGAIN
            log.warning("%s", text)

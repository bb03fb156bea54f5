"""Says, a few times a second, how the run is going and what it waits for."""

import contextlib
import logging
from typing import TYPE_CHECKING

from ..errors import BackendError
from ..planning import resources
from ..planning.lanes import Lane
from .events import log

if TYPE_CHECKING:
    from .driver import Driver

TICK_SECONDS = 0.2
_SLOW_TICK_SECONDS = 1.0
_WARN_AFTER, _WARN_AGAIN = 3.0, 300.0
# Where workers cannot be listed, silence is the only sign that none fits.
_SILENT_TOO_LONG = 6.0
_LONG_WAIT = 30.0


class Status:
    def __init__(self, driver: "Driver") -> None:
        self._driver = driver
        self.waiting = ""
        self._warn_at: dict[Lane, float] = {}
        self._next_slow_tick = 0.0
        self._next_long_wait_line = 0.0

    def tick(self, now: float) -> None:
        driver = self._driver
        tallies = driver.ledger.tallies
        self.count_running()
        self.waiting = self._explain(now)
        driver.progress.update(list(tallies), self.waiting)
        if now >= self._next_slow_tick:
            self._next_slow_tick = now + _SLOW_TICK_SECONDS
            if driver.recorder:
                driver.recorder.commit()
            for tally in [tally for tally in tallies if not tally.pending]:
                del tallies[tally]
            if driver.engine.down_since is None:
                loads = [lane.backlog(driver.dispatcher.box) for lane in driver.dispatcher.lanes.values()]
                with contextlib.suppress(BackendError):
                    driver.engine.backend.backlog(sum(load[0] for load in loads), sum(load[1] for load in loads))

    def count_running(self) -> None:
        for tally in self._driver.ledger.tallies:
            tally.running = 0
        for assignment in self._driver.dispatcher.in_flight.values():
            if assignment.stage:
                assignment.stage.work.tally.running += assignment.kept - assignment.settled
            for task in assignment.tasks[assignment.settled : assignment.kept]:
                task.work.tally.running += 1

    def _explain(self, now: float) -> str:
        driver, engine = self._driver, self._driver.engine
        if engine.down_since is not None:
            return f"reconnecting to {engine.name} for {now - engine.down_since:.0f} s: {engine.down_because}"
        oldest = next(iter(driver.dispatcher.in_flight.values()), None)
        if not oldest:
            self._warn_at.clear()
            return ""
        reasons = [reason for lane in driver.dispatcher.lanes.values() if (reason := self._shortfall(lane, now))]
        if reasons:
            return "; ".join(reasons)
        waited = now - oldest.work.sent_at
        if waited < _LONG_WAIT:
            return ""
        span = next(oldest.spans(min(oldest.settled, oldest.count - 1), oldest.count))
        reason = f"{span.node.work.label(span.start)} has been on {engine.name} for {waited:.0f} s"
        if now >= self._next_long_wait_line:
            self._next_long_wait_line = now + _WARN_AGAIN
            driver.events.emit(logging.INFO, "%s", reason)
        return reason

    def _shortfall(self, lane: Lane, now: float) -> str:
        engine = self._driver.engine
        if lane.in_flight and not lane.slots:
            reason, patience = resources.explain_shortfall(lane.resources, engine.offers()), _WARN_AFTER
        elif lane.in_flight and not engine.backend.lists_workers and not lane.answered:
            request = resources.describe(lane.resources)
            reason = f"no task that needs {{{request}}} has started yet, and {engine.name} cannot tell if a worker fits"
            patience = _SILENT_TOO_LONG
        else:
            self._warn_at.pop(lane, None)
            return ""
        if now >= self._warn_at.setdefault(lane, now + patience):
            self._warn_at[lane] = now + _WARN_AGAIN
            log.warning("waiting for a worker: %s", reason)
        return f"waiting for a worker: {reason}"

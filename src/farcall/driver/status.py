"""This module says how the run is going, what it waits for, and what its tasks have printed."""

import collections
import heapq
import math
import time
from collections.abc import Sequence

from ..display.progress import Progress
from ..display.records import show_records
from ..journal.activity import Activity, AdoptedTask, Sighting
from ..journal.base import Journal
from ..planning.batches import BatchRecord, BatchState
from ..planning.dispatcher import Dispatcher
from ..protocol.batches import Printed
from ..protocol.pipes import LOG
from ..protocol.resources import Amounts, describe
from ..system.event_log import log
from ..work.nodes import Node, Stage
from ..work.tally import Tally
from .engine import Engine
from .supplies import Supplies

_SLOW_TICK_SECONDS = 1.0
# A wait is logged after so many seconds, and then now and again. Where workers cannot be listed, silence is the only
# sign that none fits.
_WARN_AFTER, _SILENT_TOO_LONG, _LONG_WAIT, _WARN_AGAIN = 3.0, 6.0, 30.0, 300.0
# A batch that has run for longer than this has been reported.
_SECONDS_TO_REPORT = 2.0
# Workers report every few seconds.
_SILENT_WORKER = 20.0
_MOST_LISTED = 1000


class Status:
    """This tells the display, the log, the journal and the engine, a few times a second.

    It drops the finished ones from `tallies` once they have been told.
    """

    def __init__(
        self,
        tallies: dict[Tally, None],
        dispatcher: Dispatcher,
        engine: Engine,
        supplies: Supplies,
        journal: Journal,
        progress: Progress,
    ) -> None:
        self._tallies, self._dispatcher, self._engine = tallies, dispatcher, engine
        self._supplies, self._journal, self._progress = supplies, journal, progress
        # When to log a wait next, by its request. () is for the engine's own reason.
        self._warn_at: dict[Amounts, float] = {}
        self._next_slow_tick = self._next_long_wait_line = 0.0
        self._has_backlog = False

    def tick(self) -> None:
        now, waiting = self._dispatcher.now, self._explain_wait()
        self.show_adopted_output()
        self._show(waiting)
        if is_slow_tick := now >= self._next_slow_tick:
            self._next_slow_tick = now + _SLOW_TICK_SECONDS
            self._record(waiting, "running")
            for tally in [tally for tally in self._tallies if not tally.pending]:
                del self._tallies[tally]
        # A cluster that adapts hears of new work at once.
        if is_slow_tick or not self._has_backlog:
            windows = self._dispatcher.windows
            demands = [lane.demand(request, windows.timing) for request, lane in windows.waiting().items()]
            if self._dispatcher.throttle:
                demands += self._dispatcher.throttle.demands()
            self._has_backlog = bool(demands)
            if demands or is_slow_tick:
                self._engine.call_quietly(self._engine.backend.demand, demands)

    def end(self, state: str) -> None:
        self.show_adopted_output()
        self._show("")
        self._progress.close()
        self._record("", state)

    def show_adopted_output(self) -> None:
        """Show what the tasks of an earlier run have printed since the last call."""
        for task, stream, text in self._journal.take_adopted_output():
            self._progress.printed(task, stream, text)

    def show_output(self, batch: BatchRecord, output: Sequence[Printed]) -> None:
        """Show and record what a batch has printed, unless an earlier report has brought it."""
        for printed in output:
            if printed.number > batch.printed:
                batch.printed, name = printed.number, batch.label(printed.row)
                if printed.stream == LOG:
                    printed = printed._replace(stream="stderr", text=show_records(name, printed.text))
                if printed.text:
                    self._progress.printed(name, printed.stream, printed.text)
                    self._journal.record_output(batch.span_at(printed.row or 0).node, name, printed)

    def _show(self, waiting: str) -> None:
        for tally in self._tallies:
            tally.running = 0
        if self._engine.workers or not self._engine.backend.waiting_for():
            for batch in self._dispatcher.out():
                for node, start, stop, _ in batch.open:
                    node.tally.running += stop - start
        for task in self.adopted_tasks():
            task.node.tally.running += 1
        self._progress.update(list(self._tallies), waiting)

    def _record(self, waiting: str, state: str) -> None:
        if self._journal.keeps_results:
            self._journal.record_activity(Activity(self._count_executing(), dict(self._dispatcher.health.aside)))
            self._journal.record_status(self._tallies, waiting, state)

    def _count_executing(self) -> list[Sighting]:
        """Tell the tasks that a worker is at from those that wait with the engine. Return the oldest of them."""
        dispatcher, has_reports = self._dispatcher, "reports" not in self._engine.backend.lacks
        to_wall_clock = round(time.time() - dispatcher.now, 1)
        for tally in self._tallies:
            tally.executing = 0
        tasks: list[Sighting] = []
        busy: collections.Counter[Amounts] = collections.Counter()
        for batch in sorted(dispatcher.out(), key=lambda batch: batch.report is None):
            report, request = batch.report, batch.options.resources
            is_too_new_to_tell = not has_reports or dispatcher.now < batch.since + _SECONDS_TO_REPORT
            may_have_begun = batch.state is BatchState.SUBMITTED and is_too_new_to_tell
            has_room = batch.is_concurrent or busy[request] < dispatcher.windows.lane(request).slots
            if report or (may_have_begun and has_room):
                busy[request] += not batch.is_concurrent
                node, row, _, _ = batch.span_at(max(batch.ended, report.row if report else 0))
                node.tally.executing += 1
                if report:
                    seen = batch.reported_at + to_wall_clock
                    started = seen - report.row_seconds
                    tasks.append(Sighting(node.tally.id, node.number(row), report.worker, started, report.stack, seen))
        for node, row, *whereabouts in self.adopted_tasks():
            node.tally.executing += 1
            tasks.append(Sighting._make((node.tally.id, node.number(row), *whereabouts)))
        return heapq.nsmallest(_MOST_LISTED, tasks, key=lambda task: task.started)

    def adopted_tasks(self) -> list[AdoptedTask]:
        """Return the tasks of earlier runs that this one still waits for."""
        tasks = self._journal.adopted().tasks
        return [task for task in tasks if _is_held(task.node, task.row)]

    def _explain_wait(self) -> str:
        """Return what the run waits for, if that is anything but tasks at work."""
        engine, now, out = self._engine, self._dispatcher.now, self._dispatcher.out()
        if engine.down_since is not None:
            return f"reconnecting to {engine.name} for {now - engine.down_since:.0f} s: {engine.down_because}"
        notes = (batch.report.note for batch in out if batch.report)
        if reason := self._supplies.waiting_for() or next(filter(None, notes), ""):
            return reason
        if reason := self._journal.adopted().waiting:
            return self._warn_now_and_then((), reason, _LONG_WAIT)
        if reason := engine.backend.waiting_for():
            return self._warn_now_and_then((), reason, _WARN_AFTER)
        requests = dict.fromkeys(batch.options.resources for batch in out if batch.holds_place or batch.is_concurrent)
        reasons = {request: reason for request in requests if (reason := self._shortfall(request))}
        self._warn_at = {request: when for request, when in self._warn_at.items() if request in reasons}
        throttle = self._dispatcher.throttle
        if throttle and throttle.lanes and throttle.binding_rate and not reasons:
            return f"keeping to the rate of {throttle.binding_rate}"
        oldest = min(out, key=lambda batch: batch.since, default=None)
        if not out and _WARN_AFTER < (pause := self._dispatcher.next_due - now) < math.inf:
            return f"pausing for {pause:.0f} s before a task that has raised is tried again"
        if reasons or not oldest or now < oldest.since + _LONG_WAIT:
            return "; ".join(reasons.values())
        where = "on its way to" if oldest.state is BatchState.PREPARING else "on"
        place = oldest.report.worker if oldest.report else engine.name
        reason = f"{oldest.label(oldest.ended)} has been {where} {place} for {now - oldest.since:.0f} s"
        if oldest.report and now > oldest.reported_at + _SILENT_WORKER:
            reason += f", and no word of it has come for {now - oldest.reported_at:.0f} s"
        if now >= self._next_long_wait_line:
            self._next_long_wait_line = now + _WARN_AGAIN
            log.info("%s", reason)
        return reason

    def _shortfall(self, request: Amounts) -> str:
        capacity, lane = self._engine.capacity, self._dispatcher.windows.lane(request)
        if not lane.slots:
            return self._warn_now_and_then(
                request, f"waiting for a worker: {capacity.explain_shortfall(request)}", _WARN_AFTER
            )
        if capacity.is_known or lane.answered:
            return ""
        reason = (
            f"waiting for a worker: no task that needs {{{describe(request)}}} has started yet, and "
            f"{self._engine.name} cannot tell if a worker fits"
        )
        return self._warn_now_and_then(request, reason, _SILENT_TOO_LONG)

    def _warn_now_and_then(self, request: Amounts, text: str, patience: float) -> str:
        now = self._dispatcher.now
        if now >= self._warn_at.setdefault(request, now + patience):
            self._warn_at[request] = now + _WARN_AGAIN
            log.warning("%s", text)
        return text


def _is_held(node: Node, row: int) -> bool:
    return row in node.awaiting_lookup if isinstance(node, Stage) else node.needs_lookup and not node.finished

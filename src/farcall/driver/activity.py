"""Tells the tasks that run from those that wait with the engine, by what workers have reported."""

import collections
import heapq
import time
from collections.abc import Iterable

from ..planning.windows import Windows
from ..work.flights import Flight
from ..work.nodes import CallWork, StageWork
from ..work.tally import Sighting

_MOST_LISTED = 1000
# A batch that has run for longer has been reported.
_SECONDS_TO_REPORT = 2.0


def running_tasks(
    flights: Iterable[Flight], windows: Windows[CallWork, StageWork], now: float, *, has_reports: bool
) -> list[Sighting]:
    """The oldest. It counts all of them in their tallies' `executing`."""
    to_wall_clock = round(time.time() - now, 1)
    tasks: list[Sighting] = []
    busy: collections.Counter[object] = collections.Counter()
    for flight in sorted(flights, key=lambda flight: flight.report is None):
        assignment, report = flight.assignment, flight.report
        request = assignment.policy.resources
        may_have_begun = flight.submitted and (not has_reports or now < flight.since + _SECONDS_TO_REPORT)
        if not report and not (may_have_begun and busy[request] < windows.lane(request).slots):
            continue
        busy[request] += 1
        _, node, row, _ = assignment.span_at(max(assignment.settled, report.row if report else 0))
        work = node.work
        work.tally.executing += 1
        if report:
            seen = flight.reported_at + to_wall_clock
            tasks.append(
                Sighting(work.tally.id, work.number(row), report.worker, seen - report.row_seconds, report.stack, seen)
            )
    return heapq.nsmallest(_MOST_LISTED, tasks, key=lambda task: task.started)

"""Cancels tasks, also those that run. Others that shared a batch with one are sent again."""

from collections.abc import Sequence

from ..planning.dispatcher import Dispatcher
from ..planning.intervals import IndexSet
from ..planning.nodes import Rows, Stage, Task
from ..system.event_log import log
from ..work.nodes import CallWork, Node, StageNode, StageWork, WorkRows
from .flights import Flights
from .ledger import Ledger


def stop(
    targets: Sequence[Node | WorkRows], flights: Flights, dispatcher: Dispatcher[CallWork, StageWork], ledger: Ledger
) -> None:
    tasks = {target: None for target in targets if isinstance(target, Task)}
    rows: dict[StageNode, IndexSet] = {}
    for target in targets:
        if isinstance(target, Stage):
            rows[target] = IndexSet(0, target.size)
        elif isinstance(target, Rows):
            for row in target.indices:
                rows.setdefault(target.stage, IndexSet()).add(row, row + 1)
    for flight in flights:
        assignment = flight.assignment
        spans = assignment.spans(assignment.settled, assignment.kept)
        if any(node in tasks or (node in rows and rows[node].meets(start, stop)) for _, node, start, stop in spans):
            flights.withdraw(flight)
            ledger.unclaim(assignment.tasks[assignment.settled : assignment.kept])
    for task in tasks:
        ledger.cancel_task(task)
    for stage in rows.keys() & ledger.stages.keys():
        dispatcher.withdraw(stage)
        ledger.cancel_waiting_rows(stage, rows[stage])


def by_number(ledger: Ledger, tally: int, number: int) -> list[Node | WorkRows]:
    """The task, unless it has ended."""
    found: list[Node | WorkRows] = [t for t in ledger.tasks if (t.work.tally.id, t.work.serial) == (tally, number)]
    stages = [stage for stage in ledger.stages if stage.work.tally.id == tally and number < stage.size]
    found += [Rows(stage, [number]) for stage in stages if number not in stage.work.results.ended]
    for target in found:
        log.warning("%s was stopped by `farcall cancel`", target.work.label(number))
    return found

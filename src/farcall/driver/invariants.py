"""What holds of a driver between any two events. Tests check it after each; it is too slow for real runs."""

import collections

from ..planning.assignments import Span
from ..planning.intervals import IndexSet
from ..planning.nodes import Stage, State
from ..work.nodes import CallNode, StageNode, WorkSpan
from .loop import Driver


def check(driver: Driver) -> None:
    if not driver.aborted:
        _check_windows(driver)
        _check_owners(driver)
        assert all(tally.pending >= 0 for tally in driver.ledger.tallies), "more tasks have ended than there are"


def _check_windows(driver: Driver) -> None:
    windows, in_flight = driver.windows, driver.dispatcher.in_flight
    assert [flight.assignment for flight in driver.flights] == list(in_flight.values()), "a batch has no flight"
    landed = {ending.flight.assignment for ending in driver.receiver.uncommitted.values()}
    assert windows.occupants.keys() <= {*in_flight.values(), *landed}, "a batch that is gone still takes up room"
    busy = collections.Counter(windows.window_of[lane] for lane in windows.occupants.values())
    assert all(window.busy == busy[window] for window in windows), "a window has lost count"
    for lane in windows.lanes.values():
        assert not lane.has_work or lane in windows.window_of[lane].lanes, "a lane's work would never be taken"


def _check_owners(driver: Driver) -> None:
    """Each task that has not ended is in exactly one place, so it can neither be forgotten nor end twice."""
    out: list[WorkSpan] = []
    for assignment in (*driver.dispatcher.in_flight.values(), *driver.dispatcher.waiting_again()):
        out += assignment.spans(assignment.settled, assignment.kept)
    for ending in driver.receiver.uncommitted.values():
        out += (*ending.accepted.succeeded, *ending.accepted.failed)
    out += [Span(0, node, start, stop) for node, start, stop, _ in driver.graph.excused]
    tasks: collections.Counter[CallNode] = collections.Counter()
    rows: dict[StageNode, list[tuple[int, int]]] = collections.defaultdict(list)
    for _, node, start, stop in out:
        if isinstance(node, Stage):
            rows[node].append((start, stop))
        else:
            tasks[node] += 1
    lanes = driver.windows.lanes.values()
    queued = {*driver.graph.ready_tasks, *(task for lane in lanes for task in (*lane.unblocked, *lane.independent))}
    for task in driver.ledger.tasks:
        name = f"{task.work.label()} is {task.state.name}"
        assert task.state is not State.DONE and task.work.pins >= 0, name
        assert task.state is State.FAILED or min(tasks[task], 1 if task.policy.return_exceptions else 2) == (
            task.state is State.RUNNING
        ), f"{name}: {tasks[task]} out"
        assert task.state is not State.READY or task in queued or task.work.screened, f"{name}, but in no queue"
        assert task.state is not State.WAITING or task.waiting > 0, f"{name} for nothing"
    for stage in driver.ledger.stages:
        runs = [*stage.blocked, *stage.unscreened, *stage.ready, *stage.done, *stage.failed, *rows[stage]]
        covered = IndexSet()
        for run in runs:
            assert not covered.meets(*run), f"rows {run} of {stage.work.name} are in two places"
            covered.add(*run)
        assert covered.size == stage.size, f"of {stage.work.name}, only {covered} are anywhere"

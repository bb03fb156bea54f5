"""What holds of a driver between any two events. It is too slow to check in real runs."""

import collections

from farcall.planning.batches import OUT, BatchState
from farcall.planning.graph import error_is_value
from farcall.work.intervals import IndexSet
from farcall.work.nodes import Stage, State


def check(driver):
    if driver.aborted:
        return
    try:
        _check_batches(driver.dispatcher)
        _check_windows(driver.dispatcher)
        _check_limits(driver.dispatcher)
        _check_owners(driver)
        assert all(tally.pending >= 0 for tally in driver.completion.tallies), "more tasks have ended than there are"
    except AssertionError as error:
        error.add_note("\n".join(map(str, driver.dispatcher.transitions)))
        raise


def _lanes(dispatcher):
    return [*dispatcher.windows.lanes.values(), *(dispatcher.throttle.lanes.values() if dispatcher.throttle else ())]


def _check_limits(dispatcher):
    started = [batch for batch in dispatcher.batches.values() if batch.state is not BatchState.QUEUED]
    counts = collections.Counter(limit for batch in started for limit in batch.options.concurrencies)
    assert counts == (dispatcher.throttle.running if dispatcher.throttle else {}), "the throttle has lost count"
    assert all(count <= limit.most for limit, count in counts.items()), "too many tasks are out at once"


def _check_batches(dispatcher):
    in_lanes = (batch for lane in _lanes(dispatcher) for batch in lane.again)
    queued = {batch.name for batch in (*in_lanes, *dispatcher._on_trial)} | {name for _, name in dispatcher._delayed}
    for name, batch in dispatcher.batches.items():
        assert name == batch.name and batch.state is not BatchState.ENDED, f"{name} should have left the table"
        assert batch.state is not BatchState.QUEUED or (name in queued and not batch.holds_place), f"{name} is astray"
        assert batch.state is not BatchState.RECORDING or (batch.uncommitted and not batch.open), f"{name} is stuck"
        assert batch.state in OUT or not batch.blobs, f"{name} holds blobs"


def _check_windows(dispatcher):
    windows = dispatcher.windows
    places = collections.Counter(batch.options.resources for batch in dispatcher.batches.values() if batch.holds_place)
    busy = collections.Counter(windows.window_of[request] for request in places.elements())
    assert all(window.busy == busy[window] for window in windows.window_of.values()), "a window has lost count"
    for request, lane in windows.lanes.items():
        assert lane.in_window == places[request], "a batch that is gone still takes up room"
        assert not lane.has_work or request in windows.window_of[request].lanes, "a lane's work would never be taken"


def _check_owners(driver):
    """Each task that has not ended is in exactly one place, so it can neither be forgotten nor end twice."""
    graph, out = driver.graph, collections.defaultdict(list)
    spans = [span for span, causes in graph.upstream_failed if error_is_value(span.node, causes)]
    for batch in driver.dispatcher.batches.values():
        spans += batch.open
        spans += [span for accepted in batch.uncommitted for span in (*accepted.succeeded, *accepted.failed)]
    for node, start, stop, _ in spans:
        out[node].append((start, stop))
    lanes = _lanes(driver.dispatcher)
    queued = {*graph.ready_tasks, *(task for lane in lanes for task in (*lane.unblocked, *lane.independent))}
    for node in driver.completion.unfinished:
        if isinstance(node, Stage):
            _check_rows(node, out[node])
            continue
        name, places = f"{node.label()} is {node.state.name}", len(out[node])
        assert node.state is not State.DONE and node.pins >= 0, name
        if node.state is not State.FAILED:
            most = 1 if node.options.return_exceptions else 2
            assert min(places, most) == (node.state is State.RUNNING), f"{name}: {places} out"
        assert node.state is not State.READY or node in queued or node.needs_lookup, f"{name}, but in no queue"
        assert node.state is not State.WAITING or node.unmet > 0, f"{name} for nothing"


def _check_rows(stage, in_batches):
    covered = IndexSet()
    for rows in *stage.blocked, *stage.awaiting_lookup, *stage.ready, *stage.done, *stage.failed, *in_batches:
        assert not covered.meets(*rows), f"rows {rows} of {stage.name} are in two places"
        covered.add(*rows)
    assert covered.size == stage.size, f"of {stage.name}, only {covered} are anywhere"

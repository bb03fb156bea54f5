"""This module judges whether an interval of a stage's rows can run, without looking at each row.

Where the rows of an interval differ, the verdict says so. The graph then halves the interval and asks again.
"""

import enum
from collections.abc import Sequence

from ..work.failures import CauseByRow, Causes
from ..work.intervals import IndexSet, Interval
from ..work.nodes import Link, Stage, State


class Verdict(enum.IntEnum):
    """A verdict holds for an interval of rows. They go from best to worst.

    Some rows of a MIXED interval may be ready, and some of a TAINTED one may need a row that has failed.
    """

    READY, MIXED, BLOCKED, TAINTED = range(4)


def judge(stage: Stage, start: int, stop: int) -> Verdict | Causes:
    """Return the verdict on some rows, or the causes if none of them can ever run."""
    worst = Verdict.READY
    if stage.barrier and stage.barrier.state is not State.DONE:
        if stage.barrier.cause:
            return stage.barrier.cause
        worst = Verdict.BLOCKED
    elif stage.held and stage.held.meets(start, stop):
        worst = Verdict.BLOCKED if stage.held.covers(start, stop) else Verdict.MIXED
    for link in stage.links:
        low, high = link.hull(start, stop)
        if link.upstream.done.covers(low, high):
            continue
        verdict = _judge_points(link, low, high) if link.stop is None else _judge_slices(link, start, stop, low, high)
        if not isinstance(verdict, Verdict):
            return verdict
        worst = max(worst, verdict)
    return worst


def first_not_done(stage: Stage, indices: Sequence[int], position: int = 0) -> int:
    """Return the first position, from `position` on, of an index that is not done; or else the length."""
    while position < len(indices):
        row = indices[position]
        gap = stage.done.next_gap(row)
        if gap == row:
            return position
        position += len(range(row, gap, indices.step)) if isinstance(indices, range) and indices.step > 0 else 1
    return len(indices)


def first_urgent(stage: Stage, among: IndexSet) -> Interval | None:
    """Return the first rows of a set that somebody waits for. It leapfrogs, so that neither set is read whole."""
    position = 0
    while stage.urgent and (urgent := stage.urgent.within(position, stage.size, most=1)):
        if not (other := among.within(urgent[0][0], stage.size, most=1)):
            break
        position = other[0][0]
        if position < urgent[0][1]:
            return position, min(urgent[0][1], other[0][1])
    return None


def _judge_points(link: Link, low: int, high: int) -> Verdict | Causes:
    """Judge rows that each need one upstream row, from `low` up to `high`."""
    upstream = link.upstream
    if not upstream.failed.meets(low, high):
        return Verdict.MIXED if upstream.done.meets(low, high) else Verdict.BLOCKED
    entry = upstream.causes.at(low)
    if not (entry and high <= entry[1] and upstream.failed.covers(low, high)):
        return Verdict.TAINTED
    return entry[2].through(link.start.at) if isinstance(entry[2], CauseByRow) else entry[2]


def _judge_slices(link: Link, start: int, stop: int, low: int, high: int) -> Verdict | Causes:
    """Judge rows that each need a slice of the upstream rows from `low` up to `high`."""
    assert link.stop is not None
    upstream, is_tainted = link.upstream, link.upstream.failed.meets(low, high)
    latest_start, earliest_stop = link.start.bounds(start, stop)[1], link.stop.bounds(start, stop)[0]
    if link.step == 1:
        needed_by_all = max(0, latest_start), min(earliest_stop, upstream.size)
        if failed := upstream.failed.within(*needed_by_all, most=1):
            return upstream.cause_at(failed[0][0])
        if not is_tainted and not upstream.done.covers(*needed_by_all):
            return Verdict.BLOCKED
    elif stop - start == 1:
        return _judge_indices(upstream, range(low, high, link.step))
    if is_tainted:
        return Verdict.TAINTED
    # A row whose slice is empty is ready at once.
    shortest = (link.stop - link.start).bounds(start, stop)[0]
    none_is_empty = shortest > 0 and earliest_stop > 0 and latest_start < upstream.size
    return Verdict.BLOCKED if none_is_empty and not upstream.done.meets(low, high) else Verdict.MIXED


def _judge_indices(upstream: Stage, indices: range) -> Verdict | Causes:
    for low, high in upstream.failed.within(indices.start, indices.stop):
        if (row := low + (indices.start - low) % indices.step) < high:
            return upstream.cause_at(row)
    return Verdict.READY if first_not_done(upstream, indices) == len(indices) else Verdict.BLOCKED

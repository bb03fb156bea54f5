"""A result that was lost is made again. If a task has used the first value, the second must be equal to it."""

import pickle
from collections.abc import Iterable

from ..errors import BackendError
from ..planning.assignments import Span
from ..planning.causes import Cause
from ..planning.intervals import IndexSet
from ..protocol.cells import checksum_of
from ..work.flights import Ending, Flight
from ..work.nodes import Work, WorkSpan


def note_use(flight: Flight) -> None:
    for work, rows in flight.inputs_at_risk:
        work.used = work.used or IndexSet()
        for run in [(rows.start, rows.stop)] if rows.step == 1 else [(row, row + 1) for row in rows]:
            work.used.add(*run)


def compare(ending: Ending, others: Iterable[Flight]) -> tuple[list[WorkSpan], list[WorkSpan]]:
    """Of the spans that succeeded, those that stand, and those that differ from a value that has been used.

    `others` may be using the first value at this moment.
    """
    spans, checksums = ending.accepted.succeeded, ending.outcome.checksums
    if not checksums and not any(span.node.work.checksums for span in spans):
        return spans, []
    in_use = [found for flight in others for found in flight.inputs_at_risk]
    sums = checksums or list(map(checksum_of, pickle.loads(ending.outcome.cells)))
    standing: list[WorkSpan] = []
    differing: list[WorkSpan] = []
    for position, node, start, stop in spans:
        shift, work = position - start, node.work
        known = work.checksums = work.checksums or {}
        for row in range(start, stop):
            if known.get(row, sums[row + shift]) != sums[row + shift] and _was_used(work, row, in_use):
                standing += [Span(start + shift, node, start, row)] * (start < row)
                differing.append(Span(row + shift, node, row, row + 1))
                start = row + 1
            elif checksums:
                known[row] = sums[row + shift]
        standing += [Span(start + shift, node, start, stop)] * (start < stop)
    return standing, differing


def two_values(span: WorkSpan) -> Cause:
    name = span.node.work.label(span.start)
    text = (
        f"the result of {name} was lost with a worker after another task had used it, and running it again gave a "
        "different value. With Executor(journal=...), every result is kept on the client, which prevents this."
    )
    return Cause(name, BackendError(text))


def _was_used(work: Work, row: int, in_use: Iterable[tuple[Work, range]]) -> bool:
    return row in (work.used or ()) or any(other is work and row in rows for other, rows in in_use)

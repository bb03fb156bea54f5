"""This module sees to it that a task has one value, although it may run twice.

A result that the engine has lost is made again. If another task has used the first value, the second must be equal to
it, or the run would hold answers that no single run could give. So results that can be lost carry checksums.
"""

import functools
import pickle
from collections.abc import Sequence

from ..errors import BackendError
from ..planning.batches import Accepted, BatchRecord, split
from ..planning.dispatcher import Dispatcher
from ..protocol.cells import checksum_of
from ..work.failures import Cause, CauseByRow
from ..work.intervals import IndexSet, intervals_of
from ..work.nodes import Node, Span
from .completion import Completion


def check(batch: BatchRecord, accepted: Accepted, dispatcher: Dispatcher, completion: Completion) -> Sequence[Span]:
    """Fail the tasks whose results differ from a value that has been used, and return the others that succeeded."""
    standing = accepted.succeeded
    if accepted.outcome.checksums or any(span.node.checksums for span in standing):
        in_use = [found for other in dispatcher.out() for found in other.inputs_at_risk]
        differing, standing = split(standing, _differing_positions(accepted, in_use))
        for span in differing:
            completion.fail(span, CauseByRow(functools.partial(_two_values, span.node)))
    if accepted.outcome.checksums:
        for node in {span.node for span in standing}:
            completion.retention.note_remote_results(node)
    for node, rows in batch.inputs_at_risk:
        node.used = node.used or IndexSet()
        for interval in intervals_of(rows):
            node.used.add(*interval)
    return standing


def _differing_positions(accepted: Accepted, in_use: Sequence[tuple[Node, range]]) -> IndexSet:
    """Compare the results with the earlier ones, and remember them. Batches that are out may be using the earlier."""
    checksums = accepted.outcome.checksums or list(map(checksum_of, pickle.loads(accepted.outcome.cells)))
    differing = IndexSet()
    for span in accepted.succeeded:
        node = span.node
        known = node.checksums = node.checksums or {}
        for row, position in enumerate(span.positions, span.start):
            differs = known.get(row, checksums[position]) != checksums[position]
            if differs and (row in (node.used or ()) or any(other is node and row in rows for other, rows in in_use)):
                differing.add(position, position + 1)
            elif accepted.outcome.checksums:
                known[row] = checksums[position]
    return differing


def _two_values(node: Node, row: int) -> Cause:
    text = (
        f"the result of {node.label(row)} was lost with a worker after another task had used it, and running it again "
        "gave a different value. With Executor(journal=...), every result is kept on the client, which prevents this."
    )
    return Cause(node.label(row), BackendError(text))

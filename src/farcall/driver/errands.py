"""This module keeps single calls together with their inputs, so that they can be made after those are freed.

A failed call is kept for `farcall.replay`. An *errand* is a task that the journal needs and the user has not asked for.
It is neither shown nor recorded.
"""

import functools
import pickle
from collections.abc import Callable, Sequence

from ..journal.base import Journal, StartErrand
from ..protocol.requests import FailedCall
from ..work.calls import MOST_FAILED_CALLS, KeptCall
from ..work.environment import WorkerEnvironment
from ..work.nodes import Node, PackedCall, Span, Task
from ..work.pace import Pace
from ..work.tally import Tally
from .admission import Admission
from .gathering import Inputs


def frozen_call(node: Node, row: int) -> Inputs | None:
    """Return one row's call with its inputs, or None if some of that is gone."""
    if not node.call or (inputs := Inputs([Span(node, row, row + 1)])).gone:
        return None
    inputs.reads_disk = True  # What is in memory now may have been spilled by the time that it is read.
    return inputs


def new_errand(node: Node, row: int, call: PackedCall, inputs: Inputs) -> Task:
    """Return a task that runs where those of `node` do. What it prints goes under the name of that row."""
    task = Task(call, node.name, node.options._replace(errand=inputs, reuse=False, return_exceptions=False))
    task.pace, task.tally, task.serial = Pace(), Tally(node.tally.id, node.name, total=1), node.number(row)
    return task


def keep_errand(admission: Admission, node: Node, row: int) -> StartErrand | None:
    """Keep a row's call, and return a function that has it run again."""
    if not ((call := node.call) and (inputs := frozen_call(node, row))):
        return None

    def start(after: Sequence[Task], then: Callable[[Task], object]) -> Task:
        task = new_errand(node, row, call, inputs)
        task.needs = after
        admission.add_unseen(task, functools.partial(then, task))
        return task

    return start


def keep_failed_calls(span: Span, journal: Journal) -> None:
    """Keep what tasks that have failed were given, up to a number for each node."""
    node = span.node
    room = 0 if node.options.errand else MOST_FAILED_CALLS - len(node.failed_calls or ())
    for row in range(span.start, span.stop)[:room]:
        if (inputs := frozen_call(node, row)) and (environment := node.options.environment):
            blobs = [*inputs.blobs, *(bundles := environment.bundles), *environment.blobs]
            for blob in blobs:
                blob.outlives_run = True
            kept = KeptCall(
                functools.partial(_read_failed_call, inputs, environment, [bundle.name for bundle in bundles]), blobs
            )
            node.failed_calls = node.failed_calls or {}
            node.failed_calls[row] = kept
            journal.record_failed_call(node, row, kept)


def _read_failed_call(inputs: Inputs, environment: WorkerEnvironment, bundles: Sequence[str]) -> FailedCall:
    calls, columns = inputs.read()
    folder, stream = pickle.loads(environment.surroundings).folder, inputs.streams[0] if inputs.streams else None
    return FailedCall(bundles, environment.child_setup.initializer, folder, stream, columns, calls[0])

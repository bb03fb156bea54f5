"""This module decides how many tasks go in a batch, from what earlier ones took.

A batch should run long enough that the engine's overhead is small beside it, and so briefly that results come steadily
and no worker is left with a long tail of work.
"""

import math
from typing import NamedTuple

from ..protocol.batches import Outcome, Report
from ..work.nodes import Stage
from ..work.pace import Pace
from .batches import BatchRecord, size_of_spans

_MOST_TASKS = 400_000
# For the sake of an even end, no batch is made smaller than one in so many of a slot's tasks.
_FINEST_SHARE = 64
# Bytes of inputs, and of results, that a batch aims to stay under.
MOST_BYTES = 4 << 20
# The same, where that is still worth a batch. The script can then read one batch's results while the next runs.
_STEADY_BYTES = 1 << 20


class Timing(NamedTuple):
    """An engine's timing says how long a batch of short tasks should run, and what one costs beyond its tasks."""

    batch_seconds: float
    overhead: float


def batch_size(stage: Stage, available: int, slots: int, timing: Timing) -> int:
    """Return how many of a stage's rows to send together, when `available` are left to share among the slots."""
    pace, ready = stage.pace, min(available, stage.ready.size)
    timely, worthwhile = timing.batch_seconds / pace.likely_seconds, 4 * timing.overhead / pace.likely_seconds
    if not pace.sample:
        # Unknown tasks go alone, unless they are so many that a slow one holds back no noticeable share of them.
        timely = max(0 if stage.options.duration else timely, min(ready / slots / 1000, 256))
        worthwhile = min(worthwhile, stage.size / slots)  # A wrong guess must leave no slot idle.
    row_bytes = max(1.0, stage.weight, pace.bytes)
    fitting = min(timely, MOST_BYTES / row_bytes, max(_STEADY_BYTES / row_bytes, worthwhile), _MOST_TASKS)
    # The last tasks are spread over all slots, but not so thinly that the batches cost more than the tasks.
    finest = 0 if stage.open else stage.size / slots / _FINEST_SHARE  # A stream's size counts all that it has had.
    share = max(available / slots, worthwhile, finest)
    return 1 if stage.options.fresh else max(1, min(int(fitting), math.ceil(share)))


def observe_outcome(batch: BatchRecord, outcome: Outcome) -> None:
    """Learn how long a batch's tasks take, and how large their results are."""
    count = max(1, outcome.ended)
    size, node = outcome.size / count, batch.node
    if not outcome.final:
        # A slow task holds the batch up, and those that were handed back may be as slow.
        batch.span_at(max(0, outcome.kept - 1)).node.pace.observe(outcome.seconds, size)
    elif batch.has_rows and outcome.ended:
        # The task at which a batch was halted may be the first of slower ones, but it is only one.
        mean, last = outcome.seconds / count, max(outcome.durations, default=0.0)
        node.pace.observe(max(mean, last), size, 1 if last > mean else count)
        node.tally.longest = max(node.tally.longest, node.pace.longest)
    elif outcome.ended:
        by_pace: dict[Pace, list[float]] = {}
        for (node, _, _, _), seconds in zip(batch.spans, outcome.durations, strict=False):
            by_pace.setdefault(node.pace, []).append(seconds)
            if seconds > node.tally.longest:
                node.tally.longest = seconds
        for pace, all_seconds in by_pace.items():
            mean, overran = sum(all_seconds) / len(all_seconds), count < batch.count and pace is node.pace
            pace.observe(max(mean, all_seconds[-1]) if overran else mean, size, len(all_seconds))


def observe_usage(batch: BatchRecord, report: Report) -> None:
    """Note the memory that a batch uses, for all its tasks alike, and the time so far of a task that runs alone."""
    is_alone = not batch.ended and size_of_spans(batch.open) == 1
    for tally in {span.node.tally for span in batch.open}:
        tally.peak_memory = max(tally.peak_memory, report.peak)
        if is_alone and not report.outcome:
            tally.longest = max(tally.longest, report.seconds)

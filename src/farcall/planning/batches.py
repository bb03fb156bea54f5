"""This module defines the one record that the client keeps of a batch, from when it is formed until it is recorded.

A batch is the work that one worker does in one go: some calls of `submit`, or some rows of one stage. It is sent at
most once. What it does not finish goes on in new batches, with new names, so late news of it is easy to tell.
"""

import enum
import itertools
import math
import operator
from bisect import bisect_right
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from ..blobs.store import Blob
from ..protocol.batches import Outcome, Report
from ..protocol.facts import Watching
from ..work.intervals import IndexSet
from ..work.nodes import Node, Span, Stage, Task
from .losses import History


class BatchState(enum.IntEnum):
    """This is the state of a batch. It only ever moves down this list, and may skip states."""

    # It waits for its turn. Only work that has a history waits as a batch; other work waits in the graph.
    QUEUED = enum.auto()
    # It has a place in its window. Its request is being built, and its blobs are being uploaded.
    PREPARING = enum.auto()
    # The engine has it, and no worker has answered yet.
    SUBMITTED = enum.auto()
    # A worker has reported on it.
    RUNNING = enum.auto()
    # No further news of it counts, but the journal has yet to commit some of its results.
    RECORDING = enum.auto()
    # It has left the table.
    ENDED = enum.auto()


# In these states a batch is out: news of it counts.
OUT = BatchState.PREPARING, BatchState.SUBMITTED, BatchState.RUNNING


_NO_HISTORY = History()


class Placement(NamedTuple):
    """A placement says where a batch should run. The first three fields are those of `backends.Batch`."""

    avoid: Collection[str] = ()
    suspects: Collection[str] = ()
    expected: float = 0
    # Whether it is sent although no worker is known to fit, so that the cluster may grow. Its worker then reports at
    # once. Until that, the batch can still be taken back.
    is_tentative: bool = False


class Accepted(NamedTuple):
    """These are tasks of a batch whose ends were accepted. Nobody sees them until the journal has them."""

    succeeded: Sequence[Span]
    failed: Sequence[Span]
    outcome: Outcome
    worker: str
    started: float
    # By position: the blobs that a task made. By name: the checksums of those that the journal has copied.
    blobs: Mapping[int, Sequence[Blob]]
    checksums: Mapping[str, str | None]
    # The journal's id for the result at position 0.
    first_id: int


class BatchRecord:
    """A batch record holds all that is known of a batch. Workers know a task by its position in `spans`.

    Each task starts in `open`, and leaves it exactly once and in any order: as accepted, or to go back to the queue.
    """

    state = BatchState.QUEUED
    # When it was taken from the queue, and later when it was submitted.
    since = 0.0
    # Whether it counts against its window.
    holds_place = False
    # Whether it is one task that shares a child with others, and takes no slot.
    is_concurrent = False
    placement = Placement()

    # The journal's id for the result at position 0, if it may outlive the client. Others get theirs as they end.
    first_id = 0

    # What it is sent with. The blobs are held so that they are not freed under it.
    blobs: Sequence[Blob] = ()
    uploads_left = 0
    payload = b""
    watching: Watching | None = None
    # By position: the names of the checkpoints that its tasks go on from.
    checkpoints: Mapping[int, str] = {}
    # The files that those rest on, in a blob, and the time in nanoseconds at which they were seen to be unchanged.
    judged: tuple[Blob, int] | None = None
    # The results that it uses, of those that may one day be made again.
    inputs_at_risk: Sequence[tuple[Node, range]] = ()

    # Its worker's latest word, and when that came.
    report: Report | None = None
    reported_at = 0.0
    # The numbers of its last output that was shown, and of its last checkpoint that has arrived.
    printed = saved = 0
    # A checkpoint that is coming in parts: its number, its file, and the lengths of the parts so far, by offset.
    arriving: tuple[int, Blob, dict[int, int]] | None = None
    # For the journal: its bytes, and how many of its tasks have ended, have failed, and run again.
    bytes_sent = ended = failed = retried = 0

    def __init__(self, spans: Sequence[Span], history: History | None = None, name: str = "") -> None:
        # The name by which the engine knows it, and its key in the table. The dispatcher gives one unless it has one.
        self.name, self.spans, self.open = name, spans, spans
        self.history, self.was_queued = history or _NO_HISTORY, history is not None
        self.count = spans[-1].positions.stop
        # Its first node. All have the same options, and the rows of a batch are all of one stage.
        self.node = node = spans[0].node
        self.options, self.has_rows = node.options, isinstance(node, Stage)
        self.uncommitted: list[Accepted] = []

    @property
    def tasks(self) -> list[Task]:
        """These are its open calls of `submit`."""
        return [span.node for span in self.open if isinstance(span.node, Task)]

    def is_open(self, position: int) -> bool:
        return any(position in span.positions for span in self.open)

    def span_at(self, position: int) -> Span:
        """Return the one task at a position."""
        position = min(position, self.count - 1)
        span = self.spans[bisect_right(self.spans, position, key=operator.attrgetter("position")) - 1]
        return span.part(position, position + 1)

    def label(self, position: int | None) -> str:
        """Return the name of the task at a position, or with None that of the whole batch."""
        span = self.span_at(position or 0)
        label = span.node.label(span.start)
        return f"{label} and {self.count - 1} more" if position is None and self.count > 1 else label

    def take(self, first: int = 0, last: int | None = None) -> Sequence[Span]:
        """Remove and return the open tasks at the positions from `first` up to `last`; by default, all of them."""
        if first == 0 and (last is None or last >= self.count):
            taken, self.open = self.open, ()
        else:
            taken, self.open = split(self.open, IndexSet(first, self.count if last is None else last))
        return taken


def size_of_spans(spans: Sequence[Span]) -> int:
    return sum([span.stop - span.start for span in spans])


def checkpoints_of(spans: Sequence[Span]) -> dict[int, Blob]:
    """Return the latest checkpoints of these tasks, by position."""
    return {
        position + row - start: checkpoint
        for node, start, stop, position in spans
        if node.checkpoints
        for row, checkpoint in node.checkpoints.items()
        if start <= row < stop
    }


def split(spans: Sequence[Span], positions: IndexSet) -> tuple[list[Span], list[Span]]:
    """Return the tasks that are at these positions, and the others."""
    chosen: list[Span] = []
    others: list[Span] = []
    for span in spans:
        first, last = span.position, span.position + span.stop - span.start
        if not positions.meets(first, last):
            others.append(span)
        elif positions.covers(first, last):
            chosen.append(span)
        else:
            chosen += [span.part(*part) for part in positions.within(first, last)]
            others += [span.part(*part) for part in positions.gaps(first, last)]
    return chosen, others


def renumbered(spans: Sequence[Span]) -> list[Span]:
    """Return the spans with the positions that they have in a batch of their own."""
    positions = itertools.accumulate([span.stop - span.start for span in spans], initial=0)
    return [Span(node, start, stop, at) for (node, start, stop, _), at in zip(spans, positions, strict=False)]


def in_parts(spans: Sequence[Span], parts: int) -> list[list[Span]]:
    """Divide tasks evenly into at most so many new batches."""
    spans, size = renumbered(spans), size_of_spans(spans)
    step = max(1, math.ceil(size / parts))
    return [renumbered(split(spans, IndexSet(first, first + step))[0]) for first in range(0, size, step)]

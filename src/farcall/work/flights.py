"""Batches, from when they are formed until their ends are recorded."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from ..blobs.store import Blob
from ..planning.dispatcher import Accepted
from ..protocol.batches import Outcome, Report
from ..protocol.facts import Watching
from .nodes import CallWork, StageWork, Work, WorkAssignment

# Of each stage.
MOST_FAILED_CALLS = 1000


class Flight:
    """What the client remembers of a batch that is being prepared, or is with the engine."""

    def __init__(self, assignment: WorkAssignment, name: str, blobs: list[Blob], since: float, unplaced: bool) -> None:
        self.assignment, self.name = assignment, name
        # Held so that they are not freed under it; and how many are still on their way to the engine.
        self.blobs = blobs
        self.awaited = 0
        self.payload = b""
        # The results that it uses, of those that may one day be made again.
        self.inputs_at_risk: Sequence[tuple[Work, range]] = ()
        self.submitted = False
        # When it was formed, and later when it was submitted.
        self.since = since
        # Sent although no worker is known to fit, so that the cluster may grow. It can still be taken back.
        self.unplaced = unplaced
        # The number of its last output that was shown.
        self.printed = 0
        self.bytes_sent = self.failed = self.retried = 0
        # As in `Batch` and `Order`; and by position, the names of the checkpoints that its tasks go on from.
        self.avoid: Collection[str] = ()
        self.doubted: Collection[str] = ()
        self.expected = self.watched = 0.0
        self.checkpoints: Mapping[int, str] = {}
        self.watching: Watching | None = None
        # Its worker's latest word, and when that came.
        self.report: Report | None = None
        self.reported_at = 0.0
        # The serial of its last checkpoint that has arrived; and the one under way, with its parts' lengths by offset.
        self.saved = 0
        self.arriving: tuple[int, Blob, dict[int, int]] | None = None

    def label(self, position: int | None) -> str:
        """The task at `position`, or else the whole batch."""
        span, others = self.assignment.span_at(position or 0), self.assignment.count - 1
        label = span.node.work.label(span.start)
        return f"{label} and {others} more" if position is None and others else label


class Ending(NamedTuple):
    """Tasks of a batch whose ends were accepted. Nobody sees them until the journal has them."""

    flight: Flight
    accepted: Accepted[CallWork, StageWork]
    outcome: Outcome
    worker: str
    started: float
    # By position: the blobs that a task made. By name: the checksums of those that the journal has copied.
    blobs: Mapping[int, Sequence[Blob]]
    checksums: Mapping[str, str | None]
    # The journal's id for the result at position 0.
    first_id: int

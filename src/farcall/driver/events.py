"""All that can happen to a run. Any thread may post these, and the driver takes them one at a time."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any, NamedTuple

from ..backends.base import Disconnected, Reply, Worker
from ..blobs.store import Blob
from ..errors import BackendError
from ..journal.base import Found
from ..planning.resources import Capacity
from ..protocol.batches import Report, Saved
from ..work.flights import Ending, Flight
from ..work.nodes import CallNode, Need, Node, Piece, StageNode, WorkGate, WorkRows

# From the user's threads


class TaskAdded(NamedTuple):
    task: CallNode


class ErrandAdded(NamedTuple):
    task: CallNode


class StageAdded(NamedTuple):
    stage: StageNode
    gates: Sequence[WorkGate]


class StageGrown(NamedTuple):
    stage: StageNode
    size: int
    # For each column.
    pieces: Sequence[Sequence[Piece]]
    gates: Sequence[WorkGate]


class Cancelled(NamedTuple):
    """A task that was not sent."""

    task: CallNode


class StopAsked(NamedTuple):
    """Cancel these, or with None everything, even if they run. `then` is called when that is done."""

    targets: Sequence[Node | WorkRows] | None
    then: Callable[[], object]


class TaskStopAsked(NamedTuple):
    """By `farcall cancel`, which knows a task as the journal does."""

    stage: int
    number: int


class StageDiscarded(NamedTuple):
    """No further row of it may start."""

    stage: StageNode


class Abandoned(NamedTuple):
    """Its future or array is gone."""

    node: "weakref.ref[Node]"


class RowsWanted(NamedTuple):
    """A reader waits for the first of these."""

    stage: StageNode
    start: int
    stop: int


class RowsWatched(NamedTuple):
    rows: WorkRows
    then: Callable[[], object]


class RowsRead(NamedTuple):
    """A stream's reader is past these."""

    stage: StageNode
    start: int
    stop: int


class ResultLost(NamedTuple):
    """`blob` could not be fetched. `then` is called when the result has been made again, or has failed."""

    need: Need
    blob: Blob
    generation: int
    error: BackendError
    then: Callable[[], object]


class ProgressAsked(NamedTuple):
    then: Callable[[], object]


class ShutdownAsked(NamedTuple):
    cancel_unstarted: bool


class Aborted(NamedTuple):
    """End everything: with `error`, or else as cancelled."""

    error: BaseException | None


# From the engine


class BatchReported(NamedTuple):
    attempt: int
    data: bytes


class BatchLanded(NamedTuple):
    attempt: int
    reply: Future[Reply]


class BatchFailed(NamedTuple):
    attempt: int
    error: BaseException


class WorkersListed(NamedTuple):
    workers: Sequence[Worker]
    capacity: Capacity


class PollEnded(NamedTuple):
    generation: int
    reconnected: bool
    error: Disconnected | None


class Uploaded(NamedTuple):
    blob: Blob
    generation: int
    reference: Any
    error: BackendError | None


# From the threads that wait for disks and networks


class BatchBuilt(NamedTuple):
    flight: Flight
    payload: bytes
    # Holds the request, if that is too large for the payload.
    blob: Blob | None


class ResultsBrought(NamedTuple):
    """The blobs of a reply are where they have to be."""

    attempt: int
    report: Report
    blobs: Mapping[str, Blob]
    checksums: Mapping[str, str | None]


class CheckpointArrived(NamedTuple):
    flight: Flight
    saved: Saved
    blob: Blob


class Committed(NamedTuple):
    ending: Ending


class Recalled(NamedTuple):
    found: list[Found]


class BroughtHome(NamedTuple):
    """As far as could be, the results of `nodes` are on the client."""

    nodes: Sequence[Node]


class BlobFreed(NamedTuple):
    path: Path
    reference: Any


class Woken(NamedTuple):
    """Something that the driver may be waiting for has ended."""


NewWork = TaskAdded | StageAdded | StageGrown
UserEvent = (
    Cancelled
    | StopAsked
    | TaskStopAsked
    | StageDiscarded
    | Abandoned
    | RowsWanted
    | RowsWatched
    | RowsRead
    | ResultLost
)
RunEvent = ProgressAsked | ShutdownAsked | Aborted | Woken
EngineEvent = BatchReported | BatchLanded | BatchFailed | WorkersListed | PollEnded | Uploaded
HelperEvent = BatchBuilt | ResultsBrought | CheckpointArrived | Committed | Recalled | BroughtHome | BlobFreed
Event = NewWork | ErrandAdded | UserEvent | RunEvent | EngineEvent | HelperEvent
Post = Callable[[Event], None]

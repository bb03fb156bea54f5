"""From an assignment, and the readers of its inputs, to the payload of a batch."""

import sys
from collections.abc import Sequence
from typing import NamedTuple

from ..blobs.store import Blob, BlobStore
from ..packing.leases import ResidentKey
from ..planning.pacing import Timing
from ..protocol.batches import MAX_PAYLOAD, Order
from ..protocol.requests import Call, ColumnPart, Request
from ..protocol.streams import Stream
from ..work.flights import Flight
from ..work.nodes import WorkAssignment
from ..work.setting import Setting
from .errands import Errand
from .gathering import Read

_WORTH_TRACKING = 2e-6
# How far past its intended length a batch may run.
_OVERRUN = 1.5
_INLINE_RESULT = 1 << 20
_PYTHON = sys.version_info[:2]


class Contents(NamedTuple):
    """What goes into a request."""

    setting: Setting
    bundles: Sequence[Blob]
    checksummed: bool
    dropped: Sequence[ResidentKey]
    calls: Sequence[Call | Read[Call]]
    columns: Sequence[tuple[int, Sequence[Read[ColumnPart]]]]


def encode_request(flight: Flight, contents: Contents, timing: Timing) -> bytes:
    assignment, stage = flight.assignment, flight.assignment.stage
    timed = assignment.policy.timeout is not None
    may_be_halted = bool(flight.watching and flight.watching.overwritten)
    request = Request(
        attempt=flight.name,
        bundles=[bundle.name for bundle in contents.bundles],
        surroundings=contents.setting.surroundings,
        preparation=tuple(contents.setting.preparation),
        retry_on=assignment.policy.retry_on,
        return_exceptions=assignment.policy.return_exceptions,
        checksummed=contents.checksummed,
        time_limit=_OVERRUN * timing.batch_seconds,
        timed=timed,
        # If an untracked batch crashes, its parts run again tracked, and so find the culprit.
        tracked=timed or may_be_halted or assignment.losses > 0 or not stage or stage.pace.seconds > _WORTH_TRACKING,
        inline_limit=_INLINE_RESULT,
        dropped=contents.dropped,
        checkpoints=flight.checkpoints,
        watching=flight.watching.encode() if flight.watching else b"",
        streams=_streams(assignment),
        size=assignment.kept,
        calls=[call if isinstance(call, Call) else call() for call in contents.calls],
        columns=[(at, [read() for read in parts]) for at, parts in contents.columns],
    )
    return request.encode()


def _streams(assignment: WorkAssignment) -> Sequence[Stream | None]:
    if isinstance(errand := assignment.policy.errand, Errand):
        return errand.streams
    if stage := assignment.stage:
        streams = stage.work.streams
        return [stream for run in assignment.runs for stream in streams.of_rows(range(*run))] if streams else ()
    each = [task.work.streams for task in assignment.tasks[: assignment.kept]]
    return [streams.of_rows((0,))[0] if streams else None for streams in each] if any(each) else ()


def fits_in_order(request: bytes) -> bool:
    return len(request) <= MAX_PAYLOAD - (256 << 10)


def encode_order(flight: Flight, setting: Setting, request: bytes, store: BlobStore) -> tuple[bytes, Blob | None]:
    """A request that does not fit is written to a blob."""
    policy = flight.assignment.policy
    blob = None if fits_in_order(request) else store.add([request], linger=False)[0]
    order = Order(
        attempt=flight.name,
        python=_PYTHON,
        timeout=policy.timeout,
        fresh=policy.fresh,
        threads=policy.threads or 1,
        env=setting.env if policy.threads else {**setting.thread_counts, **setting.env},
        # A child keeps one view of its files, and what an unwatched task reads must not be kept for a watched one.
        kind=f"{setting.kind}-{flight.watching.view}" if flight.watching else setting.kind,
        announce=flight.unplaced,
        request=blob.name if blob else request,
        avoid=list(flight.avoid),
        duration=policy.duration,
        expected=flight.expected,
        client_folder=str(store.folder),
        watched=flight.watched,
    )
    return order.encode(), blob

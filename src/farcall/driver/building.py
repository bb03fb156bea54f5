"""This module turns a batch into the payload that its worker gets.

The payload is an `Order` for the worker's supervisor. That holds the `Request` for the child process, or the name of a
blob that holds it.
"""

import functools
import sys
from collections.abc import Callable

from ..blobs.store import Blob, BlobStore
from ..journal.base import Journal, Judged
from ..planning.batches import BatchRecord, checkpoints_of
from ..planning.dispatcher import Dispatcher
from ..protocol.batches import MAX_PAYLOAD, Order, encode
from ..protocol.requests import Backoff, Request
from ..work.environment import WorkerEnvironment
from ..work.left_files import left_for
from ..work.nodes import Stage, State
from .admission import Admission
from .gathering import Inputs
from .mailbox import Mailbox
from .supplies import Supplies

_PYTHON = sys.version_info[:2]
_LARGEST_REQUEST = MAX_PAYLOAD - (256 << 10)
_INLINE_RESULT = 1 << 20
# A row that takes fewer seconds than this would be slowed by saying that it runs.
_WORTH_TRACKING = 2e-6
# How far past its intended length a batch may run.
_OVERRUN = 1.5
# How long a batch waits for its inputs to be made again, and for its files to be restored.
_TIME_TO_REDO, _TIME_TO_RESTORE = 0.5, 0.1
_SECONDS_BETWEEN_STACKS, _STACKS_PER_SECOND = 2.0, 100

_Then = Callable[[str, tuple[bytes, Blob | None]], object]


class PayloadBuilder:
    """The builder gathers a batch's inputs and encodes it. If the batch cannot go yet, it goes back to the queue."""

    def __init__(
        self,
        dispatcher: Dispatcher,
        admission: Admission,
        journal: Journal,
        supplies: Supplies,
        store: BlobStore,
        mailbox: Mailbox,
    ) -> None:
        self._dispatcher, self._admission, self._journal = dispatcher, admission, journal
        self._supplies, self._store, self._mailbox = supplies, store, mailbox

    def build(self, batch: BatchRecord, then: _Then) -> None:
        """Call `then` with the batch's name, payload and further blob: at once, or later if that takes the disk."""
        if checkpoints_of(batch.open):
            go_on = functools.partial(self._judged, batch.name, then)
            if self._journal.judge_checkpoints(
                batch.open, lambda judge: self._mailbox.defer(lambda: self._with_blob(judge()), go_on)
            ):
                return
        self._build(batch, then)

    def _with_blob(self, judged: Judged) -> tuple[Judged, Blob | None]:
        return judged, self._store.add([encode(judged.paths)], linger=False)[0] if judged.paths else None

    def _judged(self, name: str, then: _Then, answer: tuple[Judged, Blob | None]) -> None:
        if batch := self._dispatcher.find(name):
            judged, paths = answer
            for span, finding in judged.stale:
                self._journal.drop_checkpoint(span, finding)
            batch.judged = (paths, judged.since) if paths else None
            self._build(batch, then)

    def _build(self, batch: BatchRecord, then: _Then) -> None:
        if not (inputs := self._gather(batch)):
            return
        environment = batch.options.environment
        assert environment
        bundles = [*environment.bundles, *self._supplies.packages.values()]
        batch.blobs = list(dict.fromkeys([*inputs.blobs, *bundles, *environment.blobs, *_take_checkpoints(batch)]))
        batch.inputs_at_risk = inputs.at_risk if self._admission.retention.results_stay_remote else ()
        batch.watching = self._journal.watching(batch.node)
        request, order = self._request(batch, environment, bundles, inputs), self._order(batch, environment, bundles)
        encoded = None if inputs.reads_disk else _encode(request, inputs)
        if encoded and len(encoded) <= _LARGEST_REQUEST:
            then(batch.name, (order(request=encoded).encode(), None))
        else:
            self._mailbox.defer(
                lambda: self._payload(order, encoded or _encode(request, inputs)), functools.partial(then, batch.name)
            )

    def _gather(self, batch: BatchRecord) -> Inputs | None:
        dispatcher, history = self._dispatcher, batch.history
        if batch.was_queued and any(task.state is not State.RUNNING for task in batch.tasks):
            dispatcher.take_back(batch, "a task of it has ended")
            return None
        if history.awaited_files and self._journal.is_restoring(history.awaited_files):
            dispatcher.take_back(batch, "its files are being restored", history, _TIME_TO_RESTORE)
            return None
        if batch.options.errand and self._journal.would_disturb(batch.node):
            dispatcher.take_back(batch, "its files may be in use", history, _TIME_TO_REDO)
            return None
        inputs: Inputs = batch.options.errand or Inputs(batch.spans)
        if inputs.size < batch.count:
            dispatcher.hand_back(batch, inputs.size)
        if not inputs.gone:
            return inputs
        can_come_back = self._admission.redo(inputs.gone)
        # Each broken connection loses results, and work that may be the cause must not shed its history so.
        if history.disconnects and can_come_back:
            dispatcher.take_back(batch, "its inputs are being made again", history, _TIME_TO_REDO)
            return None
        dispatcher.take_back(batch, "its inputs are gone")
        for node, start, stop, _ in batch.spans:
            if isinstance(node, Stage):
                dispatcher.graph.block_again(node, start, stop)
        return None

    def _request(
        self, batch: BatchRecord, environment: WorkerEnvironment, bundles: list[Blob], inputs: Inputs
    ) -> Callable[..., Request]:
        """Return a request that lacks only its inputs. It refers to nothing that the driver changes."""
        options, watching = batch.options, batch.watching
        # If an untracked batch crashes, its parts run again tracked, and so find the culprit.
        is_quick = batch.has_rows and batch.node.pace.seconds <= _WORTH_TRACKING and not batch.history.losses
        is_timed = options.timeout is not None or bool(options.rates)
        return functools.partial(
            Request,
            attempt=batch.name,
            bundles=[bundle.name for bundle in bundles],
            surroundings=environment.surroundings,
            child_setup=tuple(environment.child_setup),
            retry_on=options.retry_on,
            return_exceptions=options.return_exceptions,
            backoff=tuple(_backoff(batch)) if options.backoff_function else (),
            checksummed=self._admission.retention.results_stay_remote,
            time_limit=_OVERRUN * self._dispatcher.windows.timing.batch_seconds,
            timed=is_timed,
            tracked=not is_quick or is_timed or bool(watching and watching.overwritten),
            inline_limit=_INLINE_RESULT,
            dropped=self._supplies.dropped_objects(),
            checkpoints=batch.checkpoints,
            streams=inputs.streams,
            left_files=left_for(batch.spans),
            may_trace=self._journal.may_trace(batch.node),
            size=inputs.size,
            watching=watching.encode() if watching else b"",
        )

    def _order(self, batch: BatchRecord, environment: WorkerEnvironment, bundles: list[Blob]) -> Callable[..., Order]:
        """Return an order that lacks only its request."""
        options, slots = batch.options, self._dispatcher.windows.lane(batch.options.resources).slots
        kind = f"{environment.kind}-{batch.watching.view}" if batch.watching else environment.kind
        order = functools.partial(
            Order,
            attempt=batch.name,
            python=_PYTHON,
            timeout=options.timeout,
            fresh=options.fresh,
            threads=options.threads or 1,
            env=environment.env if options.threads else {**environment.thread_counts, **environment.env},
            # A child keeps one view of its files, and what an unwatched task reads must not be kept for a watched one.
            kind=kind if self._journal.may_trace(batch.node) else f"{kind}-untraced",
            announce=batch.placement.is_tentative,
            avoid=list(batch.placement.avoid),
            duration=options.duration,
            expected=batch.placement.expected,
            client_folder=str(self._store.folder),
            watched=max(_SECONDS_BETWEEN_STACKS, slots / _STACKS_PER_SECOND) if batch.watching else 0,
            ranks=options.ranks,
            nodes=options.nodes,
            gpus=dict(options.resources).get("GPU", 0) if options.ranks else 0,
            has_rate=bool(options.rates),
            rests_on=batch.judged and (batch.judged[0].name, batch.judged[1]),
        )
        if not batch.is_concurrent:
            return order
        return functools.partial(
            order,
            kind=f"{order.keywords['kind']}-concurrent",
            world=hash((environment.surroundings, *(bundle.name for bundle in bundles))),
            most_tasks=environment.child_setup.most_tasks,
        )

    def _payload(self, order: Callable[..., Order], request: bytes) -> tuple[bytes, Blob | None]:
        """Put a request in its order, or in a blob if it does not fit. This is for a helper's thread."""
        blob = None if len(request) <= _LARGEST_REQUEST else self._store.add([request], linger=False)[0]
        return order(request=blob.name if blob else request).encode(), blob


def _encode(request: Callable[..., Request], inputs: Inputs) -> bytes:
    calls, columns = inputs.read()
    return request(calls=calls, columns=columns).encode()


def _backoff(batch: BatchRecord) -> Backoff:
    retried: dict[int, int] = {}
    for span in batch.open:
        if used := span.node.retried:
            retried |= {position: used[row] for row, position in enumerate(span.positions, span.start) if row in used}
    return Backoff(batch.options.backoff_function, batch.options.retries, retried)


def _take_checkpoints(batch: BatchRecord) -> list[Blob]:
    """Have a batch's tasks go on from their checkpoints, and return those."""
    if not (saved := checkpoints_of(batch.open)):
        return []
    batch.checkpoints = {position: blob.name for position, blob in saved.items()}
    if not batch.history.cut_after:  # A task that can go on makes good use of any time that a worker has left.
        batch.placement = batch.placement._replace(expected=0)
    return [*saved.values(), batch.judged[0]] if batch.judged else list(saved.values())

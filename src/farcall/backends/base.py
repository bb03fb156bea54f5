"""What farcall needs of an engine. Dependencies, retries and batching live above this line."""

import abc
import dataclasses
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import BackendError
from ..protocol.resources import NODES


class Settings(NamedTuple):
    """What a back end is opened with."""

    # The URL, or the client or cluster object, that the user gave.
    target: Any
    # Unique to this executor, and safe in file names and task keys.
    run: str
    # The client's scratch folder. It is removed after `close`.
    folder: Path
    # The size and the totals of a pool that the back end starts itself.
    workers: int | None
    resources: Mapping[str, float]
    # The keywords of `Executor` that are meant for one engine, such as `secret`.
    options: Mapping[str, Any]


class Worker(NamedTuple):
    """One of the engine's workers, as the adapter lists it."""

    # The name that its `Host` has, and that `BatchLost` gives.
    name: str
    # How many batches it runs at once, at most.
    slots: int
    # Its totals under farcall's names: "CPU", "memory" in bytes, "GPU" and custom ones.
    resources: Mapping[str, float]


class Handover(NamedTuple):
    """This goes with a batch that may outlive its client. See `Backend.outlives_client`."""

    # Gives what a later run needs in order to record the results. It may read the disk.
    manifest: Callable[[], bytes]
    # It ends when the journal has all that came of the batch. Until then the reply must be kept.
    recorded: "Future[None]"
    # Whether it is sent only so that workers have it if the client dies. Other batches go first.
    is_spare: bool


@dataclasses.dataclass(slots=True)
class Batch:
    """A batch is the work that one worker does in one call of `Host.run`.

    The fields that have defaults are wishes about placement. An adapter may ignore them, because a `Host` that does
    not meet them hands the batch back. Unpacking a batch gives the five that an adapter cannot ignore.
    """

    # The batch's name, which is never used twice.
    attempt: str
    # The bytes to pass to `Host.run`. There are at most 8 MiB.
    payload: bytes
    # Name -> reference, from `put` or from an earlier reply. Each must be in the host's folder before the run.
    blobs: Mapping[str, Any]
    # What it needs of its worker. This always holds "CPU".
    resources: Mapping[str, float]
    # Takes what `Host.run` reports while it runs, from any thread. Each is at most 8 MiB. They may be lost, late or
    # repeated, but checkpoints travel in them, so most should arrive within seconds.
    report: Callable[[bytes], None]
    # Workers that it must not go to. They are named only while another worker meets its request.
    avoid: Collection[str] = ()
    # Workers that have cost it most of its chances, and have finished nothing. An adapter that starts workers may
    # hold it for one on another machine, and hand it back as `planned` if none comes. A `Host` ignores this.
    suspects: Collection[str] = ()
    # The seconds that a worker must have left, by `duration=`. 0 if that was not given.
    duration: float = 0.0
    # The seconds that it is expected to take, by earlier tasks of its kind. 0 if that is unknown.
    expected: float = 0.0
    handover: Handover | None = None
    # If not, it is one task that mostly waits. See `Backend.shares_slots`.
    takes_slot: bool = True

    def __iter__(self) -> Iterator[Any]:
        return iter((self.attempt, self.payload, self.blobs, self.resources, self.report))


class Demand(NamedTuple):
    """Ready work of one request that is not yet submitted."""

    resources: Mapping[str, float]
    batches: int
    seconds: float
    # As in `Batch`, for the longest of them.
    duration: float
    expected: float


class Reply(NamedTuple):
    """What came of a batch that reached a `Host`, whether its tasks succeeded or not."""

    # From `Host.run`. At most 32 MiB.
    data: bytes
    # Name -> reference, for each blob that the batch made. They stay on the engine until released.
    blobs: Mapping[str, Any]


class BatchLost(BackendError):
    """The engine lost a batch, or the blobs named in `missing`. farcall sends the work again."""

    def __init__(
        self,
        message: str,
        missing: Sequence[str] = (),
        worker: str = "",
        *,
        blameless: bool = False,
        planned: bool = False,
        lifetime: float | None = None,
        out_of_memory: bool = False,
    ) -> None:
        super().__init__(message)
        # The batch cannot have caused the loss, for example because it had not started.
        self.blameless = blameless
        # Its worker was retired, drained or pre-empted; or it reached its time limit, of `lifetime` seconds.
        self.planned, self.lifetime = planned or lifetime is not None, lifetime
        self.out_of_memory = out_of_memory
        self.missing, self.worker = missing, worker


class Disconnected(BackendError):
    """The client lost the engine. farcall forgets every batch and reference, and calls `reconnect`."""


class Backend(abc.ABC):
    """An adapter for one engine.

    Every call returns in bounded time, also when the network is down. `workers` and `fetch` may be called
    from any thread; the rest from one thread at a time, unless the two flags below say otherwise. A call or a
    future may fail with `BatchLost` or `Disconnected`. Any other `BackendError` is final: it ends the run.
    A future that fails with `ResourceError` fails only its own tasks.
    """

    # Rough seconds that a batch costs beyond its tasks, and how long a batch of short tasks should run.
    overhead = 0.005
    batch_seconds = 0.25
    # Whether workers may still join. If not, a request that no worker meets is refused.
    grows = True
    # If not, `workers` only estimates the slots, and every request is passed on unchecked.
    lists_workers = True
    # Whether the cluster grows only for batches that wait in its own queue. It is then sent more than can run.
    grows_by_queue = False
    # Whether batches go on when the client dies, for a later run to adopt. Each then comes with a `Handover`.
    outlives_client = False
    # How many batches it can hold for its workers, beyond those that they run, in case the client dies.
    spare_batches = 0
    # Whether a worker can have hundreds of batches in `Host.run` at once, beside those that fill its slots. These are
    # the ones without `takes_slot`, and use up none of their `resources`. If not, each concurrent task takes a slot.
    shares_slots = False
    # Whether it takes requests that hold `NODES`, and runs each in a SLURM job of so many.
    spans_nodes = False
    # Whether the workers read the client's own files.
    shares_disk = False
    # Whether `put` is safe beside any call but `reconnect` and `close`. If not, an upload delays every batch.
    puts_in_parallel = False
    # Whether `submit` is safe beside those calls too, and waits for no disk or network. It then saves a thread's turn.
    submits_at_once = False
    # What the engine cannot do, with the reason: "timeout", "fresh", "fractions" or a resource name are
    # refused up front, as are all resources but "CPU" under "resources". "warm" says that no process outlives
    # its batch, and "reports" that `Batch.report` is never called.
    lacks: Mapping[str, str] = {}

    @abc.abstractmethod
    def __init__(self, settings: Settings) -> None:
        """Connect, or raise `BackendError` with what to do."""

    @classmethod
    def options_for(cls, target: Any) -> Collection[str]:
        """Return the keywords of `Executor` that it takes. In a list of back ends it gets only those."""
        return "workers", "resources"

    @abc.abstractmethod
    def workers(self) -> Sequence[Worker]:
        """The present workers. Polled about once a second, so it also serves to notice a lost engine."""

    @abc.abstractmethod
    def put(self, name: str, path: Path) -> Any:
        """Offer a file of any size to the workers, and return a reference. The file outlives the reference."""

    @abc.abstractmethod
    def fetch(self, reference: Any, path: Path) -> None:
        """Write a blob that a batch made to `path`."""

    @abc.abstractmethod
    def release(self, reference: Any) -> None:
        """Free a blob, on the engine and on the workers' disks."""

    @abc.abstractmethod
    def submit(self, batch: Batch) -> "Future[Reply]":
        """Have one worker call `Host.run`, once. The future always ends, unless the batch is cancelled."""

    @abc.abstractmethod
    def cancel(self, attempt: str) -> None:
        """Drop the batch, and stop it if it runs."""

    @abc.abstractmethod
    def close(self) -> None:
        """Close every `Host`, remove what the run left on the workers, and stop what was started here."""

    def recall(self, attempt: str) -> None:
        """Cancel a batch whose tasks will be sent again. If possible, start no other until it has stopped."""
        self.cancel(attempt)

    def reconnect(self) -> None:
        """Try once to reach the engine again; raise `Disconnected` if it is still away."""
        raise Disconnected("this back end cannot reconnect")

    def demand(self, demands: Sequence[Demand]) -> None:  # noqa: B027
        """Hear of the ready work that is not yet submitted, about once a second. It is for clusters that adapt."""

    def check(self, resources: Mapping[str, float], duration: float) -> None:  # noqa: B027
        """Raise `ResourceError` if no worker can ever meet this. Called from any thread, before tasks are taken."""

    def most_memory(self, resources: Mapping[str, float]) -> float:
        """The bytes that a worker which is yet to be started could give such a request. It must not wait."""
        return 0

    def waiting_for(self) -> str:
        """Why work does not start, in the engine's words, if it knows. Called from any thread, and must not wait."""
        return ""


def lacking_for(backend: Backend, request: Mapping[str, float]) -> str:
    """Return the part of a request that the back end's `lacks` rule out, with the reason; or nothing."""
    if NODES in request and not backend.spans_nodes:
        return f"nodes={request[NODES]:g}: only SLURM can. Without nodes=, all ranks run on one worker"
    for name, amount in request.items():
        features = [name]
        if name != "CPU":
            features.append("resources")
        if amount % 1:
            features.append("fractions")
        for feature in features:
            if feature in backend.lacks:
                return f"{name}: {amount:g}: {backend.lacks[feature]}"
    return ""

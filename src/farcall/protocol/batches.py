"""What a supervisor is told of a batch, and what it says back.

These records are encoded as plain tuples, so that a supervisor can be loaded under another package name, beside an
engine's own farcall, and by another Python.
"""

import pickle
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

MAX_PAYLOAD = 8 << 20
# A batch ends early once its results, blobs included, reach this size.
FULL_REPLY = 16 << 20


def encode(message: object) -> bytes:
    return pickle.dumps(message, protocol=5)


def blob_prefix(attempt: str, pid: int) -> str:
    """How the names of a batch's results start, so that its supervisor can remove them if the child dies."""
    return f"r{attempt}-{pid}-"


class Order(NamedTuple):
    """The payload of a batch."""

    attempt: str
    python: tuple[int, int]
    timeout: float | None
    fresh: bool
    threads: int
    # Variables that the child starts with. It serves only batches of one `kind`: their code and preparation.
    env: Mapping[str, str]
    kind: str
    # Whether to report as soon as the batch reaches a worker.
    announce: bool
    # The encoded `Request` for the child, or the name of the blob that holds it.
    request: bytes | str

    def encode(self) -> bytes:
        return encode(tuple(self))

    @classmethod
    def decode(cls, data: bytes) -> "Order":
        return cls._make(pickle.loads(data))


class Failure(NamedTuple):
    """A task's exception: as a cell, and as text for readers that must not unpickle it."""

    cell: Any
    type: str
    message: str
    traceback: str
    missing_module: str | None


def encode_failures(failures: Mapping[int, Failure]) -> bytes:
    """By position. `Failure._make` takes each value of the unpickled dict."""
    return encode({position: tuple(failure) for position, failure in failures.items()}) if failures else b""


class Outcome(NamedTuple):
    """What became of the first `ended` tasks of a batch."""

    ended: int
    # Tasks from this position on are handed back.
    kept: int
    # False while a slow task still runs.
    final: bool
    # A pickled list with a cell for each task, and whether every cell is its own value.
    cells: bytes
    plain: bool
    # By position: whether the task may be tried again, because it raised one of those to retry.
    failed: Mapping[int, bool]
    # From `encode_failures`. Most are never looked at, so they stay encoded.
    failures: bytes
    # By position: the blobs that the task made.
    blobs: Mapping[int, Sequence[str]]
    # Measurements: the bytes of all results, the seconds of the whole batch, and those of each call.
    # For an array, `durations` has only the last task's, and only if that made the batch overrun.
    size: int
    seconds: float
    durations: Sequence[float]
    # Keys of some `share` and `per_worker` objects that the child keeps.
    residents: Sequence[bytes | str]
    # For each task, if they were asked for and the batch made a blob.
    checksums: Sequence[int] = ()
    # Whether the child has done all the tasks that it may.
    is_last: bool = False

    def encode(self) -> bytes:
        return encode(tuple(self))

    @classmethod
    def decode(cls, data: bytes | bytearray) -> "Outcome":
        return cls._make(pickle.loads(data))


class Fault(NamedTuple):
    """Why a child gave no outcome. It is "broken" if it ended before any task, and "unstarted" if it never ran."""

    kind: Literal["crash", "killed", "timeout", "broken", "unstarted"]
    # The position of the task that was running; negative if none, or if that is not known.
    row: int
    text: str


class Printed(NamedTuple):
    # Counts up within a batch, because reports may be lost or repeated.
    number: int
    row: int | None
    stream: str
    text: str


class Report(NamedTuple):
    """What a supervisor says of a batch, at its end and now and then while it runs."""

    worker: str
    started: float
    output: Sequence[Printed] = ()
    outcome: Outcome | None = None
    fault: Fault | None = None

    def encode(self) -> bytes:
        worker, started, output, outcome, fault = self
        return encode((worker, started, list(map(tuple, output)), outcome and tuple(outcome), fault and tuple(fault)))

    @classmethod
    def decode(cls, data: bytes) -> "Report":
        worker, started, output, outcome, fault = pickle.loads(data)
        printed = list(map(Printed._make, output))
        return cls(worker, started, printed, outcome and Outcome._make(outcome), fault and Fault._make(fault))

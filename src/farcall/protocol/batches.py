"""What a supervisor is told of a batch, and what it says back.

These records are encoded as plain tuples, so that a supervisor can be loaded under another package name, beside an
engine's own farcall, and by another Python.
"""

import functools
import math
import pickle
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

MAX_PAYLOAD = 8 << 20
# A batch ends early once its results, blobs included, reach this size.
FULL_REPLY = 16 << 20


# Every message is a pickle of this protocol, whichever Python makes it.
encode: Callable[[object], bytes] = functools.partial(pickle.dumps, protocol=5)
# Makes a record from all its fields. Unlike `_make`, it runs no Python code, and every call has several records.
new_record = tuple.__new__


def blob_prefix(attempt: str, pid: int) -> str:
    """Return how the names of a batch's results start, so that its supervisor can remove them if the child dies."""
    return f"r{attempt}-{pid}-"


def gathered_name(attempt: str, pid: int) -> str:
    """Return the name of the file in which rank 0's child finds the cells of all ranks."""
    return blob_prefix(attempt, pid) + "gathered"


class Order(NamedTuple):
    """What a supervisor needs to know to run a batch. Encoded, it is the batch's payload."""

    attempt: str
    # The client's version of Python, which the worker must have too.
    python: tuple[int, int]
    # The seconds that each task may take; whether the batch gets a child of its own; and its libraries' threads.
    timeout: float | None
    fresh: bool
    threads: int
    # Variables that the child starts with. It serves only batches of one `kind`: code and `ChildSetup`.
    env: Mapping[str, str]
    kind: str
    # Whether to report as soon as the batch reaches a worker.
    announce: bool
    # The encoded `Request` for the child, or the name of the blob that holds it.
    request: bytes | str
    # As in `Batch`.
    avoid: Sequence[str] = ()
    duration: float = 0
    expected: float = 0
    # A host that has this same folder need not send its checkpoints.
    client_folder: str = ""
    # Seconds between reports of the running task's stack; 0 if nobody can look.
    watched: float = 0
    # From `ranks=` and `nodes=`, or 0; and the devices that the ranks of one node have together.
    ranks: int = 0
    nodes: int = 0
    gpus: float = 0
    # Whether the client must hear soon when each task is called, to keep to a rate.
    has_rate: bool = False
    # If this is given, the batch is one concurrent task. It shares a child with others of the same `world`, which
    # stands for its code and surroundings. That child may take `most_tasks` in all.
    world: int | None = None
    most_tasks: int | None = None
    # A blob that lists the files which its checkpoints rest on, and when the client saw them unchanged, in nanoseconds.
    rests_on: tuple[str, int] | None = None

    def encode(self) -> bytes:
        return encode(tuple(self))

    @classmethod
    def decode(cls, data: bytes) -> "Order":
        return new_record(cls, pickle.loads(data))


class Failure(NamedTuple):
    """The exception of a task. It is here as a cell, and also as text for readers that must not unpickle it."""

    cell: Any
    type: str
    message: str
    traceback: str
    missing_module: str | None


def encode_failures(failures: Mapping[int, Failure]) -> bytes:
    """Encode the failures of a batch, by position. `Failure._make` takes each value of the unpickled dict."""
    return encode({position: tuple(failure) for position, failure in failures.items()}) if failures else b""


# A task's position, the client's path of a Python source file that it has written, and a digest of what it left.
WrittenSource = tuple[int, str, bytes]


class Outcome(NamedTuple):
    """What became of the first `ended` tasks of a batch.

    A batch may end early, for its time or its size, and then hands the other tasks back. If one slow task holds it up,
    an outcome that is not `final` gives the results before that task, and frees those after it.
    """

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
    worker_objects: Sequence[bytes | str]
    # For each task, if they were asked for and the batch made a blob.
    checksums: Sequence[int] = ()
    # Whether the child has done all the tasks that it may.
    is_last: bool = False
    # Whether no task began, because its function or arguments could not be rebuilt here.
    none_loaded: bool = False
    # Distributions to copy before the batch comes again; and name, client's version and worker's, where those differ.
    wanted: Sequence[str] = ()
    differences: Sequence[tuple[str, str, str]] = ()
    # An encoded `BatchUsage`, if tasks were watched.
    files: bytes = b""
    # The fields of a `Draw` for each time that a task drew from a copy of a generator.
    draws: Sequence[tuple[Any, ...]] = ()
    # From a child with a copy of the project: the client's paths that the batch has left. They are at home by now.
    left_files: Sequence[str] = ()
    # By position: the seconds to wait before a retry, if the user's function has given them.
    pauses: Mapping[int, float] = {}
    written_sources: Sequence[WrittenSource] = ()

    def only_first(self, count: int) -> "Outcome":
        """Return the outcome as if only so many tasks had ended."""
        return self._replace(
            ended=count,
            cells=encode(pickle.loads(self.cells)[:count]),
            failed={position: retry for position, retry in self.failed.items() if position < count},
            blobs={position: names for position, names in self.blobs.items() if position < count},
            durations=self.durations[:count],
            checksums=self.checksums[:count],
        )

    def with_errors(self, errors: Mapping[int, Exception], *, as_values: bool) -> "Outcome":
        """Return the outcome as if the tasks at these positions had raised, with no retry."""
        cells = pickle.loads(self.cells)
        earlier = pickle.loads(self.failures) if self.failures else {}
        failures = {position: Failure._make(fields) for position, fields in earlier.items()}
        for position, error in errors.items():
            kind, cell = type(error).__name__, encode(error)
            failures[position] = Failure(cell, kind, str(error), f"{kind}: {error}\n", None)
            cells[position] = cell if as_values else None
        return self._replace(
            cells=encode(cells),
            plain=self.plain and not as_values,
            failed={**self.failed, **dict.fromkeys(errors, False)},
            failures=encode_failures(failures),
            blobs={position: names for position, names in self.blobs.items() if position not in errors},
        )


class Saved(NamedTuple):
    """A checkpoint of the task at `row`: a blob in the host's folder, or `data` at `offset` of it."""

    row: int
    # Counts up within a batch.
    serial: int
    blob: str
    size: int
    offset: int = 0
    data: bytes | None = None


class Note(NamedTuple):
    """What the child is doing that is not a task, for the progress display. Empty when that is over."""

    text: str


class Moving(NamedTuple):
    """The task has saved its state, and waits to be stopped."""


class UsedSoFar(NamedTuple):
    """What a rank has used, as an encoded `BatchUsage`, now that rank 0 has saved the checkpoint of this number."""

    serial: int
    files: bytes


class Called(NamedTuple):
    """A concurrent task was called at this time, by `time.monotonic`."""

    at: float


class Located(NamedTuple):
    """Where a concurrent task is. One that is in a thread cannot be stopped."""

    stack: str
    is_in_a_thread: bool


class Disturbing(NamedTuple):
    """A concurrent task has been stopped because it does this to its process. Its outcome does not count."""

    deed: str


class SeatNews(NamedTuple):
    """The encoded news of one of the concurrent tasks in a child."""

    seat: int
    news: bytes


News = Outcome | Saved | Note | Moving | UsedSoFar | Called | Located | Disturbing | SeatNews
_NEWS: tuple[type[News], ...] = Outcome, Saved, Note, Moving, UsedSoFar, Called, Located, Disturbing, SeatNews


def encode_news(news: News) -> bytes:
    """Encode a message from a child to its supervisor."""
    return encode((_NEWS.index(type(news)), *news))


def decode_news(data: bytes | bytearray) -> News:
    kind, *fields = pickle.loads(data)
    news: News = new_record(_NEWS[kind], fields)
    return news


class Fault(NamedTuple):
    """Why a child gave no outcome.

    It is "broken" if it ended before any task, and "unstarted" if it never ran. A batch is "declined" by a worker that
    it should avoid or that has too little time left, and "moved" if its worker was ending as planned. A watched task is
    "halted" if it cannot go on as it is. A concurrent task is "evicted" if its child was ended for a neighbour's sake,
    and "suspected" if it or a neighbour has made the child fail, or if it cannot have neighbours. A batch is
    "outdated" if a file that its checkpoints rest on has changed while it waited.
    """

    kind: Literal[
        "crash", "killed", "memory", "frozen", "timeout", "broken", "unstarted", "declined", "moved", "halted",
        "evicted", "suspected", "outdated",
    ]  # fmt: skip
    # The position of the task that was running; negative if none, or if that is not known.
    row: int
    # What happened, in one line for people. No code should search it.
    text: str
    stack: str = ""
    # The signal that killed the child, or 0.
    signal: int = 0
    # The last that a child wrote to standard error before it died.
    stderr: str = ""
    # For "halted": `NEEDS_PRIVILEGES`, or else the number, from 1, of the overwritten file that the task would read.
    reason: int = 0
    # For "halted": whether the task has already changed a file that it read, so that it cannot start again.
    has_changed_inputs: bool = False


class Printed(NamedTuple):
    """A piece of what a task has printed."""

    # Counts up within a batch, because reports may be lost or repeated.
    number: int
    # The position of the task, if that is known.
    row: int | None
    # "stdout", "stderr", `LOG` or `BARS`.
    stream: str
    text: str


class Report(NamedTuple):
    """What a supervisor says of a batch, at its end and now and then while it runs."""

    # The host's name with the child's process id, for people; and when the batch began, by `time.time`.
    worker: str
    started: float
    output: Sequence[Printed] = ()
    outcome: Outcome | None = None
    fault: Fault | None = None
    # The latest checkpoint of a task that has not succeeded, or a part of one.
    saved: Saved | None = None
    # The name of the `Host`, and that of its machine.
    host: str = ""
    machine: str = ""
    # How long the batch has run, and the most bytes of memory that it has used. 0 if too short to measure.
    seconds: float = 0
    peak: int = 0
    # The worker's time limit, in all.
    lifetime: float = math.inf
    note: str = ""
    # While it runs: the position of the running task, as in `Fault`; for how long that has run; and where it is.
    row: int = -1
    row_seconds: float = 0
    stack: str = ""
    # With a rate: the seconds since that task was called, if it has been; and at the end, since the last call.
    since_call: float | None = None

    def encode(self) -> bytes:
        worker, started, output, outcome, fault, saved, *rest = self
        records = outcome and tuple(outcome), fault and tuple(fault), saved and tuple(saved)
        return encode((worker, started, list(map(tuple, output)), *records, *rest))

    @classmethod
    def decode(cls, data: bytes) -> "Report":
        worker, started, output, outcome, fault, saved, *rest = pickle.loads(data)
        outcome = outcome and new_record(Outcome, outcome)
        fault = fault and new_record(Fault, fault)
        saved = saved and new_record(Saved, saved)
        return new_record(cls, (worker, started, list(map(Printed._make, output)), outcome, fault, saved, *rest))

"""What passes between the driver, a host and its child: plain data, so that any Python can read it.

Like `host` and `process`, this module imports nothing else of farcall. An engine's worker can therefore load
the three under another package name, beside a different farcall of its own.
"""

import os
import pickle
import struct
from typing import Any, Literal, NotRequired, TypedDict

MAX_PAYLOAD = 8 << 20
# A batch ends early once its results, blobs included, reach this size.
FULL_REPLY = 16 << 20

# Slots of the shared array in which a child shows its host where it is.
ROW, CALLED_AT = 0, 1
NOT_STARTED, UNTRACKED = -1, -2

# Written into the child's output when another task starts to print.
ROW_MARK = "\0\1{}\2"


class Order(TypedDict):
    """The payload of a batch."""

    attempt: str
    python: tuple[int, int]
    timeout: float | None
    fresh: bool
    threads: int
    # Whether to report as soon as the batch reaches a worker.
    announce: bool
    # The pickled request for the child, or the name of the blob that holds it.
    request: bytes | str


class Failure(TypedDict):
    # The exception as a cell, and as text for readers that must not unpickle.
    cell: Any
    type: str
    message: str
    traceback: str
    # Raised by the task itself, and not while its function, arguments or result travelled.
    own: bool
    missing_module: str | None


class Results(TypedDict):
    # A pickled list with a cell for each of the first `count` tasks.
    cells: bytes
    count: int
    # Whether every cell is its own value.
    plain: bool
    failures: dict[int, Failure]
    # The blobs that each task made, and the size of all results.
    blobs: dict[int, list[str]]
    size: int
    # Tasks from this position on are handed back.
    kept: int
    final: bool
    seconds: float
    # For calls, each one's seconds. For an array, the last task's, if it overran the box.
    durations: list[float]


class Fault(TypedDict):
    kind: Literal["crash", "killed", "timeout", "broken"]
    row: int
    text: str


class Report(TypedDict):
    """What a host says of a batch, at its end and now and then while it runs."""

    worker: str
    started: float
    # Numbered (number, row or None, stream, text), because reports may be lost or repeated.
    output: list[tuple[int, int | None, str, str]]
    results: NotRequired[Results]
    fault: NotRequired[Fault]


_LENGTH = struct.Struct("<Q")


def blob_prefix(attempt: str, pid: int) -> str:
    """How the names of a batch's results start, so that its host can remove them if the child dies."""
    return f"r{attempt}-{pid}-"


def encode(message: object) -> bytes:
    return pickle.dumps(message, protocol=5)


def send(fd: int, data: bytes) -> None:
    view = memoryview(_LENGTH.pack(len(data)) + data)
    while view:
        view = view[os.write(fd, view) :]


def take_frame(received: bytearray) -> bytearray | None:
    """Remove the first message from `received`, if all of it is there."""
    if len(received) < _LENGTH.size:
        return None
    end = _LENGTH.size + _LENGTH.unpack_from(received)[0]
    if len(received) < end:
        return None
    frame = received[_LENGTH.size : end]
    del received[:end]
    return frame

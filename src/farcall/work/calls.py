"""This module defines the packed parts of a call that depend on no other task. `nodes.py` has those that do.

A part is packed in the caller's thread when it is submitted. Its `blobs` and `leases` keep alive the large values and
the `share` and `per_worker` objects that its pickles refer to.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from ..blobs.store import Blob
from ..packing.leases import Lease
from ..protocol.cells import Cell
from ..protocol.requests import FailedCall, Function
from .environment import WorkerEnvironment
from .pace import Pace

# Of each stage, only so many failed calls are kept.
MOST_FAILED_CALLS = 1000


class FormerKey(NamedTuple):
    """A former key is one under which an earlier format of the journal may have a call."""

    format: int
    function: bytes
    call: str | bytes
    # What to add to the position of a column, as the function may have counted as the first argument.
    shift: int = 0


class PackedFunction(NamedTuple):
    """A packed function is shared by all calls that are made while neither it nor its environment changes."""

    function: Function
    blobs: Sequence[Blob]
    leases: Sequence[Lease]
    name: str
    pace: Pace
    environment: WorkerEnvironment
    # Its part of the journal's keys, now and by earlier format. They are empty without a journal.
    key: bytes
    former_keys: Mapping[int, bytes]


class LazyColumn(NamedTuple):
    """A lazy column is a sequence that is far smaller than its items, such as a parameter grid. Workers index it."""

    size: int
    cell: Cell
    blobs: Sequence[Blob]
    leases: Sequence[Lease]
    key: bytes
    former_keys: Mapping[int, bytes]


class KeptCall(NamedTuple):
    """A kept call is one that failed, and that `farcall.replay` can make again. `read` may wait for the disk."""

    read: Callable[[], FailedCall]
    blobs: Sequence[Blob]

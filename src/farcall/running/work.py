"""What the client keeps beside each node of the planner's graph."""

import functools
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError
from typing import TYPE_CHECKING, Any, NamedTuple

from ..errors import DependencyFailed
from ..planning.nodes import Cause, Rows, Task
from ..planning.pacing import Pace
from ..storage.blobs import Blob
from ..storage.tally import Tally
from ..worker.requests import Arguments, Function

if TYPE_CHECKING:
    from .columns import Column
    from .futures import TaskFuture
    from .results import Results


class Input(NamedTuple):
    """A dependency whose value is an argument: a list of values if `many`."""

    need: Task | Rows
    many: bool = False


class PackedFunction(NamedTuple):
    function: Function
    blobs: Sequence[Blob]
    name: str
    pace: Pace
    # Empty without a journal, as is a call's.
    fingerprint: bytes


class PackedCall(NamedTuple):
    function: PackedFunction
    # Its cells may be on the shelf.
    arguments: Arguments
    inputs: Sequence[Input]
    blobs: Sequence[Blob]
    weight: int
    fingerprint: Any


class Failure:
    """An exception that is built when first asked for, because most of an array's never are."""

    def __init__(self, summary: str, build: Callable[[], BaseException]) -> None:
        self.summary, self._build = summary, build

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        return cls(f"{type(error).__name__}: {error}", lambda: error)

    @functools.cached_property
    def error(self) -> BaseException:
        return self._build()

    @property
    def is_cancellation(self) -> bool:
        return self.summary == CANCELLED


CANCELLED = "it was cancelled"


def cancellation(name: str) -> Cause:
    return Cause(name, Failure(CANCELLED, functools.partial(CancelledError, f"{name} was cancelled")))


def dependency_failed(name: str, cause: Cause) -> DependencyFailed:
    error = DependencyFailed(f"{name} did not run, because {cause.name} failed: {cause.error.summary}")
    error.__cause__ = cause.error.error
    return error


class CallWork:
    """A call of `submit`."""

    tally: Tally
    # Defaults on the class keep the many instances small and quick to make.
    number = 0
    # The result as a cell on the shelf, and its blobs. Gone if nobody could reach it any more.
    value: Any = None
    value_blobs: Sequence[Blob] = ()
    gone = False
    # Unfinished tasks that need it, and whether its future is gone. Counted only where results stay on the engine.
    pins = 0
    abandoned = False
    # For the journal: its function's key, its place among the calls of its function, and its result's id.
    family = b""
    place = 0
    result_id = 0
    screened = False

    def __init__(self, call: PackedCall, name: str) -> None:
        self.call: PackedCall | None = call
        self.name = name
        # Until the task first ends.
        self.future: TaskFuture[Any] | None = None

    def label(self, row: int = 0) -> str:
        return f"{self.name}#{self.number}"


class StageWork:
    """An array or a `map`. Each column has its position among the arguments."""

    def __init__(
        self, call: PackedCall, columns: "Sequence[tuple[int, Column]]", name: str, results: "Results"
    ) -> None:
        self.call: PackedCall | None = call
        self.columns, self.name, self.results = columns, name, results
        self.tally = Tally(0, name)
        # Bytes per row of its largest results so far.
        self.heaviest = 0.0
        self.pins = 0
        self.abandoned = False
        # Whether rows may still be added, and whether it is among the ledger's unfinished stages.
        self.open = False
        self.family = self.gate_tag = b""
        self.series = 0

    def label(self, row: int) -> str:
        return f"{self.name}[{row}]"

"""The client's records of dispy jobs, and of the files that they need."""

import contextlib
import dataclasses
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import Future, InvalidStateError
from pathlib import Path
from typing import Any


@dataclasses.dataclass(eq=False)
class FileReference:
    """The reference to a blob. Every blob has a file on the client, so none is lost with a node."""

    name: str
    path: Path
    size: int
    released: bool = False


@dataclasses.dataclass(eq=False)
class Job:
    """One dispy job.

    It holds one of a node's CPUs from its placement until the node lets go, which is after its end.
    """

    # For the keeper. Its "kind" is "start", "batch", "tidy" or "stop".
    order: dict[str, Any]
    blobs: Mapping[str, FileReference] = dataclasses.field(default_factory=dict)
    resources: Mapping[str, float] = dataclasses.field(default_factory=dict)
    report: Callable[[bytes], None] = lambda data: None
    # As in `Batch`.
    avoid: Collection[str] = ()
    duration: float = 0
    # Given on placement.
    uid: int = 0
    future: "Future[Any]" = dataclasses.field(default_factory=Future)
    # When the node took it, or may have.
    sent_at: float | None = None
    # Whether its end is decided, and whether that end is the keeper's answer.
    over: bool = False
    answered: bool = False
    # The result files that have arrived.
    arrivals: dict[str, FileReference] = dataclasses.field(default_factory=dict)
    # Signs of trouble in a row: pulses that did not name it, and rounds in which it and the node disagreed.
    missed_pulses: int = 0
    odd_rounds: int = 0

    def settle(self, outcome: object) -> None:
        """End its future with a result or an exception, unless that has ended already."""
        self.order, self.blobs = {}, {}
        with contextlib.suppress(InvalidStateError):
            if isinstance(outcome, BaseException):
                self.future.set_exception(outcome)
            else:
                self.future.set_result(outcome)

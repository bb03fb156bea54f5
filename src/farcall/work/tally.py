"""This module defines the counts that progress bars and the journal show."""

import dataclasses
from collections.abc import Callable

from ..protocol.resources import Amounts


@dataclasses.dataclass(eq=False, slots=True)
class Tally:
    """A tally counts the tasks of an array, of a `map`, or of all calls of `submit` under one name."""

    id: int
    name: str
    submitted: bool = False
    # Grows while tasks are added.
    total: int = 0
    # Whether a `map` has yet to come to the end of its iterables.
    may_grow: bool = dataclasses.field(default=False, kw_only=True)
    # `done` includes `reused`, which came from the journal.
    done: int = 0
    reused: int = 0
    failed: int = 0
    cancelled: int = 0
    # In a batch that was handed to the engine.
    running: int = 0
    # Of those, the ones that a worker is at. Counted only for a journal.
    executing: int = 0
    # What its tasks asked for; and the most seconds and bytes of memory that one has taken.
    resources: Amounts = ()
    duration: float = 0
    longest: float = 0
    peak_memory: int = 0
    # The ids of the stages that it depends on.
    upstream: set[int] = dataclasses.field(default_factory=set)
    # With a journal, this gives the arguments of the task with a number, as text. It waits for the disk.
    arguments_of: Callable[[int], str] | None = None

    @property
    def pending(self) -> int:
        return self.total - self.done - self.failed - self.cancelled

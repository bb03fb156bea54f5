"""This module defines what the journal is told of the workers, for `farcall status`."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple


class Sighting(NamedTuple):
    """A sighting is a worker's latest word of a task that runs."""

    stage: int
    number: int
    worker: str
    # By the client's clock: since when it runs, and when it was where `stack` says.
    started: float
    stack: str
    seen: float


class Activity(NamedTuple):
    """This says what the workers are doing."""

    oldest_tasks: Sequence[Sighting]
    # The workers that get no tasks for now, each with the cause.
    set_aside: Mapping[str, str]

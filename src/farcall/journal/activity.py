"""This module defines what the journal is told of the workers, for `farcall status`."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ..work.nodes import Node


class Sighting(NamedTuple):
    """A sighting is a worker's latest word of a task that runs."""

    stage: int
    number: int
    worker: str
    # By the client's clock: since when it runs, and when it was where `stack` says.
    started: float
    stack: str
    seen: float


class AdoptedTask(NamedTuple):
    """This is a task that waits for its attempt of an earlier run. The last four fields are as in `Sighting`."""

    node: Node
    row: int
    worker: str
    started: float
    stack: str
    seen: float


class Adopted(NamedTuple):
    """These are the running tasks that a run has adopted, and what else it waits for of earlier runs."""

    tasks: Sequence[AdoptedTask]
    waiting: str


class Activity(NamedTuple):
    """This says what the workers are doing."""

    oldest_tasks: Sequence[Sighting]
    # The workers that get no tasks for now, each with the cause.
    set_aside: Mapping[str, str]

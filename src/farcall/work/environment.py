"""This module defines what a worker process needs besides a task's own call."""

import dataclasses
from collections.abc import Mapping, Sequence

from ..blobs.store import Blob
from ..protocol.surroundings import ChildSetup
from ..shipping.sources import Source


class World:
    """A world holds the script's changes to modules and libraries, as blobs. It grows as tasks come to reach more."""

    def __init__(self, blobs: Sequence[Blob] = ()) -> None:
        self.blobs = blobs


@dataclasses.dataclass(eq=False, repr=False)
class WorkerEnvironment:
    """A worker environment is the client's code and surroundings at a call. A new one is made whenever they change."""

    # The user's code. It grows as tasks come to need more.
    code: Sequence[Blob]
    world: World
    # The pickled `Surroundings`.
    surroundings: bytes
    child_setup: ChildSetup
    # What the initializer needs, and keeps alive.
    blobs: Sequence[Blob]
    leases: Sequence[object]
    env: Mapping[str, str]
    # Environments of one kind can use the same worker processes.
    kind: str
    # What it adds to journal keys.
    key: bytes
    # The variables with the client's own thread counts, for tasks that state no `CPU`.
    thread_counts: Mapping[str, str] = dataclasses.field(default_factory=dict)
    # The user's modules that are in `code`. It grows with that.
    sources: Sequence[Source] = ()

    @property
    def bundles(self) -> list[Blob]:
        """These are what a worker puts to use before the tasks."""
        world = self.world.blobs  # First, since the code that a part needs is added before the part is.
        return [*self.code, *world]

"""What the tasks of a batch have in common besides their policy."""

import dataclasses
from collections.abc import Mapping, Sequence

from ..blobs.store import Blob
from ..protocol.surroundings import Preparation


@dataclasses.dataclass(eq=False, repr=False)
class Setting:
    """The client's code and surroundings at a call. A new one is made whenever they change."""

    # The user's code. It grows as tasks come to need more.
    bundles: Sequence[Blob]
    # Pickled.
    surroundings: bytes
    preparation: Preparation
    # What the initializer needs, and keeps alive.
    blobs: Sequence[Blob]
    leases: Sequence[object]
    env: Mapping[str, str]
    # Settings of one kind can use the same worker processes.
    kind: str
    # What it adds to journal keys.
    key: bytes
    # The variables with the client's own thread counts, for tasks that state no `CPU`.
    thread_counts: Mapping[str, str] = dataclasses.field(default_factory=dict)

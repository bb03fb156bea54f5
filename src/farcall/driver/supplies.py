"""This module keeps what goes with every batch because of what workers have said.

No message reaches all workers. So each reply says what its worker lacks or holds, and later batches carry the answer.
"""

import mmap
import tempfile
import threading
from collections.abc import Collection

from ..blobs.store import Blob, BlobStore
from ..packing.leases import ResidentKey, is_leased
from ..protocol.batches import Outcome
from ..system.event_log import log

_DIFFERS = '%s is %s here and %s on %s. Executor(packages="match") gives workers your versions.'
_MOST_KEYS = 1024


class Supplies:
    """These are the copies of packages that workers have asked for, and word of the objects that they can drop."""

    def __init__(self, store: BlobStore) -> None:
        self._store, self._copying = store, threading.Lock()
        # The copies, by name. Helpers add to it, one at a time, before the driver hears of the batch that asked.
        self.packages: dict[str, Blob] = {}
        self._warned: set[str] = set()
        # For each `share` or `per_worker` object that a worker holds: in how many batches to name it once unused.
        self._mentions: dict[ResidentKey, int] = {}

    def waiting_for(self) -> str:
        return "building the environment: copying packages for the workers" if self._copying.locked() else ""

    def copy_packages(self, names: Collection[str]) -> None:
        """Make blobs of installed packages. This is for a helper's thread."""
        for name in names:
            from ..shipping.packages.copying import write_copy  # Slow to import

            with self._copying, tempfile.TemporaryFile(dir=self._store.folder) as file:
                if name not in self.packages:
                    write_copy(name, file)
                    content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
                    self.packages[name] = self._store.add([content], linger=False)[0]

    def note(self, outcome: Outcome, worker: str, slots: int) -> None:
        """Note the objects that a worker holds, and warn of its packages whose versions differ from the client's."""
        for name, ours, theirs in outcome.differences:
            if name not in self._warned:
                self._warned.add(name)
                log.warning(_DIFFERS, name, ours, theirs, worker)
        self._mentions |= dict.fromkeys(outcome.worker_objects, 4 * slots)
        while len(self._mentions) > _MOST_KEYS:
            del self._mentions[next(iter(self._mentions))]

    def dropped_objects(self) -> list[ResidentKey]:
        """Return, for the next batch, the objects that some worker holds and that no task can use any more."""
        keys = [key for key in self._mentions if not is_leased(key)]
        for key in keys:
            self._mentions[key] -= 1
            if self._mentions[key] <= 0:
                del self._mentions[key]
        return keys

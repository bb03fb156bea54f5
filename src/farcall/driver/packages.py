"""The copies of packages that workers ask for, and warnings of versions that differ."""

import mmap
import tempfile
import threading
from collections.abc import Iterable

from ..blobs.store import Blob, BlobStore
from ..system.event_log import log

_DIFFERS = '%s is %s here and %s on %s. Executor(packages="match") gives workers your versions.'


class Packages:
    """Once a worker has asked for them, the `copies` go with every batch."""

    def __init__(self, store: BlobStore) -> None:
        self._store = store
        self.copies: list[Blob] = []
        self._copied: set[str] = set()
        self._copying = threading.Lock()
        self._warned: set[str] = set()

    def copy(self, names: Iterable[str]) -> None:
        """In a helper's thread."""
        from ..shipping.packages.copying import write_copy  # Slow to import

        with self._copying:
            for name in set(names) - self._copied:
                with tempfile.TemporaryFile(dir=self._store.folder) as file:
                    write_copy(name, file)
                    content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
                    self.copies.append(self._store.add([content], linger=False)[0])
                self._copied.add(name)

    def waiting_for(self) -> str:
        return "building the environment: copying packages for the workers" if self._copying.locked() else ""

    def warn_of(self, differences: Iterable[tuple[str, str, str]], worker: str) -> None:
        for name, ours, theirs in differences:
            if name not in self._warned:
                self._warned.add(name)
                log.warning(_DIFFERS, name, ours, theirs, worker)

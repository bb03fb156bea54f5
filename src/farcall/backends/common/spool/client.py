"""The client's side of the spool makes every file call that the client needs, and says what a failure means."""

import collections
import contextlib
import math
import os
import shutil
import threading
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ....errors import BackendError
from ....shipping import bootstrap, runtime
from ....system.event_log import log
from ....system.files import atomic_write, link_or_copy, remove
from ....system.private import make_private_folder
from ...base import BatchLost
from .bulletin import BulletinWriter, abandon
from .file_calls import DRAFT, is_full, patiently, shows, write_whole
from .messages import CLOSED, FOLDERS

# How long the file server may fail every listing before the run ends.
_LONGEST_OUTAGE = 300


class Spool:
    """A spool is one run's shared folder. `file_wait` is how long a file may take to show on another machine."""

    def __init__(self, path: Path, file_wait: float, generation: int = 0) -> None:
        self.path, self.file_wait = path, file_wait
        self.bulletin = BulletinWriter(str(path), generation)
        # Equal content has one name, so a blob can be put again before its earlier reference is released.
        self._references: collections.Counter[str] = collections.Counter()
        self._counting = threading.Lock()
        self._failing_since = math.inf

    @property
    def generation(self) -> int:
        return self.bulletin.generation

    def create(self) -> None:
        with self.writing():
            self.path.mkdir(0o700, parents=True)
            make_private_folder(self.path)  # Some file systems ignore the mode.
            for name in FOLDERS:
                (self.path / name).mkdir()
            self.bulletin.write()
            bootstrap.unpack(runtime.archive(), str(self.path / "runtime"))

    def remove(self) -> None:
        abandon(str(self.path))
        # A job that is just stopping may still add a file.
        for _ in range(10):
            shutil.rmtree(self.path, ignore_errors=True)
            if not self.path.exists():
                break
            time.sleep(0.1)

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        """Turn a failure to write into an error that ends the run."""
        try:
            yield
        except OSError as error:
            if is_full(error):
                raise self.full(error.strerror or "") from error
            raise BackendError(
                f"cannot write to the shared folder {self.path.parent}: {error}. "
                "Pass shared_folder= with a folder that the client and all workers can write."
            ) from error

    def full(self, evidence: str) -> BackendError:
        return BackendError(
            f"the shared folder {self.path.parent} is full, or you are at your quota there: {evidence}. "
            "Free some space, or pass shared_folder= with a folder that has more."
        )

    # Blobs

    def put(self, name: str, path: Path) -> None:
        with self.writing():
            patiently(lambda: _place(path, self.path / "blobs" / name), self.file_wait)
        self.adopt(name)

    def adopt(self, name: str) -> None:
        with self._counting:
            self._references[name] += 1

    def fetch(self, name: str, path: Path) -> None:
        blob = self.path / "blobs" / name
        if not shows(str(blob), within=self.file_wait):
            raise BatchLost(f"{blob} did not show within {self.file_wait:g} s", missing=[name])
        try:
            patiently(lambda: _place(blob, path), self.file_wait)
        except OSError as error:
            if not blob.exists():
                raise BatchLost(f"{blob} was removed", missing=[name]) from error
            raise BackendError(f"cannot copy a result to {path}: {error}") from error

    def release(self, name: str) -> None:
        with self._counting:
            self._references[name] -= 1
            if self._references[name] > 0:
                return
            del self._references[name]
        remove(f"{self.path}/blobs/{name}")

    def release_all(self) -> None:
        while self._references:
            remove(f"{self.path}/blobs/{self._references.popitem()[0]}")

    # Speaking to jobs

    def add_order(self, key: str, data: bytes) -> None:
        with self.writing():
            patiently(lambda: write_whole(f"{self.path}/orders/{key}", data), self.file_wait)

    def remove_order(self, key: str, job: str | None) -> bool:
        """Remove an order that waits, or that `job` has taken. Return whether it was there."""
        try:
            os.unlink(f"{self.path}/running/{key}@{job}" if job else f"{self.path}/orders/{key}")
        except OSError:
            return False
        return True

    def remove_ended(self, key: str, job: str | None) -> None:
        """Remove an order that has ended, and then what was kept of it."""
        self.remove_order(key, job)
        if self.generation:
            remove(f"{self.path}/ended/{key}")

    def stop_orders(self) -> None:
        """Say that no more orders will come, so that each job ends with its last batch."""
        self.bulletin.is_closed = True
        self.write_bulletin()
        with contextlib.suppress(OSError):
            (self.path / "orders" / CLOSED).touch()

    def tell(self, job: str, note: Mapping[str, Any]) -> None:
        """Replace a job's note. Its `hear` gets it within a few seconds of the exchange's next poll."""
        self.bulletin.tell(job, note)

    def dismiss(self, job: str) -> None:
        """Have a running job stop its batches and end."""
        self.bulletin.stop(job)

    def write_bulletin(self) -> None:
        with contextlib.suppress(OSError):  # The next call tries again.
            self.bulletin.write()

    # Hearing from jobs

    def take_messages(self) -> Iterator[tuple[str, bytes]]:
        """Yield each file that jobs have left, as the job's id and the content."""
        for name in sorted(self._list_replies()):
            path = self.path / "replies" / name
            try:
                data = path.read_bytes()
            except OSError:
                continue  # It is listed, but cannot be read from here yet.
            remove(path)
            yield name.rpartition(".")[0], data

    def takers(self) -> dict[str, str]:
        """Return which job has taken which order, by key, as far as that shows."""
        return dict(name.split("@", 1) for name in self.names_in("running") if "@" in name)

    def signs_of_life(self) -> list[str]:
        return self.names_in("alive")

    def remove_sign(self, name: str) -> None:
        remove(self.path / "alive" / name)

    def current_signs_of_life(self) -> list[str] | None:
        """Return the signs, or None unless their listing proves to be current by showing a file that is written now."""
        probe = f"client.{os.urandom(6).hex()}"
        try:
            write_whole(f"{self.path}/alive/{probe}", b"?")
        except OSError as error:
            if is_full(error):
                raise self.full(error.strerror or "") from error
            return None
        names = self.names_in("alive")
        self.remove_sign(probe)
        return names if probe in names else None

    def names_in(self, folder: str) -> list[str]:
        try:
            return os.listdir(self.path / folder)
        except OSError:
            return []

    def _list_replies(self) -> list[str]:
        try:
            names = os.listdir(self.path / "replies")
        except OSError as error:
            if self._failing_since == math.inf:
                self._failing_since = time.monotonic()
                log.warning("cannot read the run's shared folder, and will try again: %s", error)
            patience = self.file_wait if isinstance(error, FileNotFoundError) else _LONGEST_OUTAGE
            if time.monotonic() > self._failing_since + patience:
                raise BackendError(f"cannot read the run's shared folder: {error}") from error
            return []
        self._failing_since = math.inf
        return [name for name in names if not name.endswith(DRAFT)]


def _place(source: Path, target: Path) -> None:
    with atomic_write(target) as draft:
        link_or_copy(source.resolve(), draft)

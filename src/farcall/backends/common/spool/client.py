"""The client's side of the spool."""

import collections
import contextlib
import os
import shutil
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from ....errors import BackendError
from ....shipping import bootstrap, runtime
from ....system.files import atomic_write, link_or_copy, remove
from ....system.private import make_private_folder
from ...base import BatchLost
from .messages import CLOSED, shows


class Spool:
    """A run's shared folder. `file_wait` is how long a file may take to show on another machine."""

    def __init__(self, path: Path, file_wait: float) -> None:
        self.path, self.file_wait = path, file_wait
        # Equal content has one name, so a blob can be put again before its earlier reference is released.
        self._references: collections.Counter[str] = collections.Counter()
        self._counting = threading.Lock()

    def create(self) -> None:
        with self.writing():
            self.path.mkdir(0o700, parents=True)
            make_private_folder(self.path)  # Some file systems ignore the mode.
            for name in "blobs", "orders", "replies", "running":
                (self.path / name).mkdir()
            bootstrap.unpack(runtime.archive(), str(self.path / "runtime"))

    def put(self, name: str, path: Path) -> None:
        with self.writing():
            _place(path, self.path / "blobs" / name)
        self.adopt(name)

    def adopt(self, name: str) -> None:
        with self._counting:
            self._references[name] += 1

    def fetch(self, name: str, path: Path) -> None:
        blob = self.path / "blobs" / name
        if not shows(str(blob), within=self.file_wait):
            raise BatchLost(f"{blob} did not show within {self.file_wait:g} s", missing=[name])
        try:
            _place(blob, path)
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

    def stop_orders(self) -> None:
        with contextlib.suppress(OSError):
            (self.path / "orders" / CLOSED).touch()

    def take_messages(self) -> Iterator[tuple[str, str, bytes]]:
        """Each file that jobs have left, as job, kind and content."""
        try:
            names = [name for name in os.listdir(self.path / "replies") if not name.endswith(".part")]
        except OSError as error:
            raise BackendError(f"cannot read the run's shared folder: {error}") from error
        for name in sorted(names):
            path = self.path / "replies" / name
            try:
                data = path.read_bytes()
            except OSError:
                continue  # Listed, but not yet readable from here.
            remove(path)
            job, _, kind = name.rsplit(".", 2)
            yield job, kind, data

    def remove(self) -> None:
        # A job that is just stopping may still add a file.
        for _ in range(10):
            shutil.rmtree(self.path, ignore_errors=True)
            if not self.path.exists():
                break
            time.sleep(0.1)

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise BackendError(
                f"cannot write to the shared folder {self.path.parent}: {error}. "
                "Pass shared_folder= with a folder that the client and all workers can write."
            ) from error


def _place(source: Path, target: Path) -> None:
    with atomic_write(target) as draft:
        link_or_copy(source.resolve(), draft)

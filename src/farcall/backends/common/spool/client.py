"""The client's side of the spool."""

import collections
import contextlib
import itertools
import os
import shutil
import threading
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

from ....errors import BackendError
from ....protocol.batches import encode
from ....shipping import bootstrap, runtime
from ....system.files import publish, remove
from ...base import Batch, BatchLost
from .messages import CLOSED, shows


class Spool:
    """A run's shared folder. `file_wait` is how long a file may take to show on another machine."""

    def __init__(self, path: Path, file_wait: float) -> None:
        self.path, self.file_wait = path, file_wait
        # Equal content has one name, so a blob can be put again before its earlier reference is released.
        self._references: collections.Counter[str] = collections.Counter()
        self._counting = threading.Lock()
        self._numbers = itertools.count()
        self._requests: dict[frozenset[tuple[str, str]], int] = {}

    def create(self) -> None:
        with self.writing():
            self.path.mkdir(0o700, parents=True)
            for name in "blobs", "claims", "orders", "replies", "running":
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

    def new_key(self, request: Mapping[str, str]) -> str:
        """A job takes further batches only if they have an equal `request`."""
        kind = self._requests.setdefault(frozenset(request.items()), len(self._requests))
        return f"{next(self._numbers):09}-{kind}"

    def order(self, key: str, batch: Batch) -> None:
        with self.writing():
            publish(f"{self.path}/orders/{key}", [encode((batch.payload, list(batch.blobs)))])

    def claim(self, key: str) -> None:
        """Have this batch's job end at once."""
        self._touch(f"claims/{key}")

    def withdraw(self, key: str) -> None:
        # In the direction in which a job moves the order.
        remove(f"{self.path}/orders/{key}")
        remove(f"{self.path}/running/{key}")

    def forget_claim(self, key: str) -> None:
        remove(f"{self.path}/claims/{key}")

    def stop_orders(self) -> None:
        self._touch(f"orders/{CLOSED}")

    def _touch(self, name: str) -> None:
        with contextlib.suppress(OSError):
            (self.path / name).touch()

    def take_replies(self) -> Iterator[tuple[str, str, bytes]]:
        """Each file that jobs have left, as key, kind and content. A batch's reply follows its reports."""
        try:
            names = [name for name in os.listdir(self.path / "replies") if not name.endswith(".part")]
        except OSError as error:
            raise BackendError(f"cannot read the run's shared folder: {error}") from error
        for name in sorted(names, key=lambda name: (name.endswith(".reply"), name)):
            path = self.path / "replies" / name
            try:
                data = path.read_bytes()
            except OSError:
                continue  # Listed, but not yet readable from here.
            remove(str(path))
            yield name.partition(".")[0], name.rpartition(".")[2], data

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
    draft = target.with_name(f"{target.name}.{os.urandom(6).hex()}.part")
    try:
        try:
            os.link(source.resolve(), draft)
        except OSError:
            shutil.copyfile(source, draft)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)

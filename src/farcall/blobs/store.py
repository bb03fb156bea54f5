"""This module keeps track of large values. Each is a file on the client, a reference on the engine, or both."""

import collections
import contextlib
import functools
import itertools
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from ..errors import BackendError
from ..protocol.cells import Cell, Decoder, blob_names
from ..system.disk import take_away
from ..system.files import read_file, remove, size_of, write_parts
from .digests import digest_of
from .spill import Segment, SpillRef, SpillStore

NOWHERE: Any = object()

# Arguments outlive their tasks for a while, so that a loop which waits for each result still sends them once.
_RECENT_COUNT, _RECENT_BYTES = 32, 1 << 30
_WORTH_A_DESCRIPTOR, _MOST_DESCRIPTORS = 16 << 20, 128


class Blob:
    """A blob is one large value. Only the driver sets its `reference`; hold `lock` to bring its file or move it."""

    def __init__(self, name: str, path: Path, on_free: Callable[[Path, Any], None]) -> None:
        self.name, self.path, self._on_free = name, path, on_free
        self.size = 0
        self.on_disk = False
        self.reference: Any = NOWHERE
        # For a result: a weak reference to the task or stage that can make it again, and the row.
        self.origin: tuple[weakref.ref[Any], int] | None = None
        # Whether it must stay readable after the run although it is no result, as what a failed call needs must.
        self.outlives_run = False
        # Its content once the scratch folder is gone.
        self.kept: SpillRef | None = None
        self.lock = threading.Lock()

    @property
    def lost(self) -> bool:
        return not self.on_disk and self.reference is NOWHERE

    def read(self) -> bytes | bytearray:
        with self.lock:
            return self.kept.read() if self.kept else read_file(self.path)

    def look_on_disk(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            self.size, self.on_disk = self.path.stat().st_size, True

    def __del__(self) -> None:
        self._on_free(self.path, self.reference)


class BlobStore:
    """The blob store has all packed values of a run: the large ones as blobs, and the small ones in `spill`.

    A blob lives while somebody holds its `Blob`. Then `on_free` gets its path and reference, in any thread.
    """

    def __init__(self, folder: Path, budget: float, on_free: Callable[[Path, Any], None]) -> None:
        self.folder, self.spill, self._on_free = folder, SpillStore(budget, folder), on_free
        # Two locks, so that the driver, which adopts, never waits for a file that is being added.
        self._lock, self._adding = threading.Lock(), threading.Lock()
        self._by_name: weakref.WeakValueDictionary[str, Blob] = weakref.WeakValueDictionary()
        self._by_digest: weakref.WeakValueDictionary[str, Blob] = weakref.WeakValueDictionary()
        self._recent: collections.OrderedDict[str, Blob] = collections.OrderedDict()
        self._last_bytes: tuple[object, str] = None, ""
        # Content can return while the engine is still freeing it, so names are never used twice.
        self._serials = itertools.count()
        # Rebuilds the value of a cell whose blobs are on the client.
        self.decode = Decoder(functools.partial(_read_writable, self._by_name)).decode

    def __getitem__(self, name: str) -> Blob:
        return self._by_name[name]

    def get(self, name: str) -> Blob | None:
        return self._by_name.get(name)

    def all(self) -> list[Blob]:
        with self._lock:
            return list(self._by_name.values())

    def of_cell(self, cell: Cell) -> Sequence[Blob]:
        return [self._by_name[name] for name in blob_names(cell)] if type(cell) is tuple else ()

    def add(self, parts: Sequence[Any], *, linger: bool = True) -> tuple[Blob, bool]:
        """Return the blob with this content, and whether it is new."""
        digest = self._digest(parts)
        with self._adding:
            blob = self._by_digest.get(digest)
            new = blob is None
            if blob is None:
                blob = self.adopt(f"a{digest}-{next(self._serials)}")
                with open(blob.path, "wb") as file:
                    write_parts(file, parts)
                blob.size, blob.on_disk = size_of(parts), True
                self._by_digest[digest] = blob
            if not linger:
                return blob, new
            self._recent[digest] = blob
            self._recent.move_to_end(digest)
            while len(self._recent) > _RECENT_COUNT or (
                new and sum(other.size for other in self._recent.values()) > max(_RECENT_BYTES, blob.size)
            ):
                self._recent.popitem(last=False)
        return blob, new

    def adopt(self, name: str, path: Path | None = None) -> Blob:
        """Return the blob of this name, which is made if there is none."""
        with self._lock:
            if (blob := self._by_name.get(name)) is None:
                blob = self._by_name[name] = Blob(name, path or self.folder / name, self._on_free)
        return blob

    def close(self) -> None:
        """Move the results that are still held out of the scratch folder. One that fails does not stop the rest."""
        self._recent.clear()
        self._last_bytes = None, ""
        descriptors = 0
        failure: OSError | None = None
        for blob in self.all():
            if (blob.origin or blob.outlives_run) and blob.on_disk and blob.path.parent == self.folder:
                as_it_lies = blob.size >= _WORTH_A_DESCRIPTOR and descriptors < _MOST_DESCRIPTORS
                descriptors += as_it_lies
                try:
                    with blob.lock:
                        blob.kept = _open_for_good(blob) if as_it_lies else _spilled(blob, self.spill)
                        remove(blob.path)
                except OSError as error:
                    failure = error
        self.spill.close()
        if failure:
            raise BackendError(f"a result could not be kept past the end of the run: {failure}") from failure

    def _digest(self, parts: Sequence[Any]) -> str:
        # Bytes cannot change, so a view of the same ones, as `share` gives on each submit, is hashed once.
        whole = parts[0].obj if len(parts) == 1 and isinstance(parts[0], memoryview) else None
        if type(whole) is not bytes or len(whole) != parts[0].nbytes:
            whole = None
        known, digest = self._last_bytes
        if whole is None or whole is not known:
            digest = digest_of(parts)
            if whole is not None:
                self._last_bytes = whole, digest
        return digest


def _read_writable(blobs: Mapping[str, Blob], name: str) -> bytearray:
    data = blobs[name].read()
    return data if isinstance(data, bytearray) else bytearray(data)


def _open_for_good(blob: Blob) -> SpillRef:
    ref = SpillRef(blob.size)
    ref.move_to(Segment(take_away(blob.path)), 0)
    return ref


def _spilled(blob: Blob, store: SpillStore) -> SpillRef:
    data = bytes(read_file(blob.path))
    ref = SpillRef(len(data), data)
    with contextlib.suppress(OSError):  # The disk is full, and memory is better than losing it.
        store.spill(ref)
    return ref

"""The latest checkpoints of the calls that have not succeeded, each a file beside the journal."""

import collections
import contextlib
import os
from collections.abc import Collection, Iterable
from typing import NamedTuple

from ..blobs.store import Blob, BlobStore
from ..keys.calls import digest
from ..system.event_log import log
from .database import Database, storable
from .recall import SeriesPlace, Tags
from .records import PYTHON, file_checksum


class _Entry(NamedTuple):
    place: SeriesPlace
    file: str
    checksum: str


class _Unsaved(NamedTuple):
    name: str
    family: bytes
    place: SeriesPlace
    tags: bytes
    blob: Blob


class StoredCheckpoints:
    def __init__(self, database: Database, store: BlobStore) -> None:
        self._database, self._store = database, store
        # Those of earlier runs that no call has taken: by family, and by the digest of the call's tags.
        self.unclaimed: dict[bytes, dict[bytes, list[_Entry]]] = {}
        # By the name of its file.
        self._unsaved: dict[str, _Unsaved] = {}
        self._obsolete: collections.deque[str] = collections.deque()
        query = "SELECT family, tags, series, position, file, checksum FROM checkpoints WHERE python = ? ORDER BY 3, 4"
        for family, tags, series, position, file, checksum in database.select(query, PYTHON):
            if _is_file_name(file) and checksum:
                entry = _Entry((series, position), file, checksum)
                self.unclaimed.setdefault(family, {}).setdefault(tags, []).append(entry)

    def claim(self, family: bytes, calls: Iterable[tuple[SeriesPlace, Tags, int]]) -> dict[SeriesPlace, Blob]:
        """Each call has its place, and its row of some tags. Identical calls prefer what was saved in their place."""
        stored, found = self.unclaimed[family], {}
        wanted = [(place, twins) for place, tags, row in calls if (twins := stored.get(_digest_of(tags, row)))]
        for is_exact in True, False:
            for place, twins in wanted:
                fitting = [twin for twin in twins if twin.place == place or not is_exact]
                if fitting and place not in found:
                    twins.remove(fitting[0])
                    found[place] = self._adopt(fitting[0])
        return {place: blob for place, blob in found.items() if blob}

    # In the writer's thread

    def add(self, name: str, family: bytes, place: SeriesPlace, tags: Tags, blob: Blob) -> None:
        """Note a checkpoint for `save`. On a slow disk, a later one often replaces it before that."""
        self._unsaved[blob.name] = _Unsaved(name, family, place, _digest_of(tags, 0), blob)

    def drop(self, file: str) -> None:
        if not self._unsaved.pop(file, None):
            self._database.change("DELETE FROM checkpoints WHERE file = ?", file)
            self._obsolete.append(file)

    def save(self) -> None:
        """Before a commit."""
        database, unsaved, self._unsaved = self._database, self._unsaved, {}
        checksums = database.add_files({file: each.blob.path for file, each in unsaved.items()}) if unsaved else {}
        for file, each in unsaved.items():
            key = each.family, each.tags, *each.place
            database.put("checkpoints", *key, storable(each.name), database.run, PYTHON, file, checksums[file])

    def drop_edited(self, families: Collection[bytes]) -> None:
        """When a run has finished: those of its stages, as they were before an edit."""
        query = "SELECT family, file FROM checkpoints WHERE name IN (SELECT name FROM stages WHERE run = ?)"
        for family, file in self._database.select(query, self._database.run):
            if family not in families and _is_file_name(file):
                self.drop(file)

    def remove_files(self) -> None:
        """After a commit."""
        while self._obsolete:
            with contextlib.suppress(OSError):
                (self._database.values / self._obsolete.popleft()).unlink()

    def _adopt(self, stored: _Entry) -> Blob | None:
        path = self._database.values / stored.file
        if file_checksum(path) != stored.checksum:
            log.warning("the checkpoint %s is damaged, so its task starts from the beginning", path)
            return None
        blob = self._store.adopt(stored.file, path)
        blob.look_on_disk()
        return blob


def _is_file_name(name: object) -> bool:
    """No checksum covers the table, so a damaged name must not lead to a file elsewhere."""
    return type(name) is str and name == os.path.basename(name) and "\0" not in name


def _digest_of(tags: Tags, row: int) -> bytes:
    return digest(*(column[row] for column in tags))

"""This module stores the latest checkpoints of the calls that have not succeeded, as files beside the journal."""

import collections
import contextlib
import os
import time
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from ..blobs.store import Blob, BlobStore
from ..keys.calls import digest
from ..protocol.facts import BatchUsage, Use
from ..system.event_log import log
from ..system.files import remove
from ..work.nodes import Node
from .base import Resumed
from .database import Database, storable
from .files.evidence import Evidence, read_evidence
from .files.interrupted import CheckpointVerdict
from .files.judge import Judge
from .records import PYTHON, file_checksum
from .result_index import SeriesPlace, Tags
from .stops import Stops

STARTS_AGAIN = "%s starts from the beginning, and not from its checkpoint: %s"


class Claimant(NamedTuple):
    """A claimant is a call that has no result, with its place in its series and its position among some tags."""

    node: Node
    row: int
    place: SeriesPlace
    tags: Tags
    position: int


class CheckpointKey(NamedTuple):
    """This says which call a checkpoint is of, as the first four columns of the table do."""

    family: bytes
    tags: bytes
    series: int
    position: int


class _Entry(NamedTuple):
    """An entry is a checkpoint of an earlier run, as its row in the table has it."""

    place: SeriesPlace
    run: int
    file: str
    checksum: str
    # Its evidence, after a checksum of that. Format 2 had it only in the file.
    files: bytes | None
    stopped: int | None


class _Unsaved(NamedTuple):
    """This is a checkpoint of this run that waits for the next commit."""

    name: str
    family: bytes
    place: SeriesPlace
    tags: bytes
    blob: Blob


class StoredCheckpoints:
    """This hands earlier runs' checkpoints to the calls that they belong to, and stores this run's.

    A checkpoint is judged like a result: it is taken only while all that its task had used is unchanged. That is asked
    when an earlier run's is found, and again each time that one is sent.
    """

    def __init__(self, database: Database, store: BlobStore, judge: Judge) -> None:
        self._database, self._store, self._judge = database, store, judge
        # Those of earlier runs that no call has taken: by family, and by the digest of the call's tags.
        self.unclaimed: dict[bytes, dict[bytes, list[_Entry]]] = {}
        # By the name of its file: those that wait to be stored, and what each attempt that led up to one has used.
        self._unsaved: dict[str, _Unsaved] = {}
        self._uses: dict[str, dict[str, Sequence[Use]]] = {}
        self._obsolete: collections.deque[str] = collections.deque()
        # Those that no longer hold. The thread of lookups adds to it.
        self._stale: collections.deque[str] = collections.deque()
        kinship = judge.recorder.kinship
        self.stops = Stops(database, ends_with_script=kinship.environment or kinship.has_copies)
        self._read("true")

    def read_again(self, key: CheckpointKey) -> None:
        """Note that a task of an earlier run has just replaced or dropped its checkpoint."""
        for entry in self.unclaimed.get(key.family, {}).pop(key.tags, ()):
            self.stops.forget(entry.file)
        self._read("family = ? AND tags = ?", key.family, key.tags)

    def _read(self, condition: str, *values: object) -> None:
        query = f"""
            SELECT family, tags, series, position, run, file, checksum, files, stopped FROM checkpoints
            WHERE python = ? AND run != ? AND {condition} ORDER BY series, position
        """
        for family, tags, series, position, *fields in self._database.select(
            query, PYTHON, self._database.run, *values
        ):
            entry = _Entry((series, position), *fields)
            if _is_file_name(entry.file) and entry.checksum and entry.file not in self._uses:
                self.unclaimed.setdefault(family, {}).setdefault(tags, []).append(entry)

    def claim(self, family: bytes, calls: Iterable[Claimant]) -> list[Resumed]:
        """Give each call a checkpoint that still holds. Identical calls prefer what was saved in their place."""
        stored, found = self.unclaimed[family], {}
        wanted = [(call, twins) for call in calls if (twins := stored.get(digest_of_tags(call.tags, call.position)))]
        for is_exact in True, False:
            for call, twins in wanted:
                fitting = [twin for twin in twins if twin.place == call.place or not is_exact]
                if fitting and call.place not in found:
                    twins.remove(fitting[0])
                    found[call.place] = self._adopt(fitting[0], call)
        return list(filter(None, found.values()))

    def judge(self, node: Node, checkpoint: Blob) -> CheckpointVerdict:
        """Say whether a checkpoint that is about to be sent still holds. Any thread may ask, once it is committed."""
        stopped = self.stops.times.get(checkpoint.name) or time.time_ns()
        return self._judge.interrupted.judge(self.used_before(checkpoint), stopped, node)

    # In the writer's thread

    def add(self, call: Claimant, blob: Blob, attempt: str, replaced: Blob | None) -> None:
        """Note a checkpoint for `save`. On a slow disk, a later one often replaces it before that."""
        node, inputs = call.node, inputs_of(blob.path)
        self._unsaved[blob.name] = _Unsaved(node.name, node.family, call.place, digest_of_tags(call.tags, 0), blob)
        recorder = self._judge.recorder
        stored = recorder.store(BatchUsage.decode(inputs), recorder.source_of(node)) if inputs else []
        own = [use._replace(runs=[self._database.run]) for _, use in stored]
        self._uses[blob.name] = {**self._uses.get(replaced.name if replaced else "", {}), attempt: own}

    def used_before(self, checkpoint: Blob, attempt: str = "") -> list[Use]:
        """Return what the attempts that led up to a checkpoint have used, other than the given one."""
        return [use for other, uses in self._uses.get(checkpoint.name, {}).items() if other != attempt for use in uses]

    def drop(self, file: str) -> None:
        self._uses.pop(file, None)
        self.stops.forget(file)
        if not self._unsaved.pop(file, None):
            self._database.change("DELETE FROM checkpoints WHERE file = ?", file)
            self._obsolete.append(file)

    def save(self) -> None:
        """Add the new checkpoints to the next commit, and drop those that no longer hold."""
        while self._stale:
            self.drop(self._stale.popleft())
        database, unsaved, self._unsaved = self._database, self._unsaved, {}
        checksums = database.add_files({file: each.blob.path for file, each in unsaved.items()}) if unsaved else {}
        for file, each in unsaved.items():
            key = each.family, each.tags, *each.place
            files = files_column(database.root, self.used_before(each.blob))
            fields = storable(each.name), database.run, PYTHON, file, checksums[file], files, self.stops.lease(file)
            database.put("checkpoints", *key, *fields)

    def drop_edited(self, families: Collection[bytes]) -> None:
        """Drop, when a run has finished, the checkpoints that its stages made before an edit."""
        query = "SELECT family, file FROM checkpoints WHERE name IN (SELECT name FROM stages WHERE run = ?)"
        for family, file in self._database.select(query, self._database.run):
            if family not in families and _is_file_name(file):
                self.drop(file)

    def remove_files(self) -> None:
        """Remove the files of dropped checkpoints. Call it after the commit, so that a kill loses nothing."""
        self.stops.after_commit()
        while self._obsolete:
            with contextlib.suppress(OSError):
                (self._database.values / self._obsolete.popleft()).unlink()

    def _adopt(self, stored: _Entry, call: Claimant) -> Resumed | None:
        """Return a stored checkpoint for a call, if it is whole and still holds. This is for the thread of lookups."""
        path, node = self._database.values / stored.file, call.node
        uses: Sequence[Use] | str | None = None
        if file_checksum(path) == stored.checksum:
            if stored.files is None:
                uses = self._judge.uses_of_earlier_checkpoint(inputs_of(path), stored.run, node)
            else:
                uses = uses_in(stored.files)
        if uses is None:
            log.warning("the checkpoint %s is damaged, so its task starts from the beginning", path)
            return None
        now = time.time_ns()
        if finding := uses if isinstance(uses, str) else self._finding(stored, uses, call):
            log.warning(STARTS_AGAIN, node.label(call.row), finding)
            self._stale.append(stored.file)
            return None
        assert not isinstance(uses, str)
        self._uses[stored.file], self.stops.times[stored.file] = {"earlier runs": uses}, now
        blob = self._store.adopt(stored.file, path)
        blob.look_on_disk()
        return Resumed(node, call.row, blob)

    def _finding(self, stored: _Entry, uses: Sequence[Use], call: Claimant) -> str:
        """Return why an earlier run's checkpoint no longer holds, or nothing if it does."""
        if (finding := self._judge.checkpoint(uses, call.node, call.row)) or not (
            call.node.options.check_files and stored.files and stored.files[16:]
        ):
            return finding
        evidence, stopped = read_evidence(stored.files[16:]), self.stops.of_stored(stored.file, stored.stopped)
        is_a_copy = isinstance(evidence, Evidence) and evidence.root != self._database.root
        return self._judge.interrupted.changed_output(uses, stopped, is_a_copy=is_a_copy)


class EarlierCheckpoints:
    """This changes the checkpoints of earlier runs, for their tasks that went on. It is for the writer's thread."""

    _OF_A_CALL = "(file = ? OR (family, tags, series, position) = (?, ?, ?, ?)) AND run != ?"

    def __init__(self, database: Database) -> None:
        self._database, self._obsolete = database, list[str]()

    def has(self, file: str) -> bool:
        return bool(self._database.select("SELECT 1 FROM checkpoints WHERE file = ?", file))

    def has_any_of(self, family: bytes) -> bool:
        return bool(self._database.select("SELECT 1 FROM checkpoints WHERE family = ? LIMIT 1", family))

    def uses(self, key: CheckpointKey, file: str) -> Sequence[Use] | None:
        """Return what led up to the checkpoint in this file, or to the call's later one. None if neither is known."""
        found = [uses_in(files) for _, files in self._rows(key, file)]
        return [use for uses in found for use in uses or ()] if found and None not in found else None

    def add(
        self, key: CheckpointKey, name: str, run: int, python: str, file: Mapping[str, str | None], uses: Sequence[Use]
    ) -> None:
        """Store a checkpoint whose `file`, given with its checksum, is beside the journal."""
        ((name_of_file, checksum),) = file.items()
        files = files_column(self._database.root, uses)
        self._database.put("checkpoints", *key, storable(name), run, python, name_of_file, checksum, files, None)

    def note_stop(self, key: CheckpointKey, file: str, stopped: int) -> None:
        """Note until when a task may have run, in its latest checkpoint, which may be the one in this file."""
        statement = f"UPDATE checkpoints SET stopped = ? WHERE {self._OF_A_CALL}"
        self._database.change(statement, stopped, file, *key, self._database.run)

    def drop(self, key: CheckpointKey, file: str) -> None:
        for stored, _ in self._rows(key, file):
            self._database.change("DELETE FROM checkpoints WHERE file = ?", stored)
            self._obsolete.append(stored)

    def remove_files(self) -> None:
        while self._obsolete:
            if _is_file_name(file := self._obsolete.pop()):
                remove(self._database.values / file)

    def _rows(self, key: CheckpointKey, file: str) -> list[tuple[str, bytes]]:
        query = f"SELECT file, files FROM checkpoints WHERE {self._OF_A_CALL}"
        return self._database.select(query, file, *key, self._database.run)


def files_column(root: str, uses: Sequence[Use]) -> bytes:
    files = Evidence(root, True, [(0, uses)], ()).encode() or b""
    return digest(files) + files


def uses_in(files: bytes) -> Sequence[Use] | None:
    """Return the uses in a checkpoint's `files` column, or None if that is damaged."""
    if type(files) is not bytes or digest(data := files[16:]) != files[:16]:
        return None
    evidence = read_evidence(data) if data else None
    return evidence.uses[0][1] if isinstance(evidence, Evidence) else ()


def inputs_of(checkpoint: Path) -> bytes:
    """Return the first part of a checkpoint's file, which says what its task had used."""
    with open(checkpoint, "rb") as file:
        return file.read(int.from_bytes(file.read(8)))


def _is_file_name(name: object) -> bool:
    """Say whether a stored name is plain. No checksum covers it, and damage must not lead to a file elsewhere."""
    return type(name) is str and name == os.path.basename(name) and "\0" not in name


def digest_of_tags(tags: Tags, row: int) -> bytes:
    return digest(*(column[row] for column in tags))

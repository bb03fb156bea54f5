"""Says whether the files that a result of format 2 depends on are still as its task found or left them."""

import collections
import functools
import os
import pickle
from collections.abc import Iterator
from typing import Any

from ..database import Database, storable
from . import evidence as kinds
from .evidence import IN_PROJECT, IN_WORKING_FOLDER, EarlierEvidence, Seen
from .file_states import (
    MOST_IN_A_TREE,
    Rationed,
    Stamp,
    digest_of,
    is_folder,
    is_settled,
    names_in,
    stamp_of,
    tree_digest,
    tree_of,
    tree_stamp,
)

# In the table `written`: a log, or a folder that several tasks fill.
_SHARED = 2


class EarlierFileChecks:
    """Applies format 2's rule for files to the evidence of that format, in the thread of lookups.

    Its answers are *findings*: the end of a sentence that tells the user what has changed, or empty text if nothing
    has.
    """

    def __init__(self, database: Database) -> None:
        self._database = database
        self._unsaved: collections.deque[tuple[bytes, str, bytes]] = collections.deque()
        self._log = functools.lru_cache(64)(self._load_log)
        self._written = functools.cache(self._load_written)
        self._long_checks: Rationed[tuple[int, str]] = Rationed()
        self._found: dict[object, Any] = {}

    @property
    def has_results(self) -> bool:
        query = "SELECT 1 FROM calls WHERE id < ? UNION ALL SELECT 1 FROM checkpoints WHERE files IS NULL LIMIT 1"
        return bool(self._database.select(query, self._database.first_ids[3]))

    def names(self) -> set[str]:
        """Return the paths that the records know of, spelled as in format 3 if they lie in the project's folder."""
        database, files = self._database, list[Seen]()
        for (first,) in database.select("SELECT id FROM calls WHERE id < ? AND files NOTNULL", database.first_ids[3]):
            if (record := database.load(first)) and record.files:
                files += (
                    seen for own in EarlierEvidence._make(pickle.loads(record.files)).own.values() for seen in own
                )
        for (log,) in database.select("SELECT DISTINCT log FROM kept_files"):
            files += self._log(log)
        paths = (self._actual(seen[1], os.getcwd()) for seen in files)
        return {IN_PROJECT + path[len(database.root) :] for path in paths if path.startswith(database.root + os.sep)}

    def paths_of(self, evidence: EarlierEvidence, position: int, folder: str) -> list[str]:
        """Return the files that one call depends on."""
        files = list(evidence.own.get(position, ()))
        for _, logs in evidence.kept_within(position, position + 1):
            files += (seen for log, count in logs for seen in self._log(log)[:count])
        return [self._actual(path, folder) for kind, path, _, _ in files if kind < kinds.LOG]

    def judge_checkpoint(self, inputs: bytes, folder: str) -> tuple[list[str], str]:
        """Return the files that a checkpoint rests on, and a finding."""
        recorded: list[Seen] = pickle.loads(inputs) if inputs else []
        files = [(kind, os.path.join(folder, path), stamp, content) for kind, path, stamp, content in recorded]
        for _, path, stamp, content in files:
            now = stamp_of(path)
            if isinstance(content, tuple):  # The task may have added to it.
                holds = set(names_in(path, content[0]) or ()) >= set(content[1:])
            elif content and now and now != stamp:
                holds = digest_of(path, now) == content
            else:
                holds = stamp is None or bool(now and now[:2] == stamp[:2])
            if not holds:
                return [], f"{path} has changed"
        return [path for kind, path, _, _ in files if kind < kinds.LOG], ""

    def look_afresh(self) -> None:
        self._found.clear()

    def stale(self, evidence: EarlierEvidence, calls: range, name: str, folder: str) -> Iterator[tuple[range, str]]:
        """Positions of a record, each with a finding. `folder` is the client's working folder."""
        start, stop = calls.start, calls.stop
        if not evidence.watched:
            yield range(start, stop), "it was recorded with check_files=False, so its files are not known"
        for positions, logs in evidence.kept_within(start, stop):
            for log, count in logs:
                key = log, name, folder
                if key not in self._found:
                    self._found[key] = self._long_checks.get(key, functools.partial(self._first_change, *key))
                first, finding = self._found[key]
                if first < count:
                    yield positions, finding
        if not evidence.own:
            return
        for position in range(start, stop):
            findings = (self._finding(seen, name, folder) for seen in evidence.own.get(position, ()))
            if finding := next(filter(None, findings), ""):
                yield range(position, position + 1), finding

    def save(self) -> None:
        """Store the digests that are new. Only the writer's thread may call this."""
        while self._unsaved:
            self._database.put("digests", *self._unsaved.popleft())

    def _actual(self, stored: str, folder: str) -> str:
        if stored.startswith(IN_PROJECT):
            return self._database.root + stored[1:]
        return folder + stored[1:] if stored.startswith(IN_WORKING_FOLDER) else stored

    def _load_written(self, name: str) -> dict[str, int]:
        """Return the paths that the tasks of a name were known to write to, and how."""
        rows = self._database.select("SELECT path, how FROM written WHERE name = ?", storable(name))
        return {os.fsdecode(path): how for path, how in rows}

    def _is_shared(self, name: str, path: str) -> bool:
        """Return whether several tasks wrote to the path, or to a folder above it."""
        while path and self._written(name).get(path) != _SHARED:
            path = path.rpartition(os.sep)[0]
        return bool(path)

    def _load_log(self, log: bytes) -> list[Seen]:
        """Return the files that one process had read, as far as the stored list is whole."""
        files: list[Seen] = []
        for position, file in self._database.select(
            "SELECT position, file FROM kept_files WHERE log = ? ORDER BY 1", log
        ):
            try:
                seen = pickle.loads(file)
                _, _, _, _ = seen
            except Exception:  # No checksum covers it.
                break
            if position != len(files):
                break
            files.append(seen)
        return files

    def _first_change(self, log: bytes, name: str, folder: str) -> tuple[int, str]:
        files = self._log(log)
        for position, seen in enumerate(files):
            if finding := self._finding(seen, name, folder):
                return position, f"{finding}, and it or an earlier task on its worker read that"
        return len(files), "the list of the files that its worker had read was lost"

    def _finding(self, seen: Seen, name: str, folder: str) -> str:
        kind, stored, stamp, content = seen
        path = self._actual(stored, folder)
        if kind == kinds.TREE:
            if seen not in self._found:
                self._found[seen] = self._long_checks.get(
                    (seen, path), lambda: (0, self._in_tree(stamp, content, path))
                )[1]
            change = str(self._found[seen])
        elif kind == kinds.UNCLEAR:
            change = "changed while a task had it"
        elif kind == kinds.TOO_LARGE:
            change = f"has over {MOST_IN_A_TREE:,} files, too many to check. Pass the files that it needs"
        elif (now := stamp_of(path)) == stamp or (kind == kinds.ELSEWHERE and not now):
            return ""
        elif not now or not stamp:
            change = "has appeared" if now else "is missing"
        elif isinstance(content, tuple):
            change = self._in_listing(stored, path, content, name)
        elif kind == kinds.LOG or is_folder(stamp) or is_folder(now):
            change = "has changed" if now[0] < stamp[0] or is_folder(now) != is_folder(stamp) else ""
        else:
            change = "has changed" if now[0] != stamp[0] or not content or self._digest(path, now) != content else ""
        if not change or (kind in (kinds.GIVEN, kinds.TREE, kinds.TOO_LARGE) and self._is_shared(name, stored)):
            return ""
        return f"{stored.removeprefix(IN_PROJECT + os.sep).removeprefix(IN_WORKING_FOLDER)} {change}"

    def _in_listing(self, stored: str, path: str, content: tuple[str, ...], name: str) -> str:
        key = path, content[0]
        if key not in self._found:
            self._found[key] = set(names_in(*key) or ())
        now, outputs = self._found[key], self._written(name)
        if gone := set(content[1:]) - now:
            return f"no longer holds {min(gone)}"
        start = stored.removesuffix(os.sep + os.curdir)
        added = [entry for entry in now.difference(content[1:]) if start + os.sep + entry not in outputs]
        return f"now holds {min(added)}" if added else ""

    def _in_tree(self, stamp: Stamp | None, content: object, path: str) -> str:
        if not os.path.isdir(path):
            return "is missing"
        if (files := tree_of(path)) is not None:
            digest = content if tree_stamp(files) == stamp else tree_digest(path, files, self._digest)
            if digest and digest == content:
                return ""
        return "holds a file that has changed, come or gone"

    def _digest(self, path: str, stamp: Stamp) -> bytes | None:
        """Return the digest of a file.

        A file that was only touched is read once, and not again by later runs.
        """
        key = os.fsencode(path), repr(stamp)
        if key not in self._found:
            known = self._database.select("SELECT digest FROM digests WHERE path = ? AND stamp = ?", *key)
            is_sure = is_settled(stamp)
            digest = self._found[key] = known[0][0] if known else digest_of(path, stamp)
            if digest and is_sure and not known:
                self._unsaved.append((*key, digest))
        found: bytes | None = self._found[key]
        return found

"""Says whether the files that a recorded result depends on are still as its task found or left them."""

import collections
import functools
import os
import pickle
from collections.abc import Iterator
from typing import Any

from ..protocol.files import Kind, Seen
from ..system.file_states import (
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
from .database import Database
from .evidence import Evidence
from .file_records import Outputs
from .places import Places, shown


class FileChecks:
    """For the thread that looks up results. A finding is the end of a sentence, or empty if nothing has changed."""

    def __init__(self, database: Database, outputs: Outputs) -> None:
        self._database, self._outputs, self._places = database, outputs, Places(database.root)
        self._unsaved: collections.deque[tuple[bytes, str, bytes]] = collections.deque()
        self._log = functools.lru_cache(64)(self._load_log)
        self._long_checks: Rationed[tuple[int, str]] = Rationed()
        self._found: dict[object, Any] = {}

    def look_afresh(self) -> None:
        self._found.clear()

    def stale(self, evidence: Evidence, start: int, stop: int, name: str, folder: str) -> Iterator[tuple[range, str]]:
        """Positions of a record, each with a finding. `folder` is the client's working folder."""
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
        for position in range(start, stop) if evidence.own else ():
            findings = (self._finding(seen, name, folder) for seen in evidence.own.get(position, ()))
            if finding := next(filter(None, findings), ""):
                yield range(position, position + 1), finding

    def save(self) -> None:
        """In the writer's thread."""
        while self._unsaved:
            self._database.put("digests", *self._unsaved.popleft())

    def _load_log(self, log: bytes) -> list[Seen]:
        """As far as it is whole."""
        files: list[Seen] = []
        for position, file in self._database.select(
            "SELECT position, file FROM kept_files WHERE log = ? ORDER BY 1", log
        ):
            try:
                seen = Seen._make(pickle.loads(file))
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
        path = self._places.actual(stored, folder)
        if kind == Kind.TREE:
            if seen not in self._found:
                self._found[seen] = self._long_checks.get((seen, path), lambda: (0, self._in_tree(seen, path)))[1]
            change = str(self._found[seen])
        elif kind == Kind.UNCLEAR:
            change = "changed while a task had it"
        elif kind == Kind.TOO_LARGE:
            change = f"has over {MOST_IN_A_TREE:,} files, too many to check. Pass the files that it needs"
        elif (now := stamp_of(path)) == stamp or (kind == Kind.ELSEWHERE and not now):
            return ""
        elif not now or not stamp:
            change = "has appeared" if now else "is missing"
        elif isinstance(content, tuple):
            change = self._in_listing(stored, path, content, name)
        elif kind == Kind.LOG or is_folder(stamp) or is_folder(now):
            change = "has changed" * (now[0] < stamp[0] or is_folder(now) != is_folder(stamp))
        else:
            change = "has changed" * (now[0] != stamp[0] or not content or self._digest(path, now) != content)
        if not change or (kind in (Kind.GIVEN, Kind.TREE, Kind.TOO_LARGE) and self._outputs.is_shared(name, stored)):
            return ""
        return f"{shown(stored)} {change}"

    def _in_listing(self, stored: str, path: str, content: tuple[str, ...], name: str) -> str:
        key = path, content[0]
        if key not in self._found:
            self._found[key] = set(names_in(*key) or ())
        now, outputs = self._found[key], self._outputs.of(name)
        if gone := set(content[1:]) - now:
            return f"no longer holds {min(gone)}"
        start = stored.removesuffix(os.sep + os.curdir)
        added = [entry for entry in now.difference(content[1:]) if start + os.sep + entry not in outputs]
        return f"now holds {min(added)}" if added else ""

    def _in_tree(self, seen: Seen, path: str) -> str:
        if not os.path.isdir(path):
            return "is missing"
        if (files := tree_of(path)) is not None:
            digest = seen.content if tree_stamp(files) == seen.stamp else tree_digest(path, files, self._digest)
            if digest and digest == seen.content:
                return ""
        return "holds a file that has changed, come or gone"

    def _digest(self, path: str, stamp: Stamp) -> bytes | None:
        """A file that was only touched is read once, and not again by later runs."""
        key = os.fsencode(path), repr(stamp)
        if key not in self._found:
            known = self._database.select("SELECT digest FROM digests WHERE path = ? AND stamp = ?", *key)
            is_sure = is_settled(stamp)
            digest = self._found[key] = known[0][0] if known else digest_of(path, stamp)
            if digest and is_sure and not known:
                self._unsaved.append((*key, digest))
        found: bytes | None = self._found[key]
        return found

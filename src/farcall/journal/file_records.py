"""Records what workers say of files, in the writer's thread."""

import os
import socket
from typing import Any

from ..protocol.batches import encode
from ..protocol.files import Kind, Seen, Touched, Write
from ..system.file_states import FileDigests, is_folder, is_settled, stamp_of
from ..system.foreign_paths import to_windows
from ..work.flights import Ending
from .database import Database, storable
from .evidence import Evidence
from .places import Places, working_folder_of


class Outputs:
    """By name and stored path: what tasks are known to write to."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._known: dict[str, dict[str, tuple[int, int | None]]] = {}

    def of(self, name: str) -> dict[str, tuple[int, int | None]]:
        """Each with its `Write`, and the run that found that."""
        if name not in self._known:
            rows = self._database.select("SELECT path, how, run FROM written WHERE name = ?", storable(name))
            self._known.setdefault(name, {os.fsdecode(path): (how, run) for path, how, run in rows})
        return self._known[name]

    def is_shared(self, name: str, path: str) -> bool:
        """Whether several tasks write to it, or to a folder above it."""
        known = self.of(name)
        while known and path:
            if known.get(path, [None])[0] == Write.SHARED:
                return True
            path = path.rpartition(os.sep)[0]
        return False


class FileRecorder:
    def __init__(self, database: Database, outputs: Outputs) -> None:
        self._database, self._outputs, self._places = database, outputs, Places(database.root)
        self._digests, self._machine = FileDigests(), socket.gethostname()
        # By name and path: the first change in this run. By name: the paths that are only suspected to be outputs.
        self._changes: dict[tuple[str, str], object] = {}
        self._suspects: dict[str, set[str]] = {}
        self._log_lengths: dict[bytes, int] = {}

    def evidence(self, ending: Ending) -> Evidence | None:
        """For all positions of the batch."""
        assignment, root = ending.flight.assignment, self._database.root
        if not ending.outcome.files:
            return None if assignment.policy.check_files else Evidence(root, False, {}, ())
        touched = self._touched = Touched.decode(ending.outcome.files)
        self._folder = working_folder_of(assignment.policy.group)
        own = {position: list(map(self._confirmed, files)) for position, files in touched.own.items()}
        found = [seen for files in own.values() for seen in files]
        for log, start, files in touched.logs:
            known = self._log_lengths.get(log, 0)
            for position, seen in enumerate(files[max(0, known - start) :], max(known, start)):
                found.append(self._confirmed(seen))
                self._database.put("kept_files", log, position, encode(found[-1]))
            if start <= known:
                self._log_lengths[log] = max(known, start + len(files))
        changed = set()
        for position, how, spelled, change in touched.writes:
            changed.add(path := self._stored(spelled))
            if not self._is_output(assignment.span_at(position).node.work.name, Write(how), path, change):
                own.setdefault(position, []).append(tuple(Seen(int(Kind.UNCLEAR), path, None, None)))
        self._clear_suspects(assignment.span_at(0).node.work.name, {seen[1] for seen in found} - changed)
        return Evidence(root, True, own, touched.kept)

    def _stored(self, spelled: str) -> str:
        return self._places.stored(spelled, self._touched.folder, self._folder)

    def _confirmed(self, fields: Seen) -> Any:
        """With the digest that the worker left out, and with the stamp by which the client will know it again."""
        kind, spelled, stamp, content = fields
        spelled = to_windows(spelled)
        path = os.path.join(self._touched.folder, spelled)
        if stamp and not is_folder(stamp) and kind != Kind.LOG:
            here = stamp_of(path)
            if here and here[0] == stamp[0] and is_settled(here) and (content is None) == (here == stamp):
                digest = self._digests.of(path, here)
                stamp, content = (here, digest) if content in (None, digest) else (stamp, content)
        if stamp and self._touched.machine != self._machine and not os.path.exists(path):
            kind = int(Kind.ELSEWHERE)
        # Text in a result goes on naming the place where the project was.
        is_fixed = kind == Kind.SPELLED_OUT and os.path.isabs(spelled)
        return kind, spelled if is_fixed else self._stored(spelled), stamp, content

    def _is_output(self, name: str, how: Write, path: str, change: object) -> bool:
        """A file that changed under a task, unseen, is taken for its output if that also happened in an earlier run."""
        known, run = self._outputs.of(name), self._database.run
        before, since = known.get(path, (-1, run))
        if how is Write.SUSPECTED and before <= Write.SUSPECTED and since == run:
            self._suspects_of(name).add(path)
        elif self._changes.setdefault((name, path), change) != change:
            how = Write.SHARED
        if how > before:
            known[path] = how, run
            self._database.put("written", storable(name), os.fsencode(path), int(how), run)
        return how is not Write.SUSPECTED or before > Write.SUSPECTED or since != run

    def _suspects_of(self, name: str) -> set[str]:
        if name not in self._suspects:
            known = self._outputs.of(name).items()
            self._suspects[name] = {path for path, (how, _) in known if how == Write.SUSPECTED}
        return self._suspects[name]

    def _clear_suspects(self, name: str, unchanged: set[str]) -> None:
        """What a task leaves as it was is an input, which the user has edited."""
        for path in self._suspects_of(name) & unchanged:
            self._suspects[name].discard(path)
            del self._outputs.of(name)[path]
            self._database.change("DELETE FROM written WHERE name = ? AND path = ?", storable(name), os.fsencode(path))

"""This module tells a journal of the files that have moved with it, so that its results hold where they now are.

A file's stamp is new on each machine, so the journal needs the digest for the stamps of both. And the results of tasks
that could not be watched rely on a snapshot of the project's folder, of which each machine has its own.
"""

import collections
import contextlib
import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path

from ...system.file_states import PathState, is_file, state_of
from .. import schema
from ..database import Database
from ..earlier.file_checks import EarlierFileChecks
from ..files.leavings import parsed_state
from ..files.places import IN_PROJECT, Places
from ..files.project_folder import ProjectFolder, files_in_snapshot, is_followed

# A file's size, and the times of the last change to its content and to its inode.
FileStamp = tuple[int, int, int]


class RecordedFiles:
    """This is what a journal knows of the files in the project's folder, `root`, by their paths."""

    def __init__(self, journal: str, root: str) -> None:
        # For each path at which tasks have left something: whether the latest of that is only on another machine.
        self.outputs: dict[str, bool] = {}
        # The same for each path from which the latest task has removed something.
        self.removed: dict[str, bool] = {}
        # When the scripts began and ended that no merge has brought, as far as that is known.
        self._scripts: list[tuple[float, float]] = []
        self._states: dict[str, list[str]] = collections.defaultdict(list)
        self.digests: dict[tuple[str, FileStamp], bytes] = {}
        actual = Places(root).actual
        with schema.reading(journal) as database, schema.as_damage(journal):
            if schema.format_of(database) < 3:
                return
            query = "SELECT path, max(run), state, is_elsewhere FROM leavings GROUP BY path"
            for name, _, state, is_elsewhere in database.execute(query):
                if os.fsdecode(name).startswith(IN_PROJECT + os.sep):
                    paths = self.removed if state == repr(None) else self.outputs
                    paths[actual(os.fsdecode(name))] = bool(is_elsewhere)
            for name, state in database.execute("SELECT path, state FROM leavings WHERE state != ?", (repr(None),)):
                self._states[actual(os.fsdecode(name))].append(state)
            query = "SELECT started, script_ended FROM runs WHERE script_ended NOTNULL AND NOT is_elsewhere"
            self._scripts = database.execute(query).fetchall()
            for name, size, mtime, ctime, digest in database.execute("SELECT * FROM contents"):
                self.digests[actual(os.fsdecode(name)), (size, mtime, ctime)] = digest

    def left_at(self, path: str) -> Iterator[PathState]:
        """Yield all that tasks have left at a path. A file's state has its digest, if that is known."""
        for state in map(parsed_state, self._states.get(path, ())):
            yield (*state[:3], state[3] or self.digests.get((path, state[:3]))) if is_file(state) else state

    def is_of_a_script(self, path: str) -> bool:
        """Say whether a file was last changed while a script ran here."""
        state = state_of(path)
        return is_file(state) and any(began <= state[1] / 1e9 and state[2] / 1e9 <= end for began, end in self._scripts)


def runs_made_here(journal: str) -> tuple[list[tuple[float, float]], str]:
    """Return when each run began and ended that no merge has brought, and the project's folder of the last."""
    with schema.reading(journal) as database:
        query = "SELECT started, updated, NULL FROM runs"
        if schema.format_of(database) > 2:
            query = "SELECT started, updated, root FROM runs WHERE NOT is_elsewhere ORDER BY id"
        runs = database.execute(query).fetchall()
    return [(started, updated) for started, updated, _ in runs], os.fsdecode(runs[-1][2] or "") if runs else ""


def note_copies(journal: str, root: str, digests: Mapping[tuple[str, FileStamp], bytes], shared: Iterable[str]) -> None:
    """Store the digests of files, and note that the `shared` paths now hold what they hold on the other machine."""
    with contextlib.closing(Database(journal, None, root)) as database:
        stored = Places(root).stored
        for (path, stamp), digest in digests.items():
            database.put("contents", os.fsencode(stored(path)), *stamp, digest)
        for name in map(stored, shared):
            database.change(
                "UPDATE leavings SET is_elsewhere = false WHERE path = ? AND is_elsewhere", os.fsencode(name)
            )
        database.commit_rows()


def needs_a_snapshot(journal: str) -> bool:
    return is_followed(schema.values_folder(Path(journal).resolve()))


def unrecorded_inputs(journal: str, root: str, digests: Mapping[tuple[str, FileStamp], bytes]) -> dict[str, str]:
    """Return the files that tasks which were not watched may have read, each with its digest in hex, if known."""
    if not needs_a_snapshot(journal):
        return {}
    actual, outputs = Places(root).actual, RecordedFiles(journal, root).outputs
    files = files_in_snapshot(schema.values_folder(Path(journal).resolve()))
    states = {actual(name): state for name, state in files.items() if name.startswith(IN_PROJECT) and is_file(state)}
    return {
        path: (state[3] or digests.get((path, state[:3]), b"")).hex()
        for path, state in states.items()
        if path not in outputs
    }


def settle_folder(journal: str, root: str, first_id: int | None = None, arrived: Collection[str] = ()) -> bool:
    """Record what has changed in the folder since the snapshot, for all results or for those below `first_id`.

    The paths that have `arrived` do not count. Return False if it cannot be told, because jobs are at work.
    """
    if not needs_a_snapshot(journal):
        return True
    with contextlib.closing(Database(journal, None, root)) as database:
        if first_id is None:
            marks = "SELECT max(id + count) FROM calls UNION SELECT max(first_id) + 1 FROM runs"
            first_id = max(mark or 0 for (mark,) in database.select(marks))
        folder = ProjectFolder(database, EarlierFileChecks(database).names)
        return folder.settle(first_id, list(map(Places(root).stored, arrived)))

"""Notices what has changed in the project's folder between two runs, for tasks whose files could not be watched.

A snapshot of the folder lies beside the journal. It is taken when an executor closes and again when the script ends.
While a run lasts, each commit touches the snapshot, so after a kill its time tells the run's own outputs from edits.

Tasks that outlive their script may turn out to be unwatched when it is too late for a snapshot. So their run takes a
*provisional* one, which a file beside it marks, and drops it at its end unless it has become needed.
"""

import atexit
import contextlib
import functools
import os
import pickle
import re
import sys
import threading
import time
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path

from ...packing.inspection.ownership import is_installed
from ...protocol.batches import encode
from ...protocol.facts import Kind
from ...system.file_states import (
    PathState,
    dependable,
    digest_of,
    folders_above,
    has_same_stamp,
    is_file,
    paths_below,
    state_of,
)
from ...system.files import publish
from ...work.intervals import IntervalMap
from ..database import Database, storable
from .logs import all_parts
from .places import IN_PROJECT, Places, shown

SNAPSHOT, _PROVISIONAL = "snapshot", "provisional"
# Stands for the family of every result of an earlier format.
EARLIER = b"earlier"
# Logs, prose, notebooks, Python source, and what editors and file managers leave.
_EXEMPT = re.compile(
    r".*\.(log(\.\d+)?|md|rst|tex|docx?|odt|ipynb|pyi?|pyc|sw[op])|.*~|nohup\.out|multirun\.yaml"
    r"|.*\.farcall\.run|slurm-[\d_]+\.out|\.DS_Store|(README|LICENSE|NOTES|TODO|CHANGELOG)(\.txt)?",
    re.IGNORECASE,
)
_APPEARED = "has appeared"
_SECONDS_FOR_DIGESTS = 10
# A task that is killed with its script may write this long after the last commit.
_LAST_WRITES = 2_000_000_000


class ProjectFolder:
    """Compares the project's folder with its snapshot, and keeps the *surprises*: changes that no record explains.

    A task that was not fully watched may have read any such file, so a surprise makes its result stale. `earlier_names`
    gives the paths that the records of earlier formats know of. Both the writer's thread and that of lookups may use
    this object.
    """

    def __init__(self, database: Database, earlier_names: Callable[[], Collection[str]]) -> None:
        self._database, self._earlier_names = database, earlier_names
        self._file, self._lock = database.values / SNAPSHOT, threading.RLock()
        self._mark, self._marking = database.values / _PROVISIONAL, threading.Lock()
        self._is_provisional = self._mark.exists()
        self._is_followed = self._had_snapshot = self._is_provisional or self._file.exists()
        self._has_earlier_jobs = bool(database.select("SELECT 1 FROM spools LIMIT 1"))
        # By the folder's own clock: when the run's first task came. What changes later is the run's own doing.
        self._began: int | None = time.time_ns() if database.is_copy else None
        self._is_compared = self._is_renewed = False
        # Whether tasks of an earlier run are still at work, and the new files that may be theirs and still growing.
        self.outlived_until_now, self._unfinished = False, set[str]()
        # The first result id of a run, what it found changed, and the families that this spares.
        query = "SELECT first_id, finding, spared FROM surprises"
        self._surprises = [row for row in database.select(query) if list(map(type, row)) == [int, str, bytes]]
        self._unsaved: list[tuple[int, str, bytes]] = []
        self._doubts: IntervalMap[str] = IntervalMap()
        for start, stop, finding in database.select("SELECT * FROM doubts WHERE typeof(start + stop) = 'integer'"):
            self._doubts.put(start, stop, str(finding))

    def note_first_task(self) -> None:
        if self._began is None:
            lock = self._database.values / "lock"
            with contextlib.suppress(OSError):
                os.utime(lock)
            self._began = lock.stat().st_ctime_ns if self._is_followed else time.time_ns()

    def begin_to_follow(self) -> None:
        """Keep a snapshot from now on, because the journal has a result whose files are not all known."""
        with self._marking:
            if self._is_provisional:
                self._mark.unlink(missing_ok=True)
            self._is_followed, self._is_provisional = True, False

    def follow_provisionally(self) -> None:
        """Keep a snapshot during this run, because tasks are about to be sent that may outlive it."""
        with self._marking:
            if not self._is_followed:
                self._mark.touch(0o600)
                self._is_followed = self._is_provisional = True

    def surprise(self, result: int, run: int, family: bytes) -> str:
        """Return a change that came after this result, or else after a checkpoint of this run, and may concern it."""
        self._compare()
        if result < 0:
            result = self._database.first_id_of(run)
        for first_id, finding, spared in self._surprises:
            if result < first_id and family.hex().encode() not in spared.split():
                return str(finding)
        return doubt[2] if (doubt := self._doubts.at(result)) else ""

    def settle(self, first_id: int, arrived: Collection[str]) -> bool:
        """Between two runs, record the changes so far for the results below `first_id`, and renew the snapshot.

        The files that have `arrived` are a run's own work. Return False if jobs may still be changing the folder.
        """
        if self._has_earlier_jobs:
            return False
        changes = _changes(self._file, self._database.root, sys.maxsize)
        for name in [*arrived, *self._made_without_a_script(changes)]:
            changes.pop(name, None)
        for spared, finding in self._unexplained(changes).items():
            self._database.put("surprises", first_id, storable(finding), spared)
        self._database.commit_rows()
        take_snapshot(self._file, self._database.root, is_final=True)
        return True

    def before_commit(self, *, is_last: bool) -> None:
        if self._is_followed and (self._began is not None or is_last):
            self._compare()
        with self._lock:
            for row in self._unsaved:
                self._database.put("surprises", *row)
            self._unsaved, self._may_renew = [], self._is_compared

    def after_commit(self, *, is_last: bool) -> None:
        """Renew the snapshot. It must not be replaced before the journal has the changes that it shows."""
        if not self._is_followed or not self._may_renew:
            return
        if is_last and self._is_provisional and not self._has_earlier_jobs:
            for file in self._file, self._mark:
                file.unlink(missing_ok=True)
            self._is_followed = False
            return
        if is_last or not self._is_renewed:
            self._is_renewed, without = True, () if is_last else self._unfinished
            digests = not self._is_provisional
            take_snapshot(self._file, self._database.root, is_final=is_last, without=without, digests=digests)
        else:
            os.utime(self._file)
        # An interactive session lasts while the user edits files.
        if is_last and hasattr(sys.modules["__main__"], "__file__") and not hasattr(sys, "ps1"):
            _at_the_end[self._file] = os.getpid(), self._database.root

    def _compare(self) -> None:
        with self._lock:
            if self._is_compared:
                return
            self.note_first_task()
            assert self._began is not None
            changes = _changes(self._file, self._database.root, self._began) if self._had_snapshot else {}
            for name in self._made_without_a_script(changes):
                del changes[name]
            for spared, finding in self._unexplained(changes).items():
                self._unsaved.append((self._database.first_new_id, storable(finding), spared))
            self._surprises += self._unsaved
            self._is_compared = True

    def _made_without_a_script(self, changes: Mapping[str, str]) -> list[str]:
        """Return the files that appeared while tasks went on by themselves. As during a run, they count as theirs."""
        appeared = [name for name, change in changes.items() if change == _APPEARED]
        if self.outlived_until_now:
            self._unfinished.update(appeared)
            return appeared
        ((until,),) = self._database.select("SELECT max(outlived) FROM runs")
        actual = Places(self._database.root).actual
        return [name for name in appeared if until and _changed_at(actual(name)) <= until]

    def _unexplained(self, changes: Mapping[str, str]) -> dict[bytes, str]:
        """Return one change for each set of families that know of it, unless a task wrote the file."""
        if not changes:
            return {}
        readers: dict[str, set[bytes]] = {}
        for name in changes:
            if not self._database.select("SELECT 1 FROM leavings WHERE path = ? LIMIT 1", os.fsencode(name)):
                readers[name] = set()
        for family, facts in all_parts(self._database):
            for kind, name, _, _ in facts:
                if name in readers and kind == Kind.READ:
                    readers[name].add(family)
        for name in readers.keys() & self._earlier_names():
            readers[name].add(EARLIER)
        return {
            " ".join(sorted(family.hex() for family in families)).encode(): f"{shown(name)} {changes[name]}"
            for name, families in sorted(readers.items(), reverse=True)
        }


def _changes(snapshot: Path, root: str, began: int) -> dict[str, str]:
    """Return by stored name what has become of each file that differs from the snapshot."""
    if not (loaded := _load(snapshot)):
        return {IN_PROJECT: "may have changed, since the snapshot of it is damaged or missing"}
    taken, is_final, before = loaded
    ended, actual = snapshot.stat().st_ctime_ns, Places(root).actual
    now, changes = files_in(root), {}
    for name, state in now.items():
        if name in before and _is_unchanged(actual(name), before[name], state):
            continue
        changed = state[2] if is_file(state) else os.lstat(actual(name)).st_ctime_ns
        is_of_the_killed_run = not is_final and taken <= changed < ended + (0 if name in before else _LAST_WRITES)
        if changed <= began and not is_of_the_killed_run:
            changes[name] = "has changed" if name in before else _APPEARED
    changes.update({name: "is missing" for name in before.keys() - now.keys() if state_of(actual(name)) is None})
    return changes


def is_followed(values: Path) -> bool:
    """Say whether the journal with this folder of values has results that rely on its snapshot."""
    return (values / SNAPSHOT).exists() and not (values / _PROVISIONAL).exists()


def files_in_snapshot(values: Path) -> dict[str, PathState]:
    """Return by stored name what the project's folder held when the journal with these values last looked."""
    return loaded[2] if (loaded := _load(values / SNAPSHOT)) else {}


def follow(values: Path, root: str) -> None:
    """Between two runs, see to it that the journal has a snapshot, and keeps it."""
    if not (values / SNAPSHOT).exists():
        take_snapshot(values / SNAPSHOT, root, is_final=True)
    (values / _PROVISIONAL).unlink(missing_ok=True)


def take_snapshot(
    snapshot: Path, root: str, *, is_final: bool, without: Collection[str] = (), digests: bool = True
) -> None:
    """Replace the snapshot. Small files get their `digests` first, and those that there is no time for later."""
    _, _, before = _load(snapshot) or (0, False, {})
    taken, deadline, actual = time.time_ns(), time.monotonic() + _SECONDS_FOR_DIGESTS, Places(root).actual
    files = {name: state for name, state in files_in(root).items() if name not in without}
    for _, name in sorted((state[0], name) for name, state in files.items() if is_file(state)):
        known: PathState = before.get(name)
        if is_file(known) and known[3] and has_same_stamp(known, files[name]):
            files[name] = known
        elif digests and time.monotonic() < deadline and is_file(state := dependable(actual(name), files[name])):
            digest = state[3] or digest_of(actual(name), state, lambda: time.monotonic() < deadline)
            files[name] = (*state[:3], digest)
    publish(str(snapshot), [encode((taken - _LAST_WRITES, is_final, files))])
    snapshot.chmod(0o600)


def _changed_at(path: str) -> float:
    try:
        return os.lstat(path).st_ctime
    except FileNotFoundError:
        return 0


def _load(snapshot: Path) -> tuple[int, bool, dict[str, PathState]] | None:
    try:
        taken, is_final, files = pickle.loads(snapshot.read_bytes())
        return int(taken), bool(is_final), dict(files)
    except Exception:  # It is missing, or damaged in any way.
        return None


def _is_unchanged(path: str, then: PathState, now: PathState) -> bool:
    if has_same_stamp(then, now):
        return True
    return bool(is_file(then) and is_file(now) and then[0] == now[0] and then[3] and then[3] == digest_of(path, now))


def files_in(root: str) -> dict[str, PathState]:
    """Return the files and links of the project, with what those lead to, as a folder of data on another disk."""
    stored, counts = Places(root).stored, functools.partial(_counts, _own_output())
    project = os.path.realpath(root)
    files, tops, seen = {}, [project], {project}
    for top in tops:
        for path, state in [(top, state_of(top)), *paths_below(top, counts)]:
            if is_file(state) or type(state) is str:
                files[stored(path)] = state
            if type(state) is str:
                target = os.path.realpath(path)
                is_new = seen.isdisjoint([target, *folders_above(target)])
                if is_new and counts(target) and not Path(project).is_relative_to(target):
                    tops.append(target)
                    seen.add(target)
    return files


def _counts(own_output: Iterable[os.stat_result], path: str) -> bool:
    name = os.path.basename(path)
    if os.path.isdir(path):
        is_environment = any(os.path.exists(os.path.join(path, mark)) for mark in ("pyvenv.cfg", "conda-meta"))
        return not name.startswith(".") and not is_environment and not is_installed(path + os.sep)
    if _EXEMPT.fullmatch(name):
        return False
    try:
        return not any(os.path.samestat(os.lstat(path), status) for status in own_output)
    except OSError:
        return False


def _own_output() -> list[os.stat_result]:
    """Return the files that the script prints to, which the shell has emptied before it started."""
    found = []
    for descriptor in 1, 2:
        with contextlib.suppress(OSError):
            found.append(os.fstat(descriptor))
    return [status for status in found if status.st_ino]


# The snapshots to take again when the script ends, each with the process that asks for that and the project's folder.
_at_the_end: dict[Path, tuple[int, str]] = {}


@atexit.register
def _take_last_snapshots() -> None:
    for snapshot, (process, root) in _at_the_end.items():
        if process == os.getpid() and snapshot.exists():
            with contextlib.suppress(OSError):
                take_snapshot(snapshot, root, is_final=True)

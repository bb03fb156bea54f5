"""The trail of the running task: each path that it has used, with what it found there and what it left.

Both views feed one of these. Paths are resolved to where they really lead, and each link on the way counts as read, so
that a fact does not depend on how a path was spelled.
"""

import functools
import importlib.util
import os
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

from ....packing import copied_paths
from ....system.file_states import (
    FOLDER,
    PathState,
    dependable,
    digest_of,
    folders_above,
    is_file,
    names_in,
    paths_below,
    rights_of,
    state_of,
    time_to_settle,
    with_digest,
)
from .finished_reads import FinishedReads
from .scope import Scope

_MOST_LINKS = 40
_MANY_FILES, _WALKS_APART = 1000, 50
# Each worker of a task that may outlive its client reads inputs up to this size for their digests.
_MOST_DIGESTED = 16 << 20
_digested = functools.lru_cache(10_000)(with_digest)


class Access:
    """The ways to use a path, as bits."""

    # Of the content, of the size and times, and of nothing but whether it is there.
    READ, ASK, PROBE = 1, 2, 4
    # It replaces or makes the file; it may change parts of it; it adds to the end; it removes it; it makes a folder.
    WRITE, UPDATE, APPEND, REMOVE, MAKE = 8, 16, 32, 64, 128
    # Added to WRITE or MAKE: only its owner can use the new file, as with those of `tempfile`.
    PRIVATE = 256
    # Added to WRITE: it is renamed to this path, so if it is a folder, all that it holds is new here.
    MOVE = 512
    # It went to code that is not watched, which may read or write it.
    MENTION = 1024
    # The file was still open for writing when the task ended.
    HELD = 2048
    # What is there now is not what the task found.
    CHANGED = 4096
    # Added to PROBE: it asks whether the file may be written, or sets its rights.
    RIGHTS = 8192

    LOOKS = READ | ASK | PROBE | UPDATE | MENTION | RIGHTS
    CHANGES = WRITE | UPDATE | APPEND | REMOVE | MAKE | MENTION
    # After one of these, whatever the task finds at the path is its own work.
    REPLACES = WRITE | REMOVE


class Accesses(NamedTuple):
    """All that a trail has noted."""

    # The path, the bits of `Access`, the state that the task found, and the one that it left.
    paths: Sequence[tuple[str, int, PathState, PathState]] = ()
    # The folder, the glob pattern, and the names.
    listings: Sequence[tuple[str, str, tuple[str, ...]]] = ()
    # The paths of the programs that it started, and of the installed modules that those imported.
    programs: Collection[str] = ()
    packages: Collection[str] = ()
    # Why some of the files that it used may not have been seen; empty if all were.
    blind: str = ""
    uses_working_folder: bool = False
    # When its paths were last looked at, in nanoseconds.
    ended: int = 0
    # The rights that it found, for the files that it asked about or ran.
    rights: Mapping[str, int | None] = {}


class Trail:
    """Takes note of each access just before it happens, while the file is still as the task will find it.

    `on_note` is called when there is something to take, and is told whether the task is blind, which means that it may
    use files unseen. `on_overwritten` gets the position of a path in the list of overwritten ones, and must stop the
    task.
    """

    def __init__(
        self, scope: Scope, on_note: Callable[[bool], object], on_overwritten: Callable[[int], object]
    ) -> None:
        self.scope, self._on_note, self._on_overwritten = scope, on_note, on_overwritten
        self._overwritten: dict[str, int] = {}
        self._holds_overwritten: dict[str, int] = {}
        self._fixed: dict[str, str] = {}
        # For large folders that were mentioned: when it is worth looking through them again.
        self._next_walk: dict[str, float] = {}
        self._may_outlive = False
        self._clear()

    def _clear(self) -> None:
        self._accesses: dict[str, int] = {}
        # The state of each path at first sight: as it was, and in a form that is dependable.
        self._found: dict[str, tuple[PathState, PathState]] = {}
        self._rights: dict[str, int | None] = {}
        self.finished_reads = FinishedReads()
        self._walked: set[str] = set()
        self._listings: dict[tuple[str, str], tuple[str, ...]] = {}
        self._programs: set[str] = set()
        self._packages: set[str] = set()
        self._blind = ""
        self._uses_working_folder = False
        # Where folders, as they were spelled, really are.
        self._real = dict(self._fixed)

    def begin(self, folders: Sequence[str], overwritten: Sequence[str], may_outlive: bool) -> None:
        """Start a batch. `folders` are the project's and the working folder, which may move without being changed.

        The others are those of `Watching`.
        """
        self._may_outlive = may_outlive
        self._fixed = {path: path for folder in folders for path in (folder, *folders_above(folder))}
        self._fixed[os.sep] = ""
        self._real.update(self._fixed)
        self._overwritten = {root + path: at for root in {"", copied_paths.root} for at, path in enumerate(overwritten)}
        self._holds_overwritten = {os.path.dirname(path): at for path, at in self._overwritten.items()}

    def note(self, access: int, spelled: str, *, follows: bool = True) -> bool:
        """Note an access to an absolute path, and return whether the path counts. It `follows` a link at its end."""
        if self.scope.lookout:
            self.scope.lookout.before(access, spelled, follows, changes=bool(access & Access.CHANGES))
        if access == Access.READ and spelled.endswith(".pyc") and "__pycache__" in spelled:
            spelled = _source_of(spelled)
        if not self.scope.counts(spelled) and os.pardir not in spelled:
            return False
        path, state = self._resolve(spelled, follows, _MOST_LINKS)
        if path is not spelled and not self.scope.counts(path):
            return False
        if path in self._overwritten:
            self._meet_overwritten(access, path)
        if path not in self._fixed:
            self._add(access, path, state)
        if access & (Access.REPLACES | Access.MAKE) and not is_file(state):
            self._real = dict(self._fixed)  # A link or a folder may be about to come or go.
        return True

    def mention(self, spelled: str, since: int | None = None) -> None:
        """Note a path that goes to code which is not watched. A folder counts with all that it holds.

        If that code has already run, what has changed `since` that time is taken for its work.
        """
        if self.scope.lookout:
            self.scope.lookout.before(Access.MENTION, spelled)
        if not self.scope.counts(spelled):
            return
        path, state = self._resolve(spelled, True, _MOST_LINKS)
        if path in self._fixed or not self.scope.counts(path):
            return
        found = [(path, state)]
        if state == FOLDER and path not in self._walked and time.monotonic() >= self._next_walk.get(path, 0):
            began = time.monotonic()
            found += paths_below(path, self.scope.counts)
            self._walked.add(path)
            # Many quick tasks may be given one large folder. They depend on what the last walk of their process found.
            if len(found) > _MANY_FILES:
                self._next_walk[path] = began + _WALKS_APART * (time.monotonic() - began)
        for inner, state in found:
            is_new = since is not None and is_file(state) and state[2] >= since
            if inner in self._overwritten and since is None:
                self._on_overwritten(self._overwritten[inner])
            self._add(Access.MENTION, inner, None if is_new else state)
            if state == FOLDER and path in self._walked:
                self.note_listing(inner, "")
            elif type(state) is str:
                self.note(Access.MENTION, inner)

    def note_listing(self, spelled: str, pattern: str) -> bool:
        """Note the names in a folder that a glob pattern could match, and return whether the folder counts."""
        if not self.scope.counts(spelled):
            return False
        folder, _ = self._resolve(spelled, True, _MOST_LINKS)
        if folder in self._holds_overwritten:
            self._on_overwritten(self._holds_overwritten[folder])
        if (folder, pattern) not in self._listings:
            self._listings[folder, pattern] = names_in(folder, pattern)
            self._on_note(bool(self._blind))
        return True

    def note_program(self, path: str) -> None:
        self._programs.add(path)
        self._on_note(bool(self._blind))

    def note_package(self, path: str) -> None:
        self._packages.add(path)
        self._on_note(bool(self._blind))

    def note_blindness(self, reason: str) -> None:
        if self.scope.lookout:
            self.scope.lookout.go_blind()
        self._blind = self._blind or reason
        self._on_note(bool(self._blind))

    def note_working_folder(self) -> None:
        self._uses_working_folder = True

    def has_changed_inputs(self) -> bool:
        """Return whether the task has changed or removed a file after reading it."""
        for path, access in self._accesses.items():
            first, vouched = self._found[path]
            is_used_up = access & (Access.READ | Access.UPDATE) and access & Access.CHANGES and is_file(first)
            if is_used_up and _has_changed(path, first, vouched, state_of(path), access):
                return True
        return False

    def take(self, is_final: bool, open_files: Callable[[], Collection[str]] = tuple) -> Accesses:
        """Return the accesses so far. Unless that `is_final`, the task goes on. `open_files` are open for writing."""
        accesses, found = dict(self._accesses), dict(self._found)
        for folder in [path for path, access in accesses.items() if access & Access.MOVE]:
            for path, _ in paths_below(folder):
                accesses[path], found[path] = Access.WRITE, (None, None)
        made = [path for path, access in accesses.items() if access & Access.MENTION and found[path][0] is None]
        for folder in (*self._walked, *made):
            for path, _ in paths_below(folder, self.scope.counts):
                accesses.setdefault(path, Access.MENTION)
                found.setdefault(path, (None, None))
        has_written = any(access & Access.CHANGES for access in accesses.values())
        held = open_files() if has_written else ()
        paths = []
        for path, access in accesses.items():
            first, vouched = found[path]
            left = state_of(path) if access & (Access.CHANGES | Access.READ) else first
            came_too_late = path in self.finished_reads and not access & Access.CHANGES
            if not came_too_late and _has_changed(path, first, vouched, left, access):
                access |= Access.CHANGED
            if access & Access.UPDATE and path in self._rights and rights_of(path) != self._rights[path]:
                access |= Access.CHANGED
            if access & (Access.REPLACES | Access.CHANGED) and access & Access.CHANGES:
                left = _dependable(path, left)
            if path in held:
                access |= Access.HELD
            paths.append((path, access, vouched, left))
        listings = [(folder, pattern, names) for (folder, pattern), names in self._listings.items()]
        taken = Accesses(
            paths,
            listings,
            self._programs,
            self._packages,
            self._blind,
            self._uses_working_folder,
            time.time_ns(),
            dict(self._rights),
        )
        if is_final:
            self._clear()
        return taken

    def _meet_overwritten(self, access: int, path: str) -> None:
        """Stop a task that is about to read what a later task of an earlier run has left at this path."""
        if access & (Access.LOOKS | Access.APPEND):
            self._on_overwritten(self._overwritten[path])
        elif access & Access.WRITE:
            del self._overwritten[path]  # From now on it holds the work of this run.

    def _add(self, access: int, path: str, state: PathState) -> None:
        before = self._accesses.get(path, 0)
        if before & Access.REPLACES:
            access &= ~Access.LOOKS
        if not before:
            self._found[path] = state, _dependable(path, state) if access & Access.LOOKS else state
            self._on_note(bool(self._blind))
        self._accesses[path] = before | access
        if access & (Access.ASK | Access.PROBE) and is_file(state) and path not in self._rights:
            self._rights[path] = rights_of(path)
        if self._may_outlive and access & Access.LOOKS and is_file(state):
            self._follow_input(access, path)

    def _follow_input(self, access: int, path: str) -> None:
        """Keep what a later run needs in order to judge an input that has been written again since."""
        first, vouched = self._found[path]
        if not is_file(vouched) or self._accesses[path] & Access.CHANGES:
            return
        if access & Access.READ and not vouched[3] and vouched[0] <= _MOST_DIGESTED:
            self._found[path] = first, _digested(path, vouched)
        self.finished_reads.note(path, first)

    def _resolve(self, spelled: str, follows: bool, links_left: int) -> tuple[str, PathState]:
        """Return where a path really leads and what is there, and note each link on the way."""
        folder, _, name = spelled.rpartition(os.sep)
        real = self._real.get(folder) or self._real_folder(folder, links_left)
        if name in ("", os.curdir, os.pardir):
            path = (os.path.dirname(real) if name == os.pardir else real) or os.sep
        else:
            path = spelled if real == folder else os.path.join(real or os.sep, name)
        state = state_of(path)
        if type(state) is not str or not follows or not links_left:
            return path, state
        if path in self._overwritten:
            self._meet_overwritten(Access.READ, path)
        target, target_state = self._resolve(os.path.join(os.path.dirname(path), state), True, links_left - 1)
        # A link that leads to the project changes when the project moves.
        if self.scope.counts(path) and target not in self._fixed:
            self._add(Access.READ, path, state)
        return target, target_state

    def _real_folder(self, spelled: str, links_left: int) -> str:
        if os.sep not in spelled:  # The root, or a drive.
            return spelled
        if spelled not in self._real:
            path, state = self._resolve(spelled, True, links_left)
            if state != FOLDER:
                return path
            self._real[spelled] = path.rstrip(os.sep)
        return self._real[spelled]


def _dependable(path: str, state: PathState) -> PathState:
    """A file that has just been put in a copy of the project stands for the one at home, and may lack its content."""
    if copied_paths.is_in_copy(path) and is_file(state) and not time_to_settle((state[0], state[1], state[1])):
        return state
    return dependable(path, state)


def _has_changed(path: str, first: PathState, vouched: PathState, now: PathState, access: int) -> bool:
    """Return whether a path differs from how the task found it. Where the times cannot tell, a digest does."""
    if not (is_file(first) and is_file(now)):
        return bool(first != now)
    # A new name for a file changes the time of its inode, and nothing else.
    if first[:2] != now[:2]:
        return True
    return bool(access & Access.CHANGES and is_file(vouched) and vouched[3] and vouched[3] != digest_of(path, now))


def _source_of(bytecode: str) -> str:
    try:
        return importlib.util.source_from_cache(bytecode)
    except ValueError:
        return bytecode

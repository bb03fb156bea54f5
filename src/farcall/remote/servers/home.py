"""The project's folder on the client: what hosts may read from it, and how their tasks' changes get into it."""

import contextlib
import functools
import os
import shutil
import tempfile
import threading
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from ...errors import FarcallError
from ...shipping import selection
from ...system.event_log import log
from ...system.file_states import FOLDER, SPECIAL, PathState, folders_above, is_file, names_in, state_of
from ...system.files import atomic_write
from ...system.threads import Threads
from .peer import Write
from .versions import (
    MOST_TRANSFERS,
    DigestTurns,
    FileVersion,
    copy_if_equal,
    read_version,
    side_by_side,
    wait_until_settled,
)

_MOST_LINKS, _MOST_REMEMBERED = 40, 200_000
_DRAFT = ".farcall"
# These are hidden, but a Zarr store is nothing without them.
_OF_ZARR = ".zarray", ".zattrs", ".zgroup", ".zmetadata"
_SECRET = "{path} is not sent to hosts, since it holds a private key or credentials"
_HIDDEN = (
    "the task opened {path}, which is not sent to hosts unasked, since it is hidden or may hold a secret. To have it "
    "sent, give it to the task as a pathlib.Path, or list it in Executor(files=...)"
)
_CHANGED = "it has changed since the task was sent it. Make tasks that update one file run in turn"
_UNSEEN = (
    "it exists here, and the task may have meant to add to it but was not sent it, so it stays as it is. Give it to "
    "the task as a pathlib.Path, and make tasks that update one file run in turn; or remove it"
)

# Streams a file of the host's, from an offset on, and returns the version that it has sent.
ReadOnHost = Callable[[str, int, Write], FileVersion]


class NotSent(FarcallError):
    """A task has asked for a file that stays at home."""


class CopyPlan(NamedTuple):
    """What a copy is to hold. Paths are free of links, and a folder comes before its content."""

    versions: dict[str, FileVersion]
    # By folder: the names in it that are never sent.
    withheld: dict[str, list[str]]


class FileChange(NamedTuple):
    """What a task has done to a path."""

    # What is there now, by the host. Its state is None if the task has removed it.
    version: FileVersion
    # The state at home of the file that the task was sent and has changed; and whether it is known to have written the
    # file anew, and so to have had no use for what was there.
    based_on: PathState = None
    is_anew: bool = False
    # If the task has only added to the file: where in its copy the new bytes start.
    appended_from: int | None = None


class HomeFolder:
    """The project's folder, with all that its own links lead to. Any thread may use it."""

    def __init__(self, project: str) -> None:
        self.project = project
        # Where the links lead that hosts have been told of.
        self._linked: set[str] = set()
        self._versions: dict[str, FileVersion] = {}
        # By digest: a path that has had this content.
        self._holders: dict[str, str] = {}
        self._hashing, self._writing = threading.Lock(), threading.Lock()
        # The files that hosts have written.
        self._written: set[str] = set()
        self._turns = DigestTurns()
        self._may_go = functools.lru_cache(_MOST_REMEMBERED)(_may_go)
        self._transfers = Threads("transfer", MOST_TRANSFERS)

    def close(self) -> None:
        """Wait for the transfers, which end with their connections, so that no draft is left behind."""
        self._transfers.wait_until_idle()
        self._transfers.end()

    def describe(self, whole: Iterable[str], alone: Iterable[str]) -> CopyPlan:
        """Return the manifest of those paths that are in the project. A folder in `whole` comes with its content."""
        manifest, walked = CopyPlan({}, {}), set[str]()
        for path in alone:
            if real := self._enter(path, manifest):
                self._enter_file(real, manifest)
        for path in whole:
            if real := self._enter(path, manifest):
                if os.path.isfile(real) and selection.is_secret(real):
                    raise FarcallError(_SECRET.format(path=path))
                self._enter_all(real, manifest, walked)
        return manifest

    def placeholder(self, paths: Iterable[str], with_names: bool) -> CopyPlan:
        """Return the manifest of these paths without reading a file. `with_names` adds what is directly in each."""
        manifest = CopyPlan({}, {})
        for path in paths:
            if real := self._enter(path, manifest):
                names = names_in(real) if with_names else ()
                for each in real, *(os.path.join(real, name) for name in names if not name.startswith(f"{_DRAFT}.")):
                    self._enter_placeholder(each, manifest)
        return manifest

    def describe_opened(self, path: str, is_given: bool) -> FileVersion:
        """Return the version of a file that a task is opening. `is_given` if it was given a folder above the file."""
        self._require_inside(path)
        if path not in self._written and os.path.getsize(path):
            if selection.is_secret(path):
                raise NotSent(_SECRET.format(path=path))
            is_usual = selection.may_send(os.path.dirname(path), self.project) and _may_go(path, None)
            if not is_usual and (not is_given or selection.may_be_secret(path)):
                raise NotSent(_HIDDEN.format(path=path))
        self._enter_file(path, manifest := CopyPlan({}, {}))
        return manifest.versions[path]

    def exists(self, path: str) -> bool:
        return self._is_inside(os.path.normpath(path)) and os.path.lexists(path)

    def read(self, path: str, write: Write) -> FileVersion:
        self._require_inside(path)
        return read_version(path, write)

    def apply(self, changes: Mapping[str, FileChange], read: ReadOnHost) -> dict[str, PathState]:
        """Make a copy's changes here, and return the state that each path has then.

        Files come last, and the others in the order given. One that fails does not keep the rest from being made.
        """
        arrived: dict[str, FileVersion] = {}
        errors = []

        def apply(path: str) -> None:
            try:
                arrived[path] = self._apply(path, changes[path], read)
            except OSError as error:
                errors.append(f"{os.path.relpath(path, self.project)}: {error.strerror or error}")

        for path, change in changes.items():
            if not is_file(change.version.state):
                apply(path)
        files = [path for path, change in changes.items() if is_file(change.version.state)]
        side_by_side(self._transfers, apply, files)
        wait_until_settled(version.state for version in arrived.values())
        if errors:
            raise FarcallError(f"files that the task has written could not come home: {'; '.join(errors[:5])}")
        return {path: version.state for path, version in arrived.items()}

    # What hosts read

    def _enter(self, path: str, manifest: CopyPlan) -> str | None:
        """Enter the links and folders on the way to a path. Return where it leads, if that is inside and exists."""
        if not self._is_inside(os.path.normpath(path)) and not self._is_inside(os.path.realpath(path)):
            return None
        real = self._follow(path, manifest, _MOST_LINKS)
        return real if real and self._is_inside(real) else None

    def _follow(self, path: str, manifest: CopyPlan, links_left: int) -> str | None:
        real: str | None = os.sep
        for name in filter(None, path.split(os.sep)):
            assert real
            real = os.path.normpath(os.path.join(real, name))
            state = state_of(real)
            if state == FOLDER:
                manifest.versions[real] = FileVersion(FOLDER)
            elif type(state) is str and links_left:
                manifest.versions[real] = FileVersion(state)
                is_the_projects = self._is_inside(real)
                if not (real := self._follow(os.path.join(os.path.dirname(real), state), manifest, links_left - 1)):
                    return None
                if is_the_projects:
                    self._linked.add(real)
            elif not is_file(state):
                return None
        return real

    def _enter_all(self, path: str, manifest: CopyPlan, walked: set[str]) -> None:
        if self._enter_file(path, manifest) or path in walked:
            return
        walked.add(path)
        for name in names_in(path):
            state = state_of(inner := os.path.join(path, name))
            if state is None or name.startswith(f"{_DRAFT}."):
                continue
            if not self._may_go(inner, state):
                manifest.withheld.setdefault(path, []).append(name)
            elif is_file(state):
                self._enter_file(inner, manifest)
            elif (real := self._enter(inner, manifest)) and not selection.contains(real, path):
                self._enter_all(real, manifest, walked)

    def _enter_file(self, path: str, manifest: CopyPlan) -> bool:
        """Enter the path if it is a file, and return whether it is."""
        if not is_file(state := state_of(path)):
            return False
        if not (version := self._known(path, state)):
            with self._hashing, contextlib.suppress(FileNotFoundError):  # Many tasks may ask for one file at once.
                version = self._known(path, state) or self._remember(path, read_version(path))
        if version:
            manifest.versions[path] = version
        return True

    def _enter_placeholder(self, path: str, manifest: CopyPlan) -> None:
        if is_file(state := state_of(path)):
            wait_until_settled([state])
            with contextlib.suppress(FileNotFoundError):
                manifest.versions[path] = self._known(path, state) or FileVersion(
                    state, "", os.stat(path).st_mode & 0o777
                )
        elif type(state) is str:
            self._follow(path, manifest, _MOST_LINKS)
        elif state == FOLDER:
            manifest.versions[path] = FileVersion(FOLDER)

    def _known(self, path: str, state: PathState) -> FileVersion | None:
        version = self._versions.get(path)
        return version if version and version.state == state else None

    def _remember(self, path: str, version: FileVersion) -> FileVersion:
        if len(self._holders) + len(self._versions) > _MOST_REMEMBERED:
            self._versions, self._holders, self._written = {}, {}, set()
        self._versions[path], self._holders[version.digest] = version, path
        return version

    # What hosts write

    def _apply(self, path: str, change: FileChange, read: ReadOnHost) -> FileVersion:
        state = change.version.state
        self._require_writable(path, follows=is_file(state))
        if state is None:
            _remove(path)
        elif state == FOLDER:
            os.makedirs(path, exist_ok=True)
        elif state == SPECIAL:
            pass  # A pipe or a socket is of no use elsewhere.
        elif type(state) is str:
            self._make_link(path, state)
        elif change.appended_from is None:
            with self._turns.of(change.version):
                return self._replace(path, change, read)
        else:
            self._append(path, change.appended_from, read)
        return FileVersion(state_of(path))

    def _replace(self, path: str, change: FileChange, read: ReadOnHost) -> FileVersion:
        target, version = os.path.realpath(path), change.version  # A plain call too would write through a link.
        with tempfile.TemporaryDirectory(prefix=f"{_DRAFT}.", dir=os.path.dirname(target)) as folder:
            draft = Path(folder, "draft")
            twin = self._holders.get(version.digest)
            with open(draft, "wb") as file:
                if not (twin and copy_if_equal(twin, file, version.digest)):
                    version = read(path, 0, file.write)
                file.truncate()
            # The host's umask must not let others write here.
            others_write = os.stat(target).st_mode & 0o022 if os.path.exists(target) else 0
            draft.chmod(mode := version.mode & (0o755 | others_write))
            with self._writing:
                self._check_for_a_lost_update(target, change._replace(version=version))
                draft.replace(target)
                self._written.add(target)
                return self._remember(target, FileVersion(state_of(target), version.digest, mode))

    def _check_for_a_lost_update(self, path: str, change: FileChange) -> None:
        """Refuse a file whose task may have meant to update it, but did not have all that is in it."""
        state = state_of(path)
        if change.is_anew or not is_file(state) or state == change.based_on:
            return
        if (self._known(path, state) or read_version(path)).digest != change.version.digest:
            raise OSError(_CHANGED if change.based_on else _UNSEEN)

    def _append(self, path: str, start: int, read: ReadOnHost) -> None:
        """Add the new bytes all at once, so that they are not mixed with another task's, or cut short."""
        with tempfile.TemporaryFile(dir=os.path.dirname(path), prefix=f"{_DRAFT}.") as added:
            read(path, start, added.write)
            added.seek(0)
            with self._writing, open(path, "ab") as file:
                shutil.copyfileobj(added, file)

    def _make_link(self, path: str, target: str) -> None:
        """Make a link, unless it leads out. A later task could read through that."""
        if not self._is_inside(os.path.realpath(os.path.join(os.path.dirname(path), target))):
            log.warning("%s stays on its host: it is a link to %s, outside the project's folder", path, target)
            return
        with atomic_write(path, stem=os.path.join(os.path.dirname(path), _DRAFT)) as draft:
            os.symlink(target, draft)

    def _require_inside(self, path: str) -> None:
        if path != os.path.normpath(path) or not self._is_inside(path):
            raise PermissionError(f"it is outside the project's folder, {self.project}")

    def _require_writable(self, path: str, *, follows: bool) -> None:
        """Tasks read through the project's links, but change nothing that lies outside its folder."""
        folder, name = os.path.split(path)
        real = os.path.realpath(path) if follows else os.path.join(os.path.realpath(folder), name)
        if path != os.path.normpath(path) or not selection.contains(self.project, real):
            place = f"a link leads it to {real}, which" if self._is_inside(path) else "it"
            raise PermissionError(f"{place} is outside the project's folder, {self.project}")

    def _is_inside(self, path: str) -> bool:
        return selection.contains(self.project, path) or not self._linked.isdisjoint([path, *folders_above(path)])


def _may_go(path: str, _state: PathState) -> bool:
    """Return whether a path goes with its folder. The state is for the cache."""
    return os.path.basename(path) in _OF_ZARR or selection.may_send(path, os.path.dirname(path))


def _remove(path: str) -> None:
    """Remove a file, a link or an empty folder. A folder may hold more here than the task has seen, and then stays."""
    if state_of(path) != FOLDER:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(path)
    elif not os.listdir(path):
        os.rmdir(path)

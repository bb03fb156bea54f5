"""The project's folder on the client: what hosts may know of it and read from it."""

import collections
import contextlib
import functools
import os
import threading
from collections.abc import Iterable
from typing import NamedTuple

from ...errors import FarcallError
from ...shipping import selection
from ...system.event_log import log
from ...system.file_states import (
    FOLDER,
    FolderIdentity,
    PathState,
    identity_of,
    is_file,
    names_in,
    state_of,
)
from .accesses import is_in
from .peer import Write
from .versions import (
    FileVersion,
    read_version,
    wait_until_settled,
)

_MOST_LINKS, MOST_REMEMBERED = 40, 200_000
DRAFT = ".farcall"
# These are hidden, but a Zarr store is nothing without them.
_OF_ZARR = ".zarray", ".zattrs", ".zgroup", ".zmetadata"
_SECRET = "{path} is not sent to hosts, since it holds a private key or credentials"
_HIDDEN = (
    "the task opened {path}, which is not sent to hosts unasked, since it is hidden or may hold a secret. To have it "
    "sent, give it to the task as a pathlib.Path, or list it in Executor(files=...)"
)
OUTSIDE = (
    "the task used {path}, which is outside the project's folder, {project}, and is not sent to hosts. Put a link to "
    "it in that folder, or run the script from a folder that holds both"
)


class NotSent(FarcallError):
    """A task has asked for a file that stays at home."""


class CopyPlan(NamedTuple):
    """What a copy is to hold. Paths are free of links, and a folder comes before its content."""

    versions: dict[str, FileVersion]
    # By folder: the names in it that are never sent.
    withheld: dict[str, list[str]]


class HomeFolder:
    """The project's folder, with all that its own links lead to. Any thread may use it."""

    def __init__(self, project: str) -> None:
        self.project = project
        # Where the links lead that hosts have been told of.
        self._linked: set[str] = set()
        self._versions: dict[str, FileVersion] = {}
        # By digest: a path that has had this content.
        self._holders: dict[str, str] = {}
        self._hashing = threading.Lock()
        # The files that hosts have written last, each with its state then.
        self._written: collections.OrderedDict[str, PathState] = collections.OrderedDict()
        self._has_warned = False
        self._may_go = functools.lru_cache(MOST_REMEMBERED)(_may_go)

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
        """Return the manifest of these paths without reading a file. `with_names` adds what is directly in each.

        A task that looks beyond the project by `..` gets true answers too, except of the hidden files that tools look
        for in every folder above theirs.
        """
        manifest = CopyPlan({}, {})
        for path in filter(self._may_be_known, paths):
            if real := self._follow(path, manifest, _MOST_LINKS):
                names = names_in(real) if with_names else ()
                inner = (os.path.join(real, name) for name in names if not name.startswith(f"{DRAFT}."))
                for each in real, *filter(self._may_be_known, inner):
                    self._enter_placeholder(each, manifest)
        return manifest

    def describe_for_unseen_use(self, folder: str) -> CopyPlan:
        """Return the manifest of a folder in which a program works, or which it is given, and cannot be watched."""
        if folder == self.project and not self._has_warned:
            self._has_warned = True
            log.warning("a host gets all of %s, since a task starts a program there that cannot be watched", folder)
        return self.describe([folder], ())

    def describe_opened(self, path: str, is_given: bool) -> FileVersion:
        """Return the version of a file that a task is opening. `is_given` if it was given a folder above the file."""
        if not self._is_inside(path):
            raise NotSent(OUTSIDE.format(path=path, project=self.project))
        if path not in self._written and os.path.getsize(path):
            folder, name = os.path.split(path)
            if selection.is_secret(path):
                raise NotSent(_SECRET.format(path=path))
            # Settings with secrets lie at the top of a project, or in hidden folders. Other folders are copied whole.
            is_in_view = selection.may_send(folder, self.project)
            is_harmless = not selection.may_be_secret(path) and not name.startswith(".env")
            is_below = is_given or (is_in_view and folder != self.project)
            if not (is_in_view and _may_go(path, None)) and not (is_harmless and is_below):
                raise NotSent(_HIDDEN.format(path=path))
        self._enter_file(path, manifest := CopyPlan({}, {}))
        return manifest.versions[path]

    def is_missed(self, path: str, changes: bool, folder: FolderIdentity | None) -> bool:
        """Return whether a task gets another answer at this path than here. The host has `folder` at the project's."""
        own = identity_of(self.project)
        if own and folder and (own == folder or (own[2] == folder[2] and not (own[0] and folder[0]))):
            return False  # It is this folder, which may be on a network for only one of the two.
        return changes or os.path.lexists(path)

    def read(self, path: str, write: Write) -> FileVersion:
        self._require_inside(path)
        return read_version(path, write)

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
                manifest.versions[real] = _folder_at(real)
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
            if state is None or name.startswith(f"{DRAFT}."):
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
            manifest.versions[path] = _folder_at(path)

    def _may_be_known(self, path: str) -> bool:
        steps = os.path.relpath(path, self.project).split(os.sep)
        is_hidden = any(step.startswith(".") and step != os.pardir for step in steps)
        return not is_hidden or self._is_inside(os.path.normpath(path)) or self._is_inside(os.path.realpath(path))

    def _known(self, path: str, state: PathState) -> FileVersion | None:
        version = self._versions.get(path)
        return version if version and version.state == state else None

    def _remember(self, path: str, version: FileVersion) -> FileVersion:
        if len(self._holders) + len(self._versions) > MOST_REMEMBERED:
            self._versions, self._holders = {}, {}
        self._versions[path], self._holders[version.digest] = version, path
        return version

    def _require_inside(self, path: str) -> None:
        if path != os.path.normpath(path) or not self._is_inside(path):
            raise PermissionError(f"it is outside the project's folder, {self.project}")

    def _is_inside(self, path: str) -> bool:
        return selection.contains(self.project, path) or is_in(self._linked, path)


def _folder_at(path: str) -> FileVersion:
    with contextlib.suppress(FileNotFoundError):
        return FileVersion(FOLDER, mode=os.stat(path).st_mode & 0o777)
    return FileVersion(FOLDER)


def _may_go(path: str, _state: PathState) -> bool:
    """Return whether a path goes with its folder. The state is for the cache."""
    return os.path.basename(path) in _OF_ZARR or selection.may_send(path, os.path.dirname(path))

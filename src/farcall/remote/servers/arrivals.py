"""Makes the changes of hosts' tasks in the project's folder on the client.

All the content of a batch arrives first, as drafts. Only then does anything change, and in the order in which it was
written. So whatever is lost or killed meanwhile, no marker is found at home without the files that it stands for.
"""

import contextlib
import glob
import os
import shutil
import socket
import tempfile
import threading
import zlib
from collections.abc import Callable, Mapping, Sequence, Set
from typing import NamedTuple

from ...protocol.pipes import UNTRACKED
from ...shipping import selection
from ...system.event_log import log
from ...system.file_states import FOLDER, PathState, folders_above, is_file, state_of
from ...system.files import atomic_write, remove
from ...system.open_files import inodes_being_written
from ...system.threads import Threads
from .home import DRAFT, MOST_REMEMBERED, HomeFolder
from .locks import CopyLocks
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

_CHANGED = "it has changed since the task was sent it. Make tasks that update one file run in turn"
_UNSEEN = (
    "it exists here, but the task did not find it and may have meant to add to it or to spare it, so it stays. "
    "Give it to the task as a pathlib.Path, and make tasks that use one name run in turn; or remove it"
)
_BEGUN = (
    "the task found it missing or empty and added to it, but it has been begun here meanwhile, and might get a second "
    "header. Write the header in the script, before the tasks start"
)
_EDITED = "it has been written here while the task ran, and stays as it is"
_HELD = "your script has it open for writing, and would not see the change. Close it before tasks change it"
_AFTER_A_FAILURE = "it was left as it is, since an earlier change has failed"

# Streams a file of the host's, from an offset on, and returns the version that it has sent.
ReadOnHost = Callable[[str, int, Write], FileVersion]


class GoneOnHost(Exception):
    """A file was moved or removed before it could be sent home, by a rank or a task that is still at work."""


class FileChange(NamedTuple):
    """What a task has left at a path."""

    version: FileVersion
    # The version that the task was sent and has changed; and whether it is known to have had no use for what was there.
    based_on: FileVersion | None = None
    is_anew: bool = False
    # If the task has only added to the file: where in its copy the new bytes start.
    appended_from: int | None = None
    # Whether it has seen that they would be the first in the file.
    is_first: bool = False


class CopyChanges(NamedTuple):
    """The changes of a copy, in the order in which to make them."""

    # What is gone and has made room for something of another kind.
    in_the_way: Sequence[str]
    written: Mapping[str, FileChange]
    # These come last, so that no renamed file is lost whose new name fails.
    removed: Sequence[str]
    # By path: the positions of the tasks that have changed it.
    rows: Mapping[str, Set[int]]


class Applied(NamedTuple):
    """What came of a copy's changes, by path."""

    states: dict[str, PathState]
    # The versions of the files as they were read on the host.
    sent: dict[str, FileVersion]
    errors: dict[str, str]


class WritableHome(HomeFolder):
    """The project's folder as hosts change it. Any thread may use it."""

    def __init__(self, project: str) -> None:
        super().__init__(project)
        self._writing, self._turns = threading.Lock(), DigestTurns()
        self._transfers = Threads("transfer", MOST_TRANSFERS)
        # A draft's name says whose it is. These are the folders that have been rid of those of killed scripts.
        self._drafts, self._swept = f"{DRAFT}.{zlib.crc32(socket.gethostname().encode()):x}.", set[str]()
        self._applying = threading.Condition()
        self._unfinished = 0
        self.locks = CopyLocks()

    def close(self) -> None:
        """Wait for the transfers, which end with their connections, so that no draft is left behind."""
        with self._applying:
            self._applying.wait_for(lambda: not self._unfinished)
        self._transfers.end()

    def claim(self, path: str) -> bool:
        """Make a folder, and return whether that was possible."""
        try:
            self._require_writable(path, follows=False)
            os.mkdir(path)
        except OSError:
            return False
        return True

    def apply(self, changes: CopyChanges, read: ReadOnHost) -> Applied:
        """Make a copy's changes here. One that fails keeps back the later ones of its task, and no others."""
        applied, drafts, written = Applied({}, {}, {}), dict[str, str](), dict(changes.written)

        def receive(path: str) -> None:
            try:
                descriptor, drafts[path] = self._new_draft(path)
                applied.sent[path] = self._receive(path, changes.written[path], descriptor, drafts[path], read)
            except GoneOnHost:
                del written[path]
            except OSError as error:
                applied.errors[path] = str(error.strerror or error)

        with self._applying:
            self._unfinished += 1
        try:
            files = [path for path, change in changes.written.items() if is_file(change.version.state)]
            side_by_side(self._transfers, receive, files)
            with self._writing:
                self._commit(changes._replace(written=written), drafts, applied)
        finally:
            for draft in drafts.values():
                remove(draft)
            with self._applying:
                self._unfinished -= 1
                self._applying.notify_all()
        wait_until_settled(applied.states.values())
        return applied

    def _new_draft(self, path: str) -> tuple[int, str]:
        """Make a private file in the nearest folder that there is of a path's."""
        folders = [folder for folder in folders_above(path) if selection.contains(self.project, folder)]
        real = [folder for folder in folders if os.path.isdir(folder) and os.path.realpath(folder) == folder]
        for folder in set(real) - self._swept:
            self._swept.add(folder)
            for name in glob.glob(f"{self._drafts}*.*", root_dir=folder):
                if (owner := name.split(".")[3]).isdigit() and _has_ended(int(owner)):
                    remove(os.path.join(folder, name))
        return tempfile.mkstemp(prefix=f"{self._drafts}{os.getpid()}.", dir=real[0] if real else self.project)

    def _receive(self, path: str, change: FileChange, descriptor: int, draft: str, read: ReadOnHost) -> FileVersion:
        version = change.version
        with self._turns.of(version), open(descriptor, "wb") as file:
            twin = self._holders.get(version.digest)
            if not (twin and copy_if_equal(twin, file, version.digest)):
                version = read(path, change.appended_from or 0, file.write)
                self._holders[version.digest] = draft
            file.truncate()
        return version

    def _commit(self, changes: CopyChanges, drafts: Mapping[str, str], applied: Applied) -> None:
        failing: set[int] = set()

        def attempt(path: str, is_kept_back: bool, change: Callable[[str], object]) -> None:
            if is_kept_back:
                applied.errors.setdefault(path, _AFTER_A_FAILURE)
            try:
                if path not in applied.errors:
                    change(path)
            except OSError as error:
                applied.errors[path] = str(error.strerror or error)
            if path in applied.errors:
                failing.update(changes.rows[path])

        def write(path: str) -> None:
            change = changes.written[path]
            self._write(path, change._replace(version=applied.sent.get(path, change.version)), drafts.get(path, ""))
            applied.states[path] = state_of(os.path.realpath(path) if path in drafts else path)

        for path in changes.in_the_way:
            attempt(path, False, self._remove)
        for path in changes.written:
            attempt(path, UNTRACKED in failing or changes.rows[path] <= failing, write)
        for path in changes.removed:
            rows = changes.rows[path]
            attempt(path, bool(failing and (UNTRACKED in failing | rows or failing & rows)), self._remove)

    def _write(self, path: str, change: FileChange, draft: str) -> None:
        state = change.version.state
        self._require_writable(path, follows=is_file(state))
        if state == FOLDER:
            os.makedirs(path, exist_ok=True)
            if closed := os.stat(path).st_mode & 0o055 & ~change.version.mode:  # It is never opened to more users.
                os.chmod(path, os.stat(path).st_mode & ~(closed | closed >> 1))
        elif type(state) is str:
            self._make_link(path, state)
        elif is_file(state):  # A pipe or a socket is of no use elsewhere.
            target = os.path.realpath(path)  # A plain call too would write through a link.
            os.makedirs(os.path.dirname(target), exist_ok=True)  # The task that had claimed it may have been lost.
            if change.appended_from is not None and os.path.exists(target):
                if change.is_first and os.path.getsize(target) and os.path.getsize(draft):
                    raise OSError(_BEGUN)
                self._append(target, draft)
            else:
                self._replace(target, change, draft)

    def _replace(self, path: str, change: FileChange, draft: str) -> None:
        self._check_for_a_lost_update(path, change)
        # The host's umask must not let others write here.
        others_write = os.stat(path).st_mode & 0o022 if os.path.exists(path) else 0
        os.chmod(draft, mode := change.version.mode & (0o755 | others_write))
        os.replace(draft, path)
        self._note_written(path)
        self._remember(path, FileVersion(state_of(path), change.version.digest, mode))

    def _append(self, path: str, draft: str) -> None:
        is_the_hosts = state_of(path) == self._written.get(path)
        with open(draft, "rb") as added, open(path, "ab") as file:
            shutil.copyfileobj(added, file)
        if is_the_hosts:
            self._note_written(path)

    def _remove(self, path: str) -> None:
        """Remove a file, a link or an empty folder. A folder may hold more here than the task saw, and then stays."""
        self._require_writable(path, follows=False)
        if state_of(path) != FOLDER:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(path)
        elif not os.listdir(path):
            os.rmdir(path)

    def _check_for_a_lost_update(self, path: str, change: FileChange) -> None:
        """Refuse a file whose task may have meant to update it, but did not have all that is in it."""
        if not is_file(state := state_of(path)):
            return
        if (status := os.stat(path)).st_ino in inodes_being_written(status.st_dev):
            raise OSError(_HELD)
        sent = change.based_on
        # Of tasks that write one file anew, the last has its way.
        if (sent and state == sent.state) or (change.is_anew and state == self._written.get(path)):
            return
        # Equal results excuse no task that has read the file: two that add one to a counter also have those.
        harmless = {sent and sent.digest, change.version.digest if change.is_anew or not sent else None}
        if (self._known(path, state) or read_version(path)).digest not in harmless:
            raise OSError(_EDITED if change.is_anew else _CHANGED if sent else _UNSEEN)

    def _note_written(self, path: str) -> None:
        self._written[path] = state_of(path)
        self._written.move_to_end(path)
        if len(self._written) > MOST_REMEMBERED:
            self._written.popitem(last=False)

    def _make_link(self, path: str, target: str) -> None:
        """Make a link, unless it leads out. A later task could read through that."""
        if not self._is_inside(os.path.realpath(os.path.join(os.path.dirname(path), target))):
            log.warning("%s stays on its host: it is a link to %s, outside the project's folder", path, target)
            return
        with atomic_write(path, stem=os.path.join(os.path.dirname(path), DRAFT)) as draft:
            os.symlink(target, draft)

    def _require_writable(self, path: str, *, follows: bool) -> None:
        """Tasks read through the project's links, but change nothing that lies outside its folder."""
        folder, name = os.path.split(path)
        real = os.path.realpath(path) if follows else os.path.join(os.path.realpath(folder), name)
        if path != os.path.normpath(path) or not selection.contains(self.project, real):
            place = f"a link leads it to {real}, which" if self._is_inside(path) else "it"
            raise PermissionError(f"{place} is outside the project's folder, {self.project}")


def _has_ended(process: int) -> bool:
    try:
        os.kill(process, 0)
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    return False

"""One child's copy of the project on a host.

Before a batch, the copy is made to hold what the batch needs, as that is at home, and nothing else. So no task finds a
stale file, and whatever differs afterwards is the batch's own work. The public methods are those that the child calls.
Paths are the client's, and lie in the copy below `root`. `lookups.py` adds what tasks turn out to need.
"""

import collections
import contextlib
import fnmatch
import os
import shutil
import stat
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ...errors import FarcallError
from ...protocol.facts import Kind
from ...system.file_states import FOLDER, SPECIAL, PathState, folders_above, is_file, state_of
from ...system.files import atomic_write
from ...worker.child.watching.trail import Access
from .accesses import BatchAccesses, is_in
from .arrivals import CopyChanges, FileChange
from .contents import ContentStore, HostStamp, Placeholder
from .home import CopyPlan
from .peer import FarEnd
from .versions import FileVersion, digest_of_start, likeness_of, read_version, side_by_side, wait_until_settled

# What is at a path of the copy: a `HostStamp` for a file, and else as in a `PathState`.
Present = Any

# Each concurrent task has the whole copy looked through, so a larger one is left for a new one.
_MOST_CAUGHT_UP = 2000
_NOT_HOME = "files that {who} has written could not come home: {why}"


class _Synced(NamedTuple):
    """A path when it was last known to agree with home: what was here, and its version there if that is known."""

    here: Present
    version: FileVersion | None


class HostCopy:
    """A copy, with the record of what has been put in it. One thread at a time uses it."""

    def __init__(self, root: str, project: str, first_folder: str, store: ContentStore, client: FarEnd) -> None:
        self._root, self._project, self._first_folder = root, project, first_folder
        self._store, self._client = store, client
        self._synced: dict[str, _Synced] = {}
        # What the initializer was given; and what it and imports have made. Every batch gets these.
        self._given_once: set[str] = set()
        self._made_once: set[str] = set()
        # The paths that this batch has asked for; and those of them that need not be asked about at home again.
        self._asked: set[str] = set()
        self._brought: set[str] = set()
        self._has_begun = False
        # For files that are being added to: how much of them needs no sending.
        self._appended_from: dict[str, int] = {}
        self._placeholders: dict[str, Placeholder] = {}
        self._accesses = BatchAccesses()
        # The folders that have been made at home ahead of a task's own `mkdir`.
        self._claimed: set[str] = set()
        # Only a batch can have locks, since nothing else would give them up.
        self.is_in_a_batch = self._has_locks = False
        # Whether no batch's accesses can all be seen, and whether this one's cannot.
        self._is_always_blind = self._is_blind = True
        # If none can: the time of each file's inode, and the digest of what needs no sending of one that is added to.
        self._inode_times: dict[str, int] = {}
        self._start_digests: dict[str, str] = {}
        self._forget_lookups()
        # For the journal: by a file's path, size and time here, its state at home; and the names that folders lack.
        self._has_journal = False
        self._home_states: dict[tuple[str, int, int], PathState] = {}
        self._withheld: dict[str, list[str]] = {}
        os.mkdir(root)
        self._fill(_of_folder(first_folder))

    def layout(self) -> tuple[str, str, str]:
        return self._root, self._project, self._first_folder

    def resolve_at_home(self, path: str) -> str:
        return str(self._client.call("resolve", path))

    def see_all(self) -> None:
        """Note that the kernel reports the child's accesses."""
        self._is_always_blind = False

    def begin(
        self,
        listed: Collection[str],
        left: Collection[str],
        folder: str,
        open_inodes: Mapping[int, bool],
        has_journal: bool,
    ) -> None:
        """Start a batch in `folder`.

        A file that the child holds open for writing stays as it is. `open_inodes` says of each whether it is mapped.
        """
        self._asked, self._has_journal = {*listed, *self._given_once}, has_journal
        self._brought, self._has_begun = set(self._asked), True
        self.is_in_a_batch = True
        self._is_blind, refused = self._is_always_blind, self._refused
        self._forget_lookups()
        manifest = self._describe(self._asked, {*left, *self._made_once})
        present = dict(self._scan())
        staying = {path for path, here in present.items() if type(here) is HostStamp and here.inode in open_inodes}
        self._accesses = BatchAccesses([(path, open_inodes[present[path].inode]) for path in staying])
        for path in self._first_folder, folder, *map(os.path.dirname, staying):
            manifest.versions.update(_of_folder(path).versions)
        for path, version in manifest.versions.items():
            if present.get(path) == FOLDER == version.state:
                self._synced[path] = _Synced(FOLDER, version)
            is_sound = path not in self._placeholders and path not in refused
            if is_sound and self._synced.get(path) == (present.get(path), version):
                staying.add(path)
        self._synced = {path: synced for path, synced in self._synced.items() if path in staying}
        self._appended_from = {path: start for path, start in self._appended_from.items() if path in staying}
        self._placeholders = {path: placeholder for path, placeholder in self._placeholders.items() if path in staying}
        self._inode_times = {path: time for path, time in self._inode_times.items() if path in staying}
        self._start_digests = {path: digest for path, digest in self._start_digests.items() if path in staying}
        self._clear({path: here for path, here in present.items() if path not in staying})
        self._fill(manifest)

    def begin_once(self, *batch: Any) -> None:
        """Start a batch for the first of a task's ranks. The others find it begun, and maybe written to."""
        if not self._has_begun:
            self.begin(*batch)

    def catch_up(self) -> bool:
        """Prepare for a task that joins those at work here, and must find what is at home by now.

        New names are asked for again. Return False if something that the copy has is out of date, or it has too much.
        """
        if len(self._synced) > _MOST_CAUGHT_UP:
            return False
        below = self._project + "/"
        known = {path: each.version for path, each in self._synced.items() if each.version and path.startswith(below)}
        at_home = self._client.call("placeholder", list(known), False).versions if known else {}
        for known_names in self._brought, self._absent, self._listed, self._whole:
            known_names.clear()
        return all(path in at_home and at_home[path].state == version.state for path, version in known.items())

    def bring(self, paths: Collection[str], for_every_batch: bool) -> None:
        """Add files, and folders with their content. What this batch already has, or has changed, stays as it is."""
        if for_every_batch:
            self._given_once.update(paths)
        if new := [path for path in paths if path not in self._brought]:
            self._fill(self._describe(new, ()))
            self._asked.update(new)
            self._brought.update(new)

    def bring_alone(self, paths: Collection[str]) -> None:
        self._fill(self._describe((), paths))

    def keep_changes(self) -> None:
        """Note that what has changed so far is the work of the process's set-up, on which later batches may rely."""
        self._made_once.update(self._changes())

    def has_changes(self) -> bool:
        return bool(self._changes())

    def has_changed(self, path: str) -> bool:
        """Return whether a task has written a file that has yet to go home."""
        return (here := self._present(path)) is not None and self._has_changed(path, here)

    def send_home(self, open_inodes: Collection[int]) -> tuple[list[str], dict[int, str]]:
        """Make the copy's changes at home. Return the paths that they leave, and by position why tasks' have failed.

        Files with those inodes stay for a later time, unless they are only being added to.
        """
        self._appended_from = {path: start for path, start in self._appended_from.items() if self._only_grew(path)}
        for path in self._claimed:
            if self._present(path) != FOLDER:
                self._synced.setdefault(path, _Synced(FOLDER, None))
        self._claimed = set()
        changed = self._changes()
        unfinished = {path for path, here in changed.items() if type(here) is HostStamp and here.inode in open_inodes}
        unfinished -= self._appended_from.keys()
        if not (changed := {path: here for path, here in changed.items() if path not in unfinished}):
            return [], {}
        if not self._store.is_there():  # Its files were not removed by a task, and must stay at home.
            raise FarcallError(f"{os.path.dirname(self._root)} was removed while tasks ran in it")
        wait_until_settled(state_of(self._root + path) for path in changed)
        removed = sorted((path for path in changed if path in self._synced and self._has_gone(path)), reverse=True)
        written = {path: changed[path] for path in sorted(changed, key=self._turn_of) if changed[path] is not None}
        errors = self._change_at_home(written, removed)
        failures = self._blame(errors)
        self._accesses.note_sent(but=unfinished)
        return [path for path in written if path in self._synced and path not in errors], failures

    def end_batch(self) -> None:
        """Give up the batch's locks, now that its files are at home."""
        self.is_in_a_batch = False
        if self._has_locks:
            self._has_locks = False
            self._client.call("unlock", self._root)

    def states_at_home(self, findings: Sequence[tuple[int, str, Any]]) -> list[Any]:
        """Return for each finding about the copy the state that a task at home would have found."""
        return [self._state_at_home(*finding) for finding in findings]

    # From home

    def _describe(self, whole: Collection[str], alone: Collection[str]) -> CopyPlan:
        if not whole and not alone:
            return CopyPlan({}, {})
        manifest: CopyPlan = self._client.call("describe", sorted(whole), sorted(alone))
        return manifest

    def _clear(self, unwanted: dict[str, Present]) -> None:
        for path, here in unwanted.items():
            if here == FOLDER:
                os.chmod(self._root + path, 0o700)  # A task may have closed it.
        for path in sorted(unwanted, reverse=True):
            remove = shutil.rmtree if unwanted[path] == FOLDER else os.unlink
            remove(self._root + path)

    def _fill(self, manifest: CopyPlan, *, as_placeholders: bool = False) -> list[str]:
        """Make those paths of a manifest that the copy neither has nor has had in this batch, and return its files."""
        self._withheld |= manifest.withheld
        files = []
        for path, version in sorted(manifest.versions.items()):
            target, state = self._root + path, version.state
            if not as_placeholders and is_file(state) and self._is_placeholder(path):
                files.append(path)
            if path == os.sep or path in self._synced or path in self._refused or os.path.lexists(target):
                continue
            if os.path.dirname(path) != os.sep and self._present(os.path.dirname(path)) != FOLDER:
                continue  # An earlier task of the batch has removed its folder.
            if state == FOLDER:
                os.mkdir(target)
                os.chmod(target, (version.mode or 0o755) | 0o700)
            elif type(state) is str:
                os.symlink(self._root + state if os.path.isabs(state) else state, target)
            elif as_placeholders:
                self._place_placeholder(path, version)
                files.append(path)
                continue
            else:
                files.append(path)
                continue
            self._synced[path] = _Synced(state, version)
        if not as_placeholders:
            side_by_side(self._store.transfers, lambda path: self._place(path, manifest.versions[path]), files)
        return files

    def _place(self, path: str, version: FileVersion) -> None:
        if self._is_placeholder(path):
            self._give_content(path, version)
            return
        # A transfer that fails must leave nothing that could be taken for a task's work.
        with contextlib.suppress(FileNotFoundError):  # It has just been removed at home.
            with atomic_write(self._root + path, stem=self._root) as draft:
                version, stamp = self._store.place(path, version, str(draft))
            self._note_synced(path, stamp, version, version.state)

    # Placeholders

    def _is_placeholder(self, path: str) -> bool:
        if path in self._placeholders and not self._placeholders[path].is_still(self._present(path)):
            del self._placeholders[path]  # For good, though the task may yet put its old time back.
        return path in self._placeholders

    def _place_placeholder(self, path: str, version: FileVersion) -> None:
        if not (stamp := self._store.link(path, version, self._root + path)):
            placeholder = self._placeholders[path] = self._store.shared_placeholder(path, version)
            os.link(placeholder.file, self._root + path)
            stamp = placeholder.stamp
        self._note_synced(path, stamp, version, version.state)

    def _unshare(self, path: str) -> None:
        """Give a file an inode that has no other name. It becomes a placeholder, so nothing is copied until it must."""
        is_placeholder, (here, version) = self._is_placeholder(path), self._synced.get(path, _Synced(None, None))
        if type(self._present(path)) is not HostStamp or os.lstat(self._root + path).st_nlink == 1 or not version:
            return
        if not is_placeholder and is_in(self._accesses.changes, path):
            self._store.forget(path)  # A task may have it open, and so it must keep its inode.
            return
        own = self._store.own_placeholder(self._root + path, version, here.mtime, has_content=not is_placeholder)
        self._placeholders[path] = own
        self._note_synced(path, own.stamp, version, version.state)
        if self._is_blind:
            self._give_content(path, version)

    def _give_content(self, path: str, version: FileVersion) -> None:
        placeholder = self._placeholders[path]
        if placeholder.is_growing:
            version = self._store.fill_the_start(path, placeholder, version)
            if self._synced[path].version:
                self._synced[path] = self._synced[path]._replace(version=version)
        else:
            version, stamp = self._store.complete(path, placeholder, version)
            self._note_synced(path, stamp, version, version.state)
        del self._placeholders[path]

    # To home

    def _has_gone(self, path: str) -> bool:
        """Return whether the file, folder or link that was at a path is not there any more, or is of another kind."""
        return type(self._present(path)) is not type(self._synced[path].here)

    def _only_grew(self, path: str) -> bool:
        """Return whether tasks have only added to a file that they opened for that."""
        if self._is_placeholder(path):
            return True
        if self._accesses.is_rewritten(path):
            return False
        digest = self._start_digests.get(path)
        return not digest or digest == digest_of_start(self._root + path, self._appended_from[path])

    def _add_from(self, path: str, start: int) -> None:
        self._appended_from[path] = start
        if self._is_always_blind and start:
            self._start_digests[path] = digest_of_start(self._root + path, start)

    def _blame(self, errors: dict[str, str]) -> dict[int, str]:
        """Give up these paths, and return what to tell the tasks that have changed them."""
        reasons = collections.defaultdict(list)
        for path, error in errors.items():
            self._refused[path] = f"{os.path.relpath(path, self._project)}: {error}"
            for row in self._accesses.rows_of(path):
                reasons[row].append(self._refused[path])
        return {
            row: _NOT_HOME.format(who="a task of its batch" if row < 0 else "the task", why="; ".join(texts[:5]))
            for row, texts in reasons.items()
        }

    def _turn_of(self, path: str) -> tuple[int, int, str]:
        """Return what sorts folders first, and all else by when it was last changed."""
        if (state := state_of(self._root + path)) in (None, FOLDER):
            return 0, 0, path
        return state[2] if is_file(state) else 1, self._accesses.turns.get(path, 0), path

    def _change_at_home(self, written: dict[str, Present], removed: Sequence[str]) -> dict[str, str]:
        """Return the error for each path at which that has failed."""
        # A digest can only save a transfer if another file is like this one. Otherwise it is made on the way.
        likenesses = {}
        for path, here in written.items():
            if type(here) is HostStamp:
                with contextlib.suppress(FileNotFoundError):  # A task that is still at work has moved it.
                    likenesses[path] = likeness_of(self._root + path, here.size)
        counts = collections.Counter(likenesses.values())
        twins = {path for path, like in likenesses.items() if counts[like] > 1 or self._store.may_have(like)}
        for path in removed:
            del self._synced[path]
            self._appended_from.pop(path, None)
            self._placeholders.pop(path, None)
        changes = {}
        for path, here in written.items():
            with contextlib.suppress(FileNotFoundError):
                changes[path] = self._change_to(path, here, path in twins)
        whole = CopyChanges(
            in_the_way=[path for path in removed if is_in(written, path)],
            written=changes,
            removed=[path for path in removed if not is_in(written, path)],
            rows={path: self._accesses.rows_of(path) for path in (*written, *removed)},
        )
        states, sent, errors = self._client.call("apply", self._root, whole)
        for path in states:
            here, version = written[path], sent.get(path, changes[path].version)
            if type(here) is not HostStamp:
                self._synced[path] = _Synced(here, version)
            elif changes[path].appended_from is not None:
                self._add_from(path, version.state[0])
                self._note_synced(path, here, None, states[path])
            elif version.state[:2] == here[:2]:
                with contextlib.suppress(FileNotFoundError):
                    self._store.keep(path, version.digest, self._root + path, here)
                self._note_synced(path, here, version._replace(state=states[path]), states[path])
            else:  # It is still being written, and will differ from this stamp next time.
                self._synced[path] = _Synced(here, version._replace(state=states[path]))
        return dict(errors)

    def _change_to(self, path: str, here: Present, may_have_a_twin: bool) -> FileChange:
        if here == FOLDER:
            return FileChange(FileVersion(FOLDER, mode=os.stat(self._root + path).st_mode & 0o777))
        if type(here) is not HostStamp:
            return FileChange(FileVersion(here))
        unread = FileVersion((here.size, here.mtime, 0, None))
        if here.size >= self._appended_from.get(path, here.size + 1):
            start = self._appended_from[path]
            return FileChange(
                unread, appended_from=start, is_first=not start and self._accesses.has_found_nothing_in(path)
            )
        self._appended_from.pop(path, None)
        self._placeholders.pop(path, None)
        sent = self._synced[path].version if path in self._synced else None
        version = read_version(self._root + path) if may_have_a_twin else unread
        return FileChange(version, sent, self._accesses.is_anew(path))

    # The record

    def _forget_lookups(self) -> None:
        # The paths that home lacks, the folders that have all their names, and why each refused path was refused.
        self._absent: set[str] = set()
        self._listed: set[str] = set()
        self._refused: dict[str, str] = {}
        # The folders that have all their content, for code that cannot be watched.
        self._whole: set[str] = set()

    def _note_synced(self, path: str, stamp: HostStamp, version: FileVersion | None, at_home: PathState) -> None:
        self._synced[path] = _Synced(stamp, version)
        if self._is_always_blind:
            with contextlib.suppress(FileNotFoundError):
                self._inode_times[path] = os.lstat(self._root + path).st_ctime_ns
        if self._has_journal:
            self._home_states[path, stamp.size, stamp.mtime] = at_home

    def _state_at_home(self, kind: int, path: str, state: Any) -> Any:
        if kind == Kind.LISTED:
            pattern, names = state
            last = (pattern or "*").rpartition("/")[2].lower()
            withheld = [name for name in self._withheld.get(path, ()) if fnmatch.fnmatchcase(name.lower(), last)]
            return pattern, tuple(sorted({*names, *withheld}))
        if is_file(state) and state[2]:
            return self._home_states.get((path, state[0], state[1]), (state[0], 0, 0, state[3]))
        return state.removeprefix(self._root) if type(state) is str else state

    def _changes(self) -> dict[str, Present]:
        """Return what is now at each path that differs from the record."""
        present = dict.fromkeys(self._synced) | dict(self._scan())
        return {path: here for path, here in present.items() if self._has_changed(path, here)}

    def _has_changed(self, path: str, here: Present) -> bool:
        if path in self._refused or path not in self._synced:
            return path not in self._refused
        was = self._synced[path].here
        if type(here) is not HostStamp or type(was) is not HostStamp:
            return bool(was != here or (here == FOLDER and self._accesses.changes.get(path, 0) & Access.UPDATE))
        if self._is_placeholder(path):
            return here != was and self._placeholders[path].is_growing
        if here == was:
            try:
                return self._has_changed_unstamped(path)
            except FileNotFoundError:  # It has just been moved, which the next look will find.
                return False
        # Other copies may share the inode, and the change may be theirs.
        return here.inode != was.inode or self._is_blind or is_in(self._accesses.changes, path)

    def _has_changed_unstamped(self, path: str) -> bool:
        """Return whether a file has other content under its old size and time, as after `cp -p`."""
        if not (version := self._synced[path].version):
            return False
        if self._is_always_blind:
            before, self._inode_times[path] = self._inode_times.get(path), os.lstat(self._root + path).st_ctime_ns
            if before == self._inode_times[path] and not self._accesses.is_rewritten(path):
                return False
        elif not self._accesses.changes or not self._accesses.is_rewritten(path):
            return False
        if read_version(self._root + path).digest == version.digest:
            return False
        self._store.forget(path)
        self._inode_times.pop(path, None)
        return True

    def _scan(self, folder: str = "") -> Iterator[tuple[str, Present]]:
        with contextlib.suppress(FileNotFoundError):  # A running task may remove anything meanwhile.
            for name in os.listdir(self._root + folder):
                if name != "__pycache__" and (here := self._present(path := f"{folder}/{name}")) is not None:
                    yield path, here
                    if here == FOLDER:
                        yield from self._scan(path)

    def _present(self, path: str) -> Present:
        try:
            status = os.lstat(self._root + path)
            if stat.S_ISLNK(status.st_mode):
                return os.readlink(self._root + path).removeprefix(self._root)
        except (FileNotFoundError, NotADirectoryError):
            return None
        if stat.S_ISREG(status.st_mode):
            return HostStamp.of(status)
        return FOLDER if stat.S_ISDIR(status.st_mode) else SPECIAL


def _of_folder(folder: str) -> CopyPlan:
    return CopyPlan({path: FileVersion(FOLDER) for path in (folder, *folders_above(folder))}, {})

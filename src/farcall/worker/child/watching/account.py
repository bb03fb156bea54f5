"""Turns the accesses of one task into facts: what must stay as it is for the task's result to hold."""

import functools
import os
import sys
from collections.abc import Callable, Collection, Iterator
from typing import Any

from ....packing.relocation import candidates
from ....protocol.facts import WITH_WRITING, Kind
from ....shipping.importing import finder
from ....system.file_states import FOLDER, USUAL_RIGHTS, PathState, digest_of_bytes, folders_above, is_file, rights_of
from .present import portable
from .scope import Scope
from .trail import Access, Accesses

# A kind, a name and a state.
Finding = tuple[int, str, Any]

_SOME_FILE = 0, 0, 0, None


class Account:
    """The facts of one task, by what becomes of them."""

    def __init__(self) -> None:
        # What it found, and its process may have kept.
        self.found: list[Finding] = []
        # What it read and then changed. That concerns only later tasks.
        self.consumed: list[Finding] = []
        # What concerns no other task.
        self.own: list[Finding] = []
        # All that it changed, also in passing.
        self.left: dict[str, PathState] = {}


class Accountant:
    """Makes the accounts of one process's tasks. It remembers their temporary files, which count for none of them."""

    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        # The temporary files and folders that tasks have left behind.
        self._temporary: set[str] = set()

    def account(self, accesses: Accesses, places: Collection[str], named: Callable[[], Collection[str]]) -> Account:
        """Return the facts of a task's accesses.

        `places` are the project's and the working folder. `named` gives the paths in the call and its result.
        """
        account = Account()
        passing = self._passing(accesses, places, named)
        for path, access, found, left in _with_logs_in_databases(accesses):
            if passing and (path in passing or not passing.isdisjoint(folders_above(path))):
                # Another task may have listed the folder while this was in it.
                if path in passing and not self._is_temporary(path, places):
                    account.left[path] = left
                continue
            if path.startswith(self._scope.scratch):
                self._enter_copy(account, path, access, found)
            elif access & Access.REPLACES or (access & Access.CHANGES and access & Access.CHANGED):
                self._enter_change(account, path, access, found, left, named)
                account.own += _rights_left(path, access, left, accesses.rights.get(path))
            elif not access & Access.APPEND and (found is not None or access != Access.MENTION or path in named()):
                self._enter_look(account, path, access, found)
                # Each import asks about its source.
                if (rights := accesses.rights.get(path)) is not None and (access & Access.PROBE or path[-3:] != ".py"):
                    account.found.append(_of_rights(path, access, rights))
        removed = {path for path, left in account.left.items() if left is None}
        has_removed = any(name in removed for _, name, _ in account.own)
        if has_removed and not _has_looked_before_changing(accesses, account.left):
            account.own.append((Kind.HEEDLESS, "", None))
        for folder, pattern, names in accesses.listings:
            if folder in passing or folder in removed or not passing.isdisjoint(folders_above(folder)):
                continue
            if not folder.startswith(self._scope.scratch):
                account.found.append((Kind.LISTED, folder, (pattern, names)))
            elif original := self._original(folder):
                account.found.append((Kind.OF_A_COPY, original, (Kind.LISTED, (pattern, ()))))
        return account

    def note_private(self, path: str, places: Collection[str]) -> None:
        """Note a new file or folder that only its owner can use. Among temporary files, it counts for no task."""
        if self._is_temporary(path, places):
            self._temporary.add(path)

    def of_source(self, path: str) -> Finding:
        """Return the fact that a shipped module was read. A worker runs the text that was sent, and not the file."""
        text, path = finder.sources[path], os.path.realpath(path)
        state = len(text), 0, 0, digest_of_bytes(text)
        original = self._original(path) if path.startswith(self._scope.scratch) else ""
        return (Kind.OF_A_COPY, original, (Kind.READ, state)) if original else (Kind.READ, path, state)

    def _passing(self, accesses: Accesses, places: Collection[str], named: Callable[[], Collection[str]]) -> set[str]:
        """Return the temporary files and folders, and the other folders that the task has made and removed."""
        passing = set()
        for path, access, found, left in accesses.paths:
            if found is not None or not access & (Access.PRIVATE | Access.MAKE):
                continue
            if left is None:
                passing.add(path)
            elif access & Access.PRIVATE:
                self.note_private(path, places)
        if self._temporary and accesses.paths:
            self._temporary.difference_update(place for path in named() for place in (path, *folders_above(path)))
            used = (place for path, *_ in accesses.paths for place in (path, *folders_above(path)))
            passing.update(self._temporary.intersection(used))
        return passing

    def _is_temporary(self, path: str, places: Collection[str]) -> bool:
        folder = self._scope.temporary
        within = [place + os.sep for place in places if not folder.startswith(place + os.sep)]
        return path.startswith(folder) and not path.startswith(tuple(within))

    def _enter_look(self, account: Account, path: str, access: int, found: PathState) -> None:
        """Enter a path that the task did not change, with as much of its state as the task has learned."""
        is_source = path.endswith(".py")
        if access & (Access.READ | Access.UPDATE | Access.MENTION):
            # If it changed meanwhile, nobody knows what the task got, and no state is equal to this one.
            is_unclear = access & Access.CHANGED and is_file(found)
            finding = Kind.READ, path, (found[0], 0, 0, None) if is_unclear else found
            (account.own if is_source and _is_shipped(path) else account.found).append(finding)
        elif found == FOLDER and _is_searched_for_modules(path):
            pass  # Each import asks about it, and another machine has it elsewhere.
        elif access & Access.ASK and not is_source:
            account.found.append((Kind.ASKED, path, found))
        elif not (is_source and _is_shipped(path)):
            account.found.append((Kind.EXISTS, path, presence(found)))

    def _enter_change(
        self,
        account: Account,
        path: str,
        access: int,
        found: PathState,
        left: PathState,
        named: Callable[[], Collection[str]],
    ) -> None:
        """Enter a path that the task has written, appended to or removed."""
        account.left[path] = left
        has_read = access & (Access.READ | Access.UPDATE)
        if has_read and is_file(found):
            account.consumed.append((Kind.READ, path, found))
        is_only_appended = access & Access.APPEND and not has_read and not access & Access.REPLACES
        if is_only_appended:
            if path in named():
                account.own.append((Kind.GROWING, path, presence(left)))
        elif access & Access.HELD:  # Later tasks write to it unseen, as to a log.
            account.own.append((Kind.GROWING, path, presence(left)))
        elif found is None and left is None and access & ~(Access.REMOVE | Access.ASK | Access.PROBE | Access.RIGHTS):
            # It came and went. But a database's log would have been read, had it been there.
            if access & Access.UPDATE:
                account.found.append((Kind.EXISTS, path, None))
        else:
            account.own.append((Kind.UPDATED if has_read or access & Access.APPEND else Kind.WROTE, path, left))
            if left == FOLDER:
                account.own.append((Kind.MADE, path, left))

    def _enter_copy(self, account: Account, path: str, access: int, found: PathState) -> None:
        """Enter the use of a copy that came with the user's code, which stands for the client's file."""
        if is_file(found) and not access & Access.CHANGED and not _is_shipped(path):
            original = self._original(path)
            if original and access & (Access.READ | Access.UPDATE | Access.MENTION):
                account.found.append((Kind.OF_A_COPY, original, (Kind.READ, portable(path, found))))

    def _original(self, copy: str) -> str:
        """Return the client's path of which this is a copy, or nothing."""
        original = os.sep + copy[len(self._scope.scratch) :].partition(os.sep)[2]
        return original if original != os.sep and copy in map(os.path.realpath, candidates(original)) else ""


def _has_looked_before_changing(accesses: Accesses, changed: Collection[str]) -> bool:
    """Return whether a task may have gone by something that it changed. No fact says how it found that."""
    return any(
        access & Access.LOOKS and found != FOLDER for path, access, found, _ in accesses.paths if path in changed
    )


def _with_logs_in_databases(accesses: Accesses) -> Iterator[tuple[str, int, PathState, PathState]]:
    """Take a write to SQLite's log, while that stays open, for one to the database. It moves there on closing."""
    writing = Access.CHANGED | Access.HELD
    logs = {path for path, access, _, _ in accesses.paths if access & writing == writing and path.endswith("-wal")}
    for path, access, found, left in accesses.paths:
        if path not in logs:
            yield path, access | writing if logs and f"{path}-wal" in logs else access, found, left


def _is_searched_for_modules(folder: str) -> bool:
    return any(_real(entry) == folder for entry in list(sys.path_importer_cache) if os.path.isabs(entry))


_real = functools.cache(os.path.realpath)


def _of_rights(path: str, access: int, rights: int) -> Finding:
    return Kind.RIGHTS, path, rights | WITH_WRITING if access & Access.RIGHTS else rights


def _rights_left(path: str, access: int, left: PathState, found: int | None) -> Iterator[Finding]:
    """Yield the rights to an output, unless they are the usual ones and the task has not found others."""
    if is_file(left) and (rights := rights_of(path)) is not None and {rights, found} - {USUAL_RIGHTS, None}:
        yield _of_rights(path, access, rights)


def _is_shipped(path: str) -> bool:
    """Return whether this is Python source that came from the client, and so counts in the keys of tasks."""
    return path in finder.sources


def presence(state: PathState) -> PathState:
    """Return as much of a state as a task learns by asking only whether something is there."""
    return _SOME_FILE if is_file(state) else state


def is_data(finding: Finding) -> bool:
    """Return whether a user may well edit what was found."""
    kind, _, state = finding
    return kind == Kind.LISTED or (kind in (Kind.READ, Kind.ASKED) and is_file(state))

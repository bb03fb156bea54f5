"""Decides for each fact whether the client can check it on a resume, or only a worker.

A worker on another machine may share some folders with the client and have its own `/scratch`, variables and packages.
Checking at the client is far cheaper, but is right only where both see the same thing.
"""

import os
import sys
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ...protocol.facts import KINDS_OF_ENVIRONMENT, KINDS_OF_PATH, KINDS_OF_SOFTWARE, BatchUsage, Fact, Kind
from ...system.file_states import FolderIdentity, folders_above, identity_of, names_in
from ...system.foreign_paths import to_windows
from ...worker.child.watching.present import look_at
from .places import ON_A_WORKER, Places, variables_of, working_folder_of


class Kinship(NamedTuple):
    """What a run's workers take from the client, so that it will also be the same in a later run."""

    # They start from the client's environment: its variables and its Python.
    environment: bool
    # They get the client's versions of packages; or they get those of a list.
    matched_packages: bool
    listed_packages: bool
    # They first run the user's `setup` lines, which can set any variable.
    has_setup: bool = False
    # Some work in a copy of the project, and must be sent the files that their tasks' dependencies have left.
    has_copies: bool = False


class Vantage:
    """Spells the facts of one batch as the journal stores them."""

    def __init__(self, places: Places, kinship: Kinship, usage: BatchUsage, environment: object) -> None:
        self._places, self._kinship, self._usage, self._environment = places, kinship, usage, environment
        self._is_shared: dict[str, bool] = {}

    def name_of(self, path: str) -> str:
        if (at_home := self._usage.at_home(path)) != path or self._usage.folders is None:
            return self._places.stored(at_home)
        parent = path.rpartition("/")[0]
        if parent not in self._is_shared:
            self._is_shared[parent] = _client_has(path, self._usage.folders)
        return self._places.stored(to_windows(path)) if self._is_shared[parent] else ON_A_WORKER + path

    def spellings_of(self, named: Sequence[str]) -> list[str]:
        """Return the stored names of paths in a call's arguments. Some of what lies below one may be on a worker."""
        names = [self._places.stored(self._usage.at_home(path)) for path in named]
        return names + [ON_A_WORKER + path for path in named] if self._usage.folders is not None else names

    def stored(self, fact: Fact) -> Fact:
        kind, name, state, function = fact
        if kind == Kind.OF_A_COPY:
            return self._of_a_copy(to_windows(name), state, function)
        if kind in KINDS_OF_PATH:
            return kind, self.name_of(name), state, function
        if kind == Kind.WORKING_FOLDER:
            state = self._usage.at_home(state)
            # Any other is the worker's own, which the client's does not move.
            is_the_clients = state == working_folder_of(self._environment)
            return (kind, name, self._places.stored(state), 0) if is_the_clients else _NOTHING
        if kind in KINDS_OF_ENVIRONMENT:
            return self._of_the_environment(kind, name, state)
        return fact

    def _of_a_copy(self, path: str, finding: tuple[int, Any], function: int) -> Fact:
        kind, state = finding
        if kind == Kind.LISTED:  # The copy may hold only some of the files.
            state = state[0], names_in(path, state[0])
        return kind, self._places.stored(path), state, function

    def _of_the_environment(self, kind: int, name: str, state: Any) -> Fact:
        kinship = self._kinship
        if kind not in KINDS_OF_SOFTWARE:
            follows = kinship.environment
        elif os.path.isabs(name):  # It belongs to another Python, which the task has started.
            follows = self._usage.folders is None
        else:
            has_our_python = kinship.environment and self._usage.prefix == sys.prefix and not kinship.listed_packages
            follows = kinship.matched_packages or has_our_python
        if follows and look_at(kind, name, state, variables_of(self._environment)) == state:
            return kind, name, self._places.stored(state) if kind == Kind.PROGRAM else state, 0
        if kind == Kind.PROGRAM and state.startswith(("/usr/bin/", "/bin/")):
            return _NOTHING  # The system's own programs are not worth a question to a worker.
        return kind, ON_A_WORKER + name, state, 0


# It takes the place of a fact that does not count, so that the positions in a log stay.
_NOTHING: Fact = Kind.NOTHING, "", None, 0


def _client_has(path: str, folders: Mapping[str, FolderIdentity]) -> bool:
    nearest = next((folder for folder in folders_above(path) if folder in folders), os.sep)
    theirs, ours = folders.get(nearest), identity_of(nearest)
    if not theirs or not ours:
        return False
    # The client may be the machine that serves the network's folder.
    return theirs == ours or (not theirs[0] and theirs[2] == ours[2])

"""Translates between real paths and the names by which a journal stores them.

A path in the project's folder is stored relative to that folder, so that it means the same after the project has moved.
A path that only a worker can see is marked, so that the client never checks a file of its own in its place.
"""

import os
import pickle
from collections.abc import Mapping

from ...keys.project import Project
from ...packing.native.standins import CallOnArrival
from ...packing.paths import load_moved
from ...protocol.batches import encode
from ...protocol.cells import Cell
from ...work.environment import WorkerEnvironment

# A stored name starts with the first for a path in the project's folder, and with the second for anything that
# only a worker can look at.
IN_PROJECT, ON_A_WORKER = "@", "!"


class Places:
    """Translates between absolute paths and stored names. `root` is the project's folder."""

    def __init__(self, root: str) -> None:
        self.root, self._project = root, Project(root)

    def stored(self, path: str) -> str:
        below = self._project.below(path)
        return path if below is None else IN_PROJECT + below

    def actual(self, name: str) -> str:
        return self.root + name[1:] if name.startswith(IN_PROJECT) else name.removeprefix(ON_A_WORKER)


def shown(name: str) -> str:
    """Return a stored name as the user would write it."""
    return name.removeprefix(ON_A_WORKER).removeprefix(IN_PROJECT + os.sep).removeprefix(IN_PROJECT) or os.curdir


def working_folder_of(environment: object) -> str:
    """Return the client's working folder at the call."""
    assert isinstance(environment, WorkerEnvironment)
    return os.path.realpath(pickle.loads(environment.surroundings).folder or os.curdir)


def variables_of(environment: object) -> Mapping[str, str]:
    """Return the variables that a task would have on a worker which takes after the client."""
    assert isinstance(environment, WorkerEnvironment)
    return {**(pickle.loads(environment.surroundings).environ or os.environ), **environment.env}


def with_moved_paths(cell: Cell, old_root: str, new_root: str) -> Cell:
    """Return a cell whose `Path`s lead to the project's new place, or None if it has blobs."""
    pieces, buffers, externals = cell if type(cell) is tuple else ([cell], (), ())
    if buffers or any(type(piece) is str for piece in pieces):
        return None
    return (encode(CallOnArrival(load_moved, b"".join(pieces), old_root, new_root)),), (), externals

"""How a journal spells a file's path, so that it means the same after the project or the working folder has moved."""

import os
import pickle

from ..keys.project import Project
from ..packing.native.standins import CallOnArrival
from ..packing.paths import load_moved
from ..protocol.batches import encode
from ..protocol.cells import Cell
from ..work.setting import Setting

_IN_PROJECT, _IN_WORKING_FOLDER = "@", os.curdir + os.sep


class Places:
    def __init__(self, root: str) -> None:
        self.root, self._project = root, Project(root)

    def stored(self, path: str, start: str, working_folder: str) -> str:
        """A relative `path` begins at `start`."""
        if not os.path.isabs(path):
            if start == working_folder:
                return _IN_WORKING_FOLDER + path
            path = os.path.normpath(os.path.join(start, path))
        return path if (below := self._project.below(path)) is None else _IN_PROJECT + below

    def actual(self, stored: str, working_folder: str) -> str:
        if is_in_project(stored):
            return self.root + stored[1:]
        return working_folder + stored[1:] if stored.startswith(_IN_WORKING_FOLDER) else stored


def is_in_project(stored: str) -> bool:
    return stored.startswith(_IN_PROJECT)


def shown(stored: str) -> str:
    return stored[2:] if stored.startswith((_IN_PROJECT + os.sep, _IN_WORKING_FOLDER)) else stored


def working_folder_of(setting: object) -> str:
    """The client's, at the call."""
    assert isinstance(setting, Setting)
    return str(pickle.loads(setting.surroundings).folder or os.path.realpath(os.curdir))


def with_moved_paths(cell: Cell, old_root: str, new_root: str) -> Cell:
    """A cell whose `Path`s lead to the project's new place; or None if it has blobs."""
    pieces, buffers, externals = cell if type(cell) is tuple else ([cell], (), ())
    if buffers or any(type(piece) is str for piece in pieces):
        return None
    return (encode(CallOnArrival(load_moved, b"".join(pieces), old_root, new_root)),), (), externals

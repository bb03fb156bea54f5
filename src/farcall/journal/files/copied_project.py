"""Finds the outputs that would lead a task in a copy of a project back to the original.

A task may write an absolute path into an input deck, or make a link. After the project is copied, such an output is
unchanged, yet a task that reads it would go on to read the original's files. So it must be made again for that reader.

To know, every output has to be searched. The answers are kept in a file beside the journal, so that an output is read
once and not at every resume. That file is only a cache: it may be missing or damaged.
"""

import contextlib
import mmap
import os
import pickle
from collections.abc import Iterable

from ...protocol.batches import encode
from ...system.file_states import PathState, is_file, state_of, time_to_settle
from ...system.files import publish
from ..database import Database
from .places import Places

_CACHE = "searched"


class CopiedProject:
    """Searches outputs for the folder in which they were made. The thread of lookups asks, and the writer's saves."""

    def __init__(self, database: Database) -> None:
        self._file, self._places = database.values / _CACHE, Places(database.root)
        # By the project's folder as a record has it: its real path if it still exists beside this one, or else None.
        self._originals: dict[str, str | None] = {}
        # By an original's folder and an output's name: the state in which it was searched, and whether it leads back.
        self._searched: dict[tuple[str, str], tuple[PathState, bool]] | None = None
        self._has_unsaved = False

    def look_afresh(self) -> None:
        """Begin a round of lookups, in which each recorded folder is looked at once."""
        self._originals.clear()

    def leading_back(self, root: str, outputs: Iterable[str]) -> set[str]:
        """Return those of the outputs, made while the project was at `root`, that hold a path in that folder."""
        if root == self._places.root:
            return set()
        if root not in self._originals:
            is_another = os.path.isdir(root) and not os.path.samefile(root, self._places.root)
            self._originals[root] = os.path.realpath(root) if is_another else None
        if (original := self._originals[root]) is None:
            return set()
        return {name for name in outputs if self._leads_to(original, name)}

    def save(self) -> None:
        """Write the cache, if there are new answers."""
        if self._has_unsaved and self._searched:
            self._has_unsaved = False
            with contextlib.suppress(OSError):
                publish(self._file, [encode(self._searched.copy())])
                self._file.chmod(0o600)

    def _leads_to(self, folder: str, name: str) -> bool:
        path, start = self._places.actual(name), os.path.join(folder, "")
        state = state_of(path)
        if not is_file(state):
            return type(state) is str and os.path.join(state, "").startswith(start)
        if not state[0]:  # An empty file cannot be mapped.
            return False
        if self._searched is None:
            self._searched = self._load()
        searched_in, answer = self._searched.get((folder, name), (None, False))
        if searched_in == state:
            return answer
        is_settled = not time_to_settle(state)
        try:
            answer = _holds_text(path, start)
        except (OSError, ValueError):
            return False
        if is_settled:
            self._searched[folder, name], self._has_unsaved = (state, answer), True
        return answer

    def _load(self) -> dict[tuple[str, str], tuple[PathState, bool]]:
        try:
            return {key: (state, answer) for key, (state, answer) in pickle.loads(self._file.read_bytes()).items()}
        except Exception:  # It is missing, or damaged in any way.
            return {}


def _holds_text(path: str, text: str) -> bool:
    """Return whether this is a file of text, and has `text` in it."""
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return b"\0" not in content[:4096] and content.find(os.fsencode(text)) >= 0

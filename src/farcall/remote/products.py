"""Knows what tasks have made, and carries over to one machine that a task on the other has removed an output."""

import contextlib
import os
from collections.abc import Callable, Collection, Mapping

from ..journal.merging.project import RecordedFiles
from ..system.file_states import FOLDER, folders_above, is_file, paths_below, state_of
from ..system.files import remove
from .transfer import FileEntry, FileOffer, FileRole, entry_at, entry_without_content, some_of


class Products:
    """The files that tasks have made, as a journal knows them just after a merge."""

    def __init__(self, recorded: RecordedFiles) -> None:
        self._recorded = recorded

    def without_removed(self, offers: Mapping[str, FileOffer], place: Callable[[str], str]) -> dict[str, FileOffer]:
        """Return the offers, but for those of outputs that a task has removed since."""
        outputs = (name for name, offer in offers.items() if offer.role is FileRole.OUTPUT)
        removed = (name for name in outputs if place(name) in self._recorded.removed)
        outdated = {name for name in removed if self.is_as_left(place(name), offers[name].entry)}
        return {name: offer for name, offer in offers.items() if name not in outdated}

    def to_remove(self, inputs: Collection[str]) -> list[str]:
        """Return the paths that are gone on the other machine, and still are as a task has left them on this one."""
        recorded = self._recorded
        paths = (path for path, is_elsewhere in recorded.removed.items() if is_elsewhere and path not in inputs)
        return [path for path in paths if (entry := entry_at(path, recorded.digests)) and self.is_as_left(path, entry)]

    def mixed_folders(self, equal: Collection[str], theirs: Collection[str]) -> list[str]:
        """Return those of the `equal` paths that are folders which a task has made elsewhere, and that hold more here.

        The task may count on its folder being new. `theirs` are the paths that the other machine has.
        """
        made = (path for path in equal if self._recorded.outputs.get(path) and state_of(path) == FOLDER)
        known = {*theirs, *(folder for path in theirs for folder in folders_above(path))}
        return [folder for folder in made if any(path not in known for path, _ in paths_below(folder))]

    def is_as_left(self, path: str, entry: FileEntry) -> bool:
        """Say whether a task has ever left this at the path."""
        for state in self._recorded.left_at(path):
            if not is_file(state):
                if entry == entry_without_content(state):
                    return True
            elif (state[2] and state[:3] == entry.stamp) or (state[3] and state[3].hex() == entry.content):
                return True
        return False


def mixed_warning(folders: list[str], where: str) -> str:
    return f"Files from before lie in {some_of(folders)} {where}. The task that made such a folder will run again."


def remove_outputs(paths: Collection[str]) -> None:
    """Remove these files and links, and those of these folders that are then empty."""
    for path in sorted(paths, reverse=True):
        if os.path.isdir(path) and not os.path.islink(path):
            with contextlib.suppress(OSError):
                os.rmdir(path)
        else:
            remove(path)

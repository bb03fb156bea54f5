"""Carries over to one machine that a task on the other has removed an output, as when it writes a folder anew."""

import contextlib
import os
from collections.abc import Collection, Mapping

from ..journal.merging.project import RecordedFiles
from ..system.file_states import is_file
from ..system.files import remove
from .transfer import FileEntry, FileOffer, FileRole, entry_at, entry_without_content


class Removals:
    """The outputs that tasks have removed, as a journal knows them just after a merge."""

    def __init__(self, recorded: RecordedFiles) -> None:
        self._recorded = recorded

    def covers(self, path: str, offer: FileOffer) -> bool:
        """Say whether this is the offer of an output that has been removed since."""
        return offer.role is FileRole.OUTPUT and self._was_an_output(path, offer.entry)

    def due(self, inputs: Collection[str]) -> list[str]:
        """Return the paths that are gone on the other machine, and still are as a task has left them on this one."""
        recorded = self._recorded
        paths = (path for path in recorded.earlier if recorded.removed[path] and path not in inputs)
        entries: Mapping[str, FileEntry | None] = {path: entry_at(path, recorded.digests) for path in paths}
        return [path for path, entry in entries.items() if entry and self._was_an_output(path, entry)]

    def _was_an_output(self, path: str, entry: FileEntry) -> bool:
        for state in self._recorded.earlier.get(path, ()):
            if not is_file(state):
                if entry == entry_without_content(state):
                    return True
            elif (
                digest := state[3] or self._recorded.digests.get((path, state[:3]))
            ) and digest.hex() == entry.content:
                return True
        return False


def remove_outputs(paths: Collection[str]) -> None:
    """Remove these files and links, and those of these folders that are then empty."""
    for path in sorted(paths, reverse=True):
        if os.path.isdir(path) and not os.path.islink(path):
            with contextlib.suppress(OSError):
                os.rmdir(path)
        else:
            remove(path)

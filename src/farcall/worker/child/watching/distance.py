"""Adds to a worker's facts what a client needs that may not see the same files."""

import os
from collections.abc import Iterable

from ....packing.copied_paths import is_in_copy
from ....protocol.facts import Kind
from ....system.file_states import FolderIdentity, PathState, folders_above, identity_of
from .account import Finding
from .present import portable


class DistantClient:
    """Stands for a client on another machine, or in another container."""

    def __init__(self) -> None:
        self._portable: dict[tuple[str, PathState], PathState] = {}

    def with_digest(self, finding: Finding) -> Finding:
        """Add a digest for a file on this machine's own disk. The client makes those of the files that it can reach."""
        kind, path, state = finding
        if kind not in (Kind.READ, Kind.WROTE, Kind.UPDATED) or is_in_copy(path):
            return finding
        if (path, state) not in self._portable:
            identity = identity_of(os.path.dirname(path))
            self._portable[path, state] = portable(path, state) if identity and identity[0] else state
        return kind, path, self._portable[path, state]

    def folders_of(self, paths: Iterable[str]) -> dict[str, FolderIdentity]:
        """Return the nearest folder that exists above each path, so that the client can tell if it has that too."""
        folders = {}
        for parent in set(map(os.path.dirname, paths)):
            for folder in (parent, *folders_above(parent), os.sep):
                if identity := identity_of(folder):
                    folders[folder] = identity
                    break
        return folders

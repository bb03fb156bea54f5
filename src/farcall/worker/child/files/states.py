"""Turns the paths that a task used into what a journal records of them."""

import os

from ....packing.relocation import candidates
from ....protocol.files import Kind, Seen
from ....shipping.origins import is_recorded_file
from ....system.file_states import (
    FileDigests,
    Rationed,
    Stamp,
    is_folder,
    is_settled,
    stamp_of,
    tree_digest,
    tree_of,
    tree_stamp,
)

_LEFT_TO_THE_CLIENT = 64 << 10


class States:
    """`scratch` is the worker's folder, which holds blobs and the copies of the user's files."""

    def __init__(self, scratch: str, project: str) -> None:
        self._scratch, self._project = os.path.join(os.path.abspath(scratch), ""), project
        self.folder = ""
        self.digests = FileDigests()
        self._trees: Rationed[dict[str, Stamp] | None] = Rationed()
        # Those of the task's paths that it spelled relative to `folder`.
        self.relative: dict[str, str] = {}

    def absolute(self, spelled: str) -> str:
        path = os.path.join(self.folder, spelled)
        # What lies above a link is not what its name suggests.
        path = os.path.realpath(path) if os.pardir in path.split(os.sep) else os.path.normpath(path)
        if not os.path.isabs(spelled):
            self.relative[path] = spelled if os.pardir in spelled else os.path.normpath(spelled)
        return path

    def is_the_users(self, path: str) -> bool:
        if path.startswith(self._scratch):
            return self._original(path) != path
        return not (path.endswith(".py") and is_recorded_file(path))

    def holds_the_work(self, folder: str) -> bool:
        """The working folder, the project's, and those above them hold much besides a task's input."""
        start = os.path.join(folder, "")
        return any(os.path.join(place, "").startswith(start) for place in (self.folder, self._project, self._scratch))

    def recorded_path(self, path: str) -> str:
        head = path
        while self.relative and head not in self.relative and head != (head := os.path.dirname(head)):
            pass
        if head in self.relative and (head == path or head != self.folder):
            return self.relative[head] + path[len(head) :]
        return self._original(path) if path.startswith(self._scratch) else path

    def here(self, recorded: str) -> str:
        return candidates(os.path.join(self.folder, recorded))[0]

    def seen(self, kind: Kind, path: str, stamp: Stamp | None, *, in_full: bool = False) -> Seen:
        """The file, which has just been found to have this stamp."""
        name = self.recorded_path(path)
        if stamp is None or is_folder(stamp):
            return Seen(int(kind), name, stamp and (-1, 0, 0), None)
        is_sure = is_settled(stamp) and not path.startswith(self._scratch)
        if kind is Kind.LOG or (is_sure and stamp[0] < _LEFT_TO_THE_CLIENT and not in_full):
            return Seen(int(kind), name, stamp, None)
        digest = self.digests.of(path, stamp)
        # A stamp that a change might leave as it is must never vouch for the content.
        return Seen(int(kind), name, stamp if is_sure or not digest else (stamp[0], 0, 0), digest)

    def tree(self, folder: str) -> dict[str, Stamp] | None:
        """Many quick tasks may be given one large folder."""
        return self._trees.get((folder, stamp_of(folder)), lambda: tree_of(folder))

    def seen_tree(self, folder: str, files: dict[str, Stamp]) -> Seen:
        stamp = tree_stamp(files)
        digest = self.digests.of(folder, stamp, lambda *_: tree_digest(folder, files, self.digests.of))
        return Seen(int(Kind.TREE), self.recorded_path(folder), stamp if is_settled(stamp) else (-1, 0, 0), digest)

    def _original(self, path: str) -> str:
        """The client's path of a copy."""
        original = os.sep + path[len(self._scratch) :].partition(os.sep)[2]
        return original if original != os.sep and path in candidates(original) else path

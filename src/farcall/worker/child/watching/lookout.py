"""Tells the agent on a host of `ssh://` what a task is about to do in its copy of the project.

The agent first makes that part of the copy as it is at home. What it cannot, it refuses, and the task then fails by
name, whatever it has made of the missing file.
"""

import mmap
import os
import struct

from ....packing import copied_paths
from ....packing.inspection.ownership import is_installed
from ....protocol.pipes import ROW
from ..agent_line import AgentLine

# The number of the batch, and the first refusal that the child has not taken.
_BATCH, _REFUSAL = struct.Struct("q"), slice(8, 4096)


class Lookout:
    """A lookout hears from a view, in the child or in its watcher, and keeps refusals where both can see them."""

    def __init__(self, line: AgentLine, *, is_alone: bool) -> None:
        """Unless it `is_alone` in its copy, another may change that at any time, and the agent must hear of all."""
        self._is_alone = is_alone
        self._line, self._lines = line, {os.getpid(): line}
        self._shared = mmap.mmap(-1, _REFUSAL.stop)
        # What the agent has been told since the batch began, and needs not hear again until a name comes or goes.
        self._told: set[tuple[object, ...]] = set()
        self._told_in = 0
        self.has_a_view = False

    def before(self, access: int, spelled: str, follows: bool = True, *, changes: bool = False) -> None:
        if path := self._in_copy(spelled):
            self._tell("before", access, path, follows, int(self._line.status[ROW]) if changes else 0, changes=changes)
        elif _may_be_meant_for_home(spelled):
            self._tell("before_own_path", access, spelled, follows)

    def before_inspection(self, spelled: str, *, opens: bool) -> None:
        if path := self._in_copy(spelled):
            self._tell("before_inspection", path, opens)

    def before_listing(self, spelled: str) -> None:
        if path := self._in_copy(spelled):
            self._tell("before_listing", path)

    def before_locking(self, spelled: str) -> None:
        if path := self._in_copy(spelled):
            self._tell("before_locking", path, changes=True)

    def go_blind(self) -> None:
        """Say that the task may use files unseen from now on."""
        self._tell("go_blind")

    def use_a_view(self, *, sees_all: bool) -> None:
        self.has_a_view = True
        if sees_all:
            self._line.ask("see_all")

    def begin(self) -> None:
        _BATCH.pack_into(self._shared, 0, _BATCH.unpack_from(self._shared)[0] + 1)

    def take_refusal(self) -> str:
        if not self._shared[_REFUSAL.start]:
            return ""
        text, self._shared[_REFUSAL.start] = self._shared[_REFUSAL].partition(b"\0")[0], 0
        return os.fsdecode(text)

    def _in_copy(self, spelled: str) -> str:
        """Return the client's path for one that leads into the copy, and else nothing."""
        if not copied_paths.is_in_copy(spelled) and not is_installed(spelled):
            spelled = os.path.realpath(spelled)
        return copied_paths.at_home(spelled) if copied_paths.is_in_copy(spelled) else ""

    def _tell(self, *request: object, changes: bool = False) -> None:
        if self._told_in != (batch := _BATCH.unpack_from(self._shared)[0]):
            self._told_in, self._told = batch, set()
        if request in self._told and self._is_alone and not changes:
            return
        try:
            if (pid := os.getpid()) not in self._lines:
                self._lines[pid] = AgentLine(self._line.address, self._line.status, copied_paths.root)
            self._lines[pid].transfer(*request)
            if changes:
                self._told.clear()
            else:
                self._told.add(request)
        except Exception as error:
            self._told.clear()
            if not self._shared[_REFUSAL.start]:
                room = _REFUSAL.stop - _REFUSAL.start
                self._shared[_REFUSAL] = os.fsencode(str(error) or repr(error))[:room].ljust(room, b"\0")


def _may_be_meant_for_home(path: str) -> bool:
    """Return whether this is a whole path of the client's project. Python itself looks there for a frame's source."""
    if not copied_paths.is_in_project(path) or path.endswith(".py") or is_installed(path):
        return False
    return not any(part in path.removeprefix(copied_paths.project) for part in ("/.", "/__pycache__"))

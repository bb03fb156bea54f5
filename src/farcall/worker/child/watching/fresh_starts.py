"""Decides when a long task should get a new process, so that its result does not depend on other tasks' files.

A process may keep anything that it has read, so a result depends on all that its process read before. For a long task,
a new process costs less than running it again after an unrelated file has changed.
"""

import sys
from collections.abc import Hashable

from ....packing import copied_paths, residents
from ....protocol.facts import Watching
from .account import Finding, is_data

# Tasks that take about 5 s, or more, are worth a new process.
LONG_SECONDS = 4.0
# What starting again costs: seconds for each module that is imported, and for each byte that is read.
_FOR_A_MODULE, _FOR_A_BYTE = 0.001, 5e-9
# The most seconds to spend on a task whose length is not known yet.
_ON_THE_CHANCE = 2.0


class FreshStarts:
    """Remembers the data that this process's tasks have read. What its set-up has read, any process would."""

    def __init__(self) -> None:
        # By function, and by whether its calls named them: the paths, with their sizes.
        self._read: dict[tuple[Hashable, bool], dict[str, int]] = {}
        self.has_run_an_initializer = False

    def note(self, finding: Finding, function: Hashable, *, is_named: bool) -> None:
        if is_data(finding):
            _, path, state = finding
            self._read.setdefault((function, is_named), {})[copied_paths.at_home(path)] = (
                state[0] if type(state[0]) is int else 0
            )

    def is_due(self, watching: Watching, function: Hashable) -> bool:
        """Return whether to leave a batch of this function to a new process."""
        if not self._read or (watching.seconds is not None and watching.seconds < LONG_SECONDS):
            return False
        # These are promised to run once for each worker.
        if self.has_run_an_initializer or residents.has_built_any():
            return False
        # Only a second task in one process shows how long tasks take without what the first has to set up.
        harmless = [(function, True), (function, False)] if watching.seconds is None else [(function, True)]
        others = [paths for key, paths in self._read.items() if key not in harmless]
        if all(path in watching.common for paths in others for path in paths):
            return False
        shared_bytes = sum(paths.get(path, 0) for paths in others for path in watching.common)
        cost = len(sys.modules) * _FOR_A_MODULE + shared_bytes * _FOR_A_BYTE
        return cost <= (_ON_THE_CHANCE if watching.seconds is None else watching.seconds / 2)

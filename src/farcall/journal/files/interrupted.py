"""Judges the files of a task that was interrupted, and is to go on from its checkpoint.

The task went on writing after the checkpoint, and nobody has seen what it left. So time decides: a change is its own if
it was made before the task *stopped*, and any later one is somebody else's. Times are in nanoseconds.
"""

import os
import time
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from ...protocol.facts import KINDS_OF_PATH, KINDS_OF_UNFINISHED, Fact, Kind, Use
from ...system.file_states import changed_at, folders_above, is_file, names_in, state_of
from ...work.nodes import Node
from ..database import Database
from .changes import ChangedFact, Changes
from .checked_log import CheckedLog
from .contents import FileContents
from .leavings import Leavings
from .logs import load_log
from .places import ON_A_WORKER, Places, shown


class CheckpointVerdict(NamedTuple):
    """A verdict says why a checkpoint no longer holds, or else which files must stay as they are until it is used."""

    finding: str
    paths: Sequence[str] = ()


class InterruptedTasks:
    """Says whether something else has changed what a checkpoint rests on. It keeps no state, so any thread may ask.

    `sent` has the names of the files of which this run's workers have copies that do not change.
    """

    def __init__(self, database: Database, contents: FileContents, sent: Collection[str]) -> None:
        self._database, self._contents, self._sent = database, contents, sent
        self._places = Places(database.root)

    def changed_output(self, uses: Sequence[Use], stopped: int, *, is_a_copy: bool = False) -> str:
        """Return which of the task's outputs has changed since it stopped, as the end of a sentence; or nothing.

        In a copy of the project all inodes are new, so the time of the content and the journal must vouch for a file.
        """
        runs = {self._database.run, *(run for use in uses for run in use.runs)}
        leavings, outputs = Leavings(self._database), _outputs(uses)
        for name, (kind, then) in outputs.items():
            now = state_of(path := self._places.actual(name))
            if is_a_copy and is_file(now):
                is_own = now[1] <= stopped and not runs.isdisjoint(leavings.last_run_that_changed(name) or ())
            else:
                is_own = _last_change(path) <= stopped
            if is_own or self._contents.is_unchanged(name, path, then, now):
                continue
            # Tasks may share a file that they change in place, such as a database.
            if kind == Kind.BEGUN or runs.isdisjoint(leavings.runs_that_changed_since(name, stopped)):
                return f"{shown(name)} {'is missing' if now is None else 'has changed since the task stopped'}"
        return ""

    def judge(self, uses: Sequence[Use], stopped: int, node: Node) -> CheckpointVerdict:
        """Judge a checkpoint that is about to be sent. Its inputs must be as the next run would demand."""
        if not node.options.check_files:
            return CheckpointVerdict("")
        if finding := self.changed_output(uses, stopped):
            return CheckpointVerdict(finding)
        written = {name for use in uses for kind, name, _, _ in use.own if kind == Kind.EXISTS}
        changes = _ChangedInputs(self._database, self._contents, {*written, *self._sent}, stopped)
        names = {name for name, (kind, _) in _outputs(uses).items() if kind == Kind.BEGUN}
        for use in uses:
            log = CheckedLog(load_log(self._database, use.log), changes, with_files=True)
            log.check_up_to(use.length, node)
            runs = {self._database.run, *use.runs}
            for change in (*log.found_by(use, node), *log.kept_for(use)):
                if any(map(runs.isdisjoint, change.excuses)):
                    return CheckpointVerdict(change.finding)
            found = (log.facts[at] for at in use.found if at < len(log.facts) and at not in log.changed)
            names.update(fact[1] for fact in found if fact[0] == Kind.READ and changes.counts(fact))
        return CheckpointVerdict("", sorted(map(self._places.actual, names)))


class _ChangedInputs(Changes):
    """Compares the inputs of a task within its own run, where its code and variables stay what they were."""

    def __init__(self, database: Database, contents: FileContents, exempt: Collection[str], stopped: int) -> None:
        leavings = Leavings(database, as_the_next_run=True)
        super().__init__(Places(database.root), contents, leavings, _ask_nobody, has_setup=False)
        self._exempt, self._stopped = exempt, stopped

    def counts(self, fact: Fact) -> bool:
        kind, name, _, _ = fact
        is_for_the_client = kind in KINDS_OF_PATH and not name.startswith(ON_A_WORKER)
        return is_for_the_client and name not in self._exempt

    def prefetch(self, facts: object, node: Node) -> None:
        """No worker is asked, since the batch that waits for this may hold its only slot."""

    def of(self, fact: Fact, node: Node) -> ChangedFact | None:
        if not self.counts(fact):
            return None
        kind, name, state, function = fact
        path = self._places.actual(name)
        # The task itself may have made or removed a name after its checkpoint.
        if kind == Kind.LISTED:
            pattern, then = state
            differing = set(then).symmetric_difference(names_in(path, pattern))
            own = {entry for entry in differing if _last_change(os.path.join(path, entry)) <= self._stopped}
            return super().of((kind, name, (pattern, tuple(sorted(own.symmetric_difference(then)))), function), node)
        if (state is None or kind == Kind.EXISTS) and _last_change(path) <= self._stopped:
            return None
        return super().of(fact, node)


def _ask_nobody(node: Node, facts: Sequence[tuple[int, str, Any]]) -> Sequence[Any]:
    return [state for _, _, state in facts]


def _outputs(uses: Sequence[Use]) -> dict[str, tuple[int, Any]]:
    """Return by name the latest state of each output. It is `BEGUN` if it was so in any attempt."""
    facts = [fact for use in uses for fact in use.own if fact[0] in KINDS_OF_UNFINISHED]
    begun = {name for kind, name, _, _ in facts if kind == Kind.BEGUN}
    return {
        name: (Kind.BEGUN if name in begun else kind, state)
        for kind, name, state, _ in facts
        if not name.startswith(ON_A_WORKER)
    }


def _last_change(path: str) -> int:
    """Return when a path last changed. One that is missing did so no later than the nearest folder above it."""
    return next(filter(None, map(changed_at, (path, *folders_above(path)))), time.time_ns())

"""Stores what workers say that tasks have used, and tells them how to watch the next batch.

All but `FileRecorder.watching` is for the writer's thread.
"""

import collections
import os
from collections.abc import Collection, Mapping, Sequence
from typing import Literal, NamedTuple

from ...protocol.batches import Outcome
from ...protocol.facts import KINDS_OF_OUTPUT, KINDS_OF_PATH, BatchUsage, Fact, Kind, Use, Watching
from ...system.file_states import file_system_in_view, is_file
from ...work.nodes import Node
from ..database import Database
from .checks import may_have_needs
from .contents import FileContents
from .evidence import Evidence
from .leavings import Leavings
from .lengths import TaskLengths
from .logs import add_part
from .outdated import OutdatedResults
from .places import ON_A_WORKER, Places
from .project_folder import ProjectFolder
from .unwatched import UnwatchedTasks
from .vantage import Kinship, Vantage

_WITH_CONTENT = KINDS_OF_OUTPUT | {Kind.READ, Kind.ASKED}


class TaskSource(NamedTuple):
    """This says where some tasks came from: their run, what its workers took from it, and their calls."""

    run: int
    kinship: Kinship
    family: bytes
    environment: object
    check_files: bool
    # The names that count as not watched if these tasks were not.
    names: Collection[str]


class FileRecorder:
    """Turns each batch's `BatchUsage` into evidence, and stores the logs and the leavings that go with it."""

    def __init__(
        self, database: Database, contents: FileContents, leavings: Leavings, folder: ProjectFolder, kinship: Kinship
    ) -> None:
        self._database, self._places, self.kinship = database, Places(database.root), kinship
        self._contents, self._leavings, self._folder = contents, leavings, folder
        # By log: how many of its first facts are stored.
        self._stored: dict[bytes, int] = {}
        self._lengths: dict[str, TaskLengths] = collections.defaultdict(TaskLengths)
        self._file_system, self._project = file_system_in_view(), os.path.realpath(database.root)
        self.unwatched = UnwatchedTasks(database)
        self.outdated = OutdatedResults(database, leavings)
        # The names of the modules and files that tasks have read as they were sent, whatever has become of them since.
        self.sent: set[str] = set()

    def watching(self, node: Node, *, may_trace: bool) -> Watching:
        """Return how to watch a batch of these tasks."""
        name = node.name
        view: Literal["kernel", "python", "no files"] = "kernel"
        if not node.options.check_files:
            view = "no files"
        elif not may_trace:
            view = "python"
        lengths = self._lengths[name]
        seconds = lengths.expected(node.options.duration)
        return Watching(
            view, self._project, self._file_system, seconds, lengths.common, (), False, may_have_needs(node)
        )

    def evidence(
        self, node: Node, outcome: Outcome, inherited: Mapping[int, Sequence[Use]], names: Collection[str]
    ) -> Evidence | None:
        """Return the evidence of all positions of a batch. Some have `inherited` the uses of earlier attempts.

        `names` are those of the tasks whose results are recorded.
        """
        if not outcome.files:
            return None
        usage = BatchUsage.decode(outcome.files)
        if outcome.final and outcome.ended and not node.options.errand:
            new = (usage.at_home(fact[1]) for fact in usage.facts if fact[0] in KINDS_OF_PATH)
            self._lengths[node.name].add(usage.log, outcome.seconds, outcome.ended, new)
        evidence = self.evidence_of(usage, self.source_of(node)._replace(names=names), inherited)
        self.outdated.note_results((use for position, use in usage.uses if position not in outcome.failed), names)
        return evidence

    def source_of(self, node: Node) -> TaskSource:
        database, options = self._database, node.options
        return TaskSource(
            database.run, self.kinship, node.family, options.environment, options.check_files, [node.name]
        )

    def evidence_of(self, usage: BatchUsage, source: TaskSource, inherited: Mapping[int, Sequence[Use]]) -> Evidence:
        uses = {position: [use] for position, use in self.store(usage, source)}
        evidence = Evidence(self._database.root, source.check_files, sorted(uses.items()), set(usage.with_paths))
        for position, earlier in inherited.items():
            (_, own), (_, following) = (next(evidence.within(at, at + 1)) for at in (position, position + 1))
            uses[position] = [*own, *earlier]
            uses.setdefault(position + 1, list(following))
        return evidence._replace(uses=sorted(uses.items())) if inherited else evidence

    def store(self, usage: BatchUsage, source: TaskSource) -> list[tuple[int, Use]]:
        """Store the log and the leavings of some tasks, and return their uses as the journal spells them."""
        vantage = Vantage(self._places, source.kinship, usage, source.environment)
        self.unwatched.note(source.names, usage, check_files=source.check_files)
        known = self._stored.get(usage.log, 0)
        if new := usage.facts[max(0, known - usage.start) :]:
            facts = [self._noted(vantage.stored(fact)) for fact in new]
            self.sent.update(stored[1] for fact, stored in zip(new, facts, strict=True) if _is_as_sent(fact))
            self.outdated.note_facts(usage.log, max(known, usage.start), facts)
            add_part(self._database, usage.log, max(known, usage.start), facts, source.family)
            # After a lost reply there is a gap, which a later one fills.
            if usage.start <= known:
                self._stored[usage.log] = usage.start + len(usage.facts)
        rights = {path: state for _, use in usage.uses for kind, path, state, _ in use.own if kind == Kind.RIGHTS}
        for path, (state, seen, is_shared) in usage.left.items():
            self._leavings.add(name := vantage.name_of(path), state, rights.get(path), seen, is_shared, source.run)
            self._noted((Kind.WROTE, name, state, 0))
        return [(position, self._stored_use(use, vantage)) for position, use in usage.uses]

    def _stored_use(self, use: Use, vantage: Vantage) -> Use:
        if not use.own and not use.named:
            return use
        own = [self._noted(vantage.stored(fact)) for fact in use.own]
        return use._replace(own=own, named=vantage.spellings_of(use.named))

    def _noted(self, fact: Fact) -> Fact:
        kind, name, state, _ = fact
        if kind == Kind.BLIND:
            self._folder.begin_to_follow()
        elif kind in _WITH_CONTENT and not name.startswith(ON_A_WORKER):
            self._contents.note(name, self._places.actual(name), state, was_read=kind != Kind.ASKED)
        return fact


def _is_as_sent(fact: Fact) -> bool:
    """Say whether a fact is of a copy, or of a module's text, which has a digest in place of its times."""
    kind, name, state, _ = fact
    return kind == Kind.OF_A_COPY or (
        name.endswith(".py") and is_file(state) and kind == Kind.READ and not state[1] and bool(state[3])
    )

"""Puts the parts of this folder together for one run, and hides the format in which a record's evidence is."""

from collections.abc import Hashable, Sequence

from ...protocol.facts import Use
from ...system.file_states import PathState
from ...system.threads import Threads
from ...work.nodes import Node
from ..database import Database
from ..earlier.evidence import EarlierEvidence
from ..earlier.file_checks import EarlierFileChecks
from ..earlier.judging import EarlierJudge
from .changes import AskAWorker, Changes
from .checks import NO_RESULT, Claim, FileChecks
from .contents import FileContents
from .evidence import Evidence
from .interrupted import InterruptedTasks
from .leavings import Leavings
from .places import ON_A_WORKER, Places
from .project_folder import ProjectFolder
from .recording import FileRecorder
from .vantage import Kinship

_HAS_EARLIER_WORK = "SELECT 1 FROM calls UNION ALL SELECT 1 FROM checkpoints UNION ALL SELECT 1 FROM spools LIMIT 1"


class Judge:
    """Says whether recorded results and checkpoints still hold, whichever format they were recorded in.

    The thread of lookups asks. The `recorder`, `before_commit` and `after_commit` are for the writer's thread.
    """

    def __init__(self, database: Database, kinship: Kinship, background: Threads, ask_a_worker: AskAWorker) -> None:
        self._database, earlier_files = database, EarlierFileChecks(database)
        self._contents, leavings = FileContents(database, background), Leavings(database)
        self.folder = ProjectFolder(database, earlier_files.names)
        self._places = Places(database.root)
        changes = Changes(self._places, self._contents, leavings, ask_a_worker, has_setup=kinship.has_setup)
        self._checks = FileChecks(database, changes, leavings, self.folder, has_copies=kinship.has_copies)
        self._earlier = EarlierJudge(database, earlier_files, self.folder, changes)
        self.draws = self._checks.draws
        self.recorder = FileRecorder(database, self._contents, leavings, self.folder, kinship)
        self.interrupted = InterruptedTasks(database, self._contents, self.recorder.sent)
        self.writers, self.forget_logs = self._checks.writers, self._checks.forget_logs
        self.give_back = self._checks.give_back
        self.save_contents, self.foresee = self._contents.save, leavings.foresee
        self.shared_paths = leavings.shared_paths
        leavings.is_asked = bool(database.select(_HAS_EARLIER_WORK))

    def look_afresh(self) -> None:
        """Begin a round of lookups."""
        self._checks.look_afresh()
        self._earlier.look_afresh()

    def stale(self, evidence: Evidence | EarlierEvidence | None, claim: Claim) -> list[tuple[range, str]]:
        """Return the positions whose results no longer hold, and why. No two overlap."""
        if self._earlier.covers(claim):
            return self._earlier.stale(evidence if isinstance(evidence, EarlierEvidence) else None, claim)
        return self._checks.stale(evidence, claim) if isinstance(evidence, Evidence) else []

    def all_hold(self, evidence: Evidence | EarlierEvidence | None, claim: Claim) -> bool:
        """Say whether results hold for any calls like the claim's. If not, ask `stale` about each by itself."""
        if self._earlier.covers(claim) or isinstance(evidence, EarlierEvidence):
            return False
        if not evidence:
            return True
        entries = evidence.within(claim.positions.start, claim.positions.stop)
        return not (any(use.own for _, uses in entries for use in uses) or self._checks.stale(evidence, claim))

    def changes(self, evidence: Evidence | EarlierEvidence | None, claim: Claim, *, with_seeds: bool) -> set[Hashable]:
        """Return all the states that these results went by and that are no more, in a form that can be compared."""
        if self._earlier.covers(claim):
            return {object()}  # Too little is known of them.
        return self._checks.changes(evidence, claim, with_seeds=with_seeds) if isinstance(evidence, Evidence) else set()

    def restated(self, evidence: Evidence | EarlierEvidence | None, claim: Claim) -> Evidence | None:
        """Return evidence by which these results hold as things are now."""
        if self._earlier.covers(claim):
            return self._earlier.restated(evidence if isinstance(evidence, EarlierEvidence) else None, claim)
        return self._checks.restated(evidence, claim) if isinstance(evidence, Evidence) else None

    def is_alike(self, name: str, then: PathState, now: PathState) -> bool:
        """Say whether an output has had the same content in both states. This may read the file, in any thread."""
        return self._contents.is_unchanged(name, self.path_of(name), then, now)

    def path_of(self, name: str) -> str:
        """Return where the file of a fact is, or nothing if only a worker can reach it."""
        return "" if name.startswith(ON_A_WORKER) else self._places.actual(name)

    def checkpoint(self, uses: Sequence[Use], node: Node, row: int) -> str:
        """Return why a checkpoint with these uses no longer holds, or nothing if it does."""
        evidence = Evidence(self._database.root, True, [(0, uses)], ())
        stale = self._checks.stale(evidence, Claim(node, range(1), row, NO_RESULT))
        return stale[0][1] if stale else ""

    def uses_of_earlier_checkpoint(self, inputs: bytes, run: int, node: Node) -> list[Use] | str:
        """Return the uses of a checkpoint of format 2 that starts with `inputs`, or else why it no longer holds."""
        return self._earlier.uses_of_checkpoint(inputs, run, node)

    def before_commit(self, state: str) -> None:
        if state != "running":
            self._checks.copied_project.save()
            self._contents.finish(waits=state == "finished")
        self._contents.save()
        self._checks.save()
        self._earlier.save()
        self.folder.before_commit(is_last=state != "running")

    def after_commit(self, state: str) -> None:
        self.folder.after_commit(is_last=state != "running")
        if state != "running":
            self.recorder.outdated.warn()

"""Puts the parts of this folder together for one run, and hides the format in which a record's evidence is."""

from collections.abc import Sequence

from ...planning.intervals import IndexSet
from ...protocol.facts import Fact, Kind, Use
from ...system.threads import Threads
from ...work.nodes import Node
from ..database import Database
from ..earlier.evidence import EarlierEvidence
from ..earlier.file_checks import EarlierFileChecks
from ..earlier.seeds import EarlierSeeds
from .changes import AskAWorker, Changes
from .checks import NO_RESULT, Claim, FileChecks, every_seed
from .contents import FileContents
from .evidence import Evidence
from .leavings import Leavings
from .places import Places, working_folder_of
from .project_folder import EARLIER, ProjectFolder
from .recording import FileRecorder
from .vantage import Kinship

_BLIND: Fact = Kind.BLIND, "", None, 0
_NEW_SEED = "a seed has changed, and the earlier release that ran it did not record whether it drew"


class Judge:
    """Says whether recorded results and checkpoints still hold, whichever format they were recorded in.

    The thread of lookups asks. The `recorder`, `before_commit` and `after_commit` are for the writer's thread.
    """

    def __init__(self, database: Database, kinship: Kinship, background: Threads, ask_a_worker: AskAWorker) -> None:
        self._database, self._places = database, Places(database.root)
        self._contents, leavings = FileContents(database, background), Leavings(database)
        self._earlier, self._seeds = EarlierFileChecks(database), EarlierSeeds(database)
        self.folder = ProjectFolder(database, self._earlier.names)
        self._changes = Changes(self._places, self._contents, leavings, ask_a_worker)
        self._checks = FileChecks(database, self._changes, leavings, self.folder)
        self.draws = self._checks.draws
        self.recorder = FileRecorder(database, self._contents, leavings, self.folder, kinship)
        self.writers = self._checks.writers
        leavings.is_asked = bool(database.select("SELECT 1 FROM calls UNION ALL SELECT 1 FROM checkpoints LIMIT 1"))
        if self._earlier.has_results:
            self.folder.begin_to_follow()

    def look_afresh(self) -> None:
        """Begin a round of lookups."""
        self._checks.look_afresh()
        self._earlier.look_afresh()

    def stale(self, evidence: Evidence | EarlierEvidence | None, claim: Claim) -> list[tuple[range, str]]:
        """Return the positions whose results no longer hold, and why. No two overlap."""
        if not self._is_earlier(claim):
            return self._checks.stale(evidence, claim) if isinstance(evidence, Evidence) else []
        stale, shift = [], claim.id_shift
        holding = IndexSet(claim.positions.start, claim.positions.stop)
        for start, stop in self._seeds.tied_to_others(
            claim.node, claim.positions.start + shift, claim.positions.stop + shift
        ):
            stale.append((range(start - shift, stop - shift), _NEW_SEED))
            holding.remove(start - shift, stop - shift)
        for run in holding:
            stale += self._stale_by_files(evidence, claim._replace(positions=range(*run)))
        return stale

    def _stale_by_files(self, evidence: Evidence | EarlierEvidence | None, claim: Claim) -> list[tuple[range, str]]:
        """Judge results of an earlier format."""
        if not claim.node.policy.check_files:
            return []
        if surprise := self.folder.surprise(claim.positions.start + claim.id_shift, 0, EARLIER):
            return [(claim.positions, f"{surprise}, and the earlier release that ran it did not see all files")]
        if not isinstance(evidence, EarlierEvidence):
            return []
        return list(self._earlier.stale(evidence, claim.positions, claim.node.work.name, _folder_of(claim.node)))

    def restated(self, evidence: Evidence | EarlierEvidence | None, claim: Claim) -> Evidence | None:
        """Return evidence by which these results hold as things are now."""
        if not self._is_earlier(claim):
            return self._checks.restated(evidence, claim) if isinstance(evidence, Evidence) else None
        node, entries = claim.node, []
        files = evidence if isinstance(evidence, EarlierEvidence) else None
        for position in claim.positions if files or node.work.streams else claim.positions[:1]:
            use = self._unwatched_use(self._earlier.paths_of(files, position, _folder_of(node)) if files else (), node)
            entries.append((position, [use._replace(own=[*use.own, *every_seed(node, position + claim.row_shift)])]))
        if files is None:
            return Evidence(self._database.root, True, entries, ())
        return Evidence(files.root, True, entries, set(filter(files.returns_path, claim.positions)))

    def checkpoint(self, uses: Sequence[Use], node: Node, row: int) -> str:
        """Return why a checkpoint with these uses no longer holds, or nothing if it does."""
        evidence = Evidence(self._database.root, True, [(0, uses)], ())
        stale = self._checks.stale(evidence, Claim(node, range(1), row, NO_RESULT))
        return stale[0][1] if stale else ""

    def uses_of_earlier_checkpoint(self, inputs: bytes, run: int, node: Node) -> list[Use] | str:
        """Return the uses of a checkpoint of format 2 that starts with `inputs`, or else why it no longer holds."""
        paths, finding = self._earlier.judge_checkpoint(inputs, _folder_of(node))
        return finding or [self._unwatched_use(paths, node)._replace(runs=[run])]

    def before_commit(self, state: str) -> None:
        if state != "running":
            self._checks.copied_project.save()
            self._contents.finish(waits=state == "finished")
        self._contents.save()
        self._checks.save()
        self._earlier.save()
        self._seeds.save()
        self.folder.before_commit(is_last=state != "running")

    def after_commit(self, state: str) -> None:
        self.folder.after_commit(is_last=state != "running")

    def _is_earlier(self, claim: Claim) -> bool:
        return claim.positions.start + claim.id_shift < self._database.first_ids[3]

    def _unwatched_use(self, paths: Sequence[str], node: Node) -> Use:
        facts = [self._changes.restated((Kind.READ, self._places.stored(path), None, 0), node) for path in paths]
        return Use(b"", 0, own=[_BLIND, *facts])


def _folder_of(node: Node) -> str:
    return working_folder_of(node.policy.group)

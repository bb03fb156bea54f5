"""Judges the results and checkpoints of formats 1 and 2, so that `files/judge.py` need not know how those differ."""

from collections.abc import Sequence

from ...protocol.facts import Fact, Kind, Use
from ...work.intervals import IndexSet
from ...work.nodes import Node
from ..database import Database
from ..files.changes import Changes
from ..files.checks import Claim, every_seed
from ..files.evidence import Evidence
from ..files.places import Places, working_folder_of
from ..files.project_folder import EARLIER, ProjectFolder
from .evidence import EarlierEvidence
from .file_checks import EarlierFileChecks
from .seeds import EarlierSeeds

_BLIND: Fact = Kind.BLIND, "", None, 0
_NEW_SEED = "a seed has changed, and the earlier release that ran it did not record whether it drew"


class EarlierJudge:
    """Says whether results of the earlier formats still hold, and restates their evidence in the present one.

    Those formats saw only some of a task's files and none of its random draws. So such a result holds only while its
    recorded files, the rest of the project's folder and the script's seeds are all unchanged.
    """

    def __init__(self, database: Database, files: EarlierFileChecks, folder: ProjectFolder, changes: Changes) -> None:
        self._database, self._places, self._seeds = database, Places(database.root), EarlierSeeds(database)
        self._files, self._folder, self._changes = files, folder, changes
        if files.has_results:
            folder.begin_to_follow()

    def covers(self, claim: Claim) -> bool:
        """Return whether the claimed results were recorded in an earlier format."""
        return claim.positions.start + claim.id_shift < self._database.first_ids[3]

    def look_afresh(self) -> None:
        """Begin a round of lookups."""
        self._files.look_afresh()

    def stale(self, evidence: EarlierEvidence | None, claim: Claim) -> list[tuple[range, str]]:
        """Return the positions whose results no longer hold, and why."""
        stale, positions, shift = [], claim.positions, claim.id_shift
        holding = IndexSet(positions.start, positions.stop)
        for start, stop in self._seeds.tied_to_others(claim.node, positions.start + shift, positions.stop + shift):
            stale.append((range(start - shift, stop - shift), _NEW_SEED))
            holding.remove(start - shift, stop - shift)
        for run in holding:
            stale += self._stale_by_files(evidence, claim._replace(positions=range(*run)))
        return stale

    def restated(self, evidence: EarlierEvidence | None, claim: Claim) -> Evidence:
        """Return evidence of the present format by which these results hold as things are now."""
        node, entries = claim.node, []
        for position in claim.positions if evidence or node.streams else claim.positions[:1]:
            paths = self._files.paths_of(evidence, position, _folder_of(node)) if evidence else ()
            use = self._unwatched_use(paths, node)
            entries.append((position, [use._replace(own=[*use.own, *every_seed(node, position + claim.row_shift)])]))
        if evidence is None:
            return Evidence(self._database.root, True, entries, ())
        return Evidence(evidence.root, True, entries, set(filter(evidence.returns_path, claim.positions)))

    def uses_of_checkpoint(self, inputs: bytes, run: int, node: Node) -> list[Use] | str:
        """Return the uses of a checkpoint of format 2 that starts with `inputs`, or else why it no longer holds."""
        paths, finding = self._files.judge_checkpoint(inputs, _folder_of(node))
        return finding or [self._unwatched_use(paths, node)._replace(runs=[run])]

    def save(self) -> None:
        """Store what the lookups have learned. Only the writer's thread may call this."""
        self._files.save()
        self._seeds.save()

    def _stale_by_files(self, evidence: EarlierEvidence | None, claim: Claim) -> list[tuple[range, str]]:
        if not claim.node.options.check_files:
            return []
        if surprise := self._folder.surprise(claim.positions.start + claim.id_shift, 0, EARLIER):
            return [(claim.positions, f"{surprise}, and the earlier release that ran it did not see all files")]
        if evidence is None:
            return []
        return list(self._files.stale(evidence, claim.positions, claim.node.name, _folder_of(claim.node)))

    def _unwatched_use(self, paths: Sequence[str], node: Node) -> Use:
        facts = [self._changes.restated((Kind.READ, self._places.stored(path), None, 0), node) for path in paths]
        return Use(b"", 0, own=[_BLIND, *facts])


def _folder_of(node: Node) -> str:
    return working_folder_of(node.options.environment)

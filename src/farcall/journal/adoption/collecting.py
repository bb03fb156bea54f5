"""This module records what jobs have kept for a dead run, under that run's number and as it would have done itself.

A result has the id that its manifest gives it. So one that the run has recorded before it died, or that a killed
harvester has, is never recorded twice.
"""

import json
import pickle
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from ...backends.common.pool.earlier import EarlierOrder, EarlierSpool
from ...backends.common.spool.file_calls import shows
from ...backends.common.spool.safekeeping import PROGRESS_SECONDS, Kept, checksum_of_blob
from ...errors import JournalError
from ...protocol.batches import Failure, Outcome, encode
from ...protocol.facts import BatchUsage, Kind, Use
from ...protocol.streams import DRAW_LABEL, Draw
from ...protocol.surroundings import ChildSetup
from ...system.event_log import log
from ...system.files import remove
from ...work.environment import WorkerEnvironment, World
from ...work.intervals import IndexSet
from ..checkpoints import CheckpointKey, EarlierCheckpoints, digest_of_tags, inputs_of
from ..database import Database, storable
from ..files.evidence import Evidence, read_evidence
from ..files.recording import FileRecorder, TaskSource
from ..notebook.writing import timed
from ..records import Record
from .manifests import CallGroup, Manifest
from .printed import Line, UnrecordedOutput

_COUNT = """
INSERT INTO stages (run, id, name, upstream, total, done, reused, failed, cancelled, running, submitted)
VALUES (?1, ?2, ?3, '[]', ?4, ?5, 0, ?6, 0, 0, ?7)
ON CONFLICT (run, id) DO UPDATE SET total = max(total, ?4), done = done + ?5, failed = failed + ?6
"""
_DRAWN = """
SELECT DISTINCT calls.files FROM uses JOIN calls ON calls.id = (SELECT max(id) FROM calls WHERE id <= uses.result)
WHERE uses.run = ? AND instr(calls.files, ?)
"""


class Harvest(NamedTuple):
    """A harvest is what was new in a job's word of a batch."""

    # The ids of the results of each new record.
    records: list[range]
    output: list[Line]
    # The logs of facts that may have grown, and the calls whose checkpoints have changed.
    logs: set[bytes]
    checkpoints: list[CheckpointKey]


class Harvester:
    """The harvester adds rows to the next commit. Only the thread that writes the journal may use it."""

    def __init__(self, database: Database, files: FileRecorder) -> None:
        self._database, self._files = database, files
        self._checkpoints, self._output = EarlierCheckpoints(database), UnrecordedOutput(database.select)
        # By run: the draws from copies of generators that its results have made.
        self._draws: dict[int, set[bytes]] = {}

    def collect(self, earlier: EarlierSpool, order: EarlierOrder, manifest: Manifest, *, is_last: bool) -> Harvest:
        """Record a batch's output and results so far. If this `is_last`, also record its checkpoint."""
        kept, run, harvest = order.kept, manifest.of_run.run, Harvest([], [], set(), [])
        assert kept
        report = kept.report
        harvest.output.extend(self._output.among(manifest, report.output))
        for line in harvest.output:
            self._database.put("output", run, *line)
        new = self._unrecorded(manifest)
        if report.outcome and new.meets(0, report.outcome.ended):
            self._add_outcome(earlier, kept, manifest, new, harvest)
        saved = report.saved
        is_open = saved and saved.row in new and not any(manifest.first_id + saved.row in r for r in harvest.records)
        if saved and is_open and is_last and not self._checkpoints.has(saved.blob):
            key = _checkpoint_key(manifest, saved.row)
            earlier_uses = self._inherited(manifest, saved.row)
            if earlier_uses is not None and (checksums := self._copy(earlier, kept, [saved.blob])):
                own: list[Use] = []
                if inputs := inputs_of(self._database.values / saved.blob):
                    harvest.logs.add((usage := BatchUsage.decode(inputs)).log)
                    own = [use._replace(runs=[run]) for _, use in self._files.store(usage, _source(manifest))]
                self._checkpoints.drop(key, manifest.checkpoints.get(saved.row, ""))
                name, python = manifest.at(saved.row).numbers.name, manifest.of_run.python
                self._checkpoints.add(key, name, run, python, checksums, [*earlier_uses, *own])
                harvest.checkpoints.append(key)
        # A job that was lost may have gone on for a while after the last that it has left.
        has_ended = report.fault or (report.outcome and report.outcome.final)
        stopped = int((kept.seen + (0 if has_ended else 2 * PROGRESS_SECONDS)) * 1e9)
        rows = set(manifest.checkpoints)
        if saved:
            rows.add(saved.row)
        for row in rows:
            harvest.checkpoints.append(key := _checkpoint_key(manifest, row))
            self._checkpoints.note_stop(key, manifest.checkpoints.get(row, ""), stopped)
        self._database.change("UPDATE runs SET outlived = max(coalesce(outlived, 0), ?) WHERE id = ?", kept.seen, run)
        return harvest

    def after_commit(self) -> None:
        self._checkpoints.remove_files()

    def _unrecorded(self, manifest: Manifest) -> IndexSet:
        """Return the positions for which the journal has no record, of a result or of a failure."""
        first, positions = manifest.first_id, IndexSet(0, manifest.size)
        query = "SELECT id, count FROM calls WHERE id >= ? AND id < ?"
        for start, count in self._database.select(query, first, first + manifest.size):
            positions.remove(start - first, start - first + count)
        return positions

    def _add_outcome(self, earlier: EarlierSpool, kept: Kept, manifest: Manifest, new: IndexSet, got: Harvest) -> None:
        report, outcome = kept.report, kept.report.outcome
        assert outcome
        usable = IndexSet.of(new.within(0, self._before_repeated_draws(manifest, outcome, new)))
        failed = [position for position in outcome.failed if position in usable]
        inherited: dict[int, Sequence[Use]] = {}
        checksums: dict[int, Mapping[str, str | None]] = {}
        unusable = set(outcome.failed)
        for position in filter(usable.__contains__, manifest.checkpoints.keys() - unusable):
            if (uses := self._inherited(manifest, position)) is None:
                unusable.add(position)
            inherited[position] = uses or ()
        for position in filter(usable.__contains__, outcome.blobs.keys() - unusable):
            checksums[position] = self._copy(earlier, kept, outcome.blobs[position])
            if not checksums[position]:
                log.warning("the result of %s is damaged, so it runs again", manifest.at(position).label(position))
                unusable.add(position)
        for position in unusable:
            usable.remove(position, position + 1)
        evidence = None
        if outcome.files:  # Also if all have failed: later tasks may depend on what these read.
            got.logs.add((usage := BatchUsage.decode(outcome.files)).log)
            evidence = self._files.evidence_of(usage, _source(manifest), inherited)
        cells = pickle.loads(outcome.cells)
        for calls in manifest.calls:
            for start, stop in usable.within(calls.positions.start, calls.positions.stop):
                blobs = {
                    name: checksum for at in checksums if start <= at < stop for name, checksum in checksums[at].items()
                }
                files = evidence.part(start, stop).encode() if evidence else None
                content = int(outcome.plain), json.dumps(blobs), encode(cells[start:stop]), files
                self._add_record(manifest, calls, range(start, stop), content)
                self._add_timing(manifest, calls, range(start, stop), outcome, report.worker)
                got.records.append(range(manifest.first_id + start, manifest.first_id + stop))
                if self._checkpoints.has_any_of(calls.family):
                    for position in range(start, stop):
                        got.checkpoints.append(key := _checkpoint_key(manifest, position))
                        self._checkpoints.drop(key, manifest.checkpoints.get(position, ""))
        if outcome.final:
            self._add_failures(manifest, outcome, failed, report.worker)
            where = manifest.of_run.run, manifest.calls[0].numbers.stage, storable(report.worker)
            counts = outcome.ended, len(outcome.failed), 0
            self._database.put("batches", *where, report.started, outcome.seconds, *counts, "done", 0, outcome.size)

    def _add_record(
        self,
        manifest: Manifest,
        calls: CallGroup,
        positions: range,
        content: tuple[int | None, str, bytes | None, bytes | None],
    ) -> None:
        """Record some of these calls, as succeeded if the content has cells."""
        plain, blobs, cells, files = content
        first, count, skipped = manifest.first_id + positions.start, len(positions), positions.start - calls.position
        tags = encode([column[skipped : skipped + count] for column in calls.tags])
        place = calls.series, calls.start + skipped, calls.extent
        record = Record(first, count, calls.family, *place, plain, manifest.of_run.python, blobs, tags, cells, files)
        run, (name, stage, _, _), number = manifest.of_run.run, calls.numbers, calls.number(positions.start)
        self._database.add_record(record, name)
        if cells:
            self._database.put("uses", run, stage, number, count, first)
        counts = (count, 0) if cells else (0, count)
        self._database.change(_COUNT, run, stage, storable(name), number + count, *counts, calls.is_submitted)

    def _add_timing(
        self, manifest: Manifest, calls: CallGroup, positions: range, outcome: Outcome, worker: str
    ) -> None:
        first, count = positions.start, len(positions)
        place = manifest.of_run.run, calls.numbers.stage, calls.number(first), count
        seconds = timed(outcome, first, count, is_submitted=calls.is_submitted)
        has_failed = first in outcome.failed
        self._database.put("timings", manifest.first_id + first, *place, has_failed, storable(worker), seconds)

    def _add_failures(self, manifest: Manifest, outcome: Outcome, positions: Iterable[int], worker: str) -> None:
        failures = pickle.loads(outcome.failures) if outcome.failures else {}
        for position in positions:
            calls, failure = manifest.at(position), Failure._make(failures[position])
            self._add_record(manifest, calls, range(position, position + 1), (None, "{}", None, None))
            self._add_timing(manifest, calls, range(position, position + 1), outcome, worker)
            texts = map(storable, (failure.type, failure.message, failure.traceback, worker))
            self._database.put(
                "failures", manifest.of_run.run, calls.numbers.stage, calls.number(position), 1, *texts, None
            )

    def _inherited(self, manifest: Manifest, position: int) -> Sequence[Use] | None:
        """Return what led up to the checkpoint that a task went on from, or None if the journal does not have that."""
        if position not in manifest.checkpoints:
            return ()
        return self._checkpoints.uses(_checkpoint_key(manifest, position), manifest.checkpoints[position])

    def _copy(self, earlier: EarlierSpool, kept: Kept, names: Sequence[str]) -> dict[str, str | None]:
        """Copy blobs beside the journal, and return their checksums there. Return none if any is not whole."""
        sources = {name: earlier.spool.path / "blobs" / name for name in names}
        if not all(_is_whole(path, kept.checksums.get(name), earlier.file_wait) for name, path in sources.items()):
            return {}
        for name in names:
            remove(self._database.values / name)  # The run may have died as it copied this.
        try:
            return self._database.add_files(sources)
        except JournalError:
            if all(path.exists() for path in sources.values()):
                raise
            return {}  # It was a checkpoint, and its task has just made the next.

    def _before_repeated_draws(self, manifest: Manifest, outcome: Outcome, new: IndexSet) -> int:
        """Return how many of a batch's results come before one that may repeat another's random numbers.

        That one runs again, and a live run then knows whether it was meant.
        """
        for draw in sorted(map(Draw._make, outcome.draws), key=lambda draw: draw.position):
            if draw.position in new and draw.position < outcome.ended:
                drawn = self._draws_of(manifest.of_run.run)
                if draw.key in drawn:
                    return draw.position
                drawn.add(draw.key)
        return outcome.ended

    def _draws_of(self, run: int) -> set[bytes]:
        if run not in self._draws:
            self._draws[run] = set()
            for (files,) in self._database.select(_DRAWN, run, DRAW_LABEL.encode()):
                if isinstance(evidence := read_evidence(files), Evidence):
                    facts = (fact for _, uses in evidence.uses for use in uses for fact in use.own)
                    self._draws[run].update(fact[2] for fact in facts if fact[:2] == (Kind.VALUE, DRAW_LABEL))
        return self._draws[run]


def _is_whole(path: Path, checksum: int | None, file_wait: float) -> bool:
    try:
        return shows(str(path), file_wait) and checksum_of_blob(path) == checksum
    except FileNotFoundError:
        return False


def _checkpoint_key(manifest: Manifest, position: int) -> CheckpointKey:
    calls = manifest.at(position)
    skipped = position - calls.position
    return CheckpointKey(calls.family, digest_of_tags(calls.tags, skipped), calls.series, calls.start + skipped)


def _source(manifest: Manifest) -> TaskSource:
    environment = WorkerEnvironment(
        code=(),
        world=World(),
        surroundings=manifest.surroundings,
        child_setup=ChildSetup(None, None),
        blobs=(),
        leases=(),
        env=manifest.env,
        kind="",
        key=b"",
    )
    of_run = manifest.of_run
    # The run may have died before it had stored which stages these depend on.
    names = {each.name for calls in manifest.calls for each in (calls.numbers, *calls.needs)}
    return TaskSource(of_run.run, of_run.kinship, manifest.calls[0].family, environment, manifest.check_files, names)

"""This module finds recorded results and has their files checked, in a thread beside the driver."""

import functools
import itertools
import logging
import pickle
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from ..blobs.store import Blob, BlobStore
from ..errors import UnpackError
from ..keys.calls import CallKeys
from ..protocol.batches import encode
from ..protocol.cells import Cell, ClassDefinition, blob_names
from ..system.event_log import EventLog
from ..work.intervals import IndexSet
from ..work.nodes import FormerPlace, Node, Stage, Task
from ..work.results import ResultChunk, ResultPage
from .adoption.collecting import Harvest
from .adoption.following import Adoption
from .base import Found, Held, ReusedRows, ReusedTasks
from .checkpoints import Claimant, StoredCheckpoints
from .database import Database
from .differences import Differences
from .earlier.evidence import EarlierEvidence
from .explaining import Explainer
from .files.checks import Claim
from .files.evidence import Evidence, read_evidence
from .files.judge import Judge
from .files.places import with_moved_paths
from .keeping import Keeping
from .records import Record, file_checksum
from .result_index import Hit, ResultIndex, SeriesPlace, Tags
from .sparing.findings import Findings


class TaskQuery(NamedTuple):
    """This asks for the result of a call of `submit`."""

    task: Task
    tags: Tags
    # For each of the task's `former` places.
    former_tags: Sequence[Tags] = ()


class TasksQuery(NamedTuple):
    """This asks for the results of calls of `submit` that follow each other, and have the same options."""

    tasks: Sequence[Task]
    tags: Tags
    # A task that has `former` places is asked about alone.
    former_tags: Sequence[Tags]

    def only(self, at: int) -> TaskQuery:
        return TaskQuery(self.tasks[at], _rows_of(self.tags, at, at + 1), self.former_tags)


class RowsQuery(NamedTuple):
    """This asks for the results of some rows. Their tags may be on the disk, so they come as readers."""

    stage: Stage
    start: int
    stop: int
    tags: Callable[[], Tags]
    # Of the stage; infinite while it may grow.
    length: float
    former_tags: Sequence[Callable[[], Tags]] = ()


class _OpenRecord:
    """This is a record whose results are being handed out."""

    def __init__(
        self,
        record: Record,
        page: ResultPage,
        size: int,
        spoiled: IndexSet,
        evidence: Evidence | EarlierEvidence | None,
    ) -> None:
        count = record.count
        self.id, self.page, self.unclaimed, self.evidence = record.id, page, count, evidence
        # The id by which dependents know its first result.
        self.identity = record.identity_of(record.id)
        blobs = {blob for some in page.blobs.values() for blob in some}
        self.row_bytes = (size + sum(blob.size for blob in blobs)) / count
        # Positions whose values cannot be used.
        self.spoiled = spoiled


class Lookups:
    """This answers the resumer's questions, one at a time.

    For each call it tries the keys of earlier formats, then the present key, then `farcall keep`, then the batches that
    earlier runs have left running, and last looks for a checkpoint.
    It changes no node: the driver gets what is found, and ends the tasks. `define` packs one of this run's
    classes, which takes the place of the recorded one in a result.
    """

    def __init__(
        self,
        database: Database,
        keys: CallKeys,
        judge: Judge,
        adoption: Adoption,
        explainer: Explainer,
        store: BlobStore,
        define: Callable[[type], tuple[ClassDefinition, Sequence[Blob]]],
    ) -> None:
        self._database, self._keys, self._store, self._define = database, keys, store, define
        self.adoption, adoption.on_harvest = adoption, self._take_harvest
        self.families_by_name, self.findings = database.earlier_families(), Findings(database)
        self.judge, self.checkpoints = judge, StoredCheckpoints(database, store, judge)
        self.is_resuming = bool(self.families_by_name or self.checkpoints.unclaimed)
        # This run's stages, by family and series.
        self.stages: weakref.WeakValueDictionary[tuple[bytes, int], Stage] = weakref.WeakValueDictionary()
        # The families that may still have unclaimed results.
        self._indexes: dict[bytes, ResultIndex | None] = {
            family: None for families in self.families_by_name.values() for family in families
        }
        self._explainer = explainer
        self.differences = Differences(database, keys, explainer)
        self.keeping = Keeping(database, self.families_by_name, judge, explainer, is_interactive=hasattr(sys, "ps1"))
        # The identities of the results that this run has reused, so that no two calls get copies of one.
        self._given = IndexSet()
        self._has_copies = bool(self.keeping)
        self._events = EventLog()
        self._opened: dict[int, _OpenRecord] = {}
        self._counterparts: dict[tuple[ClassDefinition, int], list[type]] = {}

    def may_have(self, family: bytes) -> bool:
        return family in self._indexes or family in self.checkpoints.unclaimed or self.adoption.knows(family)

    def answer(
        self, tasks: Sequence[TasksQuery], rows: Sequence[RowsQuery], then: Callable[[list[Found]], object]
    ) -> None:
        found: list[Found] = []
        asked: dict[Stage, IndexSet] = {}
        self.judge.look_afresh()
        for query in rows:
            asked.setdefault(query.stage, IndexSet()).add(query.start, query.stop)
            found += self._find_rows_by_any_key(query, asked)
        unfinished: dict[bytes, list[tuple[Task, int, Tags]]] = {}
        for task in itertools.chain.from_iterable(map(self._take_unchanged, tasks)):
            if isinstance(task, ReusedTasks):
                found.append(task)
                continue
            if reused := self._find_task_by_any_key(task):
                found.append(reused)
                continue
            if not task.task.options.reuse:
                continue
            for known, tags in zip(task.task.places, [*task.former_tags, task.tags], strict=True):
                if known.family in self.checkpoints.unclaimed:
                    unfinished.setdefault(known.family, []).append((task.task, known.place, tags))
        for family, waiting in unfinished.items():
            found += self.checkpoints.claim(
                family, [Claimant(node, 0, (0, place), tags, 0) for node, place, tags in waiting]
            )
        then([*self.judge.writers(), *found])

    def give_back(self, families: Sequence[bytes], spans: Iterable[tuple[int, int, int]]) -> None:
        """Let other calls claim the results of some of this run's tasks, each given as a stage and its numbers."""
        query = "SELECT start, count, result FROM uses WHERE run = ? AND stage = ? AND start >= ? AND start < ?"
        results = IndexSet()
        for stage, low, high in spans:
            for start, count, first in self._database.select(query, self._database.run, stage, low, high):
                count = min(count, high - start)
                results.add(first, first + count)
                if self._has_copies and (record := self._database.load(first)):
                    self._given.remove(record.identity_of(first), record.identity_of(first) + count)
        for family in families:
            index = self._index_of(family)
            free = IndexSet.of([*results, *index.unclaimed]) if index else results
            self._indexes[family] = ResultIndex(self._database, family, self.adoption.late, free)
        self._opened.clear()
        self.judge.give_back(results)

    def forget(self) -> None:
        for known in self._indexes, self._opened, self._counterparts, self.families_by_name, self.differences.suspects:
            known.clear()

    def _take_harvest(self, harvest: Harvest) -> None:
        """Catch up with what an earlier run's batch has added to the journal."""
        self.judge.forget_logs(harvest.logs)
        for key in harvest.checkpoints:
            self.checkpoints.read_again(key)

    def _adopt(self, node: Node, start: int, tags: Tags, missed: IndexSet) -> Iterator[tuple[Hit, _OpenRecord] | Held]:
        """Yield the late results of earlier runs that hold for the `missed` rows, and then the rows that must wait.

        Both are taken out of `missed`. The hits count their rows from `start`.
        """
        changes, match = self.adoption.changes, self.adoption.match(node, start, tags, missed)
        for row, call in match.finished.items():
            assert call.orphan.manifest and call.record
            result = call.orphan.manifest.first_id + call.position
            hit = Hit(row - start, row - start + 1, result, call.record, not call.is_at(node, row))
            position = result - call.record
            opened = self._open(self._database.load, hit, node)
            if not opened or position in opened.spoiled:
                continue
            claim = Claim(node, range(position, position + 1), row - position, opened.id)
            if stale := self.judge.stale(opened.evidence, claim):
                self._explainer.explain_files(node, range(row, row + 1), stale[0][1])
            else:
                missed.remove(row, row + 1)
                yield hit, opened
        if match.waiting:
            for rows in match.waiting:
                missed.remove(*rows)
            yield Held(node, match.waiting, changes)

    def _adopt_task(self, query: TaskQuery) -> ReusedTasks | Held | None:
        if self.adoption.is_active:
            for found in self._adopt(query.task, 0, query.tags, IndexSet(0, 1)):
                return found if isinstance(found, Held) else self._reused_task(query.task, *found, is_vouched=False)
        return None

    def _adopt_rows(self, stage: Stage, start: int, read_tags: Callable[[], Tags], missed: IndexSet) -> Iterator[Found]:
        if not (missed and self.adoption.is_active):
            return
        for found in self._adopt(stage, start, read_tags(), missed):
            if isinstance(found, Held):
                yield found
            else:
                rows = IndexSet(start + found[0].start, start + found[0].stop)
                yield from self._reused_rows(stage, start, *found, rows, is_vouched=False)

    def _index_of(self, family: bytes) -> ResultIndex | None:
        if family not in self._indexes:
            return None
        index = self._indexes[family] = self._indexes[family] or ResultIndex(self._database, family, self.adoption.late)
        if index.exhausted:
            del self._indexes[family]
            return None
        return index

    def _is_due(self, asked: dict[Stage, IndexSet], family: bytes, place: SeriesPlace) -> bool:
        """Say whether the call at `place` is yet to make its claim, and soon will."""
        series, row = place
        stage = self.stages.get((family, series))
        if stage is None or row in asked.get(stage, ()):
            return False
        return row in stage.awaiting_lookup or row in stage.dirty

    def _take_unchanged(self, query: TasksQuery) -> Iterator[ReusedTasks | TaskQuery]:
        """Yield the results of whole runs of calls that are as they were, and in between a question for each other."""
        tasks, row = query.tasks, 0
        while row < len(tasks):
            index = self._index_of(tasks[0].family) if len(tasks) > 1 and tasks[0].options.reuse else None
            hit = index.own_results(tasks[0].place, query.tags[0], row) if index else None
            stop = hit.stop if hit else row + 1
            if index and hit and (reused := self._take_together(tasks[row:stop], index, hit)):
                yield reused
            else:
                yield from map(query.only, range(row, stop))
            row = stop

    def _take_together(self, tasks: Sequence[Task], index: ResultIndex, hit: Hit) -> ReusedTasks | None:
        """Claim the results if all hold, for reasons that do not depend on the call."""
        if not (opened := self._open(index.record, hit._replace(stop=hit.start), tasks[0])):  # That counts no claim.
            return None
        first, stop = hit.result - hit.record, hit.result - hit.record + len(tasks)
        if opened.spoiled.meets(first, stop) or self._given.meets(opened.identity + first, opened.identity + stop):
            return None
        if not self.judge.all_hold(opened.evidence, Claim(tasks[0], range(first, stop), -first, opened.id)):
            return None
        index.take_own(hit)
        self._open(index.record, hit, tasks[0])
        return self._reused_tasks(tasks, hit, opened)

    def _find_task_by_any_key(self, query: TaskQuery) -> ReusedTasks | Held | None:
        task, findings = query.task, list[str]()
        if not task.options.reuse:
            return self._adopt_task(query)
        for known, tags in zip(task.places, [*query.former_tags, query.tags], strict=True):
            if found := self._find_task(query._replace(tags=tags), known, findings):
                # A result stays in the family that recorded it.
                return found if known is task else found._replace(moved=False)
        for hit in self._vouched(task, 0, query.tags, [0]):
            opened = self._open(self.keeping.record, hit, task)
            if opened and hit.result - hit.record not in opened.spoiled:
                return self._reused_task(task, hit, opened, is_vouched=True)
        if adopted := self._adopt_task(query):
            return adopted
        if findings:
            self._explainer.explain_files(task, range(1), findings[0])
        if index := self._index_of(task.family):
            self.differences.note_missed_task(task, index, query.tags)
        return None

    def _find_rows_by_any_key(self, query: RowsQuery, asked: dict[Stage, IndexSet]) -> list[Found]:
        stage, missed = query.stage, IndexSet(query.start, query.stop)
        found: list[Found] = []
        findings: list[tuple[range, str]] = []
        read_tags: Callable[[], Tags] = functools.cache(query.tags)
        if not stage.options.reuse:
            return list(self._adopt_rows(stage, query.start, read_tags, missed))
        for known, read in zip(stage.places, [*query.former_tags, read_tags], strict=True):
            if not missed or not self._index_of(known.family):
                continue
            tags, is_due = read(), functools.partial(self._is_due, asked, known.family)
            # Another result of the same call may be true again, as after an edit that was undone.
            wanted = list(missed)
            while wanted:
                start, stop = wanted.pop(0)
                own = functools.partial(_rows_of, tags, start - query.start, stop - query.start)
                reused, stale = self._find_rows(query._replace(start=start, stop=stop, tags=own), known, is_due)
                for rows in reused:
                    missed.remove(rows.start, rows.stop)
                    found.append(rows if known is stage else rows._replace(moved=False))
                findings += stale
                wanted += _runs(rows for rows, _ in stale)
        if missed and self.keeping.may_have(stage):
            for rows in self._find_vouched_rows(query.stage, query.start, read_tags(), missed):
                missed.remove(rows.start, rows.stop)
                found.append(rows)
        found += self._adopt_rows(stage, query.start, read_tags, missed)
        for stale_rows, finding in findings:
            for some in missed.within(stale_rows.start, stale_rows.stop):
                self._explainer.explain_files(stage, range(*some), finding)
        if missed and (index := self._index_of(stage.family)):
            self.differences.note_missed_rows(query.stage, index, query.start, read_tags(), missed)
        for known, read in zip(stage.places, [*query.former_tags, query.tags], strict=True):
            if missed and known.family in self.checkpoints.unclaimed:
                tags = read()
                rows_missed = (row for run in missed for row in range(*run))
                calls = (Claimant(query.stage, row, (known.place, row), tags, row - query.start) for row in rows_missed)
                found += self.checkpoints.claim(known.family, calls)
        return found

    def _find_task(self, query: TaskQuery, known: Node | FormerPlace, findings: list[str]) -> ReusedTasks | None:
        """Return a result that still holds. Add to `findings` why others of the same call do not."""
        task, index = query.task, self._index_of(known.family)
        while index and (hits := index.claim(0, known.place, query.tags)):
            hit = hits[0]
            opened, position = self._open(index.record, hit, task), hit.result - hit.record
            if not opened or position in opened.spoiled or opened.identity + position in self._given:
                break
            is_vouched = self._is_vouched(task, known, hit)
            if is_vouched or not (
                stale := self.judge.stale(
                    opened.evidence, Claim(task, range(position, position + 1), -position, opened.id)
                )
            ):
                return self._reused_task(task, hit, opened, is_vouched=is_vouched)
            findings.append(stale[0][1])
        return None

    def _find_rows(
        self, query: RowsQuery, known: Node | FormerPlace, is_due: Callable[[SeriesPlace], bool]
    ) -> tuple[list[ReusedRows], list[tuple[range, str]]]:
        """Return the results that still hold; and the rows whose results do not, each with the reason."""
        stage, start = query.stage, query.start
        if not (index := self._index_of(known.family)):
            return [], []
        found, stale = [], []
        for hit in index.claim(known.place, start, query.tags(), query.length, is_due):
            if opened := self._open(index.record, hit, stage):
                usable, first = IndexSet(start + hit.start, start + hit.stop), hit.result - hit.record
                shift = first - start - hit.start
                if not (is_vouched := self._is_vouched(stage, known, hit)):
                    claim = Claim(stage, range(first, first + hit.stop - hit.start), -shift, opened.id)
                    for positions, finding in self.judge.stale(opened.evidence, claim):
                        stale.append((range(positions.start - shift, positions.stop - shift), finding))
                        usable.remove(stale[-1][0].start, stale[-1][0].stop)
                found += self._reused_rows(stage, start, hit, opened, usable, is_vouched=is_vouched)
        return found, stale

    def _is_vouched(self, node: Node, known: Node | FormerPlace, hit: Hit) -> bool:
        """Say whether `farcall keep` covers results of an earlier format, which has only whole keys."""
        return known is not node and self.keeping.covers_whole_keys(node, hit, self._given)

    def _vouched(self, node: Node, start: int, tags: Tags, rows: Iterable[int]) -> list[Hit]:
        return self.keeping.claim(node, start, tags, rows, self._given) if self.keeping.may_have(node) else []

    def _find_vouched_rows(self, stage: Stage, start: int, tags: Tags, missed: IndexSet) -> list[ReusedRows]:
        """Return results for the `missed` rows by their arguments alone. `tags` are those from `start` on."""
        found = []
        for hit in self._vouched(stage, start, tags, [row - start for run in missed for row in range(*run)]):
            if opened := self._open(self.keeping.record, hit, stage):
                rows = IndexSet(start + hit.start, start + hit.stop)
                found += self._reused_rows(stage, start, hit, opened, rows, is_vouched=True)
        return found

    def _reused_tasks(self, tasks: Sequence[Task], hit: Hit, opened: _OpenRecord) -> ReusedTasks:
        first, page = hit.result - hit.record, opened.page
        stop, identity = first + len(tasks), opened.identity + first
        blobs = [page.blobs.get(position, ()) for position in range(first, stop)]
        if self._has_copies:
            self._given.add(identity, identity + len(tasks))
        return ReusedTasks(tasks, page.cells.load()[first:stop], blobs, hit.result, hit.moved, identity)

    def _reused_task(self, task: Task, hit: Hit, opened: _OpenRecord, *, is_vouched: bool) -> ReusedTasks:
        reused, position = self._reused_tasks([task], hit, opened), hit.result - hit.record
        if not is_vouched:
            return reused
        claim = Claim(task, range(position, position + 1), -position, opened.id)
        return reused._replace(vouched_record=hit.record, restated=self.judge.restated(opened.evidence, claim))

    def _reused_rows(
        self, stage: Stage, start: int, hit: Hit, opened: _OpenRecord, rows: IndexSet, *, is_vouched: bool
    ) -> list[ReusedRows]:
        """Return those of a hit's `rows` whose values can be used. The hit counts its rows from `start`."""
        result_shift = hit.result - start - hit.start
        shift = result_shift - hit.record
        chunk = ResultChunk(opened.page, shift, opened.identity + shift)
        for low, high in opened.spoiled:
            rows.remove(low - shift, high - shift)
        if self._has_copies:
            for low, high in self._given.within(start + hit.start + chunk.id_shift, start + hit.stop + chunk.id_shift):
                rows.remove(low - chunk.id_shift, high - chunk.id_shift)
            for low, high in rows:
                self._given.add(low + chunk.id_shift, high + chunk.id_shift)
        reused = [ReusedRows(stage, *run, chunk, opened.row_bytes, hit.moved, result_shift) for run in rows]
        if not is_vouched:
            return reused
        claim = Claim(stage, range(start + hit.start + shift, start + hit.stop + shift), -shift, opened.id)
        restated = self.judge.restated(opened.evidence, claim)
        return [rows._replace(vouched_record=hit.record, restated=restated) for rows in reused]

    def _open(self, load: Callable[[int], Record | None], hit: Hit, node: Node) -> _OpenRecord | None:
        opened = self._opened.pop(hit.record, None)
        if not opened:
            record = load(hit.record)
            if not record or record.cells is None:
                return None
            data, spoiled = record.cells, IndexSet()
            evidence = read_evidence(record.files) if record.files else None
            blobs: dict[int, list[Blob]] = {}
            if not record.plain:
                cells, checksums = pickle.loads(data), record.blob_checksums()
                for position, cell in enumerate(cells):
                    if type(cell) in (bytes, tuple):
                        own: list[Blob] = []
                        cells[position] = self._revive(cell, record, checksums, own, node)
                        if evidence and evidence.root != self._database.root and evidence.returns_path(position):
                            cells[position] = self._in_new_place(cells[position], evidence.root, node)
                        if cells[position] is None:
                            spoiled.add(position, position + 1)
                        elif own:
                            blobs[position] = own
                data = encode(cells)
            page = ResultPage(self._store.spill.keep(data), bool(record.plain), blobs)
            opened = _OpenRecord(record, page, len(data), spoiled, evidence)
        opened.unclaimed -= hit.stop - hit.start
        if opened.unclaimed:
            self._opened[hit.record] = opened
        return opened

    def _revive(self, cell: Cell, record: Record, checksums: dict[str, str], blobs: list[Blob], node: Node) -> Cell:
        """Return the cell with its files checked and its classes replaced by this run's, or None if that fails."""
        for name in blob_names(cell):
            path = self._database.values / name
            if file_checksum(path) != checksums[name]:
                template = "a result of %s in %s is damaged and will be computed again"
                self._events.emit(logging.WARNING, template, node.name, path)
                return None
            blob = self._store.adopt(name, path)
            blob.look_on_disk()
            blobs.append(blob)
        if record.is_foreign_code(cell, self._database.values):
            self._explainer.explain(node.name, f"runs again: its results hold code of Python {record.python}")
            return None
        if type(cell) is bytes:
            return cell
        externals = []
        for definition in cell[2]:
            # Otherwise the value would be of a look-alike class, and unequal to the script's own instances.
            classes = self._classes_for(definition)
            if not classes and (record.origin is not None or self.keeping.covers(node)):
                classes = self._keys.classes_named(*definition[:2])  # The user has vouched for the edited class.
            if len(classes) > 1:
                self._explainer.explain(node.name, f"runs again: several classes {definition[1]} could be its result's")
                return None
            if classes:
                definition, own = self._define(classes[0])
                for blob in own:
                    blob.outlives_run = True
                blobs += own
            externals.append(definition)
        return (*cell[:2], tuple(externals))

    def _in_new_place(self, cell: Cell, old_root: str, node: Node) -> Cell:
        moved = cell and with_moved_paths(cell, old_root, self._database.root)
        if cell and not moved:
            self._explainer.explain(
                node.name, f"runs again: its large results hold paths in {old_root}, where the project was"
            )
        return moved

    def _classes_for(self, definition: ClassDefinition) -> list[type]:
        """Return the classes of this run that a recorded one may stand for. One that the task made has none."""
        candidates = self._keys.classes_named(*definition[:2])
        key = definition, len(candidates)
        if candidates and key not in self._counterparts:
            try:
                self._counterparts[key] = self._keys.counterparts(self._store.decode(definition[2]), candidates)
            except UnpackError:
                self._counterparts[key] = candidates
        return self._counterparts.get(key, [])


def _rows_of(tags: Tags, start: int, stop: int) -> Tags:
    return [column[start:stop] for column in tags]


def _runs(rows: Iterable[range]) -> IndexSet:
    runs = IndexSet()
    for some in rows:
        runs.add(some.start, some.stop)
    return runs

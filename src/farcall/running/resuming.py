"""Ends, without running them, the ready tasks whose results an earlier run recorded."""

import functools
import logging
import math
import pickle
import weakref
from typing import TYPE_CHECKING

from ..errors import UnpackError
from ..planning.graph import first_urgent
from ..planning.intervals import IndexSet
from ..planning.lanes import Span
from ..planning.nodes import Stage, State, Task
from ..storage.blobs import Blob
from ..storage.recall import Hit, Place, Recall
from ..storage.records import Record, file_checksum
from ..worker.cells import Cell, Definition, blob_names
from ..worker.messages import encode
from .events import log
from .recorder import Recorder, stage_tags, task_tags
from .results import Chunk, Page

if TYPE_CHECKING:
    from .driver import Driver

_ROWS_AT_ONCE = 100_000
_ENOUGH_READY = 400_000


class Opened:
    """A record whose results are being handed out."""

    def __init__(self, count: int, page: Page, spoiled: IndexSet) -> None:
        self.page, self.unclaimed = page, count
        self.row_bytes = (page.kept.size + sum(blob.size for blob in page.blobs)) / count
        # Positions whose values cannot be used.
        self.spoiled = spoiled


class Resumer:
    def __init__(self, driver: "Driver", recorder: Recorder) -> None:
        self._driver, self._recorder, self._journal = driver, recorder, recorder.journal
        self._recalls: dict[bytes, Recall | None] = {}
        self._explained: set[str] = set()
        self._opened: dict[int, Opened] = {}
        self._counterparts: dict[tuple[Definition, int], list[type]] = {}

    def screen(self) -> bool:
        """True if there is more to do at once."""
        graph = self._driver.graph
        progressed = False
        for stage in list(graph.unscreened_stages):
            progressed |= self._screen_stage(stage)
            if not stage.unscreened:
                del graph.unscreened_stages[stage]
        # After the stages, whose reused rows can make tasks ready.
        to_run: list[Task] = []
        while graph.ready_tasks:
            tasks, graph.ready_tasks = graph.ready_tasks, []
            to_run += [task for task in tasks if task.state is State.READY and not self._reuse_task(task)]
        graph.ready_tasks = to_run
        return progressed

    def _recall(self, family: bytes, name: str) -> Recall | None:
        if not self._journal.first_new_id:
            return None
        if family not in self._recalls:
            found = self._recalls[family] = Recall(self._journal, family)
            if not found.known:
                self._explain_change(name)
        recall = self._recalls[family]
        if recall and recall.exhausted:
            recall = self._recalls[family] = None
        return recall

    def _explain_change(self, name: str) -> None:
        assert self._driver.prints
        if name in self._explained or self._driver.prints.is_unstable(name):
            return
        # If all that the journal knows by this name is still in use, this is an addition and not an edit.
        if not all(map(self._recorder.has_family, self._journal.earlier_families(name))):
            self._explain(
                name,
                "has changed since the journal recorded it (its code, a value, module or file that it uses, "
                "or a keyword). Its tasks and their dependents run again.",
            )

    def _explain(self, name: str, news: str) -> None:
        if name not in self._explained:
            self._explained.add(name)
            log.warning("%s %s", name, news)

    def _reuse_task(self, task: Task) -> bool:
        work = task.work
        if work.screened:
            return False
        work.screened = True
        recall = self._recall(work.family, work.name)
        if not recall:
            return False
        for hit in recall.claim(0, work.place, task_tags([task])):
            opened, position = self._open(recall, hit, task), hit.result - hit.record
            if opened and position not in opened.spoiled:
                cell = self._driver.shelf.load_list(opened.page.kept)[position]
                work.result_id = hit.result
                self._note_reuse(Span(0, task, 0, 1), hit.result, hit.moved)
                self._driver.ledger.succeed_task(task, cell, self._driver.store.of_cell(cell))
                return True
        return False

    def _note_reuse(self, span: Span, result: int, moved: bool) -> None:
        span.node.work.tally.reused += span.stop - span.start
        self._recorder.record_use(span, span.stop - span.start, result)
        if moved:
            self._recorder.record_move(span, result)

    def _is_due(self, family: bytes, place: Place) -> bool:
        series, row = place
        return any(
            (stage.work.family, stage.work.series) == (family, series)
            and (row in stage.unscreened or row in stage.dirty)
            for stage in self._driver.graph.unscreened_stages
        )

    def _screen_stage(self, stage: Stage) -> bool:
        graph, work = self._driver.graph, stage.work
        recall = self._recall(work.family, work.name)
        if not recall:
            stage.screening = False
            for run in stage.unscreened:
                graph.give_back_rows(stage, *run)
            stage.unscreened = IndexSet()
            graph.taken_from(stage)
            return False
        window = first_urgent(stage, stage.unscreened)
        if not window and stage.ready.size > _ENOUGH_READY:
            return False
        length, is_due = math.inf if work.open else stage.size, functools.partial(self._is_due, work.family)
        for start, stop in stage.unscreened.take(_ROWS_AT_ONCE, *(window or (0, stage.size)), 1000):
            missed = IndexSet(start, stop)
            for hit in recall.claim(work.series, start, stage_tags(stage, start, stop), length, is_due):
                if not (opened := self._open(recall, hit, stage)):
                    continue
                id_shift = hit.result - start - hit.start
                shift = id_shift - hit.record
                usable = IndexSet(start + hit.start, start + hit.stop)
                for low, high in opened.spoiled:
                    usable.remove(low - shift, high - shift)
                for low, high in usable:
                    missed.remove(low, high)
                    self._note_reuse(Span(0, stage, low, high), low + id_shift, hit.moved)
                    chunk = Chunk(opened.page, shift, id_shift)
                    self._driver.ledger.succeed_rows(stage, low, high, chunk, opened.row_bytes)
            for run in missed:
                graph.give_back_rows(stage, *run)
        graph.taken_from(stage)
        return True

    def _open(self, recall: Recall, hit: Hit, node: Task | Stage) -> Opened | None:
        opened = self._opened.pop(hit.record, None)
        if not opened:
            record = recall.record(hit.record)
            if not record or record.cells is None:
                return None
            data, spoiled = record.cells, IndexSet()
            blobs: list[Blob] = []
            if not record.plain:
                cells, checksums = pickle.loads(data), record.blob_checksums()
                for position, cell in enumerate(cells):
                    if type(cell) in (bytes, tuple):
                        cells[position] = self._revive(cell, record, checksums, blobs, node)
                        if cells[position] is None:
                            spoiled.add(position, position + 1)
                data = encode(cells)
            page = Page(self._driver.shelf.keep(data), bool(record.plain), list(dict.fromkeys(blobs)))
            opened = Opened(record.count, page, spoiled)
        opened.unclaimed -= hit.stop - hit.start
        if opened.unclaimed:
            self._opened[hit.record] = opened
        return opened

    def _revive(
        self, cell: Cell, record: Record, checksums: dict[str, str], blobs: list[Blob], node: Task | Stage
    ) -> Cell:
        """The cell with its files checked and its classes replaced by this run's; None if that cannot be."""
        driver = self._driver
        for name in blob_names(cell):
            path = self._journal.values / name
            if file_checksum(path) != checksums[name]:
                template = "a result of %s in %s is damaged and will be computed again"
                driver.events.emit(logging.WARNING, template, node.work.name, path)
                return None
            blob = driver.store.get(name) or driver.store.adopt(name, path)
            blob.size, blob.on_disk = path.stat().st_size, True
            blobs.append(blob)
        if record.is_foreign_code(cell, self._journal.values):
            self._explain(node.work.name, f"runs again: its results hold code of Python {record.python}")
            return None
        if type(cell) is bytes:
            return cell
        externals = []
        for definition in cell[2]:
            # Otherwise the value would be of a look-alike class, and unequal to the script's own instances.
            classes = self._classes_for(definition)
            if len(classes) > 1:
                self._explain(node.work.name, f"runs again: several classes {definition[1]} could be its result's")
                return None
            if classes:
                definition, own = driver.packer.definition(classes[0])
                for blob in own:
                    blob.origin = blob.origin or (weakref.ref(node), 0)
                blobs += own
            externals.append(definition)
        return (*cell[:2], tuple(externals))

    def _classes_for(self, definition: Definition) -> list[type]:
        """The classes of this run that a recorded one may stand for. None, if the task itself made it."""
        prints = self._driver.prints
        assert prints
        candidates = prints.classes_named(*definition[:2])
        key = definition, len(candidates)
        if candidates and key not in self._counterparts:
            try:
                self._counterparts[key] = prints.counterparts(self._driver.reader.decode(definition[2]), candidates)
            except UnpackError:
                self._counterparts[key] = candidates
        return self._counterparts.get(key, [])

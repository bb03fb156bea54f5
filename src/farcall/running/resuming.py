"""Ends, without running them, the ready tasks whose results an earlier run recorded."""

import pickle
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from ..planning.graph import first_urgent
from ..planning.intervals import IndexSet
from ..planning.lanes import Span
from ..planning.nodes import Stage, State, Task
from ..storage.blobs import Blob
from ..storage.recall import Recall
from ..storage.records import Record, file_checksum
from ..worker.cells import Cell, blob_names
from ..worker.messages import encode
from .events import log
from .recorder import Recorder, stage_tags, task_tags
from .results import Chunk, Page

if TYPE_CHECKING:
    from .driver import Driver

_ROWS_AT_ONCE = 100_000
_ENOUGH_READY = 400_000


class Opened(NamedTuple):
    record: Record
    page: Page
    # Positions whose values cannot be used.
    spoiled: IndexSet


class Resumer:
    def __init__(self, driver: "Driver", recorder: Recorder) -> None:
        self._driver, self._recorder, self._journal = driver, recorder, recorder.journal
        self._recalls: dict[bytes, Recall] = {}
        self._explained: set[str] = set()
        self._opened: dict[int, Opened] = {}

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
            recall = self._recalls[family] = Recall(self._journal, family)
            if not recall.known and name not in self._explained and self._journal.knows_name(name):
                self._explained.add(name)
                log.warning(
                    "%s has changed since the journal recorded it (its code, a value, module or file that it uses, "
                    "or a keyword). Its tasks and their dependents run again.",
                    name,
                )
        return None if self._recalls[family].exhausted else self._recalls[family]

    def _reuse_task(self, task: Task) -> bool:
        work = task.work
        if work.screened:
            return False
        work.screened = True
        recall = self._recall(work.call.function.fingerprint, work.name)
        for hit in recall.claim(0, work.place, task_tags([task])) if recall else ():
            opened, position = self._open(hit.record, task), hit.result - hit.record.id
            if position not in opened.spoiled:
                cell = self._driver.shelf.load_list(opened.page.kept)[position]
                work.result_id = hit.result
                work.tally.reused += 1
                self._recorder.record_use(Span(0, task, 0, 1), 1, hit.result)
                self._driver.ledger.succeed_task(task, cell, self._driver.store.of_cell(cell))
                return True
        return False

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
        for start, stop in stage.unscreened.take(_ROWS_AT_ONCE, *(window or (0, stage.size)), 1000):
            missed = IndexSet(start, stop)
            for hit in recall.claim(work.series, start, stage_tags(stage, start, stop)):
                opened = self._open(hit.record, stage)
                id_shift = hit.result - start - hit.start
                shift = id_shift - hit.record.id
                usable = IndexSet(start + hit.start, start + hit.stop)
                for low, high in opened.spoiled:
                    usable.remove(low - shift, high - shift)
                for low, high in usable:
                    missed.remove(low, high)
                    work.tally.reused += high - low
                    self._recorder.record_use(Span(0, stage, low, high), high - low, low + id_shift)
                    row_bytes = (opened.page.kept.size + sum(b.size for b in opened.page.blobs)) / hit.record.count
                    self._driver.ledger.succeed_rows(stage, low, high, Chunk(opened.page, shift, id_shift), row_bytes)
            for run in missed:
                graph.give_back_rows(stage, *run)
        graph.taken_from(stage)
        return True

    def _open(self, record: Record, node: Task | Stage) -> Opened:
        if record.id not in self._opened:
            if len(self._opened) > 64:
                del self._opened[next(iter(self._opened))]
            assert record.cells is not None
            data, spoiled = record.cells, IndexSet()
            blobs: list[Blob] = []
            if not record.plain:
                cells, checksums = pickle.loads(data), record.blob_checksums()
                for position, cell in enumerate(cells):
                    if type(cell) is tuple:
                        cells[position] = self._revive(cell, checksums, blobs, node)
                        if cells[position] is None:
                            spoiled.add(position, position + 1)
                data = encode(cells)
            page = Page(self._driver.shelf.keep(data), bool(record.plain), list(dict.fromkeys(blobs)))
            self._opened[record.id] = Opened(record, page, spoiled)
        return self._opened[record.id]

    def _revive(self, cell: Cell, checksums: dict[str, str], blobs: list[Blob], node: Task | Stage) -> Cell:
        """The parcel with its files checked and its classes replaced by this run's; None if that cannot be."""
        driver = self._driver
        assert driver.prints
        for name in blob_names(cell):
            path = self._journal.values / name
            if file_checksum(path) != checksums[name]:
                log.warning("a result of %s in %s is damaged and will be computed again", node.work.name, path)
                return None
            blob = driver.store.get(name) or driver.store.adopt(name, path)
            blob.size, blob.on_disk = path.stat().st_size, True
            blobs.append(blob)
        externals = []
        for definition in cell[2]:
            # Otherwise the value would be of a look-alike class, and unequal to the script's own instances.
            classes: Sequence[type] = driver.prints.classes_named(*definition[:2])
            if len(classes) > 1:
                return None
            if classes:
                definition, own = driver.packer.definition(classes[0])
                for blob in own:
                    blob.origin = blob.origin or (weakref.ref(node), 0)
                blobs += own
            externals.append(definition)
        return (*cell[:2], tuple(externals))

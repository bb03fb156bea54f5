"""Joins the driver to the journal: records what ends, and ends what is already recorded."""

import collections
import itertools
import pickle
import time
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ..planning.dispatcher import Accepted
from ..planning.lanes import Assignment, Span
from ..planning.nodes import Cause, Link, Stage, Task
from ..storage.blobs import Blob
from ..storage.journal import Journal
from ..storage.recall import Tags
from ..storage.records import PYTHON, Record
from ..storage.tally import Tally
from ..worker import messages
from ..worker.messages import encode
from .columns import LinkColumn
from .fingerprints import digest
from .gathering import result_ids

if TYPE_CHECKING:
    from .driver import Driver


def task_tags(tasks: Sequence[Task]) -> Tags:
    return [[(task.work.call.fingerprint, *map(result_ids, task.needs)) for task in tasks]]


def stage_tags(stage: Stage, start: int, stop: int) -> Tags:
    columns = [column for _, column in stage.work.columns]
    passed = sum(isinstance(column, LinkColumn) for column in columns)
    ordering: Sequence[Link] = stage.links[passed:]
    tags = [column.tags(start, stop) for column in (*columns, *map(LinkColumn, ordering))]
    if stage.gate:
        stage.work.gate_tag = stage.work.gate_tag or digest(*map(result_ids, stage.gate.needs))
        tags.append([stage.work.gate_tag] * (stop - start))
    return tags


class Recorder:
    def __init__(self, driver: "Driver", journal: Journal) -> None:
        self._driver, self.journal = driver, journal
        # By family: how many calls of `submit`, or how many arrays, this run has had.
        self._counts: collections.Counter[bytes] = collections.Counter()

    def add_task(self, task: Task) -> None:
        family = task.work.family = task.work.call.function.fingerprint
        task.work.place = self._counts[family]
        self._counts[family] += 1

    def add_stage(self, stage: Stage) -> None:
        work = stage.work
        shape = (
            [(position, column.kind) for position, column in work.columns],
            len(stage.links),
            bool(stage.gate),
        )
        work.family = digest(work.call.function.fingerprint, work.call.fingerprint, shape)
        work.series = self._counts[work.family]
        self._counts[work.family] += 1
        stage.screening = True

    def record(
        self,
        assignment: Assignment,
        accepted: Accepted,
        report: messages.Report,
        results: messages.Results,
        made: Mapping[int, Sequence[Blob]],
    ) -> int:
        """Commit what a batch reported. Returns the id that belongs to the batch's first position."""
        first_id = self.journal.reserve_ids(results["count"])
        for position, node, _, _ in accepted.succeeded if assignment.tasks else ():
            node.work.result_id = first_id + position
        cells = None
        for spans in _neighbours(accepted.succeeded):
            first, last = spans[0].position, spans[-1].position + spans[-1].stop - spans[-1].start
            data = results["cells"]
            if last - first < results["count"]:
                cells = cells or pickle.loads(data)
                data = encode(cells[first:last])
            files = {blob.name: blob.path for at, some in made.items() if first <= at < last for blob in some}
            self._add_calls(spans, first_id + first, int(results["plain"]), self.journal.add_files(files), data)
            self.record_use(spans[0], last - first, first_id + first)
        for span in accepted.failed:
            failure = results["failures"][span.position]
            self._add_failed_call(span, first_id + span.position)
            self._add_failure(span, failure["type"], failure["message"], failure["traceback"], report["worker"])
        if results["final"]:
            seconds = results["seconds"]
            self._add_batch(assignment, report["worker"], report["started"], seconds, "done", results["size"])
        self.commit()
        return first_id

    def record_use(self, span: Span, count: int, result: int) -> None:
        self.journal.add("uses", span.node.work.tally.id, _row(span), count, result)

    def record_move(self, span: Span, result: int) -> None:
        series, start, extent = self._place(span)
        self.journal.add_move(span.node.work.family, series, start, span.stop - span.start, extent, result)

    def has_family(self, family: bytes) -> bool:
        return family in self._counts

    def record_unrun(self, task: Task) -> None:
        """A task whose dependency failed has no key, but its place must not look like one that a kill left open."""
        self._add_record(Span(0, task, 0, 1), 1, self.journal.reserve_ids(1), None, "{}", [[None]], None)

    def record_loss(
        self,
        assignment: Assignment,
        kind: str,
        worker: str,
        started: float,
        given_up: Span | None,
        error: Exception | None,
    ) -> None:
        if given_up:
            self._add_failed_call(given_up, self.journal.reserve_ids(1))
            self._add_failure(given_up, type(error).__name__, str(error), "", worker)
        if assignment.work:
            assignment.work.failed += bool(given_up)
            assignment.work.retried += assignment.kept - assignment.settled - bool(given_up)
            self._add_batch(assignment, worker, started, max(0, time.time() - started), kind, 0)

    def record_doom(self, tally: Tally, start: int, count: int, cause: Cause) -> None:
        self.journal.add(
            "failures", tally.id, start, count, "DependencyFailed", cause.error.summary, "", "", cause.name
        )

    def record_output(self, node: Task | Stage, name: str, stream: str, text: str) -> None:
        self.journal.add("output", node.work.tally.id, name, stream, text)

    def commit(self, state: str = "running") -> None:
        self.journal.set_tallies(self._driver.ledger.tallies)
        self.journal.commit(state, self._driver.status.waiting)

    def _place(self, span: Span) -> tuple[int, int, int]:
        """The series, the position in it, and its length so far."""
        work = span.node.work
        if isinstance(span.node, Stage):
            return work.series, span.start, span.node.size
        return 0, work.place, self._counts[work.family]

    def _add_calls(self, spans: Sequence[Span], first: int, plain: int | None, blobs: str, cells: bytes | None) -> None:
        _, node, start, stop = spans[0]
        tags = stage_tags(node, start, stop) if isinstance(node, Stage) else task_tags([span.node for span in spans])
        self._add_record(spans[0], len(tags[0]), first, plain, blobs, tags, cells)

    def _add_failed_call(self, span: Span, first: int) -> None:
        if span.node.work.call:
            self._add_calls([span], first, None, "{}", None)

    def _add_record(
        self, span: Span, count: int, first: int, plain: int | None, blobs: str, tags: Tags, cells: bytes | None
    ) -> None:
        work = span.node.work
        record = Record(first, count, work.family, *self._place(span), plain, PYTHON, blobs, encode(tags), cells)
        self.journal.add_record(record, work.name)

    def _add_failure(self, span: Span, kind: str, message: str, traceback: str, worker: str) -> None:
        self.journal.add("failures", span.node.work.tally.id, _row(span), 1, kind, message, traceback, worker, None)

    def _add_batch(
        self, assignment: Assignment, worker: str, started: float, seconds: float, outcome: str, size: int
    ) -> None:
        node, flight = assignment.stage or assignment.tasks[0], assignment.work
        counts = assignment.settled, flight.failed, flight.retried
        self.journal.add(
            "batches", node.work.tally.id, worker, started, seconds, *counts, outcome, flight.bytes_sent, size
        )


def _row(span: Span) -> int:
    row: int = span.node.work.number if isinstance(span.node, Task) else span.start
    return row


def _neighbours(spans: Sequence[Span]) -> list[list[Span]]:
    """Groups that can share a record: one run of a stage, or calls of one function that followed each other."""
    if spans and isinstance(spans[0].node, Stage):
        return [[span] for span in spans]

    def key(numbered: tuple[int, Span]) -> tuple[Any, ...]:
        count, (position, task, _, _) = numbered
        work = task.work
        return (
            work.family,
            work.tally,
            position - count,
            work.place - count,
            work.number - count,
        )

    live = [span for span in spans if span.node.work.call]
    return [[span for _, span in group] for _, group in itertools.groupby(enumerate(live), key)]

"""This module is the journal of a run that has one."""

import collections
import functools
import json
import pickle
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from ..blobs.store import Blob
from ..planning.batches import Accepted, BatchRecord, checkpoints_of
from ..protocol.batches import Failure, Fault, Printed, encode
from ..protocol.facts import Watching
from ..protocol.pipes import BARS, NEEDS_PRIVILEGES
from ..system.event_log import log
from ..system.threads import Runnable, Threads
from ..work.calls import FormerKey, KeptCall
from ..work.cell_runs import CellRun
from ..work.failures import Cause, Causes
from ..work.intervals import IndexSet
from ..work.nodes import DataColumn, FormerPlace, Node, Span, Stage, Task
from ..work.tally import Tally
from .activity import Activity, Adopted
from .adoption.manifests import RunFacts, describe
from .base import Found, Journal, Judged, KeepErrand, Reuse, ReusedTasks, Writer
from .checkpoints import STARTS_AGAIN, Claimant
from .database import Database
from .failed_calls import FailedCallWriter
from .files.evidence import Evidence
from .files.overwritten import CANNOT_START_AGAIN, OverwrittenFiles
from .lookups import Lookups
from .notebook.writing import LabNotebook
from .records import PYTHON, Record
from .renewing import Renewals
from .repeats import RepeatedCells
from .result_index import Tags
from .resuming import Resumer
from .sparing.comparing import Comparer
from .tags import neighbours, stage_family, tags_of

_PATIENCE = 0.2
# Tasks of fewer seconds are not worth reading their inputs twice.
_WORTH_ADOPTING = 2


class Recorder(Journal):
    """The recorder collects what the driver wants written, as functions, and a thread of its own calls them.

    All that waits when the writer's turn comes goes into one commit, so a slow disk makes commits larger and not later.
    """

    keeps_results = True

    def __init__(
        self,
        database: Database,
        resumer: Resumer,
        lookups: Lookups,
        writer: Threads,
        notebook: LabNotebook,
        comparer: Comparer,
        repeats: RepeatedCells,
    ) -> None:
        super().__init__()
        self._notebook, self._comparer, self._findings = notebook, comparer, lookups.findings
        self._database, self._resumer, self._writer, self._repeats = database, resumer, writer, repeats
        self._lookups, self._checkpoints, self._judge = lookups, lookups.checkpoints, lookups.judge
        self._failed_calls, self._activity = FailedCallWriter(database), Activity([], {})
        self._renewals = Renewals(database)
        self.draws, self.last_started = lookups.judge.draws, database.seconds_since_starts()
        self._next_id: int = database.first_new_id
        # By family: how many calls of `submit`, or how many arrays, this run has had.
        self._counts: dict[bytes, int] = {}
        self._changed: set[Tally] = set()
        self._state, self._waiting = "running", ""
        # What adds the rows of the next commit; and the commits that wait for the writer, each with whom to tell.
        self._writes: list[Runnable] = [self._failed_calls.drop_earlier]
        self._commits: collections.deque[tuple[list[Runnable], Runnable | None]] = collections.deque()
        self._failure: BaseException | None = None
        self._adoption = lookups.adoption
        self._adoption.commit = self._commit_and_wait
        kinship = lookups.judge.recorder.kinship
        self._facts = RunFacts(database.run, database.first_new_id, PYTHON, kinship)

    def add_task(self, task: Task) -> None:
        assert task.call
        self._add(task, task.call.function.key)
        if task.call.former_keys:
            task.former = [self._count(task, key.function, key) for key in task.call.former_keys]
        if task.cell_run:
            self._add_to_cell(task, task.cell_run)
        if task.needs and task.needs_lookup and any(self._comparer.compares(need.node) for need, _ in task.call.inputs):
            task.may_be_spared = self._lookups.may_have

    def add_stage(self, stage: Stage) -> None:
        self._add(stage, stage_family(stage))
        assert stage.call
        former: list[tuple[FormerKey, DataColumn | None]] = [(key, None) for key in stage.call.former_keys]
        if stage.former_calls and stage.former_calls[0].format == 1:
            former.append(stage.former_calls)
        stage.former = [self._count(stage, stage_family(stage, *each), *each) for each in former]
        if stage.cell_run:
            self._add_to_cell(stage, stage.cell_run)
        self._resumer.add_stage(stage)

    def allow_errands(self, keep: KeepErrand, batches_out: Callable[[], Sequence[BatchRecord]]) -> None:
        self._overwritten, self._batches_out = OverwrittenFiles(keep, batches_out), batches_out

    def watching(self, node: Node) -> Watching:
        watching = self._judge.recorder.watching(node, may_trace=self.may_trace(node))
        if self._adoption.inheritance.is_used and node.options.check_files:
            self._judge.folder.follow_provisionally()
            watching = watching._replace(may_outlive=watching.seconds is None or watching.seconds > _WORTH_ADOPTING)
        return watching if node.options.errand else watching._replace(overwritten=self._overwritten.paths())

    def halted(self, batch: BatchRecord, position: int | None, fault: Fault) -> str:
        node, name = batch.span_at(position or 0).node, batch.label(position)
        if fault.reason != NEEDS_PRIVILEGES:
            return self._overwritten.restore_for(batch, node, name, fault)
        super().halted(batch, position, fault)
        log.info("%s starts a program that cannot be traced, so it runs again without", name)
        if fault.has_changed_inputs:
            return f"{name} starts a program that cannot be traced. {CANNOT_START_AGAIN} Set FARCALL_WATCH=python."
        return ""

    def is_restoring(self, paths: Sequence[str]) -> bool:
        return self._overwritten.are_being_restored(paths)

    def finish_files(self) -> bool:
        return self._overwritten.restore_order()

    def would_disturb(self, errand: Node) -> bool:
        return self._overwritten.would_disturb(errand)

    def look_up(self, nodes: Iterable[Node], then: Callable[[list[Found]], object]) -> list[Node]:
        return self._resumer.look_up(self._repeats.let_through(nodes, self._commit), self._counts, then)

    def commit(self, then: Callable[[], object]) -> None:
        self._commit(then)

    def take_answer(self, found: list[Found]) -> tuple[list[Reuse], list[Span]]:
        self._overwritten.add(each for each in found if isinstance(each, Writer))
        reused, asked = self._resumer.take_answer(found)
        for reuse in reused:
            if isinstance(reuse, ReusedTasks):
                span, count = Span(reuse.tasks[0], 0, 1), len(reuse.tasks)
                result, identity = reuse.result, reuse.identity
                for own, task in enumerate(reuse.tasks, identity):
                    task.result_id = own
            else:
                span, count = Span(reuse.stage, reuse.start, reuse.stop), reuse.stop - reuse.start
                result, identity = reuse.start + reuse.result_shift, reuse.start + reuse.chunk.id_shift
            node = span.node
            if reuse.vouched_record is not None:
                content = functools.partial(self._renewals.content, reuse.vouched_record, result, count, reuse.restated)
                result = self.reserve_ids(count)
                self._add_calls([span], count, result, content, identity)
            node.tally.reused += count
            self._add_row("uses", node.tally.id, node.number(span.start), count, result)
            if reuse.moved:
                series, start, extent = self._place(span)
                self._add_row("moves", node.family, self._next_id, series, start, count, extent, result)
        return reused, asked

    def keep_files(self, blobs: Iterable[Blob]) -> Mapping[str, str | None]:
        return self._database.add_files({blob.name: blob.path for blob in blobs})

    def reserve_ids(self, count: int) -> int:
        self._next_id += count
        return self._next_id - count

    def describe(self, batch: BatchRecord) -> Callable[[], bytes]:
        if batch.options.errand:
            return bytes
        batch.first_id = self.reserve_ids(batch.count)
        for node, _, _, position in batch.open:
            if isinstance(node, Task):  # The key of a call that follows it in the batch holds this.
                node.result_id = batch.first_id + position
        return describe(batch, self._facts, batch.first_id, self._place, self._findings)

    def adopted(self) -> Adopted:
        return self._adoption.adopted

    def take_adopted_output(self) -> list[tuple[str, str, str]]:
        output = self._adoption.output
        return [output.popleft()[1:] for _ in range(len(output))]

    def stop_adopted(self, rows: Mapping[Node, IndexSet]) -> None:
        if self._adoption.is_active:
            self._adoption.to_stop.extend(rows.items())

    def record(self, batch: BatchRecord, accepted: Accepted, then: Callable[[], object]) -> None:
        outcome, first_id = accepted.outcome, accepted.first_id
        if batch.options.errand:  # Only what it has done to files counts.
            self._writes.append(functools.partial(self._judge.recorder.evidence, batch.node, outcome, {}, ()))
            self._commit(then)
            return
        self._overwritten.add_computed(batch, accepted)
        self._writes.append(functools.partial(self._notebook.write_timings, accepted))
        for node, _, _, position in (*accepted.succeeded, *accepted.failed):
            if isinstance(node, Task):
                node.result_id = first_id + position
        cells = functools.cache(lambda: pickle.loads(outcome.cells))
        resumed = checkpoints_of(accepted.succeeded) if batch.checkpoints else {}
        evidence = functools.cache(lambda: self._evidence(batch, accepted, resumed))
        if outcome.files:  # Also if all have failed: later tasks may depend on what these read.
            self._writes.append(evidence)
        if batch.saved or batch.checkpoints:
            self._drop_checkpoints(accepted.succeeded)
        for spans in neighbours(accepted.succeeded):
            first, node = spans[0], spans[0].node
            positions = range(first.position, spans[-1].positions.stop)
            content = functools.partial(_content, accepted, positions, cells, evidence)
            self._add_calls(spans, len(positions), first_id + first.position, content)
            self._add_row("uses", node.tally.id, node.number(first.start), len(positions), first_id + first.position)
            self._changed.add(node.tally)
        for span in accepted.failed:
            self._add_failed_calls(span, first_id + span.position)
        if accepted.failed:
            self._writes.append(functools.partial(self._write_failures, accepted))
        if outcome.final:
            self._add_batch(batch, accepted.worker, accepted.started, outcome.seconds, "done", outcome.size)
        # The parts of a batch are shown in their order, so one that has nothing to compare waits its turn too.
        if (compared := self._comparer.prepare(accepted)) or (self._comparer.is_in_use and batch.uncommitted[1:]):
            then = functools.partial(self._comparer.start, compared, functools.partial(self._commit_apart, then=then))
        self._commit(then)

    def record_loss(
        self, batch: BatchRecord, kind: str, worker: str, started: float, given_up: tuple[Span, Cause] | None
    ) -> None:
        if batch.options.errand:
            return
        if given_up:
            span, cause = given_up
            node, error = span.node, cause.error
            self._add_failed_calls(span, self.reserve_ids(1))
            row = node.tally.id, node.number(span.start), 1, type(error).__name__, str(error), "", worker, None
            self._add_row("failures", *row)
        self._add_batch(batch, worker, started, max(0, time.time() - started), kind, 0)

    def record_checkpoint(self, span: Span, checkpoint: Blob, attempt: str) -> None:
        if span.node.options.errand:
            return
        node, place, replaced = span.node, self._place(span)[:2], (span.node.checkpoints or {}).get(span.start)
        tags = tags_of([span], self._findings)

        def write() -> None:
            self._checkpoints.add(Claimant(node, span.start, place, list(tags()), 0), checkpoint, attempt, replaced)

        self._writes.append(write)
        self._drop_checkpoints([span])
        self._commit(None)

    def record_stop(self, batch: BatchRecord) -> None:
        stops, now = self._checkpoints.stops, time.time_ns()
        for checkpoint in checkpoints_of(batch.open).values():
            stops.times[checkpoint.name] = now
            self._writes.append(functools.partial(stops.settle, checkpoint.name, now))

    def judge_checkpoints(self, spans: Sequence[Span], then: Callable[[Callable[[], Judged]], object]) -> bool:
        saved = [
            (Span(node, row, row + 1), checkpoint)
            for node, start, stop, _ in spans
            for row, checkpoint in (node.checkpoints or {}).items()
            if start <= row < stop and not node.options.errand
        ]

        def judge() -> Judged:
            since = time.time_ns()
            verdicts = [(span, self._checkpoints.judge(span.node, checkpoint)) for span, checkpoint in saved]
            stale = [(span, verdict.finding) for span, verdict in verdicts if verdict.finding]
            return Judged(stale, [path for _, verdict in verdicts for path in verdict.paths], since)

        if saved:
            self._renew_leases()
            self._commit(functools.partial(then, judge))
        return bool(saved)

    def drop_checkpoint(self, span: Span, finding: str) -> None:
        log.warning(STARTS_AGAIN, span.node.label(span.start), finding)
        self._drop_checkpoints([span])
        if span.node.checkpoints:
            span.node.checkpoints.pop(span.start, None)

    def record_failed_call(self, node: Node, row: int, call: KeptCall) -> None:
        self._writes.append(functools.partial(self._failed_calls.add, node.tally.id, node.number(row), call))
        self._commit(None)

    def record_activity(self, activity: Activity) -> None:
        if activity != self._activity:
            self._activity = activity
            self._writes.append(functools.partial(self._database.set_activity, activity))

    def record_unrun(self, span: Span, causes: Causes) -> None:
        if span.node.options.errand:
            return
        self._writes.append(functools.partial(self._write_unrun, span, causes))
        if isinstance(span.node, Task):
            # It has no key, but its place must not look like one that a kill left open.
            self._add_record(span, 1, self.reserve_ids(1), lambda: [[None]], None)

    def record_output(self, node: Node, name: str, printed: Printed) -> None:
        if printed.stream != BARS:  # The last state of a bar comes again, as a line.
            text = printed.text.encode(errors="replace").decode()  # SQLite takes no bytes that were not UTF-8.
            self._add_row("output", node.tally.id, name, printed.stream, text)

    def record_status(self, tallies: Iterable[Tally], waiting: str, state: str = "running") -> None:
        self._changed.update(tallies)
        self._resumer.explain_arguments(is_last=state != "running")
        if state == "running":
            self._resumer.follow_earlier_runs()
            self._renew_leases()
        self._writes.append(functools.partial(self._set_state, state, waiting))
        self._commit(None)
        if state == "finished":
            self._writes.append(functools.partial(self._checkpoints.drop_edited, set(self._counts)))
            self._commit(None)

    def flush(self) -> None:
        self._writer.wait_until_idle()
        self._comparer.wait_until_idle()
        self._writer.wait_until_idle()
        if self._failure:
            raise self._failure

    def _add(self, node: Node, family: bytes) -> None:
        if not node.serial:  # It is the first of its tally.
            self._judge.folder.note_first_task()
            self._comparer.add(node)
        self._notebook.add(node)
        node.needs_lookup = (self._lookups.is_resuming and node.options.reuse) or self._adoption.is_active
        node.family, node.place = family, self._take_place(node, family)
        self._changed.add(node.tally)

    def _add_to_cell(self, node: Node, run: CellRun) -> None:
        if self._repeats.is_known(node.name, run):  # What the user has just edited needs no explanation.
            self._resumer.expect(node.family)
        self._repeats.add(node, run)

    def _count(self, node: Node, family: bytes, key: FormerKey, calls: DataColumn | None = None) -> FormerPlace:
        return FormerPlace(family, self._take_place(node, family), key, calls)

    def _take_place(self, node: Node, family: bytes) -> int:
        return self._repeats.place(node.cell_run, family, self._new_place) if node.cell_run else self._new_place(family)

    def _new_place(self, family: bytes) -> int:
        place = self._counts.get(family, 0)
        self._counts[family] = place + 1
        return place

    def _place(self, span: Span) -> tuple[int, int, int]:
        """Return a span's series, its position in that, and the series' length so far."""
        node = span.node
        if isinstance(span.node, Stage):
            return node.place, span.start, span.node.size
        return 0, node.place, self._counts[node.family]

    def _renew_leases(self) -> None:
        if files := [blob.name for batch in self._batches_out() for blob in checkpoints_of(batch.open).values()]:
            self._writes.append(functools.partial(self._checkpoints.stops.renew, files))

    def _drop_checkpoints(self, spans: Sequence[Span]) -> None:
        for checkpoint in checkpoints_of(spans).values():
            self._writes.append(functools.partial(self._checkpoints.drop, checkpoint.name))

    def _add_calls(
        self,
        spans: Sequence[Span],
        count: int,
        first_id: int,
        content: "_Content | None",
        origin: int | None = None,
    ) -> None:
        self._add_record(spans[0], count, first_id, tags_of(spans, self._findings), content, origin)

    def _add_failed_calls(self, span: Span, first_id: int) -> None:
        if span.node.call:
            self._add_calls([span], span.stop - span.start, first_id, None)

    def _add_record(
        self,
        span: Span,
        count: int,
        first_id: int,
        tags: Callable[[], Tags],
        content: "_Content | None",
        origin: int | None = None,
    ) -> None:
        name, family, place = span.node.name, span.node.family, self._place(span)

        def write() -> None:
            plain, blobs, cells, files = content() if content else (None, "{}", None, None)
            record = Record(first_id, count, family, *place, plain, PYTHON, blobs, encode(tags()), cells, files, origin)
            self._database.add_record(record, name)

        self._writes.append(write)

    def _add_batch(
        self, batch: BatchRecord, worker: str, started: float, seconds: float, outcome: str, size: int
    ) -> None:
        stage = batch.node.tally.id
        counts = batch.ended, batch.failed, batch.retried
        self._add_row("batches", stage, worker, started, seconds, *counts, outcome, batch.bytes_sent, size)

    def _add_row(self, table: str, *row: Any) -> None:
        self._writes.append(functools.partial(self._database.add, table, *row))

    def _commit(self, then: Runnable | None) -> None:
        changed, self._changed = self._changed, set()
        self._writes.append(functools.partial(self._database.set_tallies, changed))
        self._commits.append((self._writes, then))
        self._writes = []
        self._writer.run(self._write_all)

    def _commit_apart(self, writes: list[Runnable], then: Runnable) -> None:
        """Have the writer's thread add some rows, and commit them. This is for any thread but the driver's."""
        self._commits.append((writes, then))
        self._writer.run(self._write_all)

    def _commit_and_wait(self, write: Runnable) -> None:
        is_committed = threading.Event()
        self._commit_apart([write], is_committed.set)
        while not is_committed.wait(_PATIENCE):
            if self._failure:
                raise self._failure

    # In the writer's thread

    def _write_all(self) -> None:
        commits = [self._commits.popleft() for _ in range(len(self._commits))]
        if self._failure or not commits:
            return
        try:
            for writes, _ in commits:
                for write in writes:
                    write()
            self._notebook.save(self._state)
            self._comparer.save()
            self._checkpoints.save()
            self._lookups.differences.save()
            self._judge.before_commit(self._state)
            self._database.commit(self._state, self._waiting)
            self._judge.after_commit(self._state)
            self._checkpoints.remove_files()
        except BaseException as error:
            self._failure = error
            raise
        for _, then in commits:
            if then:
                then()

    def _evidence(self, batch: BatchRecord, accepted: Accepted, resumed: Mapping[int, Blob]) -> Evidence | None:
        """Return what a batch has used. Tasks that went on from a checkpoint inherit what led up to that."""
        inherited = {at: self._checkpoints.used_before(blob, batch.name) for at, blob in resumed.items()}
        names = {span.node.name for span in accepted.succeeded}
        return self._judge.recorder.evidence(batch.node, accepted.outcome, inherited, names)

    def _set_state(self, state: str, waiting: str) -> None:
        self._state, self._waiting = state, waiting

    def _write_failures(self, accepted: Accepted) -> None:
        failures = pickle.loads(accepted.outcome.failures)
        for span in accepted.failed:
            node = span.node
            for row, position in enumerate(span.positions, span.start):
                failure = Failure._make(failures[position])
                texts = failure.type, failure.message, failure.traceback
                self._database.add("failures", node.tally.id, node.number(row), 1, *texts, accepted.worker, None)

    def _write_unrun(self, span: Span, causes: Causes) -> None:
        node = span.node
        step = span.stop - span.start if isinstance(causes, Cause) else 1
        for row in range(span.start, span.stop, step):
            cause = causes.at(row)
            texts = "DependencyFailed", cause.summary, "", "", cause.name
            self._database.add("failures", node.tally.id, node.number(row), step, *texts)


# Gives a record's `plain`, `blobs`, `cells` and `files`.
_Content = Callable[[], tuple[int, str, bytes, bytes | None]]


def _content(
    accepted: Accepted, positions: range, cells: Callable[[], list[Any]], evidence: Callable[[], Evidence | None]
) -> tuple[int, str, bytes, bytes | None]:
    files = whole.part(positions.start, positions.stop).encode() if (whole := evidence()) else None
    outcome = accepted.outcome
    data = outcome.cells if len(positions) == outcome.ended else encode(cells()[positions.start : positions.stop])
    names = (blob.name for position, blobs in accepted.blobs.items() if position in positions for blob in blobs)
    return int(outcome.plain), json.dumps({name: accepted.checksums[name] for name in names}), data, files

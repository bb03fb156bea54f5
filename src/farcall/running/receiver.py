"""What comes back from the engine: results, prints, crashes and losses."""

import functools
import logging
import pickle
import time
import weakref
from collections.abc import Mapping, Sequence
from concurrent.futures import CancelledError, Future
from typing import TYPE_CHECKING, Any

from ..backends.base import BatchLost, Disconnected, Reply
from ..errors import BackendError, TaskTimeout, UnpackError, WorkerLost
from ..planning import dispatcher as blame
from ..planning.dispatcher import Accepted
from ..planning.lanes import Assignment, Span
from ..planning.nodes import Cause
from ..planning.pacing import Pace
from ..storage.blobs import NOWHERE, Blob
from ..storage.shelf import unhold
from ..worker import messages
from .results import Chunk, Page
from .work import Failure

if TYPE_CHECKING:
    from .driver import Driver

_BLAME = {"crash": blame.CRASH, "timeout": blame.TIMEOUT}


class Receiver:
    def __init__(self, driver: "Driver") -> None:
        self._driver, self._dispatcher, self._ledger = driver, driver.dispatcher, driver.ledger
        # When a batch last reported anything; None until one has.
        self.heard_at: float | None = None

    def landed(self, attempt: int, future: "Future[Reply]") -> None:
        try:
            reply = future.result()
        except (Exception, CancelledError) as error:
            self.failed(attempt, error)
            return
        # Adopted even if the reply is late or repeated, because dropping them is what frees them.
        blobs = {name: self._adopt(name, reference) for name, reference in reply.blobs.items()}
        self.reported(attempt, reply.data, blobs)

    def reported(self, attempt: int, data: bytes, blobs: Mapping[str, Blob] | None = None) -> None:
        """`blobs` is None for a report from a batch that still runs."""
        assignment = self._dispatcher.in_flight.get(attempt)
        if not assignment:
            return
        self._driver.sender.placed(assignment)
        report: messages.Report = pickle.loads(data)
        results, fault = report.get("results"), report.get("fault")
        if report["output"]:
            self._show_output(assignment, report)
        if results:
            try:
                self._bring_needed(results, blobs or {})
            except (BatchLost, Disconnected) as error:
                self.failed(attempt, error)
                return
            self._accept(assignment, report, results, blobs or {})
        if fault and blobs is not None:
            self._fault(assignment, report, fault)

    def failed(self, attempt: int, error: BaseException) -> None:
        assignment = self._dispatcher.in_flight.get(attempt)
        driver = self._driver
        if not assignment:
            return
        if isinstance(error, Disconnected):
            driver.sender.disconnected(driver.engine.generation, error)
        elif isinstance(error, BackendError) and not isinstance(error, BatchLost):
            driver.abort(error)
        else:
            missing = [driver.store.get(name) for name in getattr(error, "missing", ())]
            for blob in filter(None, missing):
                self.forget_reference(blob)
            worker = getattr(error, "worker", "") or "its worker"
            # A missing input is no fault of the task. It still counts a little, so that it cannot recur for ever.
            weight = blame.LOSS / 10 if missing or getattr(error, "blameless", False) else blame.LOSS
            self._lose(assignment, "lost", weight, None, worker, str(error) or repr(error), time.time())

    def forget_reference(self, blob: Blob) -> None:
        reference, blob.reference = blob.reference, NOWHERE
        self._driver.engine.release(reference)

    def _adopt(self, name: str, reference: Any) -> Blob:
        blob = self._driver.store.get(name) or self._driver.store.adopt(name)
        blob.reference = reference
        if blob.path.exists():
            blob.size, blob.on_disk = blob.path.stat().st_size, True
        return blob

    def _bring_needed(self, results: messages.Results, blobs: Mapping[str, Blob]) -> None:
        for position, names in results["blobs"].items():
            if self._driver.recorder or position in results["failures"]:
                for name in names:
                    self._driver.engine.bring(blobs[name])

    def _accept(
        self,
        assignment: Assignment,
        report: messages.Report,
        results: messages.Results,
        blobs: Mapping[str, Blob],
    ) -> None:
        driver, failures = self._driver, results["failures"]
        self.heard_at = time.monotonic()
        handed_back = assignment.tasks[results["kept"] : assignment.kept]
        retryable = {position: failure["own"] for position, failure in failures.items()}
        accepted = self._dispatcher.accept(
            assignment.attempt, results["count"], results["kept"], retryable, results["final"]
        )
        self._ledger.not_started(handed_back)
        self._observe(assignment, results)
        made = {position: [blobs[name] for name in names] for position, names in results["blobs"].items()}
        cells = pickle.loads(results["cells"]) if assignment.tasks else None
        assignment.work.failed += len(accepted.failed)
        assignment.work.retried += len(accepted.retried)
        first_id = driver.recorder.record(assignment, accepted, report, results, made) if driver.recorder else 0
        # Only now that the journal has them may anybody see the results.
        if cells is None:
            self._end_rows(accepted, results, made, first_id)
        else:
            for position, task, _, _ in accepted.succeeded:
                self._ledger.succeed_task(task, cells[position], made.get(position, ()))
        for span in accepted.retried:
            label, failure = span.node.work.label(span.start), failures[span.position]
            driver.events.emit(
                logging.INFO, "%s raised %s on %s; trying again", label, failure["type"], report["worker"]
            )
        for span in accepted.failed:
            for blob in made.get(span.position, ()):
                blob.origin = weakref.ref(span.node), span.start
            label, failure = span.node.work.label(span.start), failures[span.position]
            driver.events.emit(logging.INFO, "%s failed on %s with %s", label, report["worker"], failure["type"])
            self._ledger.fail(span, Cause(label, self._failure(failure, made.get(span.position, ()), report["worker"])))

    def _end_rows(
        self, accepted: Accepted, results: messages.Results, made: Mapping[int, Sequence[Blob]], first_id: int
    ) -> None:
        if not accepted.succeeded:
            return
        blobs = [blob for some in made.values() for blob in some]
        page = Page(self._driver.shelf.keep(results["cells"]), results["plain"], blobs)
        for position, stage, start, stop in accepted.succeeded:
            for at, some in made.items():
                for blob in some if position <= at < position + stop - start else ():
                    blob.origin = weakref.ref(stage), start + at - position
            chunk = Chunk(page, position - start, first_id + position - start)
            self._ledger.succeed_rows(stage, start, stop, chunk, results["size"] / results["count"])

    @staticmethod
    def _observe(assignment: Assignment, results: messages.Results) -> None:
        count, durations = results["count"], results["durations"]
        size = results["size"] / max(1, count)
        if not results["final"]:
            # A slow task holds the batch up, and those that were handed back may be as slow.
            slow = [assignment.stage] if assignment.stage else assignment.tasks[max(0, results["kept"] - 1) :][:1]
            for node in slow:
                node.pace.observe(results["seconds"], size)
        elif assignment.stage:
            assignment.stage.pace.observe(max([results["seconds"] / max(1, count), *durations]), size, max(1, count))
        elif durations:
            by_pace: dict[Pace, list[float]] = {}
            for task, seconds in zip(assignment.tasks, durations, strict=False):
                by_pace.setdefault(task.pace, []).append(seconds)
            for pace, all_seconds in by_pace.items():
                overran = count < assignment.count and pace is assignment.tasks[count - 1].pace
                pace.observe(
                    max(sum(all_seconds) / len(all_seconds), overran * all_seconds[-1]), size, len(all_seconds)
                )

    def _failure(self, failure: messages.Failure, blobs: Sequence[Blob], worker: str) -> Failure:
        summary = f"{failure['type']}: {failure['message'][:500]}"
        held, text = (
            self._driver.shelf.hold(failure["cell"]),
            self._driver.shelf.hold(failure["traceback"].encode(errors="replace")),
        )
        return Failure(
            summary, functools.partial(self._exception, held, blobs, text, failure["missing_module"], worker)
        )

    def _exception(
        self, held: Any, blobs: Sequence[Blob], text: Any, missing: str | None, worker: str
    ) -> BaseException:
        try:
            error: BaseException = self._driver.reader.decode(unhold(held))
        except Exception as unpacking:
            error = UnpackError(
                f"the task failed, and its exception cannot be rebuilt here ({unpacking}):\n{unhold(text).decode()}"
            )
        version = missing and self._driver.collector.version_of(missing.partition(".")[0])
        if version:
            advice = f"Worker {worker} lacks {missing}; the client has {version}. Install it on the workers."
            if isinstance(error, UnpackError):
                error.args = (f"{error}\n{advice}",)
            else:
                error.add_note(advice)
        return error

    def _fault(self, assignment: Assignment, report: messages.Report, fault: messages.Fault) -> None:
        kind, worker, text = fault["kind"], report["worker"], fault["text"]
        if kind == "broken" and self.heard_at is None:
            self._driver.abort(BackendError(f"worker {worker} cannot run tasks: {text}"))
            return
        if kind == "timeout":
            text = f"it ran longer than its timeout of {assignment.policy.timeout:g} s and was stopped"
        culprit = fault["row"] if fault["row"] >= 0 else None
        self._lose(assignment, kind, _BLAME.get(kind, blame.LOSS), culprit, worker, text, report["started"])

    def _lose(
        self,
        assignment: Assignment,
        kind: str,
        weight: float,
        culprit: int | None,
        worker: str,
        text: str,
        started: float,
    ) -> None:
        driver = self._driver
        name = _label(assignment, culprit)
        given_up = self._dispatcher.lose(assignment.attempt, time.monotonic(), weight, culprit)
        if culprit is not None:
            self._ledger.not_started(assignment.tasks[max(culprit + 1, assignment.settled) : assignment.kept])
        outlook = "giving up" if given_up else "it will run again"
        driver.events.emit(logging.WARNING, "%s on %s: %s; %s", name, worker, text.partition(". Its last")[0], outlook)
        error: Exception | None = None
        if given_up and kind == "timeout":
            error = TaskTimeout(f"{name} on {worker}: {text}")
        elif given_up:
            error = WorkerLost(f"{name} was lost {assignment.losses} times, last on {worker}: {text}")
        if driver.recorder:
            driver.recorder.record_loss(assignment, kind, worker, started, given_up, error)
        if given_up and error:
            self._ledger.fail(given_up, Cause(name, Failure.of(error)))

    def _show_output(self, assignment: Assignment, report: messages.Report) -> None:
        for number, row, stream, text in report["output"]:
            if number > assignment.work.printed:
                assignment.work.printed = number
                name = _label(assignment, row)
                self._driver.progress.printed(name, stream, text)
                if self._driver.recorder:
                    self._driver.recorder.record_output(_span(assignment, row or 0).node, name, stream, text)


def _span(assignment: Assignment, position: int) -> Span:
    position = min(position, assignment.count - 1)
    return next(assignment.spans(position, position + 1))


def _label(assignment: Assignment, position: int | None) -> str:
    span = _span(assignment, position or 0)
    label: str = span.node.work.label(span.start)
    return f"{label} and {assignment.count - 1} more" if position is None and assignment.count > 1 else label

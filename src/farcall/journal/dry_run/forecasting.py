"""This module works out, for each stage of a dry run, which tasks would run, why, and for how long."""

import collections
import dataclasses
import functools
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from ...protocol.facts import KINDS_OF_OUTPUT
from ...system.file_states import FOLDER
from ...work.intervals import IndexSet, Interval
from ...work.nodes import Node, Span
from ...work.tally import Tally
from .. import schema
from ..base import Found, Reuse, ReusedTasks, Writer
from ..database import Database, storable
from ..explaining import Explainer
from ..files.evidence import Evidence, read_evidence
from ..history import EarlierStages
from ..notebook.blocks import load_block
from ..recording import Recorder

# This is why no worker has answered. A reason that holds it is one of the unknown.
NO_WORKER = "a dry run starts none"
_MOST_FINDINGS = 5
_RUNNING = "a job is at it since an earlier run, and the run would wait for that"
_REPLAYED = "a later task has overwritten a file of it. It runs again only if a task that runs needs that file"
_MEAN_SECONDS = """
SELECT total(seconds) / sum(count) FROM batches JOIN stages ON (stages.run, stages.id) = (batches.run, stage)
WHERE name = ? AND outcome = 'done'
"""
_TIMINGS = """
SELECT result, count, block FROM timings
WHERE result < ?2 AND result >= (SELECT coalesce(max(result), 0) FROM timings WHERE result <= ?1)
"""


@dataclasses.dataclass
class StageForecast:
    """This is what a run would do with one stage. Its tasks go by their numbers."""

    tally: Tally
    # By the reason: the tasks that would run or may, and those that only a worker could judge.
    to_run: dict[str, IndexSet] = dataclasses.field(default_factory=dict)
    unknown: dict[str, IndexSet] = dataclasses.field(default_factory=dict)
    # How many of `to_run` the tally counts as reused.
    replayed: int = 0
    # About how long all those took before, if the journal knows.
    seconds: float | None = None


class Reasons(Explainer):
    """This keeps the explanations that a run would log, and keeps them for every task."""

    def __init__(self, journal: Path) -> None:
        super().__init__(journal)
        self.by_name: dict[str, str] = {}
        self.by_stage: dict[Tally, dict[str, IndexSet]] = collections.defaultdict(dict)

    def explain(self, name: str, news: str) -> None:
        self.by_name.setdefault(name, f"it {news.removesuffix('.')}")

    def explain_change(self, name: str, news: str, *, can_be_kept: bool = True) -> None:
        self.explain(name, news.rpartition(". ")[0])  # The last sentence only says that tasks run.

    def explain_files(self, node: Node, rows: range, finding: str) -> None:
        known = self.by_stage[node.tally]
        if finding not in known and len(known) >= _MOST_FINDINGS:
            is_unknown = NO_WORKER in finding
            finding = f"no worker could check other things ({NO_WORKER})" if is_unknown else "other things have changed"
        self.add(node, rows, finding)

    def explain_running(self, node: Node, row: int) -> None:
        self.add(node, range(row, row + 1), _RUNNING)

    def add(self, node: Node, rows: range, reason: str) -> None:
        self.by_stage[node.tally].setdefault(reason, IndexSet()).add(node.number(rows.start), node.number(rows.stop))


class Forecaster(Recorder):
    """The forecaster is a recorder that drops what it would write. It hears of the tasks that would have been sent."""

    def __init__(self, reasons: Reasons, database: Database, *parts: Any) -> None:
        super().__init__(database, *parts)
        self._reasons, self._history = reasons, EarlierStages(database)
        self._results_before = functools.cache(self._history.results_before)
        self._shared_paths = functools.cache(self._judge.shared_paths)
        self._tallies: dict[Tally, None] = {}
        self._ready: dict[Tally, IndexSet] = collections.defaultdict(IndexSet)
        self._waiting_for_others: dict[Tally, IndexSet] = collections.defaultdict(IndexSet)
        self._writers: dict[Tally, IndexSet] = collections.defaultdict(IndexSet)
        # The ids of the results that were reused; and the stages in which one had stood where a task would run.
        self._reused, self._rearranged = IndexSet(), set[Tally]()
        # By stage: the files of its reused results, and the ids of those whose files are yet to be added.
        self._reused_outputs: dict[Tally, set[str]] = collections.defaultdict(set)
        self._unread: dict[Tally, list[Interval]] = collections.defaultdict(list)
        # This rises with each task and each answer. Any thread may read it.
        self.progress = 0

    @property
    def has_tasks_to_run(self) -> bool:
        return bool(self._ready)

    def take_answer(self, found: list[Found]) -> tuple[list[Reuse], list[Span]]:
        self.progress += 1
        for node, row, *_ in (each for each in found if isinstance(each, Writer)):
            self._writers[node.tally].add(node.number(row), node.number(row + 1))
        reused, asked = super().take_answer(found)
        for reuse in reused:
            if isinstance(reuse, ReusedTasks):
                tally, ids = reuse.tasks[0].tally, (reuse.result, reuse.result + len(reuse.tasks))
            else:
                tally, ids = reuse.stage.tally, (reuse.start + reuse.result_shift, reuse.stop + reuse.result_shift)
            self._reused.add(*ids)
            self._unread[tally].append(ids)
        return reused, asked

    def finish_files(self) -> bool:
        return False

    def note_ready(self, node: Node, rows: Iterable[Interval]) -> None:
        """Note rows that have all that they need, and no result."""
        self.progress += 1
        for start, stop in rows:
            self._ready[node.tally].add(node.number(start), node.number(stop))
            if not node.options.reuse:
                self._reasons.add(node, range(start, stop), "it has reuse=False")
            self._foresee(node.tally, node.number(start), node.number(stop))

    def note_unfinished(self, node: Node, rows: Iterable[Interval]) -> None:
        """Note, at the end, the rows that have not ended. Those that were never ready wait for others."""
        for start, stop in rows:
            for some in self._ready.get(node.tally, IndexSet()).gaps(node.number(start), node.number(stop)):
                self._waiting_for_others[node.tally].add(*some)

    def forecast(self, otherwise: str) -> list[StageForecast]:
        """Return the stages in their order. `otherwise` is the reason where there is no other. No lookup may go on."""
        self._lookups.differences.settle(is_last=True)
        with schema.as_damage(self._database.path):
            return [self._forecast(tally, otherwise) for tally in self._tallies]

    def _add(self, node: Node, family: bytes) -> None:
        super()._add(node, family)
        self.progress += 1
        self._tallies[node.tally] = None
        self._history.add(node.tally)

    def _foresee(self, tally: Tally, start: int, stop: int) -> None:
        """Take it that these tasks write what the calls in their places did, unless those have only moved.

        They may then stand for any call of the stage that is gone, and write any file that several calls share.
        """
        places = self._results_before(tally)
        before = [
            (max(low, start) + shift, min(high, stop) + shift) for low, high, shift in places.overlapping(start, stop)
        ]
        if moved := [some for ids in before for some in self._reused.within(*ids)]:
            self._judge.foresee(self._shared_paths().intersection(self._outputs_of(moved)))
            if tally not in self._rearranged:
                self._rearranged.add(tally)
                before = [(low + shift, high + shift) for low, high, shift in places]
        if outputs := set(self._outputs_of(some for ids in before for some in self._reused.gaps(*ids))):
            # An older result of a call that is reused names that call's own files.
            self._reused_outputs[tally].update(self._outputs_of(self._unread.pop(tally, ())))
            self._judge.foresee(outputs - ((outputs & self._reused_outputs[tally]) - self._shared_paths()))

    def _outputs_of(self, results: Iterable[Interval]) -> Iterator[str]:
        """Yield the files of the results with these ids."""
        for result, end in results:
            while result < end and (record := self._database.load(result)) and result < record.id + record.count:
                if record.files and isinstance(evidence := read_evidence(record.files), Evidence):
                    entries = evidence.within(result - record.id, min(record.count, end - record.id))
                    facts = (fact for _, uses in entries for use in uses for fact in use.own)
                    yield from (name for kind, name, state, _ in facts if kind in KINDS_OF_OUTPUT and state != FOLDER)
                result = record.id + record.count

    def _write_all(self) -> None:
        self._commits.clear()

    def _forecast(self, tally: Tally, otherwise: str) -> StageForecast:
        stage, left = StageForecast(tally), IndexSet.of(self._ready.get(tally, ()))
        for reason, numbers in self._reasons.by_stage[tally].items():
            own = IndexSet.of(some for run in numbers for some in left.within(*run))
            for some in own:
                left.remove(*some)
            (stage.unknown if NO_WORKER in reason else stage.to_run)[reason] = own
        if tally.name not in self._reasons.by_name:
            failed = IndexSet.of(some for run in self._history.failures_before(tally) for some in left.within(*run))
            for some in failed:
                left.remove(*some)
            stage.to_run["it failed last time"] = failed
        stage.to_run[self._reasons.by_name.get(tally.name, otherwise)] = left
        stage.to_run["it depends on a task that would run"] = self._waiting_for_others[tally]
        if self.has_tasks_to_run:
            stage.to_run[_REPLAYED], stage.replayed = self._writers[tally], self._writers[tally].size
        stage.to_run, stage.unknown = (
            {reason: numbers for reason, numbers in some.items() if numbers} for some in (stage.to_run, stage.unknown)
        )
        if numbers := IndexSet.of(run for some in (*stage.to_run.values(), *stage.unknown.values()) for run in some):
            stage.seconds = self._seconds(tally, numbers)
        return stage

    def _seconds(self, tally: Tally, numbers: IndexSet) -> float | None:
        """Add up the times of the results that were last in these places. Any other counts with its name's mean."""
        shifts, timed, total = self._results_before(tally), 0, 0.0
        for start, stop in numbers:
            for first, last, shift in shifts.overlapping(start, stop):
                for seconds in self._timings(max(first, start) + shift, min(last, stop) + shift):
                    timed, total = timed + len(seconds), total + sum(seconds)
        ((mean,),) = self._database.select(_MEAN_SECONDS, storable(tally.name))
        if mean is None and not timed:
            return None
        return total + (numbers.size - timed) * (total / timed if mean is None else float(mean))

    def _timings(self, start: int, stop: int) -> Iterator[list[float]]:
        for first, count, block in self._database.select(_TIMINGS, start, stop):
            low, high = max(0, start - first), min(count, stop - first)
            if low < high:
                yield list(load_block(json.loads(block), low, high).columns["seconds"])

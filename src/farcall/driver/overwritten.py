"""Runs a reused task again when a task needs its file, and a later task of an earlier run has overwritten that.

Such a replay is an errand: only what it does to files counts, and the result that was reused stays.
"""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Callable, Collection, Iterable, Sequence

from ..blobs.shelf import Shelf
from ..journal.base import Writer
from ..planning.causes import Cause
from ..planning.nodes import Rows, Task, Watch
from ..protocol.facts import KINDS_OF_OUTPUT, BatchUsage, Kind
from ..work.flights import Ending
from ..work.nodes import CallNode, Node, WorkGraph
from .errands import Errand, frozen_call, new_errand
from .ledger import Ledger

# Once this many tasks have been stopped for the files of one name, all its writers are replayed together.
_STOPS_BEFORE_ALL = 3


@dataclasses.dataclass(eq=False)
class _Step:
    """A writer, with what it takes to run it again. Steps are numbered in the order of the script."""

    number: int
    node: Node
    row: int
    reads: Collection[str]
    writes: Collection[str]
    errand: Errand


class OverwrittenFiles:
    """Knows, for each file that several calls write, which of them have ended so far and whose file is there."""

    def __init__(self, graph: WorkGraph, ledger: Ledger, shelf: Shelf) -> None:
        self._graph, self._ledger, self._shelf = graph, ledger, shelf
        self._steps: dict[str, list[_Step]] = {}
        self._numbers = itertools.count()
        # The files that are not as their latest writer left them, and those that some step has read.
        self._overwritten: dict[str, None] = {}
        self._read: set[str] = set()
        # By file: the replays that use it and have not ended, and why one could not restore it.
        self._replays: dict[str, list[CallNode]] = {}
        self.failures: dict[str, Cause] = {}
        self._stops: collections.Counter[str] = collections.Counter()

    def paths(self) -> Sequence[str]:
        """Return the files that a task must not get as they are."""
        return tuple(self._overwritten | dict.fromkeys(self._replays))

    def are_being_restored(self, paths: Iterable[str]) -> bool:
        return not self._replays.keys().isdisjoint(paths)

    def add(self, writers: Iterable[Writer]) -> None:
        """Take note of calls that are about to end, while their inputs are still there."""
        for node, row, reads, writes in writers:
            if not (errand := frozen_call(node, row, self._shelf)):
                continue
            step = _Step(next(self._numbers), node, row, reads, list(writes), errand)
            self._read.update(reads)
            for path, is_as_left in writes.items():
                steps = self._steps.setdefault(path, [])
                # Of a log that every task overwrites and none reads, only the last writer can be needed.
                if path not in self._read:
                    steps.clear()
                steps.append(step)
                self.failures.pop(path, None)
                if is_as_left:
                    self._overwritten.pop(path, None)
                else:
                    self._overwritten[path] = None

    def add_computed(self, ending: Ending) -> None:
        """Take note of the tasks of a batch that have written such files."""
        if not self._steps or not ending.outcome.files or ending.flight.assignment.policy.errand:
            return
        usage, assignment = BatchUsage.decode(ending.outcome.files), ending.flight.assignment
        succeeded = {position for span in ending.accepted.succeeded for position in span.positions}
        for position, use in usage.uses:
            outputs = [fact for fact in use.own if fact[0] in KINDS_OF_OUTPUT and fact[1] in self._steps]
            if outputs and position in succeeded:
                reads = {usage.facts[at - usage.start][1] for at in use.found if at >= usage.start}
                reads.update(path for kind, path, _, _ in outputs if kind == Kind.UPDATED)
                span, writes = assignment.span_at(position), {fact[1]: True for fact in outputs}
                self.add([Writer(span.node, span.start, reads & self._steps.keys(), writes)])

    def writer_of(self, path: str) -> str:
        return self._steps[path][-1].node.work.name

    def needed_by(self, reader: Node, path: str) -> list[str]:
        """Return the path, and the files of the steps that the reader depends on. It may use each up as it goes."""
        if not isinstance(reader, Task) or not reader.needs:
            return [path]
        is_upstream = _steps_before(reader)
        return [path, *(other for other in self.paths() if is_upstream(self._steps[other][-1]))]

    def restore(self, paths: Sequence[str]) -> str:
        """Replay what it takes to have the files as their latest writers left them. Return one writer's label.

        That is empty if nothing is left to start.
        """
        if not (wanted := list(filter(self._needs_a_replay, paths))):
            return ""
        last, name = self._steps[wanted[0]][-1], self.writer_of(wanted[0])
        self._stops[name] += 1
        if self._stops[name] >= _STOPS_BEFORE_ALL:
            wanted += [
                path for path in self._overwritten if self._needs_a_replay(path) and self.writer_of(path) == name
            ]
        for step in sorted(self._plan(wanted), key=lambda step: step.number):
            self._replay(step)
        return last.node.work.label(last.row)

    def _needs_a_replay(self, path: str) -> bool:
        return path in self._overwritten and path not in self._replays and path not in self.failures

    def _plan(self, paths: Iterable[str]) -> set[_Step]:
        """Before a replay come the writers of what it reads, and after it the last writers of what it writes."""
        waiting, plan = [self._steps[path][-1] for path in paths], set()
        while waiting:
            if (step := waiting.pop()) not in plan:
                plan.add(step)
                waiting += [self._steps[path][-1] for path in step.writes]
                for path in step.reads:
                    waiting += [other for other in self._steps.get(path, ()) if other.number < step.number][-1:]
        return plan

    def _replay(self, step: _Step) -> None:
        paths = {*step.reads, *step.writes}
        # Writers of a file that nobody reads need no order, as long as the last of them comes last.
        in_order = [path for path in paths if path in self._read or self._steps[path][-1] is step]
        before = {task: None for path in in_order for task in self._replays.get(path, ())}
        task = new_errand(step.node, step.row, step.errand, list(before))
        for path in paths:
            self._replays.setdefault(path, []).append(task)
        self._ledger.add_errand(task)
        self._graph.add(Watch([task], functools.partial(self._replayed, step, task)))

    def _replayed(self, step: _Step, task: CallNode) -> None:
        for path in {*step.reads, *step.writes}:
            self._replays[path].remove(task)
            if not self._replays[path]:
                del self._replays[path]
        for path in step.writes:
            if task.cause:
                self.failures[path], self._overwritten[path] = task.cause, None
            elif self._steps[path][-1] is step:
                self._overwritten.pop(path, None)


def _steps_before(reader: CallNode) -> Callable[[_Step], bool]:
    """Return a test for the steps that a call of `submit` depends on directly."""
    rows: dict[Node, list[Sequence[int]]] = collections.defaultdict(list)
    for need in reader.needs:
        if isinstance(need, Rows):
            rows[need.stage].append(need.indices)
        else:
            rows[need].append([0])
    return lambda step: any(step.row in indices for indices in rows.get(step.node, ()))

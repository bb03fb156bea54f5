"""This module runs a reused task again when a task needs its file, and a later task has overwritten that.

Say that an earlier run did `prepare`, `solve` and `tidy`, and that the first and last write the same file. If `solve`
is edited, it would read what `tidy` has left. Its watcher halts it instead, and `prepare` is replayed first. A replay
is an errand: only what it does to files counts, and the result that was reused stays.

A replay also writes the task's other outputs again. So it waits for the batches that went out unaware of that, and
later ones are halted at those files too. A file that the replay is certain to remove is removed without it.
"""

import collections
import contextlib
import dataclasses
import functools
import itertools
import logging
import os
import time
from collections.abc import Callable, Collection, Iterable, Sequence

from ...planning.batches import OUT, Accepted, BatchRecord
from ...protocol.batches import Fault
from ...protocol.facts import KINDS_OF_OUTPUT, BatchUsage, Kind
from ...system.event_log import EventLog
from ...system.file_states import FOLDER, is_file, state_of
from ...work.failures import Cause
from ...work.nodes import Node, Task
from ..base import KeepErrand, StartErrand, Writer

CANNOT_START_AGAIN = "It has changed one of its inputs by now, so it cannot start again."
_REPLAYED = "%s runs again, because %s needs its file %s, which a later task has overwritten"
_REORDERED = "%s runs again, because it is now the last to write %s"
_NOT_RESTORED = "%s ran again for its files, and failed: %s"
# Once this many tasks have been stopped for the files of one name, all its writers are replayed together.
_STOPS_BEFORE_ALL = 3

# A call's stage, and its number in that.
_Place = tuple[int, int]


@dataclasses.dataclass(eq=False)
class _Step:
    """A step is a call that wrote such a file, with what it takes to run it again. They are numbered in order."""

    number: int
    node: Node
    row: int
    reads: Collection[str]
    writes: Collection[str]
    inputs: Collection[str]
    removed: Collection[str]
    replay: StartErrand
    is_concurrent: bool


class OverwrittenFiles:
    """This knows, for each file that several calls write, which of them have ended so far and whose file is there."""

    def __init__(self, keep_errand: KeepErrand, batches_out: Callable[[], Sequence[BatchRecord]]) -> None:
        self._keep_errand, self._batches_out, self._events = keep_errand, batches_out, EventLog()
        self._steps: dict[str, list[_Step]] = {}
        self._numbers = itertools.count()
        # The files that are not as their latest writer left them, and those that some step has read.
        self._overwritten: dict[str, None] = {}
        self._read: set[str] = set()
        # By file: the replays that use it and have not ended, and why one could not restore it.
        self._replays: dict[str, list[Task]] = {}
        self._failures: dict[str, Cause] = {}
        # By path: the replays that have it as an input. By replay: the batches that must end before it starts.
        self._readers: dict[str, dict[Task, None]] = collections.defaultdict(dict)
        self._unaware: dict[Node, list[BatchRecord]] = {}
        self._stops: collections.Counter[str] = collections.Counter()
        # The paths that have been emptied in place of a replay.
        self._emptied: set[str] = set()
        self._began = time.time_ns()
        # By file: the former and the present place of the writer that used to be last. And the files whose last writer
        # used to come before that one, and now comes after it.
        self._formerly_last: dict[str, tuple[_Place, _Place]] = {}
        self._reordered: set[str] = set()

    def paths(self) -> Sequence[str]:
        """Return the files that a task must not get as they are."""
        return tuple(self._overwritten | dict.fromkeys(self._replays))

    def are_being_restored(self, paths: Iterable[str]) -> bool:
        return not self._replays.keys().isdisjoint(paths)

    def would_disturb(self, replay: Node) -> bool:
        return any(batch.state in OUT for batch in self._unaware.get(replay, ()))

    def add(self, writers: Iterable[Writer]) -> None:
        """Take note of calls that are about to end, while their inputs are still there."""
        for node, row, reads, writes, inputs, removed, former_places, is_concurrent in writers:
            if not (replay := self._keep_errand(node, row)):
                continue
            step = _Step(next(self._numbers), node, row, reads, list(writes), inputs, removed, replay, is_concurrent)
            self._read.update(reads)
            for path, is_as_left in writes.items():
                steps = self._steps.setdefault(path, [])
                # Of a log that every task overwrites and none reads, only the last writer can be needed.
                if path not in self._read and not is_concurrent:
                    steps.clear()
                steps.append(step)
                self._failures.pop(path, None)
                if path in former_places:
                    self._note_order(path, former_places[path], (node.tally.id, node.number(row)))
                # It may have been looked up just before its file was removed.
                if is_as_left and (path not in self._emptied or path in removed or os.path.lexists(path)):
                    self._overwritten.pop(path, None)
                else:
                    self._overwritten[path] = None

    def add_computed(self, batch: BatchRecord, accepted: Accepted) -> None:
        """Take note of the tasks of a batch that have written such files, and of all else that a replay would write."""
        if not self._steps or not accepted.outcome.files:
            return
        usage = BatchUsage.decode(accepted.outcome.files)
        succeeded = {position for span in accepted.succeeded for position in span.positions}
        for position, use in usage.uses:
            outputs = [fact for fact in use.own if fact[0] in KINDS_OF_OUTPUT]
            if position in succeeded and any(path in self._steps for _, path, _, _ in outputs):
                reads = {usage.facts[at - usage.start][1] for at in use.found if at >= usage.start}
                reads.update(path for kind, path, _, _ in outputs if kind == Kind.UPDATED)
                span, writes = batch.span_at(position), {fact[1]: True for fact in outputs}
                is_concurrent = any(fact[0] == Kind.CONCURRENT for fact in use.own)
                shared_reads = reads & self._steps.keys()
                self.add([Writer(span.node, span.start, shared_reads, writes, reads, is_concurrent=is_concurrent)])

    def restore_for(self, batch: BatchRecord, reader: Node, name: str, fault: Fault) -> str:
        """Restore the file that a task was halted for, and have its batch wait. Return why not, if that cannot be."""
        assert batch.watching
        path = batch.watching.overwritten[fault.reason - 1]
        need = f"{name} needs {path}, which a later task has overwritten."
        if failure := self._failures.get(path):
            return f"{need} Its writer ran again: {failure.summary}"
        if fault.has_changed_inputs:
            return f"{need} {CANNOT_START_AGAIN} Use `farcall forget` on the stage {self._steps[path][-1].node.name}."
        paths = self._needed_by(reader, path)
        batch.history = batch.history._replace(awaited_files=tuple(paths))
        for each in sorted(filter(self._needs_a_replay, self._with_all_below(paths)), reverse=True):
            self._remove_again(each)
        if wanted := list(filter(self._needs_a_replay, paths)):
            writer = self._steps[wanted[0]][-1]
            self._events.emit(logging.WARNING, _REPLAYED, writer.node.label(writer.row), name, path)
            self._restore(wanted, writer.node.name)
        return ""

    def restore_order(self) -> bool:
        """Replay the last writers of the files that are as another order of calls left them. Say if there are any.

        Calls that ran side by side may have ended in any order. So only a change in the script's order counts.
        """
        paths, self._reordered = sorted(filter(self._needs_a_replay, self._reordered)), set()
        for path in paths:
            writer = self._steps[path][-1]
            self._events.emit(logging.WARNING, _REORDERED, writer.node.label(writer.row), path)
        self._replay_all(paths)
        return bool(paths)

    def _note_order(self, path: str, former: _Place, present: _Place) -> None:
        last = self._formerly_last[path] = max(self._formerly_last.get(path, (former, present)), (former, present))
        if present > last[1]:
            self._reordered.add(path)
        else:
            self._reordered.discard(path)

    def _needed_by(self, reader: Node, path: str) -> list[str]:
        """Return the path, and the files of the steps that the reader depends on. It may use each up as it goes."""
        if not isinstance(reader, Task) or not reader.needs:
            return [path]
        needed: dict[Node, list[Sequence[int]]] = collections.defaultdict(list)
        for need in reader.needs:
            needed[need.node].append(need.indices)
        writers = {other: self._steps[other][-1] for other in self.paths()}
        return [
            path,
            *(other for other, step in writers.items() if any(step.row in rows for rows in needed[step.node])),
        ]

    def _with_all_below(self, paths: Sequence[str]) -> set[str]:
        folders = tuple(path + os.sep for path in paths if self._was_removed(path))
        return {*paths, *(path for path in self._overwritten if path.startswith(folders))}

    def _was_removed(self, path: str) -> bool:
        return path in self._steps and path in self._steps[path][-1].removed

    def _remove_again(self, path: str) -> None:
        """Remove what an earlier run has put where the latest writer left nothing. Failing that, a replay does."""
        state = state_of(path)
        if self._was_removed(path) and not (is_file(state) and state[2] >= self._began):
            with contextlib.suppress(OSError):
                remove = os.rmdir if state == FOLDER else os.unlink
                remove(path)
                del self._overwritten[path]
                self._emptied.add(path)

    def _restore(self, paths: list[str], name: str) -> None:
        """Replay what it takes to have the files as their latest writers, the first of this name, left them."""
        self._stops[name] += 1
        if self._stops[name] >= _STOPS_BEFORE_ALL:
            paths += [
                path
                for path in filter(self._needs_a_replay, self._overwritten)
                if self._steps[path][-1].node.name == name
            ]
        self._replay_all(paths)

    def _replay_all(self, paths: Iterable[str]) -> None:
        if not (plan := self._plan(paths)):
            return
        out = (batch for batch in self._batches_out() if not batch.options.errand)
        halting = {batch: set(batch.watching.overwritten) for batch in out if batch.watching}
        for step in sorted(plan, key=lambda step: step.number):
            unaware = [batch for batch, known in halting.items() if not known.issuperset(step.writes)]
            self._unaware[self._replay(step)] = unaware

    def _needs_a_replay(self, path: str) -> bool:
        return path in self._overwritten and path not in self._replays and path not in self._failures

    def _plan(self, paths: Iterable[str]) -> set[_Step]:
        """Return the steps to replay. Each brings the writers of what it reads, and the last of what it writes."""
        waiting, plan = [step for path in paths for step in _last_writers(self._steps[path])], set()
        while waiting:
            if (step := waiting.pop()) not in plan:
                plan.add(step)
                waiting += [last for path in step.writes for last in _last_writers(self._steps[path])]
                for path in step.reads:
                    waiting += _last_writers([each for each in self._steps.get(path, ()) if each.number < step.number])
        return plan

    def _replay(self, step: _Step) -> Task:
        paths = {*step.reads, *step.writes}
        # Writers of a file that nobody reads need no order, as long as the last of them comes last.
        in_order = [path for path in paths if path in self._read or self._steps[path][-1] is step]
        before = {task: None for path in in_order for task in self._replays.get(path, ())}
        before |= {task: None for path in step.inputs for task in self._replays.get(path, ())}
        before |= {task: None for path in step.writes for task in self._readers.get(path, ())}
        task = step.replay(list(before), functools.partial(self._replayed, step))
        for path in paths:
            self._replays.setdefault(path, []).append(task)
        for path in step.inputs:
            self._readers[path][task] = None
        return task

    def _replayed(self, step: _Step, task: Task) -> None:
        del self._unaware[task]
        for path in step.inputs:
            del self._readers[path][task]
        for path in {*step.reads, *step.writes}:
            self._replays[path].remove(task)
            if not self._replays[path]:
                del self._replays[path]
        if task.cause:
            self._events.emit(logging.WARNING, _NOT_RESTORED, step.node.label(step.row), task.cause.summary)
        overtaken = []
        for path in step.writes:
            if task.cause:
                self._failures[path], self._overwritten[path] = task.cause, None
            elif self._steps[path][-1] is step:
                self._overwritten.pop(path, None)
            elif path in self._read and path not in self._replays:
                # A later step has ended since this replay was planned.
                self._overwritten[path] = None
                overtaken.append(path)
        self._replay_all(overtaken)


def _last_writers(steps: Sequence[_Step]) -> Sequence[_Step]:
    """Return the last of a file's steps; or all the last that were concurrent, as any of them may have written it."""
    return list(itertools.takewhile(lambda step: step.is_concurrent, reversed(steps))) or steps[-1:]

"""Holds back the ready tasks that an earlier run may have done, until the journal has been asked."""

import collections
import functools
import itertools
import math
from collections.abc import Callable, Container, Iterable, Sequence

from ..blobs.shelf import Shelf
from ..keys.calls import CallKeys
from ..planning.graph import first_urgent
from ..planning.intervals import Run
from ..planning.nodes import State
from ..system.threads import Threads
from ..work.nodes import CallNode, StageNode, Work, WorkGraph
from .base import Found, Resumed, Reuse, ReusedTask, Writer
from .database import storable
from .lookups import Lookups, RowsQuery, TaskQuery
from .tags import former_task_tags, stage_tags, task_tags

_ROWS_AT_ONCE, _RUNS_AT_ONCE = 100_000, 1000
_ENOUGH_READY = 400_000
# Of the earlier families of a name, to find the one that an edited call is most like.
_MOST_COMPARED = 20


class Resumer:
    """One question at a time is with `lookups`, in `thread`. Rows stay unscreened until its answer is released."""

    def __init__(self, lookups: Lookups, keys: CallKeys, shelf: Shelf, thread: Threads) -> None:
        self._lookups, self._keys, self._shelf, self._thread = lookups, keys, shelf, thread
        self.differences = lookups.differences
        self._seen: set[bytes] = set()
        self._tasks: list[CallNode] = []
        self._stages: collections.OrderedDict[StageNode, None] = collections.OrderedDict()
        self._question: tuple[Sequence[TaskQuery], Sequence[RowsQuery]] | None = None

    def add_stage(self, stage: StageNode) -> None:
        stage.screening = self._lookups.is_resuming and stage.policy.reuse
        self.differences.outline_family(stage)
        for known in stage.work.places:
            if self._lookups.may_have(known.family):
                self._lookups.stages[known.family, known.place] = stage

    def explain_arguments(self, *, is_last: bool) -> None:
        if self.differences.suspects:
            self._thread.run(functools.partial(self.differences.settle, is_last=is_last))

    def screen(self, graph: WorkGraph, in_use: Container[bytes], then: Callable[[list[Found]], object]) -> None:
        """`in_use` has the families of this run so far."""
        if not self._lookups.is_resuming:
            return
        for stage in graph.unscreened_stages:
            if self._may_have(stage.work, in_use):
                self._stages[stage] = None
            else:
                stage.screening = False
                _give_back(graph, stage, stage.unscreened)
        graph.unscreened_stages.clear()
        ready, graph.ready_tasks = graph.ready_tasks, []
        for task in ready:
            held = task.policy.reuse and not task.work.screened and self._may_have(task.work, in_use)
            (self._tasks if held else graph.ready_tasks).append(task)
            task.work.screened = True
        if self._question is None and (self._tasks or self._stages):
            self._ask(then)

    def release(self, graph: WorkGraph, found: list[Found]) -> list[Reuse]:
        assert self._question
        (tasks, rows), self._question = self._question, None
        wanted: list[Reuse] = []
        for reuse in found:  # Some may have been cancelled meanwhile.
            if isinstance(reuse, Writer):
                continue
            if isinstance(reuse, Resumed):
                reuse.work.keep_checkpoint(reuse.row, reuse.checkpoint)
                continue
            if isinstance(reuse, ReusedTask):
                wanted += [reuse] * (reuse.task.state is State.READY)
                continue
            for start, stop in reuse.stage.unscreened.within(reuse.start, reuse.stop):
                reuse.stage.unscreened.remove(start, stop)
                wanted.append(reuse._replace(start=start, stop=stop))
        reused = {reuse.task for reuse in wanted if isinstance(reuse, ReusedTask)}
        graph.ready_tasks += [query.task for query in tasks if query.task not in reused]
        for stage, start, stop, *_ in rows:
            _give_back(graph, stage, stage.unscreened.within(start, stop))
        return wanted

    def _ask(self, then: Callable[[list[Found]], object]) -> None:
        tasks = [_about(task) for task in self._tasks if task.state is State.READY]
        self._tasks = []
        rows: list[RowsQuery] = []
        room = _ROWS_AT_ONCE
        for _ in range(len(self._stages)):
            stage, _ = self._stages.popitem(last=False)
            if stage.unscreened:
                self._stages[stage] = None
            wanted = first_urgent(stage, stage.unscreened)
            if not wanted and stage.ready.size > _ENOUGH_READY:
                continue
            length = math.inf if stage.work.open else stage.size
            for start, stop in stage.unscreened.within(*(wanted or (0, stage.size)), _RUNS_AT_ONCE):
                if room > 0:
                    stop = min(stop, start + room)
                    tags = functools.partial(stage_tags, stage, start, stop, self._shelf)
                    rows.append(RowsQuery(stage, start, stop, tags(), length, list(map(tags, stage.work.former))))
                    room -= stop - start
            if room <= 0:
                break
        if tasks or rows:
            self._question = tasks, rows
            self._thread.run(functools.partial(self._lookups.answer, tasks, rows, then))

    def _may_have(self, work: Work, in_use: Container[bytes]) -> bool:
        lookups = self._lookups
        may_have = lookups.may_have(work.family) or any(lookups.may_have(known.family) for known in work.former)
        may_have = may_have or lookups.keeping.may_have(work)
        if work.family not in self._seen:
            self._seen.add(work.family)
            earlier = lookups.families_by_name.get(storable(work.name), ())
            # If all that the journal knows by this name is still in use, this is an addition and not an edit.
            unused = [] if may_have else list(itertools.islice((f for f in earlier if f not in in_use), _MOST_COMPARED))
            if unused and not self._keys.is_unstable(work.name):
                self._thread.run(functools.partial(self.differences.explain_edit, work.name, work.family, unused))
        return may_have


def _about(task: CallNode) -> TaskQuery:
    return TaskQuery(task, task_tags([task]), [former_task_tags(task, known) for known in task.work.former])


def _give_back(graph: WorkGraph, stage: StageNode, runs: Iterable[Run]) -> None:
    for run in list(runs):
        stage.unscreened.remove(*run)
        graph.give_back_rows(stage, *run)
    graph.taken_from(stage)

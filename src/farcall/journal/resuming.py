"""This module asks the journal about the ready tasks that an earlier run may have done."""

import collections
import functools
import itertools
import math
from collections.abc import Callable, Container, Iterable

from ..keys.calls import CallKeys
from ..planning.readiness import first_urgent
from ..system.threads import Threads
from ..work.intervals import IndexSet
from ..work.nodes import READY, Node, Span, Stage, Task
from .base import Found, Held, Resumed, Reuse, ReusedRows, ReusedTasks
from .database import storable
from .lookups import Lookups, RowsQuery, TasksQuery
from .tags import follows, former_task_tags, stage_tags, task_tags

_ROWS_AT_ONCE, _INTERVALS_AT_ONCE = 100_000, 1000
_ENOUGH_READY = 400_000
# Of the earlier families of a name, to find the one that an edited call is most like.
_MOST_COMPARED = 20


class Resumer:
    """The resumer turns the tasks that wait for a lookup into questions, in the driver's thread.

    One question at a time is with `lookups`, in `thread`. The graph holds the tasks back meanwhile, and the driver
    tells it of the answer.
    """

    def __init__(self, lookups: Lookups, keys: CallKeys, thread: Threads) -> None:
        self._lookups, self._keys, self._thread = lookups, keys, thread
        self.differences = lookups.differences
        self._seen: set[bytes] = set()
        # What is yet to be asked about, and what the present question is about.
        self._tasks: list[Task] = []
        self._stages: collections.OrderedDict[Stage, None] = collections.OrderedDict()
        self._asked: list[Span] = []
        self._asked_tasks: list[Task] = []
        # The rows that wait for batches of earlier runs, and `Adoption.changes` when the first of them was told to.
        self._adoption, self._held, self._held_at = lookups.adoption, dict[Node, IndexSet](), 0
        self._is_following = False

    def add_stage(self, stage: Stage) -> None:
        self.differences.outline_family(stage)
        for known in stage.places:
            if stage.needs_lookup or self._lookups.may_have(known.family):
                self._lookups.stages[known.family, known.place] = stage

    def expect(self, family: bytes) -> None:
        """Say nothing of how this family differs from the recorded ones."""
        self._seen.add(family)

    def explain_arguments(self, *, is_last: bool) -> None:
        if self.differences.suspects:
            self._thread.run(functools.partial(self.differences.settle, is_last=is_last))

    def follow_earlier_runs(self) -> None:
        """Have the adoption take a step, unless it has yet to finish the last."""

        def step() -> None:
            self._adoption.step()
            self._is_following = False

        if (self._adoption.is_active or self._adoption.adopted.tasks) and not self._is_following:
            self._is_following = True
            self._thread.run(step)

    def look_up(
        self, nodes: Iterable[Node], in_use: Container[bytes], then: Callable[[list[Found]], object]
    ) -> list[Node]:
        """Do what `Journal.look_up` says. `in_use` has the families of this run so far."""
        unknown: list[Node] = []
        if self._held and self._held_at != self._adoption.changes:
            self._tasks += [node for node in self._held if isinstance(node, Task)]
            self._stages.update({node: None for node in self._held if isinstance(node, Stage)})
            self._held = {}
        for node in nodes:
            may_have = node.options.reuse and self._may_have(node, in_use)
            if not (may_have or self._adoption.is_active):
                node.needs_lookup = False
                unknown.append(node)
            elif isinstance(node, Stage):
                self._stages[node] = None
            elif isinstance(node, Task):
                self._tasks.append(node)
        if not (self._asked or self._asked_tasks) and (self._tasks or self._stages):
            self._ask(then)
        return unknown

    def take_answer(self, found: list[Found]) -> tuple[list[Reuse], list[Span]]:
        """Do what `Journal.take_answer` says. Some tasks may have been cancelled meanwhile."""
        asked, self._asked, tasks, self._asked_tasks = self._asked, [], self._asked_tasks, []
        wanted: list[Reuse] = []
        answered: set[Task] = set()
        for each in found:
            if isinstance(each, Resumed):
                each.node.keep_checkpoint(each.row, each.checkpoint)
            elif isinstance(each, Held):
                self._held_at = min(self._held_at, each.changes) if self._held else each.changes
                for rows in each.rows:
                    self._held.setdefault(each.node, IndexSet()).add(*rows)
            elif isinstance(each, ReusedTasks):
                answered.update(each.tasks)
                ready = [at for at, task in enumerate(each.tasks) if task.state is READY]
                wanted += [each] if len(ready) == len(each.tasks) else map(each.only, ready)
            elif isinstance(each, ReusedRows):
                waiting = each.stage.awaiting_lookup.within(each.start, each.stop)
                wanted += [each._replace(start=start, stop=stop) for start, stop in waiting]
        asked = [*(Span(task, 0, 1) for task in tasks if task not in answered), *asked]
        if self._held:
            asked = [Span(node, *rows) for node, start, stop, _ in asked for rows in self._unheld(node, start, stop)]
        return wanted, asked

    def _unheld(self, node: Node, start: int, stop: int) -> list[tuple[int, int]]:
        return list(self._held[node].gaps(start, stop)) if node in self._held else [(start, stop)]

    def _ask(self, then: Callable[[list[Found]], object]) -> None:
        self._asked_tasks, self._tasks = [task for task in self._tasks if task.state is READY], []
        tasks, rows = list(map(self._about, _in_runs(self._asked_tasks))), self._next_rows()
        self._asked = [Span(query.stage, query.start, query.stop) for query in rows]
        if tasks or rows:
            self._thread.run(functools.partial(self._lookups.answer, tasks, rows, then))

    def _next_rows(self) -> list[RowsQuery]:
        """Return a bounded number of rows to ask about. Stages take turns, and rows that are waited for go first."""
        rows: list[RowsQuery] = []
        room = _ROWS_AT_ONCE
        for _ in range(len(self._stages)):
            stage, _ = self._stages.popitem(last=False)
            waiting = stage.awaiting_lookup
            if stage in self._held:
                waiting = IndexSet.of(rows for some in waiting for rows in self._unheld(stage, *some))
            if waiting:
                self._stages[stage] = None
            wanted = first_urgent(stage, waiting)
            if not wanted and stage.ready.size > _ENOUGH_READY:
                continue
            length = math.inf if stage.open else stage.size
            for start, stop in waiting.within(*(wanted or (0, stage.size)), _INTERVALS_AT_ONCE):
                if room > 0:
                    stop = min(stop, start + room)
                    tags = functools.partial(stage_tags, stage, start, stop, self._lookups.findings)
                    rows.append(RowsQuery(stage, start, stop, tags(), length, list(map(tags, stage.former))))
                    room -= stop - start
            if room <= 0:
                break
        return rows

    def _may_have(self, node: Node, in_use: Container[bytes]) -> bool:
        """Say whether the journal may have results of a node. If not because of an edit, have that explained."""
        lookups = self._lookups
        may_have = (
            lookups.may_have(node.family)
            or any(lookups.may_have(known.family) for known in node.former)
            or lookups.keeping.may_have(node)
        )
        if node.family not in self._seen:
            self._seen.add(node.family)
            earlier = lookups.families_by_name.get(storable(node.name), ())
            # If all that the journal knows by this name is still in use, this is an addition and not an edit.
            unused = [] if may_have else list(itertools.islice((f for f in earlier if f not in in_use), _MOST_COMPARED))
            if unused and not self._keys.is_unstable(node.name):
                self._thread.run(functools.partial(self.differences.explain_edit, node.name, node.family, unused))
        return may_have

    def _about(self, tasks: list[Task]) -> TasksQuery:
        tags = task_tags(tasks, self._lookups.findings)
        return TasksQuery(tasks, tags, [former_task_tags(tasks[0], known) for known in tasks[0].former])


def _in_runs(tasks: Iterable[Task]) -> list[list[Task]]:
    """Return the runs of calls that one question can cover."""
    runs: list[list[Task]] = []
    last = None
    for task in tasks:
        if last and follows(task, last) and task.options == last.options and not (task.former or last.former):
            runs[-1].append(task)
        else:
            runs.append([task])
        last = task
    return runs

"""This module brings tasks into the run: new ones, and those that must be done again."""

from collections.abc import Callable, Mapping, Sequence

from ..journal.base import Journal
from ..planning.graph import Graph
from ..work.intervals import IndexSet
from ..work.nodes import ArgumentChunk, Barrier, DataColumn, Need, Node, Stage, State, Task, Watch
from ..work.tally import Tally
from .completion import Completion
from .retention import Retention


class Admission:
    """Admission counts a node in its tally, keeps what it needs from being freed, and tells the journal and graph."""

    def __init__(self, graph: Graph, retention: Retention, completion: Completion, journal: Journal) -> None:
        self._graph, self.retention, self._completion, self._journal = graph, retention, completion, journal
        # All calls of `submit` under one name share a tally.
        self._by_name: dict[str, Tally] = {}
        self._tallies = 0

    @property
    def has_had_tasks(self) -> bool:
        return bool(self._tallies)

    def add_task(self, task: Task) -> None:
        if (tally := self._by_name.get(task.name)) is None:
            tally = self._by_name[task.name] = self._number(Tally(0, task.name, submitted=True), task)
        task.tally, task.serial = tally, tally.total
        tally.total += 1
        self._completion.tallies[tally] = self._completion.unfinished[task] = None
        if task.needs:
            self._depend(tally, task.needs)
        self._journal.add_task(task)
        self._graph.add(task)

    def add_unseen(self, task: Task, then: Callable[[], object] | None = None) -> None:
        """Add a task that neither the display nor the journal hears of: an errand, or one that is done again."""
        self._completion.unfinished[task] = None
        self.retention.pin(task.needs)
        self._graph.add(task)
        if then:
            self._graph.add(Watch([task], then))

    def add_stage(self, stage: Stage, barriers: Sequence[Barrier]) -> None:
        tally = self._number(stage.tally, stage)
        tally.upstream.update(link.upstream.tally.id for link in stage.links)
        self._depend(tally, stage.barrier_needs())
        if stage.open:
            self._completion.open_stages[stage] = None
        self._journal.add_stage(stage)
        self._graph.add_stage(stage)
        self.grow_stage(stage, stage.size, (), barriers)

    def grow_stage(
        self, stage: Stage, size: int, chunks: Sequence[Sequence[ArgumentChunk]], barriers: Sequence[Barrier]
    ) -> None:
        """Lengthen a stage, with further chunks for each of its columns."""
        for (_, column), new in zip(stage.columns, chunks, strict=False):
            assert isinstance(column, DataColumn)
            column.extend(new)
        self._depend(stage.tally, [need for barrier in barriers for need in barrier.needs])
        stage.tally.total = size
        self._completion.tallies[stage.tally] = self._completion.unfinished[stage] = None
        self._graph.grow(stage, size, barriers)
        stage.weigh()
        self._completion.check_finished(stage)

    def redo(self, gone: Mapping[Node, IndexSet]) -> bool:
        """Run again the rows whose results are gone, unless that has begun. Say if all can come back."""
        for node, rows in gone.items():
            if isinstance(node, Task) and node.state is State.DONE:
                node.is_redone = True
                self.add_unseen(node)
            elif isinstance(node, Stage):
                for start, stop in [done for part in rows for done in node.done.within(*part)]:
                    if node not in self._completion.unfinished:
                        self._completion.unfinished[node] = None
                        self.retention.pin(node.barrier_needs())
                    self._graph.block_again(node, start, stop)
        return not any(_has_failed(node, rows) for node, rows in gone.items())

    def _number(self, tally: Tally, node: Node) -> Tally:
        tally.id, tally.resources, tally.duration = self._tallies, node.options.resources, node.options.duration
        self._tallies += 1
        return tally

    def _depend(self, tally: Tally, needs: Sequence[Need]) -> None:
        self.retention.pin(needs)
        tally.upstream.update([need.node.tally.id for need in needs])


def _has_failed(node: Node, rows: IndexSet) -> bool:
    return any(node.failed.meets(*some) for some in rows) if isinstance(node, Stage) else node.finished

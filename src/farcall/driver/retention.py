"""Frees the results that nobody can reach, and keeps the recipes of those that the engine could lose."""

from collections.abc import Sequence

from ..planning.nodes import Stage, State, Task
from ..work.nodes import CallNode, DataColumn, Need, Node, StageNode

# A recipe keeps those of its needs alive, and so on up a chain. Past this many bytes, the results are fetched instead.
_MOST_LINEAGE = 32 << 20
_NODE_BYTES = 2000


class Retention:
    """A node keeps its recipe past its end only while one of its results is on the engine alone, or was freed."""

    def __init__(self, results_stay_remote: bool) -> None:
        self._results_stay_remote = results_stay_remote
        # For the driver to fetch. They stay pinned until `brought_home`.
        self.wanted_home: list[Node] = []

    def pin(self, needs: Sequence[Need]) -> None:
        for need in needs:
            need.work.pins += 1

    def unpin(self, needs: Sequence[Need]) -> None:
        for need in needs:
            need.work.pins -= 1
            self._free(need if isinstance(need, Task) else need.stage)

    def abandon(self, node: Node) -> None:
        """The user dropped the future or array."""
        node.work.abandoned = True
        self._free(node)

    def note_remote_results(self, node: Node) -> None:
        """If those are lost, its inputs are needed again."""
        if isinstance(node, Task):
            inputs = [need.work for need in node.needs]
        else:
            inputs = [other.work for other in (*gate_needs(node), *(link.upstream for link in node.links))]
        for work in inputs:
            work.feeds_remote = True

    def task_ended(self, task: CallNode) -> None:
        needs = task.needs
        if self._results_stay_remote:
            self._weigh_recipe(task)
            self._free(task)
        else:
            _drop_recipe(task)
        if needs:
            self.unpin(needs)

    def rows_ended(self, stage: StageNode, start: int, stop: int) -> None:
        self._sweep(stage, start, stop)
        for link in stage.links:
            if link.upstream.work.abandoned:
                self._sweep(link.upstream, *link.hull(start, stop))

    def stage_ended(self, stage: StageNode) -> None:
        self.unpin(gate_needs(stage))
        for link in stage.links:
            self._free(link.upstream)
        if self._results_stay_remote:
            self._weigh_recipe(stage)
        else:
            _drop_recipe(stage)

    def brought_home(self, node: Node) -> None:
        node.work.pins -= 1
        if (node.finished if isinstance(node, Stage) else node.state is State.DONE) and not _needs_recipe(node):
            _drop_recipe(node)
        self._free(node)

    def _weigh_recipe(self, node: Node) -> None:
        work = node.work
        if not _needs_recipe(node):
            _drop_recipe(node)
            work.lineage = _result_bytes(node)
        elif not work.freed and _is_cheaper_to_keep(node):
            work.lineage = _result_bytes(node)
            work.pins += 1
            self.wanted_home.append(node)
        else:
            work.lineage = _inherited(node) + _own_bytes(node)

    def _free(self, node: Node) -> None:
        if isinstance(node, Stage):
            self._sweep(node, 0, node.size)
            return
        work = node.work
        if work.abandoned and not work.pins and node.state is State.DONE and work.call:
            # Its dependents keep the task, in case that they are lost and need it again; but not its value.
            work.value, work.value_blobs, work.freed = None, (), True

    def _sweep(self, stage: StageNode, start: int, stop: int) -> None:
        work = stage.work
        if not work.abandoned or work.pins:
            return
        # What may be needed again goes only if it is large, can be made again, and can then be compared.
        if work.feeds_remote and (not work.call or (not work.freed and _is_cheaper_to_keep(stage))):
            return
        for low, high, chunk in work.results.chunks.overlapping(start, stop):
            if (chunk.page.blobs or not work.feeds_remote) and _are_consumed(stage, low, high):
                work.results.drop(low, high)
                work.freed |= work.feeds_remote


def _are_consumed(stage: StageNode, start: int, stop: int) -> bool:
    for consumer in stage.consumers:
        for link in consumer.links:
            for run in link.affected(start, stop) if link.upstream is stage else ():
                if not _all_ended(consumer, *run):
                    return False
    return True


def _all_ended(stage: StageNode, start: int, stop: int) -> bool:
    stop = min(stop, stage.size)
    while start < stop:
        reached = stage.failed.next_gap(stage.done.next_gap(start))
        if reached == start:
            return False
        start = reached
    return True


def gate_needs(stage: StageNode) -> list[Need]:
    return [need for gate in (stage.gate, *stage.row_gates.values()) if gate for need in gate.needs]


def _needs_recipe(node: Node) -> bool:
    return node.work.freed or not all(blob.on_disk for blob in node.work.result_blobs())


def _drop_recipe(node: Node) -> None:
    node.work.call = None
    if isinstance(node, Task):
        node.needs = ()
    else:
        node.work.columns = node.links = ()
        node.gate, node.row_gates = None, {}


def _is_cheaper_to_keep(node: Node) -> bool:
    """Whether its results are smaller than all that its recipe keeps alive upstream, and that is much."""
    return _inherited(node) > max(_MOST_LINEAGE, _result_bytes(node))


def _inherited(node: Node) -> float:
    if isinstance(node, Task):
        return max([need.work.lineage for need in node.needs], default=0)
    needs = node.gate.needs if node.gate else ()
    return max([other.work.lineage for other in (*needs, *(link.upstream for link in node.links))], default=0)


def _own_bytes(node: Node) -> float:
    columns = [column for _, column in node.work.columns] if isinstance(node, Stage) else []
    data = sum(column.total_bytes for column in columns if isinstance(column, DataColumn))
    return _NODE_BYTES + data + (node.work.call.weight if node.work.call else 0)


def _result_bytes(node: Node) -> float:
    return node.work.heaviest * node.size if isinstance(node, Stage) else node.pace.bytes

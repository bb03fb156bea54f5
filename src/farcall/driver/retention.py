"""This module frees the results that nobody can reach, and keeps what it takes to make lost results again.

Without a journal, a large result stays on the engine, which can lose it. Its node then keeps its *recipe*: its packed
call, and its needs. Those keep their own recipes, and so on up the chain, which is the node's *lineage*.
"""

import weakref
from collections.abc import Sequence

from ..work.nodes import DataColumn, Need, Node, Stage, State, Task

# Once a lineage holds this many bytes, its last results are fetched, and it is dropped.
_MOST_LINEAGE = 32 << 20
_NODE_BYTES = 2000


class Retention:
    """Retention decides how long nodes keep their results and recipes.

    A result goes when its user has dropped the future or array, and no unfinished task needs it. A recipe goes when
    its node ends, unless one of its results is on the engine alone, or was freed and may be needed again.
    """

    def __init__(self, *, results_stay_remote: bool) -> None:
        self.results_stay_remote = results_stay_remote
        # The nodes whose results are to be fetched. They stay pinned until `brought_home`.
        self.wanted_home: list[Node] = []

    def pin(self, needs: Sequence[Need]) -> None:
        for need in needs:
            need.node.pins += 1

    def unpin(self, needs: Sequence[Need]) -> None:
        for need in needs:
            need.node.pins -= 1
            _free(need.node)

    def abandon(self, dropped: "weakref.ref[Node]") -> None:
        """Note that the user has dropped a future or array."""
        if node := dropped():
            node.abandoned = True
            _free(node)

    def note_remote_results(self, node: Node) -> None:
        """Note that a node has results which the engine could lose. Its inputs would then be needed again."""
        for upstream in _upstream(node):
            upstream.feeds_remote = True

    def task_ended(self, task: Task) -> None:
        needs, task.checkpoints = task.needs, None
        self._review_recipe(task)
        if task.abandoned:
            _free(task)
        if needs:
            self.unpin(needs)

    def rows_ended(self, stage: Stage, start: int, stop: int) -> None:
        if stage.checkpoints:
            stage.checkpoints = {row: blob for row, blob in stage.checkpoints.items() if not start <= row < stop}
        _free_rows(stage, start, stop)
        for link in stage.links:
            if link.upstream.abandoned:
                _free_rows(link.upstream, *link.hull(start, stop))

    def rows_read(self, stage: Stage, start: int, stop: int) -> None:
        """Forget all about rows that the reader of a stream has passed, so that an endless one stays small."""
        stage.results.drop(start, stop)
        for _, column in stage.columns:
            assert isinstance(column, DataColumn)
            column.chunks.remove(start, stop)
        if stage.retried:
            stage.retried = {row: tries for row, tries in stage.retried.items() if not start <= row < stop}
        if stage.row_barriers:
            for row in range(start, stop):
                if barrier := stage.row_barriers.pop(row, None):
                    self.unpin(barrier.needs)

    def stage_ended(self, stage: Stage) -> None:
        self.unpin(stage.barrier_needs())
        for link in stage.links:
            _free(link.upstream)
        self._review_recipe(stage)

    def brought_home(self, node: Node) -> None:
        node.pins -= 1
        if node.finished and not _needs_recipe(node):
            node.drop_recipe()
        _free(node)

    def _review_recipe(self, node: Node) -> None:
        """Drop the recipe of a node that has ended, or keep it, or fetch the results so that it can go."""
        if not self.results_stay_remote:
            node.drop_recipe()
        elif not _needs_recipe(node):
            node.drop_recipe()
            node.lineage = node.pace.bytes * node.size
        elif not node.freed and _is_cheaper_to_keep(node):
            node.lineage = node.pace.bytes * node.size
            node.pins += 1
            self.wanted_home.append(node)
        else:
            node.lineage = _inherited(node) + _own_bytes(node)


def _free(node: Node) -> None:
    if isinstance(node, Stage):
        _free_rows(node, 0, node.size)
    elif isinstance(node, Task) and node.abandoned and not node.pins and node.state is State.DONE and node.call:
        # Its dependents keep the task, in case they are lost and need it again; but not its value.
        node.value, node.value_blobs, node.freed = None, (), True


def _free_rows(stage: Stage, start: int, stop: int) -> None:
    if not stage.abandoned or stage.pins:
        return
    # What may be needed again goes only if it is large, can be made again, and can then be compared.
    if stage.feeds_remote and (not stage.call or (not stage.freed and _is_cheaper_to_keep(stage))):
        return
    for low, high, chunk in stage.results.chunks.overlapping(start, stop):
        is_used_up = (
            _have_ended(consumer, *rows)
            for consumer in stage.consumers
            for rows in consumer.rows_that_need(stage, low, high)
        )
        if (chunk.page.blobs or not stage.feeds_remote) and all(is_used_up):
            stage.results.drop(low, high)
            stage.freed |= stage.feeds_remote


def _have_ended(stage: Stage, start: int, stop: int) -> bool:
    while start < min(stop, stage.size):
        reached = stage.failed.next_gap(stage.done.next_gap(start))
        if reached == start:
            return False
        start = reached
    return True


def _upstream(node: Node) -> list[Node]:
    if isinstance(node, Stage):
        return [*(need.node for need in node.barrier_needs()), *(link.upstream for link in node.links)]
    assert isinstance(node, Task)
    return [need.node for need in node.needs]


def _needs_recipe(node: Node) -> bool:
    return node.freed or not all(blob.on_disk for blob in node.result_blobs())


def _is_cheaper_to_keep(node: Node) -> bool:
    """Say whether its results are smaller than all that its recipe keeps alive upstream, and that is much."""
    return _inherited(node) > max(_MOST_LINEAGE, node.pace.bytes * node.size)


def _inherited(node: Node) -> float:
    return max([upstream.lineage for upstream in _upstream(node)], default=0)


def _own_bytes(node: Node) -> float:
    columns = [column for _, column in node.columns] if isinstance(node, Stage) else []
    data = sum(column.total_bytes for column in columns if isinstance(column, DataColumn))
    return _NODE_BYTES + data + (node.call.weight if node.call else 0)

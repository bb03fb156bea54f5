"""Frees the results that nobody can reach, and keeps the recipes of those that the engine could lose."""

from collections.abc import Sequence

from ..planning.nodes import Rows, Stage, State, Task


class Retention:
    def __init__(self, results_stay_remote: bool) -> None:
        self.results_stay_remote = results_stay_remote

    def pin(self, needs: Sequence[Task | Rows]) -> None:
        for need in needs:
            (need if isinstance(need, Task) else need.stage).work.pins += 1

    def unpin(self, needs: Sequence[Task | Rows]) -> None:
        for need in needs:
            node = need if isinstance(need, Task) else need.stage
            node.work.pins -= 1
            self._free(node)

    def abandon(self, node: Task | Stage) -> None:
        """The user dropped the future or array."""
        node.work.abandoned = True
        self._free(node)

    def task_ended(self, task: Task) -> None:
        work = task.work
        if task.needs:
            self.unpin(task.needs)
        if not (work.value_blobs and self.results_stay_remote):
            work.call, task.needs = None, ()
        elif work.abandoned:
            self._free(task)

    def rows_ended(self, stage: Stage, start: int, stop: int) -> None:
        self._sweep(stage, start, stop)
        for link in stage.links:
            if link.upstream.work.abandoned:
                self._sweep(link.upstream, *link.hull(start, stop))

    def stage_ended(self, stage: Stage, needs: Sequence[Task | Rows]) -> None:
        self.unpin(needs)
        for link in stage.links:
            self._free(link.upstream)
        if not self.results_stay_remote:
            stage.work.call, stage.work.columns = None, ()
            stage.links, stage.gate, stage.row_gates = (), None, {}

    def _free(self, node: Task | Stage) -> None:
        work = node.work
        if isinstance(node, Stage):
            self._sweep(node, 0, node.size)
        elif work.abandoned and not work.pins and node.state is State.DONE and work.call:
            # Its dependents keep the task, in case that they are lost and need it again; but not its value.
            work.value, work.value_blobs, work.gone = None, (), True

    @staticmethod
    def _sweep(stage: Stage, start: int, stop: int) -> None:
        work = stage.work
        if not work.abandoned or work.pins:
            return
        for low, high, _ in work.results.chunks.overlapping(start, stop):
            runs = (
                (consumer, run)
                for consumer in stage.consumers
                for link in consumer.links
                if link.upstream is stage
                for run in link.affected(low, high)
            )
            if all(_all_ended(consumer, *run) for consumer, run in runs):
                work.results.drop(low, high)


def _all_ended(stage: Stage, start: int, stop: int) -> bool:
    stop = min(stop, stage.size)
    while start < stop:
        reached = stage.failed.next_gap(stage.done.next_gap(start))
        if reached == start:
            return False
        start = reached
    return True

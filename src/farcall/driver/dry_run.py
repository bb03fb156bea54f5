"""This module has the driver of a dry run, which sends nothing."""

from ..journal.dry_run.forecasting import Forecaster
from ..work.intervals import IndexSet
from .loop import Driver


class DryDriver(Driver):
    """This tells the forecaster of each task that is ready to run. Such a task never ends, nor do its dependents."""

    journal: Forecaster

    def note_unfinished(self) -> None:
        if not self.aborted:
            for node in self.completion.unfinished:
                self.journal.note_unfinished(node, node.rows_left())

    def abort(self, error: BaseException | None = None) -> None:
        self.note_unfinished()  # Before they are cancelled.
        super().abort(error)

    def _send_what_is_ready(self) -> None:
        graph = self.graph
        tasks, stages, graph.ready_tasks, graph.ready_stages = graph.ready_tasks, graph.ready_stages, [], {}
        for task in tasks:
            self.journal.note_ready(task, [(0, 1)])
        for stage in stages:
            rows, stage.ready = stage.ready, IndexSet()
            self.journal.note_ready(stage, rows)
            graph.look_again(stage)

"""This module looks at the work that goes on while no script is alive. It changes nothing, and takes no lock."""

import collections
import os
from pathlib import Path
from typing import NamedTuple

from ...backends.common.pool.earlier import EarlierOrder, EarlierSpool
from .. import schema
from .manifests import Manifest, manifest_of
from .printed import Line, UnrecordedOutput


class TaskAtJob(NamedTuple):
    """This is a task that a job is at."""

    label: str
    worker: str
    # Since when it runs, and when it was where `stack` says.
    started: float
    stack: str
    seen: float


class WorkSurvey(NamedTuple):
    """A survey counts the tasks that are with jobs: running, waiting for one, or ended and not yet in the journal."""

    running: int = 0
    queued: int = 0
    ended: int = 0
    # Those of the ended that have raised.
    failed: int = 0
    tasks: tuple[TaskAtJob, ...] = ()
    # Whether jobs or their folder are left, which may be so without any task.
    has_jobs: bool = False


class Surveyor:
    """A surveyor follows the spools of a journal. It reads only those that belong to this user."""

    def __init__(self, journal: "str | os.PathLike[str]") -> None:
        self._journal = Path(journal).resolve()
        has_table = self._journal.is_file() and self._select("SELECT 1 FROM sqlite_master WHERE name = 'spools'")
        paths = [Path(os.fsdecode(path)) for (path,) in self._select("SELECT path FROM spools")] if has_table else []
        self._spools = [spool for path in paths if (spool := EarlierSpool.open(path, self._journal))]
        orders = [order for spool in self._spools for order in spool.orders.values()]
        self._manifests = {order: manifest for order in orders if (manifest := manifest_of(order))}
        self.has_jobs = bool(self._spools)
        self._output = UnrecordedOutput(self._select)

    def look(self) -> WorkSurvey:
        for spool in self._spools:
            spool.refresh()
        counts, tasks = collections.Counter[str](), []
        recorded = self._recorded()
        for order, manifest in self._manifests.items():
            outcome = order.kept.report.outcome if order.kept else None
            ended, kept = (outcome.ended, outcome.kept) if outcome else (0, manifest.size)
            if outcome and (new := ended - recorded[manifest.first_id]) > 0:
                counts.update(ended=new, failed=min(new, len(outcome.failed)))
            if order.is_taken and not order.is_over:
                tasks.append(_running(order, manifest, ended))
                counts.update(running=1, queued=max(0, kept - ended - 1))
            elif not order.is_taken and any(spool.may_take(order) for spool in self._spools):
                counts.update(queued=manifest.size)
        tasks.sort(key=lambda task: task.started)
        return WorkSurvey(**counts, tasks=tuple(tasks), has_jobs=self.has_jobs)

    def new_output(self) -> list[Line]:
        """Return what tasks had printed by the last look, that neither the journal nor an earlier call has."""
        heard = [(manifest, order.kept.report.output) for order, manifest in self._manifests.items() if order.kept]
        return [line for manifest, output in heard for line in self._output.among(manifest, output)]

    def _recorded(self) -> collections.Counter[int]:
        """Return how many calls of each batch the journal has, by the batch's first id."""
        counts = collections.Counter[int]()
        if self._manifests:
            with schema.reading(self._journal) as database:
                query = "SELECT coalesce(sum(count), 0) FROM calls WHERE id >= ? AND id < ?"
                for first, size in ((manifest.first_id, manifest.size) for manifest in self._manifests.values()):
                    (counts[first],) = database.execute(query, (first, first + size)).fetchone()
        return counts

    def _select(self, query: str, *values: object) -> list[tuple[bytes]]:
        with schema.reading(self._journal) as database:
            return database.execute(query, values).fetchall()


def survey(journal: "str | os.PathLike[str]") -> WorkSurvey:
    return Surveyor(journal).look()


def _running(order: EarlierOrder, manifest: Manifest, ended: int) -> TaskAtJob:
    position = min(max(ended, order.kept.report.row if order.kept else 0), manifest.size - 1)
    return TaskAtJob(manifest.at(position).label(position), *order.whereabouts())

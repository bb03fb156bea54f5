"""This module defines the run that an executor gets under `farcall run --dry-run`. It has no workers."""

import os
from collections.abc import Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any, ClassVar, NoReturn

from ..backends.base import Backend, Settings, Worker
from ..driver.dry_run import DryDriver
from ..errors import BackendError
from ..journal.base import Journal
from ..journal.database import Database
from ..journal.dry_run.copying import AdoptionPreview, DatabaseCopy
from ..journal.dry_run.forecasting import NO_WORKER, Forecaster, Reasons, StageForecast
from ..journal.files.judge import Judge
from ..shipping.collecting import Collector
from ..system.machine import cpu_count
from ..work.nodes import Node
from .executor import Executor
from .run import DRY_RUN_VARIABLE, ExecutorConfig, Run


class _NoBackend(Backend):
    """This stands in for any back end. It has a size, since a script may ask for that, and starts nothing."""

    lists_workers, spans_nodes = False, True

    def __init__(self, settings: Settings) -> None:
        self._slots = settings.workers or cpu_count()

    def workers(self) -> Sequence[Worker]:
        return [Worker("none", self._slots, {"CPU": self._slots})]

    def _refuse(self, *args: Any, **keywords: Any) -> NoReturn:
        raise BackendError("a dry run has no workers")

    put = fetch = submit = _refuse

    def release(self, reference: Any) -> None: ...

    def cancel(self, attempt: str) -> None: ...

    def close(self) -> None: ...


class DryRun(Run):
    """A dry run reuses results as a run would, from a copy of the journal. Any other task just never ends."""

    # Those of this process, in the order in which they were opened.
    opened: ClassVar[list["DryRun"]] = []
    is_dry, _driver_class = True, DryDriver
    driver: DryDriver

    def __init__(self, config: ExecutorConfig) -> None:
        self.journal_path, self._forecast = config.journal, list[StageForecast]()
        super().__init__(config._replace(progress=False))
        self.notebook = None
        self.opened.append(self)

    @classmethod
    def take_over(cls) -> None:
        """Make every executor of this process a dry one, and have those of the processes that it starts refused."""
        os.environ[DRY_RUN_VARIABLE] = str(os.getpid())
        Executor._run_class = cls

    @property
    def is_stuck(self) -> bool:
        """This says whether it has tasks that would run, so that it will never close by itself."""
        return self.driver.journal.has_tasks_to_run and bool(self.driver.completion.unfinished)

    @property
    def is_at_work(self) -> bool:
        """This says whether anything may still come of it. Any thread may ask."""
        if self.mailbox.closed.is_set():
            return False
        return not self._looking.idle or self.driver.graph.busy or (self.mailbox.closing and not self.is_stuck)

    def forecast(self) -> list[StageForecast]:
        """Return what a run would do, as far as the script has come."""
        made = Future[None]()

        def make() -> None:
            self._make_forecast()
            made.set_result(None)

        self.mailbox.post(make)
        while not (made.done() or self.mailbox.closed.wait(0.05)):
            pass
        return self._forecast

    def close(self) -> None:
        try:
            self._make_forecast()
        finally:
            super().close()

    def _make_forecast(self) -> None:
        self._looking.wait_until_idle()
        self.driver.note_unfinished()
        otherwise = "no result is recorded for it" if self.journal_path else "the executor has no journal"
        self._forecast = self.driver.journal.forecast(otherwise)

    def _open_backend(self, config: ExecutorConfig, settings: Settings) -> Backend:
        return _NoBackend(settings)

    def _open_journal(self, config: ExecutorConfig, backend: str, collector: Collector) -> Journal:
        return super()._open_journal(
            config._replace(journal=config.journal or self.store.folder / "none"), backend, collector
        )

    def _open_database(self, path: Path, backend: str) -> DatabaseCopy:
        self._reasons = Reasons(path)
        return DatabaseCopy(path, backend, self.store.folder)

    def _ask_a_worker(self, node: Node, facts: Sequence[tuple[int, str, Any]]) -> NoReturn:
        raise BackendError(NO_WORKER)

    def _open_adoption(self, database: Database, judge: Judge) -> AdoptionPreview:
        adoption = AdoptionPreview(database, judge, self._reasons.explain_running)
        adoption.refuse_other_versions()
        adoption.begin()
        return adoption

    def _explainer(self, journal: Path) -> Reasons:
        return self._reasons

    def _recorder(self, *parts: Any) -> Forecaster:
        return Forecaster(self._reasons, *parts)

"""This module opens and closes a run, which is all that stands behind one executor."""

import collections
import contextlib
import functools
import logging
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from ..backends.base import Backend, Settings
from ..backends.connecting import backend_class, open_backend, scheme_of, schemes_of, starts_its_workers
from ..backends.several.backend import Several, name_of, only_member
from ..blobs.scratch import Scratch
from ..blobs.spill import DEFAULT_BUDGET
from ..blobs.store import BlobStore
from ..display.progress import Progress
from ..driver.engine import Engine
from ..driver.loop import Driver
from ..driver.mailbox import Mailbox
from ..errors import FarcallError, JournalError, ResourceError
from ..journal.base import Journal
from ..journal.explaining import Explainer
from ..packing.binding import cannot_take
from ..protocol.resources import parse_bytes
from ..shipping.collecting import Collector
from ..shipping.packages.surveying import Choice
from ..submitting.dependencies import DEPENDENCIES
from ..submitting.environments import EnvironmentSource, ProcessOptions
from ..submitting.packer import Packer
from ..submitting.slow_checks import SlowChecks
from ..system.event_log import log
from ..system.threads import Threads
from ..work.cell_runs import CellRun
from ..work.nodes import Node, Rows
from .cell_watch import CellWatch
from .reader import Reader
from .stopping import EarlyEnd

if TYPE_CHECKING:
    from ..journal.adoption.following import Adoption
    from ..journal.database import Database
    from ..journal.files.judge import Judge
    from ..journal.notebook.writing import LabNotebook

F = TypeVar("F")

# In a dry run, this holds the id of the script's process.
DRY_RUN_VARIABLE = "FARCALL_DRY_RUN"
_STOPPING_SECONDS = 15
_QUIET_WAIT_SECONDS = 2
_SECONDS_FOR_A_COMMIT = 30
_ADOPTED = "tasks have gone on without the script: %d finished, and %d still running"
# The latest run of this process on each journal.
_journal_holders: "weakref.WeakValueDictionary[Path, Run]" = weakref.WeakValueDictionary()


class ExecutorConfig(NamedTuple):
    """These are the arguments of `Executor`, checked, and with the environment's and the sites' defaults filled in."""

    target: object
    workers: int | None
    resources: Mapping[str, float]
    files: Iterable[str | os.PathLike[str]]
    journal: str | os.PathLike[str] | None
    progress: bool | None
    reconnect_timeout: float
    backend_options: Mapping[str, Any]
    process: ProcessOptions = ProcessOptions()
    packages: Choice = None
    # For a list of back ends: what a site gives to each of them.
    member_options: Sequence[Mapping[str, Any]] = ()


class Run:
    """A run owns an executor's folders, journal, engine and driver, and closes them in the reverse of that order.

    Users' threads pack with `packer`, post to `mailbox` and read with `reader`. All else is the driver's. A simulation
    gives its own `threads` and `clock`, and turns the driver itself instead of calling `start`. A dry run is a
    subclass, with parts of its own.
    """

    is_dry, _driver_class = False, Driver

    def __init__(
        self, config: ExecutorConfig, threads: type[Threads] = Threads, clock: Callable[[], float] = time.monotonic
    ) -> None:
        if (process := os.environ.get(DRY_RUN_VARIABLE)) and not (self.is_dry and process == str(os.getpid())):
            raise FarcallError("a dry run covers only the script's own process, so no other may open an executor")
        self.id = os.urandom(6).hex()
        self._thread = threading.Thread(target=self._drive, name="farcall-driver", daemon=True)
        # Why results were lost while closing, until `shutdown` has raised it.
        self._closing_error: FarcallError | None = None
        # The executor sets this. Inside its `with` block, a run does not give up its journal to another.
        self.is_in_with_block = False
        self._take_stop_requests: Callable[..., None] | None = None
        # How `stop` was called, if it was.
        self._is_interrupted = self._is_exiting = False
        self.slow_checks = SlowChecks()
        self.notebook: LabNotebook | None = None
        self.cells: CellWatch | None = None
        self._database: Database | None = None
        self._is_resuming = False
        # Whether tasks of earlier runs were alive when it opened; and whether a call has not fitted its function since.
        self.has_orphans = self._has_a_misspelt_call = False
        # How often `options` has been given each `concurrency=` and `rate=`.
        self.limits_made: collections.Counter[str] = collections.Counter()
        config = config._replace(target=only_member(config.target))
        name = name_of(config.target)
        schemes, budget = schemes_of(config.target), _memory_budget()
        if "ssh" in schemes and config.packages is None:
            config = config._replace(packages="match")
        self.matches_packages = config.packages == "match"
        with contextlib.ExitStack() as undo:
            self._undo = undo
            mailbox = self.mailbox = Mailbox(threads, clock)
            undo.callback(mailbox.end_threads)
            self._early_end = EarlyEnd(mailbox)
            progress = Progress(config.progress, mailbox.poster(self._show_progress))
            undo.callback(progress.close)
            copied = _copied_folder() if schemes - {"local"} == {"ssh"} else ""
            collector = Collector(
                config.files, workers_share_disk=name == "local", packages=config.packages, copied_folder=copied
            )
            scratch = Scratch()
            undo.callback(scratch.close)
            store = self.store = BlobStore(scratch.folder, budget, mailbox.poster(self._release))
            undo.callback(self._keeping_results, store.close)
            self.packer = Packer(self.id, collector, store)
            undo.callback(self.packer.close)
            journal = self._open_journal(config, name, collector)
            self.environments = EnvironmentSource(self.packer, config.process, workers_are_here=name == "local")
            self.engine = self._open_engine(config, name)
            self.driver = self._driver_class(
                self.id, mailbox, self.engine, journal, store, progress, self.packer.let_go
            )
            self.reader = Reader(self.driver)
            self._undo = undo.pop_all()

    def start(self) -> None:
        self._thread.start()
        if self._take_stop_requests:
            self._take_stop_requests(self._stop_as_asked, self.mailbox.closed)

    def shutdown(self, wait: bool, cancel_futures: bool = False) -> None:
        if self.mailbox.is_forked:
            return
        self.mailbox.shut(seal=False)
        self.mailbox.post(self.driver.canceller.shut_down, cancel_futures)
        if wait and not self.mailbox.callbacks.is_current():
            try:
                self.mailbox.closed.wait()
            except BaseException:
                self.stop()
                raise
            error, self._closing_error = self._closing_error, None
            if error:
                raise error
            if (unseen := self._early_end.take_unseen_error()) and not sys.exception():
                raise unseen

    def stop(self) -> None:
        """End the run without waiting for its tasks. Unless the script is exiting, those of earlier runs end too."""
        if not self.mailbox.is_forked:
            self._is_exiting = isinstance(sys.exception(), SystemExit)
            self._is_interrupted = not self._is_exiting
            self.mailbox.closing = True  # Without the lock, which an interrupted thread may have left held.
            self.mailbox.post(self.driver.abort)
            self.mailbox.closed.wait(_STOPPING_SECONDS)

    def cancel(self, targets: Sequence[Node | Rows] | None) -> None:
        """Stop these tasks, or with None all, and wait until they count as cancelled."""
        done = threading.Event()
        self.mailbox.post(self.driver.canceller.stop, targets, done.set)
        while not (self.mailbox.is_forked or self.mailbox.closed.is_set() or done.wait(0.1)):
            pass

    def check_spelling(self, node: Node, fn: Callable[..., Any], count: int, keywords: Collection[str]) -> None:
        """Keep a call that cannot start from being taken for an edit, which would stop the tasks of earlier runs."""
        if cannot_take(fn, count, keywords):
            node.is_misspelt = self._has_a_misspelt_call = True

    def note_exception(self) -> None:
        """Record that an exception has cut the executor's `with` block short. The script may yet catch it."""
        if self._database and not self.is_dry and not self.mailbox.is_forked:
            self._database.is_cut_short = True

    def call_back(self, cell_run: CellRun | None, callback: Callable[[F], object], future: F) -> None:
        """Call a future's done-callback where it is due, as with any future; but never in the driver's thread."""
        if threading.current_thread() is self._thread:
            if self.cells:
                self.mailbox.callbacks.run(functools.partial(self.cells.call_back_for, cell_run))
            self.mailbox.callbacks.run(functools.partial(_call_and_log, callback, future))
        else:
            callback(future)

    def close(self) -> None:
        """Close everything, after the driver's last turn."""
        driver, mailbox = self.driver, self.mailbox
        try:
            with self._undo:
                self._note_lost_results(driver.background.failure)
                driver.status.end("failed" if mailbox.error else "interrupted" if driver.aborted else "finished")
                self._keeping_results(driver.journal.flush)
        except Exception as error:
            log.warning("the executor did not close cleanly: %s", error)
        finally:
            mailbox.close()

    def _drive(self) -> None:
        try:
            self.driver.run(self._early_end.cause_of)
        finally:
            self.close()

    def _stop_as_asked(self, task: tuple[int, int] | None) -> None:
        if task:
            self.mailbox.post(self.driver.canceller.stop_by_number, *task)
        else:
            log.warning("the run was stopped by `farcall cancel`")
            self._early_end.was_asked_for = True
            self.stop()

    def _show_progress(self, then: Callable[[], object]) -> None:
        self.driver.status.tick()
        then()

    def _release(self, path: Path, reference: Any) -> None:
        self.engine.release(path, reference)

    def _open_engine(self, config: ExecutorConfig, name: str) -> Engine:
        given = config.workers, config.resources, config.backend_options
        settings = Settings(config.target, self.id, self.store.folder, *given)
        try:
            backend = self._open_backend(config, settings)
        except BaseException as error:
            self._record_failed_start(error)
            raise
        try:
            engine = Engine(backend, name, config.reconnect_timeout, self.store, self.mailbox)
        except BaseException:
            backend.close()
            raise
        self._undo.callback(engine.close)
        return engine

    def _record_failed_start(self, error: BaseException) -> None:
        """Say in the journal why the run has had no workers. It would otherwise look as if it had been killed."""
        if self._database and not self.is_dry:
            from ..journal.notebook.credentials import hide_in_text, secrets_of_the_environment

            reason = hide_in_text(f"{type(error).__name__}: {error}", secrets_of_the_environment())
            state = "failed" if isinstance(error, Exception) else "interrupted"
            with contextlib.suppress(JournalError):
                self._database.commit(state, f"The back end could not be opened. {reason}" if state == "failed" else "")

    def _open_backend(self, config: ExecutorConfig, settings: Settings) -> Backend:
        if isinstance(config.target, list | tuple):
            return Several(settings, config.reconnect_timeout, config.member_options)
        if self._is_resuming and config.target == "local" and not settings.options:
            from ..backends.local import LocalBackend

            return LocalBackend(settings, starts_early=False)  # The journal may have every result.
        return _open_one(settings)

    def _open_journal(self, config: ExecutorConfig, backend: str, collector: Collector) -> Journal:
        if config.journal is None:
            return Journal()
        # Imported here because most runs have no journal, and start-up time counts.
        from ..journal.earlier.keying import earlier_keys
        from ..journal.files.judge import Judge
        from ..journal.files.vantage import Kinship
        from ..journal.lookups import Lookups
        from ..journal.notebook.provenance import ProvenanceWriter
        from ..journal.notebook.table import open_runs
        from ..journal.notebook.writing import LabNotebook
        from ..journal.repeats import RepeatedCells
        from ..journal.resuming import Resumer
        from ..journal.sparing.comparing import Comparer
        from ..journal.sparing.equality import Equality
        from ..keys.calls import CallKeys
        from ..submitting.keying import Keyer

        database = self._database = self._open_database(Path(config.journal), backend)
        self._undo.callback(database.close)
        keys = CallKeys(collector, DEPENDENCIES, database.root)
        self.packer.keyer = Keyer(keys, earlier_keys(database, collector, DEPENDENCIES))
        kinship = Kinship(
            environment=starts_its_workers(config.target),
            matched_packages=config.packages == "match",
            listed_packages=config.packages not in (None, "match"),
            has_setup=any(given.get("setup") for given in (config.backend_options, *config.member_options)),
            has_copies="ssh" in schemes_of(config.target),
        )
        judge = Judge(database, kinship, self.mailbox.threads("contents", 1), self._ask_a_worker)
        adoption, explainer = self._open_adoption(database, judge), self._explainer(database.path)
        self.has_orphans = adoption.is_active
        lookups = Lookups(database, keys, judge, adoption, explainer, self.store, self.packer.definition)
        self._undo.callback(lookups.forget)
        self._undo.callback(lookups.checkpoints.stops.close)
        self._is_resuming = lookups.is_resuming
        self._looking = self.mailbox.threads("lookups", 1)
        self._undo.callback(self._looking.wait_until_idle)
        resumer = Resumer(lookups, keys, self._looking)
        writer = self.mailbox.threads("journal", 1)
        provenance = ProvenanceWriter(database, self.mailbox.threads("provenance", 1), self.packer.current_collector)
        self.notebook = LabNotebook(database, writer, provenance)
        comparer = Comparer(
            database,
            Equality(database, keys, judge),
            lookups.findings,
            judge.recorder.unwatched,
            self.mailbox.threads("comparing", 1),
            own_modules=self.packer.own_modules,
            unproven=adoption.running_names() - lookups.families_by_name.keys(),
        )
        if cells := CellWatch.of_this_process():
            self.cells = cells
            self._undo.callback(cells.close)
        if not self.is_dry:
            open_runs[database.path] = self._commit_now
            self._undo.callback(open_runs.pop, database.path)
        repeats = RepeatedCells(lookups, self._looking, provenance, wake=self.mailbox.poster(bool))
        return self._recorder(database, resumer, lookups, writer, self.notebook, comparer, repeats)

    def _commit_now(self) -> None:
        """Have the journal show all that this process has seen, such as the results that it has just reused."""
        if self._thread.is_alive() and not (self.mailbox.is_forked or self.mailbox.closing or self.mailbox.error):
            is_done = threading.Event()
            self.mailbox.post(self.driver.journal.commit, is_done.set)
            is_done.wait(_SECONDS_FOR_A_COMMIT)

    def _open_database(self, path: Path, backend: str) -> "Database":
        from ..journal.database import Database
        from ..journal.script_end import note_end_at_exit
        from ..journal.stopping import stop_when_asked

        if holder := _journal_holders.get(path.resolve()):
            holder._give_up_journal(path)
        database = Database(path, backend)
        _journal_holders[database.path] = self
        note_end_at_exit(database.path)
        self._take_stop_requests = functools.partial(stop_when_asked, database.path, database.run)
        return database

    def _ask_a_worker(self, node: Node, facts: Sequence[tuple[int, str, Any]]) -> Sequence[Any]:
        from .worker_checks import ask_a_worker

        return ask_a_worker(self.packer, self.driver, node, facts)

    def _open_adoption(self, database: "Database", judge: "Judge") -> "Adoption":
        from ..journal.adoption.following import Adoption

        adoption = Adoption(database, judge)
        adoption.refuse_other_versions()
        if any(counts := adoption.begin()):
            log.warning(_ADOPTED, *counts)
        adoption.inheritance.offer_to(self.store.folder)
        self._undo.callback(self._close_adoption, adoption, database.path)
        return adoption

    def _explainer(self, journal: Path) -> Explainer:
        return Explainer(journal)

    def _recorder(self, *parts: Any) -> Journal:
        from ..journal.recording import Recorder

        return Recorder(*parts)

    def _close_adoption(self, adoption: "Adoption", journal: Path) -> None:
        """Leave the tasks of earlier runs to the script's next executor or its end, unless the user has stopped it."""
        from ..journal.adoption.ending import wind_up_at_exit

        driver: Driver | None = getattr(self, "driver", None)
        try:
            if driver:
                driver.journal.flush()
        except JournalError:
            return  # That has been reported, and nothing more can be recorded.
        is_left = adoption.close(stops_all=self._is_interrupted)
        if self._is_exiting or self._has_a_misspelt_call or self.mailbox.error or not (is_left and driver):
            wind_up_at_exit(journal, is_wanted=False)
        elif driver.admission.has_had_tasks:
            wind_up_at_exit(journal, is_wanted=True)

    def _give_up_journal(self, path: str | os.PathLike[str]) -> None:
        """Finish the tasks and close, for a new executor of this process, as when a notebook's cell is run again."""
        is_needed = self.is_in_with_block and not self.mailbox.closing
        if is_needed or self.mailbox.is_forked or not self._thread.is_alive() or self.mailbox.callbacks.is_current():
            return
        if not self.mailbox.closing:
            self.mailbox.why_shut = f": a later executor has taken over the journal {path}, so use that or make another"
        self.shutdown(wait=False)
        try:
            if not self.mailbox.closed.wait(_QUIET_WAIT_SECONDS) and self.driver.completion.unfinished:
                log.warning("waiting for the tasks of the earlier executor that has %s. An interrupt stops them.", path)
            self.mailbox.closed.wait()
        except BaseException:
            self.stop()
            raise

    def _keeping_results(self, step: Callable[..., object], *args: object) -> None:
        try:
            step(*args)
        except FarcallError as error:
            self._note_lost_results(error)

    def _note_lost_results(self, error: FarcallError | None) -> None:
        if error and error is not self.mailbox.error:
            log.error("%s", error)
            # A full disk fails one write after another, and the tasks have already failed with the first.
            if not (isinstance(error, JournalError) and isinstance(self.mailbox.error, JournalError)):
                self._closing_error = self._closing_error or error


def _open_one(settings: Settings) -> Backend:
    """Open a back end. If it refuses a keyword that it does not list, say what may have been meant."""
    try:
        return open_backend(settings)
    except TypeError as error:
        from .keywords import advice_for_executor  # Slow to import

        if settings.options:
            known = backend_class(scheme_of(settings.target)).options_for(settings.target)
            advice = [advice_for_executor(keyword, known) for keyword in settings.options if keyword not in known]
            error.args = (" ".join([f"{error}".rstrip(".") + ".", *advice[:1]]),)
        raise


def _copied_folder() -> str:
    from ..journal.roots import copied_folder  # Only `ssh://` needs it.

    return copied_folder()


def _memory_budget() -> float:
    try:
        return parse_bytes(os.environ.get("FARCALL_MEMORY_BUDGET") or str(DEFAULT_BUDGET))
    except ResourceError as error:
        raise ResourceError(f"FARCALL_MEMORY_BUDGET: {error}") from None


def _call_and_log(callback: Callable[[F], object], future: F) -> None:
    try:
        callback(future)
    except BaseException:
        logging.getLogger("concurrent.futures").exception("exception calling callback for %r", future)

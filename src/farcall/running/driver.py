"""The one thread that owns a run. Other threads reach it by posting calls."""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING, Any

from ..backends.base import BatchLost, Disconnected, Settings
from ..backends.connecting import open_backend, scheme_of
from ..display.progress import Progress
from ..errors import BackendError, FarcallError
from ..planning.dispatcher import Dispatcher
from ..planning.graph import Graph
from ..planning.nodes import Rows, Stage, Task, Waiter
from ..planning.resources import parse_bytes
from ..shipping.collecting import Collector
from ..storage.blobs import Blob, BlobStore
from ..storage.scratch import Scratch
from ..storage.shelf import DEFAULT_BUDGET, Shelf
from .callbacks import Callbacks
from .engine import Engine
from .events import EventLog, log
from .gathering import Gatherer
from .ledger import Ledger
from .packer import Packer
from .reader import Reader
from .receiver import Receiver
from .sender import Sender
from .status import TICK_SECONDS, Status
from .work import Input, cancellation

if TYPE_CHECKING:
    from .fingerprints import Fingerprints
    from .recorder import Recorder
    from .resuming import Resumer

_EVENTS_PER_TURN = 4096


class Driver:
    def __init__(
        self,
        target: object,
        workers: int | None,
        resources: Mapping[str, float],
        files: Iterable[str | os.PathLike[str]],
        journal: str | os.PathLike[str] | None,
        progress: bool | None,
        reconnect_timeout: float,
        options: Mapping[str, Any],
    ) -> None:
        self.run, self.reconnect_timeout = os.urandom(6).hex(), reconnect_timeout
        self.lock = threading.Lock()
        self.closing = False
        self.closed = threading.Event()
        self.error: BaseException | None = None
        self._aborted = self._cancel_unstarted = False
        self._pid = os.getpid()
        self._inbox: SimpleQueue[tuple[Any, ...]] = SimpleQueue()
        self._thread = threading.Thread(target=self._main, name="farcall-driver", daemon=True)
        self.events, self.graph = EventLog(), Graph()
        self.progress = Progress(progress, lambda then: self.post(self._show_progress, then))
        self.prints: Fingerprints | None = None
        self.recorder: Recorder | None = None
        self._resumer: Resumer | None = None
        name = scheme_of(target)
        budget = parse_bytes(os.environ.get("FARCALL_MEMORY_BUDGET") or str(DEFAULT_BUDGET))
        with contextlib.ExitStack() as undo:
            undo.callback(self.progress.close)
            self.collector = Collector(files, workers_share_disk=name == "local")
            if journal is not None:
                self._open_journal(journal, name, undo)
            scratch = Scratch()
            undo.callback(scratch.close)
            self.shelf, self.store = (
                Shelf(budget, scratch.folder),
                BlobStore(scratch.folder, self._blob_freed),
            )
            undo.callback(self.shelf.close)
            undo.callback(self.store.close, self.shelf)
            backend = open_backend(Settings(target, self.run, scratch.folder, workers, resources, options))
            with contextlib.ExitStack() as unless_it_works:
                unless_it_works.callback(backend.close)
                self.engine = Engine(backend, name)
                unless_it_works.pop_all()
            undo.callback(self.engine.close)
            self.dispatcher = Dispatcher(self.graph, backend.box, backend.overhead)
            self.ledger = Ledger(self, results_stay_remote=not backend.shares_disk and journal is None)
            self.packer, self.reader, self.status = Packer(self), Reader(self), Status(self)
            self.sender, self.receiver = Sender(self), Receiver(self)
            undo.callback(self.packer.forget)
            self.callbacks = Callbacks(self._thread, self._wake_if_closing)
            self.engine.start_watching(self)
            self._undo = undo.pop_all()
        self._thread.start()

    def _open_journal(self, path: str | os.PathLike[str], backend: str, undo: contextlib.ExitStack) -> None:
        # Imported here because most runs have no journal, and start-up time counts.
        from ..storage.journal import Journal
        from .fingerprints import Fingerprints
        from .recorder import Recorder
        from .resuming import Resumer

        journal = Journal(path, backend)
        undo.callback(journal.close)
        self.prints, self.recorder = Fingerprints(self.collector), Recorder(self, journal)
        self._resumer = Resumer(self, self.recorder)

    # From any thread

    def post(self, *call: Any) -> None:
        """Have the driver call `call[0]` with the rest. Safe in finalizers."""
        if not self.closed.is_set():
            self._inbox.put(call)

    def accept(self, *call: Any) -> None:
        """Post new work, or refuse it."""
        with self.lock:
            if self.error:
                raise type(self.error)(f"the executor has stopped: {self.error}") from self.error
            # A callback may extend the graph that a shutdown is waiting for.
            if self.closing and (self._aborted or self._cancel_unstarted or not self.in_callback()):
                raise RuntimeError("cannot schedule new futures after shutdown")
            if os.getpid() != self._pid:
                raise RuntimeError("an executor cannot be used in a forked process; make a new one there")
            self._inbox.put(call)

    def in_callback(self) -> bool:
        return threading.current_thread() is self.callbacks.thread

    def shutdown(self, wait: bool, cancel_futures: bool = False) -> None:
        if os.getpid() != self._pid:
            return
        with self.lock:
            self.closing = True
        self.post(self._begin_closing, cancel_futures)
        if wait and not self.in_callback():
            try:
                self.closed.wait()
            except BaseException:
                self.stop()
                raise

    def stop(self) -> None:
        """End the run now, without waiting for its tasks."""
        if os.getpid() == self._pid:
            self.closing = True
            self.post(self.abort, None)
            self.closed.wait(15)

    def restore(self, need: Task | Rows, blob: Blob, generation: int, error: BackendError) -> None:
        """Have a lost result computed again, and wait for it."""
        done = threading.Event()
        self.post(self._restore, need, blob, generation, error, done.set)
        while not done.wait(TICK_SECONDS):
            if self.closed.is_set():
                raise BackendError(f"the result was on the engine, and the executor has stopped: {error}") from error

    def _blob_freed(self, path: Path, reference: Any) -> None:
        self.post(self._free_blob, path, reference)

    def _wake_if_closing(self) -> None:
        if self.closing:
            self.post(bool)

    # In the driver's thread

    def cancel_stage(self, stage: Stage) -> None:
        if stage in self.ledger.stages:
            for attempt in self.dispatcher.withdraw(stage):
                self.engine.cancel(self.sender.attempt_name(attempt))
            self.ledger.end_waiting_rows(stage, cancellation(stage.work.name))

    def urge_if_blocked(self, stage: Stage, row: int, count: int) -> None:
        if row in stage.blocked:
            self.graph.urge(stage, row, min(row + count, stage.size))

    def abort(self, error: BaseException | None) -> None:
        """End everything: with `error`, or else as cancelled."""
        if error and not self._aborted:
            # A script that never looks at its futures would otherwise seem to have finished.
            log.error("the run has stopped: %s", error)
        with self.lock:
            if not self._aborted:
                self.error = error
            self._aborted = self.closing = True
        for assignment in list(self.dispatcher.in_flight.values()):
            self.sender.withdraw(assignment)

    def _free_blob(self, path: Path, reference: Any) -> None:
        self.engine.release(reference, path if path.parent == self.store.folder else None)

    def _show_progress(self, then: Callable[[], None]) -> None:
        self.status.tick(time.monotonic())
        then()

    def _begin_closing(self, cancel_futures: bool) -> None:
        self.closing = True
        self._cancel_unstarted |= cancel_futures

    def _restore(
        self, need: Task | Rows, blob: Blob, generation: int, error: BackendError, then: Callable[[], object]
    ) -> None:
        if isinstance(error, Disconnected):
            self.sender.disconnected(generation, error)
        elif generation == self.engine.generation:
            self.receiver.forget_reference(blob)
        gatherer = Gatherer(self.store)
        gatherer.inputs([Input(need)])
        self.ledger.redo(gatherer)
        self.graph.add(Waiter([need], then))

    def _main(self) -> None:
        try:
            try:
                self._serve()
            except BaseException as error:
                self.abort(_as_final(error))
            if self._aborted:
                self._wind_up()
        finally:
            self._close()

    def _serve(self) -> None:
        pause, next_tick = 0.0, time.monotonic() + TICK_SECONDS
        while not self._aborted:
            self._take_events(pause)
            if self._aborted:
                return
            now = time.monotonic()
            if now >= next_tick:
                next_tick = now + TICK_SECONDS
                self._tick(now)
            due = self._advance(now)
            if self.closing and self._drained():
                return
            pause = 0 if self.graph.busy else max(0, min(next_tick, due) - now)

    def _take_events(self, pause: float) -> None:
        inbox = self._inbox
        try:
            call = inbox.get(timeout=pause)
        except Empty:
            return
        call[0](*call[1:])
        for _ in range(min(inbox.qsize(), _EVENTS_PER_TURN)):
            call = inbox.get()
            call[0](*call[1:])

    def _advance(self, now: float) -> float:
        """Start what can start. Returns when to look again, if no news comes first."""
        if self._cancel_unstarted:
            self.sender.withdraw_stranded()
            self.ledger.cancel_unstarted()
        self.graph.settle()
        self.ledger.absorb()
        more = self._resumer.screen() if self._resumer else False
        due = self.dispatcher.collect(now)
        self.sender.fill(now)
        return now if more else due or now + TICK_SECONDS

    def _tick(self, now: float) -> None:
        self.status.tick(now)
        engine = self.engine
        if engine.down_since is not None and now > engine.down_since + self.reconnect_timeout:
            raise BackendError(
                f"lost {engine.name} ({engine.down_because}) and could not reconnect within "
                f"{self.reconnect_timeout:g} s. Executor(reconnect_timeout=...) sets how long to try."
            )

    def _drained(self) -> bool:
        ledger = self.ledger
        for stage in [stage for stage in ledger.stages if stage.work.open and stage.finished]:
            ledger.discard(stage)
        if ledger.tasks or ledger.stages or self.graph.busy or not self.callbacks.idle or not self._inbox.empty():
            return False
        # Futures and arrays outlive the engine, so the results that they can still reach come home.
        for blob in self.store.all():
            if blob.origin and not blob.on_disk and (node := blob.origin[0]()):
                row = blob.origin[1]
                try:
                    self.engine.bring(blob)
                except (BatchLost, Disconnected) as error:
                    blob.origin = None
                    need = node if isinstance(node, Task) else Rows(node, range(row, row + 1))
                    self._restore(need, blob, self.engine.generation, error, bool)
        return not (ledger.tasks or ledger.stages) and self._inbox.empty()

    def _wind_up(self) -> None:
        """Nothing that a user can wait for may stay pending, not even what was posted a moment ago."""
        while True:
            with contextlib.suppress(Exception):
                self._take_events(0)
            self.ledger.end_all(self.error)
            while True:
                self.graph.settle()
                self.ledger.absorb()
                self.dispatcher.collect(0)
                if not self.graph.busy:
                    break
            if self._inbox.empty():
                return

    def _close(self) -> None:
        try:
            with self._undo:
                self.status.count_running()
                self.progress.update(list(self.ledger.tallies), "")
                self.progress.close()
                if self.recorder:
                    self.recorder.commit("failed" if self.error else "interrupted" if self._aborted else "finished")
        except Exception as error:
            if type(error) is not type(self.error):
                log.warning("the executor did not close cleanly: %s", error)
        finally:
            self.callbacks.close()
            self.closed.set()


def _as_final(error: BaseException) -> FarcallError:
    if isinstance(error, FarcallError):
        return error
    final = BackendError(f"the run cannot go on: {error!r}")
    final.__cause__ = error
    return final

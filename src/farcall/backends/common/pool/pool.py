"""The pool's parts joined, and the two threads that turn them."""

import contextlib
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future

from ....errors import BackendError, FarcallError, ResourceError
from ...base import Batch, Demand, Reply, Worker
from ..spool.client import Spool
from ..spool.exchange import Exchange
from .allocator import Allocator
from .dialect import JobDialect, Refused
from .fleet import Fleet, PoolJob
from .options import PoolOptions
from .planner import JobPlanner
from .shapes import Shape, Shapes
from .sizing import Load

_LEAVING_SECONDS = 12


class JobPool:
    """The pool takes batches, and keeps the jobs that run them.

    One thread reads the spool. Another runs the scheduler's commands, so that a slow scheduler delays no result.
    """

    def __init__(
        self,
        dialect: JobDialect,
        spool: Spool,
        shapes: Shapes,
        options: PoolOptions,
        after_step: Callable[["JobPool"], None] = lambda pool: None,
        inherited: Sequence[PoolJob] = (),
    ) -> None:
        """`after_step` is called several times a second, under the lock."""
        self._dialect, self._shapes, self._after_step = dialect, shapes, after_step
        self.lock, self.exchange = threading.RLock(), Exchange(spool, gives_up_on_silence=not dialect.tells_each_end)
        self.fleet = Fleet(dialect, self.exchange)
        self.fleet.jobs.update({job.id: job for job in inherited})
        self._has_inherited = bool(inherited)
        self._planner = JobPlanner(dialect, self.fleet, self.exchange, shapes, options)
        self._allocator = Allocator(dialect, self.fleet, self._planner, shapes, options, self.lock)
        self._workers: Sequence[Worker] = []
        self._failure: BackendError | None = None
        self._closing = self._closed = False
        self._changed = threading.Event()
        self._reader, self._submitter = self._start("spool", self._read), self._start("jobs", self._allocate)

    @property
    def has_had_jobs(self) -> bool:
        return bool(self._allocator.submissions) or self._has_inherited

    def workers(self) -> Sequence[Worker]:
        self._raise_failure()
        return self._workers

    def waiting_for(self) -> str:
        reasons = (need.explain(self._dialect.name, self._allocator.trouble) for need in self._planner.needs)
        holders = (order.job for order in self.exchange.orders() if order.job in self.fleet.departing)
        if self.fleet.departing and (job := next(holders, None)):
            return f"waiting for {self._dialect.name} job {job} to be gone, before its tasks run again"
        return "; ".join(filter(None, reasons))

    def submit(self, batch: Batch) -> "Future[Reply]":
        self._raise_failure()
        try:
            shape = self._shapes.of(batch.resources, batch.duration)
        except ResourceError as error:
            refused: Future[Reply] = Future()
            refused.set_exception(error)
            return refused
        with self.lock:
            nodes = self.fleet.nodes_to_avoid(shape, batch.avoid)
            doubted = self.fleet.node_to_doubt(batch.suspects)
            shape.note_batch(batch.duration)
            if load := self._planner.backlog.get(shape):
                self._planner.backlog[shape] = load.less_one()
        future = self.exchange.submit(batch, shape.name, _needs(shape, batch), nodes, doubted)
        if self._failure:  # It came just now, and may have missed this order.
            self.exchange.cancel(batch.attempt)
            self._raise_failure()
        if not self._workers:
            self._changed.set()
        return future

    def demand(self, demands: Sequence[Demand]) -> None:
        backlog: dict[Shape, Load] = {}
        for demand in demands:
            with contextlib.suppress(FarcallError):  # Its batches are refused when they come.
                if demand.batches:
                    shape = self._shapes.of(demand.resources, demand.duration)
                    needs = _needs(shape, demand)
                    load = Load(demand.batches, demand.seconds, needs, is_unmeasured=not needs)
                    backlog[shape] = load.plus(backlog.get(shape, Load()))
        with self.lock:
            self._planner.backlog = backlog
        self._changed.set()

    def close(self, *, wait: bool = True) -> None:
        """Stop all batches and cancel the jobs that have not started. The others end once the spool is closed."""
        try:
            self._closing = True
            self._changed.set()
            self.exchange.cancel_all()
            self.exchange.wake()
            if wait:
                self._submitter.join()
                self._let_jobs_leave()
        finally:
            self._closed = True
            self.exchange.wake()
            self._reader.join(5)

    def _let_jobs_leave(self) -> None:
        with self.lock:
            unstarted = self.fleet.to_cancel | {job.id for job in self.fleet.jobs.values() if not job.offer}
        if unstarted:
            with contextlib.suppress(Refused):
                self._dialect.cancel(unstarted)
        deadline = time.monotonic() + _LEAVING_SECONDS
        while self._workers and self._reader.is_alive() and time.monotonic() < deadline:
            self.exchange.wake()
            time.sleep(0.01)

    def _raise_failure(self) -> None:
        if self._failure:
            raise type(self._failure)(str(self._failure))

    def _start(self, name: str, loop: Callable[[], None]) -> threading.Thread:
        def guarded() -> None:
            try:
                loop()
            except Exception as error:
                unforeseen = BackendError(f"cannot follow the jobs on {self._dialect.name}: {error!r}")
                self._failure = self._failure or (error if isinstance(error, BackendError) else unforeseen)
                for order in self.exchange.orders():
                    self.exchange.lose(order, self._failure)

        thread = threading.Thread(target=guarded, name=f"farcall-{name}", daemon=True)
        thread.start()
        return thread

    def _read(self) -> None:
        while not self._closed:
            with self.lock:
                self.exchange.poll()
                if self.fleet.hear_peers():
                    self._changed.set()
                self._workers = self.fleet.workers()
            self.exchange.pause()

    def _allocate(self) -> None:
        while not self._closing and not self._failure:
            self._changed.clear()
            self._allocator.step()
            with self.lock:
                self._after_step(self)
            self._changed.wait(min(0.25, self._dialect.tempo.queue_seconds))


def _needs(shape: Shape, work: Batch | Demand) -> float:
    """Return the time that a job must have left. A task that outlasts any job gets a whole one: it may checkpoint."""
    return min(max(work.duration, work.expected), shape.longest_task)

"""The adapter: the parts joined, and the two threads that turn them."""

import contextlib
import shutil
import threading
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from ...errors import BackendError, FarcallError, ResourceError
from ..base import Backend, Batch, Demand, Reply, Settings, Worker
from ..common.spool.client import Spool
from ..common.spool.exchange import Exchange
from . import commands
from .allocator import Allocator
from .fleet import Fleet
from .folder import JobFiles
from .options import NAMES, read_options
from .shapes import Shape, Shapes
from .sizing import Load
from .watchdog import end_jobs, start_watchdog

_STEP_SECONDS = 0.25
_LEAVING_SECONDS, _ENDING_SECONDS = 12, 7


class SlurmBackend(Backend):
    """One thread reads the spool. Another runs SLURM's commands, so that a slow controller delays no result."""

    overhead = 0.02
    batch_seconds = 0.5
    puts_in_parallel = True

    @classmethod
    def options_for(cls, target: Any) -> Collection[str]:
        return "workers", *NAMES

    def __init__(self, settings: Settings) -> None:
        options = read_options(settings)
        if missing := [name for name in ("sbatch", "squeue", "scancel") if not shutil.which(name)]:
            raise BackendError(
                f"SLURM's {missing[0]} is not on the PATH. Run this on a login node of the cluster, or send it "
                "there with `farcall run --on HOST`."
            )
        self._spool = Spool(options.shared_folder / f"farcall-{settings.run}", options.file_wait)
        files = JobFiles(self._spool.path)
        self._shapes = Shapes(options, files.script)
        try:
            self._spool.create()
            with self._spool.writing():
                files.create(options)
            self._shapes.check_options()
            self._watchdog = start_watchdog(str(self._spool.path))
        except BaseException:
            self._spool.remove()
            raise
        self._lock, self._exchange = threading.RLock(), Exchange(self._spool)
        self._fleet = Fleet(self._exchange, str(options.shared_folder), options.file_wait)
        self._allocator = Allocator(self._fleet, self._exchange, self._shapes, files, options.workers, self._lock)
        self._workers: Sequence[Worker] = []
        self._failure: BackendError | None = None
        self._closing = self._closed = False
        self._changed = threading.Event()
        self._reader, self._submitter = self._start("spool", self._read), self._start("slurm", self._allocate)

    def workers(self) -> Sequence[Worker]:
        self._raise_failure()
        return self._workers

    def check(self, resources: Mapping[str, float], duration: float) -> None:
        self._shapes.of(resources, duration)

    def most_memory(self, resources: Mapping[str, float]) -> float:
        return self._shapes.most_memory(resources)

    def waiting_for(self) -> str:
        return self._allocator.waiting_for

    def put(self, name: str, path: Path) -> Any:
        self._spool.put(name, path)
        return name

    def fetch(self, reference: Any, path: Path) -> None:
        self._spool.fetch(reference, path)

    def release(self, reference: Any) -> None:
        self._spool.release(reference)

    def submit(self, batch: Batch) -> "Future[Reply]":
        self._raise_failure()
        try:
            shape = self._shapes.of(batch.resources, batch.duration)
        except ResourceError as error:
            refused: Future[Reply] = Future()
            refused.set_exception(error)
            return refused
        with self._lock:
            nodes = self._fleet.nodes_to_avoid(shape, batch.avoid)
            doubted = self._fleet.node_to_doubt(batch.suspects)
            if load := self._allocator.backlog.get(shape):
                self._allocator.backlog[shape] = load.less_one()
        future = self._exchange.submit(batch, shape.name, _needs(shape, batch), nodes, doubted)
        if not self._workers:
            self._changed.set()
        return future

    def demand(self, demands: Sequence[Demand]) -> None:
        backlog: dict[Shape, Load] = {}
        for demand in demands:
            with contextlib.suppress(FarcallError):  # Its batches are refused when they come.
                if demand.batches:
                    shape = self._shapes.of(demand.resources, demand.duration)
                    load = Load(demand.batches, demand.seconds, _needs(shape, demand))
                    backlog[shape] = load.plus(backlog.get(shape, Load()))
        with self._lock:
            self._allocator.backlog = backlog
        self._changed.set()

    def cancel(self, attempt: str) -> None:
        self._exchange.cancel(attempt)

    def close(self) -> None:
        self._closing, are_gone = True, False
        try:
            self._changed.set()
            self._spool.stop_orders()
            self._exchange.cancel_all()
            self._exchange.wake()
            self._submitter.join()
            self._let_jobs_leave()
            are_gone = not self._allocator.arrays or end_jobs(str(self._spool.path), _ENDING_SECONDS)
        finally:
            self._closed = True
            self._exchange.wake()
            self._reader.join(5)
            if are_gone:
                self._watchdog.kill()
                self._watchdog.wait()
            else:
                threading.Thread(target=self._watchdog.wait, daemon=True).start()
            assert self._watchdog.stdin
            self._watchdog.stdin.close()
            self._spool.remove()

    def _let_jobs_leave(self) -> None:
        """Those that work end by themselves, once their children have closed what they hold."""
        with self._lock:
            unstarted = [job.id for job in self._fleet.jobs.values() if not job.offer]
        with contextlib.suppress(commands.Refused):
            commands.cancel(unstarted)
        deadline = time.monotonic() + _LEAVING_SECONDS
        while self._workers and self._reader.is_alive() and time.monotonic() < deadline:
            self._exchange.wake()
            time.sleep(0.01)

    def _raise_failure(self) -> None:
        if self._failure:
            raise BackendError(str(self._failure))

    def _start(self, name: str, loop: Callable[[], None]) -> threading.Thread:
        def guarded() -> None:
            try:
                loop()
            except Exception as error:
                cause = error if isinstance(error, BackendError) else f"cannot follow the jobs on SLURM: {error!r}"
                self._failure = self._failure or BackendError(str(cause))
                for order in self._exchange.orders():
                    self._exchange.lose(order, self._failure)

        thread = threading.Thread(target=guarded, name=f"farcall-{name}", daemon=True)
        thread.start()
        return thread

    def _read(self) -> None:
        while not self._closed:
            with self._lock:
                self._exchange.poll()
                if self._fleet.hear_peers():
                    self._changed.set()
                self._workers = self._fleet.workers()
            self._exchange.pause()

    def _allocate(self) -> None:
        while not self._closing and not self._failure:
            self._changed.clear()
            self._allocator.step()
            self._changed.wait(_STEP_SECONDS)


def _needs(shape: Shape, work: Batch | Demand) -> float:
    """A task that has taken longer than any job lasts gets a whole job: it may checkpoint."""
    return min(max(work.duration, work.expected), shape.longest_task)

"""Importing this module gives joblib a back end called "farcall"."""

import functools
import operator
import os
import sys
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any

import joblib
from joblib._parallel_backends import AutoBatchingMixin, FallbackToBackend

from ..api.arguments import process_options
from ..api.executor import Executor, Submitter
from ..packing.copying import call_apart, calls_are_apart

__all__: list[str] = []

_TASK_PROCESS_MODULE = "farcall.worker.child.main"

Callback = Callable[["Future[Any]"], None]


class _SharedExecutor:
    """Serves every `Parallel` that is given no executor, so that workers last from one call to the next."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self._lock = threading.Lock()
        self._executor: Executor | None = None
        self._target, self._workers, self._users = "", 0, 0

    def borrow(self, n_jobs: int) -> Executor:
        target = os.environ.get("FARCALL_BACKEND") or "local"
        workers = max(n_jobs, joblib.cpu_count()) if target == "local" else 0
        with self._lock:
            if self._executor and not self._users and (target != self._target or workers > self._workers):
                self._executor._run.stop()
                self._executor = None
            if not self._executor:
                self._executor = Executor(target, workers=workers or None, progress=False)
                self._target, self._workers = target, workers
            self._users += 1
            return self._executor

    def give_back(self, *, abandoned: bool = False) -> None:
        """Abandoned work may run for hours, so then the workers go, as they do with joblib's own pool."""
        with self._lock:
            self._users -= 1
            if abandoned and self._executor and not self._users:
                self._executor._run.stop()
                self._executor = None


class _Call:
    """One call of a `Parallel`, which keeps at most `n_jobs` batches with the executor.

    It has a thread of its own because joblib's callbacks run the user's generator, which may be slow.
    """

    def __init__(self, executor: Submitter, n_jobs: int) -> None:
        self._executor, self._n_jobs = executor, n_jobs
        self._waiting: deque[tuple[Any, Callback]] = deque()
        self._sent: set[Future[Any]] = set()
        self._stopped = False
        self._steps: SimpleQueue[Callable[[], None]] = SimpleQueue()
        threading.Thread(target=self._serve, name="farcall-joblib", daemon=True).start()

    def add(self, batch: Any, callback: Callback) -> None:
        self._steps.put(functools.partial(self._waiting.append, (batch, callback)))

    def stop(self) -> bool:
        """Drop what has not started, and say whether anything is left running."""
        self._stopped = True
        self._steps.put(self._waiting.clear)
        return not all([future.cancel() or future.done() for future in list(self._sent)])  # noqa: C419

    def _serve(self) -> None:
        while not self._stopped:
            self._steps.get()()
            while self._waiting and len(self._sent) < self._n_jobs and not self._stopped:
                self._send(*self._waiting.popleft())
        self.stop()

    def _send(self, batch: Any, callback: Callback) -> None:
        future: Future[Any]
        try:
            name = getattr(batch.items[0][0], "__name__", "joblib")
            future = self._executor.options(name=name).submit(
                operator.call if len(batch) < 2 or calls_are_apart(batch.items) else call_apart, batch
            )
        except BaseException as error:
            future = Future()
            future.set_exception(error)
        self._sent.add(future)
        future.add_done_callback(lambda done: self._steps.put(functools.partial(self._end, done, callback)))

    def _end(self, future: "Future[Any]", callback: Callback) -> None:
        self._sent.discard(future)
        if not self._stopped:
            callback(future)


class _Backend(AutoBatchingMixin, joblib.ParallelBackendBase):  # type: ignore[misc]
    default_n_jobs = -1
    supports_retrieve_callback = supports_inner_max_num_threads = True

    def __init__(self, executor: Executor | None = None, nesting_level: int | None = None, **options: Any) -> None:
        super().__init__(nesting_level=nesting_level, **options)
        if executor is not None and not isinstance(executor, Executor):
            raise TypeError(f"executor= takes a farcall.Executor, not a {type(executor).__name__}")
        self._given = executor
        self.parallel: Any = None

    def _borrow(self, n_jobs: int) -> Executor:
        return self._given or _shared.borrow(n_jobs)

    def _give_back(self, *, abandoned: bool = False) -> None:
        if not self._given:
            _shared.give_back(abandoned=abandoned)

    def _is_nested(self) -> bool:
        """Within a task, a pool for each worker would swamp the machine."""
        return not self._given and _TASK_PROCESS_MODULE in sys.modules

    def effective_n_jobs(self, n_jobs: int | None) -> int:
        if n_jobs == 0:
            raise ValueError("n_jobs == 0 in Parallel has no meaning")
        n_jobs = self.default_n_jobs if n_jobs is None else n_jobs
        if n_jobs > 0:
            return n_jobs
        if self._is_nested():
            return 1
        executor = self._borrow(0)
        try:
            slots = sum(worker.slots for worker in executor._run.engine.workers)
        finally:
            self._give_back()
        # With 1, joblib would run everything in this process.
        return max(slots + 1 + n_jobs, 2)

    def configure(self, n_jobs: int = 1, parallel: Any = None, **options: Any) -> int:
        if self._is_nested():
            raise FallbackToBackend(self.get_nested_backend()[0])
        if self.parallel is not parallel:
            # All the calls in a `parallel_config` get one back end, and they can overlap. Give each its own.
            own = _Backend(self._given, self.nesting_level, **self.backend_kwargs)
            own.inner_max_num_threads = self.inner_max_num_threads
            own.parallel = parallel
            raise FallbackToBackend(own)
        self._options = {**self.backend_kwargs, **options}
        return self.effective_n_jobs(n_jobs)

    def start_call(self) -> None:
        n_jobs = self.effective_n_jobs(self.parallel.n_jobs)
        self._call = _Call(self._set_up(self._borrow(self.parallel.n_jobs)), n_jobs)

    def _set_up(self, executor: Executor) -> Submitter:
        initializer, threads = self._options.get("initializer"), self.inner_max_num_threads
        process = executor._run.settings.options
        if initializer:
            given = process_options(initializer, self._options.get("initargs", ()), None, None)
            process = process._replace(initializer=given.initializer, initargs=given.initargs)
        if threads:
            process = process._replace(env={**process.env, **dict.fromkeys(self.MAX_NUM_THREADS_VARS, str(threads))})
        return executor._with_processes(process) if initializer or threads else executor

    def submit(self, func: Any, callback: Callback) -> None:
        self._call.add(func, callback)

    def retrieve_result_callback(self, out: "Future[Any]") -> Any:
        return out.result()

    def stop_call(self) -> None:
        self._give_back(abandoned=self._call.stop())
        self.reset_batch_stats()


_shared = _SharedExecutor()
os.register_at_fork(after_in_child=_shared.forget)
joblib.register_parallel_backend("farcall", _Backend)

"""Gives joblib a back end called "farcall", as soon as this module is imported.

joblib groups a `Parallel`'s calls into batches and hands them to the back end. Each batch becomes one task of an
executor, or one task for each call where a journal or a seed must know the calls apart.
"""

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
from joblib._parallel_backends import AutoBatchingMixin, FallbackToBackend, ParallelBackendBase, SequentialBackend

from ..api.arguments import process_options
from ..api.executor import Executor, Submitter
from ..packing.copying import call_apart, calls_are_apart
from ..packing.randomness.libraries import current_seeds
from ..submitting.world import with_this_threads_settings
from ..system.processes import at_fork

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
        """End a use of the executor.

        Abandoned work may run for hours, so then the workers go, as in joblib's own pool.
        """
        with self._lock:
            self._users -= 1
            if abandoned and self._executor and not self._users:
                self._executor._run.stop()
                self._executor = None


class _Batch:
    """One of joblib's batches, which runs as one task or as several."""

    def __init__(self, tasks: int, callback: Callback) -> None:
        self._results: dict[int, list[Any]] = {}
        self.tasks, self._callback, self._whole = tasks, callback, Future[Any]()

    def end_task(self, number: int, task: "Future[Any]") -> None:
        if self.tasks == 1:
            self._callback(task)
        elif not self._whole.done():
            try:
                self._results[number] = task.result()
            except BaseException as error:
                self._whole.set_exception(error)
            if len(self._results) == self.tasks:
                self._whole.set_result([result for at in range(self.tasks) for result in self._results[at]])
            if self._whole.done():
                self._callback(self._whole)


class _Call:
    """One call of a `Parallel`, of which at most `n_jobs` tasks run at once.

    It has a thread of its own because joblib's callbacks run the user's generator, which may be slow.
    """

    def __init__(self, executor: Submitter, n_jobs: int) -> None:
        self._executor, self._n_jobs = executor, n_jobs
        # Each task's batch, its number in that, and its calls.
        self._waiting: deque[tuple[_Batch, int, Any]] = deque()
        self._sent: set[Future[Any]] = set()
        self._stopped = False
        self._steps: SimpleQueue[Callable[[], None]] = SimpleQueue()
        threading.Thread(target=with_this_threads_settings(self._serve), name="farcall-joblib", daemon=True).start()

    def add(self, calls: Any, callback: Callback) -> None:
        self._steps.put(functools.partial(self._divide, calls, callback))

    def stop(self) -> bool:
        """Drop what has not started, and say whether anything is left running."""
        self._stopped = True
        self._steps.put(self._waiting.clear)
        return not all([future.cancel() or future.done() for future in list(self._sent)])  # noqa: C419

    def _serve(self) -> None:
        while not self._stopped:
            self._steps.get()()
            while self._waiting and self._has_room(self._waiting[0][0]) and not self._stopped:
                self._send(*self._waiting.popleft())
        self.stop()

    def _has_room(self, batch: _Batch) -> bool:
        """Where the workers cannot run more than `n_jobs` tasks, `n_jobs` whole batches may wait for them."""
        if len(self._sent) < self._n_jobs:
            return True
        return len(self._sent) < self._n_jobs * batch.tasks and 0 < _slots(self._executor) <= self._n_jobs

    def _divide(self, calls: Any, callback: Callback) -> None:
        """Queue a batch, as one task or as several.

        joblib sizes batches by the clock. A journal, and a seed's streams, need each call by itself.
        """
        tasks = [calls]
        if (
            len(calls) > 1
            and (self._executor._run.packer.keyer or current_seeds())
            and not self._is_recorded_whole(calls)
        ):
            tasks = [type(calls)([call], (calls._backend, calls._n_jobs)) for call in calls.items]
        batch = _Batch(len(tasks), callback)
        self._waiting += ((batch, number, task) for number, task in enumerate(tasks))

    def _is_recorded_whole(self, calls: Any) -> bool:
        """Return whether a journal of format 1, which recorded whole batches, has a result for this one."""
        run = self._executor._run
        if not (former := run.packer.keyer and run.packer.keyer.former):
            return False
        try:
            call = run.packer.call(operator.call, (calls,), {}, run.environments.current(), tasks=0)
            return any(map(former.has_whole_call, call.former_keys))
        except Exception:  # Submitting its calls raises it again, to the user.
            return False

    def _send(self, batch: _Batch, number: int, calls: Any) -> None:
        future: Future[Any]
        try:
            name = getattr(calls.items[0][0], "__name__", "joblib")
            future = self._executor.options(name=name).submit(
                operator.call if len(calls) < 2 or calls_are_apart(calls.items) else call_apart, calls
            )
        except BaseException as error:
            future = Future()
            future.set_exception(error)
        self._sent.add(future)
        future.add_done_callback(lambda done: self._steps.put(functools.partial(self._end, batch, number, done)))

    def _end(self, batch: _Batch, number: int, future: "Future[Any]") -> None:
        self._sent.discard(future)
        if not self._stopped:
            batch.end_task(number, future)


def _slots(executor: Submitter) -> int:
    return sum(worker.slots for worker in executor._run.engine.workers)


class _Backend(AutoBatchingMixin, ParallelBackendBase):  # type: ignore[misc]
    """The back end that joblib talks to. It borrows an executor for each call of a `Parallel`."""

    default_n_jobs = -1
    supports_retrieve_callback = supports_inner_max_num_threads = True

    def __init__(self, executor: Executor | None = None, nesting_level: int | None = None, **options: Any) -> None:
        super().__init__(nesting_level=nesting_level, inner_max_num_threads=options.pop("inner_max_num_threads", None))
        self._keywords = options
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
        """Return whether this runs within a task, where a pool for each worker would swamp the machine."""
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
            slots = _slots(executor)
        finally:
            self._give_back()
        # With 1, joblib would run everything in this process.
        return max(slots + 1 + n_jobs, 2)

    def configure(self, n_jobs: int = 1, parallel: Any = None, **options: Any) -> int:
        if self._is_nested():
            raise FallbackToBackend(self.get_nested_backend()[0])
        if n_jobs == 1:  # joblib runs the calls itself, and then knows to warn that `timeout=` has no effect.
            raise FallbackToBackend(SequentialBackend(nesting_level=self.nesting_level))
        if self.parallel is not parallel:
            # All the calls in a `parallel_config` get one back end, and they can overlap. Give each its own.
            own = _Backend(self._given, self.nesting_level, **self._keywords)
            own.inner_max_num_threads = self.inner_max_num_threads
            own.parallel = parallel
            raise FallbackToBackend(own)
        self._options = {**self._keywords, **options}
        return self.effective_n_jobs(n_jobs)

    def start_call(self) -> None:
        n_jobs = self.effective_n_jobs(self.parallel.n_jobs)
        self._call = _Call(self._set_up(self._borrow(self.parallel.n_jobs)), n_jobs)

    def _set_up(self, executor: Executor) -> Submitter:
        initializer, threads = self._options.get("initializer"), self.inner_max_num_threads
        process = executor._run.environments.options
        if initializer:
            given = process_options(initializer, self._options.get("initargs", ()), None, None)
            process = process._replace(initializer=given.initializer, initargs=given.initargs)
        if threads:
            process = process._replace(env={**process.env, **dict.fromkeys(self.MAX_NUM_THREADS_VARS, str(threads))})
        submitter = executor._with_processes(process) if initializer or threads else executor
        if threads:  # Also for the libraries that joblib does not know.
            options = submitter._options._replace(stated=submitter._options.stated._replace(threads=threads))
            submitter = Submitter(executor._run, options, executor).options()
        return submitter

    def submit(self, func: Any, callback: Callback) -> None:
        self._call.add(func, callback)

    apply_async = submit  # Its name in joblib 1.4.

    def retrieve_result_callback(self, out: "Future[Any]") -> Any:
        return out.result()

    def stop_call(self) -> None:
        self._give_back(abandoned=self._call.stop())
        self.reset_batch_stats()


_shared = _SharedExecutor()
at_fork(after_in_child=_shared.forget)
joblib.register_parallel_backend("farcall", _Backend)

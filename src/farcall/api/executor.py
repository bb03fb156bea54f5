"""`Executor`: the `concurrent.futures` interface, with dependencies, arrays and options."""

import atexit
import concurrent.futures
import contextlib
import math
import operator
import os
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future
from types import TracebackType
from typing import Any, Literal, TypeVar

from ..driver.events import ShutdownAsked, TaskAdded
from ..errors import FarcallError, ResourceError
from ..planning import resources as resource_requests
from ..planning.nodes import Task
from ..submitting.dependencies import DEPENDENCIES, require_own
from ..work.nodes import CallWork
from .arrays import Array, Selection, deadline_in
from .declaring import Options, declare
from .futures import TaskFuture
from .mapping import Stream, read_once
from .run import Run, RunSettings

T = TypeVar("T")

_KEEP: Any = object()
_running: "weakref.WeakSet[Run]" = weakref.WeakSet()


class Submitter(concurrent.futures.Executor):
    """An executor with options, from `Executor.options`. Shutting it down leaves the executor running."""

    def __init__(self, run: Run, options: Options, owner: object) -> None:
        self._run, self._options, self._owner = run, options, owner
        self._checked = False

    def __repr__(self) -> str:
        run = self._run
        pending = sum(tally.pending for tally in list(run.driver.ledger.tallies))
        state = "shut down" if run.mailbox.closed.is_set() else f"{self._max_workers} slots, {pending:,} tasks pending"
        policy = self._options.policy
        changed = [
            f", {key}={value!r}" for key, value in policy._asdict().items() if value != policy._field_defaults[key]
        ]
        return f"<farcall.Executor on {run.engine.name}: {state}{''.join(changed)}>"

    @property
    def _max_workers(self) -> int:
        """The name under which `dask.compute(scheduler=...)` looks for an executor's size."""
        return max(1, self._run.engine.capacity.slots_for(self._options.policy.resources))

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        """Run `fn(*args, **kwargs)` on a copy of the arguments as they are now. Futures among them are waited for."""
        run, options = self._ready(), self._options
        call = run.packer.call(fn, args, kwargs)
        needs = [need for need, _ in call.inputs] if call.inputs else ()
        if options.after:
            needs = [*needs, *(run.packer.input(item).need for item in options.after)]
        work = CallWork(call, options.name or call.function.name)
        task = Task(needs, options.policy, call.function.pace, work, call.weight)
        future: TaskFuture[T] = TaskFuture(run, task)
        work.future = future
        run.mailbox.offer(TaskAdded(task))
        return future

    def array(self, fn: Callable[..., T], /, *columns: Any, **shared: Any) -> Array[T]:
        """One task for each row of `columns`. Keywords are the same for all."""
        return declare(self._ready(), self._options, fn, columns, shared)

    def map(
        self,
        fn: Callable[..., T],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
        buffersize: int | None = None,
        ordered: bool = True,
    ) -> Iterator[T]:
        """The results of `fn` over the iterables, which are read at most `buffersize` items ahead, or else at once.

        `chunksize` is accepted and ignored: batches are sized by how long the tasks take.
        """
        run, deadline = self._ready(), deadline_in(timeout)
        if buffersize is not None and operator.index(buffersize) < 1:
            raise ValueError("buffersize must be None or at least 1")
        if not iterables:
            return iter(())
        if buffersize is None:
            return read_once(declare(run, self._options, fn, iterables, {}, shortest=True), ordered, deadline)
        return Stream(run, self._options, fn, iterables, buffersize, ordered).read(deadline)

    def options(
        self,
        *,
        resources: Mapping[str, float | str] | None = _KEEP,
        retries: int = _KEEP,
        timeout: float | None = _KEEP,
        fresh: bool = _KEEP,
        name: str | None = _KEEP,
        after: Future[Any] | Array[Any] | Selection[Any] | Iterable[Any] = _KEEP,
    ) -> "Submitter":
        """This executor with other options for its tasks. Those that are not given stay as they are."""
        options, policy = self._options, self._options.policy
        if resources is not _KEEP:
            policy = policy._replace(resources=resource_requests.parse_request({} if resources is None else resources))
        if retries is not _KEEP:
            if operator.index(retries) < 0:
                raise ValueError(f"retries must be zero or more, not {retries}")
            policy = policy._replace(retries=operator.index(retries))
        if timeout is not _KEEP:
            if timeout is not None and not timeout > 0:
                raise ValueError(f"timeout must be None or a positive number of seconds, not {timeout}")
            policy = policy._replace(timeout=None if timeout in (None, math.inf) else float(timeout or 0))
        if fresh is not _KEEP:
            policy = policy._replace(fresh=bool(fresh))
        if name is not _KEEP:
            if not isinstance(name, str | None):
                raise TypeError(f"name must be a string, not {type(name).__name__}")
            options = options._replace(name=name)
        if after is not _KEEP:
            options = options._replace(after=self._dependencies(after))
        return Submitter(self._run, options._replace(policy=policy), self._owner or self)

    def _dependencies(self, after: Any) -> tuple[Any, ...]:
        items = (after,) if isinstance(after, DEPENDENCIES) else tuple(after or ())
        for item in items:
            if not isinstance(item, DEPENDENCIES):
                raise TypeError(f"after= takes futures and arrays, not {type(item).__name__}")
            require_own(item, self._run.id)
        return items

    def _ready(self) -> Run:
        run = self._run
        if run.mailbox.closed.is_set():
            run.mailbox.refuse_if_shut()  # Before anything is packed into a folder that is gone.
        if not self._checked:
            run.engine.check(self._options.policy)
            self._checked = True
        return run


class Executor(Submitter):
    """Runs functions on local processes or on a cluster.

    `backend` is "local", "dask", "dask://host:port", a Dask client or cluster, "ray", "ray://host:port",
    "hq:///server/dir" or "dispy://host1,host2"; by default FARCALL_BACKEND, else "local". `workers` and `resources`
    size a pool that farcall starts. `files` are placed on the workers, where `farcall.locate` finds them. With
    `journal` (by default FARCALL_JOURNAL), a run records its results and does only what is missing. Further keywords
    go to the back end.
    """

    def __init__(
        self,
        backend: object = None,
        workers: int | None = None,
        resources: Mapping[str, float | str] | None = None,
        files: Iterable[str | os.PathLike[str]] = (),
        journal: str | os.PathLike[str] | None = None,
        progress: bool | None = None,
        *,
        reconnect_timeout: float = 300,
        **backend_options: Any,
    ) -> None:
        if workers is not None and operator.index(workers) < 1:
            raise ValueError(f"workers must be at least 1, not {workers}")
        if not reconnect_timeout >= 0:
            raise ValueError(f"reconnect_timeout must be zero or more seconds, not {reconnect_timeout}")
        totals = resource_requests.parse({} if resources is None else resources)
        if totals.get("CPU") == 0:
            raise ResourceError("a pool needs some CPU")
        settings = RunSettings(
            os.environ.get("FARCALL_BACKEND") or "local" if backend is None else backend,
            workers,
            totals,
            files,
            os.environ.get("FARCALL_JOURNAL") or None if journal is None else journal,
            progress,
            reconnect_timeout,
            backend_options,
        )
        run = Run(settings)
        run.start()
        super().__init__(run, Options(), None)
        _running.add(run)
        weakref.finalize(self, run.mailbox.post, ShutdownAsked(False)).atexit = False
        # Again each time, so that it runs before the exit handlers of an engine that was imported since.
        atexit.unregister(_finish_at_exit)
        atexit.register(_finish_at_exit)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Take no more work, finish what there is, and close what farcall started. Results stay readable."""
        self._run.shutdown(wait, cancel_futures)

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> Literal[False]:
        if isinstance(error, KeyboardInterrupt | SystemExit):
            self._run.stop()
        else:
            self.shutdown()
        return False


def _finish_at_exit() -> None:
    interrupted = isinstance(getattr(sys, "last_value", None), KeyboardInterrupt)
    for run in list(_running):
        if interrupted:
            run.stop()
        else:
            with contextlib.suppress(FarcallError):  # It was logged, and nobody will read a result any more.
                run.shutdown(wait=True)

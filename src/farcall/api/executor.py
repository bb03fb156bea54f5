"""This module defines `Executor`, which adds dependencies, arrays and options to the `concurrent.futures` interface."""

import atexit
import concurrent.futures
import math
import os
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future
from time import monotonic
from types import TracebackType
from typing import Any, Literal, Never, Self, TypeVar

from ..errors import JournalError, ResourceError
from ..packing.parts import pack
from ..packing.randomness.libraries import current_seeds
from ..protocol import resources as resource_requests
from ..shipping.packages.surveying import checked
from ..submitting.dependencies import DEPENDENCIES, require_own
from ..submitting.environments import EnvironmentSource, ProcessOptions
from ..submitting.slow_checks import SLOW_SECONDS
from ..system import time_spans
from ..system.exit_status import fail_at_exit
from ..system.time_spans import TimeSpan
from ..work.nodes import Task
from ..work.options import TaskOptions
from . import arguments
from .arrays import Array, Selection, deadline_in
from .checking import check_options
from .declaring import SubmitterConfig, declare, seeder_source
from .futures import TaskFuture
from .mapping import Stream, read_once
from .run import ExecutorConfig, Run
from .sites import BackendChoice

T = TypeVar("T")

_KEEP: Any = object()
_RECONNECT_SECONDS = 300
_SUSPICIOUSLY_MANY = 10
_SEPARATE_LIMITS = (
    "options({}) has been called {} times, and each call makes a limit of its own. If these tasks are to share one, "
    "call it once, before the loop, and submit them all to the executor that it returns."
)
_running: "weakref.WeakSet[Run]" = weakref.WeakSet()


class Submitter(concurrent.futures.Executor):
    """A submitter is an executor with options, from `Executor.options`. Shutting it down leaves that running."""

    def __init__(self, run: Run, options: SubmitterConfig, owner: object) -> None:
        self._run, self._options, self._owner = run, options, owner
        self._checked, self._task_options = False, options.task

    def __repr__(self) -> str:
        run = self._run
        pending = sum(tally.pending for tally in list(run.driver.completion.tallies))
        state = "shut down" if run.mailbox.closed.is_set() else f"{self._max_workers} slots, {pending:,} tasks pending"
        task_options = self._options.stated
        changed = [
            f", {key}={value!r}"
            for key, value in task_options._asdict().items()
            if value != task_options._field_defaults[key] and not isinstance(value, bytes)
        ]
        return f"<farcall.Executor on {run.engine.name}: {state}{''.join(changed)}>"

    @property
    def _max_workers(self) -> int:
        """This is the executor's size, under the name by which `dask.compute(scheduler=...)` looks for it."""
        return max(1, self._run.engine.capacity.slots_for(self._options.task.resources))

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        """Run `fn(*args, **kwargs)` on a copy of the arguments as they are now. Futures among them are waited for."""
        run, options, started = self._ready(), self._options, monotonic()
        environment = (options.environments or run.environments).current()
        function = run.packer.function(fn, environment)
        if (ended := monotonic()) - started > SLOW_SECONDS or run.slow_checks.count:
            run.slow_checks.note(function.packed, started, ended)
        call = run.packer.call_of(function, fn, args, kwargs)
        if (task_options := self._task_options).environment is not environment:
            task_options = self._task_options = task_options._replace(environment=environment)
        needs = [need for need, _ in call.inputs] if call.inputs else ()
        if options.after:
            needs = [*needs, *(run.packer.input(item).need for item in options.after)]
        task = Task(call, options.name or call.function.name, task_options, needs)
        if seeds := options.seeds():
            task.streams = options.seeder().for_call(seeds, fn, args, kwargs, call, reuse=task_options.reuse)
        if run.notebook:
            task.arguments = run.notebook.describe_call(fn, args, kwargs, call)
            if run.cells:
                task.cell_run = run.cells.current()
        if run.has_orphans:
            run.check_spelling(task, fn, len(args), kwargs)
        future: TaskFuture[T] = TaskFuture(run, task)
        task.future = future
        run.mailbox.offer_in_series(run.driver.admission.add_task, task)
        return future

    def array(self, fn: Callable[..., T], /, *columns: Any, **shared: Any) -> Array[T]:
        """Make one task for each row of `columns`. Keywords are the same for all."""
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
        """Yield the results of `fn` over the iterables, which are read `buffersize` items ahead, or else at once.

        `chunksize` is accepted and ignored: batches are sized by how long the tasks take.
        """
        run, deadline = self._ready(), deadline_in(timeout)
        if buffersize is not None:
            buffersize = arguments.whole_number("buffersize", buffersize, 1)
        ordered = arguments.flag("ordered", ordered)
        for number, values in enumerate(iterables, 1):
            if buffersize and not isinstance(values, Iterable) and not hasattr(type(values), "__getitem__"):
                raise TypeError(f"iterable {number} of map is a {type(values).__name__}, which has no items")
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
        retry_on: type[BaseException] | tuple[type[BaseException], ...] | None = _KEEP,
        backoff: TimeSpan | Callable[[Any, int], TimeSpan | None] | None = _KEEP,
        return_exceptions: bool = _KEEP,
        timeout: TimeSpan | None = _KEEP,
        duration: TimeSpan | None = _KEEP,
        fresh: bool = _KEEP,
        reuse: bool = _KEEP,
        check_files: bool = _KEEP,
        ranks: int | None = _KEEP,
        nodes: int | None = _KEEP,
        name: str | None = _KEEP,
        after: Future[Any] | Array[Any] | Selection[Any] | Iterable[Any] = _KEEP,
        concurrency: int | None = _KEEP,
        rate: str | None = _KEEP,
        **unknown: Never,
    ) -> "Submitter":
        """Return this executor with other options for its tasks. Those that are not given stay as they are."""
        for keyword in unknown:
            from .keywords import advice_for_options  # Slow to import

            raise TypeError(f"options() got an unexpected keyword argument {keyword!r}. {advice_for_options(keyword)}")
        options, task_options = self._options, self._options.stated
        if resources is not _KEEP:
            task_options = task_options._replace(
                resources=resource_requests.parse_request({} if resources is None else resources)
            )
            task_options = task_options._replace(threads=resource_requests.stated_threads(resources or {}))
        if retries is not _KEEP:
            task_options = task_options._replace(retries=arguments.whole_number("retries", retries, 0))
        if retry_on is not _KEEP:
            task_options = task_options._replace(retry_on=b"" if retry_on is None else self._pack_classes(retry_on))
        if callable(backoff):
            arguments.backoff_function(backoff)
            task_options = task_options._replace(backoff=0, backoff_function=self._pack_option("backoff", backoff))
        elif backoff is not _KEEP:
            pause = 0 if backoff is None else time_spans.finite_pause("backoff", backoff)
            task_options = task_options._replace(backoff=pause, backoff_function=b"")
        if concurrency is not _KEEP or rate is not _KEEP:
            task_options = self._with_limits(task_options, concurrency, rate)
        if return_exceptions is not _KEEP:
            task_options = task_options._replace(
                return_exceptions=arguments.flag("return_exceptions", return_exceptions)
            )
        if timeout is not _KEEP:
            limit = math.inf if timeout is None else time_spans.seconds("timeout", timeout)
            if limit <= 0:
                raise ValueError(f"timeout must be None or a positive number of seconds, not {timeout}")
            task_options = task_options._replace(timeout=None if limit == math.inf else limit)
        if duration is not _KEEP:
            task_options = task_options._replace(
                duration=0 if duration is None else time_spans.finite_pause("duration", duration)
            )
        if fresh is not _KEEP:
            task_options = task_options._replace(fresh=arguments.flag("fresh", fresh))
        if reuse is not _KEEP:
            task_options = task_options._replace(reuse=arguments.flag("reuse", reuse))
        if check_files is not _KEEP:
            task_options = task_options._replace(check_files=arguments.flag("check_files", check_files))
        if ranks is not _KEEP:
            task_options = task_options._replace(ranks=arguments.count_or_none("ranks", ranks, example=8))
            source = options.environments or self._run.environments
            options = options._replace(environments=source.for_ranks(task_options.ranks))
        if nodes is not _KEEP:
            task_options = task_options._replace(nodes=arguments.count_or_none("nodes", nodes, example=2))
        if name is not _KEEP:
            if not isinstance(name, str | None):
                raise TypeError(f"name must be a string, not {type(name).__name__}")
            options = options._replace(name=name)
        if after is not _KEEP:
            options = options._replace(after=self._dependencies(after))
        # Tasks that share their process's generators cannot each have a stream of the script's seed.
        seeds = tuple if task_options.may_share_a_process else current_seeds
        options = options._replace(stated=task_options, task=task_options, seeds=seeds)
        if task_options.ranks or task_options.nodes:
            from ..work.ranks import with_totals  # Few scripts need it.

            options = options._replace(task=with_totals(task_options, spans_nodes=self._run.engine.backend.spans_nodes))
        return Submitter(self._run, options, self._owner or self)

    def _with_limits(self, options: TaskOptions, concurrency: Any, rate: Any) -> TaskOptions:
        """Return the options with a further limit for each of these that is given, or without any for None."""
        from ..work.limits import Concurrency, parse_rate  # Few scripts need them.

        made = []
        if concurrency is None:
            options = options._replace(concurrencies=())
        elif concurrency is not _KEEP:
            most = Concurrency(arguments.count_or_none("concurrency", concurrency, example=200))
            options = options._replace(concurrencies=(*options.concurrencies, most))
            made.append(f"concurrency={most!r}")
        if rate is None:
            options = options._replace(rates=())
        elif rate is not _KEEP:
            options = options._replace(rates=(*options.rates, parse_rate(rate)))
            made.append(f"rate={options.rates[-1]!r}")
        for stated in made:
            self._run.limits_made[stated] += 1
            if self._run.limits_made[stated] == _SUSPICIOUSLY_MANY:
                arguments.warn(_SEPARATE_LIMITS.format(stated, _SUSPICIOUSLY_MANY))
        return options

    def _with_processes(self, process: ProcessOptions) -> "Submitter":
        """Return this executor, on worker processes that are set up in another way."""
        environments = EnvironmentSource(
            self._run.packer, process, workers_are_here=self._run.environments.workers_are_here
        )
        return Submitter(self._run, self._options._replace(environments=environments), self._owner or self)

    def _pack_classes(self, retry_on: Any) -> bytes:
        return self._pack_option("retry_on", arguments.exception_classes("retry_on", retry_on))

    def _pack_option(self, name: str, value: object) -> bytes:
        packed = pack(value, in_band=True, roots=lambda: [(name, value)])
        self._run.packer.ship(packed)
        return b"".join(packed.pieces)

    def _dependencies(self, after: Any) -> tuple[Any, ...]:
        items = (
            (after,)
            if isinstance(after, DEPENDENCIES) or (after and not isinstance(after, Iterable))
            else tuple(after or ())
        )
        for item in items:
            if not isinstance(item, DEPENDENCIES):
                raise TypeError(f"after= takes futures and arrays, not {type(item).__name__}")
            require_own(item, self._run.id)
        return items

    def _ready(self) -> Run:
        run = self._run
        if run.mailbox.closing:
            run.mailbox.refuse_if_shut()  # Before anything is packed into a folder that is gone.
        if not self._checked:
            check_options(run.engine, self._options.task)
            self._checked = True
        return run


class Executor(Submitter):
    """An executor runs functions on local processes or on a cluster.

    `backend` is "local", "dask", "dask://host:port", a Dask client or cluster, "ray", "ray://host:port", "slurm",
    "gridengine", "hq:///server/dir", "dispy://host1,host2", "ssh://host1,host2", a site in farcall.toml, or a list of
    these; by default FARCALL_BACKEND, else "local". A site gives the keywords that are left out here. `workers`
    and `resources` size a pool that farcall starts. `files` are placed on the workers, where `farcall.locate` finds
    them. With `journal` (by default FARCALL_JOURNAL), a run records its results and does only what is missing. Further
    keywords go to the back end. `max_workers`, `initializer`, `initargs` and `max_tasks_per_child` are as in
    `ProcessPoolExecutor`. `env` sets variables for tasks or, as a list of names, passes on the client's. `packages` is
    "match", for the client's versions of what tasks import, or a list of requirements.
    """

    # A dry run replaces it.
    _run_class: type[Run] = Run

    def __init__(
        self,
        backend: object = None,
        workers: int | None = None,
        resources: Mapping[str, float | str] | None = None,
        files: Iterable[str | os.PathLike[str]] = (),
        journal: str | os.PathLike[str] | None = None,
        progress: bool | None = None,
        *,
        max_workers: int | None = None,
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[Any] = (),
        max_tasks_per_child: int | None = None,
        env: Mapping[str, str] | Iterable[str] | None = None,
        packages: Literal["match"] | Iterable[str] | None = None,
        reconnect_timeout: TimeSpan = _KEEP,
        **backend_options: Any,
    ) -> None:
        sizes = {"workers": workers, "max_workers": max_workers}
        if isinstance(backend, int) and not isinstance(backend, bool):  # As in ProcessPoolExecutor(4).
            sizes["the number of workers"], backend = backend, None
        counts = {arguments.whole_number(name, size, 1) for name, size in sizes.items() if size is not None}
        if len(counts) > 1:
            raise ValueError("workers and max_workers mean the same; give only one number of workers")
        backend_options.pop("mp_context", None)  # Workers are always new interpreters.
        choice = BackendChoice(backend)
        journal_variable = os.environ.get("FARCALL_JOURNAL") or None if journal is None else None
        journal = choice.value("journal", journal_variable or journal)
        resources, progress = choice.value("resources", resources), choice.value("progress", progress)
        if reconnect_timeout is _KEEP:
            reconnect_timeout = choice.keywords.get("reconnect_timeout", _RECONNECT_SECONDS)
        max_tasks_per_child = choice.value("max_tasks_per_child", max_tasks_per_child)
        with choice.naming_the_sites():
            totals = resource_requests.parse({} if resources is None else resources)
            if totals.get("CPU") == 0:
                raise ResourceError("a pool needs some CPU")
            config = ExecutorConfig(
                target=choice.target,
                workers=choice.value("workers", min(counts, default=None)),
                resources=totals,
                files=choice.with_files(files),
                journal=None if journal is None else arguments.path("journal", journal),
                progress=None if progress is None else arguments.flag("progress", progress),
                reconnect_timeout=time_spans.pause("reconnect_timeout", reconnect_timeout),
                backend_options=choice.backend_options(backend_options),
                process=choice.with_variables(
                    arguments.process_options(initializer, initargs, max_tasks_per_child, env)
                ),
                packages=checked(choice.value("packages", packages)),
                member_options=choice.member_options,
            )
            try:
                run = self._run_class(config)
            except JournalError as error:
                if journal_variable:
                    error.args = (f"FARCALL_JOURNAL: {error}",)
                raise
        run.start()
        journal_path = None if config.journal is None else os.path.realpath(config.journal)
        super().__init__(run, SubmitterConfig(seeder=seeder_source(journal_path, run.id)), None)
        _running.add(run)
        weakref.finalize(self, run.mailbox.poster(run.mailbox.shut)).atexit = False
        # Again each time, so that it runs before the exit handlers of an engine that was imported since.
        atexit.unregister(_finish_at_exit)
        atexit.register(_finish_at_exit)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Take no more work, finish what there is, and close what farcall started. Results stay readable."""
        self._run.shutdown(wait, cancel_futures)

    def __enter__(self) -> Self:
        self._run.is_in_with_block = True
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> Literal[False]:
        if isinstance(error, KeyboardInterrupt | SystemExit):
            self._run.stop()
        else:
            if error is not None:
                self._run.note_exception()
            self.shutdown()
        return False


def _finish_at_exit() -> None:
    interrupted = isinstance(getattr(sys, "last_value", None), KeyboardInterrupt)
    for run in list(_running):
        if interrupted:
            run.stop()
        else:
            try:
                run.shutdown(wait=True)
            except Exception:  # It was logged, and nobody will read a result any more.
                if not hasattr(sys, "last_value"):
                    fail_at_exit()

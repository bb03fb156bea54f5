"""Runs the tasks of a batch one after another, in the child's main thread.

Before a batch, the process is given the script's code, settings and variables, unless it has them from the last one.
Then each task is loaded, called and its result packed, and what it has disturbed is put back.
"""

import contextlib
import contextvars
import functools
import itertools
import os
import pickle
import sys
import threading
import time
import types
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

from ...packing.randomness import copies, libraries
from ...packing.residents import close_all
from ...protocol.batches import News, Note, Outcome
from ...protocol.cells import SCALARS, Cell, Decoder
from ...protocol.pipes import (
    CALLED_AT,
    INITIALIZING,
    INSTALLING,
    LAST_CALLED_AT,
    PHASE,
    RETURNED,
    ROW,
    SERVING,
    UNTRACKED,
    SharedStatus,
)
from ...protocol.requests import Request
from ...protocol.streams import DRAW_LABEL
from ...protocol.surroundings import ChildSetup, Surroundings
from ...shipping.importing import finder
from ...shipping.packages.provisions import NotReady, Provisions
from ...shipping.placement import activate_all, listed_in_project
from ...shipping.world import frozen
from ...shipping.world.applying import world
from ...system.files import map_file
from .. import checkpoints
from .cache_streams import give_caches_streams
from .collecting import Collected
from .generator_copies import GeneratorCopies
from .hand_written_caches import HandWrittenCaches
from .leftovers import Leftovers
from .loading import Loader
from .process_state import ProcessState
from .saving import Saver
from .seeding import NoteUse, Seeding
from .time_limit import TimeLimit
from .written_sources import WrittenSources

if TYPE_CHECKING:
    import asyncio

    from .project_copy import ProjectCopy
    from .watching.watch import TaskWatch


class Runner:
    """Runs the batches of one child.

    It shows which task is running in the shared `status`, and gives `tell` the news that cannot wait for the batch's
    end.
    """

    def __init__(self, folder: str, status: SharedStatus, tell: Callable[[News], None]) -> None:
        self._folder, self._status, self._tell = folder, status, tell
        decoder = self._decoder = Decoder(lambda name: map_file(os.path.join(folder, name)))
        self._loader, self._saver = Loader(decoder), Saver(folder, status, decoder, self.row, self._tell_in_turn)
        self._provisions = Provisions(folder, lambda text: self._tell_in_turn(Note(text)))
        # The names of the bundles of the user's code that are in use.
        self.bundles: list[str] = []
        # This is None where the runner has no process of its own, as in a simulation.
        self.process_state: ProcessState | None = None
        self._watch: TaskWatch | None = None
        self.copy: ProjectCopy | None = None
        # Whether what is done once in a process, such as the initializer, has been done.
        self._is_prepared = False
        self._has_run_tasks = False
        # Packages whose versions differ from the client's, until a reply has told of them.
        self._differences: list[tuple[str, str, str]] = []
        self._is_importing = False
        self._leftovers = Leftovers()
        # The latest request's bundles and surroundings; and what tells its world from one that the script has changed.
        self._given: object = None
        self._revision: object = None
        # Whether an initializer or a factory has run here; and the revision and the variables of what those can reach.
        self._has_set_up = False
        self._set_up: tuple[int, object] | None = None
        # By `max_tasks_per_child`.
        self._tasks_left: int | None = None
        self._event_loop: asyncio.Runner | None = None
        self.time_limit = TimeLimit(self._report_early)
        # Keeps news from another thread from being sent after the batch's final outcome.
        self._reporting = threading.Lock()
        self._current: Collected | None = None
        self._seeding, self._copies = Seeding(self.row), GeneratorCopies(self._examine_running_task)
        self._written_sources = WrittenSources(self.row, self._unwatched)
        self._caches = HandWrittenCaches(self._seeding)
        self._loader.wrap, self._saver.with_streams = self._wrap, self._seeding.for_checkpoint

    def work_in(self, copy: "ProjectCopy") -> None:
        self.copy = self._saver.copy = copy

    def run(self, request: Request) -> Outcome:
        """Run the tasks of a batch until all have ended or the batch is halted, and return what came of them."""
        self._status[ROW] = 0
        collected = self._current = Collected(self._folder, request, is_first=not self._has_run_tasks)
        if refusal := self._get_ready(request, collected):
            if self.copy:
                self.copy.end_batch()
            return refusal
        if self._watch:
            self._watch.begin(request, collected.halt)
            collected.on_paths = self._watch.returned
        self._seeding.begin(self._noting_values(self._watch) if self._watch else None)
        if self._examines_each_task:
            self._examine_running_task()
        self._saver.begin(request, self._watch)
        self._written_sources.clear()
        checkpoints.keeper = self._saver
        seconds = self._run_array(request, collected) if request.columns else self._run_calls(request, collected)
        checkpoints.keeper, self._has_run_tasks = None, True
        self._caches.end_batch()
        self._saver.end()
        self.time_limit.end()
        with self._reporting:
            self._current = None
        outcome = collected.final(seconds)
        if self.copy:
            outcome = _with_files_sent_home(outcome, self.copy, request)
        if self._watch:
            self._seeding.note_unseeded_draws(range(outcome.ended))
            outcome = outcome._replace(files=self._watch.end(), is_last=outcome.is_last or self._watch.is_full)
        if written := self._written_sources.before(outcome.ended):
            outcome = outcome._replace(written_sources=written)
        if self._differences:
            outcome, self._differences = outcome._replace(differences=self._differences), []
        if self._tasks_left is None:
            return outcome
        self._tasks_left -= outcome.ended
        return outcome._replace(is_last=outcome.is_last or self._tasks_left <= 0)

    def _get_ready(self, request: Request, collected: Collected) -> Outcome | None:
        """Set the process up for a batch. If no task can begin here, return the outcome that says so."""
        if self._watch and self._watch.wants_a_new_process(request):
            return collected.final(0)._replace(is_last=True)
        if self.process_state and self._seeding.needs_a_new_process(request.streams[0] if request.streams else None):
            return collected.final(0)._replace(is_last=True)
        self._seeding.expect(request.streams)
        if request.dropped:
            self._loader.let_go(request.dropped)
        try:
            if (request.bundles, request.surroundings) != self._given:
                if not self._prepare_for_another_world(request):
                    return collected.final(0)._replace(is_last=True)
            elif request.watching or self._watch or self.copy:
                self._prepare(request)
            else:
                world.settle()  # All else is as the last batch left it.
        except NotReady as later:
            return collected.final(0)._replace(wanted=later.wanted, is_last=not later.wanted)
        except Exception as error:
            collected.add_unloaded(error)
            return collected.final(0)
        finally:
            self._status[PHASE] = SERVING
        return None

    def interrupt(self) -> None:
        """Have the running task followed by `ProcessState.restore`."""
        if current := self._current:
            current.interrupted = True

    def close(self) -> None:
        """Close the `per_worker` objects, since no more tasks will come."""
        close_all()

    def forget(self) -> None:
        """Drop the functions that were kept for later batches, with their globals."""
        self._loader.forget()

    def row(self) -> int:
        """Return the position of the running task in its batch."""
        current = self._current
        return len(current.cells) if current else 0

    def note_write(self, file: object) -> None:
        """Note that the running task writes this file."""
        self._written_sources.note(file)

    def _unwatched(self) -> contextlib.AbstractContextManager[None]:
        return self._watch.paused() if self._watch else contextlib.nullcontext()

    def _tell_in_turn(self, news: News) -> None:
        """Send news from any thread, unless its batch has ended."""
        with self._reporting:
            if self._current:
                self._tell(news)

    def _prepare_for_another_world(self, request: Request) -> bool:
        """Prepare for other bundles or surroundings than the last batch had, and return whether this process will do.

        It will not if the script has changed its world, and tasks may have kept something that came of the former one.
        """
        self._given = None
        with self._leftovers.setting_up():
            self._prepare(request)
        self._given = request.bundles, request.surroundings
        if not self.process_state:
            return True
        surroundings: Surroundings = pickle.loads(request.surroundings)
        set_up_revision, reads_variables = world.set_up
        former, self._set_up = self._set_up, (set_up_revision, surroundings.variables)
        if (
            former
            and self._has_set_up
            and (former != self._set_up if reads_variables else former[0] != set_up_revision)
        ):
            return False
        revision = world.revision, surroundings.variables, surroundings.folder, surroundings.argv
        if revision == self._revision:
            return True
        self._revision = revision
        self._loader.forget()  # The script's functions have globals of their own.
        return not (self._leftovers.are_there or frozen.is_any_out_of_date())

    def _prepare(self, request: Request) -> None:
        """Install the batch's packages and code, and enter its surroundings.

        The first time, also run the initializer.
        """
        self._status[PHASE] = INSTALLING
        if request.watching and self.process_state and not self._watch:
            self._watch = self._new_watch(request)
            self._watch.on_write = self.note_write
            if self.copy:
                self._watch.as_at_home = self.copy.as_at_home
        if self.copy:
            self.copy.watch(may_trace=request.may_trace)
        if self.process_state:
            finder.around_load = self._importing
        unwatched = contextlib.nullcontext()
        with self._watch.paused() if self._watch else unwatched, self.copy.paused() if self.copy else unwatched:
            with self._watch.ignoring_imports() if self._watch else unwatched:
                bundles = self._provisions.take(request.bundles)
            activate_all(bundles, self.bundles, self._folder)
            if self.copy:
                self._fill_the_copy(self.copy, request)
            if self.process_state:
                self.process_state.enter(request.surroundings)
        self._differences += self._provisions.new_differences()
        if self._watch:
            self._watch.follow(request)
        world.settle()
        if self._is_prepared:
            return
        self._is_prepared = True
        if self.process_state:
            copies.on_arrival, libraries.build_once = self._copies.arrived, self._build_once
            give_caches_streams(self._seeding, self._copies.look_into)
        initializer, self._tasks_left = ChildSetup._make(request.child_setup)
        if initializer is not None and self.process_state:
            self._status[PHASE] = INITIALIZING
            try:
                self._initialize(self.process_state, initializer)
            except BaseException as error:
                error.add_note("The executor's initializer raised this, so the task did not run.")
                self._loader.failure = error

    def _noting_values(self, watch: "TaskWatch") -> NoteUse:
        return watch.used_value

    def _fill_the_copy(self, copy: "ProjectCopy", request: Request) -> None:
        folder = pickle.loads(request.surroundings).folder
        copy.begin(listed_in_project(), request.left_files, folder, has_journal=bool(self._watch))

    def _new_watch(self, request: Request) -> "TaskWatch":
        from .watching.watch import TaskWatch  # Most runs have no journal.

        return TaskWatch(request, self._folder, self._status, self.row, self.copy.lookout if self.copy else None)

    def _initialize(self, process_state: ProcessState, initializer: Cell) -> None:
        self._has_set_up = True

        @functools.cache
        def load() -> Any:
            function, args = self._loader.decode(initializer)
            if self.copy:
                self.copy.bring_for_every_task(args)
            return function, args

        with self._seeding.own_stream("initializer"), self._copies.aside():
            process_state.initialize(load)
        space = getattr(load()[0], "__globals__", {})
        if space.get("__name__") == "__main__":
            self._copies.look_into_globals("__main__", space, {})

    def _wrap(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Return what to call in place of a task's function, which has just been loaded."""
        if self.process_state:
            self._copies.look_into_new_modules()
        if self.process_state and self._current and not self._current.cells:
            self._copies.note_function(function)
            self._current.interrupted |= bool(self._copies.vacant)  # So that `_goes_on` follows the first task.
        identity = self._watch.identity_of(function) if self._watch else None
        wrapped = self._watch.wrap(function) if self._watch else function
        if self.process_state and self._seeding.has_streams:
            wrapped = self._caches.guard(wrapped, function)
        wrapped = self._seeding.wrap(wrapped, identity)
        return self.copy.wrap(wrapped) if self.copy else wrapped

    @contextlib.contextmanager
    def _importing(self, module: str) -> Iterator[None]:
        """This goes around the import of one of the user's modules, which every worker makes in the same way."""
        if self._watch:
            self._watch.before_import(module)
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._leftovers.setting_up(module))
            if not self._is_importing and threading.current_thread() is threading.main_thread():
                self._is_importing = True
                stack.callback(setattr, self, "_is_importing", False)
                stack.enter_context(self._seeding.undoing_seeds())
                stack.enter_context(self._copies.importing())
            yield

    def _build_once(self, name: str, build: Callable[[], Any]) -> Any:
        """Make the object of a `per_worker` handle."""
        with self._seeding.own_stream(name), self._copies.aside(), self._leftovers.setting_up():
            built = build()
        self._has_set_up = True
        self._copies.look_into(built, name)
        return built

    @property
    def _examines_each_task(self) -> bool:
        return bool(self._copies.held) or self._seeding.looks_after_each_task

    def _examine_running_task(self) -> None:
        """Hold back the running task's result until `_examine` has looked for what it drew."""
        if current := self._current:
            current.unexamined = min(current.unexamined, len(current.cells))
            current.interrupted = True

    def _examine(self, collected: Collected) -> None:
        """Record the random numbers that the task which has just ended has drawn."""
        position = len(collected.cells) - 1
        self._seeding.note_draws(position)
        for draw in self._copies.take_draws(position):
            collected.draws.append(draw)
            if self._watch:
                self._watch.used_value(DRAW_LABEL, draw.key, position)
        collected.unexamined = position + 1 if self._examines_each_task else sys.maxsize

    def _goes_on(self, collected: Collected) -> bool:
        """Put back what the last task may have disturbed, and return whether another may start."""
        if self.process_state:
            self.process_state.restore()
        if collected.unexamined < len(collected.cells):
            self._examine(collected)
        if self._copies.vacant and len(collected.cells) == 1:
            self._copies.look_into_filled_globals()
        collected.interrupted = collected.unexamined != sys.maxsize
        return not collected.stop

    def _awaited(self, value: Any) -> Any:
        """Return the value, or the result of running it if it is a coroutine."""
        if type(value) is not types.CoroutineType:
            return value
        import asyncio

        # One loop for all tasks, as a client that a `per_worker` holds needs.
        self._event_loop = self._event_loop or asyncio.Runner()
        return self._event_loop.run(value, context=contextvars.copy_context())

    def _tracked(self, rows: Iterable[Any]) -> Iterator[Any]:
        """Yield the rows, and show each one's position to the supervisor, so that a crash can be blamed on its task."""
        for ended, row in enumerate(rows, 1):
            yield row
            self._status[ROW] = ended

    def _run_calls(self, request: Request, collected: Collected) -> float:
        """Run a batch of separate calls, and return the seconds that it took."""
        began = time.perf_counter()
        if request.size > 1:
            self.time_limit.start(collected, request.time_limit, began)
        for row, call in enumerate(request.calls[: self._tasks_left]):
            if call.after and not collected.failures.keys().isdisjoint(call.after):
                break
            if row and request.streams and self._seeding.needs_a_new_process(request.streams[row]):
                break
            self._status[ROW] = row
            started = time.perf_counter()
            try:
                function, args, kwargs = self._loader.bind(call, collected.cells)
                if request.timed:
                    function = self._timed(function)
                value = function(*args, **kwargs)
                if type(value) is types.CoroutineType:
                    value = self._awaited(value)
            except BaseException as error:
                collected.durations.append(time.perf_counter() - started)
                collected.add_failure(error, own=True)
            else:
                collected.durations.append(time.perf_counter() - started)
                if type(value) in SCALARS:
                    collected.cells.append(value)
                else:
                    collected.add(value)
            # The next task must not find this one's arguments and result still in memory.
            function = args = kwargs = value = None  # type: ignore[assignment]
            if not self._goes_on(collected):
                break
        return time.perf_counter() - began

    def _run_array(self, request: Request, collected: Collected) -> float:
        """Run a batch of an array's rows, and return the seconds that it took."""
        unloadable: list[BaseException] = []
        function, columns = self._loader.array(request.calls[0], request.columns, request.size, unloadable)
        began = time.perf_counter()
        if request.size > 1:
            self.time_limit.start(collected, request.time_limit, began)
        rows = columns[0] if len(columns) == 1 else zip(*columns, strict=True)
        if self._tasks_left is not None:
            rows = itertools.islice(rows, self._tasks_left)
        if request.tracked:
            rows = self._tracked(rows)
        else:
            self._status[ROW] = UNTRACKED
        if request.timed:
            function = self._timed(function)
        self._run_rows(function, rows, len(columns) == 1, collected, unloadable)
        ended = time.perf_counter()
        if self.time_limit.halted_at > began:
            collected.durations.append(ended - self.time_limit.halted_at)
        return ended - began

    def _run_rows(
        self,
        function: Callable[..., Any],
        rows: Iterable[Any],
        single: bool,
        collected: Collected,
        unloadable: list[BaseException],
    ) -> None:
        """Call the function for each row, which is the one argument if `single`, and else a tuple of them.

        This loop runs once for each task of the largest jobs, so all that it touches is local.
        """
        cells, system, out, err = collected.cells, sys, sys.stdout, sys.stderr
        scalar: type = int  # The type of the latest result that was its own cell.
        for row in rows:
            if not unloadable:
                try:
                    value = function(row) if single else function(*row)
                    if type(value) is scalar:
                        cells.append(value)
                    elif type(value) in SCALARS:
                        cells.append(value)
                        scalar = type(value)
                    else:
                        collected.add(self._awaited(value) if type(value) is types.CoroutineType else value)
                        del value
                except BaseException as error:
                    collected.add_failure(error, own=True)
            else:
                collected.add_unloaded(unloadable[0])
                unloadable.clear()
            if not collected.interrupted and system.stdout is out and system.stderr is err:
                continue
            if not self._goes_on(collected):
                break

    def _timed(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap a function so that the supervisor sees when each call began, and can time it out."""

        def timed(*args: Any, **kwargs: Any) -> Any:
            self._status[CALLED_AT] = self._status[LAST_CALLED_AT] = time.monotonic()
            try:
                return self._awaited(function(*args, **kwargs))
            finally:
                self._status[RETURNED], self._status[CALLED_AT] = self._status[ROW], 0

        return timed

    def _report_early(self, collected: Collected, seconds: float) -> None:
        """Give the client the results before a slow task, and the tasks after it."""
        with self._reporting:
            if self._current is collected:
                self._tell(self._early(collected, seconds))

    def _early(self, collected: Collected, seconds: float) -> Outcome:
        outcome = collected.early(seconds, holds_back=bool(self._watch and self._watch.is_behind))
        # Asked afterwards, since another task may just have ended. No result is seen before its files are at home.
        if self.copy and outcome.ended and (self.copy.has_changes() or self.copy.left or self.copy.failures):
            outcome = collected.early(seconds, holds_back=True)
        outcome = outcome._replace(written_sources=self._written_sources.before(outcome.ended))
        if not self._watch:
            return outcome
        self._seeding.note_unseeded_draws(range(outcome.ended))
        return outcome._replace(files=self._watch.report())


def _with_files_sent_home(outcome: Outcome, copy: "ProjectCopy", request: Request) -> Outcome:
    """Send home what a batch has written. A task fails if its files cannot go, and so do those that rest on it."""
    errors: dict[int, Exception] = {}
    try:
        copy.send_home()
    except Exception as error:
        errors = dict.fromkeys(range(outcome.ended), error)
    copy.end_batch()
    for row in range(outcome.ended if copy.failures else 0):
        after = () if request.columns else request.calls[row].after
        if failure := copy.failure_of(row) or next((errors[other] for other in after if other in errors), None):
            errors[row] = failure
    if errors:
        outcome = outcome.with_errors(errors, as_values=request.return_exceptions)
    return outcome._replace(left_files=copy.left)

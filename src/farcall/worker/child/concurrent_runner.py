"""Runs many tasks at once in one child: coroutines on one event loop, and other functions in threads.

Each task comes as a request of its own, and has an outcome of its own. Only its call runs beside the others. It is
loaded, and its result is packed, in the main thread, which takes all that happens from one queue.
"""

import asyncio
import contextlib
import contextvars
import functools
import inspect
import os
import pickle
import queue
import sys
import threading
import time
import traceback
import types
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn, cast

from ...errors import FarcallError
from ...packing.randomness import copies
from ...packing.residents import close_in_this_thread
from ...protocol.batches import Called, Disturbing, Located, Moving, News, Note, Outcome, SeatNews, encode_news
from ...protocol.cells import SCALARS
from ...protocol.pipes import CANCEL, FINISH, NO_SEAT, ROW, SharedStatus
from ...protocol.requests import Request
from ...protocol.streams import DRAW_LABEL
from ...shipping.placement import listed_in_project
from ...shipping.world.applying import world
from ...system.children import c_library
from ...system.threads import Threads
from .. import checkpoints
from .collecting import Collected
from .disturbances import Disturbances
from .generator_copies import GeneratorCopies
from .loading import NotLoaded
from .process_state import ProcessState
from .runner import Runner
from .saving import Saver
from .written_sources import WrittenSources

if TYPE_CHECKING:
    from .project_copy import ProjectCopy
    from .watching.concurrent_watch import ConcurrentWatch

_PLAIN_FUNCTIONS = types.FunctionType, types.MethodType


class _BoundCall(NamedTuple):
    """A function with all its arguments, which is ready to be called."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    keywords: dict[str, Any]


class _RunningTask:
    """All that the child keeps for one task while it runs."""

    def __init__(
        self, seat: int, request: Request, collected: Collected, saver: Saver, written: WrittenSources
    ) -> None:
        self.seat, self.is_timed, self.collected, self.saver = seat, request.timed, collected, saver
        self.copies, self.written_sources = GeneratorCopies(lambda: None), written
        self.called_at = time.monotonic()
        # Where its call runs: in a thread, whose id is 0 until it has one; or on the loop, if that gives a coroutine.
        self.thread: int | None = None
        self.on_the_loop: asyncio.Task[Any] | None = None
        self.is_cancelled = False
        # In a copy of the project: how many files had gone home when it began.
        self.first_sending = 0


# The task to which the running code belongs. What that starts on the loop, or with `to_thread`, inherits this.
_task: contextvars.ContextVar[_RunningTask | None] = contextvars.ContextVar("farcall task", default=None)


class ConcurrentRunner(Runner):
    """Takes the place of the runner in a child that has been told to be concurrent. A task's `row` is its seat.

    The supervisor gives it only tasks with the same code and surroundings at a time.
    """

    process_state: ProcessState
    _watch: "ConcurrentWatch | None"

    def __init__(
        self,
        folder: str,
        status: SharedStatus,
        tell: Callable[[News], None],
        state: ProcessState,
        copy: "ProjectCopy | None",
    ) -> None:
        super().__init__(folder, status, tell)
        self.process_state, self._pid = state, os.getpid()
        state.streams.share(self.row)
        self._tasks: dict[int, _RunningTask] = {}
        self._events: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._threads, self._loop = Threads("task", sys.maxsize), asyncio.new_event_loop()
        Disturbances(self.row, self._tasks.keys(), self._stop_disturbing, self._events.put).listen()
        self._is_closing = False
        self._loops_thread = threading.Thread(target=self._turn_the_loop, name="farcall-event-loop", daemon=True)
        self._loops_thread.start()
        self._flush_native_output = c_library().fflush
        # Whether it should take no more tasks.
        self._is_spent = False
        # When its copy of the project, if it has one, was last known to be as at home.
        self._copy_checked_at = 0.0
        if copy:
            self.work_in(copy)
            copy.on_trouble = _crash

    def serve(self, receive: Callable[[], bytearray | None]) -> Outcome:
        """Run the tasks that come until the supervisor says to finish. The outcome only says if this child can stay."""
        checkpoints.keeper = self
        threading.Thread(target=self._listen, args=(receive,), name="farcall-requests", daemon=True).start()
        self._tell_in_turn(Note(""))
        while event := self._events.get():
            event()
            del event
        return Outcome(0, 0, True, b"", True, {}, b"", {}, 0, 0, (), (), is_last=self._is_spent)

    def close(self) -> None:
        """End the threads first, since each must close its own `per_worker` objects."""
        self._is_closing = True
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._threads.end()
        self._threads.join()
        self._loops_thread.join()
        super().close()

    def row(self) -> int:
        task = _task.get()
        return task.seat if task else NO_SEAT

    def note_write(self, file: object) -> None:
        """A thread that a task has started may be any task's."""
        writers = [writer] if (writer := _task.get()) else list(self._tasks.values())
        for task in writers:
            task.written_sources.note(file)

    def offer(self, state: object) -> None:
        _saver_for("checkpoint").offer(state)

    def restore(self, default: Any) -> Any:
        return _saver_for("restore").restore(default)

    def _tell_in_turn(self, news: News) -> None:
        with self._reporting:
            self._tell(news)

    def _tell_of(self, seat: int, news: News) -> None:
        """Send news of one task. If a task is to move to another worker, so are all."""
        self._tell_in_turn(news if isinstance(news, Moving) else SeatNews(seat, encode_news(news)))

    def _new_watch(self, request: Request) -> "ConcurrentWatch":
        from .watching.concurrent_watch import ConcurrentWatch

        return ConcurrentWatch(request, self._folder, self._status, self.row, self.copy.lookout if self.copy else None)

    def _fill_the_copy(self, copy: "ProjectCopy", request: Request) -> None:
        if self._tasks:
            copy.join(listed_in_project(), request.left_files)
        else:
            self._copy_checked_at = time.monotonic()
            super()._fill_the_copy(copy, request)

    def _wrap(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Return a stand-in that only binds the call. The loader makes some arguments as late as that."""
        self._copies.look_into_new_modules()
        self._seeding.wrap(function, None)  # Whatever one task draws here counts for all.
        return lambda *args, **keywords: _BoundCall(function, args, keywords)

    # In the main thread

    def _start(self, seat: int, encoded: bytes, came_at: float) -> None:
        request = Request.decode(encoded)
        if self.copy and self._tasks and came_at >= self._copy_checked_at and not self._is_spent:
            self._copy_checked_at = time.monotonic()  # This does for all the tasks that have come so far.
            self._is_spent = not self.copy.catch_up()
        self._status[ROW] = 0
        collected = Collected(self._folder, request, is_first=True)
        refusal = collected.final(0)._replace(is_last=True) if self._is_spent else self._get_ready(request, collected)
        if refusal:
            self._send_outcome(seat, refusal)
            return
        if not self._tasks:
            self._begin_afresh()
        function = request.calls[0].function
        if not function.single_use:
            with contextlib.suppress(BaseException):  # The task gets this error in a moment.
                self._loader.function(function._replace(bound=None))  # What it holds is not this task's alone.
        saver = Saver(self._folder, self._status, self._decoder, lambda: 0, functools.partial(self._tell_of, seat))
        saver.with_streams, saver.copy = self._seeding.for_checkpoint, self.copy
        saver.begin(request, self._watch)
        written = WrittenSources(lambda: 0, self._unwatched)
        task = self._tasks[seat] = _RunningTask(seat, request, collected, saver, written)
        task.first_sending = len(self.copy.sent) if self.copy else 0
        # Not in a context of its own: a library that is imported now may keep its settings in this one.
        with _as_a_part_of(task):
            self._load_and_launch(task, request)

    def _begin_afresh(self) -> None:
        """Do what must not disturb running tasks, now that there are none."""
        self.process_state.restore()
        world.import_what_it_waits_for()
        copies.on_arrival = self._generator_arrived
        if not self._has_run_tasks:
            self._has_run_tasks = True
            self._seeding.begin(self._watch.used_value if self._watch else None)

    def _load_and_launch(self, task: _RunningTask, request: Request) -> None:
        if self._watch:
            self._watch.begin_task()
            task.collected.on_paths = self._watch.returned
        try:
            call = self._bind(request)
            if self.copy:
                self.copy.before_call(call.args, call.keywords)
        except BaseException as error:
            task.collected.add_failure(error, own=False)
            self._conclude(task, None)
            return
        if self._watch:
            self._watch.calling(call)
        # To inspect a `per_worker` handle would build its object in this thread.
        if type(call.function) in _PLAIN_FUNCTIONS and inspect.iscoroutinefunction(call.function):
            self._loop.call_soon_threadsafe(self._put_on_the_loop, task, functools.partial(self._call, task, call))
        else:
            task.thread = 0
            self._threads.run(functools.partial(contextvars.copy_context().run, self._call_in_a_thread, task, call))

    def _bind(self, request: Request) -> _BoundCall:
        if request.columns:
            unloadable: list[BaseException] = []
            function, columns = self._loader.array(request.calls[0], request.columns, 1, unloadable)
            row = next(zip(*columns, strict=False))
            if unloadable:
                raise NotLoaded from unloadable[0]
            bound = function(*row)
        else:
            function, args, keywords = self._loader.bind(request.calls[0], ())
            bound = function(*args, **keywords)
        return cast(_BoundCall, bound)

    def _generator_arrived(self, generator: Any, token: bytes) -> None:
        task = _task.get()
        (task.copies if task else self._copies).arrived(generator, token)

    def _end(self, task: _RunningTask, seconds: float, value: object, error: BaseException | None) -> None:
        collected = task.collected
        collected.durations.append(seconds)
        if self.copy and isinstance(error, FileNotFoundError):
            self.copy.explain(error)
        with _as_a_part_of(task):
            if error is not None:
                collected.add_failure(error, own=not task.is_cancelled)
            elif type(value) in SCALARS:
                collected.cells.append(value)
            else:
                collected.add(value)
            self._conclude(task, value)

    def _conclude(self, task: _RunningTask, value: object) -> None:
        """Send the outcome of a task whose result or failure has been collected."""
        collected = task.collected
        collected.draws += [*task.copies.take_draws(0), *self._copies.take_draws(0)]
        outcome = collected.final(sum(collected.durations))
        if self.copy:
            self.copy.send_home(but_open_files=len(self._tasks) > 1)
            outcome = outcome._replace(left_files=sorted(set(self.copy.sent[task.first_sending :])))
        if self._watch:
            for draw in collected.draws:
                self._watch.used_value(DRAW_LABEL, draw.key, task.seat)
            self._seeding.note_unseeded_draws(range(task.seat, task.seat + 1))
            outcome = outcome._replace(
                files=self._watch.end_task(value), is_last=outcome.is_last or self._watch.is_full
            )
        del self._tasks[task.seat]
        self._send_outcome(task.seat, outcome._replace(written_sources=task.written_sources.before(1)))
        self.process_state.collect_garbage()

    def _send_outcome(self, seat: int, outcome: Outcome) -> None:
        self._is_spent |= outcome.is_last
        if self.copy and not self._tasks:
            self.copy.end_batch()
        self.process_state.streams.end_batch()
        self._flush_native_output(None)
        differences, self._differences = self._differences, []
        self._tell_of(seat, outcome._replace(differences=differences))

    def _locate(self, seat: int, *, cancels: bool) -> None:
        if task := self._tasks.get(seat):
            self._tell_of(seat, Located(_stack_of(task), is_in_a_thread=cancels and task.thread is not None))
            if cancels:
                task.is_cancelled = True
                self._loop.call_soon_threadsafe(lambda: task.on_the_loop and task.on_the_loop.cancel())

    # In other threads

    def _listen(self, receive: Callable[[], bytearray | None]) -> None:
        while frame := receive():
            seat, message = pickle.loads(frame)
            if isinstance(message, bytes):
                self._events.put(functools.partial(self._start, seat, message, time.monotonic()))
            elif message == FINISH:
                break
            else:
                self._events.put(functools.partial(self._locate, seat, cancels=message == CANCEL))
        self._events.put(None)

    def _turn_the_loop(self) -> None:
        asyncio.set_event_loop(self._loop)
        while not self._is_closing:
            with contextlib.suppress(SystemExit, KeyboardInterrupt):  # These get out of what a task has started.
                self._loop.run_forever()
        close_in_this_thread()

    def _call(self, task: _RunningTask, call: _BoundCall) -> Any:
        task.called_at = time.monotonic()
        if task.is_timed:
            self._tell_of(task.seat, Called(task.called_at))
        return call.function(*call.args, **call.keywords)

    def _stop_disturbing(self, deed: str) -> NoReturn:
        """Stop the calling task, which is to run again alone."""
        task = _task.get()
        assert task
        task.is_cancelled = True
        self._tell_of(task.seat, Disturbing(deed))
        raise asyncio.CancelledError

    def _call_in_a_thread(self, task: _RunningTask, call: _BoundCall) -> None:
        task.thread = threading.get_ident()
        try:
            world.give_this_thread_the_settings()
            value = self._call(task, call)
        except BaseException as error:
            self._returned(task, None, error)
            return
        if type(value) is types.CoroutineType:
            self._loop.call_soon_threadsafe(self._put_on_the_loop, task, lambda: value)
        else:
            self._returned(task, value, None)

    def _put_on_the_loop(self, task: _RunningTask, make_coroutine: Callable[[], Any]) -> None:
        self._loop.create_task(self._awaiting(task, make_coroutine))

    async def _awaiting(self, task: _RunningTask, make_coroutine: Callable[[], Any]) -> None:
        task.thread, task.on_the_loop = None, asyncio.current_task()
        try:
            if task.is_cancelled:
                raise asyncio.CancelledError
            world.give_this_thread_the_settings()
            value = await make_coroutine()
        except BaseException as error:
            self._returned(task, None, error)
        else:
            self._returned(task, value, None)

    def _returned(self, task: _RunningTask, value: object, error: BaseException | None) -> None:
        if os.getpid() != self._pid:
            os._exit(0)  # The task forked, and the fork returned.
        task.thread = None
        self._events.put(functools.partial(self._end, task, time.monotonic() - task.called_at, value, error))


@contextlib.contextmanager
def _as_a_part_of(task: _RunningTask) -> Iterator[None]:
    token = _task.set(task)
    try:
        yield
    finally:
        _task.reset(token)


def _crash(reason: str) -> NoReturn:
    """End the child over something that any of its tasks may have done. Each then runs alone, where one will fail."""
    os.write(2, f"{reason}\n".encode(errors="replace"))
    os._exit(1)


def _saver_for(name: str) -> Saver:
    if task := _task.get():
        return task.saver
    raise FarcallError(
        f"farcall.{name} was called in a thread that a concurrent task started, so it is not known for which task. "
        "Call it in the task itself."
    )


def _stack_of(task: _RunningTask) -> str:
    """Return where a task is, as `Stacks` words it."""
    frames: list[types.FrameType] = []
    if task.thread and (innermost := sys._current_frames().get(task.thread)):
        frames = [frame for frame, _ in traceback.walk_stack(innermost)][::-1]
    elif task.on_the_loop:
        awaited: Any = task.on_the_loop.get_coro()
        while frame := getattr(awaited, "cr_frame", None):
            frames.append(frame)
            awaited = awaited.cr_await
    own = [index for index, frame in enumerate(frames) if frame.f_globals is globals()]
    return "\n".join(
        f'  File "{frame.f_code.co_filename}", line {frame.f_lineno}, in {frame.f_code.co_name}'
        for frame in frames[max(own, default=-1) + 1 :]
    )

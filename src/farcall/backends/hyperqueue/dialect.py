"""HyperQueue as a dialect. Each of the pool's jobs is one of its tasks, and each array one of its jobs."""

import collections
import contextlib
import dataclasses
import itertools
import math
import threading
import time
from collections.abc import Collection, Sequence

from ...system.files import remove
from ..common.pool.dialect import JobDialect, JobState, Listing, Submission, Tempo, Totals, Way
from ..common.pool.shapes import Shape, Shapes
from ..common.spool.client import Spool
from ..common.spool.launch import shell_lines
from ..common.spool.messages import CLOSED
from .resources import amounts
from .server import Server

_LARGEST_ARRAY = 100
# Behind this many of its shape, a task only stands for the backlog, and lets all others go first.
_FRONT = 32
_LONGEST_REQUEST = 100 * 365 * 86400
# A task whose worker is lost has a second to save and say so, and its words may take a little longer to arrive.
_FAREWELL_SECONDS = 3.0
_WORKER_LOST, _RESTARTED, _NO_OUTPUT = "worker that was lost", "started again", "error file, but it is empty"
# The server's own numbers start anew when it does, but a spool outlasts that.
_numbers = itertools.count()

# The package cannot cancel, so a task looks for its number in a file. HyperQueue hands the client what a failed task
# wrote to HQ_ERROR_FILENAME, which needs no shared folder. It starts a task again when its worker ends in order.
_START = f"""\
test -e "$1/orders/{CLOSED}" && exit
test -e "$1/cancelled/$2" && grep -qx "$HQ_TASK_ID" "$1/cancelled/$2" && exit
test "$5" = behind -a ! -d "$1" && exit
exec 2>"$HQ_ERROR_FILENAME"; cd "${{HQ_TASK_DIR:-/}}"
test "$HQ_INSTANCE_ID" = 0 || {{ echo {_RESTARTED} >&2; exit 1; }}
set -- "$2-$HQ_TASK_ID" "$3" "$4" "$PPID"
"""


class TaskShapes(Shapes):
    """HyperQueue gives any fraction and limits no task's time, so each request and duration has its own shape."""

    def __init__(self) -> None:
        super().__init__()
        self._alike: dict[object, Shape] = {}
        self._lock = threading.Lock()

    def of(self, request: Totals, duration: float = 0) -> Shape:
        with self._lock:
            if (key := (frozenset(amounts(request).items()), duration)) not in self._alike:
                ways = collections.deque([Way((str(min(duration, _LONGEST_REQUEST)),), request)])
                shape = Shape(str(len(self.by_name)), request, (), ways, least=request)
                self._alike[key] = self.by_name[shape.name] = shape
            return self._alike[key]

    def allowed_time(self, shape: Shape, seconds: float) -> float:
        return math.inf


@dataclasses.dataclass
class _TaskArray:
    """One HyperQueue job, whose tasks are some of the pool's jobs, and what is known of how those have ended."""

    server_id: int
    shape: str
    size: int
    is_behind: bool
    # How many of its tasks have yet to end. The server does not say which.
    left: int
    cancelled: set[int] = dataclasses.field(default_factory=set)
    # The error of each task that has failed, and when that became known.
    errors: dict[int, tuple[str, float]] = dataclasses.field(default_factory=dict)
    ended_at: float = math.inf


class HyperQueue(JobDialect):
    """The commands of one connection. They raise `Disconnected` when it is lost."""

    name = "HyperQueue"
    tempo = Tempo(
        queue_seconds=0.1, command_seconds=0.02, price=0.05, first_queued=_FRONT, most_queued=1000, long_wait=1
    )
    excludes_nodes = tells_each_end = False

    def __init__(self, server: Server, spool: Spool, python: Sequence[str] | None) -> None:
        self.server, self._folder = server, spool.path
        self._script = _START + shell_lines(spool.path, "backends.hyperqueue.worker", python, spool.file_wait)
        self._arrays: dict[int, _TaskArray] = {}
        with spool.writing():
            (spool.path / "cancelled").mkdir(exist_ok=True)

    def submit(self, jobs: Submission) -> dict[str, str]:
        number, brief = next(_numbers), jobs.brief
        ahead = sum(min(a.left, a.size - len(a.cancelled)) for a in self._arrays.values() if a.shape == brief.shape)
        is_behind = ahead >= _FRONT
        size = min(jobs.size, _LARGEST_ARRAY if is_behind else _FRONT)
        given = [str(self._folder), str(number), brief.shape, str(brief.idle), "behind" if is_behind else "front"]
        command, (duration,) = ["/bin/sh", "-c", self._script, "farcall", *given], jobs.way.words
        server_id = self.server.submit(command, amounts(brief.needed), float(duration), -is_behind, size)
        self._arrays[number] = _TaskArray(server_id, brief.shape, size, is_behind, left=size)
        return {f"{number}-{task}": "" for task in range(size)}

    def jobs(self) -> dict[str, Listing]:
        progress, now, listings = self.server.progress(), time.monotonic(), {}
        for number, array in list(self._arrays.items()):
            array.left, errors = progress.get(array.server_id, (0, {}))
            array.errors |= {task: (error, now) for task, error in errors.items()}
            for task in set(range(array.size)) - array.cancelled:
                listings[f"{number}-{task}"] = _listing(array, task, now)
            if not array.left:
                if now > array.ended_at + _FAREWELL_SECONDS:
                    del self._arrays[number]
                    remove(self._folder / "cancelled" / str(number))
                array.ended_at = min(array.ended_at, now)
        return listings

    def cancel(self, jobs: Collection[str]) -> None:
        tasks = collections.defaultdict(set)
        for number, task in (map(int, job.split("-")) for job in jobs):
            tasks[number].add(task)
        for number in tasks.keys() & self._arrays.keys():
            array = self._arrays[number]
            array.cancelled |= tasks[number]
            with contextlib.suppress(OSError):
                (self._folder / "cancelled" / str(number)).write_text("".join(f"{task}\n" for task in array.cancelled))
        whole = [self._arrays[number] for number in tasks.keys() & self._arrays.keys()]
        if ids := [array.server_id for array in whole if len(array.cancelled) == array.size and array.left]:
            self.server.cancel(ids)

    def see_out(self, seconds: float) -> None:
        """Wait while queued tasks keep ending. One that found no folder would hold its worker while it waits for it."""
        deadline, before, changed_at = time.monotonic() + seconds, -1, 0.0
        while (now := time.monotonic()) < deadline:
            self.jobs()
            if (left := sum(array.left for array in self._arrays.values() if not array.is_behind)) != before:
                before, changed_at = left, now
            if not left or now > changed_at + 1:
                break
            time.sleep(0.005)
        if ids := [array.server_id for array in self._arrays.values() if array.left]:
            self.server.cancel(ids)


def _listing(array: _TaskArray, task: int, now: float) -> Listing:
    if task not in array.errors:
        return Listing(JobState.QUEUED if array.left else JobState.COMPLETED)
    error, failed_at = array.errors[task]
    if _RESTARTED in error:
        return Listing(JobState.CANCELLED)
    if _WORKER_LOST not in error:
        return Listing(JobState.FAILED, output="it was killed" if _NO_OUTPUT in error else error.strip())
    return Listing(JobState.ENDING if now < failed_at + _FAREWELL_SECONDS else JobState.WORKER_LOST)

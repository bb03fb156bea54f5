"""Keeps as many of HyperQueue's tasks queued as there are batches for them."""

import collections
import contextlib
import dataclasses
import itertools
import math
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from ...system.files import remove
from ..common.spool.client import Spool
from ..common.spool.launch import shell_lines
from ..common.spool.messages import CLOSED
from .resources import amounts
from .server import Server
from .worker import DISMISSED

# Only a whole job can be dismissed.
_MOST_PER_JOB = 100
# By then, a dismissed job's task that was just starting has been heard from.
_CANCEL_AFTER = 10.0
_LONGEST_REQUEST = 100 * 365 * 86400

# HyperQueue hands the client what a failed task wrote to HQ_ERROR_FILENAME, which needs no shared folder.
_START = f"""\
test -e "$1/orders/{CLOSED}" -o -e "$1/{DISMISSED}/$2" && exit
test "$4" = spare -a ! -d "$1" && exit
exec 2>"$HQ_ERROR_FILENAME"; cd "${{HQ_TASK_DIR:-/}}"
set -- "$2-$HQ_TASK_ID-$HQ_INSTANCE_ID" "$3" "$PPID"
"""


class TaskId(NamedTuple):
    """The spool knows each run of a task by these three. HyperQueue starts one again when its worker ends in order."""

    job: int
    task: int
    instance: int

    @classmethod
    def parse(cls, text: str) -> "TaskId":
        return cls(*map(int, text.split("-")))

    def __str__(self) -> str:
        return "-".join(map(str, self))


class TaskShape(NamedTuple):
    """What a task asks of HyperQueue. It takes only batches that ask for the same."""

    name: str
    resources: Mapping[str, float]
    duration: float


class Launcher:
    """Names shapes and jobs. Unlike the server's own numbers, these names outlast a connection."""

    def __init__(self, spool: Spool, python: Sequence[str] | None) -> None:
        self._script = _START + shell_lines(spool.path, "backends.hyperqueue.worker", python, spool.file_wait)
        self._folder, self.numbers = spool.path, itertools.count()
        self._alike: dict[object, TaskShape] = {}
        self.shapes: dict[str, TaskShape] = {}
        with spool.writing():
            (spool.path / DISMISSED).mkdir()

    def shape_for(self, resources: Mapping[str, float], duration: float) -> TaskShape:
        if (key := (frozenset(amounts(resources).items()), duration)) not in self._alike:
            shape = TaskShape(str(len(self.shapes)), resources, duration)
            self._alike[key] = self.shapes[shape.name] = shape
        return self._alike[key]

    def command(self, job: int, shape: str, is_spare: bool) -> list[str]:
        return ["/bin/sh", "-c", self._script, "farcall", str(self._folder), str(job), shape, "spare" * is_spare]

    def dismiss(self, job: int) -> None:
        with contextlib.suppress(OSError):
            (self._folder / DISMISSED / str(job)).touch()

    def forget(self, job: int) -> None:
        remove(self._folder / DISMISSED / str(job))


@dataclasses.dataclass
class TaskGroup:
    number: int
    shape: str
    # Spare tasks stand for the backlog. They let all others go first.
    is_spare: bool
    # Its tasks that have yet to end, and those among them that have not been heard from.
    left: int
    queued: int
    failed: set[int] = dataclasses.field(default_factory=set)
    dismissed_at: float | None = None


class Supply:
    """The jobs of one connection, by the server's ids. For one thread."""

    def __init__(self, server: Server, launcher: Launcher) -> None:
        self._server, self._launcher = server, launcher
        self.jobs: dict[int, TaskGroup] = {}

    def ask_server(self) -> list[tuple[TaskGroup, dict[int, str]]]:
        """The jobs that have ended or have new errors, with those errors by task."""
        news = []
        for server_id, (left, errors) in self._server.progress().items():
            job = self.jobs[server_id]
            job.left = left
            job.failed.update(errors)
            if errors or not left:
                news.append((job, errors))
            if not left:
                self._launcher.forget(self.jobs.pop(server_id).number)
        return news

    def count(self, running: Iterable[TaskId]) -> collections.Counter[tuple[str, bool]]:
        """The queued tasks that are still wanted, by shape and by whether they are spare."""
        started = collections.defaultdict(set)
        for task in running:
            started[task.job].add(task.task)
        queued: collections.Counter[tuple[str, bool]] = collections.Counter()
        for job in self.jobs.values():
            job.queued = max(0, job.left - len(started[job.number] - job.failed))
            if job.dismissed_at is None:
                queued[job.shape, job.is_spare] += job.queued
        return queued

    def add(self, name: str, count: int, *, is_spare: bool) -> None:
        shape = self._launcher.shapes[name]
        request, seconds = amounts(shape.resources), min(shape.duration, _LONGEST_REQUEST)
        for done in range(0, count, _MOST_PER_JOB):
            number, size = next(self._launcher.numbers), min(count - done, _MOST_PER_JOB)
            command = self._launcher.command(number, name, is_spare)
            server_id = self._server.submit(command, request, seconds, -is_spare, size)
            self.jobs[server_id] = TaskGroup(number, name, is_spare, size, size)

    def trim(self, surplus: dict[tuple[str, bool], int]) -> None:
        """Dismiss the newest jobs, as far as `surplus` covers their queued tasks."""
        for job in reversed(self.jobs.values()):
            if job.dismissed_at is None and 0 < job.queued <= surplus.get((job.shape, job.is_spare), 0):
                surplus[job.shape, job.is_spare] -= job.queued
                job.dismissed_at = time.monotonic()
                self._launcher.dismiss(job.number)
        long_ago = time.monotonic() - _CANCEL_AFTER
        stale = [n for n, job in self.jobs.items() if job.queued == job.left and 0 < (job.dismissed_at or 0) < long_ago]
        if stale:
            self._server.cancel(stale)
            for server_id in stale:
                self.jobs[server_id].dismissed_at = math.inf

    def dismiss_all(self) -> None:
        for job in self.jobs.values():
            self._launcher.dismiss(job.number)

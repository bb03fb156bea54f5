"""Runs batches in supervised children, so that no task can crash, block or change the engine's own worker."""

import collections
import contextlib
import functools
import glob
import itertools
import math
import os
import pickle
import socket
import sys
import threading
import time
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import TYPE_CHECKING, cast

from ...protocol.batches import Fault, News, Order, Outcome, Report, blob_prefix
from ...protocol.pipes import NOT_STARTED
from ...system.file_states import changed_at
from ...system.files import open_patiently, publish, remove
from .output import Output
from .process import GRACE_SECONDS, Process, Supervised
from .reporting import Reporter, SendReport
from .thread_counts import exported_counts, thread_limits

if TYPE_CHECKING:
    from .shared_child import Seat, SharedChild

# How long a worker keeps the slot of a batch that it has declined.
_DECLINING_SECONDS = 1.0
# How long before its time limit a worker lets go of its tasks; and how much of that limit a fresh one has left.
_NOTICE_SHARE, _LONGEST_NOTICE, _FRESH_SHARE = 0.15, 120, 0.75
# A job that ends signals all its processes, and the child may die before `limit_time` is called.
_SIGNAL_SECONDS = 0.5


class Host:
    """The worker's side of one executor: it keeps children, and runs each batch in one of them.

    A child that has finished a batch stays for the next, with its imports and `per_worker` objects. A host is safe to
    use from many threads, with one for each running batch.

    Blobs are the files in `folder`. The caller makes the folder, and removes it after `close`.
    """

    def __init__(self, folder: "str | os.PathLike[str]", name: str = "") -> None:
        self.folder = os.fspath(folder)
        self._machine = socket.gethostname()
        self._name = name or self._machine
        self._lock = threading.Lock()
        self._batch_ended = threading.Condition(self._lock)
        self._idle: list[Process] = []
        # By attempt; and the most that have run at once.
        self._busy: dict[str, Supervised] = {}
        self._most_busy = 1
        # The children that run concurrent tasks. Those of one kind are spread over at most `slots`.
        self._shared: list[SharedChild] = []
        self.slots = 1
        # A cancellation may come before its batch does.
        self._cancelled: collections.deque[str] = collections.deque(maxlen=256)
        self._closed = self._has_run = False
        # The scratch folder of the latest batch's client. A job may serve several runs in turn.
        self._client = ""
        # By `limit_time`: when tasks are asked to save and move, when they are stopped, and the worker's life in all.
        self._moves_at = self._stops_at = self._lifetime = math.inf
        self._grace = GRACE_SECONDS
        # Where `folder` is on a file server, the pause between a task's checkpoints grows to so many seconds.
        self.longest_saving_pause = 0.0

    def path(self, blob: str) -> str:
        """Return where a blob is, or would be."""
        return os.path.join(self.folder, blob)

    def store(self, blob: str, parts: Iterable[bytes | memoryview]) -> None:
        """Write a blob into the folder. `parts` is not read if the blob is there."""
        if not os.path.exists(self.path(blob)):
            publish(self.path(blob), parts)

    def warm_up(self, count: int) -> None:
        """Start children for tasks of one CPU before the first batch comes."""
        with self._lock:
            self._most_busy = max(self._most_busy, count)
            with contextlib.suppress(OSError):  # The batch that needs one tries again.
                for _ in range(count):
                    self._idle.append(Process(self.folder, {**thread_limits(1), **exported_counts()}))

    def run(
        self,
        attempt: str,
        payload: bytes,
        *,
        env: Mapping[str, str] | None = None,
        report: SendReport | None = None,
    ) -> tuple[bytes, list[str]]:
        """Run a batch to its end, and return the reply and the names of the blobs that it left in the folder.

        `env` is set in the child, for example CUDA_VISIBLE_DEVICES. `report` is for `Batch.report`.
        """
        order = Order.decode(payload)
        if order.python != sys.version_info[:2]:
            text = "it runs Python {}.{} and the client Python {}.{}. Use the same minor version on both."
            fault = Fault("broken", NOT_STARTED, text.format(*sys.version_info[:2], *order.python))
            return self._not_begun(fault).encode(), []
        if reason := self._reason_to_decline(order):
            data = self._not_begun(Fault("declined", NOT_STARTED, reason)).encode()
            if report and time.monotonic() < self._moves_at:
                # An engine that cannot steer batches then finds this slot taken, and picks another.
                report(data)
                time.sleep(_DECLINING_SECONDS)
            return data, []
        if order.rests_on and self._has_changed(*order.rests_on):
            return self._not_begun(Fault("outdated", NOT_STARTED, "a file has changed")).encode(), []
        if report and order.announce:
            report(self._not_begun(None).encode())
        return _with_its_blobs(self._supervise(attempt, order, env or {}, report, Output()))

    def start_if_idle(
        self, attempt: str, payload: bytes, *, env: Mapping[str, str], report: SendReport
    ) -> Callable[[], tuple[bytes, list[str]]] | None:
        """Give a batch to an idle child without waiting, and return a function that does the rest of `run`.

        The child then works while the thread for that function wakes. Return None if the batch needs all of `run`.
        """
        order = Order.decode(payload)
        is_special = order.fresh or order.announce or order.ranks or order.nodes or order.world is not None
        if is_special or isinstance(order.request, str) or order.client_folder != self._client:
            return None
        if order.rests_on or self._reason_to_decline(order):
            return None
        kind = order.client_folder, order.kind
        with self._lock:
            if self._closed or attempt in self._cancelled:
                return None
            if not (process := self._take_idle(_variables(order, env), kind)):
                return None
            self._note_busy(attempt, process, kind)
        process.start(order.request)
        reporter = Reporter(order, process, self.folder, report, Output(), self._name, self._machine)
        return lambda: _with_its_blobs(self._follow(attempt, order, env, process, reporter, process.finish))

    def limit_time(self, seconds_left: float, lifetime: float = math.inf) -> None:
        """Say that this worker will end: by a time limit of `lifetime` seconds in all, or else for another reason.

        Batches that do not fit are handed back. Near the end no task starts, and those that checkpoint save and move.
        """
        # The last of the notice is for a task's SIGTERM handler, and then for the reply to get away.
        notice = max(0, seconds_left) if lifetime == math.inf else min(_NOTICE_SHARE * lifetime, _LONGEST_NOTICE)
        ends_at, self._lifetime = time.monotonic() + seconds_left, lifetime
        self._grace = min(GRACE_SECONDS, notice / 8)
        self._moves_at, self._stops_at = ends_at - notice, ends_at - 2 * self._grace
        if seconds_left == math.inf:
            self._moves_at = math.inf

    def retire_idle(self, envs: Collection[Mapping[str, str]], seconds: float) -> None:
        """End the children that were given one of these `envs`, once they have had no batch for so long."""
        with self._lock:
            old = [process for process in self._idle if time.monotonic() > process.idle_since + seconds]
            due = [process for process in old if any(env.items() <= process.env.items() for env in envs)]
            self._idle = [process for process in self._idle if process not in due]
        _retire(due)

    def cancel(self, attempt: str) -> None:
        """Stop a batch, even one that has not come yet. Its `run` then returns."""
        with self._lock:
            self._cancelled.append(attempt)
            if process := self._busy.get(attempt):
                process.cancel()

    def close(self) -> None:
        """Stop running batches, and let idle children close their `per_worker` objects and exit."""
        with self._lock:
            self._closed = True
            for process in self._busy.values():
                process.cancel()
            self._batch_ended.wait_for(lambda: not self._busy, timeout=10)
            shared = list(self._shared)
        for child in shared:
            child.finish()
        for child in shared:
            child.join()
        with self._lock:
            idle, self._idle = self._idle, []
        _retire(idle)

    def _not_begun(self, fault: Fault | None) -> Report:
        """Return the report of a batch that no child has been given."""
        return Report(
            self._name, time.time(), fault=fault, host=self._name, machine=self._machine, lifetime=self._lifetime
        )

    def _supervise(
        self, attempt: str, order: Order, env: Mapping[str, str], send: SendReport | None, output: Output
    ) -> Report:
        """Find a child for a batch, run it there, and return the reply."""
        request = order.request
        if isinstance(request, str):
            with open_patiently(self.path(request), "rb") as file:
                request = file.read()
        if order.client_folder != self._client:
            self._retire_those_of_other_clients(order.client_folder)
        if order.nodes:
            from .ranks.launching import srun_variables

            order = order._replace(env={**srun_variables(), **order.env})
        try:
            process = self._acquire(attempt, _variables(order, env), order)
        except OSError as error:
            return self._not_begun(Fault("unstarted", NOT_STARTED, f"no process could be started: {error}"))
        if process is None:
            return self._not_begun(Fault("killed", NOT_STARTED, "cancelled"))
        if self.longest_saving_pause:
            process.space_checkpoints(self.longest_saving_pause)
        reporter = Reporter(order, process, self.folder, send, output, self._name, self._machine)
        return self._follow(attempt, order, env, process, reporter, functools.partial(process.run, request))

    def _follow(
        self,
        attempt: str,
        order: Order,
        env: Mapping[str, str],
        process: Supervised,
        reporter: Reporter,
        run: Callable[[float | None, Output, Callable[[News | None], None]], Outcome | Fault],
    ) -> Report:
        """Follow a batch to its end through the child's `run`. Keep the child for the next if it is fit for one."""
        reporter.lifetime, has_served = self._lifetime, bool(process.idle_since)

        def tick(news: News | None) -> None:
            if (now := time.monotonic()) >= self._stops_at:
                process.cancel(self._grace)
            elif now >= self._moves_at:
                process.ask_to_move()
            reporter.tick(news)

        end = reply = None
        try:
            end = run(order.timeout, reporter.output, tick)
            if isinstance(end, Outcome) and not (order.fresh or end.is_last):
                # The child stays, so this must be made before another batch can have it, and its meter.
                reply = reporter.report(final=True, outcome=end)
        finally:
            if not reply:
                process.close(reporter.output if isinstance(end, Outcome) else None)
            self._give_back(attempt, cast(Process, process) if reply and order.world is None else None)
        if isinstance(end, Fault):
            return self._after_fault(attempt, order, process, reporter, end)
        if has_served and end.is_last and not end.ended:  # It needs a new child, and no client may be there to ask.
            return self._supervise(attempt, order, env, reporter.send, reporter.output)
        reply = reply or reporter.report(final=True, outcome=end)
        if reporter.saved:
            return reply._replace(saved=reporter.end(keep=reporter.saved.row in end.failed))
        return reply

    def _after_fault(self, attempt: str, order: Order, process: Supervised, reporter: Reporter, fault: Fault) -> Report:
        """Return the reply for a child that has been lost, and remove the results that it left unreported."""
        if process.was_terminated:
            time.sleep(_SIGNAL_SECONDS)
        # Ranks may answer the signal at a job's end with MPI_Abort, as PETSc does.
        may_be_the_end = fault.kind == "killed" or (fault.kind == "crash" and order.ranks)
        if fault.kind == "moved" or (may_be_the_end and time.monotonic() >= self._moves_at):
            reason = "is ending" if self._lifetime == math.inf else f"is at its time limit of {self._lifetime:g} s"
            fault = Fault("moved", fault.row, f"the worker {reason}")
            reporter.send_the_rest()
        saved = reporter.end(keep=not self._closed and attempt not in self._cancelled)
        for orphan in glob.glob(glob.escape(self.path(blob_prefix(order.attempt, process.pid))) + "*"):
            if not saved or orphan != self.path(saved.blob):
                remove(orphan)
        return reporter.report(final=True, fault=fault)._replace(saved=saved, lifetime=self._lifetime)

    def _has_changed(self, blob: str, since: int) -> bool:
        """Return whether one of the files that a blob lists has changed since then. The client must judge that."""
        with open_patiently(self.path(blob), "rb") as file:
            return any(changed_at(path) > since for path in pickle.load(file))

    def _reason_to_decline(self, order: Order) -> str:
        """Return why the batch should go to another worker, or nothing if it may run here."""
        if self._name in order.avoid:
            return "it is to run on another worker"
        now = time.monotonic()
        # What was only learned must not keep a task from every worker.
        needed = order.duration or min(order.expected, _FRESH_SHARE * self._lifetime)
        if needed <= self._lifetime and not self._has_run:
            needed = min(needed, _FRESH_SHARE * self._lifetime)
        if now >= self._moves_at or now + needed > self._stops_at:
            return f"the worker has only {max(0, self._stops_at - now):.0f} s left"
        self._has_run = True
        return ""

    def _retire_those_of_other_clients(self, client: str) -> None:
        """End the idle children that have served an earlier run. What they keep in memory may be out of date."""
        with self._lock:
            self._client = client
            due = [process for process in self._idle if process.kind and process.kind[0] != client]
            self._idle = [process for process in self._idle if process not in due]
        _retire(due)

    def _acquire(self, attempt: str, env: Mapping[str, str], order: Order) -> Supervised | None:
        """Return a child for the batch, which is started if none is idle; or None if the batch has been cancelled."""
        with self._lock:
            if self._closed or attempt in self._cancelled:
                return None
            kind = order.client_folder, order.kind
            process: Supervised
            if order.world is not None:
                process = self._seat(env, kind, order)
            elif order.ranks:
                from .ranks.gang import Gang  # Most workers never need it.

                process = Gang(self.folder, env, order)
            else:
                process = (not order.fresh and self._take_idle(env, kind)) or Process(self.folder, env)
            self._note_busy(attempt, process, kind)
            return process

    def _note_busy(self, attempt: str, process: Supervised, kind: tuple[str, str]) -> None:
        self._busy[attempt], process.kind = process, kind
        children = len(self._busy)
        for child in self._shared:
            children += 1 - child.size
        self._most_busy = max(self._most_busy, children)

    def _seat(self, env: Mapping[str, str], kind: tuple[str, str], order: Order) -> "Seat":
        """Return a seat for a concurrent task: in the emptiest child, or in a new one while there are slots."""
        from .shared_child import SharedChild  # Most workers never need it.

        while True:
            alike = [child for child in self._shared if child.process.env == env and child.process.kind == kind]
            fitting = [child for child in alike if child.takes(order)]
            child = min(fitting, key=lambda child: child.size, default=None)
            if not child or (child.size and len(fitting) < self.slots):
                process = self._take_idle(env, kind) or Process(self.folder, env)
                process.kind = kind
                self._shared.append(child := SharedChild(process, order, self._unshare))
            if seat := child.seat(order):  # Unless it has just closed.
                return seat

    def _unshare(self, child: "SharedChild", can_serve: bool) -> None:
        self._give_back("", child.process if can_serve else None)
        with self._lock:
            self._shared.remove(child)

    def _take_idle(self, env: Mapping[str, str], kind: tuple[str, str]) -> Process | None:
        """Return the idle child that fits and was used last, so that a light load stays on one that is warm."""
        for process in self._idle[::-1]:
            if process.env == env and process.kind in (None, kind):
                self._idle.remove(process)
                if process.alive():
                    return process
                process.close()
        return None

    def _give_back(self, attempt: str, process: Process | None) -> None:
        """Note that a batch has ended. `process` is its child, if that can serve another."""
        with self._lock:
            self._busy.pop(attempt, None)
            if process:
                self._idle.append(process)
                process.idle_since = time.monotonic()
            # Children differ by environment. Keep enough for stages that alternate, but not one of every kind.
            surplus = self._idle[: -3 * self._most_busy]
            del self._idle[: len(surplus)]
            if self._closed:
                self._batch_ended.notify_all()
        if surplus:
            _retire(surplus)


def _variables(order: Order, env: Mapping[str, str]) -> dict[str, str]:
    """Return the variables with which a batch's child must have been started."""
    return {**thread_limits(order.threads), **order.env, **env}


def _with_its_blobs(reply: Report) -> tuple[bytes, list[str]]:
    """Return a reply in encoded form, and the names of the blobs that its batch has left."""
    made: list[str] = []
    if reply.outcome:
        made += itertools.chain.from_iterable(reply.outcome.blobs.values())
    if reply.saved:
        made.append(reply.saved.blob)
    return reply.encode(), made


def _retire(processes: list[Process]) -> None:
    """End idle children, side by side. No batch is there to carry what they print, so it goes to this process's
    streams.
    """
    for process in processes:
        process.ask_to_stop()
    for process in processes:
        output = Output()
        process.close(output)
        for printed in output.take(final=True):
            with contextlib.suppress(OSError, ValueError, AttributeError):
                getattr(sys, printed.stream).write(printed.text)

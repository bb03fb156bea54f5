"""The back end for processes on this machine.

There is no engine below it, so it counts resources itself, and starts each batch as soon as that fits.
"""

import contextlib
import functools
import socket
import sys
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from ..errors import BackendError
from ..system import disk
from ..system.files import remove
from ..system.futures import LeanFuture
from ..system.machine import pool_size
from ..system.threads import Threads
from ..worker.supervisor.host import Host
from .base import Backend, Batch, Reply, Settings, Worker
from .common.gpus import Gpus, Shares

# Fractions of a resource may add up to a little more than their total.
_SLACK = 1e-9
# At most this many children are started before there is work for them.
_STARTED_EARLY = 8


class LocalBackend(Backend):
    """Runs one `Host` in this process, with a thread for each running batch. Blobs are the client's own files."""

    overhead = 0.0005
    batch_seconds = 0.05
    grows = False
    shares_disk = shares_slots = puts_in_parallel = submits_at_once = True

    def __init__(self, settings: Settings, *, starts_early: bool = True) -> None:
        if settings.target != "local":
            raise BackendError('the local back end takes no address: use "local", with workers=N')
        if settings.options:
            raise TypeError(f"Executor() got an unexpected keyword argument {next(iter(settings.options))!r}")
        slots, self._totals = pool_size(settings.workers, settings.resources)
        self._free, self._gpus = dict(self._totals), Gpus(self._totals.get("GPU", 0))
        self._env_without_gpus = self._gpus.env({})
        self._slots = self._free_slots = slots
        self._folder = settings.folder
        self._lock = threading.Lock()
        self._waiting: list[tuple[Batch, Future[Reply]]] = []
        self._host = Host(settings.folder)
        self._host.slots = slots
        if starts_early and not self._totals.get("GPU"):
            self._host.warm_up(min(slots, _STARTED_EARLY))
        self._threads = Threads("local", slots)
        self._threads_without_slots: Threads | None = None

    def workers(self) -> Sequence[Worker]:
        return [Worker(socket.gethostname(), self._slots, self._totals)]

    def put(self, name: str, path: Path) -> Any:
        """Link a file into the host's folder. Most are there already, and then there is nothing to refer to."""
        if path.parent == self._folder:
            return None
        link = self._folder / name
        with contextlib.suppress(FileExistsError):
            disk.link(path, link)
        return link

    def fetch(self, reference: Any, path: Path) -> None:
        raise BackendError(f"{path} was removed while the run still needed it")

    def release(self, reference: Any) -> None:
        if reference is not None:
            remove(reference)

    def submit(self, batch: Batch) -> "Future[Reply]":
        future: Future[Reply] = LeanFuture()
        if not batch.takes_slot:
            self._threads_without_slots = self._threads_without_slots or Threads("concurrent", sys.maxsize)
            self._start(batch, future, {}, self._threads_without_slots)
            return future
        with self._lock:
            self._waiting.append((batch, future))
            self._admit()
        return future

    def cancel(self, attempt: str) -> None:
        with self._lock:
            self._waiting = [entry for entry in self._waiting if entry[0].attempt != attempt]
        self._host.cancel(attempt)

    def close(self) -> None:
        with self._lock:
            self._waiting.clear()
        self._host.close()
        for threads in filter(None, [self._threads, self._threads_without_slots]):
            threads.wait_until_idle(10)
            threads.end()

    def _admit(self) -> None:
        """Start what fits, in order. A batch may pass an earlier one unless it takes what that one is short of."""
        reserved: set[str] = set()
        for entry in list(self._waiting):
            if not self._free_slots:
                break
            request = entry[0].resources
            fits = reserved.isdisjoint(request)
            for name, amount in request.items():
                if amount > self._free.get(name, 0) + _SLACK:
                    reserved.add(name)
                    fits = False
            if not fits:
                continue
            shares = self._gpus.take(request["GPU"]) if "GPU" in request else {}
            if shares is None:
                reserved.add("GPU")
                continue
            self._free_slots -= 1
            for name, amount in request.items():
                self._free[name] -= amount
            self._waiting.remove(entry)
            self._start(*entry, shares, self._threads)

    def _start(self, batch: Batch, future: "Future[Reply]", shares: Shares, threads: Threads) -> None:
        env = self._gpus.env(shares) if shares else self._env_without_gpus
        run = functools.partial(self._host.run, batch.attempt, batch.payload, env=env, report=batch.report)
        rest = batch.takes_slot and self._host.start_if_idle(batch.attempt, batch.payload, env=env, report=batch.report)
        threads.run(functools.partial(self._run, rest or run, batch, future, shares))

    def _run(
        self, run: Callable[[], tuple[bytes, list[str]]], batch: Batch, future: "Future[Reply]", shares: Shares
    ) -> None:
        """Run a batch, in a thread of its own. Its slot is free again before anyone hears that it has ended."""
        try:
            data, made = run()
        except Exception as error:
            future.set_exception(BackendError(f"cannot run a worker process: {error}"))
            return
        finally:
            if batch.takes_slot:
                self._vacate(batch, shares)
        future.set_result(Reply(data, dict.fromkeys(made)))

    def _vacate(self, batch: Batch, shares: Shares) -> None:
        if shares:
            self._gpus.give_back(shares)
        with self._lock:
            self._free_slots += 1
            for name, amount in batch.resources.items():
                self._free[name] += amount
            if self._waiting:
                self._admit()

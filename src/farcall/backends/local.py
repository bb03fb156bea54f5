"""Processes on this machine."""

import contextlib
import math
import os
import socket
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from ..errors import BackendError
from ..worker.host import Host
from .base import Backend, Batch, Reply, Settings, Worker

_SLACK = 1e-9
_STARTED_EARLY = 8

# What a running batch holds: amounts by name, and the share of each GPU by its position.
Grant = tuple[dict[str, float], dict[int, float]]


class LocalBackend(Backend):
    overhead = 0.0005
    box = 0.05
    grows = False
    shares_disk = True

    def __init__(self, settings: Settings) -> None:
        if settings.target != "local":
            raise BackendError('the local back end takes no address: use "local", with workers=N')
        if settings.options:
            raise TypeError(f"Executor() got an unexpected keyword argument {next(iter(settings.options))!r}")
        if os.name != "posix":
            raise BackendError("farcall's worker processes need a POSIX system; on Windows, use WSL")
        cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        slots = settings.workers or math.ceil(settings.resources.get("CPU", cpus))
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        devices = _devices_present() if visible is None else [name for name in visible.split(",") if name]
        totals = {"CPU": max(slots, cpus), "memory": os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")}
        self._totals: dict[str, float] = {
            **totals,
            **({"GPU": len(devices)} if devices else {}),
            **settings.resources,
        }
        gpus = math.ceil(self._totals.get("GPU", 0))
        self._devices = devices[:gpus] if len(devices) >= gpus else [str(number) for number in range(gpus)]
        self._free = dict(self._totals)
        self._free_gpus = [1.0] * gpus
        self._slots = self._free_slots = slots
        self._folder = settings.folder
        self._lock = threading.Lock()
        self._waiting: list[tuple[Batch, Future[Reply]]] = []
        self._granted: SimpleQueue[tuple[Batch, Future[Reply], Grant] | None] = SimpleQueue()
        self._host = Host(settings.folder)
        if not gpus:
            self._host.warm_up(min(slots, _STARTED_EARLY))
        self._threads = [threading.Thread(target=self._serve, name="farcall-local", daemon=True) for _ in range(slots)]
        for thread in self._threads:
            thread.start()

    def workers(self) -> Sequence[Worker]:
        return [Worker(socket.gethostname(), self._slots, self._totals)]

    def put(self, name: str, path: Path) -> Any:
        if path.parent == self._folder:
            return None
        link = self._folder / name
        with contextlib.suppress(FileExistsError):
            link.symlink_to(path)
        return link

    def fetch(self, reference: Any, path: Path) -> None:
        raise BackendError(f"{path} was removed while the run still needed it")

    def release(self, reference: Any) -> None:
        if reference is not None:
            reference.unlink(missing_ok=True)

    def submit(self, batch: Batch) -> "Future[Reply]":
        future: Future[Reply] = Future()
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
        for _ in self._threads:
            self._granted.put(None)
        for thread in self._threads:
            thread.join(10)

    def _admit(self) -> None:
        """Start what fits, in order. A batch may pass an earlier one unless it takes what that one is short of."""
        reserved: set[str] = set()
        for entry in list(self._waiting):
            if not self._free_slots:
                break
            request = entry[0].resources
            short = {name for name, amount in request.items() if amount > self._free.get(name, 0) + _SLACK}
            gpus = self._pick_gpus(request.get("GPU", 0))
            if gpus is None:
                short.add("GPU")
            if gpus is None or short or not reserved.isdisjoint(request):
                reserved |= short
                continue
            grant = dict(request), gpus
            self._book(grant, -1)
            self._waiting.remove(entry)
            self._granted.put((*entry, grant))

    def _pick_gpus(self, amount: float) -> dict[int, float] | None:
        if not amount:
            return {}
        share, count = min(amount, 1), math.ceil(amount)
        # The fullest that fit, which keeps whole devices free.
        fitting = sorted((free, gpu) for gpu, free in enumerate(self._free_gpus) if free + _SLACK >= share)
        return {gpu: share for _, gpu in fitting[:count]} if len(fitting) >= count else None

    def _book(self, grant: Grant, sign: int) -> None:
        self._free_slots += sign
        for name, amount in grant[0].items():
            self._free[name] += sign * amount
        for gpu, share in grant[1].items():
            self._free_gpus[gpu] += sign * share

    def _serve(self) -> None:
        while granted := self._granted.get():
            self._run(*granted)
            del granted

    def _run(self, batch: Batch, future: "Future[Reply]", grant: Grant) -> None:
        visible = ",".join(self._devices[gpu] for gpu in sorted(grant[1]))
        env = {"CUDA_VISIBLE_DEVICES": visible} if self._devices else None
        try:
            data, made = self._host.run(batch.attempt, batch.payload, env=env, report=batch.report)
        except Exception as error:
            future.set_exception(BackendError(f"cannot run a worker process: {error}"))
            return
        finally:
            with self._lock:
                self._book(grant, +1)
                self._admit()
        future.set_result(Reply(data, dict.fromkeys(made)))


def _devices_present() -> list[str]:
    try:
        return [str(number) for number in range(len(os.listdir("/proc/driver/nvidia/gpus")))]
    except OSError:
        return []

"""One executor's plugin in a Dask worker. It runs batches, moves blobs in and out of Dask's memory, and has tasks save
when the worker is about to go.

A blob's parts are not dependencies of the Dask task. If they were, all would have to fit in the worker's memory at
once, and every batch that shares one would go to the worker that holds it.
"""

import asyncio
import concurrent.futures
import contextlib
import functools
import math
import os
import socket
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterator, Mapping, Sequence
from typing import Any

from ...errors import BackendError
from ...system.job_time import job_time
from ..common import hosts
from ..common.gpus import Gpus
from . import internals
from .scheduler_plugin import BATCH, BLOB, IMPLIED, sessions
from .termination import before_sigterm

# Blob name -> its token and the number of its parts.
Blobs = Mapping[str, Sequence[Any]]

# The time that tasks get to save when the worker goes without warning, and that time with their replies' journey.
# A nanny kills a worker that takes 4 s to close.
NOTICE_SECONDS, FAREWELL_SECONDS = 2.0, 3.5

_FORGETTING_SECONDS = 2
_ASKING_SLURM_SECONDS = 60
_TRIES = 3


def plugin(name: str) -> Any:
    """Make the plugin. Its class is made here, so that it derives from the worker's own version of Dask."""
    from distributed import WorkerPlugin

    return type("FarcallMember", (WorkerSide, WorkerPlugin), {})(name)


def run(session: str, attempt: str, payload: bytes, blobs: Blobs, gpus: float, takes_slot: bool) -> dict[str, Any]:
    """Run a batch. This is the function of its Dask task."""
    from distributed import get_worker, secede

    worker = get_worker()
    if not takes_slot:
        secede()
    member: WorkerSide | None = worker.plugins.get(session)
    return member.run(attempt, payload, blobs, gpus) if member else _closed(worker.contact_address)


def _closed(address: str) -> dict[str, Any]:
    return {"lost": {"message": "the Dask worker was closed", "worker": address, "planned": True, "blameless": True}}


class WorkerSide:
    """The body of the plugin. Dask calls `setup`, `teardown` and `transition` on its loop, and `run` in a task's
    thread.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self._running: set[str] = set()
        self._cancelled: set[str] = set()
        self._closed = False
        # Blobs that came over the network, by name. Their files stay until the client releases them.
        self._pulled: dict[str, str] = {}
        self._ends_at = self._lifetime = math.inf
        self._leaving: asyncio.Task[None] | None = None
        self._background = contextlib.ExitStack()

    async def setup(self, worker: Any) -> None:
        import psutil  # type: ignore[import-untyped, unused-ignore]

        self._worker, self._loop, self._process = worker, asyncio.get_running_loop(), psutil.Process()
        try:
            internals.check_worker(worker)
        except BackendError as error:
            await self._ask("refuse", address=worker.address, reason=str(error))
            raise
        self._address: str = worker.contact_address
        # Each worker has a folder of its own, so that one can leave while its neighbours go on.
        self.farcall_run = f"{self.name.removeprefix('farcall-session-')}-{os.urandom(4).hex()}"
        offer = self._offer()
        # Every batch asks for the session's own resource, so none comes here before this plugin has.
        added = {self.name: 1, **{implied: offer[name] for name, implied in IMPLIED.items() if name in offer}}
        internals.add_worker_resources(worker, added)
        self._born_at = time.monotonic() - internals.age(worker)
        await self._find_time_limit()
        process = socket.gethostname(), self._process.pid, self._process.create_time()
        self._background.enter_context(before_sigterm(self._terminated))
        for loop in self._forget_released, self._follow_time_limit:
            self._background.callback(asyncio.create_task(loop()).cancel)
        await self._ask("join", address=self._address, offer=offer, added=added, process=process)
        await self._tell_time_limit()

    async def teardown(self, worker: Any) -> None:
        if not hasattr(self, "farcall_run"):
            return
        with self._background:
            if worker.status.name == "closing":
                await self._leave()
                return
        await self._close()
        deadline = time.monotonic() + 5
        while time.monotonic() < deadline and any(self._owns(task.key) for task in worker.state.executing):
            await asyncio.sleep(0.01)
        is_last = not sessions(worker.plugins)
        internals.drop_worker_resources(worker, [self.name, *IMPLIED.values()] if is_last else [self.name])

    def transition(self, key: Any, start: str, finish: str, **kwargs: Any) -> None:
        """Stop a running batch that Dask has dropped. Dask itself cannot stop a thread."""
        if finish in ("cancelled", "released") and self._owns(key):
            if finish == "cancelled" or start in ("executing", "long-running"):
                self._cancelled.add(key[2])
                hosts.cancel(self.farcall_run, key[2])
        elif finish == "forgotten" and self._owns(key):
            self._cancelled.discard(key[2])

    def run(self, attempt: str, payload: bytes, blobs: Blobs, gpus: float) -> dict[str, Any]:
        """Run a batch, and return its outcome with the number of reports that the client must wait for."""
        sending: concurrent.futures.Future[Any] | None = None
        sent = 0

        def flush() -> None:
            nonlocal sending, sent
            with contextlib.suppress(OSError, concurrent.futures.CancelledError):
                sent += bool(sending and self._result(sending))
            sending = None

        def report(data: bytes) -> None:
            """One at a time, so that they arrive in order and do not pile up."""
            nonlocal sending
            flush()
            sending = asyncio.run_coroutine_threadsafe(self._ask("report", attempt=attempt, data=data), self._loop)

        self._running.add(attempt)
        try:
            outcome = self._run(attempt, payload, blobs, gpus, report)
            flush()
            outcome["reports"] = sent
            if self._leaving or self._worker.status.name in ("closing", "closing_gracefully"):
                with contextlib.suppress(OSError):
                    self._wait(self._ask("answer", attempt=attempt, outcome=outcome))
            return outcome
        finally:
            self._running.discard(attempt)

    def _run(
        self, attempt: str, payload: bytes, blobs: Blobs, gpus: float, report: Callable[[bytes], None]
    ) -> dict[str, Any]:
        address = self._address
        holders: dict[Any, Sequence[str]] = {}
        sizes: list[tuple[Any, int]] = []

        def stopped() -> bool:
            return self._closed or attempt in self._cancelled

        def pull(name: str) -> Iterator[bytes]:
            token, count = blobs[name]
            for part in range(count):
                yield self._wait(self._get(name, (BLOB, token, part), blobs, holders), stopped)

        def keep(name: str, parts: Iterator[bytes]) -> tuple[str, int]:
            token, before = f"{self.name}/{name}", len(sizes)
            for number, part in enumerate(parts):
                self._wait(self._put((BLOB, token, number), part))
                sizes.append(((BLOB, token, number), len(part)))
            return token, len(sizes) - before

        try:
            with self.gpus.holding(gpus, stopped) as env:
                data, made = hosts.run_batch(
                    self.farcall_run,
                    attempt,
                    payload,
                    {name: functools.partial(pull, name) for name in blobs},
                    keep,
                    env=env,
                    report=report,
                    name=getattr(self._worker, "farcall_name", address),
                    wanted=self._pulled,
                    slots=self._worker.state.nthreads,
                )
        except hosts.BlobsMissing as error:
            return {"lost": {"message": "its input was lost with a worker", "worker": address, "missing": error.args}}
        except (OSError, RuntimeError) as error:
            return _closed(address) if stopped() else {"lost": {"message": repr(error), "worker": address}}
        finally:
            if sizes:
                with contextlib.suppress(InterruptedError):
                    self._wait(self._ask("hold", attempt=attempt, address=address, sizes=sizes))
        return _closed(address) if stopped() else {"data": data, "made": made}

    def _offer(self) -> dict[str, float]:
        """Return this worker's totals under farcall's names. All executors on it share one record of its GPUs."""
        from distributed.system import MEMORY_LIMIT

        worker, state = self._worker, self._worker.state
        offer = {"CPU": state.nthreads, "memory": worker.memory_manager.memory_limit or MEMORY_LIMIT}
        offer |= {name: total for name, total in state.total_resources.items() if not name.startswith("farcall-")}
        others = [other for other in sessions(worker.plugins) if other is not self]
        self.gpus: Gpus = others[0].gpus if others else Gpus(offer.get("GPU", 0))
        return offer | {"GPU": self.gpus.total} if "GPU" in offer else offer

    def _owns(self, key: Any) -> bool:
        return type(key) is tuple and key[:2] == (BATCH, self.name)

    def _wait(self, work: Coroutine[Any, Any, Any], stopped: Callable[[], bool] = bool) -> Any:
        return self._result(asyncio.run_coroutine_threadsafe(work, self._loop), stopped)

    def _result(self, future: "concurrent.futures.Future[Any]", stopped: Callable[[], bool] = bool) -> Any:
        while not (future.done() or self._closed or stopped()):
            concurrent.futures.wait([future], 0.2)
        if future.cancel():
            raise InterruptedError("the batch was cancelled, or the worker is closing")
        return future.result()

    async def _ask(self, action: str, **arguments: Any) -> Any:
        return await internals.ask_plugin(self._worker, self.name, action, arguments)

    # Blobs

    async def _put(self, key: Any, part: bytes) -> None:
        internals.keep_part(self._worker, key, part)

    async def _get(self, name: str, key: Any, blobs: Blobs, holders: dict[Any, Sequence[str]]) -> Any:
        """Return a part of a blob from whichever worker has it. `holders` caches where the batch's parts are."""

        async def locate() -> Any:
            return (await self._ask("locate", keys=[key]))[0]

        for _ in range(_TRIES):  # A retiring worker hands its parts on, so they may have moved.
            if key in self._worker.data:
                return self._worker.data[key]
            if key not in holders:
                keys = {(BLOB, token, part): blob for blob, (token, n) in blobs.items() for part in range(n)}
                holders.update(zip(keys, await self._ask("locate", keys=list(keys)), strict=True))
                if not holders[key]:
                    raise hosts.BlobsMissing(*{blob for part, blob in keys.items() if not holders[part]})
            if (data := await internals.read_part(self._worker, key, holders.pop(key), locate)) is not None:
                self._pulled[name] = key[1]
                return data
        raise hosts.BlobsMissing(name)

    async def _forget_released(self) -> None:
        """Let the files of blobs go once no worker holds them, which means that the client has released them."""
        while True:
            await asyncio.sleep(_FORGETTING_SECONDS)
            if keys := {name: (BLOB, token, 0) for name, token in self._pulled.items()}:
                with contextlib.suppress(OSError):
                    for name, holders in zip(keys, await self._ask("locate", keys=list(keys.values())), strict=True):
                        if not holders:
                            del self._pulled[name]

    # The worker's end

    async def _find_time_limit(self) -> None:
        """Find when this worker ends: by the earlier of `--lifetime` and the limit of its SLURM job."""
        in_job, lifetime = await asyncio.to_thread(job_time), self._worker.lifetime
        limits = [in_job] if in_job else []
        if lifetime:
            limits.append((self._born_at + lifetime - time.monotonic(), lifetime))
        if limits and not self._leaving:
            left, self._lifetime = min(limits)
            self._ends_at = time.monotonic() + left
            hosts.limit_time(left, self._lifetime, self.farcall_run)

    async def _tell_time_limit(self) -> None:
        if (left := self._ends_at - time.monotonic()) < math.inf:
            await self._ask("limit", address=self._address, seconds_left=left, lifetime=self._lifetime)

    async def _follow_time_limit(self) -> None:
        """Ask again at half the time left, because an administrator can change a job's limit."""
        while self._ends_at < math.inf:
            await asyncio.sleep(max(_ASKING_SLURM_SECONDS, (self._ends_at - time.monotonic()) / 2))
            await self._find_time_limit()
            with contextlib.suppress(OSError):
                await self._tell_time_limit()

    def _terminated(self) -> Awaitable[None] | None:
        """Return the farewell to wait for on SIGTERM. There is none if a nanny sent that because memory ran out."""
        limit = self._worker.memory_manager.memory_limit
        return None if limit and self._process.memory_info().rss > 0.9 * limit else self._leave()

    async def _leave(self) -> None:
        self._leaving = self._leaving or asyncio.create_task(self._wind_down())
        await asyncio.shield(self._leaving)

    async def _wind_down(self) -> None:
        """Have running tasks save and move, wait for their replies, and close the host."""
        deadline, left = time.monotonic() + FAREWELL_SECONDS, self._ends_at - time.monotonic()
        if left > NOTICE_SECONDS:
            hosts.limit_time(NOTICE_SECONDS, run=self.farcall_run)
        with contextlib.suppress(OSError):
            await asyncio.wait_for(self._ask("leave", address=self._address), NOTICE_SECONDS)
            while self._running and time.monotonic() < deadline:
                await asyncio.sleep(0.01)
        await self._close()

    async def _close(self) -> None:
        self._closed = True
        await asyncio.to_thread(hosts.close, self.farcall_run)

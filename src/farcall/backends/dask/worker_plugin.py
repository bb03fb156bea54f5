"""One executor's plugin in a Dask worker: it runs batches, and moves blobs in and out of Dask's memory.

A blob's parts are not dependencies of the Dask task. If they were, all would have to fit in the worker's
memory at once, and every batch that shares one would go to the worker that holds it.
"""

import asyncio
import contextlib
import functools
import os
import time
from collections.abc import Coroutine, Iterator, Mapping, Sequence
from typing import Any

from ..common import hosts
from ..common.gpus import Gpus
from .scheduler_plugin import BATCH, BLOB, IMPLIED, sessions

# Blob name -> its token and the number of its parts.
Blobs = Mapping[str, Sequence[Any]]

_FORGETTING_SECONDS = 2
_TRIES = 3


def plugin(name: str) -> Any:
    from distributed import WorkerPlugin

    return type("FarcallMember", (WorkerSide, WorkerPlugin), {})(name)


def run(session: str, attempt: str, payload: bytes, blobs: Blobs, gpus: float) -> dict[str, Any]:
    from distributed import get_worker

    worker = get_worker()
    member: WorkerSide | None = worker.plugins.get(session)
    return member.run(attempt, payload, blobs, gpus) if member else _closing(worker.contact_address)


def _closing(address: str) -> dict[str, Any]:
    return {"worker": address, "lost": "the worker was closed", "blameless": True}


class WorkerSide:
    """The plugin. Dask calls `setup`, `teardown` and `transition` on its loop, and `run` in a task's thread."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._cancelled: set[str] = set()
        self._closed = False
        # Blobs that came over the network, by name. Their files stay until the client releases them.
        self._pulled: dict[str, str] = {}

    async def setup(self, worker: Any) -> None:
        from distributed.system import MEMORY_LIMIT

        self._worker, self._loop = worker, asyncio.get_running_loop()
        # Each worker has a folder of its own, so that one can leave while its neighbours go on.
        self.farcall_run = f"{self.name.removeprefix('farcall-session-')}-{os.urandom(4).hex()}"
        state = worker.state
        offer = {"CPU": state.nthreads, "memory": worker.memory_manager.memory_limit or MEMORY_LIMIT}
        offer |= {name: total for name, total in state.total_resources.items() if not name.startswith("farcall-")}
        others = [other for other in sessions(worker.plugins) if other is not self]
        self.gpus: Gpus = others[0].gpus if others else Gpus(offer.get("GPU", 0))
        # Every batch asks for the session's own resource, so none comes here before this plugin has.
        added = {self.name: 1, **{implied: offer[name] for name, implied in IMPLIED.items()}}
        for name, total in added.items():
            state.total_resources.setdefault(name, total)
            state.available_resources.setdefault(name, total)
        self._forgetting = asyncio.create_task(self._forget_released())
        await self._ask("join", address=worker.contact_address, offer=offer, added=added)

    async def teardown(self, worker: Any) -> None:
        self._closed = True
        self._forgetting.cancel()
        await asyncio.to_thread(hosts.close, self.farcall_run)
        if worker.status.name == "closing":
            return
        # Dask gives a task's resources back when its thread ends, and fails if their names are gone by then.
        deadline = time.monotonic() + 5
        while time.monotonic() < deadline and any(self._owns(task.key) for task in worker.state.executing):
            await asyncio.sleep(0.01)
        unfinished = [task for task in worker.state.tasks.values() if task.state not in ("memory", "error")]
        held = {name for task in unfinished for name in task.resource_restrictions or ()}
        for name in {self.name, *(() if sessions(worker.plugins) else IMPLIED.values())} - held:
            worker.state.total_resources.pop(name, None)
            worker.state.available_resources.pop(name, None)

    def transition(self, key: Any, start: str, finish: str, **kwargs: Any) -> None:
        if finish in ("cancelled", "released") and self._owns(key):
            if finish == "cancelled" or start == "executing":
                self._cancelled.add(key[2])
                hosts.cancel(self.farcall_run, key[2])
        elif finish == "forgotten" and self._owns(key):
            self._cancelled.discard(key[2])

    def run(self, attempt: str, payload: bytes, blobs: Blobs, gpus: float) -> dict[str, Any]:
        address = self._worker.contact_address
        holders: dict[Any, Sequence[str]] = {}
        sizes: list[tuple[Any, int]] = []

        def stopped() -> bool:
            return self._closed or attempt in self._cancelled

        def pull(name: str) -> Iterator[bytes]:
            token, count = blobs[name]
            for part in range(count):
                if stopped():
                    raise InterruptedError("the batch was cancelled")
                yield self._wait(self._get(name, (BLOB, token, part), blobs, holders))

        def keep(name: str, parts: Iterator[bytes]) -> tuple[str, int]:
            token, before = f"{self.name}/{name}", len(sizes)
            for number, part in enumerate(parts):
                self._wait(self._put((BLOB, token, number), part))
                sizes.append(((BLOB, token, number), len(part)))
            return token, len(sizes) - before

        def report(data: bytes) -> None:
            asyncio.run_coroutine_threadsafe(self._ask("report", attempt=attempt, data=data), self._loop)

        try:
            with self.gpus.holding(gpus) as env:
                data, made = hosts.run_batch(
                    self.farcall_run,
                    attempt,
                    payload,
                    {name: functools.partial(pull, name) for name in blobs},
                    keep,
                    env=env,
                    report=report,
                    name=address,
                    wanted=self._pulled,
                )
        except hosts.BlobsMissing as error:
            return {"worker": address, "lost": "its input was lost with a worker", "missing": error.args}
        except (OSError, RuntimeError) as error:
            return _closing(address) if stopped() else {"worker": address, "lost": repr(error)}
        finally:
            if sizes:
                self._wait(self._ask("hold", attempt=attempt, address=address, sizes=sizes))
        return _closing(address) if stopped() else {"worker": address, "data": data, "made": made}

    def _owns(self, key: Any) -> bool:
        return type(key) is tuple and key[:2] == (BATCH, self.name)

    def _wait(self, work: Coroutine[Any, Any, Any]) -> Any:
        future = asyncio.run_coroutine_threadsafe(work, self._loop)
        while not (future.done() or self._closed):
            with contextlib.suppress(TimeoutError):
                future.exception(0.2)
        if future.cancel():
            raise InterruptedError("the worker is closing")
        return future.result()

    async def _ask(self, action: str, **arguments: Any) -> None:
        await getattr(self._worker.scheduler, self.name)(action=action, arguments=arguments)

    async def _put(self, key: Any, part: bytes) -> None:
        self._worker.update_data({key: part})

    async def _get(self, name: str, key: Any, blobs: Blobs, holders: dict[Any, Sequence[str]]) -> Any:
        from distributed.utils_comm import gather_from_workers

        worker = self._worker
        for _ in range(_TRIES):  # A retiring worker hands its parts on, so they may have moved.
            if key in worker.data:
                return worker.data[key]
            if key not in holders:
                keys = {(BLOB, token, part): blob for blob, (token, n) in blobs.items() for part in range(n)}
                holders.update(await worker.scheduler.who_has(keys=list(keys)))
                if not holders[key]:
                    raise hosts.BlobsMissing(*{blob for part, blob in keys.items() if not holders[part]})
            found, *_ = await gather_from_workers({key: holders.pop(key)}, worker.rpc, who=worker.address)
            if key in found:
                self._pulled[name] = key[1]
                return found[key]
        raise hosts.BlobsMissing(name)

    async def _forget_released(self) -> None:
        while True:
            await asyncio.sleep(_FORGETTING_SECONDS)
            if keys := {name: (BLOB, token, 0) for name, token in self._pulled.items()}:
                with contextlib.suppress(OSError):
                    holders = await self._worker.scheduler.who_has(keys=list(keys.values()))
                    for name in [name for name, key in keys.items() if not holders[key]]:
                        del self._pulled[name]

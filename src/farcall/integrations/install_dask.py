"""`install()` on a Dask cluster, scheduler included: it unpickles each graph and pickles the tasks."""

import asyncio
import functools
import pickle
import warnings
from typing import Any

import distributed

from ..errors import BackendError
from ..packing.native.standins import Call
from ..shipping.runtime import digest
from .install import before_loading


def hook_clients() -> None:
    """Hook the cluster of each client that is connected now, or connects later."""
    unhooked = distributed.Client._start

    @functools.wraps(unhooked)
    async def _start(self: Any, *args: Any, **kwargs: Any) -> Any:
        started = await unhooked(self, *args, **kwargs)
        await _register_or_warn(self)
        return started

    distributed.Client._start = _start
    for client in list(distributed.Client._instances):
        if client.status == "running":
            _run(client, _register_or_warn)


def hook_cluster(client: Any) -> None:
    if client.status in ("closing", "closed"):
        raise BackendError("install() was given a Dask client that is closed. Connect a new one.")
    if client.status == "running":  # One that is yet to start is hooked when it does.
        _run(client, _register)


def _run(client: Any, register: Any) -> None:
    try:
        on_its_loop = asyncio.get_running_loop() is client.loop.asyncio_loop
    except RuntimeError:
        on_its_loop = False
    # An asynchronous client cannot be waited for here.
    if on_its_loop or not client.loop.asyncio_loop.is_running():
        client.loop.add_callback(_register_or_warn, client)
    else:
        asyncio.run_coroutine_threadsafe(register(client), client.loop.asyncio_loop).result()


async def _register(client: Any) -> None:
    # Dask's own empty plugins: loading them does the work, where farcall may not yet be importable.
    name = f"farcall-install-{digest()}"
    scheduler_plugin = pickle.dumps(before_loading(Call(distributed.SchedulerPlugin)))
    worker_plugin = pickle.dumps(before_loading(Call(distributed.WorkerPlugin)))
    try:
        await client.scheduler.register_scheduler_plugin(plugin=scheduler_plugin, name=name, idempotent=True)
        await client.scheduler.register_worker_plugin(plugin=worker_plugin, name=name, idempotent=True)
    except Exception as error:
        raise BackendError(f"install() could not hook the cluster at {client.scheduler.address}: {error!r}") from error


async def _register_or_warn(client: Any) -> None:
    try:
        await _register(client)
    except BackendError as error:
        warnings.warn(str(error), RuntimeWarning, stacklevel=1)

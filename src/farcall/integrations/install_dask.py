"""Carries `install()` to a Dask cluster. The scheduler needs it too, since it unpickles each graph and pickles the
tasks.
"""

import asyncio
import functools
import pickle
import warnings
from collections.abc import Callable
from typing import Any

import distributed

from ..errors import BackendError
from ..packing.native.standins import CallOnArrival
from ..shipping.runtime import digest

# Gives something that arrives as its argument, having first hooked the receiving process.
Carrier = Callable[[object], object]


def hook_clients(carrier: Carrier) -> None:
    """Hook the cluster of each client that is connected now, or connects later."""
    unhooked = distributed.Client._start

    @functools.wraps(unhooked)
    async def _start(self: Any, *args: Any, **kwargs: Any) -> Any:
        started = await unhooked(self, *args, **kwargs)
        await _register_or_warn(self, carrier)
        return started

    distributed.Client._start = _start
    for client in list(distributed.Client._instances):
        if client.status == "running":
            _run(client, _register_or_warn, carrier)


def hook_cluster(client: Any, carrier: Carrier) -> None:
    if client.status in ("closing", "closed"):
        raise BackendError("install() was given a Dask client that is closed. Connect a new one.")
    if client.status == "running":  # One that is yet to start is hooked when it does.
        _run(client, _register, carrier)


def _run(client: Any, register: Any, carrier: Carrier) -> None:
    try:
        on_its_loop = asyncio.get_running_loop() is client.loop.asyncio_loop
    except RuntimeError:
        on_its_loop = False
    # An asynchronous client cannot be waited for here.
    if on_its_loop or not client.loop.asyncio_loop.is_running():
        client.loop.add_callback(_register_or_warn, client, carrier)
    else:
        asyncio.run_coroutine_threadsafe(register(client, carrier), client.loop.asyncio_loop).result()


async def _register(client: Any, carrier: Carrier) -> None:
    # Dask's own empty plugins: loading them does the work, where farcall may not yet be importable.
    name = f"farcall-install-{digest()}"
    scheduler_plugin = pickle.dumps(carrier(CallOnArrival(distributed.SchedulerPlugin)))
    worker_plugin = pickle.dumps(carrier(CallOnArrival(distributed.WorkerPlugin)))
    try:
        await client.scheduler.register_scheduler_plugin(plugin=scheduler_plugin, name=name, idempotent=True)
        await client.scheduler.register_worker_plugin(plugin=worker_plugin, name=name, idempotent=True)
    except Exception as error:
        raise BackendError(f"install() could not hook the cluster at {client.scheduler.address}: {error!r}") from error


async def _register_or_warn(client: Any, carrier: Carrier) -> None:
    try:
        await _register(client, carrier)
    except BackendError as error:
        warnings.warn(str(error), RuntimeWarning, stacklevel=1)

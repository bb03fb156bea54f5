"""The Dask back end as the driver sees it. It bridges from the driver's threads to the connection's event loop."""

import asyncio
import contextlib
import importlib.util
import itertools
import threading
from collections.abc import Collection, Coroutine, Sequence
from concurrent.futures import Future, wait
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...errors import BackendError
from ..base import Batch, Demand, Disconnected, Reply, Settings, Worker
from ..common.small_blobs import StoringBackend
from . import internals, targets
from .pool import Pool

if TYPE_CHECKING:
    from .connection import DaskConnection

_OPENING_SECONDS = 30


class DaskBackend(StoringBackend):
    """Passes each call on to a `DaskConnection`, on an event loop in a thread of its own."""

    overhead = 0.015
    batch_seconds = 0.75
    puts_in_parallel = submits_at_once = shares_slots = True

    def __init__(self, settings: Settings) -> None:
        if settings.options:
            raise TypeError(f"the dask back end has no option {next(iter(settings.options))!r}")
        if not importlib.util.find_spec("distributed"):
            raise ImportError("No module named 'distributed'")
        self._target = targets.find(settings.target)
        if self._target and (settings.workers or settings.resources):
            raise BackendError(
                f"workers= and resources= size a pool that farcall starts, but the Dask cluster at "
                f"{self._target.address} is already there. Leave them out, and scale that cluster."
            )
        self._pool = None if self._target else Pool(settings)
        self._run, self._numbers = settings.run, itertools.count()
        self._connection: DaskConnection | None = None
        self._closed = False
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="farcall-dask", daemon=True)
        self._thread.start()
        try:
            self._connect()
        except BaseException as error:
            self.close()
            if isinstance(error, Disconnected):
                raise BackendError(f"{error}. Check the address, and that the scheduler is running.") from error
            raise

    @classmethod
    def options_for(cls, target: Any) -> Collection[str]:
        return ("workers", "resources") if target == "dask" and not targets.find(target) else ()

    @property
    def grows(self) -> bool:  # type: ignore[override]
        present = len(self._connection.workers) if self._connection else 0
        return self._target is not None and not targets.is_fixed(self._target.cluster, present)

    def workers(self) -> Sequence[Worker]:
        return self._live().workers

    def _store(self, name: str, path: Path) -> Any:
        connection = self._live()
        blob = connection.new_blob(name)
        self._loop.call_soon_threadsafe(connection.put, blob, path)
        return blob

    def fetch(self, reference: Any, path: Path) -> None:
        connection = self._live()
        with open(path, "wb") as file:
            for part in range(reference.parts):
                file.write(self._wait(connection.get(reference, part)))

    def _free(self, reference: Any) -> None:
        if self._connection:
            self._loop.call_soon_threadsafe(self._connection.release, reference)

    def _send(self, batch: Batch) -> "Future[Reply]":
        reply: Future[Reply] = Future()
        self._loop.call_soon_threadsafe(self._live().submit, batch, reply)
        return reply

    def cancel(self, attempt: str) -> None:
        if self._connection:
            self._loop.call_soon_threadsafe(self._connection.cancel, attempt)

    def demand(self, demands: Sequence[Demand]) -> None:
        if self._connection:
            self._connection.backlog = sum(d.batches for d in demands), sum(d.seconds for d in demands)

    def reconnect(self) -> None:
        self._disconnect()
        if self._target and targets.is_closed(self._target.cluster):
            raise BackendError("the Dask cluster was closed while the executor still had work for it")
        self._connect()

    def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        try:
            self._disconnect()
        finally:
            if self._pool:
                self._pool.stop()
            self._wait(_cancel_other_tasks())
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()

    def _connect(self) -> None:
        """Make a new connection. A cluster of farcall's own is started anew for each."""
        if self._closed:
            raise Disconnected("the executor is closed")
        if self._pool:
            self._pool.start()
        internals.check_version("client")  # Importing Dask takes a second, in which the pool starts too.
        from .connection import DaskConnection

        target = self._pool.target() if self._pool else self._target
        assert target
        connection = DaskConnection(target, self._run, next(self._numbers), owned=bool(self._pool))
        try:
            self._wait(asyncio.wait_for(connection.open(), _OPENING_SECONDS))
        except BaseException as error:
            connection.broken = "it never connected"
            self._wait(connection.close())
            if isinstance(error, BackendError) or not isinstance(error, Exception):
                raise
            reason = str(error.__cause__ or error) or "no Dask scheduler answers there"
            raise Disconnected(f"cannot reach the Dask scheduler at {target.address}: {reason}") from error
        self._connection = connection

    def _disconnect(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            self._wait(connection.close())

    def _live(self) -> "DaskConnection":
        """Return the connection, or raise `Disconnected`."""
        connection = self._connection
        if connection is None or connection.broken:
            raise connection.disconnected() if connection else Disconnected("not connected to the Dask scheduler")
        return connection

    def _wait(self, work: Coroutine[Any, Any, Any]) -> Any:
        """Run a coroutine on the loop, and return its value. Another thread may close the back end meanwhile."""
        with contextlib.suppress(RuntimeError):
            future = asyncio.run_coroutine_threadsafe(work, self._loop)
            while not wait([future], 0.5).done and self._thread.is_alive():
                pass
        if not self._thread.is_alive():
            raise Disconnected("the executor is closed")
        return future.result()


async def _cancel_other_tasks() -> None:
    if others := asyncio.all_tasks() - {asyncio.current_task()}:
        for task in others:
            task.cancel()
        await asyncio.wait(others, timeout=1)

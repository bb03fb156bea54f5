"""The HyperQueue back end: its options, its connection, and an estimate of its workers."""

import contextlib
import math
import os
import time
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from ...errors import BackendError
from ...system import time_spans
from ..base import BatchLost, Disconnected, Settings, Worker
from ..common.pool.backend import PoolBackend
from ..common.pool.inheritance import inheritance_for
from ..common.pool.options import PoolOptions
from ..common.pool.pool import JobPool
from ..common.pool.watchdog import Watchdog
from ..common.spool.launch import python_command
from .census import Census
from .dialect import HyperQueue, TaskShapes
from .server import Server

_OPTIONS = ("shared_folder", "python", "file_wait", "idle")
_FILE_WAIT, _IDLE_SECONDS, _STOPPING_SECONDS = 20, 0.5, 12
# How long another worker is waited for; and, if none came, how long it is taken that there is none.
_AVOIDING_SECONDS, _ALONE_SECONDS = 3.0, 60.0


class HyperQueueBackend(PoolBackend):
    """A pool of HyperQueue's tasks.

    If the client is killed and has no journal, the process that holds the connection clears up.
    """

    overhead = 0.03
    batch_seconds = 1.0
    lists_workers = False

    def __init__(self, settings: Settings) -> None:
        options = settings.options
        if unknown := sorted(options.keys() - _OPTIONS):
            raise TypeError(f"the HyperQueue back end has no option {unknown[0]!r}; it has {', '.join(_OPTIONS)}")
        if settings.workers is not None or settings.resources:
            raise BackendError(
                "workers= and resources= size a pool that farcall starts. HyperQueue's workers are started "
                "with `hq worker start` or `hq alloc add`."
            )
        self._server_folder = _server_folder(settings.target)
        self._options = PoolOptions(
            shared_folder=Path(options.get("shared_folder") or self._server_folder).expanduser().absolute(),
            file_wait=_seconds(options.get("file_wait", _FILE_WAIT)),
            python=python_command(options.get("python")),
            idle=max(_IDLE_SECONDS, time_spans.finite_pause("idle", options.get("idle", 0))),
        )
        inheritance = inheritance_for(settings)
        self._spool = inheritance.new_spool(self._options, settings.run)
        self.outlives_client, self._watchdog = bool(inheritance.generation), None
        self._shapes, self._alone_until = TaskShapes(), 0.0
        try:
            server = self._connect()
        except Disconnected as error:
            raise BackendError(str(error)) from None
        try:
            inheritance.create(self._spool)
            if self.outlives_client:
                self._watchdog = Watchdog(str(self._spool.path), "", outlives_client=True)
            self._start_pool(server)
        except BaseException:
            server.close()
            self._spool.remove()
            raise

    @classmethod
    def options_for(cls, target: Any) -> Collection[str]:
        return _OPTIONS

    def workers(self) -> Sequence[Worker]:
        self._pool.workers()  # This raises what has ended the pool.
        orders = self._pool.exchange.orders()
        taken = sum(bool(order.job) for order in orders)
        return self._census.workers(taken, len(orders) - taken)

    def reconnect(self) -> None:
        server = self._connect()
        self._pool.close(wait=False)
        self._dialect.server.close()
        self._spool.release_all()
        self._start_pool(server)

    def close(self) -> None:
        try:
            self._spool.stop_orders()
            with contextlib.suppress(Disconnected):
                self._pool.close()
                self._dialect.see_out(_STOPPING_SECONDS)
        finally:
            self._dialect.server.close()
            if self._watchdog:
                self._watchdog.end()
            self._spool.remove()

    def _connect(self) -> Server:
        return Server(self._server_folder, None if self.outlives_client else self._spool.path)

    def _start_pool(self, server: Server) -> None:
        self._dialect, self._census = HyperQueue(server, self._spool, self._options.python), Census()
        self._pool = JobPool(self._dialect, self._spool, self._shapes, self._options, after_step=self._review)

    def _review(self, pool: JobPool) -> None:
        """Count the workers, and hand back the batches that avoid them all. The driver cannot know of any other."""
        self._census.note((offer.name, job.shape.totals) for job, offer in pool.fleet.serving())
        now = time.monotonic()
        is_alone = now < self._alone_until
        for order in pool.exchange.orders():
            is_late = not order.job and now > order.since + (_IDLE_SECONDS if is_alone else _AVOIDING_SECONDS)
            if is_late and order.terms.avoid and all(worker.name in order.terms.avoid for worker in self._census.seen):
                self._alone_until = self._alone_until if is_alone else now + _ALONE_SECONDS
                pool.exchange.lose(order, BatchLost("no other worker took it", blameless=True))


def _server_folder(target: str) -> Path:
    path = target.removeprefix("hq://")
    if not path.startswith(("/", "~")) or "\0" in path:
        raise BackendError(
            f'the URL {target!r} is malformed. Name the server\'s folder in full, as in "hq:///home/me/.hq-server".'
        )
    folder = Path(os.path.expanduser(path)).absolute()
    if not os.path.isdir(folder):
        raise BackendError(
            f"the HyperQueue server folder {folder} does not exist. "
            f"Start a server with `hq server start --server-dir {folder}`."
        )
    return folder


def _seconds(value: object) -> float:
    if not isinstance(value, int | float) or not 0 < value < math.inf:
        raise ValueError(f"file_wait must be a positive number of seconds, not {value!r}")
    return value

"""The adapter: options, and the parts joined."""

import math
import os
from collections.abc import Collection, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from ...errors import BackendError
from ..base import Backend, Batch, Demand, Disconnected, Reply, Settings, Worker
from ..common.spool.client import Spool
from ..common.spool.launch import python_command
from .jobs import JobTracker
from .server import Server
from .supply import Launcher

_OPTIONS = ("shared_folder", "python", "file_wait")
_FILE_WAIT = 20


class HyperQueueBackend(Backend):
    """Leaves batches in the spool, and keeps HyperQueue supplied with tasks that take them."""

    overhead = 0.03
    batch_seconds = 1.0
    lists_workers = False
    puts_in_parallel = True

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
        file_wait = _seconds(options.get("file_wait", _FILE_WAIT))
        python = python_command(options.get("python"))
        shared = Path(options.get("shared_folder") or self._server_folder).expanduser().absolute()
        self._spool = Spool(shared / f"farcall-{settings.run}", file_wait)
        try:
            server = Server(self._server_folder, self._spool.path)
        except Disconnected as error:
            raise BackendError(str(error)) from None
        try:
            self._spool.create()
            self._launcher = Launcher(self._spool, python)
        except BaseException:
            server.close()
            self._spool.remove()
            raise
        self._jobs = JobTracker(server, self._spool, self._launcher)

    @classmethod
    def options_for(cls, target: Any) -> Collection[str]:
        return _OPTIONS

    def workers(self) -> Sequence[Worker]:
        return self._jobs.workers()

    def put(self, name: str, path: Path) -> Any:
        self._spool.put(name, path)
        return name

    def fetch(self, reference: Any, path: Path) -> None:
        self._spool.fetch(reference, path)

    def release(self, reference: Any) -> None:
        self._spool.release(reference)

    def submit(self, batch: Batch) -> "Future[Reply]":
        return self._jobs.submit(batch)

    def cancel(self, attempt: str) -> None:
        self._jobs.exchange.cancel(attempt)

    def demand(self, demands: Sequence[Demand]) -> None:
        self._jobs.demand(demands)

    def waiting_for(self) -> str:
        return self._jobs.waiting_for

    def reconnect(self) -> None:
        server = Server(self._server_folder, self._spool.path)
        self._jobs.close(wait=False)
        self._spool.release_all()
        self._jobs = JobTracker(server, self._spool, self._launcher)

    def close(self) -> None:
        try:
            self._spool.stop_orders()
            self._jobs.close(wait=True)
        finally:
            self._spool.remove()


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

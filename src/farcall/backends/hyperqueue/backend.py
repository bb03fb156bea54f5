"""The adapter: options, and the parts joined."""

import math
import os
from collections.abc import Collection, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from ...errors import BackendError
from ..base import Backend, Batch, Disconnected, Reply, Settings, Worker
from ..common.spool.client import Spool
from ..common.spool.command import Commands
from .jobs import JobTracker
from .resources import amounts
from .server import Server

_OPTIONS = ("shared_folder", "python", "file_wait")
_FILE_WAIT = 20
# HyperQueue hands the client what a failed task wrote to HQ_ERROR_FILENAME, which needs no shared folder.
_SETUP = 'exec 2>"$HQ_ERROR_FILENAME"; cd "${HQ_TASK_DIR:-/}"'


class HyperQueueBackend(Backend):
    """Submits a job for each batch in the spool."""

    overhead = 0.03
    box = 1.0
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
        self._file_wait = _seconds(options.get("file_wait", _FILE_WAIT))
        python = _command(options.get("python"))
        shared = Path(options.get("shared_folder") or self._server_folder).expanduser().absolute()
        self._spool = Spool(shared / f"farcall-{settings.run}", self._file_wait)
        try:
            server = Server(self._server_folder, self._spool.path)
        except Disconnected as error:
            raise BackendError(str(error)) from None
        try:
            self._spool.create()
            self._commands = Commands(self._spool.path, python, self._file_wait, _SETUP)
        except BaseException:
            server.close()
            self._spool.remove()
            raise
        self._jobs = JobTracker(server, self._spool, self._file_wait)

    @classmethod
    def options_for(cls, target: Any) -> Collection[str]:
        return _OPTIONS

    def workers(self) -> Sequence[Worker]:
        slots = self._jobs.slots()
        return [Worker("HyperQueue", slots, {"CPU": slots})]

    def put(self, name: str, path: Path) -> Any:
        self._spool.put(name, path)
        return name

    def fetch(self, reference: Any, path: Path) -> None:
        self._spool.fetch(reference, path)

    def release(self, reference: Any) -> None:
        self._spool.release(reference)

    def submit(self, batch: Batch) -> "Future[Reply]":
        request = amounts(batch.resources)
        key = self._spool.new_key(request)
        return self._jobs.submit(key, batch, self._commands.of(key), request)

    def cancel(self, attempt: str) -> None:
        self._jobs.cancel(attempt)

    def reconnect(self) -> None:
        server = Server(self._server_folder, self._spool.path)
        self._jobs.close(wait=False)
        self._spool.release_all()
        self._jobs = JobTracker(server, self._spool, self._file_wait)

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


def _command(python: Any) -> list[str] | None:
    if python is None:
        return None
    words = python if isinstance(python, list | tuple) else [python]
    if not words or not all(word and isinstance(word, str | os.PathLike) for word in words):
        raise TypeError(f"python must be a path, or a command as a list of words, not {python!r}")
    return [os.fspath(word) for word in words]

"""The agent's service on a host: it runs the client's batches on a Dask cluster of its own, and keeps their copies.

All that it stores is in one folder of farcall's cache, which goes when the connection ends.
"""

import collections
import contextlib
import dataclasses
import functools
import glob
import itertools
import os
import pickle
import shutil
import socket
import tempfile
import threading
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, InvalidStateError
from pathlib import Path
from typing import Any

from ...backends.base import Batch, BatchLost, Disconnected, Reply, Settings
from ...backends.dask.backend import DaskBackend
from ...backends.dask.in_process import start_cluster
from ...protocol.pipes import COPIES_VARIABLE
from ...shipping.packages.cache import cache_folder
from ...system.files import atomic_write, read_parts, remove
from ...system.turns import try_lock
from ..channel import SshChannel
from .contents import ContentStore
from .lookups import WatchedCopy
from .peer import FarEnd, Write
from .versions import PART_BYTES, FileVersion, read_version

# A client that is killed closes the connection. This is for one that has lost its network, or its power.
_PATIENCE = 600
_SOCKET = "socket"
# All that an agent starts inherits this variable, also a daemon that has left its parent and its session.
_MARK = "FARCALL_AGENT"


def serve_executor(
    channel: SshChannel,
    *,
    name: str,
    run: str,
    workers: int | None,
    resources: Mapping[str, float],
    project: str,
    first_folder: str,
) -> None:
    """Serve an executor until its connection ends. `name` is what the client calls this host."""
    client, has_ended = FarEnd(channel), threading.Event()
    with _own_folder() as folder:
        os.chdir(folder)
        os.environ[COPIES_VARIABLE] = os.path.join(folder, _SOCKET)
        os.environ[_MARK] = folder
        _serve_copies(folder, project, first_folder, client)
        cluster = start_cluster(name, folder, workers, resources)
        dask = DaskBackend(Settings(cluster, run, Path(folder), None, {}, {}))

        def listen() -> None:
            try:
                client.listen(DaskService(dask, Path(folder), client, has_ended), _PATIENCE, has_ended.set)
            finally:
                client.end()
                has_ended.set()

        try:
            channel.say(started=[tuple(worker._replace(name=name)) for worker in dask.workers()])
            threading.Thread(target=listen, daemon=True).start()
            has_ended.wait()
            dask.close()
        finally:
            _kill_marked(folder)
            client.end()  # The removal of the copies must not be taken for a task's work.


class DaskService:
    """What the client calls. Blobs go by their names, and are brought from the client when a batch needs them."""

    def __init__(self, dask: DaskBackend, folder: Path, client: FarEnd, has_ended: threading.Event) -> None:
        self._dask, self._folder, self._client, self._has_ended = dask, folder, client, has_ended
        self._lock = threading.Lock()
        # By name: each blob's reference in Dask. By attempt: how each batch has ended.
        self._references: dict[str, Future[Any]] = {}
        self._ends: dict[str, Future[Reply]] = {}

    def run(self, batch: Batch) -> tuple[bytes, list[str]]:
        """Run a batch, and return its reply and the names of the blobs that it has made."""
        end = self._ends.setdefault(batch.attempt, Future())
        try:
            blobs = {name: self._reference(name) for name in batch.blobs}
            report = functools.partial(self._client.notify, "report", batch.attempt)
            with self._lock:
                if not end.done():
                    running = self._dask.submit(dataclasses.replace(batch, blobs=blobs, report=report))
                    running.add_done_callback(functools.partial(_pass_on, end))
            reply = end.result()
        except Disconnected as error:
            self._has_ended.set()  # The client connects again, and gets a new cluster.
            raise BatchLost(str(error)) from None
        finally:
            del self._ends[batch.attempt]
        for name, reference in reply.blobs.items():
            self._references.setdefault(name, Future()).set_result(reference)
        return reply.data, list(reply.blobs)

    def cancel(self, attempt: str) -> None:
        with self._lock, contextlib.suppress(InvalidStateError):
            self._dask.cancel(attempt)
            self._ends.setdefault(attempt, Future()).set_exception(BatchLost("it was cancelled"))

    def release(self, name: str) -> None:
        def free(reference: "Future[Any]") -> None:
            if not reference.exception():
                self._dask.release(reference.result())

        if reference := self._references.pop(name, None):
            reference.add_done_callback(free)
            remove(self._folder / name)

    def read_blob(self, name: str, write: Write) -> None:
        with tempfile.NamedTemporaryFile(dir=self._folder) as file:
            self._dask.fetch(self._references[name].result(), Path(file.name))
            for part in read_parts(file.name, PART_BYTES):
                write(part)

    def read_file(self, path: str, start: int, write: Write) -> FileVersion:
        return read_version(path, write, start)

    def close(self) -> None:
        self._has_ended.set()

    def _reference(self, name: str) -> Any:
        """Return a blob's reference. Batches that need it at the same time wait for one transfer."""
        own: Future[Any] = Future()
        if (reference := self._references.setdefault(name, own)) is own:
            try:
                with atomic_write(self._folder / name) as draft, open(draft, "wb") as file:
                    self._client.call("read_blob", name, write=file.write)
                own.set_result(self._dask.put(name, self._folder / name))
            except Exception as error:
                self._references.pop(name, None)
                own.set_exception(error)
        return reference.result()


def _kill_marked(folder: str) -> None:
    """End what tasks have left running."""
    import psutil  # type: ignore[import-untyped]  # Dask needs it too.

    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.pid != os.getpid() and process.environ().get(_MARK) == folder:
                process.kill()


def _pass_on(end: "Future[Reply]", running: "Future[Reply]") -> None:
    with contextlib.suppress(InvalidStateError):
        if error := running.exception():
            end.set_exception(error)
        else:
            end.set_result(running.result())


def _serve_copies(folder: str, project: str, first_folder: str, client: FarEnd) -> None:
    """Keep each copy of the project while a process is connected to it: a child, its watcher, or a task's ranks."""
    store = ContentStore(os.path.join(folder, "contents"), lambda path, write: client.call("read", path, write=write))
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(_SOCKET)  # In the working folder, which only this user can enter.
    listener.listen(socket.SOMAXCONN)

    copies: dict[str, tuple[WatchedCopy, threading.Lock]] = {}
    users, counting = collections.Counter[str](), threading.Lock()

    @contextlib.contextmanager
    def using(root: str) -> Iterator[tuple[WatchedCopy, threading.Lock]]:
        with counting:
            if root not in copies:
                copies[root] = WatchedCopy(root, project, first_folder, store, client), threading.Lock()
            users[root] += 1
        try:
            yield copies[root]
        finally:
            with counting:
                users[root] -= 1
                if is_last := not users[root]:
                    copies[root][0].is_in_a_batch = False
                    del copies[root], users[root]
            if is_last:
                client.notify("drop_claims", root)
                shutil.rmtree(root, ignore_errors=True)

    def serve(line: socket.socket, new_name: str) -> None:
        with (
            contextlib.suppress(EOFError, OSError, pickle.UnpicklingError),
            line,
            line.makefile("rwb") as file,
            using(os.path.join(folder, pickle.load(file) or new_name)) as (copy, lock),
        ):
            while True:
                method, *args = pickle.load(file)
                try:
                    with lock:
                        answer = pickle.dumps((getattr(copy, method)(*args), None))
                except Exception as error:
                    answer = pickle.dumps((None, error))
                file.write(answer)
                file.flush()

    def accept() -> None:
        for number in itertools.count():
            threading.Thread(target=serve, args=(listener.accept()[0], f"copy{number}"), daemon=True).start()

    threading.Thread(target=accept, daemon=True).start()


@contextlib.contextmanager
def _own_folder() -> Iterator[str]:
    """Give a private folder, and remove those that a crash has left. A live agent holds a lock in its own."""
    # Hosts may share a home, but not their locks.
    start = os.path.join(os.path.realpath(cache_folder()), "executors", f"{socket.gethostname()}@")
    os.makedirs(os.path.dirname(start), exist_ok=True)
    for lock in glob.glob(f"{glob.escape(start)}*/lock"):
        with contextlib.suppress(OSError), open(lock, "r+b") as file:
            if try_lock(file):
                shutil.rmtree(os.path.dirname(lock), ignore_errors=True)
    folder = tempfile.mkdtemp(prefix=start)
    with open(os.path.join(folder, "new"), "wb") as file:
        try:
            try_lock(file)
            os.rename(file.name, os.path.join(folder, "lock"))
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)

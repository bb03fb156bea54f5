"""One host of `ssh://` as the client sees it: a back end that connects by itself, and again after each loss."""

import contextlib
import dataclasses
import functools
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import IO, Any

from ...backends.base import Backend, Batch, BatchLost, Reply, Settings, Worker
from ...errors import FarcallError
from ...shipping.packages.copying import write_copy
from ...system.event_log import log
from ...system.files import atomic_write, read_parts
from ...system.threads import Threads
from .. import ssh
from ..channel import SshChannel
from .arrivals import Applied, CopyChanges, GoneOnHost, WritableHome
from .peer import FarEnd, FarEndGone, Write
from .versions import PART_BYTES, FileVersion

_SILENT_SECONDS, _CLOSING_SECONDS = 30, 30
_FIRST_PAUSE, _LONGEST_PAUSE = 1.0, 60.0
# Ctrl-C is for the client to act on. In a session of its own, `ssh` could not ask for a password.
_DEAF_TO_CTRL_C = "sh", "-c", 'trap "" INT; exec "$@"', "sh"


class SshServer(Backend):
    """A back end with one worker while its host is up, and none while it is not.

    Every result comes home with its reply, so a lost connection costs only the batches that were running. A blob's
    reference is its name. `request` is what the agent is asked, and `on_change` is called when the host comes or goes.
    """

    overhead, batch_seconds = 0.02, 0.75
    shares_disk = shares_slots = puts_in_parallel = True

    def __init__(
        self, settings: Settings, home: WritableHome, request: Mapping[str, Any], on_change: Callable[[], object]
    ) -> None:
        self.host, self._folder = str(settings.target).removeprefix("ssh://"), settings.folder
        self._home, self._on_change = home, on_change
        sizes = {"workers": settings.workers, "resources": dict(settings.resources)}
        self._request = {**request, **sizes, "name": self.host, "run": settings.run}
        # Why the host cannot be used, from the first failure until it is up again.
        self.trouble = ""
        self._peer: FarEnd | None = None
        self._ssh: subprocess.Popen[bytes] | None = None
        self._workers: Sequence[Worker] = ()
        self._blobs: dict[str, Path] = {}
        self._reports: dict[str, Callable[[bytes], None]] = {}
        self._lock, self._is_closed = threading.Lock(), threading.Event()
        self._running = Threads("ssh-batch", sys.maxsize)
        self._thread = threading.Thread(target=self._stay_connected, name=f"farcall-ssh-{self.host}", daemon=True)

    def start(self) -> None:
        self._thread.start()

    @property
    def grows(self) -> bool:  # type: ignore[override]
        return not self._workers

    def workers(self) -> Sequence[Worker]:
        return self._workers

    def waiting_for(self) -> str:
        return "" if self._workers else f"{self.host}: {self.trouble or 'it is starting'}"

    def put(self, name: str, path: Path) -> Any:
        self._blobs[name] = path
        return name

    def fetch(self, reference: Any, path: Path) -> None:
        raise AssertionError("results are on the client's disk already")

    def release(self, reference: Any) -> None:
        self._blobs.pop(reference, None)
        if peer := self._peer:
            peer.notify("release", reference)

    def submit(self, batch: Batch) -> "Future[Reply]":
        peer, workers, reply = self._peer, self._workers, Future[Reply]()
        if not peer or not workers:
            raise BatchLost(f"{self.host} is not connected", blameless=True)
        self._reports[batch.attempt] = batch.report
        # Functions stay here. The host puts its own in place of `report`.
        sent = dataclasses.replace(batch, report=_unheard, handover=None)
        self._running.run(functools.partial(self._run, peer, workers[0].name, sent, reply))
        return reply

    def cancel(self, attempt: str) -> None:
        if (peer := self._peer) and attempt in self._reports:
            peer.notify("cancel", attempt)

    def ask_to_close(self) -> None:
        """Have the host begin to close. Files that its processes write as they end still come home."""
        with self._lock:
            self._is_closed.set()
        if peer := self._peer:
            peer.notify("close")
        else:
            self._hang_up()

    def close(self) -> None:
        if not self._is_closed.is_set():
            self.ask_to_close()
        if self._thread.is_alive():
            self._thread.join(_CLOSING_SECONDS)
            self._hang_up()
        self._running.end()

    def _run(self, peer: FarEnd, worker: str, batch: Batch, reply: "Future[Reply]") -> None:
        try:
            data, made = peer.call("run", batch)
            for name in made:
                with atomic_write(self._folder / name) as draft, open(draft, "wb") as file:
                    peer.call("read_blob", name, write=file.write)
                self.put(name, self._folder / name)
        except FarEndGone:
            reply.set_exception(BatchLost(f"the connection to {self.host} was lost", worker=worker))
        except Exception as error:
            lost = error if isinstance(error, BatchLost) else BatchLost(f"on {self.host}: {error!r}", worker=worker)
            lost.worker = lost.worker and worker  # Dask on the host knows it by an address.
            reply.set_exception(lost)
        else:
            reply.set_result(Reply(data, {name: name for name in made}))
        finally:
            del self._reports[batch.attempt]

    # The connection

    def _stay_connected(self) -> None:
        pause = _FIRST_PAUSE
        while not self._is_closed.is_set():
            began = time.monotonic()
            with tempfile.TemporaryFile(dir=self._folder) as said:
                try:
                    self._serve(said)
                    trouble = "the connection was lost"
                except Exception as error:
                    trouble = _reason(error, said)
            if not self.trouble and not self._is_closed.is_set():
                log.warning("%s cannot be used, and is tried again from time to time: %s", self.host, trouble)
            was_up, self.trouble = not self.trouble, trouble
            self._on_change()
            # A host that fails as soon as it is up must not be tried in a tight loop either.
            is_new = was_up and time.monotonic() > began + _LONGEST_PAUSE
            pause = _FIRST_PAUSE if is_new else min(1.5 * pause, _LONGEST_PAUSE)
            self._is_closed.wait(pause)

    def _serve(self, said: IO[bytes]) -> None:
        """Make one connection, and serve it until it ends. What `ssh` and the host say goes to `said`."""
        with ssh.connect(self.host, same_python=True, start=functools.partial(self._start_ssh, said)) as channel:
            channel.say(service="executor", journal="", **self._request)
            workers, peer = self._await_start(channel), FarEnd(channel)
            service = ClientService(peer, self._home, self._blobs, self._reports)
            try:
                self._peer, self._workers = peer, workers
                if self.trouble:
                    log.warning("%s has joined", self.host)
                self.trouble = ""
                self._on_change()
                peer.listen(service, _SILENT_SECONDS, self._hang_up)
            finally:
                self._peer, self._workers = None, ()
                service.end()
                self._on_change()  # First, so that the lost batches are not sent here again.
                peer.end()

    def _start_ssh(self, said: IO[bytes], command: Sequence[str]) -> "subprocess.Popen[bytes]":
        if self.trouble:  # Nobody may be there to answer a prompt.
            command = [command[0], "-o", "BatchMode=yes", *command[1:]]
        with self._lock:
            if self._is_closed.is_set():
                raise FarcallError("the executor is closed")
            pipe = subprocess.PIPE
            self._ssh = subprocess.Popen([*_DEAF_TO_CTRL_C, *command], stdin=pipe, stdout=pipe, stderr=said)
            return self._ssh

    def _await_start(self, channel: SshChannel) -> list[Worker]:
        """Give the agent the packages that it asks for, and return its workers."""
        while "started" not in (message := channel.hear()):
            if "note" in message:
                self.trouble = self.trouble and "its environment is being built"
                log.warning("building the environment on %s, which later runs will find there", self.host)
            for name in message.get("wanted", ()):
                with tempfile.TemporaryFile(dir=self._folder) as file:
                    write_copy(name, file)
                    file.seek(0)
                    channel.send_file(file)
        return [Worker(*fields) for fields in message["started"]]

    def _hang_up(self) -> None:
        if self._ssh:
            self._ssh.kill()


class ClientService:
    """What a host calls."""

    def __init__(
        self,
        host: FarEnd,
        home: WritableHome,
        blobs: Mapping[str, Path],
        reports: Mapping[str, Callable[[bytes], None]],
    ) -> None:
        self._host, self._home, self._blobs, self._reports = host, home, blobs, reports
        self.describe, self.placeholder, self.describe_opened = home.describe, home.placeholder, home.describe_opened
        self.describe_for_unseen_use = home.describe_for_unseen_use
        self.is_missed, self.read, self.resolve = home.is_missed, home.read, os.path.realpath
        self.unlock, self._locking, self._is_lost = home.locks.release, threading.Lock(), False
        # By a copy's root: the folders that were made for its tasks, whose changes have not come home yet.
        self._claims: dict[str, set[str]] = {}

    def report(self, attempt: str, data: bytes) -> None:
        if report := self._reports.get(attempt):
            report(data)

    def read_blob(self, name: str, write: Write) -> None:
        try:
            for part in read_parts(self._blobs[name], PART_BYTES):
                write(part)
        except (KeyError, FileNotFoundError):
            raise BatchLost("its input has been released", [name], blameless=True) from None

    def claim(self, root: str, path: str) -> bool:
        if is_made := self._home.claim(path):
            self._claims.setdefault(root, set()).add(path)
        return is_made

    def lock(self, root: str, path: str) -> bool:
        with self._locking:
            self._claims.setdefault(root, set())  # So that its locks go if the host is lost.
            return not self._is_lost and self._home.locks.take(root, path)

    def end(self) -> None:
        with self._locking:
            self._is_lost = True
        self.drop_claims()

    def drop_claims(self, *roots: str) -> None:
        """Remove the empty folders of tasks that are lost, in these copies or in all, so that they can start again.

        Their locks go too.
        """
        for root in roots or list(self._claims):
            for path in sorted(self._claims.pop(root, ()), reverse=True):
                with contextlib.suppress(OSError):
                    os.rmdir(path)
            self._home.locks.release(root)

    def apply(self, root: str, changes: CopyChanges) -> Applied:
        """Make the changes of the copy at `root`."""

        def read(path: str, start: int, write: Write) -> FileVersion:
            try:
                version: FileVersion = self._host.call("read_file", root + path, start, write=write)
            except FileNotFoundError:
                raise GoneOnHost from None
            return version

        applied = self._home.apply(changes, read)
        self._claims.get(root, set()).difference_update(changes.rows)
        return applied


def _unheard(report: bytes) -> None:
    pass


def _reason(error: Exception, said: IO[bytes]) -> str:
    """Return why a connection failed, with the last words of `ssh` or of the host where the error has none."""
    said.seek(0)
    last = "".join(said.read().decode(errors="replace").strip().splitlines()[-1:])
    if isinstance(error, FarcallError) and "ssh gave" not in str(error):
        return f"{error} {last}".strip()
    return last or str(error) or "the connection was lost"

"""The process that holds one run's `Host` on a dispy node, so that children stay warm from job to job.

Jobs reach it through a Unix socket in the computation's folder, which is its working folder. It ends with the
run, the node or the client, and takes that folder with it.
"""

import contextlib
import glob
import math
import os
import pickle
import select
import shutil
import signal
import socket
import struct
import sys
import threading
import time
from typing import Any

from ...system.machine import memory_bytes
from ...worker.supervisor.host import Host

_PULSE_SECONDS = 1.0
# How long a client that cannot be reached is waited for. For one that is merely stalled there is no limit.
_PATIENCE_SECONDS = 60
_STARTED_EARLY = 8
# The time that tasks get to save when the node shuts down, and that time with their replies' journey.
_NOTICE_SECONDS, _FAREWELL_SECONDS = 2.0, 4.0


def main() -> None:
    Keeper(pickle.load(sys.stdin.buffer)).serve()


class Keeper:
    """Answers the jobs of one run on one node, with a thread for each, and sends the client a pulse every second."""

    def __init__(self, config: dict[str, Any]) -> None:
        self._config = config
        self._folder = os.getcwd()
        self._host = Host(os.path.join(self._folder, "private", "blobs"), config["name"])
        self._door = socket.socket(fileno=config["door"])
        self._lock = threading.Lock()
        self._jobs: dict[int, socket.socket] = {}
        self._broken_off: list[int] = []
        self._pulse_now = threading.Event()
        self._stopped = self._deserted = False
        self._ends_at = math.inf

    def serve(self) -> None:
        try:
            signal.signal(signal.SIGTERM, lambda *_: threading.Thread(target=self._leave, daemon=True).start())
            os.mkdir(self._host.folder)
            if end := self._config["end"]:
                left = end - time.time()
                self._end_within(left, lifetime=left)
            self._host.warm_up(min(self._config["cpus"], _STARTED_EARLY))
            threading.Thread(target=self._pulse, daemon=True).start()
            self._accept()
        finally:
            self._retire()

    def _accept(self) -> None:
        """Take jobs' connections until the client, the node or the run's folder is gone."""
        poll = select.poll()
        poll.register(self._door, select.POLLIN)
        with contextlib.suppress(AttributeError, OSError):
            # Unlike a signal, this also tells of a node that is dead but not yet reaped.
            poll.register(os.pidfd_open(self._config["node"]), select.POLLIN)
        while not self._deserted and os.path.isdir(self._host.folder) and _exists(self._config["node"]):
            for fd, _ in poll.poll(10 if self._stopped else 250):
                if fd != self._door.fileno():
                    return
                threading.Thread(target=self._attend, args=(self._door.accept()[0],), daemon=True).start()

    def _attend(self, job: socket.socket) -> None:
        """Serve one job.

        If it goes before it has delivered the answer, its batch is stopped and its results removed.
        """
        with job, job.makefile("rb") as stream:
            try:
                order = pickle.load(stream)
            except (OSError, EOFError, pickle.UnpicklingError):
                return
            with self._lock:
                self._jobs[order["uid"]] = job
            made: list[str] = []
            runner = threading.Thread(target=self._answer, args=(job, order, made), daemon=True)
            runner.start()
            delivered = False
            with contextlib.suppress(OSError):
                while (word := stream.read(1)) == b"!" and self._is_leaving(order["uid"]):
                    self._end_within(_NOTICE_SECONDS)
                    job.settimeout(_FAREWELL_SECONDS)
                delivered = word == b"d"
            with contextlib.suppress(OSError):
                job.shutdown(socket.SHUT_RDWR)
            with self._lock:
                del self._jobs[order["uid"]]
                if not delivered:
                    self._broken_off.append(order["uid"])
            if not delivered:
                self._pulse_now.set()
                self._host.cancel(order.get("attempt", ""))
            runner.join()
            if not delivered:
                self._release(made)

    def _answer(self, job: socket.socket, order: dict[str, Any], made: list[str]) -> None:
        """Carry out a job's order, and send it the answer. The names of new blobs are added to `made`."""

        def send(message: dict[str, Any]) -> None:
            with contextlib.suppress(OSError):
                job.sendall(pickle.dumps(message))

        try:
            self._release(order["released"])
            if order["kind"] == "stop":
                self._host.close()
                self._stopped = True
            if order["kind"] != "batch":
                send({"memory": memory_bytes(), "seconds_left": self._ends_at - time.monotonic()})
            elif absent := self._take_in(order["blobs"]):
                send({"absent": absent})
            else:
                data, names = self._host.run(
                    order["attempt"], order.pop("payload"), report=lambda data: send({"report": data})
                )
                made += names
                send({"data": data, "made": names})
        except Exception as error:
            send({"error": f"{type(error).__name__}: {error}"})

    def _take_in(self, sizes: dict[str, int]) -> list[str]:
        """Move whole uploads to where children read them, and name the blobs that are not here."""
        for name, size in sizes.items():
            with contextlib.suppress(FileNotFoundError):
                if os.path.getsize(name) == size:
                    os.replace(name, self._host.path(name))
        return [name for name in sizes if not os.path.exists(self._host.path(name))]

    def _release(self, names: list[str]) -> None:
        for path in [*names, *map(self._host.path, names)]:
            with contextlib.suppress(FileNotFoundError):
                os.remove(path)

    def _end_within(self, seconds: float, lifetime: float = math.inf) -> None:
        """Say when this worker ends. Without a `lifetime`, the node is leaving, and starts no more tasks."""
        self._ends_at = min(self._ends_at, time.monotonic() + seconds)
        self._host.limit_time(self._ends_at - time.monotonic(), lifetime)

    def _is_leaving(self, uid: int | None) -> bool:
        """Tell the client of a signal to a job, or to the keeper. Unless it cancelled that job, the node is going."""
        with contextlib.suppress(OSError), socket.create_connection(self._config["client"], _NOTICE_SECONDS) as client:
            return _exchange(client, b"NOTICE", {"token": self._config["token"], "uid": uid}) == b"LEAVE"
        return False

    def _leave(self) -> None:
        """On SIGTERM, give tasks a moment to save, and then end."""
        deadline = time.monotonic() + _FAREWELL_SECONDS
        self._end_within(_NOTICE_SECONDS)
        self._is_leaving(None)
        while self._jobs and time.monotonic() < deadline:
            time.sleep(0.01)
        self._deserted = True

    def _pulse(self) -> None:
        """Tell the client which jobs live, and learn whether it does."""
        heard_at, denials = time.monotonic(), 0
        while denials < 2 and time.monotonic() < heard_at + _PATIENCE_SECONDS:
            self._pulse_now.wait(_PULSE_SECONDS)
            self._pulse_now.clear()
            with self._lock:
                ended = list(self._broken_off)
                news = {"token": self._config["token"], "living": list(self._jobs), "ended": ended}
            try:
                with socket.create_connection(self._config["client"], timeout=5) as client:
                    _keep_probing(client)
                    known = _exchange(client, b"PULSE", news) == b"PULSE"
            except ConnectionError:
                known = False
            except OSError:
                continue
            if known:
                heard_at, denials = time.monotonic(), 0
                with self._lock:
                    del self._broken_off[: len(ended)]
            else:
                denials += 1
        self._deserted = True

    def _retire(self) -> None:
        """Stop the children, free the node for other clients, and remove all files of the run."""
        self._door.close()
        with self._lock:
            for job in self._jobs.values():
                with contextlib.suppress(OSError):
                    job.shutdown(socket.SHUT_RDWR)
        self._host.close()
        if self._deserted:
            # Left alone, the node would turn other clients away for an hour or more.
            address, request = self._config["close"]
            with contextlib.suppress(OSError), socket.create_connection(address, timeout=15) as node:
                node.sendall(request)
                node.recv(16)
        shutil.rmtree(self._folder, ignore_errors=True)
        # The node keeps its records of a computation if it was killed, or ever failed to deliver a reply.
        records = glob.escape(os.path.dirname(os.path.dirname(self._folder)))
        for pattern in f"{self._config['computation']}_*.pkl", f"job_{self._config['computation']}*.pkl":
            for record in glob.glob(os.path.join(records, pattern)):
                with contextlib.suppress(OSError):
                    os.remove(record)


def _exchange(client: socket.socket, kind: bytes, news: dict[str, Any]) -> bytes:
    """Send one message to the client's port, in dispy's framing, and return the answer of at most five letters."""
    message = kind + b":" + pickle.dumps(news)
    client.sendall(struct.pack(">L", len(message)) + message)
    with client.makefile("rb") as stream:
        return stream.read(9)[4:]


def _keep_probing(client: socket.socket) -> None:
    """Wait while the client's machine answers, though the client may not: it can be stopped in a debugger."""
    if not hasattr(socket, "TCP_USER_TIMEOUT"):
        client.settimeout(_PATIENCE_SECONDS)
        return
    client.settimeout(None)
    client.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    client.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 2)
    client.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 1)
    client.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 5000)


def _exists(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    except PermissionError:
        pass
    return True

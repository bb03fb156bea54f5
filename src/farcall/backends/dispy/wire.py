"""dispy's messages to and from a node. Every use of dispy's private classes is here.

`dispy.JobCluster` is not used. It writes the secret to disk, unpickles whatever reaches its port, gives no
reason for a node that it cannot use, and gets neither a lost job's CPU nor a killed client's node back.
"""

import contextlib
import functools
import io
import itertools
import os
import pickle
import re
import socket
import struct
from collections.abc import Callable
from importlib import resources
from pathlib import Path
from typing import Any, NamedTuple

import dispy

from .addresses import Address

VERSION: str = dispy.__version__
TIMEOUT = 5.0

_LENGTH = struct.Struct(">L")
# Above any reply, and below what the first bytes of an HTTP or TLS request would announce.
_LONGEST_MESSAGE = 256 << 20
# dispy acknowledges a file in pieces of exactly this size.
_FILE_PIECE = 1_024_000
# Sent ahead of the acknowledgements, so that a long round trip does not limit the rate.
_FILE_WINDOW = 16 * _FILE_PIECE
_FILE_TIMEOUT = 30.0
_SIGN_LENGTH = 40
# dispy accepts Python 3.7, which has no later one.
_PICKLE_PROTOCOL = 4


class Unusable(Exception):
    """Says why a node cannot be used now. If it is a `mistake`, waiting will not help; if the node is `busy`, it soon
    may.
    """

    def __init__(self, reason: str, *, mistake: bool = False, busy: bool = False) -> None:
        super().__init__(reason)
        self.mistake, self.busy = mistake, busy


class Forgotten(Exception):
    """The node no longer has the computation."""


class FileRefused(Exception):
    """The node takes no file of this size."""


class Unreadable(Exception):
    """A file that was to be sent is not on the client."""


class JobReply(NamedTuple):
    """What a node brings of a job: a provisional result, or the `final` one."""

    token: str
    uid: int
    final: bool
    # Pickled, and not to be loaded before the token is known.
    result: bytes
    exception: str | None


class Channel:
    """One connection. dispy makes a new one for each request."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def __enter__(self) -> "Channel":
        return self

    def __exit__(self, *_: object) -> None:
        self.socket.close()

    def send(self, message: bytes, auth: bytes = b"") -> None:
        self.write(auth + _framed(message))

    def write(self, data: bytes) -> None:
        # Not sendall, whose timeout is for all of the data, however slow the link.
        view = memoryview(data)
        while view:
            view = view[self.socket.send(view) :]

    def receive(self) -> bytes:
        (length,) = _LENGTH.unpack(self.read(_LENGTH.size))
        if length > _LONGEST_MESSAGE:
            raise ConnectionError("the other end does not speak dispy's protocol")
        return self.read(length)

    def read(self, length: int) -> bytes:
        pieces = []
        while length:
            pieces.append(self.socket.recv(min(length, 1 << 20)))
            if not pieces[-1]:
                raise ConnectionError("the connection was closed")
            length -= len(pieces[-1])
        return b"".join(pieces)

    def receive_file(self, size: int, path: Path) -> None:
        with open(path, "wb") as file:
            while file.tell() < size:
                self.send(_dumps(file.tell()))
                file.write(self.read(min(size - file.tell(), _FILE_PIECE)))

    def conclude_file(self, size: int | None) -> None:
        self.send(_dumps(-1 if size is None else size))


class Computation:
    """One client's function on one node, which dispy calls a computation.

    Its methods raise OSError if no answer comes.
    """

    def __init__(self, address: Address, secret: str) -> None:
        """Find the node and prove the secret. Nothing is left on the node until `open`."""
        # A node needs it to differ among all of its clients, past ones too.
        self.id = 10**18 + int.from_bytes(os.urandom(7))
        self._serials = itertools.count()
        # Marks this computation's replies. Only the node learns it.
        self.token = f"farcall-{os.urandom(16).hex()}"
        self._own_auth = os.urandom(20).hex()
        try:
            connection = socket.create_connection(address, TIMEOUT)
        except (socket.gaierror, UnicodeError) as error:
            raise Unusable(f"it is unreachable: its name cannot be resolved ({error})") from None
        except OSError as error:
            raise Unusable(
                f"it is unreachable on port {address.port} ({error}). "
                "Is dispynode running there? It listens on its --dispy_port plus one"
            ) from None
        with Channel(connection) as channel:
            try:
                self.node = connection.getpeername()[:2]
                self.local_host: str = connection.getsockname()[0]
                channel.send(b"NODE_INFO:" + _dumps({}), b"x" * _SIGN_LENGTH)
                sign = channel.receive()
            except OSError:
                sign = b""
        if not re.fullmatch(b"[0-9a-f]{%d}" % _SIGN_LENGTH, sign):
            raise Unusable(
                f"port {address.port} does not answer as a node of dispy {VERSION} does. "
                "It may be another program, another version, or a node that uses TLS"
            )
        self._auth: bytes = dispy.auth_code(secret, sign.decode())
        # A node hangs up on a wrong secret, but now and then also when it is busy, or going down.
        for _ in range(2):
            with contextlib.suppress(ConnectionError):
                self.jobs()
                return
        self._ask(b"NODE_STATUS:")  # Answered whatever the secret.
        raise Unusable(
            f"it refused {'the secret' if secret else 'a client without a secret'}. "
            "Give the node's --secret as secret= or in FARCALL_DISPY_SECRET",
            mistake=True,
        )

    def open(self, reply_port: int) -> int:
        """Claim the node, and return its number of CPUs."""
        compute = dispy._Compute(dispy._Compute.func_type, "farcall_job")
        compute.id, compute.auth, compute.code = self.id, self._own_auth, _job_source()
        compute.cleanup = True
        compute.node_ip_addr, compute.scheduler_ip_addr = self.node[0], self.local_host
        compute.scheduler_port = compute.job_result_port = reply_port
        try:
            answer = self._ask(b"COMPUTE:" + _dumps(compute))
        except ConnectionError:
            raise Unusable(
                f"it does not know itself as {self.node[0]} (dispynode's --host or --ext_host), "
                f"or its version of dispy is not {VERSION}"
            ) from None
        cpus = load_plain(answer) if answer.startswith(pickle.PROTO) else answer.decode(errors="replace")
        if cpus == "Node busy":
            raise Unusable("it is serving another client, and a dispy node serves one at a time", busy=True)
        if not isinstance(cpus, int):
            raise Unusable(f"it answered {cpus!r}. Does it run dispy {VERSION}, as the client does?")
        if cpus <= 0:
            raise Unusable("it is out of service", busy=True)
        answer = self._ask(b"SETUP:" + _dumps({"compute_id": self.id, "setup_args": ()}), 15)
        if answer != b"ACK":
            raise Unusable(f"it could not set up: {answer.decode(errors='replace')}")
        return cpus

    def new_job_id(self) -> int:
        """Return an id that starts with the computation's, by which the keeper finds the node's records of jobs."""
        return int(f"{self.id}{next(self._serials)}")

    def start_job(self, uid: int, order: dict[str, Any]) -> bool:
        """Have the node start a job. Return False if it has no free CPU."""
        answer = self._ask(b"JOB:" + self._job(uid, (uid, order)), 2 * TIMEOUT)
        if answer not in (b"ACK", b"All CPUs busy!"):
            raise Forgotten
        return answer == b"ACK"

    def terminate_job(self, uid: int) -> None:
        with self._connect(TIMEOUT) as channel:
            channel.send(b"TERMINATE_JOB:" + self._job(uid, ()), self._auth)

    def jobs(self) -> set[int]:
        """Return the ids of the jobs that hold a CPU. The node does not notice that one has died."""
        answer = self._ask(b"JOBS:" + _dumps({"compute_id": self.id, "auth": self._own_auth}))
        return set(load_plain(answer))

    def send_file(self, path: "str | Path", name: str, wanted: Callable[[], bool] = lambda: True) -> bool:
        """Copy a file into the computation's folder. Return False if it stopped being wanted on the way."""
        try:
            file = open(path, "rb")  # noqa: SIM115
        except OSError as error:
            raise Unreadable(str(error)) from None
        transfer = dispy._XferFile.__new__(dispy._XferFile)
        transfer.name, transfer.dest_path, transfer.sep = name, "", "/"
        transfer.compute_id, transfer.stat_buf = self.id, os.fstat(file.fileno())
        with file, self._connect(_FILE_TIMEOUT) as channel:
            channel.send(b"FILEXFER:" + _dumps(transfer), self._auth)
            while 0 <= (received := load_plain(channel.receive())) < transfer.stat_buf.st_size:
                if file.tell() < transfer.stat_buf.st_size and not wanted():
                    return False
                while file.tell() < min(received + _FILE_WINDOW, transfer.stat_buf.st_size):
                    if not (piece := file.read(_FILE_PIECE)):
                        raise Unreadable(f"{path} has shrunk")
                    channel.write(piece)
        if received >= 0:
            return True
        # The answer is the same for an unknown computation, and an empty file tells the two apart.
        if not transfer.stat_buf.st_size:
            raise Forgotten
        self.send_file(os.devnull, "probe")
        raise FileRefused(f"an argument of {transfer.stat_buf.st_size:,} bytes is over its --max_file_size")

    def close_request(self) -> bytes:
        """Return all that has to be sent to end the computation, stop its jobs and remove its folder."""
        request = {"compute_id": self.id, "auth": self._own_auth, "node_ip_addr": self.node[0]}
        return self._auth + _framed(b"CLOSE:" + _dumps({**request, "terminate_pending": True}))

    def close(self) -> None:
        with self._connect(TIMEOUT) as channel:
            channel.write(self.close_request())
            channel.receive()

    def _job(self, uid: int, arguments: tuple[Any, ...]) -> bytes:
        job = dispy._DispyJob_.__new__(dispy._DispyJob_)
        job.uid, job.hash, job.compute_id, job.xfer_files, job.code = uid, self.token, self.id, [], ""
        job._args, job._kwargs = _dumps(arguments), _dumps({})
        return _dumps(job)

    def _connect(self, timeout: float) -> Channel:
        channel = Channel(socket.create_connection(self.node, TIMEOUT))
        channel.socket.settimeout(timeout)
        return channel

    def _ask(self, request: bytes, timeout: float = TIMEOUT) -> bytes:
        with self._connect(timeout) as channel:
            channel.send(request, self._auth)
            return channel.receive()


def load_reply(data: bytes) -> JobReply:
    reply = load_plain(data)
    final = reply.status != dispy.DispyJob.ProvisionalResult
    return JobReply(reply.hash, reply.uid, final, reply.result, reply.exception)


def load_file_offer(data: bytes) -> tuple[str, int]:
    """Return the name, without its folder, and the size of a file that a node wants to send."""
    offer = load_plain(data)
    return os.path.basename(offer.name), offer.stat_buf.st_size


def load_plain(data: bytes) -> Any:
    """Unpickle a message of unknown origin, running no code on its behalf."""
    try:
        return _PlainUnpickler(io.BytesIO(data)).load()
    except Exception as error:
        raise ConnectionError(f"the other end does not speak dispy's protocol ({error})") from None


class _Record:
    """Stands for one of dispy's classes in a message, and only holds its attributes."""


class _PlainUnpickler(pickle.Unpickler):
    """Loads only plain data and dispy's records, so that a stranger's message can run no code."""

    def find_class(self, module: str, name: str) -> Any:
        if module == "dispy" and name in ("_JobReply", "_XferFile", "DispyNodeAvailInfo"):
            return _Record
        if (module, name) == ("os", "stat_result"):
            return os.stat_result
        raise pickle.UnpicklingError(f"{module}.{name} has no place in a message")


def _dumps(value: object) -> bytes:
    return pickle.dumps(value, _PICKLE_PROTOCOL)


def _framed(message: bytes) -> bytes:
    return _LENGTH.pack(len(message)) + message


@functools.cache
def _job_source() -> str:
    return (resources.files(__package__) / "job_body.py").read_text(encoding="utf-8")

"""This process's one connection to Ray, which its executors share.

Ray keeps its connection in globals. So the executors count themselves here, and the last one closes what farcall has
opened. A connection that the user made is left open.
"""

import contextlib
import importlib
import logging
import os
import socket
import tempfile
import threading
import urllib.parse
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

import ray

from ...blobs.scratch import Scratch
from ...errors import BackendError
from ...system.threads import Threads
from ..base import Disconnected
from . import internals

T = TypeVar("T")

_REACH_SECONDS = 5
_START_SECONDS = 120
_STOP_SECONDS = 30
# The path of a socket has at most 103 characters on some systems, and the folders within this one take the rest.
_LONGEST_ROOT = 23
# The head forks a process for each client, which a race in gRPC can kill.
_DIED_AT_BIRTH = ("Starting Ray client server failed", "ZombieProcess")

_lock = threading.Lock()
_current: "RayConnection | None" = None


def in_background(call: Callable[[], T]) -> "Future[T]":
    """Make a call in a thread of its own, so that the caller can give up waiting. Ray's calls have no time limit."""
    thread = Threads("ray")
    future = thread.call(call)
    thread.end()
    return future


class RayConnection:
    """A connection and its users. `address` is None for the user's own, and "local" for an instance that is started
    here.
    """

    def __init__(self, address: str | None, size: dict[str, Any]) -> None:
        self.address, self.size = address, size
        self.generation = 0
        self._users = 0
        self._scratch = None
        if address == "local":
            internals.check_tokens()
            self._scratch = _instance_folder()
        # Ray's processes end with the thread that started them, and off the main thread it sets no handlers.
        self._thread = Threads("ray")
        if address:
            try:
                self._open()
            except BaseException:
                self._end()
                raise
        self.is_client: bool = ray.util.client.ray.is_connected()
        self.is_fixed = not self.is_client and internals.started_the_head()

    @staticmethod
    def would_start_an_instance(target: str) -> bool:
        return target == "ray" and not ray.is_initialized() and (os.environ.get("RAY_ADDRESS") or "local") == "local"

    @staticmethod
    def acquire(target: str, size: dict[str, Any] | None) -> "RayConnection":
        """Return the process's connection, which is made if there is none.

        `size` is for an instance that this starts.
        """
        global _current
        if target != "ray":
            _host_and_port(target)
        with _lock:
            if _current and not ray.is_initialized():
                _current = None  # The user has shut Ray down.
            if _current or ray.is_initialized():
                connection = _current or RayConnection(None, {})
                connection._check_fits(target, size)
            else:
                address = target if target != "ray" else os.environ.get("RAY_ADDRESS") or "local"
                if size and address != "local":
                    raise _cannot_size(f"the cluster at {address}")
                connection = RayConnection(address, size or {})
            _current = connection
            connection._users += 1
            return connection

    def release(self, *, lost: bool) -> None:
        """Give the connection back. If it is `lost`, its server is not asked to agree."""
        global _current
        with _lock:
            self._users -= 1
            if self._users:
                return
            if _current is self:
                _current = None
                if self.address:
                    self._shut(lost=lost)
            self._end()

    def renew(self, generation: int) -> None:
        """Replace a Ray Client connection that was made here, unless another executor has just done so."""
        with _lock:
            if _current is self and self.address and self.is_client and generation == self.generation:
                self._shut(lost=True)
                try:
                    self._open()
                except BackendError as error:
                    raise Disconnected(str(error)) from error
                self.generation += 1

    def _check_fits(self, target: str, size: dict[str, Any] | None) -> None:
        if target != "ray" and internals.client_url() != target.rstrip("/"):
            raise BackendError(
                f"cannot connect to {target}: this process already has another connection to Ray. "
                'Use "ray" for that one, or close it first.'
            )
        if size and size != self.size:
            raise _cannot_size("the Ray cluster that this process is connected to")

    def _open(self, tries: int = 3) -> None:
        address = self.address
        assert address
        if address not in ("local", "auto"):
            _reach(address)
        try:
            self._thread.call(lambda: self._connect(address)).result(_START_SECONDS)
        except ImportError:
            raise
        except Exception as error:
            self._shut(lost=True)
            if address == "local":
                raise BackendError(f"cannot start Ray: {error!r}") from error
            if not any(sign in str(error) for sign in _DIED_AT_BIRTH):
                raise _unreachable(address, str(error) or "it did not answer") from error
            if tries == 1:
                raise BackendError(
                    f"the Ray head at {address} could not start a process for this client: {error}\n"
                    "If its log is empty, start the head with GRPC_ENABLE_FORK_SUPPORT=0."
                ) from error
            self._open(tries - 1)
        except BaseException:
            self._thread.call(internals.disconnect)
            raise

    def _shut(self, *, lost: bool) -> None:
        if lost:
            internals.abandon_client()
        with contextlib.suppress(Exception):
            self._thread.call(internals.disconnect).result(_STOP_SECONDS)

    def _connect(self, address: str) -> None:
        if address.startswith("ray://"):
            importlib.import_module("grpc")  # Only Ray's "client" extra brings it.
            # Ray's advice to use fewer and smaller messages is not for the user to follow.
            ray.util.log_once("client_communication_overhead_warning")
            ray.util.log_once("ray_client_security_groups")
            server = address.removeprefix("ray://").rstrip("/")
            ray.util.client.ray.connect(server, connection_retries=1, ray_init_kwargs={"logging_level": logging.ERROR})
        elif self._scratch:
            # Ray opens its folder to all users, so that lies inside a private one.
            internals.start_private_instance(str(self._scratch.folder / "r"), self.size)
        else:
            ray.init(address, logging_level=logging.ERROR)

    def _end(self) -> None:
        self._thread.end()
        if self._scratch:
            self._scratch.close()
            if not ray.is_initialized():
                internals.reload_token()


def _instance_folder() -> Scratch:
    """Make a private folder for an instance's sockets, logs and spilled objects, in place of Ray's shared one."""
    if chosen := os.environ.get("RAY_TMPDIR"):
        with contextlib.suppress(OSError):  # `Scratch` says what is wrong.
            os.makedirs(chosen, exist_ok=True)
    is_too_long = os.name == "posix" and len(tempfile.gettempdir()) > _LONGEST_ROOT
    return Scratch("RAY_TMPDIR", prefix="ray-", default="/tmp" if is_too_long else None)


def _host_and_port(address: str) -> tuple[str, int]:
    with contextlib.suppress(ValueError):
        url = urllib.parse.urlsplit(address if "://" in address else f"//{address}")
        extras = url.path.strip("/") or url.query or url.fragment or url.username
        if url.hostname and url.port and not extras and url.hostname.split() == [url.hostname]:
            return url.hostname, url.port
    raise BackendError(f'the address {address!r} is malformed. Use "ray", or "ray://host:10001".')


def _reach(address: str) -> None:
    """Fail quickly if nothing listens at the address. Ray itself would try for minutes."""
    if "://" in address and not address.startswith("ray://"):
        return  # A plug-in's scheme.
    where = _host_and_port(address)
    try:
        in_background(lambda: socket.create_connection(where, _REACH_SECONDS).close()).result(_REACH_SECONDS)
    except (OSError, UnicodeError) as error:
        raise _unreachable(address, str(error) or "it did not answer") from error


def _unreachable(address: str, reason: str) -> BackendError:
    advice = (
        "Check that the head node runs (`ray start --head`), and that this is its client port, often 10001."
        if address.startswith("ray://")
        else "Check RAY_ADDRESS, and that the head node runs (`ray start --head`)."
    )
    return BackendError(f"cannot reach Ray at {address}: {reason}\n{advice}")


def _cannot_size(what: str) -> BackendError:
    return BackendError(f"workers= and resources= size a Ray instance that farcall starts, not {what}")

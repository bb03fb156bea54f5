"""This process's one connection to Ray, which its executors share, and the uses of Ray's internals."""

import contextlib
import importlib
import logging
import os
import socket
import threading
import urllib.parse
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, TypeVar

import ray
from ray.experimental import internal_kv

from ...errors import BackendError
from ...worker.ray_task import REPORTS
from ..base import Disconnected

T = TypeVar("T")

_REACH_SECONDS = 5
_START_SECONDS = 120
_STOP_SECONDS = 30
# The head forks a process for each client, which a race in gRPC can kill.
_DIED_AT_BIRTH = ("Starting Ray client server failed", "ZombieProcess")

_lock = threading.Lock()
_current: "Connection | None" = None


class Line:
    """A thread that makes calls in order, so that nobody else has to wait for ever."""

    def __init__(self) -> None:
        self._calls: SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = SimpleQueue()
        threading.Thread(target=self._serve, name="farcall-ray", daemon=True).start()

    def post(self, call: Callable[[], T]) -> "Future[T]":
        future: Future[T] = Future()
        self._calls.put((future, call))
        return future

    def end(self) -> None:
        self._calls.put(None)

    def _serve(self) -> None:
        while entry := self._calls.get():
            try:
                entry[0].set_result(entry[1]())
            except BaseException as error:
                entry[0].set_exception(error)
            del entry


def in_background(call: Callable[[], T]) -> "Future[T]":
    line = Line()
    future = line.post(call)
    line.end()
    return future


class Connection:
    """`address` is None for the user's own connection, and "local" for an instance that is started here."""

    def __init__(self, address: str | None, size: dict[str, Any]) -> None:
        self.address, self.size = address, size
        self.generation = 0
        self._users = 0
        # Ray's processes end with the thread that started them, and off the main thread it sets no handlers.
        self._line = Line()
        if address:
            try:
                self._open()
            except BaseException:
                self._line.end()
                raise
        self.is_client: bool = ray.util.client.ray.is_connected()
        node = None if self.is_client else ray._private.worker._global_node
        self.is_fixed = bool(node and node.is_head())

    @staticmethod
    def acquire(target: str, size: dict[str, Any] | None) -> "Connection":
        global _current
        if target != "ray":
            _host_and_port(target)
        with _lock:
            if _current and not ray.is_initialized():
                _current = None  # The user has shut Ray down.
            if _current or ray.is_initialized():
                connection = _current or Connection(None, {})
                connection._check_fits(target, size)
            else:
                address = target if target != "ray" else os.environ.get("RAY_ADDRESS") or "local"
                if size and address != "local":
                    raise _cannot_size(f"the cluster at {address}")
                connection = Connection(address, size or {})
            _current = connection
            connection._users += 1
            return connection

    def release(self, *, lost: bool) -> None:
        global _current
        with _lock:
            self._users -= 1
            if self._users:
                return
            if _current is self:
                _current = None
                if self.address:
                    self._shut(lost=lost)
            self._line.end()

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
        client = ray.util.client.ray.get_context().client_worker
        if target != "ray" and not (client and f"ray://{client._conn_str}" == target.rstrip("/")):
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
            self._line.post(lambda: _connect(address, self.size)).result(_START_SECONDS)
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
            self._line.post(_disconnect)
            raise

    def _shut(self, *, lost: bool) -> None:
        client = ray.util.client.ray.get_context().client_worker
        if lost and client and client.channel:
            # Otherwise it waits for the server to agree.
            client._in_shutdown = True
            client.channel.close()
        with contextlib.suppress(Exception):
            self._line.post(_disconnect).result(_STOP_SECONDS)


def take_reports(run: str) -> Iterator[tuple[str, str, bytes]]:
    """What running batches have posted, as attempt, label and data."""
    for key in sorted(internal_kv._internal_kv_list(f"{run}/".encode(), namespace=REPORTS)):
        data = internal_kv._internal_kv_get(key, namespace=REPORTS)
        internal_kv._internal_kv_del(key, namespace=REPORTS)
        if data:
            attempt, _, label = key.decode().removeprefix(f"{run}/").rpartition("/")
            yield attempt, label, data


def drop_reports(run: str) -> None:
    internal_kv._internal_kv_del(f"{run}/".encode(), del_by_prefix=True, namespace=REPORTS)


def _connect(address: str, size: dict[str, Any]) -> None:
    if address.startswith("ray://"):
        importlib.import_module("grpc")  # Only Ray's "client" extra brings it.
        # Ray's advice to use fewer and smaller messages is not for the user to follow.
        ray.util.log_once("client_communication_overhead_warning")
        ray.util.log_once("ray_client_security_groups")
        server = address.removeprefix("ray://").rstrip("/")
        ray.util.client.ray.connect(server, connection_retries=1, ray_init_kwargs={"logging_level": logging.ERROR})
    elif address == "local":
        with _private_instance():
            ray.init("local", include_dashboard=False, logging_level=logging.ERROR, **size)
    else:
        ray.init(address, logging_level=logging.ERROR)


def _disconnect() -> None:
    if ray._private.client_mode_hook.is_client_mode_enabled:
        ray.util.client.ray.disconnect()
    else:
        ray.shutdown()


@contextlib.contextmanager
def _private_instance() -> Iterator[None]:
    """Keep a new instance to this machine, which Ray's options alone do not.

    Ray swaps a loopback address for a public one unless clusters are off. Without a dashboard it still starts
    that server for usage statistics, and the server asks for cloud metadata even when those are disabled.
    """
    constants, node = ray._private.ray_constants, ray._private.node.Node
    wanted = {constants.ENABLE_RAY_CLUSTERS_ENV_VAR: "0", "RAY_USAGE_STATS_ENABLED": "0"}
    before = {name: os.environ.get(name) for name in wanted}
    usual = constants.ENABLE_RAY_CLUSTER, node.start_api_server
    constants.ENABLE_RAY_CLUSTER, node.start_api_server = False, lambda *_, **__: None
    os.environ.update(wanted)
    try:
        yield
    finally:
        constants.ENABLE_RAY_CLUSTER, node.start_api_server = usual
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


def _host_and_port(address: str) -> tuple[str, int]:
    with contextlib.suppress(ValueError):
        url = urllib.parse.urlsplit(address if "://" in address else f"//{address}")
        extras = url.path.strip("/") or url.query or url.fragment or url.username
        if url.hostname and url.port and not extras and url.hostname.split() == [url.hostname]:
            return url.hostname, url.port
    raise BackendError(f'the address {address!r} is malformed. Use "ray", or "ray://host:10001".')


def _reach(address: str) -> None:
    """Ray itself tries for minutes."""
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

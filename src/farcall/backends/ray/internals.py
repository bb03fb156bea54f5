"""Every use of Ray's private API, and a check that it is there."""

import contextlib
import logging
import operator
import os
import re
import secrets
import threading
from collections.abc import Iterator
from typing import Any

import ray
from ray.experimental import internal_kv

from ...errors import BackendError

OLDEST, NEWEST = (2, 40), (2, 61)
# The first version that can ask its clients for a token.
_OLDEST_WITH_TOKENS = (2, 52)
_NEEDED = """
    experimental.internal_kv._internal_kv_put experimental.internal_kv._internal_kv_list
    experimental.internal_kv._internal_kv_get experimental.internal_kv._internal_kv_del
    _private.worker._global_node _private.client_mode_hook.is_client_mode_enabled _private.node.Node.start_api_server
    _private.ray_constants.ENABLE_RAY_CLUSTER _private.ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR
    util.client.ray.get_context util.scheduling_strategies.NodeLabelSchedulingStrategy ObjectRef._on_completed
"""

# The namespace in Ray's key-value store where reports wait for the client.
_REPORTS = b"farcall"


def check_version() -> None:
    def unsupported(reason: str) -> BackendError:
        tested = "{}.{} to {}.{}".format(*OLDEST, *NEWEST)
        return BackendError(f"this is Ray {ray.__version__}, {reason}. farcall is tested with Ray {tested}.")

    if _version() < OLDEST:
        raise unsupported("which is too old")
    for need in _NEEDED.split():
        try:
            operator.attrgetter(need)(ray)
        except AttributeError:
            raise unsupported(f"which lacks {need}") from None


def check_tokens() -> None:
    """Refuse a version of Ray whose instance would run code for any user of this machine."""
    if _version() < _OLDEST_WITH_TOKENS:
        raise BackendError(
            f"farcall starts no instance of Ray {ray.__version__}, because it would run code for any user of this "
            'machine. Upgrade with: pip install "ray[client]>={}.{}". '.format(*_OLDEST_WITH_TOKENS)
            + 'If you trust all its users, call ray.init() yourself before Executor("ray").'
        )


def _version() -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", ray.__version__)[:2]))


def post_report(key: str, data: bytes) -> None:
    with contextlib.suppress(Exception):
        internal_kv._internal_kv_put(key.encode(), data, namespace=_REPORTS)


def take_reports(run: str) -> Iterator[tuple[str, str, bytes]]:
    """Yield and remove what running batches have posted, as attempt, label and data."""
    for key in sorted(internal_kv._internal_kv_list(f"{run}/".encode(), namespace=_REPORTS)):
        data = internal_kv._internal_kv_get(key, namespace=_REPORTS)
        internal_kv._internal_kv_del(key, namespace=_REPORTS)
        if data:
            attempt, _, label = key.decode().removeprefix(f"{run}/").rpartition("/")
            yield attempt, label, data


def drop_reports(run: str) -> None:
    internal_kv._internal_kv_del(f"{run}/".encode(), del_by_prefix=True, namespace=_REPORTS)


def cancel_between_events(task: Any, seconds: float) -> None:
    """Cancel a task from Ray's event thread. From any other, `ray.cancel` aborts the process if the task ends just
    then.
    """
    done = threading.Event()

    def cancel(_: None) -> None:
        with contextlib.suppress(Exception):
            if ray.is_initialized():
                ray.cancel(task, recursive=False)
        done.set()

    ready = ray.put(None)
    ready._on_completed(cancel)
    done.wait(seconds)


def drain_deadline(node: str) -> float | None:
    """Return when a draining node will be taken away, by the wall clock. It is 0 if Ray waits for its tasks."""
    with contextlib.suppress(Exception):
        return float(ray._private.state.state.get_draining_nodes()[node]) / 1000
    return None


def started_the_head() -> bool:
    node = ray._private.worker._global_node
    return bool(node and node.is_head())


def client_url() -> str | None:
    client = ray.util.client.ray.get_context().client_worker
    return f"ray://{client._conn_str}" if client else None


def abandon_client() -> None:
    """Close Ray Client's channel, so that disconnecting does not wait for the server to agree."""
    client = ray.util.client.ray.get_context().client_worker
    if client and client.channel:
        client._in_shutdown = True
        client.channel.close()


def disconnect() -> None:
    if ray._private.client_mode_hook.is_client_mode_enabled:
        ray.util.client.ray.disconnect()
    else:
        ray.shutdown()


def start_private_instance(folder: str, size: dict[str, Any]) -> None:
    """Start an instance that listens only on loopback, and serves only those who have a token that is made here.

    Ray swaps a loopback address for a public one unless clusters are off. Without a dashboard it still starts
    that server for usage statistics, and the server asks for cloud metadata even when those are disabled.
    The instance's processes inherit the token, and this one keeps it in Ray's cache until `reload_token`.
    """
    from ray._private.authentication.authentication_token_setup import ensure_token_if_auth_enabled

    # Ray aborts a process that lacks a token, so the user's usual one must be there for when this one is dropped.
    ensure_token_if_auth_enabled(create_token_if_missing=True)
    constants, node = ray._private.ray_constants, ray._private.node.Node
    variables = {
        constants.ENABLE_RAY_CLUSTERS_ENV_VAR: "0",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
    }
    usual = constants.ENABLE_RAY_CLUSTER, node.start_api_server
    constants.ENABLE_RAY_CLUSTER, node.start_api_server = False, lambda *_, **__: None
    try:
        with _environment_with(variables):
            reload_token()
            ray.init("local", include_dashboard=False, logging_level=logging.ERROR, _temp_dir=folder, **size)
    finally:
        constants.ENABLE_RAY_CLUSTER, node.start_api_server = usual


def reload_token() -> None:
    """Have Ray read its mode of authentication and its token again, which it does only once by itself."""
    ray._raylet.Config.initialize("")
    ray._raylet.AuthenticationTokenLoader.instance().reset_cache()


@contextlib.contextmanager
def _environment_with(variables: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value

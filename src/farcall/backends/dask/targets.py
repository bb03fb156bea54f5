"""Finds the scheduler behind what the user named: a URL, a client or a cluster object."""

import sys
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from ...errors import BackendError
from . import internals


class Target(NamedTuple):
    """A scheduler's address, with the TLS settings for it and the user's cluster object, if there are any."""

    address: str
    security: Any = None
    cluster: Any = None


def find(target: Any) -> Target | None:
    """Return the scheduler to use, or None if farcall has to start a cluster."""
    if target == "dask":
        try:
            return _of_client(sys.modules["distributed"].default_client())
        except (KeyError, ValueError):
            return None
    if isinstance(target, str):
        return Target(_of_url(target))
    if hasattr(target, "scheduler_comm") and hasattr(target, "submit"):
        return _of_client(target)
    if is_closed(target):
        raise BackendError(f"the {type(target).__name__} is closed; start another")
    if not isinstance(address := getattr(target, "scheduler_address", None), str) or "://" not in address:
        raise BackendError(f"a {type(target).__name__} is neither a Dask client nor a running cluster")
    return Target(address, getattr(target, "security", None), target)


def is_closed(cluster: Any) -> bool:
    status = getattr(cluster, "status", None)
    return getattr(status, "name", status) in ("closing", "closed")


def is_fixed(cluster: Any, workers: int) -> bool:
    """Return whether `workers` are all that the cluster will have."""
    from distributed import LocalCluster

    if not isinstance(cluster, LocalCluster):
        return False
    return not internals.adapts(cluster) and 0 < len(cluster.worker_spec) <= workers


def _of_client(client: Any) -> Target:
    if client.status in ("closing", "closed") or client.scheduler is None:
        raise BackendError("the Dask client is closed or not yet connected; pass one that is running")
    return Target(client.scheduler.address, client.security, client.cluster)


def _of_url(url: str) -> str:
    try:
        parts = urlsplit(url)
        if parts.hostname and parts.port and url.rstrip("/") == f"dask://{parts.netloc}" and "@" not in url:
            return f"tcp://{parts.netloc}"
    except ValueError:
        pass
    raise BackendError(
        'the Dask URL is malformed. Write it as "dask://host:port", such as "dask://10.0.0.5:8786". '
        "For TLS or a gateway, pass a Client or a cluster object."
    )

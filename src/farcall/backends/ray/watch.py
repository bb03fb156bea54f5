"""Keeps an eye on the cluster: its nodes, the reports of running batches, and whether it still answers."""

import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import wait
from typing import Any, TypeVar

import ray

from ..base import Disconnected
from .connection import in_background

T = TypeVar("T")

_NODES_SECONDS = 1.0
_REPORT_SECONDS = 0.1
_LEAST_PATIENCE = 5


class ClusterWatch:
    """A thread that asks Ray for its nodes and the batches' reports, ten times a second.

    Ray's calls have no time limit, so a long silence of that thread counts as a lost connection.
    """

    def __init__(self, look: Callable[[list[dict[str, Any]]], None]) -> None:
        """`look` is called often, with all nodes, live or dead."""
        self._look = look
        self._patience = max(int(os.environ.get("RAY_CLIENT_RECONNECT_GRACE_PERIOD", 30)), _LEAST_PATIENCE)
        self._asked_at: float | None = time.monotonic()
        self._stopped = threading.Event()
        self.lost: str | None = None
        try:
            self._nodes: list[dict[str, Any]] = self.call(_all_nodes)
        except (ray.exceptions.RayError, OSError) as error:
            raise self.disconnected(error) from error
        self._asked_at = None
        self._thread = threading.Thread(target=self._watch, name="farcall-ray-watch", daemon=True)
        self._thread.start()

    @property
    def nodes(self) -> list[dict[str, Any]]:
        return [node for node in self._nodes if node["Alive"]]

    def check(self) -> None:
        """Raise `Disconnected` if the connection is lost."""
        asked_at = self._asked_at
        if not self.lost and asked_at and time.monotonic() > asked_at + self._patience:
            self.lost = f"Ray has not answered for {self._patience} s"
        if self.lost:
            raise Disconnected(self.lost)

    def call(self, call: Callable[[], T]) -> T:
        """Make a call that may be slow, and give it up if the connection is lost."""
        self.check()
        future = in_background(call)
        while not wait([future], 0.2).done:
            self.check()
        try:
            return future.result()
        except (ray.exceptions.RayError, OSError) as error:
            if not isinstance(error, ConnectionError):
                raise
            raise self.disconnected(error) from error
        except Exception as error:
            raise self.disconnected(error) from error

    def disconnected(self, error: BaseException) -> Disconnected:
        self.lost = self.lost or f"the connection to Ray failed: {error}"
        return Disconnected(self.lost)

    def stop(self) -> None:
        self._stopped.set()
        if not self.lost:
            self._thread.join(5)

    def _watch(self) -> None:
        listed_at = time.monotonic()
        while not self._stopped.wait(_REPORT_SECONDS):
            self._asked_at = time.monotonic()
            try:
                self._look(self._nodes)
                if time.monotonic() > listed_at + _NODES_SECONDS:
                    self._nodes, listed_at = _all_nodes(), time.monotonic()
            except Exception as error:
                self.disconnected(error)
                return
            self._asked_at = None


def require_ray() -> None:
    """Raise unless Ray is connected. Many of its calls would otherwise start a new instance."""
    if not ray.is_initialized():
        raise ConnectionError("Ray was shut down, or its connection was closed")


def _all_nodes() -> list[dict[str, Any]]:
    require_ray()
    return list(ray.nodes())

"""The driver's side of a back end: its workers, its blobs, and whether it can be reached."""

import contextlib
import os
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..backends.base import Backend, BatchLost, Disconnected, Worker
from ..errors import BackendError, ResourceError
from ..planning import resources
from ..planning.nodes import Policy
from ..storage.blobs import NOWHERE, Blob

if TYPE_CHECKING:
    from .driver import Driver

_POLL_SECONDS = 0.5
_LONGEST_PAUSE = 5.0


class Engine:
    def __init__(self, backend: Backend, name: str) -> None:
        self.backend, self.name = backend, name
        self.workers: Sequence[Worker] = backend.workers()
        # Goes up with each loss of the connection, so that late news of the same loss can be told.
        self.generation = 0
        self.down_since: float | None = None
        self.down_because = ""
        self._needs_reconnect = False
        self._closed = threading.Event()
        self._monitor: threading.Thread | None = None

    def start_watching(self, driver: "Driver") -> None:
        self._monitor = threading.Thread(target=self._watch, args=(driver,), name="farcall-monitor", daemon=True)
        self._monitor.start()

    def offers(self) -> list[resources.Offer]:
        return [(worker.slots, worker.resources) for worker in self.workers]

    def slots_for(self, request: Sequence[tuple[str, float]]) -> int:
        return resources.slots_for(request if self.backend.lists_workers else (), self.offers())

    def check(self, policy: Policy) -> None:
        """Refuse what this engine cannot do, and what a pool that cannot grow will never offer."""
        lacks = self.backend.lacks
        for feature, used in ("timeout", policy.timeout is not None), ("fresh", policy.fresh):
            if used and feature in lacks:
                raise BackendError(f"the {self.name} back end does not support {feature}=: {lacks[feature]}")
        for name, amount in policy.resources:
            features = [name, *["resources"] * (name != "CPU"), *["fractions"] * bool(amount % 1)]
            if reason := next((lacks[feature] for feature in features if feature in lacks), None):
                raise ResourceError(f"the {self.name} back end cannot give a task {name}: {amount:g}: {reason}")
        if self.backend.grows or self.slots_for(policy.resources):
            return
        with contextlib.suppress(Disconnected):
            self.workers = self.backend.workers()
        # With no worker at all, the pool is between a death and a restart.
        if self.workers and not self.slots_for(policy.resources):
            raise ResourceError(resources.explain_shortfall(policy.resources, self.offers()))

    def reference(self, blob: Blob) -> Any:
        if blob.reference is NOWHERE:
            blob.reference = self.backend.put(blob.name, blob.path)
        return blob.reference

    def bring(self, blob: Blob) -> None:
        """Get a blob onto the client's disk. Safe from any thread."""
        with blob.lock:
            if blob.on_disk:
                return
            reference = blob.reference
            if reference is NOWHERE or self._closed.is_set():
                raise BatchLost("the result is no longer on the engine", [blob.name])
            draft = blob.path.with_name(f"{blob.name}.part")
            try:
                self.backend.fetch(reference, draft)
                os.replace(draft, blob.path)
            finally:
                draft.unlink(missing_ok=True)
            blob.size, blob.on_disk = blob.path.stat().st_size, True

    def release(self, reference: Any, path: Path | None = None) -> None:
        if reference is not NOWHERE and self.down_since is None:
            with contextlib.suppress(Exception):  # Tidying up must not end the run, nor keep it from ending.
                self.backend.release(reference)
        if path:
            path.unlink(missing_ok=True)

    def cancel(self, attempt: str) -> None:
        if self.down_since is None:
            with contextlib.suppress(Exception):  # Tidying up must not end the run, nor keep it from ending.
                self.backend.cancel(attempt)

    def mark_down(self, reason: str) -> None:
        self.generation += 1
        self.down_since, self.down_because = time.monotonic(), reason
        self._needs_reconnect = True

    def close(self) -> None:
        self._closed.set()
        if self._monitor:
            self._monitor.join(2)
        self.backend.close()

    def _watch(self, driver: "Driver") -> None:
        pause = _POLL_SECONDS
        while not self._closed.wait(pause):
            generation, reconnecting = self.generation, self._needs_reconnect
            try:
                if reconnecting:
                    self.backend.reconnect()
                workers = self.backend.workers()
            except Disconnected as error:
                pause = min(1.5 * pause, _LONGEST_PAUSE) if reconnecting else _POLL_SECONDS
                driver.post(driver.sender.disconnected, generation, error)
            except BatchLost:
                continue
            except Exception as error:
                fatal = error if isinstance(error, BackendError) else BackendError(f"{self.name} failed: {error!r}")
                driver.post(driver.abort, fatal)
            else:
                pause = _POLL_SECONDS
                if reconnecting:
                    self._needs_reconnect = False
                    driver.post(driver.sender.reconnected)
                if reconnecting or workers != self.workers:
                    driver.post(driver.sender.set_workers, workers)

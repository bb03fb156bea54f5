"""The driver's side of a back end: its workers, its blobs, and whether it can be reached."""

import collections
import contextlib
import functools
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from ..backends.base import Backend, Batch, BatchLost, Demand, Disconnected, Worker
from ..blobs.store import NOWHERE, Blob
from ..errors import BackendError, ResourceError
from ..planning.lanes import Backlog
from ..planning.nodes import Policy
from ..planning.resources import Amounts, Capacity
from ..system.event_log import log
from ..system.files import remove
from ..system.threads import MakeThreads
from .events import BatchFailed, BatchLanded, PollEnded, Post, Uploaded, WorkersListed

_POLL_SECONDS, _LONGEST_PAUSE = 0.5, 5.0
_MOST_UPLOADS = 16


class Engine:
    """Makes the back end's calls in other threads, as far apart as it asks, and posts what came of them.

    `check` and `bring` are for any thread, and change nothing here. The rest is for the driver.
    """

    def __init__(self, backend: Backend, name: str, patience: float, post: Post, make_threads: MakeThreads) -> None:
        """`patience` is how many seconds the engine may be away."""
        self.backend, self.name, self._patience, self._post = backend, name, patience, post
        self.workers, self.capacity = self._listed(backend.workers())
        # The last few that left, since news of a batch can come after that of its worker.
        self.departed: collections.deque[Worker] = collections.deque(maxlen=64)
        # Goes up with each loss of the connection, so that late news of the same loss can be told.
        self.generation = 0
        self.down_since: float | None = None
        self.down_because = ""
        self._polling = self._closed = False
        self._pause, self._polled_at = _POLL_SECONDS, 0.0
        self._calls, self._polls = make_threads("engine", 1), make_threads("monitor", 1)
        self._uploads = make_threads("upload", _MOST_UPLOADS) if backend.puts_in_parallel else self._calls

    def check(self, policy: Policy) -> None:
        """Refuse what this engine cannot do, and what a pool that cannot grow will never offer."""
        lacks = self.backend.lacks
        for feature, used in ("timeout", policy.timeout is not None), ("fresh", policy.fresh):
            if used and feature in lacks:
                raise BackendError(f"the {self.name} back end does not support {feature}=: {lacks[feature]}")
        if lacking := self._lacking(policy.resources):
            raise ResourceError(f"the {self.name} back end cannot give a task {lacking}")
        self.backend.check(dict(policy.resources), policy.duration)
        if self.backend.grows or self.capacity.slots_for(policy.resources):
            return
        listed = WorkersListed(self.workers, self.capacity)
        with contextlib.suppress(Disconnected):
            self._post(listed := self._listed(self.backend.workers()))
        # With no worker at all, the pool is between a death and a restart.
        if listed.workers and not listed.capacity.slots_for(policy.resources):
            raise ResourceError(listed.capacity.explain_shortfall(policy.resources))

    def can_give(self, request: Amounts) -> bool:
        return not self._lacking(request)

    def set_workers(self, listed: WorkersListed) -> None:
        names = {worker.name for worker in listed.workers}
        self.departed.extend(worker for worker in self.workers if worker.name not in names)
        self.workers, self.capacity = listed

    def bring(self, blob: Blob) -> None:
        """Get a blob onto the client's disk, and wait for that."""
        with blob.lock:
            if blob.on_disk:
                return
            reference = blob.reference
            if reference is NOWHERE or self._closed:
                raise BatchLost("the result is no longer on the engine", [blob.name])
            draft = blob.path.with_name(f"{blob.name}.part")
            try:
                self.backend.fetch(reference, draft)
                os.replace(draft, blob.path)
            finally:
                draft.unlink(missing_ok=True)
            blob.look_on_disk()

    def upload(self, blob: Blob) -> None:
        self._uploads.run(functools.partial(self._if_current, self.generation, self._put, blob, self.generation))

    def submit(self, attempt: int, batch: Batch) -> None:
        if self.backend.submits_at_once:
            self._submit(attempt, batch)
        else:
            self._calls.run(functools.partial(self._if_current, self.generation, self._submit, attempt, batch))

    def cancel(self, name: str) -> None:
        self._tidy(self.backend.cancel, name)

    def release(self, reference: Any, path: Path | None = None) -> None:
        """Free a blob on the engine, and then remove its file."""
        if reference is not NOWHERE:
            self._tidy(self.backend.release, reference)
        if path:
            self._calls.run(functools.partial(remove, path))

    def tell_backlog(self, backlog: Mapping[Amounts, Backlog]) -> None:
        self._tidy(self.backend.demand, [Demand(dict(request), *work) for request, work in backlog.items()])

    def mark_down(self, error: Exception, now: float) -> None:
        log.warning("lost %s (%s); reconnecting for up to %g s", self.name, error, self._patience)
        self.generation += 1
        self.down_since, self.down_because = now, str(error)

    def poll(self, now: float) -> None:
        """When it is due, ask for the workers; and first reconnect, if need be."""
        if self.down_since is not None and now > self.down_since + self._patience:
            raise BackendError(
                f"lost {self.name} ({self.down_because}) and could not reconnect within "
                f"{self._patience:g} s. Executor(reconnect_timeout=...) sets how long to try."
            )
        if not self._polling and now >= self._polled_at + self._pause:
            self._polling = True
            self._polls.run(functools.partial(self._ask, self.generation, self.down_since is not None))

    def poll_soon(self, now: float) -> None:
        if self.down_since is None and self.backend.grows:
            self._polled_at = now - self._pause
            self.poll(now)

    def poll_ended(self, reconnected: bool, now: float) -> None:
        if reconnected:
            log.warning("reconnected to %s", self.name)
            self.down_since = None
        self._polling, self._polled_at = False, now
        self._pause = _POLL_SECONDS if self.down_since is None else min(1.5 * self._pause, _LONGEST_PAUSE)

    def close(self) -> None:
        """Wait for the calls that must not overlap it."""
        self._closed = True
        self._polls.wait_until_idle(2 if self.down_since is None else None)
        self._uploads.wait_until_idle()
        self._calls.wait_until_idle()
        self.backend.close()

    def _lacking(self, request: Amounts) -> str:
        lacks = self.backend.lacks
        for name, amount in request:
            features = [name, *["resources"] * (name != "CPU"), *["fractions"] * bool(amount % 1)]
            if reason := next((lacks[feature] for feature in features if feature in lacks), None):
                return f"{name}: {amount:g}: {reason}"
        return ""

    def _listed(self, workers: Sequence[Worker]) -> WorkersListed:
        offers = ((worker.slots, worker.resources) for worker in workers)
        return WorkersListed(workers, Capacity(offers, is_known=self.backend.lists_workers))

    def _tidy(self, call: Callable[..., object], *args: object) -> None:
        """A call that must not end the run, nor keep it from ending."""
        generation = self.generation

        def tidy() -> None:
            if generation == self.generation:
                with contextlib.suppress(Exception):
                    call(*args)

        if self.down_since is None:
            self._calls.run(tidy)

    # In other threads

    def _if_current(self, generation: int, call: Callable[..., object], *args: object) -> None:
        if generation == self.generation and not self._closed:
            call(*args)

    def _put(self, blob: Blob, generation: int) -> None:
        try:
            self._post(Uploaded(blob, generation, self.backend.put(blob.name, blob.path), None))
        except (BatchLost, Disconnected) as error:
            self._post(Uploaded(blob, generation, NOWHERE, error))

    def _submit(self, attempt: int, batch: Batch) -> None:
        try:
            self.backend.submit(batch).add_done_callback(lambda reply: self._post(BatchLanded(attempt, reply)))
        except (BatchLost, Disconnected) as error:
            self._post(BatchFailed(attempt, error))

    def _ask(self, generation: int, reconnect: bool) -> None:
        try:
            if reconnect:
                self._uploads.wait_until_idle()
                self._calls.wait_until_idle()
                self.backend.reconnect()
            workers = self.backend.workers()
        except (BatchLost, Disconnected) as error:
            self._post(PollEnded(generation, False, error if isinstance(error, Disconnected) else None))
        except Exception as error:
            raise error if isinstance(error, BackendError) else BackendError(f"{self.name} failed: {error!r}") from None
        else:
            if workers != self.workers:
                self._post(self._listed(workers))
            self._post(PollEnded(generation, reconnect, None))

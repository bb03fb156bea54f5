"""This module is the driver's side of a back end: its workers, its blobs, and whether it can be reached."""

import collections
import contextlib
import functools
import logging
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any, TypeVar

from ..backends.base import Backend, Batch, BatchLost, Disconnected, Handover, Reply, Worker
from ..blobs.store import NOWHERE, Blob, BlobStore
from ..errors import BackendError
from ..planning.batches import BatchRecord
from ..protocol.resources import Capacity
from ..system.event_log import EventLog, log
from ..system.files import atomic_write, remove
from .mailbox import Mailbox

T = TypeVar("T")

_POLL_SECONDS, _LONGEST_PAUSE = 0.5, 5.0
_MOST_UPLOADS = 16


class Engine:
    """The engine makes a back end's calls in other threads, as far apart as that asks, and posts what comes of them.

    When the connection breaks, every batch and reference is void. `generation` then goes up, and calls and news of
    earlier generations are dropped. The engine may stay away for `patience` seconds.

    `capacity_now` and `bring` are for any thread, and change nothing here. The rest is for the driver.
    """

    # The driver sets these.
    on_new_workers: Callable[[], object]
    on_disconnected: Callable[[Exception], object]

    def __init__(self, backend: Backend, name: str, patience: float, store: BlobStore, mailbox: Mailbox) -> None:
        self.backend, self.name, self.store, self._patience, self._mailbox = backend, name, store, patience, mailbox
        self.workers = backend.workers()
        self.capacity = self._capacity_of(self.workers)
        # The last few workers that left, since news of a batch can come after that of its worker.
        self.departed: collections.deque[Worker] = collections.deque(maxlen=64)
        self.generation = 0
        self.down_since: float | None = None
        self.down_because = ""
        self._is_polling = self._is_closed = False
        self._pause, self._next_poll, self._events = _POLL_SECONDS, 0.0, EventLog()
        # The blobs on their way to the engine, each with whom to tell.
        self._uploading: dict[Blob, list[Callable[[BackendError | None], object]]] = {}
        self._calls, self._polls = mailbox.threads("engine", 1), mailbox.threads("monitor", 1)
        self._uploads = mailbox.threads("upload", _MOST_UPLOADS) if backend.puts_in_parallel else self._calls

    def close(self) -> None:
        """Close the back end, after the calls that must not overlap that."""
        self._is_closed = True
        self._polls.wait_until_idle(2 if self.down_since is None else None)
        self._wait_for_calls()
        self.backend.close()

    def call_quietly(self, call: Callable[..., object], *args: object) -> None:
        """Make a call that must not end the run, nor keep it from ending."""
        generation = self.generation

        def quietly() -> None:
            with contextlib.suppress(Exception):
                if generation == self.generation:
                    call(*args)

        if self.down_since is None:
            self._calls.run(quietly)

    def capacity_now(self) -> Capacity | None:
        """Ask for the workers, and wait for the answer. Return None if there are none, or if the engine is away."""
        workers = self.workers
        with contextlib.suppress(Disconnected):
            self._mailbox.post(self._set_workers, workers := self.backend.workers())
        return self._capacity_of(workers) if workers else None

    # Batches

    def submit(
        self,
        record: BatchRecord,
        handover: Handover | None,
        reported: Callable[[str, bytes], object],
        landed: Callable[[str, Future[Reply] | Exception], object],
    ) -> None:
        """Hand over a batch whose blobs are on the engine. The driver gets its news, each time with its name."""
        batch = Batch(
            attempt=record.name,
            payload=record.payload,
            blobs={blob.name: blob.reference for blob in record.blobs},
            resources=dict(record.options.resources),
            report=self._mailbox.poster(reported, record.name),
            avoid=record.placement.avoid,
            suspects=record.placement.suspects,
            duration=record.options.duration,
            expected=record.placement.expected,
            handover=handover,
            takes_slot=not record.is_concurrent,
        )
        tell = self._mailbox.poster(landed, record.name)
        if self.backend.submits_at_once:
            self._submit(batch, tell)
        else:
            self._calls.run(functools.partial(self._if_current, self.generation, self._submit, batch, tell))

    def cancel(self, name: str, *, runs_again: bool) -> None:
        self.call_quietly(self.backend.recall if runs_again else self.backend.cancel, name)

    # Blobs

    def upload(self, blob: Blob, then: Callable[[BackendError | None], object]) -> bool:
        """Put a blob on the engine, and call back with the error, if any. Say whether it was not on its way already."""
        if is_new := blob not in self._uploading:
            put = functools.partial(self._if_current, self.generation, self._put, blob)
            self._mailbox.defer(put, functools.partial(self._uploaded, blob, self.generation), self._uploads)
        self._uploading.setdefault(blob, []).append(then)
        return is_new

    def bring(self, blob: Blob) -> None:
        """Get a blob onto the client's disk, and wait for that."""
        with blob.lock:
            if blob.on_disk:
                return
            self._mailbox.refuse_if_forked()
            reference = blob.reference
            if reference is NOWHERE or self._is_closed:
                raise BatchLost("the result is no longer on the engine", [blob.name])
            with atomic_write(blob.path) as draft:
                self.backend.fetch(reference, draft)
            blob.look_on_disk()

    def forget(self, blob: Blob) -> None:
        """Note that the engine has lost a blob, or some of it."""
        reference, blob.reference = blob.reference, NOWHERE
        self.release(None, reference)

    def release(self, path: Path | None, reference: Any) -> None:
        """Free a blob on the engine, and then remove its file, unless that is the journal's."""
        if reference is not NOWHERE:
            self.call_quietly(self.backend.release, reference)
        if path and path.parent == self.store.folder:
            self._calls.run(functools.partial(remove, path))

    # The connection

    def poll(self, *, at_once: bool = False) -> None:
        """Ask for the workers when it is due; and first reconnect, if need be."""
        now, is_down = self._mailbox.clock(), self.down_since is not None
        if self.down_since is not None and now > self.down_since + self._patience:
            raise BackendError(
                f"lost {self.name} ({self.down_because}) and could not reconnect within "
                f"{self._patience:g} s. Executor(reconnect_timeout=...) sets how long to try."
            )
        if not self._is_polling and (now >= self._next_poll or (at_once and not is_down)):
            self._is_polling = True
            then = functools.partial(self._polled, self.generation, is_down)
            self._mailbox.defer(functools.partial(self._ask_for_workers, is_down), then, self._polls)

    def lose_connection(self, generation: int, error: Exception) -> None:
        """Take the engine to be away, unless this is late news of a break that is known."""
        if generation != self.generation or self.down_since is not None:
            return
        log.warning("lost %s (%s); reconnecting for up to %g s", self.name, error, self._patience)
        self.generation, self.down_since, self.down_because = generation + 1, self._mailbox.clock(), str(error)
        self._uploading.clear()
        self.on_disconnected(error)
        for blob in self.store.all():
            blob.reference = NOWHERE

    def _polled(self, generation: int, was_down: bool, answer: Sequence[Worker] | BackendError) -> None:
        if isinstance(answer, Disconnected):
            self.lose_connection(generation, answer)
        elif not isinstance(answer, BackendError):
            self._set_workers(answer)
            if was_down:
                log.warning("reconnected to %s", self.name)
                self.down_since = None
        self._pause = _POLL_SECONDS if self.down_since is None else min(1.5 * self._pause, _LONGEST_PAUSE)
        self._is_polling, self._next_poll = False, self._mailbox.clock() + self._pause

    def _set_workers(self, workers: Sequence[Worker]) -> None:
        if workers == self.workers:
            return
        old, new = {worker.name: worker for worker in self.workers}, {worker.name for worker in workers}
        for name in old.keys() - new:
            self._events.emit(logging.INFO, "worker %s left", name)
            self.departed.append(old[name])
        for name in new - old.keys():
            self._events.emit(logging.INFO, "worker %s joined", name)
        self.workers, self.capacity = workers, self._capacity_of(workers)
        self.on_new_workers()

    def _capacity_of(self, workers: Sequence[Worker]) -> Capacity:
        return Capacity(((worker.slots, worker.resources) for worker in workers), is_known=self.backend.lists_workers)

    def _uploaded(self, blob: Blob, generation: int, answer: Any) -> None:
        if generation == self.generation:
            error = answer if isinstance(answer, BackendError) else None
            blob.reference = NOWHERE if error else answer
            for then in self._uploading.pop(blob):
                then(error)

    # In other threads

    def _if_current(self, generation: int, call: Callable[..., T], *args: object) -> T | None:
        return call(*args) if generation == self.generation and not self._is_closed else None

    def _submit(self, batch: Batch, tell: Callable[[Future[Reply] | Exception], object]) -> None:
        try:
            self.backend.submit(batch).add_done_callback(tell)
        except (BatchLost, Disconnected) as error:
            tell(error)

    def _put(self, blob: Blob) -> Any:
        try:
            return self.backend.put(blob.name, blob.path)
        except (BatchLost, Disconnected) as error:
            return error

    def _ask_for_workers(self, reconnect: bool) -> Sequence[Worker] | BackendError:
        try:
            if reconnect:
                self._wait_for_calls()
                self.backend.reconnect()
            return self.backend.workers()
        except (BatchLost, Disconnected) as error:
            return error
        except Exception as error:
            raise error if isinstance(error, BackendError) else BackendError(f"{self.name} failed: {error!r}") from None

    def _wait_for_calls(self) -> None:
        self._uploads.wait_until_idle()
        self._calls.wait_until_idle()

"""The client's view of the orders that are out, and of the jobs that take them."""

import contextlib
import copy
import dataclasses
import itertools
import math
import os
import pickle
import threading
import time
from collections.abc import Callable, Collection
from concurrent.futures import Future

from ....errors import BackendError
from ....protocol.batches import encode
from ....system.files import publish, remove
from ...base import Batch, BatchLost, Reply
from .client import Spool
from .messages import Offer, Terms, shape_of

FROZEN_SECONDS = 40.0
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.003, 0.5
# A longer gap between two polls is the client's own, or the filesystem's, and does not count as a job's silence.
_LONGEST_GAP = 5.0
_MOST_REMEMBERED = 10_000
# Not an exchange's own: a spool gets a new one with each connection.
_numbers = itertools.count()


@dataclasses.dataclass
class Ticket:
    """An order that is out."""

    key: str
    attempt: str
    terms: Terms
    report: Callable[[bytes], None]
    future: "Future[Reply]"
    # When it was written, and then when it was taken.
    since: float
    # The id of the job that took it.
    job: str | None = None

    @property
    def shape(self) -> str:
        return shape_of(self.key)


@dataclasses.dataclass
class Peer:
    """A job that has been heard from. It has no offer yet if its first message is late."""

    offer: Offer | None = None
    ends_at: float = math.inf
    silence: float = 0.0
    has_worked: bool = False
    # Why it ended, once all its messages are in: "idle", "drained", "closed", "signalled" or "failed".
    ended: str = ""
    received: int = 0
    # What it said last: why it ends, and how many messages came before.
    farewell: tuple[str, int] | None = None

    @property
    def is_frozen(self) -> bool:
        return self.silence > FROZEN_SECONDS and not self.farewell


class Exchange:
    """One thread polls, and only that one reads `peers` and calls `job_ended`. The rest is for any thread.

    It sends again the batches of a job that falls silent. For a job that ends, the adapter says what was lost.
    """

    def __init__(self, spool: Spool) -> None:
        self._spool = spool
        self._lock = threading.Lock()
        self._orders: dict[str, Ticket] = {}
        self._keys: dict[str, str] = {}
        self.peers: dict[str, Peer] = {}
        # Jobs that have ended, with the error for a batch that turns out to have been theirs.
        self._ended: dict[str, Exception] = {}
        self._polled_at = self._changed_at = self._swept_at = time.monotonic()
        self._wake = threading.Event()

    def orders(self) -> list[Ticket]:
        with self._lock:
            return list(self._orders.values())

    def submit(
        self, batch: Batch, shape: str, seconds: float = 0, avoid: Collection[str] = (), doubted: str | None = None
    ) -> "Future[Reply]":
        """Offer a batch to the jobs of a shape, a word without dots, that have `seconds` left."""
        key = f"{next(_numbers):09}-{shape}"
        terms = Terms(dict(batch.resources), seconds, (*batch.avoid, *avoid), doubted)
        order = Ticket(key, batch.attempt, terms, batch.report, Future(), time.monotonic())
        with self._lock:
            self._orders[key], self._keys[batch.attempt] = order, key
        try:
            with self._spool.writing():
                parts = encode(tuple(terms)), encode((batch.payload, list(batch.blobs)))
                publish(f"{self._spool.path}/orders/{key}", parts)
        except BackendError:
            self._drop(key)
            raise
        self.wake()
        return order.future

    def cancel(self, attempt: str) -> None:
        self._drop(self._keys.get(attempt, ""))

    def cancel_all(self) -> None:
        for order in self.orders():
            self._drop(order.key)

    def lose(self, order: Ticket, error: Exception) -> None:
        if self._drop(order.key):
            order.future.set_exception(copy.copy(error))

    def job_ended(self, job: str, error: Exception) -> None:
        """Forget a job, and fail with `error` what it had taken, also if that only shows later."""
        self.peers.pop(job, None)
        self._ended[job] = error
        if len(self._ended) > _MOST_REMEMBERED:
            del self._ended[next(iter(self._ended))]
        self._swept_at = -math.inf

    def wake(self) -> None:
        self._changed_at = time.monotonic()
        self._wake.set()

    def pause(self) -> None:
        """Wait between polls: hardly at all while batches come and go."""
        quiet = time.monotonic() - self._changed_at
        self._wake.wait(min(max(quiet / 100, _SHORTEST_PAUSE), _LONGEST_PAUSE))
        self._wake.clear()

    def poll(self) -> None:
        """Deliver what the jobs have sent."""
        now = time.monotonic()
        gap, self._polled_at = min(now - self._polled_at, _LONGEST_GAP), now
        for peer in self.peers.values():
            peer.silence += gap
        for job, kind, data in self._spool.take_messages():
            peer = Peer() if job in self._ended else self.peers.setdefault(job, Peer())
            self._receive(job, peer, kind, data)
            peer.silence = 0
        for peer in self.peers.values():
            if peer.farewell and (peer.received >= peer.farewell[1] or peer.silence > self._spool.file_wait):
                peer.ended = peer.farewell[0]
        if now > self._swept_at + 1:
            self._swept_at = now
            self._sweep()

    def _receive(self, job: str, peer: Peer, kind: str, data: bytes) -> None:
        content, now = pickle.loads(data), time.monotonic()
        if kind == "end":
            peer.farewell = content
            return
        peer.received += 1
        if kind == "beat":
            if not peer.offer:
                self._changed_at = now
            peer.offer, peer.ends_at = Offer._make(content[0]), now + content[1]
            return
        key, *rest = content
        peer.has_worked = True
        with self._lock:
            if (order := self._orders.get(key)) and not order.job:
                order.job, order.since = job, now
        if not order:
            remove(f"{self._spool.path}/running/{key}@{job}")
        if kind == "reply":
            self._changed_at = now
            self._finish(order, *rest)
        elif kind == "report" and order:
            order.report(*rest)

    def _finish(self, order: Ticket | None, reply: bytes | None, names: list[str]) -> None:
        if reply is None:
            if order:
                self.lose(order, BatchLost(f"a worker misses files in {self._spool.path}", names))
            return
        for name in names:
            self._spool.adopt(name)
        if order and self._drop(order.key):
            order.future.set_result(Reply(reply, {name: name for name in names}))
        else:
            for name in names:
                self._spool.release(name)

    def _sweep(self) -> None:
        """Fail the orders of jobs that are gone. One may have taken an order, and not lived to say so."""
        errors = {job: _frozen(job, peer) for job, peer in self.peers.items() if peer.is_frozen}
        if not (orders := self.orders()) or not (errors or self._ended):
            return
        takers: dict[str, str] = {}
        if not all(order.job for order in orders):
            with contextlib.suppress(OSError):
                takers = dict(name.partition("@")[::2] for name in os.listdir(self._spool.path / "running"))
        for order in orders:
            job = order.job or takers.get(order.key, "")
            if error := errors.get(job) or self._ended.get(job):
                order.job = job
                self.lose(order, error)

    def _drop(self, key: str) -> bool:
        with self._lock:
            if not (order := self._orders.pop(key, None)):
                return False
            del self._keys[order.attempt]
        # If a job has just taken it, its file goes when the job says so.
        remove(f"{self._spool.path}/running/{key}@{order.job}" if order.job else f"{self._spool.path}/orders/{key}")
        return True


def _frozen(job: str, peer: Peer) -> BatchLost:
    text = f"its job, {job}, has given no sign of life for {FROZEN_SECONDS:g} s"
    return BatchLost(text, worker=peer.offer.name if peer.offer else job, blameless=True)

"""The exchange is the client's view of the orders that are out, and of the jobs that take them."""

import collections
import copy
import dataclasses
import hashlib
import itertools
import math
import pickle
import threading
import time
from collections.abc import Callable, Collection
from concurrent.futures import Future
from typing import Any

from ....errors import BackendError
from ....protocol.batches import encode
from ...base import Batch, BatchLost, Reply
from .client import Spool
from .messages import Label, Offer, Terms, generation_of, make_key, number_of, shape_of
from .peers import Peer, SilenceWatch
from .safekeeping import seal

__all__ = ["Exchange", "Peer", "Ticket"]

_SHORTEST_PAUSE, _LONGEST_PAUSE, _IDLE_PAUSE = 0.003, 0.5, 1.0
# A reply may wait for this share of the time that its batch took.
_SHARE_OF_WAITING = 0.01
# A job that looks for orders by itself takes one within this time. Only after that does the bulletin wake the others.
_TAKING_SECONDS = 0.05
# How long an order that takes no slot is kept for the jobs that have less than their share. A quiet one is this slow.
SHARING_SECONDS = 5.0
_MOST_REMEMBERED = 10_000
# These are not an exchange's own, because a spool gets a new exchange with each connection.
_numbers = itertools.count()


@dataclasses.dataclass
class Ticket:
    """A ticket is the client's record of an order that is out."""

    key: str
    attempt: str
    terms: Terms
    report: Callable[[bytes], None]
    future: "Future[Reply]"
    # When it was written, and then when it was taken.
    since: float
    # The id of the job that took it.
    job: str | None = None
    # From `Handover`. The order stays in the folder until then.
    recorded: "Future[None] | None" = None

    @property
    def shape(self) -> str:
        return shape_of(self.key)


class Exchange:
    """The exchange turns batches into orders, and jobs' messages into the ends of their futures.

    For a job that ends, the adapter says what was lost. If it cannot tell when a job is gone, the exchange also
    `gives_up_on_silence`.
    One thread polls, and only that one reads `peers` and calls `job_ended`. The rest is for any thread.
    """

    def __init__(self, spool: Spool, *, gives_up_on_silence: bool = True) -> None:
        self.spool, self._gives_up_on_silence = spool, gives_up_on_silence
        self._lock = threading.Lock()
        self._orders: dict[str, Ticket] = {}
        self._keys: dict[str, str] = {}
        # Withdrawn orders that a job may still run; and the keys of those among them whose tasks are sent again.
        self._stopping: dict[str, Ticket] = {}
        self._recalled: set[str] = set()
        # The content of the orders that wait for those to stop.
        self._deferred: dict[str, bytes] = {}
        # Orders whose ends a journal has recorded.
        self._recorded: collections.deque[Ticket] = collections.deque()
        self.peers: dict[str, Peer] = {}
        # Jobs that have ended, with the error for a batch that turns out to have been theirs.
        self._ended: dict[str, Exception] = {}
        self._watch = SilenceWatch(spool, self.peers, self._ended)
        # How long the last few batches took.
        self._durations = collections.deque([0.0], maxlen=8)
        self._sweep_at = self._announce_at = 0.0
        self._wake = threading.Event()

    def orders(self) -> list[Ticket]:
        with self._lock:
            return list(self._orders.values())

    def inherited(self) -> list[Ticket]:
        """Return the orders of earlier clients that keep jobs busy. Nothing ends their futures."""
        return [
            Ticket(key, "", terms, lambda reply: None, Future(), since, job)
            for job, peer in self.peers.items()
            for key, terms, since in peer.inherited
        ]

    def submit(
        self, batch: Batch, shape: str, seconds: float = 0, avoid: Collection[str] = (), doubted: str | None = None
    ) -> "Future[Reply]":
        """Offer a batch to the jobs of a shape, a word without dots, that have `seconds` left."""
        terms = Terms(dict(batch.resources), seconds, (*batch.avoid, *avoid), doubted, batch.takes_slot)
        head, handover = encode(tuple(terms)), batch.handover
        digest, is_spare = hashlib.blake2b(head, digest_size=8).hexdigest(), bool(handover and handover.is_spare)
        key = make_key(next(_numbers), self.spool.generation, digest, shape, is_spare=is_spare)
        label = Label(batch.attempt, list(batch.blobs), handover.manifest() if handover else b"")
        content = head + encode(seal(tuple(label))) + encode((batch.payload, label.blobs, len(self.peers)))
        order = Ticket(key, batch.attempt, terms, batch.report, Future(), time.monotonic())
        order.recorded = handover.recorded if handover else None
        with self._lock:
            self._orders[key], self._keys[batch.attempt] = order, key
            if self._recalled:
                self._deferred[key] = content
                return order.future
        try:
            self.spool.add_order(key, content)
        except BackendError:
            self._withdraw(key)
            raise
        self.wake()
        return order.future

    def cancel(self, attempt: str) -> None:
        self._withdraw(self._keys.get(attempt, ""))
        self.wake()

    def recall(self, attempt: str) -> None:
        """Cancel a batch, and hold back all further orders until it has stopped."""
        self._withdraw(key := self._keys.get(attempt, ""))
        with self._lock:
            self._recalled |= {key} & self._stopping.keys()
        self.wake()

    def cancel_all(self) -> None:
        for order in self.orders():
            self._withdraw(order.key)
        self.spool.write_bulletin()

    def lose(self, order: Ticket, error: Exception) -> None:
        if self._withdraw(order.key):
            order.future.set_exception(copy.copy(error))

    def job_ended(self, job: str, error: Exception) -> None:
        """Forget a job, and fail with `error` what it had taken, also if that only shows later."""
        self.peers.pop(job, None)
        self.spool.bulletin.forget(job)
        self._ended[job] = error
        if len(self._ended) > _MOST_REMEMBERED:
            del self._ended[next(iter(self._ended))]
        self._sweep_at = 0
        self.wake()

    def wake(self) -> None:
        self._wake.set()

    def pause(self) -> None:
        """Wait between polls, for a small share of the time that batches take. The number of jobs does not matter."""
        now, orders = time.monotonic(), self.orders()
        pause = _IDLE_PAUSE
        if self._recalled:
            pause = _TAKING_SECONDS
        elif orders:
            youngest = now - max(order.since for order in orders)
            pause = _SHARE_OF_WAITING * max(youngest, min(self._durations))
            pause = min(max(pause, _SHORTEST_PAUSE), _LONGEST_PAUSE)
            if youngest < 3 * _TAKING_SECONDS:
                pause = min(pause, _TAKING_SECONDS)  # The bulletin may soon have to tell of it.
        self._wake.wait(pause)
        self._wake.clear()

    def poll(self) -> None:
        """Deliver what the jobs have sent, and update the bulletin. Raise `BackendError` if the folder is unusable."""
        self._watch.count()
        for job, data in self.spool.take_messages():
            peer = Peer() if job in self._ended else self.peers.setdefault(job, Peer())
            peer.silence, peer.received = 0, peer.received + 1
            for kind, *content in pickle.loads(data):
                self._receive(job, peer, kind, content)
            if job in self._ended and not peer.farewell:
                self.spool.dismiss(job)
        self._watch.judge(expects_jobs=bool(self._orders))
        for peer in self.peers.values():
            if peer.farewell and (peer.received >= peer.farewell[1] or peer.silence > self.spool.file_wait):
                peer.ended = peer.farewell[0]
        while self._recorded:
            order = self._recorded.popleft()
            self.spool.remove_ended(order.key, order.job)
        if self._deferred and not self._recalled:
            self._write_deferred()
        now = time.monotonic()
        if now >= self._sweep_at:
            self._sweep_at = now + 1
            self._sweep()
        if now >= self._announce_at or not self._orders:
            self._announce_at = now + _TAKING_SECONDS
            self._announce(now)

    def _write_deferred(self) -> None:
        with self._lock:  # So that none is withdrawn while it is written.
            for key in self._deferred.keys() & self._orders.keys():
                self.spool.add_order(key, self._deferred.pop(key))

    def _receive(self, job: str, peer: Peer, kind: str, content: list[Any]) -> None:
        match kind, content:
            case "offer", [offer, seconds_left]:
                peer.offer, peer.ends_at = Offer._make(offer), time.monotonic() + seconds_left
            case "end", [reason, files]:
                peer.farewell = reason, files
            case "inherited", [orders]:
                peer.inherited = [(key, Terms._make(terms), time.monotonic() - age) for key, terms, age in orders]
            case _, [key, *_] if generation_of(key) != self.spool.generation:
                pass  # It was meant for an earlier client, and what counts of it is in safekeeping.
            case "start", [key]:
                self._taken(key, job, peer)
            case "report", [key, data]:
                if order := self._taken(key, job, peer):
                    order.report(data)
            case "missing", [key, names]:
                if order := self._taken(key, job, peer):
                    self.lose(order, BatchLost(f"a worker misses files in {self.spool.path}", names))
                self._stopped(key, job)
            case "reply", [key, data, names]:
                if not (order := self._taken(key, job, peer)):
                    self._stopped(key, job)
                self._finish(order, data, names)

    def _taken(self, key: str, job: str, peer: Peer) -> Ticket | None:
        """Note that a job has an order. Return its ticket, or stop the batch if it is not wanted any more."""
        peer.has_worked = True
        with self._lock:
            if (order := self._orders.get(key)) and not order.job:
                order.job, order.since = job, time.monotonic()
            if withdrawn := self._stopping.get(key):
                withdrawn.job = job
        if not order:
            self._stop(key, job)
        return order

    def _stop(self, key: str, job: str | None) -> None:
        """Have a job stop an order. With a journal the order stays until then, so that a later run knows of it."""
        self.spool.bulletin.stop(key)
        if job and not self.spool.generation:
            self.spool.remove_order(key, job)

    def _stopped(self, key: str, job: str | None) -> None:
        with self._lock:
            self._stopping.pop(key, None)
            self._recalled.discard(key)
        self.spool.remove_ended(key, job)

    def _finish(self, order: Ticket | None, reply: bytes, names: list[str]) -> None:
        for name in names:
            self.spool.adopt(name)
        if order and self._forget(order.key):
            self._durations.append(time.monotonic() - order.since)
            order.future.set_result(Reply(reply, {name: name for name in names}))
            if order.recorded:
                order.recorded.add_done_callback(lambda _: self._recorded.append(order))
            else:
                self.spool.remove_ended(order.key, order.job)
        else:
            for name in names:
                self.spool.release(name)

    def _announce(self, now: float) -> None:
        left_waiting, without_slots = collections.defaultdict(list), collections.defaultdict(list)
        for order in self.orders():
            if not order.terms.takes_slot:
                without_slots[order.shape].append(order)
            if not order.job and now > order.since + _TAKING_SECONDS:
                left_waiting[order.shape].append(order.key)
        self.spool.bulletin.waiting = {
            shape: (len(keys), max(keys, key=number_of)) for shape, keys in left_waiting.items()
        }
        self.spool.bulletin.seats = {shape: self._seats(shape, orders, now) for shape, orders in without_slots.items()}
        self.spool.write_bulletin()

    def _seats(self, shape: str, orders: list[Ticket], now: float) -> float:
        """Return each slot's share of the orders that take none. Without one, the quickest job would get them all."""
        offers = [peer.offer for peer in self.peers.values() if peer.offer and not (peer.is_frozen or peer.farewell)]
        slots = [offer.slots for offer in offers if offer.shape == shape]
        if len(slots) < 2 or any(not order.job and now > order.since + SHARING_SECONDS for order in orders):
            return math.inf
        return len(orders) / sum(slots)

    def _sweep(self) -> None:
        """Fail the orders of jobs that are gone. One may have taken an order, and not lived to say so."""
        frozen = [job for job, peer in self.peers.items() if peer.is_frozen and self._gives_up_on_silence]
        errors = {job: _frozen(job, self.peers[job]) for job in frozen}
        if not self._stopping and not (self._orders and (errors or self._ended)):
            return
        orders, stopping = self.orders(), list(self._stopping.values())
        takers = {} if all(order.job for order in (*orders, *stopping)) else self.spool.takers()
        for order in orders:
            job = order.job or takers.get(order.key, "")
            if error := errors.get(job) or self._ended.get(job):
                order.job = job
                self.lose(order, error)
        for order in list(self._stopping.values()):
            order.job = order.job or takers.get(order.key)
            was_never_taken = not order.job and time.monotonic() > order.since + self.spool.file_wait
            if order.job in errors or order.job in self._ended or was_never_taken:
                self._stopped(order.key, order.job)

    def _withdraw(self, key: str) -> bool:
        """Take an order back, and stop its batch if a job may have it. Return whether it was still out."""
        if not (order := self._forget(key)):
            return False
        was_deferred = self._deferred.pop(key, None) is not None
        if order.job or not (was_deferred or self.spool.remove_order(key, None)):
            with self._lock:
                self._stopping[key], order.since = order, time.monotonic()
            self._stop(key, order.job)
        return True

    def _forget(self, key: str) -> Ticket | None:
        with self._lock:
            if order := self._orders.pop(key, None):
                del self._keys[order.attempt]
        return order


def _frozen(job: str, peer: Peer) -> BatchLost:
    text = f"its job, {job}, has given no sign of life for {peer.silence:.0f} s"
    return BatchLost(text, worker=peer.offer.name if peer.offer else job, blameless=True)

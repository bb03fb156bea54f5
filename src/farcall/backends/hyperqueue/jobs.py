"""Follows the tasks of one connection, with one poll of the server and one of the folder for all of them."""

import collections
import contextlib
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future

from ...errors import BackendError
from ...system.event_log import log
from ...work.resources import describe
from ..base import Batch, BatchLost, Demand, Reply, Worker
from ..common.spool.client import Spool
from ..common.spool.exchange import Exchange, Peer, Ticket
from ..common.spool.launch import why_unfit
from .census import Census
from .server import Server
from .supply import Launcher, Supply, TaskGroup, TaskId

_SERVER_PAUSE = 0.05
_STOPPING_SECONDS, _QUEUED_SECONDS = 12, 1
# An idle task takes an order within this time, if it ever will.
_TAKING_SECONDS = 0.25
# A task that has been signalled has a second to save and say so. A dismissed one finds out a second later.
_FAREWELL_SECONDS = 3.0
# The server drops a worker that it has not heard from, after longer than this.
_FROZEN_SECONDS = 10.0
_LONG_WAIT = 6.0
# How long another worker is waited for; and, if none came, how long it is taken that there is none.
_AVOIDING_SECONDS, _ALONE_SECONDS = 3.0, 60.0
_MOST_SPARE, _SPARE_SHAPES = 1000, 8
# After a task could not start, this many try at once, so that some get past the worker that is unfit.
_PROBES, _PROBING_PAUSE = 32, 2.0
_WORKER_LOST, _NO_OUTPUT = "worker that was lost", "error file, but it is empty"


class JobTracker:
    """One thread does all the following. The others touch the exchange, and what is replaced whole."""

    def __init__(self, server: Server, spool: Spool, launcher: Launcher) -> None:
        self._server, self._launcher, self._file_wait = server, launcher, spool.file_wait
        self.exchange, self._supply, self._census = Exchange(spool), Supply(server, launcher), Census()
        self._spool, self.waiting_for = spool, ""
        # Ready batches by shape, as told last and the time before.
        self._backlog: dict[str, int] = {}
        self._earlier_backlog: dict[str, int] = {}
        # Tasks that the server says are over: how long to wait for their last words, and what else to say of them.
        self._over: dict[str, tuple[float, BatchLost | None]] = {}
        # By shape: why its tasks do not start, and when to try again, if that was not just done.
        self._unfit: dict[str, tuple[str, float | None]] = {}
        self._known: set[str] = set()
        self._warned: set[str] = set()
        self._joined_at = self._ask_at = 0.0
        self._alone_at = -_ALONE_SECONDS
        self._closing = threading.Event()
        self._stopped = False
        self._failure: BackendError | None = None
        self._thread = threading.Thread(target=self._follow, name="farcall-hyperqueue", daemon=True)
        self._thread.start()

    def workers(self) -> list[Worker]:
        self._raise_failure()
        orders = self.exchange.orders()
        taken = sum(bool(order.job) for order in orders)
        return self._census.workers(taken, len(orders) - taken)

    def submit(self, batch: Batch) -> "Future[Reply]":
        shape = self._launcher.shape_for(batch.resources, batch.duration)
        future = self.exchange.submit(batch, shape.name, batch.duration or batch.expected)
        if self._failure:
            self.exchange.cancel(batch.attempt)
            self._raise_failure()
        return future

    def demand(self, demands: Sequence[Demand]) -> None:
        largest = sorted((d for d in demands if d.batches), key=lambda demand: -demand.batches)[:_SPARE_SHAPES]
        backlog = {self._launcher.shape_for(d.resources, d.duration).name: d.batches for d in largest}
        self._earlier_backlog, self._backlog = self._backlog, backlog

    def close(self, *, wait: bool) -> None:
        self.exchange.cancel_all()
        self._closing.set()
        self.exchange.wake()
        self._thread.join(_STOPPING_SECONDS if wait else 0)
        self._stopped = True
        self._server.close()
        self._thread.join(5)

    def _raise_failure(self) -> None:
        if self._failure:
            raise type(self._failure)(str(self._failure))

    def _follow(self) -> None:
        try:
            while not self._closing.is_set():
                self._look()
                self._replenish()
                self.exchange.pause()
        except Exception as error:
            self._failure = error if isinstance(error, BackendError) else BackendError(f"HyperQueue: {error!r}")
            for order in self.exchange.orders():
                self.exchange.lose(order, self._failure)
        self._supply.dismiss_all()
        self._closing.wait()
        with contextlib.suppress(BackendError):
            self._see_out()

    def _see_out(self) -> None:
        """Wait for the tasks that run, and for queued ones while they keep ending."""
        before, changed_at = -1, 0.0
        while not self._stopped:
            if (left := sum(job.left for job in self._supply.jobs.values() if not job.is_spare)) != before:
                before, changed_at = left, time.monotonic()
            if not self._running() and (not left or time.monotonic() > changed_at + _QUEUED_SECONDS):
                break
            self._look()
            time.sleep(0.005)
        if self._supply.jobs:
            self._server.cancel(list(self._supply.jobs))

    def _running(self) -> dict[str, Peer]:
        peers = self.exchange.peers.items()
        return {task: peer for task, peer in peers if not (peer.is_frozen or task in self._over)}

    # What has happened

    def _look(self) -> None:
        news = []
        # The server first: the messages of a task that it calls ended have been written.
        if (began := time.monotonic()) > self._ask_at:
            news = self._supply.ask_server()
            self._ask_at = time.monotonic() + min(max(_SERVER_PAUSE, 10 * (time.monotonic() - began)), 5)
        self.exchange.poll()
        if self.exchange.peers.keys() - self._known:
            self._welcome()
        for job, errors in news:
            self._note_ends(job, errors)
        for task, peer in list(self.exchange.peers.items()):
            if peer.ended or (task in self._over and time.monotonic() > self._over[task][0]):
                self._end(task, peer)
            elif peer.is_frozen and peer.offer:
                self._census.forget(peer.offer.name)

    def _welcome(self) -> None:
        self._joined_at, peers = time.monotonic(), self.exchange.peers
        for task in peers.keys() - self._known:
            self._known.add(task)
            if offer := peers[task].offer:
                self._unfit.pop(offer.shape, None)
            new = TaskId.parse(task)
            for earlier in (str(new._replace(instance=instance)) for instance in range(new.instance)):
                if earlier in peers:
                    self._expect_end(earlier, _FAREWELL_SECONDS, _departure(peers[earlier]))

    def _note_ends(self, job: TaskGroup, errors: dict[int, str]) -> None:
        peers = {task: peer for task, peer in self.exchange.peers.items() if TaskId.parse(task).job == job.number}
        for task, peer in peers.items():
            if error := errors.get(TaskId.parse(task).task):
                self._expect_end(task, _FAREWELL_SECONDS * (_WORKER_LOST in error), _loss(peer, error))
                if _WORKER_LOST in error:
                    self._spool.dismiss(task)  # It may still run, under a worker that is frozen or cut off.
            elif not job.left:
                self._expect_end(task, self._file_wait, None)
        for number in errors.keys() - {TaskId.parse(task).task for task in peers}:
            # It may have taken an order before any of its messages showed.
            self.exchange.job_ended(str(TaskId(job.number, number, 0)), _loss(Peer(), errors[number]))
            if _WORKER_LOST not in errors[number]:
                reason = why_unfit(errors[number]) or f"a HyperQueue task failed to start: {errors[number].strip()}"
                self._unfit[job.shape] = reason, self._unfit.get(job.shape, ("", 0.0))[1]

    def _expect_end(self, task: str, seconds: float, error: BatchLost | None) -> None:
        self._over.setdefault(task, (time.monotonic() + seconds, error))

    def _end(self, task: str, peer: Peer) -> None:
        self._known.discard(task)
        _, error = self._over.pop(task, (0, None))
        if peer.ended == "signalled":
            error = BatchLost(str(error), worker=_name(peer), blameless=True) if error else _departure(peer)
        if error and (error.blameless or error.planned):
            self._census.forget(_name(peer))
        how = "failed" if peer.ended else f"ended, but no reply showed within {self._file_wait:g} s"
        self.exchange.job_ended(task, error or BatchLost(f"its HyperQueue task {how}", worker=_name(peer)))

    # What to do about it

    def _replenish(self) -> None:
        now, orders, running = time.monotonic(), self.exchange.orders(), self._running()
        offers = {task: peer.offer for task, peer in running.items() if peer.offer}
        self._census.note((offer.name, self._launcher.shapes[offer.shape].resources) for offer in offers.values())
        waiting: dict[str, list[Ticket]] = collections.defaultdict(list)
        for order in orders:
            if not order.job:
                waiting[order.shape].append(order)
        busy = {order.job for order in orders}
        queued = self._supply.count(map(TaskId.parse, self.exchange.peers))
        surplus, backlog, earlier = dict(queued), self._backlog, self._earlier_backlog
        reasons = []
        for shape in sorted({order.shape for order in orders} | backlog.keys()):
            own = [task for task, offer in offers.items() if offer.shape == shape]
            idle = [offers[task] for task in own if task not in busy]
            young = sum(now < order.since + _TAKING_SECONDS for order in waiting[shape])
            # Each that only holds a slot of an avoided worker calls for another, which soon fills a large worker.
            shunned = sum(any(offer.is_avoided(order.terms) for order in waiting[shape]) for offer in idle)
            wanted = max(len(waiting[shape]) - min(young, len(idle) - shunned) + shunned, not own)
            surplus[shape, False] = 0
            if shape in self._unfit:
                self._probe(shape, queued[shape, False], now)
                reasons.append(self._unfit[shape][0])
                continue
            self._supply.add(shape, wanted - queued[shape, False], is_spare=False)
            # Tasks that were never timed count as a batch each, but they are timed within a second if they are short.
            spare = min(backlog.get(shape, 0), earlier.get(shape, 0), _MOST_SPARE)
            surplus[shape, True] = queued[shape, True] - spare
            if queued[shape, True] < 0.9 * spare:
                self._supply.add(shape, spare - queued[shape, True], is_spare=True)
            duration = self._launcher.shapes[shape].duration
            if duration and not own and any(now > order.since + _LONG_WAIT for order in waiting[shape]):
                request = describe(self._launcher.shapes[shape].resources.items())
                reasons.append(f"none with {{{request}}} free and {duration:g} s left has taken a task")
            self._stop_avoiding(waiting[shape], now)
        self._supply.trim(surplus)
        self._explain(reasons)

    def _probe(self, shape: str, queued: int, now: float) -> None:
        reason, due = self._unfit[shape]
        if queued:
            return
        if due is None and not self._joined_at:
            raise BackendError(reason)
        if due is None:
            self._unfit[shape] = reason, now + _PROBING_PAUSE
        elif now > due:
            self._unfit[shape] = reason, None
            self._supply.add(shape, _PROBES, is_spare=False)

    def _stop_avoiding(self, waiting: list[Ticket], now: float) -> None:
        """The driver cannot know whether there is another worker. It sends this again, for any."""
        patience = _TAKING_SECONDS if now < self._alone_at + _ALONE_SECONDS else _AVOIDING_SECONDS
        for order in waiting:
            is_late = order.terms.avoid and now > order.since + patience
            if is_late and all(worker.name in order.terms.avoid for worker in self._census.seen):
                self._alone_at = now if patience == _AVOIDING_SECONDS else self._alone_at
                self.exchange.lose(order, BatchLost("no other worker took it", blameless=True))

    def _explain(self, reasons: list[str]) -> None:
        for reason in set(reasons) - self._warned if self._joined_at or not self._unfit else ():
            self._warned.add(reason)
            log.warning("waiting for a HyperQueue worker: %s", reason)
        self.waiting_for = "; ".join(f"waiting for a HyperQueue worker: {reason}" for reason in reasons)


def _name(peer: Peer) -> str:
    return peer.offer.name if peer.offer else ""


def _departure(peer: Peer) -> BatchLost:
    return BatchLost("HyperQueue stopped its task, or its worker ended", worker=_name(peer), planned=True)


def _loss(peer: Peer, error: str) -> BatchLost:
    if _WORKER_LOST not in error:
        text = "it was killed" if _NO_OUTPUT in error else error.strip()
        return BatchLost(f"its HyperQueue task failed: {text}", worker=_name(peer))
    is_frozen = peer.silence > _FROZEN_SECONDS
    text = f"its worker has not answered for {peer.silence:.0f} s" if is_frozen else "HyperQueue lost its worker"
    return BatchLost(text, worker=_name(peer), blameless=is_frozen)

"""The far side of the spool: one job of the engine's, which takes orders and leaves replies."""

import contextlib
import itertools
import math
import os
import pickle
import sys
import threading
import time
import traceback
from collections.abc import Callable, Mapping

from ....protocol.batches import Report, encode
from ....system.files import publish, remove
from ....worker.supervisor.host import Host
from ..gpus import Gpus, Shares
from .launch import UNFIT, UNFIT_MARK
from .messages import BEAT_SECONDS, CLOSED, DOUBT_SECONDS, Offer, Terms, shape_of, shows

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.002, 0.5
_CANCEL_SECONDS = 0.2
# An engine that signals every process of a job may reach the child this much sooner.
_SIGNAL_SECONDS = 0.3
_SLACK = 1e-9
# What a batch counts for at least, so that a job never starts children without end.
LEAST_CPU = 1 / 8


class SpoolJob:
    """`serve` runs in the main thread. The methods that end it may be called from a signal handler."""

    # Whether to keep its place while orders that avoid it wait, so that the engine puts the next job elsewhere.
    stays_while_avoided = False

    def __init__(self, folder: str, file_wait: float, job_id: str, offer: Offer) -> None:
        """`job_id` is never used twice in a run, and is safe in a file's name."""
        self._folder, self._file_wait, self._id, self._offer = folder, file_wait, job_id, offer
        self._host = Host(f"{folder}/blobs", offer.name)
        self._gpus = Gpus(offer.totals.get("GPU", 0))
        self._running: dict[str, Terms] = {}
        # Those of waiting orders, so that each is read once.
        self._terms: dict[str, Terms] = {}
        self._numbers, self._sent = itertools.count(), itertools.count()
        self._wake = threading.Event()
        self._ends_at = self._lifetime = self._stop_at = math.inf
        self._is_fresh, self.first_ended_at = True, math.inf
        self._leaving = ""

    def limit_time(self, seconds_left: float, lifetime: float = math.inf) -> None:
        if self._leaving != "signalled":
            self._ends_at, self._lifetime = time.monotonic() + seconds_left, lifetime
            self._host.limit_time(seconds_left, lifetime)

    def drain(self) -> None:
        """Take no more orders, and end with the last batch."""
        self._leaving = self._leaving or "drained"

    def terminate(self, grace: float) -> None:
        """The engine is ending this job. Its adapter says why, for the batches that do not finish within `grace`."""
        if self._leaving != "signalled":
            self._leaving, self._stop_at = "signalled", time.monotonic() + grace
            self._host.limit_time(grace)

    def serve(self, idle_seconds: float, stay: float = math.inf, tick: Callable[[], object] = bool) -> None:
        """Take orders for at most `stay` seconds, or until none has come for a while. `tick` is called every second."""
        try:
            self._send("beat", tuple(self._offer), self.seconds_left())
        except OSError as error:
            print(f"{UNFIT_MARK}the worker {os.uname()[1]} cannot write to {self._folder}: {error}", file=sys.stderr)
            sys.exit(UNFIT)
        _keep_bytecode(f"{self._folder}/runtime")
        try:
            self._take_orders(idle_seconds, time.monotonic() + stay, tick)
        finally:
            self._host.close()
        with contextlib.suppress(OSError):
            self._send("end", self._leaving, next(self._sent))

    def _take_orders(self, idle_seconds: float, leave_at: float, tick: Callable[[], object]) -> None:
        busy_at = changed_at = beat_at = ticked_at = time.monotonic()
        while (self._running or not self._leaving) and (now := time.monotonic()) < self._stop_at + _SIGNAL_SECONDS:
            if self._wake.is_set():
                self._wake.clear()
                busy_at = changed_at = now
            if now > ticked_at + 1:
                ticked_at = now
                tick()
            if now > beat_at + BEAT_SECONDS:
                beat_at = now
                with contextlib.suppress(OSError):
                    self._send("beat", tuple(self._offer), self.seconds_left())
            if (now > leave_at and not self._is_fresh) or (self.is_near_end() and not self.stays_while_avoided):
                self.drain()
            if not self._leaving and self._fits({}):
                self._take_what_fits()
            if self._running:
                busy_at = now
            elif now > busy_at + idle_seconds and not self._is_worth_staying(now - busy_at - idle_seconds):
                self._leaving = self._leaving or "idle"
            if self._running or not self._leaving:
                self._wake.wait(min(max((now - changed_at) / 20, _SHORTEST_PAUSE), _LONGEST_PAUSE))

    def _is_worth_staying(self, overtime: float) -> bool:
        """An order that doubts this node may come back to it, and should not then have to queue for a new job."""
        if overtime < DOUBT_SECONDS and any(terms.doubted == self._offer.node for terms in self._terms.values()):
            return True
        return self.stays_while_avoided and self._is_shunned()

    def _is_shunned(self) -> bool:
        return any(self._offer.is_avoided(terms) or not self.has_time_for(terms) for terms in self._terms.values())

    def _take_what_fits(self) -> None:
        try:
            keys = os.listdir(f"{self._folder}/orders")
        except FileNotFoundError:
            keys = [CLOSED]
        except OSError:
            return
        if CLOSED in keys:
            self._leaving = self._leaving or CLOSED
            return
        self._terms = {key: self._terms[key] for key in keys if key in self._terms}
        for key in sorted(key for key in keys if shape_of(key) == self._offer.shape):
            if (terms := self._read_terms(key)) and not self._offer.is_avoided(terms) and self.has_time_for(terms):
                gpus = min(terms.resources.get("GPU", 0), self._gpus.total)
                if not self._fits(terms.resources) or (shares := self._gpus.take(gpus) if gpus else {}) is None:
                    return
                if not self._claim(key):
                    self._gpus.give_back(shares)
                    continue
                self._running[key], self._is_fresh = self._terms.pop(key), False
                threading.Thread(target=self._attend, args=(key, shares), daemon=True).start()

    def _read_terms(self, key: str) -> Terms | None:
        if key not in self._terms:
            with contextlib.suppress(OSError), open(f"{self._folder}/orders/{key}", "rb") as file:
                self._terms[key] = Terms._make(pickle.load(file))
        return self._terms.get(key)

    def seconds_left(self) -> float:
        return self._ends_at - time.monotonic()

    def is_near_end(self) -> bool:
        """Whether its host would hand back any batch."""
        return self.seconds_left() <= min(0.15 * self._lifetime, 120) and self._lifetime < math.inf

    def has_time_for(self, terms: Terms) -> bool:
        # Another job of this length would have no more time left than a fresh one has.
        return terms.seconds <= self.seconds_left() or (self._is_fresh and terms.seconds <= self._lifetime < math.inf)

    def _fits(self, request: Mapping[str, float]) -> bool:
        requests = [request, *(terms.resources for terms in list(self._running.values()))]
        if len(requests) == 1 or not self._offer.totals:
            return len(requests) == 1
        return all(
            sum(max(each.get(name, 0), LEAST_CPU * (name == "CPU")) for each in requests) <= total + _SLACK
            for name, total in self._offer.totals.items()
        )

    def _claim(self, key: str) -> bool:
        try:
            os.rename(f"{self._folder}/orders/{key}", self._order(key))
        except OSError:
            return _stands(self._order(key))  # NFS can report a failure of a rename that it has made.
        return True

    def _order(self, key: str) -> str:
        return f"{self._folder}/running/{key}@{self._id}"

    def _send(self, kind: str, *content: object) -> None:
        publish(f"{self._folder}/replies/{self._id}.{next(self._numbers):09}.{kind}", [encode(content)])
        next(self._sent)

    # In a thread for each batch

    def _attend(self, key: str, shares: Shares) -> None:
        try:
            self._run(key, self._gpus.env(shares))
        except Exception:
            # The job ends, so that the client sends the batch again. A full disk would let no other message through.
            traceback.print_exc()
            self._leaving, self._stop_at = self._leaving or "failed", 0
        finally:
            self._gpus.give_back(shares)
            self.first_ended_at = min(self.first_ended_at, time.monotonic())
            del self._running[key]
            self._wake.set()

    def _run(self, key: str, env: Mapping[str, str]) -> None:
        host, order = self._host, self._order(key)
        try:
            with open(order, "rb") as file:
                pickle.load(file)
                payload, blobs = pickle.load(file)
        except FileNotFoundError:
            return
        self._send("start", key)
        deadline = time.monotonic() + self._file_wait
        if missing := [name for name in blobs if not shows(host.path(name), within=deadline - time.monotonic())]:
            self._send("reply", key, None, missing)
            return
        ended = threading.Event()

        def report(data: bytes) -> None:
            with contextlib.suppress(OSError):
                self._send("report", key, data)

        def watch() -> None:
            began = time.monotonic()
            while not ended.wait(min(_CANCEL_SECONDS + (time.monotonic() - began) / 100, 2)):
                if not _stands(order):
                    host.cancel(key)

        threading.Thread(target=watch, daemon=True).start()
        try:
            data, made = host.run(key, payload, env=env, report=report)
        finally:
            ended.set()
        if not _stands(order):
            for name in made:
                remove(host.path(name))
        elif (reply := Report.decode(data)).fault and self._was_signalled():
            report(reply._replace(fault=None).encode())
        else:
            self._send("reply", key, data, made)

    def _was_signalled(self) -> bool:
        if self._leaving != "signalled":
            time.sleep(_SIGNAL_SECONDS)
        return self._leaving == "signalled"


def _keep_bytecode(runtime: str) -> None:
    """Every job starts two interpreters, which must not each compile the runtime again."""
    if sys.dont_write_bytecode and not os.path.exists(f"{runtime}/farcall/__pycache__"):
        import compileall

        compileall.compile_dir(runtime, quiet=2)


def _stands(order: str) -> bool:
    try:
        open(order, "rb").close()  # Unlike a stat, never answered from a cache.
    except OSError:
        return False
    return True

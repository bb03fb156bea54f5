"""The far side of the spool is one job of the engine's, which takes orders, runs them and leaves replies."""

import contextlib
import math
import os
import random
import sys
import threading
import time
import traceback
from collections.abc import Callable, Mapping
from typing import Any

from ....protocol.batches import Report
from ....system.files import remove
from ....worker.supervisor.host import Host
from ..gpus import Gpus, Shares
from .bulletin import BulletinReader
from .file_calls import is_full, patiently, shows
from .launch import UNFIT, UNFIT_MARK
from .messages import CLOSED, DOUBT_SECONDS, Offer, Terms, generation_of
from .orders import WaitingOrders
from .outbox import Outbox
from .pace import CallPace
from .safekeeping import Safekeeping

# An engine that signals every process of a job may reach the child this much sooner.
_SIGNAL_SECONDS = 0.3
_DISMISSAL_SECONDS, _FAREWELL_SECONDS = 0.5, 3.0
# A longer gap between two ticks is the job's own, or the file system's, and does not count as the client's silence.
_LONGEST_GAP = 5.0
# When other jobs have been first so often, the listing is too old to be worth going through.
_MOST_LOST_RACES = 8
# A checkpoint takes about 20 file calls, which a job can afford this often.
_LONGEST_SAVING_PAUSE = 120.0
# The pulse of a client that lives is seen to move more often than this.
_UNHEARD_SECONDS = 10
_SLACK = 1e-9
# What a batch counts for at least, so that a job never starts children without end.
LEAST_CPU = 1 / 8


class SpoolJob:
    """A job serves the spool until it is idle or told to end. An engine's adapter subclasses it to add its own clock.

    `serve` runs in the main thread, and each batch in a thread of its own. `limit_time`, `drain` and `terminate` may
    be called from a signal handler.
    """

    # Whether to keep its place while orders that avoid it wait, so that the engine puts the next job elsewhere.
    stays_while_avoided = False

    def __init__(self, folder: str, file_wait: float, job_id: str, offer: Offer) -> None:
        """`job_id` is never used twice in a run, and is safe in a file's name."""
        self._folder, self._file_wait, self._id, self._offer = folder, file_wait, job_id, offer
        self._host = Host(f"{folder}/blobs", offer.name)
        self._host.longest_saving_pause = _LONGEST_SAVING_PAUSE
        self._host.slots = offer.slots
        self._gpus = Gpus(offer.totals.get("GPU", 0))
        self._pace = CallPace()
        self._orders = WaitingOrders(folder, job_id, offer.shape, self._pace.spend)
        self._bulletin = BulletinReader(folder, self._pace.spend)
        self._outbox = Outbox(folder, job_id, self._pace)
        self._safekeeping = Safekeeping(folder, job_id, file_wait, self._pace.spend)
        # By key: the terms of each batch that runs, and when it began.
        self._running: dict[str, tuple[Terms, float]] = {}
        # The generation of its client, and the batches of earlier ones that this has been told of.
        self._generation, self._inherited = 0, list[str]()
        self._batch_ended = threading.Event()
        # What the bulletin said of the waiting orders when this job last went through them all, and its last note.
        self._gone_through: tuple[int, str] | None = None
        self._note: Mapping[str, Any] | None = None
        self._ends_at = self._lifetime = self._stop_at = math.inf
        self._is_fresh, self.first_ended_at = True, math.inf
        # Why it takes no more orders, in the words of `Peer.ended`.
        self._leaving = ""
        # The seconds since the client's pulse last moved, and whether it ever has.
        self.client_silence, self.has_heard_pulse = 0.0, False

    @property
    def outlives_client(self) -> bool:
        return bool(self._generation)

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

    def hear(self, note: Mapping[str, Any]) -> None:
        """Act on a new note from `Spool.tell`. What a note holds is up to the adapter."""

    def seconds_left(self) -> float:
        return self._ends_at - time.monotonic()

    def is_near_end(self) -> bool:
        """Return whether its host would hand back any batch."""
        return self.seconds_left() <= min(0.15 * self._lifetime, 120) and self._lifetime < math.inf

    def has_time_for(self, terms: Terms) -> bool:
        # Another job of this length would have no more time left than a fresh one has.
        return terms.seconds <= self.seconds_left() or (self._is_fresh and terms.seconds <= self._lifetime < math.inf)

    def serve(self, idle_seconds: float, stay: float = math.inf, tick: Callable[[], object] = lambda: None) -> None:
        """Take orders for at most `stay` seconds, or until none has come for a while.

        `tick` is called every second. It must leave the shared folder alone.
        """
        self._bulletin.read()
        self._generation = self._bulletin.latest.generation
        self._outbox.add("offer", tuple(self._offer), self.seconds_left())
        try:
            patiently(self._outbox.flush, self._file_wait)
        except OSError as error:
            self._outbox.beat(has_no_room=is_full(error))  # Its log may be on the same full disk.
            print(f"{UNFIT_MARK}the worker {os.uname()[1]} cannot write to {self._folder}: {error}", file=sys.stderr)
            sys.exit(UNFIT)
        _keep_bytecode(f"{self._folder}/runtime")
        try:
            self._work(idle_seconds, time.monotonic() + stay, tick)
        finally:
            self._host.close()
            self._bulletin.close()
            self._safekeeping.close()
        self._outbox.add("end", self._leaving, self._outbox.sent + 1)
        with contextlib.suppress(OSError):
            patiently(self._outbox.flush, _FAREWELL_SECONDS)
        self._outbox.close()

    def _work(self, idle_seconds: float, leave_at: float, tick: Callable[[], object]) -> None:
        busy_at = ticked_at = time.monotonic()
        offered_end = self._ends_at
        self._pace.restart()
        while self._has_work() and (now := time.monotonic()) < self._stop_at + _SIGNAL_SECONDS:
            if self._batch_ended.is_set():
                self._batch_ended.clear()
                self._pace.restart()
                busy_at = now
            self._pace.has_room = not self._leaving and (self._fits({}) or bool(self._seats()))
            if self._pace.may_read():
                self._read_bulletin()
            if now > ticked_at + 1:
                self.client_silence += min(now - ticked_at, _LONGEST_GAP)
                ticked_at = now
                tick()
            if self._ends_at != offered_end:
                offered_end, self._gone_through = self._ends_at, None
                self._outbox.send("offer", tuple(self._offer), self.seconds_left())
            if (now > leave_at and not self._is_fresh) or (self.is_near_end() and not self.stays_while_avoided):
                self.drain()
            if not self._leaving and self._pace.has_room:
                self._look_for_orders()
            self._account_for_batches()
            if self._running:
                busy_at = now
            elif now > busy_at + idle_seconds and not self._is_worth_staying(now - busy_at - idle_seconds):
                self._leaving = self._leaving or "idle"
            if self._has_work():
                self._batch_ended.wait(self._pace.pause())

    def _account_for_batches(self) -> None:
        """Send what is due. Batches whose own client does not listen are shown in the folder instead."""
        running = dict(self._running)
        inherited = [key for key in running if generation_of(key) < self._generation]
        if inherited != self._inherited:
            self._inherited, now = inherited, time.monotonic()
            self._outbox.send("inherited", [(key, tuple(running[key][0]), now - running[key][1]) for key in inherited])
        is_unheard = self.outlives_client and (self._bulletin.says_away or self.client_silence > _UNHEARD_SECONDS)
        self._safekeeping.show_progress(list(running) if is_unheard else inherited)
        self._outbox.tend(is_heard=not is_unheard)

    def _has_work(self) -> bool:
        has_a_reply_to_deliver = self._outbox.is_stuck and not self._bulletin.latest.is_closed
        return bool(self._running) or not self._leaving or has_a_reply_to_deliver

    def _read_bulletin(self) -> None:
        pulse = self._bulletin.pulse
        self._bulletin.read()
        if pulse and pulse != self._bulletin.pulse:
            self.client_silence, self.has_heard_pulse = 0, True
        bulletin = self._bulletin.latest
        if bulletin.generation > self._generation:
            self._generation, self._inherited, self._note = bulletin.generation, [], None
            self._outbox.turn_to_new_client()
            self._outbox.send("offer", tuple(self._offer), self.seconds_left())
        if self._bulletin.is_abandoned:
            self._leaving, self._stop_at = self._leaving or CLOSED, 0
        elif bulletin.is_closed:
            self._leaving = self._leaving or CLOSED
        if self._id in bulletin.stopped:
            self.terminate(_DISMISSAL_SECONDS)
        for key in list(self._running):
            if key in bulletin.stopped:
                self._host.cancel(key)
        if (note := bulletin.notes.get(self._id)) and note != self._note:
            self._note = note
            self.hear(note)

    def _is_worth_staying(self, overtime: float) -> bool:
        """An order that doubts this node may come back to it, and should not then have to queue for a new job."""
        waiting = list(self._orders.known_terms())
        if overtime < DOUBT_SECONDS and any(terms.doubted == self._offer.node for terms in waiting):
            return True
        return self.stays_while_avoided and not all(map(self._may_take, waiting))

    def _look_for_orders(self) -> None:
        waiting = self._bulletin.latest.waiting.get(self._offer.shape)
        has_news = waiting != self._gone_through if waiting else bool(self._orders.keys)
        if not self._pace.may_list(is_idle=not self._running, has_news=has_news):
            return
        has_listed = self._orders.refresh()
        if self._orders.is_closed:
            self._leaving = self._leaving or CLOSED
        elif has_listed:
            # A listing that lacks the newest order may be an old one, so it does not settle the matter.
            is_current = waiting is not None and waiting[1] in self._orders.keys
            self._gone_through = waiting if self._take_what_fits() and is_current else None

    def _take_what_fits(self) -> bool:
        """Start the listed orders that this job has room for. Return False if it had to leave some undecided."""
        candidates, lost_races = self._orders.keys[::-1], 0
        is_full = has_left_some = False
        while candidates and lost_races < _MOST_LOST_RACES:
            if terms := self._orders.terms_of(key := candidates.pop()):
                if not self._may_take(terms) or (is_full and terms.takes_slot):
                    continue
                if not terms.takes_slot and self._has_its_share():
                    has_left_some = True
                    continue
                if (shares := self._make_room(terms)) is None:
                    if not self._seats():
                        break
                    is_full = True  # Only orders that take no slot may pass this one.
                    continue
                if self._start(key, terms, shares):
                    continue
            # Every free job tries the oldest order first. Those that lose must not all meet again at the next.
            lost_races += 1
            random.shuffle(candidates)
        return not lost_races and not has_left_some

    def _seats(self) -> float:
        """Return how many orders that take no slot this job should run, or 0 if the client has told of none."""
        return self._bulletin.latest.seats.get(self._offer.shape, 0) * self._offer.slots

    def _has_its_share(self) -> bool:
        seats = max(1, self._seats())
        return seats < math.inf and sum(not terms.takes_slot for terms, _ in list(self._running.values())) >= seats

    def _may_take(self, terms: Terms) -> bool:
        return not self._offer.is_avoided(terms) and self.has_time_for(terms)

    def _make_room(self, terms: Terms) -> Shares | None:
        """Return the shares of GPUs that are now set aside for an order, or None if it does not fit."""
        if terms.takes_slot and not self._fits(terms.resources):
            return None
        gpus = min(terms.resources.get("GPU", 0), self._gpus.total)
        return self._gpus.take(gpus) if gpus else {}

    def _fits(self, request: Mapping[str, float]) -> bool:
        requests = [request, *(terms.resources for terms, _ in list(self._running.values()) if terms.takes_slot)]
        if len(requests) == 1 or not self._offer.totals:
            return len(requests) == 1
        for name, total in self._offer.totals.items():
            least = LEAST_CPU if name == "CPU" else 0
            if sum(max(each.get(name, 0), least) for each in requests) > total + _SLACK:
                return False
        return True

    def _start(self, key: str, terms: Terms, shares: Shares) -> bool:
        if not self._orders.claim(key):
            self._gpus.give_back(shares)
            return False
        self._running[key], self._is_fresh = (terms, time.monotonic()), False
        self._pace.restart()
        threading.Thread(target=self._attend, args=(key, shares), daemon=True).start()
        return True

    # In a thread for each batch

    def _attend(self, key: str, shares: Shares) -> None:
        began = time.monotonic()
        try:
            self._run(key, self._gpus.env(shares))
        except Exception:
            # The job ends, so that the client sends the batch again.
            traceback.print_exc()
            self._leaving, self._stop_at = self._leaving or "failed", 0
        finally:
            self._gpus.give_back(shares)
            self.first_ended_at = min(self.first_ended_at, time.monotonic())
            self._pace.batch_seconds = time.monotonic() - began
            del self._running[key]
            self._batch_ended.set()

    def _run(self, key: str, env: Mapping[str, str]) -> None:
        host, outbox = self._host, self._outbox
        if not (order := self._orders.read(key, self._file_wait)):
            self._give_up(key, [])
            return
        payload, blobs, self._pace.jobs = order
        outbox.add("start", key)
        deadline = time.monotonic() + self._file_wait
        if missing := [name for name in blobs if not shows(host.path(name), within=deadline - time.monotonic())]:
            self._give_up(key, missing)
            return
        last_urgent = Report("", 0)

        def report(data: bytes) -> None:
            nonlocal last_urgent
            if is_urgent := _is_urgent(latest := Report.decode(data), last_urgent):
                last_urgent = latest._replace(saved=None)
            if generation_of(key):
                self._safekeeping.note(key, latest)
            if generation_of(key) >= self._generation:
                outbox.report(key, data, is_urgent=is_urgent or self._leaving == "signalled")

        data, made = host.run(key, payload, env=env, report=report)
        if key in self._bulletin.latest.stopped or self._orders.was_withdrawn(key):
            for name in made:
                remove(host.path(name))
            self._give_up(key, [])
            return
        reply = Report.decode(data)
        if generation_of(key):
            self._safekeeping.keep_end(key, reply, made)
        if reply.fault and self._was_signalled():
            outbox.report(key, reply._replace(fault=None).encode(), is_urgent=True)
        elif generation_of(key) >= self._generation:
            outbox.send("reply", key, data, made)

    def _give_up(self, key: str, missing: list[str]) -> None:
        """Say that a batch has ended without a reply, because it was stopped or lacks these blobs."""
        if generation_of(key):
            self._safekeeping.keep_end(key, Report(self._offer.name, time.time()), [])
        self._outbox.send("missing", key, missing)

    def _was_signalled(self) -> bool:
        if self._leaving != "signalled":
            time.sleep(_SIGNAL_SECONDS)
        return self._leaving == "signalled"


def _is_urgent(report: Report, last_urgent: Report) -> bool:
    """Output and signs of life can wait. Results, checkpoints and what would explain a kill for memory cannot."""
    has_grown = report.peak > 1.5 * last_urgent.peak + (200 << 20)
    return bool(report.saved or report.fault) or report.outcome != last_urgent.outcome or has_grown


def _keep_bytecode(runtime: str) -> None:
    """Every job starts two interpreters, which must not each compile the runtime again."""
    if sys.dont_write_bytecode and not os.path.exists(f"{runtime}/farcall/__pycache__"):
        import compileall

        compileall.compile_dir(runtime, quiet=2)

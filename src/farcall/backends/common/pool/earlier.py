"""This module follows the work that an earlier run has left in its spool.

It hears no messages. All that it knows comes from the orders, from what jobs have put in safekeeping, and from the
scheduler. So it works beside a pool that has taken the jobs over, and in a command that has none.
"""

import contextlib
import dataclasses
import json
import math
import pickle
import re
import time
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from ....shipping import runtime
from ....system.disk import is_on_network
from ....system.files import remove
from ....system.private import is_private_folder
from ..spool.bulletin import BulletinReader, last_pulse
from ..spool.client import Spool
from ..spool.file_calls import DRAFT
from ..spool.messages import CLOSED, Label
from ..spool.safekeeping import Kept, unseal
from .dialect import JobState, Listing, Refused, load_dialect
from .fleet import PoolJob
from .roster import Roster, load_roster
from .shapes import Shapes
from .watchdog import end_jobs

# A job that has shown no progress for so long is gone, if no scheduler can say; or else it is frozen, and is cancelled.
_SILENT_AND_GONE, _SILENT_AND_FROZEN = 45, 300
_LISTING_SECONDS = 10
_SHORTEST_BETWEEN_READINGS, _READINGS_PER_SECOND = 1, 20
# The blobs of arguments and of results. Workers keep other things in the same folder.
_VALUE = re.compile(r"[ar][0-9a-f]{12,}-[\w-]+")


class About(NamedTuple):
    """This is what a spool that outlives its client says of itself, in the file `about`."""

    journal: str
    # The address of the dialect that can list its jobs. It is empty if none can.
    dialect: str
    file_wait: float
    # Digests of farcall's source, and of all that its jobs have taken from their client.
    runtime: str
    launch: str


def about_spool(path: Path, journal: Path) -> About | None:
    """Return what a spool says of itself, unless it is gone, or is another user's or another journal's."""
    try:
        about = About(**json.loads((path / "about").read_bytes())) if is_private_folder(str(path)) else None
    except FileNotFoundError:
        return None
    return about if about and about.journal == str(journal) else None


@dataclasses.dataclass(eq=False)
class EarlierOrder:
    """This is a batch that an earlier run has handed over, and has not recorded as ended."""

    key: str
    # None if the order's file is damaged.
    label: Label | None
    # The job that has taken it, and since when that is known.
    job: str | None = None
    since: float = dataclasses.field(default_factory=time.monotonic)
    kept: Kept | None = None
    # Whether a job has it, or may have; whether it was told to stop; and whether it is known to run no longer.
    is_taken: bool = False
    is_stopping: bool = False
    is_over: bool = False
    # When its job was first seen to be gone.
    missed_at: float = math.inf

    def whereabouts(self) -> tuple[str, float, str, float]:
        """Return its running task's worker and start, its stack, and when that was seen, which is 0 if never."""
        if not self.kept:  # Its job has yet to notice that the script is gone.
            return f"job {self.job}", time.time(), "", 0
        report, seen = self.kept.report, self.kept.seen
        return report.worker, seen - report.row_seconds, report.stack, seen

    @property
    def argument_blobs(self) -> Collection[str]:
        return self.label.blobs if self.label else ()

    @property
    def result_blobs(self) -> Collection[str]:
        return self.kept.checksums if self.kept else ()


class EarlierSpool:
    """This is the spool of an earlier run, with its orders. Only one thread at a time may use it."""

    def __init__(self, path: Path, about: About) -> None:
        self.about, self.is_readable = about, about.runtime == runtime.digest()
        reader = BulletinReader(str(path), lambda calls: None)
        if self.is_readable:
            reader.read()
            reader.close()
        self.spool = Spool(path, about.file_wait, reader.latest.generation or 1)
        self.spool.bulletin.is_closed = (path / "orders" / CLOSED).exists()
        self._dialect = load_dialect(about.dialect, str(path)) if about.dialect else None
        self._left_at = last_pulse(str(path))
        # How long a file that a job has written may take to show here.
        self.file_wait = about.file_wait if is_on_network(path) else 0
        self.orders: dict[str, EarlierOrder] = {}
        self.is_taken_over, self.may_cancel = False, True
        # The jobs that the scheduler last listed as not over, when that was, and why it has not answered since.
        self._live: dict[str, Listing] | None = None
        self._listed_at = self._asked_at = self._read_at = -math.inf
        self.trouble = ""
        self._roster: Roster | None = None
        if self.is_readable:
            self._read_orders()

    @classmethod
    def open(cls, path: Path, journal: Path) -> "EarlierSpool | None":
        with contextlib.suppress(FileNotFoundError):  # It is just being removed.
            return cls(path, about) if (about := about_spool(path, journal)) else None
        return None

    @property
    def has_work(self) -> bool:
        """This says whether a job has taken any order, and is right also for a spool that cannot be read."""
        return bool(self.spool.takers())

    def may_take(self, order: EarlierOrder) -> bool:
        """Say whether an order waits here, and a job may be left to take it."""
        return order.key in self.orders and self._live != {}

    def refresh(self) -> None:
        """Bring the orders up to date. What is dear to ask is asked only now and then."""
        if not (out := [order for order in self.orders.values() if not order.is_over]):
            return
        takers = {} if all(order.job for order in out) else self.spool.takers()
        for order in out:
            if not order.job and order.key in takers:
                order.job, order.is_taken, order.since = takers[order.key], True, time.monotonic()
        # This comes first. A job that is gone has written all that it ever will.
        gone = self._gone([order for order in out if order.is_taken])
        self._read_progress(out, at_once=bool(gone))
        ended = set(self.spool.names_in("ended"))
        for order in out:
            if order.key in ended or order in gone:
                self._read_end(order)
            if order.is_stopping:
                self.spool.bulletin.stop(order.key)

    def take_back_waiting(self) -> None:
        """Remove the orders that no job has taken. Jobs that no pool has taken over then have no more to come."""
        for order in [order for order in self.orders.values() if not order.is_taken]:
            if self.spool.remove_order(order.key, None):
                self.remove(order)
            else:
                order.is_taken, order.since = True, time.monotonic()
        if not self.is_taken_over:
            self.spool.stop_orders()
            queued = [job for job, listing in (self._live or {}).items() if listing.state is JobState.QUEUED]
            self._cancel(queued)

    def stop(self, order: EarlierOrder) -> None:
        if not order.is_taken and self.spool.remove_order(order.key, None):
            order.is_over = True
        elif not order.is_stopping:
            order.is_taken = order.is_stopping = True
            self.spool.bulletin.stop(order.key)
            self.spool.write_bulletin()

    def remove(self, order: EarlierOrder) -> None:
        """Forget an order that is over, and remove what it has left."""
        self.spool.remove_ended(order.key, order.job)
        del self.orders[order.key]
        for name in order.result_blobs:
            self.spool.adopt(name)
            self.spool.release(name)
        for name in order.argument_blobs:
            self.spool.release(name)

    def end(self, seconds: float) -> bool:
        """Cancel all jobs. If they are gone in time, remove the folder and return True."""
        if self._dialect and not end_jobs(self._dialect, seconds):
            return False
        self.spool.remove()
        return True

    # For a pool that takes the jobs over

    def can_be_taken_over(self) -> bool:
        if self.is_taken_over or self.spool.bulletin.is_closed or not self.is_readable:
            return False
        self._list_jobs()
        self._roster = load_roster(self.spool, self._live) if self._live else None
        return self._roster is not None

    def hand_on(self, shapes: Shapes, generation: int) -> list[PoolJob]:
        """Make the spool that of a new client. Give it the shapes of the jobs, and return the jobs."""
        assert self._roster
        spool, self.is_taken_over = self.spool, True
        labels = [order.label for order in self.orders.values() if order.label]
        needed = {name for label in labels for name in label.blobs}
        results = tuple(f"r{label.attempt}-" for label in labels)
        for name in spool.names_in("blobs"):
            if _VALUE.fullmatch(name) and name not in needed and not name.startswith(results):
                remove(spool.path / "blobs" / name)
        for name in spool.names_in("replies"):
            if not name.endswith(DRAFT):
                remove(spool.path / "replies" / name)
        spool.bulletin.generation = generation
        spool.write_bulletin()
        shapes.by_name.update(self._roster.shapes)
        return self._roster.jobs

    def _read_orders(self) -> None:
        # An order only moves from the first folder to the second, so none is missed.
        waiting = [name for name in self.spool.names_in("orders") if name != CLOSED and not name.endswith(DRAFT)]
        for key in waiting:
            with contextlib.suppress(FileNotFoundError):
                self.orders[key] = EarlierOrder(key, _label_in(self.spool.path / "orders" / key))
        for key, job in self.spool.takers().items():
            with contextlib.suppress(FileNotFoundError):
                label = _label_in(self.spool.path / "running" / f"{key}@{job}")
                self.orders[key] = EarlierOrder(key, label, job, is_taken=True)
        for order in self.orders.values():
            for name in order.argument_blobs:
                self.spool.adopt(name)

    def _read_end(self, order: EarlierOrder) -> None:
        try:
            content = unseal((self.spool.path / "ended" / order.key).read_bytes())
        except FileNotFoundError:
            order.is_over = time.monotonic() >= order.missed_at + self.file_wait
        except OSError:
            pass  # The file server may answer next time.
        else:
            order.kept, order.is_over = content and Kept.of(content), True
            order.job = order.job or self.spool.takers().get(order.key)

    def _read_progress(self, out: list[EarlierOrder], *, at_once: bool) -> None:
        jobs = {order.job for order in out if order.job}
        pause = max(_SHORTEST_BETWEEN_READINGS, len(jobs) / _READINGS_PER_SECOND)
        if time.monotonic() < self._read_at + pause and not at_once:
            return
        self._read_at = time.monotonic()
        for job in jobs:
            with contextlib.suppress(OSError):
                for key, kept in (unseal((self.spool.path / "progress" / job).read_bytes()) or {}).items():
                    if (order := self.orders.get(key)) and not order.is_over:
                        order.kept = Kept.of(kept)

    def _gone(self, taken: list[EarlierOrder]) -> list[EarlierOrder]:
        """Return the orders whose jobs are known to be gone."""
        has_listed, now, gone = self._list_jobs(), time.monotonic(), []
        for order in taken:
            if not order.job:  # It is in neither folder.
                is_gone = now > order.since + self.about.file_wait
            elif not self._dialect:
                is_gone = has_listed and self._silence(order) > _SILENT_AND_GONE
            else:
                listing = (self._live or {}).get(order.job)
                is_gone = self._listed_at > order.since and not listing
                is_running = has_listed and listing and listing.state is JobState.RUNNING
                if is_running and now > order.since + _SILENT_AND_GONE and self._silence(order) > _SILENT_AND_FROZEN:
                    self._cancel([order.job])
            if is_gone:
                order.missed_at = min(order.missed_at, now)
            if order.missed_at < math.inf:
                gone.append(order)
        return gone

    def _silence(self, order: EarlierOrder) -> float:
        """Return for how long the order's job has shown no progress that it should have."""
        times = [self._left_at]
        for path in f"progress/{order.job}", f"running/{order.key}@{order.job}":
            with contextlib.suppress(OSError):
                times.append((self.spool.path / path).stat().st_ctime)
        return time.time() - max(times)

    def _list_jobs(self) -> bool:
        """Ask the scheduler for the jobs, and return True, if that is due."""
        if (now := time.monotonic()) < self._asked_at + _LISTING_SECONDS:
            return False
        self._asked_at = now
        if self._dialect:
            try:
                self._live = self._dialect.live_jobs()
            except Refused as refusal:
                self.trouble = f"{self._dialect.name} cannot say whether their jobs live: {refusal}"
                return False
            self._listed_at, self.trouble = now, ""
        return True

    def _cancel(self, jobs: list[str]) -> None:
        if self._dialect and jobs and self.may_cancel:
            with contextlib.suppress(Refused):
                self._dialect.cancel(jobs)


def _label_in(order: Path) -> Label | None:
    with open(order, "rb") as file:
        try:
            _terms, sealed = pickle.load(file), pickle.load(file)
            return Label._make(unseal(sealed))
        except OSError:
            raise
        except Exception:  # A damaged pickle can raise anything.
            return None

"""This module follows the batches of earlier runs for a run that has the journal open."""

import collections
import functools
import os
import pickle
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from ...backends.common.pool.earlier import EarlierOrder, EarlierSpool, about_spool
from ...backends.common.pool.inheritance import Inheritance
from ...errors import JournalError
from ...system.event_log import log
from ...system.threads import Runnable
from ...work.intervals import IndexSet
from ...work.nodes import Node
from ..activity import Adopted, AdoptedTask
from ..database import Database, storable
from ..files.judge import Judge
from ..result_index import Key, Tags
from .claims import Claims, Match, Orphan
from .collecting import Harvest, Harvester
from .manifests import manifest_of
from .printed import Line

# A running task may look replaced only because the script has yet to ask for it, as after an insertion before it.
_TIME_TO_CLAIM = 10.0
_TIME_TO_STOP, _STOPPING_PAUSE = 20, 0.2


class Adoption:
    """An adoption has the spools of a journal's earlier runs, records what ends there, and says who must wait for what.

    During a run only the thread of lookups uses it, but for what says otherwise. `commit` has a function add rows, and
    waits until they are committed.
    """

    def __init__(self, database: Database, judge: Judge) -> None:
        self._database, self._judge, self._harvester = database, judge, Harvester(database, judge.recorder)
        self.commit: Callable[[Runnable], object] = self._commit_here
        self.on_harvest: Callable[[Harvest], object] = bool
        self.inheritance = Inheritance(database.path, database.run, self._known_spools(), self._register)
        self._runs = set(database.select("SELECT id, first_id FROM runs"))
        self._orphans: dict[EarlierOrder, tuple[EarlierSpool, Orphan]] = {}
        self._claims = Claims(functools.lru_cache(16)(self._recorded_keys))
        # By order: when the word of it that was last collected was given.
        self._collected: dict[EarlierOrder, float] = {}
        self._has_taken_back = False
        self._families: set[bytes] = set()
        # The ids of the results that were recorded during this run. Calls get those from `match` alone.
        self.late = IndexSet()
        # These are for any thread: a number that rises when a waiting call should ask again; the claimed tasks; their
        # output that is yet to be shown; and the tasks that the user has stopped.
        self.changes = 0
        self.adopted = Adopted((), "")
        self.output: collections.deque[Line] = collections.deque()
        self.to_stop: collections.deque[tuple[Node, IndexSet]] = collections.deque()

    @property
    def is_active(self) -> bool:
        """This says whether any call may have to wait, or may get a late result. Any thread may ask."""
        spools = self.inheritance.spools
        return bool(self.late or (spools and any(earlier.orders for earlier in spools)))

    def knows(self, family: bytes) -> bool:
        return family in self._families

    def running_names(self) -> set[str]:
        """Return the names of the tasks that jobs may still run."""
        manifests = [orphan.manifest for _, orphan in self._orphans.values() if orphan.manifest]
        return {storable(calls.numbers.name) for manifest in manifests for calls in manifest.calls}

    def refuse_other_versions(self) -> None:
        for earlier in self.inheritance.spools:
            if not earlier.is_readable and earlier.has_work:
                raise JournalError(
                    f"{self._database.path} has jobs or results of another version of farcall. Let that version "
                    "finish the run, or give them up with `farcall cancel`."
                )

    def begin(self) -> tuple[int, int]:
        """Record what has ended so far, before anything reads the journal's results.

        Return the number of new results, and that of the batches that still run.
        """
        harvests = self._collect()
        manifests = [orphan.manifest for _, orphan in self._orphans.values() if orphan.manifest]
        self._families = {calls.family for manifest in manifests for calls in manifest.calls}
        results = sum(len(ids) for _, harvest in harvests for ids in harvest.records)
        running = sum(order.is_taken for order in self._orphans)
        self._judge.folder.outlived_until_now = bool(running)
        return results, running

    def step(self) -> None:
        """Record what has ended since the last step, and stop what is replaced."""
        for orphan, harvest in self._collect():
            self.output += harvest.output
            self.on_harvest(harvest)
            for ids in harvest.records:
                self.late.add(ids.start, ids.stop)
                for call in orphan.calls:
                    if orphan.manifest and orphan.manifest.first_id + call.position in ids:
                        call.record = ids.start
            self.changes += bool(harvest.records)
        stopped = [self.to_stop.popleft() for _ in range(len(self.to_stop))]
        claimed = self._claims.claimed.items()
        unwanted = {
            call.orphan for (node, row), call in claimed for each, rows in stopped if each is node and row in rows
        }
        for order, (earlier, orphan) in self._orphans.items():
            is_due = time.monotonic() > max(orphan.challenged_at, self._claims.claimed_at) + _TIME_TO_CLAIM
            if orphan in unwanted or (is_due and orphan.is_replaced):
                self._stop(earlier, order, orphan, was_asked_for=orphan in unwanted)
            elif orphan.challenged and not orphan.is_replaced:
                orphan.challenged, orphan.challenged_at = set(), float("inf")
                self.changes += 1
        self.adopted = Adopted(list(self._adopted_tasks()), self._waiting_for())

    def match(self, node: Node, start: int, tags: Tags, missed: IndexSet) -> Match:
        """Match rows that have no result with the orphans. From now on this run decides what starts."""
        if not self._has_taken_back:
            self._has_taken_back = True
            for earlier in self.inheritance.spools:
                earlier.take_back_waiting()
            self._take_stock()
        match = self._claims.match(node, start, tags, missed, time.monotonic())
        if match.waiting and node.options.concurrencies:  # They count against those before any other task starts.
            self.adopted = self.adopted._replace(tasks=list(self._adopted_tasks()))
        return match

    def stop_task(self, label: str) -> bool:
        """Stop the batch that has the task with this label, and say whether there is one."""
        for order, (earlier, orphan) in self._orphans.items():
            groups = orphan.manifest.calls if orphan.manifest else ()
            if any(calls.label(position) == label for calls in groups for position in calls.positions):
                earlier.stop(order)
                self._collect()
                return True
        return False

    def close(self, *, stops_all: bool) -> bool:
        """End the spools in which nothing is left, or all. Return whether any is left. No other thread may write."""
        self.commit = self._commit_here
        self._collect(is_last=stops_all)
        if stops_all:
            self._stop_all()
        for earlier in self.inheritance.spools:
            if not earlier.orders or stops_all:
                earlier.end(_TIME_TO_STOP)
        gone = [os.fsencode(path) for path in self._known_spools() if not about_spool(path, self._database.path)]
        for path in gone:
            self.commit(functools.partial(self._database.change, "DELETE FROM spools WHERE path = ?", path))
        return bool(self._known_spools())

    def _collect(self, *, is_last: bool = False) -> list[tuple[Orphan, Harvest]]:
        """Record all that is new, and then forget the orders that are over."""
        for earlier in self.inheritance.spools:
            earlier.refresh()
        self._take_stock()
        harvests: list[tuple[Orphan, Harvest]] = []
        new = [order for order in self._orphans if order.kept and (is_last or order.is_over or self._is_new(order))]

        def write() -> None:
            for order in new:
                earlier, orphan = self._orphans[order]
                if orphan.manifest:
                    harvest = self._harvester.collect(earlier, order, orphan.manifest, is_last=is_last or order.is_over)
                    harvests.append((orphan, harvest))

        if new:
            self.commit(write)
            self._harvester.after_commit()
        for order, (earlier, orphan) in list(self._orphans.items()):
            was_open = orphan.open
            if order.is_over:
                self._remove(earlier, order)
                orphan.open = range(0)
                del self._orphans[order]
            elif order.kept:
                self._collected[order] = order.kept.seen
                if outcome := order.kept.report.outcome:
                    orphan.open = range(outcome.ended, outcome.kept)
            self.changes += orphan.open != was_open
        return harvests

    def _remove(self, earlier: EarlierSpool, order: EarlierOrder) -> None:
        earlier.remove(order)

    def _is_new(self, order: EarlierOrder) -> bool:
        return order.kept is not None and order.kept.seen != self._collected.get(order)

    def _take_stock(self) -> None:
        """Have an orphan for each order that the spools have."""
        known, self._orphans = self._orphans, {}
        for earlier in self.inheritance.spools:
            for order in earlier.orders.values():
                if order not in known:
                    manifest = manifest_of(order)
                    orphan = Orphan(manifest if manifest and manifest.of_run[:2] in self._runs else None)
                    known[order] = earlier, orphan
                    self._claims.add(orphan)
                self._orphans[order] = known.pop(order)
        for _, taken_back in known.values():
            taken_back.open = range(0)

    def _stop(self, earlier: EarlierSpool, order: EarlierOrder, orphan: Orphan, *, was_asked_for: bool) -> None:
        if not order.is_stopping and not was_asked_for and orphan.manifest:
            position = min(call.position for call in orphan.challenged if call.is_contested)
            label = orphan.manifest.at(position).label(position)
            log.warning(
                "%s of an earlier run is stopped, because this run does not ask for it, and may replace it",
                label,
            )
        earlier.stop(order)

    def _stop_all(self) -> None:
        for order, (earlier, _) in self._orphans.items():
            earlier.stop(order)
        for earlier in self.inheritance.spools:
            earlier.take_back_waiting()
        deadline = time.monotonic() + _TIME_TO_STOP
        while self._orphans and time.monotonic() < deadline:
            time.sleep(_STOPPING_PAUSE)
            self._collect()

    def _adopted_tasks(self) -> Iterator[AdoptedTask]:
        for order, (_, orphan) in self._orphans.items():
            position = max(orphan.open.start, order.kept.report.row if order.kept else 0)
            for call in orphan.calls[position : position + 1]:
                if call.claimant:
                    yield AdoptedTask(*call.claimant, *order.whereabouts())

    def _waiting_for(self) -> str:
        if trouble := next((each.trouble for each in self.inheritance.spools if each.trouble and each.orders), ""):
            return f"waiting for the tasks of an earlier run. {trouble}"
        stopping = (order.job for order in self._orphans if order.is_stopping)
        return next((f"waiting for job {job} to stop a task of an earlier run" for job in stopping), "")

    def _recorded_keys(self, family: bytes, first_id: int) -> set[Key]:
        query = "SELECT id FROM calls WHERE family = ? AND id >= ? AND id < ?"
        rows = self._database.select(query, family, first_id, self._database.first_new_id)
        records = filter(None, (self._database.load(record) for (record,) in rows))
        return {key for record in records for key in zip(*pickle.loads(record.tags), strict=True)}

    def _known_spools(self) -> list[Path]:
        return [Path(os.fsdecode(path)) for (path,) in self._database.select("SELECT path FROM spools")]

    def _register(self, spool: Path) -> None:
        self.commit(functools.partial(self._database.put, "spools", os.fsencode(spool)))

    def _commit_here(self, write: Runnable) -> None:
        write()
        self._judge.save_contents()
        self._database.commit_rows()

"""One executor's plugin in a Dask scheduler. It ends, and takes all of the run with it, when its client goes.

Dask queues and places the batches. The plugin adds what a client cannot do from outside: it stops Dask from
running a lost batch again, tells why it was lost, counts CPUs and memory as resources, passes on reports, and
shows adaptive clusters the backlog.
"""

import asyncio
import collections
import contextlib
import functools
import math
import time
from collections.abc import Mapping, Sequence
from typing import Any

from . import internals
from .members import ROUND_SECONDS, DaskMember, Members

# Keys are (BATCH, session, attempt) and (BLOB, token, part).
BATCH, BLOB = "farcall-batch", "farcall-blob"
# Without a span of its own, each batch that finds the cluster idle gets a new one, which Dask keeps for good.
SPAN = "farcall"
# The annotation with a batch's `avoid`, `duration` and `takes_slot`.
WISHES = "farcall"
# Dask's names for the totals that farcall finds out itself. All executors on a cluster share them.
IMPLIED = {"CPU": "farcall-CPU", "memory": "farcall-memory", "GPU": "farcall-GPU"}

_POLL_SECONDS = 0.25
_JOINING_SECONDS = 2
_LEAVING_SECONDS = 20
_ACTIVITY_SECONDS = 5
# Beyond this, workers wait with their reports, unless the client has not come for them in `_CLIENT_SECONDS`.
_MOST_REPORT_BYTES = 32 << 20
_CLIENT_SECONDS = 30
_TRIES = 3
_NOWHERE = frozenset({"farcall-nowhere"})


def plugin(*args: Any) -> Any:
    """Make the plugin. Its class is made here, so that it derives from the scheduler's own version of Dask."""
    from distributed import SchedulerPlugin

    return type("FarcallSession", (SchedulerSide, SchedulerPlugin), {})(*args)


def sessions(plugins: Mapping[str, Any]) -> list[Any]:
    """Return the plugins of all farcall executors among these, whichever version of farcall each comes from."""
    return [found for found in plugins.values() if hasattr(found, "farcall_run")]


class SchedulerSide:
    """The body of the plugin. The client and the workers reach its `_on_*` methods through one handler of the
    scheduler.
    """

    def __init__(self, run: str, name: str, client: str, worker_plugin: bytes, patience: float) -> None:
        self.farcall_run, self.name = run, name
        self._client, self._worker_plugin, self._patience = client, worker_plugin, patience
        self._members_changed = True
        # In the order in which they reached their workers.
        self._batches: dict[Any, None] = {}
        # Attempt -> the keys that it made, until the client shows that it has learnt of them.
        self._made: dict[str, Sequence[Any]] = {}
        # What the next poll takes: "reports", "answers", "lost" and "warnings".
        self._news: dict[str, list[Any]] = collections.defaultdict(list)
        self._has_news = asyncio.Event()
        self._report_bytes, self._polled_at = 0, time.monotonic()
        # Batches that Dask has just taken off a worker, and whether they were unfinished.
        self._dropped: dict[Any, bool] = {}
        self._backlog, self._backlog_seconds = 0, 0.0
        self._request: Mapping[str, float] = {}
        self._ending: asyncio.Future[None] | None = None

    async def start(self, scheduler: Any) -> None:
        internals.check_scheduler(scheduler)
        self._scheduler = scheduler
        self._members = Members(scheduler, self.name, self._patience, functools.partial(self._post, "warnings"))
        for earlier in sessions(scheduler.plugins):
            if earlier.farcall_run == self.farcall_run:
                earlier.end()  # The scheduler may not have noticed yet that its connection broke.
        scheduler.handlers[self.name] = self._handle
        internals.raise_adaptive_target(scheduler, functools.partial(_wanted_by_all, scheduler.plugins))
        scheduler.worker_plugins[self.name] = self._worker_plugin
        invitation = {"op": "plugin-add", "plugin": self._worker_plugin, "name": self.name}
        self._invitations = {
            address: asyncio.create_task(internals.tell_worker(scheduler, address, **invitation))
            for address in scheduler.workers
        }
        self._watching = asyncio.create_task(self._watch())

    async def close(self) -> None:
        self._watching.cancel()

    def transition(self, key: Any, start: str, finish: str, *args: Any, **kwargs: Any) -> None:
        """Follow the states of this session's batches. One that Dask would run again is restricted to no worker."""
        if type(key) is not tuple or key[:2] != (BATCH, self.name):
            return
        task = self._scheduler.tasks.get(key)
        if finish == "forgotten":
            self._batches.pop(task, None)
        elif start in ("processing", "memory") and finish == "released" and task.who_wants:
            internals.restrict(task, set(_NOWHERE))
            self._dropped[task] = start == "processing"
            self._has_news.set()
        else:
            if finish == "waiting":
                internals.spare_from_blame(task)
                self._steer(task)
            elif finish == "processing":
                self._batches.pop(task, None)
            self._batches[task] = None

    def log_event(self, topic: str, msg: Any) -> None:
        member = self._members.all.get(topic)
        if member and isinstance(msg, dict) and msg.get("action") == "worker-status-change":
            member.retiring = msg["status"] in ("closing", "closing_gracefully")

    def remove_worker(self, scheduler: Any, worker: str, **kwargs: Any) -> None:
        """Tell the client of the batches that a worker took with it, and whether each had begun."""
        if member := self._members.remove(worker):
            self._refresh()
            loss, threads = member.departure(), member.threads
            for task in [task for task in self._batches if task in self._dropped]:
                unfinished = self._dropped.pop(task)
                # Batches start in the order in which they came, so only the first few were running.
                running = unfinished and threads > 0
                if unfinished:
                    threads -= 1
                self._lose(task.key[2], worker, loss if running else {**loss, "lifetime": None, "blameless": True})

    def remove_client(self, scheduler: Any, client: str) -> None:
        if client == self._client:
            self.end()

    def end(self) -> "asyncio.Future[None]":
        self._ending = self._ending or asyncio.ensure_future(self._clean_up())
        return self._ending

    def workers_wanted(self, target_seconds: float) -> int:
        """Return how many workers this session could use. Dask itself sees only a window of farcall's batches."""
        batches = list(filter(_takes_slot, self._batches)) or list(self._batches)[:1]
        running = [task.processing_on.executing.get(task, 0) for task in batches if task.processing_on]
        # Until a first task ends, the client has no idea how long they take.
        longest = max(running, default=0)
        seconds = max(self._backlog_seconds, self._backlog * longest) + len(batches) * longest
        slots = min(self._backlog + len(batches), max(1, math.ceil(seconds / target_seconds)))
        fits = [self._fit(self._scheduler.workers[address]) for address in self._members.ready]
        needed = math.ceil(slots / max(1, *fits)) if fits else min(1, slots)
        unusable = len(self._members.all) - len(fits)
        return needed + unusable if needed else 0

    async def _handle(self, action: str, arguments: dict[str, Any]) -> Any:
        """Call an `_on_*` method.

        Dask answers None for a handler that is gone, and so does this once the session ends.
        """
        if self._ending:
            return None
        answer = getattr(self, f"_on_{action}")(**arguments)
        return {"value": await answer if asyncio.iscoroutine(answer) else answer}

    # From the client

    async def _on_welcome(self) -> list[str]:
        """Give the present workers time to join, and return the errors if none could."""
        if not self._invitations:
            return []
        done, waiting = await asyncio.wait(self._invitations.values(), timeout=_JOINING_SECONDS)
        if waiting or self._members.all:
            return []
        answers = [invitation.result() for invitation in done]
        errors = [answer.get("exception_text") if isinstance(answer, dict) else answer for answer in answers]
        return [str(error) for error in errors if error]

    async def _on_poll(self, batches: int, seconds: float, request: Mapping[str, float]) -> dict[str, Any]:
        """Take the client's backlog, and return the news for it, after a short wait if there is none."""
        self._backlog, self._backlog_seconds, self._request = batches, seconds, request
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._has_news.wait(), 0 if self._members_changed else _POLL_SECONDS)
        self._even_out()
        internals.trim_span(self._scheduler, SPAN)
        while self._dropped:
            task, _ = self._dropped.popitem()
            self._lose(task.key[2], "", {"message": "Dask dropped the batch", "blameless": True})
        news, self._news = dict(self._news), collections.defaultdict(list)
        if self._members_changed:
            news["workers"] = [(address, one.threads, one.offer) for address, one in self._members.ready.items()]
        self._has_news.clear()
        self._members_changed, self._report_bytes, self._polled_at = False, 0, time.monotonic()
        return news

    async def _on_store(self, key: Any, data: Any) -> bool:
        """Put a part on the emptiest worker, waiting for one to come."""
        scheduler, failures = self._scheduler, 0

        async def is_frozen() -> bool:
            return not self._members.worth_asking([address])

        async def store() -> bool:
            await internals.store(scheduler, key, data, address, self._client)
            if self._ending:
                scheduler.remove_client(self._client)
            return True

        while not self._ending and failures < _TRIES:
            if workers := [worker for worker in scheduler.running if worker.address in self._members.ready]:
                address = min(workers, key=lambda worker: worker.nbytes).address
                with contextlib.suppress(OSError, KeyError):
                    # A frozen worker takes the part when it wakes, and Dask frees only what it knows of.
                    if await internals.unless(asyncio.shield(store()), is_frozen):
                        return True
                failures += 1
            await asyncio.sleep(0.1)
        return False

    async def _on_fetch(self, key: Any) -> Any:
        async def locate() -> list[str]:
            return self._on_locate([key])[0]

        for _ in range(_TRIES):  # A retiring worker hands its parts on, so they may have moved.
            if (data := await internals.read_part(self._scheduler, key, await locate(), locate)) is not None:
                return data
        return None

    def _on_drop(self, attempt: str) -> None:
        self._on_release([(BATCH, self.name, attempt), *self._made.pop(attempt, ())])

    def _on_miss(self, attempt: str) -> None:
        """Report a batch as lost.

        That queues behind the checkpoint and the answer that a leaving worker may have sent.
        """
        message = "Dask dropped the batch, as it does when a cluster is restarted"
        self._lose(attempt, "", {"message": message, "blameless": True})

    def _on_accept(self, attempt: str) -> None:
        self._made.pop(attempt, None)

    def _on_release(self, keys: Sequence[Any]) -> None:
        internals.release(self._scheduler, keys, self._client)

    async def _on_close(self) -> None:
        await self.end()

    # From the workers

    def _on_join(self, address: str, offer: dict[str, float], added: dict[str, float], process: Sequence[Any]) -> None:
        if worker := self._scheduler.workers.get(address):
            internals.set_resources(self._scheduler, address, added)
            self._members.all[address] = DaskMember(worker.nthreads, offer, process)
            self._refresh()

    def _on_refuse(self, address: str, reason: str) -> None:
        self._post("warnings", f"Dask worker {address} cannot be used: {reason}")

    def _on_limit(self, address: str, seconds_left: float, lifetime: float) -> None:
        if member := self._members.all.get(address):
            member.ends_at, member.lifetime = time.monotonic() + seconds_left, lifetime

    def _on_leave(self, address: str) -> None:
        if member := self._members.all.get(address):
            member.leaving = True
            self._refresh()

    async def _on_report(self, attempt: str, data: bytes) -> bool:
        """Queue a report for the client, and return whether there was room."""
        while self._report_bytes > _MOST_REPORT_BYTES:
            if self._ending or time.monotonic() > self._polled_at + _CLIENT_SECONDS:
                return False
            await asyncio.sleep(0.01)
        self._report_bytes += len(data)
        self._post("reports", (attempt, data))
        return True

    def _on_answer(self, attempt: str, outcome: dict[str, Any]) -> None:
        """Pass on the outcome of a batch, since Dask takes no result from a worker that is closing."""
        self._post("answers", (attempt, outcome))

    def _on_locate(self, keys: Sequence[Any]) -> list[list[str]]:
        holders = self._scheduler.get_who_has(keys=keys)
        return [self._members.worth_asking(holders[key]) for key in keys]

    def _on_hold(self, attempt: str, address: str, sizes: Sequence[tuple[Any, int]]) -> None:
        """Make the client the owner of the parts that a batch has left on its worker."""
        if address in self._scheduler.workers:
            internals.adopt(self._scheduler, dict(sizes), [address], self._client)
            self._made[attempt] = [key for key, _ in sizes]
            if (BATCH, self.name, attempt) not in self._scheduler.tasks:
                self._on_drop(attempt)

    # Placement

    async def _watch(self) -> None:
        """Look after the workers until the session ends, also while its client is stopped."""
        shown_at = -math.inf
        while True:
            self._members.listen()
            self._refresh()
            self._take_from_the_silent()
            # An idle scheduler shuts down, and the results on its workers would go with it.
            if time.monotonic() > shown_at + min(_ACTIVITY_SECONDS, (self._scheduler.idle_timeout or math.inf) / 4):
                shown_at = time.monotonic()
                internals.show_activity(self._scheduler, ("farcall-open", self.name), self._client)
            await asyncio.sleep(ROUND_SECONDS)

    def _refresh(self) -> None:
        """Steer and place the batches again if the workers that take work have changed."""
        before = self._members.ready
        if self._members.refresh():
            self._members_changed = True
            self._has_news.set()
            steered = [task for task in self._batches if self._steer(task)]
            waits = any(task.state == "no-worker" for task in steered)
            for address in list(self._members.ready) if waits else self._members.ready.keys() - before.keys():
                internals.place_waiting(self._scheduler, address, self.name)

    def _steer(self, task: Any) -> bool:
        """Keep a batch to the workers that meet its wishes. If none does, any may take it and hand it back."""
        wishes = (task.annotations or {}).get(WISHES)
        if not wishes or task.worker_restrictions == _NOWHERE:
            return False
        able = self._members.meeting(task.resource_restrictions) - set(wishes["avoid"])
        lasting = {address for address in able if self._members.ready[address].seconds_left >= wishes["duration"]}
        if not wishes["slot"] and not task.processing_on:
            lasting = self._least_busy(lasting) or lasting
        internals.restrict(task, lasting or able or None)
        return True

    def _least_busy(self, addresses: set[str]) -> set[str]:
        """Return the worker for a batch that takes no slot, if one has a thread free with which to start it.

        Dask does not count the tasks that have left their threads, and would give them all to one worker.
        """
        workers = filter(None, map(self._scheduler.workers.get, addresses))
        free = [worker for worker in workers if _has_room(worker, {IMPLIED["CPU"]: 1})]
        return {min(free, key=lambda worker: len(worker.processing) / worker.nthreads).address} if free else set()

    def _take_from_the_silent(self) -> None:
        """Take batches from silent workers, if another worker can run them. One that runs on a merely busy worker
        stays.
        """
        threads = {address: member.threads for address, member in self._members.all.items() if member.inquiry}
        if not threads:
            return
        for task in list(self._batches):
            worker = task.processing_on or next(iter(task.who_has or ()), None)
            if worker and (address := worker.address) in threads:
                if task.processing_on:
                    threads[address] -= 1
                member = self._members.all[address]
                if (member.frozen or threads[address] < 0) and self._members.meeting(task.resource_restrictions):
                    text = f"the Dask worker has not answered for {member.silent_for:.0f} s"
                    self._lose(task.key[2], address, {"message": text, "blameless": True})
                    self._on_drop(task.key[2])

    def _even_out(self) -> None:
        """Move waiting batches to where they fit now. Dask's own stealing counts only threads."""
        free = [worker for worker in self._scheduler.idle.values() if worker.address in self._members.ready]
        placed = [task for task in self._batches if task.processing_on]
        if not free or not internals.can_move(self._scheduler, placed):
            return
        for task in sorted(placed, key=lambda task: task.priority, reverse=True):
            victim, request, allowed = task.processing_on, task.resource_restrictions, task.worker_restrictions
            if task in victim.executing or _has_room(victim, dict.fromkeys(request, 0)):
                continue
            thieves = (worker for worker in free if not allowed or worker.address in allowed)
            if thief := next((worker for worker in thieves if _has_room(worker, request)), None):
                internals.move(self._scheduler, task, thief)
                free.remove(thief)

    def _fit(self, worker: Any) -> int:
        """Return how many batches like the latest fit on a worker."""
        fits = [worker.resources.get(name, 0) // amount for name, amount in self._request.items() if amount]
        return int(min([worker.nthreads, *fits]))

    def _lose(self, attempt: str, worker: str, loss: Mapping[str, Any]) -> None:
        self._post("lost", (attempt, {**loss, "worker": worker}))

    def _post(self, kind: str, item: Any) -> None:
        self._news[kind].append(item)
        self._has_news.set()

    async def _clean_up(self) -> None:
        """Remove all that the session has added to the scheduler and its workers."""
        scheduler = self._scheduler
        self._watching.cancel()
        if client := scheduler.clients.get(self._client):
            self._on_release([task.key for task in client.wants_what])
        scheduler.worker_plugins.pop(self.name, None)
        members = {address: self._members.remove(address) for address in list(self._members.all)}
        self._members.refresh()
        # They go on after the session has ended, for the workers that are silent now.
        self._dismissals = {address: asyncio.create_task(self._dismiss(address)) for address in scheduler.workers}
        if awaited := [self._dismissals[address] for address, one in members.items() if one and not one.inquiry]:
            await asyncio.wait(awaited, timeout=_LEAVING_SECONDS)
        scheduler.handlers.pop(self.name, None)
        scheduler.plugins.pop(self.name, None)
        self._worker_plugin = b""  # Dask's cache of handler signatures keeps this object.
        self._news.clear()
        last = not any(name.startswith("farcall-session-") for name in scheduler.handlers)
        internals.drop_resources(scheduler, [self.name, *IMPLIED.values()] if last else [self.name])
        if last:
            internals.restore_adaptive_target(scheduler)

    async def _dismiss(self, address: str) -> None:
        if invitation := self._invitations.get(address):
            await invitation
        await internals.tell_worker(self._scheduler, address, op="plugin-remove", name=self.name)


def _wanted_by_all(plugins: Mapping[str, Any], target_seconds: float) -> int:
    return sum(session.workers_wanted(target_seconds) for session in sessions(plugins))


def _takes_slot(task: Any) -> bool:
    return bool((task.annotations or {}).get(WISHES, {}).get("slot", True))


def _has_room(worker: Any, request: Mapping[str, float]) -> bool:
    used, total = worker.used_resources, worker.resources
    return all(name in total and used[name] + amount <= total[name] for name, amount in request.items())

"""One executor's plugin in a Dask scheduler. It ends, and takes all of the run with it, when its client goes.

Dask queues and places the batches. The plugin adds what a client cannot do from outside: it stops Dask from
running a lost batch again, counts CPUs and memory as resources, and shows adaptive clusters the backlog.
"""

import asyncio
import contextlib
import math
from collections.abc import Mapping, Sequence
from typing import Any

# Keys are (BATCH, session, attempt) and (BLOB, token, part).
BATCH, BLOB = "farcall-batch", "farcall-blob"
# Without a span of its own, each batch that finds the cluster idle gets a new one, which Dask keeps for good.
SPAN = "farcall"
# Dask's names for the resources that every worker has. All executors on a cluster share them.
IMPLIED = {"CPU": "farcall-CPU", "memory": "farcall-memory"}

_POLL_SECONDS = 0.25
_JOINING_SECONDS = 2
_LEAVING_SECONDS = 20
_MOST_REPORTS = 1000
_NOWHERE = "farcall-nowhere"


def plugin(*args: Any) -> Any:
    from distributed import SchedulerPlugin

    return type("FarcallSession", (SchedulerSide, SchedulerPlugin), {})(*args)


def sessions(plugins: Mapping[str, Any]) -> list[Any]:
    return [found for found in plugins.values() if hasattr(found, "farcall_run")]


class SchedulerSide:
    """The plugin. The client and the workers reach its `_on_*` methods through one handler of the scheduler."""

    def __init__(self, run: str, name: str, client: str, worker_plugin: bytes) -> None:
        self.farcall_run, self.name = run, name
        self._client, self._worker_plugin = client, worker_plugin
        # Address -> name, threads and resources, of each worker that is ready for batches.
        self._members: dict[str, tuple[str, int, dict[str, float]]] = {}
        self._members_changed = True
        # In the order in which they reached their workers.
        self._batches: dict[Any, None] = {}
        # Attempt -> the keys that it made, until the client shows that it has learnt of them.
        self._made: dict[str, Sequence[Any]] = {}
        self._reports: list[tuple[str, bytes]] = []
        # Attempt -> the worker that it was lost with, and whether it was running there.
        self._lost: dict[str, tuple[str, bool]] = {}
        self._news = asyncio.Event()
        self._backlog, self._backlog_seconds = 0, 0.0
        self._request: Mapping[str, float] = {}
        self._ending: asyncio.Future[None] | None = None

    async def start(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        for earlier in sessions(scheduler.plugins):
            if earlier.farcall_run == self.farcall_run:
                earlier.end()  # The scheduler may not have noticed yet that its connection broke.
        scheduler.handlers[self.name] = self._handle
        if "adaptive_target" not in vars(scheduler):
            scheduler.adaptive_target = scheduler.handlers["adaptive_target"] = _AdaptiveTarget(scheduler)
        scheduler.worker_plugins[self.name] = self._worker_plugin
        self._joining = self._broadcast(op="plugin-add", plugin=self._worker_plugin, name=self.name)

    def transition(self, key: Any, start: str, finish: str, *args: Any, **kwargs: Any) -> None:
        if type(key) is not tuple or key[:2] != (BATCH, self.name):
            return
        task = self._scheduler.tasks[key]
        if finish == "forgotten":
            self._batches.pop(task, None)
        elif start in ("processing", "memory") and finish == "released" and task.who_wants:
            task.worker_restrictions, task.loose_restrictions = {_NOWHERE}, False
            self._lost[key[2]] = "", start == "processing"
            self._news.set()
        else:
            if finish == "processing":
                self._batches.pop(task, None)
            self._batches[task] = None

    def remove_worker(self, scheduler: Any, worker: str, **kwargs: Any) -> None:
        if member := self._members.pop(worker, None):
            self._members_changed = True
            self._news.set()
            threads = member[1]
            for attempt in [task.key[2] for task in self._batches]:
                where, placed = self._lost.get(attempt, (worker, False))
                if not where:
                    self._lost[attempt] = worker, placed and threads > 0
                    threads -= placed

    def remove_client(self, scheduler: Any, client: str) -> None:
        if client == self._client:
            self.end()

    def end(self) -> "asyncio.Future[None]":
        self._ending = self._ending or asyncio.ensure_future(self._clean_up())
        return self._ending

    def workers_wanted(self, target_seconds: float) -> int:
        running = [task.processing_on.executing.get(task, 0) for task in self._batches if task.processing_on]
        # Until a first task ends, the client has no idea how long they take.
        longest = max(running, default=0)
        seconds = max(self._backlog_seconds, self._backlog * longest) + len(self._batches) * longest
        slots = min(self._backlog + len(self._batches), max(1, math.ceil(seconds / target_seconds)))
        fits = [self._fit(self._scheduler.workers[address]) for address in self._members]
        return math.ceil(slots / max([1, *fits])) if self._members else min(1, slots)

    async def _handle(self, action: str, arguments: dict[str, Any]) -> Any:
        """Dask answers None for a handler that is gone, and so does this once the session ends."""
        if self._ending:
            return None
        answer = getattr(self, f"_on_{action}")(**arguments)
        return {"value": await answer if asyncio.iscoroutine(answer) else answer}

    async def _on_welcome(self) -> list[str]:
        """Give the present workers time to join, and return the errors if none could."""
        await asyncio.wait([self._joining], timeout=_JOINING_SECONDS)
        answers = self._joining.result().values() if self._joining.done() and not self._members else ()
        errors = [answer.get("exception_text") if isinstance(answer, dict) else answer for answer in answers]
        return [str(error) for error in errors if error and not isinstance(error, OSError)]

    async def _on_poll(self, batches: int, seconds: float, request: Mapping[str, float]) -> dict[str, Any]:
        self._backlog, self._backlog_seconds, self._request = batches, seconds, request
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._news.wait(), 0 if self._members_changed else _POLL_SECONDS)
        self._news.clear()
        self._even_out()
        self._trim_span()
        members = list(self._members.values()) if self._members_changed else None
        news = {"reports": self._reports, "lost": self._lost, "workers": members}
        self._reports, self._lost, self._members_changed = [], {}, False
        return news

    def _on_join(self, address: str, offer: dict[str, float], added: dict[str, float]) -> None:
        scheduler = self._scheduler
        if worker := scheduler.workers.get(address):
            for name, amount in added.items():
                worker.resources[name] = scheduler.resources.setdefault(name, {})[address] = amount
                worker.used_resources.setdefault(name, 0)
            self._members[address] = address, worker.nthreads, offer
            self._members_changed = True
            self._news.set()
            scheduler.transitions(scheduler.bulk_schedule_unrunnable_after_adding_worker(worker), self.name)

    def _on_report(self, attempt: str, data: bytes) -> None:
        if len(self._reports) < _MOST_REPORTS:
            self._reports.append((attempt, data))
            self._news.set()

    async def _on_store(self, key: Any, data: Any) -> bool:
        """Put a part on the emptiest worker, waiting for one to come."""
        scheduler, failures = self._scheduler, 0
        while not self._ending and failures < 3:
            if workers := [worker for worker in scheduler.running if worker.address in self._members]:
                address = min(workers, key=lambda worker: worker.nbytes).address
                try:
                    await scheduler.scatter({key: data}, [address], self._client)
                except (OSError, KeyError):
                    failures += 1
                else:
                    if self._ending:
                        scheduler.remove_client(self._client)
                    return True
            await asyncio.sleep(0.1)
        return False

    def _on_hold(self, attempt: str, address: str, sizes: Sequence[tuple[Any, int]]) -> None:
        """Make the client the owner of the parts that a batch has left on its worker."""
        scheduler, nbytes = self._scheduler, dict(sizes)
        if address in scheduler.workers:
            scheduler.update_data(who_has={key: [address] for key in nbytes}, nbytes=nbytes, client=self._client)
            self._made[attempt] = list(nbytes)
            if (BATCH, self.name, attempt) not in scheduler.tasks:
                self._on_drop(attempt)

    def _on_drop(self, attempt: str) -> None:
        self._on_release([(BATCH, self.name, attempt), *self._made.pop(attempt, ())])

    def _on_accept(self, attempt: str) -> None:
        self._made.pop(attempt, None)

    def _on_release(self, keys: Sequence[Any]) -> None:
        if self._client in self._scheduler.clients:
            self._scheduler.client_releases_keys(keys, self._client)

    async def _on_close(self) -> None:
        await self.end()

    def _fit(self, worker: Any) -> int:
        fits = [worker.resources.get(name, 0) // amount for name, amount in self._request.items() if amount]
        return int(min([worker.nthreads, *fits]))

    def _even_out(self) -> None:
        """Move waiting batches to where they fit now. Dask's own stealing counts only threads."""
        stealing = self._scheduler.extensions.get("stealing")
        free = [worker for worker in self._scheduler.idle.values() if worker.address in self._members]
        if not stealing or not free or stealing.in_flight:
            return
        placed = [task for task in self._batches if task.processing_on]
        for task in sorted(placed, key=lambda task: task.priority, reverse=True):
            victim, request = task.processing_on, task.resource_restrictions
            if task in victim.executing or _has_room(victim, dict.fromkeys(request, 0)):
                continue
            if thief := next((worker for worker in free if _has_room(worker, request)), None):
                stealing.move_task_request(task, victim, thief)
                free.remove(thief)

    def _trim_span(self) -> None:
        """A span gains a note for each batch, and a group each time that the batches ran out."""
        extension = self._scheduler.extensions.get("spans")
        if span := extension and extension.spans.get(SPAN):
            span.groups -= set(sorted(span.groups, key=lambda group: (not group.done, group.stop))[:-1])
            span._metadata = None

    def _broadcast(self, **message: Any) -> "asyncio.Task[dict[str, Any]]":
        return asyncio.create_task(self._scheduler.broadcast(msg=message, on_error="return"))

    async def _clean_up(self) -> None:
        scheduler = self._scheduler
        if client := scheduler.clients.get(self._client):
            self._on_release([task.key for task in client.wants_what])
        scheduler.worker_plugins.pop(self.name, None)
        await asyncio.wait([self._broadcast(op="plugin-remove", name=self.name)], timeout=_LEAVING_SECONDS)
        scheduler.handlers.pop(self.name, None)
        scheduler.plugins.pop(self.name, None)
        self._worker_plugin, self._reports = b"", []  # Dask's cache of handler signatures keeps this object.
        last = not any(name.startswith("farcall-session-") for name in scheduler.handlers)
        for name in [self.name, *IMPLIED.values()] if last else [self.name]:
            scheduler.resources.pop(name, None)
            for worker in scheduler.workers.values():
                worker.resources.pop(name, None)
                worker.used_resources.pop(name, None)
        if last and hasattr(vars(scheduler).get("adaptive_target"), "farcall_original"):
            del scheduler.adaptive_target
            scheduler.handlers["adaptive_target"] = scheduler.adaptive_target


class _AdaptiveTarget:
    """Dask sizes a cluster by the tasks that it sees, and it sees only a window of farcall's."""

    __name__ = "adaptive_target"

    def __init__(self, scheduler: Any) -> None:
        self.farcall_original, self._plugins = scheduler.adaptive_target, scheduler.plugins

    def __call__(self, target_duration: Any = None) -> int:
        import dask.config
        from dask.utils import parse_timedelta

        seconds = parse_timedelta(target_duration or dask.config.get("distributed.adaptive.target-duration"))
        wanted: int = sum(session.workers_wanted(seconds) for session in sessions(self._plugins))
        return max(wanted, int(self.farcall_original(target_duration)))


def _has_room(worker: Any, request: Mapping[str, float]) -> bool:
    used, total = worker.used_resources, worker.resources
    return all(name in total and used[name] + amount <= total[name] for name, amount in request.items())

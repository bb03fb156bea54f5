"""The workers that have joined an executor, as the scheduler sees them: which answer, and which are about to go."""

import asyncio
import dataclasses
import math
import socket
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from . import internals

ROUND_SECONDS = 0.25
# Longer rounds mean that the scheduler itself stood still, which says nothing about the workers.
_LONGEST_ROUND = 1.0
_ASKING_SECONDS = 5
# A silent worker is frozen once its process has not been seen to run so many times in a row.
_MOST_FAILED_CHECKS = 3
_ALIVE = "running", "sleeping"
# A worker that goes this close to its time limit went for that reason.
_NEAR_THE_LIMIT = 5
# Below any request.
_CLOSED = -1


@dataclasses.dataclass
class DaskMember:
    """A Dask worker whose plugin has joined this session."""

    threads: int
    offer: Mapping[str, float]
    # Its host's name, its process id and when that process began.
    process: Sequence[Any]
    # Its time limit, by the scheduler's clock.
    ends_at: float = math.inf
    lifetime: float = math.inf
    # Dask has begun to retire or close it, which may yet be called off; and it has said itself that it is going.
    retiring: bool = False
    leaving: bool = False
    last_seen: float = 0
    silent_for: float = 0
    # Looks into its silence, for as long as that lasts.
    inquiry: "asyncio.Task[None] | None" = None
    # It is silent, and nobody can tell that its process still runs.
    frozen: bool = False

    @property
    def seconds_left(self) -> float:
        return self.ends_at - time.monotonic()

    @property
    def takes_work(self) -> bool:
        return not (self.inquiry or self.leaving or self.seconds_left <= 0)

    def departure(self) -> dict[str, Any]:
        """Return the arguments of `BatchLost` for a batch that was running when this worker went."""
        if self.seconds_left < _NEAR_THE_LIMIT:
            return {"message": "the Dask worker reached its time limit", "lifetime": self.lifetime}
        if self.retiring or self.leaving:
            return {"message": "the Dask worker was retired or shut down", "planned": True}
        return {"message": "the Dask worker was lost", "blameless": bool(self.inquiry)}


class Members:
    """The members of one session. Every batch asks for the resource `name`, which only those that take work have."""

    def __init__(self, scheduler: Any, name: str, patience: float, warn: Callable[[str], None]) -> None:
        self._scheduler, self._name, self._patience, self._warn = scheduler, name, patience, warn
        self.all: dict[str, DaskMember] = {}
        # Those that take work, as of the last `refresh`.
        self.ready: dict[str, DaskMember] = {}
        self._listened_at = time.monotonic()

    def remove(self, address: str) -> DaskMember | None:
        member = self.all.pop(address, None)
        if member and member.inquiry:
            member.inquiry.cancel()
        return member

    def refresh(self) -> bool:
        """Bring `ready` and the resource up to date. Return whether they changed."""
        ready = {address: member for address, member in self.all.items() if member.takes_work}
        changed = ready.keys() ^ self.ready.keys()
        for address in changed & self.all.keys():
            internals.set_resources(self._scheduler, address, {self._name: 1 if address in ready else _CLOSED})
        self.ready = ready
        return bool(changed)

    def listen(self) -> None:
        """Notice the workers whose heartbeats have stopped, or begun again."""
        now = time.monotonic()
        elapsed, self._listened_at = min(now - self._listened_at, _LONGEST_ROUND), now
        # Dask spaces heartbeats out by a second for every 200 workers.
        patience = max(self._patience, len(self._scheduler.workers) / 100)
        for address, member in self.all.items():
            last_seen = self._scheduler.workers[address].last_seen
            member.silent_for = member.silent_for + elapsed if last_seen == member.last_seen else 0
            member.last_seen = last_seen
            if member.silent_for > patience and not member.inquiry:
                self._warn(f"Dask worker {address} has not answered for {patience:.0f} s; it gets no work meanwhile")
                member.inquiry = asyncio.create_task(self._inquire(address, member))
            elif member.inquiry and not member.silent_for:
                self._warn(f"Dask worker {address} answers again")
                member.inquiry.cancel()
                member.inquiry, member.frozen = None, False

    def meeting(self, request: Mapping[str, float]) -> set[str]:
        """Return the addresses of the members that take work and whose totals meet the request."""
        workers = self._scheduler.workers
        return {
            address
            for address in self.ready
            if all(workers[address].resources.get(name, _CLOSED) >= amount for name, amount in request.items())
        }

    def worth_asking(self, holders: Collection[str]) -> list[str]:
        """Return the holders that answer. Failing that, return the silent ones, unless they are frozen and others can
        do without them.

        Each is a worker's address.
        """
        silent = {address: member for address in holders if (member := self.all.get(address)) and member.inquiry}
        answering = [address for address in holders if address not in silent]
        return answering or [address for address, member in silent.items() if not (member.frozen and self.ready)]

    async def _inquire(self, address: str, member: DaskMember) -> None:
        failed_checks = 0
        while not member.frozen:
            failed_checks = 0 if await self._still_runs(address, member) else failed_checks + 1
            member.frozen = failed_checks == _MOST_FAILED_CHECKS
            await asyncio.sleep(1)

    async def _still_runs(self, address: str, member: DaskMember) -> bool:
        """Return whether a silent worker's process runs.

        A Dask task that holds the GIL silences its worker too, and only another process on that machine can tell the
        two apart.
        """
        import psutil  # type: ignore[import-untyped, unused-ignore]

        host, pid, began = member.process
        try:
            if self._scheduler.workers[address].nanny:
                asking = internals.ask_nanny(self._scheduler, address, f"__import__('psutil').Process({pid}).status()")
                return await asyncio.wait_for(asking, _ASKING_SECONDS) in _ALIVE
            process = psutil.Process(pid)
            return host == socket.gethostname() and process.create_time() == began and process.status() in _ALIVE
        except Exception:
            return False

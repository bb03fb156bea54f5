"""One engine of several, and the large values that cross between them."""

import collections
import contextlib
import dataclasses
import functools
import threading
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import CancelledError, Future
from pathlib import Path
from typing import Any

from ...errors import BackendError, ResourceError
from ...planning.resources import Amounts, Capacity
from ...system.event_log import log
from ...system.files import atomic_write, link_or_copy, remove
from ...system.threads import Threads
from ..base import Backend, Batch, BatchLost, Demand, Disconnected, Reply, Worker

_MOST_TRANSFERS = 16
_RECONNECT_PAUSE = 2.0
_SLACK = 1e-9

Landed = Callable[[Reply | BaseException], None]


class Member:
    """Calls its back end in threads of its own, so that a slow engine holds up no other.

    `ask` and `look` may wait. The other methods do not, and are called under one lock.
    """

    def __init__(self, backend: Backend, name: str, folder: Path, patience: float) -> None:
        self.backend, self.name, self.folder, self._patience = backend, name, folder, patience
        # Why it cannot be used, for now or, if it `is_gone`, for good.
        self.trouble, self.is_gone = "", False
        # Goes up with each loss, which ends every reference.
        self.generation = 0
        self._give_up_at = self._reconnect_at = 0.0
        self._wanted: set[str] = set()
        self._booked: dict[str, Mapping[str, float]] = {}
        self._used: dict[str, float] = collections.defaultdict(float)
        self._alone = threading.Lock()
        self._ask = functools.lru_cache(1024)(self._ask_anew)
        self._list(())
        self._calls, self._transfers = Threads(name), Threads(f"to-{name}", _MOST_TRANSFERS)

    def look(self) -> None:
        """Ask for its workers, or try to get it back."""
        if not self.trouble:
            with contextlib.suppress(BatchLost):
                if (workers := self.backend.workers()) != self.workers:
                    self._list(workers)
        elif not self.is_gone and time.monotonic() > self._give_up_at:
            raise BackendError(f"could not reconnect within {self._patience:g} s")
        elif not self.is_gone and self._calls.idle and time.monotonic() > self._reconnect_at:
            self._calls.run(self._reconnect)

    def mark_lost(self, error: Exception) -> None:
        is_final = not isinstance(error, Disconnected)
        if self.is_gone or (self.trouble and not is_final):
            return
        self.trouble, self.is_gone = f"lost {self.name}: {str(error) or repr(error)}", is_final
        self.generation, self._give_up_at = self.generation + 1, time.monotonic() + self._patience
        self._list(())
        log.warning("%s; its work goes to the other back ends", self.trouble.rstrip("."))
        if is_final:
            self._calls.run(self._close)

    def close(self) -> None:
        closing = None if self.is_gone else self._calls.call(self._close)
        self.trouble, self.is_gone = f"{self.name} is closed", True
        self._calls.wait_until_idle()
        self._calls.end()
        if closing:
            closing.result()

    # What it can take

    def refusal(self, request: Mapping[str, float]) -> str:
        """Why it can never run this, as far as that is known without asking the engine."""
        if self.is_gone:
            return self.trouble
        for name, amount in request.items():
            for feature in name, *["resources"] * (name != "CPU"), *["fractions"] * bool(amount % 1):
                if reason := self.backend.lacks.get(feature):
                    return f"{self.name} cannot give a task {name}: {amount:g}: {reason}"
        if self.meets(request) or not self.workers or not self.backend.lists_workers or self.backend.grows:
            return ""
        return f"{self.name}: {_capacity(self.workers).explain_shortfall(tuple(request.items()))}"

    def ask(self, request: Mapping[str, float], duration: float) -> str:
        """Why the engine refuses this, if it does."""
        return "" if self.trouble else self._ask(tuple(request.items()), duration)

    def meets(self, request: Mapping[str, float], avoid: Collection[str] = ()) -> bool:
        return bool(self._capacity_without(frozenset(avoid)).slots_for(tuple(request.items())))

    def has_room(self, request: Mapping[str, float]) -> bool:
        """By its totals: which worker runs what is the engine's business."""
        return len(self._booked) < self._slots and all(
            self._used[name] + amount <= self._totals.get(name, 0) * (1 + _SLACK) for name, amount in request.items()
        )

    def book(self, attempt: str, request: Mapping[str, float]) -> None:
        """Count this request for the batch. An empty one frees its slot."""
        for name, amount in self._booked.pop(attempt, {}).items():
            self._used[name] -= amount
        for name, amount in request.items():
            self._used[name] += amount
        if request:
            self._booked[attempt] = request

    # Calls

    def submit(self, batch: Batch, landed: Landed) -> None:
        """The references of `batch` are `Value`s."""
        self._wanted.add(batch.attempt)
        self._calls.run(functools.partial(self._step, self._begin, batch, landed))

    def forget(self, attempt: str, *, cancel: bool) -> None:
        self._wanted.discard(attempt)
        self.book(attempt, {})
        if cancel:
            self.later(self.generation, self.backend.cancel, attempt)

    def tell(self, demands: Sequence[Demand]) -> None:
        def tell() -> None:
            own = [d for d in demands if not (self.refusal(d.resources) or self.ask(d.resources, d.duration))]
            self.backend.demand(own)

        self.later(self.generation, tell)

    def later(self, generation: int, call: Callable[..., object], *args: object) -> None:
        """A call whose failure does not matter, and that a loss of the engine makes pointless."""

        def action() -> None:
            with self._alone:
                if generation == self.generation and not self.trouble:
                    call(*args)

        self._calls.run(action)

    def put(self, name: str, path: Path) -> Any:
        with contextlib.nullcontext() if self.backend.puts_in_parallel else self._alone:
            return self.backend.put(name, path)

    # In its own threads

    def _step(self, step: Callable[[Batch, Landed], None], batch: Batch, landed: Landed) -> None:
        try:
            if batch.attempt in self._wanted:
                step(batch, landed)
        except Exception as error:
            landed(error)

    def _begin(self, batch: Batch, landed: Landed) -> None:
        if reason := self.ask(batch.resources, batch.duration):
            raise ResourceError(reason)
        if all(value.is_on(self) for value in batch.blobs.values()):
            self._submit(batch, landed)
        else:
            self._transfers.run(functools.partial(self._step, self._transfer, batch, landed))

    def _transfer(self, batch: Batch, landed: Landed) -> None:
        for value in batch.blobs.values():
            value.reference_on(self)
        self._calls.run(functools.partial(self._step, self._submit, batch, landed))

    def _submit(self, batch: Batch, landed: Landed) -> None:
        own = dataclasses.replace(batch, blobs={name: value.reference_on(self) for name, value in batch.blobs.items()})
        with self._alone:
            future = self.backend.submit(own)
        future.add_done_callback(lambda future: landed(_outcome(future)))

    def _ask_anew(self, request: Amounts, duration: float) -> str:
        try:
            self.backend.check(dict(request), duration)
        except ResourceError as error:
            return f"{self.name}: {error}"
        return ""

    def _reconnect(self) -> None:
        self._transfers.wait_until_idle()
        try:
            self.backend.reconnect()
        finally:
            self._reconnect_at = time.monotonic() + _RECONNECT_PAUSE
        if not self.is_gone:
            self.trouble = ""
            log.warning("reconnected to %s", self.name)

    def _close(self) -> None:
        self._transfers.wait_until_idle()
        self._transfers.end()
        self.backend.close()

    def _list(self, workers: Sequence[Worker]) -> None:
        totals: dict[str, float] = collections.defaultdict(float)
        for worker in workers:
            for name, amount in worker.resources.items():
                totals[name] += amount
        self._totals, self._slots = totals, sum(worker.slots for worker in workers)
        self._capacity_without = functools.lru_cache(16)(functools.partial(_capacity, workers))
        self.workers = workers


class Value:
    """A blob: a file on the client, and a reference on each member that has needed it or made it."""

    def __init__(self, name: str, path: Path, origin: tuple[Member, int, Any] | None = None) -> None:
        """`origin` is the member that made it, its generation, and its reference. Without one, `path` holds it."""
        self._name, self._path, self._origin, self._is_released = name, path, origin, False
        self._references = {origin[:2]: origin[2]} if origin else {}
        self._locks: dict[Member | None, threading.Lock] = {}

    def is_on(self, member: Member) -> bool:
        return (member, member.generation) in self._references

    def reference_on(self, member: Member) -> Any:
        key = member, member.generation
        with self._locks.setdefault(member, threading.Lock()):
            if key not in self._references:
                self._references[key] = member.put(self._name, self._file())
            reference = self._references[key]
        if self._is_released:
            self.release()
        return reference

    def copy_to(self, path: Path) -> None:
        link_or_copy(self._file(), path)

    def release(self) -> None:
        self._is_released = True
        with contextlib.suppress(KeyError):
            while True:
                (member, generation), reference = self._references.popitem()
                member.later(generation, member.backend.release, reference)
        if self._origin:
            remove(self._path)
            if self._origin[0].backend.shares_disk:
                remove(self._origin[0].folder / self._name)

    def _file(self) -> Path:
        with self._locks.setdefault(None, threading.Lock()):
            if self._origin and not self._path.exists():
                self._bring(*self._origin)
        return self._path

    def _bring(self, member: Member, generation: int, reference: Any) -> None:
        try:
            with atomic_write(self._path) as draft:
                if member.backend.shares_disk:
                    link_or_copy(member.folder / self._name, draft)
                elif generation == member.generation:
                    member.backend.fetch(reference, draft)
                else:
                    raise Disconnected("the connection to it was lost")
        except BackendError as error:
            raise BatchLost(f"a result on {member.name} is gone: {error}", [self._name]) from error


def _capacity(workers: Sequence[Worker], without: Collection[str] = ()) -> Capacity:
    return Capacity((worker.slots, worker.resources) for worker in workers if worker.name not in without)


def _outcome(future: "Future[Reply]") -> Reply | BaseException:
    try:
        return future.result()
    except (Exception, CancelledError) as error:
        return error

"""One engine of a list: whether it can be reached, what it has room for, and the threads that call it.

The driver sees the list as one back end that never disconnects. So it is here that a member is marked as lost, and
reconnected, while the others go on.
"""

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
from ...protocol.resources import Amounts, Capacity
from ...system.event_log import log
from ...system.threads import Threads
from ..base import Backend, Batch, BatchLost, Demand, Disconnected, Reply, Worker, lacking_for

_MOST_TRANSFERS = 16
_RECONNECT_PAUSE = 2.0
_SLACK = 1e-9

Landed = Callable[[Reply | BaseException], None]


class Member:
    """Calls one back end in threads of its own, so that a slow engine holds up no other.

    `ask`, `look` and `put` may wait. The other methods do not, and are called under the list's lock. `patience` is how
    many seconds the engine may be away.
    """

    def __init__(self, backend: Backend, name: str, folder: Path, patience: float) -> None:
        self.backend, self.name, self.folder, self._patience = backend, name, folder, patience
        # Why it cannot be used, for now or, if it `is_gone`, for good.
        self.trouble, self.is_gone = "", False
        # Goes up with each loss, which ends every reference.
        self.generation = 0
        self._give_up_at = self._reconnect_at = 0.0
        # The batches that it has been given and that nobody has taken back.
        self._wanted: set[str] = set()
        # What each batch that has a slot here takes, and the sum of that.
        self._booked: dict[str, Mapping[str, float]] = {}
        self._used: dict[str, float] = collections.defaultdict(float)
        self._one_call_at_a_time = threading.Lock()
        self._ask = functools.lru_cache(1024)(self._ask_anew)
        self._list(())
        # A batch that must wait for blobs goes through the second, so that it holds up no other.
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
        """Stop using it: until it reconnects if the error is `Disconnected`, and else for good."""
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
        """Return why it can never run this, as far as that is known without asking the engine."""
        if self.is_gone:
            return self.trouble
        if lacking := lacking_for(self.backend, request):
            return f"{self.name} cannot give a task {lacking}"
        if self.meets(request) or not self.workers or not self.backend.lists_workers or self.backend.grows:
            return ""
        return f"{self.name}: {_capacity(self.workers).explain_shortfall(tuple(request.items()))}"

    def ask(self, request: Mapping[str, float], duration: float) -> str:
        """Return why the engine refuses this, if it does. The answer is remembered."""
        return "" if self.trouble else self._ask(tuple(request.items()), duration)

    def meets(self, request: Mapping[str, float], avoid: Collection[str] = ()) -> bool:
        """Return whether one of its present workers could run this, busy or not."""
        return bool(self._capacity_without(frozenset(avoid)).slots_for(tuple(request.items())))

    def has_room(self, request: Mapping[str, float]) -> bool:
        """Return whether its totals leave room for this. Which worker runs what is the engine's business."""
        return len(self._booked) < self._slots and all(
            self._used[name] + amount <= self._totals.get(name, 0) * (1 + _SLACK) for name, amount in request.items()
        )

    @property
    def load(self) -> float:
        """This is how many batches it has for each slot."""
        return len(self._wanted) / max(1, self._slots)

    def book(self, attempt: str, request: Mapping[str, float]) -> None:
        """Count a slot and this request as taken by the batch, unless they are already."""
        if attempt not in self._booked:
            self._booked[attempt] = request
            for name, amount in request.items():
                self._used[name] += amount

    # Calls

    def submit(self, batch: Batch, landed: Landed) -> None:
        """Send a batch, whose references are `Value`s, once those are on this member.

        `landed` gets its reply or error.
        """
        self._wanted.add(batch.attempt)
        is_ready = all(value.is_on(self) for value in batch.blobs.values())
        threads = self._calls if is_ready else self._transfers
        threads.run(functools.partial(self._submit, batch, landed))

    def forget(self, attempt: str, *, cancel: bool) -> None:
        """Free the slot of a batch that has ended or is taken back."""
        self._wanted.discard(attempt)
        for name, amount in self._booked.pop(attempt, {}).items():
            self._used[name] -= amount
        if cancel:
            self.later(self.generation, self.backend.cancel, attempt)

    def tell(self, demands: Sequence[Demand]) -> None:
        """Pass on the part of the waiting work that this member could run."""

        def tell() -> None:
            own = [d for d in demands if not (self.refusal(d.resources) or self.ask(d.resources, d.duration))]
            self.backend.demand(own)

        self.later(self.generation, tell)

    def later(self, generation: int, call: Callable[..., object], *args: object) -> None:
        """Queue a call whose failure does not matter, and that a loss of the engine makes pointless."""

        def action() -> None:
            with self._one_call_at_a_time:
                if generation == self.generation and not self.trouble:
                    call(*args)

        self._calls.run(action)

    def put(self, name: str, path: Path) -> Any:
        with contextlib.nullcontext() if self.backend.puts_in_parallel else self._one_call_at_a_time:
            return self.backend.put(name, path)

    # In its own threads

    def _submit(self, batch: Batch, landed: Landed) -> None:
        try:
            if batch.attempt not in self._wanted:
                return
            if reason := self.ask(batch.resources, batch.duration):
                raise ResourceError(reason)
            blobs = {name: value.reference_on(self) for name, value in batch.blobs.items()}
            with self._one_call_at_a_time:
                if batch.attempt not in self._wanted:  # Under the lock, so that its `cancel` cannot come first.
                    return
                future = self.backend.submit(dataclasses.replace(batch, blobs=blobs))
        except Exception as error:
            landed(error)
        else:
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


def _capacity(workers: Sequence[Worker], without: Collection[str] = ()) -> Capacity:
    return Capacity((worker.slots, worker.resources) for worker in workers if worker.name not in without)


def _outcome(future: "Future[Reply]") -> Reply | BaseException:
    try:
        return future.result()
    except (Exception, CancelledError) as error:
        return error

"""Chooses a member for each batch.

A batch goes to the first member with a free slot for it. If none has one, it waits here for a moment, and is then
left with a member that can grow. Until it starts there, a free slot elsewhere may still take it. A batch that takes no
slot goes to the member that has the fewest batches for its size.
"""

import collections
import contextlib
import dataclasses
import functools
import threading
import time
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from ...errors import BackendError, ResourceError
from ..base import Backend, Batch, BatchLost, Demand, Reply, Settings, Worker
from ..connecting import backend_class, open_backend, scheme_of
from .member import Member
from .values import ResultOrigin, Value

# A slot that is about to come free is better than one that must first be found.
_WAIT_FOR_A_SLOT = 1.0
# A running batch reports well within this time.
_SILENCE = 15.0
# A batch does not show whether it needs these, so what one member lacks, all do.
_LACKED_BY_ALL = ("timeout", "fresh", "warm", "reports")


def only_member(target: object) -> object:
    """Return the member of a list of one, which needs none of this; and any other target as it is."""
    return target[0] if isinstance(target, list | tuple) and len(target) == 1 else target


def name_of(target: object) -> str:
    """Return what messages call a back end, or a list of them."""
    if not isinstance(target, list | tuple):
        return scheme_of(target)
    if not target:
        raise BackendError('the list of back ends is empty. Name some, as in ["local", "slurm"].')
    return "+".join(map(scheme_of, target))


@dataclasses.dataclass(eq=False)
class HeldBatch:
    """A batch that the list has been given and that has not ended. It may move from member to member."""

    batch: Batch
    future: "Future[Reply]"
    # When it came, or last moved.
    since: float
    member: Member | None = None
    # Goes up with each move, so that late news from an earlier member can be told.
    moves: int = 0
    has_reported: bool = False
    # Why members have handed it back for good.
    refusals: dict[Member, str] = dataclasses.field(default_factory=dict)

    @property
    def attempt(self) -> str:
        """Its name on its present member. That changes with each move, because no name may be used twice."""
        return f"{self.batch.attempt}-{self.moves}" if self.moves else self.batch.attempt

    @property
    def is_overdue(self) -> bool:
        """Whether it should have reported by now. Each move doubles the time, so a batch that loads slowly ends
        somewhere.
        """
        return time.monotonic() > self.since + _SILENCE * (1 << self.moves)


class Several(Backend):
    """The back end for a list. It holds each batch until a member can take it, and moves those that are stuck."""

    puts_in_parallel = submits_at_once = True
    # A member that shares the disk has a folder of its own, so its results too must be fetched.
    shares_disk = False

    def __init__(self, settings: Settings, patience: float, defaults: Sequence[Mapping[str, Any]] = ()) -> None:
        """`patience` is how many seconds a member may be away. `defaults` has options for each member alone."""
        self._folder, self._lock = settings.folder / "crossing", threading.RLock()
        self._batches: dict[str, HeldBatch] = {}
        # The batches that have no slot, oldest first. Some of them are with a member.
        self._waiting: dict[HeldBatch, None] = {}
        self._members: list[Member] = []
        self._folder.mkdir()
        with contextlib.ExitStack() as undo:
            for own in _divide(settings, defaults):
                own.folder.mkdir()
                backend = self._open(own)
                self._members.append(Member(backend, scheme_of(own.target), own.folder, patience))
                undo.callback(self._members[-1].close)
            self._undo = undo.pop_all()
        backends = [member.backend for member in self._members]
        self.overhead = max(backend.overhead for backend in backends)
        self.batch_seconds = max(backend.batch_seconds for backend in backends)
        self.lists_workers = all(backend.lists_workers for backend in backends)
        self.shares_slots = all(backend.shares_slots for backend in backends)
        self.outlives_client = any(backend.outlives_client for backend in backends)
        self.spans_nodes = any(backend.spans_nodes for backend in backends)
        self.lacks = {name: why for b in backends for name, why in b.lacks.items() if name in _LACKED_BY_ALL}

    @property
    def grows(self) -> bool:  # type: ignore[override]
        return any(member.backend.grows for member in self._members if not member.is_gone)

    @property
    def grows_by_queue(self) -> bool:  # type: ignore[override]
        return any(member.backend.grows_by_queue for member in self._members if not member.trouble)

    def workers(self) -> Sequence[Worker]:
        """List the workers of all members.

        The driver polls this, so it also serves as the clock for waiting batches.
        """
        for member in self._members:
            try:
                member.look()
            except Exception as error:
                self._lose(member, error)
        if all(member.is_gone for member in self._members):
            raise self._refused(member.trouble for member in self._members)
        with self._lock:
            for held in self._batches.values():
                if held.member and not held.has_reported and not self._is_in_good_hands(held, held.member):
                    self._waiting[held] = None
            for held in list(self._waiting):
                self._place(held)
            return [worker for member in self._members for worker in member.workers]

    def put(self, name: str, path: Path) -> Any:
        return Value(name, path)

    def fetch(self, reference: Any, path: Path) -> None:
        reference.copy_to(path)

    def release(self, reference: Any) -> None:
        reference.release()

    def submit(self, batch: Batch) -> "Future[Reply]":
        held = HeldBatch(batch, Future(), time.monotonic())
        with self._lock:
            self._batches[batch.attempt], self._waiting[held] = held, None
            self._place(held)
        return held.future

    def cancel(self, attempt: str) -> None:
        with self._lock:
            if held := self._batches.get(attempt):
                self._end(held, cancel=True)
                self._fill_slots()

    def close(self) -> None:
        with self._lock:
            for held in list(self._batches.values()):
                self._end(held, cancel=False)
        self._undo.close()

    def check(self, resources: Mapping[str, float], duration: float) -> None:
        reasons = []
        for member in self._members:
            if not (reason := member.refusal(resources) or member.ask(resources, duration)):
                return
            reasons.append(reason)
        raise self._refused(reasons)

    def demand(self, demands: Sequence[Demand]) -> None:
        """Tell every member of all the work that it does not have, since none can know how far it will grow."""
        with self._lock:
            for member in self._members:
                others = [held.batch for held in self._waiting if held.member is not member]
                more = [Demand(b.resources, 1, b.duration or b.expected, b.duration, b.expected) for b in others]
                member.tell(_merged([*demands, *more]))

    def most_memory(self, resources: Mapping[str, float]) -> float:
        able = [member for member in self._members if not member.refusal(resources)]
        return max((member.backend.most_memory(resources) for member in able), default=0)

    def waiting_for(self) -> str:
        reasons = (member.trouble or member.backend.waiting_for() for member in self._members if not member.is_gone)
        return "; ".join(filter(None, reasons))

    def _open(self, settings: Settings) -> Backend:
        return open_backend(settings)

    def _fill_slots(self) -> None:
        for held in list(self._waiting):
            if not any(member.has_room({}) for member in self._members):
                break
            self._place(held)

    def _place(self, held: HeldBatch) -> None:
        """Find a member for a batch that has no slot, by the rules at the top of this file."""
        request, takes_slot, holder = held.batch.resources, held.batch.takes_slot, held.member
        refusals = {member: held.refusals.get(member) or member.refusal(request) for member in self._members}
        others = [m for m, refusal in refusals.items() if not (refusal or m.trouble or m is holder)]
        fitting = [member for member in others if member.meets(request, held.batch.avoid)]
        if not takes_slot:
            fitting.sort(key=lambda member: member.load)
        if holder and self._is_in_good_hands(held, holder):
            self._settle(held, holder)
        elif roomy := next((member for member in fitting if member.has_room(request) or not takes_slot), None):
            self._send(held, roomy)
        elif all(refusals.values()):
            self._fail(held, self._refused(refusals.values()))
        elif others and not holder:
            self._leave_with_a_member(held, others, fitting)

    def _leave_with_a_member(self, held: HeldBatch, others: Sequence[Member], fitting: Sequence[Member]) -> None:
        """Give a batch for which no slot is free to one of the `others`, once it has waited for the `fitting` ones."""
        if not fitting or time.monotonic() > held.since + _WAIT_FOR_A_SLOT:
            self._send(held, next((member for member in others if member.backend.grows), (fitting or others)[0]))

    def _is_in_good_hands(self, held: HeldBatch, member: Member) -> bool:
        """Return whether the member has a worker for the batch, and has not been silent about it for too long."""
        is_silent = held.is_overdue and "reports" not in member.backend.lacks
        return member.meets(held.batch.resources, held.batch.avoid) and not is_silent

    def _refused(self, reasons: Iterable[str]) -> Exception:
        kind = BackendError if all(member.is_gone for member in self._members) else ResourceError
        return kind("; ".join(reasons))

    def _send(self, held: HeldBatch, member: Member) -> None:
        self._take_back(held, cancel=True)
        held.member, held.since = member, time.monotonic()
        if self._is_in_good_hands(held, member):
            self._settle(held, member)
        batch = dataclasses.replace(
            held.batch, attempt=held.attempt, report=functools.partial(self._report, held, held.moves)
        )
        member.submit(batch, functools.partial(self._landed, held, held.moves, member, member.generation))

    def _settle(self, held: HeldBatch, member: Member) -> None:
        """Note that the batch has a slot on the member, so that it no longer looks for one."""
        self._waiting.pop(held, None)
        if held.batch.takes_slot:
            member.book(held.attempt, held.batch.resources)

    def _take_back(self, held: HeldBatch, *, cancel: bool) -> None:
        if held.member:
            held.member.forget(held.attempt, cancel=cancel)
            held.member, held.moves = None, held.moves + 1

    def _end(self, held: HeldBatch, *, cancel: bool) -> None:
        self._take_back(held, cancel=cancel)
        self._waiting.pop(held, None)
        del self._batches[held.batch.attempt]

    def _fail(self, held: HeldBatch, error: BaseException) -> None:
        self._end(held, cancel=False)
        held.future.set_exception(error)

    def _report(self, held: HeldBatch, moves: int, data: bytes) -> None:
        with self._lock:
            if moves != held.moves or not held.member:
                return
            held.has_reported = True
            self._settle(held, held.member)
        held.batch.report(data)

    def _landed(self, held: HeldBatch, moves: int, member: Member, generation: int, end: Reply | BaseException) -> None:
        """Take a member's answer. One from before the batch's latest move is dropped."""
        made = end.blobs if isinstance(end, Reply) else {}
        values = {name: Value(name, self._folder / name, ResultOrigin(member, generation, made[name])) for name in made}
        with self._lock:
            if moves != held.moves:
                for value in values.values():
                    value.release()
            elif isinstance(end, Reply):
                self._end(held, cancel=False)
                held.future.set_result(Reply(end.data, values))
            elif isinstance(end, ResourceError) and not held.has_reported:
                self._take_back(held, cancel=False)
                held.refusals[member], self._waiting[held] = str(end), None
                self._place(held)
            elif isinstance(end, BackendError) and not isinstance(end, BatchLost):
                self._lose(member, end)
            else:
                self._fail(held, end)
            self._fill_slots()

    def _lose(self, member: Member, error: Exception) -> None:
        """Give up the batches of a member that is lost. The driver sends them again, and they go to the others."""
        with self._lock:
            member.mark_lost(error)
            for held in [held for held in self._batches.values() if held.member is member]:
                self._fail(held, BatchLost(member.trouble, blameless=True))


def _divide(settings: Settings, defaults: Sequence[Mapping[str, Any]] = ()) -> list[Settings]:
    """Return settings for each member, with the options that it takes, and a name and a folder of its own."""
    sizes = {"workers": settings.workers, "resources": settings.resources}
    given = {**{name: size for name, size in sizes.items() if size}, **settings.options}
    taken = [backend_class(scheme_of(target)).options_for(target) for target in settings.target]
    named = {name for names in taken for name in names}
    if unnamed := given.keys() - named:
        known = f"they take {', '.join(sorted(named))}" if named else "they take no options"
        raise TypeError(f"no back end of {name_of(settings.target)} has an option {min(unnamed)!r}; {known}")
    divided = []
    for number, (target, names) in enumerate(zip(settings.target, taken, strict=True)):
        own = dict(defaults[number]) if defaults else {}
        own |= {name: value for name, value in given.items() if name in names}
        workers, resources = own.pop("workers", None), own.pop("resources", {})
        run, folder = f"{settings.run}{number}", settings.folder / f"member{number}"
        divided.append(Settings(target, run, folder, workers, resources, own))
    return divided


def _merged(demands: Sequence[Demand]) -> list[Demand]:
    """Return one demand for each request."""
    alike = collections.defaultdict(list)
    for demand in demands:
        alike[frozenset(demand.resources.items())].append(demand)
    return [
        Demand(
            resources=group[0].resources,
            batches=sum(demand.batches for demand in group),
            seconds=sum(demand.seconds for demand in group),
            duration=max(demand.duration for demand in group),
            expected=max(demand.expected for demand in group),
        )
        for group in alike.values()
    ]

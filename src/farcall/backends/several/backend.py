"""Chooses a member for each batch.

A batch goes to the first member with a free slot for it. If none has one, it waits here for a moment, and is then
left with a member that can grow. Until it starts there, a free slot elsewhere may still take it.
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
from .member import Member, Value

# A slot that is about to come free is better than one that must first be found.
_WAIT_FOR_A_SLOT = 1.0
# A running batch reports well within this time.
_SILENCE = 15.0
# A batch does not show whether it needs these, so what one member lacks, all do.
_LACKED_BY_ALL = ("timeout", "fresh", "warm", "reports")


def only_member(target: object) -> object:
    return target[0] if isinstance(target, list | tuple) and len(target) == 1 else target


def name_of(target: object) -> str:
    if not isinstance(target, list | tuple):
        return scheme_of(target)
    if not target:
        raise BackendError('the list of back ends is empty. Name some, as in ["local", "slurm"].')
    return "+".join(map(scheme_of, target))


@dataclasses.dataclass(eq=False)
class _Job:
    batch: Batch
    future: "Future[Reply]"
    since: float
    member: Member | None = None
    # Goes up with each move, so that late news from an earlier member can be told.
    moves: int = 0
    has_reported: bool = False
    refusals: dict[Member, str] = dataclasses.field(default_factory=dict)

    @property
    def attempt(self) -> str:
        """Its name on its member. No name is used twice."""
        return f"{self.batch.attempt}-{self.moves}" if self.moves else self.batch.attempt

    @property
    def is_overdue(self) -> bool:
        """Each move doubles the time, so that a batch which is only slow to load ends somewhere."""
        return time.monotonic() > self.since + _SILENCE * (1 << self.moves)


class Several(Backend):
    puts_in_parallel = submits_at_once = True

    def __init__(self, settings: Settings, patience: float) -> None:
        """`patience` is how many seconds a member may be away."""
        self._folder, self._lock = settings.folder / "crossing", threading.RLock()
        self._jobs: dict[str, _Job] = {}
        # The jobs that have no slot, oldest first. Some of them are with a member.
        self._waiting: dict[_Job, None] = {}
        self._members: list[Member] = []
        self._folder.mkdir()
        with contextlib.ExitStack() as undo:
            for own in _divide(settings):
                own.folder.mkdir()
                backend = open_backend(own)
                self._members.append(Member(backend, scheme_of(own.target), own.folder, patience))
                undo.callback(self._members[-1].close)
            self._undo = undo.pop_all()
        backends = [member.backend for member in self._members]
        self.overhead = max(backend.overhead for backend in backends)
        self.batch_seconds = max(backend.batch_seconds for backend in backends)
        self.lists_workers = all(backend.lists_workers for backend in backends)
        self.lacks = {name: why for b in backends for name, why in b.lacks.items() if name in _LACKED_BY_ALL}

    @property
    def grows(self) -> bool:  # type: ignore[override]
        return any(member.backend.grows for member in self._members if not member.is_gone)

    def workers(self) -> Sequence[Worker]:
        for member in self._members:
            try:
                member.look()
            except Exception as error:
                self._lose(member, error)
        if all(member.is_gone for member in self._members):
            raise self._refused(member.trouble for member in self._members)
        with self._lock:
            for job in self._jobs.values():
                if job.member and not job.has_reported and not self._is_in_good_hands(job, job.member):
                    self._waiting[job] = None
            for job in list(self._waiting):
                self._place(job)
            return [worker for member in self._members for worker in member.workers]

    def put(self, name: str, path: Path) -> Any:
        return Value(name, path)

    def fetch(self, reference: Any, path: Path) -> None:
        reference.copy_to(path)

    def release(self, reference: Any) -> None:
        reference.release()

    def submit(self, batch: Batch) -> "Future[Reply]":
        job = _Job(batch, Future(), time.monotonic())
        with self._lock:
            self._jobs[batch.attempt], self._waiting[job] = job, None
            self._place(job)
        return job.future

    def cancel(self, attempt: str) -> None:
        with self._lock:
            if job := self._jobs.get(attempt):
                self._end(job, cancel=True)
                self._fill_slots()

    def close(self) -> None:
        with self._lock:
            for job in list(self._jobs.values()):
                self._end(job, cancel=False)
        self._undo.close()

    def check(self, resources: Mapping[str, float], duration: float) -> None:
        reasons = []
        for member in self._members:
            if not (reason := member.refusal(resources) or member.ask(resources, duration)):
                return
            reasons.append(reason)
        raise self._refused(reasons)

    def demand(self, demands: Sequence[Demand]) -> None:
        """Every member hears of all the work that it does not have: none can tell how far it will grow."""
        with self._lock:
            for member in self._members:
                held = [job.batch for job in self._waiting if job.member is not member]
                more = [Demand(b.resources, 1, b.duration or b.expected, b.duration, b.expected) for b in held]
                member.tell(_merged([*demands, *more]))

    def waiting_for(self) -> str:
        reasons = (member.trouble or member.backend.waiting_for() for member in self._members if not member.is_gone)
        return "; ".join(filter(None, reasons))

    def _fill_slots(self) -> None:
        for job in list(self._waiting):
            if not any(member.has_room({}) for member in self._members):
                break
            self._place(job)

    def _place(self, job: _Job) -> None:
        request, holder = job.batch.resources, job.member
        refusals = {member: job.refusals.get(member) or member.refusal(request) for member in self._members}
        others = [m for m, refusal in refusals.items() if not (refusal or m.trouble or m is holder)]
        fitting = [member for member in others if member.meets(request, job.batch.avoid)]
        if holder and self._is_in_good_hands(job, holder):
            self._settle(job, holder)
        elif roomy := next((member for member in fitting if member.has_room(request)), None):
            self._send(job, roomy)
        elif all(refusals.values()):
            self._fail(job, self._refused(refusals.values()))
        elif others and not holder and (not fitting or time.monotonic() > job.since + _WAIT_FOR_A_SLOT):
            self._send(job, next((member for member in others if member.backend.grows), (fitting or others)[0]))

    def _is_in_good_hands(self, job: _Job, member: Member) -> bool:
        is_silent = job.is_overdue and "reports" not in member.backend.lacks
        return member.meets(job.batch.resources, job.batch.avoid) and not is_silent

    def _refused(self, reasons: Iterable[str]) -> Exception:
        kind = BackendError if all(member.is_gone for member in self._members) else ResourceError
        return kind("; ".join(reasons))

    def _send(self, job: _Job, member: Member) -> None:
        self._take_back(job, cancel=True)
        job.member, job.since = member, time.monotonic()
        if self._is_in_good_hands(job, member):
            self._settle(job, member)
        batch = dataclasses.replace(
            job.batch, attempt=job.attempt, report=functools.partial(self._report, job, job.moves)
        )
        member.submit(batch, functools.partial(self._landed, job, job.moves, member, member.generation))

    def _settle(self, job: _Job, member: Member) -> None:
        self._waiting.pop(job, None)
        member.book(job.attempt, job.batch.resources)

    def _take_back(self, job: _Job, *, cancel: bool) -> None:
        if job.member:
            job.member.forget(job.attempt, cancel=cancel)
            job.member, job.moves = None, job.moves + 1

    def _end(self, job: _Job, *, cancel: bool) -> None:
        self._take_back(job, cancel=cancel)
        self._waiting.pop(job, None)
        del self._jobs[job.batch.attempt]

    def _fail(self, job: _Job, error: BaseException) -> None:
        self._end(job, cancel=False)
        job.future.set_exception(error)

    def _report(self, job: _Job, moves: int, data: bytes) -> None:
        with self._lock:
            if moves != job.moves or not job.member:
                return
            job.has_reported = True
            self._settle(job, job.member)
        job.batch.report(data)

    def _landed(self, job: _Job, moves: int, member: Member, generation: int, end: Reply | BaseException) -> None:
        made = end.blobs if isinstance(end, Reply) else {}
        values = {name: Value(name, self._folder / name, (member, generation, made[name])) for name in made}
        with self._lock:
            if moves != job.moves:
                for value in values.values():
                    value.release()
            elif isinstance(end, Reply):
                self._end(job, cancel=False)
                job.future.set_result(Reply(end.data, values))
            elif isinstance(end, ResourceError) and not job.has_reported:
                self._take_back(job, cancel=False)
                job.refusals[member], self._waiting[job] = str(end), None
                self._place(job)
            elif isinstance(end, BackendError) and not isinstance(end, BatchLost):
                self._lose(member, end)
            else:
                self._fail(job, end)
            self._fill_slots()

    def _lose(self, member: Member, error: Exception) -> None:
        with self._lock:
            member.mark_lost(error)
            for job in [job for job in self._jobs.values() if job.member is member]:
                self._fail(job, BatchLost(member.trouble, blameless=True))


def _divide(settings: Settings) -> list[Settings]:
    """Settings for each member, with the options that it takes, and a name and a folder of its own."""
    sizes = {"workers": settings.workers, "resources": settings.resources}
    given = {**{name: size for name, size in sizes.items() if size}, **settings.options}
    taken = [backend_class(scheme_of(target)).options_for(target) for target in settings.target]
    named = {name for names in taken for name in names}
    if unnamed := given.keys() - named:
        known = f"they take {', '.join(sorted(named))}" if named else "they take no options"
        raise TypeError(f"no back end of {name_of(settings.target)} has an option {min(unnamed)!r}; {known}")
    divided = []
    for number, (target, names) in enumerate(zip(settings.target, taken, strict=True)):
        own = {name: value for name, value in given.items() if name in names}
        size = own.pop("workers", None), own.pop("resources", {})
        divided.append(Settings(target, f"{settings.run}{number}", settings.folder / f"member{number}", *size, own))
    return divided


def _merged(demands: Sequence[Demand]) -> list[Demand]:
    alike = collections.defaultdict(list)
    for demand in demands:
        alike[frozenset(demand.resources.items())].append(demand)
    columns = (zip(*group, strict=True) for group in alike.values())
    return [Demand(r[0], sum(count), sum(seconds), max(d), max(e)) for r, count, seconds, d, e in columns]

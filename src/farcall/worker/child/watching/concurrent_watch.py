"""Says what each of the concurrent tasks of a child has used.

Their accesses come mixed up, and nothing shows whose each one is. So what is used while a task runs counts for that
task, whichever of its neighbours has used it.
"""

import contextlib
import dataclasses
import functools
import os
import sys
import time
from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING, Any

from ....protocol.facts import KINDS_OF_OUTPUT, Fact, Kind, Use
from ....protocol.pipes import HAS_CHANGED_INPUTS, SharedStatus
from ....protocol.requests import Request
from ....system.file_states import FOLDER, PathState, dependable, digest_of, is_file, paths_below, state_of
from .account import Finding
from .mentions import mentions_in
from .naming import NamedCall
from .trail import Access, Accesses
from .watch import TaskWatch

if TYPE_CHECKING:
    from .lookout import Lookout

# A function, its arguments and its keywords.
_Arguments = tuple[Any, tuple[Any, ...], dict[str, Any]]


@dataclasses.dataclass(slots=True)
class _Touch:
    """What was done to one path between two emptyings of the view. All the tasks that ran then share this record."""

    path: str
    access: int
    found: PathState
    # The state in which it was last seen, and whether the journal has heard of that.
    left: PathState
    is_reported: bool = False


class _Lifetime:
    """All that has been used since one task began."""

    def __init__(self) -> None:
        self.began = time.time_ns()
        self.call: _Arguments | None = None
        self.named: NamedCall | None = None
        # As in `Use`.
        self.found: set[int] = set()
        self.touches: list[_Touch] = []
        self.has_neighbours = self.returns_paths = self.has_changed_inputs = False


class ConcurrentWatch(TaskWatch):
    """The watch of a concurrent child. `row` gives the seat of the task that the calling code belongs to.

    The view is emptied whenever a task ends, and its neighbours may then be halfway through their files. So at the end
    of each task, all that may have been changed in its lifetime is looked at again.
    """

    def __init__(
        self, request: Request, scratch: str, status: SharedStatus, row: Callable[[], int], lookout: "Lookout | None"
    ) -> None:
        super().__init__(request, scratch, status, row, lookout)
        self._status = status
        self._lifetimes: dict[int, _Lifetime] = {}
        self._is_blind = bool(self._view.blindness)

    def ignoring_imports(self) -> contextlib.AbstractContextManager[None]:
        """While tasks run, any import may be theirs."""
        return contextlib.nullcontext() if self._lifetimes else super().ignoring_imports()

    def begin_task(self) -> None:
        """Start on a task, before it is loaded."""
        with self._lock:
            if not self._lifetimes:
                self._settle(None)
            self._lifetimes[self._row()] = lifetime = _Lifetime()
            if len(self._lifetimes) > 1:
                lifetime.has_neighbours = next(iter(self._lifetimes.values())).has_neighbours = True

    def calling(self, call: _Arguments) -> None:
        """Note the call that the task is about to make."""
        with self._lock, self.paused():
            lifetime, (function, *arguments) = self._lifetimes[self._row()], call
            lifetime.call, lifetime.named = call, NamedCall(self._naming, self._places, function, arguments)
            if self._view.blindness:
                self._running, self._call = call, lifetime.named
                self._mention(lifetime.named.mentions, None)
                self._running = self._call = None

    def returned(self, paths: Sequence[str]) -> None:
        self._lifetimes[self._row()].returns_paths = True

    def end_task(self, result: Any) -> bytes:
        """Return the encoded `BatchUsage` of the task, which has returned this."""
        with self._lock, self.paused():
            use = self._use(self._take(is_final=True, result=result), result, is_final=True)
            use = use._replace(own=[*use.own, *self._values.pop(self._row(), ())])
            self._with_paths = [0] if self._lifetimes.pop(self._row()).returns_paths else []
            usage = self._usage([(0, use)], *self._log.news(is_final=True))
            self._left, self._with_paths = {}, []
            # Whatever counts for a task counts for all that are older too.
            oldest = next(iter(self._lifetimes.values()), None)
            self._status[HAS_CHANGED_INPUTS] = bool(oldest and oldest.has_changed_inputs)
            return usage

    def _take(self, *, is_final: bool, result: Any = None) -> Accesses:
        """Empty the view, even for a checkpoint. The other tasks get their share of it in `_use`."""
        if lifetime := self._lifetimes.get(self._row()):
            self._running, self._call, self._began = lifetime.call, lifetime.named, lifetime.began
            if self._is_blind and not self._view.blindness and lifetime.call:  # A neighbour's end has taken that news.
                self._mention(mentions_in(lifetime.call[1:], result), lifetime.began)
        accesses = super()._take(is_final=True, result=result)
        self._running = self._call = None
        self._is_blind |= bool(accesses.blind)
        return accesses

    def _use(self, accesses: Accesses, result: Any, *, is_final: bool) -> Use:
        lifetime, in_result = self._lifetimes[self._row()], NamedCall(self._naming, self._places, None, result)
        self._share_out(accesses, in_result)
        own = self._own_findings(lifetime, in_result)
        if is_final and not self._is_blind:
            for kind, path, _ in own:
                if kind in KINDS_OF_OUTPUT:
                    self.on_write(path)
        if lifetime.has_neighbours and any(kind in KINDS_OF_OUTPUT for kind, _, _ in own):
            own.append((Kind.CONCURRENT, "", None))
        if result is not None and lifetime.touches and self._names_the_project(result):
            own.append((Kind.PROJECT_FOLDER, "", self._watching.project))
        length = len(self._log.facts)
        return Use(self._log.id, length, sorted(lifetime.found), own=[(*finding, 0) for finding in own])

    def _unfinished(self, use: Use, accesses: Accesses) -> list[Fact]:
        """Any of the task's neighbours may have written these, and may go on with that."""
        written = [fact for fact in use.own if fact[0] in KINDS_OF_OUTPUT and is_file(fact[2])]
        is_alone = not self._lifetimes[self._row()].has_neighbours
        return [
            (Kind.BEGUN if is_alone and kind == Kind.WROTE else Kind.AMENDED, path, state, 0)
            for kind, path, state, _ in written
        ]

    def _share_out(self, accesses: Accesses, in_result: NamedCall) -> None:
        """Enter what has been used since the view was last emptied, for every task that runs."""

        @functools.cache
        def named() -> set[str]:
            return in_result.paths.union(*(each.named.paths for each in self._lifetimes.values() if each.named))

        # A task that has only just named a log has yet to add to it, as the one that ends has. It is no input.
        logs = {touch.path for touch in self._lifetimes[self._row()].touches if touch.access & Access.APPEND}
        paths = [entry for entry in accesses.paths if entry[1] != Access.MENTION or entry[0] not in logs]
        account = self._account(accesses._replace(paths=paths), named, is_final=True)
        self._left |= {path: (state, accesses.ended, None) for path, state in account.left.items()}
        found = [self._log.add(finding) for finding in (*account.found, *account.consumed)]
        touches = [_Touch(*entry, is_reported=entry[0] in account.left) for entry in accesses.paths]
        for touch in touches:
            if touch.access & Access.PRIVATE and touch.found is touch.left is None:  # It may be about to be made.
                self._accountant.note_private(touch.path, self._places)
        if found or touches:
            for lifetime in self._lifetimes.values():
                lifetime.found.update(found)
                lifetime.touches += touches
                lifetime.has_changed_inputs |= bool(account.consumed)

    def _own_findings(self, lifetime: _Lifetime, in_result: NamedCall) -> list[Finding]:
        """Return the facts of the task's own that it would have if the view had not been emptied in its lifetime."""
        if not lifetime.touches:
            return []
        first: dict[str, _Touch] = {}
        last: dict[str, _Touch] = {}
        accesses: dict[str, int] = {}
        for touch in lifetime.touches:
            first.setdefault(touch.path, touch)
            before = accesses.get(touch.path, 0)
            accesses[touch.path] = before | (touch.access & ~Access.LOOKS if before & Access.REPLACES else touch.access)
            if touch.access & Access.CHANGES:
                last[touch.path] = touch
        for touch in list(last.values()):
            # The view may have been emptied just before a folder came here.
            if touch.access & Access.MOVE and touch.left is None and state_of(touch.path) == FOLDER:
                for path, _ in paths_below(touch.path):
                    first[path] = last[path] = _Touch(path, Access.WRITE, None, None)
                    accesses[path] = Access.WRITE
        held, paths = _open_for_writing() if last else (), []
        for path, access in accesses.items():
            access, left = access & ~Access.HELD, first[path].left
            if path in held:
                access, left = access | Access.HELD, state_of(path)
            elif path in last:
                left = dependable(path, state_of(path))
            if path in last and not _is_same(path, first[path].found, left):
                access |= Access.CHANGED
            paths.append((path, access, first[path].found, left))
        named = functools.cache(lambda: in_result.paths.union(lifetime.named.paths if lifetime.named else ()))
        account = self._accountant.account(Accesses(paths), self._places, named)
        for path, _, _, left in paths:
            latest = last.get(path)
            if latest and left != latest.left and path not in held and (latest.is_reported or path in account.left):
                self._left[path] = left, time.time_ns(), None
                latest.left, latest.is_reported = left, True
        return list(map(self._distant.with_digest, account.own)) if self._distant else account.own


def _is_same(path: str, then: PathState, now: PathState) -> bool:
    """Return whether two dependable states of a path are alike. Either may have a digest in place of its times."""
    if not (is_file(then) and is_file(now)) or then[0] != now[0]:
        return bool(then == now)
    if not then[3]:
        return bool(then[1] == now[1])
    return bool(then[3] == (now[3] or digest_of(path, now)))


def _open_for_writing() -> Collection[str]:
    if sys.platform != "linux":
        return ()
    from .linux.threads import open_for_writing

    return open_for_writing(os.getpid())

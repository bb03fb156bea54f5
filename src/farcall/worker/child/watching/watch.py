"""Follows the tasks of a child, and says with each batch what they used.

After a task, its accesses are taken from the view and turned into facts. Most facts go into the process's log, and the
task's `Use` points into that. A task that has touched nothing costs only a look at one shared byte.
"""

import contextlib
import functools
import itertools
import os
import pathlib
import sys
import threading
import time
import types
from collections.abc import Callable, Collection, Coroutine, Hashable, Sequence
from typing import TYPE_CHECKING, Any

from ....packing import copied_paths
from ....protocol.cells import SCALARS, is_atom
from ....protocol.facts import KINDS_OF_OUTPUT, KINDS_OF_PATH, BatchUsage, Fact, Kind, Use, Watching
from ....protocol.pipes import SharedStatus
from ....protocol.requests import Request
from ....protocol.streams import TaskStream, call_digest
from ....shipping.importing import finder
from ....system.file_states import PathState, file_system_in_view, is_file
from .account import Account, Accountant, Finding, presence
from .distance import DistantClient
from .environment import Environment
from .fresh_starts import FreshStarts
from .labels import PAUSED
from .log import ProcessLog
from .mentions import Mentions, mentions_in
from .naming import NamedCall, Naming, existing_in, identity_of, paths_from
from .opening_a_view import open_view
from .scope import Scope
from .trail import Access, Accesses
from .views import BLIND

if TYPE_CHECKING:
    from .lookout import Lookout


class TaskWatch:
    """The runner's handle on watching. There is one in each child of a run with a journal.

    `row` gives the position of the running task. In a copy of the project, a `lookout` shares the view.
    """

    def __init__(
        self, request: Request, scratch: str, status: SharedStatus, row: Callable[[], int], lookout: "Lookout | None"
    ) -> None:
        self._row, self._pid, self._lock = row, os.getpid(), threading.RLock()
        self._watching = Watching.decode(request.watching)
        self._distant = None if self._watching.file_system == file_system_in_view() else DistantClient()
        scope = Scope(scratch, lookout)
        self._view = open_view(self._watching.view, scope, status)
        self._accountant = Accountant(scope)
        self._environment = Environment(self._view.announce)
        self._log, self._naming, self._fresh_starts = ProcessLog(), Naming(), FreshStarts()
        self._fresh_starts.has_run_an_initializer = request.child_setup[0] is not None
        # The functions of which a call has read a path that it named. Later calls may name it too, and not read it.
        self._naming_functions: set[Hashable] = set()
        self._call: NamedCall | None = None
        # What stands for the batch's function before it is loaded.
        self._function: Hashable = None
        self._surroundings: bytes | None = None
        self._told_view: object = None
        self._end_batch: Callable[[], object] = lambda: None
        self._places: tuple[str, ...] = ()
        # In a copy of the project, this restates what was found there.
        self.as_at_home: Callable[[BatchUsage], BatchUsage] = lambda usage: usage
        # This is told of each path that a task is known to have changed.
        self.on_write: Callable[[str], object] = len
        self._start_batch()
        if self._view.blindness:
            self._log.add((Kind.BLIND, self._view.blindness, None))

    def _start_batch(self) -> None:
        # By position: what the tasks from there on have used.
        self._uses: dict[int, Use] = {}
        self._values: dict[int, list[Fact]] = {}
        self._with_paths: list[int] = []
        self._left: dict[str, tuple[PathState, int, bool | None]] = {}
        self._running: tuple[Any, tuple[Any, ...], dict[str, Any]] | None = None
        self._is_untracked, self._began = False, time.time_ns()

    @property
    def is_full(self) -> bool:
        """Whether the process should end after this batch."""
        return self._log.is_full

    @property
    def is_behind(self) -> bool:
        """Whether tasks that have ended may have used something that `report` does not know of."""
        return self._is_untracked and self._has_news()

    def paused(self) -> contextlib.AbstractContextManager[None]:
        """Return a context within which this thread's accesses are farcall's own, and do not count."""
        return self._view.labels.instead(PAUSED)

    def before_import(self, module: str) -> None:
        """Have the task halted if the module's file is overwritten. Its text comes from memory, so no view would."""
        if self._watching.overwritten and (file := finder.source_of(sys.modules.get(module))):
            path = os.path.realpath(file)
            if (original := finder.originals.get(path, path)) in self._watching.overwritten:
                os.access(original, os.F_OK)

    def ignoring_imports(self) -> contextlib.AbstractContextManager[None]:
        """Return a context within which the modules that are imported or looked for are farcall's own."""
        return self._environment.ignoring_imports()

    def wants_a_new_process(self, request: Request) -> bool:
        """Return whether this batch should go to a fresh child, whose log holds no other task's data."""
        return self._fresh_starts.is_due(Watching.decode(request.watching), request.calls[0].function.cell)

    def begin(self, request: Request, end_batch: Callable[[], object]) -> None:
        """Start a batch. The initializer has run. `end_batch` makes the running task its last."""
        self._end_batch = end_batch
        self._start_batch()
        self._function = request.calls[0].function.cell
        # The quickest tasks are not followed one by one. Whatever one of them uses concerns them all.
        self._is_untracked = not request.tracked
        self._settle(0)

    identity_of = staticmethod(identity_of)

    def wrap(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Return what to call in place of a task's function."""
        if self._is_untracked:
            return function
        if function is pathlib.Path:
            return functools.partial(self._make_path, function)
        return self._watched(function)

    def _make_path(self, cls: type, *args: Any, **keywords: Any) -> Any:
        """Make a `Path` as a task. From plain text that runs no code which could have kept anything, so it depends on
        nothing.
        """
        if keywords or not all(map(is_atom, args)):
            return self._watched(cls)(*args, **keywords)
        with self._lock:
            self._settle(self._row() + 1)
            self._uses[self._row()] = Use(self._log.id, 0)
        return cls(*args)

    def _watched(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap a function so that what each call has used is entered when it ends."""
        has_news, environment, modules = self._view.has_news, self._environment, sys.modules
        identity, naming_functions = identity_of(function), self._naming_functions
        is_blind = bool(self._view.blindness)

        def watched(*args: Any, **keywords: Any) -> Any:
            if has_news[0]:
                self._settle(self._row())
            self._running, self._began = (function, args, keywords), time.time_ns()
            if is_blind or (naming_functions and identity in naming_functions):
                self._look_at_arguments()
            value = None
            try:
                value = function(*args, **keywords)
                return self._awaiting(value) if type(value) is types.CoroutineType else value
            finally:
                is_due = has_news[0] or self._call or len(modules) != environment.modules
                if is_due and type(value) is not types.CoroutineType:
                    self._close(value)

        return watched

    def used_value(self, label: str, digest: bytes, position: int, stream: TaskStream | None = None) -> None:
        """Note that the task at this position depends on a value that came with its call, such as its stream's seed."""
        if stream and self._watching.may_have_needs:
            digest += call_digest(stream)
        with self._lock:
            self._values.setdefault(position, []).append((Kind.VALUE, label, digest, 0))

    def returned(self, paths: Sequence[str]) -> None:
        """Note that the running task's result holds these paths."""
        self._with_paths.append(self._row())

    def end(self) -> bytes:
        """End a batch, and return its encoded `BatchUsage`."""
        if self.is_behind:
            with self._lock, self.paused():
                self._running = None
                self._uses = {0: self._use(self._take(is_final=True), None, is_final=True)}
        self._settle(None)
        self._end_batch = lambda: None  # It holds the batch's results.
        return self.report(is_final=True)

    def report(self, *, is_final: bool = False) -> bytes:
        """Return the encoded `BatchUsage` of the tasks that have ended. Any thread may ask."""
        with self._lock, self.paused():
            uses = dict(self._uses)
            if self._values:
                use = uses[0]
                for position in sorted({*uses, *self._values, *(position + 1 for position in self._values)}):
                    use = self._uses.get(position, use)
                    uses[position] = use._replace(own=(*use.own, *self._values.get(position, ())))
            distinct = [next(alike) for _, alike in itertools.groupby(sorted(uses.items()), lambda entry: entry[1])]
            return self._usage(distinct, *self._log.news(is_final=is_final))

    def inputs_so_far(self) -> bytes:
        """Return the encoded `BatchUsage` of the running task, for its checkpoint."""
        with self._lock, self.paused():
            use = self._use(accesses := self._take(is_final=False), None, is_final=False)
            # It goes on writing after the checkpoint, so for its result those files only have to be there.
            outputs = KINDS_OF_OUTPUT | {Kind.GROWING}
            own = [fact for fact in use.own if fact[0] not in outputs] + self._values.get(self._row(), [])
            for kind, path, state, _ in use.own:
                if kind in outputs and state is not None:
                    own.append((Kind.EXISTS, path, presence(state), 0))
            own += self._unfinished(use, accesses)
            return self._usage([(0, use._replace(own=own))], 0, self._log.facts)

    def _unfinished(self, use: Use, accesses: Accesses) -> list[Fact]:
        """Return the files that the running task has written so far, other than logs, which it only appends to."""
        outputs = {path for kind, path, _, _ in use.own if kind in (*KINDS_OF_OUTPUT, Kind.GROWING)}
        return [
            (Kind.BEGUN if access & Access.REPLACES else Kind.AMENDED, path, left, 0)
            for path, access, _, left in accesses.paths
            if path in outputs
            and is_file(left)
            and (access & (Access.REPLACES | Access.READ) or not access & Access.APPEND)
        ]

    def follow(self, request: Request) -> None:
        """Take over the folders and variables of a batch, before any of the user's code runs for it."""
        self._watching = Watching.decode(request.watching)
        with self.paused():
            if request.surroundings != self._surroundings:
                self._surroundings = request.surroundings
                self._environment.look_again()
            folder = os.getcwd() if os.path.exists(os.curdir) else os.sep
            self._places = folder, copied_paths.root + self._watching.project
            if self._told_view != (told := (self._places, self._watching.overwritten, self._watching.may_outlive)):
                self._told_view = told
                self._view.begin(*told)

    def _has_news(self) -> bool:
        return bool(self._view.has_news[0]) or len(sys.modules) != self._environment.modules

    def _settle(self, position: int | None) -> None:
        """Enter what was used outside any task: by an import, by the initializer, or by a thread that still runs."""
        with self._lock, self.paused():
            self._running = None
            if self._has_news():
                account = self._account(self._take(is_final=True), tuple, is_final=True)
                for finding in (*account.found, *account.consumed):
                    self._log.add(finding)
            if position is not None:
                self._uses[position] = Use(self._log.id, len(self._log.facts))

    def _look_at_arguments(self) -> None:
        """Find the paths that the running call names. That is done before the call, which may change its arguments."""
        with self._lock, self.paused():
            call = self._named_call()
            assert call
            if self._view.blindness:
                self._mention(call.mentions, None)

    def _named_call(self) -> NamedCall | None:
        if self._running and not self._call:
            function, *arguments = self._running
            self._call = NamedCall(self._naming, self._places, function, arguments)
        return self._call

    def _mention(self, mentions: Mentions, since: int | None) -> None:
        """Count these as used. Code that is not watched may use any path that it is given, and any text that names a
        file.
        """
        folder = self._places[0]
        paths = paths_from(folder, mentions.paths) | existing_in(folder, mentions.texts)
        if call := self._named_call():
            paths |= self._naming.spelled_inputs(call)
        if paths:
            self._view.mention(sorted(paths), since)

    async def _awaiting(self, coroutine: Coroutine[Any, Any, Any]) -> Any:
        value = None
        try:
            return (value := await coroutine)
        finally:
            self._close(value)

    def _close(self, value: Any) -> None:
        """Enter what the task that has just returned this value has used."""
        if os.getpid() != self._pid:
            return
        with self._lock, self.paused():
            position, result = self._row(), None if type(value) in SCALARS else value
            self._uses[position] = self._use(self._take(is_final=True, result=result), result, is_final=True)
            self._uses[position + 1] = Use(self._log.id, len(self._log.facts))
            # A later task may be halted, and would take this one's result with it. Its changes must not be made twice.
            if self._watching.overwritten and self._uses[position].own:
                self._end_batch()
            self._call = self._running = None

    def _take(self, *, is_final: bool, result: Any = None) -> Accesses:
        """Return the running task's accesses. If it may have used files unseen, those that it mentions are added."""
        if self._running and (self._view.blindness or self._view.has_news[0] == BLIND):
            self._mention(mentions_in(self._running[1:], result), self._began)
        if not self._view.has_news[0]:
            return Accesses()
        return self._view.take(is_final=is_final)

    def _use(self, accesses: Accesses, result: Any, *, is_final: bool) -> Use:
        """Enter the running task's facts in the log, and return its use of them."""
        ending = NamedCall(self._naming, self._places, None, (self._running and self._running[1:], result))
        account = self._account(accesses, lambda: ending.paths, is_final=is_final)
        call = self._named_call() if account.found or account.consumed else self._call
        earlier = self._log.read_under(call.number, call.paths) if call and call.paths else ()
        found = [self._enter(finding, call) for finding in account.found]
        length = len(self._log.facts)
        for finding in account.consumed:
            self._enter(finding, call)
        own = [(*finding, 0) for finding in account.own]
        if result is not None and (account.left or found) and self._names_the_project(result):
            own.append((Kind.PROJECT_FOLDER, "", self._watching.project, 0))
        return Use(self._log.id, length, found, call.number if call else 0, sorted(earlier), own)

    def _names_the_project(self, result: Any) -> bool:
        return any(text.startswith(self._places[1] + os.sep) for text in mentions_in(result).texts)

    def _enter(self, finding: Finding, call: NamedCall | None) -> int:
        """Add a finding to the log, and return its position. One that only the call's arguments name is tied to its
        function.
        """
        kind, name, _ = finding
        if call and kind in KINDS_OF_PATH and call.alone_names(name):
            self._naming_functions.add(identity_of(call.function))
            self._fresh_starts.note(finding, self._function, is_named=True)
            return self._log.add(finding, call.number)
        self._fresh_starts.note(finding, self._function, is_named=False)
        return self._log.add(finding)

    def _account(self, accesses: Accesses, named: Callable[[], Collection[str]], *, is_final: bool) -> Account:
        """Turn accesses into facts, and add those about variables, packages and programs."""
        self._naming.links.update({path: found for path, _, found, _ in accesses.paths if type(found) is str})
        account = self._accountant.account(accesses, self._places, named)
        if accesses.uses_working_folder and (account.found or account.own or account.consumed):
            account.found.append((Kind.WORKING_FOLDER, "", self._places[0]))
        if accesses.blind:
            account.found.append((Kind.BLIND, accesses.blind, None))
        account.found += self._environment.findings(accesses, is_final=is_final)
        if self._distant:
            for findings in account.found, account.consumed, account.own:
                findings[:] = map(self._distant.with_digest, findings)
        account.found += map(self._accountant.of_source, sorted(self._environment.new_sources()))
        for path, state in account.left.items():
            self._left[path] = state, accesses.ended, path in self._left
            if self._running and not accesses.blind and not self._view.blindness:
                self.on_write(path)
        return account

    def _usage(self, uses: Sequence[tuple[int, Use]], start: int, facts: Sequence[Fact]) -> bytes:
        folders = None
        if self._distant:
            own = (fact for _, use in uses for fact in use.own)
            paths = [*(fact[1] for fact in (*facts, *own) if fact[0] in KINDS_OF_PATH), *self._left]
            folders = self._distant.folders_of(paths)
        usage = BatchUsage(uses, self._log.id, start, facts, self._with_paths, self._left, folders, sys.prefix)
        return self.as_at_home(usage).encode()

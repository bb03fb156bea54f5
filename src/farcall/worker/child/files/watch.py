"""Follows the tasks of a child, and says with each batch which files they depend on."""

import functools
import mmap
import os
import pickle
import socket
import threading
import time
import types
from collections.abc import Callable, Coroutine, Sequence
from typing import Any

from ....protocol.batches import encode
from ....protocol.cells import SCALARS
from ....protocol.files import Kept, Kind, Seen, Touched
from ....protocol.requests import Request
from ....system.disk import status_of
from ....system.file_states import names_in, stamp_of
from . import hooks
from .account import Account
from .memory import Code, Memory, ReadLog
from .mentions import NOTHING, Mentions, may_hold_paths, mentions_in, names_paths
from .reach import lasting_in
from .states import States
from .trail import Trail


class FileWatch:
    """There is one in a child whose tasks are watched. `row` gives the position of the running task."""

    def __init__(self, scratch: str, project: str, row: Callable[[], int]) -> None:
        self.trail, self._states, self._memory = Trail(), States(scratch, project), Memory()
        self._row, self._pid, self._lock = row, os.getpid(), threading.RLock()
        self._blob_has_paths = functools.lru_cache(256)(functools.partial(_blob_has_paths, scratch))
        # The function of the latest task, and what is lasting among its arguments.
        self._roots: list[Any] = [None]
        self._code, self._logs = Code(), list[ReadLog]()
        self._arguments: Any = ()
        self._account: Account | None = None
        self._is_bare, self._began = False, time.time_ns()
        self.trail.on_folder = lambda folder: self._open_account().look_into(folder)
        hooks.install(self.trail)

    def begin(self, request: Request) -> None:
        """Before a batch, and after the initializer."""
        with self.trail:
            self._states.folder = os.getcwd() if os.path.exists(os.curdir) else os.sep
            self._own: dict[int, list[Seen]] = {}
            self._kept: list[tuple[int, Sequence[Kept]]] = []
            self._writes: list[tuple[int, int, str, object]] = []
            self._closed, self._began = -1, time.time_ns()
            if steps := self.trail.take():  # Of the initializer, or of a thread that an earlier task left running.
                account = Account(self._states, self._memory, Code(), NOTHING, self._began)
                account.follow(step._replace(is_import=True) for step in steps)
                account.close(NOTHING)
            self._looks_first = self._memory.depends_on_arguments or may_hold_paths(request, self._blob_has_paths)
            # The quickest tasks are not followed one by one. Whatever one of them reads concerns them all.
            self._is_bare = not (self._looks_first or request.tracked)

    @property
    def is_behind(self) -> bool:
        """Whether tasks that have ended may depend on files that `report` does not know of."""
        return self._is_bare and bool(self.trail.steps or self.trail.read)

    def wrap(self, function: Callable[..., Any]) -> Callable[..., Any]:
        if self._is_bare:
            self._turn_to(function, ())
            return function
        trail = self.trail

        def watched(*args: Any, **keywords: Any) -> Any:
            self._arguments, self._began = (args, keywords), time.time_ns()
            if function is not self._roots[0]:
                self._turn_to(function, (*args, *keywords.values()))
            if self._looks_first:
                self._open_account()
            value = None
            try:
                value = function(*args, **keywords)
                return self._awaiting(value) if type(value) is types.CoroutineType else value
            finally:
                if (trail.steps or trail.read or self._account) and type(value) is not types.CoroutineType:
                    self._close(value, self._row())

        return watched

    def returned(self, paths: Sequence[str]) -> None:
        """The running task's result holds these, and a later task of the batch may be given it."""
        self._looks_first = not self._is_bare
        with self._lock, self.trail:
            if (position := self._row()) != self._closed:
                account = Account(self._states, self._memory, self._code, NOTHING, self._began)
                account.close(Mentions(set(paths), set()))
                self._enter(account, position)

    def end(self) -> bytes:
        """After a batch."""
        if self.is_behind:
            self._close(None, 0)
            del self._kept[:-1]
            self._kept = [(0, logs) for _, logs in self._kept]
        with self.trail:
            self._memory.look_for_keeping(self._code, self._roots)
        self._roots, self._code, self._arguments = [None], Code(), ()
        return self.report(is_final=True)

    def report(self, *, is_final: bool = False) -> bytes:
        """The encoded `Touched` of the tasks that have ended. Any thread may ask."""
        with self._lock:
            own: Any = {position: list(map(tuple, files)) for position, files in self._own.items()}
            logs = self._memory.parts_to_send(is_final=is_final)
            return Touched(own, self._kept, logs, self._writes, self._states.folder, _MACHINE).encode()

    def inputs_so_far(self) -> bytes:
        """What the running task's state may rest on, for `go_on_from`."""
        with self._lock, self.trail:
            account = self._open_account()
            account.follow([self.trail.steps.pop(0) for _ in range(len(self.trail.steps))])
            kept = [seen for log in self._logs for seen in log.files if seen.kind in (Kind.FILE, Kind.LISTING)]
            files = [*account.inputs_so_far(), *self._own.get(self._row(), ()), *kept]
            return encode(list(dict.fromkeys(map(tuple, files))))

    def go_on_from(self, inputs: bytes) -> str | None:
        """The running task takes these over from an earlier attempt; unless one has changed, which is returned."""
        with self._lock, self.trail:
            files = list(map(Seen._make, pickle.loads(inputs)))
            if changed := next((seen.path for seen in files if not self._still_holds(seen)), None):
                return changed
            if files:
                self._own.setdefault(self._row(), []).extend(files)
            return None

    def _still_holds(self, seen: Seen) -> bool:
        stamp = stamp_of(path := self._states.here(seen.path))
        if isinstance(seen.content, tuple):  # The task may have added to it.
            return set(names_in(path, seen.content[0]) or ()) >= set(seen.content[1:])
        if seen.stamp is None or (
            stamp and (stamp == seen.stamp or (not seen.content and stamp[:2] == seen.stamp[:2]))
        ):
            return True
        return bool(stamp and seen.content and self._states.digests.of(path, stamp) == seen.content)

    async def _awaiting(self, coroutine: Coroutine[Any, Any, Any]) -> Any:
        value = None
        try:
            return (value := await coroutine)
        finally:
            self._close(value, self._row())

    def _turn_to(self, function: Any, arguments: Sequence[Any]) -> None:
        with self._lock, self.trail:
            self._memory.look_for_keeping(self._code, self._roots)
            self._roots = [function, *lasting_in(arguments)]
            self._code = self._memory.code_of(self._roots, self._states.folder)
            self._logs, self.trail.usual = self._memory.logs_for(self._code), self._code.usual
            self._depend(self._row(), self._logs)

    def _open_account(self) -> Account:
        with self._lock, self.trail:
            if not self._account:
                arguments = mentions_in(self._arguments)
                self._account = Account(self._states, self._memory, self._code, arguments, self._began)
            return self._account

    def _close(self, value: Any, position: int) -> None:
        if os.getpid() != self._pid:
            return
        with self._lock, self.trail:
            account, usual, folder = self._open_account(), self._code.usual, self._states.folder
            for spelled in self.trail.read & usual.keys():
                if not _has_ctime(os.path.join(folder, spelled), usual[spelled]):
                    del usual[spelled]
                    self._code.log.add(Seen(int(Kind.UNCLEAR), spelled, None, None))
            steps = self.trail.take()
            account.follow(steps)
            logs = account.close(NOTHING if type(value) in SCALARS else mentions_in(value))
            if account.usual:
                paths = {step.path: self._states.absolute(step.path) for step in steps}
                usual.update({spelled: account.usual[path] for spelled, path in paths.items() if path in account.usual})
            self._account, self._arguments, self._closed = None, (), position
            self._enter(account, position)
            self._depend(position, [*self._logs, *logs])
            self._looks_first |= self._memory.depends_on_arguments and not self._is_bare

    def _enter(self, account: Account, position: int) -> None:
        if account.own:
            self._own.setdefault(position, []).extend(dict.fromkeys(account.own))
        name = self._states.recorded_path
        self._writes += [(position, int(how), name(path), change) for how, path, change in account.writes]

    def _depend(self, position: int, logs: Sequence[ReadLog]) -> None:
        if self._kept and self._kept[-1][0] == position:
            del self._kept[-1]
        if (kept := self._memory.positions_in(logs)) != (self._kept[-1][1] if self._kept else []):
            self._kept.append((position, kept))


_MACHINE = socket.gethostname()


def _has_ctime(path: str, ctime: int) -> bool:
    try:
        return status_of(path).st_ctime_ns == ctime
    except OSError:
        return False


def _blob_has_paths(folder: str, name: str) -> bool:
    with open(os.path.join(folder, name), "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        return names_paths(data)

"""Has a child's tasks run in a copy of the client's project, as they do on a host of `ssh://`.

The host's agent owns the copy and moves the files. A child only tells it, over a socket, what a batch needs and when
tasks have finished writing. Paths in those messages are the client's.
"""

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Collection, Sequence
from typing import Any

from ...errors import FarcallError
from ...packing import copied_paths
from ...packing.cloudpickle_internals import before_filling_functions
from ...packing.relocation import relocate
from ...protocol.facts import KINDS_OF_PATH, BatchUsage, Fact, Kind
from ...protocol.pipes import UNTRACKED, SharedStatus
from ...system.open_files import inodes_being_written, inodes_mapped_for_writing
from .agent_line import AgentLine
from .sent_libraries import load_as_sent
from .watching.labels import PAUSED
from .watching.lookout import Lookout
from .watching.mentions import mentions_in
from .watching.opening_a_view import open_view
from .watching.scope import EmptyScope
from .watching.views import FileView

_ADVICE = (
    "On this host the task ran in a copy of {project}. Paths outside that folder are the host's own. To have a file or "
    "folder sent, put it or a link to it there, and give it to the task as a pathlib.Path, list it in "
    "Executor(files=...), or make the task depend on the one that writes it."
)


class ProjectCopy:
    """The child's handle on its copy. Making one moves the process there. `address` is the agent's socket.

    The ranks of a task give the name of their `gang`, and get one copy between them.
    """

    def __init__(self, address: str, status: SharedStatus, gang: str) -> None:
        self._status, self._pid, self._line = status, os.getpid(), AgentLine(address, status, gang)
        self._is_a_gangs = bool(gang)
        self._ask, self._transfer = self._line.ask, self._line.transfer
        copied_paths.root, copied_paths.project, self._first_folder = self._ask("layout")
        os.chdir(copied_paths.root + self._first_folder)
        relocate(copied_paths.project, copied_paths.in_copy(copied_paths.project))
        copied_paths.resolve_at_home = functools.lru_cache(1000)(self._resolve_at_home)
        before_filling_functions(_move_its_file)
        load_as_sent(self._is_a_tasks_work)
        # What the running batch's dependencies have left.
        self._inherited: Collection[str] = ()
        # What the tasks of this batch have left, as far as it has gone home; and the same in the order of its sendings.
        self.left: list[str] = []
        self.sent: list[str] = []
        # By position: why the files of a task could not go home. `UNTRACKED` stands for all.
        self.failures: dict[int, str] = {}
        self._is_setting_up = self._has_begun = False
        self.lookout, self._view = Lookout(self._line, is_alone=not gang), FileView()
        # What the set-up of this process was refused. Any of its tasks may rest on that.
        self._refusal = ""
        # This hears of each file that cannot be sent, either way, before a task fails for it.
        self.on_trouble: Callable[[str], object] = lambda reason: None

    def watch(self, *, may_trace: bool) -> None:
        """Open a view for the lookout, unless a journal has done so. None of the user's code has run yet."""
        if not self.lookout.has_a_view:
            self._view = open_view("kernel" if may_trace else "python", EmptyScope(self.lookout), self._status)

    def paused(self) -> contextlib.AbstractContextManager[None]:
        """Return a context within which this thread's accesses are farcall's own, for a view that `watch` opened."""
        return self._view.labels.instead(PAUSED)

    def begin(self, listed: Collection[str], left: Collection[str], folder: str | None, *, has_journal: bool) -> None:
        """Make the copy hold the entries of `files=`, what the batch's dependencies have left, and its folder."""
        self.left, self.sent, self.failures, self._inherited = [], [], {}, left
        self._has_begun = False
        if not folder or not copied_paths.is_in_project(folder):
            folder = self._first_folder
        held = self._open_inodes()
        mapped = inodes_mapped_for_writing() if held else ()
        begin = "begin_once" if self._is_a_gangs else "begin"
        self._transfer(begin, listed, left, folder, {inode: inode in mapped for inode in held}, has_journal)
        self.lookout.begin()
        self._is_setting_up = self._has_begun = True

    def catch_up(self) -> bool:
        """Return whether a concurrent task that has just come can join those that work in the copy."""
        is_current = bool(self._transfer("catch_up"))
        self.lookout.begin()
        return is_current

    def join(self, listed: Collection[str], left: Collection[str]) -> None:
        """Add to the copy what `begin` would put there, and take nothing away."""
        self._transfer("bring", listed, False)
        self._transfer("bring_alone", left)
        self._inherited = {*self._inherited, *left}

    def bring_for_every_task(self, arguments: object) -> None:
        self._transfer("bring", _paths_in(arguments), True)

    def take_over(self, left: Sequence[str]) -> None:
        """Bring what the running task had left when it saved its checkpoint."""
        self._transfer("bring_alone", left)
        self._note_left(left)

    def wrap(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap a task's function so that the paths in its arguments are there, and a missing file is explained."""

        def in_copy(*args: Any, **keywords: Any) -> Any:
            self.before_call(args, keywords)
            try:
                return function(*args, **keywords)
            except FileNotFoundError as error:
                self.explain(error)
                raise
            finally:
                self._raise_a_refusal()

        return in_copy

    def before_call(self, args: object, keywords: object) -> None:
        if self._is_setting_up:
            self._is_setting_up = False
            self._refusal = self._refusal or self.lookout.take_refusal()
            self._ask("keep_changes")
        if self._refusal:
            raise FarcallError(self._refusal)
        if copied_paths.has_seen_paths and (paths := _paths_in((args, keywords))):
            self._transfer("bring", paths, False)

    def explain(self, error: FileNotFoundError) -> None:
        error.add_note(_ADVICE.format(project=copied_paths.project))

    def has_changes(self) -> bool:
        """Return whether anything in the copy has yet to go home. Any thread may ask."""
        return bool(self._ask("has_changes"))

    def send_home(self, *, but_open_files: bool = False) -> None:
        """Wait until all that has changed in the copy has changed at home too."""
        if not self._has_begun or os.getpid() != self._pid:
            return
        try:
            left, failures = self._transfer("send_home", self._open_inodes() if but_open_files else ())
            self._note_left(left)
            self.failures = failures | self.failures
            for reason in failures.values():
                self.on_trouble(reason)
            self._raise_a_refusal()  # That of a coroutine, or of a thread.
        except Exception as error:
            self.on_trouble(str(error))
            raise

    def end_batch(self) -> None:
        """Let other copies have the locks that this batch has taken. A gang keeps its own until its last rank ends."""
        if os.getpid() == self._pid and not self._is_a_gangs:
            with contextlib.suppress(Exception):  # Without a connection, they are gone already.
                self._ask("end_batch")

    def send_the_rest_home(self) -> None:
        """Send what was written after the last batch. There is no task left to fail, so a failure is printed."""
        self.failures = {}
        try:
            self.send_home()
        except Exception as error:
            self.failures[UNTRACKED] = str(error)
        for reason in set(self.failures.values()):
            print(f"farcall: {reason}", file=sys.stderr)

    def failure_of(self, row: int) -> FarcallError | None:
        """Return the error for a task whose files could not go home."""
        reason = self.failures.get(row) or self.failures.get(UNTRACKED)
        return FarcallError(reason) if reason else None

    def as_at_home(self, usage: BatchUsage) -> BatchUsage:
        """Give each fact about the copy the state that its path had at home, where the journal will judge it."""
        left: list[Fact] = [(Kind.WROTE, path, state, 0) for path, (state, _, _) in usage.left.items()]
        facts = {*usage.facts, *left, *(fact for _, use in usage.uses for fact in use.own)}
        ours = [fact for fact in facts if fact[0] in KINDS_OF_PATH and copied_paths.is_in_copy(fact[1])]
        findings = [(kind, copied_paths.at_home(path), state) for kind, path, state, _ in ours]
        states = dict(zip(ours, self._ask("states_at_home", findings), strict=True)) if ours else {}

        def restated(fact: Fact) -> Fact:
            return fact[0], fact[1], states.get(fact, fact[2]), fact[3]

        return usage._replace(
            uses=[(position, use._replace(own=list(map(restated, use.own)))) for position, use in usage.uses],
            facts=list(map(restated, usage.facts)),
            left={path: (state, *usage.left[path][1:]) for _, path, state, _ in map(restated, left)},
            copy_root=copied_paths.root,
        )

    def _is_a_tasks_work(self, path: str) -> bool:
        """Return whether this batch, or a task that it depends on, has written a file of the copy."""
        path = copied_paths.at_home(path)
        if path in self._inherited or path in self.left:
            return True
        return os.getpid() == self._pid and bool(self._ask("has_changed", path))

    def _resolve_at_home(self, path: str) -> str:
        return str(self._ask("resolve_at_home", path)) if os.getpid() == self._pid else path

    def _open_inodes(self) -> set[int]:
        return set(inodes_being_written(os.stat(copied_paths.root).st_dev))

    def _note_left(self, paths: Sequence[str]) -> None:
        if paths:
            self.left = sorted({*self.left, *paths})
            self.sent += paths

    def _raise_a_refusal(self) -> None:
        if refusal := self.lookout.take_refusal():
            raise FarcallError(refusal)


def _move_its_file(namespace: dict[str, Any], more: dict[str, Any]) -> None:
    """Have `__file__` lead into the copy, for a function of the script."""
    for variables in namespace, more:
        if type(file := variables.get("__file__")) is str:
            variables["__file__"] = copied_paths.in_copy(file)


def _paths_in(arguments: object) -> list[str]:
    paths = (os.path.join(os.getcwd(), path) for path in mentions_in(arguments).paths)
    return sorted(copied_paths.at_home(path) for path in paths if copied_paths.is_in_copy(path))

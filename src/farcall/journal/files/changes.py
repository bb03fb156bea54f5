"""Compares one recorded fact with the present, and says which runs would excuse a difference."""

import os
import stat
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from ...protocol.facts import (
    KINDS_OF_ENVIRONMENT,
    KINDS_OF_OUTPUT,
    KINDS_OF_PATH,
    KINDS_OF_UNFINISHED,
    WITH_WRITING,
    Fact,
    Kind,
)
from ...system.file_states import PathState, dependable, is_file, names_in, state_of
from ...work.nodes import Node
from ...worker.child.watching.account import presence
from ...worker.child.watching.present import look_at
from .contents import FileContents
from .leavings import Leavings
from .places import ON_A_WORKER, Places, shown, variables_of, working_folder_of

# Runs `look_on_a_worker` as one of these tasks would be run. It raises if that fails.
AskAWorker = Callable[[Node, Sequence[tuple[int, str, Any]]], Sequence[Any]]

_NEVER = frozenset({frozenset[int]()})


class ChangedFact(NamedTuple):
    """A fact that no longer holds."""

    # The end of a sentence that tells the user.
    finding: str
    # It does not count for a result that one run of each of these sets has used: a task of that run made the change.
    excuses: frozenset[frozenset[int]] = _NEVER

    @property
    def can_be_excused(self) -> bool:
        return frozenset() not in self.excuses


class Changes:
    """Says of any fact whether it still holds, and asks a worker about what the client cannot see.

    It belongs to the thread of lookups, and remembers each answer until the next round of lookups begins.
    """

    def __init__(
        self, places: Places, contents: FileContents, leavings: Leavings, ask_a_worker: AskAWorker, *, has_setup: bool
    ) -> None:
        self._places, self._contents, self._leavings, self._ask_a_worker = places, contents, leavings, ask_a_worker
        # What the client could check when it was recorded, but a job's `setup` lines may now change.
        self._set_up_kinds = {Kind.VARIABLE, Kind.PROGRAM} if has_setup else set()
        self._known: dict[object, ChangedFact | None] = {}
        self._on_workers: dict[tuple[int, str, Any], Any] = {}
        self._variables: dict[object, Mapping[str, str]] = {}

    def look_afresh(self) -> None:
        self._known.clear()
        self._on_workers.clear()
        self._variables.clear()

    def prefetch(self, facts: Iterable[Fact], node: Node) -> None:
        """Ask a worker, in one go, about those of the facts that only a worker can see."""
        wanted = {fact[:3]: None for fact in facts if self._is_for_a_worker(fact)}
        if questions := [question for question in wanted if question not in self._on_workers]:
            answers: Sequence[Any]
            try:
                answers = self._ask_a_worker(
                    node, [(kind, name.removeprefix(ON_A_WORKER), state) for kind, name, state in questions]
                )
            except Exception as error:
                answers = [error] * len(questions)
            self._on_workers.update(zip(questions, answers, strict=True))

    def of(self, fact: Fact, node: Node) -> ChangedFact | None:
        """Return how the fact has changed for a call of `node`, or None if it holds."""
        kind, name, state, _ = fact
        if kind in KINDS_OF_UNFINISHED:
            return None
        if name in self._leavings.foreseen and kind in (Kind.READ, Kind.ASKED, *KINDS_OF_OUTPUT):
            return ChangedFact(f"a task that would run may change {shown(name)} first")
        # Nearly all facts of a large run end here.
        if kind == Kind.READ and name[0] != ON_A_WORKER and state_of(self._places.actual(name)) == state:
            if is_file(state):
                self._contents.make_up_for(name, self._places.actual(name), state)
            return None
        key = fact[:3] if kind in KINDS_OF_PATH else (fact, node.options.environment)
        if key not in self._known:
            self._known[key] = self._compare(kind, name, state, self._now(fact, node))
        return self._known[key]

    def restated(self, fact: Fact, node: Node) -> Fact:
        """Return the fact as it is now."""
        kind, name, _, function = fact
        now = self._now(fact, node)
        if isinstance(now, Exception):
            return fact
        if kind in (Kind.EXISTS, Kind.GROWING):
            now = presence(now)
        elif kind in KINDS_OF_PATH and kind not in (Kind.LISTED, Kind.RIGHTS) and not name.startswith(ON_A_WORKER):
            now = dependable(path := self._places.actual(name), now)
            self._contents.note(name, path, now, was_read=kind != Kind.ASKED)
        return kind, name, now, function

    def _is_for_a_worker(self, fact: Fact) -> bool:
        return fact[1].startswith(ON_A_WORKER) or fact[0] in self._set_up_kinds

    def _now(self, fact: Fact, node: Node) -> Any:
        kind, name, state, _ = fact
        environment = node.options.environment
        if self._is_for_a_worker(fact):
            self.prefetch([fact], node)
            now = self._on_workers[fact[:3]]
            was_the_clients_program = kind == Kind.PROGRAM and not name.startswith(ON_A_WORKER)
            return self._places.stored(now) if was_the_clients_program and now and isinstance(now, str) else now
        if kind in KINDS_OF_PATH:
            return look_at(kind, self._places.actual(name), state, {})
        if kind == Kind.WORKING_FOLDER:
            return self._places.stored(working_folder_of(environment))
        if kind == Kind.PROJECT_FOLDER:
            return os.path.realpath(self._places.root)
        if kind not in KINDS_OF_ENVIRONMENT:
            return state
        if environment not in self._variables:
            self._variables[environment] = variables_of(environment)
        now = look_at(kind, name, state, self._variables[environment])
        return self._places.stored(now) if kind == Kind.PROGRAM and now else now

    def _compare(self, kind: int, name: str, then: Any, now: Any) -> ChangedFact | None:
        if isinstance(now, Exception):
            return ChangedFact(f"no worker could check {shown(name)} ({now})")
        if kind == Kind.LISTED:
            return self._compare_listings(name, set(then[1]), set(now[1]))
        if kind == Kind.RIGHTS:
            return self._compare_rights(name, then, now)
        if kind == Kind.MADE:
            is_empty = not name.startswith(ON_A_WORKER) and not names_in(self._places.actual(name))
            if is_empty or (makers := self._leavings.last_run_that_changed(name)) is None:
                return None
            finding = "another run has made {} anew" if makers else "{} is not the folder that another machine has made"
            return ChangedFact(finding.format(shown(name)), frozenset({makers}))
        if kind == Kind.GROWING:
            # Nobody saw its last state. It is the work of the last run whose tasks wrote to it.
            if presence(now) != then:
                return self._compare_paths(kind, name, then, now)
            if (last := self._leavings.last_run_that_changed(name)) is None:
                return None
            writer = "another run" if last else "a run on another machine"
            return ChangedFact(f"{writer} has written to {shown(name)}", frozenset({last}))
        if kind in KINDS_OF_PATH:
            return self._compare_paths(kind, name, then, now)
        return None if then == now else ChangedFact(_described(kind, shown(name), then, now))

    def _compare_paths(self, kind: int, name: str, then: PathState, now: PathState) -> ChangedFact | None:
        path = "" if name.startswith(ON_A_WORKER) else self._places.actual(name)

        is_about_presence = kind in (Kind.EXISTS, Kind.GROWING)

        def is_same(state: PathState) -> bool:
            if is_about_presence:
                return bool(presence(state) == presence(now))
            return self._contents.is_unchanged(name, path, state, now)

        # A task that only asks about a file cannot see the time of its inode.
        is_alike = kind == Kind.ASKED and is_file(then) and is_file(now) and then[2] and then[:2] == now[:2]
        if is_alike or is_same(then):
            if path and is_file(then) and kind in KINDS_OF_OUTPUT:
                self._contents.make_up_for(name, path, then)
            return None
        if now is None or then is None:
            finding = "is missing" if now is None else "has appeared"
        else:
            finding = "changed while a task had it" if is_file(then) and not any(then[1:]) else "has changed"
        if not is_about_presence and self._leavings.has_changed_in_this_run(name, now):
            return ChangedFact(f"{shown(name)} {finding}")
        # A task that was cut off may have removed the file, but so may the user. So its last writer makes it again.
        is_needed = now is None and (kind == Kind.GROWING or self._was_left_last(name, path, then))
        runs = self._leavings.runs_that_left(name, now, is_same, with_cut_off_tasks=not is_needed)
        return ChangedFact(f"{shown(name)} {finding}", frozenset({runs}))

    def _compare_rights(self, name: str, then: int, now: int) -> ChangedFact | None:
        counted = stat.S_IRWXU if then & WITH_WRITING else stat.S_IRUSR | stat.S_IXUSR

        def is_same(rights: int) -> bool:
            return not (rights ^ now) & counted

        if is_same(then):
            return None
        finding = f"the rights to {shown(name)} have changed"
        if self._leavings.has_changed_in_this_run(name, None):
            return ChangedFact(finding)
        return ChangedFact(finding, frozenset({self._leavings.runs_that_left_rights(name, is_same)}))

    def _was_left_last(self, name: str, path: str, state: PathState) -> bool:
        return self._contents.is_unchanged(name, path, state, self._leavings.last_state(name))

    def _compare_listings(self, folder: str, then: set[str], now: set[str]) -> ChangedFact | None:
        excuses, finding = set[frozenset[int]](), ""
        for entry in sorted(then ^ now):
            name, is_there = os.path.join(folder, entry), entry in now
            state = state_of(self._places.actual(name)) if is_there else None
            runs = self._leavings.runs_that_left(name, state, lambda left: (left is not None) == is_there)  # noqa: B023
            if not finding or not runs:
                finding = f"{shown(folder)} {'now holds' if is_there else 'no longer holds'} {entry}"
            if not runs:
                return ChangedFact(finding)
            excuses.add(runs)
        return ChangedFact(finding, frozenset(excuses)) if finding else None


def _described(kind: int, name: str, then: Any, now: Any) -> str:
    if kind == Kind.VARIABLE:
        return f"the variable {name} has changed"
    if kind == Kind.PACKAGE:
        return f"it used {then}, and now {now or 'that'} is {'installed' if now else 'not installed'}"
    if kind == Kind.SOUGHT:
        sought = f"the entry points {name}" if name.startswith("[") else f"the module {name}"
        return f"it looked for {sought}, and found {then or 'nothing'} where there is now {now or 'nothing'}"
    if kind == Kind.PROGRAM:
        return f"it ran {shown(then)}, and PATH now leads to {shown(now) if now else f'no {name}'}"
    if kind == Kind.WORKING_FOLDER:
        return f"it used paths relative to the working folder, which was {shown(then)} and is now {shown(now)}"
    return f"its result holds paths in {then} as text, and the project has moved"

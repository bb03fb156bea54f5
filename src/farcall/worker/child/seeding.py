"""Starts each task of a seeded script on its own random stream, and finds out which tasks draw.

What a process does only once, such as an import or the making of a `per_worker` object, falls to whichever task comes
first. So it has a stream of its own, which is the same on every worker, and the task's stream goes on untouched.
"""

import collections
import contextlib
import functools
import importlib
import sys
import threading
import types
from collections.abc import Callable, Collection, Coroutine, Hashable, Iterator, Sequence
from typing import Any

from ...packing.hooks.on_import import when_imported
from ...packing.randomness import LIBRARIES
from ...packing.randomness.libraries import RandomLibrary, libraries
from ...packing.randomness.states import WithStates
from ...protocol.streams import Seeds, TaskStream, entropies, seed_digest, seed_label
from ...system.processes import at_fork

# Is told the label of a value, its digest, the position of a task that has used it, and that task's stream.
NoteUse = Callable[[str, bytes, int, TaskStream | None], object]


class Seeding:
    """Sets the process-wide generators of one child. `row` gives the position of the running task in its batch."""

    def __init__(self, row: Callable[[], int]) -> None:
        self._row = row
        self._streams: Sequence[TaskStream | None] = ()
        self._stream: TaskStream | None = None
        self._note_use: NoteUse | None = None
        # The libraries that were last given a stream. With a journal, each has the position at which that starts.
        self._started: dict[RandomLibrary, object] = {}
        # With a journal: the position of each library before the batch.
        self._before: dict[RandomLibrary, object] = {}
        self._is_hooked = self._is_importing = self._is_in_task = False
        # The seeds under which the process has come to keep something that depends on them. It serves no others.
        self._bound_to: Seeds | None = None
        # What a process has drawn it may have kept. These are the functions that have drawn from each library,
        # and the libraries from which a cache or a `per_worker` object has, which any function may use.
        self._drawers: dict[RandomLibrary, set[Hashable]] = collections.defaultdict(set)
        self._drawn_for_all: set[RandomLibrary] = set()
        # The function of the running task, and those of its batch so far.
        self._function: Hashable = None
        self._functions: set[Hashable] = set()

    def expect(self, streams: Sequence[TaskStream | None]) -> None:
        """Take the streams of a batch, before anything is loaded for it. There are none if the script has no seed."""
        self._streams = streams
        if streams and not self._is_hooked:
            self._is_hooked = True
            importlib.import_module("hashlib")  # Starting a stream needs it, and each later import starts one.
            self._hook_imports()
            for name in LIBRARIES.keys() - libraries.keys():
                when_imported(name, functools.partial(self._join, name))
            at_fork(before=self._note_fork)
        if not streams and self._started:
            self._start(None)

    def begin(self, note_use: NoteUse | None) -> None:
        """Start to look for draws, just before the batch's first task is loaded."""
        self._note_use, self._functions = note_use, set()
        self._look_from_here()

    @property
    def has_streams(self) -> bool:
        return bool(self._streams)

    def needs_a_new_process(self, stream: TaskStream | None) -> bool:
        """Return whether this process keeps something that a task with this stream would have drawn otherwise."""
        return self._bound_to is not None and self._bound_to != (stream[0] if stream else ())

    @property
    def looks_after_each_task(self) -> bool:
        return bool(self._streams and self._note_use)

    def wrap(self, function: Callable[..., Any], identity: Hashable) -> Callable[..., Any]:
        """The stream starts last of all, since whatever is loaded for the task may draw, or set a seed."""
        self._function = identity
        self._functions.add(identity)
        if self._note_use and self._row() == 0:
            self._look_from_here()
        if not self._streams:
            return function

        def seeded(*args: Any, **keywords: Any) -> Any:
            self._start(self._streams[self._row()])
            self._is_in_task = True
            try:
                value = function(*args, **keywords)
            finally:
                self._is_in_task = False
            return self._as_a_task(value) if type(value) is types.CoroutineType else value

        return seeded

    async def _as_a_task(self, coroutine: Coroutine[Any, Any, Any]) -> Any:
        self._is_in_task = True
        try:
            return await coroutine
        finally:
            self._is_in_task = False

    def note_draws(self, position: int) -> None:
        """Tell the journal of each seed from which the latest task has drawn so far."""
        if self._note_use and self._stream:
            seeds, _, _, numbers = self._stream
            for (name, seed), number in zip(seeds, numbers, strict=True):
                library = libraries.get(name)
                if library in self._started and self._may_depend_on(library, self._started[library], [self._function]):
                    self._note_use(seed_label(name), seed_digest(seed, number), position, self._stream)

    def note_unseeded_draws(self, positions: range) -> None:
        """Tell the journal of draws from libraries without a seed, so that setting one later runs those tasks again.

        These are looked for once in a batch, and count for all its tasks. Tasks that take long have a batch each.
        """
        if not self._note_use:
            return
        for library in list(libraries.values()):
            unseeded = (
                [position for position in positions if not self._is_seeded(library, position)]
                if self._streams
                else positions
            )
            since = self._before.get(library, library.position_at_import)
            if unseeded and self._may_depend_on(library, since, self._functions):
                for position in unseeded:
                    self._note_use(seed_label(library.name), b"", position, None)

    def _is_seeded(self, library: RandomLibrary, position: int) -> bool:
        stream = self._streams[position]
        return bool(stream and library.name in dict(stream[0]))

    def _may_depend_on(self, library: RandomLibrary, since: object, functions: Collection[Hashable]) -> bool:
        """Return whether a call of one of these functions has drawn, now or earlier in this process."""
        if _has_drawn(library, since):
            self._drawers[library].update(functions)
        return library in self._drawn_for_all or not self._drawers[library].isdisjoint(functions)

    def for_checkpoint(self, state: object) -> object:
        """What to save in place of the running task's state, so that it goes on in its streams where it has stopped.

        With a journal, a stream that has not been drawn from is left out, since the next run may have another seed.
        """
        position = self._row()
        self.note_draws(position)
        self.note_unseeded_draws(range(position, position + 1))
        drawn = [library for library, start in self._started.items() if start is None or _has_drawn(library, start)]
        return WithStates(state, {library.name: library.get_state() for library in drawn}) if drawn else state

    def expect_a_cache(self) -> bool:
        """Return whether a cache that is made now is to have streams. If it has none, seeded tasks must not find it."""
        if self._is_in_task:
            return False
        if not self._seeds():
            self._bound_to = ()
        return bool(self._seeds())

    def can_change_streams(self) -> bool:
        """An import draws as a whole. Another thread cannot put a generator back, since the task may be drawing."""
        return not self._is_importing and threading.current_thread() is threading.main_thread()

    def positions(self) -> dict[RandomLibrary, object]:
        return {library: library.position() for library in self._started}

    def has_certainly_moved(self, before: dict[RandomLibrary, object]) -> bool:
        """A library whose position cannot be read, as on a GPU, gives another each time."""
        return any(position != library.position() == library.position() for library, position in before.items())

    @contextlib.contextmanager
    def own_stream(self, name: str) -> Iterator[list[RandomLibrary]]:
        """Give the making of something that the process keeps the stream of that name, and note what it draws.

        The list that this yields has, at the end, the libraries that were drawn from.
        """
        drawn: list[RandomLibrary] = []
        with self._apart(name):
            before = {library: library.position() for library in list(libraries.values())}
            yield drawn
            for library in list(libraries.values()):
                if library.position() != before.get(library, library.position_at_import):
                    drawn.append(library)
        self._drawn_for_all.update(drawn)
        if drawn and not self._is_importing:
            self._bound_to = self._seeds()

    @contextlib.contextmanager
    def undoing_seeds(self) -> Iterator[None]:
        """Seed at random each library without a stream that has moved, as it may now have every worker's seed."""
        before = {library: library.position() for library in list(libraries.values())}
        yield
        for library in list(libraries.values()):
            if library not in self._started and library.position() != before.get(library, library.position_at_import):
                library.start_stream(None)

    @contextlib.contextmanager
    def _apart(self, name: str) -> Iterator[None]:
        """Draw from the stream of that name within. A library that is imported meanwhile then joins the task's."""
        if not (seeds := self._seeds()) or not self.can_change_streams():
            yield
            return
        stream, started = self._stream, self._started
        saved = [(library, library.was_read, library.get_state()) for library in started]
        self._stream, self._started = (seeds, b"", name, (0,) * len(seeds)), {}
        self._start_libraries(but=set())
        was_in_task, self._is_in_task = self._is_in_task, False
        try:
            yield
        finally:
            self._is_in_task = was_in_task
            for library, was_read, state in saved:
                library.set_state(state)
                library.was_read = was_read
            self._stream, self._started = stream, self._started | started
            self._start_libraries(but=set(started))

    def _seeds(self) -> Seeds:
        """Return those of the task that is running or being loaded."""
        stream = self._streams[min(self._row(), len(self._streams) - 1)] if self._streams else None
        return stream[0] if stream else ()

    def _look_from_here(self) -> None:
        if self._note_use:
            self._before = {library: _start_looking(library) for library in list(libraries.values())}

    def _start(self, stream: TaskStream | None) -> None:
        earlier, self._started, self._stream = self._started, {}, stream
        self._start_libraries(but=set())
        for library in earlier:
            if library not in self._started:
                library.start_stream(None)

    def _start_libraries(self, but: set[RandomLibrary]) -> None:
        if not self._stream:
            return
        for name, entropy in entropies(self._stream):
            if (library := libraries.get(name)) and library not in but:
                library.start_stream(entropy)
                self._started[library] = _start_looking(library) if self._note_use else None

    def _join(self, name: str) -> None:
        """Start a library that has just been imported on the present stream, which is nobody's draw or seed."""
        if library := libraries.get(name):
            self._start_libraries(but=set(self._started))
            library.note_first_state()
            library.first_seed = library.seed

    def _hook_imports(self) -> None:
        """Every `import` of a new module calls this private function, and Python has no hook for an import's end."""
        machinery: Any = vars(importlib)["_bootstrap"]
        find_and_load = machinery._find_and_load

        def import_aside(name: str, *arguments: Any) -> Any:
            if name in sys.modules or self._is_importing:
                return find_and_load(name, *arguments)
            is_in_turn = self.can_change_streams()
            with self._apart(f"import {name}"):
                self._is_importing |= is_in_turn
                try:
                    return find_and_load(name, *arguments)
                finally:
                    self._is_importing &= not is_in_turn

        machinery._find_and_load = import_aside

    def _note_fork(self) -> None:
        """The new process may draw from its copy of the stream."""
        for library in self._started:
            library.was_read = True


def _start_looking(library: RandomLibrary) -> object:
    library.was_read = False
    return library.position()


def _has_drawn(library: RandomLibrary, since: object) -> bool:
    return library.was_read or library.position() != since

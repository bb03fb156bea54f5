"""Finds out which tasks draw from copies of the user's generators.

Copies in one state all give the same numbers, which would be silent duplicates. A worker cannot know of the others, so
it only reports each draw, and the client refuses the second task that draws.
"""

import contextlib
import os
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

from ...packing.inspection.ownership import is_installed
from ...packing.randomness.copies import origin_of
from ...packing.randomness.libraries import RandomLibrary, library_of
from ...protocol.streams import Draw
from ...shipping.world.caches import CACHED_FUNCTION, entries_of
from ...shipping.world.owners import MACHINERY
from .module_generators import generators_in


class _HeldCopy:
    """Tracks a generator in this process that other tasks, or other workers, may have copies of."""

    def __init__(self, library: RandomLibrary, generator: Any, origin: bytes | str) -> None:
        self.library, self.generator, self.origin = library, library.holder_of_state(generator), origin
        self.id = os.urandom(8)
        self.first_state = self.last_state = library.state_of(self.generator)

    @property
    def is_abandoned(self) -> bool:
        """Whether only this and the call below refer to the generator. NumPy's cannot be held weakly."""
        return sys.getrefcount(self.generator) <= 2

    def as_draw(self, position: int) -> Draw:
        import hashlib  # Slow to import, and most tasks get no generator.

        return Draw(position, self.origin, hashlib.sha256(repr(self.first_state).encode()).digest()[:16], self.id)


def _is_vacant(value: Any) -> bool:
    if type(value) is CACHED_FUNCTION:
        return not value.cache_info().currsize
    return value is None or (type(value) is dict and not value)


class GeneratorCopies:
    """Watches the copies that one child holds, and compares their states after each task.

    `on_first` is called whenever there is a copy to look at after the running task.
    """

    def __init__(self, on_first: Callable[[], object]) -> None:
        self._on_first = on_first
        # By the id of their identity, so that NumPy's generator and the bit generator inside it are one.
        self.held: dict[int, _HeldCopy] = {}
        self._drawn_from: dict[int, _HeldCopy] = {}
        self._modules: set[str] = set()
        self._module_count = 0
        # The globals that are None or an empty cache, where a task may yet put a generator, by their full names.
        self.vacant: dict[str, tuple[dict[str, Any], str]] = {}

    def arrived(self, generator: Any, token: bytes) -> None:
        origin_of(generator, token)
        self._hold(generator, token)

    def look_into_new_modules(self) -> None:
        """A module of the user's that makes a generator with a fixed seed makes the same one on every worker."""
        if len(sys.modules) == self._module_count:
            return
        modules = sys.modules.copy()
        seen: dict[int, object] = {}
        # In the order in which their imports ended, so that a generator is named after the module that made it.
        for name in [name for name in modules if name not in self._modules]:
            space = vars(modules[name]) if type(modules[name]) is types.ModuleType else {}
            if not isinstance(file := space.get("__file__"), str) or is_installed(file):
                continue
            if name.partition(".")[0] in MACHINERY:
                continue
            self.look_into_globals(name, space, seen)
        self._modules, self._module_count = set(modules), len(modules)

    def look_into_globals(self, module: str, namespace: dict[str, Any], seen: dict[int, object]) -> None:
        """The objects in `seen` are passed over, and those met are added."""
        values = [(name, value) for name, value in list(namespace.items()) if not str(name).startswith("__")]
        seen[id(namespace)] = namespace
        self._note_vacant(module, namespace)
        # A generator that is a global itself is named so, even if an earlier global holds it too.
        for name, value in sorted(values, key=lambda pair: not library_of(pair[1])):
            self.look_into(value, f"{module}.{name}", seen)

    def note_function(self, function: object) -> None:
        """A function of the script brings globals of its own, which last for as long as it is kept."""
        if type(function) is types.FunctionType and function.__globals__.get("__name__") == "__main__":
            self._note_vacant("__main__", function.__globals__)

    def look_into_filled_globals(self) -> None:
        """Watch the generators that tasks have made on first use. Only the draws of later tasks count."""
        for full_name, (namespace, name) in list(self.vacant.items()):
            if not _is_vacant(value := namespace.get(name)):
                del self.vacant[full_name]
                known = set(self.held)
                self.look_into(list(entries_of(value).values()) if type(value) is CACHED_FUNCTION else value, full_name)
                for copy in map(self.held.__getitem__, self.held.keys() - known):
                    copy.first_state = copy.library.seed_of(copy.generator) or copy.first_state
            elif full_name.startswith("__main__."):  # These globals must not outlive their function.
                del self.vacant[full_name]

    def _note_vacant(self, module: str, namespace: dict[str, Any]) -> None:
        for name, value in list(namespace.items()):
            if not str(name).startswith("__") and _is_vacant(value):
                self.vacant[f"{module}.{name}"] = namespace, name

    def look_into(self, value: object, name: str, seen: dict[int, object] | None = None) -> None:
        """Watch the generators within a value that every worker makes in the same way, and keeps."""
        for generator in generators_in(value, {} if seen is None else seen):
            library = library_of(generator)
            assert library
            if not library.is_process_wide(generator) and id(library.identity_of(generator)) not in self.held:
                self._hold(generator, name if generator is value else f"within {name}")

    def take_draws(self, position: int) -> list[Draw]:
        """After the task at `position`."""
        self._look()
        drawn_from, self._drawn_from = self._drawn_from, {}
        return [copy.as_draw(position) for copy in drawn_from.values()]

    @contextlib.contextmanager
    def aside(self) -> Iterator[None]:
        """For what every worker does once, so that equal draws are what the user wants."""
        self._look()
        try:
            yield
        finally:
            for copy in list(self.held.values()):
                copy.last_state = copy.library.state_of(copy.generator)

    @contextlib.contextmanager
    def importing(self) -> Iterator[None]:
        """This goes around an import, whose generators the running task may draw from at once."""
        with self.aside():
            yield
        self.look_into_new_modules()

    def _hold(self, generator: Any, origin: bytes | str) -> None:
        library = library_of(generator)
        assert library
        self.held[id(library.identity_of(generator))] = _HeldCopy(library, generator, origin)
        self._on_first()

    def _look(self) -> None:
        for key, copy in list(self.held.items()):
            before, copy.last_state = copy.last_state, copy.library.state_of(copy.generator)
            is_own_now = copy.last_state != before and copy.library.was_seeded_between(before, copy.last_state)
            if copy.last_state != before and not is_own_now:
                self._drawn_from[id(copy)] = copy
            if is_own_now or copy.is_abandoned:
                self.held.pop(key, None)

"""Records the circumstances in which the client imports each of the user's modules.

A module may read a variable, `sys.argv`, a setting or a file on import, or draw random numbers. A worker imports it
later and elsewhere, so `reenacting` puts those back as they were for as long as that import runs.
"""

import contextlib
import itertools
import sys
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

from ...packing.randomness.libraries import entropy_passed_through
from ...packing.randomness.libraries import libraries as random_libraries
from ...system.working_folder import working_folder
from . import libraries, variables
from .opened_files import OpenedFile, OpenedFiles, innermost_module


class Circumstances(NamedTuple):
    """What an import may depend on, apart from other modules. None, or a missing generator, means "as before".

    The calls that a journal keeps for `replay` hold these as plain tuples, so this is a format.
    """

    # The number that `variables.mark` gave.
    variables: int | None
    argv: list[str] | None
    folder: str | None
    # By library: the settings that differ from its defaults. They travel as pickles.
    settings: dict[str, Any] | None
    # By library: a snapshot of its process-wide generator.
    generators: dict[str, bytes]


class Sequel(NamedTuple):
    """A sequel is what a nested import of `module`, at `line`, has changed for the rest of the importing module.

    A worker may have `module` already and not run it again, so it is told of the effect.
    """

    line: int
    module: str
    changes: Circumstances


class ImportRecord:
    """Gathers how the client imported one module: what it found at the start, and what it read and drew on the way."""

    def __init__(self, namespace: dict[str, Any]) -> None:
        self.namespace, self.start = namespace, _now()
        self.sequels: list[Sequel] = []
        self.files: list[OpenedFile] = []
        # What the system gave to each generator that it made without a seed, after the line that asked for it.
        self.entropy: list[tuple[int, int]] = []
        # False if it came before farcall. Then `checksums` keeps those of its globals that have been asked for.
        self.was_seen = True
        self.checksums: dict[str, int] = {}
        # These order the starts and ends of all imports.
        self.started = self.ended = next(_clock)
        # Whether its own statements have moved a process-wide generator, and whether that had no new seed by then.
        self.has_drawn = self.depends_on_earlier_draws = False
        self._latest = self.start
        self._seeds = {name: library.seed for name, library in list(random_libraries.items())}

    def look(self) -> Circumstances:
        """Note what its own statements have drawn since the last look or sequel."""
        before, self._latest = self._latest, _now()
        for name in _changes(before, self._latest).generators:
            self.has_drawn = True
            seed = random_libraries[name].seed
            self.depends_on_earlier_draws |= seed is None or seed is self._seeds.get(name)
        return self._latest

    def note_entropy(self, entropy: int) -> int:
        if innermost_module() is self.namespace:
            self.entropy.append((running_line(self.namespace), entropy))
        return entropy

    def add_sequel(self, module: str) -> None:
        """After the import of `module` within this one."""
        before, self._latest = self._latest, _now()
        changes = _changes(before, self._latest)
        if changes != _NO_CHANGES:
            self.sequels.append(Sequel(running_line(self.namespace), module, changes))

    def end(self) -> None:
        """Keep the state of only those generators that it has moved."""
        moved = {*_changes(self.start, self.look()).generators}
        moved.update(name for sequel in self.sequels for name in sequel.changes.generators)
        self.start = self._latest = self.start._replace(generators={name: _state(self.start, name) for name in moved})
        self.ended = next(_clock)


class _Running(threading.local):
    """Lists the imports that one thread is in, from the outermost on."""

    def __init__(self) -> None:
        self.records: list[ImportRecord] = []


_NO_CHANGES = Circumstances(None, None, None, None, {})
_clock, _running = itertools.count(), _Running()
# By module.
records: dict[str, ImportRecord] = {}


@contextlib.contextmanager
def recording(module: str, namespace: dict[str, Any]) -> Iterator[None]:
    """Around running the module's code."""
    outer = _running.records[-1] if _running.records else None
    if outer:
        outer.look()
    record, files = ImportRecord(namespace), OpenedFiles(namespace)
    _running.records.append(record)
    try:
        with files.noticed(), entropy_passed_through(record.note_entropy):
            yield
    finally:
        _running.records.pop()
    record.end()
    record.files, records[module] = files.only_read(), record
    if outer:
        outer.add_sequel(module)


def note_unseen(module: str, namespace: dict[str, Any]) -> None:
    """For a module that was imported before farcall. The present is the nearest to its import that can be known."""
    record = records[module] = ImportRecord(namespace)
    record.was_seen = False
    record.end()


def running_line(namespace: dict[str, Any]) -> int:
    """The line at which this thread is in the top-level code of the module with these globals, or 0."""
    frame: Any = sys._getframe(1)
    while frame and not (frame.f_globals is namespace and frame.f_code.co_name == "<module>"):
        frame = frame.f_back
    return frame.f_lineno if frame else 0


def _now() -> Circumstances:
    settings = {}
    for name in libraries.loaded():
        with contextlib.suppress(Exception):  # It must not break an import. The first call reports it.
            if values := libraries.changed(name):
                settings[name] = values
    return Circumstances(
        variables=variables.mark(),
        argv=list(map(str, sys.argv)),
        folder=working_folder(),
        settings=settings,
        generators={name: library.snapshot() for name, library in list(random_libraries.items())},
    )


def _state(circumstances: Circumstances, library: str) -> bytes:
    """A library that had not been imported yet counts as it was when it came."""
    return circumstances.generators.get(library) or random_libraries[library].first_snapshot


def _changes(before: Circumstances, after: Circumstances) -> Circumstances:
    return Circumstances(
        variables=None if after.variables == before.variables else after.variables,
        argv=None if after.argv == before.argv else after.argv,
        folder=None if after.folder == before.folder else after.folder,
        settings=None if after.settings == before.settings else after.settings,
        generators={name: state for name, state in after.generators.items() if state != _state(before, name)},
    )

"""Has a worker import one of the user's modules in the circumstances in which the client imported it.

For as long as the module's code runs, the variables, `sys.argv`, the folder, the settings and the generators are those
that `circumstances` recorded. Afterwards all are put back, since tasks must find them as they were at the call.
"""

import contextlib
import functools
import importlib
import os
import sys
import threading
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ...packing.hooks.on_import import when_imported
from ...packing.parts import unpack
from ...packing.randomness.libraries import entropy_passed_through
from ...packing.randomness.libraries import libraries as random_libraries
from . import libraries, unseen_draws
from .circumstances import Circumstances, running_line
from .opened_files import OpenedFile, as_they_were, innermost_module


class ClientsImport(NamedTuple):
    """Tells a worker how the client imported one module. Journals keep these, so this is a stored format."""

    start: tuple[Any, ...]
    sequels: Sequence[tuple[int, str, Any]]
    files: Sequence[tuple[Any, ...]]
    entropy: Sequence[tuple[int, int]]
    was_seen: bool
    # The modules that must be imported before it.
    forerunners: Sequence[str]


class Whereabouts(NamedTuple):
    """Holds what a worker's process needs to know to put the client's circumstances into its own terms."""

    # As `variables.former_values` gives them.
    former_variables: Sequence[Mapping[str, str | None]] = ()
    # The variables that hold whatever the client has, and whether the folder does.
    fixed_variables: Collection[str] = ()
    has_fixed_folder: bool = False
    # By a folder of the client's: the one that stands for it here.
    folders: Mapping[str | None, str] = {}
    # The folder and the variables as a task finds them.
    folder: str | None = None
    variables: Mapping[str, str | None] = {}


# Gives this process's place. Whoever keeps up its surroundings replaces it.
place: Callable[[], Whereabouts] = Whereabouts


@contextlib.contextmanager
def as_on_the_client(
    module: str, records: Sequence[Any], fixed_settings: Mapping[str, libraries.SettingValues]
) -> Iterator[None]:
    """Around the module's code. `records` are its entries in the world's parts, of which later ones may say more."""
    if not records or module not in sys.modules:
        yield
        return
    namespace, imports = vars(sys.modules[module]), list(map(ClientsImport._make, records))
    for forerunner in dict.fromkeys(name for each in imports for name in each.forerunners):
        with contextlib.suppress(Exception):  # A task that needs it has it as a plug-in, and fails then.
            importlib.import_module(forerunner)
    latest = imports[-1]
    with _Reenactment(namespace, fixed_settings).running(latest.start, latest.sequels), contextlib.ExitStack() as stack:
        if files := [OpenedFile._make(file) for each in imports for file in each.files]:
            stack.enter_context(as_they_were(files, namespace))
        if latest.entropy:
            stack.enter_context(_with_entropy(list(latest.entropy), namespace))
        if not latest.was_seen:
            stack.enter_context(unseen_draws.noticed(module))
        yield


@contextlib.contextmanager
def _with_entropy(unused: list[tuple[int, int]], namespace: dict[str, Any]) -> Iterator[None]:
    """The generators that the module makes without a seed draw as the client's did, but only until its import ends."""
    given = {entropy for _, entropy in unused}

    def replace(fresh: int) -> int:
        line = running_line(namespace) if innermost_module() is namespace else None
        if found := next((each for each in unused if each[0] == line), None):
            unused.remove(found)
        return found[1] if found else fresh

    try:
        with entropy_passed_through(replace):
            yield
    finally:
        for library in list(random_libraries.values()):
            library.seed_anew(given)


class _Reenactment:
    """Runs one import in the client's circumstances, and leaves the process as it found it.

    `fixed_settings` has an entry for each library whose settings the client has ever changed. That entry has the
    settings which the initializer has made, and which hold whatever the client had.
    """

    def __init__(self, namespace: dict[str, Any], fixed_settings: Mapping[str, libraries.SettingValues]) -> None:
        self._namespace, self._fixed_settings, self._place = namespace, fixed_settings, place()
        self._thread = threading.get_ident()
        self._sequels: list[tuple[int, str, Any]] = []
        self._settings: Mapping[str, bytes] = {}
        self._generators: dict[str, bytes] = {}
        # None once it has ended.
        self._undoing: contextlib.ExitStack | None = None

    @contextlib.contextmanager
    def running(self, start: Sequence[Any], sequels: Sequence[tuple[int, str, Any]]) -> Iterator[None]:
        """Around the module's code. The arguments are those of its `ImportRecord`, as plain tuples."""
        with contextlib.ExitStack() as self._undoing:
            try:
                self._enter(Circumstances._make(start))
                if sequels:
                    self._sequels = list(sequels)
                    self._follow_imports(sys.modules["builtins"], "__import__")
                    self._follow_imports(vars(importlib)["_bootstrap"], "_gcd_import")  # Behind `import_module`.
                yield
            finally:
                self._undoing = None

    def _follow_imports(self, owner: object, name: str) -> None:
        """A module that the client imported within this one may be here already, and then nothing else shows it."""
        original = getattr(owner, name)

        def followed(*args: Any, **keywords: Any) -> Any:
            module = original(*args, **keywords)
            self._go_on()
            return module

        def restore() -> None:
            if getattr(owner, name) is followed:
                setattr(owner, name, original)

        setattr(owner, name, followed)
        self._undo(restore)

    def _go_on(self) -> None:
        """Make the changes that the client's imports from the present line have made."""
        if not (self._sequels and self._undoing and self._thread == threading.get_ident()):
            return
        line = running_line(self._namespace)
        due = [each for each in self._sequels if each[0] == line and each[1] in sys.modules]
        if due and innermost_module() is self._namespace:
            self._sequels = [each for each in self._sequels if each not in due]
            for _, _, changes in due:
                self._enter(Circumstances._make(changes))

    def _enter(self, then: Circumstances) -> None:
        if then.variables is not None:
            self._put_variables(then.variables)
        if then.argv is not None and then.argv != sys.argv:
            self._undo(sys.argv.__setitem__, slice(None), list(sys.argv))
            sys.argv[:] = then.argv
        if then.folder is not None and not self._place.has_fixed_folder:
            self._move_to(self._place.folders.get(then.folder, then.folder))
        if then.settings is not None:
            self._settings = then.settings
            for name in self._fixed_settings:
                when_imported(name, functools.partial(self._put_settings, name))
        self._generators |= then.generators
        for name in then.generators:
            when_imported(name, functools.partial(self._put_generator, name))

    def _put_variables(self, mark: int) -> None:
        former = self._place.former_variables
        wanted = {name: self._place.variables.get(name) for values in former for name in values}
        for values in reversed(former[mark:]):
            wanted.update(values)
        for name, value in wanted.items():
            if name not in self._place.fixed_variables:
                self._undo(_put_variable, name, os.environ.get(name))
                _put_variable(name, value)

    def _move_to(self, folder: str) -> None:
        """To ask for the working folder would make every task depend on it, so that is done only for a move."""
        if folder != (_moves[-1] if _moves else self._place.folder) and os.path.isdir(folder):
            self._undo(os.chdir, os.getcwd())
            os.chdir(folder)
            _moves.append(folder)
            self._undo(_moves.pop)

    def _put_settings(self, library: str) -> None:
        if self._undoing and library in libraries.TABLE:
            values = unpack(self._settings[library]) if library in self._settings else {}
            self._undo(libraries.put, library, libraries.put(library, values | self._fixed_settings[library]))

    def _put_generator(self, name: str) -> None:
        """The draws of an import are no task's, and unseeded tasks must not go on from the client's state."""
        if self._undoing and (library := random_libraries.get(name)):
            self._undo(setattr, library, "was_read", library.was_read)
            self._undo(library.resume, library.snapshot())
            library.resume(self._generators[name])

    def _undo(self, function: Callable[..., object], *args: object) -> None:
        assert self._undoing
        self._undoing.callback(function, *args)


# The folders to which the running imports have moved.
_moves: list[str] = []


def _put_variable(name: str, value: str | None) -> None:
    if value is None:
        os.environ.pop(name, None)
    elif os.environ.get(name) != value:
        os.environ[name] = value

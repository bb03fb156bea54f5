"""Finds the facts about a task that are not files: variables, installed packages, and where programs were found."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator

from ....protocol.facts import Kind
from ....shipping.importing import finder
from ....system.variables import counts_in_a_journal
from .account import Finding
from .imports import CARRIERS, ImportWatch
from .present import digest_of_variable, presence_of, version_of
from .trail import Accesses
from .variables import notice_variables

_LIBRARY_PATH = "LD_LIBRARY_PATH"


class Environment:
    """Notices the variables that tasks read and the modules that they import. `on_news` is called for a variable."""

    def __init__(self, on_news: Callable[[], object]) -> None:
        self._on_news = on_news
        # The variables as every task of the batch finds them, and those that the running task has read.
        self._environ: dict[str, str] = {}
        self._read: set[str] = set()
        self._library_folders: set[str] = set()
        self.modules = len(sys.modules)
        self._packages = {name.partition(".")[0] for name in sys.modules} | CARRIERS | sys.stdlib_module_names
        notice_variables(self._note_variable)
        self._imports = ImportWatch(on_news)
        # What has been entered of that.
        self._sought: set[str] = set()
        self._sources: set[str] = set()

    def look_again(self) -> None:
        """Take note of new surroundings."""
        self._environ = dict(os.environ)
        self._library_folders = {
            os.path.realpath(each) for each in self._environ.get(_LIBRARY_PATH, "").split(":") if each
        }

    @contextlib.contextmanager
    def ignoring_imports(self) -> Iterator[None]:
        count, sought = len(sys.modules), self._imports.sought
        try:
            yield
        finally:
            self._imports.sought = sought
            if len(sys.modules) > count:
                self._packages.update(name for name in list(sys.modules)[count:] if "." not in name)

    def findings(self, accesses: Accesses, *, is_final: bool) -> Iterator[Finding]:
        """Yield the facts that are new since the last task. Packages count once, for the whole process."""
        for name in filter(counts_in_a_journal, sorted(self._read)):
            yield Kind.VARIABLE, name, digest_of_variable(name, self._environ)
        if self._library_folders and any(self._is_found_by_the_loader(path) for path, _, _, _ in accesses.paths):
            yield Kind.VARIABLE, _LIBRARY_PATH, digest_of_variable(_LIBRARY_PATH, self._environ)
        if is_final:
            self._read = set()
        for module in self._new_packages(accesses):
            if version := version_of(module):
                yield Kind.PACKAGE, module, version
        for name in sorted(self._imports.sought - self._sought - self._packages):
            self._sought.add(name)
            yield Kind.SOUGHT, name, presence_of(name)
        if accesses.programs:
            searched = self._environ.get("PATH", "").split(os.pathsep)
            for folder, name in map(os.path.split, sorted(accesses.programs)):
                # Which Python that is changes with the environment's folder, and its packages count by themselves.
                if folder in searched and not name.startswith("python"):
                    yield Kind.PROGRAM, name, os.path.realpath(os.path.join(folder, name))

    def new_sources(self) -> set[str]:
        """Return the paths of the user's modules that count as data, since no key is known to cover them."""
        if not self._imports.has_imported_by_name:
            return set()
        loaded = (sys.modules[name] for name in list(sys.modules) if name.partition(".")[0] in finder.modules)
        new = (set(map(finder.source_of, loaded)) & finder.sources.keys()) - self._sources
        self._sources |= new
        return new

    def _is_found_by_the_loader(self, path: str) -> bool:
        """Say whether a file is a library that another `LD_LIBRARY_PATH` would replace, as `module load` does."""
        folder, name = os.path.split(path)
        return folder in self._library_folders and ".so" in name

    def _note_variable(self, name: str) -> None:
        if name not in self._read:
            self._read = self._read | {name}  # Another thread may be reading the set.
            self._on_news()

    def _new_packages(self, accesses: Accesses) -> list[str]:
        new = set()
        if self.modules != len(sys.modules):
            self.modules = len(sys.modules)
            new = {name.partition(".")[0] for name in list(sys.modules)}
        for path in accesses.packages:
            site, name = os.path.split(path)
            if name not in CARRIERS:
                new.add(name if site in sys.path else path)
        new -= self._packages
        self._packages |= new
        return sorted(new)

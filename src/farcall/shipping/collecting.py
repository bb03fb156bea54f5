"""Gathers the user's own modules, libraries and listed files into bundles, as tasks come to need them."""

import copy
import os
import threading
from collections.abc import Iterable
from typing import NamedTuple

from ..errors import PackError
from ..packing.inspection.ownership import own_libraries
from . import bundles, snapshots
from .origins import private_origins
from .packages.needs import Needs
from .packages.surveying import Choice, Survey
from .placement import make_locatable
from .snapshots import Snapshot
from .sources import Source
from .staleness import Reloads, refuse_if_edited

# A library here that is too large to send is taken to be a vendor's, which the workers have too.
_VENDOR_FOLDERS = ("/opt/", "/usr/")


class Bundle(NamedTuple):
    """An encoded bundle, with the name under which workers keep it."""

    name: str
    data: bytes


class Collector:
    """One executor's view of the user's code, and the growing list of bundles that its tasks need.

    Each file is read once, so that what workers run and what the journal's keys count always agree. When a module is
    reloaded, `renewed` gives a new collector with a new `tree`: the name of the folder into which workers unpack.
    Listed files in `copied_folder` are left out of the bundles, since every worker has that folder or a copy of it.
    """

    def __init__(
        self,
        files: Iterable[str | os.PathLike[str]],
        *,
        workers_share_disk: bool,
        packages: Choice = (),
        copied_folder: str = "",
    ) -> None:
        self._workers_share_disk, self._packages, self._copied_folder = workers_share_disk, packages, copied_folder
        self.tree = os.urandom(6).hex()
        self._begin(snapshots.of_listed(files, self.tree), {})

    def _begin(self, listed: Snapshot, kept: dict[str, Snapshot]) -> None:
        self.bundles: list[Bundle] = []
        # Those of the modules in the bundles.
        self.sources: list[Source] = []
        self._reloads = Reloads()
        self._lock = threading.RLock()
        self._modules: set[str] = set()
        self._libraries: set[str] = set()
        self._snapshots = kept
        self._needed: dict[str, list[Snapshot]] = {}
        self._bundled: set[Snapshot] = set()
        self._survey = Survey(self._packages, self.tree)
        self._has_sent_tools = False
        self._bundle_needs(self._survey.of_list())
        self.listed = listed
        self.listed_code = self.closure(_importable(self.listed.layout.listed.values()))
        if self.listed.layout.listed:
            sent = listed.without(self._copied_folder) if self._copied_folder else listed
            self._bundle([sent, *self.listed_code])
            self._bundle_packages((), self.listed_code)
            make_locatable(self.listed.layout.listed, self.listed.layout.home)

    def named_modules(self) -> list[str]:
        """Return the modules that tasks and the user's modules import, whoever's those are. It does not wait."""
        return list(self._needed)

    def own_modules(self) -> list[str]:
        """Return the user's modules and packages that tasks have needed. It does not wait."""
        return list(self._snapshots)

    def has_reloads(self) -> bool:
        return bool(self._reloads.found())

    def renewed(self) -> "Collector":
        """Return this collector; or, once a module has been reloaded, another that has read it again."""
        if not (reloaded := self._reloads.found()):
            return self
        with self._lock:
            new = copy.copy(self)
            new.tree = os.urandom(6).hex()
            kept = {name: old for name, old in self._snapshots.items() if reloaded.isdisjoint(old.sources)}
            new._begin(self.listed.in_tree(new.tree), {name: old.in_tree(new.tree) for name, old in kept.items()})
            # Earlier results may be inputs of the tasks to come.
            new.add(self._modules, self._libraries)
        return new

    def add(self, modules: set[str], libraries: set[str]) -> None:
        """Append to `bundles` whatever is still missing for these modules and shared libraries."""
        if modules <= self._modules and libraries <= self._libraries:
            return
        with self._lock:
            found = self.closure(sorted(modules - self._modules))
            for library in sorted(libraries - self._libraries):
                if paths := own_libraries(library):
                    snapshot = snapshots.of_libraries(paths, self.tree)
                    if not (snapshot.is_oversized and library.startswith(_VENDOR_FOLDERS)):
                        found.append(snapshot)
            self._bundle(found)
            self._bundle_packages(modules - self._modules, found)
            self._modules |= modules
            self._libraries |= libraries

    def closure(self, modules: Iterable[str]) -> list[Snapshot]:
        """The user's own among these modules, and among all that they import."""
        names = list(modules)
        found: dict[Snapshot, None] = {}
        with self._lock:
            for name in names:
                for snapshot in self._needed_by(name):
                    if snapshot not in found:
                        found[snapshot] = None
                        names += snapshot.imports
        return list(found)

    def _needed_by(self, module: str) -> list[Snapshot]:
        if module not in self._needed:
            origins = private_origins(module)
            for origin in origins:
                if origin.name not in self._snapshots:
                    try:
                        self._snapshots[origin.name] = snapshots.of_module(origin, self.tree)
                    except OSError as error:
                        reason = f"its file {error.filename} cannot be read: {error.strerror}"
                        raise PackError(reason, "Restore the file.", f"the module {origin.name}") from error
            self._needed[module] = [self._snapshots[origin.name] for origin in origins]
            self._reloads.watch(source for snapshot in self._needed[module] for source in snapshot.sources)
        return self._needed[module]

    def _bundle(self, found: list[Snapshot]) -> None:
        found = [snapshot for snapshot in found if snapshot not in self._bundled]
        for snapshot in found:
            if snapshot.is_oversized and not self._workers_share_disk:
                raise snapshot.refusal()
            for source in snapshot.sources:
                refuse_if_edited(source)
        for snapshot in found:
            self._append(bundles.encode(snapshot.layout, list(snapshot.files.values())))
            self._bundled.add(snapshot)
            self.sources += snapshot.sources

    def _bundle_packages(self, modules: Iterable[str], own: list[Snapshot]) -> None:
        if self._packages == "match" or not self._workers_share_disk:  # Local workers have nothing to warn of.
            imported = {name for snapshot in own for name in snapshot.imports}
            self._bundle_needs(self._survey.of_modules({*modules, *imported}))

    def _bundle_needs(self, needs: Needs | None) -> None:
        if needs and needs.mode != "compare" and not self._has_sent_tools:
            from .packages.copying import tools  # Slow to import

            self._append(tools())
            self._has_sent_tools = True
        if needs:
            self._append(needs.encode())

    def _append(self, data: bytes) -> None:
        self.bundles.append(Bundle(f"{self.tree}-{len(self.bundles)}", data))


def _importable(paths: Iterable[str]) -> list[str]:
    """The top-level modules among `paths`. Listing is how to send one that has a computed name."""
    names = {path: os.path.basename(path).removesuffix(".py") for path in paths}
    return [
        name
        for path, name in names.items()
        if name.isidentifier()
        and any(origin.file and path in (origin.file, *origin.folders) for origin in private_origins(name))
    ]

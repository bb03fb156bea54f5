"""Gathers the user's own modules, libraries and listed files into bundles, as tasks come to need them."""

import os
import threading
from collections.abc import Iterable
from typing import NamedTuple

from ..errors import PackError
from ..packing.fingerprint import Unstable
from ..packing.ownership import own_libraries
from . import bundles, snapshots
from .digests import Digests, digest
from .origins import installed_version, private_modules, private_origins
from .placement import make_locatable
from .snapshots import Snapshot
from .staleness import warn_if_edited

# A library here that is too large to send is taken to be a vendor's, which the workers have too.
_VENDOR_FOLDERS = ("/opt/", "/usr/")
_MOST_CANDIDATES = 500


class Bundle(NamedTuple):
    name: str
    data: bytes


class Collector:
    """One executor's view of the user's code. Each file is read once, so bundles and digests agree."""

    def __init__(self, files: Iterable[str | os.PathLike[str]], *, workers_share_disk: bool) -> None:
        self.bundles: list[Bundle] = []
        self._workers_share_disk = workers_share_disk
        self._tree = os.urandom(6).hex()
        self._lock = threading.RLock()
        self._modules: set[str] = set()
        self._libraries: set[str] = set()
        self._snapshots: dict[str, Snapshot] = {}
        self._needed: dict[str, list[Snapshot]] = {}
        self._bundled: set[Snapshot] = set()
        self._digests = Digests()
        self._known_digests: dict[str, bytes] = {}
        self._listed = snapshots.of_listed(files, self._tree)
        self._listed_code = self._closure(_importable(self._listed.layout.listed.values()))
        if self._listed.layout.listed:
            self._bundle([self._listed, *self._listed_code])
            make_locatable(self._listed.layout.listed)

    def add(self, modules: set[str], libraries: set[str]) -> None:
        """Append to `bundles` whatever is still missing for these modules and shared libraries."""
        if modules <= self._modules and libraries <= self._libraries:
            return
        with self._lock:
            found = self._closure(sorted(modules - self._modules))
            for library in sorted(libraries - self._libraries):
                if paths := own_libraries(library):
                    snapshot = snapshots.of_libraries(paths, self._tree)
                    if not (snapshot.is_oversized and library.startswith(_VENDOR_FOLDERS)):
                        found.append(snapshot)
            self._bundle(found)
            self._modules |= modules
            self._libraries |= libraries

    def version_of(self, module: str) -> str | None:
        """The distribution that provides `module` here and its version, as in "scikit-learn 1.5.0"."""
        return installed_version(module)

    def digest_of(self, module: str) -> bytes:
        """A digest of a private module and all that it can reach; empty for any other module.

        As "module:function", it leaves out the module's functions which that one certainly does not use.
        """
        if module not in self._known_digests:
            name, _, function = module.partition(":")
            with self._lock:
                found = self._closure([name])
                if any(source.computes_an_import for snapshot in found for source in snapshot.sources):
                    found = self._closure([name, *self._any_private_module(name)])
                found = [snapshot for snapshot in found if snapshot.files]
                self._known_digests[module] = self._digests.of(found, name, function) if found else b""
        return self._known_digests[module]

    def files_digest(self) -> bytes:
        """A digest of `files=`: the names by which tasks find them, and their content."""
        with self._lock:
            if not self._listed.layout.listed:
                return b""
            names = map(os.fsencode, sorted(self._listed.layout.listed))
            return digest([*names, self._digests.of([self._listed, *self._listed_code])])

    def _any_private_module(self, importer: str) -> list[str]:
        names = private_modules()
        if len(names) > _MOST_CANDIDATES:
            raise Unstable(f"{importer} leads to an import by a computed name, which could mean {len(names)} modules")
        return names

    def _closure(self, modules: Iterable[str]) -> list[Snapshot]:
        names = list(modules)
        found: dict[Snapshot, None] = {}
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
                        self._snapshots[origin.name] = snapshots.of_module(origin, self._tree)
                    except OSError as error:
                        reason = f"its file {error.filename} cannot be read: {error.strerror}"
                        raise PackError(reason, "Restore the file.", f"the module {origin.name}") from error
            self._needed[module] = [self._snapshots[origin.name] for origin in origins]
        return self._needed[module]

    def _bundle(self, found: list[Snapshot]) -> None:
        found = [snapshot for snapshot in found if snapshot not in self._bundled]
        for snapshot in found:
            if snapshot.is_oversized and not self._workers_share_disk:
                raise snapshot.refusal()
            for source in snapshot.sources:
                warn_if_edited(source)
        for snapshot in found:
            data = bundles.encode(snapshot.layout, list(snapshot.files.values()))
            self.bundles.append(Bundle(f"{self._tree}-{len(self.bundles)}", data))
            self._bundled.add(snapshot)


def _importable(paths: Iterable[str]) -> list[str]:
    """The top-level modules among `paths`. Listing is how to send one that has a computed name."""
    names = {path: os.path.basename(path).removesuffix(".py") for path in paths}
    return [
        name
        for path, name in names.items()
        if name.isidentifier()
        and any(origin.file and path in (origin.file, *origin.folders) for origin in private_origins(name))
    ]

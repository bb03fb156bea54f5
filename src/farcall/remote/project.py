"""On the client: the files and packages that a script needs elsewhere."""

import importlib.metadata
import os
import re
import sys
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

from packaging.requirements import Requirement

from ..backends.sites.files import FILE_NAME, as_toml
from ..backends.sites.site import Site, sites_for_host
from ..errors import FarcallError
from ..shipping import selection
from ..shipping.collecting import Collector
from ..shipping.origins import Origin
from ..shipping.packages.needs import Needs
from ..shipping.packages.surveying import Survey
from ..shipping.snapshots import Snapshot
from ..shipping.sources import Source
from .copies import is_journal, journal_of
from .mirror import mirrored

# An executor imports its engine by itself, so the script shows only the back end's name.
_BACKEND = re.compile(rb"""Executor\(\s*(?:backend\s*=\s*)?["'](dask|ray|hq|dispy)["']|\b(dask|ray|hq|dispy|ssh)://""")
_MAY_BE_A_PATH = re.compile(rb"""(?:^|(?<=["'=]))[^"'=\n\0]{1,200}(?=["']|\Z)""")
_EXTRAS = {"hq": "hyperqueue", "ssh": "dask"}


class SentProject:
    """All that a script needs on another host: its files, the folders that it imports from, and its packages.

    `files` and `import_folders` go by their paths on the host, which start at the home there. `listed` are the paths of
    `--file`, and `earlier` those of the files that went with the script before. `journals` are those that are listed or
    that the script spells out. They are merged, and never copied.
    """

    def __init__(
        self,
        script: str,
        listed: Sequence[str],
        backend: str | None,
        arguments: Sequence[str],
        host: str = "",
        sites: Sequence[Site] = (),
        *,
        packages: Sequence[str] = (),
        earlier: Collection[str] = (),
    ) -> None:
        self.script, self.listed, self.packages = script, listed, packages
        self.files: dict[str, str | bytes] = {}
        self.folders = [mirrored(os.curdir)]
        self.left_out: list[str] = []
        self.journals = [journal for path in listed if (journal := journal_of(path))]
        named = [script, *(path for path in listed if not journal_of(path))]
        found = [path for entry in named for path in self._files_of(entry)]
        sources = [Source("__main__", path, Path(path).read_bytes()) for path in found if path.endswith(".py")]
        if not script.endswith(".py"):
            sources.append(Source("__main__", script, Path(script).read_bytes()))
        sys.path[: not sys.flags.safe_path] = [os.path.dirname(os.path.realpath(script))]
        sys.path += [os.path.dirname(os.path.realpath(path)) for path in named if path.endswith(".py")]
        modules = {name for source in sources for name in source.imports}
        snapshots = Collector((), workers_share_disk=True).closure(sorted(modules))
        for path in [*found, *(path for snapshot in snapshots for path in snapshot.files), *earlier]:
            if journal_of(path):
                continue
            if path in named or path in earlier or not selection.may_be_secret(path):
                self.files[mirrored(path)] = path
            elif mirrored(path) not in self.files:
                self.left_out.append(path)
        self.import_folders = [*map(mirrored, _import_folders(snapshots)), *self._metadata_of(snapshots, script)]
        sources += [source for snapshot in snapshots for source in snapshot.sources]
        texts = [*map(os.fsencode, arguments), *(source.text for source in sources)]
        sites = [*sites, *sites_for_host(host, b"\n".join(texts).decode(errors="replace"), script)]
        self._add_sites(sites, script)
        self.journals += _journals_named_in(texts, script)
        backends = [backend or "local", *(url for site in sites for url in site.backends)]
        engines = {b"".join(names).decode() for text in texts for names in _BACKEND.findall(text)}
        modules.update(name for snapshot in snapshots for name in snapshot.imports)
        self.needs = needs_of(modules, extras_for([*engines, *backends]), packages)

    def _add_sites(self, sites: Sequence[Site], script: str) -> None:
        """Put these beside the script, where they are found first. Other sites may hold secrets, and stay here."""
        if sites:
            path = mirrored(os.path.join(os.path.dirname(script), FILE_NAME))
            self.files[path] = as_toml({site.name: site.table_for_its_host() for site in sites}).encode()

    def _files_of(self, entry: str) -> Iterable[str]:
        if not os.path.isdir(entry):
            return [entry]
        if selection.is_environment(entry):
            raise FarcallError(
                f"--file {entry} is a virtual environment. The script's packages are matched without it."
            )
        self.folders.append(mirrored(entry))
        return selection.files_under(os.path.abspath(entry))

    def _metadata_of(self, snapshots: list[Snapshot], script: str) -> list[str]:
        """Add the metadata of editable installs to the files, and return the folder that holds it, if there is any.

        Many editable installs look up their own version on import.
        """
        folder = f"{mirrored(script)}.metadata"
        metadata = {name: text for snapshot in snapshots for name, text in snapshot.layout.distributions.items()}
        for name, text in metadata.items():
            self.files[f"{folder}/{name.replace('-', '_')}.dist-info/METADATA"] = text.encode()
        return [folder] if metadata else []


def _journals_named_in(texts: Sequence[bytes], script: str) -> list[str]:
    """Return the journals that are named by a whole text or a quoted one, from the working folder or the script's."""
    names = {os.fsdecode(name) for text in texts for name in _MAY_BE_A_PATH.findall(text)}
    paths = (os.path.join(folder, name) for folder in (os.curdir, os.path.dirname(script)) for name in names)
    return sorted({os.path.abspath(path) for path in paths if os.path.isdir(f"{path}.values") and is_journal(path)})


def _import_folders(snapshots: list[Snapshot]) -> list[str]:
    """Return the folders from which the user's modules are imported, in the order in which the client searches them."""
    order = list(map(os.path.abspath, sys.path))
    roots = {archive for snapshot in snapshots for archive in snapshot.layout.import_archives}
    for name, (file, folders) in [item for snapshot in snapshots for item in snapshot.layout.modules.items()]:
        if file:
            roots.add(Origin(name, file, tuple(folders)).root)
    return sorted(roots, key=lambda root: (order.index(root) if root in order else len(order), root))


def extras_for(backends: Iterable[str]) -> list[str]:
    """Return the names of farcall's extras that would install the engines of these back ends."""
    schemes = {url.partition("://")[0] for url in backends}
    return sorted(_EXTRAS.get(scheme, scheme) for scheme in schemes)


def needs_of(modules: Iterable[str] = (), extras: Sequence[str] = (), packages: Sequence[str] = ()) -> Needs:
    """Those modules' distributions, what farcall requires with those extras, and those further requirements."""
    own = list(packages)
    for requirement in map(Requirement, importlib.metadata.requires("farcall") or ()):
        marker, requirement.marker = requirement.marker, None
        if not marker or any(marker.evaluate({"extra": extra}) for extra in ("", *extras)):
            own.append(str(requirement))
    needs = Survey("match", os.urandom(6).hex(), ["farcall"]).of_modules(modules, own)
    assert needs
    return needs

"""Reads the user's files as they are when an executor first needs them, so that a later edit cannot reach its tasks."""

import copy
import itertools
import logging
import os
import re
import sys
import types
from collections.abc import Iterable
from functools import cached_property

from ..errors import PackError
from ..packing.inspection.ownership import is_installed, own_libraries
from . import selection
from .bundles import File, Layout
from .origins import Origin
from .sources import Source
from .world.baselines import current_baseline

MIB = 1 << 20
# For one package, one module with its data, one library, or all of `files=`.
SIZE_LIMIT = 100 * MIB
# A folder that a module merely mentions may be its output, or a data set, so it goes only if it is small.
_MENTIONED_FOLDER_LIMIT = 10 * MIB
_MENTIONED_FOLDER_FILES = 1000

_USES_METADATA = re.compile(rb"importlib(\.| import |_)metadata")

log = logging.getLogger("farcall")


class Snapshot:
    """Files that travel together: a module or package with its data, a shared library, or all of `files=`.

    `title` is what an error calls it, and `base` the folder from which digests name its files. Past the size limit only
    sources are read, which serves workers that can read the originals.
    """

    def __init__(self, title: str, base: str, tree: str) -> None:
        self.title, self.base = title, base
        self.layout = Layout.empty(tree)
        self.files: dict[str, File] = {}
        self.sizes: dict[str, int] = {}
        self.sources: list[Source] = []
        # Files that are not read, with what stands for their content in a digest.
        self.stamps: dict[str, tuple[int, ...]] = {}

    @property
    def is_oversized(self) -> bool:
        return sum(self.sizes.values()) > SIZE_LIMIT

    def in_tree(self, tree: str) -> "Snapshot":
        moved = copy.copy(self)
        moved.layout = self.layout._replace(tree=tree)
        return moved

    def without(self, folder: str) -> "Snapshot":
        """Return a snapshot that has the same entries, but none of the content of this folder."""
        rest = copy.copy(self)
        rest.files = {path: file for path, file in self.files.items() if not selection.contains(folder, path)}
        rest.sizes = {path: self.sizes[path] for path in rest.files}
        folders = [path for path in self.layout.folders if not selection.contains(folder, path)]
        rest.layout = self.layout._replace(folders=folders)
        return rest

    def include(self, paths: Iterable[str]) -> None:
        self.sizes.update({path: os.path.getsize(path) for path in paths})
        is_oversized = self.is_oversized
        for path in self.sizes:
            if path in self.files:
                continue
            if is_oversized and not path.endswith(".py"):
                self.stamp(path)
                self.files[path] = File(path, None)
            else:
                with open(path, "rb") as file:
                    self.files[path] = File(path, file.read(), os.access(path, os.X_OK))

    def stamp(self, path: str) -> None:
        found = os.stat(path)
        self.stamps[path] = found.st_size, found.st_mtime_ns, found.st_ctime_ns

    def add_aliases(self, paths: Iterable[str]) -> None:
        self.layout.aliases.update({real: path for path in paths if (real := os.path.realpath(path)) != path})

    def refusal(self) -> PackError:
        largest = sorted(self.sizes, key=self.sizes.__getitem__, reverse=True)[:5]
        total = sum(self.sizes.values()) / MIB
        names = ", ".join(f"{path} ({self.sizes[path] / MIB:.1f} MiB)" for path in largest)
        return PackError(
            f"it holds {total:.0f} MiB, and at most {SIZE_LIMIT // MIB} MiB are sent. The largest files: {names}",
            "Keep large files where the workers can read them and pass their paths, or pass their content as "
            "farcall.share(data). Code that is installed with pip is not sent.",
            self.title,
        )

    @cached_property
    def imports(self) -> list[str]:
        names = {name for source in self.sources for name in source.imports}
        for source in self.sources:  # What the module has already imported by a computed name.
            module = sys.modules.get(source.module)
            if type(module) is types.ModuleType and (b"import_module" in source.text or b"__import__" in source.text):
                names.update(_modules_held(module))
        return sorted(names)


def _modules_held(module: types.ModuleType) -> Iterable[str]:
    for value in list(vars(module).values()):
        for held in list(value.values() if type(value) is dict else value if type(value) is list else [value]):
            if type(held) is types.ModuleType:
                yield held.__name__
            elif type(held) in (type, types.FunctionType):
                yield str(held.__module__)


def of_module(origin: Origin, tree: str) -> Snapshot:
    """Read a private module or package, with the data that it names and the libraries that it links to."""
    name, file, folders = origin
    base = os.path.dirname(file) if file else ""
    snapshot = Snapshot(f"the {'package' if folders else 'module'} {name}", base, tree)
    if file and not os.path.isfile(file):
        return _of_archive(snapshot, origin)
    own_folders = [folder for folder in folders if os.path.isdir(folder) and not is_installed(f"{folder}/")]
    snapshot.layout.modules[name] = file, own_folders
    snapshot.layout.folders.extend(own_folders)
    if file is None:
        return snapshot
    modules = {file: name}
    for folder in own_folders:
        code_only = selection.is_working_folder(folder)
        for path in selection.files_under(folder):
            if not code_only or selection.is_code(path):
                steps = os.path.splitext(os.path.relpath(path, folder))[0].split(os.sep)
                modules[path] = ".".join([name, *steps]).removesuffix(".__init__")
    for path, module in modules.items():
        # Workers run the code that this process has, whatever has happened to the file since.
        if (baseline := current_baseline(module)) and baseline.text and os.path.abspath(baseline.path) == path:
            snapshot.files[path] = File(path, baseline.text, os.access(path, os.X_OK))
    snapshot.include(modules)
    for path, module in modules.items():
        if path.endswith(".py"):
            snapshot.sources.append(Source(module, path, bytes(snapshot.files[path].content or b"")))
    for source in snapshot.sources:
        for path in source.named_paths():
            _include_mentioned(snapshot, path)
    if texts := [source.text for source in snapshot.sources if _USES_METADATA.search(source.text)]:
        from .distributions import editable_metadata  # Slow to import

        snapshot.layout.distributions.update(editable_metadata(name, texts))
    compiled = [path for path in snapshot.files if selection.is_code(path) and not path.endswith(".py")]
    snapshot.include(library for path in compiled for library in own_libraries(path))
    snapshot.add_aliases([*own_folders, *compiled])
    return snapshot


def _include_mentioned(snapshot: Snapshot, path: str) -> None:
    if path in snapshot.files:
        return
    room = SIZE_LIMIT - sum(snapshot.sizes.values())
    paths = [path]
    if os.path.isdir(path):
        room = min(room, _MENTIONED_FOLDER_LIMIT)
        unsent = (file for file in selection.files_under(path) if file not in snapshot.files)
        paths = list(itertools.islice(unsent, _MENTIONED_FOLDER_FILES + 1))
    if len(paths) <= _MENTIONED_FOLDER_FILES and sum(map(os.path.getsize, paths)) <= room:
        snapshot.include(paths)
    elif paths:
        log.info("%s mentions %s, which is too large to be sent with it", snapshot.title, path)
        for file in paths:
            snapshot.stamp(file)


def _of_archive(snapshot: Snapshot, origin: Origin) -> Snapshot:
    """A module inside a zip file on `sys.path`; or else one whose file is gone."""
    assert origin.file
    for entry in map(os.path.abspath, sys.path):
        archive = entry
        while not os.path.exists(archive):
            archive = os.path.dirname(archive)
        if os.path.isfile(archive) and selection.contains(entry, origin.file):
            snapshot.base = os.path.dirname(archive)
            snapshot.layout.import_archives.append(entry)
            snapshot.include([archive])
            return snapshot
    raise FileNotFoundError(2, "No such file or directory", origin.file)


def of_libraries(paths: list[str], tree: str) -> Snapshot:
    snapshot = Snapshot(f"the library {paths[0]}", os.path.dirname(paths[0]), tree)
    snapshot.include(paths)
    snapshot.add_aliases(paths)
    return snapshot


def of_listed(files: Iterable[str | os.PathLike[str]], tree: str) -> Snapshot:
    """Read the entries of `files=`, and raise if one is missing, is a secret, or cannot be sent."""
    snapshot = Snapshot("files=", os.getcwd(), tree)
    if isinstance(files, str | os.PathLike):
        files = [files]
    if isinstance(files, bytes | dict) or not isinstance(files, Iterable):
        raise TypeError(f"files= takes a list of paths, not {type(files).__name__}")
    paths: list[str] = []
    for entry in files:
        path = _checked(entry)
        snapshot.layout.listed[os.fspath(entry)] = path
        if os.path.isdir(path):
            snapshot.layout.folders.append(path)
            paths += selection.files_under(path)
        else:
            paths.append(path)
    snapshot.include(paths)
    snapshot.add_aliases(snapshot.layout.listed.values())
    return snapshot


def _checked(entry: str | os.PathLike[str]) -> str:
    if not isinstance(entry, str | os.PathLike) or not isinstance(given := os.fspath(entry), str):
        raise TypeError(f"files= takes paths, not {entry!r}")
    path = os.path.abspath(os.path.expanduser(given))
    if not given or not os.path.exists(path):
        raise FileNotFoundError(f"files= lists {given!r}, which does not exist (looked for {path})")
    if not os.access(path, os.R_OK):
        raise PermissionError(f"files= lists {given!r}, which cannot be read")
    if os.path.isdir(path):
        if selection.is_environment(path) or os.path.basename(path) == ".git":
            raise ValueError(f"files= lists {given!r}: virtual environments and .git folders are never sent")
    elif not os.path.isfile(path):
        raise ValueError(f"files= lists {given!r}, which is neither a regular file nor a folder")
    elif selection.is_secret(path):
        advice = "Put it on the workers by your cluster's own means, and open it there with farcall.per_worker."
        raise PackError("it holds a private key or credentials", advice, f"{given} of files=")
    return path

"""Finds where a module comes from, without importing it.

That decides whether it is *private*, which is to say the user's own and to be sent, or installed, which workers are
expected to have.
"""

import functools
import inspect
import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from typing import NamedTuple

from ..packing.inspection.ownership import is_installed

_NEVER_PRIVATE = frozenset({"__main__", "__mp_main__", "farcall", "cloudpickle"})
_NAMESPACE_LEVELS = 2


class Origin(NamedTuple):
    """Where a module's files are."""

    name: str
    file: str | None  # None for a namespace package
    folders: tuple[str, ...]  # Empty unless it is a package

    @property
    def root(self) -> str:
        """The entry of `sys.path` under which it lies."""
        root = self.file or self.folders[0]
        for _ in range(self.name.count(".") + 1 + bool(self.file and self.folders)):
            root = os.path.dirname(root)
        return root


def private_origins(module: str) -> list[Origin]:
    """The private parts of `module`: namespace packages, then a single module or a whole package."""
    parts = module.split(".")
    if parts[0] in _NEVER_PRIVATE or parts[0] in sys.builtin_module_names or not all(parts):
        return []
    found: list[Origin] = []
    search: Sequence[str] | None = None
    for end in range(1, len(parts) + 1):
        origin = _origin(".".join(parts[:end]), search)
        if origin is None:
            break
        if origin.file is None:
            if not origin.folders or not all(is_installed(f"{folder}/") for folder in origin.folders):
                found.append(origin)
        elif not is_installed(origin.file) and not _is_recorded(origin):
            if found and found[-1].file and origin.file.startswith(tuple(f + os.sep for f in found[-1].folders[:1])):
                break  # It travels with its package.
            found.append(origin)
        elif not origin.folders or all(is_installed(f"{folder}/") for folder in origin.folders):
            break
        search = origin.folders
    # An entry of `sys.modules` with no file and no folder matters only as the parent of something.
    while found and found[-1].file is None and not found[-1].folders:
        found.pop()
    return found


def installed_origin(module: str) -> Origin | None:
    """The outermost part of `module` that is not a namespace package, if an installer put it there."""
    parts = module.split(".")
    if parts[0] in sys.stdlib_module_names or parts[0] in ("__main__", "__mp_main__") or not all(parts):
        return None
    search: Sequence[str] | None = None
    for end in range(1, len(parts) + 1):
        if not (origin := _origin(".".join(parts[:end]), search)):
            break
        if origin.file:
            is_theirs = os.path.isfile(origin.file) and (is_installed(origin.file) or _is_recorded(origin))
            return origin if is_theirs else None
        search = origin.folders
    return None


def private_modules() -> list[str]:
    """Every private module that an import could find along `sys.path`, apart from the script."""
    script = os.path.abspath(getattr(sys.modules["__main__"], "__file__", ""))
    folders = [(path, "") for path in map(os.path.abspath, sys.path) if not is_installed(f"{path}/")]
    names = set()
    for folder, prefix in folders:
        if not (os.access(folder, os.R_OK) and os.path.isdir(folder)):
            continue
        for entry in os.listdir(folder):
            path, name = os.path.join(folder, entry), inspect.getmodulename(entry)
            if (name and path != script) or os.path.isfile(os.path.join(path, "__init__.py")):
                names.add(prefix + (name or entry))
            elif entry.isidentifier() and entry != "__pycache__" and prefix.count(".") < _NAMESPACE_LEVELS:
                folders.append((path, f"{prefix}{entry}."))
    return sorted(names)


def _origin(name: str, search: Sequence[str] | None) -> Origin | None:
    if (module := sys.modules.get(name)) is not None:
        try:
            members = object.__getattribute__(module, "__dict__")  # Does not wake a lazy module.
        except AttributeError:
            members = {}
        file, folders = members.get("__file__"), members.get("__path__")
        if not file and (spec := members.get("__spec__")) and spec.has_location:
            file = spec.origin
    else:
        spec = _find_spec(name, search)
        if spec is None:
            return None
        file, folders = spec.origin if spec.has_location else None, spec.submodule_search_locations
    try:
        folders = tuple(map(os.path.abspath, folders or ()))
    except (TypeError, KeyError):  # A namespace package's path can be read only once its parent is imported.
        last = name.rpartition(".")[2]
        folders = tuple(path for parent in search or () if os.path.isdir(path := os.path.join(parent, last)))
    return Origin(name, os.path.abspath(file) if isinstance(file, str) else None, folders)


def _find_spec(name: str, search: Sequence[str] | None) -> ModuleSpec | None:
    if search is not None and not search:
        return None
    for finder in sys.meta_path:
        # Asking this one has the side effect of importing setuptools.
        if type(finder).__module__ == "_distutils_hack":
            continue
        try:
            spec = finder.find_spec(name, None if search is None else list(search))
        except KeyError:  # A namespace package inside a package that is not imported yet.
            spec = ModuleSpec(name, None, is_package=True)
            paths = (os.path.join(parent, name.rpartition(".")[2]) for parent in search or ())
            spec.submodule_search_locations = list(filter(os.path.isdir, paths))
        except (ImportError, AttributeError, ValueError):
            continue
        if spec is not None:
            return spec
    return None


def _is_recorded(origin: Origin) -> bool:
    """Whether an installer put the module there, as `pip install --target` does."""
    assert origin.file
    return os.path.relpath(origin.file, origin.root) in _recorded_files(origin.root)


@functools.cache
def _recorded_files(root: str) -> frozenset[str]:
    files: set[str] = set()
    try:
        for name in os.listdir(root):
            if name.endswith(".dist-info") and os.path.isfile(record := os.path.join(root, name, "RECORD")):
                with open(record, errors="replace") as lines:
                    files.update(line.partition(",")[0].replace("/", os.sep) for line in lines)
    except OSError:
        pass
    return frozenset(files)


@functools.cache
def installed_version(module: str) -> str | None:
    """The distribution that provides `module` here and its version, as in "scikit-learn 1.5.0"."""
    import importlib.metadata

    top = module.partition(".")[0]
    for name in importlib.metadata.packages_distributions().get(top, [top]):
        try:
            return f"{name} {importlib.metadata.version(name)}"
        except (importlib.metadata.PackageNotFoundError, ValueError):
            continue
    return None


def is_recorded_file(path: str) -> bool:
    """Whether an installer put the file into a folder of `sys.path`."""
    roots = [root for root in sys.path if isinstance(root, str) and root and path.startswith(os.path.join(root, ""))]
    return any(os.path.relpath(path, root) in _recorded_files(root) for root in roots)

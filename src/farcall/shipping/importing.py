"""Imports shipped modules ahead of anything of the same name on the worker."""

import contextlib
import importlib.util
import os
import sys
import types
from collections.abc import Callable, Iterable, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from typing import Any

from .world.applying import world


class _SnapshotLoader(SourceFileLoader):
    """Runs the source that was sent, though the file be edited meanwhile or have stale bytecode beside it."""

    def get_code(self, fullname: str) -> types.CodeType:
        code = compile(finder.sources[self.path], self.path, "exec", dont_inherit=True)
        finder.on_code(code)
        return code

    def exec_module(self, module: types.ModuleType) -> None:
        finder.on_load(module)
        module.__file__ = finder.in_copy.get(self.path, module.__file__)
        with finder.around_load(self.name), world.importing(self.name):
            super().exec_module(module)


class _Finder:
    """The import hook that knows the shipped modules, their sources and their metadata. A process has one."""

    def __init__(self) -> None:
        self.modules: dict[str, tuple[str | None, list[str]]] = {}
        self.sources: dict[str, bytes] = {}
        # In a copy of the project: by a source's path, the `__file__` that leads to what lies beside it at home.
        self.in_copy: dict[str, str] = {}
        # In such a copy: by the path of a shared library there, the file as it was sent.
        self.libraries: dict[str, str] = {}
        # By the real path of a source's copy: its path on the client.
        self.originals: dict[str, str] = {}
        self.distributions: dict[str, str] = {}
        self._roots: set[str] = set()
        # These are called just before the source of a shipped module runs.
        self.on_load: Callable[[types.ModuleType], object] = lambda module: None
        self.on_code: Callable[[types.CodeType], object] = lambda code: None
        # It takes the module's name.
        self.around_load: Callable[[str], contextlib.AbstractContextManager[object]] = contextlib.nullcontext

    def add(self, name: str, file: str | None, folders: list[str]) -> None:
        """Make a shipped module importable, and forget any other of that name that was imported before."""
        if file is None:
            folders = list(dict.fromkeys([*self.modules.get(name, (None, []))[1], *folders]))
        self.modules[name] = file, folders
        self._roots.add(name.partition(".")[0])
        if name in sys.modules and self.source_of(sys.modules[name]) != file:
            for stale in [loaded for loaded in sys.modules if f"{loaded}.".startswith(f"{name}.")]:
                del sys.modules[stale]
        if self not in sys.meta_path:
            sys.meta_path.insert(0, self)

    def source_of(self, module: object) -> Any:
        """Return the file from which a module was loaded."""
        loader = getattr(module, "__loader__", None)
        return loader.path if type(loader) is _SnapshotLoader else getattr(module, "__file__", None)

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: types.ModuleType | None = None
    ) -> ModuleSpec | None:
        if name in self.modules:
            file, folders = self.modules[name]
            if file is None:
                return _namespace_spec(name, folders, sys.path if path is None else path)
            spec = importlib.util.spec_from_file_location(name, file, submodule_search_locations=list(folders) or None)
        elif name.partition(".")[0] in self._roots and path is not None:
            spec = PathFinder.find_spec(name, path)
        else:
            return None
        if spec and spec.origin and spec.origin in self.sources:
            spec.loader = _SnapshotLoader(name, spec.origin)
        return spec

    def find_distributions(self, context: Any = None) -> Iterable[Any]:
        """The hook of `importlib.metadata`."""
        from .distributions import matching

        return matching(self.distributions, getattr(context, "name", None) or "")


def _namespace_spec(name: str, folders: list[str], others: Sequence[str]) -> ModuleSpec:
    """Return the spec of a shipped namespace package.

    The worker may have other portions of the namespace installed, which must stay importable.
    """
    ours = [os.path.dirname(folder) for folder in folders]
    for search in [*ours, *others], ours:
        spec = PathFinder.find_spec(name, search)
        if spec and not spec.has_location:
            return spec
    spec = ModuleSpec(name, None, is_package=True)
    spec.submodule_search_locations = list(folders)
    return spec


finder = _Finder()

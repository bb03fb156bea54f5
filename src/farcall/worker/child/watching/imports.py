"""Notices the uses of the import system that leave no trace in `sys.modules`, or none that a task's key covers."""

import functools
import importlib
import opcode
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import CodeType, FrameType, ModuleType
from typing import Any, ClassVar

from ....packing.cloudpickle_internals import show_unpickled_code
from ....packing.hooks.on_import import when_imported
from ....packing.inspection.imports import takes_from_sys_modules
from ....packing.inspection.ownership import is_installed
from ....shipping.importing import finder

# A new version of these changes how tasks travel, and not what they compute.
CARRIERS = frozenset({"farcall", "cloudpickle", "dask", "distributed", "ray", "hyperqueue", "dispy", "pycos"})
_CALLS = {opcode.opmap.get(name) for name in ("PRECALL", "CALL", "CALL_KW", "CALL_FUNCTION_EX")}


class _WatchedSpec(ModuleSpec):
    """This is the spec of a module that tells `on_import` of the frame that imports it again, as an unpickler does.

    CPython asks the spec of a loaded module whether that is still being initialised. No public hook is called then,
    and an audit hook would halve the speed of `copy.deepcopy`.
    """

    on_import: ClassVar[Callable[[FrameType], object]]

    @property
    def _initializing(self) -> bool:
        _WatchedSpec.on_import(sys._getframe(1))
        return bool(vars(self).get("_initializing"))

    @_initializing.setter
    def _initializing(self, value: bool) -> None:
        vars(self)["_initializing"] = value


class ImportWatch:
    """Collects what tasks have looked for. `on_news` is called when there is more."""

    def __init__(self, on_news: Callable[[], object]) -> None:
        self._on_news = on_news
        # The top-level modules that were not found, and the groups of entry points, each in brackets.
        self.sought: frozenset[str] = frozenset()
        # Whether one of the user's modules may have been got by a name from anywhere: by a library, by a pickle, or out
        # of `sys.modules`.
        self.has_imported_by_name = False
        sys.meta_path.append(self)
        finder.on_load, _WatchedSpec.on_import = self._note_load, self._note_lookup
        finder.on_code = self._note_code
        show_unpickled_code(self._note_code)
        self._watch_import_module()
        when_imported("importlib.metadata", self._watch_entry_points)

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        """As the last of the finders, this is asked only for what the others lack."""
        if path is None:
            self._note_sought(name)

    def _note_sought(self, name: str) -> None:
        if name not in self.sought:
            self.sought |= {name}
            self._on_news()

    def _note_load(self, module: ModuleType) -> None:
        if type(module.__spec__) is ModuleSpec:
            module.__spec__.__class__ = _WatchedSpec
        frame = sys._getframe(2)
        while frame.f_back and frame.f_code.co_filename.startswith("<frozen importlib"):
            frame = frame.f_back
        self._note_lookup(frame)
        self._note_importer(frame)

    def _note_code(self, code: CodeType) -> None:
        """Notice code of the user's that reads `sys.modules`. Nothing tells when it does so."""
        if not self.has_imported_by_name and takes_from_sys_modules(code):
            self.has_imported_by_name = True
            self._on_news()

    def _note_lookup(self, caller: FrameType) -> None:
        """Notice an import that compiled code makes, such as pickle's. A key covers statements and `import_module`."""
        if self.has_imported_by_name or _library_of(caller) == "importlib":
            return
        frame: FrameType | None = caller
        while frame and _library_of(frame) in sys.stdlib_module_names:
            frame = frame.f_back
        if frame and _library_of(frame) not in CARRIERS and caller.f_code.co_code[caller.f_lasti] in _CALLS:
            self.has_imported_by_name = True
            self._on_news()

    def _note_importer(self, frame: FrameType | None) -> None:
        while frame and str(frame.f_globals.get("__name__")).startswith(("importlib", __name__)):
            frame = frame.f_back
        if frame and is_installed(frame.f_code.co_filename):
            library = _library_of(frame)
            if library not in CARRIERS and library not in sys.stdlib_module_names:
                self.has_imported_by_name = True
                self._on_news()

    def _watch_import_module(self) -> None:
        """The module may have been loaded already, for another task."""
        original = importlib.import_module

        @functools.wraps(original)
        def import_module(name: str, package: str | None = None) -> ModuleType:
            if not self.has_imported_by_name and name.partition(".")[0] in finder.modules:
                self._note_importer(sys._getframe(1))
            return original(name, package)

        importlib.import_module = import_module

    def _watch_entry_points(self) -> None:
        cls = sys.modules["importlib.metadata"].EntryPoints
        original = cls.select

        @functools.wraps(original)
        def select(entry_points: Any, **wanted: Any) -> Any:
            if "group" in wanted:
                self._note_sought(f"[{wanted['group']}]")
            return original(entry_points, **wanted)

        cls.select = select


def _library_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]

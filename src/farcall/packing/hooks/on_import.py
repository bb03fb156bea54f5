"""Runs a callback once a module is imported, without importing it."""

import sys
import threading
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_lock = threading.RLock()
_waiting: dict[str, list[Callable[[], object]]] = {}


def when_imported(module_name: str, callback: Callable[[], object]) -> None:
    """Call `callback()` now if the module is imported, or else as soon as its body has run."""
    with _lock:
        if sys.modules.get(module_name) is None:
            callbacks = _waiting.setdefault(module_name, [])
            if callback not in callbacks:
                callbacks.append(callback)
            if _finder not in sys.meta_path:
                sys.meta_path.insert(0, _finder)
            return
    callback()


def when_import_ends(spec: ModuleSpec, callback: Callable[[], object]) -> bool:
    """Call `callback()` at the end of an import that this thread is in. False if that end cannot be seen."""
    if type(spec) not in (ModuleSpec, _NotifyingSpec) or not getattr(spec, "_initializing", False):
        return False
    with _lock:
        _waiting.setdefault(spec.name, []).append(callback)
    spec.__class__ = _NotifyingSpec
    return True


def _notify(name: str) -> None:
    with _lock:
        callbacks = _waiting.pop(name, [])
    package, _, last = name.rpartition(".")
    if callbacks and name in sys.modules and package in sys.modules:
        setattr(sys.modules[package], last, sys.modules[name])  # Python is about to, and a callback may need it.
    for callback in callbacks:
        callback()


class _NotifyingSpec(ModuleSpec):
    """Stands in for the class of a spec whose module is running. The import system tells it of the end."""

    def __setattr__(self, name: str, value: object) -> None:
        super().__setattr__(name, value)
        if name == "_initializing" and not value:
            self.__class__ = ModuleSpec  # type: ignore[assignment]
            _notify(self.name)


class _NotifyingLoader:
    """Stands in for a module's loader until the module runs; the module itself sees only the real one."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__
        module.__loader__ = self._loader
        if module.__spec__:
            name, module.__spec__.loader = module.__spec__.name, self._loader
        self._loader.exec_module(module)
        _notify(name)


class _ImportWatcher:
    """A finder on `sys.meta_path` that lets the others find an awaited module, and then wraps its loader."""

    def __init__(self) -> None:
        # Other post-import hooks search sys.meta_path in turn, which would lead back here.
        self._searching: set[tuple[int, str]] = set()

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        if name not in _waiting or (search := (threading.get_ident(), name)) in self._searching:
            return None
        self._searching.add(search)
        try:
            for finder in list(sys.meta_path):
                spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
                if spec is not None:
                    if hasattr(spec.loader, "exec_module"):
                        spec.loader = _NotifyingLoader(spec.loader)  # type: ignore[assignment]
                    return spec
            return None
        finally:
            self._searching.discard(search)


_finder = _ImportWatcher()

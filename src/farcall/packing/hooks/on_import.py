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
        with _lock:
            callbacks = _waiting.pop(name, [])
        for callback in callbacks:
            callback()


class _ImportWatcher:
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

"""Watches, from `import farcall` on, the imports of the user's modules and the setting of environment variables.

Every process that imports farcall runs this, so it loads the rest only when there is a module of the user's.
"""

import functools
import sys
import types
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from typing import Any

from ...packing.hooks.on_import import when_imported
from . import variables
from .owners import is_own_module, is_own_source, namespace_of


class _ImportRecorder:
    """A finder that gives what the finders after it find, with a loader that tells of the import."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path, target)):
                if type(spec.loader) is SourceFileLoader and is_own_source(name, spec.origin):
                    vars(spec.loader)["exec_module"] = functools.partial(_run_module, spec.loader)
                return spec
        return None


def _run_module(loader: SourceFileLoader, module: types.ModuleType) -> None:
    from .imports import watching

    vars(loader).pop("exec_module", None)
    with watching(module, loader.get_data(loader.path)):
        loader.exec_module(module)


class _EndingSpec(ModuleSpec):
    """Stands in for the class of a spec whose module is importing farcall. The import system tells it of the end."""

    text: bytes

    def __setattr__(self, name: str, value: object) -> None:
        super().__setattr__(name, value)
        if name == "_initializing" and not value:
            self.__class__ = ModuleSpec  # type: ignore[assignment]
            text = vars(self).pop("text")
            if is_own_module(self.name):
                from .circumstances import note_unseen
                from .imports import note_import, sparing_the_import

                with sparing_the_import():
                    note_import(self.name, text).was_seen = False
                    note_unseen(self.name, namespace_of(sys.modules[self.name]))


_recorder = _ImportRecorder()


def start() -> None:
    sys.meta_path.insert(sys.meta_path.index(PathFinder), _recorder)
    finished = []
    own = [name for name in list(sys.modules) if is_own_module(name)]
    for name in own:
        spec: Any = namespace_of(sys.modules[name]).get("__spec__")
        if not getattr(spec, "_initializing", False):
            finished.append(name)
        elif type(spec) is ModuleSpec and isinstance(spec.loader, SourceFileLoader):
            vars(spec)["text"] = spec.loader.get_data(spec.loader.path)
            spec.__class__ = _EndingSpec
    if finished:
        from .adoption import adopt
        from .circumstances import note_unseen
        from .imports import sparing_the_import

        with sparing_the_import():
            adopt(finished)
            for name in finished:
                note_unseen(name, namespace_of(sys.modules[name]))
    variables.start(own)
    when_imported("numba.core.compiler", _watch_numba)


def _watch_numba() -> None:
    from . import frozen

    frozen.watch()


def stop() -> None:
    """In a process that runs tasks, whose modules nobody is going to compare."""
    if _recorder in sys.meta_path:
        sys.meta_path.remove(_recorder)

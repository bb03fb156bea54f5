"""Notices when the code that this process runs and the code that was read for workers part ways."""

import operator
import os
import sys
import time
import types
import warnings
from collections.abc import Iterable
from itertools import repeat
from pathlib import Path

from ..errors import PackError
from ..packing.inspection.nature import nested_code
from ..system.processes import age
from .sources import Source
from .world import autoreload
from .world.baselines import current_baseline


class Reloads:
    """Finds the watched modules that were reloaded. It is asked at every call, so it mostly compares identities."""

    def __init__(self) -> None:
        # Each with its module's spec, which a reload replaces, and the code of its functions.
        self._watched: dict[Source, tuple[object, list[types.CodeType]]] = {}
        self._names_and_specs: tuple[list[str], list[object]] = [], []
        # The cell in which the baselines last caught up; and that with their count when all was last compared.
        self._cell: object = None
        self._compared: object = None

    def watch(self, sources: Iterable[Source]) -> None:
        if new := [source for source in sources if source not in self._watched]:
            self._note(new)

    def found(self) -> set[Source]:
        names, specs = self._names_and_specs
        # IPython's autoreload may swap functions' code without a reload, and does so between cells.
        cell = getattr(sys.modules["IPython"].get_ipython(), "execution_count", 0) if "IPython" in sys.modules else 0
        if cell and cell != self._cell:
            self._cell = cell
            autoreload.catch_up()
        moment = cell, autoreload.count
        if not names or (moment == self._compared and all(map(operator.is_, _specs(names), specs))):
            return set()
        reloaded = {source for source, known in list(self._watched.items()) if _has_changed(source, *known)}
        if not reloaded:
            self._compared = moment
            self._note(list(self._watched))
        return reloaded

    def _note(self, sources: list[Source]) -> None:
        specs = _specs([source.module for source in sources])
        self._watched |= {source: (spec, _loaded_code(source)) for source, spec in zip(sources, specs, strict=True)}
        known = list(self._watched.items())
        self._names_and_specs = [source.module for source, _ in known], [spec for _, (spec, _) in known]


def _specs(names: list[str]) -> Iterable[object]:
    return map(getattr, map(sys.modules.get, names), repeat("__spec__"), repeat(None))


def _has_changed(source: Source, spec: object, code: list[types.CodeType]) -> bool:
    (now,) = _specs([source.module])
    baseline = current_baseline(source.module)
    if baseline and baseline.text and os.path.abspath(baseline.path) == source.path and baseline.text != source.text:
        return True
    if now is None or (now is spec and _loaded_code(source) == code):
        return False
    if spec is not None and now is not spec:
        return True
    try:
        return Path(source.path).read_bytes() != source.text
    except OSError:
        return False


def refuse_if_edited(source: Source) -> None:
    """Raise `PackError` if the file on disk no longer has the code that this process runs.

    If farcall did not see the module's import, its source may not be the code that this process runs.
    """
    if (baseline := current_baseline(source.module)) and baseline.was_seen:
        return
    module = sys.modules.get(source.module)
    if type(module) is not types.ModuleType or type(module.__loader__).__name__ != "SourceFileLoader":
        return
    try:
        if os.path.getmtime(source.path) < _process_start():
            return
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            on_disk = set(nested_code(compile(source.text, source.path, "exec", dont_inherit=True)))
    except (OSError, SyntaxError, ValueError, RecursionError):
        return
    # A function that has got other code since farcall came, as from IPython's autoreload, travels as a change.
    loaded = baseline.first_code() if baseline else _loaded_code(source)
    if any(code.co_filename == source.path and code not in on_disk for code in loaded):
        raise PackError(
            f"{source.path} was edited after its import and before farcall's, so the code that runs here is gone",
            f"Bring this process up to date with importlib.reload({source.module}).",
            f"the module {source.module}",
        )


def _loaded_code(source: Source) -> list[types.CodeType]:
    members = list(getattr(sys.modules.get(source.module), "__dict__", {}).values())
    members += [member for cls in members if type(cls) is type for member in vars(cls).values()]
    functions = [member for member in members if type(member) is types.FunctionType]
    return [function.__code__ for function in functions if function.__globals__.get("__file__") == source.path]


def _process_start() -> float:
    return time.time() - age(os.getpid()) - 1

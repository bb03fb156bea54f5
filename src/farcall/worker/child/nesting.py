"""Lets a task use `multiprocessing` on the script's functions and classes, which no other process could import.

Its pickler is taught to send them by value, and each new process is given the user's code first.
"""

import functools
import gc
import os
import sys
import types
from collections.abc import Sequence
from typing import Any

from ...packing import cloudpickle_internals as internals
from ...packing.inspection import nature
from ...packing.pickler import Pickler, loads
from ...shipping.placement import activate
from ...system.files import read_file
from .script_names import stand_in_for_the_script

_HOME = os.path.abspath(os.path.join(__file__, *[os.pardir] * 4))
# In a task's own processes: the globals of the script's functions, by their id in the task's process.
_namespaces: dict[int, dict[str, Any]] = {}


def hook(folder: str, bundles: Sequence[str]) -> "_Inheritance":
    """Teach `multiprocessing` in this process. `bundles` is the live list of the user's code, and may grow."""
    from multiprocessing import current_process, reduction

    def reducer_override(pickler: Any, obj: Any) -> Any:
        if isinstance(obj, type | types.FunctionType) and nature.travels_by_value(obj):
            return _load, (_dump(obj),)
        return earlier(pickler, obj) if earlier else NotImplemented

    earlier = getattr(reduction.ForkingPickler, "reducer_override", None)
    reduction.ForkingPickler.reducer_override = reducer_override  # type: ignore[method-assign]
    if _HOME not in sys.path:
        sys.path.append(_HOME)
    # Each new process gets a copy of these settings before anything else.
    inheritance = current_process()._config["farcall-task"] = _Inheritance(folder, bundles)  # type: ignore[attr-defined]
    return inheritance


class _Inheritance:
    """Sets up a spawned process as it is unpickled there: with the user's code, and with this same hook."""

    def __init__(self, folder: str, bundles: Sequence[str]) -> None:
        self._folder, self._bundles = folder, bundles

    def __reduce__(self) -> tuple[Any, ...]:
        return _inherit, (self._folder, list(self._bundles))


def _inherit(folder: str, bundles: Sequence[str]) -> _Inheritance:
    for name in bundles:
        activate(bytes(read_file(os.path.join(folder, name))), folder)
    stand_in_for_the_script()
    return hook(folder, bundles)


class _SameNamespace(dict[str, Any]):
    """Unpickles as the one namespace that all these functions have in a process, as they would in a module."""

    def __init__(self, space: dict[str, Any]) -> None:
        super().__init__({name: space[name] for name in ("__name__", "__package__", "__file__") if name in space})
        self._id = next((known for known, found in _namespaces.items() if found is space), id(space))

    def __reduce__(self) -> tuple[Any, ...]:
        return _namespace, (self._id, dict(self))


def _dump(obj: Any) -> bytes:
    pieces: list[bytes] = []
    pickler = Pickler(types.SimpleNamespace(write=pieces.append))
    members = vars(obj).values() if isinstance(obj, type) else [obj]
    for function in [member for member in members if type(member) is types.FunctionType]:
        internals.share_globals(pickler, function.__globals__, _SameNamespace(function.__globals__))
    pickler.dump(obj)
    return b"".join(pieces)


@functools.lru_cache(256)
def _load(data: bytes) -> Any:
    _keep_existing_globals()
    return loads(data)


def _namespace(known_as: int, names: dict[str, Any]) -> dict[str, Any]:
    if known_as not in _namespaces:
        # A fork has the task's own, which its pool's initializer may have changed.
        found = (obj.__globals__ for obj in gc.get_objects() if type(obj) is types.FunctionType)
        inherited = (space for space in found if id(space) == known_as and space["__name__"] == names["__name__"])
        _namespaces[known_as] = next(inherited, names)
    return _namespaces[known_as]


@functools.cache
def _keep_existing_globals() -> None:
    """Keep a function that arrives later from resetting the globals that it shares with earlier ones."""

    def keep(space: dict[str, Any], arriving: dict[str, Any]) -> None:
        if any(space is known for known in _namespaces.values()):
            arriving.update({name: space[name] for name in arriving if name in space})

    internals.before_filling_functions(keep)

"""Makes `pickle` itself use the rules. It has no hook for all objects, so this goes class by class."""

import copy
import copyreg
import ctypes
import gc
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from ...errors import PackError
from ..native.standins import same
from . import foreign

_families: set[type] = set()
_finish: Callable[[Any], Any] = same


def finish_with(function: Callable[[Any], Any]) -> None:
    """Pass what each rule gives through `function`."""
    global _finish
    _finish = function


class _Hook:
    """An entry of `copyreg.dispatch_table` that is farcall's, not the user's."""

    is_farcall_hook = True

    def __init__(self, displaced: Callable[[Any], Any] | None) -> None:
        self.displaced = displaced

    def __call__(self, obj: Any) -> Any:
        return _reduce(obj, self.displaced or _as_pickle_would, sys._getframe(1))


def _as_pickle_would(obj: Any) -> Any:
    return obj.__qualname__ if isinstance(obj, type) else obj.__reduce_ex__(4)


def is_hook(reducer: object) -> bool:
    return isinstance(reducer, _Hook)


def hook_class(cls: type) -> None:
    """Cover instances of exactly `cls`. An entry that the user made stays in charge."""
    entry = copyreg.dispatch_table.get(cls)
    if entry is None or (not is_hook(entry) and str(getattr(entry, "__module__", "")).startswith("numpy")):
        copyreg.dispatch_table[cls] = _Hook(entry)


def hook_family(base: type) -> None:
    """Cover `base` and its subclasses, present and future: ctypes makes classes all the time."""
    if base in _families:
        return
    _families.add(base)

    def __reduce_ex__(self: Any, protocol: int) -> Any:
        return _reduce(self, lambda obj: object.__reduce_ex__(obj, protocol), sys._getframe(1))

    __reduce_ex__.is_farcall_hook = True  # type: ignore[attr-defined]
    # Written to the dictionary because some bases are C classes. The name has no C slot to fall out of step.
    gc.get_referents(vars(base))[0]["__reduce_ex__"] = __reduce_ex__
    ctypes.PYFUNCTYPE(None, ctypes.py_object)(("PyType_Modified", ctypes.pythonapi))(base)


def _reduce(obj: Any, unhooked: Callable[[Any], Any], caller: FrameType) -> Any:
    """Reduce an object for whoever called the hook.

    `copy` uses the same hooks as `pickle`, and must go on giving what it gave.
    """
    if caller.f_code is copy.copy.__code__:
        return unhooked(obj)
    if caller.f_code is copy.deepcopy.__code__:
        return _reduce_for_deepcopy(obj, unhooked)
    reduced = foreign.reduce_for("pickle", obj)
    return unhooked(obj) if reduced is NotImplemented else _finish(reduced)


def _reduce_for_deepcopy(obj: Any, unhooked: Callable[[Any], Any]) -> Any:
    try:
        reduced = unhooked(obj)
    except (TypeError, ValueError, PackError):
        if (reduced := foreign.reduce_for("cloudpickle", obj)) is NotImplemented:
            raise
        return _copied(obj, reduced)
    # Copying each attribute is right unless one is a handle, which both copies would then free.
    holds_handle = any(isinstance(part, ctypes.c_void_p) for part in getattr(obj, "__dict__", {}).values())
    if holds_handle and (by_rule := foreign.reduce_for("cloudpickle", obj)) is not NotImplemented:
        return _copied(obj, by_rule)
    return reduced


def _copied(original: object, reduced: Any) -> Any:
    return reduced if isinstance(reduced, str) or len(reduced) < 6 else (same, (_Copy(original, reduced),))


class _Copy:
    """Deep-copies as the object that a recipe makes.

    `deepcopy` itself does not know the sixth item of a reduce tuple, the function that sets the state.
    """

    def __init__(self, original: object, reduced: tuple[Any, ...]) -> None:
        self.original, self.reduced = original, reduced

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return deepcopy_reduced(self.original, self.reduced, memo)


def deepcopy_reduced(original: object, reduced: tuple[Any, ...], memo: dict[int, Any]) -> Any:
    build, args, state, _, _, set_state = reduced
    duplicate = memo[id(original)] = build(*copy.deepcopy(args, memo))
    if state is not None:
        set_state(duplicate, copy.deepcopy(state, memo))
    return duplicate

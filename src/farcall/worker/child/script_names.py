"""Lets `pickle` find the script's classes and functions in a task, under the names that they have in the script.

A worker's `__main__` is not the script, and several versions of one name may have come here. So a name is looked up
among what the running task holds, which is never left over from another task.
"""

import collections
import gc
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any

from ...packing.inspection.nature import ATOMS

_SCRIPT = "__main__"


def stand_in_for_the_script() -> None:
    """Have this process's `__main__` answer with the script's definitions."""
    vars(sys.modules[_SCRIPT])["__getattr__"] = _find


def _find(name: str) -> Any:
    """Return the script's definition of this name: from the globals of a running function, or from what one holds."""
    if name.isidentifier() and not name.endswith("__"):
        frames = list(_frames_from(sys._getframe(1)))
        for frame in frames:
            if frame.f_globals.get("__name__") == _SCRIPT and name in frame.f_globals:
                return frame.f_globals[name]
        for obj in _held_by(frames):
            if _is_the_scripts(obj) and obj.__qualname__ == name:
                return obj
    raise AttributeError(
        f"the script's {name!r} did not come with this task, which has only what its function and arguments use"
    )


def _frames_from(frame: types.FrameType | None) -> Iterator[types.FrameType]:
    while frame:
        yield frame
        frame = frame.f_back


def _is_the_scripts(obj: Any) -> bool:
    return issubclass(type(obj), type | types.FunctionType) and obj.__module__ == _SCRIPT


def _held_by(frames: list[types.FrameType]) -> Iterator[Any]:
    """Yield all that these frames lead to, the nearest first."""
    waiting = collections.deque[Any]()
    for frame in frames:
        waiting.extend(frame.f_locals.values())
        if frame.f_globals.get("__name__") == _SCRIPT:
            waiting.extend(frame.f_globals.values())
    seen: dict[int, object] = {}
    while waiting:
        obj = waiting.popleft()
        if type(obj) not in ATOMS and id(obj) not in seen:
            seen[id(obj)] = obj
            yield obj
            waiting.extend(_parts(obj))


def _parts(obj: Any) -> Iterable[Any]:
    """Return what an object holds. The search ends at modules and the worker's machinery, which lead to other tasks'
    objects.
    """
    cls = type(obj)
    if issubclass(cls, types.ModuleType | types.FrameType) or str(cls.__module__).startswith(str(__package__)):
        return ()
    if issubclass(cls, type) and not _is_the_scripts(obj):
        return ()
    if cls is types.FunctionType and obj.__globals__.get("__name__") != _SCRIPT:
        return obj.__closure__, obj.__defaults__, obj.__kwdefaults__, vars(obj)
    return gc.get_referents(obj)

"""Worker objects, which belong to a worker rather than to a task: `per_worker` and `share`.

The user holds a handle that behaves as the object. It travels as a recipe or a pickle, and each process makes the
object once and keeps it until the client says that no task can need it. Stored payloads name this module.
"""

import atexit
import collections
import functools
import os
import pickle
import sys
import threading
import types
import warnings
from collections.abc import Callable
from typing import Any, SupportsIndex, TypeVar, cast

from ..errors import PackError
from ..system.processes import at_fork
from ..system.validation import wrong_type
from . import context
from .forwarding import Forwarding
from .leases import ResidentKey, lease
from .pickler import dumps, loads
from .randomness import libraries

T = TypeVar("T")

_set = object.__setattr__


class _Built:
    """The per-worker objects of one thread, in the order of their making."""

    def __init__(self) -> None:
        self.objects: dict[ResidentKey, tuple[Any, Callable[[Any], object] | None]] = {}

    def close(self) -> None:
        while self.objects:
            _close(*self.objects.popitem()[1])


def _close(obj: Any, close: Callable[[Any], object] | None) -> None:
    try:
        closing = None
        if close:
            closing = close(obj)
        elif callable(getattr(obj, "close", None)):
            closing = obj.close()
        if type(closing) is types.CoroutineType:
            import asyncio  # Slow to import

            asyncio.get_event_loop().run_until_complete(closing)  # That is the one on which this thread's tasks ran.
    except Exception as error:
        warnings.warn(f"closing the per_worker {type(obj).__name__} failed: {error!r}", RuntimeWarning, stacklevel=1)


class _ThreadEnd:
    """Dropped as its thread ends, and in that thread, which is the only one that can close some objects."""

    def __init__(self) -> None:
        self.built = _Built()
        self.pid = os.getpid()
        _all_built.add(self.built)

    def __del__(self, getpid: Callable[[], int] = os.getpid) -> None:
        if self.pid == getpid() and _all_built:
            _all_built.discard(self.built)
            self.built.close()


_thread = threading.local()
_all_built: set[_Built] = set()
_shared: dict[ResidentKey, Any] = {}
# The objects that were made here for another process's handles.
_received: dict[ResidentKey, None] = {}
_loading = threading.RLock()
_inherited: list[object] = []


def has_built_any() -> bool:
    """Return whether this process holds an object that a `per_worker` has built."""
    return any(built.objects for built in list(_all_built))


def _built_here() -> dict[ResidentKey, tuple[Any, Any]]:
    if not hasattr(_thread, "end"):
        _thread.end = _ThreadEnd()
    objects: dict[ResidentKey, tuple[Any, Any]] = _thread.end.built.objects
    return objects


class PerWorker(Forwarding):
    """The handle that `per_worker` returns. Its attributes have a prefix, so as to hide none of the object's."""

    __slots__ = ("_farcall_lease", "_farcall_received", "_farcall_recipe", "_farcall_token")

    def __init__(self, token: str, recipe: tuple[Any, ...], received: bool = True) -> None:
        _set(self, "_farcall_token", token)
        _set(self, "_farcall_recipe", recipe)
        _set(self, "_farcall_received", received)
        _set(self, "_farcall_lease", lease(token))

    def _farcall_target(self) -> Any:
        built, token = _built_here(), self._farcall_token
        if token not in built:
            factory, args, keywords, close = self._farcall_recipe
            built[token] = libraries.build_once(token.partition(" ")[2], lambda: factory(*args, **keywords)), close
            if self._farcall_received:
                _received[token] = None
        return built[token][0]

    def _farcall_is_dormant(self) -> bool:
        """Return whether this is the sender's handle, and its object has not been built.

        Libraries inspect what they are about to send, which must not build it in the sender.
        """
        return not self._farcall_received and self._farcall_token not in _built_here()

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return PerWorker if self._farcall_is_dormant() else _apparent_class(self)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") and not name.startswith("__array") and self._farcall_is_dormant():
            raise AttributeError(name)
        return getattr(self._farcall_target(), name) if self._farcall_received else _attribute(self, name)

    def __repr__(self) -> str:
        factory = self._farcall_recipe[0]
        return f"per_worker({getattr(factory, '__qualname__', type(factory).__name__)})"

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        factory, args, keywords, close = self._farcall_recipe
        if notes := context.current.notes:
            notes.leases.add(self._farcall_lease)
        label = context.Labelled
        recipe = (label("factory", factory), label("arguments", args), label("keywords", keywords), close)
        return PerWorker, (self._farcall_token, recipe)


class ResidentMethod(Forwarding):
    """`handle.method`. As a task's function it is the method of the worker's object, not of a copy."""

    __slots__ = ("_farcall_handle", "_farcall_name")

    def __init__(self, handle: Forwarding, name: str) -> None:
        _set(self, "_farcall_handle", handle)
        _set(self, "_farcall_name", name)

    def _farcall_target(self) -> Any:
        return getattr(self._farcall_handle._farcall_target(), self._farcall_name)

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        return getattr, (self._farcall_handle, self._farcall_name)


def _attribute(handle: Forwarding, name: str) -> Any:
    target = handle._farcall_target()
    value = getattr(target, name)
    is_method = type(value) in (types.MethodType, types.BuiltinMethodType) and value.__self__ is target
    return ResidentMethod(handle, name) if is_method else value


def _apparent_class(handle: Forwarding) -> type:
    """`isinstance` sees the object's class, unless built in: code that saw `list` would copy the items."""
    cls = type(handle._farcall_target())
    return type(handle) if cls.__module__ == "builtins" else cls


def per_worker(
    factory: Callable[..., T], /, *args: Any, close: Callable[[T], object] | None = None, **keywords: Any
) -> T:
    """A handle that acts as `factory(*args, **keywords)`, built on first use wherever it is used.

    Each thread that uses it has its own. At shutdown it is given to `close`, or else to its `close` method.
    """
    if not callable(factory):
        raise wrong_type("factory", "a function that builds the object", factory)
    if close is not None and not callable(close):
        raise wrong_type("close", "a function that takes the object", close)
    name = _name_for(factory, [*args, *keywords.values()], str(sys._getframe(1).f_globals.get("__name__")))
    return cast(T, PerWorker(f"{os.urandom(16).hex()} {name}", (factory, args, keywords, close), received=False))


def _name_for(factory: object, values: list[Any], module: str) -> str:
    """Return a name for a new handle that is the same in every run, from which a seeded script's workers draw for it.

    Handles that are alike are numbered, starting afresh with each seed. Paths are left out, as a project may move.
    """
    plain = [repr(value) for value in values if type(value) in (int, float, str) and os.sep not in str(value)]
    recipe = f"per_worker({', '.join([getattr(factory, '__qualname__', type(factory).__name__), *plain])}) of {module}"
    counts = _handles_made(libraries.current_seeds())
    counts[recipe] += 1
    return recipe if counts[recipe] == 1 else f"{recipe} (number {counts[recipe]})"


@functools.lru_cache(maxsize=1)
def _handles_made(seeds: object) -> collections.Counter[str]:
    return collections.Counter()


class Shared(Forwarding):
    """The handle that `share` returns. It holds the object, and the pickle that was made of it at that moment."""

    __slots__ = ("_farcall_data", "_farcall_digest", "_farcall_lease", "_farcall_notes", "_farcall_object")

    def __init__(self, obj: object, data: bytes, notes: context.Notes, marked: bytes | None = None) -> None:
        """If `obj` holds random generators, `marked` is the pickle in which they are marked. That one is sent."""
        import hashlib  # Slow to import, and every worker imports this module.

        _set(self, "_farcall_object", obj)
        _set(self, "_farcall_data", marked or data)
        _set(self, "_farcall_digest", hashlib.sha256(data).digest())
        _set(self, "_farcall_notes", notes)
        _set(self, "_farcall_lease", lease(self._farcall_digest))

    def _farcall_target(self) -> Any:
        return self._farcall_object

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return _apparent_class(self)

    def __getattr__(self, name: str) -> Any:
        return _attribute(self, name)

    def __repr__(self) -> str:
        return f"share({type(self._farcall_object).__name__}, {len(self._farcall_data)} bytes)"

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        if notes := context.current.notes:
            notes.modules |= self._farcall_notes.modules
            notes.libraries |= self._farcall_notes.libraries
            notes.generators += self._farcall_notes.generators
            notes.paths += self._farcall_notes.paths
            notes.leases |= {self._farcall_lease, *self._farcall_notes.leases}
        data = self._farcall_data
        return load_shared, (self._farcall_digest, pickle.PickleBuffer(data) if int(protocol) >= 5 else data)


def share(obj: T) -> T:
    """A handle for `obj` as it is now. Each worker rebuilds it once, and its tasks all get that object."""
    if type(obj) in (Shared, PerWorker):
        return obj
    notes = context.Notes()
    outer, context.current.notes = context.current.notes, notes
    try:
        data = dumps(obj)
        notes.is_for_task = True
        marked = dumps(obj) if notes.generators else None
    finally:
        context.current.notes = outer
    if notes.single_use:
        raise PackError(
            "it holds a handle that can be used once only, so tasks cannot share it",
            "Pass it as it is, and each task gets its own: ex.submit(run, state)",
            f"share({type(obj).__name__})",
        )
    return cast(T, Shared(obj, data, notes, marked))


def load_shared(digest: bytes, data: Any) -> Any:
    """Rebuild a shared object, unless this process has it already."""
    with _loading:
        if digest not in _shared:
            _shared[digest] = loads(data)
            _received[digest] = None
        return _shared[digest]


def shared_by_id() -> dict[int, ResidentKey]:
    return {id(obj): key for key, obj in list(_shared.items())}


def some_received(most: int) -> list[ResidentKey]:
    """Keys of objects that are kept here for another process. Calls in a row go through all of them."""
    keys = list(_received)[:most]
    for key in keys:
        _received[key] = _received.pop(key, None)
    return keys


def let_go(key: ResidentKey) -> bool:
    """Forget a received object, and close it if it is this thread's. Returns whether there was one."""
    if key not in _received:
        return False
    del _received[key]
    _shared.pop(key, None)
    if built := _built_here().pop(key, None):
        _close(*built)
    return True


def close_in_this_thread() -> None:
    if hasattr(_thread, "end"):
        _thread.end.built.close()


def close_all() -> None:
    """Close and forget the per-worker objects of this process, and forget the shared ones."""
    for built in list(_all_built):
        built.close()
    _shared.clear()
    _received.clear()


def _disown() -> None:
    """A forked child builds its own. It keeps its parent's alive, since even dropping one may close it."""
    global _thread, _loading
    _inherited.append((_thread, list(_all_built)))
    _all_built.clear()
    _thread, _loading = threading.local(), threading.RLock()


atexit.register(close_all)
at_fork(after_in_child=_disown)

"""Rules for locks and what is built on them. A free lock arrives as a new one, and a held lock or a thread is refused.

Events, semaphores and queues need no rule beyond those for their lock and condition.
"""

import _thread
import gc
import queue
import sys
import threading
import warnings
from typing import Any

from ...errors import PackError
from ..registry import Rule
from ..state import attributes_of, set_attributes

# Another thread may be passing through the lock just now, as a logger's or a queue's users do.
_PATIENCE = 0.1
_RLock: Any = type(threading.RLock())
_warned: set[str] = set()


def rule_for(cls: type) -> Rule | None:
    for base, rule in _RULES.items():
        if issubclass(cls, base):
            return rule
    if asyncio := sys.modules.get("asyncio"):
        if issubclass(cls, asyncio.Lock):
            return lambda lock: _refuse_held() if lock.locked() else NotImplemented
        if issubclass(cls, asyncio.AbstractEventLoop | asyncio.BaseTransport):
            return _refuse_event_loop
    return None


def installed_rule_for(cls: type) -> Rule | None:
    rule = rule_for(cls)
    kind = next((kind for base, kind in _KINDS.items() if issubclass(cls, base)), None)
    if kind is None:
        return rule if issubclass(cls, threading.local | threading.Thread) else None

    def warn_and_reduce(obj: Any) -> Any:
        recipe = rule(obj) if rule else object.__reduce_ex__(obj, 5)
        # The locks inside a queue or an event are not news of their own.
        _inner.update(id(part) for part in attributes_of(obj).values() if isinstance(part, tuple(_KINDS)))
        if id(obj) in _inner:
            _inner.discard(id(obj))
        elif kind not in _warned:
            _warned.add(kind)
            warnings.warn(
                f"farcall copied a {kind}: the copy is separate, so it cannot coordinate with the original",
                RuntimeWarning,
                stacklevel=2,
            )
        return object.__reduce_ex__(obj, 5) if recipe is NotImplemented else recipe

    return warn_and_reduce


def _refuse_held() -> Any:
    raise PackError(
        "the lock is held, so what it guards may be half updated",
        "Send the object after the `with lock:` block, or after lock.release().",
    )


def _reduce_lock(lock: Any) -> Any:
    reentrant = isinstance(lock, _RLock)
    if (reentrant and lock._is_owned()) or not lock.acquire(timeout=_PATIENCE):
        _refuse_held()
    lock.release()
    if reentrant:
        return type(lock), (), attributes_of(lock) or None
    return make_lock, ()


def make_lock() -> Any:
    return threading.Lock()


def _reduce_condition(condition: Any) -> Any:
    made_anew = vars(threading.Condition(threading.RLock()))
    own = {name: value for name, value in attributes_of(condition).items() if name not in made_anew}
    return make_condition, (type(condition), condition._lock), own or None, None, None, set_attributes


def make_condition(cls: type[threading.Condition], lock: Any) -> threading.Condition:
    condition = object.__new__(cls)
    threading.Condition.__init__(condition, lock)
    return condition


def _reduce_barrier(barrier: threading.Barrier) -> Any:
    if barrier.n_waiting:
        raise PackError("threads are waiting at the barrier", "Send it once barrier.n_waiting is 0.")
    return NotImplemented


def _reduce_simple_queue(waiting: Any) -> Any:
    # It has no way to look without taking, but the garbage collector can see its items.
    parts = gc.get_referents(waiting)
    if sys.version_info < (3, 13):
        items = next(part for part in reversed(parts) if type(part) is list)
    else:
        items = parts[:-1]
    state = (items[len(items) - waiting.qsize() :], attributes_of(waiting))
    return queue.SimpleQueue.__new__, (type(waiting),), state, None, None, fill_simple_queue


def fill_simple_queue(waiting: Any, state: tuple[list[Any], dict[str, Any]]) -> None:
    items, attributes = state
    for item in items:
        queue.SimpleQueue.put(waiting, item)
    set_attributes(waiting, attributes)


def _reduce_local(local: Any) -> Any:
    """Reduce a thread-local object, so that the thread that loads it sees what the sending thread saw."""
    args: tuple[Any, ...] = ()
    keywords: dict[str, Any] = {}
    if type(local).__init__ is not threading.local.__init__:
        # Each new thread runs `__init__` with the first arguments, which only the garbage collector can see.
        parts = gc.get_referents(local)
        at = next(at for at, part in enumerate(parts) if type(part) is tuple)
        args, following = parts[at], parts[at + 1]
        if type(following) is dict and all(type(key) is str for key in following):
            keywords = following
    state = {**attributes_of(local), **local.__dict__}
    return make_local, (type(local), args, keywords), state, None, None, fill_local


def make_local(cls: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    return threading.local.__new__(cls, *args, **keywords)


def fill_local(local: Any, state: dict[str, Any]) -> None:
    for name, value in state.items():
        threading.local.__setattr__(local, name, value)


def _refuse_thread(thread: threading.Thread) -> Any:
    raise PackError(
        f"the thread {thread.name!r} belongs to this process",
        "Start it on the worker instead: service = farcall.per_worker(start_service)",
    )


def _refuse_event_loop(obj: object) -> Any:
    raise PackError(
        "an event loop and its connections belong to this process",
        "Call asyncio.run(main()) in the task, or build its owner with farcall.per_worker(make_client).",
    )


_RULES: dict[type, Rule] = {
    _thread.LockType: _reduce_lock,
    _RLock: _reduce_lock,
    threading.Condition: _reduce_condition,
    threading.Barrier: _reduce_barrier,
    threading.local: _reduce_local,
    threading.Thread: _refuse_thread,
    queue.SimpleQueue: _reduce_simple_queue,
}
_KINDS: dict[type, str] = {
    _thread.LockType: "lock",
    _RLock: "lock",
    threading.Condition: "condition",
    threading.Event: "threading.Event",
    threading.Semaphore: "semaphore",
    threading.Barrier: "barrier",
    queue.Queue: "queue",
    queue.SimpleQueue: "queue",
}
_inner: set[int] = set()

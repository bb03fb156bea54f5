"""Gives objects an identity across processes, for things that are costly or wrong to build twice.

A compiled function, for one, travels with a random token. A process builds one object for each token, however many
payloads bring it.
"""

import collections
import threading
import uuid
import weakref
from collections.abc import Callable
from typing import Any

from ...system.processes import at_fork
from ..context import Incidental

_lock = threading.RLock()
_objects: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
_tokens: dict[int, str] = {}
# Nothing else holds a rebuilt object between one task and the next.
_recent: collections.OrderedDict[str, Any] = collections.OrderedDict()
_RECENT_LIMIT = 512


def lock() -> threading.RLock:
    return _lock


def token_of(obj: object) -> Incidental:
    with _lock:
        if id(obj) not in _tokens:
            _remember(uuid.uuid4().hex, obj)
        return Incidental(_tokens[id(obj)])


def renew(obj: object) -> None:
    """Give `obj` a new token when it is next sent.

    It has changed, so copies under the old one no longer stand for it.
    """
    with _lock:
        _objects.pop(_tokens.pop(id(obj), ""), None)


def once(token: str, build: Callable[[], Any]) -> Any:
    """The object that has this token here, built if there is none. One that comes home is the original."""
    obj = _objects.get(token)
    # Built outside the lock: building may compile, and a thread that is compiling may pickle.
    built = build() if obj is None else obj
    with _lock:
        if (obj := _objects.get(token)) is None:
            _remember(token, obj := built)
            _recent[token] = obj
        if token in _recent:
            _recent.move_to_end(token)
        if len(_recent) > _RECENT_LIMIT:
            _recent.popitem(last=False)
    return obj


def _remember(token: str, obj: object) -> None:
    _objects[token] = obj
    _tokens[id(obj)] = token
    weakref.finalize(obj, _tokens.pop, id(obj), None).atexit = False


def _unlock_after_fork() -> None:
    global _lock
    _lock = threading.RLock()


at_fork(after_in_child=_unlock_after_fork)

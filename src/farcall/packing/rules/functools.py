"""Rules for sort keys, and for cached and single-dispatch functions that cannot be imported. A cache arrives empty."""

import functools
import gc
import sys
from typing import Any

from ..registry import Rule
from ..singletons import is_imported_there

_CACHED = type(functools.cache(repr))
_SORT_KEY = type(functools.cmp_to_key(max))
_MADE_WITH_THE_DISPATCHER = ("register", "dispatch", "registry", "_clear_cache")
_NAMES = ("__module__", "__name__", "__qualname__", "__doc__")


def rule_for(cls: type) -> Rule | None:
    if cls is _SORT_KEY:
        return _reduce_sort_key
    return _reduce_cached if cls is _CACHED else None


def _reduce_sort_key(key: Any) -> Any:
    compare, *wrapped = (part for part in gc.get_referents(key) if part is not _SORT_KEY)
    return (functools.cmp_to_key(compare), (key.obj,)) if wrapped else (functools.cmp_to_key, (compare,))


def _reduce_cached(cached: Any) -> Any:
    module = getattr(cached, "__module__", None)
    if is_imported_there(module):
        found: Any = sys.modules[str(module)]
        for part in getattr(cached, "__qualname__", "").split("."):
            found = getattr(found, part, None)
        if found is cached:
            return NotImplemented
    settings = cached.cache_parameters()
    own = {name: value for name, value in vars(cached).items() if name != "cache_parameters"}
    return make_cached, (cached.__wrapped__, settings["maxsize"], settings["typed"]), own


def make_cached(function: Any, maxsize: int | None, typed: bool) -> Any:
    return functools.lru_cache(maxsize, typed)(function)


def reduce_dispatcher(dispatcher: Any) -> Any:
    own = {name: value for name, value in vars(dispatcher).items() if name not in _MADE_WITH_THE_DISPATCHER}
    own |= {name: getattr(dispatcher, name) for name in _NAMES}
    state = (dict(dispatcher.registry), own)
    return functools.singledispatch, (dispatcher.__wrapped__,), state, None, None, fill_dispatcher


def fill_dispatcher(dispatcher: Any, state: tuple[dict[type, Any], dict[str, Any]]) -> None:
    registry, attributes = state
    for cls, function in registry.items():
        dispatcher.register(cls, function)
    for name, value in attributes.items():
        setattr(dispatcher, name, value)

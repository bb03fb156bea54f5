"""Reads and writes the entries of a function that `functools.lru_cache` has made, and notices when one is cleared.

Python has no interface for any of this, so this file has all that farcall knows of how such a function is laid out.
"""

import functools
import gc
import itertools
import sys
from collections.abc import Callable
from typing import Any

from .owners import SCRIPT_NAMES, is_own_module

CACHED_FUNCTION: Any = type(functools.cache(repr))

# The positional arguments of a call, and its keywords as pairs.
CachedArguments = tuple[tuple[Any, ...], tuple[tuple[str, Any], ...]]

# How often one of the user's caches has been cleared, from `count_clearings` on.
clearings = 0

_SIZE_WITHOUT_ROOM = {}.__sizeof__()
_clear = CACHED_FUNCTION.cache_clear


def is_users_cache(cached: Any) -> bool:
    """Whether it is anything but a cached function that a library has made for itself."""
    module = str(getattr(cached, "__module__", None))
    if module in SCRIPT_NAMES or is_own_module(module):
        return True
    names = str(getattr(cached, "__qualname__", "")).split(".")
    if "<locals>" in names:
        return False
    found: Any = sys.modules.get(module)
    for name in names:
        found = getattr(found, "__dict__", {}).get(name)
    # That of `functools.cache(pandas.read_csv)` has the name of the function within, which stays under that name.
    return found is getattr(cached, "__wrapped__", cached)


def table_of(cached: Any) -> dict[Any, Any]:
    """The dict that changes whenever an entry comes or goes."""
    table: dict[Any, Any] = _parts_of(cached)[1][0]
    return table


def entries_of(cached: Any) -> dict[CachedArguments, Any]:
    """The results that it holds, the oldest first."""
    links, (table, _, mark, *_) = _parts_of(cached)
    results = {key: links[key] for key in list(table) if key in links} if links else dict(table)
    is_typed = cached.cache_parameters()["typed"]
    return {_arguments_in(key, mark, is_typed=is_typed): result for key, result in results.items()}


def set_entries(cached: Any, entries: dict[CachedArguments, Any]) -> None:
    """Have it hold just these. Only a call can make an entry, so for a moment it wraps a function that gives them."""
    import ctypes

    result, function = None, _parts_of(cached)[1][1]
    words = (ctypes.c_size_t * (CACHED_FUNCTION.__basicsize__ // ctypes.sizeof(ctypes.c_size_t))).from_address(
        id(cached)
    )
    at = list(words).index(id(function))
    # The second item stands for the reference that `cached` has, which the garbage collector counts on.
    stand_in = [lambda *_, **__: result] * 2
    _clear(cached)
    words[at] = id(stand_in[0])
    try:
        for (args, keywords), result in entries.items():  # noqa: B007
            cached(*args, **dict(keywords))
    finally:
        words[at] = id(function)


@functools.cache
def count_clearings() -> None:
    """Replace `cache_clear`. A cache that only workers have filled looks the same here before and after it."""
    import ctypes

    @functools.wraps(_clear)
    def cache_clear(cached: Any) -> None:
        global clearings
        _clear(cached)
        clearings += is_users_cache(cached)

    gc.get_referents(vars(CACHED_FUNCTION))[0]["cache_clear"] = cache_clear
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(CACHED_FUNCTION))


def watch_for_clearing(table: dict[Any, Any]) -> Callable[[], bool]:
    """Return a check that an empty dict has not been cleared since, as a cache that only workers have filled is empty.

    An entry that comes and goes leaves the dict with room for more, which `clear` gives back.
    """
    key = object()
    table[key] = None
    del table[key]
    return lambda: table.__sizeof__() != _SIZE_WITHOUT_ROOM


def _parts_of(cached: Any) -> tuple[dict[Any, Any], list[Any]]:
    """The results by key, if it has a `maxsize`; and its table, its function and the mark that precedes keywords."""
    parts, links, at = gc.get_referents(cached), {}, 1
    while type(parts[at]) is not dict:  # No key is a dict. Each is followed by its result and by a type.
        links[parts[at]] = parts[at + 1]
        at += 3
    return links, parts[at:]


def _arguments_in(key: Any, mark: object, *, is_typed: bool) -> CachedArguments:
    """A key is a lone int or str; or the arguments, the mark and each keyword with its value, and all their types."""
    if type(key) is not tuple:
        return (key,), ()
    args = tuple(itertools.takewhile(lambda item: item is not mark, key))
    if len(args) == len(key):
        return args[: len(args) // 2] if is_typed else args, ()
    rest = key[len(args) + 1 :]
    count = (len(rest) - len(args)) // 3 if is_typed else len(rest) // 2
    return args, tuple(zip(rest[: 2 * count : 2], rest[1 : 2 * count : 2], strict=True))

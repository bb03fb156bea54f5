"""Makes a cached function of a seeded script draw the same random numbers on every worker.

A cache is filled by whichever task first needs it in a process, so numbers from that task's stream would depend on how
tasks were spread over workers. Each entry of a `functools.lru_cache` therefore gets a stream of its own.
"""

import contextlib
import functools
import sys
from collections.abc import Callable
from typing import Any

from ...errors import FarcallError
from ...shipping.world.owners import (
    closure_of,
    is_users_function,
)
from .seeding import Seeding

# To change streams takes about 0.2 ms. A function that has filled so many entries without a draw is only watched.
_ENTRIES_ON_TRIAL = 100

# Is given a value that a process keeps, and what an error would call it.
OnKept = Callable[[object, str], object]


def give_caches_streams(seeding: Seeding, on_kept: OnKept) -> None:
    """Replace `functools.lru_cache`, which `functools.cache` calls. A cache that a task makes is that task's own."""
    original: Any = functools.lru_cache

    @functools.wraps(original)
    def lru_cache(maxsize: Any = 128, typed: bool = False) -> Any:
        if callable(maxsize):
            return lru_cache(128, typed)(maxsize)
        make = original(maxsize, typed)

        def decorate(function: Any) -> Any:
            if not is_users_function(function) or not seeding.expect_a_cache():
                return make(function)
            cached = make(_with_streams(function, seeding, on_kept))
            cached.__wrapped__ = function
            return cached

        return decorate

    functools.lru_cache = lru_cache


def _with_streams(function: Any, seeding: Seeding, on_kept: OnKept) -> Callable[..., Any]:
    """Return what fills the function's cache in its place, with a stream for each set of arguments."""
    name = f"{function.__module__}.{function.__qualname__}"
    has_drawn, entries, depth = False, 0, 0

    @functools.wraps(function)
    def fill(*args: Any, **keywords: Any) -> Any:
        nonlocal has_drawn, entries, depth
        if not seeding.can_change_streams():
            return function(*args, **keywords)
        entries += 1
        is_only_watched = entries > _ENTRIES_ON_TRIAL and not has_drawn
        depth += 1
        sys.setrecursionlimit(sys.getrecursionlimit() + 1)  # A plain call does not have this frame.
        try:
            if is_only_watched and depth > 1:
                return function(*args, **keywords)
            if is_only_watched:
                before = seeding.positions()
                value = function(*args, **keywords)
                if seeding.has_certainly_moved(before):
                    raise FarcallError(
                        f"the cached function {name} has begun to draw random numbers, which would differ from worker "
                        "to worker.\nMove the draws to a cached function of their own."
                    )
                return value
            held = [value for value in closure_of(function).values() if type(value) in (int, float, str)]
            call = f"{name}{held}{args}{sorted(keywords.items())}"
            if " at 0x" in call:  # Only this very object finds the entry, and it is mostly a task's own argument.
                return function(*args, **keywords)
            with seeding.own_stream(call) as drawn:
                value = function(*args, **keywords)
            has_drawn |= bool(drawn)
            on_kept(value, f"{name}({', '.join(map(repr, args))})")
            return value
        finally:
            depth -= 1
            with contextlib.suppress(RecursionError):
                sys.setrecursionlimit(sys.getrecursionlimit() - 1)

    return fill

"""Lets parts of farcall hear of calls to a function of the standard library, such as `os.putenv`.

An audit hook would do that too, but it slows every audited event, and one of those is each call of `id`. So the
function is replaced by a wrapper. There is only one wrapper for a function, however many parts listen.
"""

import functools
import os
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

# A listener gets the call's arguments. The frame of the caller is two above its own.
CallListener = Callable[..., object]


class _Listeners(NamedTuple):
    """Those who listen to one function, in the order in which they are called."""

    before: list[CallListener]
    after: list[CallListener]


def call_before(owner: object, name: str, listener: CallListener) -> None:
    """Call `listener` before each call of a module's or class's function. Do nothing if this system lacks that."""
    _listeners_of(owner, name).before.append(listener)


def call_after(owner: object, name: str, listener: CallListener) -> None:
    """Call `listener` after each call of that function that did not raise."""
    _listeners_of(owner, name).after.append(listener)


@functools.cache
def _listeners_of(owner: object, name: str) -> _Listeners:
    listeners = _Listeners([], [])
    if not hasattr(owner, name):
        return listeners
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapper(*args: Any, **keywords: Any) -> Any:
        for listener in listeners.before:
            listener(*args, **keywords)
        value = original(*args, **keywords)
        for listener in listeners.after:
            listener(*args, **keywords)
        return value

    setattr(owner, name, wrapper)
    if owner is os:
        setattr(sys.modules[os.name], name, wrapper)  # A pickle of the function looks for it in `posix` or `nt`.
        for functions in os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks:
            if original in functions:
                functions.add(wrapper)
    return listeners

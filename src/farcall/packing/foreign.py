"""Runs farcall's rules for the picklers of other libraries."""

import threading
from collections.abc import Callable
from typing import Any, Literal

from . import registry

Kind = Literal["farcall", "cloudpickle", "pickle"]


class _Current(threading.local):
    # The pickler that the rule now running works for. Plain pickle cannot send code by value.
    kind: Kind = "farcall"


current = _Current()


def run_as(kind: Kind, function: Callable[[Any], Any], obj: object) -> Any:
    outer, current.kind = current.kind, kind
    try:
        return function(obj)
    finally:
        current.kind = outer


def sealed(obj: object) -> tuple[Any, ...]:
    """Reduce `obj` to a payload of its own, in which code can travel by value."""
    from .pickler import dumps, loads

    return loads, (run_as("cloudpickle", dumps, obj),)


def reduce_for(kind: Kind, obj: object) -> Any:
    """What the rule for `obj` gives under `install()`, or NotImplemented."""
    rule = registry.installed_rule_for(type(obj))
    return NotImplemented if rule is None else run_as(kind, rule, obj)


def with_hooks(reduced: Any) -> Any:
    """Have the receiver install the hooks too, so that it can send the object back."""
    if isinstance(reduced, tuple) and getattr(reduced[0], "__module__", None) not in ("copyreg", None):
        return _AfterHooks(reduced[0]), *reduced[1:]
    return reduced


class _AfterHooks:
    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function

    def __call__(self, *args: Any) -> Any:
        return self.function(*args)

    def __reduce__(self) -> tuple[Any, ...]:
        from .install import after_hooks

        return after_hooks, (self.function,)

"""Runs farcall's rules for the picklers of other libraries."""

import threading
from collections.abc import Callable
from typing import Any, Literal

from .. import registry
from ..pickler import dumps, loads

PicklerKind = Literal["farcall", "cloudpickle", "pickle"]


class _Sender(threading.local):
    """Says for each thread which pickler the running rule works for, since some rules must then give another recipe."""

    # Plain pickle cannot send code by value.
    kind: PicklerKind = "farcall"


current = _Sender()


def run_as(kind: PicklerKind, function: Callable[[Any], Any], obj: object) -> Any:
    outer, current.kind = current.kind, kind
    try:
        return function(obj)
    finally:
        current.kind = outer


def sealed(obj: object) -> tuple[Any, ...]:
    """Reduce `obj` to a payload of its own, in which code can travel by value."""
    return loads, (run_as("cloudpickle", dumps, obj),)


def reduce_for(kind: PicklerKind, obj: object) -> Any:
    """What the rule for `obj` gives under `install()`, or NotImplemented."""
    rule = registry.installed_rule_for(type(obj))
    return NotImplemented if rule is None else run_as(kind, rule, obj)

"""The rule for `scipy.LowLevelCallable`, which is made again from its function, its user data and its signature."""

from typing import Any

import scipy

from .. import context
from ..native import code
from ..native.standins import CallOnArrival, Refusal
from ..registry import Rule


def rule_for(cls: type) -> Rule | None:
    return _reduce_callable if issubclass(cls, scipy.LowLevelCallable) else None


def classes() -> list[type]:
    return [scipy.LowLevelCallable]


def _reduce_callable(wrapper: Any) -> Any:
    function = context.Labelled(".function", _portable(wrapper.function))
    user_data = context.Labelled(".user_data", _portable(wrapper.user_data))
    state = getattr(wrapper, "__dict__", None) or None
    return rebuild_callable, (type(wrapper), function, user_data, wrapper.signature), state


def _portable(part: object) -> object:
    if type(part).__name__ != "PyCapsule":
        return part
    address, signature = code.open_capsule(part)
    if (export := code.cython_export(address)) and export[2] == signature:
        return CallOnArrival(code.cython_capsule, *export)
    return Refusal("this capsule holds an address that no imported Cython module exports")


def rebuild_callable(cls: type, function: Any, user_data: Any, signature: str) -> Any:
    return scipy.LowLevelCallable.__new__(cls, function, user_data, signature)

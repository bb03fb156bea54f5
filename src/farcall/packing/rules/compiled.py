"""The rule for functions of compiled modules, such as pybind11's and nanobind's, which pickle cannot find by name."""

import sys
import types
from typing import Any

from ..cloudpickle_internals import REDUCERS
from ..inspection.compiled import home_of
from ..inspection.nature import is_compiled
from ..native.naming import by_name
from ..registry import Rule
from ..state import has_default


def rule_for(cls: type) -> Rule | None:
    if cls is types.BuiltinFunctionType:
        return _reduce_builtin
    if (cls.__module__, cls.__name__) == ("builtins", "instancemethod"):
        return _reduce_function
    if cls.__module__ == "builtins" or cls in REDUCERS or issubclass(cls, type) or not is_compiled(cls):
        return None
    return _reduce_callable if has_default(cls, "__reduce_ex__", "__reduce__", "__getstate__") else None


def installed_rule_for(cls: type) -> None:
    return None


def _reduce_builtin(function: Any) -> Any:
    """Reduce a built-in function that is not where it says it is.

    pybind11 binds each function to a record of its own: once a capsule, now one that stands for the module.
    """
    owner = type(function.__self__)
    if owner.__name__ != "PyCapsule":
        if function.__module__ is None or not (owner is types.ModuleType or owner.__module__ == "pybind11_builtins"):
            return NotImplemented
        if getattr(sys.modules.get(function.__module__), function.__name__, None) is function:
            return NotImplemented
    return _reduce_function(function)


def _reduce_callable(function: Any) -> Any:
    try:
        return object.__reduce_ex__(function, 5)
    except TypeError:
        return _reduce_function(function)


def _reduce_function(function: Any) -> Any:
    if type(function).__name__ == "nb_bound_method":
        return types.MethodType, (function.__func__, function.__self__)
    return by_name(*home) if (home := home_of(function)) else NotImplemented

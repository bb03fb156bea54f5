"""Finds the rule for a type: the user's own first, then the rule file of the library that defines it."""

import importlib
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")

# Returns what `__reduce__` would, or NotImplemented to leave the object to cloudpickle. Raises PackError to refuse.
Rule = Callable[[Any], Any]

# Top-level module of a class or of one of its bases -> the file in rules/, which defines `rule_for(cls)`.
RULE_FILES = {
    "_cffi_backend": "cffi",
    "_ctypes": "ctypes",
    "cffi": "cffi",
    "ctypes": "ctypes",
    "lightgbm": "lightgbm",
    "numba": "numba",
    "pyenergyplus": "energyplus",
    "scipy": "scipy",
    "xgboost": "xgboost",
}

_user_rules: dict[type, Rule] = {}
resolved: dict[type, Rule | None] = {}


def register(cls: type[T], reduce: Callable[[T], Any]) -> None:
    """Send instances of `cls` and of its subclasses as `reduce(obj)` says, in the form of `__reduce__`."""
    _user_rules[cls] = reduce
    resolved.clear()


def rule_for(cls: type) -> Rule | None:
    if cls not in resolved:
        resolved[cls] = _find(cls)
    return resolved[cls]


def _find(cls: type) -> Rule | None:
    for base in cls.__mro__:
        if base in _user_rules:
            return _user_rules[base]
    for base in cls.__mro__:
        name = RULE_FILES.get(str(base.__module__).partition(".")[0])
        if name:
            rule: Rule | None = importlib.import_module(f".rules.{name}", __package__).rule_for(cls)
            if rule:
                return rule
    return None

"""Keeps the identity of objects that are compared with `is`: sentinels, and whatever pickles as its own name.

A copy of `MISSING = object()` would fail every `is MISSING`. So one that a worker can import is sent as its name. Any
other gets a random token, and each process makes one object for each token.
"""

import functools
import os
import re
import sys
import types
import typing
from collections.abc import Callable
from typing import Any

from . import cloudpickle_internals as internals
from .registry import new_cache
from .state import attributes_of, native_base, set_attributes

_sentinel_rules = new_cache()
# Sentinels that no import can reach, kept for good so that each is itself in every payload.
_by_token: dict[str, object] = {}
_tokens: dict[int, str] = {}

_SENTINEL_WORDS = re.compile("sentinel|missing|unset|undefined|not_?(set|given)|no_?(default|value)", re.I)


def is_imported_there(module_name: object) -> bool:
    module = sys.modules.get(module_name) if isinstance(module_name, str) else None
    return isinstance(module, types.ModuleType) and module_name != "__main__" and internals.is_importable(module)


def _token(obj: object) -> str:
    token = _tokens.setdefault(id(obj), os.urandom(16).hex())
    _by_token[token] = obj
    return token


def singleton(token: str, make: Callable[..., object], *args: object) -> object:
    if token not in _by_token:
        _tokens[id(_by_token.setdefault(token, make(*args)))] = token
    return _by_token[token]


def fill_singleton(obj: object, attributes: dict[str, Any]) -> None:
    if not attributes_of(obj):
        set_attributes(obj, attributes)


def reduce_unimportable(obj: Any, name: str) -> Any:
    """`obj` asks to be looked up as `name` in a module, such as the script, that a worker cannot import."""
    cls = type(obj)
    if native_base(cls) is object:
        return singleton, (_token(obj), object.__new__, cls), attributes_of(obj), None, None, fill_singleton
    if cls in (typing.ParamSpec, typing.TypeVarTuple):
        return singleton, (_token(obj), cls, name)
    if cls is getattr(typing, "TypeAliasType", None):
        make = functools.partial(cls, type_params=obj.__type_params__)
        return singleton, (_token(obj), make, name, obj.__value__)
    return name


@functools.lru_cache(maxsize=1)
def _bare_objects(module_count: int) -> dict[int, tuple[object, types.ModuleType, str]]:
    """Where each `NAME = object()` lives. A module is listed before those that import from it."""
    homes: dict[int, tuple[object, types.ModuleType, str]] = {}
    for module_name, module in list(sys.modules.items()):
        if type(module) is types.ModuleType and module is not sys.modules.get("__main__"):
            for name, value in list(vars(module).items()):
                if type(value) is object and module.__name__ == module_name:
                    homes.setdefault(id(value), (value, module, name))
    return homes


def _reduce_bare_object(obj: object) -> Any:
    if id(obj) not in _tokens and (home := _bare_objects(len(sys.modules)).get(id(obj))):
        _, module, name = home
        if vars(module).get(name) is obj and is_imported_there(module.__name__):
            return getattr, (module, name)
    return singleton, (_token(obj), object)


def rule_for(cls: type) -> Callable[[Any], Any] | None:
    """For a class with default pickling: keep the identity of its instances that serve as sentinels."""
    if cls is object:
        return _reduce_bare_object
    public = any(not name.startswith("_") for base in cls.__mro__ for name in vars(base))
    if public or cls.__eq__ is not object.__eq__ or native_base(cls) is not object:  # type: ignore[comparison-overlap]
        return None
    module = sys.modules.get(cls.__module__)
    says_so = bool(_SENTINEL_WORDS.search(cls.__name__))
    names = {
        id(value): name
        for name, value in list(getattr(module, "__dict__", {}).items())
        if type(value) is cls and (says_so or ((name.isupper() or name[0] == "_") and not attributes_of(value)))
    }
    if not names and not any(type(known) is cls for known in list(_by_token.values())):
        return None

    def reduce_sentinel(obj: object) -> Any:
        name = names.get(id(obj), "")
        if (id(obj) not in _tokens and getattr(module, name, None) is not obj) or (not says_so and attributes_of(obj)):
            return NotImplemented
        if name and is_imported_there(cls.__module__):
            return getattr, (module, name)
        return reduce_unimportable(obj, name)

    return reduce_sentinel


def sentinel_rule(cls: Any) -> Any:
    """`rule_for`, for a class that does not say how it is pickled."""
    if cls not in _sentinel_rules:
        is_default = cls.__reduce_ex__ is object.__reduce_ex__ and cls.__reduce__ is object.__reduce__
        _sentinel_rules[cls] = rule_for(cls) if is_default else None
    return _sentinel_rules[cls]

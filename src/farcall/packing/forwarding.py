"""A base for handles that behave as the object that they stand for.

Python looks special methods up on the class and not through `__getattr__`, so each operator is forwarded by name.
"""

import math
import operator
import os
from collections.abc import Callable
from typing import Any


class Forwarding:
    """Passes attributes and operators on to `_farcall_target()`."""

    __slots__ = ("__weakref__",)

    def _farcall_target(self) -> Any:
        raise NotImplementedError

    def __getattr__(self, name: str) -> Any:
        return getattr(self._farcall_target(), name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._farcall_target(), name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self._farcall_target(), name)

    def __call__(self, /, *args: Any, **keywords: Any) -> Any:
        return self._farcall_target()(*args, **keywords)


def _forward(name: str, operation: Callable[..., Any]) -> None:
    def method(self: Forwarding, *args: Any) -> Any:
        return operation(self._farcall_target(), *args)

    setattr(Forwarding, f"__{name}__", method)


def _forward_arithmetic(name: str) -> None:
    operation, in_place = getattr(operator, f"__{name}__"), getattr(operator, f"__i{name}__")

    def update(self: Forwarding, other: object) -> Any:
        target = self._farcall_target()
        result = in_place(target, other)
        return self if result is target else result

    _forward(name, operation)
    _forward(f"r{name}", lambda target, other: operation(other, target))
    setattr(Forwarding, f"__i{name}__", update)


for _name in (
    "add",
    "sub",
    "mul",
    "matmul",
    "truediv",
    "floordiv",
    "mod",
    "pow",
    "lshift",
    "rshift",
    "and",
    "or",
    "xor",
):
    _forward_arithmetic(_name)
for _name in ("lt", "le", "eq", "ne", "gt", "ge", "neg", "pos", "abs", "invert", "index"):
    _forward(_name, getattr(operator, _name))
for _name in ("getitem", "setitem", "delitem", "contains"):
    _forward(_name, getattr(operator, _name))
for _name in ("enter", "exit", "aenter", "aexit", "await", "aiter", "anext"):
    _forward(_name, lambda target, *args, name=f"__{_name}__": getattr(target, name)(*args))
_function: Any
for _function in (bool, bytes, complex, dir, float, format, hash, int, iter, len, next, reversed, round, str):
    _forward(_function.__name__, _function)
for _function in (math.ceil, math.floor, math.trunc, os.fspath):
    _forward(_function.__name__, _function)

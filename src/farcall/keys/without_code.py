"""The part of a key that stands for a call's arguments alone, by which `farcall keep` finds a result after an edit.

A key that depends on the user's code holds that part at its end. Any other key is that part itself.
"""

import types
from collections.abc import Iterable
from typing import Any

import xxhash

from ..packing import annotations
from ..packing.inspection import nature
from . import anatomy
from .dialect import Dialect

_MARK = b"\0 code \0"
_START_OF_ARGUMENTS = len(_MARK) + 16


def joined(with_code: bytes, arguments: bytes) -> bytes:
    """One key, from the digests of the same thing with and without its code. Bytes added to it count for both."""
    return arguments if with_code == arguments else _MARK + xxhash.xxh3_128_digest(with_code) + arguments


def without_code(key: Any) -> Any:
    """The part that stands for the arguments, of a family, a tag or a tuple of tags."""
    if type(key) is tuple:
        return tuple(map(without_code, key))
    return key[_START_OF_ARGUMENTS:] if type(key) is bytes and key.startswith(_MARK) else key


class WithoutCode(Dialect):
    """The dialect in which a function or class counts by its name, and by the values that it was made around."""

    counts_outdated_classes = False
    counts_code = False

    def imports_of(self, function: types.FunctionType) -> Iterable[str]:
        return ()

    def function_parts(self, function: types.FunctionType) -> list[Any]:
        if function.__code__ is nature.DISPATCHER_CODE or annotations.is_annotator(function):
            return anatomy.of_function(function)  # It leaves out their closures, which hold caches.
        name = function.__module__, function.__qualname__
        if "<" not in function.__qualname__:
            return [name, function.__closure__]
        # A lambda or an inner function is made many times over, and often gets its values as defaults.
        return [name, function.__closure__, function.__defaults__, function.__kwdefaults__]

    def class_parts(self, cls: type) -> list[Any]:
        # Only its values tell apart the classes that one function makes.
        return (
            anatomy.of_class(cls, self.class_members) if "<" in cls.__qualname__ else [cls.__module__, cls.__qualname__]
        )

"""Rules for ctypes: libraries, function pointers, data, and the classes of all three.

No address travels. `layout.py` finds the pointers within an object, `targets.py` finds what each points to, and
`packing/native/` gives that a name which means the same on the receiver.
"""

import ctypes

from ...hooks.plain_pickle import hook_family
from ...native.memory import CData
from ...registry import Rule
from . import data, functions, libraries, types

_REFERENCE = type(ctypes.byref(ctypes.c_int()))


def rule_for(cls: type) -> Rule | None:
    if issubclass(cls, types.METACLASSES):
        return types.reduce_class
    if issubclass(cls, functions.FunctionPointer):
        return functions.reduce_function
    if issubclass(cls, CData):
        return data.reduce_data
    if issubclass(cls, ctypes.CDLL):
        return libraries.reduce_library
    return data.reduce_reference if cls is _REFERENCE else None


def classes() -> list[type]:
    return [_REFERENCE, *types.METACLASSES]


def watch() -> None:
    hook_family(CData)
    hook_family(ctypes.CDLL)

"""A check, far cheaper than packing, that a function or class is still as it was when it was packed.

A task must get the globals that its function had at submission, but packing the function for every call would be slow.
So the places that it depends on are listed once, and each call only compares what they hold. An object of a kind that
cannot be watched in this way is packed every time.
"""

import abc
import collections
import dataclasses
import enum
import functools
import gc
import logging
import sys
import types
from collections.abc import Callable, Iterable
from typing import Any

from .. import annotations, registry
from ..cloudpickle_internals import BY_VALUE_MODULES
from . import nature
from .places import LARGE, WatchedPlaces
from .traversal import traverse

# Beyond this many references, outside plain data, checking is no longer much cheaper than packing.
_MOST_REFERENCES = 5000
# Emptied when a rule is registered.
_rules_marker = registry.new_cache()
_CACHED_FUNCTION = type(functools.cache(repr))
_BOUNDARY = (object(),)
_ALIAS_PARTS = ("__origin__", "__args__", "__metadata__", "__bound__", "__constraints__", "__supertype__")
# Read-only wrappers and descriptors, with the attributes that lead on from them.
_WRAPPERS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    types.BuiltinFunctionType: ("__self__",),
    types.MethodWrapperType: ("__self__",),
    types.GetSetDescriptorType: ("__objclass__",),
    types.MemberDescriptorType: ("__objclass__",),
    types.CodeType: (),
    types.GenericAlias: ("__origin__", "__args__"),
    types.UnionType: ("__args__",),
    classmethod: ("__func__",),
    staticmethod: ("__func__",),
    property: ("fget", "fset", "fdel"),
    slice: ("start", "stop", "step"),
    object: (),
    dataclasses.Field: ("type", "default", "default_factory", "metadata"),
    dataclasses.InitVar: ("type",),
}
# Containers, with the attributes that they have beside their items.
_COLLECTIONS: dict[type, tuple[str, ...]] = {
    collections.defaultdict: ("default_factory",),
    collections.Counter: ("__dict__",),
    collections.OrderedDict: ("__dict__",),
}
_WORTH_HASHING = 64 << 10


class _Unwatchable(Exception):
    """Raised at an object that could change without any watched place showing it."""


def watch(obj: object) -> Callable[[], bool] | None:
    """A check that is true only while `obj` would pack as it does now, or None if no check is cheap."""
    survey = _Survey()
    try:
        traverse([obj], survey.expand)
    except _Unwatchable:
        return None
    return survey.check()


class _Survey(WatchedPlaces):
    """Every place under an object that can be rebound. Nothing changed if each holds the same object."""

    def __init__(self) -> None:
        super().__init__()
        _rules_marker.setdefault(object, object())
        self.views.append(_rules_marker.values())
        self.add_container(BY_VALUE_MODULES)
        # Every reference that was met, in order.
        self.pending: list[Any] = []

    def expand(self, level: Iterable[Any]) -> list[Any]:
        """Watch the places of these objects, and return what they hold."""
        start = len(self.pending)
        for obj in level:
            self._visit(obj)
            if len(self.pending) >= _MOST_REFERENCES:
                raise _Unwatchable
        return self.pending[start:]

    def _visit(self, obj: Any) -> None:
        cls = type(obj)
        if cls is types.FunctionType:
            if nature.travels_by_value(obj):
                self._function(obj)
        elif issubclass(cls, type):
            if nature.travels_by_value(obj):
                self._class(obj)
        elif cls is types.ModuleType:
            if nature.travels_by_value(obj):
                raise _Unwatchable
            if "__path__" in vars(obj):  # A function takes along the submodules imported so far.
                self.readers.append(_module_count)
        elif cls in (tuple, frozenset, list, set, dict):
            self._container(obj)
        elif cls in _COLLECTIONS:
            self._container(obj)
            self.attributes += [(obj, name) for name in _COLLECTIONS[cls]]
            self.pending += [getattr(obj, name) for name in _COLLECTIONS[cls]]
        elif cls is _array_class() and _has_only_its_bytes(obj):
            self.attributes.append((obj, "dtype"))
            self.readers.append(functools.partial(_state_of_array, obj))
        elif cls in (logging.Logger, logging.RootLogger) and obj in (obj.root, obj.manager.loggerDict.get(obj.name)):
            self.attributes.append((obj, "name"))  # That is all that travels.
        elif cls is types.MappingProxyType:
            self.pending += gc.get_referents(obj)
        elif cls in _WRAPPERS:
            self.pending += [getattr(obj, name) for name in _WRAPPERS[cls]]
        elif cls is functools.partial:
            self.holders.append(obj)
            self.pending += (obj.func, obj.args, obj.keywords, vars(obj))
        elif cls is _CACHED_FUNCTION:  # Its cache does not travel.
            self.pending.append(vars(obj))
        elif nature.is_immutable(cls) or nature.is_worker_object(cls) or _is_class_metadata(cls):
            pass
        elif cls.__module__ == "typing":
            self.pending += [getattr(obj, name, None) for name in _ALIAS_PARTS]
        elif nature.is_named_tuple(cls):
            self.pending += (cls, *obj)
        elif issubclass(cls, enum.Enum):
            if nature.travels_by_value(cls):
                self._instance(obj)
        elif cls.__name__ == "CPUDispatcher" and nature.library_of(cls) == "numba":
            self._dispatcher(obj)
        elif any(base.__module__ == "_ctypes" and base.__name__ == "CFuncPtr" for base in cls.__mro__):
            self._function_pointer(obj)
        elif nature.is_plain(cls):
            self._instance(obj)
        else:
            raise _Unwatchable

    def _container(self, obj: Any) -> None:
        if len(obj) >= LARGE:
            self.pending += self.add_nested(obj)
            return
        self.pending += obj
        if isinstance(obj, dict):
            self.pending += obj.values()
        if not isinstance(obj, tuple | frozenset):
            self.add_container(obj)

    def _function(self, function: types.FunctionType) -> None:
        if annotations.is_annotator(function):
            self.pending.append(annotations.results_of(function))
            return
        self.holders.append(function)
        self.pending += (function.__defaults__, function.__kwdefaults__, annotations.annotations_of(function))
        self.pending += (vars(function), function.__doc__)
        for cell in function.__closure__ or ():
            self.add_cell(cell)
            self.pending += gc.get_referents(cell)
        for name in nature.global_names(function.__code__):
            self.entries.append((function.__globals__, name))
            self.pending.append(function.__globals__.get(name))

    def _class(self, cls: type) -> None:
        members = vars(cls)
        settled = annotations.settled(cls, dict(members))  # First, since it may add a member.
        self.views += (members.keys(), members.values(), _BOUNDARY)
        self.attributes += [(cls, name) for name in ("__name__", "__qualname__", "__bases__")]
        self.pending += (type(cls), *cls.__bases__)
        self.pending += [value for name, value in settled.items() if name not in _CLASS_BOOKKEEPING]
        if isinstance(cls, abc.ABCMeta):
            self.readers.append(abc.get_cache_token)
            if registered := nature.virtual_subclasses(cls):
                self.pending += registered

    def _dispatcher(self, dispatcher: Any) -> None:
        function = dispatcher.py_func
        # A plain function can be given an `@overload` later, which nothing here would show.
        captured = [*map(function.__globals__.get, nature.global_names(function.__code__))]
        captured += gc.get_referents(*function.__closure__ or ())
        if any(type(value) is types.FunctionType and nature.travels_by_value(value) for value in captured):
            raise _Unwatchable
        members = vars(dispatcher)
        self.views += (members, members.values(), dispatcher.overloads, _BOUNDARY)
        self.attributes.append((dispatcher, "_can_compile"))
        self.pending += (function, dispatcher.targetoptions)
        self.pending += [value for name, value in members.items() if name[0] != "_" and name not in _NUMBAS_OWN]

    def _function_pointer(self, pointer: Any) -> None:
        if any(type(kept).__name__ == "CThunkObject" for kept in (pointer._objects or {}).values()):
            raise _Unwatchable  # It calls back into Python.
        self.attributes += [(pointer, name) for name in ("argtypes", "restype", "errcheck")]
        self.readers.append(functools.partial(bytes, pointer))
        self.pending += (vars(pointer), pointer.errcheck)
        if not isinstance(pointer.restype, type):
            self.pending.append(pointer.restype)
        if type(pointer.argtypes) is list:
            self.views += (pointer.argtypes, _BOUNDARY)

    def _instance(self, obj: Any) -> None:
        cls = type(obj)
        for name in ("__class__", "__dict__", *nature.slots_of(cls)):
            self.attributes.append((obj, name))
            self.pending.append(getattr(obj, name, None))


_NUMBAS_OWN = frozenset({"doc", "func_code", "overloads", "targetctx", "typingctx"})
_CLASS_BOOKKEEPING = frozenset({"_abc_impl", "__slotnames__"})


def _array_class() -> type | None:
    return getattr(sys.modules.get("numpy"), "ndarray", None)


def _has_only_its_bytes(array: Any) -> bool:
    """Say whether a NumPy array holds no objects, and views no memory that could travel in another way."""
    owner = array
    while type(owner) is type(array):
        owner = owner.base
    return array.dtype.kind in "biufcSUmM" and (owner is None or type(owner) is bytes)


def _state_of_array(array: Any) -> object:
    if array.nbytes < _WORTH_HASHING:
        return array.shape, array.strides, array.flags.writeable, array.tobytes()
    import xxhash  # Only the client has it.

    return array.shape, array.strides, array.flags.writeable, xxhash.xxh3_128_digest(array.ravel("K").view("u1"))


def _module_count() -> int:
    return len(sys.modules)


def _is_class_metadata(cls: type) -> bool:
    return cls.__module__ == "dataclasses" or cls.__name__ == "_tuplegetter"

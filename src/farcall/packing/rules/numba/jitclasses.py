"""Sends a `jitclass` as its fields' types and its methods, and an instance as its fields' values."""

import ctypes
import functools
import sys
from collections.abc import Iterator
from typing import Any

import numba
from numba.core import cgutils, types
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target
from numba.core.typing.asnumbatype import as_numba_type
from numba.experimental import jitclass
from numba.experimental.jitclass import _box
from numba.experimental.jitclass.base import imp_dtor
from numba.extending import intrinsic

from ... import context
from ...native import tokens
from . import shells
from .captures import refuse_function_values
from .functions import replay, steps_of
from .identities import reduce_shared


def class_of(class_type: Any) -> Any:
    return next(cls for cls in as_numba_type.lookup if getattr(cls, "class_type", None) is class_type)


def _members(cls: Any) -> Iterator[tuple[str, str, Any]]:
    """The name, role and dispatcher of each method."""
    class_type = cls.class_type
    yield from ((name, "method", each) for name, each in class_type.jit_methods.items())
    yield from ((name, "static", each) for name, each in class_type.jit_static_methods.items())
    for name, accessors in class_type.jit_props.items():
        yield from ((name, role, each) for role, each in accessors.items())


def reduce_class(cls: Any) -> Any:
    written = cls.__bases__[0]
    if reduced := shells.elsewhere(cls, written, numba_pickles_it=False):
        return reduced
    members = list(_members(cls))
    names = {
        "__module__": written.__module__,
        "__qualname__": written.__qualname__,
        "__doc__": written.__doc__,
    }
    methods = [(name, role, shells.shell_of(each.py_func)) for name, role, each in members]
    steps = [steps_of(each.py_func, list(each.overloads.values()), always=False) for _, _, each in members]
    args = _token_of(cls, steps), cls.__name__, names, list(cls.class_type.struct.items()), methods
    state = shells.filling_of([each.py_func for _, _, each in members]), steps
    return new_class, args, state, None, None, fill_class


def _token_of(cls: Any, steps: list[Any]) -> Any:
    before, token = tokens.token_of(cls), shells.token_of(cls, sum(map(len, steps)))
    if token.value != before.value:
        # A worker has tied these to its older copy of the class.
        for model in _deferred_models(cls.class_type.instance_type):
            tokens.renew(model.fe_type)
    return token


def _deferred_models(kind: Any) -> list[Any]:
    fields = cpu_target.target_context.data_model_manager[kind.get_data_type()]
    return [model for model in fields.traverse_models() if isinstance(model.fe_type, types.DeferredType)]


def _struct_of(kind: Any) -> Any:
    """The LLVM type of an instance's fields. LLVM aborts if asked for its size before it is spelled out."""
    for model in _deferred_models(kind):
        model._define()
    return cpu_target.target_context.get_data_type(kind.get_data_type())


def new_class(token: str, name: str, names: dict[str, Any], fields: list[Any], methods: list[Any]) -> Any:
    def build() -> Any:
        namespace = dict(names)
        if sys.version_info >= (3, 13):  # Numba expects what a class statement would have left.
            namespace |= {"__firstlineno__": 1, "__static_attributes__": ()}
        for key, role, shell in methods:
            if role in ("get", "set"):
                accessor = namespace.get(key, property())
                namespace[key] = accessor.getter(shell) if role == "get" else accessor.setter(shell)
            else:
                namespace[key] = staticmethod(shell) if role == "static" else shell
        return jitclass(type(name, (), namespace), fields)

    return tokens.once(token, build)


def fill_class(cls: Any, state: Any) -> None:
    filling, steps = state
    methods = [each for _, _, each in _members(cls)]

    def compile_it() -> None:
        for method, its_steps in zip(methods, steps, strict=True):
            replay(method.py_func, its_steps, lambda signature, method=method: method.compile(signature.args))

    shells.fill(cls, [method.py_func for method in methods], filling, compile_it)


def reduce_instance(instance: Any) -> Any:
    refuse_function_values(instance._numba_type_, f"this {type(instance).__name__}")
    return reduce_shared(instance, _box.box_get_dataptr(instance), _reduce_fields)


def _reduce_fields(instance: Any) -> Any:
    kind, start = instance._numba_type_, _box.box_get_dataptr(instance)
    # A field that was never set is all zeros, as it will be in the copy. Reading it could crash.
    fields = [
        (name, context.Labelled(f".{name}", getattr(instance, name)))
        for name, offset, size in _layout(kind)
        if any(ctypes.string_at(start + offset, size))
    ]
    return new_instance, (kind,), fields, None, None, set_fields


@functools.cache
def _layout(kind: Any) -> list[tuple[str, int, int]]:
    target, offset, fields = cpu_target.target_context, 0, []
    with global_compiler_lock:
        for name, part in zip(kind.struct, _struct_of(kind).elements, strict=True):
            offset += -offset % target.get_abi_alignment(part)
            fields.append((name, offset, target.get_abi_sizeof(part)))
            offset += fields[-1][2]
    return fields


@functools.cache
def _allocator(kind: Any) -> Any:
    """Makes a zeroed instance without running `__init__`."""

    def generate(target: Any, builder: Any, *_: Any) -> Any:
        layout = _struct_of(kind)
        size = target.get_constant(types.uintp, target.get_abi_sizeof(layout))
        instance = target.make_helper(builder, kind)
        instance.meminfo = target.nrt.meminfo_alloc_dtor(builder, size, imp_dtor(target, builder.module, kind))
        instance.data = builder.bitcast(target.nrt.meminfo_data(builder, instance.meminfo), layout.as_pointer())
        builder.store(cgutils.get_null_value(layout), instance.data)
        return instance._getvalue()

    allocate = intrinsic(lambda typing_context: (kind(), generate))
    return numba.njit(lambda: allocate())


def new_instance(kind: Any) -> Any:
    return _allocator(kind)()


def set_fields(instance: Any, fields: list[tuple[str, Any]]) -> None:
    for name, value in fields:
        setattr(instance, name, value)

"""Packing in parts, for callers that send large buffers and shared objects separately."""

import contextvars
import pickle
import types
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from . import context
from .pickler import Pickler

LARGE_BUFFER = 64 * 1024

_externals: contextvars.ContextVar[Sequence[Any]] = contextvars.ContextVar("externals")


class Packed(NamedTuple):
    # The pickle stream as the pickler wrote it. A large `bytes` or `bytearray` is a piece of its own, not copied.
    pieces: list[Any]
    # Out-of-band buffers of at least LARGE_BUFFER bytes. They are views of the caller's memory.
    buffers: list[pickle.PickleBuffer]
    # The objects that were left out; `unpack` takes their stand-ins in the same order.
    externals: list[Any]
    # Modules that loading or calling the object imports, and shared libraries that it opens.
    modules: set[str]
    libraries: set[str]
    single_use: bool


def external(position: int) -> Any:
    return _externals.get()[position]


def pack(
    obj: object,
    *,
    leave_out: tuple[type, ...] = (),
    leave_out_classes: bool = False,
    roots: Callable[[], Sequence[tuple[str, object]]] | None = None,
) -> Packed:
    """Pack `obj` without instances of `leave_out`, nor (if asked) the classes that would travel by value.

    `roots` is called only after a failure. It gives the parts of `obj` by the names that start an error's path.
    """
    pieces: list[Any] = []
    buffers: list[pickle.PickleBuffer] = []
    externals: list[Any] = []
    notes = context.Notes()

    class PartsPickler(Pickler):
        def reducer_override(self, obj: Any) -> Any:
            if isinstance(obj, leave_out) or (
                leave_out_classes and isinstance(obj, type) and obj.__module__ == "__main__"
            ):
                externals.append(obj)
                return external, (len(externals) - 1,)
            if isinstance(obj, type | types.FunctionType):
                notes.modules.add(obj.__module__)
            return super().reducer_override(obj)

    def in_band(buffer: pickle.PickleBuffer) -> bool:
        if buffer.raw().nbytes < LARGE_BUFFER:
            return True
        buffers.append(buffer)
        return False

    outer, context.current.notes = context.current.notes, notes
    try:
        PartsPickler(types.SimpleNamespace(write=pieces.append), protocol=5, buffer_callback=in_band).dump(obj)
    finally:
        context.current.notes = outer
    return Packed(pieces, buffers, externals, notes.modules, notes.libraries, notes.single_use)


def unpack(data: Any, buffers: Sequence[Any] = (), externals: Sequence[Any] = ()) -> Any:
    token = _externals.set(externals)
    try:
        return pickle.loads(data, buffers=buffers)
    finally:
        _externals.reset(token)

"""Packs an object in parts, for callers that send large buffers and shared objects separately.

This is how every argument and result of a task is packed. Unlike `dumps`, it copies no large buffer, can leave objects
such as futures out, and reports what the payload needs. It runs for every call, so picklers are reused and `pack` is
written for speed.
"""

import contextvars
import pickle
import sys
import types
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ..errors import UnpackError
from . import copied_paths
from .context import Notes, current, number_checks
from .inspection.nature import travels_by_value
from .leases import Lease
from .pickler import SAFE_RECURSION_LIMIT, Pickler, Roots, c_dump, learn, load_again, reducers
from .registry import notice_new_reducers

LARGE_BUFFER = 64 * 1024

_externals: contextvars.ContextVar[Sequence[Any]] = contextvars.ContextVar("externals")


class Packed(NamedTuple):
    """A packed object, with all that must go with it."""

    # The pickle stream as the pickler wrote it. A large `bytes` or `bytearray` is its own piece, not copied.
    pieces: list[Any]
    # Out-of-band buffers of at least LARGE_BUFFER bytes. They are views of the caller's memory.
    buffers: list[pickle.PickleBuffer]
    # The objects that were left out; `unpack` takes their stand-ins in the same order.
    externals: list[Any]
    # Modules that loading or calling the object imports, and shared libraries that it opens.
    modules: set[str]
    libraries: set[str]
    single_use: bool
    # The functions that went by value, and the methods and partials that bind objects.
    callables: list[Any]
    # Of the `share` and `per_worker` objects within.
    leases: Sequence[Lease]
    # The user's random generators, whose copies all draw the same numbers.
    generators: Sequence[Any] = ()
    # Each `pathlib.Path` within, as it is spelled.
    paths: Sequence[str] = ()
    # If it has generators: the object and the `roots` that it was packed with, by which an error names them.
    source: tuple[object, Roots | None] | None = None


def external(position: int) -> Any:
    """Stands in a pickle for an object that was left out, and gives what `unpack` was told to put in its place."""
    return _externals.get()[position]


class _PartsPickler(Pickler):
    """A reusable pickler that collects its stream in pieces, and sets large buffers and left-out objects aside."""

    def __init__(self) -> None:
        self.pieces: list[Any] = []
        self.buffers: list[pickle.PickleBuffer] = []
        self.externals: list[Any] = []
        self.leave_out: tuple[type, ...] = ()
        self.leave_out_classes = False
        self.held = None
        self.notes = Notes()
        self.all_in_band = False
        self.in_band = self._is_in_band
        super().__init__(types.SimpleNamespace(write=self.pieces.append), 5, self.in_band)

    def _is_in_band(self, buffer: pickle.PickleBuffer) -> bool:
        if self.all_in_band or buffer.raw().nbytes < LARGE_BUFFER:
            return True
        self.buffers.append(buffer)
        return False

    def reducer_override(self, obj: Any) -> Any:
        if obj is external:
            return NotImplemented
        cls = type(obj)
        if issubclass(cls, self.leave_out) or (
            issubclass(cls, type) and self.leave_out_classes and travels_by_value(obj)
        ):
            self.externals.append(obj)
            return external, (len(self.externals) - 1,)
        try:
            reducer = reducers[cls]
        except KeyError:
            reducer = learn(cls)
        return NotImplemented if reducer is None else reducer(self, obj)

    def start_again(self) -> None:
        super().start_again()
        self.pieces.clear()
        self.buffers.clear()
        self.externals.clear()


# Making a pickler costs more than packing a small object. One that is in use is not in this list.
_idle: list[_PartsPickler] = []
_new_tuple = tuple.__new__


def pack(
    obj: object,
    *,
    leave_out: tuple[type, ...] = (),
    leave_out_classes: bool = False,
    roots: Roots | None = None,
    in_band: bool = False,
    for_task: bool = False,
    substitute: Callable[[object], object] | None = None,
    receiver_has: Callable[[str], bool] | None = None,
) -> Packed:
    """Pack `obj` without instances of `leave_out`, nor (if asked) the classes that would travel by value.

    `roots` is called only after a failure. It names the parts of `obj` that an error's path starts from.
    With `in_band`, every buffer is in the pieces. With `for_task`, workers can tell copies of one generator.
    `substitute` is asked about every object, as pickle's `persistent_id` is. Along with it, `receiver_has` may name
    the modules whose functions use the receiver's own globals even if they travel by value.
    """
    notice_new_reducers()
    try:
        pickler = _substituting_pickler(substitute, receiver_has) if substitute else _idle.pop()
    except IndexError:
        pickler = _PartsPickler()
    pickler.leave_out = leave_out
    pickler.leave_out_classes = leave_out_classes
    pickler.all_in_band = in_band
    outer = current.notes
    notes = current.notes = pickler.notes
    notes.is_for_task = for_task
    pieces, buffers, externals = pickler.pieces, pickler.buffers, pickler.externals
    done = False
    try:
        failure = None
        try:
            if sys.getrecursionlimit() <= SAFE_RECURSION_LIMIT and not number_checks:
                c_dump(pickler, obj)
            else:
                pickler.dump_guarded(obj)
            done = True
        except MemoryError:
            raise
        except Exception as error:
            failure = type(error)
        if failure and (stream := pickler.recover(obj, failure, roots)):
            pieces.append(stream)
        if pickler.views and pickler.finds_overlaps():
            done = False
            notes.generators.clear()
            if stream := pickler.dump_anew(obj, roots):
                pieces.append(stream)
        noted = notes.modules, notes.libraries, notes.single_use, notes.callables, tuple(notes.leases)
        held = tuple(notes.generators), tuple(notes.paths), (obj, roots) if notes.generators else None
        return _new_tuple(Packed, (pieces[:], buffers[:], externals[:], *noted, *held))
    finally:
        current.notes = outer
        notes.modules, notes.libraries, notes.single_use, notes.callables = set(), set(), False, []
        notes.leases.clear()
        notes.generators.clear()
        notes.paths.clear()
        pickler.memo = {}
        pieces.clear()
        externals.clear()
        if buffers or pickler.globals_ref or pickler.views:
            pickler.start_again()
        # A pickler whose dump failed may keep half a frame, so it is not used again.
        if done and not substitute:
            _idle.append(pickler)


def _substituting_pickler(
    substitute: Callable[[object], object], receiver_has: Callable[[str], bool] | None
) -> _PartsPickler:
    pickler = _PartsPickler()
    pickler.receiver_has = receiver_has
    pickler.persistent_id = pickler.substitute = substitute
    return pickler


def unpack(data: Any, buffers: Sequence[Any] = (), externals: Sequence[Any] = ()) -> Any:
    """Rebuild what `pack` made, with `externals` in place of what was left out, or raise `UnpackError`."""
    token = _externals.set(externals) if externals else None
    try:
        if copied_paths.root and copied_paths.needs_translating(data):
            return copied_paths.load_in_copy(data, buffers)
        return pickle.loads(data, buffers=buffers) if buffers else pickle.loads(data)
    except (UnpackError, MemoryError):
        raise
    except Exception as error:
        return load_again(data, buffers, error)
    finally:
        if token:
            _externals.reset(token)

"""Takes the snapshot of a call, in the thread that submits it."""

import functools
import inspect
import operator
import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

from ..packing import context
from ..packing.arguments import may_be_meant_to_be_shared, refuse_if_meant_to_be_shared
from ..packing.disjoint import are_disjoint
from ..packing.own_rules import with_own_rules
from ..packing.parts import Packed, pack
from ..packing.sharing import Reach, belong_together
from ..packing.unchanged import watch
from ..planning.nodes import Rows
from ..planning.pacing import Pace
from ..storage.blobs import Blob
from ..storage.shelf import HeldCell
from ..worker.cells import Cell, Definition, inline_size, is_atom, make_cell, size_of
from ..worker.requests import Slot
from .arrays import Array, Selection
from .futures import TaskFuture
from .work import Input, PackedCall, PackedFunction

if TYPE_CHECKING:
    from .driver import Driver

DEPENDENCIES = (Future, Array, Selection)

# Anything larger is a blob, and reaches each worker once.
INLINE_ARGUMENT, _INLINE_FUNCTION = 64 << 10, 8 << 10
_WORTH_SPLITTING = 4 << 10
_MOST_CACHED = 256

Roots = Callable[[], Sequence[tuple[str, object]]]
# What a function leads to, and the by-value classes that its pickle holds.
FunctionReach = tuple[Reach, Sequence[type]]
PackedClass = tuple[Definition, Sequence[Blob], Reach]


class Snapshot:
    """Gathers what the cells of one call, or of one row, refer to."""

    def __init__(self, packer: "Packer") -> None:
        self._packer = packer
        self.inputs: list[Input] = []
        self.blobs: list[Blob] = []
        self.weight = 0
        self._positions: dict[int, int] = {}
        self._classes: dict[int, PackedClass] = {}

    def position(self, dependency: Any) -> int:
        if id(dependency) not in self._positions:
            self._positions[id(dependency)] = len(self.inputs)
            self.inputs.append(self._packer.input(dependency))
        return self._positions[id(dependency)]

    def cell(self, packed: Packed, inline_limit: int = INLINE_ARGUMENT) -> Cell:
        driver = self._packer.driver
        driver.collector.add(packed.modules, packed.libraries)
        externals = tuple([self._external(item) for item in packed.externals]) if packed.externals else ()
        cell = make_cell(packed, externals, inline_limit, self._store)
        self.weight += inline_size(cell)
        return cell

    def needs_function(self, reach: FunctionReach, packed: Packed, values: Sequence[Any]) -> bool:
        """Whether `values`, which `packed` holds, are faithful only in one pickle with the function."""
        own, held = reach
        classes = {self._class(item)[2]: item in held for item in packed.externals if isinstance(item, type)}
        return packed.single_use or belong_together(own, classes, packed, values)

    def _class(self, cls: type) -> PackedClass:
        return self._classes.get(id(cls)) or self._classes.setdefault(id(cls), self._packer.packed_class(cls))

    def _external(self, item: Any) -> Definition | int:
        if not isinstance(item, type):
            return self.position(item)
        definition, blobs, _ = self._class(item)
        self.blobs += blobs
        return definition

    def _store(self, parts: Sequence[Any]) -> str:
        blob, new = self._packer.driver.store.add(parts)
        self.blobs.append(blob)
        self.weight += new * blob.size
        return blob.name


class Packer:
    def __init__(self, driver: "Driver") -> None:
        self.driver = driver
        # By id: the object, a cheap check that it has not changed, and what it packed to.
        self._watched: dict[int, tuple[object, Callable[[], bool], Any]] = {}
        self._watched_classes: dict[int, tuple[object, Callable[[], bool], Any]] = {}
        # Equal content becomes one object, which a batch's pickle then holds once.
        self._functions: dict[object, PackedFunction] = {}
        self._definitions: dict[Definition, Definition] = {}
        self._held: dict[Cell, Any] = {}
        self._paces: dict[object, Pace] = {}
        self._evicting = threading.Lock()

    def call(self, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> PackedCall:
        """An array's columns are None in `args`. If the result has one more, the function became the first."""
        function, reach = self._function(fn)
        if context.number_checks:
            check_numbers(fn, [*enumerate(args), *kwargs.items()])
        if all(map(is_atom, args)) and (not kwargs or all(map(is_atom, kwargs.values()))):
            fingerprint = repr((args, kwargs)) if self.driver.prints else None
            return PackedCall(function, (args, kwargs, (), ()), (), (), 16 * len(args), fingerprint)
        call = self._with_objects(function, fn, args, kwargs, reach)
        if call is None:
            # A callback, for one, must share its globals with the function that reads them.
            caller = self.function(operator.call)._replace(name=function.name, pace=function.pace)
            call = self._with_objects(caller, operator.call, (fn, *args), kwargs, None)
            assert call
        return call

    def function(self, fn: Callable[..., Any]) -> PackedFunction:
        return self._function(fn)[0]

    def reach(self, fn: Callable[..., Any]) -> FunctionReach:
        return self._function(fn)[1]

    def _function(self, fn: Callable[..., Any]) -> tuple[PackedFunction, FunctionReach]:
        known = self._watched.get(id(fn))
        if known and known[1]():
            function: tuple[PackedFunction, FunctionReach] = known[2]
            return function
        if not callable(fn):
            raise TypeError(f"a task needs a callable, not {type(fn).__name__}")
        name, kind = _identify(fn)
        unchanged = watch(fn)  # First, so that a change by another thread meanwhile is noticed.
        snapshot = Snapshot(self)
        sent = with_own_rules(fn)
        packed = pack(sent, leave_out_classes=True, roots=lambda: [(name, fn)])
        classes = tuple(map(snapshot._external, packed.externals))
        held, shares_with_classes = packed.externals, False
        if classes:
            alone = Reach(packed, [fn])
            shares_with_classes = any(alone.shares_variables_with(snapshot._class(cls)[2]) for cls in held)
            # Whole, so that it and the methods of its classes share their globals.
            packed = pack(sent, roots=lambda: [(name, fn)])
        form: Any = snapshot.cell(packed, _INLINE_FUNCTION), packed.single_use, classes, shares_with_classes
        reach = Reach(packed, [fn]), held
        if (equal := self._functions.get(form)) is None:
            pace = self._paces.get(kind) or self._remember(self._paces, kind, Pace())
            fingerprint = self.driver.prints.of_function(fn, name) if self.driver.prints else b""
            equal = self._remember(self._functions, form, PackedFunction(form, snapshot.blobs, name, pace, fingerprint))
        if unchanged:
            self._remember(self._watched, id(fn), (fn, unchanged, (equal, reach)))
        return equal, reach

    def definition(self, cls: type) -> tuple[Definition, Sequence[Blob]]:
        return self.packed_class(cls)[:2]

    def packed_class(self, cls: type) -> PackedClass:
        known = self._watched_classes.get(id(cls))
        if known and known[1]():
            found: PackedClass = known[2]
            return found
        unchanged = watch(cls)
        snapshot = Snapshot(self)
        packed = pack(cls, roots=lambda: [(f"class {cls.__qualname__}", cls)])
        definition = cls.__module__, cls.__qualname__, snapshot.cell(packed)
        definition = self._definitions.get(definition) or self._remember(self._definitions, definition, definition)
        found = definition, snapshot.blobs, Reach.of_class(packed, cls)
        if unchanged:
            self._remember(self._watched_classes, id(cls), (cls, unchanged, found))
        return found

    def input(self, dependency: Any) -> Input:
        array = dependency._array if isinstance(dependency, Selection) else dependency
        if not isinstance(array, TaskFuture | Array) or array._driver is not self.driver:
            raise ValueError(
                f"{dependency!r} belongs to another executor, so it cannot be a dependency here. "
                "Pass its value instead, as in future.result()."
            )
        if isinstance(dependency, TaskFuture):
            return Input(dependency._need)
        if isinstance(dependency, Array):
            return Input(Rows(dependency._stage, range(len(dependency))), many=True)
        if dependency._rows is None:
            raise TypeError(f"{dependency!r} differs by task, so it can only be a positional argument of `array`")
        return Input(dependency._rows, many=True)

    def forget(self) -> None:
        for cache in (self._watched, self._watched_classes, self._functions, self._definitions, self._held):
            cache.clear()

    def _with_objects(
        self,
        function: PackedFunction,
        fn: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        reach: FunctionReach | None,
    ) -> PackedCall | None:
        """None if the arguments need the function. With no `reach`, they and their classes are one pickle."""
        together = reach is None
        snapshot = Snapshot(self)
        positional, keywords = list(args), dict(kwargs)
        direct: list[tuple[Slot, int]] = []
        slots: list[Slot] = []
        values: list[Any] = []
        template: Any
        for template, items in (positional, enumerate(args)), (keywords, kwargs.items()):
            for slot, value in items:
                if issubclass(type(value), DEPENDENCIES):
                    direct.append((slot, snapshot.position(value)))
                elif not is_atom(value):
                    refuse_shared_tools(value, fn, slot)
                    slots.append(slot)
                    values.append(value)
                else:
                    continue
                template[slot] = None

        def roots() -> list[tuple[str, object]]:
            return [(argument_name(fn, slot), value) for slot, value in zip(slots, values, strict=True)]

        groups = [(slots, pack_arguments(values, roots, whole=together))] if values else []
        if reach and values and snapshot.needs_function(reach, groups[0][1], values):
            return None
        if (
            len(values) > 1
            and not together
            and size_of(groups[0][1].pieces) > _WORTH_SPLITTING
            and are_disjoint(values)
        ):
            # Apart, one that stays the same from call to call is sent once.
            groups = [([slot], pack_arguments([value], roots)) for slot, value in zip(slots, values, strict=True)]
        cells = [(group, self._hold(snapshot.cell(packed))) for group, packed in groups]
        arguments = tuple(positional), keywords, cells, direct
        fingerprint = None
        if self.driver.prints:
            fingerprint = self.driver.prints.of((positional, keywords, slots, values, direct), function.name)
            # The fingerprint sees the nested dependencies by themselves, and not which of them are also direct.
            fingerprint += repr(
                [snapshot.position(e) for _, p in groups for e in p.externals if not isinstance(e, type)]
            ).encode()
            # a[0] and a[:1] name the same result.
            fingerprint += bytes([many for _, many in snapshot.inputs])
        call = PackedCall(function, arguments, snapshot.inputs, snapshot.blobs, snapshot.weight, fingerprint)
        return call

    def _hold(self, cell: Cell) -> Any:
        held = self._held.get(cell)
        if held is None:
            held = self.driver.shelf.hold(cell)
            if type(held) is HeldCell:
                self._remember(self._held, cell, held, most=16)
        return held

    def _remember(self, cache: dict[Any, Any], key: object, value: Any, most: int = _MOST_CACHED) -> Any:
        with self._evicting:
            if len(cache) >= most:
                del cache[next(iter(cache))]
            cache[key] = value
        return value


def pack_arguments(values: object, roots: Roots, *, whole: bool = False) -> Packed:
    packed = pack(values, leave_out=DEPENDENCIES, leave_out_classes=True, roots=roots)
    if whole and (classes := [item for item in packed.externals if isinstance(item, type)]):
        packed = pack(values, leave_out=DEPENDENCIES, roots=roots)
        # Still listed, so that the worker knows which version of each it has.
        packed.externals.extend(classes)
    return packed


def check_numbers(fn: Callable[..., Any], arguments: Iterable[tuple[Slot, object]]) -> None:
    """An int skips the pickler, which alone knows whether it is the address of a simulator's state."""
    for slot, value in arguments:
        if type(value) is int:
            pack(value, roots=lambda: [(argument_name(fn, slot), value)])  # noqa: B023


def refuse_shared_tools(value: object, fn: Callable[..., Any], slot: Slot) -> None:
    if may_be_meant_to_be_shared(type(value)):
        refuse_if_meant_to_be_shared(value, argument_name(fn, slot))


def argument_name(fn: Callable[..., Any], slot: Slot) -> str:
    name = slot if isinstance(slot, str) else str(slot + 1)
    if isinstance(slot, int):
        try:
            parameter = list(inspect.signature(fn).parameters.values())[slot]
            if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD:
                name = parameter.name
        except (TypeError, ValueError, IndexError):
            pass
    return f"{_identify(fn)[0]} → argument {name}"


def _identify(fn: Any) -> tuple[str, object]:
    """A callable's name, and what it has in common with those that are likely to take as long."""
    while type(fn) is functools.partial:
        fn = fn.func
    if type(fn).__module__.startswith("farcall."):
        return type(fn).__name__, id(fn)  # Asking a `per_worker` for its name would build it.
    name = getattr(fn, "__name__", None)
    name = name if isinstance(name, str) else type(fn).__name__
    return name, fn.__code__ if inspect.isfunction(fn) else (type(fn), name)

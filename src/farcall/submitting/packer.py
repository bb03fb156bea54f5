"""Takes the snapshot of a call, in the thread that submits it."""

import functools
import inspect
import operator
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from ..blobs.shelf import Held, HeldCell, Shelf
from ..blobs.store import Blob, BlobStore
from ..packing import context
from ..packing.inspection.disjoint import are_disjoint
from ..packing.inspection.sharing import Reach, belong_together
from ..packing.inspection.unchanged import watch
from ..packing.leases import Lease
from ..packing.own_rules import with_own_rules
from ..packing.parts import Packed, pack
from ..packing.pickler import Roots
from ..packing.refusals.arguments import may_be_meant_to_be_shared, refuse_if_meant_to_be_shared
from ..planning.pacing import Pace
from ..protocol.cells import Cell, Definition, inline_size, is_atom, make_cell
from ..protocol.requests import Function, Slot
from ..shipping.collecting import Collector
from ..system.files import size_of
from ..work.nodes import Input, PackedCall, PackedFunction
from .dependencies import DEPENDENCIES, require_own
from .recent import Recent

if TYPE_CHECKING:
    from ..keys.calls import CallKeys  # Slow to import, and most runs have no journal.

# Anything larger is a blob, and reaches each worker once.
INLINE_ARGUMENT, _INLINE_FUNCTION = 64 << 10, 8 << 10
_WORTH_SPLITTING = 4 << 10

# What a function leads to, and the by-value classes that its pickle holds.
FunctionReach = tuple[Reach, Sequence[type]]


class PackedClass(NamedTuple):
    definition: Definition
    blobs: Sequence[Blob]
    leases: Sequence[Lease]
    reach: Reach


class CellMaker:
    """Makes the cells of one call, or of some rows, and gathers what they refer to."""

    def __init__(self, packer: "Packer") -> None:
        self._packer = packer
        self.inputs: list[Input] = []
        self.blobs: list[Blob] = []
        self.leases: list[Lease] = []
        self.weight = 0
        self._positions: dict[int, int] = {}
        self._classes: dict[int, PackedClass] = {}

    def position(self, dependency: Any) -> int:
        if id(dependency) not in self._positions:
            self._positions[id(dependency)] = len(self.inputs)
            self.inputs.append(self._packer.input(dependency))
        return self._positions[id(dependency)]

    def cell(self, packed: Packed, inline_limit: int = INLINE_ARGUMENT) -> Cell:
        self._packer.ship(packed)
        self.leases += packed.leases
        externals = tuple([self._external(item) for item in packed.externals]) if packed.externals else ()
        cell = make_cell(packed, externals, inline_limit, self._store)
        self.weight += inline_size(cell)
        return cell

    def needs_function(self, reach: FunctionReach, packed: Packed, values: Sequence[Any]) -> bool:
        """Whether `values`, which `packed` holds, are faithful only in one pickle with the function."""
        own, held = reach
        classes = {self._class(item).reach: item in held for item in packed.externals if isinstance(item, type)}
        return packed.single_use or belong_together(own, classes, packed, values)

    def _class(self, cls: type) -> PackedClass:
        return self._classes.get(id(cls)) or self._classes.setdefault(id(cls), self._packer.packed_class(cls))

    def _external(self, item: Any) -> Definition | int:
        return self.definition(item) if isinstance(item, type) else self.position(item)

    def definition(self, cls: type) -> Definition:
        found = self._class(cls)
        self.blobs += found.blobs
        self.leases += found.leases
        return found.definition

    def _store(self, parts: Sequence[Any]) -> str:
        blob, new = self._packer.store.add(parts)
        self.blobs.append(blob)
        self.weight += new * blob.size
        return blob.name


class Packer:
    """Packs for one executor, in any thread."""

    def __init__(self, run_id: str, collector: Collector, store: BlobStore, shelf: Shelf) -> None:
        self.run_id, self._collector, self.store, self.shelf = run_id, collector, store, shelf
        # Set if there is a journal.
        self.keys: CallKeys | None = None
        # The user's code, as far as tasks have needed it.
        self.bundles: list[Blob] = []
        self._bundling = threading.Lock()
        # By id: the object, a cheap check that it has not changed, and what it packed to.
        self._watched: Recent[int, tuple[object, Callable[[], bool], tuple[PackedFunction, FunctionReach]]] = Recent()
        self._watched_classes: Recent[int, tuple[object, Callable[[], bool], PackedClass]] = Recent()
        # Equal content becomes one object, which a batch's pickle then holds once.
        self._functions: Recent[Function, PackedFunction] = Recent()
        self._definitions: Recent[Definition, Definition] = Recent()
        self._held: Recent[Cell, Held] = Recent(8)
        self._paces: Recent[object, Pace] = Recent()

    def call(self, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> PackedCall:
        """An array's columns are None in `args`. If the result has one more, the function became the first."""
        function, reach = self._function(fn)
        if context.number_checks:
            check_numbers(fn, [*enumerate(args), *kwargs.items()])
        if all(map(is_atom, args)) and (not kwargs or all(map(is_atom, kwargs.values()))):
            return PackedCall(function, args, kwargs, repr((args, kwargs)) if self.keys else "", 16 * len(args))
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
            return known[2]
        if not callable(fn):
            raise TypeError(f"a task needs a callable, not {type(fn).__name__}")
        name, kind = _identify(fn)
        unchanged = watch(fn)  # First, so that a change by another thread meanwhile is noticed.
        maker = CellMaker(self)
        sent = with_own_rules(fn)
        packed = pack(sent, leave_out_classes=True, roots=lambda: [(name, fn)])
        classes = tuple(map(maker.definition, packed.externals))
        held, shares_with_classes = packed.externals, False
        if classes:
            alone = Reach(packed, [fn])
            shares_with_classes = any(alone.shares_variables_with(maker._class(cls).reach) for cls in held)
            # Whole, so that it and the methods of its classes share their globals.
            packed = pack(sent, roots=lambda: [(name, fn)])
        cell = maker.cell(packed, _INLINE_FUNCTION)
        form = Function(cell, packed.single_use, classes, shares_with_classes, frozenset([x.key for x in maker.leases]))
        reach = Reach(packed, [fn]), held
        if (equal := self._functions.get(form)) is None:
            pace = self._paces.get(kind) or self._paces.put(kind, Pace())
            key = self.keys.of_function(fn, name) if self.keys else b""
            equal = self._functions.put(form, PackedFunction(form, maker.blobs, maker.leases, name, pace, key))
        if unchanged:
            self._watched.put(id(fn), (fn, unchanged, (equal, reach)))
        return equal, reach

    def definition(self, cls: type) -> tuple[Definition, Sequence[Blob]]:
        return self.packed_class(cls)[:2]

    def packed_class(self, cls: type) -> PackedClass:
        known = self._watched_classes.get(id(cls))
        if known and known[1]():
            return known[2]
        unchanged = watch(cls)
        maker = CellMaker(self)
        packed = pack(cls, roots=lambda: [(f"class {cls.__qualname__}", cls)])
        definition = cls.__module__, cls.__qualname__, maker.cell(packed)
        definition = self._definitions.get(definition) or self._definitions.put(definition, definition)
        found = PackedClass(definition, maker.blobs, maker.leases, Reach.of_class(packed, cls))
        if unchanged:
            self._watched_classes.put(id(cls), (cls, unchanged, found))
        return found

    def input(self, dependency: object) -> Input:
        return require_own(dependency, self.run_id)._as_input()

    def ship(self, packed: Packed) -> None:
        """Have the workers get the user's modules and libraries that `packed` needs."""
        self._collector.add(packed.modules, packed.libraries)
        if len(self.bundles) < len(self._collector.bundles):
            with self._bundling:
                for bundle in self._collector.bundles[len(self.bundles) :]:
                    self.bundles.append(self.store.add([bundle.data], linger=False)[0])

    def let_go(self) -> None:
        """Drop what has not been used since the last call of this, so that the user's objects can be freed."""
        for cache in (self._watched, self._watched_classes, self._functions, self._definitions, self._held):
            cache.age()
        if self.keys:
            self.keys.let_go()

    def close(self) -> None:
        self.let_go()
        self.let_go()
        self.keys = None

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
        maker = CellMaker(self)
        positional, keywords = list(args), dict(kwargs)
        direct: list[tuple[Slot, int]] = []
        slots: list[Slot] = []
        values: list[Any] = []
        template: Any
        for template, items in (positional, enumerate(args)), (keywords, kwargs.items()):
            for slot, value in items:
                if issubclass(type(value), DEPENDENCIES):
                    direct.append((slot, maker.position(value)))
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
        if reach and values and maker.needs_function(reach, groups[0][1], values):
            return None
        if (
            len(values) > 1
            and not together
            and size_of(groups[0][1].pieces) > _WORTH_SPLITTING
            and are_disjoint(values)
        ):
            # Apart, one that stays the same from call to call is sent once.
            groups = [([slot], pack_arguments([value], roots)) for slot, value in zip(slots, values, strict=True)]
        cells = [(group, self._hold(maker.cell(packed))) for group, packed in groups]
        key = b""
        if self.keys:
            key = self.keys.of((positional, keywords, slots, values, direct), function.name)
            # The fingerprint sees the nested dependencies by themselves, and not which of them are also direct.
            key += repr([maker.position(e) for _, p in groups for e in p.externals if not isinstance(e, type)]).encode()
            # a[0] and a[:1] name the same result.
            key += bytes([many for _, many in maker.inputs])
        parts = cells, direct, maker.inputs, maker.blobs, maker.leases
        return PackedCall(function, tuple(positional), keywords, key, maker.weight, *parts)

    def _hold(self, cell: Cell) -> Held:
        held = self._held.get(cell)
        if held is None:
            held = self.shelf.hold(cell)
            if type(held) is HeldCell:
                self._held.put(cell, held)
        return held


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

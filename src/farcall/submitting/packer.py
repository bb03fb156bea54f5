"""This module takes the snapshot of a call, in the thread that submits it.

A function is packed once and reused while it stays unchanged, and its arguments are packed apart from it. That is right
only if they have no mutable state in common. Where they do, they travel in one pickle, so that they still share it.
"""

import functools
import inspect
import operator
import threading
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from ..blobs.spill import CellOrRef, CellRef
from ..blobs.store import Blob, BlobStore
from ..packing import context
from ..packing.binding import unbind
from ..packing.inspection.disjoint import are_disjoint
from ..packing.inspection.sharing import Reach, SharedState, shared_state_between
from ..packing.inspection.unchanged import watch
from ..packing.leases import Lease
from ..packing.native.standins import CallOnArrival
from ..packing.own_rules import with_own_rules
from ..packing.parts import Packed, pack
from ..packing.pickler import Roots
from ..packing.refusals.arguments import may_be_meant_to_be_shared, refuse_if_meant_to_be_shared
from ..packing.residents import ResidentMethod
from ..protocol.batches import new_record
from ..protocol.cells import Cell, ClassDefinition, inline_size, is_atom, make_cell
from ..protocol.requests import Function, Slot
from ..shipping.collecting import Collector
from ..system.files import size_of
from ..system.working_folder import working_folder
from ..work.calls import FormerKey, PackedFunction
from ..work.environment import WorkerEnvironment
from ..work.nodes import Input, PackedCall
from ..work.pace import Pace
from .arguments import Arguments
from .dependencies import DEPENDENCIES, Dependency, require_own
from .generators import SEVERAL, RepeatedDraws
from .recent import Recent
from .world import WorldWatcher, installed_modules

if TYPE_CHECKING:
    from .keying import Keyer  # Slow to import, and most runs have no journal.

# Anything larger is a blob, and reaches each worker once.
INLINE_ARGUMENT, _INLINE_FUNCTION = 64 << 10, 8 << 10
_WORTH_SPLITTING = 4 << 10
_MUCH_TO_CARRY = 256 << 10
_NO_KEY: tuple[str | bytes, Sequence[FormerKey]] = "", ()
# Calls share this, since each object that they keep brings the next garbage collection nearer.
_NO_KEYWORDS: dict[str, Any] = {}

# What a function leads to, and the by-value classes that its pickle holds.
FunctionReach = tuple[Reach, Sequence[type]]


class KnownFunction(NamedTuple):
    """A known function is one that was packed, with what it takes to judge the arguments of its next call."""

    packed: PackedFunction
    # None if it must always travel with its arguments, because futures are bound to it.
    reach: FunctionReach | None
    # Its pickles that hold random generators.
    with_generators: Sequence[Packed]


class PackedClass(NamedTuple):
    """A packed class is one that travels by value. It is sent beside the pickles that use it, and not in each."""

    definition: ClassDefinition
    blobs: Sequence[Blob]
    leases: Sequence[Lease]
    reach: Reach


class CellMaker:
    """A cell maker makes the cells of one call, or of some rows, and gathers what they refer to."""

    def __init__(self, packer: "Packer", tasks: int = 0) -> None:
        """Make cells that each go to so many `tasks`. With 0, they are kept for tasks to come."""
        self._packer, self._tasks = packer, tasks
        self.with_generators: list[Packed] = []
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

    def sort_out(self, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        arguments = Arguments(list(args), dict(kwargs), [], [], [])
        template: Any
        for template, items in (arguments.positional, enumerate(args)), (arguments.keywords, kwargs.items()):
            for slot, value in items:
                if issubclass(type(value), DEPENDENCIES):
                    arguments.direct.append((slot, self.position(value)))
                elif not is_atom(value):
                    refuse_shared_tools(value, fn, slot)
                    arguments.slots.append(slot)
                    arguments.values.append(value)
                else:
                    continue
                template[slot] = None
        return arguments

    def cell(self, packed: Packed, inline_limit: int = INLINE_ARGUMENT) -> Cell:
        self._packer.ship(packed)
        self.leases += packed.leases
        if packed.generators and self._tasks:
            self._packer.draws.note(packed, self._tasks)
        elif packed.generators:
            self.with_generators.append(packed)
        externals = tuple([self._external(item) for item in packed.externals]) if packed.externals else ()
        cell = make_cell(packed, externals, inline_limit, self._store)
        self.weight += inline_size(cell)
        return cell

    def shared_state(self, reach: FunctionReach, packed: Packed, values: Sequence[Any]) -> SharedState:
        """Return what a function has in common with `values`, which `packed` holds."""
        own, held = reach
        classes = {self._class(item).reach: item in held for item in packed.externals if isinstance(item, type)}
        return SharedState.IDENTITY if packed.single_use else shared_state_between(own, classes, packed, values)

    def _class(self, cls: type) -> PackedClass:
        return self._classes.get(id(cls)) or self._classes.setdefault(id(cls), self._packer.packed_class(cls))

    def _external(self, item: Any) -> ClassDefinition | int:
        return self.definition(item) if isinstance(item, type) else self.position(item)

    def definition(self, cls: type) -> ClassDefinition:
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
    """The packer packs the calls of one executor, in any thread, and has their code and world sent along."""

    def __init__(self, run_id: str, collector: Collector, store: BlobStore) -> None:
        self.run_id, self._collector, self.store = run_id, collector, store
        # Set if there is a journal.
        self.keyer: Keyer | None = None
        # The user's code, as far as tasks have needed it.
        self.bundles: list[Blob] = []
        self.first_folder = working_folder()
        self._bundling = threading.RLock()
        self._warned: set[str] = set()
        self.draws = RepeatedDraws()
        # By id: the object, a cheap check that it has not changed, and what it packed to.
        self._watched: Recent[int, tuple[object, Callable[[], bool], KnownFunction]] = Recent()
        self._watched_classes: Recent[int, tuple[object, Callable[[], bool], PackedClass]] = Recent()
        # Equal content becomes one object, which a batch's pickle then holds once.
        self._functions: Recent[tuple[Function, WorkerEnvironment], PackedFunction] = Recent()
        self._definitions: Recent[ClassDefinition, ClassDefinition] = Recent()
        self._held: Recent[Cell, CellOrRef] = Recent(8)
        self._paces: Recent[object, Pace] = Recent()
        self.world = WorldWatcher(
            store, lambda: self._collector, self._send_for_world, self._forget_former_world, self._notice_reloads
        )

    def call(
        self,
        fn: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        environment: WorkerEnvironment,
        tasks: int = 1,
    ) -> PackedCall:
        """Pack a call. An array's columns are None in `args`. If the result has one more, the function became the
        first.
        """
        return self.call_of(self.function(fn, environment), fn, args, kwargs, tasks)

    def call_of(
        self,
        known: KnownFunction,
        fn: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        tasks: int = 1,
    ) -> PackedCall:
        """Do what `call` does, with what `function` has just returned."""
        if context.number_checks:
            check_numbers(fn, [*enumerate(args), *kwargs.items()])
        if known.reach and _are_atoms(args) and (not kwargs or _are_atoms(kwargs.values())):
            key, former = self.keyer.of_atoms(known.packed, fn, args, kwargs) if self.keyer else _NO_KEY
            kwargs = kwargs or _NO_KEYWORDS
            call = new_record(PackedCall, (known.packed, args, kwargs, key, former, 16 * len(args), (), (), (), (), ()))
        elif known.reach and not (self.keyer or kwargs) and _is_link_of_a_chain(args):
            fields = known.packed, (None, *args[1:]), kwargs, *_NO_KEY, 0, (), ((0, 0),), [self.input(args[0])], (), ()
            call = new_record(PackedCall, fields)
        else:
            call = self._with_objects(known, fn, args, kwargs, CellMaker(self, tasks))
        if known.with_generators and call.function is known.packed:
            for packed in known.with_generators:
                self.draws.note(packed, tasks)
        return call

    def reach(self, fn: Callable[..., Any], environment: WorkerEnvironment) -> FunctionReach | None:
        return self.function(fn, environment).reach

    def function(self, fn: Callable[..., Any], environment: WorkerEnvironment) -> KnownFunction:
        """Return a function as it is now. It is packed only if it may have changed."""
        known = self._watched.get(id(fn))
        if known and known[2].packed.environment is environment and known[1]():
            return known[2]
        if not callable(fn):
            raise TypeError(f"a task needs a callable, not {type(fn).__name__}")
        name, kind = identify(fn)
        unchanged = watch(fn)  # First, so that a change by another thread meanwhile is noticed.
        maker = CellMaker(self)
        form, reach = self._pack_function(fn, name, maker)
        if (equal := self._functions.get((form, environment))) is None:
            pace = self._paces.get(kind) or self._paces.put(kind, Pace())
            keys = self.keyer.of_function(fn, name, environment) if self.keyer else (b"", b"")
            equal = PackedFunction(form, maker.blobs, maker.leases, name, pace, environment, *keys)
            self._functions.put((form, environment), equal)
        found = KnownFunction(equal, reach, maker.with_generators)
        if unchanged:
            self._watched.put(id(fn), (fn, unchanged, found))
        return found

    def _pack_function(
        self, fn: Callable[..., Any], name: str, maker: CellMaker
    ) -> tuple[Function, FunctionReach | None]:
        def roots() -> list[tuple[str, object]]:
            return [(name, fn)]

        code, args, keywords, owner = unbind(fn)
        sent = with_own_rules(CallOnArrival(operator.getitem, (code, owner), 0) if owner else code)
        packed = pack_for_task(sent, leave_out_classes=True, roots=roots)
        classes = tuple(map(maker.definition, packed.externals))
        held, shares_with_classes = packed.externals, False
        if classes:
            alone = Reach(packed.callables)
            shares_with_classes = any(alone.has_state_in_common_with(maker._class(cls).reach) for cls in held)
            if owner and owner in held:  # Its methods are the function.
                own = maker._class(owner).reach
                shares_with_classes |= own.has_state_in_common_with(own)
            # Whole, so that it and the methods of its classes share their globals.
            packed = pack_for_task(sent, roots=roots)
        reach: FunctionReach | None = Reach(packed.callables, [code]), held
        bound, single_use = None, packed.single_use
        if args or keywords:
            values = pack_arguments([args, keywords], roots)
            assert reach
            if has_dependencies(values):
                reach = None
            elif (shared := maker.shared_state(reach, values, [args, keywords])) >= SharedState.STATE:
                sent = with_own_rules(fn)
                packed, single_use = pack_for_task(sent, roots=roots), True
                self.warn_if_heavy(name, packed)
                reach = Reach(packed.callables, [fn]), [*held, *values.externals]
            else:
                values = (
                    pack_arguments([args, keywords], roots, whole=True) if shared is SharedState.CLASSES else values
                )
                self.warn_if_heavy(name, values)
                bound = maker.cell(values, _INLINE_FUNCTION)
                reach = Reach([*packed.callables, *values.callables], [fn, code, args, keywords]), held
        cell = maker.cell(packed, _INLINE_FUNCTION)
        worker_objects = frozenset([lease.key for lease in maker.leases])
        return Function(cell, single_use, classes, shares_with_classes, worker_objects, bound), reach

    def definition(self, cls: type) -> tuple[ClassDefinition, Sequence[Blob]]:
        return self.packed_class(cls)[:2]

    def packed_class(self, cls: type) -> PackedClass:
        known = self._watched_classes.get(id(cls))
        if known and known[1]():
            return known[2]
        unchanged = watch(cls)
        maker = CellMaker(self)
        packed = pack_for_task(cls, roots=lambda: [(f"class {cls.__qualname__}", cls)])
        definition = cls.__module__, cls.__qualname__, maker.cell(packed)
        definition = self._definitions.get(definition) or self._definitions.put(definition, definition)
        found = PackedClass(definition, maker.blobs, maker.leases, Reach.of_class(packed, cls))
        if unchanged:
            self._watched_classes.put(id(cls), (cls, unchanged, found))
        return found

    def input(self, dependency: object) -> Input:
        return require_own(dependency, self.run_id)._as_input()

    @property
    def code_id(self) -> str:
        return self._collector.tree

    def own_modules(self) -> set[str]:
        """Return the top-level modules whose code or settings have counted in keys. It does not wait."""
        return {name.partition(".")[0] for name in (*self._collector.own_modules(), *self.world.changed_libraries)}

    def current_collector(self) -> Collector:
        return self._collector

    def _notice_reloads(self) -> None:
        """Start afresh if the user has reloaded a module. Calls that were packed keep the code that they have."""
        collector = self._collector
        if (renewed := collector.renewed()) is collector:
            return
        with self._bundling:
            if self._collector is collector:
                self.let_go()
                self.let_go()
                if self.keyer:
                    self.keyer.use_code_of(renewed)
                # The collector last: a thread that sees the new one does not wait for the lock.
                self.world.start_again()
                self.bundles = []
                self._collector = renewed

    def initializer(self, function: Callable[..., object] | None, args: tuple[Any, ...]) -> tuple[Cell, CellMaker]:
        """Return the cell of an initializer with its arguments, and what that needs."""
        maker, cell = CellMaker(self), None
        if function:
            cell = maker.cell(
                pack_for_task((function, args), roots=lambda: [("initializer", function), ("initargs", args)]),
                _INLINE_FUNCTION,
            )
        return cell, maker

    def warn_if_heavy(self, name: str, packed: Packed) -> None:
        """Warn if each task of `name` has much to rebuild. Large buffers are mapped, and do not count."""
        if name not in self._warned and (size := size_of(packed.pieces)) > _MUCH_TO_CARRY:
            self._warned.add(name)
            warnings.warn(
                f"each task of {name} rebuilds its own copy of {size / 1e6:.1f} MB, as a method's object or as state "
                "that the function has in common with an argument. If tasks only read it, wrap it in farcall.share.",
                RuntimeWarning,
                stacklevel=1,
            )

    def ship(self, packed: Packed) -> None:
        """Have the workers get the user's modules and libraries that `packed` needs, and the world that it reaches."""
        self._send_code(packed.modules, packed.libraries)
        self.world.include(packed)

    def _send_for_world(self, modules: set[str], packed: Packed | None) -> None:
        self._send_code(modules | packed.modules if packed else modules, packed.libraries if packed else set())
        if packed and packed.generators:
            self.draws.note(packed, SEVERAL)

    def _forget_former_world(self) -> None:
        self._watched_classes = Recent()
        if self.keyer:
            self.keyer.use_module_changes(self.world.changes_reached_by)

    def _send_code(self, modules: set[str], libraries: set[str]) -> None:
        self._collector.add(modules, libraries)
        if len(self.bundles) < len(self._collector.bundles):
            with self._bundling:
                for bundle in self._collector.bundles[len(self.bundles) :]:
                    self.bundles.append(self.store.add([bundle.data], linger=False)[0])

    def let_go(self) -> None:
        """Drop what has not been used since the last call of this, so that the user's objects can be freed."""
        for cache in (self._watched, self._watched_classes, self._functions, self._definitions, self._held):
            cache.age()
        if self.keyer:
            self.keyer.let_go()

    def close(self) -> None:
        self.let_go()
        self.let_go()
        self.keyer = None

    def _with_objects(
        self,
        known: KnownFunction,
        fn: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        maker: CellMaker,
    ) -> PackedCall:
        function, given = known.packed, maker.sort_out(fn, args, kwargs)

        def roots() -> list[tuple[str, object]]:
            return [(argument_name(fn, slot), value) for slot, value in zip(given.slots, given.values, strict=True)]

        sent, shared = given, SharedState.NONE if known.reach else SharedState.IDENTITY
        groups = [(given.slots, pack_arguments(given.values, roots))] if known.reach and given.values else []
        if known.reach and groups:
            shared = maker.shared_state(known.reach, groups[0][1], given.values)
        if shared >= SharedState.STATE:
            # With the function as a first argument. A callback, for one, must have the same globals as it has.
            caller = self.function(operator.call, function.environment).packed
            function = caller._replace(name=function.name, pace=function.pace, key=function.key)
            sent = given.after(fn)
            groups = [(sent.slots, pack_arguments(sent.values, lambda: [(function.name, fn), *roots()], whole=True))]
            self.warn_if_heavy(function.name, groups[0][1])
        elif shared is SharedState.CLASSES:
            groups = [(given.slots, pack_arguments(given.values, roots, whole=True))]
        elif len(given.values) > 1 and size_of(groups[0][1].pieces) > _WORTH_SPLITTING and are_disjoint(given.values):
            # Apart, one that stays the same from call to call is sent once.
            pairs = zip(given.slots, given.values, strict=True)
            groups = [([slot], pack_arguments([value], roots)) for slot, value in pairs]
        cells = [(group, self._hold(maker.cell(packed))) for group, packed in groups]
        key = _NO_KEY
        if self.keyer:
            # A fingerprint sees the nested dependencies by themselves, and not which of them are also direct.
            nested = [maker.position(e) for _, p in groups for e in p.externals if not isinstance(e, type)]
            # a[0] and a[:1] name the same result.
            inputs = repr(nested).encode() + bytes([many for _, many in maker.inputs])
            key = self.keyer.of_objects(known.packed, fn, given, shared, inputs)
        parts = cells, sent.direct, maker.inputs, maker.blobs, maker.leases
        return PackedCall(function, tuple(sent.positional), sent.keywords, key[0], key[1], maker.weight, *parts)

    def _hold(self, cell: Cell) -> CellOrRef:
        held = self._held.get(cell)
        if held is None:
            held = self.store.spill.keep_cell(cell)
            if type(held) is CellRef:
                self._held.put(cell, held)
        return held


def _are_atoms(values: Iterable[object]) -> bool:
    for value in values:  # noqa: SIM110 (For a few values, `all` takes three times as long.)
        if not is_atom(value):
            return False
    return True


def _is_link_of_a_chain(args: tuple[Any, ...]) -> bool:
    return issubclass(type(args[0]), Dependency) and _are_atoms(args[1:])


def pack_for_task(
    obj: object, *, roots: Roots, leave_out: tuple[type, ...] = (), leave_out_classes: bool = False
) -> Packed:
    """Pack an object. If it may name the user's modules, it comes along too, to show what it can reach in them."""
    packed = pack(obj, leave_out=leave_out, leave_out_classes=leave_out_classes, roots=roots, for_task=True)
    return packed if packed.modules <= installed_modules else packed._replace(source=(obj, roots))


def pack_arguments(values: object, roots: Roots, *, whole: bool = False) -> Packed:
    packed = pack_for_task(values, leave_out=DEPENDENCIES, leave_out_classes=True, roots=roots)
    if whole and (classes := [item for item in packed.externals if isinstance(item, type)]):
        packed = pack_for_task(values, leave_out=DEPENDENCIES, roots=roots)
        # Still listed, so that the worker knows which version of each it has.
        packed.externals.extend(classes)
    return packed


def has_dependencies(packed: Packed) -> bool:
    return not all(isinstance(item, type) for item in packed.externals)


def check_numbers(fn: Callable[..., Any], arguments: Iterable[tuple[Slot, object]]) -> None:
    """Refuse an int that is the address of a simulator's state. Only the pickler knows, and ints skip that."""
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
    return f"{identify(fn)[0]} → argument {name}"


def identify(fn: Any) -> tuple[str, object]:
    """Return a callable's name, and what it has in common with those that are likely to take as long."""
    while type(fn) is functools.partial:
        fn = fn.func
    if type(fn) is ResidentMethod:
        return fn._farcall_name, fn._farcall_name
    if type(fn).__module__.startswith("farcall."):
        return type(fn).__name__, id(fn)  # Asking a `per_worker` for its name would build it.
    name = getattr(fn, "__name__", None)
    name = name if isinstance(name, str) else type(fn).__name__
    return name, fn.__code__ if inspect.isfunction(fn) else (type(fn), name)

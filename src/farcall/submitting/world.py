"""Keeps up, for one executor, with the parts of the script's world that its tasks can reach.

`shipping.world` knows how to find each kind of change. This module decides when to look. Every call makes one quick
check that covers all that tasks have reached so far. Only if that fails, at the first call from a line of the script,
and about once a second, is everything looked at again.
"""

import contextvars
import functools
import os
import re
import sys
import threading
import time
import types
import weakref
from collections.abc import Callable, Container, Iterable, Iterator
from typing import Any, NamedTuple

from ..blobs.store import Blob, BlobStore
from ..errors import PackError
from ..packing.inspection.places import WatchedPlaces
from ..packing.inspection.usage import usage_of
from ..packing.parts import Packed
from ..shipping.collecting import Collector
from ..shipping.origins import private_origins
from ..shipping.world import aliases, autoreload, caches, frozen, import_parts, imports, libraries
from ..shipping.world.adoption import baseline_of
from ..shipping.world.applying import EARLIER, IMPORTED, PLUG_IN, REVISION, SET_UP, UNUSED_IMPORT, WorldPart
from ..shipping.world.baselines import baselines
from ..shipping.world.changes import Change, change_of_settings
from ..shipping.world.dependencies import libraries_under
from ..shipping.world.graph import LinkGraph, LinkState
from ..shipping.world.owners import is_own_module, is_users_function, library_of, namespace_of
from ..shipping.world.patches import is_standard
from ..shipping.world.patching import PackedPatch, PatchFinder
from ..shipping.world.plug_ins import PlugIn, find_plug_ins
from ..shipping.world.reach import (
    ARGUMENTS,
    CALLBACKS,
    IMPORT,
    IN_SET_UP,
    LIBRARY,
    NOT_IMPORTED,
    WHOLE,
    GlobalName,
    Links,
    compiled_functions,
)
from ..shipping.world.script import script_code
from ..shipping.world.statements import searches_its_globals
from ..shipping.world.states import thread_locals
from ..system.files import size_of
from ..work.environment import World

_HOME = os.path.dirname(os.path.dirname(__file__)) + os.sep
# Looking through all the libraries for patches may take this share of the time, and is never so many seconds old.
_SHARE_FOR_SWEEPS, _LONGEST_PAUSE = 0.01, 1.0
# After so many seconds of reading arrays and objects that have not changed, only those of later calls are read.
_SECONDS_OF_SLOW_CHECKS = 0.5
_QUICK_TO_SEARCH = 2048
_EVERY_TASKS: GlobalName = ("builtins", LIBRARY)

# Modules that are not the user's.
installed_modules: set[str] = set()
# In a thread that submits for another: the libraries' settings as that other had them.
_borrowed_settings = contextvars.ContextVar[dict[str, libraries.SettingValues] | None]("settings", default=None)


def with_this_threads_settings(work: Callable[[], None]) -> Callable[[], None]:
    """`work` for another thread, whose calls then have the settings that this one has now. Many belong to a thread."""
    context = contextvars.copy_context()
    context.run(_borrowed_settings.set, _settings_now())
    attributes = [(local, dict(vars(local))) for local in list(thread_locals.values())]

    def run() -> None:
        for local, own in attributes:
            vars(local).update(own)
        context.run(work)

    return run


def _settings_now(used: Container[str] = ()) -> dict[str, libraries.SettingValues]:
    return {name: libraries.changed(name) for name in libraries.loaded(used)} | (_borrowed_settings.get() or {})


def _never() -> bool:
    return False


class _Latest(NamedTuple):
    """Holds the latest world with its checks, so that a call can read them together without the lock."""

    world: World
    # The quick check that the world is still so, and the slow ones.
    holds: Callable[[], bool]
    slow_checks: list[Callable[[], bool]]


class WorldWatcher:
    """Gives the `World` for each call. Any thread may use it.

    `send` has the workers get the code that a pickle needs. `on_change` is called whenever the world has changed.
    """

    def __init__(
        self,
        store: BlobStore,
        collector: Callable[[], Collector],
        send: Callable[[set[str], Packed | None], None],
        on_change: Callable[[], None],
        notice_reloads: Callable[[], None],
    ) -> None:
        self._store, self._send, self._on_change = store, send, on_change
        self._collector, self._notice_reloads = collector, notice_reloads
        self._lock = threading.RLock()
        self._graph, self._joiner = LinkGraph(collector), aliases.Joiner()
        # All that tasks have reached so far; and the modules and the code that were looked at for that.
        self._reached: dict[GlobalName, LinkState] = self._graph.closure([_EVERY_TASKS])
        self._modules: set[str] = set()
        self._code: set[types.CodeType] = set()
        # The attributes and keys that this code assigns.
        self._assigned: set[str] = set()
        self._library_attributes: dict[tuple[int, str], tuple[dict[str, Any], str]] = {}
        self._unreached_names: dict[str, re.Pattern[bytes]] = {}
        self._settings: dict[str, Change] = {}
        self._with_settings: list[str] = []
        self._patches: list[PackedPatch] = []
        self._patch_finder = PatchFinder()
        self._plug_ins: list[PlugIn] = []
        # The libraries that tasks have reached, and of which the script has ever changed a setting or any code.
        self.changed_libraries: frozenset[str] = frozenset()
        self._has_refusals = self._has_checks_to_drop = False
        caches.count_clearings()
        # How often the script has changed what tasks had reached; and the links that they had, which are not watched.
        self._revision, self._clearings = 0, caches.clearings
        self._dropped: set[GlobalName] = set()
        # For each empty cache that tasks can reach and that is a plain dict: the check that it has not been cleared.
        self._uncleared: dict[GlobalName, Callable[[], bool]] = {}
        # What initializers lead to; the changes that they and factories can reach; and how often those were others.
        self._of_initializers: set[GlobalName] = set()
        self._set_up_changes: dict[str, WorldPart | None] = {}
        self._set_up_revision, self._set_up_reads_variables = 0, False
        self._blobs: dict[object, Blob] = {}
        # Those whose tasks may yet come to reach more, as the later rows of a `map` do.
        self._worlds: weakref.WeakSet[World] = weakref.WeakSet()
        # The places from which tasks were submitted, each with its code, so that the id stays that code's.
        self._call_sites: dict[tuple[int, int], types.CodeType] = {}
        self._imports, self._next_sweep, self._slow_seconds = 0, 0.0, 0.0
        self._module_count = len(sys.modules)
        self._stamps: list[Callable[[], object]] = []
        self._exact_check: Callable[[], bool] = _never
        self._library_check: Callable[[], bool] = _never
        self._latest = _Latest(World(), _never, [])

    def current(self) -> World:
        """The world as it is now. It is the same object for as long as nothing changes."""
        world, holds, slow_checks = self._latest
        try:
            frame: Any = sys._getframe(3)  # Mostly that of the caller of `submit`.
        except ValueError:
            frame = sys._getframe(2)
        while (site := (id(frame.f_code), frame.f_lasti)) not in self._call_sites:
            if not (frame.f_code.co_filename.startswith(_HOME) and frame.f_back):
                break
            frame = frame.f_back
        else:
            is_recent = time.monotonic() < self._next_sweep
            if (
                is_recent
                and (holds() or self._holds_exactly(world))
                and (not slow_checks or self._hold_slowly(slow_checks))
            ):
                return world
        self._notice_reloads()
        with self._lock:
            if site not in self._call_sites or len(sys.modules) != self._module_count:
                self._read_the_script()
                self._call_sites[site] = frame.f_code
            self._renew()
            return self._latest.world

    def include(self, packed: Packed) -> None:
        """Have the world hold all that the code in `packed` can reach, or raise if some of that cannot travel."""
        if not (self._has_refusals or self._may_reach_more(packed)):
            return
        with self._lock:
            _refuse_searches_of_globals(packed)
            links = self._links_of(packed)
            self._assigned |= links.assigned
            if (
                not links.found <= self._reached.keys()
                or not links.library_attributes.keys() <= self._library_attributes.keys()
            ):
                self._library_attributes |= links.library_attributes
                self._grow(links.found)
            self._note_unreached_names(packed.modules)
            if self._has_refusals:
                for _, change in self._changes(self._closure(links.found), with_settings=False):
                    change.refuse()
                if packed.source and frozen.is_any_out_of_date():
                    for function in compiled_functions(packed.source[0]):
                        frozen.refuse_if_out_of_date(function)

    def changes_reached_by(self, start: object) -> list[tuple[str, object]]:
        """For a journal's keys: the changed values, each after its label, that `start` can reach.

        It is "module:name"; or "module", for what its import uses; or a module, function or class itself.
        """
        with self._lock:
            if isinstance(start, str):
                module, _, name = start.partition(":")
                links = {_link_to(module, name or IMPORT)}
            else:
                links = Links().add_object(start).found
            if not links <= self._reached.keys():
                self._grow(links)
            reached = self._closure(links)
            found: list[tuple[str, object]] = [
                (label, change.for_keys()) for label, change in self._changes(reached, with_settings=True)
            ]
            found += aliases.described(reached)
            if ARGUMENTS in reached:
                found.append(("sys.argv", sys.argv[1:]))
            found += import_parts.for_keys(reached, functools.partial(_is_under, used=self._libraries(reached)))
            plug_ins = self._own_plug_ins(links, reached)
            return found + [(f"the plug-in {name}", sys.modules.get(name)) for name in plug_ins]

    def add_initializer(self, call: object) -> None:
        """Have the processes in which an initializer has run replaced when the script changes what that can reach."""
        with self._lock:
            self._of_initializers |= Links().add_object(call).found
            self._grow(self._of_initializers)

    def start_again(self) -> None:
        """After a reload."""
        with self._lock:
            self._imports = -1
            self._exact_check = _never
            self._latest = self._latest._replace(holds=_never)

    def _holds_exactly(self, world: World) -> bool:
        """After the quickest check has failed, as it does when a global changes that no task can reach."""
        with self._lock:
            self._latest = self._latest._replace(holds=self._exact_check)
            return self._latest.world is world and self._exact_check()

    def _hold_slowly(self, checks: list[Callable[[], bool]]) -> bool:
        started = time.monotonic()
        result = all(check() for check in checks)
        if self._has_checks_to_drop:
            self._slow_seconds += time.monotonic() - started
        return result and self._slow_seconds < _SECONDS_OF_SLOW_CHECKS

    def _may_reach_more(self, packed: Packed) -> bool:
        """A quick test. A pickle holds the name of each function, class or other global that it refers to."""
        if not (own := packed.modules - self._modules):
            return any(
                type(each) is types.FunctionType and each.__code__ not in self._code for each in packed.callables
            )
        if packed.callables or packed.leases or size_of(packed.pieces) > _QUICK_TO_SEARCH:
            return True
        patterns = list(map(self._unreached_names.get, own))
        return not all(pattern and not any(map(pattern.search, packed.pieces)) for pattern in patterns)

    def _note_unreached_names(self, modules: set[str]) -> None:
        for module in modules & baselines.keys() - self._unreached_names.keys():
            names = [name for name in baselines[module].names() if (module, name) not in self._reached]
            # cloudpickle rebuilds a module itself by `subimport`. A name is followed by a dot or by MEMOIZE.
            choice = b"|".join(re.escape(name.encode()) for name in [*names, "subimport"])
            self._unreached_names[module] = re.compile(b"(?:%b)[.\x94]" % choice)

    def _links_of(self, packed: Packed) -> Links:
        links = Links()
        own = {name for name in packed.modules - installed_modules if name in baselines or private_origins(name)}
        installed_modules.update(packed.modules - own)
        self._modules |= packed.modules - own
        links.found.update((library_of(name), LIBRARY) for name in packed.modules - own)
        if own and packed.source:
            links.add_object(packed.source[0])
        else:
            functions = [each for each in packed.callables if type(each) is types.FunctionType]
            for function in functions:
                if self._has_refusals or function.__code__ not in self._code:
                    self._code.add(function.__code__)
                    links.add_object(function)
        # A rule of packing may name a module that no object leads to.
        met = {module for module, _ in links.found}
        links.found.update(_link_to(name, WHOLE) for name in own - met if not packed.source or name not in sys.modules)
        return links

    def _read_the_script(self) -> None:
        self._module_count = len(sys.modules)
        self._plug_ins = find_plug_ins()
        for part in script_code():
            usage = usage_of(part.code)
            to_modules = [
                chain for chain in usage.chains if chain.is_import or namespace_of(part.namespace.get(chain.start))
            ]
            assignments = usage._replace(chains=tuple(chain for chain in to_modules if chain.is_assigned))
            links = Links().add_code(assignments, part.namespace)
            self._library_attributes |= links.library_attributes
            for module, name in links.found:
                if (
                    name in usage.assigned
                    and (baseline := baseline_of(module))
                    and name not in baseline.assigned_by_script
                ):
                    baseline.assigned_by_script.add(name)
                    imports.count += 1

    def _renew(self) -> None:
        """Look at everything again, and start another world if anything has changed."""
        started = time.perf_counter()
        imports.importing.has_submitted = True
        has_begun = bool(self._next_sweep)
        is_dropping = self._slow_seconds >= _SECONDS_OF_SLOW_CHECKS
        self._graph.forget_what_changed(has_imported=self._imports != imports.count)
        self._imports = imports.count
        before, refused, differences = self._blobs, self._refused(), self._differences()
        self._reached = self._graph.closure(self._reached)
        if is_dropping:
            self._dropped.update(self._reached)
            self._reached = {link: each for link, each in self._reached.items() if each.change or not each.slow_checks}
            self._graph.forget_all_but(self._reached)
            self._slow_seconds, self._worlds = 0.0, weakref.WeakSet()
        self._read_settings()
        self._patches = []
        self._add_patches(known=set())
        was_cleared = self._clearings != caches.clearings or not all(check() for check in self._uncleared.values())
        self._uncleared = {}
        if has_begun and (was_cleared or self._differences() != differences):
            self._revision += 1
        self._clearings, set_up_changes = caches.clearings, self._set_up_changes
        self._follow_set_up()
        if self._set_up_changes != set_up_changes:
            self._set_up_revision += 1
        self._blobs = self._parts()
        world = self._latest.world
        if is_dropping or list(before) != list(self._blobs) or refused != self._refused() or world not in self._worlds:
            world = World(list(self._blobs.values()))
            self._worlds.add(world)
            self._on_change()
        self._watch(world)
        self._next_sweep = time.monotonic() + min((time.perf_counter() - started) / _SHARE_FOR_SWEEPS, _LONGEST_PAUSE)

    def _grow(self, links: Iterable[GlobalName]) -> None:
        """No earlier task can reach what is new, so it is added to their worlds too."""
        known = self._libraries(self._reached)
        found = self._graph.closure(links)
        if any(found[link].change for link in found.keys() & self._dropped - self._reached.keys()):
            self._revision += 1
        self._reached |= found
        self._add_patches(known)
        if libraries.loaded(self._used_libraries()) != self._with_settings:
            self._read_settings()
        self._follow_set_up()
        before, self._blobs = self._blobs, self._parts()
        for world in list(self._worlds):
            world.blobs = [*world.blobs, *(blob for key, blob in self._blobs.items() if key not in before)]
        self._watch(self._latest.world)

    def _follow_set_up(self) -> None:
        """Find the changes from which a worker may have built something that it keeps for good."""
        of_factories = {(module, name.removeprefix(IN_SET_UP)) for module, name in self._reached if IN_SET_UP in name}
        if links := of_factories | self._of_initializers:
            reached = self._closure(links)
            self._set_up_changes = {label: change.part for label, change in self._changes(reached, with_settings=True)}
            self._set_up_reads_variables = ("os", LIBRARY) in reached

    def _watch(self, world: World) -> None:
        self._unreached_names = {}
        places = WatchedPlaces()
        for each in self._reached.values():
            places.add(each.places)
        for patch in self._patches:
            places.add(patch.places)
        places.add(self._patch_finder.places())
        places.entries += self._library_attributes.values()
        places.entries = list({(id(space), name): (space, name) for space, name in places.entries}.values())
        places.entries.append((sys.modules, "__main__"))  # So the wider check fails after any import or reload.
        places.entries += (vars(caches), "clearings"), (vars(autoreload), "count")
        for module, name in self._reached.keys() - self._uncleared.keys():
            table = baselines[module].namespace.get(name) if module in baselines else None
            if type(table) is dict and not table and name in baselines[module].caches:
                self._uncleared[module, name] = caches.watch_for_clearing(table)
        places.readers += self._uncleared.values()
        places.readers += [_borrowed_settings.get, *self._stamps]
        is_in_place, count, collector = places.check(), len(sys.modules), self._collector()
        self._exact_check = lambda: len(sys.modules) == count and not collector.has_reloads() and is_in_place()
        holds = places.wider_check() or self._exact_check
        # What changed while the links were followed is not in the parts, so the next call must look again.
        if not self._library_check() or not all(each.is_unchanged() for each in self._reached.values()):
            self._exact_check = holds = _never
        self._has_refusals = bool(self._refused()) or frozen.is_any_out_of_date()
        self._has_checks_to_drop = any(each.slow_checks and not each.change for each in self._reached.values())
        self._latest = _Latest(world, holds, [check for each in self._reached.values() for check in each.slow_checks])

    def _read_settings(self) -> None:
        places = WatchedPlaces()
        used = self._used_libraries()
        self._with_settings = libraries.loaded(used)
        self._stamps = [libraries.stamp(name) for name in self._with_settings]
        places.readers += [sys.modules.__len__, *self._stamps]
        self._library_check = places.check()
        now = _settings_now(used)
        self._settings = {name: change_of_settings(name, now[name]) for name in now if name in libraries.ever_changed}

    def _used_libraries(self) -> set[str]:
        """A compiled part stands for its library, as `_duckdb` does in the name of `duckdb.execute`."""
        return {library.lstrip("_") for library in self._libraries(self._reached)}

    def _add_patches(self, known: set[str]) -> None:
        """Find those of the reached libraries that are not `known`, and follow what they can reach in turn."""
        self._reached |= self._graph.closure(self._callbacks_of_plug_ins(self._reached))
        while new := self._libraries(self._reached) - known:
            known = known | new
            old = {patch.change.label for patch in self._patches}
            for patch in self._patch_finder.patches(new, functools.partial(_is_under, used=new)):
                if patch.change.label not in old:
                    self._patches.append(patch)
                    self._reached |= self._graph.closure(patch.links)

    def _closure(self, links: Iterable[GlobalName]) -> dict[GlobalName, LinkState]:
        """All that a task with these links can reach, also through the patches of the libraries that it uses."""
        reached = self._graph.closure([*links, _EVERY_TASKS])
        while True:
            used = self._libraries(reached)
            further = {link for patch in self._patches if _is_under(patch.module, used) for link in patch.links}
            further |= self._callbacks_of_plug_ins(reached)
            if further <= reached.keys():
                return reached
            reached |= self._graph.closure(further)

    def _parts(self) -> dict[object, Blob]:
        """Return the blobs of the world as tasks have reached it, each under a key that is equal for equal parts."""
        parts = []
        extended = (extends for module, extends in self._plug_ins if extends and is_own_module(module))
        self.changed_libraries |= {*self._settings, *(patch.module for patch in self._patches), *extended}
        changes = self._joiner.changes(self._reached)
        for change in (*self._settings.values(), *(patch.change for patch in self._patches), *changes):
            if change.part:
                self._send(set(), change.packed)
                parts.append(change.part)
        for (module, _), each in self._reached.items():
            if earlier := [change for change in each.earlier if change.part]:
                for change in earlier:
                    self._send(set(), change.packed)
                parts.append(WorldPart(EARLIER, module, [change.part.encode() for change in earlier if change.part]))
        for plug_in in self._plug_ins_for(self._reached):
            self._send({plug_in.module}, None)
            kind = PLUG_IN if is_own_module(plug_in.module) else UNUSED_IMPORT  # A worker may lack an installed one.
            parts.append(WorldPart(kind, plug_in.extends or "sys", plug_in.module))
        used = {module for module, name in self._reached if name == IMPORT}
        if used := used | {plug_in.module for plug_in in self._plug_ins_for(self._reached)} & baselines.keys():
            forerunners = import_parts.forerunners(used, self._plug_ins)
            self._send(set().union(*forerunners.values()), None)
            parts += [import_parts.part_for(used, forerunners), *import_parts.checksum_parts(self._reached)]
            parts.append(WorldPart(IMPORTED, "", sorted(name for name in baselines if name in sys.modules)))
        if self._revision:
            parts.append(WorldPart(REVISION, "", self._revision))
        if self._set_up_revision or self._set_up_reads_variables:
            parts.append(WorldPart(SET_UP, "", (self._set_up_revision, self._set_up_reads_variables)))
        # A pickle may be large, so a part that is only that is not encoded again to be compared.
        keyed = {part if type(part.payload) is bytes else part.encode(): part for part in parts}
        return {
            key: self._blobs.get(key) or self._store.add([part.encode()], linger=False)[0]
            for key, part in keyed.items()
        }

    def _changes(self, reached: dict[GlobalName, LinkState], *, with_settings: bool) -> Iterator[tuple[str, Change]]:
        for (module, _), each in reached.items():
            if each.change:
                yield each.change.label, each.change
            yield from ((f"{change.label} at the import of {module}", change.as_it_was()) for change in each.earlier)
        used = self._libraries(reached)
        for patch in self._patches:
            stays = patch.change.refusal and patch.is_made_again(self._reached, self._assigned)
            if _is_under(patch.module, used) and not stays:
                yield patch.change.label, patch.change
        if with_settings:
            settings = self._settings.items()
            yield from ((change.label, change) for name, change in settings if change.content and _is_under(name, used))

    def _differences(self) -> dict[str, WorldPart | None]:
        """How the modules and the libraries differ from what their imports leave, by label."""
        changes = [each.change for each in self._reached.values() if each.change]
        changes += [*self._settings.values(), *(patch.change for patch in self._patches)]
        return {change.label: change.part for change in changes}

    def _refused(self) -> list[str]:
        return [label for label, change in self._changes(self._reached, with_settings=False) if change.refusal]

    def _libraries(self, reached: dict[GlobalName, LinkState]) -> set[str]:
        return {module for module, name in reached if name == LIBRARY}

    def _plug_ins_for(self, reached: dict[GlobalName, LinkState]) -> list[PlugIn]:
        """Those that a worker would not import anyway."""
        used = self._libraries(reached)
        found = [
            PlugIn(other, module)
            for (module, _), each in reached.items()
            for other in import_parts.in_import_order(each.extended_by)
        ]
        for module, extends in self._plug_ins:
            if not extends or (extends, IMPORT) in reached or (not is_own_module(extends) and _is_under(extends, used)):
                found.append(PlugIn(module, extends))
        return list(dict.fromkeys(found))

    def _callbacks_of_plug_ins(self, reached: dict[GlobalName, LinkState]) -> set[GlobalName]:
        return {(module, CALLBACKS) for module, _ in self._plug_ins_for(reached) if is_own_module(module)}

    def _own_plug_ins(self, start: set[GlobalName], reached: dict[GlobalName, LinkState]) -> set[str]:
        """Those that the modules of `start` do not import. Reaching one through a table does not put it in a key."""
        imported = self._graph.closure((module, IMPORT) for module, _ in start if is_own_module(module))
        names = {plug_in.module for plug_in in self._plug_ins_for(reached)}
        return {name for name in names if is_own_module(name) and (name, IMPORT) not in imported}


def _refuse_searches_of_globals(packed: Packed) -> None:
    """A function that travels by value has only the globals that it names."""
    for function in packed.callables:
        if is_users_function(function) and searches_its_globals(function.__code__):
            raise PackError(
                "it looks among its globals for names that it computes, and a task has only those that it spells out",
                "Keep those values in a dict, or move the function and the values to a module.",
                function.__qualname__,
            )


def _link_to(module: str, name: str) -> GlobalName:
    if is_own_module(module):
        return module, name
    if module not in sys.modules and private_origins(module):
        return module, NOT_IMPORTED
    return library_of(module), LIBRARY


def _is_under(module: str, used: set[str]) -> bool:
    """Whether code that uses these libraries may use that module too."""
    library = library_of(module)
    if library in used or (is_standard(library) and library != "decimal"):
        return library in used
    return any(library in libraries_under(each) for each in used)

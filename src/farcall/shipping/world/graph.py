"""Follows the links between the user's globals, and knows what the script has done to each that tasks can reach.

A link names a global, a library or an import (see `reach`). To look at one takes time, so the graph keeps each answer
together with a quick check that it still holds.
"""

import re
import sys
import types
from collections.abc import Callable, Iterable
from typing import NamedTuple

from ...packing.inspection.nature import global_names
from ...packing.inspection.places import WatchedPlaces
from ...packing.inspection.usage import usage_of_statements
from ..collecting import Collector
from .adoption import baseline_of
from .baselines import baselines
from .caches import CACHED_FUNCTION
from .callbacks import links_of_callbacks
from .changes import Change, change_of
from .edits import ATTRIBUTE, ENTRY, STATEMENTS, Edit
from .owners import SCRIPT_NAMES, is_own_module, library_of, namespace_of, own_modules
from .reach import (
    ANY_MODULE,
    ARGUMENTS,
    CALLBACKS,
    IMPORT,
    IN_SET_UP,
    LIBRARY,
    NOT_IMPORTED,
    VALUES,
    WHOLE,
    GlobalName,
    Links,
    links_of_global,
)
from .states import GlobalState, unchangeable_results

# Before the name of a global that an import uses. What that leads to counts, but its present value does not.
_AT_IMPORT = "@"
_NOWHERE = WatchedPlaces()
_REFLECTION = frozenset({"getattr", "vars", "__dict__", "globals", "eval", "*"})


class LinkState(NamedTuple):
    """Describes one link as it was when last looked at: where it leads, how it has changed, and how to notice more."""

    links: frozenset[GlobalName]
    # Where a change would show; the quick check of those places; and the checks that read whole arrays and objects.
    places: WatchedPlaces
    is_unchanged: Callable[[], bool]
    slow_checks: list[Callable[[], bool]]
    change: Change | None = None
    # The modules whose import has changed it.
    extended_by: frozenset[str] = frozenset()
    # For an import: the changes that it ran with and can reach.
    earlier: tuple[Change, ...] = ()


class LinkGraph:
    """Looks at links on demand, for one executor, and remembers their states until they change.

    `collector` gives the executor's present collector of source, which is needed for modules that only tasks import.
    """

    def __init__(self, collector: Callable[[], Collector]) -> None:
        self._collector = collector
        self._known: dict[GlobalName, LinkState] = {}

    def closure(self, start: Iterable[GlobalName]) -> dict[GlobalName, LinkState]:
        """All that `start` leads to."""
        found: dict[GlobalName, LinkState] = {}
        pending = sorted(start)
        for link in pending:
            if link not in found:
                found[link] = self._known.get(link) or self._known.setdefault(link, self._look_at(link))
                pending += sorted(found[link].links)
        return found

    def forget_what_changed(self, *, has_imported: bool) -> None:
        """`has_imported` says that one of the user's modules has been imported since, which may have changed any."""
        changed = [
            link
            for link, known in self._known.items()
            if not (known.is_unchanged() and all(check() for check in known.slow_checks))
        ]
        # Links lead through the globals that hold modules, so all depend on those.
        if has_imported or any(namespace_of(namespace_of(sys.modules.get(m)).get(name)) for m, name in changed):
            self._known.clear()
        for link in changed:
            self._known.pop(link, None)

    def forget_all_but(self, kept: dict[GlobalName, LinkState]) -> None:
        self._known = dict(kept)

    def _look_at(self, link: GlobalName) -> LinkState:
        module, name = link
        places = WatchedPlaces()
        if link == ANY_MODULE:
            return _unchanging((each, WHOLE) for each in own_modules())
        if name.startswith(IN_SET_UP):
            return _unchanging(())
        if name.startswith(_AT_IMPORT):
            return _unchanging(map(_at_import, links_of_global(module, name.removeprefix(_AT_IMPORT)).found))
        if name == NOT_IMPORTED:
            return _unchanging(self._named_in_source(module))
        if name == LIBRARY or link == ARGUMENTS or not (baseline := baseline_of(module)):
            return _unchanging(links_of_global(*link).found if is_own_module(module) and name != IMPORT else ())
        if name == IMPORT:
            return self._import_of(module)
        if name == CALLBACKS:
            return _unchanging(links_of_callbacks(baseline))
        if name in (WHOLE, VALUES):
            places.dicts.append(baseline.namespace)
            named = links_of_global(*link).found
            if name == WHOLE:
                named |= {(module, each) for each in baseline.all_names()}
            return LinkState(frozenset(named), places, places.check(), [])
        state = GlobalState(module, name, baseline.value(name))
        places.add(state.places)
        places.entries.append((baseline.namespace, name))
        settings = _settings_of_a_connection(name, baseline.value(name), places)
        is_unchanged = places.check()  # First, so that a change by another thread meanwhile is noticed.
        links = links_of_global(*link)
        places.entries += links.library_attributes.values()
        change, slow_checks = change_of(baseline, name, settings), list(state.slow_checks)
        for copied in _copied_globals(change, places):
            places.add(copied.places)
            slow_checks += copied.slow_checks
        if change and change.packed and change.packed.callables:
            is_unchanged = _both(is_unchanged, places.check())
        found = LinkState(
            links=frozenset(links.found),
            places=places,
            is_unchanged=is_unchanged,
            slow_checks=slow_checks,
            change=change,
            extended_by=frozenset(baseline.extended_by.get(name, ())),
        )
        return self._with_results(link, found) if type(baseline.value(name)) is CACHED_FUNCTION else found

    def _with_results(self, link: GlobalName, state: LinkState) -> LinkState:
        """Add to a cached function's change the results that a worker might work out otherwise than the script has.

        That is so for all of them if the script changes anything that the function can reach.
        """
        module, name = link
        baseline = baselines[module]
        if not (results := unchangeable_results(baseline.value(name))):
            return state
        self._known[link] = state  # Already, since the links may lead back here.
        others = {other: each for other, each in self.closure(state.links).items() if other != link}
        for each in others.values():
            state.places.add(each.places)
        state = state._replace(is_unchanged=state.places.check())
        if any(each.change or _is_assigned_by_the_script(other) for other, each in others.items()):
            state = state._replace(change=change_of(baseline, name, [Edit(((ATTRIBUTE, name),), ENTRY, results)]))
        self._known[link] = state
        return state

    def _import_of(self, module: str) -> LinkState:
        """A worker imports the module itself. That uses its libraries, and the changes that were in force here."""
        baseline = baselines[module]
        used = Links().add_code(usage_of_statements(baseline.code), baseline.namespace).found
        links = {*map(_at_import, used), (module, CALLBACKS)}
        if is_own_module(package := module.rpartition(".")[0]):
            links.add((package, IMPORT))
        state = self._known[module, IMPORT] = _unchanging(links)  # Already, since the links may lead back here.
        if not baseline.earlier:
            return state
        reached = self.closure(links)
        is_any = ANY_MODULE in used
        earlier = [change for link, change in baseline.earlier.items() if is_any or _at_import(link) in reached]
        self._known[module, IMPORT] = state._replace(earlier=tuple(earlier))
        return self._known[module, IMPORT]

    def _named_in_source(self, module: str) -> set[GlobalName]:
        """For a module that only tasks import, the globals of other modules whose names are words of its source."""
        sources = {each.module: each for snapshot in self._collector().closure([module]) for each in snapshot.sources}
        names, words = [module], set[str]()
        for name in names:
            if name not in sys.modules and (source := sources.get(name)):
                words.update(re.findall(r"\w+|(?<=import )\*", source.text.decode(errors="replace")))
                imported = sources.keys() if source.computes_an_import else {*source.imports, name.rpartition(".")[0]}
                names += imported - set(names)
        links = {(library_of(name), LIBRARY) for name in names if name and library_of(name) not in sources}
        if not words.isdisjoint({"argv", "parse_args", "parse_known_args"}):
            links.add(ARGUMENTS)
        # It may get at one module through another, as in `model.config.SCALE`.
        for name in sources:
            if is_own_module(name) and (name in names or name.rpartition(".")[2] in words):
                named = words.intersection(namespace_of(sys.modules[name]))
                if not words.isdisjoint(_REFLECTION):
                    named = {WHOLE}
                links.update((name, each) for each in named)
        return links


def _copied_globals(change: Change | None, places: WatchedPlaces) -> list[GlobalState]:
    """Return the states of the script's globals that a change's functions take along, and watch their names."""
    if not (change and change.packed):
        return []
    states = {}
    for function in change.packed.callables:
        if type(function) is types.FunctionType and (script := function.__globals__.get("__name__")) in SCRIPT_NAMES:
            for name in global_names(function.__code__):
                places.entries.append((function.__globals__, name))
                if name not in states:
                    states[name] = GlobalState(script, name, function.__globals__.get(name))
    return list(states.values())


def _both(first: Callable[[], bool], second: Callable[[], bool]) -> Callable[[], bool]:
    return lambda: first() and second()


def _settings_of_a_connection(name: str, value: object, places: WatchedPlaces) -> list[Edit]:
    """Return the edit that repeats what the script may have set, if a global is a connection of DuckDB's."""
    if type(value).__name__ != "DuckDBPyConnection":
        return []
    from .duckdb_settings import reader_for  # Slow to import.

    if not (read := reader_for(value)):
        return []
    places.readers.append(read)
    return [Edit(((ATTRIBUTE, name),), STATEMENTS, statements)] if (statements := read()) else []


def _is_assigned_by_the_script(link: GlobalName) -> bool:
    module, name = link
    return module in baselines and name in baselines[module].assigned_by_script


def _at_import(link: GlobalName) -> GlobalName:
    module, name = link
    if link == ANY_MODULE or name == NOT_IMPORTED or name.startswith(IN_SET_UP):  # An import finds those as it goes.
        return "sys", LIBRARY
    return link if name in (IMPORT, LIBRARY) or link == ARGUMENTS else (module, _AT_IMPORT + name)


def _unchanging(links: Iterable[GlobalName]) -> LinkState:
    return LinkState(frozenset(links), _NOWHERE, lambda: True, [])

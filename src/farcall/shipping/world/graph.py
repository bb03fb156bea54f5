"""Follows the links between the user's globals, and knows what the script has done to each that tasks can reach."""

import re
import sys
from collections.abc import Callable, Iterable
from typing import NamedTuple

from ...packing.inspection.places import WatchedPlaces
from ...packing.inspection.usage import usage_of_statements
from ..collecting import Collector
from .adoption import baseline_of
from .baselines import baselines
from .changes import Change, change_of
from .owners import is_own_module, library_of, namespace_of
from .reach import ARGUMENTS, IMPORT, LIBRARY, NOT_IMPORTED, WHOLE, Link, Links, links_of_global
from .states import GlobalState

_REFLECTION = frozenset({"getattr", "vars", "__dict__", "globals", "eval", "*"})


class LinkState(NamedTuple):
    """One link, as it was when last looked at."""

    links: frozenset[Link]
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
    """`collector` gives the executor's present one."""

    def __init__(self, collector: Callable[[], Collector]) -> None:
        self._collector = collector
        self._known: dict[Link, LinkState] = {}

    def closure(self, start: Iterable[Link]) -> dict[Link, LinkState]:
        """All that `start` leads to."""
        found: dict[Link, LinkState] = {}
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

    def forget_all_but(self, kept: dict[Link, LinkState]) -> None:
        self._known = dict(kept)

    def _look_at(self, link: Link) -> LinkState:
        module, name = link
        places = WatchedPlaces()
        if name == NOT_IMPORTED:
            return _unchanging(self._named_in_source(module))
        if name == LIBRARY or link == ARGUMENTS or not (baseline := baseline_of(module)):
            return _unchanging(links_of_global(*link).found if is_own_module(module) and name != IMPORT else ())
        if name == IMPORT:
            return self._import_of(module)
        if name == WHOLE:
            places.dicts.append(baseline.namespace)
            found = links_of_global(*link).found | {(module, each) for each in baseline.all_names()}
            return LinkState(frozenset(found), places, places.check(), [])
        state = GlobalState(module, name, baseline.value(name))
        places.add(state.places)
        places.entries.append((baseline.namespace, name))
        is_unchanged = places.check()  # First, so that a change by another thread meanwhile is noticed.
        links = links_of_global(*link)
        places.entries += links.library_attributes.values()
        return LinkState(
            links=frozenset(links.found),
            places=places,
            is_unchanged=is_unchanged,
            slow_checks=state.slow_checks,
            change=change_of(baseline, name),
            extended_by=frozenset(baseline.extended_by.get(name, ())),
        )

    def _import_of(self, module: str) -> LinkState:
        """A worker imports the module itself. That uses its libraries, and the changes that were in force here."""
        baseline = baselines[module]
        used = Links().add_code(usage_of_statements(baseline.code), baseline.namespace).found
        pending = list(used)
        for other, name in pending:
            if is_own_module(other) and name not in (IMPORT, NOT_IMPORTED):
                pending += (new := links_of_global(other, name).found - used)
                used |= new
        links = {link for link in used if link[1] in (IMPORT, LIBRARY) or link == ARGUMENTS}
        if is_own_module(package := module.rpartition(".")[0]):
            links.add((package, IMPORT))
        return _unchanging(links)._replace(earlier=tuple(c for link, c in baseline.earlier.items() if link in used))

    def _named_in_source(self, module: str) -> set[Link]:
        """For a module that only tasks import, the globals of other modules whose names are words of its source."""
        snapshots = self._collector().closure([module])
        sources = [source for snapshot in snapshots for source in snapshot.sources]
        text = b"\n".join(source.text for source in sources if source.module not in sys.modules).decode(
            errors="replace"
        )
        words = set(re.findall(r"\w+|(?<=import )\*", text))
        links = {(library_of(name), LIBRARY) for snapshot in snapshots for name in snapshot.imports}
        if not words.isdisjoint({"argv", "parse_args", "parse_known_args"}):
            links.add(ARGUMENTS)
        for source in sources:
            if is_own_module(source.module) and source.module.rpartition(".")[2] in words:
                names = words.intersection(namespace_of(sys.modules[source.module]))
                links.update((source.module, name) for name in (names if words.isdisjoint(_REFLECTION) else [WHOLE]))
        return links


def _unchanging(links: Iterable[Link]) -> LinkState:
    return LinkState(frozenset(links), WatchedPlaces(), lambda: True, [])

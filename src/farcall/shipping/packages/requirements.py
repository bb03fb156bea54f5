"""Follows requirements, as they apply on this machine, with the client's copy of the `packaging` library."""

import functools
import importlib
import sys
import types
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from .needs import Package, normalised


class Resolution(NamedTuple):
    """All that some requirements lead to: the packages that meet them, and those that nothing met."""

    packages: dict[str, Package]
    # Requirements that nothing met, without their markers, each with its name.
    unmet: dict[str, str]
    # Name -> those that require it.
    users: dict[str, set[str]]


class Rules:
    """Applies the rules of requirements, markers and wheel tags as they hold on this machine.

    A worker may lack the `packaging` library, so `archive` is a zip of the client's. It is loaded under another name,
    since tasks may need another version.
    """

    def __init__(self, archive: str | None = None) -> None:
        self._library = "_farcall_packaging" if archive else "packaging"
        if archive:
            sys.modules.setdefault(self._library, types.ModuleType(self._library)).__path__ = [f"{archive}/packaging"]

    def follow(self, requirements: Iterable[str], find: Callable[[str, Any], Package | None]) -> Resolution:
        """Follow requirements to any depth. `find` is given a name and its `Requirement`, and chooses the package."""
        library, reached = self._module("requirements"), Resolution({}, {}, {})
        queue, seen = [(text, "", "") for text in requirements], set()
        for text, extra, user in queue:
            try:
                requirement = library.Requirement(text)
                if requirement.marker and not requirement.marker.evaluate({"extra": extra}):
                    continue
            except ValueError:  # Old metadata can be malformed, and the client runs with it all the same.
                continue
            name, requirement.marker = normalised(requirement.name), None
            reached.users.setdefault(name, set()).add(user)
            if not (package := find(name, requirement)):
                reached.unmet[str(requirement)] = name
                continue
            reached.packages[name] = package
            for wanted in "", *sorted(requirement.extras):
                if (package.key, wanted) not in seen:
                    seen.add((package.key, wanted))
                    queue += [(further, wanted, name) for further in package.requires]
        return reached

    def runs_here(self, package: Package) -> bool:
        return not self._tags.isdisjoint(package.tags)

    @functools.cached_property
    def _tags(self) -> set[str]:
        return set(map(str, self._module("tags").sys_tags()))

    def _module(self, name: str) -> Any:
        return importlib.import_module(f"{self._library}.{name}")


def meeting(requirement: Any, package: Package | None) -> Package | None:
    """The package, if it will do."""
    if not package or requirement.url:
        return package if package and package.digest else None
    try:
        return package if requirement.specifier.contains(package.version, prereleases=True) else None
    except ValueError:
        return None

"""The client's side: which distributions some modules belong to, and what those need."""

import contextlib
import functools
import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

from ...system.validation import wrong_type
from ..origins import installed_origin
from . import inventory
from .needs import Needs, Package, normalised
from .requirements import Rules

Choice = Literal["match"] | Sequence[str] | None


def checked(packages: object) -> Choice:
    """Return the `packages=` of `Executor` in its normal form, or raise if it is not valid."""
    if packages is None:
        return None
    if isinstance(packages, str):
        if packages != "match":
            raise ValueError(f'packages must be "match" or a list of requirements, such as [{packages!r}]')
        return "match"
    if isinstance(packages, bytes | dict) or not isinstance(packages, Iterable):
        raise wrong_type("packages", '"match", a list of requirements or None', packages)
    from packaging.requirements import InvalidRequirement, Requirement

    requirements = []
    for entry in packages:
        if not isinstance(entry, str):
            raise wrong_type("an entry of packages", 'a requirement such as "numpy>=2"', entry)
        try:
            requirements.append(str(Requirement(entry.strip())))
        except InvalidRequirement as error:
            raise ValueError(f'packages lists {entry!r}, which is not a requirement such as "numpy>=2"') from error
    return requirements


class Survey:
    """Turns the modules that tasks import into `Needs`, naming each distribution only once in a run.

    Those that are `sent_otherwise` are left out.
    """

    def __init__(self, choice: Choice, run: str, sent_otherwise: Iterable[str] = ("farcall", "cloudpickle")) -> None:
        self._choice, self._run, self._sent_otherwise = choice, run, set(sent_otherwise)
        self._told: set[str] = set(sent_otherwise)
        self._tried: set[str] = set()

    def of_list(self) -> Needs | None:
        return self._needs("satisfy", self._choice) if self._choice and self._choice != "match" else None

    def of_modules(self, modules: Iterable[str], further: Sequence[str] = ()) -> Needs | None:
        """Return the needs that these modules add, if any. `further` are requirements to match as well."""
        if self._choice not in (None, "match"):
            return None
        providers = {module: dict(_providers(module)) for module in modules}
        found = {name: path for some in providers.values() for name, path in some.items() if name not in self._told}
        if self._choice:
            found |= self._optional_packages(providers)
        self._told |= found.keys()
        if not found and not further:
            return None
        if self._choice:
            return self._needs("match", [*sorted(found), *further])
        client: dict[str, Package | None] = {
            name: Package(name, version, commit=inventory.commit_at(path))
            for name, path in found.items()
            if (version := inventory.version_at(path))
        }
        return Needs("compare", (), client, sys.platform, self._run)

    def _optional_packages(self, providers: Mapping[str, Mapping[str, str]]) -> dict[str, str]:
        """Return the metadata of the new distributions that these modules load here, and declare as optional."""
        from . import optional  # Slow to import, and most runs only compare.

        modules = {module for module, some in providers.items() if some.keys() - self._sent_otherwise} - self._tried
        if not modules:
            return {}
        self._tried |= modules
        here, names = inventory.installed(), {name for module in modules for name in providers[module]}
        reached = Rules().follow(names, lambda name, _: inventory.package_at(name, here.get(name))).packages
        if not (optional.declared_by(reached.values()) & here.keys()) - reached.keys() - self._told:
            return {}
        loaded = optional.loaded_with(tuple(sorted(modules)), tuple(map(str, sys.path)))
        used = dict(found for top in {name.partition(".")[0] for name in loaded} for found in _providers(top))
        declared = optional.declared_by(filter(None, map(inventory.package_at, used, used.values())))
        return {name: used[name] for name in (declared & used.keys()) - reached.keys() - self._told}

    def _needs(self, mode: Literal["match", "satisfy"], requirements: Sequence[str]) -> Needs:
        from .copying import describe  # Slow to import, and most runs only compare.

        here = inventory.installed()
        client: dict[str, Package | None] = {}

        def find(name: str, _: Any) -> Package | None:
            if name not in client:
                client[name] = None if name in self._sent_otherwise else describe(name, here.get(name))
            return client[name]

        Rules().follow(requirements, find)
        absent = sorted(client.keys() - here.keys() - self._sent_otherwise)
        return Needs(mode, requirements, client, sys.platform, self._run, absent)


def versions_of(modules: Iterable[str]) -> dict[str, str]:
    """Return the versions of the distributions that have installed any of these top-level modules, by name."""
    public = [
        name for name in modules if name.isidentifier() and name[0] != "_" and name not in sys.stdlib_module_names
    ]
    return {name: inventory.version_at(path) or "" for module in sorted(public) for name, path in _providers(module)}


def _providers(module: str) -> list[tuple[str, str]]:
    """The name and metadata of each distribution that has installed the module's top file."""
    origin = installed_origin(module)
    if not origin or not origin.file:
        return []
    root = origin.root
    return _owners(root, os.path.relpath(origin.file, root).replace(os.sep, "/"), os.stat(root).st_mtime_ns)


@functools.lru_cache(1024)
def _owners(root: str, file: str, _changed_at: int) -> list[tuple[str, str]]:
    top, candidates = file.partition("/")[0].partition(".")[0], inventory.metadata_in(root)

    def owns(name: str) -> bool:
        with contextlib.suppress(OSError), open(os.path.join(candidates[name], "RECORD"), "rb") as record:
            return os.fsencode(f"\n{file},") in b"\n" + record.read()
        with contextlib.suppress(OSError), open(os.path.join(candidates[name], "top_level.txt"), "rb") as names:
            return os.fsencode(top) in names.read().split()
        return name == normalised(top)

    if (namesake := normalised(top)) in candidates and owns(namesake):
        return [(namesake, candidates[namesake])]
    return [(name, path) for name, path in candidates.items() if owns(name)]

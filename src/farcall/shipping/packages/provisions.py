"""The worker's side: puts the packages that the client asks for ahead of the engine's own, in one child."""

import importlib
import json
import os
import site
import socket
import sys
from collections.abc import Callable, Iterable, Sequence

from ...errors import UnpackError
from ...system.files import open_patiently
from . import inventory
from .needs import COPY, NEEDS, TOOLS, Needs, Package
from .requirements import Rules


class NotReady(Exception):
    """Raised to have a batch sent again: with copies of the `wanted` packages, or else to a new process."""

    def __init__(self, wanted: Sequence[str] = ()) -> None:
        self.wanted = wanted


class Provisions:
    """Takes the blobs about packages out of a batch's bundles, and meets what they ask for before its tasks run.

    `tell` shows the user what takes time, and empty text ends that.
    """

    def __init__(self, folder: str, tell: Callable[[str], object]) -> None:
        self._folder, self._tell = folder, tell
        self._differences: list[tuple[str, str, str]] = []
        self._is_ours: dict[str, bool] = {}
        self._unmet: list[Needs] = []
        self._copies: dict[str, str] = {}
        self._tools = self._failure = ""
        self._is_warm = False

    def take(self, bundles: Iterable[str]) -> list[str]:
        """Meet the needs among these bundles, and return the other bundles once tasks may run."""
        others = [name for name in bundles if not self._claims(name)]
        while self._unmet:
            self._meet(self._unmet[0])
            del self._unmet[0]
        if self._failure:
            raise UnpackError(self._failure)
        self._is_warm = True
        return others

    def new_differences(self) -> list[tuple[str, str, str]]:
        """Return the differences that are not yet reported: each a name, the client's version and the one here."""
        found, self._differences = self._differences, []
        return found

    def _claims(self, name: str) -> bool:
        if name not in self._is_ours:
            with open_patiently(path := os.path.join(self._folder, name), "rb") as file:
                kind = file.readline(256).rstrip(b"\n")
                if kind == NEEDS:
                    self._unmet.append(Needs.from_json(json.load(file)))
                elif kind == TOOLS:
                    self._tools = path
                elif kind.startswith(COPY):
                    self._copies[kind.removeprefix(COPY).decode()] = path
            self._is_ours[name] = kind.startswith((NEEDS, TOOLS, COPY))
        return self._is_ours[name]

    def _meet(self, needs: Needs) -> None:
        here, host = inventory.installed(), socket.gethostname()
        packages = [package for package in needs.client.values() if package]
        if needs.mode == "compare":
            self._differences += filter(None, [_difference(package, here.get(package.name)) for package in packages])
            return
        from .likeness import will_do  # Most runs only compare.

        has_all = all(will_do(here.get(package.name), package) for package in packages)
        if needs.mode == "match" and needs.platform == sys.platform and has_all:
            return
        from .building import Builder  # Slow to import

        def tell(names: str) -> None:
            self._tell(f"building the environment on {host}: {names[:200]}")

        try:
            built = Builder(needs, Rules(self._tools), self._copies, tell).build()
        except OSError as error:
            raise UnpackError(f"packages= cannot be met on {host}: {error}") from error
        finally:
            self._tell("")
        if built.wanted:
            raise NotReady(built.wanted)
        reasons = {name: f"packages= cannot be met on {host}: {reason}" for name, reason in built.failures.items()}
        if needs.mode == "satisfy":
            self._failure = next(iter(reasons.values()), "")
        refused = {m: reasons[p.name] for p in packages if p.name in reasons for m in p.modules}
        self._forget([*refused, *(module for package in built.packages for module in package.modules)])
        if refused:
            sys.meta_path.insert(0, _Refusals(refused))
        if built.folder:
            sys.path.insert(0, built.folder)
            site.addsitedir(built.folder)  # For its .pth files.
            importlib.invalidate_caches()

    def _forget(self, modules: list[str]) -> None:
        """Drop these modules from `sys.modules`, or ask for a new process.

        Versions that an earlier task has imported cannot be replaced; those that start-up imported can.
        """
        starts = tuple(f"{module}." for module in modules)
        loaded = [name for name in list(sys.modules) if f"{name}.".startswith(starts)]
        if loaded and self._is_warm:
            raise NotReady
        for name in loaded:
            del sys.modules[name]


def _difference(package: Package, metadata: str | None) -> tuple[str, str, str] | None:
    """The name, the client's version and the one here, if those differ. A missing package is an error at its import."""
    if not metadata or not (version := inventory.version_at(metadata)):
        return None
    commit = inventory.commit_at(metadata)
    if inventory.is_build_of(version, package.version) and commit == package.commit:
        return None
    return package.name, _with_commit(package.version, package.commit), _with_commit(version, commit)


def _with_commit(version: str, commit: str) -> str:
    return f"{version} (commit {commit[:10]})" if commit else version


class _Refusals:
    """An import hook that fails only the tasks which import what could not be matched, so none uses another version."""

    def __init__(self, reasons: dict[str, str]) -> None:
        self._reasons = reasons

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name in self._reasons:
            raise UnpackError(self._reasons[name])

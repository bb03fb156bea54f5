"""Works out which of the needed packages this machine lacks, and gets them into its cache."""

import concurrent.futures
import contextlib
import functools
import json
import os
import subprocess
import sys
import zipfile
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from ...system.files import publish, remove
from ...system.turns import turn_at
from . import cache, inventory
from .installers import Installers, NotInstalled
from .needs import Needs, Package
from .requirements import Rules, meeting

_AT_ONCE = 4


class Built(NamedTuple):
    # To go first on `sys.path`, if anything was lacking; and what it holds.
    folder: str | None = None
    packages: Sequence[Package] = ()
    # By name: why a distribution, or one that it requires, could not be had.
    failures: Mapping[str, str] = {}
    # The distributions that only the client can supply. If there are any, build again with their copies.
    wanted: Sequence[str] = ()


class _CopyWanted(Exception):
    pass


class Builder:
    """`copies` has the paths of the client's copies, by name. `tell` is given the names of what takes time."""

    def __init__(self, needs: Needs, rules: Rules, copies: Mapping[str, str], tell: Callable[[str], object]) -> None:
        self._needs, self._rules, self._copies, self._tell = needs, rules, copies, tell
        self._here, self._installers = inventory.installed(), Installers()

    def build(self) -> Built:
        needs, failures = self._needs, {}
        matched = needs.client if needs.mode == "match" else {}
        reached = self._rules.follow(needs.requirements, lambda name, _: matched.get(name))
        # In a match, these are what only this platform needs.
        loose = {text: name for text, name in reached.unmet.items() if name not in matched}
        try:
            chosen = {package.name: package for package in self._choose(list(loose))} if loose else {}
        except NotInstalled as error:
            chosen, failures = {}, dict.fromkeys(loose.values(), str(error))
        lacking = [package for package in (chosen | reached.packages).values() if not self._has(package)]
        folders, wanted = self._get_all(lacking, failures)
        if wanted:
            return Built(wanted=wanted)
        if failures and loose:
            remove(self._choice_file(list(loose)))
        for name in (failed := list(failures)):
            for user in reached.users.get(name, set()) - {"", *failures}:
                failures[user] = failures[name]
                failed.append(user)
        had = [package for package in lacking if package.name in folders]
        return Built(cache.joined(list(folders.values())) if folders else None, had, failures)

    def _has(self, package: Package) -> bool:
        is_listed_by_url = package.digest and self._needs.mode == "satisfy"
        return not is_listed_by_url and inventory.version_at(self._here.get(package.name)) == package.version

    def _own(self, name: str, requirement: Any) -> Package | None:
        return meeting(requirement, inventory.package_at(name, self._here.get(name)))

    def _choose(self, requirements: list[str]) -> list[Package]:
        """Versions for what this machine does not satisfy. A choice is kept, so that workers and later runs agree."""
        if not (unmet := self._rules.follow(requirements, self._own).unmet):
            return []
        path = self._choice_file(requirements)
        if not os.path.exists(path):
            self._tell(", ".join(unmet))
        with turn_at(f"{path}.lock"):
            with contextlib.suppress(FileNotFoundError, ValueError), open(path, "rb") as file:
                return list(map(Package._make, json.load(file)))
            try:
                chosen: list[Package] = self._once(path, lambda: self._installers.plan(requirements))
                chosen = [self._as_on_client(package) for package in chosen]
            except NotInstalled as error:
                chosen = self._choose_from_client(requirements, str(error))
            publish(path, [json.dumps(chosen).encode()])
            return chosen

    def _as_on_client(self, package: Package) -> Package:
        """So that it can be copied if its download fails."""
        theirs = self._needs.client.get(package.name)
        return theirs if theirs and theirs.key == package.key else package

    def _choose_from_client(self, requirements: list[str], why: str) -> list[Package]:
        chosen: dict[str, Package] = {}

        def find(name: str, requirement: Any) -> Package | None:
            return meeting(requirement, chosen[name]) if name in chosen else self._own(name, requirement)

        while unmet := self._rules.follow(requirements, find).unmet:
            if stuck := [text for text, name in unmet.items() if name in chosen or not self._needs.client.get(name)]:
                raise NotInstalled(
                    f"{', '.join(stuck)} cannot be installed ({why}), and the client has no such version"
                )
            chosen |= {name: package for name in unmet.values() if (package := self._needs.client[name])}
        return list(chosen.values())

    def _choice_file(self, requirements: list[str]) -> str:
        theirs = [package.key for package in self._needs.client.values() if package]
        ours = sorted(map(os.path.basename, self._here.values()))
        return cache.place("choices", cache.name_for(sorted(requirements), ours, sorted(theirs)))

    def _get_all(self, lacking: list[Package], failures: dict[str, str]) -> tuple[dict[str, str], list[str]]:
        folders = {package.name: cache.place("packages", package.key) for package in lacking}
        new, wanted = [package for package in lacking if not os.path.isdir(folders[package.name])], []
        if not new:
            return folders, []
        self._tell(", ".join(map(str, new)))
        with concurrent.futures.ThreadPoolExecutor(_AT_ONCE) as pool:
            jobs = [pool.submit(cache.make_once, folders[p.name], functools.partial(self._fill, p)) for p in new]
        for package, job in zip(new, jobs, strict=True):
            try:
                job.result()
            except _CopyWanted:
                wanted.append(package.name)
            except (NotInstalled, OSError) as error:
                failures[package.name] = f"{package} cannot be installed: {error}"
                del folders[package.name]
        return folders, wanted

    def _fill(self, package: Package, draft: str) -> None:
        if not package.tags and not package.obstacle:
            obstacle = "the client has no such version"
        elif not (obstacle := package.obstacle) and not self._rules.runs_here(package):
            obstacle = f"the client's files are for {package.tags[0]}, and this is {cache.platform_name()}"
        if not obstacle and package.name in self._copies:
            _extract(self._copies[package.name], draft)
        elif not obstacle and package.digest:
            raise _CopyWanted
        elif package.digest and not package.url:
            raise NotInstalled(f"it is not from an index, and it cannot be copied, because {obstacle}")
        else:
            try:
                self._once(cache.place("packages", package.key), lambda: self._installers.install(package, draft))
            except NotInstalled as error:
                if not obstacle:
                    raise _CopyWanted from None
                raise NotInstalled(f"{error}\nIt cannot be copied either, because {obstacle}") from None
        if sys.dont_write_bytecode:  # Every import would compile it again.
            command = [sys.executable, "-I", "-m", "compileall", "-qq", "-x", "/tests/", draft]
            subprocess.run(command, capture_output=True)

    def _once(self, subject: str, attempt: Callable[[], Any]) -> Any:
        """Otherwise each worker in turn would wait for the same failure."""
        with contextlib.suppress(OSError, ValueError), open(f"{subject}.failed", "rb") as file:
            run, reason = json.load(file)
            if run == self._needs.run:
                raise NotInstalled(reason)
        try:
            return attempt()
        except NotInstalled as error:
            publish(f"{subject}.failed", [json.dumps([self._needs.run, str(error)]).encode()])
            raise


def _extract(copy: str, folder: str) -> None:
    if not zipfile.is_zipfile(copy):
        with open(copy, encoding="utf-8", errors="replace") as file:
            raise NotInstalled(file.read(1000).partition("\n")[2])
    with zipfile.ZipFile(copy) as zipped:
        for entry in zipped.infolist():
            os.chmod(zipped.extract(entry, folder), 0o755 if entry.external_attr >> 16 & 0o100 else 0o644)

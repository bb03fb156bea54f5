"""Works out which of the needed packages this machine lacks, and gets them into its cache."""

import concurrent.futures
import contextlib
import functools
import json
import os
import subprocess
import sys
import zipfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from ...system.files import publish, remove
from ...system.turns import turn_at
from . import cache, contents, inventory, likeness
from .installers import Installers, NotInstalled
from .needs import Needs, Package
from .requirements import Rules, meeting

_AT_ONCE = 4


class Built(NamedTuple):
    """The outcome of one attempt to build: what was added, what failed, and what must first come from the client."""

    # To go first on `sys.path`, if anything was lacking; and what it holds.
    folder: str | None = None
    packages: Sequence[Package] = ()
    # By name: why a distribution, or one that it requires, could not be had.
    failures: Mapping[str, str] = {}
    # The distributions that only the client can supply. If there are any, build again with their copies.
    wanted: Sequence[str] = ()


class _CopyWanted(Exception):
    """Raised for a package that can be had only as a copy of the client's files."""


class Builder:
    """Meets one `Needs` on this machine, by filling the cache with the packages that it lacks.

    `copies` has the paths of the client's copies, by name. `tell` is given the names of what takes time.
    """

    def __init__(self, needs: Needs, rules: Rules, copies: Mapping[str, str], tell: Callable[[str], object]) -> None:
        self._needs, self._rules, self._copies, self._tell = needs, rules, copies, tell
        self._here, self._installers = inventory.installed(), Installers()
        self._matched = needs.client if needs.mode == "match" else {}
        # By name: what was lacking and is in the cache now, and why the rest is not.
        self._got: dict[str, Package] = {}
        self._failures: dict[str, str] = {}
        # By key: whether this machine's own distribution will do.
        self._verdicts: dict[str, bool] = {}

    def build(self) -> Built:
        # What a package requires is known only once it is here, since that differs between its builds.
        while True:
            reached = self._rules.follow(self._needs.requirements, self._match)
            if not (lacking := self._lacking(reached.packages.values())):
                break
            if wanted := self._get_all(lacking):
                return Built(wanted=wanted)
        loose = {text: name for text, name in reached.unmet.items() if self._is_loose(name, reached.users[name])}
        try:
            chosen = [package for package in self._choose(list(loose)) if package.name not in reached.packages]
        except NotInstalled as error:
            chosen = []
            self._failures |= dict.fromkeys(loose.values(), str(error))
        if wanted := self._get_all(self._lacking(chosen)):
            return Built(wanted=wanted)
        if self._failures and loose:
            remove(self._choice_file(list(loose)))
        self._fail_users(reached.users)
        got = list(self._got.values())
        return Built(cache.joined(list(map(_folder_of, got))) if got else None, got, self._failures)

    def _match(self, name: str, _requirement: Any) -> Package | None:
        """The client's package of that name, with the requirements of the build that tasks will import here."""
        if not (package := self._matched.get(name)):
            return None
        if self._has(package):
            own = inventory.package_at(name, self._here[name])
            return package._replace(requires=own.requires) if own and own.requires else package
        if not self._obstacle(package):
            return package
        folder = _folder_of(package)
        installed = inventory.package_at(name, inventory.metadata_in(folder).get(name)) if name in self._got else None
        return package._replace(requires=installed.requires if installed else ())

    def _is_loose(self, name: str, users: set[str]) -> bool:
        """Whether to find some version of a distribution for which the client has none to match."""
        if self._needs.mode == "satisfy":
            return True
        new_users = [self._got[user] for user in users if user in self._got]
        if name in self._needs.absent:  # The client's build does without it, but another may not.
            return any(map(self._obstacle, new_users))
        return name not in self._matched and bool(new_users)

    def _lacking(self, packages: Iterable[Package]) -> list[Package]:
        settled = self._got.keys() | self._failures.keys()
        return [package for package in packages if package.name not in settled and not self._has(package)]

    def _has(self, package: Package) -> bool:
        if package.key not in self._verdicts:
            self._verdicts[package.key] = self._own_will_do(package)
        return self._verdicts[package.key]

    def _own_will_do(self, package: Package) -> bool:
        if package.digest and self._needs.mode == "satisfy":
            return False  # It is listed by its URL.
        metadata = self._here.get(package.name)
        if likeness.will_do(metadata, package):
            return True
        can_be_had = package.url or not self._obstacle(package)
        return bool(package.digest) and not can_be_had and likeness.is_built_from_the_same_sources(metadata, package)

    def _obstacle(self, package: Package) -> str:
        """Why the client's files cannot be used here, if that is so."""
        if package.obstacle:
            return package.obstacle
        if not package.tags:
            return "the client has no such version"
        if not self._rules.runs_here(package):
            return f"the client's files are for {package.tags[0]}, and this is {cache.platform_name()}"
        return ""

    def _fail_users(self, users: Mapping[str, set[str]]) -> None:
        for name in (failed := list(self._failures)):
            for user in users.get(name, set()) - {"", *self._failures}:
                self._failures[user] = self._failures[name]
                failed.append(user)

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
                return [Package(*fields) for fields in json.load(file)]
            try:
                chosen: list[Package] = self._once(path, lambda: self._installers.plan(requirements))
                chosen = [self._as_on_client(package) for package in chosen]
            except NotInstalled as error:
                chosen = self._choose_from_client(requirements, str(error))
            publish(path, [json.dumps(chosen).encode()])
            return chosen

    def _as_on_client(self, package: Package) -> Package:
        """Describe a chosen version as the client has it, so that it can be copied if its download fails.

        Any build of that version will do.
        """
        theirs = self._needs.client.get(package.name)
        if theirs and theirs.version == package.version and not theirs.digest and not package.digest:
            return theirs._replace(content="")
        return package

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

    def _get_all(self, lacking: list[Package]) -> list[str]:
        """Get these into the cache, and return the names of those for which that takes the client's copy."""
        if new := [package for package in lacking if not os.path.isdir(_folder_of(package))]:
            self._tell(", ".join(map(str, new)))
        with concurrent.futures.ThreadPoolExecutor(_AT_ONCE) as pool:
            jobs = [pool.submit(cache.make_once, _folder_of(p), functools.partial(self._fill, p)) for p in lacking]
        wanted = []
        for package, job in zip(lacking, jobs, strict=True):
            try:
                job.result()
                self._got[package.name] = package
            except _CopyWanted:
                wanted.append(package.name)
            except (NotInstalled, OSError) as error:
                self._failures[package.name] = f"{package} cannot be installed: {error}"
        return wanted

    def _fill(self, package: Package, draft: str) -> None:
        if obstacle := self._obstacle(package):
            self._install_another_build(package, draft, obstacle)
        elif package.name in self._copies:
            _extract(self._copies[package.name], draft)
        elif package.digest:
            raise _CopyWanted
        else:
            try:
                self._once(_folder_of(package), lambda: self._install_the_same(package, draft))
            except (NotInstalled, FileNotFoundError):
                raise _CopyWanted from None
        if sys.dont_write_bytecode:  # Every import would compile it again.
            command = [sys.executable, "-I", "-m", "compileall", "-qq", "-x", "/tests/", draft]
            subprocess.run(command, capture_output=True)

    def _install_the_same(self, package: Package, draft: str) -> None:
        """Install from an index, and check the result against the client's files.

        An index may have another project of that name and version, so its files must equal the client's.
        """
        self._installers.install(package, draft, only_wheels=bool(package.content))
        metadata = inventory.metadata_in(draft).get(package.name)
        if package.content and (not metadata or contents.as_read(metadata).content != package.content):
            raise NotInstalled("the index has other files than the client")

    def _install_another_build(self, package: Package, draft: str, obstacle: str) -> None:
        if package.digest and not package.url:
            raise NotInstalled(
                f"it is not from an index, and it cannot be copied, because {obstacle}. "
                "Install the same sources on this machine, or install it on the client from a URL that this one reaches"
            )
        try:
            self._once(_folder_of(package), lambda: self._installers.install(package, draft))
        except NotInstalled as error:
            raise NotInstalled(f"{error}\nIt cannot be copied either, because {obstacle}") from None

    def _once(self, subject: str, attempt: Callable[[], Any]) -> Any:
        """Make an attempt, unless it has already failed in this run.

        Otherwise each worker would wait for that failure.
        """
        with contextlib.suppress(OSError, ValueError), open(f"{subject}.failed", "rb") as file:
            run, reason = json.load(file)
            if run == self._needs.run:
                raise NotInstalled(reason)
        try:
            return attempt()
        except NotInstalled as error:
            publish(f"{subject}.failed", [json.dumps([self._needs.run, str(error)]).encode()])
            raise


def _folder_of(package: Package) -> str:
    return cache.place("packages", package.key)


def _extract(copy: str, folder: str) -> None:
    if not zipfile.is_zipfile(copy):
        with open(copy, encoding="utf-8", errors="replace") as file:
            raise NotInstalled(file.read(1000).partition("\n")[2])
    with zipfile.ZipFile(copy) as zipped:
        for entry in zipped.infolist():
            os.chmod(zipped.extract(entry, folder), 0o755 if entry.external_attr >> 16 & 0o100 else 0o644)

"""Runs uv or pip with the machine's own settings for indexes."""

import hashlib
import importlib.util
import json
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Callable, Sequence
from typing import TypeVar

from .needs import Package, normalised, url_of

T = TypeVar("T")

_LONGEST_SECONDS = 3600
# An index that is out of reach should cost little, unless the machine's own variables say otherwise.
_IMPATIENCE = {"PIP_RETRIES": "1", "PIP_TIMEOUT": "15", "UV_HTTP_RETRIES": "1", "UV_HTTP_CONNECT_TIMEOUT": "10"}
_OVERRIDES = {"PIP_REQUIRE_VIRTUALENV": "0", "PIP_USER": "0", "PIP_DISABLE_PIP_VERSION_CHECK": "1", "NO_COLOR": "1"}
_PIP_SETTINGS = "PIP_INDEX_URL", "PIP_EXTRA_INDEX_URL", "PIP_NO_INDEX", "PIP_FIND_LINKS"
_PIP_FILES = "/etc/pip.conf", "~/.pip/pip.conf", "~/.config/pip/pip.conf", f"{sys.prefix}/pip.conf"
_NO_CONNECTION = re.compile(r"connection broken|error sending request|Failed to fetch")
_PLANNED_BY_UV = re.compile(r"^ \+ ([\w.-]+)(?:==(\S+))?(?: \(from (.+)\)| @ (\S+))?$", re.MULTILINE)


class NotInstalled(Exception):
    """Its text says why."""


class Installers:
    """Tries each installer in turn. Safe from any thread."""

    def __init__(self) -> None:
        uv = shutil.which("uv") or shutil.which("uv", path=os.path.dirname(sys.executable))
        pip = shutil.which("pip3") or shutil.which("pip")
        # Without a cache of its own, whose locks time out on network disks.
        self._commands = {"uv": [uv, "pip", "install", "--no-cache", "--python", sys.executable]} if uv else {}
        if importlib.util.find_spec("pip"):
            self._commands["pip"] = [sys.executable, "-P", "-m", "pip", "install", "--no-cache-dir", "--no-input"]
        elif pip:
            self._commands["pip"] = [pip, "--python", sys.executable, "install", "--no-cache-dir", "--no-input"]
        # uv does not read pip's settings, and would pass over the site's own index.
        if any(map(os.environ.get, _PIP_SETTINGS)) or any(os.path.exists(os.path.expanduser(f)) for f in _PIP_FILES):
            self._commands = dict(sorted(self._commands.items()))
        self._offline: dict[str, str] = {}

    def install(self, package: Package, folder: str) -> None:
        """That one alone, into `folder`."""
        wanted = f"{package.name} @ {package.url}" if package.url else f"{package.name}=={package.version}"

        def attempt(installer: str) -> None:
            shutil.rmtree(folder, ignore_errors=True)
            self._run(installer, ["--no-deps", "--no-compile", "--target", folder, "--", wanted])

        self._first_success(attempt)

    def plan(self, requirements: Sequence[str]) -> list[Package]:
        """What an installer would add to this environment or replace in it. Nothing is changed."""

        def attempt(installer: str) -> list[Package]:
            if installer == "uv":
                done = self._run("uv", ["--dry-run", "--break-system-packages", "--", *requirements])
                found = [(name, version, a or b) for name, version, a, b in _PLANNED_BY_UV.findall(done.stderr)]
            else:
                done = self._run("pip", ["--dry-run", "--quiet", "--report", "-", "--", *requirements])
                found = [
                    (i["metadata"]["name"], i["metadata"]["version"], url_of(i["download_info"]) * i["is_direct"])
                    for i in json.loads(done.stdout)["install"]
                ]
            return [
                Package(
                    normalised(name), version, url=url, digest=url and hashlib.sha256(url.encode()).hexdigest()[:16]
                )
                for name, version, url in found
            ]

        return self._first_success(attempt)

    def _first_success(self, attempt: Callable[[str], T]) -> T:
        reasons = []
        for installer in self._commands:
            try:
                return attempt(installer)
            except NotInstalled as error:
                reasons.append(f"{installer} said: {error}")
        raise NotInstalled("; ".join(reasons) or "there is neither uv nor pip")

    def _run(self, installer: str, words: list[str]) -> "subprocess.CompletedProcess[str]":
        if installer in self._offline:
            raise NotInstalled(self._offline[installer])
        try:
            done = subprocess.run(
                [*self._commands[installer], *words],
                env={**_IMPATIENCE, **os.environ, **_OVERRIDES},
                cwd=os.sep,  # Not where a project's own settings apply.
                stdin=subprocess.DEVNULL,
                capture_output=True,
                errors="replace",
                timeout=_LONGEST_SECONDS,
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            raise NotInstalled(str(error)) from None
        if not done.returncode:
            return done
        reason = " ".join(done.stderr.split())[-500:]
        if _NO_CONNECTION.search(done.stderr):
            reason = self._offline[installer] = f"no index is in reach ({reason[-200:]})"
        raise NotInstalled(reason)

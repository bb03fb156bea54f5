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
from typing import Any, TypeVar

from . import pip_settings
from .needs import Package, normalised, url_of

T = TypeVar("T")

_LONGEST_SECONDS = 3600
# An index that is out of reach should cost little, unless the machine's own variables say otherwise.
_IMPATIENCE = {"PIP_RETRIES": "1", "PIP_TIMEOUT": "15", "UV_HTTP_RETRIES": "1", "UV_HTTP_CONNECT_TIMEOUT": "10"}
_OVERRIDES = {"PIP_REQUIRE_VIRTUALENV": "0", "PIP_USER": "0", "PIP_DISABLE_PIP_VERSION_CHECK": "1", "NO_COLOR": "1"}
_NO_CONNECTION = re.compile(r"connection broken|error sending request|Failed to fetch")
_PLANNED_BY_UV = re.compile(r"^ \+ ([\w.-]+)(?:==(\S+))?(?: \(from (.+)\)| @ (\S+))?$", re.MULTILINE)


class NotInstalled(Exception):
    """Raised if a package could not be installed. Its text says why."""


class Installers:
    """The installers that this machine has, which are tried in turn until one succeeds. Any thread may use it."""

    def __init__(self) -> None:
        uv = shutil.which("uv") or shutil.which("uv", path=os.path.dirname(sys.executable))
        pip = shutil.which("pip3") or shutil.which("pip")
        # Without a cache of its own, whose locks time out on network disks.
        self._commands = {"uv": [uv, "pip", "install", "--no-cache", "--python", sys.executable]} if uv else {}
        if importlib.util.find_spec("pip"):
            self._commands["pip"] = [sys.executable, "-P", "-m", "pip", "install", "--no-cache-dir", "--no-input"]
        elif pip:
            self._commands["pip"] = [pip, "--python", sys.executable, "install", "--no-cache-dir", "--no-input"]
        settings = pip_settings.index_settings()
        self._variables = {**_IMPATIENCE, **pip_settings.variables_for_uv(settings), **os.environ, **_OVERRIDES}
        if named := os.environ.get("PIP_CONFIG_FILE"):
            self._variables["PIP_CONFIG_FILE"] = os.path.abspath(named)  # Installers run in another folder.
        if uv and "no-index" in settings:
            self._commands["uv"].append("--no-index")
        if settings or named:  # Then pip goes first, since uv has only a part of its settings.
            self._commands = dict(sorted(self._commands.items()))
        self._offline: dict[str, str] = {}

    def install(self, package: Package, folder: str, *, only_wheels: bool = False) -> None:
        """Install that one alone, into `folder`. With `only_wheels`, none of its code is run."""
        options = ["--only-binary", ":all:"] if only_wheels else []
        wanted = f"{package.name} @ {package.url}" if package.url else f"{package.name}=={package.version}"

        def attempt(installer: str) -> None:
            shutil.rmtree(folder, ignore_errors=True)
            self._run(installer, [*options, "--no-deps", "--no-compile", "--target", folder, "--", wanted])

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
                    (i["metadata"]["name"], i["metadata"]["version"], _direct_url(i))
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
                env=self._variables,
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


def _direct_url(planned: dict[str, Any]) -> str:
    """Return the URL of an item of pip's report, or empty text for a package from an index."""
    return url_of(planned["download_info"]) if planned["is_direct"] else ""

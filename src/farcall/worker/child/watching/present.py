"""Looks up what a fact is like now. A child does that as it records one, and the client or a worker to check it."""

import functools
import hashlib
import importlib.util
import os
import re
import shutil
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from ....protocol.facts import KINDS_OF_OUTPUT, KINDS_OF_PATH, WITH_WRITING, Kind
from ....system.file_states import PathState, has_same_stamp, is_file, names_in, rights_of, state_of, with_digest

# A worker that reads a larger file only for its digest would take too long. Such a file is known by its stamp alone.
MOST_READ_ON_A_WORKER = 256 << 20


def look_at(kind: int, name: str, recorded: Any, environ: Mapping[str, str]) -> Any:
    """Return the present state of a fact, to compare with the `recorded` one."""
    if kind == Kind.LISTED:
        return recorded[0], names_in(name, recorded[0])
    if kind == Kind.RIGHTS:
        rights = None if sys.platform == "win32" else rights_of(name)
        # Another fact tells that a file is missing.
        return recorded if rights is None else rights | recorded & WITH_WRITING
    if kind in KINDS_OF_PATH:
        return state_of(name)
    if kind == Kind.VARIABLE:
        return digest_of_variable(name, environ)
    if kind == Kind.PROGRAM:
        found = shutil.which(name, path=environ.get("PATH"))
        return found and os.path.realpath(found)
    if kind == Kind.SOUGHT:
        return presence_of(name)
    assert kind == Kind.PACKAGE
    return version_of(name)


def look_on_a_worker(facts: Sequence[tuple[int, str, Any]]) -> list[Any]:
    """Return the present states of facts that the client cannot see. This is run as a task."""
    states = []
    for kind, name, recorded in facts:
        state = look_at(kind, name, recorded, os.environ)
        if kind in (Kind.READ, Kind.ASKED, *KINDS_OF_OUTPUT) and not has_same_stamp(recorded, state):
            state = portable(name, state)
        states.append(state)
    return states


def portable(path: str, state: PathState) -> PathState:
    """Return a state that can also be compared with that of a copy."""
    return with_digest(path, state) if is_file(state) and state[0] <= MOST_READ_ON_A_WORKER else state


def digest_of_variable(name: str, environ: Mapping[str, str]) -> bytes:
    if name not in environ:
        return b""
    return hashlib.sha256(os.fsencode(f"{name}={environ[name]}")).digest()[:8]


def version_of(module: str) -> str:
    """Return the names and versions of the distributions that hold a top-level module, or nothing if none does.

    The module is given by its name if it is on `sys.path`, and else by its path.
    """
    site, name = os.path.split(module)
    for folder in [site] if site else sys.path:
        records = _records(folder)
        # Reading all records takes long, and most modules are named after their distribution.
        namesakes = [record for record in records if record.lower().startswith(f"{name.lower()}-")]
        for candidates in namesakes, records:
            if found := [_described(folder, record) for record in candidates if name in _modules_of(folder, record)]:
                return ", ".join(found)
    return ""


def presence_of(name: str) -> str:
    """Return the distributions that have a group of entry points, or else the name of a module if it can be found."""
    if name.startswith("["):
        found = ((folder, record) for folder in sys.path for record in _records(folder))
        return ", ".join(
            sorted({record.partition("-")[0] for folder, record in found if name in _groups_of(folder, record)})
        )
    try:
        spec = importlib.util.find_spec(name)
    except (ImportError, ValueError):
        return ""
    return name if spec and spec.origin else ""  # Any folder passes for a package that has no origin.


@functools.cache
def _groups_of(folder: str, record: str) -> list[str]:
    return re.findall(r"^\[.*\]", _read(folder, record, "entry_points.txt"), re.MULTILINE)


def _records(folder: str) -> list[str]:
    return _records_in(folder, os.stat(folder).st_mtime_ns) if os.path.isdir(folder) else []


@functools.lru_cache(64)
def _records_in(folder: str, changed: int) -> list[str]:
    return [name for name in names_in(folder) if name.endswith((".dist-info", ".egg-info"))]


@functools.cache
def _modules_of(folder: str, record: str) -> frozenset[str]:
    listed = _read(folder, record, "RECORD") or _read(folder, record, "top_level.txt")
    return frozenset(re.findall(r"^\w+", listed, re.MULTILINE))


def _described(folder: str, record: str) -> str:
    name, _, version = record.rpartition(".")[0].partition("-")
    described = f"{re.sub('[._]', '-', name).lower()} {version.partition('-')[0]}"
    # A package can change without getting a new version, so its source counts too. But a compiled one from an index
    # has other source on each platform, and a journal that moves between machines would be of no use.
    is_pure = "Root-Is-Purelib: true" in _read(folder, record, "WHEEL")
    is_own_build = _read(folder, record, "direct_url.json") and _read(folder, record, "INSTALLER").strip() != "conda"
    if is_pure or is_own_build:
        listed = re.findall(r"^(\w.*\.py),(sha[^,]*)?,", _read(folder, record, "RECORD"), re.MULTILINE)
        sources = sorted((path, digest or _read(folder, path)) for path, digest in listed)
        described += f" ({hashlib.sha256(repr(sources).encode()).hexdigest()[:8]})"
    return described


def _read(*path: str) -> str:
    try:
        with open(os.path.join(*path), errors="replace") as file:
            return file.read()
    except OSError:
        return ""

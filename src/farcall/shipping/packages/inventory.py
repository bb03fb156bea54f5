"""Lists the distributions that this process has, and reads their metadata.

Every child may ask, and `importlib.metadata` is slow to import, so the files are read directly. A distribution is known
here by the path of its metadata.
"""

import contextlib
import json
import os
import sys
from typing import Any

from .needs import Package, normalised


def metadata_in(folder: str) -> dict[str, str]:
    """Return the distributions in a folder: the path of each one's metadata, by its normalised name."""
    try:
        entries = sorted(os.listdir(folder or os.curdir))
    except OSError:
        return {}
    return {
        normalised(stem.partition("-")[0]): os.path.join(folder, stem + suffix)
        for stem, suffix in map(os.path.splitext, entries)
        if suffix in (".dist-info", ".egg-info")
    }


def installed() -> dict[str, str]:
    """Return `metadata_in` for all of `sys.path`, where the first of a name wins."""
    return {name: path for folder in reversed(sys.path) for name, path in metadata_in(folder).items()}


def version_at(metadata: str | None) -> str | None:
    if not metadata:
        return None
    for path in os.path.join(metadata, "METADATA"), os.path.join(metadata, "PKG-INFO"), metadata:
        with contextlib.suppress(OSError), open(path, encoding="utf-8", errors="replace") as lines:
            return next((line.partition(":")[2].strip() for line in lines if line.startswith("Version:")), None)
    return None


def is_build_of(version: str | None, wanted: str) -> bool:
    """Whether `==wanted` is met. By PEP 440, "2.5.1+rocm6.2" is a build of "2.5.1"."""
    return version is not None and wanted in (version, version.partition("+")[0])


def read_text(metadata: str, name: str) -> str:
    """One of the metadata's files, or "" if there is none."""
    try:
        with open(os.path.join(metadata, name), encoding="utf-8", errors="replace") as file:
            return file.read()
    except OSError:
        return ""


def is_from_conda(metadata: str) -> bool:
    return read_text(metadata, "INSTALLER").strip() == "conda"


def origin_at(metadata: str) -> dict[str, Any]:
    """What `direct_url.json` holds. An install from an index has none, and conda's names only where it was built."""
    try:
        origin = json.loads(read_text(metadata, "direct_url.json"))
    except ValueError:
        return {}
    return origin if isinstance(origin, dict) and not is_from_conda(metadata) else {}


def commit_at(metadata: str) -> str:
    return str(origin_at(metadata).get("vcs_info", {}).get("commit_id", ""))


def tags_at(metadata: str) -> list[str]:
    """The tags of the wheel that it was installed from, such as "py2.py3-none-any"."""
    lines = read_text(metadata, "WHEEL").splitlines()
    return [line.removeprefix("Tag:").strip() for line in lines if line.startswith("Tag:")]


def package_at(name: str, metadata: str | None) -> Package | None:
    """Return a distribution with just its version and its requirements, or None if it is not installed."""
    from importlib.metadata import Distribution

    version = version_at(metadata)
    return Package(name, version, Distribution.at(metadata).requires or ()) if metadata and version else None

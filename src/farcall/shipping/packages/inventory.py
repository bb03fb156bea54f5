"""The distributions that this process has. Every child may ask, and `importlib.metadata` is slow to import."""

import contextlib
import os
import sys

from .needs import Package, normalised


def metadata_in(folder: str) -> dict[str, str]:
    """Name -> the path of its metadata."""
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
    """The same for all of `sys.path`, where the first of a name wins."""
    return {name: path for folder in reversed(sys.path) for name, path in metadata_in(folder).items()}


def version_at(metadata: str | None) -> str | None:
    for path in (os.path.join(metadata, "METADATA"), os.path.join(metadata, "PKG-INFO"), metadata) if metadata else ():
        with contextlib.suppress(OSError), open(path, encoding="utf-8", errors="replace") as lines:
            return next((line.partition(":")[2].strip() for line in lines if line.startswith("Version:")), None)
    return None


def package_at(name: str, metadata: str | None) -> Package | None:
    """With its version and requirements."""
    from importlib.metadata import Distribution

    version = version_at(metadata)
    return Package(name, version, Distribution.at(metadata).requires or ()) if metadata and version else None

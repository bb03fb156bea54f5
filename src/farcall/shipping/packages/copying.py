"""Describes the client's installed distributions, and copies them for machines that reach no index."""

import csv
import hashlib
import inspect
import io
import json
import os
import urllib.parse
import zipfile
from importlib.metadata import Distribution
from pathlib import Path
from typing import IO, Any

import packaging
from packaging.tags import parse_tag

from . import inventory
from .needs import COPY, TOOLS, Package, url_of


def describe(name: str, metadata: str | None) -> Package | None:
    """None if it is not installed, or is an editable install, whose code travels as the user's own."""
    if not metadata or not (package := inventory.package_at(name, metadata)):
        return None
    read = Distribution.at(metadata).read_text
    by_conda = (read("INSTALLER") or "").strip() == "conda"
    origin = json.loads((not by_conda and read("direct_url.json")) or "{}")
    if origin.get("dir_info", {}).get("editable"):
        return None
    rows = _recorded(metadata)
    lines = (read("WHEEL") or "").splitlines()
    tags = sorted(str(tag) for line in lines if line.startswith("Tag:") for tag in parse_tag(line[4:].strip()))
    obstacle = ""
    if not rows or not tags:
        obstacle = "its installer left no list of its files"
    elif by_conda and not all(tag.endswith("-any") for tag in tags):
        obstacle = "it is a conda build, which needs conda's libraries"
    return package._replace(
        modules=_modules([row[0] for row in rows]) or (read("top_level.txt") or "").split(),
        digest=hashlib.sha256(repr(rows).encode()).hexdigest()[:16] if origin else "",
        url=_public_url(origin),
        tags=tags,
        obstacle=obstacle,
    )


def _public_url(origin: dict[str, Any]) -> str:
    """From `direct_url.json`. Empty for a file of the client's, and where a token may be part of it."""
    parts = urllib.parse.urlsplit(origin.get("url", ""))
    if not parts.hostname or parts.query or parts.password or parts.username not in (None, "git"):
        return ""
    return url_of(origin)


def _recorded(metadata: str) -> list[list[str]]:
    """The path and hash of each of its files, but for those outside `site-packages` and the installer's own."""
    rows = csv.reader((Distribution.at(metadata).read_text("RECORD") or "").splitlines())
    return sorted(
        row[:2]
        for row in rows
        if row and not row[0].startswith(("..", "/")) and "__pycache__/" not in row[0]
        if not row[0].endswith(".dist-info/direct_url.json")
    )


def _modules(files: list[str]) -> list[str]:
    """The outermost modules and regular packages. A namespace package belongs to nobody."""
    names = {
        ".".join([*path.split("/")[:-1], name]).removesuffix(".__init__")
        for path in files
        if (name := inspect.getmodulename(path))
    }
    found: list[str] = []
    for name in sorted(names):
        if not found or not name.startswith(f"{found[-1]}."):
            found.append(name)
    return found


def write_copy(name: str, file: IO[bytes]) -> None:
    """A zip of the distribution's files; or in its place, the text of why there is none."""
    start = file.write(COPY + name.encode() + b"\n")
    try:
        metadata = inventory.installed()[name]
        with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1, strict_timestamps=False) as zipped:
            for path, *_ in _recorded(metadata):
                zipped.write(os.path.join(os.path.dirname(metadata), path), path)
    except (OSError, KeyError) as error:
        file.seek(start)
        file.truncate()
        file.write(f"the client could not copy its files ({error})".encode(errors="replace"))
    file.flush()


def tools() -> bytes:
    """What `Rules` loads on a worker. Equal sources give equal bytes."""
    out, folder = io.BytesIO(), Path(packaging.__file__).parent
    with zipfile.ZipFile(out, "w") as zipped:
        for path in sorted(folder.glob("*.py")):
            zipped.writestr(zipfile.ZipInfo(f"packaging/{path.name}"), path.read_bytes(), zipfile.ZIP_DEFLATED, 1)
    return TOOLS + b"\n" + out.getvalue()

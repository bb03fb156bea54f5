"""Describes the client's installed distributions, and copies them for machines that reach no index."""

import contextlib
import inspect
import io
import os
import urllib.parse
import zipfile
from pathlib import Path
from typing import IO, Any

import packaging
from packaging.tags import parse_tag

from . import contents, inventory
from .needs import COPY, TOOLS, Package, url_of


def describe(name: str, metadata: str | None) -> Package | None:
    """Describe an installed distribution in full.

    Returns None if it is not installed, or is an editable install, whose code travels as the user's own.
    """
    if not metadata or not (package := inventory.package_at(name, metadata)):
        return None
    origin = inventory.origin_at(metadata)
    if origin.get("dir_info", {}).get("editable"):
        return None
    files = [file.path for file in contents.recorded_files(metadata)]
    tags = sorted(str(tag) for listed in inventory.tags_at(metadata) for tag in parse_tag(listed))
    obstacle = ""
    if not files or not tags:
        obstacle = "its installer left no list of its files"
    elif inventory.is_from_conda(metadata) and not all(tag.endswith("-any") for tag in tags):
        obstacle = "it is a conda build, which needs conda's libraries"
    digests = contents.as_now(metadata)
    return package._replace(
        modules=_modules(files) or inventory.read_text(metadata, "top_level.txt").split(),
        digest=digests.content if origin else "",
        url=_public_url(origin),
        tags=tags,
        obstacle=obstacle,
        content=digests.content,
        sources=digests.sources,
        commit=inventory.commit_at(metadata),
    )


def _public_url(origin: dict[str, Any]) -> str:
    """Return the URL in a `direct_url.json`; or empty text if it names a file of the client's, or may hold a token."""
    parts = urllib.parse.urlsplit(origin.get("url", ""))
    if not parts.hostname or parts.query or parts.password or parts.username not in (None, "git"):
        return ""
    return url_of(origin)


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
            for recorded in contents.recorded_files(metadata):
                with contextlib.suppress(FileNotFoundError):  # The client does without it too.
                    zipped.write(os.path.join(os.path.dirname(metadata), recorded.path), recorded.path)
    except (OSError, KeyError) as error:
        file.seek(start)
        file.truncate()
        file.write(f"the client could not copy its files ({error})".encode(errors="replace"))
    file.flush()


def tools() -> bytes:
    """Return a blob with the `packaging` library, which `Rules` loads on a worker. Equal sources give equal bytes."""
    out, folder = io.BytesIO(), Path(packaging.__file__).parent
    with zipfile.ZipFile(out, "w") as zipped:
        for path in sorted(folder.glob("*.py")):
            zipped.writestr(zipfile.ZipInfo(f"packaging/{path.name}"), path.read_bytes(), zipfile.ZIP_DEFLATED, 1)
    return TOOLS + b"\n" + out.getvalue()

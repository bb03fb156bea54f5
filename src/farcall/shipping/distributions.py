"""The metadata of editable installs, which many packages read on import to learn their own version."""

import importlib.metadata
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from ..packing.inspection.ownership import is_installed
from .packages.needs import normalised

_LOOKUP = re.compile(rb"""(?:version|metadata|distribution)\w*\(\s*["']([\w.-]+)["']""")


def editable_metadata(module: str, texts: Iterable[bytes]) -> dict[str, str]:
    """Name -> metadata, for the editable installs that these sources of `module` may look up."""
    found = {}
    for name in sorted({module, *(name.decode() for text in texts for name in _LOOKUP.findall(text))}):
        try:
            distribution = importlib.metadata.distribution(name)
        except importlib.metadata.PackageNotFoundError:
            continue
        is_editable = re.search(r'"editable":\s*true', distribution.read_text("direct_url.json") or "")
        if is_editable or not is_installed(f"{distribution.locate_file('')}/"):
            found[normalised(name)] = distribution.read_text("METADATA") or distribution.read_text("PKG-INFO") or ""
    return found


class _Sent(importlib.metadata.Distribution):
    """An editable install as `importlib.metadata` sees it on a worker: nothing but its metadata."""

    def __init__(self, text: str) -> None:
        self.text = text

    def read_text(self, filename: str) -> str | None:
        return self.text if filename == "METADATA" else None

    def locate_file(self, path: str | os.PathLike[str]) -> Any:
        return Path(path)


def matching(metadata: dict[str, str], name: str) -> Iterator[importlib.metadata.Distribution]:
    if normalised(name) in metadata:
        yield _Sent(metadata[normalised(name)])

"""Makes digests of an installed distribution's files, which tell two of one name and version apart."""

import base64
import csv
import hashlib
import os
from collections.abc import Callable
from typing import NamedTuple

from .inventory import read_text

_HASH = "sha256"


class RecordedFile(NamedTuple):
    """A row of a distribution's `RECORD`. The hash and the size may be empty."""

    path: str
    hash: str = ""
    size: str = ""


class FileDigests(NamedTuple):
    """Digests of all that a distribution has installed, and of its Python sources alone. Empty if not known."""

    content: str = ""
    sources: str = ""


def recorded_files(metadata: str) -> list[RecordedFile]:
    """The distribution's files, but for bytecode, those outside `site-packages`, and the note of its origin."""
    files = [RecordedFile(*row[:3]) for row in csv.reader(read_text(metadata, "RECORD").splitlines()) if row]
    return sorted(
        file
        for file in files
        if not file.path.startswith(("..", "/"))
        and "__pycache__/" not in file.path
        and not file.path.endswith(".dist-info/direct_url.json")
    )


def as_recorded(metadata: str) -> FileDigests:
    """The digests by the installer's own hashes, which takes one read."""
    return _digests(metadata, lambda file: file.hash)


def as_now(metadata: str) -> FileDigests:
    """The digests of the files as they are. Only those are read that have changed since the installer hashed them."""
    return _digests(metadata, _hasher_of_changes(metadata))


def has_edited_sources(metadata: str) -> bool:
    """Return whether someone has changed one of its Python files since the installer hashed it."""
    current_hash = _hasher_of_changes(metadata)
    sources = [file for file in recorded_files(metadata) if file.path.endswith(".py") and _is_content(file.path)]
    return any(file.hash.startswith(_HASH) and current_hash(file) != file.hash for file in sources)


def _hasher_of_changes(metadata: str) -> Callable[[RecordedFile], str]:
    record = os.path.join(metadata, "RECORD")
    installed_at = os.path.getmtime(record) if os.path.exists(record) else 0

    def current_hash(file: RecordedFile) -> str:
        path = os.path.join(os.path.dirname(metadata), file.path)
        try:
            status = os.stat(path)
            if file.hash.startswith(_HASH) and str(status.st_size) == file.size and status.st_mtime <= installed_at:
                return file.hash
            return _hash_of(path)
        except OSError:  # Images are often made smaller by deleting the tests of packages.
            return file.hash if file.hash.startswith(_HASH) else f"{_HASH}="

    return current_hash


def as_read(metadata: str) -> FileDigests:
    """The digests with every file read, for a distribution whose own word is not to be taken."""
    return _digests(metadata, lambda file: _hash_of(os.path.join(os.path.dirname(metadata), file.path)))


def _digests(metadata: str, hash_of: Callable[[RecordedFile], str]) -> FileDigests:
    hashes = {file.path: hash_of(file) for file in recorded_files(metadata) if _is_content(file.path)}
    if not all(value.startswith(_HASH) for value in hashes.values()):
        return FileDigests()
    sources = {path: value for path, value in hashes.items() if path.endswith(".py")}
    return FileDigests(*(hashlib.sha256(repr(each).encode()).hexdigest()[:32] for each in (hashes, sources)))


def _is_content(path: str) -> bool:
    """Return whether a file counts. Commands and most metadata do not, since they differ between installers."""
    top = path.partition("/")[0]
    if top.endswith(".dist-info"):
        return path == f"{top}/entry_points.txt"
    return top != "bin"


def _hash_of(path: str) -> str:
    with open(path, "rb") as file:
        digest = hashlib.file_digest(file, _HASH).digest()
    return f"{_HASH}={base64.urlsafe_b64encode(digest).decode().rstrip('=')}"

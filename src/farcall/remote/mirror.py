"""Mirrors the client's files on a host, under one folder and by their whole paths, so that relative paths hold."""

import contextlib
import glob
import hashlib
import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePath
from typing import Any

from ..system.files import atomic_write, publish, remove
from ..system.private import make_private_folder
from .channel import SshChannel

ROOT = "farcall-runs"


def mirrored(path: str) -> str:
    """Where a path of the client's is on the host, from the home there."""
    whole = PurePath(os.path.abspath(path))
    return "/".join(filter(None, [ROOT, whole.drive.strip(":\\").replace("\\", "/"), *whole.parts[1:]]))


def on_host(path: str) -> str:
    return os.path.normpath(os.path.join(os.path.expanduser("~"), os.path.expanduser(path)))


def digest_of(file: Any) -> str:
    with file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def make_root() -> None:
    make_private_folder(on_host(ROOT))


def update(script: str, files: Mapping[str, Any], folders: Sequence[str], channel: SshChannel) -> None:
    """On the host, bring the mirror up to date by asking for the files that differ.

    Each of `files` has its digest, whether it is executable, and the client's path.
    """
    listing = Path(on_host(f"{script}.sent"))
    earlier: dict[str, str] = {}
    with contextlib.suppress(OSError, ValueError):
        earlier = json.loads(listing.read_bytes())
    changed = [name for name, (digest, *_) in files.items() if not _holds(on_host(name), digest)]
    # Another script may need what this one no longer does, so only what the client has deleted goes.
    channel.say(changed=changed, unused={name: path for name, path in earlier.items() if name not in files})
    for name in channel.hear()["deleted"]:
        _remove(on_host(name))
        del earlier[name]
        with contextlib.suppress(OSError):  # An empty folder would still be a package.
            os.removedirs(os.path.dirname(on_host(name)))
    for folder in [*folders, *map(os.path.dirname, changed)]:
        os.makedirs(on_host(folder), exist_ok=True)
    for name in changed:
        _receive(on_host(name), channel)
    for name, (_, is_executable, _) in files.items():
        os.chmod(on_host(name), 0o700 if is_executable else 0o600)
    publish(str(listing), [json.dumps(earlier | {name: path for name, (*_, path) in files.items()}).encode()])


def _holds(path: str, digest: str) -> bool:
    return os.path.isfile(path) and digest_of(open(path, "rb")) == digest


def _receive(path: str, channel: SshChannel) -> None:
    folder = os.path.join(os.path.dirname(path), "")  # The file's own name may be too long to add to.
    try:
        with atomic_write(path, stem=folder) as draft, open(draft, "wb") as file:
            channel.receive_file(file)
            _remove_bytecode(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, path) from None


def _remove(path: str) -> None:
    remove(path)
    _remove_bytecode(path)


def _remove_bytecode(path: str) -> None:
    """Remove a source's bytecode, which Python would take for current after an edit of equal size within one second."""
    folder = os.path.join(os.path.dirname(path), "__pycache__")
    for stale in glob.glob(os.path.join(glob.escape(folder), f"{glob.escape(PurePath(path).stem)}.*.pyc")):
        remove(stale)
    with contextlib.suppress(OSError):
        os.rmdir(folder)

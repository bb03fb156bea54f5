"""Says where a client's files lie on a host: under one folder and by their whole paths, so that relative paths hold."""

import functools
import os
import posixpath
from pathlib import PurePath

from ..system.private import make_private_folder

ROOT = "farcall-runs"


def mirrored(path: str) -> str:
    """Where a path of the client's is on the host, from the home there."""
    whole = PurePath(os.path.abspath(path))
    return "/".join(filter(None, [ROOT, whole.drive.strip(":\\").replace("\\", "/"), *whole.parts[1:]]))


def original_of(name: str) -> str:
    """On the client, return the path that `mirrored` gave this name, if it is on the working folder's drive."""
    return os.path.abspath(posixpath.relpath(name, mirrored(os.curdir)))


def on_host(path: str) -> str:
    return os.path.normpath(os.path.join(os.path.expanduser("~"), os.path.expanduser(path)))


def real_place(name: str) -> str:
    """Return the host's path for what `mirrored` gave. A home is often behind a link, and journals have real paths."""
    return os.path.join(_real_root(), *name.split("/")[1:])


def name_of(path: str) -> str:
    """Return the name for which `real_place` gives this path."""
    return f"{ROOT}/{os.path.relpath(path, _real_root())}"


@functools.cache
def _real_root() -> str:
    return os.path.realpath(on_host(ROOT))


def make_root() -> None:
    make_private_folder(on_host(ROOT))

"""Describes an open shared library, and opens the same one elsewhere."""

import ctypes
import functools
import hashlib
import os
import sys
from collections.abc import Iterator
from typing import NamedTuple

from ...errors import PackError, UnpackError
from ...system.foreign_paths import is_from_windows
from .. import context, relocation
from ..inspection.ownership import is_installed
from . import loader
from .standins import BUILD_IT_THERE, this_worker

_PACKAGE_FOLDERS = ("site-packages", "dist-packages")


class Library(NamedTuple):
    """How a shared library travels: its path at the sender, its digest, and whether its symbols were global."""

    path: str
    # None for an installed library: any build of it will do, as with an installed package.
    digest: str | None
    is_global: bool


def describe(image: loader.Image, *, exact: bool = False) -> Library | None:
    """Describe a loaded library, or return None for the running program.

    `exact` asks for this very build of an installed library too.
    """
    if not image.path:
        return None
    digest = None
    if os.path.isabs(image.path) and (exact or not is_installed(image.path)):
        if _is_stale(image):
            raise PackError(
                f"the shared library {image.path} was deleted or replaced after it was loaded",
                "Keep the file in place, or restart this process so that it loads the new one.",
            )
        digest = _digest(image.path)
    context.needs_library(image.path)
    return Library(image.path, digest, _is_global(image.path))


def describe_handle(handle: int | None, name: str | None) -> Library | None:
    image = loader.image_of(handle, name) if handle else None
    if image is None:
        raise PackError(f"the shared library {name} has been closed", BUILD_IT_THERE)
    return describe(image)


def _within_packages(path: str) -> str | None:
    for folder in _PACKAGE_FOLDERS:
        _, found, rest = path.rpartition(os.sep + folder + os.sep)
        if found:
            return rest
    return None


def _is_stale(image: loader.Image) -> bool:
    mapping = loader.mapping_at(image.inside)
    return not os.path.exists(image.path) or bool(mapping and mapping.deleted)


def _is_global(path: str) -> bool:
    handle = loader.already_open(path)
    return handle is not None and any(
        (address := loader.symbol_address(handle, symbol))
        and address == loader.symbol_address(loader.program()._handle, symbol)
        for symbol in loader.exported_functions(path)[1]
    )


def _digest(path: str) -> str:
    status = os.stat(path)
    return _digest_of_version(path, status.st_ino, status.st_size, status.st_ctime_ns)


@functools.lru_cache(maxsize=256)
def _digest_of_version(path: str, *version: int) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _places(library: Library) -> Iterator[str]:
    yield from relocation.candidates(library.path)
    if rest := _within_packages(library.path):
        yield from filter(os.path.exists, (os.path.join(folder, rest) for folder in sys.path))
    yield os.path.basename(library.path)


@functools.cache
def reopen(library: Library | None) -> tuple[int, loader.Image]:
    """A handle for the library, which stays open for good."""
    if library is None:
        return loader.program()._handle, loader.Image("", 0, 0)
    if is_from_windows(library.path):
        raise UnpackError(
            f"the library {library.path} is one of Windows, and cannot run on {this_worker()}. {BUILD_IT_THERE}"
        )
    different, failures = "", []
    for place in _places(library):
        # Checked before opening where it can be, since opening a library runs its code.
        if library.digest and os.path.isabs(place) and os.path.isfile(place) and _digest(place) != library.digest:
            different = f"{place} is another build"
            continue
        try:
            handle = ctypes.CDLL(place, ctypes.RTLD_GLOBAL if library.is_global else ctypes.DEFAULT_MODE)._handle
        except OSError as error:
            failures.append(str(error))
            continue
        image = loader.image_of(handle, place) or loader.Image(place, 0, 0)
        if not library.digest or (not _is_stale(image) and _digest(image.path) == library.digest):
            return handle, image
        different = f"another build of {image.path} is loaded there"
    if different:
        raise UnpackError(f"the shared library {library.path} is different on {this_worker()}: {different}")
    raise UnpackError(f"the shared library {library.path} cannot be opened on {this_worker()}: {failures[0]}")

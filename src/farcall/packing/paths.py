"""Finds which folders a pickle names, and loads its paths in a moved project or on another operating system."""

import io
import os
import pathlib
import pickle
import pickletools
from collections.abc import Callable, Sequence
from typing import Any

from ..errors import UnpackError
from ..system.foreign_paths import from_windows
from .relocation import candidates

_FOREIGN = pathlib.PosixPath if os.name == "nt" else pathlib.WindowsPath


def names_folder(data: bytes, folder: str) -> bool:
    """Whether this pickle may hold `folder`, or something in it, as text or as a `Path`."""
    if os.fsencode(folder) in data:
        return True
    if b"pathlib" not in data:
        return False
    # Before Python 3.13 a path is stored as its parts, and a part that recurs is stored once.
    texts = {argument for _, argument, _ in pickletools.genops(data) if type(argument) is str}
    return texts.issuperset(pathlib.PurePath(folder).parts)


def load_moved(data: bytes, old_folder: str, new_folder: str) -> Any:
    """Load a pickle so that each `Path` in `old_folder` leads to the same place in `new_folder`."""

    def move(*parts: str) -> pathlib.Path:
        path = pathlib.Path(*parts)
        return pathlib.Path(new_folder, path.relative_to(old_folder)) if path.is_relative_to(old_folder) else path

    return load_with(type(pathlib.Path()), move, data, ())


def has_foreign_paths(data: Any) -> bool:
    return _FOREIGN.__name__.encode() in bytes(data)


def load_foreign(data: Any, buffers: Sequence[Any]) -> Any:
    """Load a pickle of another system. A relative path means the same here, and so does that of a sent file."""

    def translate(*parts: str) -> pathlib.PurePath:
        path = pathlib.PurePosixPath(*parts) if _FOREIGN is pathlib.PosixPath else pathlib.PureWindowsPath(*parts)
        if not path.anchor:
            return pathlib.Path(*path.parts)
        if _FOREIGN is pathlib.PosixPath:  # A worker's file, which the client can name but not open.
            return path
        if len(places := candidates(from_windows(str(path)))) > 1:
            return pathlib.Path(places[0])
        raise UnpackError(
            f"the path {path} is one of Windows, and means nothing on this worker. List it in Executor(files=...), "
            "or give the worker's own path as a string or a PurePosixPath."
        )

    return load_with(_FOREIGN, translate, data, buffers)


def load_with(cls: type, make: Callable[..., object], data: Any, buffers: Sequence[Any]) -> Any:
    class Unpickler(pickle.Unpickler):
        """Calls `make` wherever the pickle would make an instance of `cls`."""

        def find_class(self, module: str, name: str) -> Any:
            return make if (found := super().find_class(module, name)) is cls else found

    return Unpickler(io.BytesIO(data), buffers=buffers).load()

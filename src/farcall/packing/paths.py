"""Which folders a pickle names, and loading it after one has moved."""

import functools
import io
import os
import pathlib
import pickle
import pickletools
from typing import Any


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
    def move(cls: type[pathlib.Path], *parts: str) -> pathlib.Path:
        path = cls(*parts)
        return cls(new_folder, path.relative_to(old_folder)) if path.is_relative_to(old_folder) else path

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            found = super().find_class(module, name)
            return functools.partial(move, found) if found is type(pathlib.Path()) else found

    return Unpickler(io.BytesIO(data)).load()

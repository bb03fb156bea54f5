"""Which folders a pickle names."""

import os
import pathlib
import pickletools


def names_folder(data: bytes, folder: str) -> bool:
    """Whether this pickle may hold `folder`, or something in it, as text or as a `Path`."""
    if os.fsencode(folder) in data:
        return True
    if b"pathlib" not in data:
        return False
    # Before Python 3.13 a path is stored as its parts, and a part that recurs is stored once.
    texts = {argument for _, argument, _ in pickletools.genops(data) if type(argument) is str}
    return texts.issuperset(pathlib.PurePath(folder).parts)

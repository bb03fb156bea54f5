"""The files that values name as `pathlib.Path`, which a journal watches even when compiled code reads them."""

import os
import pathlib
import pickletools
from typing import Any

from ..errors import PackError
from .inspection.nature import ATOMS, is_resident
from .parts import pack
from .residents import PerWorker, Shared

_CODE_AND_RESIDENTS = (type(lambda: None), type, type(os), Shared, PerWorker)
_MOST_STEPS = 10_000


def may_hold_paths(data: Any) -> bool:
    """False if this pickle certainly has no `Path`. One of a subclass that is imported by name is not seen."""
    return b"pathlib" in data


def paths_in(obj: object, *, in_code: bool = False) -> list[str]:
    """The paths at any depth, as they are spelled. With `in_code`, also those that functions and classes use."""
    found: list[str] = []
    others = []
    parts: list[Any] = [obj]
    for step, part in enumerate(parts):
        cls = type(part)
        if cls in ATOMS:
            continue
        if issubclass(cls, pathlib.Path):
            found.append(str(part))
        elif step < _MOST_STEPS and cls in (tuple, list, dict) and len(parts) < _MOST_STEPS:
            parts += (*part, *part.values()) if cls is dict else part
        elif in_code or not is_resident(cls):
            others.append(part)
    if others:
        try:
            found += pack(others, leave_out=() if in_code else _CODE_AND_RESIDENTS).paths
        except PackError:  # What arrived cannot always go on, as a simulator's state that has run.
            found += [path for part in others for path in paths_in(part, in_code=in_code)] if others[1:] else []
    return list(dict.fromkeys(found))


def names_folder(data: bytes, folder: str) -> bool:
    """Whether this pickle may hold `folder`, or something in it, as text or as a `Path`."""
    if os.fsencode(folder) in data:
        return True
    if not may_hold_paths(data):
        return False
    # Before Python 3.13 a path is stored as its parts, and a part that recurs is stored once.
    texts = {argument for _, argument, _ in pickletools.genops(data) if type(argument) is str}
    return texts.issuperset(pathlib.PurePath(folder).parts)

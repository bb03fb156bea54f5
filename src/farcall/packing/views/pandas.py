"""The `ViewKind` of pandas' frames, series and indexes, which must be kept apart rather than together.

Two of them may hold one array, which pandas copies when either is written to. Its pickles drop the record of who else
holds the array, so each must arrive with its own.
"""

import functools
import gc
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from ..registry import has_users_rule
from .kinds import Sharing

_ARRAYS = np.ndarray, pd.api.extensions.ExtensionArray
# An index within a frame answers for itself.
_NOT_DATA = pd.Index, pd.api.extensions.ExtensionDtype
_ALWAYS_COPIES_ON_WRITE = int(pd.__version__.partition(".")[0]) >= 3


def covers(cls: type) -> bool:
    return True


def views_in(obj: object) -> Sequence[Any]:
    return ()


def private_parts(obj: object) -> Sequence[Any]:
    if not _ALWAYS_COPIES_ON_WRITE and pd.options.mode.copy_on_write is not True:
        return ()
    found, seen = [obj], {id(obj)}
    for holder in found:
        for part in gc.get_referents(holder):
            cls: Any = type(part)
            if _may_hold_data(cls) and id(part) not in seen:
                seen.add(id(part))
                found.append(part)
    return [part for part in found if isinstance(part, _ARRAYS)]


@functools.lru_cache(1024)
def _may_hold_data(cls: type) -> bool:
    if issubclass(cls, _NOT_DATA):
        return False
    return issubclass(cls, (list, tuple, dict, *_ARRAYS)) or str(cls.__module__).partition(".")[0] == "pandas"


def extent_of(view: object) -> None:
    return None


def reduce(obj: Any, sharing: Sharing | None) -> Any:
    if not sharing or not sharing.must_be_copied(obj) or has_users_rule(type(obj)):
        return NotImplemented
    recipe = obj.__reduce_ex__(5)
    if isinstance(obj, pd.Index) or len(recipe) < 3 or type(recipe[2]) is not dict or "_mgr" not in recipe[2]:
        return recipe
    return *recipe[:2], recipe[2] | {"_mgr": obj.copy()._mgr}, *recipe[3:]

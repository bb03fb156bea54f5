"""Numba wraps native data anew each time that it is read, so sharing and cycles are found by address."""

import weakref
from collections.abc import Callable
from typing import Any

from ...hooks.plain_pickle import deepcopy_reduced
from ...native.standins import same


class _Data:
    """Stands for the native data at one address. The pickler's memo keeps it alive, and so sends it once."""

    def __init__(self, obj: Any, reduce: Callable[[Any], Any]) -> None:
        self.obj, self.reduce = obj, reduce

    def __reduce__(self) -> Any:
        return self.reduce(self.obj)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return deepcopy_reduced(self, self.reduce(self.obj), memo)


_by_address: weakref.WeakValueDictionary[int, _Data] = weakref.WeakValueDictionary()


def reduce_shared(obj: Any, address: int, reduce: Callable[[Any], Any]) -> Any:
    return same, (_by_address.setdefault(address, _Data(obj, reduce)),)

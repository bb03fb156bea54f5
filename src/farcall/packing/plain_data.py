"""This module packs plain data: numbers, text and bytes, in lists, tuples, dicts and sets.

No rule applies to those, so their pickle is the one that `pack` makes. For a small value this is five times as quick.
"""

import pickle
import sys
import types
from typing import Any, NoReturn

from .context import number_checks
from .pickler import SAFE_RECURSION_LIMIT

# To clear the memo is much quicker than to replace it, until a large value has made its table large.
_KEEPS_MEMO = 1024


class _RefusingPickler(pickle.Pickler):
    """This pickler takes nothing but plain data."""

    def reducer_override(self, obj: object) -> NoReturn:
        raise pickle.PicklingError  # pickle asks about everything but plain data.


class PlainDataPickler:
    """This pickler takes one value after another, for one thread, until it meets one that is not small plain data."""

    def __init__(self, size_limit: int) -> None:
        self._pieces: list[bytes] = []
        self._size_limit = size_limit
        # Not a base class, whose instances' attributes would be several times slower to read.
        self._pickler: Any = _RefusingPickler(types.SimpleNamespace(write=self._pieces.append), 5)
        self._dump, self._clear_memo = self._pickler.dump, self._pickler.clear_memo

    def dumps(self, value: object) -> bytes | None:
        """Return the value's pickle, or None if it needs `pack`."""
        # Until a value is whole and forgotten, this has given up. So no exception leaves it half used.
        limit, self._size_limit = self._size_limit, 0
        if not limit or number_checks or sys.getrecursionlimit() > SAFE_RECURSION_LIMIT:
            return None
        try:
            self._dump(value)
        except Exception:
            pass
        else:
            if len(self._pieces) == 1 and (size := len(self._pieces[0])) < limit:
                if size < _KEEPS_MEMO:
                    self._clear_memo()
                else:
                    self._pickler.memo = {}
                data, self._size_limit = self._pieces.pop(), limit
                return data
        self._pickler.memo = {}
        self._pieces.clear()
        return None

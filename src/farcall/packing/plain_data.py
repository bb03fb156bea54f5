"""This module packs plain data: numbers, text and bytes, in lists, tuples, dicts and sets.

No rule applies to those, so their pickle is the one that `pack` makes. For a small value this is five times as quick.
"""

import pickle
import sys
import types
from typing import NoReturn

from .context import number_checks
from .pickler import SAFE_RECURSION_LIMIT


class PlainDataPickler(pickle.Pickler):
    """This pickler takes one value after another, for one thread, until it meets one that is not small plain data."""

    def __init__(self, size_limit: int) -> None:
        self._pieces: list[bytes] = []
        self._size_limit, self._has_given_up = size_limit, False
        super().__init__(types.SimpleNamespace(write=self._pieces.append), 5)

    def reducer_override(self, obj: object) -> NoReturn:
        raise pickle.PicklingError  # pickle asks about everything but plain data.

    def dumps(self, value: object) -> bytes | None:
        """Return the value's pickle, or None if it needs `pack`."""
        if self._has_given_up or number_checks or sys.getrecursionlimit() > SAFE_RECURSION_LIMIT:
            return None
        try:
            self.dump(value)
        except (pickle.PicklingError, RecursionError):
            pass
        else:
            if len(self._pieces) == 1 and len(self._pieces[0]) < self._size_limit:
                self.memo = {}
                return self._pieces.pop()
        self.memo, self._has_given_up = {}, True
        self._pieces.clear()
        return None

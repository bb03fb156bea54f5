"""This module packs plain data: numbers, text and bytes, in lists, tuples, dicts and sets.

No rule applies to those, so their pickle is the one that `pack` makes. For a small value this is five times as quick.
"""

import pickle
import sys
import types
from collections.abc import Callable
from typing import Any, NoReturn

from .context import number_checks
from .pickler import SAFE_RECURSION_LIMIT

# To clear the memo is much quicker than to replace it, until a large value has made its table large.
_KEEPS_MEMO = 1024


class _RefusingPickler(pickle.Pickler):
    """This pickler takes nothing but plain data."""

    def reducer_override(self, obj: object) -> NoReturn:
        raise pickle.PicklingError  # pickle asks about everything but plain data.


def plain_data_packer(size_limit: int) -> Callable[[object], bytes | None]:
    """Return a function, for one thread, that gives a value's pickle, or None if the value needs `pack`.

    After one that is not small plain data, it gives up on all. It runs for each row of an array, so it is a closure.
    """
    pieces: list[bytes] = []
    pickler: Any = _RefusingPickler(types.SimpleNamespace(write=pieces.append), 5)
    dump, clear_memo, recursion_limit = pickler.dump, pickler.clear_memo, sys.getrecursionlimit
    is_ready = size_limit > 0

    def dumps(value: object) -> bytes | None:
        nonlocal is_ready
        if not is_ready or number_checks or recursion_limit() > SAFE_RECURSION_LIMIT:
            return None
        is_ready = False  # Until this value is whole and forgotten, whatever is raised.
        try:
            dump(value)
        except Exception:
            pass
        else:
            data = pieces.pop()
            if not pieces and (size := len(data)) < size_limit:
                if size < _KEEPS_MEMO:
                    clear_memo()
                else:
                    pickler.memo = {}
                is_ready = True
                return data
        pickler.memo = {}
        pieces.clear()
        return None

    return dumps

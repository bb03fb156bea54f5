"""A slow pickler with a stack of its own, for when the C pickler has failed.

It asks the same reducers in the same order. It knows the way to each object, carries on past a problem,
and has no limit on depth but memory.
"""

import copyreg
import importlib
import itertools
import pickle
import struct
import types
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

from ...errors import PackError
from ..context import number_checks
from ..state import padded

whichmodule: Callable[[object, str], str] = vars(pickle)["whichmodule"]

_DEEPEST = 3_100_000
_MOST_REENTRIES = 1000
_NUMBERS = frozenset({int, float, bool, type(None)})
_INDEX = struct.Struct("<I").pack
_LENGTH = struct.Struct("<Q").pack
_NO_MORE = object()

# Each step writes its own opcodes, and yields the objects that are to be written in between.
Steps = Iterator[Any]


class Tracer:
    """Pickles one object in Python, and collects its problems and its large parts, each with the way to it.

    If it meets no problem, `data` is a valid pickle. So it also serves for objects that are nested too deeply for the C
    pickler.
    """

    def __init__(
        self,
        reduce: Callable[[Any], Any],
        in_band: Callable[[pickle.PickleBuffer], bool] | None = None,
        *,
        large: float = float("inf"),
    ) -> None:
        self.data = bytearray(pickle.PROTO + b"\x05")
        # Each comes with the chain of objects that leads to it.
        self.problems: list[tuple[list[Any], Exception]] = []
        self.large_parts: list[tuple[list[Any], int]] = []
        self._reduce, self._in_band, self._large = reduce, in_band, large
        self._memo: dict[int, tuple[bytes, object]] = {}
        self._reducing: Counter[int] = Counter()

    def trace(self, root: object, *, stop_at_first: bool = True) -> None:
        data, memo = self.data, self._memo
        chain, stack, starts = [root], [self._save(root)], [0]
        reported = 0
        while stack:
            try:
                if len(stack) > _DEEPEST:
                    raise _endless(chain[-1])
                child = next(stack[-1], _NO_MORE)
            except MemoryError:
                raise
            except Exception as error:
                self.problems.append((chain.copy(), error))
                if stop_at_first or len(stack) > _DEEPEST:
                    return
                memo[id(chain[-1])] = (pickle.NONE, chain[-1])
                child = _NO_MORE
            if child is _NO_MORE:
                size = len(data) - reported - starts.pop()
                if size >= self._large:
                    self.large_parts.append((chain.copy(), size))
                    reported += size
                del chain[-1], stack[-1]
            elif known := memo.get(id(child)):
                data += known[0]
            else:
                chain.append(child)
                stack.append(self._save(child))
                starts.append(len(data) - reported)
        data += pickle.STOP

    def _remember(self, obj: object) -> None:
        # The C pickler writes runs of numbers for us, and uses index 0 for them.
        index = _INDEX(len(self._memo) + 1)
        self.data += pickle.LONG_BINPUT + index
        self._memo[id(obj)] = (pickle.LONG_BINGET + index, obj)

    def _settle(self, obj: object) -> bool:
        """Remember what was just built, unless a cycle through its parts has built it already."""
        if known := self._memo.get(id(obj)):
            self.data += pickle.POP + known[0]
            return False
        self._remember(obj)
        return True

    def _save(self, obj: Any) -> Steps:
        cls, data = type(obj), self.data
        if cls in _NUMBERS:
            check_number(obj)
            data += pickle.dumps(obj, 3)[2:-1]
        elif cls is str:
            self._write_sized(pickle.BINUNICODE8, obj.encode("utf-8", "surrogatepass"), obj)
        elif cls is bytes or cls is bytearray:
            self._write_sized(pickle.BINBYTES8 if cls is bytes else pickle.BYTEARRAY8, obj, obj)
        elif cls is pickle.PickleBuffer:
            self._write_buffer(obj)
        elif (cls is list or cls is tuple) and len(obj) > 16 and _is_run_of_numbers(obj):
            data += pickle.dumps(obj, 3)[2:-1]
            self._remember(obj)
        elif cls is tuple or cls is frozenset:
            data += pickle.MARK
            yield from obj
            data += pickle.TUPLE if cls is tuple else pickle.FROZENSET
            self._settle(obj)
        elif cls is list or cls is set:
            data += pickle.EMPTY_LIST if cls is list else pickle.EMPTY_SET
            self._remember(obj)
            data += pickle.MARK
            yield from list(obj)
            data += pickle.APPENDS if cls is list else pickle.ADDITEMS
        elif cls is dict:
            data += pickle.EMPTY_DICT
            self._remember(obj)
            data += pickle.MARK
            yield from itertools.chain.from_iterable(list(obj.items()))
            data += pickle.SETITEMS
        else:
            yield from self._save_by_recipe(obj)

    def _write_sized(self, opcode: bytes, content: Any, obj: object) -> None:
        self.data += opcode + _LENGTH(len(content))
        self.data += content
        self._remember(obj)

    def _write_buffer(self, buffer: pickle.PickleBuffer) -> None:
        view = buffer.raw()
        if self._in_band is None or self._in_band(buffer):
            self._write_sized(pickle.BINBYTES8 if view.readonly else pickle.BYTEARRAY8, view, buffer)
        else:
            self.data += pickle.NEXT_BUFFER + (pickle.READONLY_BUFFER if view.readonly else b"")

    def _save_by_recipe(self, obj: Any) -> Steps:
        data = self.data
        recipe = self._recipe(obj)
        if isinstance(recipe, str):
            yield _module_of(obj, recipe)
            yield recipe
            data += pickle.STACK_GLOBAL
            self._remember(obj)
            return
        make, args, state, items, pairs, set_state = padded(recipe)
        self._reducing[id(obj)] += 1
        if self._reducing[id(obj)] > _MOST_REENTRIES:
            raise _endless(obj)
        special = getattr(make, "__name__", "")
        if special == "__newobj__":
            yield args[0]
            yield args[1:]
            data += pickle.NEWOBJ
        elif special == "__newobj_ex__":
            yield from args
            data += pickle.NEWOBJ_EX
        else:
            yield make
            yield args
            data += pickle.REDUCE
        self._reducing.pop(id(obj), None)
        if not self._settle(obj):
            return
        for item in items or ():
            yield item
            data += pickle.APPEND
        for key, value in pairs or ():
            yield key
            yield value
            data += pickle.SETITEM
        if state is not None and set_state is None:
            yield state
            data += pickle.BUILD
        elif state is not None:
            yield from (set_state, obj, state)
            data += pickle.TUPLE2 + pickle.REDUCE + pickle.POP

    def _recipe(self, obj: Any) -> str | tuple[Any, ...]:
        cls = type(obj)
        recipe = self._reduce(obj)
        if recipe is NotImplemented:
            if cls is types.FunctionType or cls is type:
                recipe = obj.__qualname__
            elif cls in copyreg.dispatch_table:
                recipe = copyreg.dispatch_table[cls](obj)
            else:
                recipe = obj.__qualname__ if issubclass(cls, type) else obj.__reduce_ex__(5)
        if isinstance(recipe, str):
            return recipe
        if not (
            isinstance(recipe, tuple) and 2 <= len(recipe) <= 6 and callable(recipe[0]) and isinstance(recipe[1], tuple)
        ):
            raise PackError(
                f"the rule or __reduce__ for {cls.__qualname__} returned something other than a recipe",
                "Return a callable and a tuple of its arguments: return rebuild, (obj.path,)",
            )
        return recipe


def check_number(obj: object) -> None:
    if type(obj) is int:
        for check in number_checks:
            check(obj)


def _is_run_of_numbers(items: Any) -> bool:
    return not number_checks and _NUMBERS.issuperset(map(type, items))


def _module_of(obj: object, name: str) -> str:
    module = whichmodule(obj, name)
    found: object = importlib.import_module(module)
    for part in name.split("."):
        found = getattr(found, part, None)
    if found is not obj:
        raise pickle.PicklingError(f"it pickles as the name {module}.{name}, which does not lead to it")
    return module


def _endless(obj: object) -> PackError:
    return PackError(
        f"taking this {type(obj).__qualname__} apart never ends: each recipe needs another like it",
        "Have __reduce__ return whatever refers back as state: return cls, (), state",
    )

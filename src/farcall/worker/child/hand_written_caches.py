"""Refuses a seeded task that fills a hand-written cache, such as a global dict, with random numbers.

Later tasks in that process would find them, so results would depend on how tasks were spread over workers. Unlike
`functools.lru_cache`, such a cache does not show the moment at which it is filled, and so cannot have a stream of its
own. The bytecode says which variables could be filled with draws, and a look after each task says whether one was.
"""

import dis
import functools
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from ...errors import FarcallError
from ...packing.inspection.usage import Chain, usage_of, usage_of_statements
from ...packing.randomness.libraries import library_of
from ...shipping.world.owners import closure_of, is_users_class, is_users_function, name_of, namespace_of, own_modules
from ...shipping.world.statements import Action, statements_of
from .seeding import Seeding


class _Variable(NamedTuple):
    """Names a global or closure variable of a function."""

    function: Any
    name: str

    def value(self) -> Any:
        return _variables_of(self.function).get(self.name)

    def put_back(self, value: Any, size: int) -> None:
        """Give it its former value, which had `size` entries if it is a dict."""
        if isinstance(value, dict):
            for key in list(value)[size:]:
                del value[key]
        if self.name in (names := self.function.__code__.co_freevars):
            self.function.__closure__[names.index(self.name)].cell_contents = value
        else:
            self.function.__globals__[self.name] = value


class HandWrittenCaches:
    """Finds the variables that the user's functions fill with random numbers, and refuses the tasks that fill them."""

    def __init__(self, seeding: Seeding) -> None:
        self._seeding = seeding
        self._module_count = 0
        self._in_modules: dict[str, list[_Variable]] = {}
        # The globals of the latest task's function, with the caches that were found there.
        self._in_script: tuple[object, list[_Variable]] = None, []

    def guard(self, call: Callable[..., Any], function: Any) -> Callable[..., Any]:
        """Return what to use in place of `call`, which runs a seeded task's function. Mostly there is no such cache."""
        if len(sys.modules) != self._module_count:
            self._module_count = len(sys.modules)
            for module in set(own_modules()) - self._in_modules.keys():
                self._in_modules[module] = _caches_among(list(vars(sys.modules[module]).values()))
        inner = function.func if type(function) is functools.partial else function
        space = getattr(inner, "__globals__", None) if type(inner) is types.FunctionType else None
        if space is not self._in_script[0]:
            is_a_modules = not space or namespace_of(sys.modules.get(space.get("__name__"))) is space
            self._in_script = space, [] if not space or is_a_modules else _caches_among([inner, *space.values()])
        caches = [*self._in_script[1], *(cache for found in self._in_modules.values() for cache in found)]
        return functools.partial(self._call, call, caches) if caches else call

    def end_batch(self) -> None:
        """Let go of the latest function's globals, which must not outlive it."""
        self._in_script = None, []

    def _call(self, function: Callable[..., Any], caches: list[_Variable], /, *args: Any, **keywords: Any) -> Any:
        positions = self._seeding.positions()
        before = [(cache, value, _size(value)) for cache in caches if _may_be_filled(value := cache.value())]
        result = function(*args, **keywords)
        filled = [(cache, value, size) for cache, value, size in before if _is_filled(cache.value(), value, size)]
        if not filled or positions == self._seeding.positions():
            return result
        for cache, value, size in filled:
            cache.put_back(value, size)
        filler, name = filled[0][0]
        raise FarcallError(
            f"{filler.__qualname__} keeps random numbers in {filler.__module__}.{name}, so each worker would have "
            "others.\nUse functools.cache or farcall.per_worker, which draw the same on every worker, or fill it in "
            "the script."
        )


def _may_be_filled(value: object) -> bool:
    return value is None or isinstance(value, dict)


def _size(value: object) -> int:
    return len(value) if isinstance(value, dict) else 0


def _is_filled(now: object, before: object, size: int) -> bool:
    return now is not before or _size(now) > size


def _caches_among(values: list[Any]) -> list[_Variable]:
    """Return the variables that these functions, and the methods of these classes, fill with random numbers."""
    members = [
        each for cls in values if issubclass(type(cls), type) and is_users_class(cls) for each in vars(cls).values()
    ]
    found = []
    for function in filter(is_users_function, [*values, *members]):
        code, variables = function.__code__, _variables_of(function)
        for name in (*code.co_names, *code.co_freevars):
            span = _filling(code, name) if name in variables and _may_be_filled(variables[name]) else None
            if span and _draws(function, usage_of_statements(code, *span).chains, seen={function}):
                found.append(_Variable(function, name))
    return found


@functools.lru_cache(maxsize=4096)
def _filling(code: types.CodeType, name: str) -> tuple[int, int] | None:
    """Return the offsets from where the code first reads a variable to where it last stores in it, if it does both."""
    steps = list(dis.get_instructions(code))
    reads = [step.offset for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_DEREF") and step.argval == name]
    stores = [step.offset for step in steps if step.opname in ("STORE_GLOBAL", "STORE_DEREF") and step.argval == name]
    for statement in statements_of(code):
        if statement.names == (name,) and statement.action in (Action.SET_ITEM, Action.CHANGE):
            stores.append(statement.offset)
        elif statement.names == (name, "setdefault"):  # Its arguments come after it, on the same line.
            line = [each for start, end, each in code.co_lines() if start <= statement.offset < end]
            stores += [end for _, end, each in code.co_lines() if each in line]
    return (min(reads), max(stores)) if reads and stores else None


def _draws(function: Any, chains: tuple[Chain, ...], seen: set[object]) -> bool:
    """Return whether these expressions in a function name a process-wide generator, also through the user's others."""
    for callee in _named_by(function, chains):
        owner = getattr(callee, "__self__", None) if callable(callee) else None
        if (library := library_of(owner)) and library.is_process_wide(owner):
            return True
        if type(callee) is types.BuiltinFunctionType and callee.__module__ == "torch" and "rand" in callee.__name__:
            return True
        if is_users_function(callee) and callee not in seen:
            seen.add(callee)
            if _draws(callee, usage_of(callee.__code__).chains, seen):
                return True
    return False


def _named_by(function: Any, chains: tuple[Chain, ...]) -> Iterator[Any]:
    variables = _variables_of(function)
    for chain in chains:
        found = sys.modules.get(chain.start) if chain.is_import else variables.get(chain.start)
        for attribute in chain.attributes:
            if name_of(found) == "numpy" and attribute == "random":  # NumPy imports it at its first use.
                found = getattr(found, attribute)
            elif namespace_of(found):
                found = namespace_of(found).get(attribute)
        if type(found).__name__ in ("function", "method", "builtin_function_or_method"):
            yield found


def _variables_of(function: Any) -> dict[str, Any]:
    variables: dict[str, Any] = function.__globals__
    return variables | closure_of(function) if function.__closure__ else variables

"""Notes the values that Numba freezes into the user's functions when it compiles them.

Compiled code keeps those values whatever happens to the variables later, and each process compiles for itself. So a
function that the script compiled before a change would give another answer on a worker, and one that a worker compiled
before it is out of date. This file has all that the script's world needs of Numba's private parts.
"""

import functools
import sys
import types
import weakref
from collections.abc import Iterator
from typing import Any

from ...errors import PackError
from ...packing.inspection.usage import usage_of
from .owners import SCRIPT_NAMES, is_own_module, is_users_function, library_of, name_of, namespace_of, own_modules

# For each compilation of a function: what it froze, by the expression that leads there, such as "config.SCALE".
_compilations: weakref.WeakKeyDictionary[Any, list[dict[str, object]]] = weakref.WeakKeyDictionary()


def watch() -> None:
    """Note every compilation from now on. A function that is compiled already is taken to have today's values."""
    compiler: Any = sys.modules["numba.core.compiler"].CompilerBase
    compile_function = compiler.compile_extra

    @functools.wraps(compile_function)
    def compile_extra(self: Any, function: Any) -> Any:
        result = compile_function(self, function)
        if not getattr(result, "objectmode", False) and not _is_within_an_import():
            _note(function)
        return result

    compiler.compile_extra = compile_extra
    for module in ("__main__", *own_modules()):
        for value in list(namespace_of(sys.modules.get(module)).values()):
            # One that can compile no more was compiled where it was defined.
            if library_of(str(type(value).__module__)) == "numba" and getattr(value, "_can_compile", False):
                _note(value.py_func if value.overloads else None)


def refuse_if_out_of_date(function: types.FunctionType) -> None:
    """Raise PackError if a worker's compilation of the function would differ from this process's."""
    if name := next(_changed(function), None):
        raise PackError(
            f"{name} was changed after Numba compiled {function.__name__}. The script's function still uses the old "
            "value, and a worker's would use the new one",
            f"Pass {name} as an argument, or set it before the first call of {function.__name__}.",
            f"{function.__module__}.{function.__qualname__}",
        )


def is_any_out_of_date() -> bool:
    """Return whether this process has compiled a function with a value that has changed since."""
    return any(any(_changed(function)) for function in list(_compilations))


def _changed(function: types.FunctionType) -> Iterator[str]:
    """A function that travels by value takes along what it froze of its own globals, so only modules count for it."""
    if compilations := _compilations.get(function):
        now = {name: mark for name, mark in _values(function).items() if "." in name or _is_a_modules(function)}
        yield from (name for frozen in compilations for name in now if name in frozen and frozen[name] != now[name])


def _note(function: Any) -> None:
    if is_users_function(function):
        _compilations.setdefault(function, []).append(_values(function))


def _values(function: types.FunctionType) -> dict[str, object]:
    """Return a mark of each value that the function names, itself or through a plain function that is compiled in."""
    from ...packing.rules.numba.captures import captured, mark_with_content  # Slow to import.

    marks, functions = {}, [function]
    for each in functions:
        variables = captured(each)
        for chain in usage_of(each.__code__).chains:
            if chain.start not in variables:
                continue
            name, value = chain.start, variables[chain.start]
            for attribute in chain.attributes:
                if is_own_module(name_of(value)):
                    name, value = f"{name_of(value)}.{attribute}", namespace_of(value).get(attribute)
            marks[name if each is function or "." in name else f"{name} of {each.__name__}"] = mark_with_content(value)
            if is_users_function(value) and value not in functions:
                functions.append(value)
    return marks


def _is_a_modules(function: types.FunctionType) -> bool:
    module = str(function.__globals__.get("__name__"))
    return is_own_module(module) and namespace_of(sys.modules[module]) is function.__globals__


def _is_within_an_import() -> bool:
    """A worker's import of a module finds what the script's found, so both compile the same there."""
    frame: types.FrameType | None = sys._getframe()
    while frame:
        name = str(frame.f_globals.get("__name__"))
        if frame.f_code.co_name == "<module>" and name not in SCRIPT_NAMES and is_own_module(name):
            return True
        frame = frame.f_back
    return False

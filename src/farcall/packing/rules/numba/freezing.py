"""Reads from Numba's intermediate code which values it froze into a function, where those differ from today's.

A copy is compiled with the frozen values put back for the moment. Where that cannot be done, the function is refused.
"""

import builtins
import contextlib
import re
import types
from collections.abc import Iterable, Iterator
from typing import Any

import numpy
from numba.core import ir
from numba.core.typing.templates import builtin_registry

from ....errors import PackError
from ...inspection.nature import global_names, nested_code
from .captures import LARGEST_FROZEN_ARRAY, captured, mark, python_functions, reachable

_MISSING = object()


def statements_in(blocks: Iterable[Any]) -> Iterator[Any]:
    for block in blocks:
        for statement in block.body:
            yield statement
            if type(statement).__name__ == "Parfor":
                yield from statements_in([statement.init_block, *statement.loop_body.values()])


def statements_of(result: Any) -> list[Any]:
    """Empty in object mode, which freezes nothing, and for a result from the disk cache, which kept none."""
    if result.objectmode or not hasattr(result.type_annotation, "blocks"):
        return []
    # What a parallel loop need not repeat has been moved out of it, and is in no block.
    loops = getattr(result.metadata.get("parfor_diagnostics"), "hoist_info", {}).values()
    hoisted = [statement for loop in loops for statement in loop.get("hoisted", ())]
    return [*statements_in(result.type_annotation.blocks.values()), *hoisted]


def frozen_values(function: Any, statements: list[Any]) -> dict[str, Any]:
    """The captured names rebound since `function` became these statements, with the values that they froze."""
    code, today, frozen = function.__code__, captured(function), {}
    names = {*global_names(code), *code.co_freevars}
    # The statements also hold the bodies of other functions that were inlined.
    lines = {line for part in nested_code(code) for _, _, line in part.co_lines()}
    for statement in statements:
        read: Any = statement.value if isinstance(statement, ir.Assign) else None
        if not isinstance(read, ir.Global | ir.FreeVar) or read.name not in names:
            continue
        if read.loc.filename != code.co_filename or read.loc.line not in lines or _is_compilers_own(read.value):
            continue
        if mark(read.value) != mark(today.get(read.name, getattr(builtins, read.name, _MISSING))):
            frozen[read.name] = read.value
    return frozen


def _is_compilers_own(value: Any) -> bool:
    """The compiler's passes put helpers of their own under names such as `range` and `np`."""
    if value is ir.UNDEFINED or isinstance(value, types.ModuleType):
        return True
    home = str(getattr(value, "__module__", None)).partition(".")[0]
    return home in ("builtins", "numba") and isinstance(value, type | types.FunctionType | types.BuiltinFunctionType)


def refuse_changed_helpers(function: Any, statements: list[Any]) -> None:
    """An inlined or `register_jitable` function has no compilation of its own that could be replayed."""
    for helper in reachable([function])[1:]:
        if not isinstance(helper, types.FunctionType) or not python_functions(helper):
            continue
        if helper.__code__ is function.__code__:
            continue
        for each in statements, *_overloaded_statements(helper):
            for name in frozen_values(helper, each):
                raise PackError(
                    f"{name} was changed after {helper.__name__} was compiled into {function.__name__}, "
                    "which still uses the old value, while a copy would use the new one",
                    f"Pass {name} as an argument, or define both functions again.",
                )


def _overloaded_statements(function: Any) -> Iterator[list[Any]]:
    for known, kind in builtin_registry.globals:
        if known is not function:
            continue
        for template in getattr(kind, "templates", ()):
            for dispatcher, _ in getattr(template, "_impl_cache", {}).values():
                for result in getattr(dispatcher, "overloads", {}).values():
                    yield statements_of(result)


def refuse_changed_arrays(function: Any, library: Any, frozen: dict[str, Any]) -> None:
    values = {**captured(function), **frozen}
    arrays = {
        name: array
        for name, value in values.items()
        for array in (value if isinstance(value, tuple) else [value])
        if isinstance(array, numpy.ndarray) and array.flags.forc and array.nbytes <= LARGEST_FROZEN_ARRAY
    }
    if not arrays:
        return
    known = {each.tobytes("A") for each in reachable(values.values()) if isinstance(each, numpy.ndarray)}
    constants = _array_constants(library)
    for name, array in arrays.items():
        if array.tobytes("A") not in constants and any(len(c) == array.nbytes for c in constants - known):
            raise PackError(
                f"the array {name} was changed after {function.__name__} was compiled. "
                "The compiled function still uses the old values, and a copy would use the new ones",
                f"Pass {name} as an argument, or define {function.__name__} again.",
            )


def _array_constants(library: Any) -> set[bytes]:
    if not hasattr(library, "_farcall_constants"):
        found = set()
        for variable in library._final_module.global_variables:
            match = re.search(r'\[(\d+) x i8\] (?:zeroinitializer|c"([^"]*)")', str(variable))
            if match and variable.name.startswith(".const.array.data"):
                found.add(bytes(int(match[1])) if match[2] is None else _unescape(match[2]))
        library._farcall_constants = found
    constants: set[bytes] = library._farcall_constants
    return constants


def _unescape(text: str) -> bytes:
    return re.sub(rb"\\(\\|[0-9A-F]{2})", lambda m: m[1] if m[1] == b"\\" else bytes([int(m[1], 16)]), text.encode())


def _assign(function: Any, values: dict[str, Any]) -> None:
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    for name, value in values.items():
        if name in cells:
            cells[name].cell_contents = None if value is _MISSING else value
        elif value is _MISSING:
            function.__globals__.pop(name, None)
        else:
            function.__globals__[name] = value


@contextlib.contextmanager
def as_it_was(function: Any, frozen: dict[str, Any]) -> Iterator[None]:
    today = captured(function)
    _assign(function, frozen)
    try:
        yield
    finally:
        _assign(function, {name: today.get(name, _MISSING) for name in frozen})

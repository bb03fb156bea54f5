"""What a compiled function takes from its globals and closure: today, and when Numba froze those values."""

import builtins
import contextlib
import ctypes
import hashlib
import re
import types
from collections.abc import Iterable, Iterator
from typing import Any

import numpy
from numba.core import ir

from ....errors import PackError
from ...nature import global_names

_MISSING = object()
_SCALARS = (bool, int, float, complex, str, bytes, type(None), numpy.generic)
# Numba copies a contiguous array up to this size into the machine code, and reads any other in place.
_LARGEST_FROZEN_ARRAY = 10**6


def python_functions(obj: Any) -> list[Any]:
    """The Python functions behind a compiled object, or the function itself."""
    if isinstance(obj, types.FunctionType):
        return [] if str(obj.__module__).startswith(("numpy", "numba.np", "scipy")) else [obj]
    if not type(obj).__module__.startswith("numba."):
        return []
    if class_type := getattr(obj, "class_type", None):
        accessors = (each for pair in class_type.jit_props.values() for each in pair.values())
        members = (*class_type.jit_methods.values(), *class_type.jit_static_methods.values(), *accessors)
        return [member.py_func for member in members]
    inner = getattr(obj, "_dispatcher", obj)
    function = getattr(inner, "py_func", None) or getattr(inner, "_pyfunc", None)
    return [function] if isinstance(function, types.FunctionType) else []


def captured(function: Any) -> dict[str, Any]:
    code, namespace = function.__code__, function.__globals__
    values = {name: namespace[name] for name in global_names(code) if name in namespace}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):
            values[name] = cell.cell_contents
    return values


def reachable(roots: Iterable[Any]) -> list[Any]:
    """The roots and all that the compiler would take in with them, in a fixed order."""
    found = list(roots)
    seen = set(map(id, found))
    for obj in found:
        parts = obj if isinstance(obj, tuple) else python_functions(obj)
        if isinstance(obj, types.FunctionType) and parts:
            parts = list(captured(obj).values())
        for part in parts:
            if id(part) not in seen:
                seen.add(id(part))
                found.append(part)
    return found


def snapshot(obj: Any) -> list[Any]:
    """Equal for as long as compiling `obj` afresh would give the same code."""
    marks: list[Any] = []
    for part in reachable([obj]):
        if isinstance(part, types.FunctionType):
            marks.append((part.__code__, [(name, _mark(value)) for name, value in captured(part).items()]))
        elif isinstance(part, numpy.ndarray) and not part.dtype.hasobject:
            marks.append(
                (part.shape, part.dtype, hashlib.sha1(numpy.ascontiguousarray(part).view("u1")).digest())
            )
        elif isinstance(part, ctypes._CFuncPtr):  # type: ignore[attr-defined]
            marks.append((bytes(part), part.argtypes, part.restype))
    return marks


class _Identical:
    def __init__(self, value: object) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identical) and other.value is self.value


def _mark(value: Any) -> Any:
    if isinstance(value, tuple):
        return type(value), [_mark(item) for item in value]
    if isinstance(value, numpy.generic):
        return value.dtype, value.tobytes()
    return (type(value), repr(value)) if isinstance(value, _SCALARS) else _Identical(value)


def _statements(blocks: Iterable[Any]) -> Iterator[Any]:
    for block in blocks:
        for statement in block.body:
            yield statement
            if hasattr(statement, "loop_body"):
                yield from _statements([statement.init_block, *statement.loop_body.values()])


def frozen_values(function: Any, result: Any) -> dict[str, Any]:
    """The captured names rebound since `result` was compiled, with the values that it froze."""
    code, today, frozen = function.__code__, captured(function), {}
    names = {*global_names(code), *code.co_freevars}
    blocks = {} if result.objectmode else getattr(result.type_annotation, "blocks", {})
    for statement in _statements(blocks.values()):
        read = getattr(statement, "value", None)
        if (
            not isinstance(read, ir.Global | ir.FreeVar)
            or read.name not in names
            or read.value is ir.UNDEFINED
        ):
            continue
        if (
            isinstance(read, ir.FreeVar) != (read.name in code.co_freevars)
            or read.loc.filename != code.co_filename
        ):
            continue
        now = today.get(read.name, getattr(builtins, read.name, _MISSING))
        # The compiler's passes put helpers of their own under names such as `range` and `np`.
        is_helper = (
            callable(read.value)
            and not hasattr(read.value, "py_func")
            and not hasattr(read.value, "argtypes")
        )
        if _mark(read.value) != _mark(now) and not is_helper and not isinstance(read.value, types.ModuleType):
            frozen[read.name] = read.value
    return frozen


def refuse_changed_arrays(function: Any, library: Any, frozen: dict[str, Any]) -> None:
    values = {**captured(function), **frozen}
    arrays = {
        name: array
        for name, value in values.items()
        for array in (value if isinstance(value, tuple) else [value])
        if isinstance(array, numpy.ndarray) and array.flags.forc and array.nbytes <= _LARGEST_FROZEN_ARRAY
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
    return re.sub(
        rb"\\(\\|[0-9A-F]{2})", lambda m: m[1] if m[1] == b"\\" else bytes([int(m[1], 16)]), text.encode()
    )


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

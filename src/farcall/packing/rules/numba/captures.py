"""Finds what a compiled function takes from its globals and closure, and makes marks that show when that changes."""

import contextlib
import ctypes
import hashlib
import types
from collections.abc import Iterable
from typing import Any

import numpy

from ....errors import PackError
from ...inspection.nature import global_names

_SCALARS = (bool, int, float, complex, str, bytes, type(None), numpy.generic)
# Numba copies a contiguous array up to this size into the machine code, and reads any other in place.
LARGEST_FROZEN_ARRAY = 10**6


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
    if type(obj).__name__ == "StencilFunc":
        return [obj.kernel_ir.func_id.func]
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
            marks.append((part.__code__, [(name, mark(value)) for name, value in captured(part).items()]))
        elif isinstance(part, numpy.ndarray) and not part.dtype.hasobject:
            marks.append((part.shape, part.dtype, hashlib.sha1(numpy.ascontiguousarray(part).view("u1")).digest()))
        elif isinstance(part, ctypes._CFuncPtr):  # type: ignore[attr-defined]
            marks.append((bytes(part), part.argtypes, part.restype))
    return marks


class _Identical:
    """Wraps a value so that it is equal only to a wrapper of that very object."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identical) and other.value is self.value


def mark(value: Any) -> Any:
    if isinstance(value, tuple):
        return type(value), [mark(item) for item in value]
    if isinstance(value, numpy.generic):
        return value.dtype, value.tobytes()
    return (type(value), repr(value)) if isinstance(value, _SCALARS) else _Identical(value)


def mark_with_content(value: Any) -> Any:
    """As `mark`, with the items of each array that Numba would copy into the machine code."""
    if isinstance(value, tuple):
        return type(value), [mark_with_content(item) for item in value]
    if isinstance(value, numpy.ndarray) and value.flags.forc and value.nbytes <= LARGEST_FROZEN_ARRAY:
        return value.shape, value.dtype, hashlib.sha1(value.tobytes("A")).digest()
    return mark(value)


def refuse_function_values(kind: Any, holder: str) -> None:
    if "FunctionType[" in kind.name:
        raise PackError(
            f"{holder} holds first-class functions, which may have been freed and so cannot be read",
            "Send the functions themselves, as a tuple, and put them in place in the task.",
        )

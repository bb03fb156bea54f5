"""Compiled objects may form cycles, so each is built on an empty function that is filled later."""

import contextlib
import sys
import threading
import types
import weakref
from collections.abc import Callable
from typing import Any

from numba import extending
from numba.core.compiler_lock import global_compiler_lock
from numba.core.typing import cffi_utils
from numba.core.typing.templates import builtin_registry

from ... import context
from ...context import Incidental
from ...hooks import foreign
from ...inspection import ownership
from ...native import naming, tokens
from ...native.standins import CallOnArrival
from . import captures

_MODULE_KEYS = ("__name__", "__package__", "__file__", "__path__")

# Each function that is still empty, and the compilations that wait for it.
_empty: weakref.WeakKeyDictionary[Any, list[tuple[Any, Callable[[], None]]]] = weakref.WeakKeyDictionary()
_states: dict[int, Any] = {}
_first_states: dict[int, Any] = {}
_snapshot_lock = threading.Lock()


# What fills the shells, the overloads to register, and the cffi modules to register.
Filling = tuple[list[Any], list[tuple[Any, Any, dict[str, Any]]], list[Any]]


def elsewhere(obj: Any, function: Any, *, numba_pickles_it: bool) -> Any:
    """The reduction of an object that need not or cannot be taken apart here, or else None."""
    module, name = function.__module__, function.__qualname__
    if naming.has_name(obj, module, name):
        # install() ships no module, and Numba's own pickling does not need the user's on the worker.
        path = getattr(function, "__code__", None) and function.__code__.co_filename
        if foreign.current.kind == "farcall" or not numba_pickles_it or ownership.is_installed(path or ""):
            return naming.by_name(module, name)
    return foreign.sealed(obj) if foreign.current.kind == "pickle" else None


def token_of(obj: Any, *settings: Any) -> Any:
    """Changes with what `obj` captures, so that a worker does not go on using an older compilation."""
    state = captures.snapshot(obj), settings
    with _snapshot_lock:
        if id(obj) not in _states:
            weakref.finalize(obj, _states.pop, id(obj), None).atexit = False
        elif _states[id(obj)] != state:
            tokens.renew(obj)
        _states[id(obj)] = state
        return tokens.token_of(obj)


def numba_sends_it_right(obj: Any, function: Any) -> bool:
    """Whether Numba's own pickling, which install() then leaves alone, copes with all that `obj` captures."""
    state = captures.snapshot(obj)
    with _snapshot_lock:
        if id(obj) not in _first_states:
            _first_states[id(obj)] = state
            weakref.finalize(obj, _first_states.pop, id(obj), None).atexit = False
    parts = captures.reachable([function])
    # Numba serves a worker's older copy for good, and compiles a recursive function before it is whole.
    if _first_states[id(obj)] != state or (
        any(part is obj for part in parts) and not getattr(obj, "_can_compile", False)
    ):
        return False
    native = ("_ctypes", "_cffi_backend", "numba.core.ccallback", "numba.experimental", "numba.core.types.func")
    bases = {base.__module__ for part in parts for base in type(part).__mro__}
    return not any(base.startswith(native) for base in bases) and not _overloads([function])


def shell_of(function: Any) -> CallOnArrival:
    module = {key: Incidental(function.__globals__[key]) for key in _MODULE_KEYS if key in function.__globals__}
    names = {key: getattr(function, key) for key in ("__name__", "__qualname__", "__module__", "__doc__")}
    defaults = [
        values and context.Labelled(f"defaults of {function.__name__}", values)
        for values in (function.__defaults__, function.__kwdefaults__)
    ]
    return CallOnArrival(new_shell, function.__code__, module, names, *defaults)


def new_shell(code: Any, module: dict[str, Any], names: dict[str, Any], defaults: Any, keywords: Any) -> Any:
    cells = tuple(types.CellType() for _ in code.co_freevars)
    shell = types.FunctionType(code, {**module, "__builtins__": __builtins__}, None, defaults, cells)
    shell.__kwdefaults__ = keywords
    for key, value in names.items():
        setattr(shell, key, value)
    _empty[shell] = []
    return shell


def filling_of(functions: list[Any]) -> Filling:
    carriers = [context.Labelled(function.__name__, _carrier(function)) for function in functions]
    return carriers, _overloads(functions), _cffi_modules(functions)


def _carrier(function: Any) -> Any:
    """A copy that nothing else refers to, so it is whole by the time that it is needed, and goes by value."""
    carrier = types.FunctionType(function.__code__, dict(function.__globals__), None, None, function.__closure__)
    carrier.__qualname__, carrier.__module__ = function.__qualname__, function.__module__
    return carrier


def _overloads(functions: list[Any]) -> list[tuple[Any, Any, dict[str, Any]]]:
    """`@overload` and `@register_jitable` of functions that travel by value: no import will repeat them."""
    plain = {
        id(value)
        for part in captures.reachable(functions)
        if isinstance(part, types.FunctionType)
        for value in captures.captured(part).values()
        if isinstance(value, types.FunctionType) and not naming.has_name(value, value.__module__, value.__qualname__)
    }
    if not plain:
        return []
    return [
        (function, template._overload_func, _overload_options(template))
        for function, kind in builtin_registry.globals
        if id(function) in plain
        for template in getattr(kind, "templates", ())
        if hasattr(template, "_overload_func")
    ]


def _overload_options(template: Any) -> dict[str, Any]:
    return {
        "jit_options": template._jit_options,
        "strict": template._strict,
        "inline": template._inline.value,
        "prefer_literal": template.prefer_literal,
        **template.metadata,
    }


def _cffi_modules(functions: list[Any]) -> list[Any]:
    """The compiled cffi modules that `functions` use, and that `register_module` made known to Numba."""
    if not cffi_utils._ffi_instances:
        return []
    names = set()
    for part in captures.reachable(functions):
        library: Any = vars(part).get("lib") if type(part) is types.ModuleType else part
        if type(part) is types.BuiltinFunctionType:
            library = part.__self__
        if type(library).__name__ == "Lib" and type(library).__module__ == "_cffi_backend":
            names.add(library.__name__.removesuffix(".lib"))
    return [sys.modules[name] for name in sorted(names) if sys.modules[name].ffi in cffi_utils._ffi_instances]


def fill(obj: Any, shells: list[Any], filling: Filling, compile_it: Callable[[], None]) -> None:
    """Does nothing to an object that was already here. Compiles as soon as all that `obj` calls is filled."""
    carriers, overloads, cffi_modules = filling
    with global_compiler_lock:
        if not any(shell in _empty for shell in shells):
            return
        for function, implementation, options in overloads:
            if not any(known is function for known, _ in builtin_registry.globals):
                extending.overload(function, **options)(implementation)
        for module in cffi_modules:
            cffi_utils.register_module(module)
        waiting = [(obj, compile_it)]
        for shell, carrier in zip(shells, carriers, strict=True):
            shell.__globals__.update(carrier.__globals__)
            for cell, source in zip(shell.__closure__ or (), carrier.__closure__ or (), strict=True):
                with contextlib.suppress(ValueError):
                    cell.cell_contents = source.cell_contents
            waiting[:0] = _empty.pop(shell, ())
        for waiter, action in waiting:
            parts = captures.reachable([waiter])
            blocker = next((part for part in parts if isinstance(part, types.FunctionType) and part in _empty), None)
            if blocker:
                _empty[blocker].append((waiter, action))
                continue
            try:
                action()
            except Exception:
                tokens.renew(waiter)  # Or the next load would find it half built.
                raise

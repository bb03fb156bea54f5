"""Names the way to an object in the user's terms, from the chain of objects that the pickler went through."""

import contextlib
import functools
import itertools
import reprlib
import types
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

from ...system.validation import type_name
from ..context import Labelled
from ..inspection.nature import global_names, is_worker_object
from ..state import attributes_of

PER_WORKER_ADVICE = "Build it on the worker instead: thing = farcall.per_worker(make_thing, *args)"

_CONTAINERS = (dict, list, tuple, set, frozenset)
_WRAPPERS = (*_CONTAINERS, types.CellType)
_MOST_STEPS = 60

_short = reprlib.Repr()
_short.maxstring = _short.maxother = 80


def describe(chain: Sequence[Any], roots: Sequence[tuple[str, object]] = ()) -> str:
    """The path to the last object of `chain`. It starts at the first one that `roots` has a name for."""
    names = {id(obj): name for name, obj in reversed(roots)}
    at = next((at for at, obj in enumerate(chain) if id(obj) in names), 0)
    steps = [names.get(id(chain[at])) or _title(chain[at])]
    while at < len(chain) - 1:
        step, at = _next_step(chain, at)
        if step.startswith("["):
            steps[-1] += step
            if issubclass(type(chain[at]), types.FunctionType | types.MethodType | type):
                steps.append(_title(chain[at]))
        elif step:
            steps.append(step)
    return " → ".join(_shortened(steps))


def _title(obj: Any) -> str:
    if issubclass(type(obj), types.FunctionType | types.MethodType | type):
        return str(getattr(obj, "__qualname__", "method")).rpartition("<locals>.")[2]
    if is_worker_object(type(obj)):  # "per_worker" here would read as advice.
        return type(obj).__name__
    return "" if type(obj) is Labelled else type_name(obj)


def _shortened(steps: list[str]) -> list[str]:
    short = []
    for step, run in itertools.groupby(filter(None, steps)):
        count = len(list(run))
        step = step if len(step) < 400 else f"{step[:200]}…{step[-200:]}"
        short += [step] * count if count < 4 else [f"{step} ({count} times)"]
    if len(short) > _MOST_STEPS:
        half = _MOST_STEPS // 2
        short[half:-half] = [f"({len(short) - _MOST_STEPS} more steps)"]
    return short


def _next_step(chain: Sequence[Any], at: int) -> tuple[str, int]:
    """The name of the next object that the user knows, past the containers that a reduce tuple is made of."""
    owner = chain[at]
    if type(owner) is Labelled:
        return owner.label, min(at + 3, len(chain) - 1)
    end = at + 1
    while type(owner) not in _CONTAINERS and end < len(chain) - 1 and type(chain[end]) in _WRAPPERS:
        end += 1
    ahead = {id(chain[position]): position for position in range(end, at, -1)}
    best = ("", end + 1)
    # Naming is a courtesy: a strange object must not hide the error that is being reported.
    with contextlib.suppress(Exception):
        for form, key, child in _children(owner):
            if ahead.get(id(child), best[1]) < best[1]:
                best = (form.format(_short.repr(key) if form == "[{}]" else key), ahead[id(child)])
    if best[0]:
        return best
    # What `__getstate__` or a rule calls it is the next best name.
    for position in range(at + 1, end):
        if type(state := chain[position]) is dict and type(chain[end]) is not Labelled:
            for key, value in state.items():
                if value is chain[position + 1] and type(key) is str:
                    return f".{key}", position + 1
    return "", end


def _children(owner: Any) -> Iterator[tuple[str, Any, Any]]:
    cls = type(owner)
    if cls is types.FunctionType:
        yield from _parts_of_function(owner)
    elif cls in (types.MethodType, types.BuiltinMethodType):
        yield "self", "", owner.__self__
    elif cls is functools.partial:
        yield "{}", _title(owner.func), owner.func
        yield from (("argument {}", at, value) for at, value in enumerate(owner.args))
        yield from (("argument {}", name, value) for name, value in owner.keywords.items())
    elif issubclass(cls, BaseException):
        yield from ((".{}", name, getattr(owner, name)) for name in ("args", "__cause__", "__context__"))
    elif issubclass(cls, tuple) and hasattr(cls, "_fields"):
        yield from ((".{}", name, value) for name, value in zip(cls._fields, owner, strict=False))
    if cls not in _CONTAINERS:
        attributes = vars(owner) if issubclass(cls, type) else attributes_of(owner)
        yield from ((".{}", name, value) for name, value in attributes.items())
    if issubclass(cls, dict | types.MappingProxyType | weakref.WeakValueDictionary | weakref.WeakKeyDictionary):
        for key, value in owner.items():
            yield "[{}]", key, value
            yield "a key", "", key
    elif issubclass(cls, list | tuple | deque):
        yield from (("[{}]", at, value) for at, value in enumerate(owner))
    elif issubclass(cls, set | frozenset | weakref.WeakSet):
        yield from (("a member", "", value) for value in owner)


def _parts_of_function(function: types.FunctionType) -> Iterator[tuple[str, Any, Any]]:
    code = function.__code__
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):
            yield "closure variable {}", name, cell.cell_contents
    positional = reversed(code.co_varnames[: code.co_argcount])
    defaults = dict(zip(positional, reversed(function.__defaults__ or ()), strict=False))
    for name, value in (defaults | (function.__kwdefaults__ or {})).items():
        yield "default of {}", name, value
    for name in global_names(code):
        if name in function.__globals__:
            yield "global {}", name, function.__globals__[name]

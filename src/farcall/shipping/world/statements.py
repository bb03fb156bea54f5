"""Reads from bytecode what a piece of code calls, and to which attributes and containers it writes.

The instructions differ between versions of Python, so the rest of the package sees only `Statement`s.
"""

import dis
import enum
import functools
import sys
import types
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ...packing.inspection.nature import nested_code
from ...packing.inspection.usage import Chain, usage_of

_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF", "LOAD_FAST", "STORE_FAST_LOAD_FAST")
_CHANGING_METHODS = frozenset({"update", "setdefault", "append", "extend", "insert", "add", "remove", "discard"})
_SEARCHING_FUNCTIONS = frozenset({"getattr", "hasattr", "getmembers", "vars", "dir"})
_IS_FUNCTION = 1
_HAS_METHOD_FLAG = sys.version_info >= (3, 12)
_NULL_FOLLOWS = sys.version_info >= (3, 13)


class Action(enum.Enum):
    """Names what a statement does with an expression."""

    READ = enum.auto()
    CALL = enum.auto()
    SET_ATTRIBUTE = enum.auto()
    DELETE_ATTRIBUTE = enum.auto()
    SET_ITEM = enum.auto()
    # Of a container, in a place that the code does not spell out.
    CHANGE = enum.auto()
    # By `unittest.mock`, which also undoes it.
    MOCK = enum.auto()


class Statement(NamedTuple):
    """A statement is one thing that code does with an expression such as `scipy.constants`."""

    offset: int
    action: Action
    # A variable and its attributes; or, if `is_text`, a dotted name that the code has as a string.
    names: tuple[str, ...]
    # The attribute or item.
    key: Any = None
    is_text: bool = False


@functools.lru_cache(maxsize=16384)
def statements_of(code: types.CodeType) -> tuple[Statement, ...]:
    """Those of `code`, with its classes' bodies and its comprehensions, but not the functions that it defines."""
    steps = [step for step in dis.get_instructions(code) if step.opname not in ("EXTENDED_ARG", "NOP")]
    found: list[Statement] = []
    for at, step in enumerate(steps):
        if step.opname.startswith(_LOADS) and step.opname != "LOAD_FAST_AND_CLEAR":
            found += _starting_at(steps, at)
        elif _is_method(step):  # Of any object, such as one that a call has returned.
            found.append(Statement(step.offset, Action.CALL, ("", step.argval)))
            found += _by_a_setter(("", step.argval), steps, at + 1)
        elif isinstance(inner := step.argval, types.CodeType) and _runs_where_it_stands(inner):
            found += [each._replace(offset=step.offset) for each in statements_of(inner)]
    return tuple(found)


@functools.lru_cache(maxsize=4096)
def searches_its_globals(code: types.CodeType) -> bool:
    """Return whether the code looks among its globals for what it does not spell out, and can do without."""
    parts = nested_code(code)
    if Chain("globals", ()) not in usage_of(code).chains:
        return False
    if any(type(each) is tuple and set(map(type, each)) == {str} for part in parts for each in part.co_consts):
        return False  # Those may be the names, and they go with the function.
    for part in parts:
        steps = [step for step in dis.get_instructions(part) if step.opname not in ("PRECALL", "PUSH_NULL")]
        if {"modules", "__name__"} <= set(part.co_names) and not _SEARCHING_FUNCTIONS.isdisjoint(part.co_names):
            return True
        for at in [at for at, step in enumerate(steps) if (step.opname, step.argval) == ("LOAD_GLOBAL", "globals")]:
            use = steps[at + 2]
            if use.opname == "GET_ITER" or use.argval in ("items", "keys", "values"):
                return True
            if use.opname == "CONTAINS_OP" and not _text(steps[at - 1]):
                return True
            if use.argval == "get" and not _is_a_whole_text(steps[at + 3 : at + 6]):
                return True
    return False


def _runs_where_it_stands(code: types.CodeType) -> bool:
    return not code.co_flags & _IS_FUNCTION or (code.co_name.startswith("<") and code.co_name != "<lambda>")


def _starting_at(steps: Sequence[dis.Instruction], at: int) -> Iterator[Statement]:
    names, end = _expression(steps, at)
    following = steps[end]
    statement = functools.partial(Statement, following.offset)
    if following.opname == "STORE_ATTR":
        yield statement(Action.SET_ATTRIBUTE, names, following.argval)
    elif following.opname == "DELETE_ATTR":
        yield statement(Action.DELETE_ATTRIBUTE, names, following.argval)
    elif following.opname == "COPY" and steps[end + 1].opname == "LOAD_ATTR":  # As in `a.b += 1`.
        yield statement(Action.SET_ATTRIBUTE, names, steps[end + 1].argval)
    elif _is_called(steps, at, end):
        yield statement(Action.CALL, names)
        if names[-1] in _CHANGING_METHODS and names[:-1]:
            yield statement(Action.CHANGE, names[:-1])
        yield from _by_a_setter(names, steps, end + (following.opname == "PUSH_NULL"))
    elif not _is_item_assigned(steps, end):
        yield statement(Action.READ, names)
    elif following.opname == "LOAD_CONST" and steps[end + 1].opname == "STORE_SUBSCR":
        yield statement(Action.SET_ITEM, names, following.argval)
    else:
        yield statement(Action.CHANGE, names)


def _expression(steps: Sequence[dis.Instruction], at: int) -> tuple[tuple[str, ...], int]:
    """The variable that is loaded at `at` with the attributes that are taken from it, and the position after those."""
    variable = steps[at].argval
    names = [variable[-1] if isinstance(variable, tuple) else variable]  # One instruction may stand for two.
    at += 1
    while steps[at].opname in ("LOAD_ATTR", "LOAD_METHOD"):
        names.append(steps[at].argval)
        at += 1
    return tuple(names), at


def _is_called(steps: Sequence[dis.Instruction], start: int, end: int) -> bool:
    """A callee goes on the stack with its `self`, or with a NULL: below it up to Python 3.12, and then above it."""
    if any(map(_is_method, steps[start + 1 : end])) or (
        steps[start].opname == "LOAD_GLOBAL" and _has_flag(steps[start])
    ):
        return True
    return steps[end if _NULL_FOLLOWS else start - 1].opname == "PUSH_NULL"


def _is_method(step: dis.Instruction) -> bool:
    return step.opname == "LOAD_METHOD" or (step.opname == "LOAD_ATTR" and _HAS_METHOD_FLAG and _has_flag(step))


def _has_flag(step: dis.Instruction) -> bool:
    return bool((step.arg or 0) & 1)


def _is_item_assigned(steps: Sequence[dis.Instruction], end: int) -> bool:
    """Whether the value that is on top of the stack at `end` is the `a` of `a[...] = b`, or of `a[...][...] = b`."""
    above = 0
    for at in range(end, len(steps)):
        step = steps[at]
        if above == 1 and (step.opname == "STORE_SUBSCR" or (step.opname == "COPY" and step.arg == 2)):
            return True
        above += dis.stack_effect(step.opcode, step.arg, jump=False)
        is_lookup = step.opname == "BINARY_SUBSCR" or step.argrepr == "[]"
        if above < 0 or (above == 0 and not is_lookup):
            break
    return False


def _by_a_setter(callee: tuple[str, ...], steps: Sequence[dis.Instruction], at: int) -> Iterator[Statement]:
    """What `setattr(a, "b", ...)`, `monkeypatch.setattr("a.b", ...)` and `mock.patch` write. `at` is their argument."""
    if callee[-1] == "setattr":
        action = Action.SET_ATTRIBUTE
    elif "patch" in callee[-2:]:
        action = Action.MOCK
    else:
        return
    if steps[at].opname.startswith(_LOADS):
        names, end = _expression(steps, at)
        if key := _text(steps[end]):
            yield Statement(steps[at].offset, action, names, key)
    elif "." in (text := _text(steps[at])):
        *owner, key = text.split(".")
        yield Statement(steps[at].offset, action, tuple(owner), key, is_text=True)


def _is_a_whole_text(steps: Sequence[dis.Instruction]) -> bool:
    """Return whether they start with a text that is not the beginning of `"a" + b` or of an f-string."""
    return bool(_text(steps[0])) and not any(step.opname.startswith(("BINARY_OP", "FORMAT")) for step in steps)


def _text(step: dis.Instruction) -> str:
    return step.argval if step.opname == "LOAD_CONST" and type(step.argval) is str else ""

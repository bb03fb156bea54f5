"""Reads from bytecode what a function does to each global and closure variable."""

import dis
import enum
import functools
import sys
import types
from collections.abc import Sequence

from .nature import nested_code


class Use(enum.IntEnum):
    READS = enum.auto()
    LENDS_PARTS = enum.auto()  # Other code gets an item or an attribute, and may change that.
    LENDS = enum.auto()
    WRITES = enum.auto()
    REBINDS = enum.auto()


_WRITING_METHODS = frozenset(
    {"add", "append", "appendleft", "clear", "discard", "extend", "extendleft", "fill", "fit", "insert"}
    | {"partial_fit", "pop", "popitem", "popleft", "put", "remove", "reverse", "setdefault", "sort", "update", "write"}
)
_READING_METHODS = frozenset({"copy", "count", "get", "index", "items", "keys", "values"})
_READING_BUILTINS = frozenset(
    {"dict", "enumerate", "len", "list", "max", "min", "set", "sorted", "sum", "tuple", "zip"}
)
_OPERATORS = frozenset({"BINARY_OP", "COMPARE_OP", "CONTAINS_OP", "IS_OP"})
# Each with the number of values that lie above its target on the stack.
_STORES = {("STORE_ATTR", 0), ("DELETE_ATTR", 0), ("STORE_SUBSCR", 1), ("DELETE_SUBSCR", 1), ("STORE_SLICE", 2)}
_LOOKUPS = {("LOAD_ATTR", 0), ("BINARY_SUBSCR", 1), ("BINARY_SLICE", 2)}


@functools.lru_cache(maxsize=4096)
def uses_of(code: types.CodeType) -> dict[tuple[str, bool], Use]:
    """The strongest use of each variable, by its name and whether it is a global."""
    uses: dict[tuple[str, bool], Use] = {}
    for part in nested_code(code):
        steps = [step for step in dis.get_instructions(part) if step.opname not in ("EXTENDED_ARG", "NOP", "PUSH_NULL")]
        for at, step in enumerate(steps):
            action, _, scope = step.opname.partition("_")
            if scope == "GLOBAL" or (scope == "DEREF" and step.argval in code.co_freevars):
                use = _use_of_loaded(steps, at) if action == "LOAD" else Use.REBINDS
                variable = step.argval, scope == "GLOBAL"
                uses[variable] = max(use, uses.get(variable, use))
    return uses


def _use_of_loaded(steps: Sequence[dis.Instruction], at: int) -> Use:
    """Follows the value that `steps[at]` loads, through attributes and items, to the step that takes it."""
    caller = steps[at - 1]
    lent = Use.LENDS_PARTS if caller.opname == "LOAD_GLOBAL" and caller.argval in _READING_BUILTINS else Use.LENDS
    above = 0
    for position in range(at + 1, len(steps)):
        step = steps[position]
        name = step.opname
        # An augmented assignment copies its target first.
        if (name, above) in _STORES or (name == "COPY" and step.arg == above + 1):
            return Use.WRITES
        if not above and name in ("LOAD_ATTR", "LOAD_METHOD"):
            if step.argval in _WRITING_METHODS:
                return Use.WRITES
            if name == "LOAD_METHOD" or (sys.version_info >= (3, 12) and (step.arg or 0) & 1):
                return Use.LENDS_PARTS if step.argval in _READING_METHODS else lent
        if (name, above) in _LOOKUPS:
            above, lent = 0, Use.LENDS_PARTS
        elif above <= 1 and name in _OPERATORS:
            return Use.READS
        elif not above and name == "GET_ITER":
            return Use.LENDS_PARTS
        else:
            above += dis.stack_effect(step.opcode, step.arg, jump=False)
            if above <= 0:
                break
    return lent

"""What a code object does and imports, apart from where its source stands."""

import dis
import functools
import hashlib
import marshal
import types
from collections.abc import Iterator
from typing import Any

from .nature import nested_code

_IMPORTERS = frozenset({"import_module", "__import__"})
_FILLERS = frozenset({"EXTENDED_ARG", "PUSH_NULL", "NOP"})
_AFTER_WHOLE_ARGUMENT = frozenset({"PRECALL", "CALL", "KW_NAMES", "LOAD_CONST"})


@functools.lru_cache(maxsize=4096)
def code_digest(code: types.CodeType) -> bytes:
    if "__firstlineno__" in code.co_names:  # A class body, which from Python 3.13 stores its line number.
        steps = list(dis.get_instructions(code))
        body: Any = [
            (step.opname, _constant(step.argval))
            for step, following in zip(steps, [*steps[1:], steps[-1]], strict=True)
            if following.argval != "__firstlineno__"
        ]
    else:
        body = code.co_code, _constant(code.co_consts)
    signature = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_flags
    names = code.co_name, code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars
    content = marshal.dumps((body, signature, names, code.co_exceptiontable), 2)
    return hashlib.blake2b(content, digest_size=16).digest()


def _constant(value: Any) -> Any:
    if isinstance(value, types.CodeType):
        return ["code", code_digest(value)]
    if isinstance(value, frozenset):
        return ["set", sorted(marshal.dumps(_constant(member), 2) for member in value)]
    return tuple(map(_constant, value)) if isinstance(value, tuple) else value


@functools.lru_cache(maxsize=4096)
def imports_in(code: types.CodeType, package: str) -> tuple[str | None, ...]:
    """The modules that `code` may import when it runs. None stands for a name that it computes."""
    return tuple(dict.fromkeys(name for part in nested_code(code) for name in _imports(part, package)))


def _imports(code: types.CodeType, package: str) -> Iterator[str | None]:
    steps = [step for step in dis.get_instructions(code) if step.opname not in _FILLERS]
    for position, step in enumerate(steps):
        if step.opname == "IMPORT_NAME":
            level, members = steps[position - 2].argval, steps[position - 1].argval
            module = _absolute(step.argval, level, package)
            yield module
            yield from (f"{module}.{member}" for member in members or ())
        elif step.opname.startswith("LOAD_") and step.opname != "LOAD_CONST" and step.argval in _IMPORTERS:
            name, after = steps[position + 1], steps[min(position + 2, len(steps) - 1)]
            is_literal = name.opname == "LOAD_CONST" and after.opname in _AFTER_WHOLE_ARGUMENT
            yield name.argval if is_literal and str(name.argval)[:1].isidentifier() else None


def _absolute(name: str, level: int, package: str) -> str:
    return ".".join(filter(None, [package.rsplit(".", level - 1)[0], name])) if level else name

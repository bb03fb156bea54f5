"""Makes a digest of what a code object does. Its file and line numbers are left out, so moving code reruns nothing."""

import dis
import functools
import hashlib
import marshal
import types
from typing import Any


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
    if isinstance(value, slice):  # A constant from Python 3.14.
        return ["slice", _constant((value.start, value.stop, value.step))]
    return tuple(map(_constant, value)) if isinstance(value, tuple) else value

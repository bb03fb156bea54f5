"""Sends Numba's `jit` dispatchers, `cfunc` callbacks and stencils, and the objects that hand Numba an address."""

import collections
import copy
import copyreg
import re
from typing import Any

import numba
import numpy
from numba.core.ccallback import CFunc

from ....errors import PackError
from ... import context
from ...hooks import foreign
from ...native import code, tokens
from ...native.standins import BUILD_IT_THERE, CallOnArrival
from ...state import has_default
from . import captures, freezing, shells

# A signature to compile on arrival, and the captured values that have changed since it was compiled.
CompileStep = tuple[Any, dict[str, Any]]


def steps_of(function: Any, results: list[Any], *, always: bool) -> list[CompileStep]:
    """Unless something has changed, a function that compiles on demand is left to do so."""
    steps = []
    for result in results:
        statements = freezing.statements_of(result)
        frozen = freezing.frozen_values(function, statements)
        if statements:
            freezing.refuse_changed_helpers(function, statements)
            freezing.refuse_changed_arrays(function, result.library, frozen)
        steps.append((result.signature, frozen))
    return steps if always or any(frozen for _, frozen in steps) else []


def left_to_numba(obj: Any, kernel: Any) -> bool:
    if foreign.current.kind == "farcall" or not shells.numba_sends_it_right(obj, kernel.py_func):
        return False
    if not getattr(obj, "_can_compile", True) and "jitclass" in str(obj.signatures):
        return False
    return not steps_of(kernel.py_func, list(kernel.overloads.values()), always=False)


def replay(function: Any, steps: list[CompileStep], compile_one: Any) -> None:
    for signature, frozen in steps:
        with freezing.as_it_was(function, frozen):
            compile_one(signature)


def reduce_dispatcher(dispatcher: Any) -> Any:
    function = dispatcher.py_func
    if left_to_numba(dispatcher, dispatcher):
        return NotImplemented
    if reduced := shells.elsewhere(dispatcher, function, numba_pickles_it=True):
        return reduced
    steps = steps_of(function, list(dispatcher.overloads.values()), always=not dispatcher._can_compile)
    settings = dispatcher.locals, dispatcher.targetoptions, dispatcher._compiler.pipeline_class
    token = shells.token_of(dispatcher, len(steps), dispatcher._can_compile)
    state = shells.filling_of([function]), steps, dispatcher._can_compile, _own_attributes(dispatcher)
    args = token, type(dispatcher), shells.shell_of(function), *settings
    return new_dispatcher, args, state, None, None, fill_dispatcher


def _own_attributes(dispatcher: Any) -> dict[str, Any]:
    numba_own = (
        "doc",
        "func_code",
        "locals",
        "overloads",
        "py_func",
        "targetctx",
        "targetoptions",
        "typingctx",
    )
    return {key: value for key, value in vars(dispatcher).items() if key[0] != "_" and key not in numba_own}


def new_dispatcher(token: str, cls: Any, shell: Any, variables: Any, options: Any, pipeline: Any) -> Any:
    return tokens.once(token, lambda: cls(shell, variables, options, pipeline))


def fill_dispatcher(dispatcher: Any, state: Any) -> None:
    filling, steps, can_compile, attributes = state

    def compile_it() -> None:
        # A lazy dispatcher has inferred its return types, and a recursive call must be free to do so again.
        replay(dispatcher.py_func, steps, lambda sig: dispatcher.compile(sig.args if can_compile else sig))
        dispatcher._can_compile = can_compile

    shells.fill(dispatcher, [dispatcher.py_func], filling, compile_it)
    vars(dispatcher).update(attributes)


def reduce_cfunc(cfunc: Any) -> Any:
    function, builder = cfunc._pyfunc, cfunc._compiler
    if reduced := shells.elsewhere(cfunc, function, numba_pickles_it=False):
        return reduced
    token = shells.token_of(cfunc)
    signature = cfunc._sig.args, cfunc._sig.return_type
    settings = signature, builder.locals, builder.targetoptions, builder.pipeline_class
    if vars(cfunc).get("_farcall_checked") != token.value:
        _refuse_changed_constants(cfunc, settings)
        cfunc._farcall_checked = token.value
    args = token, shells.shell_of(function), *settings
    return new_cfunc, args, (shells.filling_of([function]), token), None, None, fill_cfunc


def _refuse_changed_constants(cfunc: Any, settings: tuple[Any, ...]) -> None:
    """A cfunc keeps no record of the values that it froze, so compile it again and compare."""
    data = (int, float, complex, tuple, numpy.generic, numpy.ndarray)
    names = [name for name, value in captures.captured(cfunc._pyfunc).items() if isinstance(value, data)]
    if not names or cfunc.cache_hits:
        return
    twin = CFunc(cfunc._pyfunc, *settings)
    twin.compile()
    if _constants(twin.inspect_llvm()) != _constants(cfunc.inspect_llvm()):
        raise PackError(
            f"{' or '.join(names)} was changed after the cfunc {cfunc.__name__} was compiled. "
            "The cfunc still uses the old value, and a copy would use the new one",
            f"Define {cfunc.__name__} inside a function that takes the value as an argument.",
        )


def _constants(llvm: str) -> collections.Counter[str]:
    arrays = re.findall(r'^@\.const\.array\.data.*? x i8\] (\w+(?:"[^"]*")?)', llvm, re.MULTILINE)
    # Instructions only, without the names, metadata and addresses that differ with each compilation.
    body = "\n".join(line for line in llvm.splitlines() if line.startswith("  "))
    body = re.sub(r'[%@!#](?:"[^"]*"|[\w.$-]+)|inttoptr \(i64 \d+', "", body)
    return collections.Counter(arrays + re.findall(r"(?<![\w.])-?\d[\w.+-]*", body))


def new_cfunc(token: str, shell: Any, signature: Any, variables: Any, options: Any, pipeline: Any) -> Any:
    return tokens.once(token, lambda: CFunc(shell, signature, variables, options, pipeline))


def fill_cfunc(cfunc: Any, state: Any) -> None:
    filling, token = state

    def compile_it() -> None:
        cfunc.compile()
        cfunc._farcall_checked = token

    shells.fill(cfunc, [cfunc._pyfunc], filling, compile_it)


def reduce_stencil(stencil: Any) -> Any:
    function = stencil.kernel_ir.func_id.func
    if reduced := shells.elsewhere(stencil, function, numba_pickles_it=False):
        return reduced
    frozen = freezing.frozen_values(function, list(freezing.statements_in(stencil.kernel_ir.blocks.values())))
    parts = shells.shell_of(function), shells.filling_of([function]), frozen, stencil.mode, stencil.options
    return rebuild_stencil, (tokens.token_of(stencil), *parts)


def rebuild_stencil(token: str, shell: Any, filling: Any, frozen: Any, mode: str, options: Any) -> Any:
    def build() -> Any:
        shells.fill(shell, [shell], filling, lambda: None)
        with freezing.as_it_was(shell, frozen):
            return numba.stencil(mode, **options)(shell)

    return tokens.once(token, build)


def reduce_address_wrapper(wrapper: Any) -> Any:
    """The protocol invites keeping the address in a plain integer, but at least it tells which one."""
    cls = type(wrapper)
    if not has_default(cls, "__reduce__", "__getstate__"):
        return NotImplemented
    address, state = wrapper.__wrapper_address__(), copy.copy(getattr(wrapper, "__dict__", {}))
    held = [key for key, value in state.items() if isinstance(value, int | numpy.integer) and value == address]
    shared = [
        key for base in cls.__mro__ for key, value in vars(base).items() if type(value) is int and value == address
    ]
    if not held and not shared:
        return NotImplemented
    place = code.name_code(address, is_function=True)
    if place is None or shared:
        raise PackError(
            f"{cls.__name__}.{(shared or held)[0]} is a bare address, good only in this process",
            BUILD_IT_THERE,
        )
    for key in held:
        state[key] = context.Labelled(f".{key}", CallOnArrival(getattr, place, "address"))
    return copyreg.__newobj__, (cls,), state  # type: ignore[attr-defined]

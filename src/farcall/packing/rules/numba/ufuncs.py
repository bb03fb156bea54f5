"""Sends the ufuncs that `vectorize` and `guvectorize` make, which compile the same loops again on arrival."""

import ctypes
import functools
import gc
from typing import Any

from numba.np.ufunc import _internal, parallel
from numba.np.ufunc.dufunc import DUFunc
from numba.np.ufunc.gufunc import GUFunc

from ....errors import PackError
from ...native import naming, tokens
from . import shells
from .functions import left_to_numba, replay, steps_of

_IDENTITIES = {
    _internal.PyUFunc_Zero: 0,
    _internal.PyUFunc_One: 1,
    _internal.PyUFunc_None: None,
    _internal.PyUFunc_ReorderableNone: "reorderable",
}
# By id, each parallel ufunc and what built it. Before NumPy 2.2 a ufunc takes neither attributes nor weak references.
_built: dict[int, tuple[Any, Any]] = {}


def reduce_vectorized(ufunc: Any) -> Any:
    kernel = ufunc._dispatcher
    identity = "reorderable" if _identity_code(ufunc.ufunc) == _internal.PyUFunc_ReorderableNone else ufunc.identity
    if left_to_numba(ufunc, kernel) and identity != "reorderable":
        return NotImplemented
    if reduced := shells.elsewhere(ufunc, kernel.py_func, numba_pickles_it=True):
        return reduced
    # Which loops exist decides how arguments are cast, so even lazy ones are compiled on arrival.
    steps = steps_of(kernel.py_func, list(kernel.overloads.values()), always=True)
    token = shells.token_of(ufunc, len(steps), ufunc._frozen)
    args = token, shells.shell_of(kernel.py_func), identity, dict(kernel.targetoptions)
    return (
        new_vectorized,
        args,
        (shells.filling_of([kernel.py_func]), steps, ufunc._frozen),
        None,
        None,
        fill_ufunc,
    )


def _identity_code(ufunc: Any) -> int:
    """The fourth field of NumPy's `PyUFuncObject`. Numba 0.60 shows it nowhere else."""
    return int((ctypes.c_int * 4).from_address(id(ufunc) + object.__basicsize__)[3])


def new_vectorized(token: str, shell: Any, identity: Any, options: dict[str, Any]) -> Any:
    options = {key: value for key, value in options.items() if key != "target_backend"}
    return tokens.once(token, lambda: DUFunc(shell, identity=identity, targetoptions=options))


def _builder_steps(builder: Any) -> list[Any]:
    steps = steps_of(builder.py_func, [builder._cres[signature] for signature in builder._sigs], always=True)
    return [(signature, frozen) for signature, (_, frozen) in zip(builder._sigs, steps, strict=True)]


def reduce_guvectorized(ufunc: Any) -> Any:
    builder = ufunc.gufunc_builder
    if left_to_numba(ufunc, builder.nb_func):
        return NotImplemented
    if reduced := shells.elsewhere(ufunc, builder.py_func, numba_pickles_it=True):
        return reduced
    steps = _builder_steps(builder)
    settings = {
        "signature": builder.signature,
        "identity": ufunc._identity,
        "is_dynamic": ufunc._is_dynamic,
        "targetoptions": builder.targetoptions,
        "writable_args": builder.writable_args,
    }
    args = shells.token_of(ufunc, len(steps), ufunc._frozen), shells.shell_of(builder.py_func), settings
    state = shells.filling_of([builder.py_func]), steps, ufunc._frozen
    return new_guvectorized, args, state, None, None, fill_ufunc


def new_guvectorized(token: str, shell: Any, settings: dict[str, Any]) -> Any:
    return tokens.once(token, lambda: GUFunc(shell, **settings))


def fill_ufunc(ufunc: Any, state: Any) -> None:
    filling, steps, frozen = state
    function = ufunc._dispatcher.py_func

    def compile_it() -> None:
        replay(function, steps, ufunc.add)
        ufunc.build_ufunc()
        if frozen:
            ufunc._frozen = True

    shells.fill(ufunc, [function], filling, compile_it)


def remember_builders() -> None:
    """With `target="parallel"` the result is a bare NumPy ufunc, which forgets its function."""
    for cls in parallel.ParallelUFuncBuilder, parallel.ParallelGUFuncBuilder:
        cls.build_ufunc = _remembering(cls.build_ufunc)


def _remembering(build: Any) -> Any:
    @functools.wraps(build)
    def build_ufunc(builder: Any) -> Any:
        ufunc = build(builder)
        _built[id(ufunc)] = ufunc, builder
        return ufunc

    return build_ufunc


def reduce_parallel(ufunc: Any) -> Any:
    if not any(type(part).__name__ == "_UFuncCleaner" for part in gc.get_referents(ufunc)):
        return NotImplemented  # Not one that Numba built.
    for module, _ in naming.namespaces():
        if naming.has_name(ufunc, module, ufunc.__name__):
            return naming.by_name(module, ufunc.__name__)
    if id(ufunc) not in _built:
        raise PackError(
            f"Numba kept no record of the function behind the ufunc {ufunc.__name__}",
            f"Call farcall.install() before defining {ufunc.__name__}, or define it in a module.",
        )
    _, builder = _built[id(ufunc)]
    if reduced := shells.elsewhere(ufunc, builder.py_func, numba_pickles_it=False):
        return reduced
    settings = {"identity": _IDENTITIES[builder.identity], "targetoptions": builder.nb_func.targetoptions}
    if hasattr(builder, "signature"):
        settings.update(
            signature=builder.signature,
            targetoptions=builder.targetoptions,
            writable_args=builder.writable_args,
        )
    shell, filling = shells.shell_of(builder.py_func), shells.filling_of([builder.py_func])
    return rebuild_parallel, (
        tokens.token_of(builder),
        type(builder),
        shell,
        settings,
        filling,
        _builder_steps(builder),
    )


def rebuild_parallel(token: str, cls: Any, shell: Any, settings: Any, filling: Any, steps: Any) -> Any:
    builder = tokens.once(token, lambda: cls(shell, **settings))
    shells.fill(builder, [builder.py_func], filling, lambda: replay(builder.py_func, steps, builder.add))
    if "_farcall_ufunc" not in vars(builder):
        builder._farcall_ufunc = builder.build_ufunc()
    return builder._farcall_ufunc

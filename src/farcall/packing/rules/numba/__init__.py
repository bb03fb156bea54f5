"""Rules for Numba. A compiled function travels as its Python function, and compiles once in each process.

Machine code holds addresses, so it cannot be sent. The copy must still compute what the original does, which means
compiling it with the values that the original froze (`freezing`).
"""

import functools
from typing import Any

import numpy
from numba.core import serialize, types
from numba.core.ccallback import CFunc
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import CPUDispatcher
from numba.experimental.jitclass import _box
from numba.experimental.jitclass.base import JitClassType
from numba.np.ufunc.dufunc import DUFunc
from numba.np.ufunc.gufunc import GUFunc
from numba.stencils.stencil import StencilFunc

from ...hooks import foreign
from ...hooks.plain_pickle import hook_family
from ...registry import Rule
from . import containers, functions, jitclasses, typings, ufuncs

_RULES: dict[type, Rule] = {
    CPUDispatcher: functions.reduce_dispatcher,
    CFunc: functions.reduce_cfunc,
    StencilFunc: functions.reduce_stencil,
    DUFunc: ufuncs.reduce_vectorized,
    GUFunc: ufuncs.reduce_guvectorized,
    numpy.ufunc: ufuncs.reduce_parallel,
    JitClassType: jitclasses.reduce_class,
    _box.Box: jitclasses.reduce_instance,
    types.WrapperAddressProtocol: functions.reduce_address_wrapper,
    **dict.fromkeys(containers.KINDS, containers.reduce_container),
    **dict.fromkeys(typings.TIED_TO_THE_PROCESS, typings.reduce_type),
    types.Type: typings.reduce_type,
    # Numba would pickle what is inside with a pickler of its own, which knows no rules.
    serialize._CustomPickled: lambda wrapper: (
        wrapper._reduce() if foreign.current.kind == "farcall" else NotImplemented
    ),
}


def rule_for(cls: type) -> Rule | None:
    rule = next((_RULES[base] for base in cls.__mro__ if base in _RULES), None)
    return rule and functools.partial(_unless_compiling, rule)


def _unless_compiling(rule: Rule, obj: Any) -> Any:
    """The compiler pickles constants and cache keys, for its own use and in its own way."""
    if foreign.current.kind != "farcall" and global_compiler_lock.is_locked():
        return NotImplemented
    return rule(obj)


def classes() -> list[type]:
    return [cls for cls in _RULES if cls not in (types.Type, serialize._CustomPickled)]


def watch() -> None:
    hook_family(_box.Box)
    hook_family(types.WrapperAddressProtocol)


ufuncs.remember_builders()

"""Rules for mpmath. Its three contexts belong to the process, so they travel by name.

Its numbers travel as their exact values, since its own pickles round them to the receiver's precision.
"""

from typing import Any

import mpmath

from ...errors import PackError
from ..context import Labelled
from ..native.naming import by_name
from ..registry import Rule

_CONTEXTS = ("mp", "iv", "fp")
_DEFAULT_BITS = 53
# The attribute with a number's exact value -> the method of its context that takes it.
_MAKERS = {"_mpci_": "make_mpc", "_mpi_": "make_mpf", "_mpc_": "make_mpc", "_mpf_": "make_mpf"}
_NUMBERS = (mpmath.ctx_mp_python.mpnumeric, mpmath.ctx_iv.ivmpf, mpmath.ctx_iv.ivmpc)


def rule_for(cls: type) -> Rule | None:
    if issubclass(cls, mpmath.ctx_base.StandardBaseContext):
        return _reduce_context
    return _reduce_number if issubclass(cls, _NUMBERS) and _is_made_by_context(cls) else None


def installed_rule_for(cls: type) -> None:
    return None


def _context_of(cls: type) -> Any:
    return vars(cls).get("context") or vars(cls).get("ctx")


def _is_made_by_context(cls: type) -> bool:
    return _context_of(cls) is not None


def reduce_made_class(cls: type) -> Any:
    """Send an `mpf`, `mpc` or `matrix` class as an attribute of its context, since each context makes its own."""
    context = _context_of(cls)
    name = next((name for name, value in getattr(context, "__dict__", {}).items() if value is cls), None)
    return (getattr, (Labelled("its context", context), name)) if name else NotImplemented


def _name_of(context: Any) -> str:
    for name in _CONTEXTS:
        if getattr(mpmath, name) is context:
            return name
    raise PackError(
        "an mpmath context other than mp, iv and fp has number types that exist in this process only",
        "Use mpmath.mp, under `with mpmath.workdps(digits):` in the task, and send its numbers: mpmath.mpf(x)",
    )


def _reduce_context(context: Any) -> Any:
    return by_name("mpmath", _name_of(context))


def _reduce_number(number: Any) -> Any:
    context = _context_of(type(number))
    name = _name_of(context)
    if callable(getattr(number, "func", None)) or hasattr(number, "_f"):  # A constant, which has every precision.
        key = next((key for key, value in vars(context).items() if value is number), None)
        return by_name("mpmath", f"{name}.{key}") if key else NotImplemented
    attribute = next(attribute for attribute in _MAKERS if hasattr(number, attribute))
    exact = getattr(number, attribute)
    bits = min(_DEFAULT_BITS, mpmath.mp.prec)
    if name == "mp" and all(part[3] <= bits for part in (exact if attribute == "_mpc_" else [exact])):
        return NotImplemented
    return make_number, (name, _MAKERS[attribute], exact)


def make_number(context: str, maker: str, exact: object) -> Any:
    return getattr(getattr(mpmath, context), maker)(exact)

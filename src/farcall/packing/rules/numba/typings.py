"""Sends Numba's type objects. Those that stand for a jitclass or a dispatcher are tied to this process."""

import copyreg
import re
from collections.abc import Callable
from typing import Any

from llvmlite import binding
from numba.core import types
from numba.core.types.abstract import _type_reconstructor

from ...hooks import foreign
from ...native import code, tokens
from ...native.standins import Refusal
from .jitclasses import class_of

# Each of these puts the names of its parts, which may hold an id, in its own name.
_PARTS: dict[type, Callable[[Any], tuple[Any, ...]]] = {
    types.ListType: lambda kind: (kind.item_type,),
    types.DictType: lambda kind: (kind.key_type, kind.value_type),
    types.Optional: lambda kind: (kind.type,),
    types.UniTuple: lambda kind: (kind.dtype, kind.count),
    types.Tuple: lambda kind: (kind.types,),
    types.Dispatcher: lambda kind: (kind.dispatcher,),
}
TIED_TO_THE_PROCESS = (
    types.ExternalFunction,
    types.ClassType,
    types.ClassInstanceType,
    types.DeferredType,
    types.Dispatcher,
)

_keepers: dict[str, object] = {}


def reduce_type(kind: Any) -> Any:
    cls = type(kind)
    if cls is types.ClassType:
        return getattr, (class_of(kind), "class_type")
    if cls is types.ClassInstanceType:
        return getattr, (kind.class_type, "instance_type")
    if cls is types.DeferredType:
        return new_deferred, (tokens.token_of(kind),), kind._define, None, None, define_deferred
    if cls is types.ExternalFunction:
        return external_function, (kind.symbol, kind.sig, _place_of(kind.symbol))
    if foreign.current.kind != "farcall" and not re.search("jitclass|DeferredType|Dispatcher", kind.name):
        return NotImplemented
    if cls in _PARTS:
        return cls, _PARTS[cls](kind)
    if cls.__reduce__ is not types.Type.__reduce__:
        return NotImplemented
    # The code only numbers the types in the order that this process met them.
    state = {key: value for key, value in vars(kind).items() if key != "_code"}
    return _type_reconstructor, (copyreg._reconstructor, (cls, object, None), state)  # type: ignore[attr-defined]


def _place_of(symbol: str) -> Any:
    """The user may have given LLVM the symbol by `add_symbol`. A worker that lacks it would crash."""
    address = binding.address_of_symbol(symbol)
    if not address:
        return None
    unnamed = Refusal(f"the external function {symbol} is an address with no name outside this process")
    return code.name_code(address, is_function=True, symbol=symbol) or unnamed


def external_function(symbol: str, signature: Any, place: Any) -> Any:
    if place is not None:
        _keepers[symbol] = place.keeper
        binding.add_symbol(symbol, place.address)
    return types.ExternalFunction(symbol, signature)


def new_deferred(token: str) -> Any:
    return tokens.once(token, types.DeferredType)


def define_deferred(deferred: Any, kind: Any) -> None:
    if deferred._define is None:
        deferred.define(kind)

"""Rules for EnergyPlus's API object and its parts, which wrap a C library and so are built anew on the receiver.

States are in `energyplus_states.py`.
"""

import ctypes
from typing import Any, NoReturn

from pyenergyplus.api import EnergyPlusAPI
from pyenergyplus.datatransfer import DataExchange
from pyenergyplus.func import Functional, Glycol, Psychrometrics, Refrigerant
from pyenergyplus.runtime import Runtime
from pyenergyplus.state import StateManager

from ...errors import PackError
from ..registry import Rule
from . import energyplus_states as states
from . import energyplus_strays as strays
from .model_data import pickles_itself, with_subclasses

_PARTS = {
    StateManager: "state_manager",
    Runtime: "runtime",
    DataExchange: "exchange",
    Functional: "functional",
}
_REBUILT = (EnergyPlusAPI, Psychrometrics, *_PARTS)
_FLUIDS = (Glycol, Refrigerant)


def watch() -> None:
    strays.watch()


def classes() -> list[type]:
    return [cls for base in _REBUILT + _FLUIDS for cls in with_subclasses(base) if rule_for(cls)]


def rule_for(cls: type) -> Rule | None:
    if pickles_itself(cls):
        return None
    if issubclass(cls, _FLUIDS):
        return _refuse_fluid
    return _reduce_api if issubclass(cls, _REBUILT) else None


def _refuse_fluid(fluid: object) -> NoReturn:
    kind = "glycol" if isinstance(fluid, Glycol) else "refrigerant"
    raise PackError(
        f"an EnergyPlus {kind} is an address in the engine's memory",
        f"Make it inside the task: fluid = api.functional.{kind}(state, name)",
    )


def _declared_by_user(library: Any) -> dict[str, tuple[Any, Any]]:
    stock = states.new_api(states.engine_version(), plugin=True).api
    Psychrometrics(stock)
    return {
        name: (function.argtypes, function.restype)
        for name, function in vars(library).items()
        if isinstance(function, library._FuncPtr)
        and name not in vars(stock)
        # pyenergyplus declares these just before it calls them.
        and not name.startswith(("energyplus", "glycol", "refrigerant"))
    }


def _reduce_api(obj: Any) -> tuple[Any, ...]:
    watch()
    strays.refuse_any_in_foreign_payload()
    exchange = obj.exchange if isinstance(obj, EnergyPlusAPI) else obj
    plugin = getattr(exchange, "running_as_python_plugin", False)
    attributes = {
        name: value
        for name, value in vars(obj).items()
        if name != "api" and not (isinstance(value, type) and issubclass(value, ctypes._CFuncPtr))  # type: ignore[attr-defined]
    }
    declared = _declared_by_user(obj.api) if isinstance(obj, EnergyPlusAPI) else {}
    return rebuild_api, (type(obj), states.engine_version(), plugin, declared), attributes


def rebuild_api(cls: Any, version: str, plugin: bool, declared: dict[str, tuple[Any, Any]]) -> Any:
    built = api = states.new_api(version, plugin)
    for name, (argtypes, restype) in declared.items():
        function = getattr(api.api, name)
        function.argtypes, function.restype = argtypes, restype
    if issubclass(cls, Psychrometrics):
        built = Psychrometrics(api.api)
    for base, name in _PARTS.items():
        if issubclass(cls, base):
            built = getattr(api, name)
    obj = cls.__new__(cls)
    vars(obj).update(vars(built))
    return obj

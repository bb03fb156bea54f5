"""Sends native objects that a module holds under a name as that name, and finds them again."""

import functools
import importlib
import sys
import types
from collections.abc import Iterator
from typing import Any

import cloudpickle

from ...errors import UnpackError
from .. import context
from ..hooks import foreign
from .standins import CallOnArrival, this_worker


def has_name(obj: object, module: str, qualname: str) -> bool:
    """Whether the pickler at work would send a class or function of that name by reference."""
    found: Any = sys.modules.get(module)
    for part in qualname.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    if found is not obj:
        return False
    if foreign.current.kind == "pickle":
        return True
    by_value = set(cloudpickle.list_registry_pickle_by_value())
    if ray_cloudpickle := sys.modules.get("ray.cloudpickle.cloudpickle"):
        by_value |= ray_cloudpickle.list_registry_pickle_by_value()
    return module not in ("__main__", "__mp_main__") and not any(
        f"{module}.".startswith(f"{package}.") for package in by_value
    )


def sendable(function: Any) -> Any:
    """Return a callback's Python function in a form that the pickler at work can send.

    A callback decorator takes over the function's name, which is all that plain pickle sends.
    """
    if foreign.current.kind != "pickle" or not isinstance(function, types.FunctionType):
        return function
    if has_name(function, function.__module__, function.__qualname__):
        return function
    load, payload = foreign.sealed(function)
    return CallOnArrival(load, *payload)


def by_name(module: str, qualname: str) -> tuple[Any, ...]:
    context.needs_module(module)
    return find, (module, qualname)


def find(module: str, qualname: str) -> Any:
    try:
        return functools.reduce(getattr, qualname.split("."), importlib.import_module(module))
    except (ImportError, AttributeError) as error:
        raise UnpackError(f"{module}.{qualname} is missing on {this_worker()}: {error}") from error


def namespaces() -> Iterator[tuple[str, dict[str, Any]]]:
    """Each imported module's name and globals, read without waking a lazy module."""
    for name, module in list(sys.modules.items()):
        try:
            yield name, object.__getattribute__(module, "__dict__")
        except AttributeError:
            continue

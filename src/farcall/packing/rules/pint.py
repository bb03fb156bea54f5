"""Rules for Pint, by which a registry travels only as a name in a module, and takes its quantities with it.

Pint compares registries by identity, and its own pickle has a quantity join whichever is the receiver's default.
"""

import contextlib
import weakref
from typing import Any

import pint

from ...errors import PackError, UnpackError
from .. import context
from ..native import naming
from ..registry import Rule
from ..singletons import is_imported_there

_REGISTRIES = (pint.facets.plain.GenericPlainRegistry, pint.LazyRegistry)
_KINDS = {
    "Measurement": pint.facets.measurement.objects.Measurement,
    "Quantity": pint.facets.plain.PlainQuantity,
    "Unit": pint.facets.plain.PlainUnit,
}
_homes: weakref.WeakKeyDictionary[Any, tuple[str, str]] = weakref.WeakKeyDictionary()


def rule_for(cls: type) -> Rule | None:
    if issubclass(cls, _REGISTRIES):
        return _reduce_registry
    return _reduce_value if issubclass(cls, tuple(_KINDS.values())) else None


def installed_rule_for(cls: type) -> None:
    return None


def reduce_made_class(cls: type) -> Any:
    """Send a `Quantity` or `Unit` class as an attribute of its registry, since each registry makes its own."""
    registry = vars(cls).get("_REGISTRY")
    is_its_own = registry is not None and vars(registry).get(cls.__name__) is cls
    return (getattr, (context.Labelled("its registry", registry), cls.__name__)) if is_its_own else NotImplemented


def _home_of(registry: Any) -> tuple[str, str] | None:
    if registry not in _homes:
        # A module is listed before those that import from it.
        places = ((m, name) for m, space in naming.namespaces() for name, v in list(space.items()) if v is registry)
        homes = (place for place in places if is_imported_there(place[0]) and naming.has_name(registry, *place))
        if home := next(homes, None):
            _homes[registry] = home
    home = _homes.get(registry)
    return home if home and naming.has_name(registry, *home) else None


def _reduce_registry(registry: Any) -> Any:
    if not (home := _home_of(registry)):
        raise PackError(
            "a copy of this Pint registry would be another registry, whose quantities do not mix with its own",
            "Make the registry in a module that the script imports (from units import ureg), "
            "or use pint.get_application_registry(), or send magnitudes and the names of their units.",
        )
    context.needs_module(home[0])
    return find_registry, home


def find_registry(module: str, name: str) -> Any:
    registry = naming.find(module, name)
    if not isinstance(registry, _REGISTRIES):
        raise UnpackError(f"importing {module} does not make the Pint registry {module}.{name}")
    return registry


def _reduce_value(value: Any) -> Any:
    registry = value._REGISTRY
    if registry is pint.get_application_registry().get() and _is_as_by_default(value):
        return NotImplemented
    kind = next(name for name, base in _KINDS.items() if isinstance(value, base))
    return make_value, (context.Labelled("its registry", registry), kind, *value.__reduce__()[1][1:])


def _is_as_by_default(value: Any) -> bool:
    """Whether Pint's own way is right: the value means the same in the registry that a worker starts with."""
    registry, default = value._REGISTRY, pint._DEFAULT_REGISTRY
    if registry is default:
        return True
    with contextlib.suppress(pint.PintError):
        meanings = [
            [r.Quantity(1, name).to_base_units().to_tuple() for name in value._units] for r in (registry, default)
        ]
        return meanings[0] == meanings[1] and not _home_of(registry)
    return False


def make_value(registry: Any, kind: str, *parts: Any) -> Any:
    # A unit with a prefix is defined when it is first parsed.
    for name in parts[-1]:
        registry.parse_units(name)
    return getattr(registry, kind)(*parts)

"""Keys pydantic's schemas with their references renumbered, since each ends in the address of a class."""

from collections.abc import Callable
from typing import Any

from ...packing.state import attributes_of
from . import KeyForm, is_a, omitting, with_state

_REFERENCES = ("ref", "schema_ref")
# Members of a schema that are the user's own data.
_VALUES = ("default", "expected", "members", "custom_error_context")


def form_for(cls: type) -> KeyForm | None:
    if is_a(cls, "SchemaValidator", "SchemaSerializer"):
        return _of_compiled_schema
    if is_a(cls, "Decorator"):
        return lambda decorator, _: (cls, (), omitting(attributes_of(decorator), "cls_ref"))
    if is_a(cls, "TypeAdapter"):
        return lambda obj, reduce: with_state(reduce(obj), _of_holder)
    return None


def _of_compiled_schema(compiled: Any, reduce: Callable[[Any], Any]) -> Any:
    make, (schema, *others) = reduce(compiled)[:2]
    return make, (_renumbered(schema, {}), *others)


def _of_holder(state: dict[str, Any]) -> dict[str, Any]:
    return state | {"core_schema": _renumbered(state["core_schema"], {})} if "core_schema" in state else state


def class_members(members: dict[str, Any]) -> dict[str, Any]:
    """Return the members of a model or a dataclass that count.

    Once it is complete, it has no more use for the variables around its definition.
    """
    if members.get("__pydantic_complete__"):
        members = omitting(members, "__pydantic_parent_namespace__")
    members = omitting(members, "__pydantic_setattr_handlers__")  # A cache that assignments fill.
    return members | {"__pydantic_core_schema__": _renumbered(members["__pydantic_core_schema__"], {})}


def _renumbered(part: Any, seen: dict[object, Any]) -> Any:
    """Return a copy of part of a schema. `seen` has the number of each reference, and each dict's copy by its id."""
    if type(part) in (list, tuple):
        return type(part)(_renumbered(item, seen) for item in part)
    if type(part) is not dict:
        return part
    if id(part) not in seen:
        copy = seen[id(part)] = dict(part)
        is_schema = type(part.get("type")) is str
        for name, value in part.items():
            if is_schema and name in _REFERENCES:
                copy[name] = seen.setdefault(value, len(seen))
            elif not (is_schema and name in _VALUES):
                copy[name] = _renumbered(value, seen)
    return seen[id(part)]

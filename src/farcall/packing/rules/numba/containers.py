"""Sends Numba's typed lists, dictionaries and sets as their items."""

from typing import Any

from numba import typed

from .captures import refuse_function_values
from .identities import reduce_shared

KINDS = [getattr(typed, name) for name in ("List", "Dict", "Set") if hasattr(typed, name)]


def reduce_container(container: Any) -> Any:
    if not container._typed:
        return type(container), ()
    refuse_function_values(container._numba_type_, f"this typed {type(container).__name__}")
    return reduce_shared(container, container._opaque.data, _reduce_content)


def _reduce_content(container: Any) -> Any:
    items = list(container.items() if isinstance(container, typed.Dict) else container)
    frozen = isinstance(container, typed.List) and not container._is_mutable()
    return (
        new_container,
        (type(container), container._numba_type_),
        (items, frozen),
        None,
        None,
        fill_container,
    )


def new_container(cls: Any, kind: Any) -> Any:
    if issubclass(cls, typed.List):
        return cls.empty_list(kind.item_type)
    return cls.empty(kind.key_type, kind.value_type) if issubclass(cls, typed.Dict) else cls.empty(kind.key_type)


def fill_container(container: Any, state: tuple[list[Any], bool]) -> None:
    items, frozen = state
    if isinstance(container, typed.Dict):
        for key, value in items:
            container[key] = value
        return
    add = container.append if isinstance(container, typed.List) else container.add
    for item in items:
        add(item)
    if frozen:
        container._make_immutable()

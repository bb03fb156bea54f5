"""Rules for weak references and weak containers.

A target that the payload also holds strongly is held weakly, as before. Any other target is alive thanks to something
that stays behind, so the copy of the reference keeps it alive instead.
"""

import weakref
from collections.abc import Container
from typing import Any

from ..registry import Rule
from ..state import attributes_of, set_attributes

_CONTAINERS: tuple[Any, ...] = (weakref.WeakSet, weakref.WeakKeyDictionary, weakref.WeakValueDictionary)
_KEPT = "_kept_alive"


class _Keeper:
    """Keeps a weak reference's target alive by being its callback, which is the one thing that it holds strongly."""

    def __init__(self, target: object, callback: Any) -> None:
        self.target, self.callback = target, callback

    def __call__(self, reference: object) -> None:
        if self.callback:
            self.callback(reference)


def rule_for(cls: type) -> Rule | None:
    if issubclass(cls, weakref.WeakMethod):
        return _reduce_method
    if issubclass(cls, weakref.ref):
        return _reduce_reference
    if cls in weakref.ProxyTypes:
        return _reduce_proxy
    return _reduce_container if issubclass(cls, _CONTAINERS) else None


def installed_rule_for(cls: type) -> Rule | None:
    return None if cls is weakref.WeakSet or cls in weakref.ProxyTypes else rule_for(cls)


def _reduce_reference(reference: Any, held: Container[int] = ()) -> Any:
    target, callback = weakref.ref.__call__(reference), reference.__callback__
    if isinstance(callback, _Keeper):
        callback = callback.callback
    args = (type(reference), target, callback, id(target) not in held)
    return make_reference, args, attributes_of(reference) or None, None, None, set_attributes


def make_reference(cls: Any, target: object, callback: Any, keep: bool) -> Any:
    if target is None:
        return weakref.ref.__new__(cls, set())
    return weakref.ref.__new__(cls, target, _Keeper(target, callback) if keep else callback)


def _reduce_method(reference: Any, held: Container[int] = ()) -> Any:
    method = reference()
    if method is None:
        return make_method_reference, (None, None, False)
    return make_method_reference, (method.__func__, method.__self__, id(method.__self__) not in held)


def make_method_reference(function: Any, owner: object, keep: bool) -> Any:
    if function is None:
        return weakref.WeakMethod(_Keeper(None, None).__call__)
    method = function.__get__(owner)
    return weakref.WeakMethod(method, _Keeper(method if keep else function, None))


def _reduce_proxy(proxy: Any, held: Container[int] = ()) -> Any:
    try:
        target = proxy.__mro__[0] if isinstance(proxy, type) else proxy.__getattribute__.__self__
    except ReferenceError:
        return make_proxy, (None, False)
    return make_proxy, (target, id(target) not in held)


def make_proxy(target: object, keep: bool) -> Any:
    return weakref.proxy(set() if target is None else target, _Keeper(target, None) if keep else None)


def _reduce_container(container: Any, held: Container[int] = ()) -> Any:
    base = next(base for base in _CONTAINERS if isinstance(container, base))
    if base is weakref.WeakSet:
        items = targets = list(container)
    else:
        items = list(container.items())
        targets = [value if base is weakref.WeakValueDictionary else key for key, value in items]
    made_anew = {*vars(base()), _KEPT}
    own = {name: value for name, value in attributes_of(container).items() if name not in made_anew}
    if kept := [target for target in targets if id(target) not in held]:
        own[_KEPT] = kept
    return make_container, (type(container), base), (items, own), None, None, fill_container


def make_container(cls: type, base: Any) -> Any:
    container: Any = object.__new__(cls)
    base.__init__(container)
    return container


def fill_container(container: Any, state: tuple[list[Any], dict[str, Any]]) -> None:
    items, attributes = state
    set_attributes(container, attributes)
    container.update(items)


# The pickler gives such rules the ids of what the payload holds strongly.
for _rule in (_reduce_reference, _reduce_method, _reduce_proxy, _reduce_container):
    vars(_rule)["is_weak"] = True

"""Takes the user's own rules to a worker, which needs them to send results back."""

import contextlib
import copyreg
import functools
import pickle
import types
from typing import Any

from ..errors import PackError
from . import context, registry
from .classes import keeping_known_classes
from .inspection.ownership import is_installed
from .parts import Packed, pack

Name = tuple[str, str]

_packed: dict[type, Packed | None] = registry.new_cache()
_adopted: dict[Name, bytes] = {}


def with_own_rules(obj: object) -> object:
    """Something that loads as `obj`, and brings the rules along."""
    registry.notice_new_reducers()
    rules = {cls: (rule, False) for cls, rule in list(copyreg.dispatch_table.items()) if _is_own(rule)}
    rules |= {cls: (registry.user_rules[cls], True) for cls in registry.registered()}
    for cls, (rule, covers_subclasses) in rules.items():
        if cls not in _packed:
            _packed[cls] = None
            # The task may have no use for a rule that cannot travel.
            with contextlib.suppress(PackError):
                _packed[cls] = pack((cls, rule, covers_subclasses), in_band=True)
    sent = {(cls.__module__, cls.__qualname__): packed for cls in rules if (packed := _packed.get(cls))}
    return Accompanied(obj, sent) if sent else obj


def _is_own(rule: object) -> bool:
    return type(rule) is types.FunctionType and _is_own_file(rule.__code__.co_filename)


@functools.cache
def _is_own_file(path: str) -> bool:
    return not is_installed(path) and not path.startswith("<frozen")


class Accompanied:
    """An object that travels together with the user's rules of packing."""

    def __init__(self, obj: object, rules: dict[Name, Packed]) -> None:
        self.obj, self.rules = obj, rules

    def __reduce__(self) -> tuple[Any, ...]:
        if notes := context.current.notes:
            for packed in self.rules.values():
                notes.modules |= packed.modules
                notes.libraries |= packed.libraries
        return adopt_rules, ({name: b"".join(packed.pieces) for name, packed in self.rules.items()}, self.obj)


def adopt_rules(rules: dict[Name, bytes], obj: object) -> object:
    """Register the rules that came with `obj`, and return it.

    A rule is loaded only when an object of its class is packed, so that it imports nothing in vain.
    """
    for name, data in rules.items():
        if _adopted.get(name) != data:
            _adopted[name] = data
            registry.register_by_name(name, functools.partial(_rule_for, data))
    return obj


def _rule_for(data: bytes, cls: type) -> registry.Rule | None:
    with keeping_known_classes():
        ruled, rule, covers_subclasses = pickle.loads(data)
    return rule if cls is ruled or (covers_subclasses and ruled in cls.__mro__) else None

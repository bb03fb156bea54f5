"""The rule for toolz's `curry`, whose own pickle names a decorated function even if a worker cannot import it."""

from typing import Any

from .. import context
from ..registry import Rule
from ..singletons import is_imported_there


def rule_for(cls: type) -> Rule | None:
    owner = next(base for base in cls.__mro__ if "__reduce__" in vars(base))
    return _reduce_curry if owner.__name__ == "curry" else None


def installed_rule_for(cls: type) -> None:
    return None


def _reduce_curry(curried: Any) -> Any:
    restore, (cls, function, *rest) = curried.__reduce__()
    if isinstance(function, str):
        module = function.rpartition(":")[0]
        if is_imported_there(module):
            context.needs_module(module)
        else:
            function = curried.func
    return restore, (cls, function, *rest)

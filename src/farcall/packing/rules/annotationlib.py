"""A forward reference, such as the type of a dataclass's field, travels without the scopes that it looks in."""

import functools
from typing import Any

from ..registry import Rule


def rule_for(cls: type) -> Rule | None:
    return _reduce_reference if cls.__name__ == "ForwardRef" else None


def _reduce_reference(reference: Any) -> Any:
    options = {"module": reference.__forward_module__, "is_class": reference.__forward_is_class__}
    return functools.partial(reference.__class__, **options), (reference.__forward_arg__,)

"""The rule for functions under pydantic's `validate_call`, which travel without the script's globals.

The wrapper keeps all of those to look up annotations, but its finished validators need none.
"""

from typing import Any

from ..registry import Rule
from ..state import attributes_of, set_attributes


def rule_for(cls: type) -> Rule:
    return _reduce_validated_call


def installed_rule_for(cls: type) -> None:
    return None


def _reduce_validated_call(call: Any) -> Any:
    if not getattr(call, "__pydantic_complete__", True):
        call._create_validators()
    own = {name: value for name, value in attributes_of(call).items() if name != "ns_resolver"}
    return object.__new__, (type(call),), own, None, None, set_attributes

"""The rule for argparse's parsers and actions, which compare `SUPPRESS` by identity. A copy of that string would not
do.
"""

import argparse
from typing import Any

from ..registry import Rule
from ..state import attributes_of, set_attributes


def rule_for(cls: type) -> Rule | None:
    return _reduce if issubclass(cls, argparse.Action | argparse.ArgumentParser) else None


def installed_rule_for(cls: type) -> None:
    return None


def _reduce(obj: object) -> Any:
    return object.__new__, (type(obj),), attributes_of(obj), None, None, fill_with_suppress


def fill_with_suppress(obj: object, attributes: dict[str, Any]) -> None:
    for name, value in attributes.items():
        if type(value) is str and value == argparse.SUPPRESS:
            attributes[name] = argparse.SUPPRESS
    set_attributes(obj, attributes)

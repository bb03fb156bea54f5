"""Rules for enum members, compiled struct layouts and regular expression matches."""

import enum
import itertools
import operator
import re
import struct
from typing import Any

from ...errors import PackError
from ..registry import Rule
from ..state import attributes_of, set_attributes

_SEARCHES = ("search", "match", "fullmatch")


def rule_for(cls: type) -> Rule | None:
    if issubclass(cls, enum.Enum):
        return _reduce_member if cls.__reduce_ex__ is enum.Enum.__reduce_ex__ else None
    if issubclass(cls, struct.Struct):
        return _reduce_struct
    return _reduce_match if cls is re.Match else None


def classes() -> list[type]:
    return [struct.Struct, re.Match]


def installed_rule_for(cls: type) -> Rule | None:
    return rule_for(cls) if issubclass(cls, struct.Struct | re.Match) else None


def _reduce_member(member: enum.Enum) -> Any:
    """Send an enum's member by name, since the copy of its value need not equal that value."""
    cls = type(member)
    if cls.__members__.get(member._name_) is member:
        return operator.getitem, (cls, member._name_)
    return cls, (member._value_,)


def _reduce_struct(layout: struct.Struct) -> Any:
    return (
        make_struct,
        (type(layout), layout.format),
        attributes_of(layout) or None,
        None,
        None,
        set_attributes,
    )


def make_struct(cls: type[struct.Struct], format: str) -> struct.Struct:
    layout = struct.Struct.__new__(cls, format)  # type: ignore[call-arg]
    struct.Struct.__init__(layout, format)
    return layout


def _reduce_match(match: re.Match[Any]) -> Any:
    """A match cannot be constructed, so find the call that gives it again."""
    args = (match.re, match.string, match.pos, match.endpos)
    for how in _SEARCHES:
        if _same(find_match(*args, how), match):
            return find_match, (*args, how)
    for position, found in enumerate(match.re.finditer(*args[1:])):
        if _same(found, match):
            return find_match, (*args, position)
    raise PackError("searching the text again does not give this match", "Send match.groups() and match.span().")


def _same(found: re.Match[Any] | None, match: re.Match[Any]) -> bool:
    return found is not None and found.regs == match.regs and found.lastindex == match.lastindex


def find_match(pattern: re.Pattern[Any], text: Any, start: int, end: int, how: str | int) -> Any:
    if isinstance(how, str):
        return getattr(pattern, how)(text, start, end)
    return next(itertools.islice(pattern.finditer(text, start, end), how, None))

"""Reads spans of time as users write them. Each function takes the option's name, for its error messages."""

import datetime
import math
import numbers
import re
from typing import Any

from .validation import wrong_type

TimeSpan = float | datetime.timedelta | str

_UNITS = {"ms": 0.001, "s": 1, "sec": 1, "second": 1, "m": 60, "min": 60, "minute": 60}
_UNITS |= {"h": 3600, "hr": 3600, "hour": 3600, "d": 86400, "day": 86400}
_NUMBER = r"(\d+\.?\d*|\.\d+)"


def seconds(name: str, value: Any) -> float:
    """Return a span of any sign as seconds. It is a number, a `timedelta`, or text such as "1h 30m" or "2-12:00:00"."""
    if getattr(getattr(value, "dtype", None), "kind", "") == "m":  # NumPy's timedelta64 passes for a plain number.
        value = value.astype("timedelta64[us]").item()
    if isinstance(value, datetime.timedelta):
        return value.total_seconds()
    if isinstance(value, str):
        return _parse_span(name, value)
    if not isinstance(value, numbers.Real) and not hasattr(value, "__float__"):
        raise wrong_type(name, 'seconds, a timedelta or text such as "1h 30m"', value)
    if math.isnan(value):
        raise ValueError(f"{name} must be a number of seconds, not nan")
    return float(value)


def pause(name: str, value: Any) -> float:
    """Return a span that is zero or more, and may be infinite."""
    if (span := seconds(name, value)) < 0:
        raise ValueError(f"{name} must be zero or more seconds, not {value}")
    return span


def finite_pause(name: str, value: Any) -> float:
    """Return a span that is zero or more, and finite."""
    if (span := pause(name, value)) == math.inf:
        raise ValueError(f"{name} must be a finite number of seconds")
    return span


def _parse_span(name: str, given: str) -> float:
    text = given.strip().lower()
    if re.fullmatch(_NUMBER, text):
        return float(text)
    if clock := re.fullmatch(r"(?:(\d+)-)?(\d+):(\d\d):(\d\d)", text):
        return sum(float(part or 0) * unit for part, unit in zip(clock.groups(), (86400, 3600, 60, 1), strict=True))
    parts = re.findall(rf"{_NUMBER}\s*([a-z]+)", text)
    units = [_UNITS.get(unit) or _UNITS.get(unit.removesuffix("s")) for _, unit in parts]
    if not parts or not all(units) or re.sub(rf"{_NUMBER}\s*[a-z]+|[\s,]", "", text):
        raise ValueError(f'cannot read {name}={given!r} as a time; write it like "90s", "1h 30m" or "2-12:00:00"')
    return sum(float(amount) * (unit or 0) for (amount, _), unit in zip(parts, units, strict=True))

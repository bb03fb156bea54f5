"""This module defines the two limits that tasks can share, and reads a rate as users write it.

A limit equals no other. Tasks share one if their executors were derived from the same call of `options`.
"""

import dataclasses
import math
import re

from ..system import time_spans

_FORM = 'Write it like "300/s", "50/min", "1000/h" or "20/10s".'
_UNITS = {1.0: "s", 60.0: "min", 3600.0: "h", 86400.0: "day"}


@dataclasses.dataclass(frozen=True, eq=False)
class Concurrency:
    """A concurrency allows at `most` so many tasks to run at once."""

    most: int

    def __repr__(self) -> str:
        return str(self.most)


@dataclasses.dataclass(frozen=True, eq=False)
class Rate:
    """A rate allows at most so many `starts` within any `period` of so many seconds."""

    starts: int
    period: float
    # As the user gave it, which may be with a fraction of a start.
    text: str = ""

    def __str__(self) -> str:
        return self.text

    def __repr__(self) -> str:
        return repr(str(self))


def parse_rate(given: object) -> Rate:
    if not isinstance(given, str):
        raise TypeError(f"rate must be text that names a unit of time, not {given!r}. {_FORM}{_several(given)}")
    match = re.fullmatch(r"\s*(\d[\d_]*\.?\d*|\.\d+)\s*(?:/|per\b)\s*(\S.*)", given, re.IGNORECASE)
    try:
        if not match:
            raise ValueError
        span = match[2].strip()
        if not span[-1].isalpha():
            raise ValueError
        starts, period = float(match[1]), time_spans.seconds("rate", f"1 {span}" if span[0].isalpha() else span)
    except ValueError:
        raise ValueError(f"cannot read rate={given!r}. {_FORM}{_several(given)}") from None
    if not starts or not period:
        raise ValueError(f"rate={given!r} needs a number and a time that are above zero. {_FORM}")
    whole = max(1, math.floor(starts))  # So "0.5/s" is one start in two seconds.
    return Rate(whole, period * whole / starts, f"{starts:.12g}/{_UNITS.get(period, f'{period:g}s')}")


def _several(given: object) -> str:
    return ' For two limits, write options(rate="10/s").options(rate="100/min").' if str(given).count("/") > 1 else ""

"""Canonical fingerprints: equal in every process for equal behaviour, and different otherwise."""

import operator
from typing import Any


class Incidental:
    """Pickles as `value` itself, and is left out of fingerprints. For tokens that differ in each process."""

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, ((self.value,), 0)
